"""The one way to load a model: safetensors only, and no code from the model's folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from multicourse.errors import InputError, first_line
from multicourse.models.packed import ARCHITECTURES
from multicourse.runs.folder import is_run, stage_of

TASK_MODEL = "model"  # where every stage after pretraining leaves its result
TASK_RECORD = "task.json"
TASK_HEADS_RECORD, TASK_HEADS_WEIGHTS = "heads.json", "heads.safetensors"  # beside an encoder that has no stock head
HEADS_RECORD, HEADS_WEIGHTS = "detection_heads.json", "detection_heads.safetensors"
DROPOUT_KEYS = (
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "dropout",
    "attention_dropout",
    "embedding_dropout",
    "mlp_dropout",
)


def locate(location: str, part: str = "encoder") -> str:
    """The hub name or Hugging Face folder that `location` means. Of a run folder, that is its `part`."""
    path = Path(location).expanduser()
    for name in (part, TASK_MODEL) if part == "encoder" else (part,):
        if (path / name / "config.json").is_file():
            return str(path / name)
    if stage_of(path) == "finetune":
        raise InputError(f"{location} has no model/. Finish the run or, if it has several tasks, name one's folder.")
    if stage_of(path) == "ingredients":
        raise InputError(f"{location} holds several ingredients. Name one, or merge them with `multicourse soup`.")
    if stage_of(path) in ("pipeline", "probe", "robust"):
        raise InputError(f"{location} is a run of `multicourse {stage_of(path)}`, and no model. Name a model's folder.")
    if stage_of(path) not in (None, "pretrain"):
        raise InputError(f"{location} is an unfinished run. Repeat its `multicourse {stage_of(path)}` to finish it.")
    if is_run(path):
        raise InputError(f"{location} is an unfinished run. Finish it, or use `multicourse export {location}`.")
    if (path / "config.json").is_file():
        return str(path)
    if path.exists():
        raise InputError(f"{location} is not a model: name a folder that holds a config.json, or a run folder.")
    if (
        path.is_absolute()
        or location.startswith(".")
        or len(path.parts) > 2
        or (path.parent.name and path.parent.is_dir())
    ):
        raise InputError(f"{location}: no such model folder.")
    return location


def model_file(model: str, name: str) -> Path | None:
    """A file of a located model, fetched if that is on the hub."""
    with _loading(model):
        found = cached_file(
            model, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
    return Path(found) if found else None


def load_any_config(location: str, part: str = "encoder") -> Any:
    with _loading(location):
        return AutoConfig.from_pretrained(locate(location, part), trust_remote_code=False)


def load_config(location: str, part: str = "encoder") -> Any:
    """The config of an encoder that can be pretrained."""
    config = load_any_config(location, part)
    if config.model_type not in ARCHITECTURES or getattr(config, "is_decoder", False):
        raise InputError(f"{location} is a {config.model_type} model, not an encoder of {', '.join(ARCHITECTURES)}.")
    return config


def load_model(
    auto_class: Any, location: str, part: str = "encoder", config: Any = None, dtype: torch.dtype = torch.float32
) -> tuple[Any, set[str]]:
    """The model, and the names of the head and pooler weights that the files lacked and are random.

    A given `config` may be of any architecture, and may ask for a head of another size than the files'.
    """
    resized, config = config is not None, config or load_config(location, part)
    with _loading(location):
        model, report = auto_class.from_pretrained(
            locate(location, part),
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # by default, transformers swaps layers for code that it fetches from the hub
            ignore_mismatched_sizes=resized,
            output_loading_info=True,
        )
    missing = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    if holes := sorted(name for name in missing if name.startswith(prefix) and "pooler" not in name):
        raise InputError(f"{location} lacks {len(holes)} of the encoder's weights, such as {holes[0]}.")
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise InputError(f"{location} has weights that are NaN or infinite.")
    return model, missing


def set_dropout(config: Any, rate: float) -> None:
    for key in DROPOUT_KEYS:
        if hasattr(config, key):
            setattr(config, key, rate)


def has_dropout(config: Any) -> bool:
    return any(getattr(config, key, 0) for key in DROPOUT_KEYS)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide its progress bars and loading reports. We check what they would tell."""
    verbosity, had_bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()


@contextmanager
def _loading(location: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # transformers, safetensors and the hub client share no base class
        only = " Only safetensors weights are read, because a pickle can run code." * ("safetensors" in str(error))
        raise InputError(f"Cannot load the model {location}: {first_line(error)}{only}") from error
