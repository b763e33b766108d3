"""Scoring models on a task, for a soup: as they are, or after fine-tuning each in the same way."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel

from multicourse.console import hushed
from multicourse.errors import InputError
from multicourse.finetune.data.training_data import read_training_data, with_metric
from multicourse.finetune.model.export import SourceModel
from multicourse.finetune.model.networks import has_head
from multicourse.finetune.model.task_model import (
    BATCH_TOKENS,
    KINDS,
    SavedModel,
    TaskModel,
    inference_config,
    logits_of,
    unit_batches,
)
from multicourse.finetune.predict.evaluate import read_eval_set
from multicourse.finetune.predict.inference import usage_for
from multicourse.finetune.predict.settings import EvaluateSettings
from multicourse.finetune.recipe import planned_runs
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.single_run import SingleRun
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.metrics import scores
from multicourse.finetune.task.subsets import hold_out, sample
from multicourse.finetune.task.task import Task
from multicourse.models.loading import TASK_MODEL, load_any_config, load_model
from multicourse.runs.folder import RunFolder
from multicourse.soup.scorers.base import Gradients, Scorer, Split, gradients_of
from multicourse.train.cluster import Cluster
from multicourse.train.hardware import autocast, choose_precision, emulated_matmul, local_device
from multicourse.train.stage import moved

CANDIDATES = 32  # of a query, in the loss of ranking


def has_task_head(model: Path) -> bool:
    config = load_any_config(str(model))
    return any(has_head(config, kind.head) for kind in KINDS.values())


class LabelledScorer(Scorer):
    def __init__(self, task: Task, examples: Sequence[Example], choosing_share: float, precision: str) -> None:
        self.task, self.cluster = task, Cluster(local_device())
        self.precision = choose_precision(precision, self.cluster.device)
        data = " ".join(filter(None, [task.title, Path(examples[0].source).name]))
        self.measure, self.lower_is_better = f"{task.scored_by[0]} on {data}", task.scored_by[0] == "rmse"
        choosing, reporting = list(examples), list[Example]()
        if choosing_share < 1:
            try:
                choosing, reporting = hold_out(examples, task.kind, 1 - choosing_share)
            except InputError:
                raise InputError(f"{data} has too few examples to split. Add some, or pass --report-share 0.") from None
        self.splits: dict[Split, list[Example]] = {"choosing": choosing, "reporting": reporting}
        self.sizes = {split: len(own) for split, own in self.splits.items() if own}

    def _scores(self, model: TaskModel, splits: list[Split]) -> dict[Split, float]:
        found = {split: scores(self.task, self.splits[split], model.predict(self.splits[split])[0]) for split in splits}
        return {split: own[self.task.scored_by[0]] for split, own in found.items()}

    def _backward(self, model: TaskModel) -> float:
        """Leave the gradient of the choosing split's mean loss in the network, and return that loss."""
        kind, examples, device = model.kind, self.splits["choosing"], self.cluster.device
        units = kind.units(examples, kind.features(examples))
        if self.task.kind == "ranking":
            units = [unit for unit in units if any(feature.target for feature in unit)]
        units = [kind.drawn(unit, CANDIDATES, 0) for unit in units]
        count, total = max(sum(map(kind.count, units)), 1), 0.0
        room = BATCH_TOKENS[device.type] // 4  # a backward pass needs more memory
        for features in unit_batches(units, None, room):
            with emulated_matmul(self.precision, device):
                with autocast(self.precision, device):
                    logits = logits_of(model.network, kind, moved(kind.encoder.padded(features), device), features)
                loss = kind.loss(logits, features) / count
                loss.backward()
            total += loss.item()
        return total


class TaskScorer(LabelledScorer):
    """For members that have the task's head."""

    def __init__(self, settings: EvaluateSettings, metric: str | None, choosing_share: float) -> None:
        _, task, self._labels, examples, _ = read_eval_set(settings)
        labelled = [example for example in examples if example.target is not None]
        super().__init__(with_metric(task, metric), labelled, choosing_share, settings.precision)
        self._settings = settings

    def scores(self, model: Path, splits: list[Split]) -> dict[Split, float]:
        return self._scores(self._loaded(model), splits)

    def gradient(self, model: Path) -> tuple[float, Gradients]:
        loaded = self._loaded(model)
        return self._backward(loaded), {"model": gradients_of(loaded.network)}

    def _loaded(self, model: Path) -> TaskModel:
        described = SavedModel.open(str(model), self.task.kind)
        usage = usage_for(self._settings, described, self.task)
        return described.load(usage, self._labels, self.precision, self.cluster)


class FinetuningScorer(LabelledScorer):
    """For encoders. `settings.model` is their uniform soup, and the runs are written beside it."""

    def __init__(self, settings: FinetuneSettings, most: int | None, choosing_share: float) -> None:
        data, self._uniform = read_training_data(settings, next(iter(settings.task), None)), Path(settings.model)
        dev = sample(data.dev["dev"], data.task.kind, settings.seed, most) if most else data.dev["dev"]
        super().__init__(data.task, dev, choosing_share, settings.precision)
        self.measure += " after fine-tuning"
        self._data = replace(data, dev={"dev": self.splits["choosing"]})  # it chooses each run's checkpoint too
        origin = SourceModel.load(settings.model)
        usage = inference_config(settings, data.task, None, origin.config, origin.tokenizer)
        self._settings, *others = planned_runs(settings, data, origin.config, usage).values()
        if others:
            raise InputError("--finetune takes one rate and one number of epochs.")

    def scores(self, model: Path, splits: list[Split]) -> dict[Split, float]:
        return self._scores(self._finetuned(model), splits)

    def gradient(self, model: Path) -> tuple[float, Gradients]:
        """Fine-tuning has no gradient, so what it did to the uniform soup stands in for what it would do to a trial."""
        tuned, change = self._tuned_uniform
        body, (trial, absent) = tuned.network.base_model, _body(model)
        with torch.no_grad():
            for name, parameter in body.named_parameters():
                if name in change:
                    parameter.copy_(trial[name] + change[name])
        tuned.network.zero_grad()
        return self._backward(tuned), {"model": gradients_of(body, absent)}

    @cached_property
    def _tuned_uniform(self) -> tuple[TaskModel, dict[str, torch.Tensor]]:
        tuned, (before, absent) = self._finetuned(self._uniform), _body(self._uniform)
        after = tuned.network.base_model.named_parameters()
        return tuned, {name: weight.detach().cpu() - before[name] for name, weight in after if name not in absent}

    def _finetuned(self, model: Path) -> TaskModel:
        path = self._uniform.with_name("finetuned")
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        run = SingleRun(self._settings, self._data, SourceModel.load(str(model)))
        with hushed():
            if not run.run(RunFolder(path), math.inf)["finished"] or run.interrupted:
                raise KeyboardInterrupt
        saved = SavedModel.open(str(path / TASK_MODEL))
        return saved.load(run.kind.usage, self.task.labels, self.precision, self.cluster)


def _body(model: Path) -> tuple[dict[str, Any], set[str]]:
    """An encoder's weights, and the names of those that its files lack."""
    body, absent = load_model(AutoModel, str(model), config=load_any_config(str(model)))
    return body.state_dict(), absent
