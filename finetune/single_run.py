"""One fine-tuning run: start or resume it, save its best weights as a model, and score that model."""

import gc
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from multicourse.config.training import TrainingSettings
from multicourse.console import counted, say
from multicourse.finetune.augment.augmenter import Augmenter
from multicourse.finetune.augment.on_the_fly import Varying
from multicourse.finetune.data.training_data import TrainingData
from multicourse.finetune.folders import PREDICTIONS, resumed_loop
from multicourse.finetune.loader import TaskLoader
from multicourse.finetune.model.export import SourceModel, export_model
from multicourse.finetune.model.start import first_network, saved_head, training_kind, tune_threshold
from multicourse.finetune.model.task_model import SavedModel
from multicourse.finetune.predict.evaluate import expect_all, predictions_of, write_all
from multicourse.finetune.predict.files import PredictionFile
from multicourse.finetune.recipe import ROOM, loop_settings
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.stage import Finetuning
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.metrics import result
from multicourse.finetune.task.subsets import subset
from multicourse.models.loading import TASK_MODEL
from multicourse.runs.folder import RunFolder
from multicourse.train.cluster import Cluster, join_cluster
from multicourse.train.dry_run import dry_run
from multicourse.train.layout import Layout
from multicourse.train.snapshot import load_weights


@dataclass
class SingleRun:
    settings: FinetuneSettings  # with nothing left open
    data: TrainingData
    origin: SourceModel
    augmenter: Augmenter | None = None
    interrupted: bool = False

    def __post_init__(self) -> None:
        settings, data = self.settings, self.data
        self.train = subset(data.train, data.task.kind, settings.seed, fraction=settings.fraction, shots=settings.shots)
        self.findings = Findings(data.findings)
        self.kind = training_kind(settings, data.task, self.train, self.origin)
        self.head = saved_head(self.origin, data.task, settings.head)

    def run(self, folder: RunFolder, deadline: float) -> dict[str, Any]:
        """All ranks call this, once the folder has been opened for the run."""
        stage, training, layout = self.prepared()
        with join_cluster(even_alone=layout.deepspeed is not None) as cluster:
            loop = resumed_loop(stage, training, layout, cluster, folder)
            summary = loop.run(deadline) | self._facts()
            self.interrupted, best, weights = loop.interrupted, loop.position, loop.best_weights
            del loop, stage
            gc.collect()  # the device needs room for the saved model, and then for the next run
            if not summary["finished"]:
                return summary

            task = self.data.task
            tune_threshold(self.kind, task, best.best_evaluation)
            if task.unanswerable:
                summary |= {"threshold": self.kind.usage.threshold, "threshold_tuned_on_dev": True}
            summary |= {
                "best_step": best.best_step,
                "stopped_early": best.step < training.steps and not training.train_minutes,
            }

            def export() -> None:
                network, has_trained_head = self._network()
                load_weights(network, weights)
                facts = summary | {"head_seed": None if has_trained_head else self._head_seed}
                export_model(
                    folder.path / TASK_MODEL, network, self.kind, task, self.origin, facts, best.best_evaluation
                )

            cluster.on_main(export)
            sets = self._score_saved_model(folder, layout.precision, cluster)
        return summary | sets["dev"] | {"sets": sets, "data": self.findings}

    def rehearse(self) -> dict[str, Any]:
        stage, training, layout = self.prepared()
        with join_cluster(even_alone=layout.deepspeed is not None) as cluster:
            return self._facts() | dry_run(stage, training, cluster, layout, copies=4)

    def prepared(self) -> tuple[Finetuning, TrainingSettings, Layout]:
        settings, task, kind = self.settings, self.data.task, self.kind
        network, has_trained_head = self._network()
        order = settings.model_dump(include={"batch_size", "seed", "candidates"})
        if settings.augment:
            order["vary"] = Varying(
                self.augmenter or Augmenter.load(settings), settings.augment, kind, task, self.train
            )
        loader = TaskLoader(kind, task, self.train, self.data.dev["dev"], self.findings, **order)
        stage, training = (
            Finetuning(network, loader, settings),
            loop_settings(settings, loader.epochs.steps, loader.widest),
        )
        layout = Layout.plan(training, room=ROOM)
        length = f"{training.train_minutes:g} min" if training.train_minutes else counted(training.steps, "step")
        trained = f"the head for {self.head.task.name}" if self.head else "its own head"
        say(
            f"{task.title or task.name}: {len(self.train):,} examples"
            + f" in {loader.inputs:,} windows" * (loader.inputs > len(self.train))
            + f", {length} ({loader.epochs.steps:,} an epoch) at rate {training.lr:g}, seed {settings.seed}, "
            f"from {trained if has_trained_head else 'a new head'}. Running on {layout.describe()}."
        )
        return stage, training, layout

    @property
    def _head_seed(self) -> int:
        return self.settings.seed if self.settings.head_seed is None else self.settings.head_seed

    def _network(self) -> tuple[Any, bool]:
        torch.manual_seed(self._head_seed)
        return first_network(self.origin, self.kind, self.data.task, self.head, self.settings.dropout)

    def _facts(self) -> dict[str, Any]:
        settings, data, task = self.settings, self.data, self.data.task
        sizes = {"train": len(self.train)} | {name: len(examples) for name, examples in data.dev.items()}
        return task.facts(sizes) | {
            "held_out": data.held_out,
            "lr": settings.lr[0],
            "epochs": None if settings.steps or settings.train_minutes else settings.epochs[0],
            "batch_size": settings.batch_size,
            "seed": settings.seed,
        }

    def _score_saved_model(self, folder: RunFolder, precision: str, cluster: Cluster) -> dict[str, Any]:
        """The scores that are reported are those of the files, as `evaluate` would find them."""
        task, saved = self.data.task, SavedModel.open(str(folder.path / TASK_MODEL))
        model, sets = saved.load(self.kind.usage, task.labels, precision, cluster), {}
        for name, examples in self.data.dev.items():
            predictions = predictions_of(model, examples, self.findings)
            sets[name] = result(task, examples, predictions)
            out = PredictionFile(folder.path / PREDICTIONS / f"{name}.jsonl", task.kind, task.labels)
            expect_all(out, examples)
            cluster.on_main(partial(write_all, out, examples, predictions))
        return sets
