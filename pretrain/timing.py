"""How fast these devices train an encoder of some width, from timing a few passes through its layers."""

import copy
import time
from typing import Any

import torch
from transformers import AutoModel

from multicourse.models.packed import encode_packed, longest_input
from multicourse.pretrain.cost import Pass
from multicourse.pretrain.sizes import Speed
from multicourse.train.cluster import Cluster
from multicourse.train.hardware import autocast, emulated_matmul, tensor_float_32, tune_for_cpu

TOKENS = {"cpu": 2048, "cuda": 32768}  # in a pass
LAYERS, LENGTH, VOCABULARY = 2, 64, 16
MOST_PASSES, ENOUGH_SECONDS = 6, 1.5
SHARE_OF_STEP = 0.9  # the rest goes to making batches, updating the weights, evaluating and saving


def timed_speed(cluster: Cluster, precision: str) -> Speed:
    """All ranks ask for the same encoders together, and all get the slowest rank's speed."""
    by_width: dict[int, float] = {}

    def speed(encoder: Any) -> float:
        if encoder.hidden_size not in by_width:
            (slowest,) = cluster.largest([seconds_an_operation(encoder, cluster.device, precision)])
            by_width[encoder.hidden_size] = SHARE_OF_STEP * cluster.size / slowest
        return by_width[encoder.hidden_size]

    return speed


def seconds_an_operation(encoder: Any, device: torch.device, precision: str) -> float:
    """In the fastest pass, since a busy moment should not shrink a whole run. The first pass chooses the kernels."""
    config = copy.deepcopy(encoder)
    config.num_hidden_layers, config.vocab_size = min(config.num_hidden_layers, LAYERS), VOCABULARY
    config.pad_token_id = config.bos_token_id = config.eos_token_id = config.cls_token_id = config.sep_token_id = 0
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[-LAYERS:]
    tune_for_cpu(device)
    body, length = AutoModel.from_config(config, dtype=torch.float32).to(device), min(LENGTH, longest_input(config))
    ids = torch.randint(2, VOCABULARY, (TOKENS[device.type] // length, length), device=device)
    times: list[float] = []
    while len(times) < MOST_PASSES and sum(times[1:]) < ENOUGH_SECONDS:
        started = time.perf_counter()
        with emulated_matmul(precision, device), tensor_float_32(device):
            with autocast(precision, device):
                total = encode_packed(body, ids, torch.ones_like(ids), max_spans=len(ids)).float().square().mean()
            total.backward()
        total.item()  # waits for a GPU
        times.append(time.perf_counter() - started)
    return min(times[1:]) / (ids.numel() * Pass(config, 1, detection_heads=0).operations(length))
