"""Which pretraining gives the best encoder for its time? Arms of the `tiny` preset, scored on the tasks of suite.py.

    python benchmarks/downstream.py DATA --out runs/downstream --jobs 2 --max-minutes 30

DATA holds corpus/, glue/, clinc150/ and probing/. An arm is one of those below, with any changes: rtd+lr=7e-4+clm adds
a setting and a loss, and tiny@8 is one more run of 8 minutes. Its steps are set from its cost beside RTD's, timed in
turns and with a full notebook, so that a noisy machine gives every arm the same time. Screen with `--part tune`, and
keep `report` for the final table.
"""

import argparse
import statistics
import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import suite
from experiments import Job, finished, parser_for, print_table, results_of, spread

import multicourse

THREE, FIVE = "rtd,std,itd", "rtd,std,itd,re-rtd,re-std"
RANDOM, PRETRAINED, REFERENCE = "random", "far-mark", "rtd"  # the second is --model
PRESET = "tiny"  # as an arm, it has the default recipe, and all other arms have the paper's
ARMS: dict[str, dict[str, Any]] = {
    PRESET: {},
    RANDOM: {"courses": "rtd", "lr": 1e-12},
    "mlm": {"courses": "mlm"},
    "rtd": {"courses": "rtd"},
    "rtd-std": {"courses": "rtd,std"},
    "rtd-itd": {"courses": "rtd,itd"},
    "three": {"courses": THREE},
    "five": {"courses": FIVE},
    "split": {"courses": THREE, "schedule": "split"},
    "mixed": {"courses": THREE, "schedule": "mixed"},
    "split-five": {"courses": FIVE, "schedule": "split", "correction_share": 0.25},
    "mixed-five": {"courses": FIVE, "schedule": "mixed", "correction_share": 0.25},
}
TURNS, STEPS_IN_A_TURN = 12, 4


def settings_of(arm: str, options: argparse.Namespace, **more: Any) -> multicourse.PretrainSettings:
    name, *changes = arm.split("+")
    base = multicourse.PretrainSettings.load(PRESET, recipe="default" if name == PRESET else "paper", **ARMS[name])
    values: dict[str, Any] = dict(change.split("=", 1) for change in changes if "=" in change)
    values.setdefault("courses", [*base.courses, *(change for change in changes if "=" not in change)])
    return base.replace(**values, corpus=options.out / "corpus", **more)


def prepare(options: argparse.Namespace) -> dict[str, list[int]]:
    text = {"corpus": options.data / "corpus", "out": options.out / "corpus", "overwrite": True}
    multicourse.prepare_corpus(multicourse.PrepareSettings(**text))
    return suite.write_suite(options.data, options.out / "suite")


def cost(arm: str, options: argparse.Namespace) -> dict[str, float]:
    """A step's time as a multiple of RTD's, and RTD's in seconds."""
    from contenders import stepper_with_full_notebook

    steppers = [stepper_with_full_notebook(settings_of(name, options)) for name in (REFERENCE, arm)]
    turns: list[list[float]] = []
    for turn in range(TURNS):
        turns.append([])
        for stepper in steppers:
            started = time.perf_counter()
            for step in range(turn * STEPS_IN_A_TURN, (turn + 1) * STEPS_IN_A_TURN):
                stepper.step(step + 1, progress=(turn + 0.5) / TURNS)
            turns[-1].append((time.perf_counter() - started) / STEPS_IN_A_TURN)
    ratio = statistics.median(seconds / reference for reference, seconds in turns)
    return {"ratio": 1 if arm == REFERENCE else ratio, "seconds": statistics.median(turn[0] for turn in turns)}


def pretrain(arm: str, steps: int, seed: int, out: Path, options: argparse.Namespace) -> dict[str, Any]:
    settings = settings_of(arm, options, steps=steps, seed=seed, eval_every=suite.NEVER, out=out)
    summary = finished(multicourse.pretrain_encoder(settings))
    return {name: summary[name] for name in ("steps", "seconds")} | {
        name: summary["eval"].get(name) for name in ("rtd/auc", "matching/encoder", "matching/random_vectors")
    }


