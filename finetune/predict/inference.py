"""What `evaluate`, `predict`, `load_predictor` and `submission` share: a model that is ready to run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from multicourse.finetune.kinds.base import InferenceConfig
from multicourse.finetune.model.base import LoadedModel, StoredModel, inference_config_within
from multicourse.finetune.model.onnx_model import OnnxFolder, is_onnx_folder
from multicourse.finetune.predict.settings import InferenceSettings
from multicourse.finetune.task.kind import KindName
from multicourse.finetune.task.task import Task


def open_model(settings: InferenceSettings, task: Task | None, kind: KindName | None) -> StoredModel:
    kind = task.kind if task else kind
    if is_onnx_folder(settings.model):
        return OnnxFolder.open(settings.model, kind, settings.head)
    from multicourse.finetune.model.task_model import SavedModel  # torch takes seconds to import

    return SavedModel.open(settings.model, kind, settings.head, task.name if task else None)


def load_on_ranks(
    settings: InferenceSettings, model: StoredModel, task: Task, labels: Sequence[str]
) -> AbstractContextManager[LoadedModel]:
    """`labels` name the model's outputs. Under a launcher, the ranks share the work."""
    return model.load_on_ranks(choose_inference_config(settings, model, task), labels, settings.precision)


def choose_inference_config(settings: InferenceSettings, model: StoredModel, task: Task) -> InferenceConfig:
    inference_config = inference_config_within(model.longest_input, settings, task, model.inference_config)
    if not (model.inference_config or settings.long_texts):  # someone else's model has learned from cut texts
        inference_config = replace(inference_config, long_texts="cut")
    if settings.threshold is not None:
        task.spec.require_threshold(settings.threshold)
        return replace(inference_config, threshold=settings.threshold)
    return (
        replace(inference_config, threshold=0.0)
        if model.inference_config is None and task.unanswerable
        else inference_config
    )


def run_predictions(model: StoredModel, split: str) -> Path | None:
    """The labelled rows that the model's run was scored on, if the model still lies in that run."""
    path = Path(model.location).expanduser()
    runs = (path, path.resolve().parent) if path.exists() else ()
    if not (file := next(filter(Path.is_file, (run / f"predictions/{split}.jsonl" for run in runs)), None)):
        return None
    from multicourse.runs.folder import is_run  # which imports torch

    return file if is_run(file.parents[1]) else None
