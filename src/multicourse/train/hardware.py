"""What the machine is good at: the device, the precision, the threads and the allocator."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from multicourse.errors import InputError, MulticourseError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
KEPT_KERNELS = 192  # a step of five courses needs about half as many


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed looks for another, and warns that it found none
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def choose_precision(asked: str, device: torch.device) -> str:
    if asked == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in ("bf16", "fp16"):
        asked = os.environ["ACCELERATE_MIXED_PRECISION"]
    if asked == "fp16" and device.type != "cuda":
        raise InputError("--precision fp16 needs a GPU. Use auto, fp32 or bf16.")
    if asked != "auto":
        return asked
    if has_fast_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


@contextmanager
def tensor_float_32(device: torch.device) -> Iterator[None]:
    """Let a GPU round the inputs of fp32 products to 10 bits, which is several times as fast."""
    products = torch.backends.cuda.matmul
    if device.type != "cuda" or products.fp32_precision == "tf32":
        yield
        return
    products.allow_tf32 = True  # the compiler reads this switch, and refuses to if its successor was set
    try:
        yield
    finally:
        products.allow_tf32 = False


def emulated_matmul(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Wrap forward and backward passes in this, in case the CPU has no instructions for their precision."""
    return _WidenedProducts() if is_emulated(precision, device) else nullcontext()


def is_emulated(precision: str, device: torch.device) -> bool:
    return device.type == "cpu" and precision != "fp32" and not has_fast_bf16(device)


class _WidenedProducts(TorchDispatchMode):
    """Multiplies half-precision matrices in fp32 and rounds the result, as the hardware would.

    PyTorch's own fallback gives the same numbers, but is up to a hundred times slower.
    """

    PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.PRODUCTS and args[0].element_size() == 2:
            return func(*(matrix.float() for matrix in args), **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, which must then clear their pages every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def limit_kept_kernels() -> None:
    """oneDNN keeps half a megabyte for each shape of product, so memory would climb while a step's shapes vary.

    It reads these at a process's first product.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KEPT_KERNELS))


def use_idle_cores() -> None:
    """Launchers allow each process one thread, which suits GPUs. Undo that on a CPU, unless the user chose it."""
    with suppress(psutil.Error):
        parent = psutil.Process().parent()
        command = " ".join(parent.cmdline()).replace("-", "_") if parent else ""
        is_launcher = "ACCELERATE_DYNAMO_BACKEND" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
        if parent and is_launcher and "OMP_NUM_THREADS" not in parent.environ() and "num_cpu_threads" not in command:
            cores = psutil.cpu_count(logical=False) or 1
            if hasattr(os, "sched_getaffinity"):
                cores = min(cores, len(os.sched_getaffinity(0)))
            torch.set_num_threads(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1))


def peak_memory(device: torch.device) -> int | None:
    """Bytes: the most that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def explaining_memory_errors(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        words = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words):
            raise MulticourseError(f"Out of memory. {remedy}") from error
        raise
