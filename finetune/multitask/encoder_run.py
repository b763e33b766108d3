"""A run that takes an encoder and gives one: check everything, train, and save the encoder with its heads."""

import gc
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel

from multicourse.config.training import OptimiserSettings, TrainingSettings
from multicourse.console import counted, say
from multicourse.errors import InputError
from multicourse.finetune.folders import Work, resumed_loop
from multicourse.finetune.model.export import SourceModel, export_encoder
from multicourse.finetune.model.heads import SavedHeads
from multicourse.finetune.model.networks import labelled_config
from multicourse.finetune.multitask.settings import MixSettings
from multicourse.finetune.multitask.shared_encoder import SharedEncoder
from multicourse.finetune.recipe import enough_epochs, usual_rate
from multicourse.finetune.summaries import Summary
from multicourse.models.loading import TASK_MODEL, load_model
from multicourse.runs.folder import RunFolder, claim_run_folder, protect_inputs
from multicourse.train.cluster import Cluster, join_cluster
from multicourse.train.dry_run import dry_run
from multicourse.train.hardware import explaining_memory_errors
from multicourse.train.layout import Layout
from multicourse.train.snapshot import load_weights
from multicourse.train.stage import Metrics, Stage

CARD = """\
---
library_name: transformers
tags: [multicourse]
---

# An encoder from `multicourse {command}`

{parent}, trained {what}. {summary[steps]:,} steps at a learning rate of {summary[lr]:g}, with seed {summary[seed]}.

transformers' `AutoModel` loads the encoder, and `multicourse finetune --model FOLDER` trains it for a task.
heads.safetensors holds what sat on it, and heads.json describes that.
"""


class EncoderRun(ABC):
    """Making one reads and checks the data."""

    command: str
    unit = "sequences"  # what the loop counts as a batch
    fingerprint: Any  # of the data

    def __init__(self, settings: MixSettings) -> None:
        self.settings, self.origin = settings, SourceModel.load(settings.model)
        if getattr(self.origin.config, "is_encoder_decoder", False) and "bart" not in self.origin.config.model_type:
            raise InputError(f"{settings.model} is a {self.origin.config.model_type} model, and not an encoder.")

    @abstractmethod
    def heads(self) -> list[Any]:
        """As they start, each through `as_head`."""

    @abstractmethod
    def prepared(self) -> tuple[Stage[Any], TrainingSettings, Layout]: ...

    @abstractmethod
    def facts(self) -> Summary: ...

    @abstractmethod
    def saved_heads(self, model: SharedEncoder) -> tuple[SavedHeads, str]:
        """What goes beside the encoder, and for its card, how it was trained."""

    @abstractmethod
    def results(self, saved: Path, evaluation: Metrics, precision: str, cluster: Cluster) -> Summary: ...

    def settle(self, evaluation: Metrics) -> None:
        """Sees the evaluation of the weights that are about to be saved."""
        return

    def model(self) -> SharedEncoder:
        torch.manual_seed(self.settings.seed)
        config = labelled_config(self.origin.location, "", ["LABEL_0", "LABEL_1"], self.settings.dropout)
        return SharedEncoder(load_model(AutoModel, self.origin.location, config=config)[0], self.heads())

    def loop_settings(self, steps_per_epoch: float, **sizes: Any) -> TrainingSettings:
        settings = self.settings
        epochs = settings.epochs or enough_epochs(math.ceil(steps_per_epoch))
        return TrainingSettings.load(
            **settings.model_dump(include=set(OptimiserSettings.model_fields)) | sizes,
            steps=settings.steps or max(round(epochs * steps_per_epoch), 1),
            lr=settings.lr or usual_rate(self.origin.config),
        )

    def train(self, folder: RunFolder, cluster: Cluster, deadline: float, prepared: list[Any]) -> Summary:
        """Empties `prepared`, so that the device has room for the saved model."""
        stage, training, layout = prepared
        prepared.clear()
        loop = resumed_loop(stage, training, layout, cluster, folder)
        summary = loop.run(deadline) | {"lr": training.lr, "seed": training.seed} | self.facts()
        if not summary["finished"]:
            return summary
        position, weights = loop.position, loop.best_weights if loop.position.best_step else loop.engine.weights()
        evaluation = position.best_evaluation or position.evaluation
        del loop, stage
        gc.collect()
        self.settle(evaluation)

        def export() -> None:
            model = self.model()
            load_weights(model, weights)
            heads, what = self.saved_heads(model)
            card = CARD.format(command=self.command, parent=self.origin.quoted_name, what=what, summary=summary)
            export_encoder(folder.path / TASK_MODEL, model.base_model, heads, self.origin, card)

        cluster.on_main(export)
        summary |= {"best_step": position.best_step} if position.best_step else {}
        return summary | self.results(folder.path / TASK_MODEL, evaluation, layout.precision, cluster)


def train_encoder(command: str, settings: MixSettings, create: Callable[[], EncoderRun], less_memory: str) -> Summary:
    deadline = time.monotonic() + 60 * (settings.max_minutes or math.inf)
    protect_inputs(settings, settings.model)
    with explaining_memory_errors(less_memory), ExitStack() as stack:
        folder = None if settings.dry_run else stack.enter_context(claim_run_folder(settings, command))
        run = create()
        prepared: list[Any] = list(run.prepared())
        training, layout = prepared[1:]
        length = f"{training.train_minutes:g} min" if training.train_minutes else counted(training.steps, "step")
        say(f"{length} at rate {training.lr:g}, seed {training.seed}. Running on {layout.describe(run.unit)}.")
        cluster = stack.enter_context(join_cluster(even_alone=layout.deepspeed is not None))
        if folder is None:
            return run.facts() | dry_run(prepared[0], training, cluster, layout)
        path = cluster.on_main(lambda: folder.path)  # without --out, only rank 0 knows it
        work = Work(command, settings, run.origin.fingerprint, run.fingerprint)
        summary = work.done_in(
            path, cluster, lambda opened: run.train(opened, cluster, deadline, prepared), overwrite=settings.overwrite
        )
    if not summary["finished"]:
        say(f"Saved and stopped. To resume, run the same command with --out {path}")
    return summary
