"""A model's safetensors files, read one tensor at a time under names that do not depend on who saved them."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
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


SAMPLED_MATRICES = 6


class TensorMerger:
    def __init__(self, members: Sequence[Tensors], *, body_only: bool = False) -> None:
        """Checks all that the files' headers can tell."""
        self.members, self.anatomy = members, members[0].anatomy
        anatomy = self.anatomy
        every = dict.fromkeys(key for member in members for key in member.stored)
        wanted = [key for key in every if anatomy.is_body(key) or not body_only]
        self.keys = [key for key in wanted if all(member.find(key) for member in members)]
        self.left_out = sorted(every.keys() - self.keys)
        for key in self.keys:
            self._require_alike(key)
        self._require_whole(wanted)
        self.keys = [key for key in self.keys if not self._repeats_a_tied_tensor(key)]
        is_bare = body_only or not members[0].is_prefixed
        self.names = {key: key.removeprefix(anatomy.prefix) if is_bare else key for key in self.keys}

    @property
    def dtype(self) -> torch.dtype:
        """The members' own type, or one that holds them all."""
        kinds = {member.entry(key).dtype for member in self.members for key in self.keys}
        return reduce(torch.promote_types, [FLOATS[kind] for kind in kinds if kind in FLOATS])

    def write(self, path: Path, weights: Sequence[float], dtype: torch.dtype) -> None:
        """Memory: the result, and one tensor of one member."""
        merged = {self.names[key]: self._merged(key, weights, dtype) for key in self.keys}
        save_file(merged, path, metadata={"format": "pt"})

    def slopes(self, gradients: Mapping[str, Tensor]) -> np.ndarray:
        """From a loss's gradient by parameter name, its derivative by each member's weight."""
        slopes = np.zeros(len(self.members))
        for name, key in self.anatomy.keys_of(gradients).items():
            slopes += [float((gradients[name] * member.read(key)).sum(dtype=torch.float64)) for member in self.members]
        return slopes

    def likeness(self, *, of_heads: bool = False) -> list[float]:
        """Each member's correlation with the first, over some matrices of the encoder. Strangers have about 0."""
        first = self.members[0]
        part = (key for key in self.keys if self.anatomy.is_body(key) != of_heads)
        inner = (key for key in part if "embed" not in key and "pooler" not in key)
        matrices = sorted(key for key in inner if len(first.entry(key).shape) == 2 and first.entry(key).dtype in FLOATS)
        sampled = matrices[:: max(len(matrices) // SAMPLED_MATRICES, 1)]
        totals = torch.zeros(len(self.members))
        for key in sampled:
            own = _centred(first.read(key))
            totals += torch.stack([torch.cosine_similarity(own, _centred(one.read(key)), 0) for one in self.members])
        return (totals / len(sampled)).tolist() if sampled else [1.0] * len(self.members)

    def require_finite(self, member: Tensors, keys: Sequence[str]) -> None:
        if spoilt := next((key for key in keys if not _is_finite(member.read(key))), None):
            raise InputError(f"{member.owner} has values that are NaN or infinite, in {spoilt}.")

    def _merged(self, key: str, weights: Sequence[float], dtype: torch.dtype) -> Tensor:
        kinds = {member.entry(key).dtype for member in self.members}
        if not kinds <= FLOATS.keys():
            return self._common_value(key)
        wide = torch.float64 if "F64" in kinds else torch.float32
        # A running mean leaves a tensor that all members agree on exactly as it is, which a sum of shares would not.
        mean, so_far = torch.empty(0), 0.0
        for member, weight in zip(self.members, weights, strict=True):
            if weight:
                tensor = member.read(key).to(wide, copy=not so_far)
                mean = mean.lerp_(tensor, weight / (so_far + weight)) if so_far else tensor
                so_far += weight
        mean = mean.to(dtype)
        if not _is_finite(mean):
            for member in self.members:
                self.require_finite(member, [key])
            raise InputError(f"{key} is too large for {dtype}. Pass --dtype fp32.")
        return mean

    def _common_value(self, key: str) -> Tensor:
        first, *others = self.members
        value = first.read(key).clone()
        for other in others:
            if not torch.equal(value, other.read(key).to(value.dtype)):
                raise InputError(f"{first.owner} and {other.owner} differ in {key}, whole numbers that have no mean.")
        return value

    def _require_alike(self, key: str) -> None:
        first, *others = self.members
        for other in others:
            own, theirs = first.entry(key), other.entry(key)
            if own.shape != theirs.shape:
                raise InputError(
                    f"{first.owner} and {other.owner} have different shapes: {key} is {list(own.shape)} in one and "
                    f"{list(theirs.shape)} in the other."
                )
            if (own.dtype in FLOATS) != (theirs.dtype in FLOATS):
                raise InputError(f"{key} is {own.dtype} in {first.owner} and {theirs.dtype} in {other.owner}.")

    def _require_whole(self, wanted: Sequence[str]) -> None:
        """Only what no model needs may be left out: a pooler, a buffer, or a head that the config does not name."""
        needed = {key for member in self.members for key in member.anatomy.needed}
        for key in sorted(key for key in needed if self.anatomy.is_body(key) or key in wanted):
            if lacking := [member.owner for member in self.members if not member.find(key)]:
                raise InputError(f"{lacking[0]} lacks the weights {key}.")

    def _repeats_a_tied_tensor(self, key: str) -> bool:
        """Some files hold a tied tensor twice. Copies that differ were never tied, and both stay."""
        owner = next((own for own in self.anatomy.ties.get(key, ()) if own in self.keys), key)
        twice = (member for member in self.members if member.entry(key) != member.entry(owner))
        return key != owner and all(torch.equal(member.read(key), member.read(owner)) for member in twice)


def _centred(matrix: Tensor) -> Tensor:
    values = matrix.flatten().float()
    return values - values.mean()


def _is_finite(tensor: Tensor) -> bool:
    """Without a mask of the tensor's size."""
    return not (tensor.numel() and tensor.is_floating_point()) or all(end.isfinite() for end in tensor.aminmax())
