"""`multicourse finetune`: check everything, then take each task's runs in turn, passing over those that are done.

Folders nest: a suite holds a folder for each task, and a task with a grid or several seeds holds one for each run.
"""

import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from multicourse.console import say, warn
from multicourse.errors import InputError
from multicourse.finetune import summaries
from multicourse.finetune.augment.augmenter import Augmenter, require_editable
from multicourse.finetune.data.training_data import TrainingData, read_training_data
from multicourse.finetune.folders import PREDICTIONS, Work
from multicourse.finetune.model.export import SourceModel
from multicourse.finetune.model.start import saved_head
from multicourse.finetune.model.task_model import inference_config
from multicourse.finetune.recipe import LESS_MEMORY, loop_settings, planned_runs
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.single_run import SingleRun
from multicourse.finetune.summaries import Summary
from multicourse.finetune.task.task import task_names
from multicourse.io.atomic import new_folder, remove_folder
from multicourse.models.loading import TASK_MODEL
from multicourse.runs.folder import CHECKPOINTS, RunFolder, claim_run_folder, protect_inputs
from multicourse.train.cluster import Cluster, join_cluster
from multicourse.train.hardware import explaining_memory_errors
from multicourse.train.layout import Layout
from multicourse.train.loop import DivergedError

STAGE = "finetune"


@dataclass(frozen=True)
class Plan:
    """One task's work."""

    settings: FinetuneSettings
    data: TrainingData
    runs: dict[str, FinetuneSettings]
    augmenter: Augmenter | None

    @property
    def first(self) -> FinetuneSettings:
        return next(iter(self.runs.values()))


def finetune_model(settings: FinetuneSettings) -> dict[str, Any]:
    """Fine-tune a model, or resume doing so, and return the summary. Under a launcher, every rank calls it."""
    deadline = time.monotonic() + 60 * (settings.max_minutes or math.inf)
    protect_inputs(settings, settings.model)
    with explaining_memory_errors(LESS_MEMORY), ExitStack() as stack:
        folder = None if settings.dry_run else stack.enter_context(claim_run_folder(settings, STAGE))
        origin, plans = _planned(settings)
        layouts = [Layout.plan(loop_settings(plan.first, 1, 1)) for plan in plans.values()]  # checks the batch sizes
        cluster = stack.enter_context(join_cluster(even_alone=layouts[0].deepspeed is not None))
        if folder is None:
            return _rehearsed(origin, plans)
        # Without --out, only rank 0 knows the folder's name.
        path = cluster.on_main(lambda: folder.path)
        summary = Job(origin, cluster, deadline).everything(path, settings, plans)
    if not summary["finished"]:
        say(f"Saved and stopped. To resume, run the same command with --out {path}")
    return summary


def _planned(settings: FinetuneSettings) -> tuple[SourceModel, dict[str, Plan]]:
    names: Sequence[str | None] = task_names(settings.task)
    if len(names) > 1 and (settings.train or settings.dev):
        raise InputError("--train and --dev are the files of one task. For several, name their folder with --data.")
    read = [(name, read_training_data(settings, name)) for name in names or [None]]
    origin, plans = SourceModel.load(settings.model), {}
    if augmenter := Augmenter.load(settings) if settings.augment else None:
        settings = settings.replace(synonyms=augmenter.source)  # so that a run does not resume with another
    for name, data in read:
        if augmenter:
            require_editable(data.task.kind)
        if data.task.name in plans:
            raise InputError(f"--task has two tasks called {data.task.name}.")
        saved_head(origin, data.task, settings.head)  # checks --head
        own = settings.replace(task=[name] if name else [])
        usage = inference_config(own, data.task, None, origin.config, origin.tokenizer)
        plans[data.task.name] = Plan(own, data, planned_runs(own, data, origin.config, usage), augmenter)
    return origin, plans


