"""One forward pass of all courses: generate, discriminate, fill the notebook, and correct."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from multicourse.core.stage import Outcome
from multicourse.courses.course import Corruption, Course
from multicourse.courses.curriculum import second
from multicourse.courses.losses import detection_loss, sample, vocabulary_loss
from multicourse.courses.notebook import Notebook
from multicourse.courses.scores import score_histogram
from multicourse.courses.sequences import Sequences
from multicourse.pretrain.networks import Networks


@dataclass(frozen=True)
class Lesson:
    """One course's part of a batch. All tensors are [rows, length]."""

    course: Course
    corruption: Corruption
    uniforms: Tensor  # for sampling the generator's tokens
    scored: Tensor  # bool: the tokens that precision, recall and AUC are taken over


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
        corruptions = [lesson.corruption for lesson in lessons]
        logits, losses, probabilities = self._predict(corruptions)
        if self.batch.temperature != 1:
            probabilities = (logits.detach().float() / self.batch.temperature).softmax(dim=1)
        samples = sample(probabilities, torch.cat([lesson.uniforms[lesson.corruption.chosen] for lesson in lessons]))

        for lesson, part in zip(lessons, _parts(corruptions), strict=True):
            course, corruption = lesson.course, lesson.corruption
            filled = corruption.text.ids.masked_scatter(corruption.chosen, samples[part])
            self.decisions.filled[course.name] = self.batch.replay.filled.get(course.name, filled)
            if course.generator_loss and course.generator_loss in self.weights:
                self.outcome.losses[course.generator_loss] = losses[part].sum()
            if course.generator_loss and self.measure:
                right = logits[part].argmax(dim=1) == corruption.original[corruption.chosen]
                self.outcome.tallies[f"{course.name}/guesses"] = torch.stack([right.sum(), corruption.chosen.sum()])

    def _discriminate(self, lessons: list[Lesson]) -> None:
        texts = [lesson.corruption.text.with_ids(self.decisions.filled[lesson.course.name]) for lesson in lessons]
        for lesson, text, logits in zip(lessons, texts, self._judge(lessons, texts), strict=True):
            name = lesson.course.name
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
        retries = []
        for lesson in lessons:
            first, caught = lesson.corruption, self.notebooks[lesson.course.name].caught
            text, rows = first.text.with_ids(lesson.course.regeneration_input(first, caught)), _rows_with(caught)
            retries.append(Corruption(text[rows], caught[rows], first.original[rows]))
        _, losses, _ = self._predict(retries)
        for lesson, part in zip(lessons, _parts(retries), strict=True):
            self.outcome.losses[second(lesson.course.generator_loss)] = losses[part].sum()

    def _rediscriminate(self, lessons: list[Lesson]) -> None:
        if not lessons:
            return
        texts, labels = [], []
        for lesson in lessons:
            first, notebook = lesson.corruption, self.notebooks[lesson.course.name]
            ids = notebook.rediscrimination_input(self.decisions.filled[lesson.course.name], first.original)
            rows = _rows_with(notebook.misjudged)
            texts.append(first.text.with_ids(ids)[rows])
            labels.append((notebook.tampered[rows], notebook.misjudged[rows]))
        for lesson, logits, (tampered, where) in zip(lessons, self._judge(lessons, texts), labels, strict=True):
            self.outcome.losses[second(lesson.course.name)] = detection_loss(logits, tampered, where)

    def _predict(self, corruptions: list[Corruption]) -> tuple[Tensor, Tensor, Tensor]:
        """The generator's logits, losses and probabilities at the chosen positions of all, in order."""
        chosen = torch.cat([corruption.chosen for corruption in corruptions])
        targets = torch.cat([corruption.original for corruption in corruptions])[chosen]
        logits = self.networks.predict(Sequences.join([corruption.text for corruption in corruptions]), chosen)
        return logits, *vocabulary_loss(logits, targets.clamp(min=0))  # no loss reads an insertion's target

    def _judge(self, lessons: list[Lesson], texts: list[Sequences]) -> list[Tensor]:
        """Each text's logits [rows, length], from its course's head."""
        states = self.networks.encode(Sequences.join(texts)).split([len(text) for text in texts])
        return [
            self.networks.heads.of(lesson.course.name)(state) for lesson, state in zip(lessons, states, strict=True)
        ]


def _parts(corruptions: list[Corruption]) -> list[slice]:
    """Where each corruption's chosen positions lie among those of all."""
    ends = torch.stack([corruption.chosen.sum() for corruption in corruptions]).cumsum(0).tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _rows_with(positions: Tensor) -> Tensor:
    """The rows that have something to correct. If none has, the first: all ranks must make the same calls."""
    rows = positions.any(dim=1)
    rows[0] |= ~rows.any()
    return rows
