"""Which pretraining gives the best encoder? Each arm is pretrained once, and scored on the tasks of suite.py.

    python benchmarks/downstream.py DATA --out runs/downstream --arms tiny+random train_minutes=6+courses=mlm

DATA holds corpus/ and the tasks. An arm is a preset and settings, joined by +, or else an encoder's name or folder.
`+random` leaves the weights untrained. Screen with `--part tune`, and keep `report` for the final table.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import suite
from experiments import Job, finished, parser_for, print_table, results_of, spread

import multicourse
from multicourse.config.settings import packaged_files

PRESETS = packaged_files("multicourse.configs.pretrain", ".yaml")
RANDOM = "recipe=paper+courses=rtd+steps=1+lr=1e-12"


def settings_of(arm: str, options: argparse.Namespace) -> multicourse.PretrainSettings:
    words = arm.replace("+random", f"+{RANDOM}").split("+")
    presets = [word for word in words if "=" not in word]
    values = dict(word.split("=", 1) for word in words if "=" in word)
    return multicourse.PretrainSettings.load(*presets, **values, corpus=options.out / "corpus", out=options.out / arm)


def prepare(options: argparse.Namespace) -> None:
    text = {"corpus": options.data / "corpus", "out": options.out / "corpus", "overwrite": True}
    multicourse.prepare_corpus(multicourse.PrepareSettings(**text))
    suite.write_suite(options.data, options.out / "suite")


def pretrain(settings: multicourse.PretrainSettings) -> dict[str, Any]:
    summary = finished(multicourse.pretrain_encoder(settings))
    return {name: summary[name] for name in ("steps", "tokens", "seconds", "eval")}


def job_name(arm: str, task: str, seed: int) -> str:
    """BLiMP has no training, and so needs only one seed."""
    return f"{arm.replace('/', '_')}_{task}_{0 if task == 'blimp' else seed}"


def jobs_of(options: argparse.Namespace) -> dict[str, Job]:
    trained = [arm for arm in options.arms if "=" in arm or arm.split("+")[0] in PRESETS]
    jobs = {"data": Job(partial(prepare, options))}
    jobs |= {arm: Job(partial(pretrain, settings_of(arm, options)), "data") for arm in trained}
    for seed in options.seeds:
        for arm in options.arms:
            model, after = (str(options.out / arm), arm) if arm in trained else (arm, "data")
            work = partial(
                suite.scores, model, seed=seed, with_tfidf=(arm, seed) == (options.arms[0], options.seeds[0])
            )
            for task in options.tasks:
                name = job_name(arm, task, seed)
                jobs[name] = Job(partial(work, options.out / "suite" / task, options.out / "tasks" / name), after)
    return jobs


def print_results(results: dict[str, Any], options: argparse.Namespace) -> None:
    first = [results[job_name(options.arms[0], task, options.seeds[0])] for task in options.tasks]
    tfidf = [spread([scores[key]]) if (key := f"tfidf/{options.part}") in scores else "" for scores in first]
    rows = [["TF-IDF", "", *tfidf, ""]]
    for arm in options.arms:
        columns = [
            [results[job_name(arm, task, seed)][options.part] for seed in options.seeds] for task in options.tasks
        ]
        means = list(map(statistics.fmean, zip(*columns, strict=True)))
        rows.append([arm, f"{results[arm]['steps']:,}" if arm in results else "", *map(spread, [*columns, means])])
    print_table(["Arm", "Steps", *(suite.TASKS[task].title for task in options.tasks), "Mean"], rows)


def main() -> None:
    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--arms", nargs="+", required=True)
    parser.add_argument("--tasks", nargs="+", choices=suite.TASKS, default=list(suite.TASKS))
    parser.add_argument("--part", choices=suite.PARTS, default="report", help="the rows whose scores are printed")
    options = parser.parse_args()
    print_results(results_of(jobs_of(options), options), options)


if __name__ == "__main__":
    main()
