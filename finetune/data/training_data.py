"""A task's training and dev examples, read and checked before any training starts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import xxhash

from multicourse.console import say
from multicourse.errors import InputError
from multicourse.finetune.data.labelled import LabelledReader, given_task
from multicourse.finetune.data.settings import TrainingDataSettings
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.labels import found_labels, labels_of, shown
from multicourse.finetune.task.subsets import hold_out
from multicourse.finetune.task.task import Task


@dataclass(frozen=True)
class TrainingData:
    task: Task
    train: list[Example]
    dev: dict[str, list[Example]]  # the one called dev decides what is best
    held_out: bool  # whether dev was cut from the training files
    findings: Findings
    sampled: Sequence[str] = ()  # the dev sets of which only a part was kept

    @cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(repr((self.task.kind, self.task.labels, list(self.task.scored_by))).encode())
        for examples in (self.train, *self.dev.values()):
            digest.update(b"split")
            for example in examples:
                digest.update(repr((example.texts, example.words, example.target)).encode())
        return digest.hexdigest()


def read_training_data(settings: TrainingDataSettings, task_name: str | None) -> TrainingData:
    reader = LabelledReader(settings, given_task(task_name))
    splits = reader.splits(settings.data, task_name) if settings.data or not settings.train else None
    train = _labelled(
        reader.read(splits.open("train") if splits and not settings.train else reader.open(settings.train))
    )
    train = _learnable(train, reader.task, reader.findings)

    names = sorted(name for name in splits.openers if name.startswith("dev")) if splits else []
    if settings.dev:
        dev = {"dev": _labelled(reader.read(reader.open(settings.dev)))}
    elif splits and (names or "dev" in reader.task.files) and not settings.dev_share:
        dev = {name: _labelled(reader.read(splits.open(name))) for name in dict.fromkeys(["dev", *names])}
    else:
        dev = {}
    held_out = not dev
    if held_out:
        reader.task.spec.require_signal(train)
        train, dev["dev"] = hold_out(train, reader.task.kind, settings.dev_share)
        say(f"Holding out {len(dev['dev']):,} of the {len(train) + len(dev['dev']):,} rows as dev.")
    reader.task.spec.require_signal(train)

    task = reader.task.spec.completed(with_metric(reader.task, settings.metric), train, list(dev.values()))
    _report(task, train, dev["dev"], reader.findings)
    return TrainingData(task, train, dev, held_out, reader.findings)


def _labelled(examples: Sequence[Example]) -> list[Example]:
    return [example for example in examples if example.target is not None]


def _learnable(examples: Sequence[Example], task: Task, findings: Findings) -> list[Example]:
    with_text = [example for example in examples if all(map(str.strip, example.texts))]
    if not (kept := task.spec.learnable(with_text, findings)):
        raise InputError(f"{examples[0].source} has no row to train on.")
    return kept


def with_metric(task: Task, metric: str | None) -> Task:
    """The task with `--metric` as its headline."""
    if metric and metric not in task.spec.metrics:
        raise InputError(f"--metric {metric}: the metrics of {task.kind} are {', '.join(task.spec.metrics)}.")
    return task.replace(metrics=list(dict.fromkeys([metric, *task.scored_by]))) if metric else task


def _report(task: Task, train: Sequence[Example], dev: Sequence[Example], findings: Findings) -> None:
    if task.has_labels:
        counts = Counter(labels_of(train))
        say(f"{len(task.labels):,} labels: {shown([f'{label} ({counts[label]:,})' for label in task.labels])}.")
        if counts.keys().isdisjoint(labels_of(dev)):
            raise InputError(f"{dev[0].source} has none of the training labels, only {shown(found_labels(dev))}.")
        findings.unknown_labels(dev, list(counts), "train lacks")
    task.spec.describe(task, train, findings)
    findings.overlap(train, dev)
