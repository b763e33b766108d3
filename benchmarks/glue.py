"""GLUE's small tasks with the defaults of `finetune`, and the uniform soup of each task's seeds.

python benchmarks/glue.py GLUE_FOLDER --model distilbert/distilbert-base-uncased --seeds 0 1 2 3 4 --out runs/glue
"""

import argparse
import shutil
from functools import partial
from itertools import product
from pathlib import Path

from experiments import Job, finished, median_and_range, parser_for, print_table, results_of

import multicourse

Scores = dict[str, float]


def finetune(task: str, seed: int, options: argparse.Namespace) -> Scores:
    """As one run of `finetune --seeds`, so that several can run at a time."""
    run = {"model": options.model, "task": task, "data": options.glue, "out": options.out / task / f"seed-{seed}"}
    summary = finished(multicourse.finetune_model(multicourse.FinetuneSettings.load(**run, seed=seed, head_seed=0)))
    shutil.rmtree(run["out"] / "checkpoints", ignore_errors=True)
    return summary["metrics"]


def soup(task: str, options: argparse.Namespace) -> Scores:
    members, out = [options.out / task / f"seed-{seed}" for seed in options.seeds], options.out / task / "soup"
    multicourse.make_soup(multicourse.SoupSettings.load(models=members, out=out, overwrite=True))
    return multicourse.evaluate_model(multicourse.EvaluateSettings.load(model=out, task=task, data=options.glue))[
        "metrics"
    ]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("glue", type=Path)
    parser.add_argument("--tasks", nargs="+", default=["stsb", "rte", "cola", "mrpc"])
    options = parser.parse_args()

    runs = product(options.tasks, options.seeds)
    seeds = results_of({f"{task}_{seed}": Job(partial(finetune, task, seed, options)) for task, seed in runs}, options)
    of_seeds = "_".join(map(str, options.seeds))
    soups = results_of(
        {f"{task}_soup_{of_seeds}": Job(partial(soup, task, options)) for task in options.tasks}, options
    )
    rows = []
    for task in options.tasks:
        for metric, score in soups[f"{task}_soup_{of_seeds}"].items():
            each = [100 * seeds[f"{task}_{seed}"][metric] for seed in options.seeds]
            rows.append([task, metric, median_and_range(each, ".1f"), f"{100 * score:.1f}"])
    print_table(["Task", "Metric", "The seeds: median (range)", "Their soup"], rows)


if __name__ == "__main__":
    main()
