"""`multicourse fewshot`: an encoder's accuracy on episodes, or a classifier from a handful of examples."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from multicourse.console import progress_bar, say
from multicourse.errors import InputError
from multicourse.finetune.inputs import DATA, MODEL
from multicourse.finetune.job import FREE_TO_CHANGE
from multicourse.finetune.meta import episodes as episodic
from multicourse.finetune.meta.adapter import Adapter, finite, head_logits
from multicourse.finetune.meta.classes import Classes, unseen
from multicourse.finetune.meta.episodes import Episodes
from multicourse.finetune.meta.learner import inner_precision
from multicourse.finetune.meta.settings import FewshotSettings
from multicourse.finetune.model.export import OWN_LOADING, SourceModel, export_encoder
from multicourse.finetune.model.heads import Head, SavedHeads, read_trained_on
from multicourse.finetune.model.networks import output_names
from multicourse.io.cells import is_number
from multicourse.models.loading import TASK_MODEL, load_any_config
from multicourse.runs.driver import Job, Plan, Run, execute
from multicourse.runs.folder import RunFolder, Summary
from multicourse.train.cluster import join_cluster
from multicourse.train.hardware import emulated_matmul, explaining_memory_errors, keep_freed_memory, use_idle_cores

SERIES = "test"  # so that its episodes are not those of training with the same seed


def learn_fewshot(settings: FewshotSettings) -> dict[str, Any]:
    """Score on episodes of `data`, or make a classifier from `train`. Under a launcher, every rank calls it."""
    if settings.train:
        return execute(ClassifierJob(settings))
    with explaining_memory_errors(ClassifierJob.memory_advice):
        return _score(settings)


def _score(settings: FewshotSettings) -> dict[str, Any]:
    classes = classes_to_score(settings, Classes.read(settings.data, settings))
    labels, precision = list(classes.members), inner_precision(settings.precision)
    origin = SourceModel.load(settings.model)
    kind = episodic.episode_kind(classes, origin, settings.seq_len)
    episodes = Episodes(episodic.encoded(classes, labels, kind), settings, settings.seed, SERIES)
    with (
        join_cluster() as cluster,
        emulated_matmul(precision, cluster.device),
        progress_bar("episodes", visible=cluster.is_main) as show,
    ):
        if cluster.device.type == "cpu":
            keep_freed_memory()
            use_idle_cores()
        adapter = Adapter(settings, origin, kind, [settings.shots] * settings.ways, precision, cluster.device)
        numbers, mine = range(cluster.rank, settings.episodes, cluster.size), {}
        started, accuracies = time.perf_counter(), _adapting if adapter.learner.adapts_body else _with_a_fixed_body
        for number, accuracy in zip(numbers, accuracies(adapter, episodes, numbers), strict=True):
            mine[number] = accuracy
            show(len(mine) / len(numbers), f"of {settings.episodes:,}")
        every = cluster.merged(mine)
    shape = settings.model_dump(include={"method", "ways", "shots", "queries", "episodes", "seed"})
    steps = 0 if settings.method == "nil" else adapter.steps
    facts = {"classes": len(labels), "inner_steps": steps, "precision": precision}
    timing = {"seconds": time.perf_counter() - started, "data": classes.findings}
    return episodic.summed_up([every[number] for number in sorted(every)]) | shape | facts | timing


def classes_to_score(settings: FewshotSettings, classes: Classes) -> Classes:
    """Those that the model has not seen, and that have an example left to test on."""
    trainer = settings.unseen_by or settings.model
    if not (seen_classes := _trained_classes(trainer)) and settings.unseen_by:
        raise InputError(f"--unseen-by {trainer} has no trained classes to leave out.")
    new = unseen(list(classes.members), seen_classes | _trained_classes(settings.model))
    others = len(classes.members) - len(new)
    classes = classes.unseen_by(read_trained_on(settings.model), new)
    labels = classes.large_enough(settings.shots)
    seen = f", and {trainer} has seen the other {others:,}" if others else ""
    if len(labels) < settings.ways:
        raise InputError(
            f"--ways {settings.ways} needs as many classes with over --shots {settings.shots} examples. "
            f"There are {len(labels)}{seen}. To make a classifier from these rows, give them as --train."
        )
    say(f"Drawing from {len(labels):,} classes{seen}.")
    return replace(classes, members={label: classes.members[label] for label in labels})


def _trained_classes(model: str) -> set[str]:
    """Those of its record and its heads. A number does not count, since every data set has a class 0."""
    heads = SavedHeads.read(model).heads.values()
    outputs = [*output_names(load_any_config(model)), *(label for head in heads for label in head.task.labels)]
    return {label for label in outputs if not is_number(label)} | read_trained_on(model).classes


def _with_a_fixed_body(adapter: Adapter, episodes: Episodes, numbers: Sequence[int]) -> Iterator[float]:
    """Each text that is needed is read once, for all episodes."""
    needed = {(label, row) for number in numbers for part in episodes.at(number) for label, row, _ in part}
    places = {example: place for place, example in enumerate(sorted(needed))}
    table = adapter.embedded([episodes.members[label][row] for label, row in places])

    def rows_and_targets(part: list[tuple[int, int, int]]) -> tuple[Tensor, Tensor]:
        rows = table[[places[label, row] for label, row, _ in part]]
        return rows, torch.tensor([way for *_, way in part], device=table.device)

    for number in numbers:
        (support, targets), (query, answers) = map(rows_and_targets, episodes.at(number))
        yield episodic.accuracy_of(finite(head_logits(adapter.fitted_head(support, targets), query)), answers)


def _adapting(adapter: Adapter, episodes: Episodes, numbers: Sequence[int]) -> Iterator[float]:
    for number in numbers:
        support, query = map(episodes.units, episodes.at(number))
        problem, weights = adapter.fitted(support, query)
        logits, answers = episodic.answered(problem.pieces(query), weights)
        yield episodic.accuracy_of(finite(logits), answers)


CARD = """\
---
library_name: transformers
tags: [multicourse]
---

