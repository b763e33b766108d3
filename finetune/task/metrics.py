"""Scores of predictions against examples. Training, `evaluate` and `score` all use these."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.kind import Scores
from multicourse.finetune.task.task import Task


def scores(task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
    return task.spec.scores(task, examples, predictions)


def upwards(metric: str, score: float) -> float:
    """The score, negated if less is better."""
    return -score if metric == "rmse" else score


def result(task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> dict[str, Any]:
    """The scores of the labelled examples, beside those of a constant prediction, and by file if there are several."""
    by_source = defaultdict[str, tuple[list[Example], list[Prediction]]](lambda: ([], []))
    for example, prediction in zip(examples, predictions, strict=True):
        if example.target is not None:
            rows, guesses = by_source[example.source]
            rows.append(example)
            guesses.append(prediction)

    def scored(rows: Sequence[Example], guesses: Sequence[Prediction]) -> dict[str, Any]:
        return {"examples": len(rows), "metrics": scores(task, rows, guesses)}

    rows = [row for own, _ in by_source.values() for row in own]
    guesses = [guess for _, own in by_source.values() for guess in own]
    whole = scored(rows, guesses) | task.spec.breakdown(task, rows, guesses)
    if baseline := task.spec.baseline(rows):
        description, value = baseline
        whole["baseline"] = {"always": description, "metrics": scores(task, rows, [Prediction(value)] * len(rows))}
    if len(by_source) > 1:
        whole["files"] = {name: scored(*part) for name, part in by_source.items()}
    return whole
