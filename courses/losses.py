"""The losses, as sums. The training loop divides each by its count over the whole batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import binary_cross_entropy_with_logits

# Logits that are widened to fp32 at once: what a CPU's cache holds, and what keeps a GPU busy.
CPU_CHUNK, GPU_CHUNK = 1 << 20, 1 << 26
BLOCK = 128  # tokens of the vocabulary


class Guesses(NamedTuple):
    losses: Tensor  # [tokens]
    samples: Tensor  # [tokens], or empty if none was asked for


def detection_loss(logits: Tensor, tampered: Tensor, where: Tensor) -> Tensor:
    """Binary cross-entropy, summed over `where`. All three have one shape."""
    losses = binary_cross_entropy_with_logits(logits.float(), tampered.float(), reduction="none")
    return (losses * where).sum()


def vocabulary_loss(logits: Tensor, targets: Tensor, uniforms: Tensor | None = None, temperature: float = 1) -> Guesses:
    """The cross-entropy of logits [tokens, vocabulary] and, given `uniforms` [tokens], a sample from each."""
    keep = logits.requires_grad and torch.is_grad_enabled()
    return Guesses(*_CrossEntropy.apply(logits, targets, uniforms, temperature, keep))


def sample(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """One token for each row of [tokens, vocabulary], by inverting its CDF. That takes one random number a token.

    A running sum is slow, so it is taken over blocks of the vocabulary, and then within the one that was hit.
    """
    size = probabilities.shape[1]
    whole, rest = probabilities.split([size - size % BLOCK, size % BLOCK], dim=1)
    blocks = torch.cat([whole.unflatten(1, (size // BLOCK, BLOCK)).sum(2), rest.sum(1, keepdim=True)], dim=1)
    block, within = _inverted(blocks, uniforms[:, None])
    members = block * BLOCK + torch.arange(BLOCK, device=block.device)
    member, _ = _inverted(probabilities.gather(1, members.clamp(max=size - 1)) * (members < size), within)
    return (block * BLOCK + member).squeeze(1).clamp(max=size - 1)


def _inverted(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The column that each of `uniforms` [rows, 1] falls in, and how far into it. It is never one of weight 0."""
    ends = weights.double().cumsum(dim=1)
    points = uniforms.double().clamp(0, 1 - 1e-12) * ends[:, -1:]
    # NaN must reach the loss, not an index.
    columns = torch.searchsorted(ends, points, right=True).clamp(max=weights.shape[1] - 1)
    return columns, 1 - (ends.gather(1, columns) - points) / weights.gather(1, columns)


class _CrossEntropy(torch.autograd.Function):
    """One softmax, a chunk at a time, serves the loss, the sampling and the gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, uniforms: Tensor | None, temperature: float, keep: bool
    ) -> tuple[Tensor, Tensor]:
        rows = max((CPU_CHUNK if logits.device.type == "cpu" else GPU_CHUNK) // logits.shape[1], 1)
        gradient = torch.empty_like(logits, memory_format=torch.contiguous_format) if keep else None
        losses, samples = [], [targets[:0]]
        for part in (slice(start, start + rows) for start in range(0, len(logits), rows)):
            chunk, right = logits[part].float(), targets[part, None]
            probabilities = chunk.softmax(dim=1)
            # The likeliest token's probability cannot underflow, so it gives the normaliser safely.
            normaliser = chunk.amax(dim=1) - probabilities.amax(dim=1).log()
            losses.append(normaliser - chunk.gather(1, right).squeeze(1))
            if uniforms is not None:
                tempered = probabilities if temperature == 1 else (chunk / temperature).softmax(dim=1)
                samples.append(sample(tempered, uniforms[part]))
            if gradient is not None:
                gradient[part] = probabilities.scatter_(1, right, probabilities.gather(1, right) - 1)
        ctx.save_for_backward(gradient)
        ctx.mark_non_differentiable(drawn := torch.cat(samples))
        return torch.cat(losses), drawn

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return gradient * grad_losses[:, None].to(gradient.dtype), None, None, None, None
