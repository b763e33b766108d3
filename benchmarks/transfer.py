"""Does a stage between pretraining and fine-tuning help? Plain fine-tuning beside MT-DNN, MAML, FOMAML and Reptile.

    python benchmarks/transfer.py GLUE --out runs/transfer

Every stage draws its source tasks evenly, and gets the same number of batches to learn from. Its encoder is then
fine-tuned on CoLA, MRPC, STS-B and RTE. Each score is that of the last step, so the dev sets choose nothing.
"""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

from experiments import Job, finished, parser_for, print_table, results_of, spread

import multicourse

TARGETS = {"cola": "CoLA", "mrpc": "MRPC", "stsb": "STS-B", "rte": "RTE"}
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


def fine_tune(stage: str, task: str, seed: int, options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as run:
        settings = multicourse.FinetuneSettings.load(
            model=options.model if stage == PLAIN else options.out / f"{stage}-{seed}",
            task=task,
            data=options.glue,
            head="new",
            recipe="plain",
            epochs=options.epochs,
            eval_every=NEVER,
            precision=options.precision,
            seed=seed,
            out=run,
        )
        summary = finished(multicourse.finetune_model(settings))
    return summary["metrics"][summary["metric"]]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("glue", type=Path, help="the folder that holds CoLA/, SST-2/ and the others")
    parser.add_argument("--batches", type=int, default=2400, help="of 32 examples, for each stage to learn from")
    parser.add_argument("--lr", type=float, default=1e-3, help="the stages' outer rate")
    parser.add_argument("--inner-lr", type=float, default=1e-2)
    parser.add_argument("--epochs", type=float, default=4, help="of fine-tuning")
    parser.add_argument("--sources", nargs="+", default=["sst2", "qqp", "mnli", "qnli"], help="the stages' tasks")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    options = parser.parse_args()

    arms, jobs = [PLAIN, *options.stages], dict[str, Job]()
    for stage, seed in product(arms, options.seeds):
        after = None if stage == PLAIN else f"{stage}-{seed}"
        if after:
            jobs[after] = Job(partial(train_stage, stage, seed, options))
        for task in TARGETS:
            jobs[f"{stage}-{task}-{seed}"] = Job(partial(fine_tune, stage, task, seed, options), after)
    results = results_of(jobs, options)

    def cells(stage: str) -> list[str]:
        columns = [[results[f"{stage}-{task}-{seed}"] for seed in options.seeds] for task in TARGETS]
        return [*map(spread, columns), spread(map(fmean, zip(*columns, strict=True)))]

    rows = ([STAGES.get(stage, "Plain fine-tuning"), *cells(stage)] for stage in arms)
    print_table(["", *TARGETS.values(), "Mean"], rows)


if __name__ == "__main__":
    main()
