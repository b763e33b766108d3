"""Adding up micro-batches and ranks into the figures of a step or an evaluation."""

from typing import Any

from torch import Tensor

from multicourse.train.cluster import Cluster
from multicourse.train.stage import Batch, Metrics, Stage, StepOutput


class Tally:
    def __init__(self, stage: Stage[Any], cluster: Cluster) -> None:
        self._stage, self._cluster = stage, cluster
        self._sums: dict[str, Tensor | int] = {}
        self._outputs: dict[int, Any] = {}

    def add(self, batch: Batch, outcome: StepOutput) -> None:
        self._outputs |= outcome.outputs
        sums: dict[str, Tensor | int] = {**outcome.tallies}
        for loss in self._stage.loss_weights:
            sums |= {f"sum/{loss}": outcome.losses[loss], f"count/{loss}": batch.counts[loss]}
        for name, value in sums.items():
            self._sums[name] = self._sums.get(name, 0) + value

    def metrics(self) -> Metrics:
        """All ranks call this together."""
        totals, weights = self._cluster.total(self._sums), self._stage.loss_weights
        means = {loss: float(totals[f"sum/{loss}"] / totals[f"count/{loss}"].clamp(min=1)) for loss in weights}
        return {
            "loss": sum(weights[loss] * mean for loss, mean in means.items()),
            **{f"loss/{loss}": mean for loss, mean in means.items()},
            **self._stage.metrics(totals),
        }

    def evaluation(self) -> Metrics:
        """`metrics`, with the stage's judgement of the outputs. All ranks call this together."""
        return self._stage.conclude(self.metrics() | self._stage.score_outputs(self._cluster.merged(self._outputs)))
