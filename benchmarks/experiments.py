"""What the benchmarks share: jobs that are run once and kept, measured commands, and tables of spreads."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from workers import worker_pool

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"


class Job(NamedTuple):
    work: Callable[[], Any]  # gives what JSON can hold
    after: str | None = None  # the job whose files it needs


class StoppedError(Exception):
    """A run was saved before its end."""


class Measured(NamedTuple):
    output: bytes
    seconds: float
    peak_bytes: int  # the most memory that one of its processes held


def bare_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def parser_for(description: str | None, *, with_model: bool = True) -> argparse.ArgumentParser:
    parser = bare_parser(description)
    if with_model:
        parser.add_argument("--model", default=BERT_TINY, help="any encoder, such as one of our pretraining runs")
    parser.add_argument("--out", type=Path, required=True, help="keeps finished work, so the command resumes")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each then on one thread")
    parser.add_argument("--max-minutes", type=float, default=math.inf, help="start no job after this long")
    return parser


def results_of(jobs: Mapping[str, Job], options: argparse.Namespace) -> dict[str, Any]:
    """Jobs start in the order given, as far as `after` allows. It exits if they are stopped or run out of time."""
    folder = options.out / "results"
    folder.mkdir(parents=True, exist_ok=True)
    done = {name: json.loads(path.read_text()) for name in jobs if (path := folder / f"{name}.json").exists()}
    running: dict[Future[Any], str] = {}
    deadline = time.monotonic() + 60 * options.max_minutes
    threads = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"} if options.jobs > 1 else {}
    with mock.patch.dict(os.environ, threads), worker_pool(options.jobs) as pool:
        while len(done) < len(jobs):
            waiting = (name for name in jobs if name not in done and name not in running.values())
            ready = [name for name in waiting if jobs[name].after in (None, *done) and time.monotonic() < deadline]
            if not (ready or running):
                sys.exit(f"Stopped after {len(done)} of {len(jobs)} jobs. The same command goes on.")
            running |= {pool.submit(_timed, jobs[name].work): name for name in ready[: options.jobs - len(running)]}
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                name = running.pop(future)
                if isinstance(future.exception(), StoppedError):
                    deadline = -math.inf
                    continue
                done[name] = future.result()
                (folder / f"{name}.json").write_text(json.dumps(done[name]))
                print(f"{len(done)} of {len(jobs)}: {name} {done[name]}", file=sys.stderr)
    print(f"The jobs took {sum(job['seconds'] for job in done.values()) / 60:.0f} minutes in all.", file=sys.stderr)
    return {name: job["result"] for name, job in done.items()}


def finished(summary: Mapping[str, Any]) -> Mapping[str, Any]:
    """A run that is told to stop saves and returns, and must not count as a result."""
    if not summary["finished"]:
        raise StoppedError
    return summary


def spread(scores: Iterable[float], scale: float = 100) -> str:
    """The mean, and the standard deviation."""
    values = [scale * score for score in scores]
    return f"{statistics.fmean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")


def median_and_range(values: Iterable[float], style: str) -> str:
    ordered = sorted(values)
    return f"{statistics.median(ordered):{style}} ({ordered[0]:{style}} to {ordered[-1]:{style}})"


def measured(*command: object, **variables: str) -> Measured:
    """A child's peak memory starts from its parent's, so the caller should still be small."""
    words, started = list(map(str, command)), time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=os.environ | variables) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`{' '.join(words)}` failed.")
    return Measured(output, time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", *(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    print()


def _timed(work: Callable[[], Any]) -> dict[str, Any]:
    from multicourse.console import hushed

    started = time.perf_counter()
    with hushed():
        return {"result": work(), "seconds": round(time.perf_counter() - started, 1)}
