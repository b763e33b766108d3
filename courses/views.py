"""What each course sees of a batch, and the index arithmetic that lets all of them share one pass of a network.

Unless stated, tensors are [rows, length].
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from multicourse.courses.course import Corruption, Course
from multicourse.courses.sequences import Sequences

BUCKETS, SMALLEST_BUCKET = 16, 3  # sixteenths of a batch's positions; the usual 15% fit in three
ROUNDING = 16  # of counted positions, since a CPU builds its kernels anew for each shape


@dataclass(frozen=True)
class CourseView:
    """One course's part of a batch."""

    course: Course
    corruption: Corruption
    loss_mask: Tensor  # bool: where its detection loss counts
    scored: Tensor  # bool: the tokens that precision, recall and AUC are taken over

    @staticmethod
    def from_corruption(course: Course, corruption: Corruption, loss_mask: Tensor) -> "CourseView":
        # Untouched special tokens are left out of the scores, which they would flatter.
        scored = loss_mask & (course.ordinary(corruption.text) | corruption.chosen)
        return CourseView(course, corruption, loss_mask, scored)

    @property
    def name(self) -> str:
        return self.course.name


@dataclass(frozen=True)
class ViewGroup:
    """Views of one corrupted text. They differ only in which positions they choose and count."""

    views: dict[str, CourseView]
    uniforms: Tensor  # for sampling the generator's tokens
    # With static shapes, the most positions that the generator may write at, in its first pass and in its second.
    capacity: int | None = None
    second_capacity: int | None = None
    max_spans: int | None = None  # with static shapes: see Sequences

    def __iter__(self) -> Iterator[CourseView]:
        return iter(self.views.values())

    @property
    def name(self) -> str:
        """That of its first course."""
        return next(iter(self.views))

    @property
    def text(self) -> Sequences:
        text = self.views[self.name].corruption.text
        return Sequences(text.ids, text.documents, self.max_spans)

    @property
    def original(self) -> Tensor:
        return self.views[self.name].corruption.original

    @property
    def chosen(self) -> Tensor:
        return union(view.corruption.chosen for view in self)

    def only(self, keep: Callable[[Course], bool]) -> "ViewGroup":
        return replace(self, views={view.name: view for view in self if keep(view.course)})


@dataclass(frozen=True)
class PaddedIndex:
    """A list of positions, whose length can be fixed before anyone knows which they are.

    The positions come first, in order, and then padding, which counts for nothing. No position comes twice.
    """

    index: Tensor  # [capacity], into the flattened rows
    valid: Tensor  # [capacity] bool: not padding

    @staticmethod
    def from_mask(where: Tensor, capacity: int | None = None) -> "PaddedIndex":
        """`where` has at most `capacity` positions. Without that, they are counted, which stalls a GPU."""
        where = where.flatten()
        capacity = capacity or (int(where.sum()) // ROUNDING + 1) * ROUNDING
        index = (~where).to(torch.uint8).argsort(stable=True)[:capacity]
        return PaddedIndex(index, where.index_select(0, index))

    def __len__(self) -> int:
        return len(self.index)

    def read(self, values: Tensor) -> Tensor:
        """[rows, length] -> [capacity]"""
        return values.flatten().index_select(0, self.index)

    def written(self, ids: Tensor, tokens: Tensor) -> Tensor:
        """`ids`, with `tokens` [capacity] at the valid positions."""
        return ids.flatten().scatter(0, self.index, torch.where(self.valid, tokens, self.read(ids))).view_as(ids)


@dataclass(frozen=True)
class Selection:
    """The rows of a text that a network is to read, and the positions in them whose outputs a loss needs."""

    text: Sequences  # those rows alone
    rows: Tensor | slice
    positions: PaddedIndex

    @staticmethod
    def from_mask(text: Sequences, where: Tensor, capacity: int | None, rows: Tensor | None = None) -> "Selection":
        taken = slice(None) if rows is None else rows
        return Selection(text[taken], taken, PaddedIndex.from_mask(where[taken], capacity))

    def read(self, values: Tensor) -> Tensor:
        """[all rows, length] -> [capacity]"""
        return self.positions.read(values[self.rows])


def join(selections: Sequence[Selection]) -> tuple[Sequences, Tensor]:
    """The texts as one batch, and the positions of all as indices into its flattened rows."""
    starts = accumulate((selection.text.ids.numel() for selection in selections), initial=0)
    indices = [selection.positions.index + start for selection, start in zip(selections, starts, strict=False)]
    return Sequences.join([selection.text for selection in selections]), torch.cat(indices)


def gather(selections: Sequence[Selection], values: Iterable[Tensor]) -> Tensor:
    """From a tensor for each selection, the values at the positions that `join` lists."""
    return torch.cat([selection.read(value) for selection, value in zip(selections, values, strict=True)])


def parts(selections: Sequence[Selection]) -> list[slice]:
    """Where each selection's positions lie among those that `join` lists."""
    ends = accumulate((len(selection.positions) for selection in selections), initial=0)
    return [slice(start, end) for start, end in pairwise(ends)]


def union(masks: Iterable[Tensor]) -> Tensor:
    return reduce(torch.logical_or, masks)


def bucket_for(where: Tensor, smallest: int = SMALLEST_BUCKET) -> int:
    """A capacity for these positions, from so few sizes that the batches of a run almost always get the same."""
    size = -(-where.numel() // BUCKETS)
    return min(size * max(-(-int(where.sum()) // size), smallest), where.numel())
