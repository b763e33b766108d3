"""The engine for DeepSpeed ZeRO, where ranks share out Adam's state, the gradients and the weights."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedConfig, DeepSpeedEngine
from deepspeed import utils as fragments
from deepspeed.runtime.zero.config import ZERO_OPTIMIZATION
from deepspeed.utils import groups
from torch import Tensor, nn

from multicourse.config.training import TrainingSettings
from multicourse.errors import InputError
from multicourse.train.cluster import TIMEOUT, Cluster
from multicourse.train.engine import FIRST_LOSS_SCALE_POWER, Engine
from multicourse.train.hardware import Fp32Sums
from multicourse.train.layout import Layout
from multicourse.train.stage import Stage


class ZeroEngine(Engine):
    def __init__(self, stage: Stage[Any], settings: TrainingSettings, cluster: Cluster, layout: Layout) -> None:
        exact = {name: weight.detach().clone() for name, weight in stage.model.named_parameters()}
        super().__init__(stage, settings, cluster, layout.precision)
        self._deepspeed = _start(self._objective, self.optimizer, _completed(layout, settings, cluster), cluster.device)
        self._wrapped, self._zero, self.zero_stage = self._deepspeed, self._deepspeed.optimizer, layout.zero_stage
        # DeepSpeed made its fp32 masters from weights that it had already rounded to half precision.
        for name, parameter in self.trained.items():
            self._set(parameter, exact.pop(name))
        if self.zero_stage == 3:
            shards = enumerate(self._zero.fp32_partitioned_groups_flat)
            self._start_adam((self._zero.sub_group_to_group_id[number], shard) for number, shard in shards)
        else:
            self._start_adam(enumerate(self._zero.single_partition_of_fp32_groups))
            # Left to itself, DeepSpeed links parameters to their moments when only the first group has any.
            self._zero._lazy_init_hp_params_optimizer_state()

    def close(self) -> None:
        self._deepspeed.destroy()  # or its hooks keep the optimiser alive for good

    def _set_moment(self, parameter: nn.Parameter, key: str, whole: Tensor) -> None:
        self._set(parameter, whole, key)

    def set_loss_scale(self, scale: float, good_steps: int) -> None:
        scaler = self._zero.loss_scaler
        scaler.cur_scale, scaler.last_overflow_iter = scale, scaler.cur_iter - 1 - good_steps

    def _set(self, parameter: nn.Parameter, whole: Tensor, moment: str | None = None) -> None:
        """Set this rank's part of a master weight, or of one of its moments."""
        if self.zero_stage == 3:  # its setters for whole tensors fail on a size that the ranks do not divide
            size = -(-whole.numel() // self.cluster.size)
            value = whole.flatten()[self.cluster.rank * size :][:size]
            value = nn.functional.pad(value, (0, size - len(value)))
            set_weight, set_moment = fragments.safe_set_local_fp32_param, fragments.safe_set_local_optimizer_state
        else:
            value = whole
            set_weight, set_moment = fragments.safe_set_full_fp32_param, fragments.safe_set_full_optimizer_state
        if moment:
            set_moment(parameter, value, moment)
        else:
            set_weight(parameter, value)

    @contextmanager
    def _micro_step(self, last: bool) -> Iterator[None]:
        self._deepspeed.set_gradient_accumulation_boundary(last)
        yield

    def _backward(self, loss: Tensor) -> None:
        with Fp32Sums() if self.cluster.device.type == "cpu" and self.precision != "fp32" else nullcontext():
            self._deepspeed.backward(loss, scale_wrt_gas=False)  # the loss already has the whole batch's denominator

    def _clip_and_step(self) -> Tensor:
        self._deepspeed.step()  # waits for the device, to look for an overflow
        norm = self._deepspeed.get_global_grad_norm() if self._deepspeed.was_step_applied() else math.nan
        return torch.as_tensor(norm)

    def _gradient(self, parameter: nn.Parameter) -> Tensor:
        return fragments.safe_get_full_grad(parameter).float() / self._zero.loss_scale

    def _weight(self, parameter: nn.Parameter) -> Tensor:
        return fragments.safe_get_full_fp32_param(parameter)

    def _moment(self, parameter: nn.Parameter, key: str) -> Tensor:
        return fragments.safe_get_full_optimizer_state(parameter, key)

    def _loss_scale(self) -> dict[str, float] | None:
        if self.precision != "fp16":
            return None
        scaler = self._zero.loss_scaler
        good_steps = (scaler.cur_iter - 1 - scaler.last_overflow_iter) % scaler.scale_window
        return {"scale": scaler.cur_scale, "good_steps": good_steps}


class _AlwaysZero(DeepSpeedEngine):
    def _do_optimizer_sanity_check(self, basic_optimizer: Any) -> str:
        """For stage 1 in bf16 with fp32 sums, DeepSpeed would switch to an optimiser with other state."""
        return ZERO_OPTIMIZATION


def _start(module: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any], device: torch.device) -> Any:
    # On a CPU, DeepSpeed would compile its own collectives at start-up. gloo needs no compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)  # in DeepSpeed's calls
    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
    if groups._WORLD_GROUP is None:  # its own copy of our group would give up after NCCL's ten minutes
        groups._WORLD_GROUP = dist.new_group(timeout=TIMEOUT)
    # It would take LOCAL_RANK for the device's number, also where each process sees one GPU.
    arguments = SimpleNamespace(device_rank=device.index) if device.type == "cuda" else None
    try:
        return _AlwaysZero(arguments, module, optimizer, config=config, config_class=DeepSpeedConfig(config))
    except (ValueError, AssertionError) as error:
        raise InputError(f"DeepSpeed refused its settings: {' '.join(str(error).split())[:400]}") from error


def _completed(layout: Layout, settings: TrainingSettings, cluster: Cluster) -> dict[str, Any]:
    """The user's DeepSpeed settings, with those that our own options decide."""
    given = layout.deepspeed or {}
    defaults = {"overlap_comm": True} if cluster.device.type == "cuda" else {}
    # Stages 1 and 2 keep the weights in one buffer, and compiled kernels assume that each starts at an aligned address.
    alignment = {} if layout.zero_stage == 3 else {"parameter_alignment": True}
    # DeepSpeed would sum over the ranks in half precision, where DDP sums in fp32.
    return (
        {"communication_data_type": "fp32"}
        | given
        | {
            "zero_optimization": defaults | given["zero_optimization"] | alignment,
            "data_types": {"grad_accum_dtype": "fp32"},  # in bf16, a sum of many micro-batches drifts
            "train_micro_batch_size_per_gpu": layout.micro_batch_size,
            "gradient_accumulation_steps": layout.micro_batches,
            "gradient_clipping": settings.clip,
            "bf16": {"enabled": layout.precision == "bf16", "check_grad_overflow": True},
            "fp16": {
                "enabled": layout.precision == "fp16",
                "initial_scale_power": FIRST_LOSS_SCALE_POWER,
                "hysteresis": 1,
            },
            "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW also runs on the CPU, and needs no build
        }
    )
