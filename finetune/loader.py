"""One task's examples as batches, and its dev outputs as scores. Every stage that trains on tasks has one for each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from multicourse.finetune.epochs import Epochs
from multicourse.finetune.kinds.base import Kind
from multicourse.finetune.kinds.features import Feature
from multicourse.finetune.model.task_model import cut_examples, shared_out
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.metrics import scores
from multicourse.finetune.task.task import Task
from multicourse.randomness import hashed
from multicourse.train.stage import Metrics

LOSS = "task"
Unit = list[Feature]  # what a batch never splits: one input, or a query's candidates


@dataclass(frozen=True)
class TaskBatch:
    inputs: dict[str, Tensor]
    features: list[Feature]
    counts: Mapping[str, int]
    tokens: int
    held_out: list[int] | None = None  # the features' places in the dev set
    task: int = 0  # its number, among several


class TaskLoader:
    def __init__(
        self,
        kind: Kind,
        task: Task,
        train: Sequence[Example],
        dev: Sequence[Example],
        findings: Findings,
        *,
        batch_size: int,
        seed: int,
        candidates: int,
        vary: Callable[[Feature, int], Feature] | None = None,
    ) -> None:
        self.kind, self.task, self.dev, self._vary = kind, task, dev, vary
        features = kind.features(train)
        kind.check(train, features, findings)
        findings.truncated(cut_examples(features), len(train), "training rows", kind.usage.seq_len)
        self.inputs, self.units, self.dev_features = len(features), kind.units(train, features), kind.features(dev)
        lengths = np.array([max(len(feature.ids) for feature in unit) for unit in self.units])
        self.epochs, self._seed, self._candidates = Epochs(lengths, batch_size, seed), seed, candidates
        self.batch_size, self.longest = batch_size, int(lengths.max())
        self.widest = self.longest * (candidates if self.task.kind == "ranking" else 1)  # of a unit, in tokens

    def drawn(self, positions: range) -> list[Unit]:
        """The units at some positions of one batch, in the task's own order."""
        epoch, numbers = self.epochs.at(positions)
        keys = hashed(self._seed, "candidates", epoch, numbers).tolist()
        pairs = [(self.units[number], key) for number, key in zip(numbers, keys, strict=True)]
        if self._vary:
            return [[self._vary(feature, key) for feature in unit] for unit, key in pairs]
        return [self.kind.drawn(unit, self._candidates, key) for unit, key in pairs]

    def batch(self, positions: range) -> TaskBatch:
        return self._batch([feature for unit in self.drawn(positions) for feature in unit])

    def held_out_batches(self, tokens: int, rank: int, ranks: int) -> Iterator[TaskBatch]:
        for places in shared_out(self.dev_features, None, tokens, rank, ranks):
            yield self._batch([self.dev_features[at] for at in places], places)

    def outputs(self, logits: Tensor, batch: TaskBatch) -> dict[int, Any]:
        if not batch.held_out:
            return {}
        outputs = self.kind.outputs(logits.nan_to_num(0, 0, 0), batch.features)  # the loss shows a run gone wrong
        return dict(zip(batch.held_out, outputs, strict=True))

    def score_outputs(self, outputs: Mapping[int, Any]) -> Metrics:
        """The scores, and the loss too where that is not a sum over single inputs."""
        features = self.dev_features
        predictions = self.kind.predictions(self.dev, features, [outputs[at] for at in range(len(features))])
        loss = self.kind.held_out_loss(self.dev, predictions)
        return {**({} if loss is None else {"loss": loss}), **scores(self.task, self.dev, predictions)}

    def _batch(self, features: list[Feature], held_out: list[int] | None = None) -> TaskBatch:
        counts, tokens = {LOSS: self.kind.count(features)}, sum(len(feature.ids) for feature in features)
        return TaskBatch(self.kind.encoder.padded(features), features, counts, tokens, held_out)
