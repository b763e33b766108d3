"""Time our training step beside stock transformers and the electra-pytorch package, on a CPU or a GPU.

    python benchmarks/step.py --courses rtd,std,itd,re-rtd,re-std

All do the same work, with the same shape, precision and dropout. Each runs in a process of its own, so that its peak
memory is its own, and they take turns, so that a noisy machine slows all alike. Every baseline runs with both of
transformers' attention kernels, and counts with the faster for time and the leaner for memory.
"""

import argparse
import importlib.util
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from workers import worker_pool

BASELINES = {
    "Stock": "Stock transformers",
    "ElectraPytorch": "electra-pytorch",
    "StockWithSparseHead": "Stock, with its vocabulary head at the masks only",
}
ATTENTION_KERNELS = ("sdpa", "eager")
ELECTRA_PYTORCH = "electra-pytorch==0.1.2"

Turns = list[dict[str, float]]  # one for each round


def call(function: str, *arguments: Any) -> Any:
    import contenders  # not at the top: a process's peak memory starts from its parent's, so the parent stays small

    return getattr(contenders, function)(*arguments)


def median(turns: Turns, figure: str) -> float:
    return statistics.median(turn[figure] for turn in turns)


def spread(values: Iterable[float], style: str) -> str:
    ordered = sorted(values)
    return f"{statistics.median(ordered):{style}} ({ordered[0]:{style}} to {ordered[-1]:{style}})"


def print_figures(ours: Turns, theirs: dict[str, dict[str, Turns]], rates: list[float]) -> None:
    our_peak = median(ours, "peak_bytes")
    print("| Step | Seconds | Our speed-up: median (range) | Peak memory, MB | Ours of it |\n|---|---|---|---|---|")
    print(f"| multicourse | {median(ours, 'seconds'):.3f} | | {our_peak / 1e6:,.0f} | |")
    for kind, by_kernel in theirs.items():
        kernel, best = min(by_kernel.items(), key=lambda item: median(item[1], "seconds"))
        speed_up = spread((turn["seconds"] / own["seconds"] for turn, own in zip(best, ours, strict=True)), ".2f")
        peak = min(median(turns, "peak_bytes") for turns in by_kernel.values())
        times = f"{median(best, 'seconds'):.3f} | {speed_up}"
        print(f"| {BASELINES[kind]} ({kernel}) | {times} | {peak / 1e6:,.0f} | {our_peak / peak:.0%} |")
    useful = [turn["operations"] / turn["seconds"] for turn in ours]
    print(
        f"\nUseful arithmetic: {statistics.median(useful) / 1e9:,.0f} GFLOPS, which is "
        f"{spread((own / rate for own, rate in zip(useful, rates, strict=True)), '.0%')} "
        f"of the {statistics.median(rates) / 1e9:,.0f} of one large product.\n"
        f"Reading and corrupting: {spread((turn['data_seconds'] / turn['seconds'] for turn in ours), '.1%')} of a step."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=["electra-small", "electra-base"], default="electra-small")
    parser.add_argument("--courses", default="rtd", help="with rtd among them")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--batch-size", type=int, default=16, help="rows of the preset's length")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="ours; without it, on a GPU only")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in a turn")
    options = parser.parse_args()

    kinds = [kind for kind in options.baselines if kind != "ElectraPytorch" or options.courses == "rtd"]
    ours, rates = [], []
    theirs: dict[str, dict[str, Turns]] = {kind: defaultdict(list) for kind in kinds}
    with tempfile.TemporaryDirectory() as scratch:
        if "ElectraPytorch" in kinds and not importlib.util.find_spec("electra_pytorch"):
            # It pins a transformers of 2020 that it never imports, so it cannot be one of our dependencies.
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", scratch]
            subprocess.run([*pip, ELECTRA_PYTORCH], check=True)
            sys.path.append(scratch)
        with worker_pool(tasks_each=1) as pool:

            def take_turn(*arguments: str) -> Any:
                result = pool.submit(call, *arguments, options).result()
                print(*arguments, result, file=sys.stderr)
                return result

            for _ in range(options.rounds):
                rates.append(take_turn("product_rate"))
                ours.append(take_turn("our_turn"))
                for kind in kinds:
                    for kernel in ATTENTION_KERNELS:
                        theirs[kind][kernel].append(take_turn("baseline_turn", kind, kernel))
    print_figures(ours, theirs, rates)


if __name__ == "__main__":
    main()
