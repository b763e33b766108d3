"""The course for a sentence encoder: each text's vector moves towards those of its nearest neighbours in the corpus.

The targets come from the starting model and never change, so a longer run comes closer to them and cannot drift.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from multicourse.courses.course import Corruption, Course, Draws
from multicourse.courses.sequences import Sequences

# Beside a text's own 1, each neighbour weighs PULL times its cubed cosine, so a text with no close ones stays put.
NEIGHBOURS, PULL = 10, 0.25  # a stronger pull gains more with five labels a class, and loses with thirty
DROPPED_SHARE, FEWEST_TOKENS = 0.1, 4  # a shorter text keeps all its tokens
SAME = 0.9999  # the cosine of a text with itself, or with a copy
QUERIES_AT_ONCE = 1024


class NeighbourSmoothing(Course):
    """`A B C D E F G` becomes `A B D E F G`. Nothing is generated or detected."""

    name = "neighbours"
    detects = False

    def corrupt(self, clean: Sequences, draws: Draws) -> Corruption:
        ordinary = self.ordinary(clean)
        sizes = torch.zeros_like(clean.documents).scatter_add_(1, clean.documents, ordinary.long())
        dropped = (
            ordinary & (sizes.gather(1, clean.documents) >= FEWEST_TOKENS) & (draws.uniform("drop") < DROPPED_SHARE)
        )
        order = dropped.to(torch.uint8).argsort(dim=1, stable=True)
        ids = clean.ids.masked_fill(dropped, self.vocabulary.pad_id).gather(1, order)
        text = Sequences(ids, clean.documents.masked_fill(dropped, 0).gather(1, order))
        return Corruption(text, torch.zeros_like(dropped), ids)


def smoothed(vectors: Tensor, corpus: Tensor) -> Tensor:
    """The targets for `vectors` [texts, width], given those of the `corpus`. Each keeps its length."""
    units = normalize(corpus)
    centre = units.mean(0)  # some encoders give all texts a high cosine
    keys, targets = normalize(units - centre), []
    for part in normalize(vectors).split(QUERIES_AT_ONCE):
        cosines = normalize(part - centre) @ keys.T
        weights, nearest = cosines.masked_fill(cosines > SAME, 0).topk(min(NEIGHBOURS, len(keys)))
        targets.append(part + PULL * (weights.clamp(min=0)[..., None] ** 3 * units[nearest]).sum(1))
    return normalize(torch.cat(targets)) * vectors.norm(dim=1, keepdim=True)


def distance_loss(vectors: Tensor, targets: Tensor) -> Tensor:
    """The sum of the squared distances, each in units of its target's length. A target of zero counts for nothing."""
    lengths = targets.square().sum(-1)
    return ((vectors - targets).square().sum(-1) * (lengths > 0) / lengths.clamp(min=1e-12)).sum()
