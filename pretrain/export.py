"""From a checkpoint to Hugging Face folders with model cards. They are reloaded and compared before they count."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModel, AutoModelForMaskedLM

from multicourse.console import say
from multicourse.courses.neighbours import NeighbourSmoothing
from multicourse.courses.sequences import Sequences
from multicourse.errors import InputError, MulticourseError, first_line
from multicourse.io.atomic import new_folder
from multicourse.io.ledger import is_scratch, recording
from multicourse.models.folder import quiet_transformers
from multicourse.models.loading import load_model
from multicourse.models.packed import longest_input
from multicourse.models.tokenization import load_tokenizer, tokenizer_fingerprint
from multicourse.pretrain.guard import load_blend, load_start
from multicourse.pretrain.model.blueprint import Blueprint
from multicourse.pretrain.model.heads import DetectionHeads
from multicourse.pretrain.model.networks import Networks
from multicourse.runs.folder import RunFolder, checkpoint_at, is_run, open_ledger, stage_of, written_files
from multicourse.train.engine import load_weights
from multicourse.train.hardware import local_device

PARTS = ENCODER, GENERATOR = "encoder", "generator"
TOLERANCE = 1e-3  # of the largest output


def export_step(location: str, asked: int | None, target: str | None, overwrite: bool) -> dict[str, Any]:
    """Write the encoder and the generator of any checkpoint of a run, finished or not."""
    folder, asked = pretraining_run(location, asked)
    run, step = folder.path, folder.sound_step(asked)

    out = Path(target).expanduser() if target else run / "exports" / f"step-{step}"
    _require_writable(out, overwrite)
    out.mkdir(parents=True, exist_ok=True)
    open_ledger(out)
    with recording(out):
        export_models(run, step, out)
    say(f"Exported step {step} to {out}")
    return {"step": step, "out": str(out)}


def _require_writable(out: Path, overwrite: bool) -> None:
    if out.is_file() or is_run(out):
        raise InputError(f"--out {out} is a file or a run. Choose a folder of its own.")
    ours = {file.relative_to(out).parts[0] for file in written_files(out) if not is_scratch(file)}
    if not ours.issubset(PARTS):
        raise InputError(f"--out {out} holds the result of another command. Choose a folder of its own.")
    for part in (part for part in PARTS if (out / part).exists()):
        if part not in ours:
            raise InputError(f"{out / part} exists, and is not an export of ours. Choose another --out.")
        if not overwrite:
            raise InputError(f"{out / part} exists. Choose another --out, or pass --overwrite.")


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
    local_device()  # saving a model imports DeepSpeed, which warns unless it has been told the device
    blueprint, checkpoints = Blueprint.load(run), RunFolder(run).checkpoints
    networks = Networks(blueprint).eval()
    if share == 1:
        load_weights(networks, checkpoints.weights(step))
    else:
        load_blend(networks, load_start(run), checkpoints.weights(step), share)
    encoder = AutoModel.from_config(copy.deepcopy(blueprint.encoder), dtype=torch.float32)
    encoder.load_state_dict(networks.encoder_state())
    tokenizer = blueprint.tokenizer
    if not (blueprint.pooling and tokenizer.model_max_length < longest_input(blueprint.encoder)):
        tokenizer.model_max_length = longest_input(blueprint.encoder)  # a sentence encoder may cut its texts sooner
    record, models = RunFolder(run).record(), {ENCODER: encoder}
    if not _smooths_sentences(record):  # which leaves no trained head to go with it
        models[GENERATOR] = networks.generator

    try:
        with quiet_transformers(), ExitStack() as stack:
            folders = {part: stack.enter_context(new_folder(out / part)) for part in models}
            for part, folder in folders.items():
                models[part].save_pretrained(folder)
                tokenizer.save_pretrained(folder)
                card = model_card(part, blueprint, record, checkpoints.position(step), share)
                (folder / "README.md").write_text(card, encoding="utf-8")
            if blueprint.findings:
                networks.heads.save(folders[ENCODER])
            if blueprint.pooling:
                blueprint.pooling.write(folders[ENCODER])
            _compare_with_reloaded(networks, folders[ENCODER], folders.get(GENERATOR))
    except (OSError, SafetensorError) as error:
        raise MulticourseError(f"Cannot write the export: {first_line(error)}. The checkpoint is safe.") from error


def _smooths_sentences(record: Mapping[str, Any]) -> bool:
    return NeighbourSmoothing.name in map(str.lower, record["settings"]["courses"])


def _compare_with_reloaded(networks: Networks, encoder_folder: Path, generator_folder: Path | None) -> None:
    """Stock transformers on the written files must agree with the networks as they ran in training."""
    blueprint, tokenizer = networks.blueprint, networks.blueprint.tokenizer
    length = min(24, longest_input(blueprint.encoder), longest_input(blueprint.generator))
    ids = torch.randint(len(tokenizer), (2, length), generator=torch.Generator().manual_seed(0))
    ids[(ids == tokenizer.pad_token_id) | (ids == 1)] = tokenizer.mask_token_id  # MPNet takes 1 for padding
    text = Sequences(ids, torch.ones_like(ids))
    everywhere = torch.arange(ids.numel())

    encoder, encoder_gaps = load_model(AutoModel, str(encoder_folder))
    heads = DetectionHeads.load(encoder_folder) if blueprint.findings else networks.heads
    states, reloaded_states = networks.encode(text), encoder(input_ids=ids).last_hidden_state
    checks = {
        "list of weights": not encoder_gaps,
        "tokenizer": tokenizer_fingerprint(load_tokenizer(str(encoder_folder))) == tokenizer_fingerprint(tokenizer),
        "encoder": _agree(states, reloaded_states),
        **{
            f"{course} head": _agree(networks.heads.head_for(course)(states), heads.head_for(course)(reloaded_states))
            for course in blueprint.findings
        },
    }
    if generator_folder:
        generator, gaps = load_model(AutoModelForMaskedLM, str(generator_folder))
        logits = generator(input_ids=ids).logits.flatten(0, 1)
        checks["generator"] = not gaps and _agree(networks.predict(text, everywhere), logits)
    if failed := [name for name, passed in checks.items() if not passed]:
        raise MulticourseError(f"The exported {failed[0]} differs once reloaded, so nothing was exported.")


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


def model_card(
    part: str, blueprint: Blueprint, record: Mapping[str, Any], position: Mapping[str, Any], share: float = 1
) -> str:
    auto_class, purpose = DESCRIPTIONS[part]
    if _smooths_sentences(record):
        purpose = "It learned to give each text a vector nearer to those of its neighbours in the corpus."
    elif not blueprint.findings:
        purpose = "It learned masked language modelling. generator/ is encoder/ with the head for that."
    if share < 1:
        purpose += (
            f" As trained it failed the comparison with its start, so these weights keep {share:.0%} of the change."
        )
    is_encoder, settings = part == "encoder", record["settings"]
    origin = "from trained weights" if blueprint.inherited else "from scratch"
    if parent := record.get("parent"):
        origin = f"from step {parent['step']:,} of the run `{parent['name'].replace('`', '')}`"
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
