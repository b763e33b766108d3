"""A micro-batch of pretraining. Unless stated, tensors are [rows, length]."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from multicourse.courses.course import Corruption, Course, Draws
from multicourse.courses.curriculum import BUILT_IN, CORRECTIVE, NAMED_UNTOUCHED, REPEATS, second
from multicourse.courses.schedules import SCHEDULES, Assignment, rows_to_correct
from multicourse.courses.sequences import Sequences
from multicourse.courses.views import PaddedIndex, bucket_for
from multicourse.pretrain.monitors import Halves
from multicourse.randomness import hashed
from multicourse.train.order import Example


@dataclass(frozen=True)
class CourseView:
    """One course's part of a batch."""

    course: Course
    corruption: Corruption
    judged: Tensor  # bool: where its detection loss counts
    scored: Tensor  # bool: the tokens that precision, recall and AUC are taken over
    uniforms: Tensor  # for sampling the generator's tokens
    # For steady shapes: the most positions of its text that the generator may write at, in its first try and in its
    # second. The step then reads nothing back from the device.
    room: int | None = None
    second_room: int | None = None


@dataclass(frozen=True)
class Decisions:
    """The discrete choices of a step, by course. Replaying them makes runs in different precisions comparable."""

    filled: dict[str, Tensor] = field(default_factory=dict)  # the discriminator's input
    flagged: dict[str, Tensor] = field(default_factory=dict)  # its verdicts


@dataclass(frozen=True)
class CourseBatch:
    lessons: dict[str, CourseView]
    counts: Mapping[str, int]
    tokens: int
    shares_text: bool  # all lessons have one text, and differ in where they choose and judge
    retried: Tensor | None  # [rows, 1] bool: the rows that get a second try. None before self-correction starts
    second_rows: Tensor | None = None  # for steady shapes: the numbers of those rows, and perhaps of a spare one
    named: dict[str, PaddedIndex] = field(default_factory=dict)  # for `clm`, under the first course of each text
    halves: Halves | None = None  # in an evaluation
    temperature: float = 1.0
    replay: Decisions = field(default_factory=Decisions)


NAMED_BUCKET = 5  # sixteenths, which hold the usual share


@dataclass(frozen=True)
class Corrupter:
    courses: Sequence[Course]
    losses: Collection[str]
    static_shapes: bool
    schedule: str = "full"
    correction_share: float = 1

    def __call__(self, clean: Sequences, examples: list[Example], seed: int, position: int = 0) -> CourseBatch:
        """`position` is the first row's, in the data order."""
        keys, shares_text = hashed(seed, *np.array(examples).T), self.schedule != "full"

        def draws(name: str) -> Draws:
            return Draws(hashed(keys, name), clean.ids.shape[1])

        assignments = SCHEDULES[self.schedule](self.courses, clean, draws)
        retried = rows_to_correct(range(position, position + len(clean)), self.correction_share)[:, None]
        most_rows = max(math.ceil(self.correction_share * len(clean)), int(retried.sum()))
        second_rows = PaddedIndex.from_mask(retried, most_rows).index if self.static_shapes else None

        lessons, named, assigned = {}, {}, list(zip(self.courses, assignments, strict=True))
        for course, own in assigned:
            sheet = assigned if shares_text else [(course, own)]
            # Untouched special tokens are left out of the scores, which they would flatter.
            scored = own.judged & (course.ordinary(own.corruption.text) | own.corruption.chosen)
            uniforms = draws(sheet[0][0].name).uniform("the generator's sample")
            rooms = () if second_rows is None else self._rooms(sheet, second_rows)
            lessons[course.name] = CourseView(course, own.corruption, own.judged, scored, uniforms, *rooms)
            if CORRECTIVE in self.losses and course is sheet[0][0] and any(peer.generator_loss for peer, _ in sheet):
                named[course.name] = self._named(sheet, draws(course.name))
        counts = self._counts(lessons.values(), retried, named.values())
        return CourseBatch(lessons, counts, int(clean.real.sum()), shares_text, retried, second_rows, named)

    def _named(self, sheet: list[tuple[Course, Assignment]], draws: Draws) -> PaddedIndex:
        """Where the encoder names the original: wherever the generator had to, and at some untouched tokens."""
        drawn = draws.uniform(CORRECTIVE) < NAMED_UNTOUCHED
        where = torch.zeros_like(drawn)
        for course, own in sheet:
            if course.generator_loss:
                where |= own.corruption.chosen | (drawn & own.judged & course.ordinary(own.corruption.text))
        return PaddedIndex.from_mask(where, bucket_for(where, NAMED_BUCKET) if self.static_shapes else None)

    def _counts(
        self, lessons: Collection[CourseView], retried: Tensor, named: Collection[PaddedIndex]
    ) -> dict[str, int]:
        counts: dict[str | None, int] = {CORRECTIVE: sum(int(spots.valid.sum()) for spots in named)}
        texts = [own.corruption.text for own in lessons if own.course.detects]
        counts[REPEATS] = sum(int(text.real.sum()) for text in (texts if self.schedule == "full" else texts[:1]))
        for own in lessons:
            for loss, positions in ((own.course.name, own.judged), (own.course.generator_loss, own.corruption.chosen)):
                # A second loss has its first's denominator, which is known before the networks run.
                counts |= {loss: int(positions.sum()), second(loss): int((positions & retried).sum())}
        return {loss: counts[loss] for loss in self.losses}

    def _rooms(self, sheet: list[tuple[Course, Assignment]], second_rows: Tensor) -> tuple[int, int]:
        """For all positions that the generator may write at, in its first try and in its second."""
        whole = sheet[0][1].corruption
        where = torch.stack([whole.text.ids != whole.original, *(own.corruption.chosen for _, own in sheet)]).any(dim=0)
        for course, _ in sheet:
            has_own_labels = type(course) not in BUILT_IN and type(course).tampered is not Course.tampered
            where |= has_own_labels and second(course.generator_loss) in self.losses
        return bucket_for(where), bucket_for(where[second_rows])
