"""Forward, backward and update, with the same meaning on one process, under DDP and under ZeRO."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from multicourse.config.training import TrainingSettings
from multicourse.train.cluster import Cluster
from multicourse.train.hardware import emulated_matmul
from multicourse.train.optimizer import MOMENTS, LrPolicy, create_optimizer, first_state
from multicourse.train.snapshot import Snapshot
from multicourse.train.stage import Batch, Metrics, Stage, StepOutput, moved
from multicourse.train.tally import Tally

FIRST_LOSS_SCALE_POWER = 12  # fp16 only. The usual 16 overflows for several steps under a loss weighted 50.


class Engine(ABC):
    zero_stage: int | None = None

    def __init__(self, stage: Stage[Any], settings: TrainingSettings, cluster: Cluster, precision: str) -> None:
        self.stage, self.settings, self.cluster, self.precision = stage, settings, cluster, precision
        parameters = dict(stage.model.named_parameters())
        self.parameter_count = sum(parameter.numel() for parameter in parameters.values())
        self.trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        # DeepSpeed rounds frozen weights to half precision and keeps no master of them.
        self._frozen = {
            name: weight.detach().clone() for name, weight in parameters.items() if name not in self.trained
        }
        stage.model.to(cluster.device)
        self.optimizer, self._paces = create_optimizer(self.trained, stage.lr_policy, settings, stage.optimizer)
        self.updates = 0  # steps that were not skipped
        self._rests: Counter[str | None] = Counter()  # how many of them each part of the model sat out
        self._step_counts: list[tuple[Tensor, LrPolicy]] = []  # the optimiser's own
        self._loss_weights = torch.tensor(list(stage.loss_weights.values()), dtype=torch.float64).to(cluster.device)
        self._objective = _Objective(stage)
        self._wrapped: nn.Module = self._objective

    def accumulate(self, batches: Sequence[Batch], *, measure: bool = False) -> Tally:
        """Leave the gradient of the whole batch's loss in place, ready for `update`."""
        own_counts = [sum(batch.counts[loss] for batch in batches) for loss in self.stage.loss_weights]
        counts = self.cluster.summed(torch.tensor(own_counts)).clamp(min=1)
        # Ranks average their gradients, which the factor of their number turns back into a sum.
        factors = (self._loss_weights * self.cluster.size / counts).float()
        tally = Tally(self.stage, self.cluster)
        self._wrapped.train()
        with emulated_matmul(self.precision, self.cluster.device):
            for index, batch in enumerate(batches, 1):
                with self._micro_step(last=index == len(batches)):
                    self._backward(self._forward(batch, factors, measure, tally))
        return tally

    def update(self, rate: float, step: int, progress: float) -> float:
        """Clip and step. Returns the gradient's norm; if that is not finite, nothing was changed."""
        idle = self.stage.idle_parts(step, progress)
        for group, lr_policy in zip(self.optimizer.param_groups, self._paces, strict=True):
            group["lr"], group["idle"] = rate * lr_policy.factor(step, progress), lr_policy.part in idle
        if math.isfinite(norm := self._clip_and_step()):
            self.updates += 1
            self._rests.update(idle)
        return norm

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        tally = Tally(self.stage, self.cluster)
        self._wrapped.eval()
        with emulated_matmul(self.precision, self.cluster.device):
            for batch in batches:
                self._forward(batch, self._loss_weights, True, tally)
        return tally.evaluation()

    def gradients(self) -> dict[str, Tensor]:
        """Between `accumulate` and `update`: the whole gradients, on rank 0."""
        return self._collected(self._gradient)

    def weights(self) -> dict[str, Tensor]:
        """All ranks call this. Rank 0 gets a copy of the whole weights, in fp32."""
        return self._collected(self._weight) | self._frozen

    def snapshot(self) -> Snapshot:
        """All ranks call this. Rank 0 gets the whole fp32 state, which shows no trace of the device layout."""
        moments = {
            f"{name}/{moment}": tensor
            for moment in MOMENTS[self.stage.optimizer]
            for name, tensor in self._collected(lambda parameter, key=moment: self._moment(parameter, key)).items()
        }
        notes = {"updates": self.updates, "rests": dict(self._rests), "loss_scale": self._loss_scale()}
        return Snapshot(self.weights(), moments, notes)

    def restore(self, snapshot: Snapshot) -> None:
        """Take up a snapshot's optimiser state. The stage's model held its weights when this engine was made."""
        self.updates, self._rests = snapshot.notes["updates"], Counter(snapshot.notes.get("rests", {}))
        for count, lr_policy in self._step_counts:
            count.fill_(self.updates - self._rests[lr_policy.part])
        for name, parameter in self.trained.items():
            for moment in MOMENTS[self.stage.optimizer]:
                self._set_moment(parameter, moment, snapshot.moments[f"{name}/{moment}"])
        if self.precision == "fp16" and snapshot.notes["loss_scale"]:
            self.set_loss_scale(**snapshot.notes["loss_scale"])

    def close(self) -> None:
        """All ranks call this when the run is over, so that its memory can be freed. Collect the weights first."""
        return

    def _forward(self, batch: Batch, factors: Tensor, measure: bool, tally: Tally) -> Tensor:
        with self._autocast():
            loss = self._wrapped(moved(batch, self.cluster.device), factors, measure)
        tally.add(batch, self._objective.outcome)
        return loss

    def _collected(self, read: Callable[..., Tensor]) -> dict[str, Tensor]:
        wholes = ((name, read(parameter)) for name, parameter in self.trained.items())
        return {name: whole.detach().to("cpu", copy=True) for name, whole in wholes if self.cluster.is_main}

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    @abstractmethod
    def _micro_step(self, last: bool) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def _backward(self, loss: Tensor) -> None: ...

    @abstractmethod
    def _clip_and_step(self) -> float: ...

    @abstractmethod
    def _gradient(self, parameter: nn.Parameter) -> Tensor: ...

    @abstractmethod
    def _weight(self, parameter: nn.Parameter) -> Tensor: ...

    @abstractmethod
    def _moment(self, parameter: nn.Parameter, key: str) -> Tensor: ...

    @abstractmethod
    def _loss_scale(self) -> dict[str, float] | None: ...

    @abstractmethod
    def _set_moment(self, parameter: nn.Parameter, key: str, whole: Tensor) -> None: ...

    @abstractmethod
    def set_loss_scale(self, scale: float, good_steps: int) -> None: ...

    def _start_adam(self, parameters: Iterable[tuple[int, Tensor]]) -> None:
        """Each comes after its group's number. Adam would make its state in its first step, too late to restore it."""
        for group, parameter in parameters:
            self.optimizer.state[parameter] = state = first_state(parameter, self.stage.optimizer)
            self._step_counts.append((state["step"], self._paces[group]))


class _Objective(nn.Module):
    """DDP and DeepSpeed want one module, called once a micro-batch, that returns the loss."""

    def __init__(self, stage: Stage[Any]) -> None:
        super().__init__()
        self.model, self._stage = stage.model, stage
        self.outcome = StepOutput()

    def forward(self, batch: Batch, factors: Tensor, measure: bool) -> Tensor:
        outcome = self._stage.forward(batch, measure)
        self.outcome = replace(outcome, losses={name: loss.detach() for name, loss in outcome.losses.items()})
        return (torch.stack([outcome.losses[name] for name in self._stage.loss_weights]) * factors).sum()
