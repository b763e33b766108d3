"""Several data sets under one encoder, as `multitask` and `meta` train on them: a loader and a head for each."""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import or_
from typing import Any

from multicourse.finetune.data.training_data import TrainingData
from multicourse.finetune.loader import TaskLoader
from multicourse.finetune.model.export import SourceModel
from multicourse.finetune.model.heads import Form, Head, SavedHeads
from multicourse.finetune.model.networks import rescale_output
from multicourse.finetune.model.start import first_network, saved_head, training_kind
from multicourse.finetune.multitask.settings import MixSettings
from multicourse.finetune.multitask.shared_encoder import SharedEncoder, as_head
from multicourse.finetune.multitask.stage import Mix
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.leakage import TrainedOn
from multicourse.runs.folder import Summary
from multicourse.train.stage import Metrics


class TaskSet:
    def __init__(
        self,
        tasks: Mapping[str, TrainingData],
        settings: MixSettings,
        source: SourceModel,
        batch_size: Callable[[TrainingData], int],
    ) -> None:
        self.tasks, self.settings, self.source = tasks, settings, source
        self.findings = {name: Findings(data.findings) for name, data in tasks.items()}
        self.loaders = [self._loader(data, batch_size(data)) for data in tasks.values()]
        designs = [self._head_design(data) for data in tasks.values()]
        head_numbers = list(map(list(dict.fromkeys(designs)).index, designs))
        self.mix = Mix(self.loaders, head_numbers, [settings.task_weights.get(name, 1) for name in tasks])
        self.steps_per_epoch = sum(loader.epochs.steps for loader in self.loaders)

    def first_heads(self, new_form: Callable[[TrainingData], Form] = lambda _: "stock") -> list[Any]:
        heads: list[Any] = []
        for loader, data, number in zip(self.loaders, self.tasks.values(), self.mix.heads, strict=True):
            if number == len(heads):  # the first of the tasks that share it
                saved, form = saved_head(self.source, data.task), new_form(data)
                saved = saved if saved and form in ("stock", saved.form) else None
                network, _ = first_network(self.source, loader.kind, data.task, saved, self.settings.dropout, form)
                heads.append(as_head(network))
        return heads

    def facts(self) -> dict[str, Summary]:
        tasks = {}
        for name, data in self.tasks.items():
            facts = data.task.facts({"train": len(data.train)} | {split: len(rows) for split, rows in data.dev.items()})
            subsets = list(dict.fromkeys([*facts["subsets"], *data.sampled]))
            tasks[name] = facts | {"subsets": subsets, "held_out": data.held_out, "data": self.findings[name]}
        return tasks

    def trained_on(self) -> TrainedOn:
        return reduce(or_, (TrainedOn.from_examples(data.task, data.train) for data in self.tasks.values()))

    def tune_thresholds(self, evaluation: Metrics) -> None:
        for loader in self.loaders:
            loader.kind.tune(loader.task, evaluation, f"{loader.task.name}/")

    def saved_heads(self, model: SharedEncoder) -> tuple[SavedHeads, str]:
        heads = {}
        for loader, network in zip(self.loaders, (model.heads[number] for number in self.mix.heads), strict=True):
            rescale_output(network, loader.kind.spread, loader.kind.mean)
            heads[loader.task.name] = Head.from_network(network, loader.task, loader.kind.usage)
        return SavedHeads(heads), "on " + ", ".join(f"`{name}`" for name in heads)

    def _head_design(self, data: TrainingData) -> object:
        """Equal for tasks that share a head. One that is saved with a task's scale or thresholds is never shared."""
        task = data.task
        is_shared = self.settings.share_head and not (task.spec.has_scale or task.spec.has_label_sets)
        return (task.kind, *task.outputs, len(data.train[0].texts)) if is_shared else task.name

    def _loader(self, data: TrainingData, batch_size: int) -> TaskLoader:
        kind = training_kind(self.settings, data.task, data.train, self.source)
        order: dict[str, Any] = self.settings.model_dump(include={"seed", "candidates"}) | {"batch_size": batch_size}
        return TaskLoader(kind, data.task, data.train, data.dev["dev"], self.findings[data.task.name], **order)


def task_fingerprints(tasks: Mapping[str, TrainingData]) -> list[list[str]]:
    return [[name, data.fingerprint] for name, data in tasks.items()]
