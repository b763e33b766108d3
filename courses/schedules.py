"""Which sequences take which course, and which of them are self-corrected.

A schedule returns lists of views. The views in one list share a text.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from multicourse.courses.course import Corruption, Course, Draws
from multicourse.courses.itd import InsertedTokenDetection
from multicourse.courses.sequences import Sequences
from multicourse.courses.views import CourseView

DrawsByName = Callable[[str], Draws]


def full(courses: Sequence[Course], clean: Sequences, draws: DrawsByName) -> list[list[CourseView]]:
    """Every sequence takes every course, each in a separate copy."""
    corruptions = {course: course.corrupt(clean, draws(course.name)) for course in courses}
    return [[CourseView.from_corruption(course, each, each.text.real)] for course, each in corruptions.items()]


def split(courses: Sequence[Course], clean: Sequences, draws: DrawsByName) -> list[list[CourseView]]:
    """Each sequence takes one course, at random. A course chooses and counts positions only in its rows."""
    taken = (draws("the schedule").uniform("course")[:, :1].double() * len(courses)).long()  # [rows, 1]
    corruptions = [course.corrupt(clean, draws(course.name)) for course in courses]
    parts = zip(*((each.text.ids, each.text.documents, each.original) for each in corruptions), strict=True)
    ids, documents, original = (torch.stack(part)[taken[:, 0], torch.arange(len(clean))] for part in parts)
    text, views = Sequences(ids, documents), []
    for number, (course, corruption) in enumerate(zip(courses, corruptions, strict=True)):
        rows = taken == number
        views.append(
            CourseView.from_corruption(course, Corruption(text, corruption.chosen & rows, original), text.real & rows)
        )
    return [views]


def mixed(courses: Sequence[Course], clean: Sequences, draws: DrawsByName) -> list[list[CourseView]]:
    """The courses corrupt one text together. One whose rate cannot be lowered gets a separate copy, as under `full`."""
    blended = [course for course in courses if course.rate_setting]
    separate = full([course for course in courses if not course.rate_setting], clean, draws)
    return [_blend(blended, clean, draws), *separate] if blended else separate


def _blend(courses: Sequence[Course], clean: Sequences, draws: DrawsByName) -> list[CourseView]:
    """Each course works at its share of its rate. None touches or counts a position that another chose."""
    text, original, taken, chosen = clean, clean.ids, torch.zeros_like(clean.real), {}
    # Insertion goes first, since it moves the other tokens.
    for course in sorted(courses, key=lambda course: not isinstance(course, InsertedTokenDetection)):
        rate = {course.rate_setting: getattr(course.settings, course.rate_setting) / len(courses)}
        gentler = type(course)(course.settings.model_copy(update=rate), course.vocabulary)
        free = text.with_ids(text.ids.masked_fill(taken, course.vocabulary.mask_id))  # no course chooses a mask
        corruption = gentler.corrupt(free, draws(course.name))
        text = corruption.text.with_ids(torch.where(taken, text.ids, corruption.text.ids))
        original = torch.where(taken, original, corruption.original)
        chosen[course], taken = corruption.chosen, taken | corruption.chosen
    return [
        CourseView.from_corruption(
            course, Corruption(text, chosen[course], original), text.real & (chosen[course] | ~taken)
        )
        for course in courses
    ]


SCHEDULES = {"full": full, "split": split, "mixed": mixed}


def rows_to_correct(positions: range, share: float) -> Tensor:
    """[rows] bool: evenly spaced in the data order, so that every micro-batch has its share, to within a row."""
    return torch.tensor([math.floor((place + 1) * share) > math.floor(place * share) for place in positions])
