"""Measuring a few real steps, so that nobody learns the cost of a run by paying it."""

import time
from contextlib import closing
from typing import Any

from multicourse.config.training import TrainingSettings
from multicourse.console import duration, say
from multicourse.train.cluster import Cluster
from multicourse.train.hardware import peak_memory
from multicourse.train.layout import Layout
from multicourse.train.stage import Stage
from multicourse.train.stepper import WARM_UP_STEPS, Stepper

MOST_STEPS, ENOUGH_SECONDS = 20, 10
MOST_MICRO_BATCHES = 4  # a whole step of a cluster's recipe would take a laptop hours


def dry_run(
    stage: Stage[Any], settings: TrainingSettings, cluster: Cluster, layout: Layout, copies: int = 3
) -> dict[str, Any]:
    """A checkpoint has fp32 `copies` of each parameter: the weight, two moments, and perhaps the best weight."""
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
