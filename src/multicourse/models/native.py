"""Our fused CPU kernels, in native.c. gcc builds them at their first use. Without it, PyTorch's operations serve."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from multicourse.models.agreement import passes, random_input, require_agreement, require_close
from multicourse.models.dropout import is_eager_cpu

SOURCE = Path(__file__).with_suffix(".c")
FLAGS = "-O2", "-fpeel-loops", "-mavx2", "-mfma", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"
TILE = 16  # attention and the gated GELU take widths that are multiples of this
NARROWEST = 192  # columns. Toy models do not repay the second that the build takes
DTYPES = torch.float32, torch.bfloat16
CPU = torch.device("cpu")


@cache
def library() -> ctypes.CDLL | None:
    """Only gcc on Linux is sure to share PyTorch's OpenMP threads. A second pool would fight them for the cores."""
    compiler = shutil.which("gcc")
    if not (compiler and sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")):
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "native.so")
            subprocess.run([compiler, *FLAGS, SOURCE, "-o", built], check=True, capture_output=True)
            return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError):
        return None


def serves(values: Tensor) -> bool:
    """Whether the kernels that work along the last dimension take this tensor."""
    is_wide = is_eager_cpu(values) and values.shape[-1] >= NARROWEST
    return is_wide and values.dtype in DTYPES and library() is not None and _row_kernels_work(values.dtype)


def gated_gelu(both: Tensor) -> Tensor:
    """[..., 2 x width] -> [..., width]: the GELU of the first half, times the second."""
    return _GatedGelu.apply(both.contiguous())


def block_sums(logits: Tensor, block: int, temperature: float) -> tuple[Tensor, Tensor]:
    """Each row's highest logit [tokens, 1], and its sums of exp((logit - highest) / temperature) [tokens, blocks]."""
    tokens, size = logits.shape
    peaks, sums = (logits.new_empty(tokens, width, dtype=torch.float32) for width in (1, -(-size // block)))
    _call("block_sums", logits.contiguous(), peaks, sums, tokens, size, block, float(temperature))
    return peaks, sums


def scaled_exponentials(logits: Tensor, peaks: Tensor, factors: Tensor) -> Tensor:
    """exp(logits - peaks) * factors. The last two are [tokens, 1]."""
    result = logits.new_empty(logits.shape)
    columns = peaks.float().contiguous(), factors.float().contiguous()
    _call("scaled_exponentials", logits.contiguous(), *columns, result, *logits.shape)
    return result


def attention(
    qkv: Tensor, rotation: tuple[Tensor, Tensor] | None, boundaries: Tensor, window: int, width: int, rate: float
) -> Tensor:
    """`qkv` [rows, length, 3 x heads x width] -> [rows, length, heads x width]. No span may cross the end of a row.

    attention.py makes `rotation` and `boundaries`.
    """
    cos, sin = (table.to(qkv.dtype).contiguous() for table in rotation) if rotation else (None, None)
    seed = int(torch.randint(1 << 32, ())) if rate else 0
    return _Attention.apply(qkv.contiguous(), cos, sin, boundaries, window, width, seed, float(rate))


@cache
def _row_kernels_work(dtype: torch.dtype) -> bool:
    def plain(both: Tensor) -> Tensor:
        signal, gate = both.chunk(2, dim=-1)
        return nn.functional.gelu(signal) * gate

    def check() -> None:
        require_agreement(gated_gelu, plain, random_input(5, 4 * TILE, dtype=dtype, device=CPU))
        logits = random_input(5, 21, dtype=dtype, device=CPU).detach()
        peaks, sums = block_sums(logits, TILE, 1)
        softmax = scaled_exponentials(logits, peaks, 1 / sums.sum(dim=1, keepdim=True))
        require_close("softmax", softmax, logits.double().softmax(dim=1))

    return passes("Our CPU kernel for activations", check, CPU)


def _call(name: str, first: Tensor, *others: Tensor | float | None) -> None:
    """Every kernel ends its arguments with whether the tensors are in bf16, and the number of threads."""
    arguments = first, *others, first.dtype == torch.bfloat16, torch.get_num_threads()
    _function(name)(*map(_as_c_argument, arguments))


def _function(name: str) -> Any:
    return getattr(library(), name)


def _as_c_argument(value: Tensor | float | None) -> Any:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if value is None:
        return ctypes.c_void_p()
    return ctypes.c_long(value) if isinstance(value, int) else ctypes.c_double(value)


class _GatedGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        output = both.new_empty(*both.shape[:-1], both.shape[-1] // 2)
        _call("gated_gelu", both, None, output, output.shape[:-1].numel(), output.shape[-1])
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        grad_both = torch.empty_like(both)
        _call("gated_gelu", both, grad.contiguous(), grad_both, grad.shape[:-1].numel(), grad.shape[-1])
        return grad_both


class _Attention(torch.autograd.Function):
    """It keeps only its input for the backward pass."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor | None, sin: Tensor | None, spans: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(qkv, cos, sin, spans)
        ctx.options = options
        return _attend(None, qkv, cos, sin, spans, *options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _attend(grad.contiguous(), *ctx.saved_tensors, *ctx.options), *[None] * 7


def _attend(
    grad: Tensor | None,
    qkv: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    boundaries: Tensor,
    window: int,
    width: int,
    seed: int,
    rate: float,
) -> Tensor:
    """The context or, given its gradient, the gradient of `qkv`."""
    rows, length, heads = qkv.shape[0], qkv.shape[1], qkv.shape[2] // (3 * width)
    result = qkv.new_empty(rows, length, heads * width) if grad is None else torch.empty_like(qkv)
    floats = _function("attention_scratch")(ctypes.c_long(length), ctypes.c_long(width))
    scratch = torch.empty(torch.get_num_threads(), floats, dtype=torch.float32)
    sizes = len(boundaries) - 1, length, heads, width, window
    _call("attention", qkv, cos, sin, grad, result, boundaries, scratch, *sizes, seed, rate)
    return result
