"""How many threads a process should compute with. Imports no torch."""

import os

import joblib
import psutil

from multicourse.train.launcher import imposed_one_thread


def usable_cores() -> int:
    """The user's OMP_NUM_THREADS, or else this rank's share of the physical cores, within any affinity and quota."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) and not imposed_one_thread():
        return int(asked)
    allowed = joblib.cpu_count()  # with `only_physical_cores`, it counts hyperthreads once there is such a limit
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)
