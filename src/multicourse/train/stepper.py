"""One optimiser step, from positions in the data order to new weights. And the dry run, which times a few."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from multicourse.config.training import TrainingSettings
from multicourse.console import duration, say
from multicourse.randomness import hashed
from multicourse.train.cluster import Cluster
from multicourse.train.compiling import explaining_compiler_errors
from multicourse.train.engine import Engine, ReplicatedEngine
from multicourse.train.hardware import peak_memory, tensor_float_32, tune_for_cpu
from multicourse.train.layout import Layout
from multicourse.train.optimizer import scheduled_lr
from multicourse.train.stage import Metrics, Stage

WARM_UP_STEPS = 2  # they allocate memory and pick kernels, so the speed leaves them out
BATCHES_AHEAD = 6  # at least. A stage may make them while the device works
MOST_STEPS, ENOUGH_SECONDS = 20, 10  # of a dry run
MOST_MICRO_BATCHES = 4  # a whole step of a cluster's recipe would take a laptop hours


@dataclass(frozen=True)
class StepResult:
    tokens: int
    lr: float
    grad_norm: float  # not finite if the step was skipped
    metrics: Metrics  # empty unless the step was measured
    polled: dict[str, float]  # the caller's own numbers, summed over the ranks


class Stepper:
    def __init__(self, stage: Stage[Any], settings: TrainingSettings, cluster: Cluster, layout: Layout) -> None:
        # Cards of different sizes plan differently, and every rank must take as many micro-batches.
        layout = replace(layout, micro_batches=int(cluster.largest([layout.micro_batches])[0]))
        self.stage, self.settings, self.cluster, self.layout = stage, settings, cluster, layout
        self.engine = _create_engine(stage, settings, cluster, layout)
        self._steps = self._timed_tokens = 0
        self._timed_seconds = 0.0
        tune_for_cpu(cluster.device)

    @property
    def tokens_per_second(self) -> float | None:
        """Over this process's steps after the warm-up. Evaluating and saving are not counted."""
        return self._timed_tokens / self._timed_seconds if self._timed_seconds else None

    def step(
        self, step: int, progress: float, *, measure: bool = False, poll: Callable[[], Mapping[str, float]] = dict
    ) -> StepResult:
        """`poll` is called when the step's work is queued. Its numbers share the step's one wait for the device."""
        started, cluster, layout = time.perf_counter(), self.cluster, self.layout
        # Seeding dropout by the step leaves no random state to save.
        seed = int(hashed(self.settings.seed, "dropout", step, cluster.rank)[0])
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would take milliseconds over absent devices
        if cluster.device.type == "cuda":
            torch.cuda.default_generators[cluster.device.index].manual_seed(seed)
        parts = layout.positions(step, cluster.rank)
        batches = self.stage.batches(parts, progress) if parts else []
        first, missing = (step - 1) * layout.batch_size, layout.micro_batches - len(parts)
        padding = [self.stage.batch(range(first, first + 1), progress) for _ in range(missing)]
        ahead = range(step + 1, step + 1 + -(-BATCHES_AHEAD // layout.micro_batches))
        coming = [part for later in ahead for part in layout.positions(later, cluster.rank)]
        if layout.micro_batches > 1:  # queueing so much work may last until the device has nearly done it
            self.stage.expect(coming)

        with tensor_float_32(cluster.device), explaining_compiler_errors():
            tally = self.engine.accumulate(batches, measure=measure, padding=padding)
        lr = scheduled_lr(self.settings, progress, self.stage.decay)
        norm = self.engine.update(lr, step, progress)

        self.stage.expect(coming)
        polled = poll()
        ours = {"step/tokens": sum(batch.tokens for batch in batches), "step/norm": norm if cluster.is_main else 0}
        totals = cluster.total({**(tally.sums if measure else {}), **ours, **polled})
        tokens = int(totals["step/tokens"])
        self._time(tokens, time.perf_counter() - started)
        metrics = tally.metrics(totals) if measure else {}
        return StepResult(tokens, lr, float(totals["step/norm"]), metrics, {key: float(totals[key]) for key in polled})

    def evaluate(self) -> Metrics:
        batches = self.stage.held_out_batches(self.layout.micro_batch_size, self.cluster.rank, self.cluster.size)
        return self.engine.evaluate(batches)

    def _time(self, tokens: int, seconds: float) -> None:
        self._steps += 1
        if self._steps <= WARM_UP_STEPS + 1:
            self._timed_tokens, self._timed_seconds = 0, 0.0
        self._timed_tokens += tokens
        self._timed_seconds += seconds


def _create_engine(stage: Stage[Any], settings: TrainingSettings, cluster: Cluster, layout: Layout) -> Engine:
    if layout.deepspeed is None:
        return ReplicatedEngine(stage, settings, cluster, layout.precision)
    from multicourse.train.zero import ZeroEngine  # DeepSpeed is optional, and slow to import

    return ZeroEngine(stage, settings, cluster, layout)


def dry_run(
    stage: Stage[Any], settings: TrainingSettings, cluster: Cluster, layout: Layout, copies: int = 3
) -> dict[str, Any]:
    """Time a few real steps, and say what the whole run would cost.

    A checkpoint has fp32 `copies` of each parameter: the weight, two moments, and perhaps the best weight.
    """
    shortened = layout.shortened(MOST_MICRO_BATCHES)
    stepper = Stepper(stage, settings, cluster, shortened)
    started, tokens = time.monotonic(), []
    with closing(stepper.engine):
        for step in range(1, MOST_STEPS + 1):
            result = stepper.step(
                step, progress=0, poll=lambda: {"enough": time.monotonic() - started > ENOUGH_SECONDS}
            )
            tokens.append(result.tokens)
            if step > WARM_UP_STEPS and result.polled["enough"]:
                break
    tokens_per_step = sum(tokens) / len(tokens) * layout.batch_size / shortened.batch_size
    speed = stepper.tokens_per_second or 0
    seconds_per_step = tokens_per_step / speed
    steps = max(round(60 * settings.train_minutes / seconds_per_step), 1) if settings.train_minutes else settings.steps
    memory = int(cluster.largest([peak_memory(cluster.device) or 0])[0])
    checkpoint = 4 * copies * stepper.engine.parameter_count
    measured = f"Measured {speed:,.0f} tokens/s over {len(tokens) - WARM_UP_STEPS} steps"
    if shortened != layout:
        measured += f" of {shortened.micro_batches} micro-batches (whole steps are a little faster)"
    if memory:
        measured += f", with a peak of {memory / 1e9:.1f} GB of memory in a process"
    say(
        f"{measured}.\nExpect {duration(steps * seconds_per_step)} for {steps:,} steps and "
        f"{steps * tokens_per_step:,.0f} tokens, "
        f"and {checkpoint / 1e6:,.0f} MB for each checkpoint. Evaluating and saving come on top."
    )
    return {
        "dry_run": True,
        "steps": steps,
        "tokens": round(steps * tokens_per_step),
        "tokens_per_second": speed,
        "expected_seconds": steps * seconds_per_step,
        "peak_memory_bytes": memory or None,
        "checkpoint_bytes": checkpoint,
        "world_size": cluster.size,
        "zero_stage": stepper.engine.zero_stage,
        "precision": stepper.engine.precision,
    }
