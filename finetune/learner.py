"""The networks of one fine-tuning run: where each starts, how it is trained, and what it predicts."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from multicourse.finetune.augment.augmenter import OnTheFlyAugmenter
from multicourse.finetune.defaults import MICRO_BATCH_SCALE, RecipeParts, loop_settings
from multicourse.finetune.inputs import TaskInputs
from multicourse.finetune.kinds.base import Kind, WholeText
from multicourse.finetune.loader import TaskLoader
from multicourse.finetune.model.fitting import fit_head
from multicourse.finetune.model.heads import Head
from multicourse.finetune.model.networks import rescale_output
from multicourse.finetune.model.start import first_network, saved_head, training_kind
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.stage import LOGIT_SCALE, Finetuning
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.findings import Findings, text_key
from multicourse.finetune.task.task import Task
from multicourse.finetune.unlabelled import soft_targets, with_dropped_tokens
from multicourse.runs.training import Training
from multicourse.train.engine import load_weights
from multicourse.train.layout import Layout
from multicourse.train.stage import Metrics

# Training adds this share of the classes' log frequencies to the logits, so the model learns only the rest of them.
FREQUENCY_DISCOUNT = 0.5
SHARPENING = 2  # a model learns its own probabilities to this power, or it would have nothing to learn


@dataclass
class Learner:
    settings: FinetuneSettings  # with nothing left open
    recipe: RecipeParts
    inputs: TaskInputs
    train: list[Example]
    has_trained_head: bool = False  # known once a network has been made

    @property
    def task(self) -> Task:
        return self.inputs.data.task

    @cached_property
    def kind(self) -> Kind:
        settings = self.settings
        if settings.recipe == "plain":
            settings = settings.replace(long_texts=settings.long_texts or "cut")
        return training_kind(settings, self.task, self.train, self.inputs.source)

    @cached_property
    def head(self) -> Head | None:
        return saved_head(self.inputs.source, self.task, self.settings.head)

    @cached_property
    def rows(self) -> list[Example]:
        """What the network trains on. Under a fitted head, each label's name is one more row of its class."""
        names = named_classes(self.task.labels) if self.recipe.fits_head else []
        scored = set(map(text_key, self.inputs.scored_rows))
        return [*self.train, *(name for name in names if text_key(name) not in scored)]

    def with_rows(self, more: Sequence[Example]) -> "Learner":
        """It reads and answers as this one does, with the same scale and threshold."""
        learner = replace(self, train=[*self.train, *more])
        learner.kind = self.kind
        return learner

    def new_network(self) -> Any:
        """Before any head is fitted."""
        torch.manual_seed(self.settings.head_seed)
        network, self.has_trained_head = first_network(
            self.inputs.source,
            self.kind,
            self.task,
            self.head,
            self.settings.dropout,
            "pooled" if self.recipe.pools else "stock",
        )
        return network

    def describe_head(self) -> str:
        if self.recipe.fits_head:
            return "a head fitted to the frozen encoder"
        if self.head:
            return f"the head for {self.head.task.name}"
        return "its own head" if self.has_trained_head else "a new head"

    def start(self) -> Any:
        network = self.new_network()
        if self.recipe.fits_head:
            fit_head(network, self.kind, self.rows, self.inputs.frozen)
            rescale_output(network, 1, self._log_frequencies(1 - FREQUENCY_DISCOUNT) or 0)
        return network

    def network(self, weights: Mapping[str, Tensor], evaluation: Metrics | None = None) -> Any:
        """With these weights, and calibrated as their `evaluation` says."""
        network = self.new_network()
        load_weights(network, weights)
        rescale_output(network, (evaluation or {}).get(LOGIT_SCALE) or 1, 0)
        return network

    def training(self, network: Any, dev: Sequence[Example], findings: Findings) -> Training:
        settings, teacher = self.settings, self.inputs.teacher
        vary: Callable[..., Any] | None = self._token_dropout if teacher and isinstance(self.kind, WholeText) else None
        if settings.augment:
            vary = OnTheFlyAugmenter(self.inputs.augmenter(settings), settings.augment, self.kind, self.task, self.rows)
        loader = self._loader(self.rows, dev, findings, vary)
        is_soft = teacher and self.task.spec.has_classes
        targets = soft_targets(self.rows, self.task.labels, teacher.answers, 1) if teacher and is_soft else None
        offsets = self._log_frequencies(FREQUENCY_DISCOUNT)
        return self._planned(Finetuning(network, loader, settings, self.recipe, offsets=offsets, targets=targets))

    def self_training(self, network: Any, answers: Sequence[Prediction], dev: Sequence[Example]) -> Training:
        """One epoch over the rows and the unlabelled texts, of which these are the calibrated `answers`."""
        answered = list(zip(self.inputs.unlabelled, answers, strict=True))
        rows = [*self.rows, *(replace(text, target=answer.value) for text, answer in answered)]
        loader = self._loader(rows, dev, Findings(), self._token_dropout)
        settings = self.settings.replace(epochs=[1], steps=None, train_minutes=None, eval_every=None)
        targets = soft_targets(
            rows, self.task.labels, {text_key(text): answer for text, answer in answered}, SHARPENING
        )
        return self._planned(Finetuning(network, loader, settings, self.recipe, targets=targets))

    @cached_property
    def _token_dropout(self) -> Callable[..., Any]:
        return partial(with_dropped_tokens, special=self.inputs.source.tokenizer.all_special_ids)

    def _loader(
        self, rows: Sequence[Example], dev: Sequence[Example], findings: Findings, vary: Callable[..., Any] | None
    ) -> TaskLoader:
        order = self.settings.model_dump(include={"batch_size", "seed", "candidates"})
        return TaskLoader(self.kind, self.task, rows, dev, findings, **order, vary=vary)

    def _planned(self, stage: Finetuning) -> Training:
        loop = loop_settings(stage.settings, stage.loader.epochs.steps, stage.loader.widest)
        return Training(stage, loop, Layout.plan(loop, MICRO_BATCH_SCALE), {}, evaluates=bool(stage.loader.dev))

    def _log_frequencies(self, factor: float) -> list[float] | None:
        """Of each class, around zero and times `factor`, if some classes are rare."""
        if not self.recipe.minds_rare_classes:
            return None
        counts = Counter(row.target for row in self.train)
        logs = [math.log(counts[label] or 1) for label in self.task.labels]
        return [factor * (log - fmean(logs)) for log in logs]


def named_classes(labels: Sequence[str]) -> list[Example]:
    """A row for each label, with its name as the text. There are none if the names are codes, such as LABEL_3."""
    texts = [" ".join(re.sub(r"[_.-]|(?<=[a-z])(?=[A-Z])", " ", label).split()) for label in labels]
    words = [tuple(re.findall(r"[^\W\d]{2,}", text)) for text in texts]
    if not all(words) or len(set(words)) <= len(labels) / 2:
        return []
    return [Example((text,), label, "the labels' names") for text, label in zip(texts, labels, strict=True)]
