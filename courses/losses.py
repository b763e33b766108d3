"""The losses, as sums. The training loop divides each by its count over the whole batch."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import binary_cross_entropy_with_logits


def detection_loss(logits: Tensor, tampered: Tensor, where: Tensor) -> Tensor:
    """Binary cross-entropy, summed over `where`. All three are [rows, length]."""
    losses = binary_cross_entropy_with_logits(logits.float(), tampered.float(), reduction="none")
    return (losses * where).sum()


def vocabulary_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Cross-entropy [tokens] of logits [tokens, vocabulary], and the fp32 probabilities, for sampling."""
    return _CrossEntropy.apply(logits, targets)


def sample(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """One token for each row of [tokens, vocabulary], by inverting its CDF. That takes one random number a token."""
    cumulative = probabilities.cumsum(dim=1)
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    return drawn.squeeze(1).clamp(max=probabilities.shape[1] - 1)  # NaN must reach the loss, not an index


class _CrossEntropy(torch.autograd.Function):
    """One softmax serves the loss, the sampling and the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.softmax(dim=1, dtype=torch.float32)
        # The likeliest token's probability cannot underflow, so it gives the normaliser safely.
        normaliser = logits.amax(dim=1).float() - probabilities.amax(dim=1).log()
        ctx.save_for_backward(probabilities, targets)
        ctx.mark_non_differentiable(probabilities)
        ctx.set_materialize_grads(False)
        return normaliser - logits.gather(1, targets[:, None]).squeeze(1).float(), probabilities

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor, _: None) -> tuple[Tensor, None]:
        probabilities, targets = ctx.saved_tensors
        return (probabilities * grad_losses[:, None]).scatter_add_(1, targets[:, None], -grad_losses[:, None]), None
