"""One forward pass of all courses: generate, discriminate, fill the notebook, and correct."""

from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from multicourse.courses.curriculum import CORRECTIVE, REPEATS, second
from multicourse.courses.losses import detection_loss, vocabulary_loss
from multicourse.courses.notebook import Notebook
from multicourse.courses.rep import repeated
from multicourse.courses.schedules import restored
from multicourse.courses.sequences import Sequences
from multicourse.courses.views import PaddedIndex
from multicourse.pretrain.batch import CourseBatch, CourseView, Decisions
from multicourse.pretrain.model.networks import Networks
from multicourse.pretrain.monitors import score_histogram
from multicourse.train.stage import StepOutput

Sheet = list[CourseView]  # the lessons that have one text


class CourseStep:
    """The sheets share each pass of a network, side by side in one batch."""

    def __init__(self, networks: Networks, weights: Mapping[str, float], batch: CourseBatch, measure: bool) -> None:
        self.networks, self.weights, self.batch, self.measure = networks, weights, batch, measure
        self.outcome, self.decisions = StepOutput(), Decisions()
        self.notebooks: dict[str, Notebook] = {}
        self._verdicts: dict[str, Tensor] = {}  # the first pass's logits

        lessons = list(batch.lessons.values())
        sheets = self._sheets(lessons)
        self._generate([sheet for sheet in sheets if self._is_graded(sheet)])
        with torch.no_grad():
            self._generate([sheet for sheet in sheets if not self._is_graded(sheet)])
        self._discriminate(self._sheets(own for own in lessons if own.course.detects))
        if batch.retried is None:  # zeros that have a gradient, in case there is no other loss
            nothing = 0 * next(iter(self._verdicts.values())).float().sum()
            self.outcome.losses = dict.fromkeys(weights, nothing) | self.outcome.losses
            return
        self._regenerate(self._sheets(own for own in lessons if second(own.course.generator_loss) in weights))
        self._rediscriminate(self._sheets(own for own in lessons if second(own.course.name) in weights))

    def _generate(self, sheets: list[Sheet]) -> None:
        if not sheets:
            return
        firsts = [sheet[0] for sheet in sheets]
        spots = [PaddedIndex.from_mask(_any(own.corruption.chosen for own in sheet), sheet[0].room) for sheet in sheets]
        logits = self.networks.predict(*_joined([first.corruption.text for first in firsts], spots))
        # No loss reads an insertion's target.
        targets = _read(spots, [first.corruption.original for first in firsts]).clamp(min=0)
        uniforms = _read(spots, [first.uniforms for first in firsts])
        guesses = vocabulary_loss(logits, targets, uniforms, self.batch.temperature)
        right = logits.argmax(dim=1) == targets if self.measure else None

        for sheet, own, part in zip(sheets, spots, _parts(spots), strict=True):
            filled = own.written(sheet[0].corruption.text.ids, guesses.samples[part])
            for lesson in sheet:
                name, loss, mine = lesson.course.name, lesson.course.generator_loss, own.read(lesson.corruption.chosen)
                self.decisions.filled[name] = self.batch.replay.filled.get(name, filled)
                if loss and loss in self.weights:
                    self.outcome.losses[loss] = (guesses.losses[part] * mine).sum()
                if loss and right is not None:
                    self.outcome.tallies[f"{name}/guesses"] = torch.stack([(right[part] & mine).sum(), mine.sum()])

    def _discriminate(self, sheets: list[Sheet]) -> None:
        if not sheets:
            return
        texts = [sheet[0].corruption.text.with_ids(self._filled(sheet)) for sheet in sheets]
        states = self.networks.encode(joined := Sequences.join(texts))
        for sheet, text, own in zip(sheets, texts, states.split([len(text) for text in texts]), strict=True):
            for lesson in sheet:
                self._judge(lesson, text.ids, own)
        if CORRECTIVE in self.weights and self.networks.word_head:
            self._name_originals(sheets, texts, states)
        if REPEATS in self.weights and (head := self.networks.repeat_head):
            self.outcome.losses[REPEATS] = detection_loss(head(states), repeated(joined), joined.real)

    def _judge(self, lesson: CourseView, filled: Tensor, states: Tensor) -> None:
        name = lesson.course.name
        self._verdicts[name] = logits = self.networks.heads.head_for(name)(states)
        tampered = lesson.course.tampered(lesson.corruption, filled)
        self.decisions.flagged[name] = self.batch.replay.flagged.get(name, logits > 0)
        self.notebooks[name] = Notebook(lesson.judged, tampered, self.decisions.flagged[name])
        if name in self.weights:
            self.outcome.losses[name] = detection_loss(logits, tampered, lesson.judged)
        if self.measure:
            self.outcome.tallies[f"{name}/scores"] = score_histogram(logits, tampered, lesson.scored)
            self.outcome.tallies[f"{name}/cells"] = self.notebooks[name].cells()

    def _name_originals(self, sheets: list[Sheet], texts: list[Sequences], states: Tensor) -> None:
        """Corrective language modelling."""
        wanted, targets, valid = [], [], []
        for sheet, start in zip(sheets, _starts(texts), strict=False):
            if spots := self.batch.named.get(sheet[0].course.name):
                wanted.append(spots.index + start)
                targets.append(spots.read(sheet[0].corruption.original).clamp(min=0))
                valid.append(spots.valid)
        logits = self.networks.name_tokens(states.flatten(0, 1).index_select(0, torch.cat(wanted)))
        self.outcome.losses[CORRECTIVE] = (vocabulary_loss(logits, torch.cat(targets)).losses * torch.cat(valid)).sum()

    def _regenerate(self, sheets: list[Sheet]) -> None:
        if not sheets:
            return
        texts, spots, originals, shares = [], [], [], []
        for sheet in sheets:
            first, caught = sheet[0].corruption, [self._retried(self._notebook(own).caught) for own in sheet]
            ids, rows = restored(first), self._rows_with(anywhere := _any(caught))
            for lesson, own in zip(sheet, caught, strict=True):
                ids = torch.where(lesson.judged, lesson.course.regeneration_input(lesson.corruption, own), ids)
            texts.append(first.text.with_ids(ids)[rows])
            spots.append(PaddedIndex.from_mask(anywhere[rows], sheet[0].second_room))
            originals.append(first.original[rows])
            shares.append([spots[-1].read(own[rows]) for own in caught])
        logits = self.networks.predict(*_joined(texts, spots))
        losses = vocabulary_loss(logits, _read(spots, originals).clamp(min=0)).losses
        for sheet, share, part in zip(sheets, shares, _parts(spots), strict=True):
            for lesson, mine in zip(sheet, share, strict=True):
                self.outcome.losses[second(lesson.course.generator_loss)] = (losses[part] * mine).sum()

    def _rediscriminate(self, sheets: list[Sheet]) -> None:
        if not sheets:
            return
        texts, spots, cases = [], [], []
        for sheet in sheets:
            first, filled, notebooks = sheet[0].corruption, self._filled(sheet), list(map(self._notebook, sheet))
            ids = filled
            for notebook in notebooks:
                ids = notebook.rediscrimination_input(ids, first.original)
            # Where nothing was put right, and there is no dropout, a second reading would give the first's verdicts.
            settled = (ids == filled).all(dim=1, keepdim=True) & self.networks.encodes_alike_twice
            misjudged = [self._retried(notebook.misjudged) for notebook in notebooks]
            rows = self._rows_with(open_cases := _any(misjudged) & ~settled)
            texts.append(first.text.with_ids(ids)[rows])
            spots.append(
                PaddedIndex.from_mask(open_cases[rows], sheet[0].room and open_cases.numel())
            )  # any may be misjudged
            for lesson, notebook, own in zip(sheet, notebooks, misjudged, strict=True):
                name, read = lesson.course.name, spots[-1].read
                known = detection_loss(self._verdicts[name], notebook.tampered, own & settled)
                cases.append((name, len(spots) - 1, known, read(notebook.tampered[rows]), read((own & ~settled)[rows])))
        states = self.networks.encode(*_joined(texts, spots)).split([len(own) for own in spots])
        for name, number, known, tampered, mine in cases:
            logits = self.networks.heads.head_for(name)(states[number])
            self.outcome.losses[second(name)] = known + detection_loss(logits, tampered, mine)

    def _sheets(self, lessons: Iterable[CourseView]) -> list[Sheet]:
        listed = list(lessons)
        return [listed] if listed and self.batch.shares_text else [[lesson] for lesson in listed]

    def _is_graded(self, sheet: Sheet) -> bool:
        return any(self.weights.get(lesson.course.generator_loss or "") for lesson in sheet)

    def _filled(self, sheet: Sheet) -> Tensor:
        return self.decisions.filled[sheet[0].course.name]

    def _notebook(self, lesson: CourseView) -> Notebook:
        return self.notebooks[lesson.course.name]

    def _retried(self, positions: Tensor) -> Tensor:
        assert self.batch.retried is not None
        return positions & self.batch.retried

    def _rows_with(self, positions: Tensor) -> Tensor:
        """The rows for a second pass. If none has work, the first: all ranks must make the same calls."""
        if self.batch.second_rows is not None:
            return self.batch.second_rows
        rows = positions.any(dim=1)
        rows[0] |= ~rows.any()
        return rows


def _any(masks: Iterable[Tensor]) -> Tensor:
    return reduce(torch.logical_or, masks)


def _starts(texts: list[Sequences]) -> Iterable[int]:
    return accumulate((text.ids.numel() for text in texts), initial=0)


def _joined(texts: list[Sequences], spots: list[PaddedIndex]) -> tuple[Sequences, Tensor]:
    """The texts as one batch, and the spots of all as indices into that."""
    wanted = [own.index + start for own, start in zip(spots, _starts(texts), strict=False)]
    return Sequences.join(texts), torch.cat(wanted)


def _read(spots: list[PaddedIndex], values: list[Tensor]) -> Tensor:
    return torch.cat([own.read(value) for own, value in zip(spots, values, strict=True)])


def _parts(spots: list[PaddedIndex]) -> list[slice]:
    """Where each sheet's spots lie among those of all."""
    return [slice(*bounds) for bounds in pairwise(accumulate(map(len, spots), initial=0))]
