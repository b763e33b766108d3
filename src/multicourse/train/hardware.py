"""What the machine is good at: the device, the precision, the threads and the allocator."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from multicourse.errors import InputError, MulticourseError
from multicourse.train import launcher
from multicourse.train.cores import usable_cores

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
KEPT_KERNELS = 192  # a step of five courses needs about half as many
OTHER_BUILD = (
    "Install a build of PyTorch that suits the card and its driver, from https://pytorch.org/get-started/locally"
)


def local_device() -> torch.device:
    """This process's device, made ready. Everything that runs a model asks for it first."""
    if launcher.wants_cpu() or not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed looks for another, and warns that it found none
        _warn_of_unusable_gpu()
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    _require_kernels(device)
    # cuDNN's attention, the first choice on an H100, takes a second to plan for each new shape of batch, and gives
    # NaN gradients for some masked rows. The switch holds for the whole process, and so for stock models too.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def device_memory(device: torch.device) -> int:
    """A GPU's bytes, in all. What is free would differ from one start to the next, and with it the micro-batches."""
    return torch.cuda.get_device_properties(device).total_memory


@cache
def _warn_of_unusable_gpu() -> None:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if launcher.wants_cpu() or is_hidden or not (program := shutil.which("nvidia-smi")):
        return
    query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, errors="replace", check=False)
    if answer.returncode == 0 and answer.stdout.strip():
        card, _, driver = answer.stdout.splitlines()[0].rpartition(", ")
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        launcher.warn_once(
            f"This machine has a GPU ({card}, driver {driver}) that PyTorch {torch.__version__} cannot use, so this "
            f"runs on the CPU. That PyTorch {build}. {OTHER_BUILD}"
        )


@cache
def _require_kernels(device: torch.device) -> None:
    """PyTorch calls a card available even if it has no code for it, and then fails in the first operation."""
    built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor < min(built_for, default=0):
        raise InputError(
            f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}. "
            f"{OTHER_BUILD}, or set CUDA_VISIBLE_DEVICES=-1 to run on the CPU."
        )


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def choose_precision(asked: str, device: torch.device, configured: str | None = None) -> str:
    """`auto` follows accelerate's configuration, then what a DeepSpeed file has `configured`, then the hardware."""
    if asked == "fp16" and device.type != "cuda":
        raise InputError("--precision fp16 needs a GPU. Use auto, fp32 or bf16.")
    fastest = _fastest_precision(device)
    lacks_bf16 = device.type == "cuda" and fastest != "bf16"  # PyTorch would emulate it slowly, and not compile it
    if asked == "bf16" and lacks_bf16:
        raise InputError(f"This GPU has no bf16. Leave out --precision, and it runs in {fastest}.")
    if asked != "auto":
        return asked
    wanted = launcher.wanted_precision() or configured or fastest
    if wanted not in DTYPES or (wanted == "fp16" and device.type != "cuda") or (wanted == "bf16" and lacks_bf16):
        launcher.warn_once(f"The configured {wanted} is not supported on this device, so this runs in {fastest}.")
        return fastest
    if wanted == "fp32" != fastest:
        launcher.warn_once(
            f"accelerate's mixed_precision is 'no', so this runs in fp32. --precision {fastest} is faster."
        )
    return wanted


def _fastest_precision(device: torch.device) -> str:
    if has_fast_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


@contextmanager
def tensor_float_32(device: torch.device) -> Iterator[None]:
    """Let a GPU round the inputs of fp32 matrix multiplications to 10 bits, which is several times as fast."""
    matmul = torch.backends.cuda.matmul
    if device.type != "cuda" or matmul.fp32_precision == "tf32":
        yield
        return
    matmul.allow_tf32 = True  # the compiler reads this switch, and refuses to if its successor was set
    try:
        yield
    finally:
        matmul.allow_tf32 = False


def emulated_matmul(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Wrap forward and backward passes in this, in case the CPU has no instructions for their precision."""
    return _Fp32Matmul() if is_emulated(precision, device) else nullcontext()


def is_emulated(precision: str, device: torch.device) -> bool:
    return device.type == "cpu" and precision != "fp32" and not has_fast_bf16(device)


class _Fp32Matmul(TorchDispatchMode):
    """Multiplies half-precision matrices in fp32 and rounds the result, as the hardware would.

    PyTorch's own fallback gives the same numbers, but is up to a hundred times slower.
    """

    MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.MATMULS and args[0].element_size() == 2:
            return func(*(matrix.float() for matrix in args), **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


class Fp32Sums(TorchDispatchMode):
    """For a backward pass on a CPU with half-precision weights, whose gradients these operators sum in that precision.

    In bf16, a sum of ones stalls at 256, however many tokens there are. A GPU's kernels sum in fp32.
    """

    SUMS = (torch.ops.aten.native_layer_norm_backward.default, torch.ops.aten.embedding_dense_backward.default)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self.SUMS or args[0].element_size() != 2:
            return func(*args, **(kwargs or {}))
        widened = tree_map_only(
            torch.Tensor, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, args
        )
        return tree_map_only(torch.Tensor, lambda result: result.to(args[0].dtype), func(*widened, **(kwargs or {})))


def tune_for_cpu(device: torch.device) -> None:
    if device.type == "cpu":
        keep_freed_memory()
        use_idle_cores()


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, which must then clear their pages every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def limit_kept_kernels() -> None:
    """oneDNN keeps half a megabyte for each shape of multiplication, so memory would climb while shapes vary.

    It reads these at a process's first matrix multiplication.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KEPT_KERNELS))


def use_idle_cores() -> None:
    """Launchers allow each process one thread, which suits GPUs. Undo that on a CPU, unless the user chose it."""
    if launcher.imposed_one_thread():
        torch.set_num_threads(usable_cores())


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
