"""The order of training examples, as a function of the position in the run. Resuming skips nothing."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from multicourse.randomness import hashed, shuffled

MIN_ROUND = 10_000  # places, so that tiny sources still get their weights to 0.01%
BLOCK = 1024  # positions that are shuffled at once, which costs little more than a few


class Draw(NamedTuple):
    source: int
    row: int
    epoch: int  # how often this source has been gone through


class DataOrder:
    """Mixes sources by weight, or by size. Each is gone through whole, in a new shuffle, before it repeats."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None, seed: int) -> None:
        self._sizes, self._seed = list(sizes), seed
        self._block = lru_cache(2)(self._shuffled_block)
        # The run is a series of rounds, in each of which a source has a fixed number of places.
        self._quotas = np.array(sizes)
        if weights is not None:
            shares = np.array(weights) / sum(weights)
            self._quotas = np.ceil(shares * max(sum(sizes), MIN_ROUND)).astype(np.int64)

    def examples(self, positions: range) -> list[Draw]:
        return [self._block(position // BLOCK)[position % BLOCK] for position in positions]

    def _shuffled_block(self, number: int) -> list[Draw]:
        sources, draws = self._draws(np.arange(number * BLOCK, (number + 1) * BLOCK))
        rows, epochs = np.empty_like(draws), np.empty_like(draws)
        for source in np.unique(sources):
            here, size = sources == source, self._sizes[source]
            epochs[here], places = np.divmod(draws[here], size)
            rows[here] = shuffled(places, size, hashed(self._seed, "rows", source, epochs[here]))
        return [Draw(*example) for example in zip(sources.tolist(), rows.tolist(), epochs.tolist(), strict=True)]

    def _draws(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's source, and its number among that source's draws."""
        if len(self._sizes) == 1:
            return np.zeros_like(positions), positions
        ends = np.cumsum(self._quotas)
        rounds, places = np.divmod(positions, ends[-1])
        places = shuffled(places, int(ends[-1]), hashed(self._seed, "sources", rounds))
        sources = np.searchsorted(ends, places, side="right")
        return sources, rounds * self._quotas[sources] + places - (ends - self._quotas)[sources]
