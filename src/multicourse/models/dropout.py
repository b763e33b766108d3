"""Dropout for a CPU, where PyTorch's own draws one number at a time and takes a fifth of a training step.

A step draws one strip of noise, and each mask is a stretch of it that starts at a random place. So a mask costs neither
time nor memory. Its elements are independent, and two masks of a step coincide once in `STARTS` times.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

LEVELS = 1 << 16  # a rate is met to one part in this many
STARTS = 1 << 17

_strips: dict[tuple[float, torch.dtype], tuple[int, Tensor]] = {}  # each with its seed


class QuickDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropped(input, self.p * self.training)


def is_eager_cpu(values: Tensor) -> bool:
    """Elsewhere PyTorch's own operations are the faster, or are about to be fused."""
    return values.device.type == "cpu" and not torch.compiler.is_compiling()


def dropped(values: Tensor, rate: float) -> Tensor:
    if not rate:
        return values
    return values * noise_like(values, rate) if is_eager_cpu(values) else nn.functional.dropout(values, rate)


def add_dropped(residual: Tensor, values: Tensor, rate: float) -> Tensor:
    if rate and is_eager_cpu(values):
        return _AddDropped.apply(residual, values, noise_like(values, rate))
    return residual + dropped(values, rate)


def noise_like(values: Tensor, rate: float) -> Tensor:
    """0 or 1 / (1 - rate). It follows from torch's seed and state, so seeding and recomputation work as usual."""
    start, seed, size = int(torch.randint(STARTS, ())), torch.initial_seed(), values.numel()
    drawn_for, strip = _strips.get((rate, values.dtype), (None, values))
    if drawn_for != seed or len(strip) < STARTS + size:  # a longer strip begins like a shorter one
        bits = np.random.SFC64(seed).random_raw((STARTS + size) // 4 + 1).view(np.uint16)
        survivors = torch.from_numpy(bits >= round(rate * LEVELS)).view(torch.uint8)
        strip = survivors.to(values.dtype).mul_(1 / (1 - rate) if rate < 1 else 0)
        _strips[rate, values.dtype] = seed, strip
    return strip[start : start + size].view(values.shape)


class _AddDropped(torch.autograd.Function):
    """One sweep each way. The gradient of torch.addcmul takes two."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, values: Tensor, noise: Tensor) -> Tensor:
        ctx.save_for_backward(noise)
        return torch.addcmul(residual, values, noise)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad * ctx.saved_tensors[0], None
