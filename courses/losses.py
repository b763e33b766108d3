"""The losses, as sums. The training loop divides each by its count over the whole batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from multicourse.models import fused
from multicourse.train.compiling import compiled

# Logits that are widened to fp32 at once: what a CPU's cache holds, and what keeps a GPU busy.
CPU_CHUNK, GPU_CHUNK = 1 << 18, 1 << 26
BLOCK = 128  # tokens of the vocabulary


class TokenGuesses(NamedTuple):
    losses: Tensor  # [tokens]
    samples: Tensor  # [tokens], or empty if none was asked for


def detection_loss(logits: Tensor, tampered: Tensor, where: Tensor) -> Tensor:
    """Binary cross-entropy, summed over `where`. All three have one shape."""
    losses = binary_cross_entropy_with_logits(logits.float(), tampered.float(), reduction="none")
    return (losses * where).sum()


def vocabulary_loss(
    logits: Tensor, targets: Tensor, uniforms: Tensor | None = None, temperature: float = 1, *, compile: bool = False
) -> TokenGuesses:
    """The cross-entropy of logits [tokens, vocabulary] and, given `uniforms` [tokens], a sample from each.

    One sweep over the logits serves both, and a second gives the gradient. No probabilities are kept in between,
    and the backward pass may overwrite logits that a layer made.
    """
    scores = logits.detach()
    peaks, blocks = _block_sums(scores, 1, compile)
    losses = _CrossEntropy.apply(logits, targets[:, None], peaks, blocks.sum(dim=1, keepdim=True), compile)
    if uniforms is None:
        return TokenGuesses(losses, targets[:0])
    if temperature != 1:
        _, blocks = _block_sums(scores, temperature, compile)
    return TokenGuesses(losses, _sample(scores, peaks, blocks, uniforms, temperature))


def _block_sums(logits: Tensor, temperature: float, compile: bool) -> tuple[Tensor, Tensor]:
    """Each row's highest logit [tokens, 1], and its sums of exp((logit - highest) / temperature) [tokens, blocks]."""
    if not compile and fused.serves(logits):
        highest = logits.amax(dim=1, keepdim=True).float()
        return highest, fused.block_sums(logits, highest, BLOCK, temperature)
    # As a tensor, since compiled code would take each new number for a constant.
    divisor = None if temperature == 1 else logits.new_full((), temperature, dtype=torch.float32)
    if compile:
        return compiled(_block_sums_at_once)(logits, divisor)
    peaks, blocks = zip(*(_block_sums_at_once(logits[part], divisor) for part in _chunks(logits)), strict=True)
    return torch.cat(peaks), torch.cat(blocks)


def _block_sums_at_once(logits: Tensor, temperature: Tensor | None) -> tuple[Tensor, Tensor]:
    peaks, size = logits.amax(dim=1, keepdim=True).float(), logits.shape[1]
    weights = (logits - peaks if temperature is None else (logits - peaks).div_(temperature)).exp_()
    if size % BLOCK:
        weights = pad(weights, (0, -size % BLOCK))
    return peaks, weights.unflatten(1, (-1, BLOCK)).sum(dim=2)


def _scaled_exponentials(logits: Tensor, peaks: Tensor, factors: Tensor, compile: bool) -> Tensor:
    if compile:
        return compiled(_scaled_exponentials_at_once)(logits.detach(), peaks, factors)
    if fused.serves(logits):  # in place where it can be, since fresh memory is slower than the arithmetic
        is_spare = logits.is_contiguous() and not logits.is_leaf
        target = logits.detach() if is_spare else logits.detach().clone(memory_format=torch.contiguous_format)
        return fused.scale_exponentials(target, peaks, factors)
    logits = logits.detach()
    result = logits.new_empty(logits.shape)
    for part in _chunks(logits):
        result[part] = _scaled_exponentials_at_once(logits[part], peaks[part], factors[part])
    return result


def _scaled_exponentials_at_once(logits: Tensor, peaks: Tensor, factors: Tensor) -> Tensor:
    return (logits - peaks).exp_().mul_(factors).to(logits.dtype)


def _sample(logits: Tensor, peaks: Tensor, blocks: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
    """One token for each row, by inverting its CDF. That takes one random number a token.

    A running sum is slow, so it is taken over the blocks, and then within the one that was hit.
    """
    size = logits.shape[1]
    block, within = _inverted(blocks, uniforms[:, None])
    members = block * BLOCK + torch.arange(BLOCK, device=block.device)
    weights = ((logits.gather(1, members.clamp(max=size - 1)) - peaks) / temperature).exp() * (members < size)
    member, _ = _inverted(weights, within)
    return (block * BLOCK + member).squeeze(1).clamp(max=size - 1)


def _inverted(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The column that each of `uniforms` [rows, 1] falls in, and how far into it. It is never one of weight 0."""
    ends = weights.double().cumsum(dim=1)
    points = uniforms.double().clamp(0, 1 - 1e-12) * ends[:, -1:]
    # NaN must reach the loss, not an index.
    columns = torch.searchsorted(ends, points, right=True).clamp(max=weights.shape[1] - 1)
    return columns, 1 - (ends.gather(1, columns) - points) / weights.gather(1, columns)


def _chunks(logits: Tensor) -> list[slice]:
    rows = max((CPU_CHUNK if logits.is_cpu else GPU_CHUNK) // logits.shape[1], 1)
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


class _CrossEntropy(torch.autograd.Function):
    """All but the logits are [tokens, 1]. `totals` are each row's sum of exp(logit - peak)."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, peaks: Tensor, totals: Tensor, compile: bool) -> Tensor:
        losses = peaks - logits.gather(1, targets) + totals.log()
        ctx.save_for_backward(logits, targets, peaks, totals, losses)
        ctx.compile = compile
        return losses.squeeze(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets, peaks, totals, losses = ctx.saved_tensors
        gradient = _scaled_exponentials(logits, peaks, grad_losses[:, None] / totals, ctx.compile)
        at_targets = (-losses).expm1() * grad_losses[:, None]  # the probability, less 1
        return gradient.scatter_(1, targets, at_targets.to(gradient.dtype)), None, None, None, None
