"""Time `multicourse pretrain` on real text, beside stock transformers, on a CPU or a GPU.

    python benchmarks/step.py --corpus CORPUS --preset electra-small --courses rtd,std,itd,re-rtd,re-std

Our turn is the whole command, from a prepared corpus to the export, and its speed is the one that the command prints.
The baselines train on the same rows, with the same shapes, precision and dropout. Each contender runs in a process of
its own, so that its peak memory is its own, and they take turns, so that a noisy machine slows all alike. A baseline
runs with both of transformers' attention kernels, and counts with the faster for time and the leaner for memory.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from experiments import bare_parser, median_and_range, print_table
from workers import worker_pool

PRESETS = ("tiny", "electra-small", "electra-base", "mcl-base", "modern-base")
BASELINES = {
    "Stock": "Stock transformers",
    "StockWithSparseHead": "Stock, with a sparse vocabulary head",
    "ElectraPytorch": "electra-pytorch",
}
ELECTRA_PYTORCH = "electra-pytorch==0.1.2"

Turns = list[dict[str, Any]]  # one for each round


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = bare_parser(__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="electra-small")
    parser.add_argument("--corpus", nargs="+", default=[], help="raw text; without it, the demo corpus")
    parser.add_argument("--courses", help="with rtd among them; without it, the preset's")
    parser.add_argument("--precision", choices=["auto", "bf16", "fp16", "fp32"], default="auto")
    parser.add_argument(
        "--batch-size", type=int, help="without it, the preset's, up to 2,048 tokens or 32,768 on a GPU"
    )
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="ours; without it, on a GPU only")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=["Stock", "StockWithSparseHead"])
    parser.add_argument("--attention", nargs="+", choices=["sdpa", "eager"], default=["sdpa", "eager"], help="theirs")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in a turn")
    parser.add_argument("--profile", action="store_true", help="list the operations that take most of our step")
    parser.add_argument("--json", action="store_true", help="end with the figures as one line of JSON")
    parser.add_argument("--small", action="store_true", help="only show that all runs: toy sizes, in one process")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> dict[str, Any]:
    options = parse(arguments)
    with tempfile.TemporaryDirectory() as scratch, worker_pool(tasks_each=1) as pool:
        options.scratch = Path(scratch)
        if "ElectraPytorch" in options.baselines and not importlib.util.find_spec("electra_pytorch"):
            # It pins a transformers of 2020 that it never imports, so it cannot be one of our dependencies.
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", scratch]
            subprocess.run([*pip, ELECTRA_PYTORCH], check=True)
            sys.path.append(scratch)

        def take_turn(*task: str) -> Any:
            result = call(*task, options) if options.small else pool.submit(call, *task, options).result()
            print(*task, result, file=sys.stderr)
            return result

        figures = compare(take_turn, options)
    if options.json:
        print(json.dumps(figures))
    return figures


def call(function: str, *arguments: Any) -> Any:
    import contenders  # not at the top: a process's peak memory starts from its parent's, so the parent stays small

    return getattr(contenders, function)(*arguments)


def compare(take_turn: Callable[..., Any], options: argparse.Namespace) -> dict[str, Any]:
    facts = take_turn("prepare")
    kernels = [kernel for kernel in options.attention if kernel == "eager" or facts["has_sdpa"]] or ["eager"]
    ours: Turns = []
    theirs: dict[str, dict[str, Turns]] = {kind: defaultdict(list) for kind in options.baselines}
    for _ in range(options.rounds):
        ours.append(take_turn("our_turn"))
        for kind in options.baselines:
            for kernel in kernels:
                theirs[kind][kernel].append(take_turn("baseline_turn", kind, kernel))
    print(f"{options.preset}, {facts['description']}\n")
    speed_ups = print_speeds(ours, theirs)
    print_our_details(ours)
    figures = {name: median(ours, name) for name in ours[0] if name != "profile"}
    return figures | {
        "preset": options.preset,
        "description": facts["description"],
        "speed_up": speed_ups.get("Stock"),
        "speed_ups": speed_ups,
        "profile": ours[-1]["profile"],
    }


def print_speeds(ours: Turns, theirs: dict[str, dict[str, Turns]]) -> dict[str, float]:
    """Returns our median speed-up over each baseline. Speed-ups are taken within a round."""
    speed, our_peak, medians = "tokens_per_second", median(ours, "peak_bytes"), {}
    rows = [["multicourse", f"{median(ours, speed):,.0f}", "", f"{our_peak / 1e6:,.0f}"]]
    for kind, by_kernel in theirs.items():
        kernel, best = max(by_kernel.items(), key=lambda item: median(item[1], speed))
        ratios = [our[speed] / their[speed] for our, their in zip(ours, best, strict=True)]
        peak = min(median(turns, "peak_bytes") for turns in by_kernel.values())
        cells = [f"{median(best, speed):,.0f}", median_and_range(ratios, ".2f"), f"{peak / 1e6:,.0f}"]
        rows.append([f"{BASELINES[kind]} ({kernel})", *cells])
        medians[kind] = statistics.median(ratios)
    print_table(["Contender", "Tokens a second", "Our speed-up: median (range)", "Peak memory, MB"], rows)
    return medians


def print_our_details(ours: Turns) -> None:
    shares = [turn["operations_per_second"] / turn["matmul_rate"] for turn in ours]
    peak = median(ours, "matmul_rate") / 1e9
    print(
        f"Useful arithmetic: {median(ours, 'operations_per_second') / 1e9:,.0f} GFLOPS, which is "
        f"{median_and_range(shares, '.0%')} of the {peak:,.0f} of one large matrix multiplication.\n"
        f"From start to end, the command took {median(ours, 'command_seconds'):.1f} s, at "
        f"{median(ours, 'command_tokens_per_second'):,.0f} tokens a second. Starting, warming up, evaluating, saving "
        f"and exporting, which the baselines leave out, were {median(ours, 'fixed_seconds'):.1f} s of that.\n"
    )
    if profile := ours[-1]["profile"]:
        print_table(["Operation", "Of a step"], ([entry["name"], f"{entry['share']:.1%}"] for entry in profile))


def median(turns: Turns, figure: str) -> float:
    return statistics.median(turn[figure] for turn in turns)


if __name__ == "__main__":
    main()
