"""What a run keeps of its training: metrics.jsonl, TensorBoard, other trackers and checkpoints."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from multicourse.config.training import RunSettings
from multicourse.io.ledger import files_below, record
from multicourse.runs.folder import METRICS, TENSORBOARD, RunFolder
from multicourse.runs.trackers import tracking
from multicourse.train.cluster import Cluster
from multicourse.train.engine import Snapshot
from multicourse.train.loop import Position
from multicourse.train.stage import Metrics, finite_or_none


class FolderRecorder:
    """The loop's `Recorder` for a run folder. Only rank 0 writes."""

    def __init__(self, folder: RunFolder, cluster: Cluster, settings: RunSettings) -> None:
        self.path, self.checkpoints = folder.path, folder.checkpoints
        self.cluster, self.settings = cluster, settings
        self._log: MetricsLog

    @contextmanager
    def logging(self, position: Position) -> Iterator[None]:
        def open_log() -> None:
            self._report = stack.enter_context(tracking(self.path, self.settings))
            self._log = stack.enter_context(closing(MetricsLog(self.path, position.step, position.log_size)))

        with ExitStack() as stack:
            self.cluster.on_main(open_log)
            yield

    def log(self, step: int, figures: Metrics) -> None:
        def write() -> None:
            self._log.write(step, figures)
            self._report(step, {name: value for name, value in finite_or_none(figures).items() if value is not None})

        self.cluster.on_main(write)

    def save(self, position: Position, snapshot: Snapshot) -> None:
        def write() -> None:
            position.log_size = self._log.settle()
            notes = snapshot.notes | {"position": asdict(position)}
            self.checkpoints.save(position.step, replace(snapshot, notes=notes), self.settings.keep_checkpoints)

        self.cluster.on_main(write)


class MetricsLog:
    def __init__(self, folder: Path, step: int, size: int) -> None:
        """Go on after `step`, when the file was `size` bytes long. What a killed job logged past that is dropped."""
        record(folder / METRICS)
        self._file = (folder / METRICS).open("ab", buffering=0)
        self._file.truncate(min(size, self._file.tell()))
        earlier = set(files_below(folder / TENSORBOARD))
        self._board = SummaryWriter(folder / TENSORBOARD, purge_step=step + 1 if step else None, flush_secs=10)
        record(*set(files_below(folder / TENSORBOARD)) - earlier)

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
