"""CUDA graphs. A small model's kernels take less time to run than to queue, so they are recorded once and replayed."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from multicourse.errors import MulticourseError, first_line
from multicourse.train.hardware import device_memory
from multicourse.train.stage import Batch, StepOutput, tensors_of, with_tensors

GRAPH_DEVICES = ("cuda",)
MOST_GRAPHS = 16
LARGEST_SHARE = 1 / 3  # of the card's memory in use. Graphs need as much again, and a large model gains nothing

Work = Callable[[Batch, Tensor, bool], StepOutput]


class Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    output: StepOutput


class Graphs:
    """`work` may not wait for the device, and must add its gradients to tensors that stay in place."""

    def __init__(self, work: Work, device: torch.device) -> None:
        self._work, self._device = work, device
        self._graphs: dict[Hashable, Graph] = {}
        self._pool: Any = None

    def run(self, batch: Batch, factors: Tensor, measure: bool, constants: Hashable) -> StepOutput:
        """The output holds until the next call. `constants` is all else but tensors that the work depends on."""
        inputs = [*tensors_of(batch), factors]
        key = constants, measure, *(tensor.shape for tensor in inputs)
        if graph := self._graphs.get(key):
            for recorded, tensor in zip(graph.inputs, inputs, strict=True):
                recorded.copy_(tensor, non_blocking=True)
            graph.replay()
            return graph.output
        output = self._work(batch, factors, measure)  # which also compiles, checks and tunes the kernels
        if len(self._graphs) < MOST_GRAPHS and self._has_room:
            batch, factors = with_tensors(batch, lambda tensor: tensor.to(self._device, copy=True)), factors.clone()
            try:
                replay, recorded_output = self._record(lambda: self._work(batch, factors, measure))
            except RuntimeError as error:
                advice = "Add --no-graphs, and run it again."
                raise MulticourseError(f"Recording a CUDA graph failed: {first_line(error)}. {advice}") from error
            self._graphs[key] = Graph(replay, [*tensors_of(batch), factors], recorded_output)
        return output

    @cached_property
    def _has_room(self) -> bool:
        """Decided before the first recording. From then on the reserved memory includes the graphs' shared pool."""
        return torch.cuda.memory_reserved(self._device) < LARGEST_SHARE * device_memory(self._device)

    def _record(self, work: Callable[[], StepOutput]) -> tuple[Callable[[], None], StepOutput]:
        """Recording runs no kernel. The graphs share their memory, since only one runs at a time."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), self._pool):
            output = work()
        self._pool = graph.pool()
        return graph.replay, output
