"""The one way to load a model. No code from its folder is run, and nothing about it is sent anywhere."""

import copy
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, BertConfig, PreTrainedConfig
from transformers.utils import logging as transformers_logging

from multicourse.errors import InputError, first_line
from multicourse.models.packed import ARCHITECTURES
from multicourse.models.tokenization import optional_file
from multicourse.runs.folder import is_run, stage_of

TASK_MODEL = "model"  # where every stage after pretraining leaves its result
TASK_RECORD = "task.json"
TASK_HEADS_RECORD, TASK_HEADS_WEIGHTS = "heads.json", "heads.safetensors"  # beside an encoder that has no stock head
HEADS_RECORD, HEADS_WEIGHTS = "detection_heads.json", "detection_heads.safetensors"
WEIGHTS_NAMES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
# DeBERTa-v3's files hold its masked-language-model head under other names than transformers looks for.
DEBERTA_HEAD_NAMES = {
    r"^lm_predictions\.lm_head\.dense": "cls.predictions.transform.dense",
    r"^lm_predictions\.lm_head\.LayerNorm": "cls.predictions.transform.LayerNorm",
    r"^lm_predictions\.lm_head\.bias": "cls.predictions.bias",
}
# In a mean-pooled classifier's config: the encoder's own values of the keys that the export changed.
MEAN_POOLED = "mean_pooled_head"
POOLED_HEAD_NAMES = {r"pooler\.|classifier\.|^head\.": "unused."}  # these only make sense above its added layer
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
    with _loading(model):
        found = optional_file(model, name)
    return Path(found) if found else None


def weight_files(model: str) -> list[Path]:
    """The file or the shards that hold a located model's weights, fetched if it is on the hub."""
    for name in WEIGHTS_NAMES:
        if whole := model_file(model, name):
            return [whole]
        if index := model_file(model, f"{name}.index.json"):
            with _loading(model):
                names = sorted({Path(shard).name for shard in json.loads(index.read_bytes())["weight_map"].values()})
            shards = {shard: model_file(model, shard) for shard in names}
            if lost := [shard for shard, path in shards.items() if not path]:
                raise InputError(f"{model} lacks its shard {lost[0]}.")
            return list(filter(None, shards.values()))
    unreachable = "" if Path(model).is_dir() else ", or the hub cannot be reached"
    raise InputError(f"{model} has no {' or '.join(WEIGHTS_NAMES)}{unreachable}.")


def read_weights(file: Path) -> Mapping[str, torch.Tensor]:
    """The tensors of one of `weight_files`, memory-mapped unless it has PyTorch's oldest format."""
    with _loading(str(file)):
        if file.suffix == ".safetensors":
            return load_file(file)
        weights = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        return {name: value for name, value in weights.items() if isinstance(value, torch.Tensor)}


def load_any_config(location: str, part: str = "encoder") -> Any:
    """The encoder's config. The layer that a mean-pooled classifier's export adds is no part of it."""
    return without_pooling(load_stored_config(location, part))


def without_pooling(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.update(vars(config).pop(MEAN_POOLED, {}))
    return config


def load_stored_config(location: str, part: str = "encoder") -> Any:
    with _loading(location):
        model = locate(location, part)
        try:
            return AutoConfig.from_pretrained(model, trust_remote_code=False)
        except ValueError:
            # BERT models from before 2020, such as BioBERT, have no model_type. Their weights' names tell it.
            values, _ = PreTrainedConfig.get_config_dict(model)
            if "model_type" in values:
                raise
            if not any(name.startswith("bert.") for file in weight_files(model) for name in read_weights(file)):
                raise
            return BertConfig.from_dict(values)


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
    located = locate(location, part)
    weights = weight_files(located)[0]
    renamed = DEBERTA_HEAD_NAMES if getattr(config, "legacy", False) else None
    if hasattr(load_stored_config(location, part), MEAN_POOLED) and not hasattr(config, MEAN_POOLED):
        renamed = POOLED_HEAD_NAMES
    with _loading(location):
        # Given a hub name, transformers would ask a service to convert a .bin file. Given its folder, it does not.
        model, report = auto_class.from_pretrained(
            weights.parent,
            config=config,
            dtype=dtype,
            use_safetensors=weights.suffix == ".safetensors",
            weights_only=True,
            key_mapping=renamed,
            trust_remote_code=False,
            use_kernels=False,  # by default, transformers swaps layers for code that it fetches from the hub
            ignore_mismatched_sizes=resized,
            output_loading_info=True,
        )
    model.name_or_path = model.config.name_or_path = located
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
        if type(error).__name__ == "UnpicklingError":  # its message advises turning weights_only off
            raise InputError(f"The weights of {location} are damaged, or hold code, which is never run.") from error
        raise InputError(f"Cannot load the model {location}: {first_line(error)}") from error
