"""Members that have been found to fit together, ready to be written as one model for any weights."""

import copy
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from multicourse.console import say, warn
from multicourse.errors import InputError, first_line
from multicourse.io.atomic import write_json
from multicourse.models.loading import HEADS_RECORD, HEADS_WEIGHTS, TASK_RECORD, quiet_transformers
from multicourse.soup import checks as agreement
from multicourse.soup.members import GENERATOR, Member, Model
from multicourse.soup.scorers.base import Gradients
from multicourse.soup.tensors import WEIGHTS, ParameterLayout, TensorMerger, Tensors


class ModelMerger:
    def __init__(self, members: Sequence[Member], *, encoder_only: bool) -> None:
        self.members, models = members, [member.model for member in members]
        self.body_only = encoder_only or not agreement.have_same_head(models)
        agreement.require_same_design(models, body_only=self.body_only)
        if not self.body_only:
            agreement.require_same_labels(models)
            agreement.require_same_kind(members)
        self.tokenizer = agreement.common_tokenizer(models)
        self.model = _blend(models, self.body_only)
        self.generator = None if encoder_only else self._generators()
        self.heads = None if encoder_only else self._heads()
        self.warnings = agreement.doubts_about_origin(members, self.model.likeness())
        if not (self.body_only or self.warnings):
            self.warnings += agreement.doubts_about_heads(members, self.model.likeness(of_heads=True))
        if self.body_only and not encoder_only:
            self.warnings.append("The members have different heads, so the soup is an encoder without one.")
        elif self.model.left_out and not encoder_only:
            say(f"Left out, as not all members have them: {', '.join(self.model.left_out[:6])}.")
        if any(member.has_task_heads for member in members) and not encoder_only:
            self.warnings.append(
                "The heads that lie beside the encoders are not merged, so the soup needs fine-tuning, and "
                "`fewshot` needs --unseen-by to leave out the classes that they were trained on."
            )
        for warning in self.warnings:
            warn(warning)

    def write(self, folder: Path, weights: Sequence[float], dtype: torch.dtype | None) -> None:
        """A Hugging Face folder. Without a `dtype`, it has the members' own."""
        first = self.members[0]
        self._write_model(folder, first.model, self.model, weights, dtype)
        if self.generator and first.generator:
            self._write_model(folder / GENERATOR, first.generator, self.generator, weights, dtype)
        if self.heads and first.heads:
            self.heads.write(folder / HEADS_WEIGHTS, weights, torch.float32)
            write_json(folder / HEADS_RECORD, first.heads[0])
        if task := self._task(weights):
            write_json(folder / TASK_RECORD, task)

    def check_unused(self, weights: Sequence[float]) -> None:
        """Merging finds the values that are not finite, but does not read a member of weight 0."""
        for member, weight in zip(self.model.members, weights, strict=True):
            if not weight:
                self.model.require_finite(member, self.model.keys)

    def slopes(self, gradients: Gradients) -> np.ndarray:
        """A loss's derivative by each member's weight."""
        blends = {"model": self.model, "heads": self.heads}
        return np.sum(
            [blend.slopes(gradients[part]) for part, blend in blends.items() if blend and part in gradients], 0
        )

    def _write_model(
        self, folder: Path, first: Model, blend: TensorMerger, weights: Sequence[float], dtype: torch.dtype | None
    ) -> None:
        folder.mkdir(exist_ok=True)
        config = copy.deepcopy(first.config)
        config.dtype = dtype or blend.dtype
        if self.body_only and blend is self.model:
            config.architectures, config.problem_type = [blend.anatomy.body_class], None
            config.id2label, config.label2id = {0: "LABEL_0", 1: "LABEL_1"}, {"LABEL_0": 0, "LABEL_1": 1}
        blend.write(folder / WEIGHTS, weights, config.dtype)
        with quiet_transformers():
            config.save_pretrained(folder)
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(folder)

    def _generators(self) -> TensorMerger | None:
        generators = [member.generator for member in self.members if member.generator]
        if len(generators) < len(self.members):
            return self._left_out("generator", len(generators), "not all members have one")
        try:
            agreement.require_same_design(generators, body_only=False)
            return _blend(generators, body_only=False)
        except InputError as error:  # the encoders may still make a soup
            return self._left_out("generator", len(generators), str(error).rstrip("."))

    def _heads(self) -> TensorMerger | None:
        found = [(member, *member.heads) for member in self.members if member.heads]
        if len(found) < len(self.members) or any(record != found[0][1] for _, record, _ in found):
            return self._left_out("detection heads", len(found), "not all members have the same")
        return TensorMerger(
            [Tensors(f"a head of {member.model.owner}", [file], ParameterLayout()) for member, _, file in found]
        )

    def _left_out(self, part: str, owners: int, reason: str) -> TensorMerger | None:
        if owners:
            say(f"The soup has no {part}: {reason}.")
        return None

    def _task(self, weights: Sequence[float]) -> dict[str, Any] | None:
        """The heaviest member's. A no-answer score is linear in the logits, so thresholds are averaged."""
        tasks = [(member.task, weight) for member, weight in zip(self.members, weights, strict=True) if member.task]
        if self.body_only or not tasks:
            return None
        task = copy.deepcopy(max(tasks, key=lambda pair: pair[1])[0])
        thresholds = [(own["usage"].get("threshold"), weight) for own, weight in tasks if weight]
        if known := [pair for pair in thresholds if pair[0] is not None]:
            task["usage"]["threshold"] = fmean(*zip(*known, strict=True))
        return task


def _blend(models: Sequence[Model], body_only: bool) -> TensorMerger:
    anatomies: dict[tuple[str, ...], ParameterLayout] = {}
    tensors = []
    for model in models:
        if (head := tuple(model.config.architectures or ())) not in anatomies:
            try:
                anatomies[head] = ParameterLayout.from_config(model.config)
            except (ValueError, TypeError, KeyError, ImportError) as error:
                raise InputError(f"The config of {model.owner} makes no model: {first_line(error)}") from error
        tensors.append(Tensors(model.owner, model.files, anatomies[head]))
    return TensorMerger(tensors, body_only=body_only)
