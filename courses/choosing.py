"""Random numbers that belong to an example, and choosing positions with them."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multicourse.randomness import hashed

FLOAT32_BITS = 24


@dataclass(frozen=True)
class Draws:
    """A course's only source of chance. A row's numbers follow from the seed, example, epoch and course alone."""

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
