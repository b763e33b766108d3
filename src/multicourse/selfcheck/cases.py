"""The steps that selfcheck takes: small models, random rows, and the loss of the whole batch to compare with."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForTokenClassification

from multicourse.courses.sequences import Sequences
from multicourse.finetune.kinds.base import IGNORED
from multicourse.finetune.model.networks import keep_output_exact, speed_up
from multicourse.pretrain.batch import CourseBatch, Decisions
from multicourse.pretrain.corpus.vocabulary import SPECIAL_TOKENS, numbered_tokenizer
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.stage import Pretraining
from multicourse.pretrain.start import StartModels, blueprint_of, first_networks
from multicourse.pretrain.step import course_losses
from multicourse.train.cluster import Cluster
from multicourse.train.layout import Layout
from multicourse.train.order import Example
from multicourse.train.stage import Metrics, Stage, StepOutput

VOCABULARY = 101  # odd, so that whatever follows its bias in a flat buffer needs aligning
LENGTH = 320  # two and a half of a fused kernel's tiles of 128 keys, which is where cuDNN has given NaN


class PretrainingCase:
    """All five courses. Every rank replays the reference's samples and predictions, which rounding could change."""

    def __init__(self, run: PretrainSettings, layout: Layout, cluster: Cluster, *, compile: bool) -> None:
        self._run, self._clean = run, _uneven_rows(run.batch_size)
        self.stage, self._decisions = self._new_stage(compile=compile), Decisions()
        self._decisions = cluster.on_main(lambda: self._decide(layout))

    def batch(self, rows: range) -> CourseBatch:
        return self._batch(self.stage, rows)

    def reference(self) -> tuple[nn.Module, Tensor]:
        """A model with the same weights, and its loss on the whole batch: in fp32, on the CPU, with no engine."""
        stage = self._new_stage()
        batch = self._batch(stage, range(len(self._clean)))
        losses = stage.forward(batch, measure=False).losses
        terms = [weight * losses[name] / batch.counts[name] for name, weight in stage.loss_weights.items()]
        return stage.model, torch.stack(terms).sum()

    @torch.no_grad()
    def _decide(self, layout: Layout) -> Decisions:
        stage = self._new_stage()
        decisions = course_losses(stage.model, self._batch(stage, range(len(self._clean)))).decisions
        # In the last rank's rows, or alone in the last micro-batch, nothing is replaced or flagged: an empty notebook.
        quiet = layout.positions(1, layout.ranks - 1)[0 if layout.ranks > 1 else -1].start
        for name in ("rtd", "std"):
            decisions.filled[name][quiet:], decisions.flagged[name][quiet:] = self._clean.ids[quiet:], False
        return decisions

    def _new_stage(self, *, compile: bool = False) -> Pretraining:
        networks = first_networks(self._run, StartModels(), numbered_tokenizer(VOCABULARY), np.ones(VOCABULARY))
        return Pretraining(networks, [], self._run, compile=compile)

    def _batch(self, stage: Pretraining, rows: range) -> CourseBatch:
        part = slice(rows.start, rows.stop)
        batch = stage.corrupted(self._clean[part], [Example(0, row, 0) for row in rows], 0, rows.start)
        filled = {name: whole[part] for name, whole in self._decisions.filled.items()}
        flagged = {name: whole[part] for name, whole in self._decisions.flagged.items()}
        return replace(batch, replay=Decisions(filled, flagged))


@dataclass(frozen=True)
class TaggedRows:
    inputs: dict[str, Tensor]
    labels: Tensor
    counts: Mapping[str, int]
    tokens: int


class FinetuningCase(Stage[TaggedRows]):
    """A tag for every token of padded rows. The reference is the stock model, with plain attention."""

    def __init__(self, run: PretrainSettings) -> None:
        self._run, self._rows = run, _uneven_rows(run.batch_size)
        self.model, self.loss_weights = self._stock_model(), {"tags": 1.0}
        keep_output_exact(self.model)
        speed_up(self.model, recompute=run.recompute_activations)

    @property
    def stage(self) -> Stage[Any]:
        return self

    def batch(self, positions: range, progress: float = 0) -> TaggedRows:
        rows = self._rows[positions.start : positions.stop]
        is_text = rows.documents > 0
        labels, tokens = (rows.ids % 5 == 0).long().masked_fill(~is_text, IGNORED), int(is_text.sum())
        return TaggedRows({"input_ids": rows.ids, "attention_mask": is_text.long()}, labels, {"tags": tokens}, tokens)

    def forward(self, batch: TaggedRows, measure: bool) -> StepOutput:
        logits = self.model(**batch.inputs).logits.flatten(0, 1)
        return StepOutput({"tags": nn.functional.cross_entropy(logits, batch.labels.flatten(), reduction="sum")})

    def reference(self) -> tuple[nn.Module, Tensor]:
        model, batch = self._stock_model(attn_implementation="eager"), self.batch(range(len(self._rows)))
        return model, model(**batch.inputs, labels=batch.labels).loss

    def held_out_batches(self, size: int, rank: int, ranks: int) -> Iterator[TaggedRows]:
        return iter(())

    def metrics(self, tallies: Mapping[str, Tensor]) -> Metrics:
        return {}

    def _stock_model(self, **options: str) -> Any:
        config = blueprint_of(self._run, StartModels(), numbered_tokenizer(VOCABULARY)).encoder
        torch.manual_seed(0)
        return AutoModelForTokenClassification.from_config(config, **options)


Case = PretrainingCase | FinetuningCase


def _uneven_rows(rows: int) -> Sequences:
    """Random words. Every other row is long and has two documents, the second of which starts after a whole tile."""
    generator = torch.Generator().manual_seed(0)
    cls, pad, sep = 0, 1, 2
    ids = torch.randint(len(SPECIAL_TOKENS), VOCABULARY, (rows, LENGTH), generator=generator)
    documents = torch.zeros_like(ids)
    for row, spare in enumerate(torch.randint(60, (rows,), generator=generator).tolist()):
        bounds = [0, 10 + spare] if row % 2 else [0, 130 + spare, LENGTH - spare]
        for number, (start, end) in enumerate(pairwise(bounds), 1):
            ids[row, start], ids[row, end - 1], documents[row, start:end] = cls, sep, number
    return Sequences(ids.masked_fill(documents == 0, pad), documents)
