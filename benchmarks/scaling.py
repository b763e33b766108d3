"""Whole `multicourse pretrain` commands on a CPU: how soon they start, and how they scale in ranks, steps and text.

    python benchmarks/scaling.py CORPUS_FOLDER

The last part sets the memory that --dry-run estimates for each engine beside the most that one of two ranks held.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from experiments import bare_parser, measured, median_and_range, print_table

ENGINES = ("ddp", "zero1", "zero2", "zero3")
# A preset, its courses, and each rank's sequences.
SHAPES = (("electra-small", "rtd,std,itd", 16), ("electra-base", "rtd", 2))
STEPS, TIMES = 100, 10
FIVE_COURSES = "rtd,std,itd,re-rtd,re-std"


def command(*arguments: object, ranks: int = 0) -> list[str]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks] if ranks else []
    return [str(part) for part in (sys.executable, *launcher, "-m", "multicourse", *arguments, "--json")]


def run(*arguments: object, ranks: int = 0) -> dict[str, Any]:
    """The command's summary, and the most memory that one of its processes held. Each rank has one thread."""
    result = measured(*command(*arguments, ranks=ranks), **{"OMP_NUM_THREADS": "1"} if ranks else {})
    return json.loads(result.output) | {"resident_bytes": result.peak_bytes}


def prepared(corpus: Path, scratch: Path, vocabulary: int) -> Path:
    if not (folder := scratch / f"corpus-{vocabulary}").exists():
        run("prepare", "--corpus", corpus, "--vocab-size", vocabulary, "--out", folder)
    return folder


def dry_run(preset: str, corpus: Path, each: int, ranks: int, engine: str, *more: object) -> dict[str, Any]:
    sizes = "--batch-size", each * ranks, "--micro-batch-size", each
    zero = [] if engine == "ddp" else ["--deepspeed", engine]
    return run("pretrain", "--config", preset, "--corpus", corpus, *sizes, *zero, *more, "--dry-run", ranks=ranks)


def start_up(_: Path, scratch: Path, rounds: int) -> None:
    seconds = []
    for number in range(rounds):
        demo = command("pretrain", "--max-minutes", 1e-6, "--out", scratch / f"demo-{number}")
        environment, started = os.environ | {"MULTICOURSE_CACHE": str(scratch / f"cache-{number}")}, time.perf_counter()
        with subprocess.Popen(demo, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=environment) as process:
            assert process.stderr
            seconds += [time.perf_counter() - started for line in process.stderr if line.startswith(b"Writing to")]
    print(f"With an empty cache, the demo's first step starts after {median_and_range(seconds, '.1f')} seconds.\n")


def two_ranks(corpus: Path, scratch: Path, rounds: int) -> None:
    folder = prepared(corpus, scratch, 30522)
    turns = [
        [dry_run("electra-small", folder, 32, ranks, "zero2")["tokens_per_second"] for ranks in (1, 2)]
        for _ in range(rounds)
    ]
    speeds = [median_and_range(side, ",.0f") for side in zip(*turns, strict=True)]
    share = median_and_range((two / (2 * one) for one, two in turns), ".0%")
    print_table(["Tokens a second, one rank", "Two ranks", "Of twice one"], [[*speeds, share]])


def more_steps(corpus: Path, scratch: Path, _: int) -> None:
    """Heads that start at random fill the notebook at once, so that the short run has the long one's work."""
    folder = prepared(corpus, scratch, 8192)
    print_peaks([(folder, STEPS), (folder, TIMES * STEPS)], scratch, "--no-start-at-priors")


def more_text(corpus: Path, scratch: Path, _: int) -> None:
    once, larger = prepared(corpus, scratch, 8192), scratch / "larger"
    copies = [scratch / f"copy-{number}" for number in range(TIMES)]
    for copy in copies:
        shutil.copytree(corpus, copy)
    run("prepare", "--corpus", *copies, "--tokenizer", once, "--out", larger)
    print_peaks([(once, STEPS), (larger, STEPS)], scratch)


def print_peaks(runs: list[tuple[Path, int]], scratch: Path, *more: str) -> None:
    rows = []
    for folder, steps in runs:
        given = "--corpus", folder, "--steps", steps, "--eval-sequences", 512, "--out", tempfile.mkdtemp(dir=scratch)
        summary = run("pretrain", "--config", "tiny", "--recipe", "paper", "--courses", FIVE_COURSES, *given, *more)
        rows.append([f"{summary['corpus_tokens']:,}", f"{steps:,}", f"{summary['resident_bytes'] / 1e6:,.0f}"])
    print_table(["Tokens in the corpus", "Steps", "Peak memory, MB"], rows)


def estimates(corpus: Path, scratch: Path, _: int) -> None:
    rows, folder = [], prepared(corpus, scratch, 30522)
    for preset, courses, each in SHAPES:
        found = {engine: dry_run(preset, folder, each, 2, engine, "--courses", courses) for engine in ENGINES}
        pairs = [(got["estimated_memory_bytes"][engine], got["peak_memory_bytes"]) for engine, got in found.items()]
        rows.append([f"{preset}, {courses}, {each} each", *(f"{a / 1e9:.2f} / {b / 1e9:.2f}" for a, b in pairs)])
    print_table(["GB, estimated / measured", *ENGINES], rows)


PARTS = {"start": start_up, "ranks": two_ranks, "steps": more_steps, "text": more_text, "estimates": estimates}


def main() -> None:
    parser = bare_parser(__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of raw text")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="of the parts that are timed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            PARTS[part](options.corpus, Path(scratch), options.rounds)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
