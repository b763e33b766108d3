"""One fine-tuning run: train on a task, export the best weights as a model, and score that model."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch

from multicourse.config.settings import NOT_YET_MADE
from multicourse.console import counted, say
from multicourse.errors import InputError
from multicourse.finetune.augment.augmenter import Augmenter, OnTheFlyAugmenter, require_editable
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.data.training_data import TrainingData, read_training_data
from multicourse.finetune.loader import TaskLoader
from multicourse.finetune.model.export import SourceModel, export_model
from multicourse.finetune.model.heads import read_trained_on
from multicourse.finetune.model.start import first_network, saved_head, training_kind
from multicourse.finetune.model.task_model import SavedModel
from multicourse.finetune.predict.evaluate import expect_all, predictions_of, write_all
from multicourse.finetune.predict.files import PredictionFile, write_mistakes
from multicourse.finetune.recipe import MICRO_BATCH_SCALE, loop_settings, with_defaults, without_window_defaults
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.stage import Finetuning
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.kind import require_applicable
from multicourse.finetune.task.leakage import NOTHING, TrainedOn
from multicourse.finetune.task.metrics import result
from multicourse.finetune.task.subsets import subset
from multicourse.models.loading import TASK_MODEL
from multicourse.runs.driver import Job, Plan, Run
from multicourse.runs.folder import RunFolder, Summary
from multicourse.runs.training import Trained, Training, TrainingJob, check_devices
from multicourse.train.engine import load_weights
from multicourse.train.layout import Layout

PREDICTIONS = "predictions"
MODEL, DATA = "--model", "task or data"  # the inputs of every run that starts from a model and labelled data
# These name the model and the data, which are compared by their content. --eval-every decides the best checkpoint.
FREE_TO_CHANGE = (Job.free_to_change - {"eval_every"}) | {
    *("model", "task", "tasks", "data", "train", "dev", "dev_share", "resemble"),
    *ReadingSettings.model_fields,
}


def trained_on(model: str) -> TrainedOn:
    return NOTHING if model == NOT_YET_MADE else read_trained_on(model)


class TaskInputs:
    """A task's data and the model to start from. Each is read when it is first needed, once for all the task's runs."""

    def __init__(self, settings: FinetuneSettings, load_source: Callable[[], SourceModel] | None = None) -> None:
        self.settings = settings
        self.is_in_suite = load_source is not None
        self.load_source = load_source or cache(partial(SourceModel.load, settings.model))

    @property
    def source(self) -> SourceModel:
        return self.load_source()

    @cached_property
    def data(self) -> TrainingData:
        return read_training_data(self.settings, next(iter(self.settings.task), None), trained_on(self.settings.model))

    def check(self, settings: FinetuneSettings) -> None:
        check_devices(settings)
        task = self.data.task
        if not self.is_in_suite:  # where an option may be for another task
            require_applicable(without_window_defaults(self.settings), task.spec)
        if settings.augment:
            require_editable(task.kind)
            Augmenter.load(settings)

    def fingerprints(self) -> dict[str, Any]:
        saved_head(self.source, self.data.task, self.settings.head)  # checks --head
        return {MODEL: self.source.fingerprint, DATA: self.data.fingerprint}


class FinetuneJob(TrainingJob[FinetuneSettings]):
    command = "finetune"
    free_to_change = FREE_TO_CHANGE

    def __init__(self, settings: FinetuneSettings, inputs: TaskInputs) -> None:
        super().__init__(settings)
        self.inputs = inputs

    def check(self) -> None:
        self.inputs.check(self.settings)

    def decisive_settings(self) -> dict[str, Any]:
        return self._with_defaults().model_dump(exclude=self.free_to_change)

    def resumes(self, folder: RunFolder) -> bool:
        resumes = super().resumes(folder)
        if resumes and folder.members():
            raise InputError(
                f"{folder.path} holds several runs. Repeat its grid, seeds or tasks, or choose another --out."
            )
        return resumes

    def plan(self, saved: RunFolder | None) -> Plan:
        self.settings = self._with_defaults()
        return Plan(self.inputs.fingerprints())

    def training(self, *, resumed: bool) -> Training:
        settings, data, source = self.settings, self.inputs.data, self.inputs.source
        task, self.findings = data.task, Findings(data.findings)
        train = self.train = subset(
            data.train, task.kind, settings.seed, fraction=settings.fraction, shots=settings.shots
        )
        self.kind, self.head = training_kind(settings, task, train, source), saved_head(source, task, settings.head)
        network, has_trained_head = self._first_network()

        order = settings.model_dump(include={"batch_size", "seed", "candidates"})
        if settings.augment:
            order["vary"] = OnTheFlyAugmenter(Augmenter.load(settings), settings.augment, self.kind, task, train)
        loader = TaskLoader(self.kind, task, train, data.dev["dev"], self.findings, **order)
        loop = loop_settings(settings, loader.epochs.steps, loader.widest)
        layout = Layout.plan(loop, MICRO_BATCH_SCALE)

        windows = f" in {loader.inputs:,} windows" if loader.inputs > len(train) else ""
        length = f"{loop.train_minutes:g} min" if loop.train_minutes else counted(loop.steps, "step")
        head = (
            f"the head for {self.head.task.name}" if self.head else "its own head" if has_trained_head else "a new head"
        )
        say(
            f"{task.title or task.name}: {len(train):,} examples{windows}, {length} ({loader.epochs.steps:,} an epoch) "
            f"at a learning rate of {loop.lr:g}, seed {settings.seed}, from {head}. Running on {layout.describe()}."
        )
        facts = task.facts({"train": len(train)} | {name: len(examples) for name, examples in data.dev.items()})
        facts |= {"held_out": data.held_out, "lr": loop.lr, "batch_size": loop.batch_size, "seed": loop.seed}
        facts |= {"epochs": None if settings.steps or settings.train_minutes else settings.epochs[0]}
        return Training(Finetuning(network, loader, settings), loop, layout, facts)

    def conclude(self, trained: Trained) -> Summary:
        facts = {"best_step": trained.position.best_step, "stopped_early": trained.stopped_early}
        return facts | self.kind.tune(self.inputs.data.task, trained.evaluation)

    def export(self, folder: RunFolder, trained: Trained) -> None:
        network, has_trained_head = self._first_network()
        load_weights(network, trained.weights)
        facts = trained.summary | {"head_seed": None if has_trained_head else self.settings.head_seed}
        task, source = self.inputs.data.task, self.inputs.source
        export_model(
            folder.path / TASK_MODEL,
            network,
            self.kind,
            task,
            source,
            facts,
            trained.evaluation,
            TrainedOn.from_examples(task, self.train),
        )

    def score(self, run: Run, trained: Trained) -> Summary:
        """The scores that are reported are those of the files, as `evaluate` would find them."""
        data, path = self.inputs.data, run.folder.path
        saved, sets = SavedModel.open(str(path / TASK_MODEL)), {}
        model = saved.load(self.kind.usage, data.task.labels, trained.summary["precision"], run.cluster)
        for name, examples in data.dev.items():
            predictions = predictions_of(model, examples, self.findings)
            sets[name] = result(data.task, examples, predictions)
            out = PredictionFile(path / PREDICTIONS / f"{name}.jsonl", data.task.kind, data.task.labels)
            expect_all(out, examples)
            run.cluster.on_main(partial(write_all, out, examples, predictions))
            mistakes = path / PREDICTIONS / f"{name}-mistakes.csv"
            run.cluster.on_main(partial(write_mistakes, mistakes, data.task, examples, predictions))
        return sets["dev"] | {"sets": sets, "data": self.findings}

    def _with_defaults(self) -> FinetuneSettings:
        # The seeds of a sweep share their head's start, so that they can make a soup.
        return with_defaults(self.settings, self.inputs.data, self.inputs.source, head_seed=self.inputs.settings.seed)

    def _first_network(self) -> tuple[Any, bool]:
        torch.manual_seed(self.settings.head_seed)
        return first_network(self.inputs.source, self.kind, self.inputs.data.task, self.head, self.settings.dropout)
