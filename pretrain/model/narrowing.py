"""Narrowing a trained encoder's feed-forward layers, by the Optimal Brain Surgeon's rule (Hassibi and Stork, 1992).

Many neurons fire together. So those go that the rest can best stand in for, and the layer's output is fitted to the
rest by least squares. That takes one pass over a little text, and no training.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from multicourse.courses.sequences import vocabulary_of
from multicourse.models.kernels import layer_stack
from multicourse.models.layers import feed_forward_of, width_key
from multicourse.models.packed import encode_packed, longest_input
from multicourse.pretrain.corpus.packing import SPECIALS, sample_texts
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.model.vectors import TOKENS_AT_ONCE, Items

SAMPLED_TOKENS, LENGTH = 16_384, 64
DAMPING = 0.01  # of the neurons' mean variance, so that the fit leans on no direction that the text hardly shows
DROPPED_AT_ONCE = 32


@torch.no_grad()
def narrow_models(models: Sequence[Any], corpus: Corpus, width: int) -> None:
    """In place, and only far enough to be copied. The others must have the first model's layers, or its lowest."""
    layers = [feed_forward_of(layer) for layer in layer_stack(models[0])]
    for (widen, narrow), moments in zip(layers, _moments(models[0], corpus), strict=True):
        _narrow_layer(widen, narrow, moments, width)
    for model in models:
        for layer, narrowed in zip(layer_stack(model), layers, strict=False):
            for ours, theirs in zip(feed_forward_of(layer), narrowed, strict=True):
                ours.weight, ours.bias = theirs.weight, theirs.bias
        setattr(model.config, width_key(model.config), width)


def best_neurons(weight: Tensor, covariance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The neurons to keep, and the [outputs, count] matrix that comes nearest to `weight` with them alone."""
    kept = torch.arange(len(covariance))
    inverse = torch.linalg.inv(covariance + DAMPING * covariance.diag().mean() * torch.eye(len(kept)))
    while len(kept) > count:
        harm = weight.square().sum(0) / inverse.diag()
        gone, left = harm.argsort(stable=True).tensor_split([min(DROPPED_AT_ONCE, len(kept) - count)])
        stand_ins = torch.linalg.solve(inverse[gone][:, gone], inverse[gone][:, left])
        weight = weight[:, left] - weight[:, gone] @ stand_ins
        inverse, kept = inverse[left][:, left] - inverse[left][:, gone] @ stand_ins, kept[left]
    return kept, weight


def _moments(encoder: Any, corpus: Corpus) -> list[Tensor]:
    """For each layer, the mean products of its neurons' values. A last neuron, always 1, brings their means."""
    length = min(LENGTH, longest_input(encoder.config))
    texts = sample_texts(corpus.sources, length - SPECIALS, SAMPLED_TOKENS)
    sums: dict[nn.Module, Tensor] = {}

    def add(narrow: nn.Module, inputs: tuple[Tensor]) -> None:
        values = nn.functional.pad(inputs[0][part.text.real], (0, 1), value=1)
        sums[narrow] = sums.get(narrow, 0) + (values.T @ values).double()

    with ExitStack() as hooks:
        for layer in layer_stack(encoder):
            hooks.enter_context(feed_forward_of(layer)[1].register_forward_pre_hook(add))
        for part in Items.of_texts(texts, length, vocabulary_of(corpus.tokenizer)).parts(TOKENS_AT_ONCE // length):
            encode_packed(encoder.eval(), part.text.ids, part.text.documents)
    return [each.div_(each[-1, -1].item()) for each in sums.values()]


def _narrow_layer(widen: nn.Linear, narrow: nn.Linear, moments: Tensor, width: int) -> None:
    weight = narrow.weight.double()
    mean = moments[-1, :-1] * (narrow.bias is not None)  # without a bias, the weights must give the mean too
    kept, fitted = best_neurons(weight, moments[:-1, :-1] - mean.outer(mean), width)
    rows = torch.arange(widen.out_features).view(-1, narrow.in_features)[:, kept].flatten()  # a gated neuron has two
    for parameter in widen.parameters():
        parameter.data = parameter.data[rows]
    narrow.weight.data = fitted.float()
    if narrow.bias is not None:
        narrow.bias.add_(weight @ mean - fitted @ mean[kept])
