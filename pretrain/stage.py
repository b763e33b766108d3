"""Pretraining as the training loop sees it: batches, a forward pass and figures."""

import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from multicourse.courses.curriculum import BUILT_IN, Curriculum, is_correction
from multicourse.courses.sequences import Sequences, vocabulary_of
from multicourse.models.packed import Execution
from multicourse.pretrain.batch import Corrupter, CourseBatch
from multicourse.pretrain.corpus.packing import PackedRows
from multicourse.pretrain.corpus.store import Source
from multicourse.pretrain.model.networks import Networks
from multicourse.pretrain.monitors import (
    MOST_SEQUENCES,
    CollapseWatch,
    Halves,
    Pair,
    detection_scores,
    logit_std,
    matching_scores,
    ratio,
    score_histogram,
)
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.step import CourseOutput, course_losses
from multicourse.train.compiling import choose_compiling
from multicourse.train.hardware import limit_kept_kernels, local_device
from multicourse.train.layout import Layout
from multicourse.train.loop import EVALUATIONS
from multicourse.train.optimizer import LrPolicy
from multicourse.train.order import DataOrder, Draw
from multicourse.train.prefetch import Prefetcher
from multicourse.train.stage import Metrics, Stage, StepOutput

EVALUATION_SEED = 0  # not the run's, so that runs with different seeds face the same corruptions
USUAL_EVALUATION, SMALLEST_EVALUATION = 512, 32  # sequences
# With --train-minutes: held-out sequences for each one trained on. Evaluating one costs up to 1.4 times as much.
EVALUATED_SHARE, SMALLEST_TIMED_EVALUATION = 1 / 16, 4
COOLING = 0.1  # the share of the run in which the temperature's excess over 1 falls by a factor of e
NEW_PART_SPEED_UP = 10  # new weights among trained ones need more than the low learning rate of continued pretraining
TOKEN_TABLE = re.compile(r"\.(tok|word)_embeddings\.")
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
        curriculum = Curriculum.from_settings(settings, frozen_generator=settings.freeze_generator)
        self.model, self.settings, self.loss_weights = networks, settings, curriculum.weights
        self.vocabulary = vocabulary_of(networks.blueprint.tokenizer)
        self.courses = [course(settings, self.vocabulary) for course in curriculum.courses]
        self._watch = CollapseWatch([course.name for course in self.courses if self.loss_weights.get(course.name)])

        frame = settings.seq_len, self.vocabulary.cls_id, self.vocabulary.sep_id
        self.train_rows = [PackedRows(source.train, *frame) for source in sources]
        self.rows = sum(map(len, self.train_rows))
        self._held_out_rows = [PackedRows(source.held_out, *frame) for source in sources]
        weights = [source.weight for source in sources if source.weight is not None]
        self._order = DataOrder([len(rows) for rows in self.train_rows], weights or None, settings.seed)
        self._first_position = first_position
        self._steps_done, self._progress = 0, 0.0  # before the latest step

        if not curriculum.trains_generator:
            networks.freeze_generator()
        if not curriculum.predicts_tokens:
            networks.freeze_vocabulary_head()
        networks.uses_dropout = bool(settings.dropout) or not networks.teacher  # a teacher's states have none
        limit_kept_kernels()
        device = local_device()
        # A CPU gains by skipping the positions that no loss reads. A GPU, or compiled code, would stall to count them.
        self._static_shapes = compile or device.type != "cpu"
        # Every run is evaluated under the full schedule, so that their figures compare.
        self._held_out_corrupter = Corrupter(self.courses, self.loss_weights, self._static_shapes)
        self.corrupted = replace(
            self._held_out_corrupter, schedule=settings.schedule, correction_share=settings.correction_share
        )
        self._prefetcher = Prefetcher(self._training_batch, device, shared=self.courses)
        networks.speed_up(Execution(settings.recompute_activations, compile))
        self.compiles = compile
        self._first_temperature = settings.temperature or (2.0 if settings.freeze_generator else 1.0)
        # A user's course, DeBERTa's own layers and recomputation may wait for the device.
        is_built_in = curriculum.has_one_network or all(course in BUILT_IN for course in curriculum.courses)
        never_waits = is_built_in and not (networks.has_deberta or settings.recompute_activations)
        if settings.graphs and never_waits and self._static_shapes and self._first_temperature == 1:
            self.replays = "forward"

    def batch(self, positions: range, progress: float) -> CourseBatch:
        self._steps_done, self._progress = positions.start // self.settings.batch_size, progress
        temperature = 1 + (self._first_temperature - 1) * math.exp(-progress / COOLING)
        batch = replace(self._prefetcher.take(positions), temperature=temperature)
        if progress >= self.settings.correction_start or not any(map(is_correction, self.loss_weights)):
            return batch
        return replace(batch, retried=None)

    def expect(self, parts: Sequence[range]) -> None:
        if self._static_shapes:
            self._prefetcher.expect(parts)

    def held_out_batches(self, size: int, rank: int, ranks: int) -> Iterator[CourseBatch]:
        sizes = [len(rows) for rows in self._held_out_rows]
        total = min(sum(sizes), self._evaluation_size)
        examples = DataOrder(sizes, None, EVALUATION_SEED).examples(range(total))
        for start in range(0, total, size * ranks):
            numbers = range(total)[start + rank * size :][:size]
            mine = [examples[number] for number in numbers]
            # A rank that has run out gets one row of padding, which counts for nothing.
            clean = self._read(self._held_out_rows, mine, max(len(mine), 1))
            halves = Halves.split(clean, self.vocabulary, numbers) if start < MOST_SEQUENCES else None
            yield replace(self._held_out_corrupter(clean, mine or examples[:1], EVALUATION_SEED), halves=halves)

    def forward(self, batch: CourseBatch, measure: bool) -> StepOutput:
        output = course_losses(self.model, batch, measure=measure)
        pairs = batch.halves.pairs(self.model.encode(batch.halves.text)) if batch.halves else {}
        return StepOutput(output.losses, _tallies(batch, output) if measure else {}, pairs)

    def constants(self, batch: CourseBatch) -> Hashable:
        sizes = ((group.capacity, group.second_capacity, group.max_spans) for group in batch.groups.values())
        return batch.retried is None, *sizes

    def score_outputs(self, outputs: Mapping[int, Pair]) -> Metrics:
        return matching_scores([outputs[number] for number in sorted(outputs) if number < MOST_SEQUENCES])

    def metrics(self, tallies: Mapping[str, Tensor]) -> Metrics:
        figures: Metrics = {}
        for course in self.courses:
            name = course.name
            if course.detects:
                histogram = tallies[f"{name}/scores"]
                scores = detection_scores(histogram) | {"logit_std": logit_std(histogram)}
                figures |= {f"{name}/{key}": score for key, score in scores.items()}
            if course.generator_loss:
                figures[f"{course.generator_loss}/accuracy"] = ratio(*tallies[f"{name}/guesses"])
            if course.detects and course.generator_loss:
                cells = tallies[f"{name}/cells"]
                figures |= {f"{name}/pos{number}": ratio(cell, cells.sum()) for number, cell in enumerate(cells, 1)}
        return figures

    def lr_policy(self, parameter: str) -> LrPolicy:
        """When continuing an encoder, it waits while the parts that are new catch up."""
        blueprint = self.model.blueprint
        if "discriminator" not in blueprint.inherited:
            if not TOKEN_TABLE.search(parameter):
                return LrPolicy()
            # Decay would erase the vectors of rare words, which training cannot bring back.
            return LrPolicy(self.settings.embedding_lr_scale, decays=not self.settings.start_at_word_vectors)
        if blueprint.sharing == "whole":
            has_head = "generator" in blueprint.inherited
            if has_head and not blueprint.auxiliary:  # nothing is new
                return LrPolicy()
            body = f"generator.{self.model.generator.base_model_prefix}."
            is_old = parameter.startswith("generator." if has_head else body)
            return LrPolicy(wait=self.settings.settle_steps) if is_old else LrPolicy(scale=NEW_PART_SPEED_UP)
        is_shared = blueprint.sharing != "none" and ".embeddings." in parameter
        if is_shared or parameter.startswith("discriminator."):
            return LrPolicy(wait=self.settings.settle_steps)
        is_new = not parameter.startswith(tuple(f"{part}." for part in blueprint.inherited))
        return LrPolicy(scale=NEW_PART_SPEED_UP if is_new else 1)

    def alarm(self, metrics: Metrics, progress: float) -> str | None:
        return self._watch.look(metrics | {"step": self._steps_done + 1}, progress)

    @cached_property
    def _evaluation_size(self) -> int:
        """In sequences. A run by the clock settles it at its first evaluation, alike on all ranks."""
        settings = self.settings
        if settings.eval_sequences:
            return settings.eval_sequences
        if not settings.train_minutes:
            return min(max(settings.steps * settings.batch_size, SMALLEST_EVALUATION), USUAL_EVALUATION)
        steps = self._steps_done / self._progress if self._progress else 1
        between_evaluations = min(settings.eval_every, steps) if settings.eval_every else steps / EVALUATIONS
        affordable = int(EVALUATED_SHARE * between_evaluations * settings.batch_size)
        return min(max(affordable, SMALLEST_TIMED_EVALUATION), USUAL_EVALUATION)

    def _training_batch(self, positions: range) -> CourseBatch:
        start = self._first_position + positions.start
        examples = self._order.examples(range(start, start + len(positions)))
        return self.corrupted(self._read(self.train_rows, examples, len(examples)), examples, self.settings.seed, start)

    def _read(self, sources: list[PackedRows], examples: list[Draw], rows: int) -> Sequences:
        ids = np.full((rows, self.settings.seq_len), self.vocabulary.pad_id, np.int64)
        documents = np.zeros_like(ids)
        for index, example in enumerate(examples):
            sources[example.source].fill(example.row, ids[index], documents[index])
        return Sequences(torch.from_numpy(ids), torch.from_numpy(documents))


def _tallies(batch: CourseBatch, output: CourseOutput) -> dict[str, Tensor]:
    """The counts behind `Pretraining.metrics`, which add up over micro-batches and ranks."""
    tallies, views = {}, batch.views
    for name, correct in output.generated.correct.items():
        tallies[f"{name}/guesses"] = torch.stack([correct, views[name].corruption.chosen.sum()])
    for name, notebook in output.detected.notebooks.items():
        tallies[f"{name}/scores"] = score_histogram(output.detected.logits[name], notebook.tampered, views[name].scored)
        tallies[f"{name}/cells"] = notebook.cells()
    return tallies
