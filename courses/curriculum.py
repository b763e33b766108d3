"""From `--courses` and the loss options to the courses and weighted losses of a run."""

import importlib
import inspect
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multicourse.courses.auxiliary import AuxiliaryLoss
from multicourse.courses.clm import CorrectiveLanguageModelling
from multicourse.courses.course import Course
from multicourse.courses.distil import Distillation
from multicourse.courses.itd import InsertedTokenDetection
from multicourse.courses.mlm import MaskedLanguageModelling
from multicourse.courses.neighbours import NeighbourSmoothing
from multicourse.courses.rep import RepeatDetection
from multicourse.courses.rtd import ReplacedTokenDetection
from multicourse.courses.settings import CourseSettings
from multicourse.courses.spans import Spans
from multicourse.courses.std import SwappedTokenDetection
from multicourse.errors import InputError, did_you_mean, first_line

BUILT_IN: tuple[type[Course], ...] = (ReplacedTokenDetection, SwappedTokenDetection, InsertedTokenDetection)
ALONE: tuple[type[Course], ...] = (MaskedLanguageModelling, NeighbourSmoothing, Spans)  # they need no second network
AUXILIARY_LOSSES: dict[str, AuxiliaryLoss[Any]] = {
    loss.name: loss for loss in (CorrectiveLanguageModelling(), RepeatDetection(), Distillation())
}
CORRECTION_PREFIX = "re-"
ALLOWED = (
    "Choose from rtd, std, itd, re-rtd (with rtd), re-std (with std), mlm, neighbours or spans (alone), and your "
    "own as module:Class."
)


def correction_name(loss: str | None) -> str:
    """The name of a loss's self-correction."""
    return f"{CORRECTION_PREFIX}{loss}"


def is_correction(loss: str) -> bool:
    return loss.startswith(CORRECTION_PREFIX)


@dataclass(frozen=True)
class Curriculum:
    courses: tuple[type[Course], ...]
    auxiliary: tuple[str, ...]  # the auxiliary losses that get a head, even if they are skipped
    weights: dict[str, float]  # of the losses that are switched on

    @property
    def is_masked_only(self) -> bool:
        return self.courses == (MaskedLanguageModelling,)

    @property
    def smooths_sentences(self) -> bool:
        return self.courses == (NeighbourSmoothing,)

    @property
    def has_one_network(self) -> bool:
        return self.courses[0] in ALONE

    @property
    def predicts_tokens(self) -> bool:
        """If not, the run has no trained head over the vocabulary."""
        return self.is_masked_only or not self.has_one_network

    @property
    def trains_generator(self) -> bool:
        """A lone network learns from every loss."""
        losses = [course.generator_loss for course in self.courses if course.generator_loss]
        return self.has_one_network or any(
            self.weights.get(loss) or self.weights.get(correction_name(loss)) for loss in losses
        )

    @staticmethod
    def from_settings(settings: CourseSettings, *, frozen_generator: bool = False) -> "Curriculum":
        courses, corrected = _resolve(settings.canonical_courses()["courses"])
        auxiliary = _auxiliary_losses(settings, courses)
        if not courses:
            raise InputError(f"--courses is empty. {ALLOWED}")
        if Spans in courses and not settings.teacher:
            raise InputError(f"--courses {Spans.name} learns only from a teacher. Name one with --teacher.")
        _require_distinct_losses(courses, auxiliary)

        weights: dict[str, float] = {}
        for course in courses:
            first_pass = {course.generator_loss: 1.0} if course.generator_loss else {}
            if course.detects:
                first_pass[course.name] = settings.discriminator_weight
            elif course is NeighbourSmoothing:
                first_pass[course.name] = 1.0
            weights |= first_pass
            if course in corrected:
                weights |= {correction_name(loss): weight for loss, weight in first_pass.items()}
        for extra in (AUXILIARY_LOSSES[name] for name in auxiliary):
            weights[extra.name] = extra.students_weight if settings.teacher and extra.students_weight else extra.weight
        weights = _as_asked(weights, settings)
        if frozen_generator:
            for loss in (course.generator_loss for course in courses if course.generator_loss):
                weights.pop(correction_name(loss), None)
                if loss in weights:
                    weights[loss] = 0.0  # still worth logging
        if not any(weights.values()):
            raise InputError("--skip-losses and --loss-weights leave no loss to train on.")
        return Curriculum(courses, auxiliary, weights)


