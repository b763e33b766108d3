"""Measuring a few real steps, so that nobody learns the cost of a run by paying it."""

import time
from dataclasses import replace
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
    shortened = replace(layout, micro_batches=min(layout.micro_batches, MOST_MICRO_BATCHES))
    share_timed = shortened.micro_batches / layout.micro_batches
    stepper = Stepper(stage, settings, cluster, shortened)
    started, tokens = time.monotonic(), []
    for step in range(1, MOST_STEPS + 1):
        tokens.append(stepper.step(step, progress=0).tokens)
        if step > WARM_UP_STEPS and cluster.largest([time.monotonic() - started])[0] > ENOUGH_SECONDS:
            break
    tokens_per_step, speed = sum(tokens) / len(tokens) / share_timed, stepper.tokens_per_second or 0
    seconds_per_step = tokens_per_step / speed
    steps = max(round(60 * settings.train_minutes / seconds_per_step), 1) if settings.train_minutes else settings.steps
    memory = int(cluster.largest([peak_memory(cluster.device) or 0])[0])
    checkpoint = 4 * copies * stepper.engine.parameter_count
    say(
        f"Measured {speed:,.0f} tokens/s over {len(tokens) - WARM_UP_STEPS} steps"
        + f" of {shortened.micro_batches} micro-batches (whole steps are a little faster)" * (share_timed < 1)
        + f", with a peak of {memory / 1e9:.1f} GB of memory in a process" * bool(memory)
        + f".\nExpect {duration(steps * seconds_per_step)} for {steps:,} steps and "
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
