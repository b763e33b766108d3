"""From a checkpoint to Hugging Face folders with model cards. They are reloaded and compared before they count."""

import copy
import re
from collections.abc import Mapping
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoModelForMaskedLM

from multicourse.console import say
from multicourse.courses.neighbours import NeighbourSmoothing
from multicourse.courses.sequences import Sequences
from multicourse.courses.spans import Spans
from multicourse.errors import InputError, MulticourseError
from multicourse.finetune.task.leakage import NOTHING, TrainedOn, read_trained_on
from multicourse.io.atomic import require_free_folder
from multicourse.io.ledger import is_scratch, recording
from multicourse.models.folder import TRAINED_ON, ModelFolder
from multicourse.models.loading import load_model
from multicourse.models.packed import longest_input
from multicourse.models.tokenization import load_tokenizer, tokenizer_fingerprint
from multicourse.pretrain.guard import load_blend, load_start
from multicourse.pretrain.model.blueprint import FOLDER, Blueprint
from multicourse.pretrain.model.heads import DetectionHeads
from multicourse.pretrain.model.networks import Networks
from multicourse.runs.folder import RunFolder, checkpoint_at, is_run, open_ledger, stage_of, written_files
from multicourse.train.engine import load_weights

PARTS = ENCODER, GENERATOR = "encoder", "generator"
TOLERANCE = 1e-3  # of the largest output


def export_step(location: str, asked: int | None, target: str | None, overwrite: bool) -> dict[str, Any]:
    """Write the encoder and the generator of any checkpoint of a run, finished or not."""
    folder, asked = pretraining_run(location, asked)
    run, step = folder.path, folder.sound_step(asked)

    out = Path(target).expanduser() if target else run / "exports" / f"step-{step}"
    _require_free_parts(out, overwrite)
    out.mkdir(parents=True, exist_ok=True)
    open_ledger(out)
    with recording(out):
        export_models(run, step, out)
    say(f"Exported step {step} to {out}")
    return {"step": step, "out": str(out)}


def _require_free_parts(out: Path, overwrite: bool) -> None:
    """--out may hold the user's files too, since the export is the two folders within it."""
    ours = {file.relative_to(out).parts[0] for file in written_files(out) if not is_scratch(file)}
    if out.is_file() or is_run(out) or not ours.issubset(PARTS):
        require_free_folder(out, "such an export", overwrite, holds_result=False)
    for part in PARTS:
        require_free_folder(out / part, "such an export", overwrite, holds_result=part in ours)


def pretraining_run(location: str, step: int | None) -> tuple[RunFolder, int | None]:
    """The run that `location` is or lies in, and the step that was asked for by either."""
    run = Path(location).expanduser()
    if checkpoint := checkpoint_at(run):
        run, step = checkpoint[0], step or checkpoint[1]
    if not is_run(run):
        raise InputError(f"{location} is not a run folder, or a checkpoint in one.")
    if stage_of(run) == "ingredients":
        raise InputError(f"{run} holds several ingredients. Name the folder of one.")
    if stage_of(run) not in (None, "pretrain"):
        raise InputError(f"{run} is not a pretraining run. Once finished, it has its model in model/.")
    return RunFolder(run), step


@torch.no_grad()
def export_models(run: Path, step: int, out: Path, share: float = 1) -> None:
    """With a `share` under 1, the weights lie only so far along the way from the run's start."""
    blueprint, checkpoints = Blueprint.load(run), RunFolder(run).checkpoints
    networks = Networks(blueprint).eval()
    if share == 1:
        load_weights(networks, checkpoints.weights(step))
    else:
        load_blend(networks, load_start(run), checkpoints.weights(step), share)
    encoder = AutoModel.from_config(copy.deepcopy(blueprint.encoder), dtype=torch.float32)
    encoder.load_state_dict(networks.encoder_state())
    record, position = RunFolder(run).record(), checkpoints.position(step)

    if not _headless_course(record):
        card = model_card(GENERATOR, blueprint, record, position, share)
        generator = ModelFolder(networks.generator, copy.deepcopy(blueprint.tokenizer), card)
        generator.save(out / GENERATOR, partial(_check_generator, networks))
    ModelFolder(
        encoder,
        blueprint.tokenizer,
        model_card(ENCODER, blueprint, record, position, share),
        heads=[networks.heads.save] if blueprint.findings else [],
        pooling=blueprint.pooling,
        trained_on=read_inherited(run),
    ).save(out / ENCODER, partial(_check_encoder, networks))


def save_inherited(run: Path, *models: str | None) -> None:
    """Keep what a new run's starting models had trained on, in its blueprint, which its ingredients copy too."""
    if trained_on := reduce(or_, map(read_trained_on, filter(None, models)), NOTHING):
        trained_on.save(run / FOLDER / TRAINED_ON)


def read_inherited(run: Path) -> TrainedOn:
    return TrainedOn.read(path) if (path := run / FOLDER / TRAINED_ON).is_file() else NOTHING


def _headless_course(record: Mapping[str, Any]) -> str | None:
    """A run that has one leaves no trained head to go with the encoder."""
    return next((name for name in map(str.lower, record["settings"]["courses"]) if name in HEADLESS), None)


