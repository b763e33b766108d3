"""The one way to load a model. No code from its folder is run, and nothing about it is sent anywhere."""

import copy
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, BertConfig, PreTrainedConfig

from multicourse.errors import InputError
from multicourse.models.folder import (
    explaining_load_errors,
    locate,
    weight_files,
)
from multicourse.models.packed import ARCHITECTURES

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


def read_weights(file: Path) -> Mapping[str, torch.Tensor]:
    """The tensors of one of `weight_files`, memory-mapped unless it has PyTorch's oldest format."""
    with explaining_load_errors(str(file)):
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
    with explaining_load_errors(location):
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
    with explaining_load_errors(location):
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
    if not all(end.isfinite() for weight in model.parameters() if weight.numel() for end in weight.aminmax()):
        raise InputError(f"{location} has weights that are NaN or infinite.")
    return model, missing


def set_dropout(config: Any, rate: float) -> None:
    for key in DROPOUT_KEYS:
        if hasattr(config, key):
            setattr(config, key, rate)


def has_dropout(config: Any) -> bool:
    return any(getattr(config, key, 0) for key in DROPOUT_KEYS)
