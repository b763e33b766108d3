"""The steps that step.py times, and one timed turn of each."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import baselines
import numpy as np
import torch

from multicourse import PretrainSettings
from multicourse.models.loading import set_dropout
from multicourse.pretrain.batch import CourseBatch, Decisions
from multicourse.pretrain.corpus.store import Documents, Source
from multicourse.pretrain.corpus.vocabulary import numbered_tokenizer
from multicourse.pretrain.cost import operations_per_token
from multicourse.pretrain.model.blueprint import new_config
from multicourse.pretrain.stage import Pretraining, compiles
from multicourse.pretrain.start import StartModels, first_networks, fresh_start
from multicourse.train.cluster import Cluster
from multicourse.train.hardware import DTYPES, emulated_matmul, local_device, peak_memory, tensor_float_32
from multicourse.train.layout import Layout
from multicourse.train.stepper import Stepper

WARM_UP_STEPS = 2
SQUARE = {"cpu": 2048, "cuda": 8192}  # the side of matrices that are multiplied at the device's full rate


class WithFullNotebook(Pretraining):
    """The stage of `multicourse pretrain`, with a trained model's verdicts and a clock on its data."""

    data_seconds = 0.0

    def batch(self, positions: range, progress: float) -> CourseBatch:
        started = time.perf_counter()
        batch = super().batch(positions, progress)
        self.data_seconds += time.perf_counter() - started
        flagged = {name: baselines.trained_verdicts(own.corruption.chosen) for name, own in batch.views.items()}
        return replace(batch, replay=Decisions(flagged=flagged))


def stepper_with_full_notebook(settings: PretrainSettings) -> Stepper:
    corpus, networks = fresh_start(settings)
    stage = WithFullNotebook(networks, corpus.sources, settings)
    return Stepper(stage, settings, Cluster(local_device()), Layout.plan(settings))


def our_turn(options: argparse.Namespace) -> dict[str, float]:
    """It includes reading and packing the rows, which a baseline gets ready-made."""
    settings, tokenizer, tokens = _problem(options)
    text, layout = Documents(tokens.ravel(), np.array([tokens.size])), Layout.plan(settings)
    networks = first_networks(settings, StartModels(), tokenizer, np.ones(settings.vocab_size))
    stage = WithFullNotebook(
        networks, [Source("random", None, text, text)], settings, compile=compiles(settings, layout)
    )
    stepper = Stepper(stage, settings, Cluster(local_device()), layout)
    figures = _timed(lambda number: stepper.step(number + 1, progress=2e-4), options.steps)
    return figures | {
        "operations": operations_per_token(networks.blueprint, settings) * tokens[0].size,
        "data_seconds": stage.data_seconds / len(tokens),
    }


def baseline_turn(kind: str, attention: str, options: argparse.Namespace) -> dict[str, float]:
    settings, tokenizer, tokens = _problem(options)
    configs = [
        new_config(settings, tokenizer, settings.generator_layers or 0, settings.generator_width or 0),
        new_config(settings, tokenizer, settings.layers, settings.width),
    ]
    for config in configs:
        config._attn_implementation = attention
        set_dropout(config, settings.dropout or 0)
    model, device = getattr(baselines, kind)(*configs, settings.courses), local_device()
    step = baselines.training_step(model, device, DTYPES[options.precision])
    tokens[..., 0], tokens[..., -1] = baselines.CLS, baselines.SEP
    # They too get TF32, and our stand-in for a CPU's missing bf16 instructions.
    with emulated_matmul(options.precision, device), tensor_float_32(device):
        return _timed(lambda number: step(torch.from_numpy(tokens[number])), options.steps)


def product_rate(options: argparse.Namespace) -> float:
    """Operations a second in one large matrix product."""
    device = local_device()
    square = torch.randn(SQUARE[device.type], SQUARE[device.type], dtype=DTYPES[options.precision], device=device)
    with emulated_matmul(options.precision, device), tensor_float_32(device):
        return 2 * len(square) ** 3 / _timed(lambda _: square @ square, 20)["seconds"]


def _problem(options: argparse.Namespace) -> tuple[PretrainSettings, Any, np.ndarray]:
    same = {name: getattr(options, name) for name in ("batch_size", "precision", "courses", "compile")}
    settings = PretrainSettings.load(options.preset, micro_batch_size=options.batch_size, **same)
    shape = WARM_UP_STEPS + options.steps, settings.batch_size, settings.seq_len
    tokens = np.random.default_rng(0).integers(len(baselines.SPECIAL_IDS), settings.vocab_size, shape)
    return settings, numbered_tokenizer(settings.vocab_size), tokens


def _timed(step: Callable[[int], object], steps: int) -> dict[str, float]:
    device, seconds = local_device(), []
    for number in range(WARM_UP_STEPS + steps):
        started = time.perf_counter()
        step(number)
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return {"seconds": statistics.median(seconds[WARM_UP_STEPS:]), "peak_bytes": peak_memory(device) or 0}
