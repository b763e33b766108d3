"""A run's weights and optimiser state, whole in fp32 whatever the device layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from multicourse.errors import InputError


@dataclass(frozen=True)
class Snapshot:
    weights: dict[str, Tensor]  # by parameter name; a tied tensor appears once
    moments: dict[str, Tensor]  # by <parameter name>/<moment>
    notes: dict[str, Any]  # the counters of the engine and the loop
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights at the best evaluation, if the stage keeps them


@torch.no_grad()
def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    parameters = dict(model.named_parameters())
    if {name: weight.shape for name, weight in weights.items()} != {name: p.shape for name, p in parameters.items()}:
        raise InputError("The checkpoint does not fit the run's model. Are they from different runs?")
    for name, parameter in parameters.items():
        parameter.copy_(weights[name])
