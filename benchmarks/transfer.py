"""Does a stage between pretraining and fine-tuning help? Plain fine-tuning beside MT-DNN, MAML, FOMAML and Reptile.

    python benchmarks/transfer.py GLUE --scitail SCITAIL --out runs/transfer

Every stage draws its source tasks evenly, and gets the same number of batches to learn from. The first table
then fine-tunes on CoLA, MRPC, STS-B and RTE. The second, with --scitail, adapts to SciTail and SNLI from few rows.
Each score is that of the last step, so the dev sets that are reported choose nothing.
"""

import argparse
import shutil
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments import Job, finished, parser_for, print_table, results_of, spread

import multicourse

TARGETS = {"cola": "CoLA", "mrpc": "MRPC", "stsb": "STS-B", "rte": "RTE"}
ADAPTED = {"scitail": "SciTail", "snli": "SNLI"}
ROWS = (23, 235, None)
PLAIN = "plain"
STAGES = {"mt-dnn": "MT-DNN", "maml": "MAML", "fomaml": "FOMAML", "reptile": "Reptile"}
TASKS_PER_STEP, INNER_STEPS, NEVER = 4, 3, 10**9


def train_stage(stage: str, seed: int, options: argparse.Namespace) -> float:
    """Returns the mean score on samples of the source tasks' dev sets."""
    shared = {"model": options.model, "tasks": options.sources, "data": options.glue, "sampling": "uniform"}
    shared |= {"seq_len": 80, "precision": options.precision, "dev_rows": 500, "eval_every": NEVER, "seed": seed}
    shared["out"] = options.out / f"{stage}-{seed}"
    if stage == "mt-dnn":
        settings = multicourse.MultitaskSettings.load("mt-dnn", **shared, steps=options.batches, lr=options.lr)
        return finished(multicourse.train_multitask(settings))["mean"]
    shape = {"tasks_per_step": TASKS_PER_STEP, "inner_steps": INNER_STEPS, "inner_lr": options.inner_lr}
    steps = max(options.batches // (TASKS_PER_STEP * INNER_STEPS), 1)
    meta = multicourse.MetaSettings.load("dou", **shared, **shape, algorithm=stage, steps=steps, lr=options.lr)
    return finished(multicourse.train_meta(meta))["mean"]


def fine_tune(stage: str, head: str, task: str, rows: int | None, seed: int, options: argparse.Namespace) -> float:
    from multicourse.finetune.data.training_data import read_training_data
    from multicourse.finetune.recipe import MOST_EPOCHS

    out = options.out / name_of(stage, head, task, rows, seed)
    settings = multicourse.FinetuneSettings.load(
        model=options.model if stage == PLAIN else options.out / f"{stage}-{seed}",
        task=task,
        data=options.scitail if task == "scitail" else options.glue,
        head=head,
        recipe="plain",
        epochs=options.epochs,
        eval_every=NEVER,
        precision=options.precision,
        seed=seed,
        out=out,
    )
    if task in ADAPTED:
        available = len(read_training_data(settings, task).train)
        used = min(rows or available, available)
        epochs = min(max(options.examples / used, 1), MOST_EPOCHS)
        settings = settings.replace(fraction=used / available if rows else None, epochs=epochs)
    summary = finished(multicourse.finetune_model(settings))
    shutil.rmtree(out)
    return summary["metrics"][summary["metric"]]


def name_of(*parts: Any) -> str:
    return "-".join("all" if part is None else str(part) for part in parts)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("glue", type=Path, help="the folder that holds CoLA/, SST-2/, ... and SNLI/")
    parser.add_argument("--scitail", type=Path, help="SciTail's folder, for the second table")
    parser.add_argument("--batches", type=int, default=2400, help="of 32 examples, for each stage to learn from")
    parser.add_argument("--lr", type=float, default=1e-3, help="the stages' outer rate")
    parser.add_argument("--inner-lr", type=float, default=1e-2)
    parser.add_argument("--epochs", type=float, default=4, help="of fine-tuning in the first table")
    parser.add_argument("--examples", type=int, default=9600, help="to see in the second table, in 1 to 20 epochs")
    parser.add_argument("--sources", nargs="+", default=["sst2", "qqp", "mnli", "qnli"], help="the stages' tasks")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--fewest-only", action="store_true", help="fine-tune only on SciTail's 23 rows")
    options = parser.parse_args()
    if options.fewest_only and not options.scitail:
        parser.error("--fewest-only needs --scitail")

    arms: list[tuple[str, str]] = [(stage, "new") for stage in (PLAIN, *options.stages)]
    arms_to_adapt = arms + [("mt-dnn", "mnli")] * ("mt-dnn" in options.stages and "mnli" in options.sources)
    targets = {} if options.fewest_only else TARGETS
    cases = list(product(ADAPTED, ROWS))[: 1 if options.fewest_only else None] if options.scitail else []
    trials: list[tuple[str, str, str, int | None]] = [(*arm, task, None) for arm in arms for task in targets]
    trials += [(stage, head, task, size) for stage, head in arms_to_adapt for task, size in cases]
    jobs = {
        name_of(stage, seed): Job(partial(train_stage, stage, seed, options))
        for stage, seed in product(options.stages, options.seeds)
    }
    for (stage, head, task, size), seed in product(trials, options.seeds):
        work = partial(fine_tune, stage, head, task, size, seed, options)
        jobs[name_of(stage, head, task, size, seed)] = Job(work, None if stage == PLAIN else name_of(stage, seed))
    results = results_of(jobs, options)

    def scores(*trial: Any) -> list[float]:
        return [results[name_of(*trial, seed)] for seed in options.seeds]

    def title(stage: str, head: str) -> str:
        return STAGES.get(stage, "Plain fine-tuning") + ", from its MNLI head" * (head == "mnli")

    if targets:
        rows = []
        for arm in arms:
            columns = [scores(*arm, task, None) for task in targets]
            rows.append([title(*arm), *map(spread, columns), spread(map(fmean, zip(*columns, strict=True)))])
        print_table(["", *targets.values(), "Mean"], rows)
    if cases:
        header = [f"{ADAPTED[task]}, {rows or 'all'}" for task, rows in cases]
        print_table(
            ["Rows", *header],
            ([title(*arm), *(spread(scores(*arm, *case)) for case in cases)] for arm in arms_to_adapt),
        )


if __name__ == "__main__":
    main()
