"""Does continuing an encoder on unlabelled text help the tasks that `finetune` then learns with its defaults?

    python benchmarks/continuing.py --out runs/hwu64 --model sentence-transformers/all-MiniLM-L6-v2 \
        --corpus hwu64/unlabelled.txt --task hwu64/train_5.csv hwu64/test.csv

An arm is `untouched`, `default` for what --init-from does by itself, or changes to that: courses=rtd,std,itd+lr=3e-4.
The change `student` makes the model its --teacher.
Each arm is pretrained once, and fine-tuned on each task with every seed. Give each model and corpus its own --out.
"""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from time import process_time
from typing import Any, NamedTuple

from experiments import Job, finished, parser_for, print_table, results_of, spread

import multicourse

UNTOUCHED, DEFAULT, STUDENT = "untouched", "default", "student"


class Task(NamedTuple):
    train: Path
    test: Path

    @property
    def name(self) -> str:
        return f"{self.train.parent.name}-{self.train.stem}-{self.test.stem}"


def pretrain(arm: str, options: argparse.Namespace) -> list[str]:
    """Its cells of the table."""
    words = (f"teacher={options.model}" if word == STUDENT else word for word in arm.split("+") if word != DEFAULT)
    changes: dict[str, Any] = dict(word.split("=", 1) for word in words)
    settings = multicourse.PretrainSettings(init_from=options.model, corpus=options.corpus, out=options.out / arm)
    started, summary = process_time(), finished(multicourse.pretrain_encoder(settings.replace(**changes)))
    return [f"{summary['steps']:,}", f"{process_time() - started:.0f}", f"{summary['comparison']['share']:g}"]


def finetune(model: str | Path, task: Task, seed: int) -> float:
    with tempfile.TemporaryDirectory() as run:
        settings = multicourse.FinetuneSettings(model=str(model), seed=seed, out=run, **task._asdict())
        summary = finished(multicourse.finetune_model(settings))
    return summary["test"]["metrics"][summary["metric"]]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--corpus", type=Path, required=True)
    parser.add_argument("--task", type=Path, nargs=2, action="append", required=True, metavar=("TRAIN", "TEST"))
    parser.add_argument("--arms", nargs="+", default=[UNTOUCHED, DEFAULT])
    options = parser.parse_args()

    tasks, jobs = [Task(*files) for files in options.task], dict[str, Job]()
    for arm in options.arms:
        model, after = (options.model, None) if arm == UNTOUCHED else (options.out / arm, arm)
        jobs |= {arm: Job(partial(pretrain, arm, options))} if after else {}
        for task, seed in product(tasks, options.seeds):
            jobs[f"{arm}_{task.name}_{seed}"] = Job(partial(finetune, model, task, seed), after)
    results = results_of(jobs, options)

    def scores(arm: str) -> list[str]:
        return [spread(results[f"{arm}_{task.name}_{seed}"] for seed in options.seeds) for task in tasks]

    rows = [[arm, *results.get(arm, [""] * 3), *scores(arm)] for arm in options.arms]
    print_table(["Arm", "Steps", "CPU seconds", "Share exported", *(task.name for task in tasks)], rows)


if __name__ == "__main__":
    main()
