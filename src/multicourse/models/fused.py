"""Fused operations for a CPU, on the loops of loops.py. Matrix multiplication stays with PyTorch."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from multicourse.models.agreement import passes, random_input, require_agreement, require_close
from multicourse.models.dropout import is_eager_cpu

NARROWEST = 192  # columns. Toy models do not repay the time that Numba takes to start
DTYPES = torch.float32, torch.bfloat16
CPU = torch.device("cpu")


def serves(values: Tensor) -> bool:
    """Whether the operations that work along the last dimension take this tensor."""
    is_wide = is_eager_cpu(values) and values.shape[-1] >= NARROWEST
    return is_wide and values.dtype in DTYPES and _row_operations_work(values.dtype)


def gelu(inputs: Tensor) -> Tensor:
    return _Activation.apply(inputs.reshape(-1, inputs.shape[-1]), "gelu").view(inputs.shape)


def gated_gelu(both: Tensor) -> Tensor:
    """[..., 2 x width] -> [..., width]: the GELU of the first half, times the second."""
    width = both.shape[-1] // 2
    return _Activation.apply(both.reshape(-1, 2, width), "gated_gelu").view(*both.shape[:-1], width)


def block_sums(logits: Tensor, peaks: Tensor, block: int, temperature: float) -> Tensor:
    """Each row's sums of exp((logit - peak) / temperature) [tokens, blocks]. `peaks` is [tokens, 1], in fp32."""
    sums = peaks.new_empty(len(logits), -(-logits.shape[1] // block))
    return _run("block_sums", logits, peaks, block, float(temperature), sums)


def scale_exponentials(logits: Tensor, peaks: Tensor, factors: Tensor) -> Tensor:
    """Overwrites contiguous logits with exp(logits - peaks) * factors. The last two are [tokens, 1]."""
    torch.autograd.graph.increment_version(logits)  # so that a backward pass which still needs them fails
    return _run("scale_exponentials", peaks.float(), factors.float(), logits)


def split_heads(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[rows, length, 3 x heads x width] -> query, key and value, each [rows, heads, length, width] and contiguous.

    Each is rotated by its own tables [3, length, width / 2] in fp32, which may also scale it.
    """
    return _SplitHeads.apply(qkv, cos, sin)


class Steps:
    """What attention on a CPU is made of, in both passes. Tensors are [rows, heads, length, ...]."""

    def scores(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right.mT

    def weights(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        scores = self.scores(query, key)
        return (scores if mask is None else scores.add_(mask)).softmax(-1)

    def sums(self, weights: Tensor, values: Tensor, *, transposed: bool = False) -> Tensor:
        return (weights.mT if transposed else weights) @ values


class FusedSteps(Steps):
    def weights(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        return _run("softmax", mask, self.scores(query, key))


class BandSteps(FusedSteps):
    """Masks, scores and weights are [..., length, 2 x window + 1], and hold only the keys in each window."""

    def __init__(self, window: int) -> None:
        self.keys = 2 * window + 1

    def scores(self, left: Tensor, right: Tensor) -> Tensor:
        band = left.new_empty(left.shape[:-2].numel(), left.shape[-2], self.keys)
        return _run("window_products", left.flatten(0, -3), right.flatten(0, -3), band).view(*left.shape[:-1], -1)

    def sums(self, weights: Tensor, values: Tensor, *, transposed: bool = False) -> Tensor:
        flat = values.flatten(0, -3)
        return _run("window_sums", weights.flatten(0, -3), flat, transposed, flat.new_empty(flat.shape)).view_as(values)


@cache
def _row_operations_work(dtype: torch.dtype) -> bool:
    def plain(both: Tensor) -> Tensor:
        signal, gate = both.chunk(2, dim=-1)
        return nn.functional.gelu(signal) * gate

    def check() -> None:
        require_agreement(gated_gelu, plain, random_input(5, 150, dtype=dtype, device=CPU))
        logits = random_input(5, 150, dtype=dtype, device=CPU).detach()
        peaks = logits.amax(dim=1, keepdim=True).float()
        totals = block_sums(logits, peaks, 64, 1).sum(dim=1, keepdim=True)
        require_close("softmax", scale_exponentials(logits.clone(), peaks, 1 / totals), logits.double().softmax(dim=1))

    return passes("Our CPU kernel for activations", check, CPU)


def _run(name: str, *arguments: Any) -> Tensor:
    """The last argument is a contiguous tensor, which the loop fills."""
    getattr(_loops(torch.get_num_threads()), name)(*map(_as_array, arguments))
    return arguments[-1]


def _loops(threads: int) -> Any:
    import numba  # which only a CPU needs

    from multicourse.models import loops

    if numba.get_num_threads() != threads:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # they share OpenMP's threads, whose number Numba changes when it starts
    return loops


def _as_array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    value = value.detach().contiguous()
    return (value.view(torch.uint16) if value.dtype == torch.bfloat16 else value).numpy()


class _Activation(torch.autograd.Function):
    """[tokens, ..., width] -> [tokens, width]"""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, name: str) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.name = name
        return _run(name, inputs, inputs.new_empty(len(inputs), inputs.shape[-1]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (inputs,) = ctx.saved_tensors
        return _run(f"{ctx.name}_backward", inputs, grad, inputs.new_empty(inputs.shape)), None


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        by_token = qkv.unflatten(2, (3, -1, 2, cos.shape[2]))
        rows, length, _, heads, _, half = ctx.shape = by_token.shape
        ctx.save_for_backward(cos, sin)
        parts = _run("split_heads", by_token, cos, sin, qkv.new_empty(3, rows, heads, length, 2, half))
        return parts.flatten(4).unbind()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        result, (cos, sin) = grads[0].new_empty(ctx.shape), ctx.saved_tensors
        for part, grad in enumerate(grads):
            _run("join_heads", grad.unflatten(3, (2, -1)), cos, sin, part, result)
        return result.flatten(2), None, None
