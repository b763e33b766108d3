"""What every course is: a way to corrupt clean text, the names of its losses, and a head that detects it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from multicourse.courses.sequences import Sequences, Vocabulary
from multicourse.courses.settings import CourseSettings
from multicourse.randomness import hashed

NO_TOKEN = -1  # the "original" of an inserted position. No sample equals it.
FLOAT32_BITS = 24
HEAD_INIT_STD = 0.02


@dataclass(frozen=True)
class Draws:
    """A course's only source of randomness. A row's numbers depend on the seed, example, epoch and course alone."""

    keys: NDArray[np.uint64]  # [rows]
    length: int

    def uniform(self, purpose: str) -> Tensor:
        """[rows, length] in [0, 1). The same purpose gives the same numbers, and another gives independent ones."""
        bits = hashed(self.keys[:, None], purpose, np.arange(self.length)) >> np.uint64(64 - FLOAT32_BITS)
        return torch.from_numpy(bits.astype(np.float32) / 2**FLOAT32_BITS)


@dataclass(frozen=True)
class Queue:
    """The eligible positions of each document, lined up by score. All tensors are [rows, length]."""

    order: Tensor  # a row's positions: the first document's line, then the second's, and the ineligible last
    front: Tensor  # where this position's line starts in `order`
    place: Tensor  # this position's place in its line
    size: Tensor  # the length of that line

    @staticmethod
    def by_score(eligible: Tensor, documents: Tensor, scores: Tensor) -> "Queue":
        order = torch.where(eligible, documents + scores.double(), torch.inf).argsort(dim=1, stable=True)
        sizes = documents.new_zeros(len(documents), documents.shape[1] + 1).scatter_add_(1, documents, eligible.long())
        front = (sizes.cumsum(1) - sizes).gather(1, documents)
        return Queue(order, front, order.argsort(dim=1) - front, sizes.gather(1, documents))

    def quota(self, rate: float, at_least: int) -> Tensor:
        """How many to take from each line: `rate` of it, and none if it is shorter than `at_least`."""
        return (self.size * rate).round().long().clamp(min=at_least) * (self.size >= at_least)


@dataclass(frozen=True)
class Corruption:
    text: Sequences  # what the generator reads
    chosen: Tensor  # [rows, length] bool: where the generator writes
    original: Tensor  # [rows, length]: the token that belongs at each position, or NO_TOKEN


class Course(ABC):
    """The generator reads the corrupted text and writes at the chosen positions. The discriminator reads that."""

    name: ClassVar[str]  # also names the discriminator's loss and head
    generator_loss: ClassVar[str | None] = None  # a course that has one can also be self-corrected, as re-<name>
    finding: ClassVar[str] = "tampered"  # what `multicourse detect` calls a flagged token
    detects: ClassVar[bool] = True  # false only for mlm, neighbours and spans
    rate_setting: ClassVar[str] = ""  # the setting that holds its rate, which the mixed schedule needs to lower

    def __init__(self, settings: CourseSettings, vocabulary: Vocabulary) -> None:
        self.settings = settings
        self.vocabulary = vocabulary

    @abstractmethod
    def corrupt(self, clean: Sequences, draws: Draws) -> Corruption:
        """Keep the shape of `clean`, treat each row on its own, and take all randomness from `draws`."""

    def tampered(self, corruption: Corruption, filled: Tensor) -> Tensor:
        """The discriminator's labels. A sample that equals the original counts as original."""
        return filled != corruption.original

    def regeneration_input(self, corruption: Corruption, caught: Tensor) -> Tensor:
        """The generator's second try: the clean text, masked only where the discriminator caught it."""
        return torch.where(caught, self.vocabulary.mask_id, corruption.original)

    def ordinary(self, text: Sequences) -> Tensor:
        """[rows, length] bool: neither padding nor a special token."""
        return text.real & ~self.vocabulary.is_special.to(text.ids.device)[text.ids]


class DetectionHead(nn.Module):
    """ELECTRA's head, with its parameter names: one logit for each token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense, self.dense_prediction = nn.Linear(width, width), nn.Linear(width, 1)
        for layer in (self.dense, self.dense_prediction):
            nn.init.normal_(layer.weight, std=HEAD_INIT_STD)
            nn.init.zeros_(layer.bias)

    def forward(self, states: Tensor) -> Tensor:
        """[rows, length, width] -> logits [rows, length]"""
        return self.dense_prediction(nn.functional.gelu(self.dense(states))).squeeze(-1)
