"""Measuring a few real steps, so that nobody learns the cost of a run by paying it."""

import time
from typing import Any

from multicourse.core.console import duration, say
from multicourse.core.hardware import peak_memory
from multicourse.core.stepper import WARM_UP_STEPS, Stepper

MOST_STEPS, ENOUGH_SECONDS = 20, 10
CHECKPOINT_BYTES = 12  # for each parameter: the weight and two moments, in fp32


def dry_run(stepper: Stepper) -> dict[str, Any]:
    settings, cluster = stepper.settings, stepper.cluster
    started, tokens = time.monotonic(), []
    for step in range(1, MOST_STEPS + 1):
        tokens.append(stepper.step(step, progress=0).tokens)
        if step > WARM_UP_STEPS and cluster.largest([time.monotonic() - started])[0] > ENOUGH_SECONDS:
            break
    tokens_per_step, speed = sum(tokens) / len(tokens), stepper.tokens_per_second or 0
    seconds_per_step = tokens_per_step / speed
    steps = max(round(60 * settings.train_minutes / seconds_per_step), 1) if settings.train_minutes else settings.steps
    memory = int(cluster.largest([peak_memory(cluster.device) or 0])[0])
    checkpoint = CHECKPOINT_BYTES * stepper.engine.parameter_count
    say(
        f"Measured {speed:,.0f} tokens/s over {len(tokens) - WARM_UP_STEPS} steps"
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
