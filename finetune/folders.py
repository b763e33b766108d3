"""Doing a run's work in its folder: starting it, resuming it, or finding it finished."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multicourse.config.settings import Settings
from multicourse.config.training import RunSettings, TrainingSettings
from multicourse.console import say
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.summaries import Summary
from multicourse.models.loading import TASK_MODEL
from multicourse.runs.folder import RunFolder
from multicourse.runs.recorder import FolderRecorder
from multicourse.train.cluster import Cluster
from multicourse.train.layout import Layout
from multicourse.train.loop import Loop
from multicourse.train.snapshot import load_weights
from multicourse.train.stage import Stage
from multicourse.train.stepper import Stepper

PREDICTIONS = "predictions"
# The model and the data are compared by their content, so they may move.
SOURCES = {
    "model",
    "task",
    "tasks",
    "data",
    "train",
    "dev",
    "dev_share",
    "test",
    "sources",
    "corpus",
    "resemble",
    *ReadingSettings.model_fields,
}
FREE_TO_CHANGE = {*RunSettings.model_fields, *SOURCES} - {"precision", "eval_every"}


@dataclass(frozen=True)
class Work:
    """What a run is. Saved work must be of the same."""

    command: str
    settings: Settings
    model: str  # a fingerprint, as is `data`
    data: Any
    members: Sequence[str] = ()
    parts: Sequence[str] = ()  # folders that hold its work, if it has no checkpoints of its own

    def done_in(
        self, path: Path, cluster: Cluster, work: Callable[[RunFolder], Summary], *, overwrite: bool
    ) -> Summary:
        """Do `work`, unless the folder has its result. All ranks call this."""
        sources = {"--model": self.model, "task or data": self.data}
        cluster.require_same(str(sources), "The machines see different data or models.")
        folder = cluster.on_main(lambda: self._opened(path, sources, overwrite))
        if folder.summary:
            say(f"The run in {path} is finished, and was left as it is. --overwrite would start it again.")
            return folder.summary
        summary = work(folder) | {"out": str(path)}
        cluster.on_main(lambda: folder.write_summary(summary))
        return summary

    def _opened(self, path: Path, sources: Mapping[str, Any], overwrite: bool) -> RunFolder:
        folder, decisive = RunFolder(path, overwrite=overwrite), self.settings.model_dump(exclude=FREE_TO_CHANGE)
        folder.require_same(decisive)
        folder.require_same(sources, part="data")
        if not folder.has_work:
            path.mkdir(exist_ok=True)
            record = {"stage": self.command, "settings": decisive, "data": sources, "members": list(self.members)}
            record |= {"parts": list(self.parts)} if self.parts else {}
            folder.start_afresh(record, products=[TASK_MODEL, PREDICTIONS, *self.parts, *folder.members()])
        if not folder.summary:
            folder.write_config(self.settings)
        return folder


def resumed_loop(
    stage: Stage[Any], training: TrainingSettings, layout: Layout, cluster: Cluster, folder: RunFolder
) -> Loop:
    """The loop, at the folder's newest checkpoint if it has one."""
    snapshot = folder.newest_snapshot(cluster) if folder.has_work else None
    if snapshot:
        load_weights(stage.model, snapshot.weights)
    loop = Loop(
        Stepper(stage, training, cluster, layout), FolderRecorder(folder, cluster, training.keep_checkpoints), snapshot
    )
    say(f"Resuming {folder.path} after step {loop.position.step}." if snapshot else f"Writing to {folder.path}")
    return loop
