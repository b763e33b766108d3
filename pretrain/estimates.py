"""Memory and time on hardware that is not at hand, from counted operations and bytes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from multicourse.console import duration, say, table
from multicourse.pretrain.corpus.prepare import known_tokenizer
from multicourse.pretrain.corpus.vocabulary import numbered_tokenizer
from multicourse.pretrain.cost import activations_per_token, operations_per_token, passes
from multicourse.pretrain.model.blueprint import Blueprint
from multicourse.pretrain.model.networks import Networks
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.start import StartModels, blueprint_of
from multicourse.train.gpus import GPUS
from multicourse.train.hardware import DTYPES
from multicourse.train.layout import split_batch

ENGINES = {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3}
BUCKET = 50_000_000  # gradients that the ZeRO presets send at once
PROCESS_BYTES = {"cpu": 0.5e9, "cuda": 2e9}  # the libraries; on a GPU also the vocabulary loss's chunks
DEEPSPEED_BYTES = 0.3e9  # fitted to CPU ranks
MOST_GATHERED = 10**9  # weights that ZeRO-3 keeps whole between their uses in a step
SLACK = 1.2  # for the activations' gradients, and the gaps that an allocator leaves

# Assumed, not measured. The slow and the fast end of the range:
SHARES_OF_PEAK = 0.2, 0.4
SECONDS_TO_QUEUE_A_LAYER = 2e-3, 0.5e-3  # forward and backward. A small model waits for the host, whatever the GPU.


@dataclass(frozen=True)
class Devices:
    kind: str  # cpu or cuda
    count: int
    precision: str


def estimate_for_gpus(settings: PretrainSettings) -> dict[str, Any]:
    """`--dry-run --gpu NAME`. It reads no text, and makes no weights of its own."""
    origin, gpu = StartModels.load(settings), GPUS[settings.gpu or ""]
    tokenizer = known_tokenizer(settings, origin.tokenizer) or numbered_tokenizer(settings.vocab_size)
    blueprint = blueprint_of(settings, origin, tokenizer)
    devices = Devices("cuda", settings.gpu_count, gpu.precision if settings.precision == "auto" else settings.precision)
    size, count = split_batch(settings, devices.count, devices.kind)
    say(
        f"Estimates for {devices.count} x {settings.gpu}, {devices.precision}, "
        f"{count} x {size} sequences a step each. Nothing was run."
    )
    memory = report_memory(blueprint, settings, devices, gpu.gigabytes)

    tokens = settings.batch_size * settings.seq_len
    operations = operations_per_token(blueprint, settings) * tokens
    slow, fast = _seconds_per_step(blueprint, settings, devices, operations, count)
    if minutes := settings.train_minutes:
        steps, seconds = [round(60 * minutes / slow), round(60 * minutes / fast)], [60 * minutes] * 2
        outcome = f"{steps[0]:,} to {steps[1]:,} steps in {duration(seconds[0])}"
    else:
        steps, seconds = [settings.steps] * 2, [settings.steps * fast, settings.steps * slow]
        outcome = f"{duration(seconds[0])} to {duration(seconds[1])} for {settings.steps:,} steps"
    say(
        f"Estimated time: {outcome}. A step has {operations / 1e12:,.3g} TFLOP, and this assumes "
        f"{SHARES_OF_PEAK[1]:.0%} to {SHARES_OF_PEAK[0]:.0%} of the GPUs' peak at best, with no wait for the network."
    )
    return {
        "dry_run": True,
        "gpu": settings.gpu,
        "world_size": devices.count,
        "precision": devices.precision,
        "operations_per_step": operations,
        "estimated_steps": steps,
        "estimated_hours": [own / 3600 for own in seconds],
        **memory,
    }


def report_memory(
    blueprint: Blueprint, settings: PretrainSettings, devices: Devices, gigabytes: float = math.inf
) -> dict[str, Any]:
    memory = memory_per_device(blueprint, settings, devices)
    rows = [
        [engine, f"{size / 1e9:.1f} GB", "too much" * (size > gigabytes * 2**30)] for engine, size in memory.items()
    ]
    say(table([["Estimated memory", "each device", ""], *rows]))
    if min(memory.values()) > gigabytes * 2**30:
        say("None would fit. Lower --micro-batch-size, or add --recompute-activations.")
    return {"estimated_memory_bytes": memory}


def memory_per_device(blueprint: Blueprint, settings: PretrainSettings, devices: Devices) -> dict[str, int]:
    """Bytes at a step's peak, under each engine."""
    trained, frozen = _parameters(blueprint, settings)
    number, ranks = DTYPES[devices.precision].itemsize, devices.count
    narrow = number if number < 4 else 0  # a second copy of each weight, in half precision
    tokens = split_batch(settings, ranks, devices.kind)[0] * settings.seq_len
    activations = SLACK * number * tokens * activations_per_token(blueprint, settings, on_gpu=devices.kind == "cuda")

    def state(stage: int) -> float:
        if stage == 0:  # in fp32: the weight, its gradient, two moments, and DDP's copy of the gradient
            return (16 + narrow + 4 * (ranks > 1)) * trained + (4 + narrow) * frozen
        total = trained + frozen
        weights = number * (total / ranks + min(total, MOST_GATHERED) if stage == 3 else total)
        gradients = number * trained / (ranks if stage >= 2 else 1)
        buckets = number * (2 * BUCKET + (stage == 3) * BUCKET) if trained > BUCKET else 2 * number * trained
        masters = 16 * trained / ranks  # in fp32: the weight, its gradient and two moments
        return DEEPSPEED_BYTES + weights + gradients + buckets + masters

    return {name: round(PROCESS_BYTES[devices.kind] + activations + state(stage)) for name, stage in ENGINES.items()}


def _seconds_per_step(
    blueprint: Blueprint, settings: PretrainSettings, devices: Devices, operations: float, micro_batches: int
) -> list[float]:
    gpu = GPUS[settings.gpu or ""]
    fp32_slowdown = 2 if gpu.precision == "bf16" else 8  # with TF32, or without
    peak = gpu.teraflops * 1e12 * devices.count / (fp32_slowdown if devices.precision == "fp32" else 1)
    operations *= 4 / 3 if settings.recompute_activations else 1
    # The courses share each call of a network.
    calls = {(own.is_generator, own.learns, own.is_correction): own.config for own in passes(blueprint, settings)}
    layers = micro_batches * sum(config.num_hidden_layers + 4 for config in calls.values())  # the ends count as four
    return [
        max(operations / (share * peak), layers * queueing)
        for share, queueing in zip(SHARES_OF_PEAK, SECONDS_TO_QUEUE_A_LAYER, strict=True)
    ]


def _parameters(blueprint: Blueprint, settings: PretrainSettings) -> tuple[int, int]:
    """How many are trained, and how many frozen."""
    with torch.device("meta"):
        networks = Networks(blueprint)
    if settings.freeze_generator:
        networks.freeze_generator()
    weights: list[nn.Parameter] = list(networks.parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    return trained, sum(weight.numel() for weight in weights) - trained
