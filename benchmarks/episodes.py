"""MAML, ANIL, NIL and the two baselines on classes that training never saw, and ANIL's speed beside MAML's.

    python benchmarks/episodes.py CLINC150/data_full.json --out runs/episodes
    python benchmarks/episodes.py CLINC150/data_full.json --out runs/episodes --speed

All arms train on the same episodes, and are scored on the same. As in the paper, NIL is scored on MAML's encoder.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from experiments import Job, finished, median_and_range, parser_for, print_table, results_of, spread

import multicourse

SHOTS = (1, 5)
ALGORITHMS = ("maml", "anil", "multiclass", "multitask")
ARMS = {  # what trained the encoder, and how it is scored
    "MAML": ("maml", "maml"),
    "ANIL": ("anil", "anil"),
    "NIL": ("maml", "nil"),
    "Multiclass baseline": ("multiclass", "nil"),
    "Multitask baseline": ("multitask", "nil"),
    "No training, NIL": (None, "nil"),
    "No training, a head fitted": (None, "anil"),
}
ROUNDS, TIMED_STEPS, TIMED_EPISODES = 5, 3, 20


def meta_settings(algorithm: str, shots: int, seed: int, options: argparse.Namespace) -> multicourse.MetaSettings:
    return multicourse.MetaSettings.load(
        model=options.model,
        data=options.data,
        algorithm=algorithm,
        shots=shots,
        queries=5,
        tasks_per_step=4,
        steps=options.steps,
        lr=options.lr,
        episodes=50,
        precision="fp32",
        seed=seed,
        out=options.out / f"{algorithm}-{shots}-{seed}",
    )


def train(*run: Any) -> float:
    return finished(multicourse.train_meta(meta_settings(*run)))["accuracy"]


def score(algorithm: str | None, method: str, shots: int, seed: int, options: argparse.Namespace) -> list[float]:
    trained = options.out / f"{algorithm or 'anil'}-{shots}-{seed}"
    shape = {"data": options.data, "shots": shots, "episodes": options.episodes, "seed": seed, "precision": "fp32"}
    model = trained if algorithm else options.model
    result = multicourse.learn_fewshot(
        multicourse.FewshotSettings.load(model=model, method=method, unseen_by=trained, **shape)
    )
    return [result["accuracy"], result["ci95"]]


def print_accuracy(options: argparse.Namespace) -> None:
    jobs = {}
    for seed, shots in product(options.seeds, SHOTS):
        for algorithm in ALGORITHMS:
            jobs[f"{algorithm}-{shots}-{seed}"] = Job(partial(train, algorithm, shots, seed, options))
        for trainer, method in ARMS.values():
            work = partial(score, trainer, method, shots, seed, options)
            jobs[f"{trainer}-{method}-{shots}-{seed}"] = Job(work, f"{trainer or 'anil'}-{shots}-{seed}")
    results = results_of(jobs, options)

    def cells(trainer: str | None, method: str, shots: int) -> list[str]:
        accuracies, intervals = zip(
            *(results[f"{trainer}-{method}-{shots}-{seed}"] for seed in options.seeds), strict=True
        )
        return [spread(accuracies), f"{100 * max(intervals):.1f}"]

    header = [title for shots in SHOTS for title in (f"{shots}-shot", "95% of one seed")]
    rows = ([name, *(cell for shots in SHOTS for cell in cells(*arm, shots))] for name, arm in ARMS.items())
    print_table(["5-way", *header], rows)


def timed_work(algorithm: str, shots: int, options: argparse.Namespace) -> dict[str, Callable[[], object]]:
    """Outer steps, and single episodes from their tokens to their answers, with nothing kept from one for the next."""
    from multicourse.finetune.meta.job import EpisodesJob
    from multicourse.train.cluster import Cluster
    from multicourse.train.hardware import local_device
    from multicourse.train.stepper import Stepper

    def stepper_of(name: str) -> Stepper:
        settings = meta_settings(name, shots, 0, options).replace(episodes=TIMED_EPISODES)
        job = EpisodesJob(settings)
        job.check()
        training = job.training(resumed=False)
        return Stepper(training.stage, training.settings, Cluster(local_device()), training.layout)

    stepper = stepper_of(algorithm)
    return {
        "An outer step": lambda: [stepper.step(step, 0.01) for step in range(1, TIMED_STEPS + 1)],
        # MAML needs plain attention only to train. It adapts as FOMAML does, with the faster kind.
        "Adapting and answering": stepper_of("fomaml" if algorithm == "maml" else algorithm).evaluate,
    }


def print_speed(options: argparse.Namespace) -> None:
    from multicourse.console import hushed

    rows = []
    for shots in SHOTS:
        with hushed():
            contenders = [timed_work(algorithm, shots, options) for algorithm in ("maml", "anil")]
        for title, repeats in zip(contenders[0], (TIMED_STEPS, TIMED_EPISODES), strict=True):
            _, *rounds = ([_seconds(work[title]) / repeats for work in contenders] for _ in range(1 + ROUNDS))
            ratios = [maml / anil for maml, anil in rounds]
            times = [f"{1000 * statistics.median(side):,.0f}" for side in zip(*rounds, strict=True)]
            rows.append([f"{title}, {shots}-shot", *times, median_and_range(ratios, ".1f")])
    print_table(["", "MAML, ms", "ANIL, ms", "ANIL's speed-up: median (range)"], rows)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()  # it reads its result back, so the device has finished
    return time.perf_counter() - started


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path, help="a labelled file with many classes")
    parser.add_argument("--steps", type=int, default=150, help="outer steps of four episodes")
    parser.add_argument("--lr", type=float, default=1e-3, help="the outer rate")
    parser.add_argument("--episodes", type=int, default=600, help="to score on, for each seed")
    parser.add_argument("--speed", action="store_true", help="time MAML and ANIL instead, on a quiet machine")
    options = parser.parse_args()
    (print_speed if options.speed else print_accuracy)(options)


if __name__ == "__main__":
    main()
