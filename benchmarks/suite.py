"""Eight tasks that are quick to fine-tune. Each has rows to train on, rows to tune the rate on, and rows to report."""

import argparse
import json
import random
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from experiments import Job, finished

import multicourse

# Each task's name in a table, and its metric.
TASKS = {
    "sst2": ("SST-2", "accuracy"),
    "cola": ("CoLA", "mcc"),
    "mrpc": ("MRPC", "accuracy"),
    "stsb": ("STS-B", "spearman"),
    "qnli": ("QNLI", "accuracy"),
    "clinc": ("CLINC150", "accuracy"),
    "tense": ("Tense", "accuracy"),
    "shift": ("Bigram shift", "accuracy"),
}
MOST_TO_TRAIN, MOST_HELD_OUT, SHOTS = 4000, 2000, 10
STEPS, BATCH, LENGTH, NEVER = 250, 32, 96, 10**9

Row = tuple[Sequence[str], Any]  # the texts, and the label


def add_options(parser: argparse.ArgumentParser, tasks: Sequence[str]) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3], help="to tune fine-tuning over")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=tasks)
    parser.add_argument("--part", choices=["tune", "report"], default="report", help="of each dev set, to print")


def tuning_name(options: argparse.Namespace) -> str:
    """Part of a scoring job's name, so that a kept result serves only the same rates and seeds."""
    return "_".join(",".join(map(str, values)) for values in (options.rates, options.seeds))


def scoring_job(model: str | Path, task: str, after: str | None, options: argparse.Namespace) -> Job:
    return Job(partial(tuned_scores, str(model), options.out / "suite" / task, options.rates, options.seeds), after)


def write_suite(data: Path, folder: Path) -> dict[str, list[int]]:
    """The held-out rows are split in halves. Returns the sizes of the parts."""
    sizes = {}
    for task in TASKS:
        train, held_out = (random.Random(0).sample(rows, len(rows)) for rows in _rows(task, data))
        held_out = held_out[:MOST_HELD_OUT]
        parts = {"train": train[:MOST_TO_TRAIN], "tune": held_out[::2], "report": held_out[1::2]}
        (folder / task).mkdir(parents=True, exist_ok=True)
        for part, rows in parts.items():
            names = ["text"] if len(rows[0][0]) == 1 else ["sentence1", "sentence2"]
            lines = (json.dumps(dict(zip(names, texts, strict=True)) | {"label": label}) for texts, label in rows)
            (folder / task / f"{part}.jsonl").write_text("\n".join(lines) + "\n")
        sizes[task] = list(map(len, parts.values()))
    return sizes


def tuned_scores(model: str, folder: Path, rates: Sequence[float], seeds: Sequence[int]) -> dict[str, Any]:
    """The first seed chooses the rate. Returns that, and each seed's scores."""
    trials = {rate: _fine_tune(model, folder, rate, seeds[0]) for rate in rates}
    best = max(rates, key=lambda rate: trials[rate]["tune"])
    runs = [trials[best], *(_fine_tune(model, folder, best, seed) for seed in seeds[1:])]
    return {"rate": best} | {part: [run[part] for run in runs] for part in ("tune", "report")}


def _fine_tune(model: str, folder: Path, rate: float, seed: int) -> dict[str, float]:
    """The last step's scores, so that no checkpoint is chosen."""
    metric, kind = TASKS[folder.name][1], "regression" if folder.name == "stsb" else "classification"
    files = {"train": folder / "train.jsonl", "dev": folder / "tune.jsonl", "kind": kind, "metric": metric}
    recipe = {"steps": STEPS, "batch_size": BATCH, "seq_len": LENGTH, "eval_every": NEVER, "lr": [rate], "seed": seed}
    with tempfile.TemporaryDirectory() as run:
        settings = multicourse.FinetuneSettings.load(model=model, recipe="plain", **files, **recipe, out=run)
        tuned = multicourse.finetune_model(settings)
        reported = multicourse.evaluate_model(multicourse.EvaluateSettings(model=run, data=f"{folder}/report.jsonl"))
    return {"tune": finished(tuned)["metrics"][metric], "report": reported["metrics"][metric]}


def _rows(task: str, data: Path) -> tuple[list[Row], list[Row]]:
    from multicourse.analysis.building import built_tasks
    from multicourse.analysis.tasks import TRAIN, read_task
    from multicourse.finetune.data.training_data import read_training_data

    if task == "clinc":
        splits, counts = json.loads((data / "clinc150" / "data_full.json").read_text()), dict[str, int]()
        few: list[Row] = []
        for text, intent in random.Random(0).sample(splits["train"], len(splits["train"])):
            counts[intent] = counts.get(intent, 0) + 1
            few += [([text], intent)] * (counts[intent] <= SHOTS)
        return few, [([text], intent) for text, intent in splits["val"]]
    if task in ("tense", "shift"):
        # Sentences that the encoders may have read, unshifted, in pretraining: few of them, in so short a run.
        options = multicourse.ProbeSettings.load(model="unused", corpus=data / "corpus" / "books", rows=12_000)
        if task == "tense":
            rows = read_task(task, data / "probing" / "past_present.txt", options).rows
        else:
            rows = built_tasks(options, ["bigram_shift"])[0].rows
        train, held_out = ([row for row in rows if (row.part == TRAIN) == wanted] for wanted in (True, False))
        return [([row.sentence], row.label) for row in train], [([row.sentence], row.label) for row in held_out]
    read = read_training_data(multicourse.FinetuneSettings.load(model="unused", task=task, data=data / "glue"), task)
    return [(row.texts, row.target) for row in read.train], [(row.texts, row.target) for row in read.dev["dev"]]