# A few-shot classifier

{parent}, fitted by `{method}` to {examples:,} examples of {classes:,} classes. It has not been tested on any.

{loading} `multicourse predict --model FOLDER --input FILE --out FILE` runs it on a file.
"""


class ClassifierJob(Job[FewshotSettings]):
    command = "fewshot"
    free_to_change = FREE_TO_CHANGE
    memory_advice = "Lower --seq-len."

    def check(self) -> None:
        self.classes = Classes.read(self.settings.train, self.settings, keep_copies=True)
        if len(self.classes.members) < 2:
            raise InputError(f"{self.settings.train[0]} has examples of fewer than two classes.")

    def plan(self, saved: RunFolder | None) -> Plan:
        self.source = SourceModel.load(self.settings.model)
        return Plan({MODEL: self.source.fingerprint, DATA: self.classes.fingerprint})

    def run(self, run: Run) -> Summary:
        return run.cluster.on_main(lambda: self._fit(run.folder, run.cluster.device))

    def _fit(self, folder: RunFolder, device: torch.device) -> Summary:
        settings, classes, origin = self.settings, self.classes, self.source
        labels = [label for label in classes.task.labels if label in classes.members]
        kind, precision = episodic.episode_kind(classes, origin, settings.seq_len), inner_precision(settings.precision)
        members = episodic.encoded(classes, labels, kind)
        features = [replace(feature, target=way) for way, rows in enumerate(members) for feature in rows]
        adapter = Adapter(settings, origin, kind, list(map(len, members)), precision, device)
        with emulated_matmul(precision, device):
            if adapter.learner.adapts_body:
                _, weights = adapter.fitted([[feature] for feature in features])
            else:
                weights = adapter.fitted_head(adapter.embedded(features), episodic.targets_of(features, device))
        with torch.no_grad():
            for name, weight in weights.items():
                adapter.model.get_parameter(name).copy_(finite(weight))

        facts = {"method": settings.method, "examples": len(features), "labels": labels, "data": classes.findings}
        head = Head.from_network(adapter.model.heads[0], classes.task.replace(labels=labels), kind.usage)
        card = CARD.format(**facts, classes=len(labels), parent=origin.quoted_name, loading=OWN_LOADING)
        heads, trained_on = SavedHeads({head.task.name: head}), classes.as_trained_on(classes.members)
        export_encoder(folder.path / TASK_MODEL, adapter.model.base_model, heads, origin, card, trained_on)
        return {"finished": True} | facts
