"""Faster equals of parts of transformers models, and activation checkpointing for all of them."""

from functools import partial
from itertools import repeat
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from multicourse.models.dropout import QuickDropout, is_eager_cpu, noise_like

ATTENTION = "multicourse"
ALIGNMENT = 64
LONG_ROW = 256  # tokens. Past it, attention's weights would be a large part of a CPU's activations
SCORES_AT_ONCE = 1 << 21  # of long rows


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


def align_outputs(layer: nn.Linear) -> None:
    """A GPU's fast products need rows of aligned length, which a vocabulary of 30,522 does not give."""
    if spare := -layer.out_features % ALIGNMENT:
        layer.forward = partial(_padded_product, layer, spare)  # type: ignore[method-assign]


def layer_stack(model: Any) -> nn.ModuleList:
    return next(module for module in model.base_model.modules() if isinstance(module, nn.ModuleList))


def compute_dtype(weights: torch.dtype, device: torch.device) -> torch.dtype:
    """The type that products come out in: autocast's, or under DeepSpeed the weights' own."""
    is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_cast else weights


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, rate: float) -> Tensor:
    """All are [rows, heads, length, width], but for the mask, which is added to the scores."""
    if not is_eager_cpu(query):  # the fused CPU kernel has no dropout, and a slow backward pass in bf16
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, rate, scale=scaling)
    rows, heads, length, _ = key.shape
    if length <= LONG_ROW:
        return _Attention.apply(query, key, value, mask, scaling, rate)
    size = max(SCORES_AT_ONCE // (heads * length**2), 1)
    masks = repeat(None) if mask is None else mask.expand(rows, -1, -1, -1).split(size)
    groups = zip(query.split(size), key.split(size), value.split(size), masks, strict=False)
    return torch.cat([_Attention.apply(*group, scaling, rate).transpose(1, 2) for group in groups]).transpose(1, 2)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """`attend`, as transformers calls it."""
    dtype = compute_dtype(query.dtype, query.device)
    if attention_mask is not None and attention_mask.is_floating_point() and attention_mask.dtype != dtype:
        # fp32's lowest number rounds to -inf. Padding that sees only padding, as in a local layer, would then be NaN.
        attention_mask = attention_mask.clamp(min=torch.finfo(dtype).min / 2).to(dtype)
    context = attend(query, key, value, attention_mask, scaling, dropout)
    return rearrange(context, "rows heads length width -> rows length heads width"), None


AttentionInterface.register(ATTENTION, attention)
AttentionMaskInterface.register(ATTENTION, eager_mask)


def _padded_product(layer: nn.Linear, spare: int, inputs: Tensor) -> Tensor:
    weight = nn.functional.pad(layer.weight, (0, 0, 0, spare))
    bias = None if layer.bias is None else nn.functional.pad(layer.bias, (0, spare))
    return nn.functional.linear(inputs, weight, bias)[..., :-spare]


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, scaling: float) -> Tensor:
    scores = query @ key.mT
    return scores.mul_(scaling) if mask is None else torch.add(mask, scores, alpha=scaling, out=scores)


class _Attention(torch.autograd.Function):
    """Plain matrix products. The weights are kept once or, for long rows, formed again as in a fused kernel."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, rate: float
    ) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        scores = _scores(query, key, mask, scaling)
        weights = scores.softmax(-1)
        noise = noise_like(weights, rate) if rate else None
        ctx.save_for_backward(query, key, value, noise, *((None, mask) if key.shape[2] > LONG_ROW else (weights, None)))
        ctx.scaling = scaling
        return (weights if noise is None else torch.mul(weights, noise, out=scores)) @ value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, noise, weights, mask = ctx.saved_tensors
        if weights is None:
            weights = _scores(query, key, mask, ctx.scaling).softmax(-1)
        grad = grad.contiguous()
        grad_value = (weights if noise is None else weights * noise).mT @ grad
        grad_weights = grad @ value.mT
        if noise is not None:
            grad_weights *= noise
        grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
        grad_query, grad_key = (grad_scores @ key).mul_(ctx.scaling), (grad_scores.mT @ query).mul_(ctx.scaling)
        return grad_query, grad_key, grad_value, grad_scores if ctx.needs_input_grad[3] else None, None, None
