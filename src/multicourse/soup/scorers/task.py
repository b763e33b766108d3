"""Scoring models on a task, for a soup: as they are, or after fine-tuning each in the same way."""

import shutil
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoModel

from multicourse.config.settings import NOT_YET_MADE
from multicourse.console import hushed
from multicourse.errors import InputError
from multicourse.finetune.data.labelled import LabelledReader, given_task
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.data.training_data import with_metric
from multicourse.finetune.inputs import TaskInputs
from multicourse.finetune.job import FinetuneJob
from multicourse.finetune.model.heads import SavedHeads
from multicourse.finetune.model.networks import head_parameters
from multicourse.finetune.model.task_model import SavedModel, TaskModel, has_task_head
from multicourse.finetune.predict.evaluate import read_eval_set
from multicourse.finetune.predict.inference import choose_inference_config
from multicourse.finetune.predict.settings import EvaluateSettings
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.metrics import scores
from multicourse.finetune.task.subsets import hold_out, sample
from multicourse.finetune.task.task import Task
from multicourse.models.folder import TASK_MODEL
from multicourse.models.loading import load_any_config, load_model
from multicourse.runs.driver import execute
from multicourse.soup.scorers.base import Gradients, Scorer, Split, gradients_of
from multicourse.soup.settings import SoupSettings
from multicourse.train.cluster import Cluster

TASK_OPTIONS = {*ReadingSettings.model_fields, "task", "data", "seed", "precision"}
NOT_FOR_FINETUNE = {"model", "task", "data", "train", "dev", "test", "out", "seeds", "max_minutes", "dry_run"}


def task_scorer(settings: SoupSettings, uniform: Path) -> Scorer:
    has_head = has_task_head(load_any_config(str(uniform))) or SavedHeads.read(str(uniform)).heads
    if has_head and not (settings.train or settings.finetune):
        return TaskScorer(_evaluation_settings(settings, str(uniform)), settings.metric, settings.report_share)
    return FinetuningScorer(_finetuning_settings(settings, str(uniform)), settings.sample, settings.report_share)


def check_task_data(settings: SoupSettings) -> None:
    """As far as that can be done without the members, which in a pipeline do not exist yet."""
    with hushed():
        if settings.train or settings.finetune:
            finetuning = _finetuning_settings(settings, NOT_YET_MADE)
            TaskInputs(finetuning).check(finetuning)
        elif settings.task:
            LabelledReader(settings, given_task(settings.task)).read_split(_evaluation_settings(settings, NOT_YET_MADE))


class LabelledScorer(Scorer):
    """Runs each model as a `TaskModel`, as `evaluate` and `predict` do."""

    def __init__(self, task: Task, examples: Sequence[Example], report_share: float, precision: str) -> None:
        super().__init__(precision)
        self.task, self.cluster = task, Cluster(self.device)
        data = task.title or "labelled rows"  # the card shows it, so it names no file
        self.measure, self.lower_is_better = f"{task.scored_by[0]} on {data}", task.scored_by[0] == "rmse"
        choosing, reporting = list(examples), list[Example]()
        if report_share:
            try:
                choosing, reporting = hold_out(examples, task.kind, report_share)
            except InputError:
                raise InputError(f"{data} has too few examples to split. Add some, or pass --report-share 0.") from None
        self.splits: dict[Split, list[Example]] = {"choosing": choosing, "reporting": reporting}
        self.sizes = {split: len(rows) for split, rows in self.splits.items() if rows}

    @abstractmethod
    def load(self, model: Path) -> TaskModel: ...

    def scores(self, model: Path, splits: list[Split]) -> dict[Split, float]:
        loaded, metric = self.load(model), self.task.scored_by[0]
        predictions = {split: loaded.predict(self.splits[split])[0] for split in splits}
        return {split: scores(self.task, self.splits[split], predictions[split])[metric] for split in splits}


