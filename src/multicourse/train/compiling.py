"""torch.compile, a layer at a time. A model's layers share one graph, so its depth costs no time to compile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch._dynamo.exc import TorchDynamoException

from multicourse.console import warn
from multicourse.errors import InputError, MulticourseError, first_line
from multicourse.train.hardware import is_emulated, local_device
from multicourse.train.launcher import wants_compiling
from multicourse.train.layout import Layout

Result = TypeVar("Result")

BACKEND: Any = "inductor"
MOST_GRAPHS = 256  # in a process. A run needs about 20: a few for each pass, and for each vocabulary loss


@cache
def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """Whole, and for fixed shapes."""
    # DDP would have the graph cut up so that gradients come sooner, but a layer is small enough as it is.
    options = torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS, optimize_ddp=False)
    return options(torch.compile(function, fullgraph=True, dynamic=False, backend=BACKEND))


def choose_compiling(asked: bool | None, layout: Layout, *, is_long_run: bool) -> bool:
    """Compiling takes minutes, which only a long run on a GPU repays. accelerate's configuration may ask for it too."""
    device = local_device()
    is_default = (device.type == "cuda" and is_long_run) or wants_compiling()
    if not (is_default if asked is None else asked):
        return False
    if layout.zero_stage == 3:
        obstacle: str | None = "ZeRO-3 gathers weights in the middle of a layer"
    elif is_emulated(layout.precision, device):
        obstacle = f"this CPU has no {layout.precision} instructions"
    else:
        obstacle = _obstacle_to_compiling(device)
    if obstacle and asked:
        raise InputError(f"--compile cannot work: {obstacle}. Leave it out.")
    if obstacle and layout.zero_stage != 3:
        warn(f"The layers are not compiled, and will be slower: {obstacle}.")
    return not obstacle


@contextmanager
def explaining_compiler_errors() -> Iterator[None]:
    try:
        yield
    except TorchDynamoException as error:
        raise MulticourseError(f"Compiling failed: {_cause(error)}. Add --no-compile, and run it again.") from error


@cache
def _obstacle_to_compiling(device: torch.device) -> str | None:
    """Tries it, since it needs a C compiler, and for a GPU also Triton and a recent card."""
    try:
        torch.compile(torch.sin, backend=BACKEND)(torch.zeros(8, device=device))
    except Exception as error:  # each missing tool fails in its own way
        return _cause(error)
    return None


def _cause(error: Exception) -> str:
    return first_line(getattr(error, "inner_exception", error))
