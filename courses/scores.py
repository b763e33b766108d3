"""How well the discriminator detects, from counts that add up over micro-batches and ranks."""

import torch
from torch import Tensor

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
