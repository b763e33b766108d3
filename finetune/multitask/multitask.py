"""`multicourse multitask`: one encoder, a head for each task, and one task in each step (MT-DNN)."""

from pathlib import Path
from typing import Any

from torch import nn

from multicourse.config.training import TrainingSettings
from multicourse.console import counted, say
from multicourse.errors import InputError, did_you_mean
from multicourse.finetune.data.training_data import TrainingData
from multicourse.finetune.model.heads import Form
from multicourse.finetune.model.task_model import SavedModel
from multicourse.finetune.multitask.encoder_run import train_encoder
from multicourse.finetune.multitask.settings import MultitaskSettings
from multicourse.finetune.multitask.stage import Multitask
from multicourse.finetune.multitask.tasks_run import TasksRun
from multicourse.finetune.predict.evaluate import predictions_of
from multicourse.finetune.recipe import LESS_MEMORY, ROOM, USUAL_BATCH, shared_evenly
from multicourse.finetune.summaries import Summary, of_suite
from multicourse.finetune.task.metrics import result
from multicourse.finetune.task.task import is_built_in
from multicourse.train.cluster import Cluster
from multicourse.train.layout import Layout
from multicourse.train.stage import Metrics


def train_multitask(settings: MultitaskSettings) -> dict[str, Any]:
    """Train one encoder on several tasks, or resume doing so. Under a launcher, every rank calls it."""
    return train_encoder(MultitaskRun.command, settings, lambda: MultitaskRun(settings), LESS_MEMORY)


class MultitaskRun(TasksRun):
    command = "multitask"
    settings: MultitaskSettings

    def batch_size(self, data: TrainingData) -> int:
        return self.settings.batch_size or shared_evenly(USUAL_BATCH)

    def form(self, data: TrainingData) -> Form:
        is_pair = data.task.kind == "classification" and len(data.train[0].texts) == 2
        return "san" if is_pair and self.settings.pair_head == "san" else "stock"

    def heads(self) -> list[Any]:
        heads = super().heads()
        numbers = dict(zip(self.tasks, self.mix.heads, strict=True))
        for name, rate in self.settings.task_dropout.items():
            if name in numbers:
                for layer in (module for module in heads[numbers[name]].modules() if isinstance(module, nn.Dropout)):
                    layer.p = rate
            elif not is_built_in(name):  # a preset may name tasks that the user left out
                raise InputError(f"--task-dropout: {name} is not one of --tasks.{did_you_mean(name, numbers)}")
        return heads

    def prepared(self) -> tuple[Multitask, TrainingSettings, Layout]:
        stage = Multitask(self.model(), self.mix, self.settings)
        steps = sum(loader.epochs.steps for loader in self.loaders)
        training = self.loop_settings(steps, batch_size=self.loaders[0].batch_size, seq_len=max(stage.widest, 8))
        shares = (f"{name} {share:.1%}" for name, share in zip(self.tasks, stage.order.shares, strict=True))
        say(f"An epoch is {counted(steps, 'step')}: {', '.join(shares)}.")
        return stage, training, Layout.plan(training, room=ROOM)

    def results(self, saved: Path, evaluation: Metrics, precision: str, cluster: Cluster) -> Summary:
        """The scores that are reported are those of the files, as `evaluate` would find them."""
        tasks = self.facts()["tasks"]
        for loader, (name, data) in zip(self.loaders, self.tasks.items(), strict=True):
            model = SavedModel.open(str(saved), head=name).load(loader.kind.usage, data.task.labels, precision, cluster)
            sets = {
                split: result(data.task, examples, predictions_of(model, examples, self.findings[name]))
                for split, examples in data.dev.items()
            }
            threshold = {"threshold": loader.kind.usage.threshold, "threshold_tuned_on_dev": True}
            tasks[name] |= sets["dev"] | {"sets": sets} | (threshold if data.task.unanswerable else {})
        return of_suite(tasks)
