"""Scoring encoders on held-out text, for a soup.

A run's own AUC cannot rank encoders, since a weaker generator makes detection easier. So the text is corrupted once, by
the uniform soup's generator, and every model gets that same test.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForMaskedLM

from multicourse.courses.curriculum import BUILT_IN
from multicourse.courses.losses import detection_loss
from multicourse.courses.sequences import Sequences
from multicourse.errors import InputError
from multicourse.models.loading import HEADS_RECORD, load_config, load_model
from multicourse.models.packed import encode_packed, longest_input, vocabulary_logits
from multicourse.pretrain.branch import corpus_of_run
from multicourse.pretrain.model.heads import DetectionHeads
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.stage import Pretraining
from multicourse.pretrain.start import StartModels, networks_for
from multicourse.pretrain.step import course_losses
from multicourse.runs.folder import CONFIG, RunFolder
from multicourse.soup.scorers.base import Gradients, Scorer, Split, gradients_of
from multicourse.train.hardware import autocast, choose_precision, emulated_matmul, keep_freed_memory, local_device
from multicourse.train.layout import MICRO_BATCH_TOKENS
from multicourse.train.stage import moved

USUAL_SAMPLE, USUAL_LENGTH = 1024, 128

Parts = dict[str, nn.Module]


@dataclass(frozen=True)
class Question:
    """Some rows of one course's test. All tensors are [rows, length]."""

    course: str
    text: Sequences
    answers: Tensor  # whether a token was tampered with, or the token that was masked
    marked: Tensor  # bool: the positions that count

    def rows(self, rows: slice) -> "Question":
        return Question(self.course, self.text[rows], self.answers[rows], self.marked[rows])


def corpus_scorer(
    uniform: Path,
    run: RunFolder | None,
    text: Mapping[str, Any],
    choosing_share: float,
    *,
    metric: str | None,
    sample: int | None,
    precision: str,
    unseen: bool,
) -> Scorer:
    """A member's `run` gives the length, the rates and the corpus, unless the user's `text` options name another."""
    has_heads = (uniform / HEADS_RECORD).is_file() and (uniform / "generator").is_dir()
    taught = DetectionHeads.load(uniform).findings if has_heads else {}
    courses = [course.name for course in BUILT_IN if course.name in taught]
    scorer = DetectionScorer if courses else MaskScorer
    if not courses and load_model(AutoModelForMaskedLM, str(uniform))[1]:
        raise InputError(
            "A corpus can score only members that all have detection heads and a generator, or a masked-language-model "
            "head. Score these on labelled data, with --task or --data."
        )
    if metric not in (None, scorer.usual_metric, "loss"):
        raise InputError(f"--metric {metric}: on a corpus, these members have {scorer.usual_metric} or loss.")

    length = min(USUAL_LENGTH, longest_input(load_config(str(uniform))))
    usual = PretrainSettings.load(run.path / CONFIG) if run else PretrainSettings(seq_len=length)
    fresh = {"generator": None, "generator_layers": None, "freeze_generator": False, "tokenizer": None}
    losses = {"courses": courses or ["rtd"], "skip_losses": [], "loss_weights": {}, "discriminator_weight": 1}
    chosen = {"corpus_weights": [], "eval_sequences": sample or USUAL_SAMPLE, "precision": precision}
    settings = usual.replace(
        **fresh | losses | chosen | dict(text), init_from=uniform, sharing="none", auxiliary_losses=[]
    )
    origin = StartModels.load(settings)
    corpus = corpus_of_run(settings, origin.tokenizer, None if "corpus" in text else run)
    sources = [replace(source, held_out=source.train) if unseen else source for source in corpus.sources]
    networks = networks_for(corpus, settings, origin)
    return scorer(Pretraining(networks, sources, settings), metric == "loss", choosing_share)


