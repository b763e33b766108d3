"""AdamW and its learning-rate schedule. The rate is a function of where the run stands, so it has no state."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from multicourse.core.training_settings import TrainingSettings

LONGEST_WAIT = 0.1  # of the run


@dataclass(frozen=True)
class Pace:
    """How a parameter's learning rate departs from the schedule."""

    scale: float = 1.0
    wait: int = 0  # steps at rate 0, followed by as many of a ramp

    def factor(self, step: int, progress: float) -> float:
        if not self.wait:
            return self.scale
        waited = max(step / self.wait, progress / LONGEST_WAIT)
        return self.scale * min(max(waited - 1, 0), 1)


def scheduled_rate(settings: TrainingSettings, progress: float) -> float:
    if progress < settings.warmup:
        return settings.lr * progress / settings.warmup
    return settings.lr * max(1 - progress, 0) / (1 - settings.warmup)


def create_optimizer(
    parameters: Mapping[str, nn.Parameter], pace: Callable[[str], Pace], settings: TrainingSettings
) -> tuple[torch.optim.Optimizer, list[Pace]]:
    """The optimiser, and the pace of each of its groups."""
    members = defaultdict(list)
    for name, parameter in parameters.items():
        is_norm_or_bias = parameter.ndim < 2
        members[pace(name), 0.0 if is_norm_or_bias else settings.weight_decay].append(parameter)
    groups = [{"params": group, "weight_decay": decay} for (_, decay), group in members.items()]
    optimizer = torch.optim.AdamW(groups, settings.lr, (settings.beta1, settings.beta2), settings.epsilon, fused=True)
    return optimizer, [group_pace for group_pace, _ in members]
