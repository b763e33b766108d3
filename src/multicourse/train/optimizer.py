"""The optimiser and its learning-rate schedule. The schedule follows from the run's progress, so it has no state."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from multicourse.config.training import TrainingSettings

LONGEST_WAIT = 0.1  # of the run
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "adamax": ("exp_avg", "exp_inf")}


@dataclass(frozen=True)
class LrPolicy:
    """How a parameter's learning rate departs from the schedule."""

    scale: float = 1.0
    wait: int = 0  # steps at a learning rate of 0, followed by as many of a ramp
    part: str | None = None  # what the stage calls it, if some steps do not use it
    decays: bool = True  # norms and biases never do

    def factor(self, step: int, progress: float) -> float:
        if not self.wait:
            return self.scale
        waited = max(step / self.wait, progress / LONGEST_WAIT)
        return self.scale * min(max(waited - 1, 0), 1)


def scheduled_lr(settings: TrainingSettings, progress: float, decay: str = "linear") -> float:
    if progress < settings.warmup:
        return settings.lr * progress / settings.warmup
    if decay == "cosine":
        return settings.lr * (1 + math.cos(math.pi * (progress - settings.warmup) / (1 - settings.warmup))) / 2
    return settings.lr * max(1 - progress, 0) / (1 - settings.warmup)


def create_optimizer(
    parameters: Mapping[str, nn.Parameter], lr_policy: Callable[[str], LrPolicy], settings: TrainingSettings, name: str
) -> tuple[torch.optim.Optimizer, list[LrPolicy]]:
    """The optimiser, and the policy of each of its groups. A step skips a group whose `idle` is set."""
    members = defaultdict(list)
    for key, parameter in parameters.items():
        policy, is_norm_or_bias = lr_policy(key), parameter.ndim < 2
        members[policy, settings.weight_decay if policy.decays and not is_norm_or_bias else 0.0].append(parameter)
    # Adamax would add its own weight decay to the gradient, so ours is applied before the step, as AdamW's is.
    decay_key = "weight_decay" if name == "adamw" else "shrinkage"
    groups = [{"params": group, decay_key: decay, "idle": False} for (_, decay), group in members.items()]
    shared = groups, settings.lr, (settings.beta1, settings.beta2), settings.epsilon
    optimizer = torch.optim.AdamW(*shared, fused=True) if name == "adamw" else torch.optim.Adamax(*shared, foreach=True)
    optimizer.register_step_pre_hook(_before_step)
    return optimizer, [policy for policy, _ in members]


def clip_and_step(optimizer: Any, limit: float) -> Tensor:
    """Returns the gradient's norm. If that is not finite, nothing is changed.

    A fused optimiser scales the gradient as it reads it, and decides on the device, as it does for a loss scaler.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters], foreach=True)
    if optimizer.defaults.get("fused"):
        optimizer.grad_scale, optimizer.found_inf = ((norm + 1e-6) / limit).clamp(min=1), (~norm.isfinite()).float()
        optimizer.step()
    elif norm.isfinite():
        nn.utils.clip_grads_with_norm_(parameters, limit, norm, foreach=True)
        optimizer.step()
    return norm


def first_state(parameter: Tensor, name: str) -> dict[str, Tensor]:
    moments = {moment: torch.zeros_like(parameter) for moment in MOMENTS[name]}
    return moments | {"step": torch.zeros((), device=parameter.device if name == "adamw" else "cpu")}


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A hook, because under ZeRO it is DeepSpeed that fills the gradients and calls the step."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if group["idle"]:
                parameter.grad = None  # a zero would still let momentum and decay move it
            elif group.get("shrinkage") and parameter.grad is not None:
                parameter.data.mul_(1 - group["lr"] * group["shrinkage"])
