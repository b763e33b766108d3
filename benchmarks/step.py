"""Time our training step beside stock transformers and the electra-pytorch package.

    python benchmarks/step.py

All train electra-small on RTD, with the same shape, precision and dropout. Each runs in a process of its own, so that
its peak memory is its own, and they take turns, so that a noisy machine slows all alike. Every baseline runs with both
of transformers' attention kernels, and counts with the faster.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

OURS = "multicourse"
BASELINES = {
    "stock transformers": "Stock",
    "electra-pytorch": "ElectraPytorch",
    "stock transformers, vocabulary head at the masks only": "StockWithSparseHead",
}
ATTENTION_KERNELS = ("sdpa", "eager")
ELECTRA_PYTORCH = "electra-pytorch==0.1.2"
WARM_UP_STEPS = 2


class Contender(NamedTuple):
    name: str
    attention: str = ""


@dataclass(frozen=True)
class Turn:
    seconds: float  # the median of its steps
    peak_bytes: int


def take_turn(contender: Contender, options: argparse.Namespace) -> Turn:
    # Not at the top: a process's peak memory starts from its parent's, so the parent stays small.
    import torch

    from multicourse.core.hardware import local_device, peak_memory, quick_products

    device, step, seconds = local_device(), create_step(contender, options), []
    # On a CPU without bf16 instructions, the baselines get our stand-in for them too.
    with quick_products("fp32" if contender.name == OURS else options.precision, device):
        for number in range(1, WARM_UP_STEPS + options.steps + 1):
            started = time.perf_counter()
            step(number)
            if device.type == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
    return Turn(statistics.median(seconds[WARM_UP_STEPS:]), peak_memory(device) or 0)


def create_step(contender: Contender, options: argparse.Namespace) -> Callable[[int], object]:
    """Ours is the step of `multicourse pretrain`, with its reading and packing. A baseline gets its rows ready-made."""
    import baselines
    import numpy as np
    import torch

    from multicourse import PretrainSettings
    from multicourse.core.cluster import Cluster
    from multicourse.core.hardware import DTYPES, local_device
    from multicourse.core.layout import Layout
    from multicourse.core.models import set_dropout
    from multicourse.core.stepper import Stepper
    from multicourse.pretrain.blueprint import new_config
    from multicourse.pretrain.corpus.store import Documents, Source
    from multicourse.pretrain.corpus.vocabulary import numbered_tokenizer
    from multicourse.pretrain.stage import Pretraining
    from multicourse.pretrain.start import Origin, first_networks

    size, device = options.batch_size, local_device()
    settings = PretrainSettings.load(
        "electra-small", batch_size=size, micro_batch_size=size, precision=options.precision
    )
    tokenizer = numbered_tokenizer(settings.vocab_size)
    shape = WARM_UP_STEPS + options.steps, size, settings.seq_len
    tokens = np.random.default_rng(0).integers(len(baselines.SPECIAL_IDS), settings.vocab_size, shape)

    if contender.name == OURS:
        text = Documents(tokens.ravel(), np.array([tokens.size]))
        networks = first_networks(settings, Origin(), tokenizer, np.ones(settings.vocab_size))
        stage = Pretraining(networks, [Source("random", None, text, text)], settings)
        stepper = Stepper(stage, settings, Cluster(device), Layout.of(settings))
        return lambda number: stepper.step(number, progress=2e-4)

    assert settings.generator_layers == settings.layers
    configs = [
        new_config(settings, tokenizer, settings.layers, width)
        for width in (settings.generator_width or 0, settings.width)
    ]
    for config in configs:
        config._attn_implementation = contender.attention
        set_dropout(config, settings.dropout or 0)
    model = getattr(baselines, BASELINES[contender.name])(*configs)
    step = baselines.training_step(model, device, DTYPES[options.precision])
    tokens[..., 0], tokens[..., -1] = baselines.CLS, baselines.SEP
    return lambda number: step(torch.from_numpy(tokens[number - 1]))


def print_table(turns: dict[Contender, list[Turn]]) -> None:
    def seconds(contender: Contender) -> float:
        return statistics.median(turn.seconds for turn in turns[contender])

    print("| Step | Seconds | Our speed-up: median (range) | Peak memory, MB |\n|---|---|---|---|")
    for name in (OURS, *BASELINES):
        kinds = [contender for contender in turns if contender.name == name]
        best = min(kinds, key=seconds)
        ratios = [
            theirs.seconds / ours.seconds for theirs, ours in zip(turns[best], turns[Contender(OURS)], strict=True)
        ]
        speed_up = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" * (name != OURS)
        peak = min(statistics.median(turn.peak_bytes for turn in turns[kind]) for kind in kinds)
        label = f"{name} ({best.attention})" if best.attention else name
        print(f"| {label} | {seconds(best):.3f} | {speed_up} | {peak / 1e6:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--batch-size", type=int, default=16, help="rows of 128 tokens")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in a turn")
    options = parser.parse_args()

    contenders = [Contender(OURS), *(Contender(name, kernel) for name in BASELINES for kernel in ATTENTION_KERNELS)]
    turns: dict[Contender, list[Turn]] = {contender: [] for contender in contenders}
    with tempfile.TemporaryDirectory() as scratch:
        if not importlib.util.find_spec("electra_pytorch"):
            # It pins a transformers of 2020 that it never imports, so it cannot be one of our dependencies.
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", scratch]
            subprocess.run([*pip, ELECTRA_PYTORCH], check=True)
            sys.path.append(scratch)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for contender in contenders * options.rounds:
                turns[contender].append(pool.submit(take_turn, contender, options).result())
                print(*contender, f"{turns[contender][-1].seconds:.3f} s", file=sys.stderr)
    print_table(turns)


if __name__ == "__main__":
    main()
