"""Splitting a layer's output into its parts, with a backward pass that stays fast when it is compiled.

The compiler would fuse the parts' gradients into their concatenation, and that one kernel is slower than all apart.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def split(values: Tensor, parts: int) -> Sequence[Tensor]:
    """Equal parts of the last dimension."""
    return _Split.apply(values, parts) if torch.compiler.is_compiling() else values.chunk(parts, dim=-1)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, parts: int) -> Sequence[Tensor]:
        return values.chunk(parts, dim=-1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _joined(gradients), None


@torch.library.custom_op("multicourse::joined", mutates_args=())
def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(tuple(parts), dim=-1)


_joined.register_fake(lambda parts: torch.cat(tuple(parts), dim=-1))