def _rehearsed(origin: SourceModel, plans: Mapping[str, Plan]) -> Summary:
    tasks = {}
    for name, plan in plans.items():
        timed = SingleRun(plan.first, plan.data, origin, plan.augmenter).rehearse()
        repeats = sum(run.epochs[0] for run in plan.runs.values()) / plan.first.epochs[0]
        tasks[name] = timed | {"runs": len(plan.runs), "expected_seconds": timed["expected_seconds"] * repeats}
    if len(tasks) == 1:
        return next(iter(tasks.values()))
    return {"dry_run": True, "tasks": tasks, "expected_seconds": sum(own["expected_seconds"] for own in tasks.values())}


@dataclass
class Job:
    origin: SourceModel
    cluster: Cluster
    deadline: float
    is_stopping: bool = False

    def everything(self, path: Path, settings: FinetuneSettings, plans: Mapping[str, Plan]) -> Summary:
        if len(plans) == 1:
            return self._task(path, *plans.values(), overwrite=settings.overwrite)

        def suite(_: RunFolder) -> Summary:
            tasks = self._in_turn({name: partial(self._task, path / name, plan) for name, plan in plans.items()})
            return {"finished": True} | summaries.of_suite(tasks) if len(tasks) == len(plans) else _unfinished(tasks)

        data = {name: plan.data.fingerprint for name, plan in plans.items()}
        return self._in_folder(path, settings, data, list(plans), suite, overwrite=settings.overwrite)

    def _task(self, path: Path, plan: Plan, *, overwrite: bool = False) -> Summary:
        if len(plan.runs) == 1:
            return self._run(path, plan, plan.first, overwrite=overwrite)

        def sweep(_: RunFolder) -> Summary:
            say(f"{plan.data.task.name}: {len(plan.runs)} runs.")
            runs = self._in_turn(
                {name: partial(self._member, path / name, plan, run) for name, run in plan.runs.items()}
            )
            if len(runs) < len(plan.runs):
                return _unfinished(runs)
            summary = summaries.of_sweep(runs)
            self.cluster.on_main(lambda: _copy_results(path / summary["best_run"], path))
            return {"finished": True} | summary

        return self._in_folder(path, plan.settings, plan.data.fingerprint, list(plan.runs), sweep, overwrite=overwrite)

    def _member(self, path: Path, plan: Plan, settings: FinetuneSettings) -> Summary:
        try:
            summary = self._run(path, plan, settings)
        except DivergedError:  # too high a rate is a result, and the rest of the grid goes on
            warn(f"{path} diverged, and is left out.")
            summary = {"finished": True, "diverged": True}
        if summary["finished"]:  # a grid's checkpoints would fill the disk
            self.cluster.on_main(lambda: remove_folder(path / CHECKPOINTS))
        return summary

    def _run(self, path: Path, plan: Plan, settings: FinetuneSettings, *, overwrite: bool = False) -> Summary:
        def train(folder: RunFolder) -> Summary:
            run = SingleRun(settings, plan.data, self.origin, plan.augmenter)
            summary = run.run(folder, self.deadline)
            self.is_stopping = run.interrupted
            return summary

        return self._in_folder(path, settings, plan.data.fingerprint, [], train, overwrite=overwrite)

    def _in_turn(self, parts: Mapping[str, Callable[[], Summary]]) -> dict[str, Summary]:
        """The summaries of those that finish before the job is told to stop."""
        finished = {}
        for name, part in parts.items():
            if self.is_stopping or not (summary := part())["finished"]:
                break
            finished[name] = summary
        return finished

    def _in_folder(
        self,
        path: Path,
        settings: FinetuneSettings,
        data: Any,
        members: list[str],
        work: Callable[[RunFolder], Summary],
        *,
        overwrite: bool,
    ) -> Summary:
        identity = Work(STAGE, settings, self.origin.fingerprint, data, members)
        return identity.done_in(path, self.cluster, work, overwrite=overwrite)


def _unfinished(parts: Mapping[str, Summary]) -> Summary:
    return {"finished": False, "done": list(parts)}


def _copy_results(run: Path, to: Path) -> None:
    for name in (TASK_MODEL, PREDICTIONS):
        with new_folder(to / name) as copy:
            shutil.copytree(run / name, copy, dirs_exist_ok=True)
