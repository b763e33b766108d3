"""The kinds that give one output for a text or a pair: classification, regression and ranking."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from multicourse.finetune.kinds.base import IGNORED, Kind
from multicourse.finetune.kinds.features import Feature
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.subsets import by_query


class WholeText(Kind):
    def features(self, examples: Sequence[Example]) -> list[Feature]:
        ids = self.encoder.ids(text for example in examples for text in example.texts)
        return [
            self.encoder.framed(number, *[next(ids) for _ in example.texts], target=self.target(example))
            for number, example in enumerate(examples)
        ]

    @abstractmethod
    def target(self, example: Example) -> Any: ...

    def outputs(self, logits: Tensor, features: Sequence[Feature]) -> list[Any]:
        return logits[:, 0].tolist()


class Classification(WholeText):
    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    def target(self, example: Example) -> int:
        return self._numbers.get(example.target, IGNORED)

    def loss(self, logits: Tensor, features: Sequence[Feature]) -> Tensor:
        targets = torch.tensor([feature.target for feature in features], dtype=torch.long, device=logits.device)
        return functional.cross_entropy(logits, targets, reduction="sum")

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
        return [Prediction(names[own.argmax()], {"confidence": float(own.max())}, own) for own in merged]


@dataclass
class Regression(WholeText):
    """Trains on standard scores, so that prices learn as well as ratings. Saving folds the scale into the head."""

    mean: float = 0.0
    spread: float = 1.0

    def target(self, example: Example) -> float:
        return ((example.target or 0) - self.mean) / self.spread

    def loss(self, logits: Tensor, features: Sequence[Feature]) -> Tensor:
        targets = logits.new_tensor([feature.target for feature in features])
        return functional.mse_loss(logits[:, 0], targets, reduction="sum")

    def predictions(
        self, examples: Sequence[Example], features: Sequence[Feature], outputs: Sequence[Any]
    ) -> list[Prediction]:
        values = np.clip(np.array(outputs) * self.spread + self.mean, *self.usage.bounds or (None, None))
        return [Prediction(value) for value in values.tolist()]


class Ranking(WholeText):
    """A softmax over one query's candidates. In a step, each query's features start with its relevant one."""

    def target(self, example: Example) -> bool:
        return bool(example.target)

    def units(self, examples: Sequence[Example], features: Sequence[Feature]) -> list[list[Feature]]:
        return [[features[at] for at in group] for group in by_query(examples)]

    def drawn(self, unit: list[Feature], most: int, key: int) -> list[Feature]:
        shuffled = [unit[at] for at in np.random.default_rng(key).permutation(len(unit))]
        relevant = next(feature for feature in shuffled if feature.target)
        return [relevant, *[feature for feature in shuffled if not feature.target][: most - 1]]

    def loss(self, logits: Tensor, features: Sequence[Feature]) -> Tensor:
        queries = np.cumsum([feature.target for feature in features])
        sizes = [len(list(members)) for _, members in groupby(queries)]
        return sum((-scores.log_softmax(0)[0] for scores in logits[:, 0].split(sizes)), logits[:0].sum())

    def count(self, features: Sequence[Feature]) -> int:
        return sum(feature.target for feature in features)

    def predictions(
        self, examples: Sequence[Example], features: Sequence[Feature], outputs: Sequence[Any]
    ) -> list[Prediction]:
        return [Prediction(score) for score in outputs]

    def held_out_loss(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> float:
        losses = []
        for group in by_query(examples):
            scores = np.array([predictions[at].value for at in group])
            if (relevant := np.array([examples[at].target for at in group], bool)).any():
                losses.append(np.logaddexp.reduce(scores) - np.logaddexp.reduce(scores[relevant]))
        return float(np.mean(losses)) if losses else 0.0
