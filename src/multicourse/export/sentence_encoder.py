"""A model's encoder as a sentence-transformers folder."""

import shutil
from pathlib import Path
from typing import Any

from multicourse.console import say
from multicourse.export.checks import require_same_outputs
from multicourse.export.source import Encoder, is_task_model
from multicourse.finetune.task.leakage import read_trained_on
from multicourse.models import folder as loading
from multicourse.models.folder import TASK_MODEL, ModelFolder, cache_record, locate, model_file, weight_files
from multicourse.models.pooling import Pooling

DESCRIPTIONS = (
    *("config.json", loading.TASK_RECORD, loading.TASK_HEADS_RECORD, loading.TASK_HEADS_WEIGHTS),
    *(f"{name}.index.json" for name in loading.WEIGHTS_NAMES),
)


def export_sentence_encoder(location: str, folder: Path) -> dict[str, Any]:
    """A sentence encoder keeps its own pooling, and any other gets the mean."""
    encoder = Encoder.load(location)
    pooling = Pooling.read(location) or Pooling.mean(encoder.network.config.hidden_size, encoder.featurizer.seq_len)
    ModelFolder(encoder.network, encoder.tokenizer, pooling=pooling).write(folder)
    written = Encoder.load(str(folder))
    gap = require_same_outputs(encoder.states, encoder.featurizer, written.states, written.featurizer, "fp32")

    if is_task_model(location):  # where a run keeps its model, so that our commands take this folder as they take a run
        folder = _copy_task_model(locate(location), folder / TASK_MODEL)
        encoder.tokenizer.save_pretrained(folder)
        say(f"sentence-transformers loads the encoder alone. `predict` finds the whole model in {TASK_MODEL}/.")
    cache_record(folder, read_trained_on(location))
    return {"error": gap}


def _copy_task_model(model: str, folder: Path) -> Path:
    folder.mkdir()
    for file in (*weight_files(model), *filter(None, (model_file(model, name) for name in DESCRIPTIONS))):
        shutil.copyfile(file, folder / file.name)
    return folder
