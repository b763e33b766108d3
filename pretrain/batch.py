"""From clean rows to a micro-batch: each course's view, each loss's denominator, and any static shapes.

All of it is done on the CPU before the networks run. Unless stated, tensors are [rows, length].
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from multicourse.courses.auxiliary import Targets
from multicourse.courses.course import Course, Draws
from multicourse.courses.curriculum import AUXILIARY_LOSSES, BUILT_IN, correction_name
from multicourse.courses.schedules import SCHEDULES, rows_to_correct
from multicourse.courses.sequences import Sequences
from multicourse.courses.views import CourseView, PaddedIndex, ViewGroup, bucket_for, union
from multicourse.models.packed import count_spans
from multicourse.pretrain.monitors import Halves
from multicourse.randomness import hashed
from multicourse.train.order import Draw


@dataclass(frozen=True)
class Decisions:
    """The discrete choices of a step, by course. Replaying them makes runs in different precisions comparable."""

    filled: dict[str, Tensor] = field(default_factory=dict)  # the discriminator's input
    flagged: dict[str, Tensor] = field(default_factory=dict)  # its predictions


@dataclass(frozen=True)
class CourseBatch:
    groups: dict[str, ViewGroup]  # by their first course
    auxiliary: dict[str, Targets]  # by loss
    weights: Mapping[str, float]  # of the losses to compute
    counts: Mapping[str, int]  # this micro-batch's part of each loss's denominator
    tokens: int
    retried: Tensor | None  # [rows, 1] bool: the rows that are self-corrected. None before self-correction starts
    second_rows: Tensor | None = None  # with static shapes: the numbers of those rows, and perhaps of one more
    halves: Halves | None = None  # in an evaluation
    temperature: float = 1.0
    replay: Decisions = field(default_factory=Decisions)

    @property
    def views(self) -> dict[str, CourseView]:
        return {view.name: view for group in self.groups.values() for view in group}

    def groups_of(self, keep: Callable[[Course], bool]) -> list[ViewGroup]:
        return _groups_of(self.groups.values(), keep)

    def corrects(self, loss: str | None) -> bool:
        return correction_name(loss) in self.weights

    def rows_to_reread(self, positions: Tensor) -> Tensor:
        """The rows for a second pass over these positions. There is always one: all ranks must make the same calls."""
        if self.second_rows is not None:
            return self.second_rows
        rows = positions.any(dim=1)
        rows[0] |= ~rows.any()
        return rows


@dataclass(frozen=True)
class Corrupter:
    """With `static_shapes`, every size is fixed here, so that the step reads nothing back from the device."""

    courses: Sequence[Course]
    weights: Mapping[str, float]
    static_shapes: bool
    schedule: str = "full"
    correction_share: float = 1

    def __call__(self, clean: Sequences, examples: list[Draw], seed: int, position: int = 0) -> CourseBatch:
        """`position` is the first row's, in the data order."""
        keys = hashed(seed, *np.array(examples).T)

        def draws(name: str) -> Draws:
            return Draws(hashed(keys, name), clean.ids.shape[1])

        retried = rows_to_correct(range(position, position + len(clean)), self.correction_share)[:, None]
        most_rows = max(math.ceil(self.correction_share * len(clean)), int(retried.sum()))
        second_rows = PaddedIndex.from_mask(retried, most_rows).index if self.static_shapes else None

        groups = {}
        for views in SCHEDULES[self.schedule](self.courses, clean, draws):
            uniforms = draws(views[0].name).uniform("the generator's sample")
            sizes = () if second_rows is None else self._static_sizes(views, second_rows)
            groups[views[0].name] = ViewGroup({view.name: view for view in views}, uniforms, *sizes)

        encoded = _groups_of(groups.values(), lambda course: course.detects) or list(groups.values())
        auxiliary = {
            name: loss.targets(encoded, draws, self.static_shapes)
            for name, loss in AUXILIARY_LOSSES.items()
            if name in self.weights and name not in self._course_losses
        }
        counts = _course_counts(groups.values(), retried) | {name: each.count for name, each in auxiliary.items()}
        counts = {loss: counts[loss] for loss in self.weights}
        return CourseBatch(groups, auxiliary, self.weights, counts, int(clean.real.sum()), retried, second_rows)

    @property
    def _course_losses(self) -> set[str | None]:
        """A user's course may have the name of an auxiliary loss that the run does not have."""
        return {loss for course in self.courses for loss in (course.name, course.generator_loss)}

    def _static_sizes(self, views: list[CourseView], second_rows: Tensor) -> tuple[int, int, int]:
        """A group's `capacity`, `second_capacity` and `max_spans`."""
        corruption = views[0].corruption
        where = union([corruption.text.ids != corruption.original, *(view.corruption.chosen for view in views)])
        for course in (type(view.course) for view in views):
            has_custom_labels = course not in BUILT_IN and course.tampered is not Course.tampered
            if has_custom_labels and correction_name(course.generator_loss) in self.weights:
                where = torch.ones_like(where)  # any token may be caught
        return bucket_for(where), bucket_for(where[second_rows]), _rounded_up(count_spans(corruption.text.documents))


def _rounded_up(count: int) -> int:
    """To one of two sizes in each doubling, so that most batches of a run get the same."""
    unit = max(1 << count.bit_length() >> 2, 8)
    return (count // unit + 1) * unit


def _groups_of(groups: Iterable[ViewGroup], keep: Callable[[Course], bool]) -> list[ViewGroup]:
    """The groups that have any of these courses, without their other courses."""
    return [kept for group in groups if (kept := group.only(keep)).views]


def _course_counts(groups: Iterable[ViewGroup], retried: Tensor) -> dict[str, int]:
    """A self-correction loss is divided by its first pass's count, which is known before the networks run."""
    counts: dict[str, int] = {}
    for view in (view for group in groups for view in group):
        for loss, positions in ((view.name, view.loss_mask), (view.course.generator_loss, view.corruption.chosen)):
            if loss:
                counts |= {loss: int(positions.sum()), correction_name(loss): int((positions & retried).sum())}
    return counts
