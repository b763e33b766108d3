"""Choosing a soup's weights by score, and scoring it beside its members."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from multicourse.console import say
from multicourse.errors import MulticourseError
from multicourse.soup.merger import ModelMerger
from multicourse.soup.scorers.base import Scorer, Split
from multicourse.soup.settings import MergeSettings

Weights = list[float]  # they add up to 1


def in_proportion(sizes: Sequence[float]) -> Weights:
    scaled = np.array(sizes, float) / max(sizes)  # so that the sum cannot overflow
    return (scaled / scaled.sum()).tolist()


def by_score(scores: Sequence[float], temperature: float) -> Weights:
    """A softmax of standard scores. Shares of the scores themselves would be all but uniform, or negative."""
    return _softmax((np.array(scores) - max(scores)) / (np.std(scores) or 1) / temperature).tolist()


def greedy(scores: Sequence[float], score_of: Callable[[Weights], float]) -> Weights:
    """From the best member down, keep each one with which the uniform soup's score rises."""

    def uniform(kept: list[int]) -> Weights:
        return in_proportion([member in kept for member in range(len(scores))])

    first, *others = sorted(range(len(scores)), key=lambda member: -scores[member])
    kept, best = [first], scores[first]
    for member in others:
        if (score := score_of(uniform([*kept, member]))) > best:
            kept, best = [*kept, member], score
    return uniform(kept)


def learned(count: int, loss_of: Callable[[Weights], tuple[float, np.ndarray]], passes: int) -> Weights:
    """Softmax weights, fitted by L-BFGS from the uniform soup. `loss_of` also gives its derivative by each weight."""
    from scipy.optimize import minimize

    tried: list[tuple[float, Weights]] = []

    def objective(logits: np.ndarray) -> tuple[float, np.ndarray]:
        if len(tried) == passes:  # SciPy's own limit is not kept within a line search
            raise _EnoughError
        weights = _softmax(logits)
        loss, slopes = loss_of(weights.tolist())
        tried.append((loss, weights.tolist()))
        unit = tried[0][0] or 1  # the tolerances then hold for a loss of any size
        return loss / unit, weights * (slopes - weights @ slopes) / unit

    with suppress(_EnoughError):
        minimize(objective, np.zeros(count), jac=True, method="L-BFGS-B", options={"ftol": 1e-7, "gtol": 1e-8})
    return min(tried, key=lambda trial: trial[0])[1]


class _EnoughError(Exception):
    pass


def _softmax(logits: np.ndarray) -> np.ndarray:
    sizes = np.exp(logits - logits.max())
    return sizes / sizes.sum()


@dataclass
class WeightSearch:
    """Each trial is written to `scratch` as a real model, so what is scored is what a user would load."""

    merger: ModelMerger
    scorer: Scorer
    scratch: Path
    of_members: list[dict[Split, float]] = field(init=False)

    def __post_init__(self) -> None:
        self.of_members = []
        for number, member in enumerate(self.merger.members):
            alone = [float(other == number) for other in range(len(self.merger.members))]
            self.of_members.append(self._scores(self._trial(alone), member.name, list(self.scorer.sizes)))

    def weights(self, settings: MergeSettings) -> Weights:
        merits = [self._merit(scores["choosing"]) for scores in self.of_members]
        if settings.method == "weighted":
            return by_score(merits, settings.temperature)
        if settings.method == "greedy":
            return greedy(merits, self._merit_of)
        return learned(len(merits), self._loss_of, settings.passes)

    def comparison(self, soup: Path) -> dict[str, Any]:
        """The finished soup beside the best member, on the reporting split if there is one."""
        scorer = self.scorer
        split: Split = "reporting" if "reporting" in scorer.sizes else "choosing"
        own = self._scores(soup, "the soup", list(scorer.sizes))
        best = max(range(len(self.of_members)), key=lambda number: self._merit(self.of_members[number][split]))
        lead = self._merit(own[split]) - self._merit(self.of_members[best][split])
        return {
            "measure": scorer.measure,
            "lower_is_better": scorer.lower_is_better,
            "examples": scorer.sizes,
            "compared_on": split,
            "soup": own,
            "best_member": self.merger.members[best].name,
            "winner": "soup" if lead > 0 else "member" if lead < 0 else "tie",
        }

    def _merit(self, score: float) -> float:
        return -score if self.scorer.lower_is_better else score

    def _merit_of(self, weights: Weights) -> float:
        name = f"a soup of {sum(map(bool, weights))}"
        return self._merit(self._scores(self._trial(weights), name, ["choosing"])["choosing"])

    def _loss_of(self, weights: Weights) -> tuple[float, np.ndarray]:
        loss, gradients = self.scorer.gradient(self._trial(weights))
        say(f"  fitting the weights: loss {loss:.6g}")
        return _finite(loss, "A trial soup's loss"), self.merger.slopes(gradients)

    def _trial(self, weights: Weights) -> Path:
        self.merger.write(self.scratch, weights, torch.float32)
        return self.scratch

    def _scores(self, model: Path, name: str, splits: list[Split]) -> dict[Split, float]:
        scores = self.scorer.scores(model, splits)
        say(f"  {name}: " + ", ".join(f"{score:.4f} ({split})" for split, score in scores.items()))
        return {split: _finite(score, f"The score of {name}") for split, score in scores.items()}


def _finite(value: float, what: str) -> float:
    if not math.isfinite(value):
        raise MulticourseError(f"{what} is not finite. Try --precision fp32, or more data to score on.")
    return value
