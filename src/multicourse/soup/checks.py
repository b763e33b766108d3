"""What members must agree on, beyond the shapes of their tensors, for their mean to make sense."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from multicourse.console import warn
from multicourse.errors import InputError
from multicourse.io.atomic import checksum
from multicourse.models.tokenization import VOCABULARY_FILES, load_tokenizer, tokenizer_fingerprint
from multicourse.soup.members import Member, Model

# Settings that change what equal weights compute.
BODY_KEYS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "hidden_act",
    "hidden_activation",
    "activation",
    "activation_function",
    "layer_norm_eps",
    "norm_eps",
    "position_embedding_type",
    "relative_attention",
    "rope_parameters",
    "layer_types",
    "local_attention",
    "is_decoder",
)
HEAD_KEYS = ("classifier_pooling", "classifier_activation", "tie_word_embeddings")
TOKENIZER_FILES = (*VOCABULARY_FILES, "merges.txt", "tokenizer_config.json", "*tokens*.json")
STRANGERS = 0.5  # a correlation of weights. Unrelated models have about 0, and fine-tuned siblings over 0.9


def require_same_design(models: Sequence[Model], *, body_only: bool) -> None:
    first, *others = models
    for other in others:
        for key in BODY_KEYS + HEAD_KEYS * (not body_only):
            own, theirs = getattr(first.config, key, None), getattr(other.config, key, None)
            if own != theirs and None not in (own, theirs):
                raise InputError(
                    f"{first.owner} and {other.owner} have different shapes or designs: {key} is {own} in one and "
                    f"{theirs} in the other."
                )


def have_same_head(models: Sequence[Model]) -> bool:
    return len({tuple(model.config.architectures or ()) for model in models}) == 1


def require_same_labels(models: Sequence[Model]) -> None:
    (first, own), *others = ((model, _labels(model.config)) for model in models)
    for other, theirs in others:
        if own != theirs:
            fault = "the same labels in a different order" if sorted(own) == sorted(theirs) else "different labels"
            raise InputError(
                f"{first.owner} and {other.owner} have {fault}: {_shown(own)} and {_shown(theirs)}. "
                "--encoder-only would merge them without their heads."
            )


def require_same_kind(members: Sequence[Member]) -> None:
    """Ranking and regression have the same head, as have one label for a text and several."""
    recorded = {member.task["task"]["kind"]: member for member in members if member.task}
    is_multiple = {member.model.config.problem_type == "multi_label_classification": member for member in members}
    purposes = {"several labels a text" if several else "one label a text": own for several, own in is_multiple.items()}
    for kinds in (recorded, purposes):
        if len(kinds) > 1:
            (kind, first), (other_kind, other), *_ = kinds.items()
            raise InputError(
                f"{first.model.owner} is for {kind}, and {other.model.owner} for {other_kind}. "
                "--encoder-only would merge them without their heads."
            )


def common_tokenizer(models: Sequence[Model]) -> Any:
    """None if no member comes with one, as a Trainer's checkpoints may not."""
    distinct: dict[Any, Model] = {}
    for model in models:
        folder = Path(model.folder)
        if not folder.is_dir():
            distinct[model.folder] = model
        elif any(file for pattern in VOCABULARY_FILES for file in folder.glob(pattern)):
            # Loading a tokenizer takes longer than merging a member, so equal files are loaded once.
            files = sorted(file for pattern in TOKENIZER_FILES for file in folder.glob(pattern))
            distinct.setdefault(tuple(map(checksum, files)), model)
        else:
            warn(f"{model.owner} has no tokenizer, so nothing shows that its tokens are those of the others.")
    if not distinct:
        return None
    first, *others = distinct.values()
    tokenizer = load_tokenizer(first.folder)
    for other in others:
        if tokenizer_fingerprint(load_tokenizer(other.folder)) != tokenizer_fingerprint(tokenizer):
            raise InputError(f"{first.owner} and {other.owner} have different tokenizers.")
    return tokenizer


def doubts_about_origin(members: Sequence[Member], likeness: Sequence[float]) -> list[str]:
    """A mean of models that share no starting point is noise."""
    first = members[0]
    far = [(member.name, own) for member, own in zip(members, likeness, strict=True) if own < STRANGERS]
    if far:
        return [
            f"{first.name} and {_shown([name for name, _ in far])} seem to share no starting point: their weights "
            f"correlate at {min(own for _, own in far):.2f}. A soup of such models is little better than noise."
        ]
    starts = [(member, *recorded) for member in members if (recorded := member.start)]
    for member, stage, start in starts:
        other = next((other for other, *theirs in starts if theirs[0] == stage and theirs[1] != start), None)
        if other:
            how = "from different models" if stage == "fine-tuned" else "in separate runs"
            return [
                f"{member.name} and {other.name} were {stage} {how}, so they may share no starting point. "
                "Score the soup before you use it."
            ]
    return []


def doubts_about_heads(members: Sequence[Member], likeness: Sequence[float]) -> list[str]:
    """An encoder learns to serve its own head. With n unrelated heads, much of each output falls to an nth."""
    seeds = {member.task["parent"].get("head_seed") for member in members if member.task} - {None}
    if len(seeds) < 2 and min(likeness) >= STRANGERS:
        return []
    return [
        "The members' heads started from different random weights, so their mean shrinks the outputs: predicted "
        "numbers will be wrong, and probabilities too flat. Fine-tune them with the same --head-seed."
    ]


def _labels(config: Any) -> list[str]:
    has_labels = any(name.endswith("Classification") for name in config.architectures or ())
    if not has_labels or config.num_labels == 1:  # a lone output's name says nothing
        return ["one number"] * has_labels
    return [str(config.id2label[number]).strip().casefold() for number in range(config.num_labels)]


def _shown(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + ", ..." * (len(names) > 6)