class Run(NamedTuple):
    arm: str
    minutes: float  # 0 for an arm that is not trained
    seed: int

    @property
    def name(self) -> str:
        return f"{self.arm}_{self.minutes:g}_{self.seed}"


def runs_of(entry: str, options: argparse.Namespace) -> list[Run]:
    arm, _, minutes = entry.partition("@")
    if arm.split("+")[0] in (RANDOM, PRETRAINED):
        return [Run(arm, 0, 0)]
    if minutes:
        return [Run(arm, float(minutes), options.pretraining_seeds[0])]
    return [Run(arm, length, seed) for length, seed in product(options.minutes, options.pretraining_seeds)]


def plot(means: dict[Run, list[float]], path: Path) -> None:
    """Each point is one pretraining run, with the range of its fine-tuning seeds."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, arm in enumerate(dict.fromkeys(run.arm for run in means)):
        colour, by_run = f"C{number}", {run: 100 * np.array(means[run]) for run in means if run.arm == arm}
        for order, (run, scores) in enumerate(by_run.items()):
            label, mean = None if order else arm, scores.mean()
            if run.minutes:
                reach = [[mean - scores.min()], [scores.max() - mean]]
                axes.errorbar(run.minutes, mean, reach, fmt="o", capsize=4, color=colour, label=label)
            else:
                axes.axhline(mean, color=colour, linestyle="--", label=label)
                axes.axhspan(scores.min(), scores.max(), color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel="Minutes of pretraining", ylabel="Mean of the tasks", xlim=(0, None))
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = parser_for(__doc__ + f"\nArms: {', '.join([*ARMS, PRETRAINED])}.")
    parser.add_argument("--arms", nargs="+", default=[*ARMS, PRETRAINED])
    parser.add_argument("--minutes", type=float, nargs="+", default=[30], help="of pretraining, on one job's threads")
    parser.add_argument("--pretraining-seeds", type=int, nargs="+", default=[0])
    suite.add_options(parser, list(suite.TASKS))
    options = parser.parse_args()
    runs = [run for entry in options.arms for run in runs_of(entry, options)]
    for arm in {run.arm for run in runs} - {PRETRAINED}:
        if arm.split("+")[0] not in ARMS:
            parser.error(f"there is no arm {arm}")
        settings_of(arm, options)

    timed = [REFERENCE, *(run.arm for run in runs if run.minutes)]
    jobs = {f"cost-{arm}": Job(partial(cost, arm, options), "data") for arm in timed}
    costs = results_of({"data": Job(partial(prepare, options))} | jobs, options)

    tuning, jobs = suite.tuning_name(options), {}
    for run in runs:
        model, after = options.model, None
        if run.arm != PRETRAINED:
            ratio = costs[f"cost-{run.arm}"]["ratio"] if run.minutes else 1
            steps = max(round(60 * run.minutes / (ratio * costs[f"cost-{REFERENCE}"]["seconds"])), 1)
            model, after = options.out / run.name, run.name
            jobs[run.name] = Job(partial(pretrain, run.arm, steps, run.seed, model, options))
        for task in options.tasks:
            jobs[f"{run.name}_{task}_{tuning}"] = suite.scoring_job(model, task, after, options)
    results = results_of(jobs, options)

    rows, means = [], {}
    for run in runs:
        columns = [results[f"{run.name}_{task}_{tuning}"][options.part] for task in options.tasks]
        means[run], trained = list(map(statistics.fmean, zip(*columns, strict=True))), [""] * 5
        if run.minutes:
            ratio, summary = costs[f"cost-{run.arm}"]["ratio"], results[run.name]
            matching = spread([summary["matching/encoder"]])
            trained = [f"{run.minutes:g}", str(run.seed), f"{ratio:.2f}", f"{summary['steps']:,}", matching]
        rows.append([run.arm, *trained, *map(spread, [*columns, means[run]])])
    titles = [suite.TASKS[task][0] for task in options.tasks]
    print_table(["Arm", "Minutes", "Seed", "Step's cost", "Steps", "Matching", *titles, "Mean"], rows)
    plot(means, options.out / "score-against-time.png")


if __name__ == "__main__":
    main()
