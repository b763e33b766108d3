"""What the launcher asks of a process: its rank, device, precision and engine, and when to stop.

`accelerate launch` passes its configuration on in environment variables, which only this file reads.
"""

import argparse
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from multicourse.config.settings import read_mapping
from multicourse.console import warn
from multicourse.errors import InputError

STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP")  # by which a person or a scheduler asks a job to end
# Open MPI's and Intel MPI's names for torchrun's variables.
MPI_NAMES = {
    "RANK": ("OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    "WORLD_SIZE": ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    "LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
    "LOCAL_WORLD_SIZE": ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
}


@cache
def warn_once(message: str) -> None:
    """The layout and the device are worked out several times in a run."""
    warn(message)


def world_size() -> int:
    """The number of processes that the launcher started. Known before they meet."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def option(name: str) -> str | None:
    """An option of accelerate's, in lower case, or None for any of its ways to say that nothing was chosen."""
    value = os.environ.get(f"ACCELERATE_{name}", "").lower()
    return None if value in ("", "no", "none", "false", "auto") else value


def wants_cpu() -> bool:
    return option("USE_CPU") is not None


def wants_compiling() -> bool:
    return option("DYNAMO_BACKEND") == "inductor"


def wanted_precision() -> str | None:
    """accelerate passes on `no` also when the user said nothing, which must not cost a GPU its bf16."""
    if os.environ.get("ACCELERATE_MIXED_PRECISION") == "no" and _user_chose_no_mixed_precision():
        return "fp32"
    return option("MIXED_PRECISION")


def wanted_deepspeed() -> str | None:
    """The path of a DeepSpeed file, or the name of the preset for the stage that was asked for."""
    if not option("USE_DEEPSPEED"):
        return None
    if option("DEEPSPEED_CONFIG_FILE"):
        return os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"]
    return None if zero_stage() == 0 else f"zero{zero_stage()}"


def zero_stage() -> int:
    return int(option("DEEPSPEED_ZERO_STAGE") or 2)


def offloading() -> dict[str, Any]:
    """As DeepSpeed's `zero_optimization` has it."""
    devices = {part: option(f"DEEPSPEED_{part.upper()}_DEVICE") for part in ("offload_optimizer", "offload_param")}
    return {part: {"device": device} for part, device in devices.items() if device}


def require_supported() -> None:
    for variable, name in (("USE_FSDP", "FSDP"), ("USE_MEGATRON_LM", "Megatron-LM")):
        if option(variable):
            raise InputError(
                f"accelerate is set up for {name}, which multicourse does not use. To shard the model, launch with "
                "`accelerate launch --use_deepspeed --zero_stage 3`. For DDP, use `accelerate launch --multi_gpu`."
            )
    if (backend := option("DYNAMO_BACKEND")) and not wants_compiling():
        raise InputError(
            f"accelerate is set up to compile with {backend}, and multicourse compiles only with inductor. "
            "Launch with `accelerate launch --dynamo_backend inductor`, or `--dynamo_backend no`."
        )
    if (steps := option("GRADIENT_ACCUMULATION_STEPS")) not in (None, "1"):
        warn_once(f"accelerate's {steps} accumulation steps are ignored: --batch-size is the size of a whole step.")
    if (norm := option("GRADIENT_CLIPPING")) not in (None, "1", "1.0"):  # which is our default too
        warn_once(f"accelerate's gradient clipping of {norm} is ignored. It follows from --clip.")


def imposed_one_thread() -> bool:
    """Whether the launcher, and not the user, set the number of threads."""
    if "ACCELERATE_DYNAMO_BACKEND" not in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    with suppress(psutil.Error):
        if parent := psutil.Process().parent():
            return "OMP_NUM_THREADS" not in parent.environ() and not _launch_flags().num_cpu_threads_per_process
    return False


def adopt_mpi_ranks() -> None:
    """accelerate runs several CPU processes through mpirun, which has its own names for the ranks."""
    if wants_cpu() and "MASTER_ADDR" in os.environ:
        for ours, theirs in MPI_NAMES.items():
            for name in os.environ.keys() & theirs:
                os.environ.setdefault(ours, os.environ[name])


@contextmanager
def handling_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can catch them. In any other, this does nothing."""
    names = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    if "SIGHUP" in names and hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)  # under nohup, the user wants the run to outlive the terminal
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _user_chose_no_mixed_precision() -> bool:
    flags = _launch_flags()
    if flags.mixed_precision:
        return True
    from accelerate.commands.config.config_args import default_config_file

    file = Path(flags.config_file or default_config_file)
    chosen = read_mapping(file).get("mixed_precision") if file.is_file() else None
    return chosen in ("no", False)  # unquoted, YAML makes it False


def _launch_flags() -> argparse.Namespace:
    """The options on the launcher's own command line."""
    parser, words = argparse.ArgumentParser(add_help=False, allow_abbrev=False), []
    for name in ("config_file", "mixed_precision", "num_cpu_threads_per_process"):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", nargs="?")
    with suppress(psutil.Error):
        if parent := psutil.Process().parent():
            words = parent.cmdline()
    return parser.parse_known_args(words)[0]


adopt_mpi_ranks()  # at once, since the first message already asks which rank this is