def _check_encoder(networks: Networks, folder: Path) -> None:
    """Stock transformers on the written files must agree with the network as it ran in training."""
    blueprint, text = networks.blueprint, _sample_text(networks.blueprint)
    encoder, gaps = load_model(AutoModel, str(folder))
    heads = DetectionHeads.load(folder) if blueprint.findings else networks.heads
    states, reloaded_states = networks.encode(text), encoder(input_ids=text.ids).last_hidden_state
    _require(not gaps, "list of weights")
    _require(
        tokenizer_fingerprint(load_tokenizer(str(folder))) == tokenizer_fingerprint(blueprint.tokenizer), "tokenizer"
    )
    _require(_agree(states, reloaded_states), "encoder")
    for course in blueprint.findings:
        logits, reloaded = networks.heads.head_for(course)(states), heads.head_for(course)(reloaded_states)
        _require(_agree(logits, reloaded), f"{course} head")


def _check_generator(networks: Networks, folder: Path) -> None:
    text = _sample_text(networks.blueprint)
    generator, gaps = load_model(AutoModelForMaskedLM, str(folder))
    logits = generator(input_ids=text.ids).logits.flatten(0, 1)
    _require(not gaps and _agree(networks.predict(text, torch.arange(text.ids.numel())), logits), "generator")


def _sample_text(blueprint: Blueprint) -> Sequences:
    tokenizer, length = blueprint.tokenizer, min(24, *map(longest_input, (blueprint.encoder, blueprint.generator)))
    ids = torch.randint(len(tokenizer), (2, length), generator=torch.Generator().manual_seed(0))
    ids[(ids == tokenizer.pad_token_id) | (ids == 1)] = tokenizer.mask_token_id  # MPNet takes 1 for padding
    return Sequences(ids, torch.ones_like(ids))


def _require(is_same: bool, part: str) -> None:
    if not is_same:
        raise MulticourseError(f"The exported {part} differs once reloaded, so it was not exported.")


def _agree(trained: Tensor, reloaded: Tensor) -> bool:
    return bool((trained - reloaded).abs().max() <= TOLERANCE * trained.abs().max())  # false for NaN


CARD = """\
---
library_name: transformers
tags: [multicourse, electra]
---

# {title}

A {config.model_type} model of {config.num_hidden_layers} layers and width {config.hidden_size}, pretrained with \
multicourse {origin} for {step:,} steps on {tokens:,} tokens. {purpose}

```python
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = {auto_class}.from_pretrained(folder)
```

Courses: {courses}. Sequence length {settings[seq_len]}, batch size {settings[batch_size]}, \
learning rate {settings[lr]}, seed {settings[seed]}.
"""
DESCRIPTIONS = {
    "encoder": (
        "AutoModel",
        "It is the discriminator, meant for fine-tuning. `multicourse detect` uses the detection heads beside it.",
    ),
    "generator": ("AutoModelForMaskedLM", "It wrote the tokens that the encoder learned to detect."),
}
HEADLESS = {
    NeighbourSmoothing.name: "It learned to give each text a vector nearer to those of its neighbours in the corpus.",
    Spans.name: "It is meant for fine-tuning.",
}


def model_card(
    part: str, blueprint: Blueprint, record: Mapping[str, Any], position: Mapping[str, Any], share: float = 1
) -> str:
    auto_class, purpose = DESCRIPTIONS[part]
    if course := _headless_course(record):
        purpose = HEADLESS[course]
    elif not blueprint.findings:
        purpose = "It learned masked language modelling. generator/ is encoder/ with the head for that."
    if share < 1:
        purpose += f" These weights are a blend with its start that keeps {share:.0%} of the change."
    is_encoder, settings = part == "encoder", record["settings"]
    origin = "from trained weights" if blueprint.inherited else "from scratch"
    if parent := record.get("parent"):
        origin = f"from step {parent['step']:,} of the run `{parent['name'].replace('`', '')}`"
    if teacher := record.get("teacher"):
        name, licence = (re.sub(r"[`\s]+", " ", str(teacher[key] or "")) for key in ("name", "licence"))
        terms = f"whose licence is `{licence}`" if licence else "whose card states no licence"
        purpose += f" It was cut from `{name}`, {terms}, and learned from it."
    courses = ", ".join(dict.fromkeys([*settings["courses"], *blueprint.auxiliary]))
    if skipped := settings.get("skip_losses"):
        courses += f"; without the losses {', '.join(skipped)}"
    card = CARD.format(
        title=part.capitalize(),
        config=blueprint.encoder if is_encoder else blueprint.generator,
        origin=origin,
        step=position["step"],
        tokens=position["tokens"],
        purpose=purpose,
        auto_class=auto_class,
        courses=courses,
        settings=settings,
    )
    wanted = ("/auc", "/recall") if is_encoder else ("/accuracy", "/mlm", "/slm")
    figures = position["evaluation"].items() if share == 1 else ()
    rows = [f"| {name} | {value:.3f} |\n" for name, value in figures if name.endswith(wanted) and value is not None]
    return card + ("\n| Latest held-out figure | Value |\n|---|---|\n" + "".join(rows) if rows else "")
