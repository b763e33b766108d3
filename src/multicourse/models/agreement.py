"""The check that a kernel must pass, on the user's own device, before training relies on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from multicourse.console import warn
from multicourse.errors import first_line

# Of a result's largest element. A GPU may round the inputs of fp32 matrix multiplications as far as fp16 does.
TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.005, torch.float32: 0.005}

Function = Callable[[Tensor], Tensor]


def passes(name: str, check: Callable[[], None], device: torch.device) -> bool:
    """Whether `check` raises nothing. It may be called in the middle of a step, on which it leaves no trace."""
    try:
        with _outside_the_step(device):
            check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a private operator or a compiler can fail in any way
        warn(f"{name} failed its check on this device, so slower code takes its place: {first_line(error)}")
        return False
    return True


def random_input(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype).requires_grad_()


def require_agreement(kernel: Function, plain: Function, inputs: Tensor) -> None:
    """The kernel's output and gradient must be those of `plain` in double precision."""
    found, expected = kernel(inputs), plain(exact_inputs := inputs.detach().double().requires_grad_())
    direction = torch.randn(found.shape, generator=torch.Generator().manual_seed(1)).to(found)
    require_close("output", found, expected)
    (found_gradient,) = torch.autograd.grad(found, inputs, direction)
    (expected_gradient,) = torch.autograd.grad(expected, exact_inputs, direction.double())
    require_close("gradient", found_gradient, expected_gradient)


def require_close(what: str, found: Tensor, expected: Tensor) -> None:
    error = ((found - expected).abs().max() / expected.abs().max()).item()
    if not error <= TOLERANCES[found.dtype]:  # NaN fails too
        raise ArithmeticError(f"its {what} is off by {error:.1%}")


@contextmanager
def _outside_the_step(device: torch.device) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        # Activation checkpointing would count the check's tensors, and miss them when it recomputes.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield
