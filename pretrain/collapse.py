"""Noticing a discriminator that has collapsed: its loss looks calm, but it gives every token the same verdict."""

from collections import deque
from statistics import fmean

from multicourse.train.stage import Metrics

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
