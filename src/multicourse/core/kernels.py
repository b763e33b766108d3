"""Faster equals of attention and dropout for transformers bodies, and activation checkpointing for all of them."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

ATTENTION = "multicourse"
DROPOUT_LEVELS = 1 << 16  # a rate is met to one part in this many


def use_fast_kernels(model: Any, *, twice_differentiable: bool = False) -> None:
    """Swap in our attention, where the architecture takes a registered one, and our dropout. No weight changes."""
    if twice_differentiable:  # no fused attention is, and nor is ours
        model.base_model.set_attn_implementation("eager")
    elif model.base_model._supports_attention_backend:
        model.base_model.set_attn_implementation(ATTENTION)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, QuickDropout(child.p).train(child.training))


def recompute_activations(model: Any) -> None:
    """Keep only each layer's input for the backward pass. transformers cannot do this for MPNet."""
    for layer in layer_stack(model):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def layer_stack(model: Any) -> nn.ModuleList:
    return next(module for module in model.base_model.modules() if isinstance(module, nn.ModuleList))


def compute_dtype(weights: torch.dtype, device: torch.device) -> torch.dtype:
    """The type that products come out in: autocast's, or under DeepSpeed the weights' own."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weights


class QuickDropout(nn.Dropout):
    """PyTorch's CPU dropout draws one number at a time, and takes a fifth of a training step."""

    def forward(self, input: Tensor) -> Tensor:
        if input.device.type != "cpu" or not self.training or self.p in (0, 1):
            return super().forward(input)
        return _Dropout.apply(input, _survivors(input.shape, self.p), self.p)


def attention(
    module: nn.Module,
    query: Tensor,  # [rows, heads, length, width], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,  # added to the scores
    scaling: float,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    dtype = compute_dtype(query.dtype, query.device)
    if attention_mask is not None and attention_mask.is_floating_point() and attention_mask.dtype != dtype:
        # fp32's lowest number rounds to -inf. Padding that sees only padding, as in a local layer, would then be NaN.
        attention_mask = attention_mask.clamp(min=torch.finfo(dtype).min / 2).to(dtype)
    if query.device.type == "cpu":  # the fused CPU kernel has no dropout, and a slow backward pass in bf16
        context = _Attention.apply(query, key, value, attention_mask, scaling, dropout)
    else:
        context = nn.functional.scaled_dot_product_attention(query, key, value, attention_mask, dropout, scale=scaling)
    return rearrange(context, "rows heads length width -> rows length heads width"), None


AttentionInterface.register(ATTENTION, attention)
AttentionMaskInterface.register(ATTENTION, eager_mask)


def _survivors(shape: torch.Size, rate: float) -> Tensor:
    """A uint8 mask from bulk random bits. Its seed is torch's, so seeding and recomputation work as usual."""
    size = math.prod(shape)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-size // 4)).view(np.uint16)[:size]
    return torch.from_numpy(bits >= round(rate * DROPOUT_LEVELS)).view(torch.uint8).view(shape)


def _thinned(values: Tensor, survivors: Tensor, rate: float) -> Tensor:
    thinned = survivors.to(values.dtype)
    return torch.addcmul(values.new_zeros(()), values, thinned, value=1 / (1 - rate), out=thinned)


class _Dropout(torch.autograd.Function):
    """Keeps a byte per element for the backward pass, which is the same thinning and so has a gradient too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, survivors: Tensor, rate: float) -> Tensor:
        ctx.save_for_backward(survivors)
        ctx.rate = rate
        return _thinned(values, survivors, rate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, ctx.saved_tensors[0], ctx.rate), None, None


class _Attention(torch.autograd.Function):
    """Attention as plain matrix products. Keeps the weights once, not both before and after dropout."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, rate: float
    ) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        scores = query @ key.mT
        weights = (
            scores.mul_(scaling) if mask is None else torch.add(mask, scores, alpha=scaling, out=scores)
        ).softmax(-1)
        survivors = _survivors(weights.shape, rate) if rate else None
        ctx.save_for_backward(query, key, value, weights, survivors)
        ctx.scaling, ctx.rate = scaling, rate
        return (weights if survivors is None else _thinned(weights, survivors, rate)) @ value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights, survivors = ctx.saved_tensors
        grad = grad.contiguous()
        kept, grad_weights = weights, grad @ value.mT
        if survivors is not None:
            kept, grad_weights = _thinned(weights, survivors, ctx.rate), _thinned(grad_weights, survivors, ctx.rate)
        grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
        grad_query, grad_key = (grad_scores @ key).mul_(ctx.scaling), (grad_scores.mT @ query).mul_(ctx.scaling)
        return grad_query, grad_key, kept.mT @ grad, None, None, None
