"""The outer gradient of one task, by each algorithm. ANIL is either order with an inner loop over the head alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from multicourse.errors import InputError
from multicourse.finetune.meta.inner import InnerLoop, Losses, Weights, added, gradient_of

FADING_STAGES, LEAST_SHARE = 10, 0.03


class OuterGradient(NamedTuple):
    loss: Tensor
    by_weight: Weights
    by_rate: Tensor | None = None


def step_shares(steps: int, faded: float | None) -> list[float]:
    """What the query loss counts for after each step. With a multi-step loss, `faded` runs from 0 to 1 and beyond."""
    stage = None if faded is None else int(faded * FADING_STAGES)
    early = 0.0 if stage is None else max(1 - stage / FADING_STAGES, LEAST_SHARE) / steps
    return [early] * (steps - 1) + [1 - early * (steps - 1)]


def second_order(loop: InnerLoop, start: Weights, query: Losses, shares: Sequence[float]) -> OuterGradient:
    """MAML: the query loss, differentiated through every step."""
    start = {name: weight.detach().requires_grad_() for name, weight in start.items()}
    rates = loop.rates.detach().requires_grad_(loop.rates.requires_grad)
    terms = []
    for number, step in enumerate(replace(loop, rates=rates).steps(start, differentiable=True)):
        if number == 0:
            _require_second_order(step.gradient)
        terms += [shares[number] * loss(step.weights) for loss in query if shares[number]]
    loss, inputs = torch.stack(terms).sum(), [*start.values(), *[rates] * rates.requires_grad]
    gradient = torch.autograd.grad(loss, inputs, materialize_grads=True)
    by_weight = dict(zip(start, gradient, strict=False))
    return OuterGradient(loss.detach(), by_weight, gradient[-1] if rates.requires_grad else None)


def first_order(loop: InnerLoop, start: Weights, query: Losses, shares: Sequence[float]) -> OuterGradient:
    """FOMAML: the query's gradient at the adapted weights, as if they did not depend on the start."""
    # The same leaves in every step, so that a query that was read once serves them all.
    fixed = {name: weight.detach().requires_grad_() for name, weight in start.items() if name not in loop.names}
    names, total, losses, earlier = [*loop.names, *fixed], list[Tensor](), [], []
    for share, step in zip(shares, loop.steps(start), strict=True):
        if loop.rates.requires_grad:
            earlier.append(_products(step.gradient, total))
        if share:
            weights = fixed | {name: step.weights[name].detach().requires_grad_() for name in loop.names}
            loss, gradient = gradient_of(query, weights, names, retain_graph=True)
            total = added(total, gradient, share)
            losses.append(share * loss)
    by_rate = None
    if loop.rates.requires_grad:
        # A step's rate moves every query loss from there on. Running the steps again spares keeping their gradients.
        by_rate = torch.stack(earlier) - torch.stack([_products(step.gradient, total) for step in loop.steps(start)])
    return OuterGradient(torch.stack(losses).sum(), dict(zip(names, total, strict=True)), by_rate)


def reptile(loop: InnerLoop, start: Weights) -> OuterGradient:
    """The way from the adapted weights back to the start, over the inner rate, which is the steps' gradients' sum."""
    total, losses = list[Tensor](), []
    for step in loop.steps(start):
        total = added(total, step.gradient)
        losses.append(step.loss)
    return OuterGradient(torch.stack(losses).mean(), dict(zip(loop.names, total, strict=True)))


def without_adapting(start: Weights, losses: Losses) -> OuterGradient:
    leaves = {name: weight.detach().requires_grad_() for name, weight in start.items()}
    loss, gradient = gradient_of(losses, leaves, list(leaves))
    return OuterGradient(loss, dict(zip(leaves, gradient, strict=True)))


def with_gradient(loss: Tensor, tensors: Sequence[Tensor], gradient: Sequence[Tensor | None]) -> Tensor:
    """`loss`, as a function of `tensors` that has this gradient. The engine then scales, sums and shares it as any."""
    return _Known.apply(loss, gradient, *tensors)


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradient: Sequence[Tensor | None], *tensors: Tensor) -> Tensor:
        pairs = zip(tensors, gradient, strict=True)
        ctx.save_for_backward(*(torch.zeros_like(tensor) if part is None else part for tensor, part in pairs))
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(part * factor for part in ctx.saved_tensors)


def _products(gradient: Sequence[Tensor], sums: Sequence[Tensor]) -> Tensor:
    """For each tensor that adapts, the inner product. `sums` may be empty, for zeros."""
    if not sums:
        return gradient[0].new_zeros(len(gradient))
    return torch.stack([(part * other).sum() for part, other in zip(gradient, sums, strict=False)])


def _require_second_order(gradient: Sequence[Tensor]) -> None:
    """torch leaves a marker where a backward pass has no gradient, and `autograd.grad` can pass it by in silence."""
    pending, seen = [tensor.grad_fn for tensor in gradient], set()
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            if node.name().endswith(("::Error", "::NotImplemented")):
                raise InputError("This model has a layer without second-order gradients. Use fomaml or reptile.")
            pending += [following for following, _ in node.next_functions]
