"""The weighted mean of several models' tensors, taken one tensor at a time."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from multicourse.errors import InputError
from multicourse.soup.tensors import FLOATS, Tensors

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
