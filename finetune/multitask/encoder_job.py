"""A run that takes an encoder and gives one, with its heads beside it. `multitask` and `meta` are such runs."""

import math
from abc import abstractmethod
from functools import cached_property
from typing import Any, TypeVar

import torch
from transformers import AutoModel

from multicourse.config.training import OptimiserSettings, TrainingSettings
from multicourse.console import counted, say
from multicourse.errors import InputError
from multicourse.finetune.inputs import DATA, MODEL
from multicourse.finetune.job import FREE_TO_CHANGE
from multicourse.finetune.model.export import SourceModel, export_encoder
from multicourse.finetune.model.heads import SavedHeads
from multicourse.finetune.model.networks import labelled_config
from multicourse.finetune.multitask.settings import MixSettings
from multicourse.finetune.multitask.shared_encoder import SharedEncoder
from multicourse.finetune.recipe import enough_epochs, usual_lr
from multicourse.finetune.task.leakage import TrainedOn
from multicourse.models.loading import TASK_MODEL, load_model
from multicourse.runs.driver import Plan
from multicourse.runs.folder import RunFolder, Summary
from multicourse.runs.training import Trained, Training, TrainingJob
from multicourse.train.engine import load_weights
from multicourse.train.layout import Layout
from multicourse.train.stage import Stage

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

EncoderSettings = TypeVar("EncoderSettings", bound=MixSettings)


class EncoderJob(TrainingJob[EncoderSettings]):
    free_to_change = FREE_TO_CHANGE
    batch_unit = "sequences"  # what the loop's batch is made of

    @abstractmethod
    def data_fingerprint(self) -> Any: ...

    @abstractmethod
    def first_heads(self) -> list[Any]:
        """As they start, each through `as_head`."""

    @abstractmethod
    def saved_heads(self, model: SharedEncoder) -> tuple[SavedHeads, str]:
        """What goes beside the encoder, and for its card, how it was trained."""

    @abstractmethod
    def trained_on(self) -> TrainedOn: ...

    @cached_property
    def source(self) -> SourceModel:
        source = SourceModel.load(self.settings.model)
        if getattr(source.config, "is_encoder_decoder", False) and "bart" not in source.config.model_type:
            raise InputError(f"{self.settings.model} is a {source.config.model_type} model, and not an encoder.")
        return source

    def plan(self, saved: RunFolder | None) -> Plan:
        return Plan({MODEL: self.source.fingerprint, DATA: self.data_fingerprint()})

    def first_model(self) -> SharedEncoder:
        torch.manual_seed(self.settings.seed)
        config = labelled_config(self.source.location, "", ["LABEL_0", "LABEL_1"], self.settings.dropout)
        return SharedEncoder(load_model(AutoModel, self.source.location, config=config)[0], self.first_heads())

    def loop_settings(self, steps_per_epoch: float, **sizes: Any) -> TrainingSettings:
        settings = self.settings
        epochs = settings.epochs or enough_epochs(math.ceil(steps_per_epoch))
        return TrainingSettings.load(
            **settings.model_dump(include=set(OptimiserSettings.model_fields)) | sizes,
            steps=settings.steps or max(round(epochs * steps_per_epoch), 1),
            lr=settings.lr or usual_lr(self.source.config),
        )

    def announced(self, stage: Stage[Any], loop: TrainingSettings, layout: Layout, facts: Summary) -> Training:
        length = f"{loop.train_minutes:g} min" if loop.train_minutes else counted(loop.steps, "step")
        devices = layout.describe(self.batch_unit)
        say(f"{length} at a learning rate of {loop.lr:g}, seed {loop.seed}. Running on {devices}.")
        return Training(stage, loop, layout, {"lr": loop.lr, "seed": loop.seed} | facts)

    def export(self, folder: RunFolder, trained: Trained) -> None:
        model = self.first_model()
        load_weights(model, trained.weights)
        heads, what = self.saved_heads(model)
        card = CARD.format(command=self.command, parent=self.source.quoted_name, what=what, summary=trained.summary)
        export_encoder(folder.path / TASK_MODEL, model.base_model, heads, self.source, card, self.trained_on())
