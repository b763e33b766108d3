"""Distillation: from the encoder's last states, linear maps predict a frozen teacher's states on the clean text.

A token's loss has three cosine distances. Two are to its own states in the teacher's middle and last layers, since the
last has forgotten much that a tagger needs. The third is to its document's mean, which serves tasks on whole texts.
Those targets point different ways, so states that had to match them directly would lose what the cut encoder knows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from multicourse.courses.auxiliary import AuxiliaryLoss, EncoderPass, Targets
from multicourse.courses.course import NO_TOKEN, Course
from multicourse.courses.schedules import DrawsByName
from multicourse.courses.spans import Spans
from multicourse.courses.views import ViewGroup
from multicourse.models.attention import same_document


@dataclass(frozen=True)
class CleanText(Targets):
    original: Tensor  # [rows, length], with NO_TOKEN at insertions


class TeacherHead(nn.Module):
    """Each map starts as the identity, since the encoder starts as its teacher's lower layers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.middle, self.last, self.mean = maps = [nn.Linear(width, width) for _ in range(3)]
        for each in maps:
            nn.init.eye_(each.weight)
            nn.init.zeros_(each.bias)

    def forward(self, states: Tensor) -> tuple[Tensor, ...]:
        return self.middle(states), self.last(states), self.mean(states)


class Distillation(AuxiliaryLoss[CleanText]):
    name, head_name, needs = "distil", "teacher_head", "spans, rtd, std, itd or mlm"
    weight = 10.0
    detection_heads = 3

    def applies_to(self, course: type[Course] | Course) -> bool:
        return course.detects or course.generator_loss is not None or course.name == Spans.name

    def new_head(self, encoder: Any) -> nn.Module:
        return TeacherHead(encoder.config.hidden_size)

    def targets(self, groups: Sequence[ViewGroup], draws: DrawsByName, static_shapes: bool) -> CleanText:
        count = sum(int(group.text.real.sum()) for group in groups)
        return CleanText(count, torch.cat([group.original for group in groups]))

    def loss(self, head: nn.Module, encoded: EncoderPass, targets: CleanText) -> Tensor:
        """The teacher reads inserted tokens too, which keeps the positions of both alike."""
        text = encoded.text
        clean = text.with_ids(torch.where(targets.original == NO_TOKEN, text.ids, targets.original))
        middle, last = (states.float() for states in encoded.teacher(clean))
        as_middle, as_last, as_mean = (states.float() for states in head(encoded.states))
        with torch.autocast(last.device.type, enabled=False):
            together = same_document(text.documents).float()
            pairs = (as_middle, middle), (as_last, last), (together @ as_mean, together @ last)
            distances = torch.stack([1 - cosine_similarity(ours, theirs, dim=2) for ours, theirs in pairs])
        return (distances * text.real).sum()
