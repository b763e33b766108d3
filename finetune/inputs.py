"""What a task's fine-tuning runs read: its data and the model to start from."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any

import xxhash

from multicourse.config.settings import NOT_YET_MADE
from multicourse.finetune.augment.augmenter import Augmenter, require_editable
from multicourse.finetune.data.labelled import LabelledReader, given_task
from multicourse.finetune.data.training_data import TrainingData, read_training_data
from multicourse.finetune.defaults import without_window_defaults
from multicourse.finetune.model.base import shared_task
from multicourse.finetune.model.export import SourceModel
from multicourse.finetune.model.fitting import FrozenVectors
from multicourse.finetune.model.start import require_readable, saved_head
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.kind import require_applicable
from multicourse.finetune.task.leakage import NOTHING, TrainedOn, read_trained_on
from multicourse.finetune.task.task import Task, is_built_in, load_task
from multicourse.finetune.teacher import Teacher
from multicourse.finetune.unlabelled import read_unlabelled
from multicourse.runs.training import check_devices

MODEL, DATA = "--model", "task or data"  # the inputs of every run that starts from a model and labelled data
TASK_FILE = "task file"
OTHER_TEST = "Give --test with rows that are in neither the training nor the dev data."


def task_file_settings(name: str | None) -> dict[str, Any] | None:
    """What a user's task file says that changes a result and does not show in the rows."""
    if not name or is_built_in(name):
        return None
    keys = {
        "positive",
        "bounds",
        "unanswerable",
        "split_hyphens",
        "long_texts",
        "epochs",
        "lr",
        "batch_size",
        "seq_len",
    }
    return load_task(name).model_dump(include=keys, mode="json", exclude_defaults=True)


def trained_on(model: str) -> TrainedOn:
    return NOTHING if model == NOT_YET_MADE else read_trained_on(model)


class TaskInputs:
    """Each input is read when it is first needed, and once for all the task's runs."""

    def __init__(self, settings: FinetuneSettings, load_source: Callable[[], SourceModel] | None = None) -> None:
        self.settings, self._task_name = settings, next(iter(settings.task), None)
        self.is_in_suite = load_source is not None
        self.load_source = load_source or cache(partial(SourceModel.load, settings.model))
        self._augmenter: Augmenter | None = None

    @property
    def source(self) -> SourceModel:
        return self.load_source()

    @cached_property
    def frozen(self) -> FrozenVectors:
        return FrozenVectors()

    @cached_property
    def teacher(self) -> Teacher | None:
        return Teacher(self.settings, self.settings.teacher, self._task_name) if self.settings.teacher else None

    @cached_property
    def seen(self) -> TrainedOn:
        """The rows that cannot be scored. A student learns some of what its teacher remembers."""
        return trained_on(self.settings.model) | trained_on(self.settings.teacher or NOT_YET_MADE)

    @cached_property
    def labelled(self) -> TrainingData:
        if self.teacher:
            return self.teacher.read_labelled(self.seen)
        return read_training_data(self.settings, self._task_name, self.seen)

    @cached_property
    def data(self) -> TrainingData:
        return self.teacher.label_texts(self.labelled, self.unlabelled) if self.teacher else self.labelled

    @property
    def public_task(self) -> Task:
        """The task as the summary has it. One that has only a file is named for its label column, as in the model."""
        return self.data.task if self._task_name else self.data.task.replace(name=shared_task(self.data.task)["name"])

    @cached_property
    def test(self) -> list[Example]:
        """The rows of --test, without those that are in train or dev, or that the model has trained on."""
        if not self.settings.test:
            return []
        data, given = self.labelled, given_task(self._task_name)
        reader = LabelledReader(self.settings, data.task, declared=bool(given and given.labels))
        reader.findings = data.findings
        rows = [row for row in reader.read(reader.open(self.settings.test)) if row.target is not None]
        if data.task.labels:
            data.findings.unknown_labels(rows, data.task.labels, "train lacks")
        used = TrainedOn.from_examples(data.task, [*data.train, *data.dev["dev"]]) | self.seen
        return used.unseen(data.task, rows, data.findings, OTHER_TEST)

    @property
    def scored_rows(self) -> list[Example]:
        return [*chain(*self.labelled.dev.values()), *self.test]

    @cached_property
    def unlabelled(self) -> list[Example]:
        if not self.settings.unlabelled:
            return []
        return read_unlabelled(self.settings, self.labelled.task, [*self.labelled.train, *self.scored_rows])

    def augmenter(self, settings: FinetuneSettings) -> Augmenter:
        """It takes the job's `settings`, since a resumed run may keep older defaults."""
        self._augmenter = self._augmenter or Augmenter.load(settings)
        return self._augmenter

    def check(self, settings: FinetuneSettings) -> None:
        check_devices(settings)
        task = self.labelled.task
        if not self.is_in_suite:  # in a suite, an option may be meant for another task
            require_applicable(without_window_defaults(self.settings), task.spec)
        if settings.augment:
            require_editable(task.kind)
            self.augmenter(settings)
        self._further_files()

    def require_readable(self) -> None:
        require_readable(self.source, self.data.train)

    def fingerprints(self) -> dict[str, Any]:
        """A teacher counts by its weights, since its answers may round differently on another machine."""
        saved_head(self.source, self.labelled.task, self.settings.head)  # checks --head
        models = {MODEL: self.source.fingerprint, "--teacher": self.teacher and self.teacher.fingerprint}
        return (
            models
            | {DATA: self.labelled.fingerprint, TASK_FILE: task_file_settings(self._task_name)}
            | self._further_files()
        )

    def _further_files(self) -> dict[str, str | None]:
        return {"--test": _fingerprint(self.test), "--unlabelled": _fingerprint(self.unlabelled)}


def _fingerprint(rows: Sequence[Example]) -> str | None:
    return xxhash.xxh3_128_hexdigest(repr([(row.texts, row.target) for row in rows]).encode()) if rows else None
