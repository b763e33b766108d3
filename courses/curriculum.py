"""From `--courses` and the loss options to the courses and weighted losses of a run."""

import importlib
import inspect
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from multicourse.courses.course import Course
from multicourse.courses.itd import InsertedTokenDetection
from multicourse.courses.mlm import MaskedLanguageModelling
from multicourse.courses.rtd import ReplacedTokenDetection
from multicourse.courses.settings import CourseSettings
from multicourse.courses.std import SwappedTokenDetection
from multicourse.errors import InputError, did_you_mean, first_line

BUILT_IN: tuple[type[Course], ...] = (ReplacedTokenDetection, SwappedTokenDetection, InsertedTokenDetection)
CORRECTIVE, REPEATS = "clm", "rep"  # further losses of the encoder, on the texts of the courses
NAMED_UNTOUCHED = 0.1  # the share that it also reads. At tampered tokens alone, it would pay to ignore one's own word
ALLOWED = (
    "Choose from rtd, std, itd, re-rtd (with rtd), re-std (with std), clm (with either), rep (with any of them), "
    "mlm (alone), and your own as module:Class."
)


def second(loss: str | None) -> str:
    """The name of a loss's self-correction."""
    return f"re-{loss}"


def is_correction(loss: str) -> bool:
    return loss.startswith(second(""))


@dataclass(frozen=True)
class Curriculum:
    courses: tuple[type[Course], ...]
    auxiliary: list[str]
    weights: dict[str, float]  # of the losses that are switched on

    @property
    def is_masked_only(self) -> bool:
        return self.courses == (MaskedLanguageModelling,)

    @property
    def trains_generator(self) -> bool:
        return any(self.weights.get(loss) for course in self.courses for loss in _generator_losses(course))

    @staticmethod
    def from_settings(settings: CourseSettings, *, frozen_generator: bool = False) -> "Curriculum":
        entries = [entry for entry in settings.courses if entry.lower() not in (CORRECTIVE, REPEATS)]
        courses, corrected = _resolve(entries) if entries or not settings.courses else ((), set())
        auxiliary = []
        for loss, needs, applies in (
            (CORRECTIVE, "rtd or std", any(course.detects and course.generator_loss for course in courses)),
            (REPEATS, "rtd, std or itd", any(course.detects for course in courses)),
        ):
            if loss in map(str.lower, settings.courses) and not applies:
                raise InputError(f"--courses: {loss} needs {needs} as well. {ALLOWED}")
            if applies and loss in settings.canonical_courses()["auxiliary_losses"]:
                auxiliary.append(loss)
        _require_distinct_losses(courses, auxiliary)
        if settings.schedule == "mixed" and set(courses) - {*BUILT_IN, MaskedLanguageModelling}:
            raise InputError("--schedule mixed cannot blend in a course of your own. Use split or full.")
        weights: dict[str, float] = {}
        for course in courses:
            first = {course.generator_loss: 1.0} if course.generator_loss else {}
            if course.detects:
                first[course.name] = settings.discriminator_weight
            weights |= first
            if course in corrected:
                weights |= {second(loss): weight for loss, weight in first.items()}
        weights |= dict.fromkeys(auxiliary, 1.0)
        for option, losses in (("--loss-weights", settings.loss_weights), ("--skip-losses", settings.skip_losses)):
            if unknown := [loss for loss in losses if loss not in weights]:
                raise InputError(f"{option}: these courses have no loss {unknown[0]}, only {', '.join(weights)}.")
        weights |= settings.loss_weights
        weights = {loss: weight for loss, weight in weights.items() if loss not in settings.skip_losses}
        for course in courses if frozen_generator else ():
            weights.pop(second(course.generator_loss), None)
            if course.generator_loss in weights:
                weights[course.generator_loss] = 0.0  # still worth logging
        if not any(weights.values()):
            raise InputError("--skip-losses and --loss-weights leave no loss to train on.")
        return Curriculum(courses, auxiliary, weights)


def _generator_losses(course: type[Course]) -> list[str]:
    return [course.generator_loss, second(course.generator_loss)] if course.generator_loss else []


def _resolve(entries: list[str]) -> tuple[tuple[type[Course], ...], set[type[Course]]]:
    """The courses, in an order that does not depend on how they were listed, and those to self-correct."""
    names = {entry.lower() for entry in entries if ":" not in entry}
    if MaskedLanguageModelling.name in names:
        if len({entry.lower() for entry in entries}) > 1:
            raise InputError(f"--courses: mlm is a baseline, and goes with no other course. {ALLOWED}")
        return (MaskedLanguageModelling,), set()
    own = [_imported_course(entry) for entry in sorted(set(entries)) if ":" in entry]
    courses = (*(course for course in BUILT_IN if course.name in names), *own)
    corrections = {second(course.name): course for course in (*BUILT_IN, *courses) if course.generator_loss}
    for name in sorted(names - {course.name for course in courses}):
        if name not in corrections:
            hint = did_you_mean(name, [course.name for course in BUILT_IN])
            raise InputError(f"--courses: there is no course {name}.{hint} {ALLOWED}")
        if corrections[name].name not in {course.name for course in courses}:
            raise InputError(f"--courses: {name} needs {corrections[name].name} as well. {ALLOWED}")
    if not courses:
        raise InputError(f"--courses is empty. {ALLOWED}")
    return courses, {corrections[name] for name in names if name in corrections}


def _require_distinct_losses(courses: tuple[type[Course], ...], further: list[str]) -> None:
    own = [(course.name if course.detects else None, course.generator_loss) for course in courses]
    losses = [loss for pair in own for loss in pair if loss] + further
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
