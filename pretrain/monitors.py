"""What a pretraining run watches: how well the discriminator detects, whether it has collapsed, and whether the encoder
still knows which words it reads."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from multicourse.courses.sequences import Sequences, Vocabulary
from multicourse.pretrain.wording import BASELINE, CHANCE, GUESSING, SCORE, WINDOW
from multicourse.randomness import hashed
from multicourse.train.stage import Metrics

# Scores come from a histogram of the logits, which adds up over micro-batches and ranks.
BINS, LOGIT_RANGE = 8192, 16.0  # a bin is 0.004 of a logit wide, and zero is an edge

FLAT_STD, FLAT_SHARE = 0.03, 0.1  # logits are flat below this standard deviation, and below this share of its peak
SMALLEST_PEAK = 0.01  # under this, the histogram is too coarse to show a fall
FLAT_PROGRESS, FEWEST_FLAT, MOST_FLAT = 0.1, 3, 50  # how long they must stay flat: a share of the run, in logged steps
LATE_PROGRESS, LATE_STEP = 0.5, 1000  # a run that is past both should do better than guessing
EARLY_STEPS = 100  # in which an evaluation decides nothing, since the logits may still be settling at their prior
FLAT = "it gives all tokens the same score"

MOST_SEQUENCES, FEWEST_SEQUENCES = 512, 32  # to match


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


def logit_std(histogram: Tensor) -> float | None:
    counts = histogram.sum(0).cpu().numpy()
    if not counts.any():
        return None
    return float(np.cov(np.arange(BINS), fweights=counts, ddof=0) ** 0.5) * 2 * LOGIT_RANGE / BINS


def ratio(part: Tensor, whole: Tensor) -> float | None:
    return float(part) / float(whole) if whole else None


class CollapseWatch:
    """Notices a discriminator that is of no use, though its loss looks calm. Its alarm ends the run.

    An AUC at chance is not enough, since a healthy run starts there, and falls back if its generator catches up. A
    collapsed discriminator has also come to give every token the same logit.
    """

    def __init__(self, courses: list[str]) -> None:
        self._courses = courses
        self._aucs: deque[float] = deque(maxlen=WINDOW)
        self._peak_std = 0.0
        self._flat_since: list[float] = []  # the progress at each logged step of the present flat stretch
        self._evaluated_flat = False  # at the latest evaluation

    def look(self, line: Mapping[str, float | None], progress: float) -> str | None:
        """`line` holds the figures of a logged step or, after `eval/`, of an evaluation. And its number, as `step`."""
        is_evaluation = any(name.startswith("eval/") for name in line)
        symptom = self._in_evaluation(line, progress) if is_evaluation else self._in_training(line, progress)
        return symptom and (
            f"The discriminator has collapsed: {symptom}, and its AUC is at chance. Start again in a new --out, with "
            "a third of the --lr, a longer --warmup or a weaker generator (fewer --generator-layers)."
        )

    def _in_training(self, line: Mapping[str, float | None], progress: float) -> str | None:
        if aucs := self._figures(line, "auc"):
            self._aucs.append(fmean(aucs))
        if stds := self._figures(line, "logit_std"):
            self._flat_since = [*self._flat_since, progress] if self._are_flat(stds) else []

        flat = len(self._flat_since)
        stays_flat = flat >= MOST_FLAT or (flat >= FEWEST_FLAT and progress - self._flat_since[0] >= FLAT_PROGRESS)
        is_late = progress > LATE_PROGRESS and (line.get("step") or 0) >= LATE_STEP and len(self._aucs) == WINDOW
        if not (self._aucs and (stays_flat or is_late) and fmean(self._aucs) < (CHANCE if stays_flat else GUESSING)):
            return None
        return FLAT if stays_flat else "it guesses"

    def _in_evaluation(self, line: Mapping[str, float | None], progress: float) -> str | None:
        """Dropout's noise hides flat logits in training, and a run may log few steps. Neither affects this."""
        aucs, stds = self._figures(line, "auc", "eval/"), self._figures(line, "logit_std", "eval/")
        if not aucs or (line.get("step") or 0) < EARLY_STEPS:
            return None
        was_flat, self._evaluated_flat = self._evaluated_flat, self._are_flat(stds) and max(aucs) < CHANCE
        return FLAT if self._evaluated_flat and (was_flat or progress == 1) else None

    def _are_flat(self, stds: list[float]) -> bool:
        self._peak_std = max(self._peak_std, *stds)
        return self._peak_std > SMALLEST_PEAK and max(stds) < min(FLAT_STD, FLAT_SHARE * self._peak_std)

    def _figures(self, line: Mapping[str, float | None], name: str, prefix: str = "") -> list[float]:
        return [value for course in self._courses if (value := line.get(f"{prefix}{course}/{name}")) is not None]


class Pair(NamedTuple):
    vectors: np.ndarray  # [2, width]: each half's mean state
    words: list[np.ndarray]  # each half's tokens


@dataclass(frozen=True)
class Halves:
    """A check that needs no labels and no training: can the encoder match the two halves of each held-out sequence?

    Random word vectors do fairly well, by the words that the halves share. An encoder that has learned to detect by
    forgetting which word it reads does worse.
    """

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
    random = np.array([[_bag(words, vectors.shape[2]) for words in pair.words] for pair in pairs])
    return {SCORE: float(reciprocal_ranks(vectors).mean()), BASELINE: float(reciprocal_ranks(random).mean())}


def _bag(words: np.ndarray, width: int) -> np.ndarray:
    """The mean of a fixed random vector for each word."""
    return (hashed(words[:, None], "word vector", np.arange(width)) >> np.uint64(63)).mean(axis=0)


def reciprocal_ranks(vectors: np.ndarray) -> np.ndarray:
    """Of each first half's partner among all second halves, by cosine, with every dimension standardised."""
    spread = vectors.std(axis=0, dtype=np.float64) + 1e-9
    scaled = np.nan_to_num((vectors - vectors.mean(axis=0, dtype=np.float64)) / spread)
    scaled /= np.linalg.norm(scaled, axis=2, keepdims=True) + 1e-9
    similarity = scaled[:, 0] @ scaled[:, 1].T
    return 1 / (similarity >= similarity.diagonal()[:, None]).sum(axis=1)
