"""Episodes as model inputs, and the scores of many."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean, stdev
from typing import Any

import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional

from multicourse.finetune.kinds.classification import Classification
from multicourse.finetune.kinds.features import Feature, Featurizer
from multicourse.finetune.loader import Unit
from multicourse.finetune.meta.classes import Classes, Episode, draw_episode
from multicourse.finetune.meta.inner import Weights
from multicourse.finetune.meta.learner import Piece
from multicourse.finetune.meta.settings import EpisodeSettings
from multicourse.finetune.model.batching import BATCH_TOKENS, by_length, cut_examples
from multicourse.finetune.model.export import SourceModel
from multicourse.finetune.model.own_heads import FEATURE_LENGTH, mean_features
from multicourse.finetune.model.settings import WindowSettings
from multicourse.finetune.model.task_model import inference_config
from multicourse.randomness import hashed
from multicourse.train.stage import moved

NIL_SHARPNESS = 10  # turns cosines into logits. It changes confidences, and no answer


def episode_kind(classes: Classes, origin: SourceModel, seq_len: int | None) -> Classification:
    asked = WindowSettings(seq_len=seq_len, long_texts="cut")
    usage = inference_config(asked, classes.task, None, origin.config, origin.tokenizer)
    return Classification(Featurizer.for_model(origin.tokenizer, origin.config, usage.seq_len), usage)


def encoded(classes: Classes, labels: Sequence[str], kind: Classification) -> list[list[Feature]]:
    """Each class's inputs."""
    features = kind.features([example for label in labels for example in classes.members[label]])
    classes.findings.truncated(cut_examples(features), len(features), "rows", kind.usage.seq_len)
    remaining = iter(features)
    return [list(islice(remaining, len(classes.members[label]))) for label in labels]


class Episodes:
    """An endless series, in which each is a function of its number."""

    def __init__(self, members: list[list[Feature]], shape: EpisodeSettings, seed: int, name: str) -> None:
        self.members, self._shape, self._seed, self._name = members, shape, seed, name
        self._sizes = list(map(len, members))

    def key(self, number: int) -> int:
        return int(hashed(self._seed, self._name, number)[0])

    def at(self, number: int, classes_key: int | None = None) -> Episode:
        shape = self._shape
        return draw_episode(self._sizes, shape.ways, shape.shots, shape.queries, self.key(number), classes_key)

    def units(self, examples: Iterable[tuple[int, int, int]], *, by_class: bool = False) -> list[Unit]:
        """Labelled by their place in the episode, or `by_class` among all."""
        return [[replace(self.members[label][row], target=label if by_class else way)] for label, row, way in examples]


@torch.no_grad()
def embedded(body: Any, encoder: Featurizer, features: Sequence[Feature]) -> Tensor:
    """[features, width]: what a `MeanClassifier` reads."""
    rows = torch.empty(len(features), body.config.hidden_size, device=body.device)
    for batch in by_length([len(feature.ids) for feature in features], None, BATCH_TOKENS[body.device.type]):
        inputs = moved(encoder.padded([features[at] for at in batch]), body.device)
        rows[batch] = mean_features(body(**inputs).last_hidden_state, inputs["attention_mask"])
    return rows


def nil_weights(support: Tensor, targets: Tensor, ways: int) -> Tensor:
    """NIL as a linear layer [ways, width]: a class scores by the mean cosine between a text and its examples."""
    members = functional.one_hot(targets, ways).T.to(support.dtype)
    with torch.autocast(support.device.type, enabled=False):
        return members / members.sum(1, keepdim=True) @ support * (NIL_SHARPNESS / FEATURE_LENGTH**2)


def targets_of(features: Iterable[Feature], device: torch.device) -> Tensor:
    return torch.tensor([feature.target for feature in features], device=device)


@torch.no_grad()
def answered(pieces: Sequence[Piece], weights: Weights) -> tuple[Tensor, Tensor]:
    """A query's logits, and its targets in the same order."""
    logits = torch.cat([piece.logits(weights) for piece in pieces])
    return logits, targets_of((feature for piece in pieces for feature in piece.features), logits.device)


def accuracy_of(logits: Tensor, targets: Tensor) -> float:
    return int((logits.argmax(-1) == targets).sum()) / len(targets)


def summed_up(accuracies: Sequence[float]) -> dict[str, float | None]:
    """The mean over episodes, and half the width of its 95% interval by Student's t."""
    count = len(accuracies)
    half = float(stats.t.ppf(0.975, count - 1)) * stdev(accuracies) / math.sqrt(count) if count > 1 else None
    return {"accuracy": fmean(accuracies), "ci95": half}
