"""Where a model's files are."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from multicourse.errors import InputError, first_line
from multicourse.models.tokenization import optional_file
from multicourse.runs.folder import is_run, stage_of

TASK_MODEL = "model"  # where every stage after pretraining leaves its result
TASK_RECORD = "task.json"
TASK_HEADS_RECORD, TASK_HEADS_WEIGHTS = "heads.json", "heads.safetensors"  # beside an encoder that has no stock head
HEADS_RECORD, HEADS_WEIGHTS = "detection_heads.json", "detection_heads.safetensors"
WEIGHTS_NAMES = ("model.safetensors", "pytorch_model.bin")  # in order of preference


def locate(location: str, part: str = "encoder") -> str:
    """The hub name or Hugging Face folder that `location` means. Of a run folder, that is its `part`."""
    path = Path(location).expanduser()
    for name in (part, TASK_MODEL) if part == "encoder" else (part,):
        if (path / name / "config.json").is_file():
            return str(path / name)
    if (path / "config.json").is_file():
        return str(path)
    if is_run(path):
        raise InputError(_why_no_model(path, part))
    if path.exists():
        raise InputError(f"{location} is not a model: name a folder that holds a config.json, or a run folder.")
    is_in_local_folder = bool(path.parent.name) and path.parent.is_dir()
    if path.is_absolute() or location.startswith(".") or len(path.parts) > 2 or is_in_local_folder:
        raise InputError(f"{location}: no such model folder.")
    return location


def _why_no_model(run: Path, part: str) -> str:
    command = f"`multicourse {stage}`" if (stage := stage_of(run)) else "command"
    configs = (config for name in (part, TASK_MODEL) for config in run.glob(f"[!.]*/{name}/config.json"))
    if inside := sorted({str(config.parents[1]) for config in configs}):
        return f"{run} holds no single model. Name one of its parts: {', '.join(inside[:8])}."
    return f"{run} is a run that has no {part}. If it is unfinished, repeat its {command} to finish it."


def model_file(model: str, name: str) -> Path | None:
    """A file of a located model, fetched if that is on the hub."""
    with explaining_load_errors(model):
        found = optional_file(model, name)
    return Path(found) if found else None


def weight_files(model: str) -> list[Path]:
    """The file or the shards that hold a located model's weights, fetched if it is on the hub."""
    for name in WEIGHTS_NAMES:
        if whole := model_file(model, name):
            return [whole]
        if index := model_file(model, f"{name}.index.json"):
            with explaining_load_errors(model):
                names = sorted({Path(shard).name for shard in json.loads(index.read_bytes())["weight_map"].values()})
            shards = {shard: model_file(model, shard) for shard in names}
            if lost := [shard for shard, path in shards.items() if not path]:
                raise InputError(f"{model} lacks its shard {lost[0]}.")
            return list(filter(None, shards.values()))
    unreachable = "" if Path(model).is_dir() else ", or the hub cannot be reached"
    raise InputError(f"{model} has no {' or '.join(WEIGHTS_NAMES)}{unreachable}.")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide its progress bars and loading reports. We check what they would tell."""
    from transformers.utils import logging as transformers_logging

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
def explaining_load_errors(location: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # transformers, safetensors and the hub client share no base class
        if type(error).__name__ == "UnpicklingError":  # its message advises turning weights_only off
            raise InputError(f"The weights of {location} are damaged, or hold code, which is never run.") from error
        raise InputError(f"Cannot load the model {location}: {first_line(error)}") from error
