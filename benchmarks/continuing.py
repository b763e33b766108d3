"""Does continuing an encoder on a task's own unlabelled text help that task?

    python benchmarks/continuing.py DATA --out runs/continuing --jobs 2 --max-minutes 30

DATA, the tasks and the fine-tuning are those of downstream.py. An arm is `untouched`, `default` for what --init-from
does by itself, or a list of courses under the paper's recipe, with any changes: rtd,clm+lr=3e-4.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import suite
from experiments import Job, finished, parser_for, print_table, results_of, spread

import multicourse

UNTOUCHED, DEFAULT = "untouched", "default"


def settings_of(arm: str, options: argparse.Namespace, **more: Any) -> multicourse.PretrainSettings:
    courses, *changes = arm.split("+")
    values = dict(change.split("=", 1) for change in changes) | (
        {} if courses == DEFAULT else {"recipe": "paper", "courses": courses}
    )
    return multicourse.PretrainSettings.load(init_from=options.model, train_minutes=options.minutes, **values, **more)


def pretrain(arm: str, task: str, out: Path, options: argparse.Namespace) -> int:
    """Returns the number of steps."""
    suite.write_text(task, options.data, text := out.with_name(f"{out.name}.jsonl"))
    settings = settings_of(arm, options, corpus=text, eval_every=suite.NEVER, out=out)
    return finished(multicourse.pretrain_encoder(settings))["steps"]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--arms", nargs="+", default=[UNTOUCHED, "mlm", DEFAULT])
    parser.add_argument("--minutes", type=float, default=10, help="of pretraining, on one job's threads")
    suite.add_options(parser, ["clinc", "sst2"])
    options = parser.parse_args()
    for arm in set(options.arms) - {UNTOUCHED}:
        settings_of(arm, options)

    jobs, scored = {"suite": Job(partial(suite.write_suite, options.data, options.out / "suite"))}, {}
    tuning = suite.tuning_name(options)
    for task, arm in product(options.tasks, options.arms):
        name, model, after = f"{arm}_{options.minutes:g}_{task}", options.model, "suite"
        if arm != UNTOUCHED:
            model, after = options.out / name, name
            jobs[name] = Job(partial(pretrain, arm, task, model, options), "suite")
        scored[arm, task] = f"{name}_{tuning}"
        jobs[scored[arm, task]] = suite.scoring_job(model, task, after, options)
    results = results_of(jobs, options)

    rows = [
        [arm, *(spread(results[scored[arm, task]][options.part]) for task in options.tasks)] for arm in options.arms
    ]
    print_table(["Arm", *(suite.TASKS[task][0] for task in options.tasks)], rows)


if __name__ == "__main__":
    main()
