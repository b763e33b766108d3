"""Does continuing an encoder on unlabelled text help a task that `finetune` then learns with its defaults?

    python benchmarks/continuing.py --out runs/hwu64 --model sentence-transformers/all-MiniLM-L6-v2 \
        --corpus hwu64/unlabelled.txt --train hwu64/train_5.csv --test hwu64/test.csv

An arm is `untouched`, `default` for what --init-from does by itself, or changes to that: courses=rtd,std,itd+lr=3e-4.
Each arm is pretrained once, and fine-tuned with every seed. Give each model and task its own --out.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any

from experiments import Job, finished, parser_for, print_table, results_of, spread

import multicourse

UNTOUCHED, DEFAULT = "untouched", "default"


def settings_of(arm: str, options: argparse.Namespace) -> multicourse.PretrainSettings:
    changes: dict[str, Any] = dict(change.split("=", 1) for change in arm.split("+") if change != DEFAULT)
    return multicourse.PretrainSettings(
        init_from=options.model, corpus=options.corpus, out=options.out / arm, **changes
    )


def pretrain(arm: str, options: argparse.Namespace) -> list[str]:
    """Its cells of the table."""
    started, summary = process_time(), finished(multicourse.pretrain_encoder(settings_of(arm, options)))
    return [f"{summary['steps']:,}", f"{process_time() - started:.0f}", f"{summary['comparison']['share']:g}"]


def finetune(model: str | Path, seed: int, options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as run:
        files = {"train": options.train, "test": options.test}
        settings = multicourse.FinetuneSettings(model=str(model), seed=seed, out=run, **files)
        summary = finished(multicourse.finetune_model(settings))
    return summary["test"]["metrics"][summary["metric"]]


def main() -> None:
    parser = parser_for(__doc__)
    for name in ("--corpus", "--train", "--test"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--arms", nargs="+", default=[UNTOUCHED, DEFAULT])
    options = parser.parse_args()

    jobs: dict[str, Any] = {}
    for arm in options.arms:
        model, after = (options.model, None) if arm == UNTOUCHED else (options.out / arm, arm)
        jobs |= {arm: Job(partial(pretrain, arm, options))} if after else {}
        jobs |= {f"{arm}_{seed}": Job(partial(finetune, model, seed, options), after) for seed in options.seeds}
    results = results_of(jobs, options)

    rows = [
        [arm, *results.get(arm, [""] * 3), spread(results[f"{arm}_{seed}"] for seed in options.seeds)]
        for arm in options.arms
    ]
    print_table(["Arm", "Steps", "CPU seconds", "Share exported", "Test score"], rows)


if __name__ == "__main__":
    main()
