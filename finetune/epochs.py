"""The order of fine-tuning: each epoch takes every example once, in batches of like length."""

import numpy as np

from multicourse.randomness import hashed

POOLED_BATCHES = 50  # are sorted together. More would save little padding, and make batches more alike
FEWEST_POOLS = 4  # so that a small set does not get the same batches in every epoch


class Epochs:
    """A function of the position in the run, so resuming skips nothing, and any number of ranks sees the same."""

    def __init__(self, lengths: np.ndarray, batch_size: int, seed: int) -> None:
        self._lengths, self._batch_size, self._seed = lengths, batch_size, seed
        self.steps = -(-len(lengths) // batch_size)
        self._epoch = -1
        self._batches: list[np.ndarray] = []

    def at(self, positions: range) -> tuple[int, list[int]]:
        """The epoch, and the examples at some positions of one step. A short batch has none at its last."""
        step, first = divmod(positions.start, self._batch_size)
        epoch, step = divmod(step, self.steps)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._shuffled(epoch)
        return epoch, self._batches[step][first : first + len(positions)].tolist()

    def _shuffled(self, epoch: int) -> list[np.ndarray]:
        order = np.argsort(hashed(self._seed, "examples", epoch, np.arange(len(self._lengths))))
        # Batches differ in size by one at most, which spares the last from being a lone example.
        batches = np.array_split(order, self.steps)
        pooled = min(POOLED_BATCHES, -(-self.steps // FEWEST_POOLS))
        for start in range(0, self.steps, pooled):
            members = batches[start : start + pooled]
            pool = np.concatenate(members)
            pool = pool[np.argsort(-self._lengths[pool], kind="stable")]
            batches[start : start + pooled] = np.split(
                pool, np.cumsum([len(batch) for batch in members[:-1]], dtype=int)
            )
        return [batches[at] for at in np.argsort(hashed(self._seed, "batches", epoch, np.arange(self.steps)))]
