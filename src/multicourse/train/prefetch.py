"""Making the next step's batches while a GPU works on this one's."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch

from multicourse.train.stage import with_tensors

Made = TypeVar("Made")


class Prefetcher(Generic[Made]):
    """`make` must depend on its positions alone. Then a batch is the same whether or not it was expected."""

    def __init__(self, make: Callable[[range], Made], device: torch.device) -> None:
        self._make, self._device = make, device
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._expected: dict[range, Future[Made]] = {}

    def expect(self, parts: Sequence[range]) -> None:
        self._expected = {positions: self._thread.submit(self._pinned, positions) for positions in parts}

    def take(self, positions: range) -> Made:
        coming = self._expected.pop(positions, None)
        return coming.result() if coming else self._pinned(positions)

    def _pinned(self, positions: range) -> Made:
        """Only a copy from pinned memory leaves the host free to go on."""
        if self._device.type != "cuda":
            return self._make(positions)
        with torch.cuda.device(self._device):  # or each rank's thread would open the first GPU
            return with_tensors(self._make(positions), torch.Tensor.pin_memory)
