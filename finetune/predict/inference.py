"""What `evaluate`, `predict` and `submission` share: a model that is ready to run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from multicourse.errors import InputError
from multicourse.finetune.kinds.base import InferenceConfig
from multicourse.finetune.model.task_model import SavedModel, TaskModel, inference_config
from multicourse.finetune.predict.settings import InferenceSettings
from multicourse.finetune.task.kind import KindName
from multicourse.finetune.task.task import Task
from multicourse.train.cluster import join_cluster
from multicourse.train.hardware import choose_precision, explaining_memory_errors, local_device


def described(settings: InferenceSettings, task: Task | None, kind: KindName | None) -> SavedModel:
    return SavedModel.open(settings.model, task.kind if task else kind, settings.head, task.name if task else None)


@contextmanager
def running(settings: InferenceSettings, model: SavedModel, task: Task, labels: Sequence[str]) -> Iterator[TaskModel]:
    """`labels` name the model's outputs. Under a launcher, the ranks share the work."""
    precision = choose_precision(settings.precision, local_device())
    usage = usage_for(settings, model, task)
    with explaining_memory_errors("Lower --batch-size or --seq-len."), join_cluster() as cluster:
        yield model.load(usage, labels, precision, cluster)


def usage_for(settings: InferenceSettings, model: SavedModel, task: Task) -> InferenceConfig:
    usage = inference_config(settings, task, model.usage, model.config, model.tokenizer)
    if not (model.usage or settings.long_texts):  # someone else's model has learned from cut texts
        usage = replace(usage, long_texts="cut")
    if settings.threshold is not None:
        if task.has_labels and not 0 <= settings.threshold <= 1:
            raise InputError(f"--threshold {settings.threshold:g}: for {task.kind} it is a probability, from 0 to 1.")
        return replace(usage, threshold=settings.threshold)
    return replace(usage, threshold=0.0) if model.usage is None and task.unanswerable else usage
