"""Meta-learning in which each task is a data set with a head of its own (Dou et al. 2019)."""

from collections.abc import Iterator
from typing import Any

import torch

from multicourse.finetune.loader import TaskLoader, Unit
from multicourse.finetune.meta.outer import Outer, Trial, inner_steps
from multicourse.finetune.multitask.stage import Mix, SeveralTasks
from multicourse.train.optimizer import LrPolicy
from multicourse.train.stage import StepOutput


class OnTasks(SeveralTasks[Trial]):
    def __init__(self, outer: Outer, mix: Mix, target: int | None) -> None:
        super().__init__(outer.model, mix)
        self.outer, self.settings, self.decay, self._target = outer, outer.settings, outer.settings.decay, target
        power = 1 if self.settings.sampling == "proportional" else 0
        self.order = mix.order(power, self.settings.seed)

    def batch(self, positions: range, progress: float) -> Trial:
        task, earlier = self._drawn(positions.start, progress)
        return Trial(self.heads[task], *self._batches(self.loaders[task], earlier), progress, task=task)

    def held_out_batches(self, size: int, rank: int, ranks: int) -> Iterator[Trial]:
        """Every rank adapts to each task alike, and then scores its share of the dev set."""
        for task, loader in enumerate(self.loaders):
            places = list(range(rank, len(loader.dev_features), ranks))
            query = [[loader.dev_features[at]] for at in places]
            support, count = self._batches(loader, 0)[0], sum(map(loader.kind.count, query))
            yield Trial(self.heads[task], support, query, held_out=places, count=count, task=task)

    def forward(self, batch: Trial, measure: bool) -> StepOutput:
        kind = self.loaders[batch.task].kind
        if batch.held_out is None:
            return self.outcome(batch.task, self.outer.loss(batch, kind), 1, {})
        problem, weights = self.outer.adapted(batch, kind)
        places = {id(feature): at for (feature,), at in zip(batch.query, batch.held_out, strict=True)}
        loss, outputs = torch.zeros((), device=problem.device), dict[int, Any]()
        for piece in problem.pieces(batch.query):
            logits = piece.logits(weights)
            loss += kind.loss(logits, piece.features)
            finite = logits.nan_to_num(0, 0, 0).cpu().numpy()  # the loss shows a run gone wrong
            answers = kind.outputs(finite, piece.features)
            outputs |= {places[id(feature)]: output for feature, output in zip(piece.features, answers, strict=True)}
        return self.outcome(batch.task, loss, batch.count, outputs)

    def lr_policy(self, parameter: str) -> LrPolicy:
        return self.outer.lr_policy(parameter) or super().lr_policy(parameter)

    def idle_parts(self, step: int, progress: float) -> list[str]:
        size = self.settings.tasks_per_step
        return self.all_but({self._drawn(draw, progress)[0] for draw in range((step - 1) * size, step * size)})

    def _drawn(self, draw: int, progress: float) -> tuple[int, int]:
        if self._target is not None and progress >= 1 - self.settings.target_share:
            return self._target, draw
        return self.order.at(draw)

    def _batches(self, loader: TaskLoader, draw: int) -> tuple[list[list[Unit]], list[Unit]]:
        """The support batches and the query. All are of one epoch, so the query has none of the support's examples."""
        steps, queries = inner_steps(self.settings), int(self.settings.algorithm != "reptile")
        taken = min(steps + queries, loader.epochs.steps)
        epoch, turn = divmod(draw, loader.epochs.steps // taken)
        first, size = epoch * loader.epochs.steps + turn * taken, loader.batch_size
        batches = [loader.drawn(range(at * size, (at + 1) * size)) for at in range(first, first + taken)]
        query = batches.pop() if queries else []
        return [batches[step % len(batches)] for step in range(steps)], query
