"""Repeat detection: does a token occur elsewhere in its document too?

Comparing two texts starts from the words that they share. Detecting corruptions does not teach a small encoder to look
for those, and a few thousand labelled pairs do not either.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from multicourse.courses.auxiliary import AuxiliaryLoss, EncoderPass, Targets
from multicourse.courses.course import Course, DetectionHead
from multicourse.courses.losses import detection_loss
from multicourse.courses.schedules import DrawsByName
from multicourse.courses.sequences import Sequences
from multicourse.courses.views import ViewGroup

FAST_SHARE = 5 / 16  # of a head's rotary pairs, which turn far enough within a few tokens to tell near from here
SHARPNESS = 10.4  # a token's attention logit for itself, if all pairs agreed


class RepeatDetection(AuxiliaryLoss[Targets]):
    name, head_name, needs = "rep", "repeat_head", "rtd, std or itd"
    students_weight = 3.0  # without it, distilling takes away what a cut encoder knows about pairs of texts
    detection_heads = 1

    def applies_to(self, course: type[Course] | Course) -> bool:
        return course.detects

    def new_head(self, encoder: Any) -> nn.Module:
        return DetectionHead(encoder.config.hidden_size)

    def start_encoder(self, encoder: Any) -> None:
        if encoder.config.model_type == "modernbert":
            _attend_to_repeats(encoder)

    def targets(self, groups: Sequence[ViewGroup], draws: DrawsByName, static_shapes: bool) -> Targets:
        """The labels have to wait for the generator's samples."""
        return Targets(count=sum(int(group.text.real.sum()) for group in groups))

    def loss(self, head: nn.Module, encoded: EncoderPass, targets: Targets) -> Tensor:
        return detection_loss(head(encoded.states), repeated(encoded.text), encoded.text.real)


def repeated(text: Sequences) -> Tensor:
    """[rows, length] bool. It means nothing on padding."""
    words, places = (text.documents.long() << 32 | text.ids).sort(dim=1)
    as_next = words[:, :-1] == words[:, 1:]
    found = torch.nn.functional.pad(as_next, (0, 1)) | torch.nn.functional.pad(as_next, (1, 0))
    return torch.zeros_like(found).scatter(1, places, found)


@torch.no_grad()
def _attend_to_repeats(encoder: Any) -> None:
    """Make a new ModernBERT's first global layer attend from each token to its repeats, and less to itself.

    Keys that equal the queries match equal tokens. In the fast rotary pairs they are negated, which counts against a
    token's own position, and averages out further away.
    """
    config = encoder.config
    heads, width = config.num_attention_heads, config.hidden_size
    weight = encoder.layers[config.layer_types.index("full_attention")].attn.Wqkv.weight
    queries, keys, _ = weight.view(3, heads, 2, -1, width)  # a pair has a member in each half of its head
    queries *= (SHARPNESS / (width // heads) ** 0.5 / width) ** 0.5 / queries.std()
    keys.copy_(queries)
    keys[:, :, : round(FAST_SHARE * keys.shape[2])] *= -1
