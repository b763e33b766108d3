"""Meta-learning beside its baselines, on the classes of a data set that training never saw.

    python benchmarks/episodes.py clinc150/train.csv hwu64/train.csv --out runs/episodes

All methods train on the same 1-shot episodes of the first file, and are scored on the same episodes of the second. Each
tries every rate with the first seed, and takes the one that is best on the first file's dev classes.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from experiments import Job, finished, parser_for, print_table, results_of, spread

import multicourse

SHOTS, DEV_EPISODES = (1, 5), 100
ALGORITHMS = ("maml", "fomaml", "reptile", "anil", "multiclass", "multitask")
ARMS = {  # what trained the encoder, and how it is scored
    "MAML": ("maml", "maml"),
    "FOMAML": ("fomaml", "maml"),
    "Reptile": ("reptile", "maml"),
    "ANIL": ("anil", "anil"),
    "NIL, on MAML's encoder": ("maml", "nil"),
    "Multiclass baseline, NIL": ("multiclass", "nil"),
    "Multiclass baseline, a head fitted": ("multiclass", "anil"),
    "Multitask baseline, NIL": ("multitask", "nil"),
    "No training, NIL": (None, "nil"),
    "No training, a head fitted": (None, "anil"),
}


def meta_settings(algorithm: str, shots: int, options: argparse.Namespace, **more: Any) -> multicourse.MetaSettings:
    return multicourse.MetaSettings.load(
        model=options.model,
        data=options.data,
        algorithm=algorithm,
        shots=shots,
        queries=5,
        tasks_per_step=4,
        precision="fp32",
        **more,
    )


def run_name(algorithm: str, rate: float, seed: int) -> str:
    return f"{algorithm}-{rate:g}-{seed}"


def train(algorithm: str, rate: float, seed: int, options: argparse.Namespace) -> float:
    """Returns the accuracy on the dev classes, after the last step."""
    run = {"lr": rate, "steps": options.steps, "seed": seed, "out": options.out / run_name(algorithm, rate, seed)}
    settings = meta_settings(algorithm, 1, options, **run, episodes=DEV_EPISODES, eval_every=options.steps)
    return finished(multicourse.train_meta(settings))["accuracy"]


def score(model: Path | str, unseen_by: Path, method: str, shots: int, seed: int, options: argparse.Namespace) -> float:
    shape = {"data": options.test, "shots": shots, "episodes": options.episodes, "seed": seed, "precision": "fp32"}
    settings = multicourse.FewshotSettings.load(model=model, method=method, unseen_by=unseen_by, **shape)
    return multicourse.learn_fewshot(settings)["accuracy"]


def best_rates(options: argparse.Namespace) -> dict[str, float]:
    runs = [(algorithm, rate, options.seeds[0]) for algorithm, rate in product(ALGORITHMS, options.rates)]
    results = results_of({run_name(*run): Job(partial(train, *run, options)) for run in runs}, options)
    dev = {name: [results[run_name(name, rate, options.seeds[0])] for rate in options.rates] for name in ALGORITHMS}
    header = ["Dev classes", *(f"{rate:g}" for rate in options.rates)]
    print_table(header, ([name, *(spread([accuracy]) for accuracy in row)] for name, row in dev.items()))
    return {name: options.rates[row.index(max(row))] for name, row in dev.items()}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path, help="a labelled file with many classes, to train on")
    parser.add_argument("test", type=Path, help="another, to score on")
    parser.add_argument("--steps", type=int, default=50, help="outer steps of four episodes")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-5, 4e-5, 1.6e-4], help="outer rates to try")
    parser.add_argument("--episodes", type=int, default=200, help="to score on, for each seed")
    options = parser.parse_args()

    rates, jobs = best_rates(options), dict[str, Job]()
    for seed in options.seeds:
        runs = {algorithm: run_name(algorithm, rate, seed) for algorithm, rate in rates.items()}
        jobs |= {run: Job(partial(train, name, rates[name], seed, options)) for name, run in runs.items()}
        for (trainer, method), shots in product(ARMS.values(), SHOTS):
            run = runs[trainer or "anil"]  # any run says which classes to leave out
            model = options.out / run if trainer else options.model
            work = partial(score, model, options.out / run, method, shots, seed, options)
            jobs[f"{trainer}-{method}-{shots}-shot-{seed}"] = Job(work, run)
    results = results_of(jobs, options)

    def cells(trainer: str | None, method: str) -> list[str]:
        scores = ([results[f"{trainer}-{method}-{shots}-shot-{seed}"] for seed in options.seeds] for shots in SHOTS)
        return [f"{rates[trainer]:g}" if trainer else "", *map(spread, scores)]

    header = ["5-way", "Rate", *(f"{shots}-shot" for shots in SHOTS)]
    print_table(header, ([name, *cells(*arm)] for name, arm in ARMS.items()))


if __name__ == "__main__":
    main()
