"""`multicourse fewshot`: an encoder's accuracy on episodes, or a classifier from a handful of examples."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from multicourse.console import progress_bar, say
from multicourse.errors import InputError
from multicourse.finetune.meta import episodes as episodic
from multicourse.finetune.meta.adapter import Adapter, finite, head_logits
from multicourse.finetune.meta.classes import Classes, unseen
from multicourse.finetune.meta.classifier import make_classifier
from multicourse.finetune.meta.episodes import Episodes
from multicourse.finetune.meta.learner import inner_precision
from multicourse.finetune.meta.settings import FewshotSettings
from multicourse.finetune.model.export import SourceModel
from multicourse.finetune.model.heads import SavedHeads
from multicourse.finetune.model.networks import output_names
from multicourse.finetune.task.labels import shown
from multicourse.train.cluster import join_cluster
from multicourse.train.hardware import emulated_matmul, explaining_memory_errors, keep_freed_memory, use_idle_cores

SERIES = "test"  # so that its episodes are not those of training with the same seed


def learn_fewshot(settings: FewshotSettings) -> dict[str, Any]:
    """Score on episodes of `data`, or make a classifier from `train`. Under a launcher, every rank calls it."""
    with explaining_memory_errors("Lower --seq-len."):
        return make_classifier(settings) if settings.train else _score(settings)


def _score(settings: FewshotSettings) -> dict[str, Any]:
    classes = Classes.read(settings.data, settings)
    labels, precision = classes_to_score(settings, classes), inner_precision(settings.precision)
    origin = SourceModel.load(settings.model)
    _warn_of_trained_classes(origin, labels, classes)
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
    facts = {"classes": len(labels), "inner_steps": adapter.steps * (settings.method != "nil"), "precision": precision}
    timing = {"seconds": time.perf_counter() - started, "data": classes.findings}
    return episodic.summed_up([every[number] for number in sorted(every)]) | shape | facts | timing


def classes_to_score(settings: FewshotSettings, classes: Classes) -> list[str]:
    trainer, labels = settings.unseen_by or settings.model, classes.large_enough(settings.shots)
    if not (seen_classes := SavedHeads.read(trainer).seen_classes) and settings.unseen_by:
        raise InputError(f"--unseen-by {trainer} was not trained on episodes, so it has no classes to leave out.")
    kept = unseen(labels, seen_classes)
    seen = f", and {trainer} has seen the other {len(labels) - len(kept):,}" * (len(kept) < len(labels))
    if len(kept) < settings.ways:
        raise InputError(
            f"--ways {settings.ways} needs as many classes with over --shots {settings.shots} examples. "
            f"There are {len(kept)}{seen}. To make a classifier from these rows, give them as --train."
        )
    say(f"Drawing from {len(kept):,} classes{seen}.")
    return kept


def _warn_of_trained_classes(origin: SourceModel, labels: Sequence[str], classes: Classes) -> None:
    """They stay in, since a label such as 0 or "other" may be another task's."""
    heads = SavedHeads.read(origin.location).heads.values()
    outputs = [*output_names(origin.config), *(label for head in heads for label in head.task.labels)]
    trained = sorted(set(labels) - set(unseen(labels, outputs)))
    message = f"{origin.location} has a head for {len(trained):,} of these classes, which flatters the score"
    classes.findings.add("trained_classes", len(trained), f"{message}: {shown(trained)}.")


def _with_a_fixed_body(adapter: Adapter, episodes: Episodes, numbers: Sequence[int]) -> Iterator[float]:
    """Each text that is needed is read once, for all episodes."""
    needed = {(own, row) for number in numbers for part in episodes.at(number) for own, row, _ in part}
    places = {example: place for place, example in enumerate(sorted(needed))}
    table = adapter.embedded([episodes.members[own][row] for own, row in places])
    for number in numbers:
        (support, targets), (query, answers) = (
            (
                table[[places[own, row] for own, row, _ in part]],
                torch.tensor([way for *_, way in part]).to(table.device),
            )
            for part in episodes.at(number)
        )
        yield episodic.accuracy_of(finite(head_logits(adapter.fitted_head(support, targets), query)), answers)


def _adapting(adapter: Adapter, episodes: Episodes, numbers: Sequence[int]) -> Iterator[float]:
    for number in numbers:
        support, query = map(episodes.units, episodes.at(number))
        problem, weights = adapter.fitted(support, query)
        logits, answers = episodic.answered(problem.pieces(query), weights)
        yield episodic.accuracy_of(finite(logits), answers)
