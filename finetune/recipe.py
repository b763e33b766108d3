"""The fine-tuning recipe: what a run gets for the settings that the user left open."""

import math
from typing import Any

from multicourse.config.training import OptimiserSettings, TrainingSettings
from multicourse.finetune.data.training_data import TrainingData
from multicourse.finetune.kinds.base import InferenceConfig
from multicourse.finetune.model.export import SourceModel
from multicourse.finetune.model.task_model import inference_config
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.task.subsets import subset, unit_count

LEARNING_RATES = ((256, 3e-4), (512, 1e-4), (768, 5e-5))  # by the widest encoder that takes them
LR_OF_LARGE_MODELS = 2e-5
USUAL_EPOCHS, MOST_EPOCHS, FEWEST_STEPS = 3, 20, 300
SMALL_SET, SMALL_BATCH, USUAL_BATCH = 1000, 16, 32
MICRO_BATCH_SCALE = 2  # a step has one pass and no vocabulary head, so it takes larger micro-batches than pretraining


def with_defaults(
    settings: FinetuneSettings, data: TrainingData, source: SourceModel, head_seed: int
) -> FinetuneSettings:
    """The settings of one run, with nothing left open."""
    task = data.task
    drawn = subset(data.train, task.kind, settings.seed, fraction=settings.fraction, shots=settings.shots)
    size = unit_count(drawn, task.kind)
    batch_size = settings.batch_size or task.batch_size or (SMALL_BATCH if size < SMALL_SET else task.spec.batch_size)
    reading = inference_config(settings, task, None, source.config, source.tokenizer)
    return settings.replace(
        lr=settings.lr or [task.lr or usual_lr(source.config)],
        epochs=settings.epochs or [enough_epochs(math.ceil(size / batch_size), task.epochs or USUAL_EPOCHS)],
        batch_size=batch_size,
        seeds=[],
        head_seed=head_seed if settings.head_seed is None else settings.head_seed,
        seq_len=reading.seq_len,
        overlap=reading.overlap,
        max_answer_tokens=reading.max_answer_tokens,
    )


def without_window_defaults(settings: FinetuneSettings) -> FinetuneSettings:
    """A run's config.yaml spells these out for every kind of task, also one that has no use for them."""
    spelled = [
        name for name in ("overlap", "max_answer_tokens") if getattr(settings, name) == getattr(InferenceConfig, name)
    ]
    return settings.replace(**dict.fromkeys(spelled))


def usual_lr(config: Any) -> float:
    return next((rate for width, rate in LEARNING_RATES if config.hidden_size <= width), LR_OF_LARGE_MODELS)


def enough_epochs(steps_per_epoch: float, usual: float = USUAL_EPOCHS) -> float:
    return max(usual, min(math.ceil(FEWEST_STEPS / steps_per_epoch), MOST_EPOCHS))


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
