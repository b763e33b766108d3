"""A list of the positions that a loss reads, whose length can be fixed before anyone knows which they are."""

from dataclasses import dataclass

import torch
from torch import Tensor

BUCKETS, SMALLEST_BUCKET = 16, 3  # sixteenths of a batch's positions; the usual 15% fit in three
ROUNDING = 16  # of counted positions, since a CPU builds its kernels anew for each shape


@dataclass(frozen=True)
class PaddedIndex:
    """The positions come first, in order, and then spare ones, which count for nothing. None comes twice."""

    index: Tensor  # [spots], into the flattened rows
    valid: Tensor  # [spots] bool: not spare

    @staticmethod
    def from_mask(where: Tensor, room: int | None = None) -> "PaddedIndex":
        """`where` [rows, length] has at most `room` positions. Without that, they are counted, which stalls a GPU."""
        where = where.flatten()
        room = room or (int(where.sum()) // ROUNDING + 1) * ROUNDING
        index = (~where).to(torch.uint8).argsort(stable=True)[:room]
        return PaddedIndex(index, where.index_select(0, index))

    def __len__(self) -> int:
        return len(self.index)

    def read(self, values: Tensor) -> Tensor:
        """[rows, length] -> [spots]"""
        return values.flatten().index_select(0, self.index)

    def written(self, ids: Tensor, tokens: Tensor) -> Tensor:
        """`ids` [rows, length], with `tokens` [spots] at the live ones."""
        return ids.flatten().scatter(0, self.index, torch.where(self.valid, tokens, self.read(ids))).view_as(ids)


def bucket_for(where: Tensor, smallest: int = SMALLEST_BUCKET) -> int:
    """Room for these positions, from so few sizes that the batches of a run almost always get the same."""
    size = -(-where.numel() // BUCKETS)
    return min(size * max(-(-int(where.sum()) // size), smallest), where.numel())
