"""Distillation: the encoder's last states should point where a frozen teacher's do on the clean text.

A token's loss has two cosine distances. One is between its document's mean states, which serves tasks on whole texts.
The other is to its own state in the teacher's middle layer, since the last has forgotten much that a tagger needs.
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
from multicourse.courses.views import ViewGroup
from multicourse.models.attention import same_document


@dataclass(frozen=True)
class CleanText(Targets):
    original: Tensor  # [rows, length], with NO_TOKEN at insertions


class Distillation(AuxiliaryLoss[CleanText]):
    name, head_name, needs = "distil", "teacher_head", "rtd, std, itd or mlm"
    weight = 10.0

    def applies_to(self, course: type[Course] | Course) -> bool:
        return course.detects or course.generator_loss is not None

    def new_head(self, encoder: Any) -> nn.Module:
        """None, so that the exported states are the ones that match the teacher's."""
        return nn.Identity()

    def targets(self, groups: Sequence[ViewGroup], draws: DrawsByName, static_shapes: bool) -> CleanText:
        count = sum(int(group.text.real.sum()) for group in groups)
        return CleanText(count, torch.cat([group.original for group in groups]))

    def loss(self, head: nn.Module, encoded: EncoderPass, targets: CleanText) -> Tensor:
        """The teacher reads inserted tokens too, which keeps the positions of both alike."""
        text = encoded.text
        clean = text.with_ids(torch.where(targets.original == NO_TOKEN, text.ids, targets.original))
        ours, middle, last = (states.float() for states in (encoded.states, *encoded.teacher(clean)))
        with torch.autocast(ours.device.type, enabled=False):
            together = same_document(text.documents).float()
            similarity = cosine_similarity(together @ ours, together @ last, dim=2)
            similarity = similarity + cosine_similarity(ours, middle, dim=2)
        return ((2 - similarity) * text.real).sum()
