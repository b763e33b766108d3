"""A model's encoder as a sentence-transformers folder."""

import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from multicourse.console import say
from multicourse.errors import MulticourseError, first_line
from multicourse.export.checks import require_same_outputs
from multicourse.export.source import Encoder, is_task_model
from multicourse.finetune.model.heads import read_trained_on
from multicourse.finetune.task.leakage import NOTHING
from multicourse.models import folder as loading
from multicourse.models.folder import TASK_MODEL, locate, model_file, quiet_transformers, weight_files
from multicourse.models.pooling import Pooling
from multicourse.train.hardware import local_device

DESCRIPTIONS = (
    *("config.json", loading.TASK_RECORD, loading.TASK_HEADS_RECORD, loading.TASK_HEADS_WEIGHTS),
    *(f"{name}.index.json" for name in loading.WEIGHTS_NAMES),
)


def export_sentence_encoder(location: str, folder: Path) -> dict[str, Any]:
    """A sentence encoder keeps its own pooling, and any other gets the mean."""
    local_device()  # saving a model imports DeepSpeed, which warns unless it has been told the device
    encoder = Encoder.load(location)
    longest = encoder.tokenizer.model_max_length = encoder.featurizer.seq_len
    (Pooling.read(location) or Pooling.mean(encoder.network.config.hidden_size, longest)).write(folder)
    try:
        with quiet_transformers():
            encoder.network.save_pretrained(folder)
    except SafetensorError as error:
        raise MulticourseError(f"Cannot write the export: {first_line(error)}.") from error
    encoder.tokenizer.save_pretrained(folder)
    written = Encoder.load(str(folder))
    gap = require_same_outputs(encoder.states, encoder.featurizer, written.states, written.featurizer, "fp32")

    if is_task_model(location):  # where a run keeps its model, so that our commands take this folder as they take a run
        folder = _copy_task_model(locate(location), folder / TASK_MODEL)
        encoder.tokenizer.save_pretrained(folder)
        say(f"sentence-transformers loads the encoder alone. `predict` finds the whole model in {TASK_MODEL}/.")
    if (trained_on := read_trained_on(location)) != NOTHING:
        trained_on.write(folder)
    return {"error": gap}


def _copy_task_model(model: str, folder: Path) -> Path:
    folder.mkdir()
    for file in (*weight_files(model), *filter(None, (model_file(model, name) for name in DESCRIPTIONS))):
        shutil.copyfile(file, folder / file.name)
    return folder
