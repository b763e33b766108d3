"""The engine for one process and for DDP, where every rank holds all weights and all of Adam's state."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from multicourse.config.training import TrainingSettings
from multicourse.train.cluster import Cluster
from multicourse.train.engine import FIRST_LOSS_SCALE_POWER, Engine
from multicourse.train.hardware import autocast
from multicourse.train.optimizer import step_if
from multicourse.train.stage import Stage


class ReplicatedEngine(Engine):
    def __init__(self, stage: Stage[Any], settings: TrainingSettings, cluster: Cluster, precision: str) -> None:
        super().__init__(stage, settings, cluster, precision)
        self._scaler = torch.amp.GradScaler(
            cluster.device.type, 2.0**FIRST_LOSS_SCALE_POWER, enabled=precision == "fp16"
        )
        groups = enumerate(self.optimizer.param_groups)
        self._start_adam((number, parameter) for number, group in groups for parameter in group["params"])
        if cluster.size > 1:
            # Looking for unused parameters also fixes DDP's buckets, and so its order of summing after a resume.
            options = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
            accelerator = Accelerator(cpu=cluster.device.type == "cpu", mixed_precision="no", kwargs_handlers=[options])
            self._wrapped = accelerator.prepare_model(self._objective)
            assert isinstance(self._wrapped, nn.parallel.DistributedDataParallel)

    def _autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.precision, self.cluster.device)

    def _micro_step(self, last: bool) -> AbstractContextManager[Any]:
        if isinstance(self._wrapped, nn.parallel.DistributedDataParallel) and not last:
            return self._wrapped.no_sync()
        return nullcontext()

    def _backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def _clip_and_step(self) -> float:
        for parameter in self.trained.values():
            if parameter.grad is None:  # as under ZeRO, so that one count of Adam's steps holds for all
                parameter.grad = torch.zeros_like(parameter)
        self._scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.trained.values(), self.settings.clip or math.inf, foreach=True)
        step_if(norm.isfinite(), self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        return float(norm)  # the step's first wait for the device, when all its work is queued

    def _gradient(self, parameter: nn.Parameter) -> Tensor:
        return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad / self._scaler.get_scale()

    def _weight(self, parameter: nn.Parameter) -> Tensor:
        return parameter

    def _moment(self, parameter: nn.Parameter, key: str) -> Tensor:
        return self.optimizer.state[parameter][key]

    def _loss_scale(self) -> dict[str, float] | None:
        state = self._scaler.state_dict()
        return {"scale": state["scale"], "good_steps": state["_growth_tracker"]} if state else None

    def _set_moment(self, parameter: nn.Parameter, key: str, whole: Tensor) -> None:
        self.optimizer.state[parameter][key].copy_(whole)

    def set_loss_scale(self, scale: float, good_steps: int) -> None:
        self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": scale, "_growth_tracker": good_steps})