def _auxiliary_losses(settings: CourseSettings, courses: tuple[type[Course], ...]) -> tuple[str, ...]:
    """Those of --auxiliary-losses that apply to these courses. One that --courses or --teacher asks for must apply."""
    names, required = [], dict.fromkeys(map(str.lower, settings.courses), "--courses")
    required |= {Distillation.name: "--teacher"} if settings.teacher else {}
    for name, loss in AUXILIARY_LOSSES.items():
        like = AUXILIARY_LOSSES[Distillation.name] if settings.teacher and loss.students_weight else loss
        is_required, applies = name in required, any(map(like.applies_to, courses))
        if is_required and not applies:
            raise InputError(f"{required[name]}: {name} needs {loss.needs} as well. {ALLOWED}")
        if applies and (is_required or name in settings.auxiliary_losses):
            names.append(name)
    return tuple(names)


def _as_asked(weights: dict[str, float], settings: CourseSettings) -> dict[str, float]:
    """With --loss-weights and --skip-losses applied."""
    for option, losses in (("--loss-weights", settings.loss_weights), ("--skip-losses", settings.skip_losses)):
        if unknown := [loss for loss in losses if loss not in weights]:
            hint = " Self-correction needs re-rtd or re-std in --courses." if is_correction(unknown[0]) else ""
            raise InputError(f"{option}: these courses have no loss {unknown[0]}, only {', '.join(weights)}.{hint}")
    return {
        loss: weight for loss, weight in (weights | settings.loss_weights).items() if loss not in settings.skip_losses
    }


def _resolve(entries: list[str]) -> tuple[tuple[type[Course], ...], set[type[Course]]]:
    """From canonical entries, the courses, with the built-in ones first, and those to self-correct."""
    for alone in (course for course in ALONE if course.name in entries):
        if len(entries) > 1:
            raise InputError(f"--courses: {alone.name} goes with no other course. {ALLOWED}")
        return (alone,), set()
    names = [entry for entry in entries if ":" not in entry]
    custom = [_imported_course(entry) for entry in entries if ":" in entry]
    courses = (*(course for course in BUILT_IN if course.name in names), *custom)
    taught = {course.name for course in courses}
    corrections = {correction_name(course.name): course for course in (*BUILT_IN, *courses) if course.generator_loss}
    for name in (name for name in names if name not in taught):
        if name not in corrections:
            hint = did_you_mean(name, [course.name for course in BUILT_IN])
            raise InputError(f"--courses: there is no course {name}.{hint} {ALLOWED}")
        if corrections[name].name not in taught:
            raise InputError(f"--courses: {name} needs {corrections[name].name} as well. {ALLOWED}")
    return courses, {corrections[name] for name in names if name in corrections}


def _require_distinct_losses(courses: tuple[type[Course], ...], auxiliary: tuple[str, ...]) -> None:
    losses = [course.name for course in courses if course.detects]
    losses += [*(course.generator_loss for course in courses if course.generator_loss), *auxiliary]
    if repeated := [loss for loss in losses if losses.count(loss) > 1]:
        raise InputError(f"--courses: two losses are called {repeated[0]}. Rename the one in your course.")


def _imported_course(entry: str) -> type[Course]:
    module, _, attribute = entry.partition(":")
    if str(Path.cwd()) not in sys.path:  # launchers and console scripts leave it out
        sys.path.append(str(Path.cwd()))
    try:
        course = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"--courses {entry}: {first_line(error)}. {ALLOWED}") from error
    if not (inspect.isclass(course) and issubclass(course, Course)) or inspect.isabstract(course):
        raise InputError(f"--courses {entry} should be a subclass of multicourse.Course that defines corrupt().")
    for name in (getattr(course, "name", ""), *filter(None, [course.generator_loss])):
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise InputError(f"--courses {entry}: the name {name!r} should be lower-case letters, digits and _.")
    return course
