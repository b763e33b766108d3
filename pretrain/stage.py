"""Pretraining as the training loop sees it: batches, a forward pass and figures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from multicourse.core.compiling import choose_compiling
from multicourse.core.hardware import limit_kept_kernels, local_device
from multicourse.core.layout import Layout
from multicourse.core.optimizer import Pace
from multicourse.core.order import DataOrder, Example
from multicourse.core.packed import Execution
from multicourse.core.prefetch import Prefetcher
from multicourse.core.randomness import hashed
from multicourse.core.stage import Metrics, Outcome, Stage
from multicourse.courses.choosing import Draws
from multicourse.courses.course import Corruption, Course
from multicourse.courses.curriculum import BUILT_IN, Curriculum, second
from multicourse.courses.scores import detection_scores, ratio
from multicourse.courses.sequences import Sequences
from multicourse.courses.spots import bucket_for
from multicourse.pretrain.collapse import CollapseWatch
from multicourse.pretrain.corpus.packing import PackedRows
from multicourse.pretrain.corpus.store import Source
from multicourse.pretrain.networks import Networks
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.step import CourseBatch, CourseStep, Lesson
from multicourse.pretrain.words import vocabulary_of

EVALUATION_SEED = 0  # not the run's, so that runs with different seeds face the same corruptions
USUAL_EVALUATION, SMALLEST_EVALUATION = 512, 32  # sequences
COOLING = 0.1  # the share of the run in which the temperature's excess over 1 falls by a factor of e
NEW_PART_SPEED_UP = 10  # new weights among trained ones need more than the gentle rate of continued pretraining
LONG_RUN_TOKENS, LONG_RUN_MINUTES = 10**8, 20


def compiles(settings: PretrainSettings, layout: Layout) -> bool:
    if settings.train_minutes:
        is_long = settings.train_minutes >= LONG_RUN_MINUTES
    else:
        is_long = settings.steps * settings.batch_size * settings.seq_len >= LONG_RUN_TOKENS
    return choose_compiling(settings.compile, layout, is_long_run=is_long)


class Pretraining(Stage[CourseBatch]):
    model: Networks

    def __init__(
        self,
        networks: Networks,
        sources: Sequence[Source],
        settings: PretrainSettings,
        first_position: int = 0,
        *,
        compile: bool = False,
    ) -> None:
        """A branch goes on in the data order from `first_position`."""
        curriculum = Curriculum.of(settings, frozen_generator=settings.freeze_generator)
        self.model, self.settings, self.loss_weights = networks, settings, curriculum.weights
        self.vocabulary = vocabulary_of(networks.blueprint.tokenizer)
        self.courses = [course(settings, self.vocabulary) for course in curriculum.courses]
        self._watch = CollapseWatch([course.name for course in self.courses if self.loss_weights.get(course.name)])

        frame = settings.seq_len, self.vocabulary.cls_id, self.vocabulary.sep_id
        self.train_rows = [PackedRows(source.train, *frame) for source in sources]
        self._held_out_rows = [PackedRows(source.held_out, *frame) for source in sources]
        weights = [source.weight for source in sources if source.weight is not None]
        self._order = DataOrder([len(rows) for rows in self.train_rows], weights or None, settings.seed)
        self._first_position = first_position

        if not curriculum.trains_generator:
            networks.freeze_generator()
        limit_kept_kernels()
        device = local_device()
        # A CPU gains by skipping what it finds it need not do. A GPU, and compiled code, lose more by asking.
        self._is_steady = compile or device.type != "cpu"
        self._prefetcher = Prefetcher(self._training_batch, device)
        networks.speed_up(Execution(settings.recompute_activations, compile), self._is_steady)

    def batch(self, positions: range, progress: float) -> CourseBatch:
        first = self.settings.temperature or (2.0 if self.settings.freeze_generator else 1.0)
        return replace(self._prefetcher.take(positions), temperature=1 + (first - 1) * math.exp(-progress / COOLING))

    def expect(self, parts: Sequence[range]) -> None:
        if self._is_steady:
            self._prefetcher.expect(parts)

    def held_out_batches(self, size: int, rank: int, ranks: int) -> Iterator[CourseBatch]:
        sizes = [len(rows) for rows in self._held_out_rows]
        trained_on = USUAL_EVALUATION if self.settings.train_minutes else self.settings.steps * self.settings.batch_size
        usual = min(USUAL_EVALUATION, max(trained_on, SMALLEST_EVALUATION))
        total = min(sum(sizes), self.settings.eval_sequences or usual)
        examples = DataOrder(sizes, None, EVALUATION_SEED).examples(range(total))
        for start in range(0, total, size * ranks):
            mine = examples[start + rank * size :][:size]
            # A rank that has run out gets one row of padding, which counts for nothing.
            clean = self._read(self._held_out_rows, mine, max(len(mine), 1))
            yield self.corrupted(clean, mine or examples[:1], EVALUATION_SEED)

    def corrupted(self, clean: Sequences, examples: list[Example], seed: int) -> CourseBatch:
        lessons: dict[str, Lesson] = {}
        counts: dict[str | None, int] = {}
        example_keys = hashed(seed, *np.array(examples).T)
        for course in self.courses:
            draws = Draws(hashed(example_keys, course.name), clean.ids.shape[1])
            corruption = course.corrupt(clean, draws)
            # Untouched special tokens are left out of the scores, which they would flatter.
            scored = course.ordinary(corruption.text) | corruption.chosen
            uniforms = draws.uniform("the generator's sample")
            lessons[course.name] = Lesson(course, corruption, uniforms, scored, self._room(course, corruption))
            # A second loss shares its first's denominator, which is known before the networks run.
            for loss, positions in ((course.generator_loss, corruption.chosen), (course.name, corruption.text.real)):
                counts |= dict.fromkeys([loss, second(loss)], int(positions.sum()))
        counts_in_use = {loss: counts[loss] for loss in self.loss_weights}
        return CourseBatch(lessons, counts_in_use, int(clean.real.sum()))

    def forward(self, batch: CourseBatch, measure: bool) -> Outcome:
        return CourseStep(self.model, self.loss_weights, batch, measure).outcome

    def metrics(self, tallies: Mapping[str, Tensor]) -> Metrics:
        figures: Metrics = {}
        for course in self.courses:
            name, cells = course.name, tallies[f"{course.name}/cells"]
            figures |= {f"{name}/{key}": value for key, value in detection_scores(tallies[f"{name}/scores"]).items()}
            if course.generator_loss:
                figures[f"{course.generator_loss}/accuracy"] = ratio(*tallies[f"{name}/guesses"])
                figures |= {f"{name}/pos{number}": ratio(cell, cells.sum()) for number, cell in enumerate(cells, 1)}
        return figures

    def pace(self, parameter: str) -> Pace:
        """When continuing an encoder, it waits while the parts that are new catch up."""
        blueprint = self.model.blueprint
        if "discriminator" not in blueprint.inherited:
            return Pace()
        is_shared = blueprint.sharing != "none" and ".embeddings." in parameter
        if is_shared or parameter.startswith("discriminator."):
            return Pace(wait=self.settings.settle_steps)
        is_new = not parameter.startswith(tuple(f"{part}." for part in blueprint.inherited))
        return Pace(scale=NEW_PART_SPEED_UP if is_new else 1)

    def alarm(self, metrics: Metrics, progress: float) -> str | None:
        return self._watch.look(metrics, progress)

    def _training_batch(self, positions: range) -> CourseBatch:
        start = self._first_position + positions.start
        examples = self._order.examples(range(start, start + len(positions)))
        return self.corrupted(self._read(self.train_rows, examples, len(examples)), examples, self.settings.seed)

    def _room(self, course: Course, corruption: Corruption) -> int | None:
        """For all positions that the generator may write at, in its first try or its second."""
        if not self._is_steady:
            return None
        has_own_labels = type(course) not in BUILT_IN and type(course).tampered is not Course.tampered
        if has_own_labels and second(course.generator_loss) in self.loss_weights:
            return corruption.chosen.numel()
        return bucket_for(corruption.chosen | (corruption.text.ids != corruption.original))

    def _read(self, sources: list[PackedRows], examples: list[Example], rows: int) -> Sequences:
        ids = np.full((rows, self.settings.seq_len), self.vocabulary.pad_id, np.int64)
        documents = np.zeros_like(ids)
        for index, example in enumerate(examples):
            sources[example.source].fill(example.row, ids[index], documents[index])
        return Sequences(torch.from_numpy(ids), torch.from_numpy(documents))
