"""Fine-tuning as the training loop sees it: batches, a forward pass and scores."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from multicourse.finetune.loader import LOSS, TaskBatch, TaskLoader
from multicourse.finetune.model.networks import depths, keep_output_exact, speed_up
from multicourse.finetune.model.task_model import logits_of
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.summaries import upwards
from multicourse.train.optimizer import LrPolicy
from multicourse.train.stage import Metrics, Stage, StepOutput


class Finetuning(Stage[TaskBatch]):
    def __init__(self, network: Any, loader: TaskLoader, settings: FinetuneSettings) -> None:
        self.model, self.loader, self.settings = network, loader, settings
        self.loss_weights, self.headline, self.patience = {LOSS: 1.0}, loader.task.scored_by[0], settings.patience
        self._depths = depths(network)
        keep_output_exact(network)
        speed_up(network, recompute=settings.recompute_activations)

    def batch(self, positions: range, progress: float) -> TaskBatch:
        return self.loader.batch(positions)

    def held_out_batches(self, size: int, rank: int, ranks: int) -> Iterator[TaskBatch]:
        return self.loader.held_out_batches(size * self.loader.longest, rank, ranks)

    def forward(self, batch: TaskBatch, measure: bool) -> StepOutput:
        logits = logits_of(self.model, self.loader.kind, batch.inputs, batch.features)
        return StepOutput(
            {LOSS: self.loader.kind.loss(logits, batch.features)}, outputs=self.loader.outputs(logits, batch)
        )

    def metrics(self, tallies: Mapping[str, Tensor]) -> Metrics:
        return {}

    def score_outputs(self, outputs: Mapping[int, Any]) -> Metrics:
        judged = self.loader.score_outputs(outputs)
        return judged | ({f"loss/{LOSS}": judged["loss"]} if "loss" in judged else {})

    def merit(self, evaluation: Metrics) -> list[float]:
        """The loss breaks ties, as between early epochs that all guess one class."""
        name, loss = self.headline, evaluation["loss"]
        score = evaluation.get(f"best_{name}", evaluation[name])  # for answers, at the threshold that will be saved
        return [-math.inf] if score is None or loss is None else [upwards(name, score), -loss]

    def lr_policy(self, parameter: str) -> LrPolicy:
        return LrPolicy(scale=self.settings.layer_decay ** self._depths[parameter])
