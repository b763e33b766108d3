"""How well the discriminator detects, from counts that add up over micro-batches and ranks."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from multicourse.courses.sequences import Sequences, Vocabulary
from multicourse.randomness import hashed
from multicourse.train.stage import Metrics

BINS = 8192
LOGIT_RANGE = 16.0  # a bin is 0.004 of a logit wide, and zero is an edge


def score_histogram(logits: Tensor, tampered: Tensor, where: Tensor) -> Tensor:
    """[2, BINS]: how many original and how many tampered tokens of `where` got each logit."""
    scaled = logits.detach().float().nan_to_num() * (BINS / 2 / LOGIT_RANGE)
    bins = (scaled.ceil() + (BINS // 2 - 1)).clamp(0, BINS - 1).long() + BINS * tampered
    return bins.new_zeros(2 * BINS).scatter_add_(0, bins.flatten(), where.flatten().long()).view(2, BINS)


def detection_scores(histogram: Tensor) -> dict[str, float | None]:
    """A score with nothing to divide by is None."""
    originals, tampered = histogram.to(torch.float64)
    caught, accused = tampered[BINS // 2 :].sum(), originals[BINS // 2 :].sum()
    ordered_pairs = (tampered * (originals.cumsum(0) - originals / 2)).sum()  # a tie counts a half
    return {
        "positive_rate": ratio(tampered.sum(), histogram.sum()),
        "precision": ratio(caught, caught + accused),
        "recall": ratio(caught, tampered.sum()),
        "auc": ratio(ordered_pairs, tampered.sum() * originals.sum()),
    }


def ratio(part: Tensor, whole: Tensor) -> float | None:
    return float(part) / float(whole) if whole else None


WINDOW = 10  # logged steps
CHANCE, LEARNED = 0.53, 0.6  # AUC
PATIENCE = 0.3  # the share of the run by which it should have left chance


class CollapseWatch:
    def __init__(self, courses: list[str]) -> None:
        self._courses = courses
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._has_learned = False

    def look(self, metrics: Metrics, progress: float) -> str | None:
        aucs = [auc for course in self._courses if (auc := metrics.get(f"{course}/auc")) is not None]
        if aucs:
            self._recent.append(fmean(aucs))
        if len(self._recent) < WINDOW:
            return None
        self._has_learned |= fmean(self._recent) > LEARNED
        if fmean(self._recent) < CHANCE and (self._has_learned or progress > PATIENCE):
            return (
                "The discriminator has collapsed: its AUC is at chance. Start again with a third of the --lr, a longer "
                "--warmup or a weaker generator (fewer --generator-layers). If it never left chance, try more --steps."
            )
        return None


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
