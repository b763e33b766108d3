"""A micro-batch of pretraining. Unless stated, tensors are [rows, length]."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from multicourse.courses.course import Corruption, Course
from multicourse.courses.padded_index import PaddedIndex
from multicourse.pretrain.matching import Halves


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
