"""The frozen encoder's vectors, and a classifier's head fitted to them in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel

from multicourse.finetune.kinds.base import Kind
from multicourse.finetune.model.batching import BATCH_TOKENS, by_length
from multicourse.finetune.model.export import SourceModel
from multicourse.finetune.model.pooled import PooledClassifier, mean_state
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.subsets import subset
from multicourse.models.loading import load_model
from multicourse.train.hardware import local_device
from multicourse.train.stage import moved

MOST_ROWS = 3000  # to fit a head to. Training sees them all
SHRINKAGE = 1.0  # added to the covariance within classes, in units of its mean variance
COSINE_SCALE = 10.0  # a fitted head's logits are this many times a cosine


@dataclass
class FrozenEncoder:
    """The mean states of texts before any training. Each is computed once, for a task's heads and baselines."""

    source: SourceModel
    _known: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict)

    def vectors(self, kind: Kind, examples: Sequence[Example]) -> np.ndarray:
        if new := {example.texts: example for example in examples if example.texts not in self._known}:
            body, _ = load_model(AutoModel, self.source.location, config=self.source.config)
            self._known.update(zip(new, _mean_states(body, kind, list(new.values())).numpy(), strict=True))
        return np.array([self._known[example.texts] for example in examples])


@torch.no_grad()
def fit_head(network: PooledClassifier, kind: Kind, rows: Sequence[Example], frozen: FrozenEncoder) -> None:
    """Linear discriminant analysis: a text goes to the class whose mean is nearest in angle, once both are whitened."""
    rows = subset(rows, "classification", 0, fraction=min(MOST_ROWS / len(rows), 1))
    vectors = torch.from_numpy(frozen.vectors(kind, rows))
    numbers = {label: number for number, label in enumerate(kind.labels)}
    members = functional.one_hot(torch.tensor([numbers[row.target] for row in rows]), len(numbers)).float()

    whitening = _whitening(vectors, members)
    network.centring.weight[:], network.centring.bias[:] = whitening, -whitening @ vectors.mean(0)
    features = functional.layer_norm(network.centring(vectors), vectors.shape[1:])
    directions = functional.normalize(members.T @ features, dim=1)
    network.classifier.weight[:], network.classifier.bias[:] = directions * COSINE_SCALE / len(whitening) ** 0.5, 0


def _whitening(vectors: Tensor, members: Tensor) -> Tensor:
    """A symmetric map that damps the directions in which a class varies, and gives centred vectors a unit variance."""
    class_means = members.T @ vectors / members.sum(0).clamp(min=1)[:, None]
    residuals = (vectors - members @ class_means).double()
    covariance = residuals.T @ residuals
    variances, axes = torch.linalg.eigh(covariance / covariance.diag().mean().clamp(min=1e-12))
    whitening = (axes * (variances.clamp(min=0) + SHRINKAGE).rsqrt() @ axes.T).float()
    return whitening / ((vectors - vectors.mean(0)) @ whitening).square().mean().sqrt().clamp(min=1e-2)


@torch.no_grad()
def _mean_states(body: Any, kind: Kind, examples: Sequence[Example]) -> Tensor:
    """A long text gets the mean over its windows."""
    device, features = local_device(), kind.features(examples)
    body.to(device).eval()
    sums = torch.zeros(len(examples), body.config.hidden_size)
    for batch in by_length([len(feature.ids) for feature in features], None, BATCH_TOKENS[device.type]):
        inputs = moved(kind.featurizer.padded([features[at] for at in batch]), device)
        means = mean_state(body(**inputs).last_hidden_state, inputs["attention_mask"])
        sums.index_add_(0, torch.tensor([features[at].example for at in batch]), means.cpu())
    return sums / torch.tensor([feature.example for feature in features]).bincount()[:, None]
