"""Which task each draw takes, as a function of the draw's number. Every rank gets the same."""

from collections.abc import Sequence

import numpy as np

from multicourse.randomness import hashed

FEWEST_IN_A_ROUND = 1000  # so that small sets still get their shares to 0.1%


class TaskOrder:
    """A series of rounds, each a shuffle in which every task has a fixed number of places."""

    def __init__(self, sizes: Sequence[int], power: float, seed: int, weights: Sequence[float] = (1,)) -> None:
        """Shares follow the sizes to this `power`. At 1 a round is exactly the sizes, and at 0 all tasks are equal."""
        self._quotas, self._seed, self._round = np.array(sizes), seed, -1
        if power != 1 or set(weights) != {1}:
            shares = (self._quotas / max(sizes)) ** power * weights
            self._quotas = np.ceil(shares / shares.sum() * max(sum(sizes), FEWEST_IN_A_ROUND)).astype(int)

    @property
    def shares(self) -> list[float]:
        return (self._quotas / self._quotas.sum()).tolist()

    def at(self, draw: int) -> tuple[int, int]:
        """The task, and how often it was drawn before."""
        number, place = divmod(draw, int(self._quotas.sum()))
        if number != self._round:
            tasks = np.repeat(np.arange(len(self._quotas)), self._quotas)
            self._round, self._tasks = (
                number,
                tasks[np.argsort(hashed(self._seed, "tasks", number, np.arange(len(tasks))))],
            )
            self._earlier = np.empty_like(tasks)
            self._earlier[np.argsort(self._tasks, kind="stable")] = np.concatenate(list(map(np.arange, self._quotas)))
        task = int(self._tasks[place])
        return task, int(number * self._quotas[task] + self._earlier[place])
