"""Corrective language modelling, after COCO-LM: the encoder also predicts the original tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from multicourse.courses.auxiliary import AuxiliaryLoss, EncoderPass, Targets
from multicourse.courses.course import HEAD_INIT_STD, Course, Draws
from multicourse.courses.losses import vocabulary_loss
from multicourse.courses.schedules import DrawsByName
from multicourse.courses.sequences import start_at_frequencies
from multicourse.courses.views import PaddedIndex, ViewGroup, bucket_for
from multicourse.models.kernels import aligned_linear

# The share of uncorrupted tokens that are predicted too, so that the encoder's states keep each token's identity.
UNCORRUPTED_SHARE = 0.1
SMALLEST_BUCKET = 5  # sixteenths of a text, which hold the usual share


class WordHead(nn.Module):
    """Logits over the vocabulary, from the encoder's own embedding table."""

    def __init__(self, width: int, table: Tensor) -> None:
        super().__init__()
        words, table_width = table.shape
        self.dense, self.norm = nn.Linear(width, table_width), nn.LayerNorm(table_width)
        self.bias = nn.Parameter(torch.zeros(words))
        nn.init.normal_(self.dense.weight, std=HEAD_INIT_STD)
        nn.init.zeros_(self.dense.bias)

    def forward(self, states: Tensor, embedding: Any) -> Tensor:
        """The table is read inside this call, where ZeRO-3 knows to gather it."""
        return aligned_linear(self.norm(gelu(self.dense(states))), embedding.weight, self.bias)


@dataclass(frozen=True)
class WordTargets(Targets):
    positions: PaddedIndex
    labels: Tensor  # [capacity]


class CorrectiveLanguageModelling(AuxiliaryLoss[WordTargets]):
    """Its positions are all those that the generator has to restore, and some uncorrupted ones."""

    name, head_name, needs = "clm", "word_head", "rtd or std"

    def applies_to(self, course: type[Course] | Course) -> bool:
        return course.detects and course.generator_loss is not None

    def new_head(self, encoder: Any) -> WordHead:
        return WordHead(encoder.config.hidden_size, encoder.get_input_embeddings().weight)

    def start_at_priors(self, head: WordHead, token_counts: np.ndarray) -> None:
        start_at_frequencies(head.bias, token_counts)

    def targets(self, groups: Sequence[ViewGroup], draws: DrawsByName, static_shapes: bool) -> WordTargets:
        masks = [self._predicted(group, draws(group.name)) for group in groups]
        capacity = sum(
            bucket_for(mask, SMALLEST_BUCKET)
            for group, mask in zip(groups, masks, strict=True)
            if static_shapes and any(self.applies_to(view.course) for view in group)
        )
        positions = PaddedIndex.from_mask(torch.cat(masks), capacity or None)
        labels = positions.read(torch.cat([group.original for group in groups])).clamp(min=0)
        return WordTargets(int(positions.valid.sum()), positions, labels)

    def loss(self, head: nn.Module, encoded: EncoderPass, targets: WordTargets) -> Tensor:
        selected = encoded.states.flatten(0, 1).index_select(0, targets.positions.index)
        logits = head(selected, encoded.encoder.get_input_embeddings())
        losses = vocabulary_loss(logits, targets.labels, compile=encoded.compile).losses
        return (losses * targets.positions.valid).sum()

    def vocabulary_share(self, course: type[Course], rate: float, is_blended: bool) -> float:
        uncorrupted = UNCORRUPTED_SHARE * (1 - rate)
        if self.applies_to(course):
            return rate + uncorrupted
        return uncorrupted if is_blended else 0

    def _predicted(self, group: ViewGroup, draws: Draws) -> Tensor:
        drawn = draws.uniform(self.name) < UNCORRUPTED_SHARE
        where = torch.zeros_like(drawn)
        for view in group:
            if self.applies_to(view.course):
                where |= view.corruption.chosen | (drawn & view.scored)
        return where
