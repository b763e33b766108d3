"""The model's side of a kind of task: its inputs, its loss, and how its outputs become predictions.

A kind is one module beside this, with a `KindSpec` as SPEC and a `Kind` as KIND. `score` and `vote` import these
modules, so they import torch only inside the functions that need it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from multicourse.finetune.kinds.features import Feature, Featurizer
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.kind import kind_module

if TYPE_CHECKING:
    from torch import Tensor

IGNORED = -100  # torch's target for no loss


@dataclass(frozen=True)
class InferenceConfig:
    """How a model reads and answers. It is saved with the model."""

    seq_len: int
    overlap: int = 128
    max_answer_tokens: int = 30
    threshold: float | None = None  # of the no-answer score. None: always answer
    bounds: tuple[float, float] | None = None  # of a predicted number


@dataclass
class Kind(ABC):
    encoder: Featurizer
    usage: InferenceConfig
    labels: list[str] = field(default_factory=list)  # one for each of the model's outputs; two may share a name

    # The network is trained on (target - mean) / spread, and saving folds both into its head.
    mean: float = 0.0
    spread: float = 1.0

    head: ClassVar[str] = "SequenceClassification"  # as in AutoModelFor...

    def fit(self, train: Sequence[Example]) -> None:
        """Take what is needed from the training examples, before any feature is made."""
        return

    @abstractmethod
    def features(self, examples: Sequence[Example]) -> list[Feature]:
        """In the examples' order, with at least one for each."""

    def logits(self, output: Any) -> Tensor:
        return output.logits

    @abstractmethod
    def loss(self, logits: Tensor, features: Sequence[Feature]) -> Tensor:
        """The sum over the features, which may be none."""

    def count(self, features: Sequence[Feature]) -> int:
        """What the loss is a sum of."""
        return len(features)

    @abstractmethod
    def outputs(self, logits: Tensor, features: Sequence[Feature]) -> list[Any]:
        """For each feature, the little that `predictions` needs."""

    @abstractmethod
    def predictions(
        self, examples: Sequence[Example], features: Sequence[Feature], outputs: Sequence[Any]
    ) -> list[Prediction]:
        """One for each example."""

    def check(self, examples: Sequence[Example], features: Sequence[Feature], findings: Findings) -> None:
        """Report training examples that the model could never get right."""
        return

    def units(self, examples: Sequence[Example], features: Sequence[Feature]) -> list[list[Feature]]:
        """What an epoch shuffles, and --batch-size counts."""
        return [[feature] for feature in features]

    def drawn(self, unit: list[Feature], most: int, key: int) -> list[Feature]:
        """The features of a unit that one step trains on."""
        return unit

    def held_out_loss(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> float | None:
        """For a loss that is not a sum over single features."""
        return None


class WholeText(Kind):
    """One row of outputs for a text or a pair."""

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


def kind_class(name: str) -> type[Kind]:
    return kind_module(name).KIND
