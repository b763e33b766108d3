"""A number for a text or a pair."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any

import numpy as np

from multicourse.console import say
from multicourse.errors import InputError
from multicourse.finetune.kinds.base import WholeText
from multicourse.finetune.kinds.features import Feature
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.kind import KindSpec, LabelColumn, Scores, TargetParser
from multicourse.finetune.task.labels import joined_numbers
from multicourse.finetune.task.task import Task
from multicourse.io.cells import as_label, as_number, decimal_mark, is_number
from multicourse.io.records import folded

if TYPE_CHECKING:
    from torch import Tensor

MOST_NUMBERED_CLASSES = 20  # beyond this, whole numbers may as well be a quantity
CLASS_NAMES = {"class", "category", "intent", "topic", "tag"}
QUANTITY_NAMES = {"score", "rating", "similarity", "price", "age", "value", "amount", "count"}


class RegressionSpec(KindSpec):
    metrics = ("spearman", "pearson", "rmse")
    priority = 50
    options = ("decimal", "long_texts", "overlap")
    recipe_parts = ("frozen_head",)

    def recognises(self, column: LabelColumn) -> bool:
        if any(isinstance(cell, list | dict) for cell in column.cells):
            return False
        labels, name = list(filter(None, map(as_label, column.cells))), folded(column.name)
        distinct = set(labels)
        numbers = list(filter(is_number, distinct))
        if len(numbers) < max(0.7 * len(distinct), 3):
            return False
        is_repeated = len(labels) >= 3 * len(distinct)
        if column.decimal == "auto" and name not in QUANTITY_NAMES and joined_numbers(labels, name):
            return False
        if is_repeated and name in CLASS_NAMES and column.decimal == "auto":
            return False
        if not all(re.fullmatch(r"[+-]?\d+", number) for number in numbers):
            if is_repeated and name not in QUANTITY_NAMES:
                _require_one_spelling(column, distinct)
            return True
        if is_repeated and (len(distinct) <= MOST_NUMBERED_CLASSES or "label" in name):
            return False
        if name in QUANTITY_NAMES or len(distinct) <= 5:
            return name in QUANTITY_NAMES
        raise InputError(
            f'{column.source}: "{column.name}" holds {len(distinct):,} different whole numbers, which may be classes '
            "or a quantity. Pass --kind classification or --kind regression."
        )

    def recognises_model(self, config: Any) -> bool:
        return config.num_labels == 1

    def problem_type(self) -> str:
        return "regression"

    def target_parser(self, column: LabelColumn) -> TargetParser:
        mark = decimal_mark(column.cells, column.decimal)
        if mark is None and column.bounds and column.bounds[1] < 1000:  # then no mark groups thousands
            mark = "," if any("," in str(cell) for cell in column.cells) else "."
        return lambda cell, *_: as_number(cell, mark)

    def head_fault(self, trained_for: Task, task: Task) -> str | None:
        return None if trained_for.name == task.name else "is for another quantity"

    def head_key(self, task: Task, texts: int) -> object:
        return task.name  # its units are saved in the head

    def require_mergeable(self, run: Path) -> None:
        raise InputError(f"The checkpoints of {run} predict standard scores, and not your units. Merge finished runs.")

    def describe(self, task: Task, train: Sequence[Example], findings: Findings) -> None:
        targets = [example.target for example in train]
        say(f"The numbers run from {min(targets):g} to {max(targets):g}.")

    def scores(self, task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
        """A correlation with a constant counts as 0."""
        from scipy import stats

        truth = np.array([example.target for example in examples])
        guesses = np.array([prediction.value for prediction in predictions])
        varies = np.ptp(truth) > 0 and np.ptp(guesses) > 0
        every = {
            "pearson": stats.pearsonr(truth, guesses).statistic if varies else 0,
            "spearman": stats.spearmanr(truth, guesses).statistic if varies else 0,
            "rmse": np.sqrt(np.mean((truth - guesses) ** 2)),
        }
        return {name: float(every[name]) for name in task.scored_by}


def _require_one_spelling(column: LabelColumn, labels: set[str]) -> None:
    """As numbers, the sections 1.1 and 1.10 would be one."""
    for longer in sorted(filter(re.compile(r"[.,]\d+0$").search, labels)):
        if (shorter := longer.rstrip("0")) in labels:
            raise InputError(
                f'{column.source}: "{column.name}" has both {shorter} and {longer}, which may be two classes or one '
                "number. Pass --kind classification or --kind regression."
            )


class Regression(WholeText):
    """Trains on standard scores, so that prices learn as well as ratings."""

    def fit(self, train: Sequence[Example]) -> None:
        targets = [example.target for example in train]
        self.mean, self.spread = fmean(targets), pstdev(targets) or 1.0

    def standardiser(self) -> tuple[float, float]:
        return 1 / self.spread, -self.mean / self.spread

    def target(self, example: Example) -> float:
        return ((example.target or 0) - self.mean) / self.spread

    def loss(self, logits: Tensor, features: Sequence[Feature]) -> Tensor:
        from torch.nn import functional

        logits, features = self.pooled(logits, features)
        targets = logits.new_tensor([feature.target for feature in features])
        return functional.mse_loss(logits[:, 0], targets, reduction="sum")

    def predictions(
        self, examples: Sequence[Example], features: Sequence[Feature], outputs: Sequence[Any]
    ) -> list[Prediction]:
        scores = self.example_logits(features, outputs)[:, 0].astype(float)
        values = np.clip(scores * self.spread + self.mean, *self.inference_config.bounds or (None, None))
        return [Prediction(value) for value in values.tolist()]


SPEC, KIND = RegressionSpec(), Regression
