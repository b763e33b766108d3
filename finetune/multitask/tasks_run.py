"""What `multitask` and `meta` share when their tasks are data sets: a feed and a head for each."""

from abc import abstractmethod
from typing import Any

from multicourse.finetune.data.training_data import TrainingData
from multicourse.finetune.kinds.sentences import Regression
from multicourse.finetune.loader import TaskLoader
from multicourse.finetune.model.heads import Form, Head, SavedHeads
from multicourse.finetune.model.networks import rescale_output
from multicourse.finetune.model.start import first_network, saved_head, training_kind, tune_threshold
from multicourse.finetune.multitask.encoder_run import EncoderRun
from multicourse.finetune.multitask.mix import read_mix
from multicourse.finetune.multitask.settings import MixSettings
from multicourse.finetune.multitask.shared_encoder import SharedEncoder, as_head
from multicourse.finetune.multitask.stage import Mix
from multicourse.finetune.summaries import Summary
from multicourse.finetune.task.findings import Findings
from multicourse.train.stage import Metrics


class TasksRun(EncoderRun):
    def __init__(self, settings: MixSettings) -> None:
        self.tasks = read_mix(settings)
        super().__init__(settings)
        self.fingerprint = [[name, data.fingerprint] for name, data in self.tasks.items()]
        self.findings = {name: Findings(data.findings) for name, data in self.tasks.items()}
        self.loaders = [self._feed(data) for data in self.tasks.values()]
        designs = [self._design(data) for data in self.tasks.values()]
        distinct = list(dict.fromkeys(designs))
        self.mix = Mix(
            self.loaders,
            list(map(distinct.index, designs)),
            [settings.task_weights.get(name, 1) for name in self.tasks],
        )

    @abstractmethod
    def batch_size(self, data: TrainingData) -> int: ...

    def form(self, data: TrainingData) -> Form:
        """That of a new head."""
        return "stock"

    def heads(self) -> list[Any]:
        heads: list[Any] = []
        for loader, data, number in zip(self.loaders, self.tasks.values(), self.mix.heads, strict=True):
            if number < len(heads):
                continue
            saved, form = saved_head(self.origin, data.task), self.form(data)
            saved = saved if saved and form in ("stock", saved.form) else None
            network, _ = first_network(self.origin, loader.kind, data.task, saved, self.settings.dropout, form)
            heads.append(as_head(network))
        return heads

    def facts(self) -> Summary:
        tasks = {}
        for name, data in self.tasks.items():
            task, sizes = data.task, {"train": len(data.train)} | {split: len(own) for split, own in data.dev.items()}
            facts = task.facts(sizes)
            subsets = list(dict.fromkeys([*facts["subsets"], *data.sampled]))
            tasks[name] = facts | {"subsets": subsets, "held_out": data.held_out, "data": self.findings[name]}
        return {"tasks": tasks}

    def settle(self, evaluation: Metrics) -> None:
        for loader in self.loaders:
            tune_threshold(loader.kind, loader.task, evaluation, f"{loader.task.name}/")

    def saved_heads(self, model: SharedEncoder) -> tuple[SavedHeads, str]:
        heads = {}
        for loader, network in zip(self.loaders, (model.heads[number] for number in self.mix.heads), strict=True):
            if isinstance(loader.kind, Regression):
                rescale_output(network, loader.kind.spread, loader.kind.mean)
            heads[loader.task.name] = Head.from_network(network, loader.task, loader.kind.usage)
        return SavedHeads(heads), "on " + ", ".join(f"`{name}`" for name in heads)

    def _design(self, data: TrainingData) -> object:
        """Equal for tasks that share a head. Numbers have each task's own scale."""
        task = data.task
        is_shared = self.settings.share_head and task.kind != "regression"
        return (task.kind, *task.outputs, len(data.train[0].texts)) if is_shared else task.name

    def _feed(self, data: TrainingData) -> TaskLoader:
        settings, kind = self.settings, training_kind(self.settings, data.task, data.train, self.origin)
        order: dict[str, Any] = {
            "batch_size": self.batch_size(data),
            "seed": settings.seed,
            "candidates": settings.candidates,
        }
        return TaskLoader(kind, data.task, data.train, data.dev["dev"], self.findings[data.task.name], **order)
