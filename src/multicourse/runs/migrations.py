"""The files of earlier releases' runs, which have no ledger. config/migrations.py reads their settings."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from multicourse.io.ledger import belongs_to

_TOKENIZER = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.txt"),
    *("vocab.json", "merges.txt", "spm.model", "spiece.model", "sentencepiece.bpe.model", "tokenizer.model"),
]
_MODEL = [
    *_TOKENIZER,
    *("config.json", "generation_config.json", "README.md", "task.json", "heads.json", "heads.safetensors"),
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("detection_heads.json", "detection_heads.safetensors", "trained_on.json"),
]
_CHECKPOINT = ["state.json", "model.safetensors", "optimizer.safetensors", "best.safetensors"]
_CORPUS = ["prepared.json", "train.counts", "train.tokens", "train.ends", "held_out.tokens", "held_out.ends"]


def _within(folder: str, patterns: list[str]) -> list[str]:
    return [f"{folder}/{pattern}" for pattern in patterns]


_EXPORT = [*_within("encoder", _MODEL), *_within("generator", _MODEL)]
_RUN = ["run.json", "config.yaml", "summary.json", "metrics.jsonl", "tensorboard/events.out.tfevents.*"]
_RUN += [*_within("checkpoints/*step-????????", _CHECKPOINT), "checkpoints/.step-*.partial"]
_TASK_MODEL = _within("model", _MODEL)
# By command. A pattern that ends in a slash is of folders with a record of their own.
_WRITTEN = {
    "pretrain": [*_EXPORT, *_within("blueprint", [*_TOKENIZER, "blueprint.json", "*/config.json"])],
    "ingredients": ["parent/"],
    "finetune": _TASK_MODEL,
    "multitask": _TASK_MODEL,
    "meta": _TASK_MODEL,
    "fewshot": _TASK_MODEL,
    "probe": [f"scores/*-{'?' * 16}.json", "probes.png"],
    "robust": [
        *_within("first-stage", ["plain/", "fomaml/", "maml/"]),
        *_within("domains/*", ["rates/", "fine-tuned/", "augmented/", "soup/"]),
    ],
    "pipeline": ["report.html", "demo-data/packages.*", "demo-data/kinds.*", f"outdated/*-{'?' * 7}*/"],
}
_ROBUST_STEPS = ("untouched", "plain", "fomaml", "maml", "fine-tuned-[0-9]", "augmented-[0-9]", "vote", "soup")


def unrecorded_command(folder: Path) -> str | None:
    """The command that made a folder at a time when it wrote no run.json."""
    return "soup" if "members" in _read(folder / "soup.json") else None


def is_soup_of(folder: Path, members: list[Path], options: Mapping[str, Any]) -> bool:
    """Whether a soup without a run.json was made with these options, from these runs of its own time."""
    recipe = _read(folder / "soup.json")
    then = [[member["name"], member.get("parent"), 1] for member in recipe["members"]]
    now = [[path.name, *map(_read(path / "run.json").get, ("parent", "format"))] for path in members]
    return then == now and all(recipe[key] == value for key, value in options.items())


def unlisted_entries(folder: Path) -> set[Path]:
    """What a ledger would list for a run, a soup, a corpus or an export that has none."""
    record = _read(folder / "run.json")
    if not {"format", "stage"} <= record.keys():  # another tool's, if any
        record = {}
    if record:
        patterns = [*_RUN, *_WRITTEN.get(str(record.get("stage")), []), *_named_by_the_run(folder, record)]
    elif _read(folder / "soup.json"):
        patterns = ["soup.json", "scores.png", *_MODEL, *_within("generator", _MODEL)]
    elif _read(folder / "prepared.json"):
        patterns = [*_CORPUS, *_TOKENIZER]
    else:
        patterns = _EXPORT if _read(folder / "encoder/detection_heads.json") else []
    members = {folder / name for name in (*record.get("members", []), *record.get("keys", []))}
    found = {path for pattern in patterns for path in folder.glob(pattern)} | members.intersection(folder.glob("*"))
    return {path for path in found if belongs_to(folder, path)}


def _named_by_the_run(folder: Path, record: Mapping[str, Any]) -> list[str]:
    """The files that are named after its dev sets, domains or tasks."""
    data = record.get("data", {}).get("task or data")
    if record.get("stage") == "finetune":
        sets = {"dev", *_read(folder / "summary.json").get("sets", {})}
        return [f"predictions/{name}.jsonl" for name in sets]
    if record.get("stage") == "robust" and data:
        questions = [f"questions/*/{name}.json" for name in data[1]]
        return [*questions, *(f"domains/*/answers/{step}*.json" for step in _ROBUST_STEPS)]
    if record.get("stage") == "probe" and data:
        return [f"tasks/{name}.txt" for name, _ in data]
    return []


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
