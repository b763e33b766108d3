"""Multi-task learning as the training loop sees it. Each step is one batch of one task, the same on every rank."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from multicourse.finetune.loader import LOSS, TaskBatch, TaskLoader
from multicourse.finetune.model.networks import speed_up
from multicourse.finetune.model.task_model import logits_of
from multicourse.finetune.multitask.settings import MultitaskSettings
from multicourse.finetune.multitask.shared_encoder import SharedEncoder, head_of
from multicourse.finetune.summaries import mean_score
from multicourse.randomness import hashed
from multicourse.train.optimizer import LrPolicy
from multicourse.train.stage import Metrics, Stage, StageBatch, StepOutput

USUAL_TEMPERATURE = 2
FEWEST_IN_A_ROUND = 1000  # so that small sets still get their shares to 0.1%


class TaskOrder:
    """A series of rounds, each a shuffle in which every task has a fixed number of places."""

    def __init__(self, sizes: Sequence[int], power: float, seed: int, weights: Sequence[float] = (1,)) -> None:
        """Shares follow the sizes to this `power`. At 1 a round is exactly the sizes, and at 0 all tasks are equal."""
        self._quotas, self._seed, self._round = np.array(sizes), seed, -1
        if power != 1 or set(weights) != {1}:
            shares = (self._quotas / max(sizes)) ** power * weights
            self._quotas = np.ceil(shares / shares.sum() * max(sum(sizes), FEWEST_IN_A_ROUND)).astype(int)

    @property
    def shares(self) -> list[float]:
        return (self._quotas / self._quotas.sum()).tolist()

    def at(self, draw: int) -> tuple[int, int]:
        """The task, and how often it was drawn before."""
        number, place = divmod(draw, int(self._quotas.sum()))
        if number != self._round:
            tasks = np.repeat(np.arange(len(self._quotas)), self._quotas)
            shuffle = np.argsort(hashed(self._seed, "tasks", number, np.arange(len(tasks))))
            self._round, self._tasks = number, tasks[shuffle]
            self._earlier = np.empty_like(tasks)
            self._earlier[np.argsort(self._tasks, kind="stable")] = np.concatenate(list(map(np.arange, self._quotas)))
        task = int(self._tasks[place])
        return task, int(number * self._quotas[task] + self._earlier[place])


class Mix(NamedTuple):
    """Each task's loader, the number of its head, and its sampling weight."""

    loaders: Sequence[TaskLoader]
    heads: Sequence[int]
    weights: Sequence[float]

    @property
    def steps_per_epoch(self) -> int:
        return sum(loader.epochs.steps for loader in self.loaders)

    def order(self, power: float, seed: int) -> TaskOrder:
        return TaskOrder([loader.epochs.steps for loader in self.loaders], power, seed, self.weights)


class SeveralTasks(Stage[StageBatch]):
    """What stages with a head for each task share: figures by task, and heads that are idle while others learn."""

    model: SharedEncoder

    def __init__(self, model: SharedEncoder, mix: Mix) -> None:
        self.model, self.loaders, self.heads = model, mix.loaders, mix.heads
        self.loss_weights, self.headline = {LOSS: 1.0}, "mean"

    def step_output(self, task: int, loss: Tensor, count: int, outputs: Mapping[int, Any]) -> StepOutput:
        by_task = loss.new_zeros(len(self.loaders), 2)
        by_task[task, 0], by_task[task, 1] = loss.detach(), count
        return StepOutput({LOSS: loss}, {"by_task": by_task}, {(task, at): output for at, output in outputs.items()})

    def metrics(self, tallies: Mapping[str, Tensor]) -> Metrics:
        sums = zip(self.loaders, tallies["by_task"].tolist(), strict=True)
        return {f"loss/{loader.task.name}": loss / count for loader, (loss, count) in sums if count}

    def score_outputs(self, outputs: Mapping[tuple[int, int], Any]) -> Metrics:
        by_task: list[dict[int, Any]] = [{} for _ in self.loaders]
        for (task, place), output in outputs.items():
            by_task[task][place] = output
        figures: Metrics = {}
        for loader, task_outputs in zip(self.loaders, by_task, strict=True):
            for name, value in loader.score_outputs(task_outputs).items():
                figures[f"loss/{loader.task.name}" if name == "loss" else f"{loader.task.name}/{name}"] = value
        return figures

    def conclude(self, evaluation: Metrics) -> Metrics:
        """Each task counts once, whatever the size of its dev set."""
        tasks = [loader.task for loader in self.loaders]
        scores = [(task.kind, task.scored_by[0], evaluation[f"{task.name}/{task.scored_by[0]}"] or 0) for task in tasks]
        loss = fmean(evaluation.get(f"loss/{task.name}") or 0 for task in tasks)
        return evaluation | {"loss": loss, f"loss/{LOSS}": loss, "mean": mean_score(scores)}

    def lr_policy(self, parameter: str) -> LrPolicy:
        return LrPolicy() if (head := head_of(parameter)) is None else LrPolicy(part=f"head {head}")

    def other_heads(self, tasks: Collection[int]) -> list[str]:
        return [f"head {head}" for head in set(self.heads) - {self.heads[task] for task in tasks}]


class Multitask(SeveralTasks[TaskBatch]):
    def __init__(self, model: SharedEncoder, mix: Mix, settings: MultitaskSettings) -> None:
        super().__init__(model, mix)
        self.settings, self.optimizer, self._batch_size = settings, settings.optimizer, self.loaders[0].batch_size
        powers = {"proportional": 1, "uniform": 0, "temperature": 1 / (settings.temperature or USUAL_TEMPERATURE)}
        self.order = mix.order(powers[settings.sampling], settings.seed)
        self.widest = max(loader.widest for loader in self.loaders)
        speed_up(model, recompute=settings.recompute_activations)

    def batch(self, positions: range, progress: float) -> TaskBatch:
        task, (positions,) = self._in_its_task([positions])
        return replace(self.loaders[task].batch(positions), task=task)

    def batches(self, parts: Sequence[range], progress: float) -> list[TaskBatch]:
        task, parts = self._in_its_task(parts)
        if not self.settings.micro_batch_size:
            parts = self.loaders[task].join_parts(parts, self.widest)
        return [replace(self.loaders[task].batch(positions), task=task) for positions in parts]

    def held_out_batches(self, size: int, rank: int, ranks: int) -> Iterator[TaskBatch]:
        for task, loader in enumerate(self.loaders):
            yield from (replace(batch, task=task) for batch in loader.held_out_batches(size * self.widest, rank, ranks))

    def forward(self, batch: TaskBatch, measure: bool) -> StepOutput:
        loader = self.loaders[batch.task]
        logits = logits_of(partial(self.model, self.heads[batch.task]), loader.kind, batch.inputs, batch.features)
        loss = loader.kind.loss(logits, batch.features)
        return self.step_output(batch.task, loss, batch.counts[LOSS], loader.outputs(logits, batch))

    def idle_parts(self, step: int, progress: float) -> list[str]:
        return self.other_heads([self.order.at(step - 1)[0]])

    def _in_its_task(self, parts: Sequence[range]) -> tuple[int, list[range]]:
        """The task of one step, and the step's positions in that task's own order."""
        step = parts[0].start // self._batch_size
        task, earlier = self.order.at(step)
        shift = (earlier - step) * self._batch_size
        return task, [range(part.start + shift, part.stop + shift) for part in parts]
