"""Reading the settings that earlier releases stored, in a config or in a run's record."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multicourse.config.settings import Settings

Values = dict[str, Any]

# Settings whose default has changed since format 1. Such a run keeps its value, unless the user gives another.
CHANGED_DEFAULTS = {
    "pretrain": {
        *("courses", "auxiliary_losses", "schedule", "discriminator_weight", "start_at_word_vectors"),
        *("global_every", "local_window", "init_std", "lr", "batch_size"),
    },
    "finetune": {"recipe", "batch_size", "head_seed", "synonyms"},
    "multitask": {"long_texts"},
    "meta": {"long_texts"},
    "robust": {"recipe", "synonyms"},
}
# Settings that are now derived, and had other defaults in the runs whose record has no `resolved`.
FIXED_DEFAULTS = {
    "pretrain": {
        *("layers", "width", "heads", "global_every", "local_window", "init_std", "vocab_size", "sharing"),
        *("seq_len", "batch_size", "steps", "train_minutes", "lr", "embedding_lr_scale", "weight_decay"),
        "tokenizer_kind",
    },
    "finetune": {"lr", "epochs", "patience"},
}
PAPERS_METHOD = {"schedule": "full", "discriminator_weight": 50, "start_at_word_vectors": False}


def _pretraining(values: Values) -> Values:
    """Format 1 had no recipe. Its `courses` held the auxiliary losses, and brought the paper's defaults with it."""
    if "recipe" in values or "courses" not in values:
        return values
    values = PAPERS_METHOD | {"auxiliary_losses": []} | values
    listed = values["courses"] if isinstance(values["courses"], list) else [values["courses"]]
    names = {name.strip().lower() for entry in listed for name in str(entry).split(",")}
    if names == {"rtd", "std", "itd", "clm", "rep"} and any(
        values[name] != PAPERS_METHOD[name] for name in PAPERS_METHOD
    ):
        return values | {"recipe": "default", "courses": ["rtd", "std", "itd"], "auxiliary_losses": ["clm", "rep"]}
    return values | {"recipe": "paper"}


def _synonyms(values: Values) -> Values:
    """Runs that augmented stored the source that `auto` had found. The others stored `auto`, and used none."""
    return values | {"synonyms": "none"} if values.get("synonyms") == "auto" else values


def _pipeline(values: Values) -> Values:
    stages = {"pretrain": "Pretrain", "multitask": "Multitask", "meta": "Meta", "finetune": "Finetune"}
    sections = {name: kind for name, kind in stages.items() if isinstance(values.get(name), dict)}
    return values | {name: FROM_FORMAT_1[f"{kind}Settings"](values[name]) for name, kind in sections.items()}


# Migrations, by the name of the settings class. Each leaves values of today's format unchanged.
FROM_FORMAT_1: dict[str, Callable[[Values], Values]] = {
    "PretrainSettings": _pretraining,
    "FinetuneSettings": lambda values: {"recipe": "plain"} | _synonyms(values),
    "RobustSettings": lambda values: {"recipe": "paper"} | _synonyms(values),
    "AugmentSettings": _synonyms,
    "MultitaskSettings": lambda values: {"long_texts": "cut"} | values,
    "MetaSettings": lambda values: {"long_texts": "cut"} | values,
    "PipelineSettings": _pipeline,
}


def upgraded(kind: type["Settings"], values: Mapping[str, Any]) -> Values:
    """Settings that were stored in format 1, as today's."""
    return FROM_FORMAT_1.get(kind.__name__, dict)(dict(values))


def upgraded_settings(record: Mapping[str, Any], kind: type["Settings"]) -> dict[str, Any]:
    """The settings of a run's record, in today's terms. One that it lacks had the default of its time."""
    settings = dict(record.get("settings", {}))
    if record["format"] == 1 and settings:
        settings = upgraded(kind, settings)
        if record["stage"] == "finetune" and not record.get("members") and settings.get("head_seed") is None:
            settings["head_seed"] = settings["seed"]  # the seeds of a sweep did not share it
    return {name: field.default for name, field in kind.model_fields.items()} | settings


def kept_values(record: Mapping[str, Any], settings: "Settings") -> Values:
    """What a saved run derived, or took from a default that has changed, as far as `settings` do not state it."""
    stated = settings.stated
    stated |= {settings.supersedes[name] for name in stated & settings.given if name in settings.supersedes}
    if "resolved" in record:
        kept = set(record["resolved"]) - stated
    else:
        kept = {*record.get("derived", ()), *FIXED_DEFAULTS.get(record["stage"], ())} - stated
        if record["format"] == 1:  # some presets had other values too
            kept |= CHANGED_DEFAULTS.get(record["stage"], set()) - (stated & settings.given)
    saved = upgraded_settings(record, type(settings))
    return {name: saved[name] for name in kept & type(settings).model_fields.keys()}
