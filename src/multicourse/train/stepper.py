"""One optimiser step, from positions in the data order to new weights. The loop, dry runs and benchmarks share it."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from multicourse.config.training import TrainingSettings
from multicourse.randomness import hashed
from multicourse.train.cluster import Cluster
from multicourse.train.compiling import explaining_compiler_errors
from multicourse.train.engine import Engine
from multicourse.train.hardware import keep_freed_memory, tensor_float_32, use_idle_cores
from multicourse.train.layout import Layout
from multicourse.train.optimizer import scheduled_rate
from multicourse.train.replicated import ReplicatedEngine
from multicourse.train.stage import Metrics, Stage

WARM_UP_STEPS = 2  # they allocate memory and pick kernels, so the speed leaves them out


@dataclass(frozen=True)
class StepResult:
    tokens: int
    rate: float
    grad_norm: float  # not finite if the step was skipped
    metrics: Metrics  # empty unless the step was measured


class Stepper:
    def __init__(self, stage: Stage[Any], settings: TrainingSettings, cluster: Cluster, layout: Layout) -> None:
        self.stage, self.settings, self.cluster, self.layout = stage, settings, cluster, layout
        self.engine = _create_engine(stage, settings, cluster, layout)
        self._steps = self._timed_tokens = 0
        self._timed_seconds = 0.0
        if cluster.device.type == "cpu":
            keep_freed_memory()
            use_idle_cores()

    @property
    def tokens_per_second(self) -> float | None:
        """Over this process's steps after the warm-up. Evaluating and saving are not counted."""
        return self._timed_tokens / self._timed_seconds if self._timed_seconds else None

    def step(self, step: int, progress: float, *, measure: bool = False) -> StepResult:
        started = time.perf_counter()
        # Seeding dropout by the step leaves no random state to save.
        torch.manual_seed(int(hashed(self.settings.seed, "dropout", step, self.cluster.rank)[0]))
        batches = self.stage.batches(self.layout.positions(step, self.cluster.rank), progress)
        self.stage.expect(self.layout.positions(step + 1, self.cluster.rank))
        with tensor_float_32(self.cluster.device), explaining_compiler_errors():
            tally = self.engine.accumulate(batches, measure=measure)
        rate = scheduled_rate(self.settings, progress, self.stage.decay)
        grad_norm = self.engine.update(rate, step, progress)
        tokens = int(self.cluster.total({"tokens": sum(batch.tokens for batch in batches)})["tokens"])
        result = StepResult(tokens, rate, grad_norm, tally.metrics() if measure else {})

        self._steps += 1
        if self._steps <= WARM_UP_STEPS + 1:
            self._timed_tokens, self._timed_seconds = 0, 0.0
        self._timed_tokens += tokens
        self._timed_seconds += time.perf_counter() - started
        return result

    def evaluate(self) -> Metrics:
        batches = self.stage.held_out_batches(self.layout.micro_batch_size, self.cluster.rank, self.cluster.size)
        return self.engine.evaluate(batches)


def _create_engine(stage: Stage[Any], settings: TrainingSettings, cluster: Cluster, layout: Layout) -> Engine:
    if layout.deepspeed is None:
        return ReplicatedEngine(stage, settings, cluster, layout.precision)
    from multicourse.train.zero import ZeroEngine

    return ZeroEngine(stage, settings, cluster, layout)
