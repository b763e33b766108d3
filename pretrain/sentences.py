"""--courses neighbours as the training loop sees it: whole texts, each with a fixed target for its vector."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from multicourse.console import counted, say
from multicourse.courses.course import Draws
from multicourse.courses.curriculum import Curriculum
from multicourse.courses.neighbours import NeighbourSmoothing, distance_loss, smoothed
from multicourse.courses.sequences import Sequences
from multicourse.models.packed import Execution
from multicourse.pretrain.corpus.packing import sample_texts
from multicourse.pretrain.corpus.store import Source
from multicourse.pretrain.model.networks import Networks
from multicourse.pretrain.model.vectors import ServedVectors, all_vectors
from multicourse.pretrain.settings import PretrainSettings
from multicourse.randomness import hashed
from multicourse.train.order import DataOrder
from multicourse.train.stage import Metrics, Stage, StepOutput
from multicourse.train.stepper import MOST_STEPS

MOST_TEXTS, MOST_TOKENS = 20_000, 1_000_000  # each is encoded, and compared with all others, before the first step
HELD_OUT_TOKENS = 4096
LOSS = NeighbourSmoothing.name


@dataclass(frozen=True)
class SentenceBatch:
    text: Sequences
    targets: Tensor  # [rows, documents, width], and zero where a row has fewer
    counts: Mapping[str, int]
    tokens: int


class Rows(NamedTuple):
    text: Sequences
    targets: Sequence[Tensor]  # for each row: [documents, width]


class SentenceTraining(Stage[SentenceBatch]):
    model: Networks

    def __init__(
        self, networks: Networks, sources: Sequence[Source], settings: PretrainSettings, *, compile: bool = False
    ) -> None:
        """The networks hold their starting weights, also in a run that is resumed."""
        self.model, self.settings, self.loss_weights = networks, settings, Curriculum.from_settings(settings).weights
        self._served = served = ServedVectors.of(networks.blueprint.tokenizer, networks.blueprint.pooling)
        self._course = NeighbourSmoothing(settings, served.vocabulary)
        networks.freeze_vocabulary_head()
        networks.uses_dropout = bool(settings.dropout)  # the targets were made without it
        networks.speed_up(Execution(settings.recompute_activations, compile))

        longest = served.room(settings.seq_len)
        train = sample_texts(sources, longest, _tokens(settings))[:MOST_TEXTS]
        held_out = sample_texts(sources, longest, HELD_OUT_TOKENS, held_out=True)
        say(f"Finding the neighbours of {counted(len(train), 'text')}.")
        items = [served.items(texts, settings.seq_len) for texts in (train, held_out)]
        vectors = [torch.from_numpy(all_vectors(networks, each, served.pooler)) for each in items]
        self._train, self._held_out = (
            Rows(each.text, smoothed(own, vectors[0]).split(each.text.documents.amax(1).tolist()))
            for each, own in zip(items, vectors, strict=True)
        )
        self.rows = len(self._train.text)
        self._order = DataOrder([self.rows], None, settings.seed)

    def batch(self, positions: range, progress: float) -> SentenceBatch:
        examples = self._order.examples(positions)
        rows = [example.row for example in examples]
        clean = self._train.text[torch.tensor(rows)]
        draws = Draws(hashed(self.settings.seed, *np.array(examples).T), self.settings.seq_len)
        return _batch(clean, self._course.corrupt(clean, draws).text, [self._train.targets[row] for row in rows])

    def held_out_batches(self, size: int, rank: int, ranks: int) -> Iterator[SentenceBatch]:
        text, targets = self._held_out
        for start in range(rank * size, -(-len(text) // (size * ranks)) * size * ranks, size * ranks):
            if start < len(text):
                yield _batch(text[start : start + size], text[start : start + size], targets[start : start + size])
            else:  # a rank that has run out gets a row without targets
                yield _batch(text[:1], text[:1], [0 * targets[0]])

    def forward(self, batch: SentenceBatch, measure: bool) -> StepOutput:
        states, documents = self.model.encode(batch.text).float(), batch.text.documents
        numbers = torch.arange(1, batch.targets.shape[1] + 1, device=documents.device)
        pooled = documents[:, None] == numbers[:, None]  # [rows, documents, length]
        vectors = self._served.pooler.packed(states, pooled)
        return StepOutput({LOSS: distance_loss(vectors, batch.targets)})

    def metrics(self, tallies: Mapping[str, Tensor]) -> Metrics:
        return {}


def _batch(clean: Sequences, text: Sequences, targets: Sequence[Tensor]) -> SentenceBatch:
    padded = torch.nn.utils.rnn.pad_sequence(list(targets), batch_first=True)
    return SentenceBatch(text, padded, {LOSS: int(padded.any(2).sum())}, int(clean.real.sum()))


def _tokens(settings: PretrainSettings) -> int:
    """No more text than the run will read."""
    if settings.train_minutes and not settings.dry_run:
        return MOST_TOKENS
    return min(
        (MOST_STEPS if settings.dry_run else settings.steps) * settings.batch_size * settings.seq_len, MOST_TOKENS
    )
