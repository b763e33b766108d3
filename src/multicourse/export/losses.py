"""What int8 costs, on the rows that the model's run was scored on."""

from pathlib import Path
from typing import Any

from multicourse.console import counted, hushed, say
from multicourse.finetune.data.labelled import LabelledReader
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.model.base import LoadedModel, StoredModel
from multicourse.finetune.model.onnx_model import OnnxFolder
from multicourse.finetune.predict.evaluate import predictions_of
from multicourse.finetune.predict.inference import run_predictions
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.subsets import sample
from multicourse.finetune.task.task import Task

MOST_ROWS = 2000


def int8_losses(stored: StoredModel, original: LoadedModel, folder: Path) -> dict[str, Any]:
    """For dev and test, as far as the run has them: the headline score before and after."""
    task, metric, seen = stored.task, stored.task.scored_by[0], stored.trained_on()
    export, losses = OnnxFolder.open(str(folder)).load(original.kind.inference_config, stored.labels, "auto"), {}
    for split in ("dev", "test"):
        if file := run_predictions(stored, split):
            rows = sample(_labelled_rows(file, task), task.kind, 0, MOST_ROWS)
            answers = (predictions_of(model, rows, Findings()) for model in (original, export))
            before, after = (task.spec.scores(task, rows, own)[metric] for own in answers)
            is_trained_on = all(row in seen for row in rows)
            caveat = " The model has since trained on these, so new rows may lose more." if is_trained_on else ""
            say(f"{metric} on {counted(len(rows), f'{split} row')}: {before:.4f}, and with int8 {after:.4f}.{caveat}")
            scores = {"original": before, "int8": after, "trained_on": is_trained_on}
            losses[split] = {"examples": len(rows), "metric": metric} | scores
    if not losses:
        say("The model has no run with dev rows. To see what int8 costs, `evaluate` both it and the export.")
    return losses


def _labelled_rows(predictions: Path, task: Task) -> list[Example]:
    """A run's predictions stand beside their texts and labels."""
    spec = task.spec
    texts = ["words"] if "words" in spec.output_columns(task.labels) else list(spec.text_names[: len(task.text)])
    (label,) = spec.target_columns(())
    reader = LabelledReader(
        ReadingSettings(text_field=texts, label_field=label, similar_labels="keep"),
        task.as_hint(),
        model_labels=task.labels,
    )
    with hushed():
        return [row for row in reader.read(reader.open([str(predictions)])) if row.target is not None]
