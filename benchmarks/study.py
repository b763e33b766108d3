"""Do the courses pay at a real size? Four objectives share one GPU equally, and are scored beside BERT-tiny.

    python benchmarks/study.py packed --pack DATA      # once, with a network
    python benchmarks/study.py packed --out runs/study  # again and again, until its status is 0

Packing writes two archives of under 50 MB each, and the study needs nothing else. Each call stops within ten minutes,
and writes the table so far to results.md in --out. The encoders are trained side by side, and then scored on GLUE and
on the tasks of suite.py. A soup of the three courses' ingredients comes last.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import suite
from experiments import BERT_TINY, Job, bare_parser, finished, print_table, results_of

import multicourse

BASELINE, SOUP, SOUPS_PARENT = "bert-tiny", "soup", "three"
ARMS: dict[str, dict[str, Any]] = {
    "three": {"courses": "rtd,std,itd"},
    "mlm": {"courses": "mlm", "mask_rate": 0.3},
    "rtd": {"courses": "rtd"},
    "five": {"courses": "rtd,std,itd,re-rtd,re-std"},
}
# What the time would choose on an H100. It is stated, so that the arms differ in their courses alone.
SHAPE = {"layers": 8, "width": 384, "seq_len": 128, "batch_size": 256, "sharing": "disentangled"}
TRAINING = {"weight_decay": 0.2, "embedding_lr_scale": 0.4, "log_every": 50, "eval_sequences": 512}
VOCABULARY, MOST_BYTES = 16384, 50e6
GLUE = {
    "mnli": ("MNLI", "accuracy"),
    "sst2": ("SST-2", "accuracy"),
    "qnli": ("QNLI", "accuracy"),
    "qqp": ("QQP", "accuracy"),
    "cola": ("CoLA", "mcc"),
    "stsb": ("STS-B", "spearman"),
    "mrpc": ("MRPC", "accuracy"),
    "rte": ("RTE", "accuracy"),
}
TASKS = [*(f"glue-{name}" for name in GLUE), *suite.TASKS]
# The form that only shows that all runs.
SMALL_SHAPE = {"layers": 2, "width": 32, "seq_len": 32, "batch_size": 8, "eval_sequences": 8}
SMALL_CORPUS, SMALL_LINES = {"vocab_size": 1024, "max_tokens": 100_000}, 60


def pack(options: argparse.Namespace) -> None:
    from transformers import AutoModelForMaskedLM  # BLiMP reads its head

    from multicourse.models.tokenization import load_tokenizer

    with tempfile.TemporaryDirectory() as scratch:
        tokens, tasks = Path(scratch, "tokens"), Path(scratch, "tasks")
        recipe = SMALL_CORPUS if options.small else {"vocab_size": VOCABULARY}
        multicourse.prepare_corpus(
            multicourse.PrepareSettings.load(corpus=options.pack / "corpus", out=tokens, **recipe)
        )
        suite.write_suite(options.pack, tasks / "suite")
        for title, _ in GLUE.values():
            shutil.copytree(
                options.pack / "glue" / title, tasks / "glue" / title, ignore=shutil.ignore_patterns("test*")
            )
        if options.small:
            _shorten(tasks)
        AutoModelForMaskedLM.from_pretrained(options.baseline).save_pretrained(tasks / BASELINE)
        load_tokenizer(options.baseline).save_pretrained(tasks / BASELINE)
        for folder in (tokens, tasks):
            archive = Path(shutil.make_archive(str(options.packed / folder.name), "xztar", folder))
            print(f"{archive}: {archive.stat().st_size / 1e6:.1f} MB")
            if archive.stat().st_size > MOST_BYTES:
                sys.exit(f"That is over {MOST_BYTES / 1e6:.0f} MB. Pack less text.")


def _shorten(tasks: Path) -> None:
    """Keeps each file's first line, which may be a header, and lines from all over the rest."""
    for file in (path for path in tasks.rglob("*") if path.is_file()):
        mark = "\n\n" if file.parent.name == "bc5cdr" else "\n"
        first, *rest = file.read_text(encoding="utf-8").split(mark)
        if file.suffix == ".csv":  # a few intents, so that each keeps several rows
            rest = sorted(filter(None, rest), key=lambda line: line.rpartition(",")[2])[:SMALL_LINES]
        kept = rest[:: max(len(rest) // SMALL_LINES, 1)]
        file.write_text(mark.join([first, *kept]), encoding="utf-8")


def unpack(options: argparse.Namespace) -> None:
    """The archives may arrive one at a time, and need not stay."""
    missing = []
    for name in ("tokens", "tasks"):
        folder, archive = options.out / name, options.packed / f"{name}.tar.xz"
        if not folder.is_dir() and archive.is_file():
            with tarfile.open(archive) as packed:
                packed.extractall(unfinished := folder.with_suffix(".partial"), filter="data")
            unfinished.rename(folder)
        missing += [] if folder.is_dir() else [str(archive)]
    if missing:
        sys.exit(f"The study needs {' and '.join(missing)}. Make them with --pack.")


def minutes_left(options: argparse.Namespace) -> float:
    return max((options.deadline - time.time()) / 60, 1e-9)


def pretrain(arm: str, options: argparse.Namespace) -> dict[str, Any]:
    import torch

    values = SHAPE | TRAINING | ARMS[arm] | (SMALL_SHAPE if options.small else {}) | {"train_minutes": options.minutes}
    values |= {"corpus": options.out / "tokens", "out": options.out / arm, "compile": torch.cuda.is_available()}
    settings = multicourse.PretrainSettings.load(**values, seed=options.seed, max_minutes=minutes_left(options))
    summary = finished(multicourse.pretrain_encoder(settings))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return {name: summary[name] for name in ("steps", "tokens", "seconds", "precision", "eval")} | {"device": device}


def make_soup(options: argparse.Namespace) -> dict[str, Any]:
    """Uncompiled, since each ingredient has other losses and too few steps to repay it."""
    out, only = options.out / "ingredients", ["re-rtd", "re-std"] if options.small else []
    steps = max(_result(SOUPS_PARENT, options).get("steps", 0) // 50, 1)
    branches = {"from_": options.out / SOUPS_PARENT, "only": only, "steps": steps, "compile": False, "out": out}
    finished(
        multicourse.train_ingredients(
            multicourse.IngredientsSettings.load(**branches, max_minutes=minutes_left(options))
        )
    )
    multicourse.make_soup(multicourse.SoupSettings.load(models=out, out=options.out / SOUP))
    return {}


def score(encoder: str, task: str, options: argparse.Namespace) -> dict[str, Any]:
    tasks, run = options.out / "tasks", options.out / "scoring" / f"{encoder}_{task}"
    model = str(tasks / BASELINE if encoder == BASELINE else options.out / encoder)
    settings: dict[str, Any] = {"seed": options.seed, "max_minutes": minutes_left(options)}
    settings |= {"steps": 2} if options.small else {}
    if task in suite.TASKS:
        return {"score": suite.scores(model, tasks / "suite" / task, run, **settings)["report"]}
    name = task.removeprefix("glue-")
    return {"score": suite.finetuned(model, run, task=name, data=tasks / "glue", **settings)["metrics"][GLUE[name][1]]}


def attempt(work: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    """A collapse is a result too, and must not hold up the other arms. Delete a job's file in results/ to try again."""
    try:
        return work(*arguments)
    except multicourse.MulticourseError as error:
        return {"error": str(error)}


def phases(options: argparse.Namespace) -> Iterator[tuple[dict[str, Job], int]]:
    """Jobs, and how many of them run at a time."""

    def scoring(*encoders: str) -> tuple[dict[str, Job], int]:
        made = [encoder for encoder in encoders if "error" not in _result(encoder, options)]
        pairs = ((encoder, task) for task in options.tasks for encoder in made)
        return {"_".join(pair): Job(partial(attempt, score, *pair, options)) for pair in pairs}, options.jobs

    # The card takes turns among the arms, and works for one while another compiles, evaluates or saves.
    yield {arm: Job(partial(attempt, pretrain, arm, options)) for arm in options.arms}, len(options.arms)
    yield scoring(*options.arms, BASELINE)
    if SOUPS_PARENT in options.arms:
        yield {SOUP: Job(partial(attempt, make_soup, options))}, 1
        yield scoring(SOUP)


def write_results(options: argparse.Namespace) -> None:
    groups = [
        {f"glue-{name}": f"{title}{'*' * _is_subset(name, options)}" for name, (title, _) in GLUE.items()},
        {name: task.title for name, task in suite.TASKS.items()},
    ]
    with (options.out / "results.md").open("w") as file, redirect_stdout(file):
        for titles in groups:
            rows = []
            for encoder in (BASELINE, *ARMS, SOUP):
                scores = [_result(f"{encoder}_{task}", options).get("score", math.nan) for task in titles]
                tokens = _result(encoder, options).get("tokens")
                cells = [
                    "" if math.isnan(each) else f"{100 * each:.1f}" for each in [*scores, statistics.fmean(scores)]
                ]
                rows.append([encoder, f"{tokens / 1e6:,.1f}M" if tokens else "", *cells])
            print_table(["Encoder", "Tokens read", *titles.values(), "Mean"], rows)
        print("GLUE is scored on its dev sets, which also choose the checkpoint. * marks a subset of a training set.")
        for path in sorted((options.out / "results").glob("*.json")):
            if error := _result(path.stem, options).get("error"):
                print(f"\n{path.stem} failed: {error}")
    print((options.out / "results.md").read_text())


def _is_subset(task: str, options: argparse.Namespace) -> bool:
    from multicourse.config.settings import packaged_files, read_mapping

    whole = read_mapping(packaged_files("multicourse.configs.tasks", ".yaml")[task])["sizes"]["train"]
    return (options.out / "tasks/glue" / GLUE[task][0] / "train.tsv").read_bytes().count(b"\n") < 0.99 * whole


def _result(name: str, options: argparse.Namespace) -> Mapping[str, Any]:
    path = options.out / "results" / f"{name}.json"
    return json.loads(path.read_text())["result"] if path.exists() else {}


def main() -> None:
    parser = bare_parser(__doc__)
    parser.add_argument("packed", type=Path, help="the folder of the two archives")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--pack", type=Path, metavar="DATA", help="write the archives from this folder of data")
    action.add_argument("--out", type=Path, help="keeps the study's work, so that the command resumes")
    parser.add_argument("--baseline", default=BERT_TINY, help="the encoder to pack beside the tasks")
    parser.add_argument("--minutes", type=float, help="of pretraining, which the arms share; without it, 10")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=math.ceil(0.75 * (os.cpu_count() or 1)), help="scoring at a time")
    parser.add_argument("--max-minutes", type=float, default=8.5, help="then it saves and stops")
    parser.add_argument("--small", action="store_true", help="only show that all runs: toy sizes, also in --pack")
    options = parser.parse_args()
    if options.pack:
        pack(options)
        return

    os.environ["HF_HUB_OFFLINE"] = "1"
    options.minutes = options.minutes or (0.02 if options.small else 10)
    options.deadline = time.time() + 60 * options.max_minutes
    unpack(options)
    asked, saved = repr((options.minutes, options.seed, options.small)), options.out / "study.txt"
    if saved.exists() and saved.read_text() != asked:
        sys.exit(f"{options.out} holds a study with another --minutes, --seed or --small. Choose another --out.")
    saved.write_text(asked)
    try:
        for jobs, at_once in phases(options):
            left = (options.deadline - time.time()) / 60
            results_of(jobs, argparse.Namespace(out=options.out, jobs=at_once, max_minutes=left))
    finally:
        write_results(options)


if __name__ == "__main__":
    main()
