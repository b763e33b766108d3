"""A model's safetensors files, read one tensor at a time under names that do not depend on who saved them."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from multicourse.errors import InputError, first_line
from multicourse.models.loading import model_file, quiet_transformers

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+")  # of DDP and torch.compile
OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


@dataclass(frozen=True)
class ParameterLayout:
    """What an architecture says about its tensors. A *key* is a tensor's name with the encoder's prefix in place."""

    prefix: str = ""  # with its dot
    body_class: str = ""
    body_modules: frozenset[str] = frozenset()
    needed: frozenset[str] = frozenset()  # the keys of the parameters that a model cannot do without
    ties: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for a tied key, all that share its tensor

    @staticmethod
    def from_config(config: Any) -> "ParameterLayout":
        named: Any = getattr(transformers, (config.architectures or [""])[0], None)
        is_stock = isinstance(config, getattr(named, "config_class", None) or ())
        with quiet_transformers(), torch.device("meta"):
            model = named(config) if is_stock else transformers.AutoModel.from_config(config, trust_remote_code=False)
        body, prefix = model.base_model, f"{model.base_model_prefix}."
        owners = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            owners[id(parameter)].append(prefix * (body is model) + name)
        return ParameterLayout(
            prefix,
            type(body).__name__,
            frozenset(name.partition(".")[0] for name in body.state_dict()),
            frozenset(keys[0] for keys in owners.values() if not keys[0].startswith(f"{prefix}pooler.")),
            {key: tuple(keys) for keys in owners.values() if len(keys) > 1 for key in keys},
        )

    def keys_of(self, names: Collection[str]) -> dict[str, str]:
        """The key of each name of one model."""
        plain = {name: _plain(name) for name in names}
        if any(name.startswith(self.prefix) for name in plain.values()):
            return plain
        return {name: self.prefix * (own.partition(".")[0] in self.body_modules) + own for name, own in plain.items()}

    def is_body(self, key: str) -> bool:
        return key.startswith(self.prefix)


class Entry(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


class Tensors:
    def __init__(self, owner: str, files: Sequence[Path], anatomy: ParameterLayout) -> None:
        """Reads only the headers. `owner` names the model in messages."""
        self.owner, self.anatomy = owner, anatomy
        entries = []
        for file in files:
            with self._opened(file) as opened:
                parts = ((name, opened.get_slice(name)) for name in opened.offset_keys())
                entries += [Entry(file, name, tuple(part.get_shape()), part.get_dtype()) for name, part in parts]
        keys = anatomy.keys_of([entry.name for entry in entries])
        self.stored = {keys[entry.name]: entry for entry in entries}
        if len(self.stored) < len(entries):
            raise InputError(
                f"{owner} holds one of its tensors twice. Remove the shards that are left from another save."
            )
        self.is_prefixed = any(_plain(entry.name).startswith(anatomy.prefix) for entry in entries)

    def find(self, key: str) -> Entry | None:
        """A tied tensor may be stored under any of its names."""
        return next((self.stored[own] for own in (key, *self.anatomy.ties.get(key, ())) if own in self.stored), None)

    def entry(self, key: str) -> Entry:
        if not (entry := self.find(key)):
            raise InputError(f"{self.owner} lacks the weights {key}.")
        return entry

    def read(self, key: str) -> Tensor:
        entry = self.entry(key)
        with self._opened(entry.file) as opened:
            return opened.get_tensor(entry.name)

    @contextmanager
    def _opened(self, file: Path) -> Iterator[Any]:
        try:
            # A map that stayed open would keep every member's pages in this process's memory.
            with safe_open(file, "pt") as opened:
                yield opened
        except (OSError, SafetensorError) as error:
            raise InputError(f"The weights of {self.owner} are damaged: {file}: {first_line(error)}") from error


def weight_files(model: str) -> list[Path]:
    """Of a located model, fetched if it is on the hub."""
    if whole := model_file(model, WEIGHTS):
        return [whole]
    if not (index := model_file(model, INDEX)):
        raise InputError(f"{model} has no {WEIGHTS}. Only safetensors weights are read, because a pickle can run code.")
    try:
        names = sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is damaged ({first_line(error)}).") from error
    shards = {name: model_file(model, name) for name in names}
    if lost := [name for name, shard in shards.items() if not shard]:
        raise InputError(f"{model} lacks its shard {lost[0]}.")
    return list(filter(None, shards.values()))


def _plain(name: str) -> str:
    name = WRAPPERS.sub("", name)
    return next((name.removesuffix(old) + new for old, new in OLD_NAMES.items() if name.endswith(old)), name)
