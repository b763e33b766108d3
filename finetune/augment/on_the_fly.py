"""Editing examples as fine-tuning draws them, anew in each epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from multicourse.finetune.augment.augmenter import Augmenter
from multicourse.finetune.kinds.base import Kind
from multicourse.finetune.kinds.features import Feature
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.task import Task


@dataclass(frozen=True)
class Varying:
    """Swaps a feature for an edited one. The key alone decides how, so a resumed run and any number of ranks agree."""

    augmenter: Augmenter
    share: float
    kind: Kind
    task: Task
    examples: Sequence[Example]

    def __call__(self, feature: Feature, key: int) -> Feature:
        if (rng := Random(key)).random() >= self.share:
            return feature
        copy, _ = self.augmenter.copy(self.examples[feature.example], self.task.kind, rng.getrandbits(64))
        inputs = self.kind.features([copy])
        if not self.task.spec.has_answers:
            return inputs[0]
        # The copy's windows are cut elsewhere. Take the nearest that, like this one, holds the answer or does not.
        alike = [window for window in inputs if bool(window.target[0]) == bool(feature.target[0])]
        return min(alike, key=lambda window: abs(_offset(window) - _offset(feature)), default=feature)


def _offset(window: Feature) -> int:
    return int(window.places[0, 0]) if len(window.places) else 0
