"""metrics.jsonl and TensorBoard, which get the same figures."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from multicourse.runs.folder import METRICS, TENSORBOARD


class MetricsLog:
    def __init__(self, folder: Path, step: int, size: int) -> None:
        """Go on after `step`, when the file was `size` bytes long. What a killed job logged past that is dropped."""
        self._file = (folder / METRICS).open("ab", buffering=0)
        self._file.truncate(min(size, self._file.tell()))
        self._board = SummaryWriter(folder / TENSORBOARD, purge_step=step + 1 if step else None, flush_secs=10)

    def write(self, step: int, figures: Mapping[str, Any]) -> None:
        figures = finite_or_none(figures)
        self._file.write(json.dumps({"step": step, **figures}).encode() + b"\n")
        for name, value in figures.items():
            if value is not None:
                self._board.add_scalar(name, value, step)

    def settle(self) -> int:
        """Force the log onto the disk, and return its size for a checkpoint to remember."""
        self._board.flush()
        os.fsync(self._file.fileno())
        return self._file.seek(0, os.SEEK_END)

    def close(self) -> None:
        self._file.close()
        with suppress(OSError):  # a full disk has been reported already
            self._board.close()


def finite_or_none(figures: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: value if value is not None and math.isfinite(value) else None for name, value in figures.items()}