class CorpusScorer(Scorer):
    usual_metric: str
    measures: tuple[str, str]  # by that metric, and by the loss

    def __init__(self, stage: Pretraining, by_loss: bool, choosing_share: float) -> None:
        settings = stage.settings
        self.lower_is_better, self.measure = by_loss, self.measures[by_loss]
        self._device = local_device()
        self._precision = choose_precision(settings.precision, self._device)
        if self._device.type == "cpu":
            keep_freed_memory()
        stage.model.eval().to(self._device)

        size = max(MICRO_BATCH_TOKENS[self._device.type] // settings.seq_len, 1)
        with torch.no_grad():
            batches = [self._set(stage, moved(batch, self._device)) for batch in stage.held_out_batches(size, 0, 1)]
        total = sum(len(batch[0].text) for batch in batches)
        if total < 2:
            raise InputError("The corpus holds out too little text to score on. Give a larger --corpus, or --unseen.")
        # Rounded so that a split that is wanted has a row.
        cut = math.ceil(choosing_share * (total - 1)) if choosing_share < 1 else total
        self._questions: dict[Split, list[Question]] = {"choosing": [], "reporting": []}
        for number, batch in enumerate(batches):
            within = max(cut - number * size, 0)
            for split, rows in zip(self._questions, (slice(within), slice(within, None)), strict=True):
                self._questions[split] += [own for question in batch if len((own := question.rows(rows)).text)]
        self.sizes = {split: count for split, count in zip(self._questions, (cut, total - cut), strict=True) if count}

    @torch.no_grad()
    def scores(self, model: Path, splits: list[Split]) -> dict[Split, float]:
        parts, scores = self._loaded(model), {}
        for split in splits:
            if self.lower_is_better:
                scores[split] = sum(map(float, self._losses(parts, split)))
                continue
            outputs = defaultdict(list)
            for question in self._questions[split]:
                outputs[question.course].append(
                    (self._output(self._run(parts, question)), question.answers[question.marked])
                )
            joined = ([torch.cat(side).cpu() for side in zip(*own, strict=True)] for own in outputs.values())
            scores[split] = fmean(self._score(*own) for own in joined)
        return scores

    def gradient(self, model: Path) -> tuple[float, Gradients]:
        parts, total = self._loaded(model), 0.0
        for loss in self._losses(parts, "choosing"):
            with emulated_matmul(self._precision, self._device):
                loss.backward()
            total += loss.item()
        return total, {name: gradients_of(part) for name, part in parts.items()}

    def _losses(self, parts: Parts, split: Split) -> Iterator[Tensor]:
        """Terms that add up to the mean loss of a token, averaged over the courses."""
        counts: dict[str, int] = defaultdict(int)
        for question in self._questions[split]:
            counts[question.course] += int(question.marked.sum())
        for question in self._questions[split]:
            loss = self._loss(self._run(parts, question), question.answers[question.marked])
            yield loss / (max(counts[question.course], 1) * len(counts))

    def _loaded(self, model: Path) -> Parts:
        return {name: part.to(self._device).eval() for name, part in self._load(model).items()}

    def _run(self, parts: Parts, question: Question) -> Tensor:
        """The logits of the marked positions."""
        with autocast(self._precision, self._device), emulated_matmul(self._precision, self._device):
            return self._logits(parts, question)[question.marked].float()

    @abstractmethod
    def _set(self, stage: Pretraining, batch: Any) -> list[Question]: ...

    @abstractmethod
    def _load(self, model: Path) -> Parts: ...

    @abstractmethod
    def _logits(self, parts: Any, question: Question) -> Tensor: ...

    @abstractmethod
    def _loss(self, logits: Tensor, answers: Tensor) -> Tensor: ...

    @abstractmethod
    def _output(self, logits: Tensor) -> Tensor:
        """The little that `_score` needs."""

    @abstractmethod
    def _score(self, outputs: Tensor, answers: Tensor) -> float: ...


class DetectionScorer(CorpusScorer):
    usual_metric = "auc"
    measures = "the courses' mean AUC on held-out text", "the courses' mean detection loss on held-out text"

    def _set(self, stage: Pretraining, batch: Any) -> list[Question]:
        step = course_losses(stage.model, batch)
        return [
            Question(
                name,
                own.corruption.text.with_ids(step.generated.filled[name]),
                step.detected.notebooks[name].tampered,
                own.scored,
            )
            for name, own in batch.views.items()
        ]

    def _load(self, model: Path) -> Parts:
        return {"model": load_model(AutoModel, str(model))[0], "heads": DetectionHeads.load(model)}

    def _logits(self, parts: Any, question: Question) -> Tensor:
        states = encode_packed(parts["model"], question.text.ids, question.text.documents)
        return parts["heads"].head_for(question.course)(states)

    def _loss(self, logits: Tensor, answers: Tensor) -> Tensor:
        return detection_loss(logits, answers, torch.ones_like(answers))

    def _output(self, logits: Tensor) -> Tensor:
        return logits

    def _score(self, outputs: Tensor, answers: Tensor) -> float:
        """Exact, since members may differ by less than the bins of the logged AUC."""
        from sklearn.metrics import roc_auc_score

        return float(roc_auc_score(answers, outputs)) if outputs.isfinite().all() else math.nan


class MaskScorer(CorpusScorer):
    usual_metric = "accuracy"
    measures = "the accuracy at masks in held-out text", "the loss at masks in held-out text"

    def _set(self, stage: Pretraining, batch: Any) -> list[Question]:
        masked = batch.views["rtd"].corruption
        return [Question("mlm", masked.text, masked.original, masked.chosen)]

    def _load(self, model: Path) -> Parts:
        return {"model": load_model(AutoModelForMaskedLM, str(model))[0]}

    def _logits(self, parts: Any, question: Question) -> Tensor:
        states = encode_packed(parts["model"].base_model, question.text.ids, question.text.documents)
        return vocabulary_logits(parts["model"], states)

    def _loss(self, logits: Tensor, answers: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits, answers, reduction="sum")

    def _output(self, logits: Tensor) -> Tensor:
        return logits.argmax(dim=1)

    def _score(self, outputs: Tensor, answers: Tensor) -> float:
        return float((outputs == answers).double().mean())
