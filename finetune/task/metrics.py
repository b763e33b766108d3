"""Scores of predictions against examples. Training, `evaluate` and `score` all use these."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.kind import Scores
from multicourse.finetune.task.task import Task


def scores(task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
    return task.spec.scores(task, examples, predictions)


def result(task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> dict[str, Any]:
    """The scores of the labelled examples, beside those of a constant prediction, and by file if there are several."""
    by_source = defaultdict(list)
    for example, prediction in zip(examples, predictions, strict=True):
        if example.target is not None:
            by_source[example.source].append((example, prediction))

    def scored(pairs: list[tuple[Example, Prediction]]) -> dict[str, Any]:
        return {"examples": len(pairs), "metrics": scores(task, *zip(*pairs, strict=True))}

    pairs = [pair for part in by_source.values() for pair in part]
    whole = scored(pairs) | task.spec.breakdown(task, *zip(*pairs, strict=True))
    if baseline := task.spec.baseline([example for example, _ in pairs]):
        description, value = baseline
        metrics = scored([(example, Prediction(value)) for example, _ in pairs])["metrics"]
        whole["baseline"] = {"always": description, "metrics": metrics}
    if len(by_source) > 1:
        whole["files"] = {name: scored(part) for name, part in by_source.items()}
    return whole
