"""Choosing a soup's weights with a judge, and scoring it beside its members."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from multicourse.console import say
from multicourse.errors import MulticourseError
from multicourse.soup import methods
from multicourse.soup.merger import ModelMerger
from multicourse.soup.methods import Weights
from multicourse.soup.scorers.scorer import Scorer, Split
from multicourse.soup.settings import MergeSettings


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
            return methods.by_score(merits, settings.temperature)
        if settings.method == "greedy":
            return methods.greedy(merits, self._merit_of)
        return methods.learned(len(merits), self._loss_of, settings.passes)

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
