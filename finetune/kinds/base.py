"""The model's side of a kind of task: its inputs, its loss, and how its outputs become predictions.

A kind is one module beside this, with a `KindSpec` as SPEC and a `Kind` as KIND. `score` and `vote` import these
modules, so they import torch only inside the functions that need it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from multicourse.finetune.kinds.features import Feature, Featurizer
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.kind import LongTexts, kind_module
from multicourse.finetune.task.task import Task

if TYPE_CHECKING:
    from torch import Tensor

IGNORED = -100  # torch's target for no loss
MOST_WINDOWS = 8  # of one text in a training step, which bounds the step's memory


@dataclass(frozen=True)
class InferenceConfig:
    """How a model reads and answers. It is saved with the model."""

    seq_len: int
    overlap: int = 128
    max_answer_tokens: int = 30
    threshold: float | None = None  # of the no-answer score, or of a label's probability
    bounds: tuple[float, float] | None = None  # of a predicted number
    long_texts: LongTexts = "cut"
    tags_tokens: bool = False  # a tagger tags every token, and not only the first of each word
    finds_sequence: bool = False  # it gives the best sequence of words' tags, and not each word its best


@dataclass
class Kind(ABC):
    featurizer: Featurizer
    inference_config: InferenceConfig
    labels: list[str] = field(default_factory=list)  # one for each of the model's outputs; two may share a name

    # The network is trained on (target - mean) / spread, and saving folds both into its head.
    mean: Any = 0.0  # one number, or one for each output
    spread: float = 1.0

    head: ClassVar[str] = "SequenceClassification"  # as in AutoModelFor...

    def fit(self, train: Sequence[Example]) -> None:
        """Take what is needed from the training examples, before any feature is made."""
        return

    def first_bias(self) -> list[float] | None:
        """Where the bias of a new head starts, if not at zero."""
        return None

    @abstractmethod
    def features(self, examples: Sequence[Example]) -> list[Feature]:
        """In the examples' order, with at least one for each."""

    def logits(self, output: Any) -> Tensor:
        return output.logits

    @abstractmethod
    def loss(self, logits: Tensor, features: Sequence[Feature]) -> Tensor:
        """The sum over the features, which may be none."""

    def count(self, features: Sequence[Feature]) -> int:
        """The number of terms in `loss`, which it is divided by."""
        return len(features)

    @abstractmethod
    def outputs(self, logits: np.ndarray, features: Sequence[Feature]) -> list[Any]:
        """Reduce each feature's logits to what `predictions` needs."""

    @abstractmethod
    def predictions(
        self, examples: Sequence[Example], features: Sequence[Feature], outputs: Sequence[Any]
    ) -> list[Prediction]:
        """One for each example."""

    def check(self, examples: Sequence[Example], features: Sequence[Feature], findings: Findings) -> None:
        """Report training examples that the model could never get right."""
        return

    def units(self, examples: Sequence[Example], features: Sequence[Feature]) -> list[list[Feature]]:
        """Group the features that go into a batch together. --batch-size counts these groups."""
        return [[feature] for feature in features]

    def drawn(self, unit: list[Feature], most: int, key: int) -> list[Feature]:
        """The features of a unit that one step trains on."""
        return unit

    def counterpart(self, feature: Feature, edited: Sequence[Feature]) -> Feature:
        """Among the features of an edited copy of its example, the one that takes this feature's place."""
        window = edited[min(feature.places or 0, len(edited) - 1)]
        return replace(window, example=feature.example, places=feature.places)

    def standardiser(self) -> tuple[float, float] | None:
        """The factor and the shift that take a saved head from the user's units to those that training uses."""
        return None

    def held_out_loss(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> float | None:
        """For a loss that is not a sum over single features."""
        return None

    def tuning(self, task: Task, dev: Sequence[Example], predictions: Sequence[Prediction]) -> dict[str, float]:
        """The thresholds that are best on dev, for `tune`, and the scores that they give."""
        return {}

    def tune(self, task: Task, evaluation: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """Take the threshold that did best on dev, if the task has one, and return `threshold_facts`."""
        if (name := f"{prefix}best_{task.scored_by[0]}_thresh") in evaluation:
            self.inference_config = replace(self.inference_config, threshold=evaluation[name])
        return self.threshold_facts()

    def threshold_facts(self) -> dict[str, Any]:
        """For a run's summary."""
        threshold = self.inference_config.threshold
        return {} if threshold is None else {"threshold": threshold, "threshold_tuned_on_dev": True}

    def card_note(self) -> str:
        """What the model card says of how its outputs are read."""
        return ""


class WholeText(Kind):
    """One row of outputs for a text or a pair. That of a long text is pooled from the logits of its windows."""

    def features(self, examples: Sequence[Example]) -> list[Feature]:
        is_cut = self.inference_config.long_texts == "cut"
        tokenize = self.featurizer.ids if is_cut else self.featurizer.all_ids
        ids: Any = tokenize(text for example in examples for text in example.texts)
        features = []
        for number, example in enumerate(examples):
            texts, target = [next(ids) for _ in example.texts], self.target(example)
            if is_cut:
                features.append(self.featurizer.framed(number, *texts, target=target))
            else:
                features += self.featurizer.windowed(number, texts, self.inference_config.overlap, target)
        return features

    @abstractmethod
    def target(self, example: Example) -> Any: ...

    def units(self, examples: Sequence[Example], features: Sequence[Feature]) -> list[list[Feature]]:
        return [list(features[rows]) for rows in by_example(features)]

    def drawn(self, unit: list[Feature], most: int, key: int) -> list[Feature]:
        if len(unit) <= MOST_WINDOWS:
            return unit
        return [unit[at] for at in np.random.default_rng(key).choice(len(unit), MOST_WINDOWS, replace=False)]

    def pool(self, logits: Any) -> Any:
        """From [windows, outputs] to [outputs], for a tensor or an array."""
        return logits.mean(0)

    def pooled(self, logits: Tensor, features: Sequence[Feature]) -> tuple[Tensor, Sequence[Feature]]:
        """A row of logits, and a feature, for each example."""
        import torch

        if len(examples := by_example(features)) == len(features):
            return logits, features
        return torch.stack([self.pool(logits[rows]) for rows in examples]), [features[rows.start] for rows in examples]

    def count(self, features: Sequence[Feature]) -> int:
        return len(by_example(features))

    def outputs(self, logits: np.ndarray, features: Sequence[Feature]) -> list[Any]:
        return list(logits)

    def example_logits(self, features: Sequence[Feature], outputs: Sequence[Any]) -> np.ndarray:
        """[examples, outputs]"""
        logits, examples = np.array(outputs), by_example(features)
        return logits if len(examples) == len(features) else np.array([self.pool(logits[rows]) for rows in examples])


def by_example(features: Sequence[Feature]) -> list[slice]:
    """The windows of one text lie side by side. Any other feature stands alone, whatever its example's number."""
    runs = groupby(range(len(features)), lambda at: -1 - at if features[at].places is None else features[at].example)
    return [slice(rows[0], rows[-1] + 1) for rows in (list(run) for _, run in runs)]


def kind_class(name: str) -> type[Kind]:
    return kind_module(name).KIND
