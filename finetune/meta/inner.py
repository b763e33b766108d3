"""The one inner loop: plain gradient descent on a mapping of weights. It changes no tensor and no module."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Weights = dict[str, Tensor]
Loss = Callable[[Weights], Tensor]
Losses = Sequence[Loss]  # of the pieces of one batch. They add up to its loss, and are differentiated one by one


class Step(NamedTuple):
    weights: Weights  # after it
    gradient: list[Tensor]  # that it followed, for each tensor that adapts
    loss: Tensor  # before it


@dataclass(frozen=True)
class InnerLoop:
    names: Sequence[str]  # of the tensors that adapt
    rates: Tensor  # [steps, names]
    support: Sequence[Losses]  # one batch for each step
    seed: int | None = None  # makes dropout the same when the loop is run again

    def steps(self, start: Weights, *, differentiable: bool = False) -> Iterator[Step]:
        """Unless it is `differentiable`, nothing of a step outlives the next."""
        weights = start if differentiable else {name: weight.detach() for name, weight in start.items()}
        for number, (losses, rates) in enumerate(zip(self.support, self.rates, strict=True)):
            if self.seed is not None:
                torch.manual_seed(self.seed + number)
            if not differentiable:
                weights = weights | {name: weights[name].detach().requires_grad_() for name in self.names}
            loss, gradient = gradient_of(losses, weights, self.names, create_graph=differentiable)
            with torch.set_grad_enabled(differentiable):
                moves = zip(self.names, gradient, rates, strict=True)
                weights = weights | {name: weights[name].addcmul(slope, rate, value=-1) for name, slope, rate in moves}
            yield Step(weights, gradient, loss)

    def adapted(self, start: Weights) -> Weights:
        for step in self.steps(start):
            start = step.weights
        return start


@torch.enable_grad()
def gradient_of(losses: Losses, weights: Weights, names: Sequence[str], **options: Any) -> tuple[Tensor, list[Tensor]]:
    """A batch's loss, and its gradient by the named weights."""
    total, gradient = None, list[Tensor]()
    for loss in losses:
        value = loss(weights)
        part = torch.autograd.grad(value, [weights[name] for name in names], materialize_grads=True, **options)
        total, gradient = value.detach() + (0 if total is None else total), added(gradient, part)
        del value, part  # or a retained graph would live through the next piece's forward pass
    assert total is not None
    return total, gradient


def added(sums: Sequence[Tensor], terms: Sequence[Tensor], factor: float = 1) -> list[Tensor]:
    """`sums` may be empty, for zeros."""
    if not sums:
        return list(terms) if factor == 1 else [term * factor for term in terms]
    return [total.add(term, alpha=factor) for total, term in zip(sums, terms, strict=True)]
