"""Processes for the benchmarks' work."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor


def worker_pool(workers: int = 1, tasks_each: int | None = None) -> ProcessPoolExecutor:
    """Its workers end with their parent, so that a killed benchmark does not disturb the next one's timing."""
    spawning = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(workers, spawning, initializer=_end_with_parent, max_tasks_per_child=tasks_each)


def _end_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
