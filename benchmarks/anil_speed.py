"""Time ANIL beside MAML, in training and in adapting. They take turns, and need a quiet machine.

python benchmarks/anil_speed.py CLINC150/data_full.json
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from episodes import SHOTS, meta_settings
from experiments import BERT_TINY, bare_parser, median_and_range, print_table

from multicourse.console import hushed

ROUNDS, TIMED_STEPS, TIMED_EPISODES = 5, 3, 20


def timed_work(algorithm: str, shots: int, options: argparse.Namespace) -> dict[str, Callable[[], object]]:
    """Outer steps, and single episodes from their tokens to their answers, with nothing kept from one for the next."""
    from multicourse.finetune.meta.job import EpisodesJob
    from multicourse.train.cluster import Cluster
    from multicourse.train.hardware import local_device
    from multicourse.train.stepper import Stepper

    def stepper_of(name: str) -> Stepper:
        settings = meta_settings(name, shots, options, steps=TIMED_STEPS, episodes=TIMED_EPISODES)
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


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()  # it reads its result back, so the device has finished
    return time.perf_counter() - started


def main() -> None:
    parser = bare_parser(__doc__)
    parser.add_argument("data", type=Path, help="a labelled file with many classes")
    parser.add_argument("--model", default=BERT_TINY)
    options, rows = parser.parse_args(), []
    for shots in SHOTS:
        with hushed():
            contenders = [timed_work(algorithm, shots, options) for algorithm in ("maml", "anil")]
        for title, repeats in zip(contenders[0], (TIMED_STEPS, TIMED_EPISODES), strict=True):
            _, *rounds = ([_seconds(work[title]) / repeats for work in contenders] for _ in range(1 + ROUNDS))
            ratios = [maml / anil for maml, anil in rounds]
            times = [f"{1000 * statistics.median(side):,.0f}" for side in zip(*rounds, strict=True)]
            rows.append([f"{title}, {shots}-shot", *times, median_and_range(ratios, ".1f")])
    print_table(["", "MAML, ms", "ANIL, ms", "ANIL's speed-up: median (range)"], rows)


if __name__ == "__main__":
    main()