class TaskScorer(LabelledScorer):
    """For members that have the task's head. `settings.model` is their uniform soup, which records all their rows."""

    def __init__(self, settings: EvaluateSettings, metric: str | None, report_share: float) -> None:
        self._settings, self._data = settings, read_eval_set(settings)
        labelled = [example for example in self._data.examples if example.target is not None]
        super().__init__(with_metric(self._data.task, metric), labelled, report_share, settings.precision)
        self.left_out = self._data.findings.get("trained_on", 0)

    def load(self, model: Path) -> TaskModel:
        saved = SavedModel.open(str(model), self.task.kind, name=self._data.model.task.name)
        inference_config = choose_inference_config(self._settings, saved, self.task)
        return saved.load(inference_config, self._data.labels, self.precision, self.cluster, as_stored=True)

    def gradient(self, model: Path) -> tuple[float, Gradients]:
        loaded = self.load(model)
        loss, network = loaded.backward(self.splits["choosing"]), loaded.network
        if not (head := self._data.model.head if isinstance(self._data.model, SavedModel) else None):
            return loss, {"model": gradients_of(network.named_parameters())}
        beside = SavedHeads.read(str(model))
        name = next(beside.stored_name(name) for name, saved in beside.heads.items() if saved.task == head.task)
        return loss, {
            "model": gradients_of(network.base_model.named_parameters()),
            "task_heads": gradients_of(head_parameters(network).items(), prefix=f"heads/{name}/"),
        }


class FinetuningScorer(LabelledScorer):
    """For encoders. `settings.model` is their uniform soup, and the runs are written beside it."""

    def __init__(self, settings: FinetuneSettings, most: int | None, report_share: float) -> None:
        self._settings, self._uniform, data = settings, Path(settings.model), TaskInputs(settings).data
        dev = sample(data.dev["dev"], data.task.kind, settings.seed, most) if most else data.dev["dev"]
        super().__init__(data.task, dev, report_share, settings.precision)
        self.left_out = data.findings.get("trained_on", 0)
        self.measure += " after fine-tuning"
        self._data = replace(data, dev={"dev": self.splits["choosing"]})  # it chooses each run's checkpoint too

    def load(self, model: Path) -> TaskModel:
        out = self._uniform.with_name("finetuned")
        shutil.rmtree(out, ignore_errors=True)
        inputs = TaskInputs(settings := self._settings.replace(model=model, out=out))
        inputs.labelled = self._data
        with hushed():
            if not execute(FinetuneJob(settings, inputs, is_trial=True))["finished"]:
                raise KeyboardInterrupt
        saved = SavedModel.open(str(out / TASK_MODEL))
        assert saved.inference_config
        return saved.load(saved.inference_config, self.task.labels, self.precision, self.cluster, as_stored=True)

    def gradient(self, model: Path) -> tuple[float, Gradients]:
        """Fine-tuning cannot be differentiated, so each trial gets the change that it made to the uniform soup."""
        tuned, change = self._tuned_uniform
        body, trial = tuned.network.base_model, _encoder_weights(model)
        with torch.no_grad():
            for name, parameter in body.named_parameters():
                if name in change:
                    parameter.copy_(trial[name] + change[name])
        tuned.network.zero_grad()
        return tuned.backward(self.splits["choosing"]), {"model": gradients_of(body.named_parameters())}

    @cached_property
    def _tuned_uniform(self) -> tuple[TaskModel, dict[str, torch.Tensor]]:
        tuned, before = self.load(self._uniform), _encoder_weights(self._uniform)
        after = tuned.network.base_model.named_parameters()
        return tuned, {name: weight.detach().cpu() - before[name] for name, weight in after if name in before}


def _encoder_weights(model: Path) -> dict[str, torch.Tensor]:
    """Without a pooler that the files lack, and that would be random."""
    body, missing = load_model(AutoModel, str(model), config=load_any_config(str(model)))
    return {name: weight for name, weight in body.state_dict().items() if name not in missing}


def _evaluation_settings(settings: SoupSettings, model: str) -> EvaluateSettings:
    return EvaluateSettings(**settings.model_dump(include=TASK_OPTIONS), model=model, sample=settings.sample)


def _finetuning_settings(settings: SoupSettings, model: str) -> FinetuneSettings:
    """How a member without a head is trained before it is scored."""
    options = settings.further_options("finetune", NOT_FOR_FINETUNE)
    shared = settings.model_dump(include=TASK_OPTIONS) | {"model": model}
    shared |= {"task": [settings.task] if settings.task else [], "train": settings.train, "metric": settings.metric}
    if settings.data and Path(settings.data).expanduser().is_file():
        shared |= {"data": None, "dev" if settings.train else "train": settings.data}
    finetuning = FinetuneSettings.load(**shared | options)
    if len(finetuning.lr) > 1 or len(finetuning.epochs) > 1:
        raise InputError("--finetune takes one learning rate and one number of epochs.")
    return finetuning
