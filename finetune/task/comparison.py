"""Whether one model is better than another on the same rows, beyond the luck of which rows those are."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.metrics import scores, upwards
from multicourse.finetune.task.task import Task

CONFIDENCE = 0.975  # one-sided, so that the 95% interval of the difference lies above zero
MOST_GROUPS = 30


def is_clearly_better(
    task: Task,
    rows: Sequence[Example],
    ours: Sequence[Prediction],
    theirs: Sequence[Prediction],
    metrics: Sequence[str] = (),
) -> bool:
    """A paired test of the headline, or of the mean of `metrics`. A jackknife over groups of rows suits any metric."""

    def lead(kept: Sequence[int]) -> float:
        one, other = (scores(task, [rows[at] for at in kept], [each[at] for at in kept]) for each in (ours, theirs))
        return fmean(upwards(name, one.get(name, 0) - other.get(name, 0)) for name in metrics or task.scored_by[:1])

    units = task.spec.units(rows)
    if len(units) < 2 or (whole := lead(range(len(rows)))) <= 0:
        return False
    groups = np.random.default_rng(0).permutation(len(units)) % MOST_GROUPS
    leads = [
        lead([at for unit, group in zip(units, groups, strict=True) if group != left_out for at in unit])
        for left_out in range(groups.max() + 1)
    ]
    return is_significant(whole, float(np.std(leads)) * (len(leads) - 1) ** 0.5, len(leads))


def is_significant(lead: float, standard_error: float, observations: int) -> bool:
    from scipy.special import stdtrit

    return bool(lead > stdtrit(observations - 1, CONFIDENCE) * standard_error)
