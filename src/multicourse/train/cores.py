"""How many threads a process should compute with. Imports no torch."""

import os

import joblib
import psutil


def usable_cores() -> int:
    """OMP_NUM_THREADS, or else the physical cores, within the process's affinity and its container's quota."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    allowed = joblib.cpu_count()
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
