"""A job that trains: the loop in a run folder, with its log and its checkpoints, and then an export and a score."""

import gc
from abc import abstractmethod
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from multicourse.config.training import TrainingSettings
from multicourse.console import hushed, say, warn
from multicourse.runs.driver import Job, JobSettings, Run
from multicourse.runs.folder import RunFolder, Summary, open_ledger
from multicourse.runs.recorder import FolderRecorder
from multicourse.train.cluster import Cluster, join_cluster
from multicourse.train.engine import Snapshot, load_weights
from multicourse.train.layout import Layout
from multicourse.train.loop import Loop, Position
from multicourse.train.stage import Metrics, Stage
from multicourse.train.stepper import Stepper, dry_run


@dataclass(frozen=True)
class Training:
    """What the loop needs."""

    stage: Stage[Any]
    settings: TrainingSettings
    layout: Layout
    facts: Summary  # for the summary
    start: Snapshot | None = None  # another run's checkpoint, for a run that has none of its own
    evaluates: bool = True  # false if no row is held out


@dataclass(frozen=True)
class Trained:
    """What the loop leaves."""

    summary: Summary
    position: Position
    weights: dict[str, Tensor]  # on rank 0: those of the best evaluation, or else the last
    evaluation: Metrics  # of those weights
    stopped_early: bool


class _StoppedError(Exception):
    """The run has to stop before a further loop is finished."""


class TrainingJob(Job[JobSettings]):
    keeps_best = True  # so that a checkpoint has a further copy of the weights

    @abstractmethod
    def training(self, *, resumed: bool) -> Training:
        """The stage with its first weights, which a checkpoint's will replace if it is `resumed`."""

    def continued(self, run: Run, trained: Trained) -> Trained:
        """What to export, once the loop is finished. All ranks call this, and it may call `train_further`."""
        return trained

    def conclude(self, trained: Trained) -> Summary:
        """Settle what the export needs from the finished training, and say so for the summary. All ranks call this."""
        return {}

    @abstractmethod
    def export(self, folder: RunFolder, trained: Trained) -> None:
        """Write the finished model, on rank 0."""

    def score(self, run: Run, trained: Trained) -> Summary:
        """What the summary says of the exported model. All ranks call this."""
        return {}

    def joined(self) -> AbstractContextManager[Cluster]:
        return join_training_cluster(self.settings)

    def prepare(self, run: Run) -> None:
        resumed = _newest_snapshot(run, run.folder) if run.is_resumed else None
        self._open_loop(run, run.folder, self.training(resumed=resumed is not None), resumed)

    def run(self, run: Run) -> Summary:
        trained = self._train(run)
        self._summary = trained.summary
        if not trained.summary["finished"]:
            return trained.summary
        try:
            trained = self.continued(run, trained)
        except _StoppedError:
            return trained.summary | {"finished": False}
        trained.summary.update(self.conclude(trained))
        run.cluster.on_main(lambda: self.export(run.folder, trained))
        return trained.summary | self.score(run, trained)

    def train_further(self, run: Run, name: str, training: Training) -> Trained:
        """Run or resume another loop, whose log and checkpoints lie in the run's subfolder `name`."""
        if run.deadline.is_reached:
            raise _StoppedError
        folder = RunFolder(run.folder.path / name)
        run.cluster.on_main(lambda: folder.path.mkdir(exist_ok=True))
        resumed = _newest_snapshot(run, folder) if run.cluster.on_main(folder.checkpoints.steps) else None
        self._open_loop(run, folder, training, resumed)
        trained = self._train(run)
        self._summary.setdefault("further", {})[name] = {key: trained.summary[key] for key in ("steps", "seconds")}
        if not trained.summary["finished"]:
            raise _StoppedError
        return trained

    def dry_run(self) -> Summary:
        self.plan(None)
        with self.joined() as cluster:
            training = self.training(resumed=False)
            if training.start:  # its weights decide how much work a step is
                load_weights(training.stage.model, training.start.weights)
            timed = dry_run(training.stage, training.settings, cluster, training.layout, copies=3 + self.keeps_best)
        return training.facts | timed

    def _open_loop(self, run: Run, folder: RunFolder, training: Training, resumed: Snapshot | None) -> None:
        if snapshot := resumed or training.start:
            load_weights(training.stage.model, snapshot.weights)
        stepper = Stepper(training.stage, training.settings, run.cluster, training.layout)
        recorder = FolderRecorder(folder, run.cluster, training.settings)
        self._loop, self._facts = Loop(stepper, recorder, resumed, evaluates=training.evaluates), training.facts
        if training.start and not resumed:
            self._loop.engine.restore(training.start)

    def _train(self, run: Run) -> Trained:
        try:
            return self._run_loop(run, self._loop)
        finally:
            del self._loop
            gc.collect()  # the device needs room for the exported model, and then for the next run

    def _run_loop(self, run: Run, loop: Loop) -> Trained:
        path = loop.recorder.path
        say(f"Resuming {path} after step {loop.position.step}." if loop.position.step else f"Writing to {path}")
        with closing(loop.engine):
            summary = loop.run(run.deadline.at) | self._facts
            run.deadline.is_reached = loop.interrupted
            needs_last = self.keeps_best and summary["finished"] and not loop.position.best_step
            weights = loop.engine.weights() if needs_last else loop.best_weights
            evaluation = loop.position.best_evaluation or loop.position.evaluation
            return Trained(summary, loop.position, weights, evaluation, stopped_early=loop.progress < 1)


def check_devices(settings: Any) -> None:
    """Refuse what the devices cannot do, before the size of a step is known."""
    Layout.of_batch(1, precision=settings.precision, deepspeed=settings.deepspeed)


def join_training_cluster(settings: Any) -> AbstractContextManager[Cluster]:
    """DeepSpeed needs a process group, even in a lone process."""
    with hushed():
        uses_deepspeed = Layout.of_batch(1, deepspeed=settings.deepspeed).deepspeed is not None
    return join_cluster(even_alone=uses_deepspeed)


def _newest_snapshot(run: Run, folder: RunFolder) -> Snapshot | None:
    """Damaged checkpoints are set aside."""
    checkpoints = folder.checkpoints

    def choose() -> int | None:
        step = checkpoints.newest_sound()
        open_ledger(run.folder.path)
        checkpoints.set_aside_after(step or 0)
        return step

    if step := run.cluster.on_main(choose):
        return checkpoints.load(step)
    warn("No checkpoint is sound, so the run starts again from step 0.")
    return None
