"""One forward pass of all courses: generate, discriminate, fill the notebook, and correct."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from multicourse.core.stage import Outcome
from multicourse.courses.course import Corruption, Course
from multicourse.courses.curriculum import second
from multicourse.courses.losses import detection_loss, vocabulary_loss
from multicourse.courses.notebook import Notebook
from multicourse.courses.scores import score_histogram
from multicourse.courses.sequences import Sequences
from multicourse.courses.spots import Spots
from multicourse.pretrain.networks import Networks


@dataclass(frozen=True)
class Lesson:
    """One course's part of a batch. All tensors are [rows, length]."""

    course: Course
    corruption: Corruption
    uniforms: Tensor  # for sampling the generator's tokens
    scored: Tensor  # bool: the tokens that precision, recall and AUC are taken over
    # For steady shapes: the most positions that the generator may write at. The step then reads nothing back from
    # the device, and so cannot leave out rows either.
    room: int | None = None

    def rows_with(self, positions: Tensor) -> Tensor | slice:
        """The rows for a second pass. If none has work, the first: all ranks must make the same calls."""
        if self.room:
            return slice(None)
        rows = positions.any(dim=1)
        rows[0] |= ~rows.any()
        return rows


@dataclass(frozen=True)
class Decisions:
    """The discrete choices of a step, by course. Replaying them makes runs in different precisions comparable."""

    filled: dict[str, Tensor] = field(default_factory=dict)  # the discriminator's input
    flagged: dict[str, Tensor] = field(default_factory=dict)  # its verdicts


@dataclass(frozen=True)
class CourseBatch:
    lessons: dict[str, Lesson]
    counts: Mapping[str, int]
    tokens: int
    temperature: float = 1.0
    replay: Decisions = field(default_factory=Decisions)


