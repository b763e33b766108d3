"""Fine-tuning as the training loop sees it: batches, a forward pass and scores."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from multicourse.finetune.loader import LOSS, Feed, TaskBatch
from multicourse.finetune.model.networks import depths, keep_output_exact, speed_up
from multicourse.finetune.model.task_model import logits_of
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.summaries import upwards
from multicourse.train.optimizer import Pace
from multicourse.train.stage import Metrics, Outcome, Stage


class Finetuning(Stage[TaskBatch]):
    def __init__(self, network: Any, feed: Feed, settings: FinetuneSettings) -> None:
        self.model, self.feed, self.settings = network, feed, settings
        self.loss_weights, self.headline, self.patience = {LOSS: 1.0}, feed.task.scored_by[0], settings.patience
        self._depths = depths(network)
        keep_output_exact(network)
        speed_up(network, recompute=settings.recompute_activations)

    def batch(self, positions: range, progress: float) -> TaskBatch:
        return self.feed.batch(positions)

    def held_out_batches(self, size: int, rank: int, ranks: int) -> Iterator[TaskBatch]:
        return self.feed.held_out_batches(size * self.feed.longest, rank, ranks)

    def forward(self, batch: TaskBatch, measure: bool) -> Outcome:
        logits = logits_of(self.model, self.feed.kind, batch.inputs, batch.features)
        return Outcome({LOSS: self.feed.kind.loss(logits, batch.features)}, outputs=self.feed.outputs(logits, batch))

    def metrics(self, tallies: Mapping[str, Tensor]) -> Metrics:
        return {}

    def judge(self, outputs: Mapping[int, Any]) -> Metrics:
        judged = self.feed.judge(outputs)
        return judged | ({f"loss/{LOSS}": judged["loss"]} if "loss" in judged else {})

    def merit(self, evaluation: Metrics) -> list[float]:
        """The loss breaks ties, as between early epochs that all guess one class."""
        name, loss = self.headline, evaluation["loss"]
        score = evaluation.get(f"best_{name}", evaluation[name])  # for answers, at the threshold that will be saved
        return [-math.inf] if score is None or loss is None else [upwards(name, score), -loss]

    def pace(self, parameter: str) -> Pace:
        return Pace(scale=self.settings.layer_decay ** self._depths[parameter])
