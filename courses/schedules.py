"""Which sequences take which course, and which of them get a second try."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from multicourse.courses.course import NO_TOKEN, Corruption, Course, Draws
from multicourse.courses.itd import InsertedTokenDetection
from multicourse.courses.sequences import Sequences

RATES = "mask_rate", "swap_rate", "insert_rate"


@dataclass(frozen=True)
class Assignment:
    corruption: Corruption
    judged: Tensor  # [rows, length] bool: where the course's detection loss counts


def full(courses: Sequence[Course], clean: Sequences, draws: Callable[[str], Draws]) -> list[Assignment]:
    """Every sequence takes every course, in a copy of its own."""
    corruptions = [course.corrupt(clean, draws(course.name)) for course in courses]
    return [Assignment(own, own.text.real) for own in corruptions]


def split(courses: Sequence[Course], clean: Sequences, draws: Callable[[str], Draws]) -> list[Assignment]:
    """Each sequence takes one course, by lot. All get the same text, and choose and judge only in their own rows."""
    lots = (draws("the schedule").uniform("course")[:, :1].double() * len(courses)).long()
    wholes = [own.corruption for own in full(courses, clean, draws)]
    parts = zip(*((own.text.ids, own.text.documents, own.original) for own in wholes), strict=True)
    ids, documents, original = (torch.stack(part)[lots[:, 0], torch.arange(len(clean))] for part in parts)
    text = Sequences(ids, documents)
    return [
        Assignment(Corruption(text, own.chosen & (lots == lot), original), text.real & (lots == lot))
        for lot, own in enumerate(wholes)
    ]


def mixed(courses: Sequence[Course], clean: Sequences, draws: Callable[[str], Draws]) -> list[Assignment]:
    """All courses corrupt one text, each at its share of its rate. None touches or judges what another chose."""
    text, original, taken, chosen = clean, clean.ids, torch.zeros_like(clean.real), {}
    # Insertion goes first, since it moves the rest.
    for course in sorted(courses, key=lambda course: not isinstance(course, InsertedTokenDetection)):
        rates = {rate: getattr(course.settings, rate) / len(courses) for rate in RATES}
        gentler = type(course)(course.settings.model_copy(update=rates), course.vocabulary)
        own = gentler.corrupt(text.with_ids(text.ids.masked_fill(taken, course.vocabulary.mask_id)), draws(course.name))
        text = own.text.with_ids(torch.where(taken, text.ids, own.text.ids))
        original, chosen[course.name] = torch.where(taken, original, own.original), own.chosen
        taken = taken | own.chosen
    whole = Corruption(text, taken, original)
    return [
        Assignment(replace(whole, chosen=own), text.real & (own | ~taken))
        for own in (chosen[course.name] for course in courses)
    ]


SCHEDULES = {"full": full, "split": split, "mixed": mixed}


def rows_to_correct(positions: range, share: float) -> Tensor:
    """[rows] bool: evenly spaced in the data order, so that every micro-batch has its share, to within a row."""
    return torch.tensor([math.floor((place + 1) * share) > math.floor(place * share) for place in positions])


def restored(corruption: Corruption) -> Tensor:
    """The text with all put right that can be. An insertion stays a mask."""
    return torch.where(corruption.original == NO_TOKEN, corruption.text.ids, corruption.original)