class CourseStep:
    """The courses share each pass of a network, side by side in one batch."""

    def __init__(self, networks: Networks, weights: Mapping[str, float], batch: CourseBatch, measure: bool) -> None:
        self.networks, self.weights, self.batch, self.measure = networks, weights, batch, measure
        self.outcome, self.decisions = Outcome(), Decisions()
        self.notebooks: dict[str, Notebook] = {}
        self._verdicts: dict[str, Tensor] = {}  # the first pass's logits

        lessons = list(batch.lessons.values())
        graded = [lesson for lesson in lessons if weights.get(lesson.course.generator_loss or "")]
        self._generate(graded)
        with torch.no_grad():
            self._generate([lesson for lesson in lessons if not weights.get(lesson.course.generator_loss or "")])
        self._discriminate(lessons)
        self._regenerate([lesson for lesson in lessons if second(lesson.course.generator_loss) in weights])
        self._rediscriminate([lesson for lesson in lessons if second(lesson.course.name) in weights])

    def _generate(self, lessons: list[Lesson]) -> None:
        if not lessons:
            return
        spots = [Spots.of(lesson.corruption.chosen, lesson.room) for lesson in lessons]
        logits = self.networks.predict(*_joined([lesson.corruption.text for lesson in lessons], spots))
        # No loss reads an insertion's target.
        targets = _read(spots, [lesson.corruption.original for lesson in lessons]).clamp(min=0)
        uniforms = _read(spots, [lesson.uniforms for lesson in lessons])
        guesses = vocabulary_loss(logits, targets, uniforms, self.batch.temperature)
        right = logits.argmax(dim=1) == targets if self.measure else None

        for lesson, own, part in zip(lessons, spots, _parts(spots), strict=True):
            name, loss = lesson.course.name, lesson.course.generator_loss
            filled = own.written(lesson.corruption.text.ids, guesses.samples[part])
            self.decisions.filled[name] = self.batch.replay.filled.get(name, filled)
            if loss and loss in self.weights:
                self.outcome.losses[loss] = (guesses.losses[part] * own.live).sum()
            if loss and right is not None:
                self.outcome.tallies[f"{name}/guesses"] = torch.stack([(right[part] & own.live).sum(), own.live.sum()])

    def _discriminate(self, lessons: list[Lesson]) -> None:
        texts = [lesson.corruption.text.with_ids(self.decisions.filled[lesson.course.name]) for lesson in lessons]
        states = self.networks.encode(Sequences.join(texts)).split([len(text) for text in texts])
        for lesson, text, own in zip(lessons, texts, states, strict=True):
            name = lesson.course.name
            self._verdicts[name] = logits = self.networks.heads.of(name)(own)
            tampered = lesson.course.tampered(lesson.corruption, text.ids)
            self.decisions.flagged[name] = self.batch.replay.flagged.get(name, logits > 0)
            self.notebooks[name] = Notebook(text.real, tampered, self.decisions.flagged[name])
            if name in self.weights:
                self.outcome.losses[name] = detection_loss(logits, tampered, text.real)
            if self.measure:
                self.outcome.tallies[f"{name}/scores"] = score_histogram(logits, tampered, lesson.scored)
                self.outcome.tallies[f"{name}/cells"] = self.notebooks[name].cells()

    def _regenerate(self, lessons: list[Lesson]) -> None:
        if not lessons:
            return
        texts, spots, originals = [], [], []
        for lesson in lessons:
            first, caught = lesson.corruption, self.notebooks[lesson.course.name].caught
            rows = lesson.rows_with(caught)
            texts.append(first.text.with_ids(lesson.course.regeneration_input(first, caught))[rows])
            spots.append(Spots.of(caught[rows], lesson.room))
            originals.append(first.original[rows])
        logits = self.networks.predict(*_joined(texts, spots))
        losses = vocabulary_loss(logits, _read(spots, originals).clamp(min=0)).losses
        for lesson, own, part in zip(lessons, spots, _parts(spots), strict=True):
            self.outcome.losses[second(lesson.course.generator_loss)] = (losses[part] * own.live).sum()

    def _rediscriminate(self, lessons: list[Lesson]) -> None:
        if not lessons:
            return
        texts, spots, labels = [], [], []
        for lesson in lessons:
            name, first = lesson.course.name, lesson.corruption
            notebook, filled = self.notebooks[name], self.decisions.filled[name]
            ids = notebook.rediscrimination_input(filled, first.original)
            # Where nothing was put right, and there is no dropout, a second reading would give the first's verdicts.
            settled = (ids == filled).all(dim=1, keepdim=True) & self.networks.encodes_alike_twice
            loss = detection_loss(self._verdicts[name], notebook.tampered, notebook.misjudged & settled)
            self.outcome.losses[second(name)] = loss

            rows = lesson.rows_with(open_cases := notebook.misjudged & ~settled)
            texts.append(first.text.with_ids(ids)[rows])
            spots.append(Spots.of(open_cases[rows], lesson.room and open_cases.numel()))  # any token may be misjudged
            labels.append(spots[-1].read(notebook.tampered[rows]))
        states = self.networks.encode(*_joined(texts, spots)).split([len(own) for own in spots])
        for lesson, own, state, tampered in zip(lessons, spots, states, labels, strict=True):
            name = lesson.course.name
            loss = detection_loss(self.networks.heads.of(name)(state), tampered, own.live)
            self.outcome.losses[second(name)] = self.outcome.losses[second(name)] + loss


def _joined(texts: list[Sequences], spots: list[Spots]) -> tuple[Sequences, Tensor]:
    """The texts as one batch, and the spots of all as indices into that."""
    starts = accumulate((text.ids.numel() for text in texts), initial=0)
    return Sequences.join(texts), torch.cat([own.index + start for own, start in zip(spots, starts, strict=False)])


def _read(spots: list[Spots], values: list[Tensor]) -> Tensor:
    return torch.cat([own.read(value) for own, value in zip(spots, values, strict=True)])


def _parts(spots: list[Spots]) -> list[slice]:
    """Where each course's spots lie among those of all."""
    return [slice(*bounds) for bounds in pairwise(accumulate(map(len, spots), initial=0))]
