"""A quick check of what an encoder keeps of its words: can it match the two halves of each held-out sequence?

It needs no labels and no training. Random word vectors do fairly well, by the words that the halves share. An encoder
that has learned to detect by forgetting which word it reads does worse.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from multicourse.courses.sequences import Sequences, Vocabulary
from multicourse.randomness import hashed
from multicourse.train.stage import Metrics

SCORE, BASELINE = "matching/encoder", "matching/random_vectors"
MOST_SEQUENCES, FEWEST_SEQUENCES = 512, 32
FORGETFUL = 2 / 3  # of the baseline. See the screening in docs/performance.md


class Pair(NamedTuple):
    vectors: np.ndarray  # [2, width]: each half's mean state
    words: list[np.ndarray]  # each half's tokens


@dataclass(frozen=True)
class Halves:
    text: Sequences  # with a break between documents in the middle of each row
    sides: Tensor  # [rows, 2, length] bool: each half's ordinary tokens
    numbers: range  # of the held-out sequences

    @staticmethod
    def split(clean: Sequences, vocabulary: Vocabulary, numbers: range) -> "Halves":
        places, middle = torch.arange(clean.ids.shape[1]), clean.real.sum(1, keepdim=True) // 2
        ids = clean.ids.masked_fill(places == middle - 1, vocabulary.sep_id)
        ids = ids.masked_fill(clean.real & (places == middle), vocabulary.cls_id)
        is_later, ordinary = clean.real & (places >= middle), clean.real & ~vocabulary.is_special[ids]
        sides = torch.stack([ordinary & ~is_later, ordinary & is_later], dim=1)
        return Halves(Sequences(ids, clean.documents + is_later), sides, numbers)

    def pairs(self, states: Tensor) -> dict[int, Pair]:
        sides, ids = self.sides.cpu(), self.text.ids.cpu()
        with torch.autocast("cpu", enabled=False):
            means = sides.float() @ states.float().cpu() / sides.sum(2, keepdim=True)
        return {
            number: Pair(means[row].numpy(), [ids[row, side].numpy() for side in sides[row]])
            for row, number in enumerate(self.numbers)
            if sides[row].any(dim=1).all()
        }


def matching_scores(pairs: Sequence[Pair]) -> Metrics:
    if len(pairs) < FEWEST_SEQUENCES:
        return {}
    vectors = np.stack([pair.vectors for pair in pairs])
    chance = np.array([[_bag(words, vectors.shape[2]) for words in pair.words] for pair in pairs])
    return {SCORE: _reciprocal_rank(vectors), BASELINE: _reciprocal_rank(chance)}


def forgetting(evaluation: Mapping[str, float | None]) -> str | None:
    score, baseline = evaluation.get(SCORE), evaluation.get(BASELINE)
    if score is None or baseline is None or score >= FORGETFUL * baseline:
        return None
    return (
        f"The encoder keeps little of which words it reads: at matching halves of a text it scores {score:.2f}, and "
        f"random word vectors {baseline:.2f}. It may fine-tune worse than random weights. Lower --lr, or "
        "train with clm among the --auxiliary-losses, as the default recipe does."
    )


def _bag(words: np.ndarray, width: int) -> np.ndarray:
    return (hashed(words[:, None], "word vector", np.arange(width)) >> np.uint64(63)).mean(axis=0)


def _reciprocal_rank(vectors: np.ndarray) -> float:
    """Of each first half's partner among all second halves, by cosine, with every dimension standardised."""
    spread = vectors.std(axis=0, dtype=np.float64) + 1e-9
    scaled = np.nan_to_num((vectors - vectors.mean(axis=0, dtype=np.float64)) / spread)
    scaled /= np.linalg.norm(scaled, axis=2, keepdims=True) + 1e-9
    likeness = scaled[:, 0] @ scaled[:, 1].T
    return float(np.mean(1 / (likeness >= likeness.diagonal()[:, None]).sum(axis=1)))
