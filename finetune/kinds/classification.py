"""One label for a text or a pair."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from multicourse.errors import InputError
from multicourse.finetune.kinds.base import IGNORED, WholeText
from multicourse.finetune.kinds.features import Feature
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.findings import Findings, text_key
from multicourse.finetune.task.kind import KindSpec, LabelColumn, Scores, TargetParser
from multicourse.finetune.task.labels import joined_labels, joined_numbers, labels_of, shown
from multicourse.finetune.task.task import Task
from multicourse.io.cells import (
    as_label,
    as_list,
    exact_label,
    is_number,
    label_key,
    without_zeros,
)

if TYPE_CHECKING:
    from torch import Tensor

AFFIRMING = {"1", "yes", "y", "true", "positive", "pos"}


class ClassificationSpec(KindSpec):
    metrics = ("accuracy", "f1", "mcc")
    priority = 90
    options = ("probabilities", "label_map", "similar_labels")
    has_labels = has_classes = is_editable = is_votable = True

    def recognises(self, column: LabelColumn) -> bool:
        return True

    def recognises_model(self, config: Any) -> bool:
        return config.num_labels > 1 and config.problem_type in (None, self.problem_type())

    def problem_type(self) -> str:
        return "single_label_classification"

    def target_parser(self, column: LabelColumn) -> TargetParser:
        _require_one_label(column)
        spellings = {label for cell in column.cells if isinstance(cell, str) and (label := exact_label(cell))}
        known = set(column.known)
        # 250.0 is 250, unless both occur: they may then be different codes.
        uses = Counter(map(without_zeros, spellings))

        def parse(cell: Any, *_: Any) -> str | None:
            listed = as_list(cell)
            label = exact_label(cell if listed is None or str(cell) in known else next(iter(listed), None))
            is_exact = label is None or label in known or uses[without_zeros(label)] > 1
            return label if is_exact else as_label(label)

        return parse

    def require_signal(self, train: Sequence[Example]) -> None:
        super().require_signal(train)
        if len(labels := set(labels_of(train))) > max(0.9 * len(train), 50):
            raise InputError(
                f"Nearly every row of {train[0].source} has a label of its own: {shown(sorted(labels)[:3])}, ... "
                "Check --label-field, and write a quantity as a plain number."
            )

    def describe(self, task: Task, train: Sequence[Example], findings: Findings) -> None:
        counts = Counter(labels_of(train))
        lone = [example for example in train if counts[example.target] == 1]
        names = shown(list(labels_of(lone)))
        findings.about("lone_labels", lone, f"with a label that no other has, perhaps a slip: {names}")
        labels = defaultdict(set)
        for example in train:
            labels[text_key(example)].add(example.target)
        conflicting = [example for example in train if len(labels[text_key(example)]) > 1]
        findings.about("conflicting_labels", conflicting, "with a text that is also there with another label")

    def scores(self, task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
        """F1 is that of the positive one of two labels, and otherwise the mean over the labels that occur."""
        # From three counts for each label. scikit-learn's MCC builds a matrix of all pairs of labels.
        pairs = [(example.target, guess.value) for example, guess in zip(examples, predictions, strict=True)]
        wanted, given = map(Counter, zip(*pairs, strict=True))
        right, total = Counter(truth for truth, guess in pairs if truth == guess), len(pairs)

        affirming = {label_key(task.positive)} if task.positive else AFFIRMING if len(task.labels) == 2 else set()
        positive = [label for label in {*task.labels, *wanted, *given} if label_key(label) in affirming]
        averaged = positive if len(positive) == 1 else wanted | given
        covariance = right.total() * total - sum(wanted[label] * given[label] for label in wanted)
        variances = math.prod(total**2 - sum(count**2 for count in counts.values()) for counts in (wanted, given))
        every = {
            "accuracy": right.total() / total,
            "f1": fmean(2 * right[label] / max(wanted[label] + given[label], 1) for label in averaged),
            "mcc": covariance / math.sqrt(variances) if variances else 0.0,
        }
        return {name: every[name] for name in task.scored_by}

    def baseline(self, examples: Sequence[Example]) -> tuple[str, str]:
        ((label, _),) = Counter(labels_of(examples)).most_common(1)
        return label, label

    def output_columns(self, labels: Sequence[str]) -> dict[str, type]:
        return {"prediction": str, "confidence": float}


def _require_one_label(column: LabelColumn) -> None:
    cells = column.filled
    where = f'{column.source}: "{column.name}"'
    if listed := next((cell for cell in cells if len(as_list(cell) or ()) > 1 and cell not in column.known), None):
        raise InputError(
            f"{where} has several labels in a row, such as {str(listed)[:60]}, and a classifier gives one. "
            "Keep one label in each row."
        )
    if column.is_kind_stated:
        return
    labels = [label for cell in cells if not isinstance(cell, list | dict) and (label := exact_label(cell))]
    joined = joined_labels(dict.fromkeys(labels)) or joined_numbers(labels, column.name)
    if joined and joined not in column.known:
        as_decimal = " If they are numbers, pass --decimal comma." if is_number(joined) else ""
        raise InputError(
            f"{where} seems to have several labels in a row, such as {joined[:60]}, and a classifier gives one. "
            f"Keep one label in each row, or pass --kind classification to make each combination a class." + as_decimal
        )


class Classification(WholeText):
    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    def target(self, example: Example) -> int:
        return self._numbers.get(example.target, IGNORED)

    def loss(self, logits: Tensor, features: Sequence[Feature]) -> Tensor:
        import torch

        targets = torch.tensor([feature.target for feature in features], dtype=torch.long, device=logits.device)
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    def count(self, features: Sequence[Feature]) -> int:
        return sum(feature.target != IGNORED for feature in features)

    def outputs(self, logits: Tensor, features: Sequence[Feature]) -> list[Any]:
        return list(logits.softmax(-1).cpu().numpy())

    def predictions(
        self, examples: Sequence[Example], features: Sequence[Feature], outputs: Sequence[Any]
    ) -> list[Prediction]:
        names = list(dict.fromkeys(self.labels))
        columns = {name: column for column, name in enumerate(names)}
        owners = np.array([columns[label] for label in self.labels])
        merged = outputs if len(names) == len(owners) else [np.bincount(owners, output) for output in outputs]
        return [Prediction(names[row.argmax()], {"confidence": float(row.max())}, row) for row in merged]


SPEC, KIND = ClassificationSpec(), Classification
