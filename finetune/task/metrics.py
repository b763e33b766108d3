"""Scores of predictions against examples. Training, `evaluate` and `score` all use these."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.squad_scores import answer_scores
from multicourse.finetune.task.subsets import by_query
from multicourse.finetune.task.task import Task
from multicourse.io.cells import label_key

ENTITY_TAG = re.compile(r"([BIESLU])-(.+)")
AFFIRMING = {"1", "yes", "y", "true", "positive", "pos"}

Scores = dict[str, float]


def scores(task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
    if task.kind == "qa":
        abstains = bool(task.unanswerable) or any(not example.target for example in examples)
        return answer_scores(examples, predictions, abstains=abstains)
    truth, guesses = [example.target for example in examples], [prediction.value for prediction in predictions]
    if task.kind == "classification":
        every = _class_scores(truth, guesses, task)
    elif task.kind == "regression":
        every = _correlations(np.array(truth), np.array(guesses))
    elif task.kind == "ranking":
        every = _ranking_scores([[(guesses[at], truth[at]) for at in group] for group in by_query(examples)])
    else:
        every = _tagging_scores(truth, guesses)
        if not (task.metrics or has_entities(tag for tags in truth for tag in tags)):
            return {"accuracy": every["accuracy"]}
    return {name: float(every[name]) for name in task.scored_by}


def result(task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> dict[str, Any]:
    """The scores of the labelled examples, beside those of the plainest guess, and by file if there are several."""
    by_source = defaultdict(list)
    for example, prediction in zip(examples, predictions, strict=True):
        if example.target is not None:
            by_source[example.source].append((example, prediction))

    def scored(pairs: list[tuple[Example, Prediction]]) -> dict[str, Any]:
        return {"examples": len(pairs), "metrics": scores(task, [own for own, _ in pairs], [own for _, own in pairs])}

    pairs = [pair for part in by_source.values() for pair in part]
    whole = scored(pairs)
    if guess := _plainest_guess(task, [example for example, _ in pairs]):
        description, value = guess
        metrics = scored([(example, Prediction(value)) for example, _ in pairs])["metrics"]
        whole["baseline"] = {"always": description, "metrics": metrics}
    return whole | ({"files": {name: scored(part) for name, part in by_source.items()}} if len(by_source) > 1 else {})


def has_entities(tags: Iterable[str]) -> bool:
    return any(map(ENTITY_TAG.fullmatch, tags))


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Type, first word and end. As in CoNLL's scorer, an I- tag that continues nothing opens an entity."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for position, tag in enumerate(tags):
        match = ENTITY_TAG.fullmatch(tag)
        prefix, name = match.groups() if match else ("I", tag)
        if tag != "O" and is_open and prefix in "IEL" and found[-1][0] == name:
            found[-1] = (name, found[-1][1], position + 1)
        elif tag != "O":
            found.append((name, position, position + 1))
        is_open = tag != "O" and prefix in "BI"
    return found


def _plainest_guess(task: Task, examples: Sequence[Example]) -> tuple[str, str] | None:
    if task.kind == "classification":
        ((label, _),) = Counter(example.target for example in examples).most_common(1)
        return label, label
    return ("abstaining", "") if task.kind == "qa" and any(not example.target for example in examples) else None


def _class_scores(truth: list[str], guesses: list[str], task: Task) -> Scores:
    """F1 is that of the positive one of two labels, and otherwise the mean over the labels that occur."""
    from sklearn import metrics

    numbers = {label: number for number, label in enumerate(dict.fromkeys([*task.labels, *truth, *guesses]))}
    affirming = {label_key(task.positive)} if task.positive else AFFIRMING if len(task.labels) == 2 else set()
    positive = [number for label, number in numbers.items() if label_key(label) in affirming]
    wanted, given = ([numbers[label] for label in column] for column in (truth, guesses))
    with warnings.catch_warnings(action="ignore"):  # about a single label, or very many
        return {
            "accuracy": metrics.accuracy_score(wanted, given),
            "f1": metrics.f1_score(wanted, given, labels=positive if len(positive) == 1 else None, average="macro"),
            "mcc": metrics.matthews_corrcoef(wanted, given),
        }


def _correlations(truth: np.ndarray, guesses: np.ndarray) -> Scores:
    """A correlation with a constant counts as 0."""
    from scipy import stats

    varies = np.ptp(truth) > 0 and np.ptp(guesses) > 0
    return {
        "pearson": stats.pearsonr(truth, guesses).statistic if varies else 0,
        "spearman": stats.spearmanr(truth, guesses).statistic if varies else 0,
        "rmse": np.sqrt(np.mean((truth - guesses) ** 2)),
    }


def _ranking_scores(queries: list[list[tuple[float, bool]]]) -> Scores:
    """Over the queries that have a relevant candidate. In a tie it comes last, so a constant score earns nothing."""
    places = []
    for candidates in queries:
        ordered = sorted(candidates, key=lambda candidate: (-candidate[0], candidate[1]))
        if found := [place for place, (_, relevant) in enumerate(ordered, 1) if relevant]:
            places.append(found)
    if not places:
        return dict.fromkeys(("accuracy", "mrr", "map"), 0)
    return {
        "accuracy": fmean(found[0] == 1 for found in places),
        "mrr": fmean(1 / found[0] for found in places),
        "map": fmean(fmean(count / place for count, place in enumerate(found, 1)) for found in places),
    }


def _tagging_scores(truth: list[Sequence[str]], guesses: list[Sequence[str]]) -> Scores:
    wanted, given = (
        {(row, *entity) for row, tags in enumerate(rows) for entity in entities(tags)} for rows in (truth, guesses)
    )
    hits = [one == other for pair in zip(truth, guesses, strict=True) for one, other in zip(*pair, strict=True)]
    right = len(wanted & given)
    return {
        "f1": 2 * right / max(len(wanted) + len(given), 1),
        "precision": right / max(len(given), 1),
        "recall": right / max(len(wanted), 1),
        "accuracy": sum(hits) / max(len(hits), 1),
    }
