"""From what the user left open to the settings of each single run."""

import math
from itertools import product
from typing import Any

from multicourse.config.training import OptimiserSettings, TrainingSettings
from multicourse.finetune.data.training_data import TrainingData
from multicourse.finetune.kinds.base import InferenceConfig
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.task.subsets import by_query, subset
from multicourse.train.cluster import world_size

RATES = ((256, 3e-4), (512, 1e-4), (768, 5e-5))  # by the widest encoder that takes them
RATE_OF_LARGE_MODELS = 2e-5
USUAL_EPOCHS, MOST_EPOCHS, FEWEST_STEPS = 3, 20, 300
SMALL_SET, USUAL_BATCH = 1000, 32
ROOM = 2  # a step has one pass and no vocabulary head, so it takes larger micro-batches than pretraining
LESS_MEMORY = "Lower --micro-batch-size, or add --recompute-activations or --deepspeed zero3. The run can then resume."


def planned_runs(
    settings: FinetuneSettings, data: TrainingData, config: Any, usage: InferenceConfig
) -> dict[str, FinetuneSettings]:
    """Each run by its folder's name. A lone run has none."""
    task = data.task
    drawn = subset(data.train, task.kind, settings.seed, fraction=settings.fraction, shots=settings.shots)
    size = len(by_query(drawn)) if task.kind == "ranking" else len(drawn)
    usual_batch = task.batch_size or (USUAL_BATCH // 2 if size < SMALL_SET or task.kind == "ranking" else USUAL_BATCH)
    batch_size = settings.batch_size or shared_evenly(usual_batch)

    rates = settings.lr or [task.lr or usual_rate(config)]
    lengths = settings.epochs or [enough_epochs(math.ceil(size / batch_size), task.epochs or USUAL_EPOCHS)]
    seeds = (
        settings.seeds if len(settings.seeds) > 1 else range(settings.seed, settings.seed + (settings.seeds or [1])[0])
    )

    shared = {"batch_size": batch_size, "seq_len": usage.seq_len, "seeds": []}
    shared |= {"overlap": usage.overlap, "max_answer_tokens": usage.max_answer_tokens}
    runs = {}
    for rate, epochs, seed in product(rates, lengths, seeds):
        parts = [f"lr-{rate}"] * (len(rates) > 1) + [f"epochs-{epochs:.12g}"] * (len(lengths) > 1)
        name = "_".join(parts + [f"seed-{seed}"] * (len(seeds) > 1))
        runs[name] = settings.replace(**shared, lr=[rate], epochs=[epochs], seed=seed)
    return runs


def usual_rate(config: Any) -> float:
    return next((rate for width, rate in RATES if config.hidden_size <= width), RATE_OF_LARGE_MODELS)


def enough_epochs(steps_per_epoch: float, usual: float = USUAL_EPOCHS) -> float:
    return max(usual, min(math.ceil(FEWEST_STEPS / steps_per_epoch), MOST_EPOCHS))


def shared_evenly(batch_size: int) -> int:
    return math.ceil(batch_size / world_size()) * world_size()


def loop_settings(run: FinetuneSettings, steps_per_epoch: int, longest: int) -> TrainingSettings:
    """`longest` is the longest input, which with the batch size decides how much memory a step takes."""
    shared = run.model_dump(include=set(OptimiserSettings.model_fields))
    return TrainingSettings.load(
        **shared | {"eval_every": run.eval_every or steps_per_epoch},
        steps=run.steps or max(round(run.epochs[0] * steps_per_epoch), 1),
        batch_size=run.batch_size,
        seq_len=max(longest, 8),
        lr=run.lr[0],
    )
