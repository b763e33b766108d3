"""Faster equals of transformers' encoder layers. They hold no weights, but call the stock layer's own parts.

Given `wanted`, indices into the flattened rows, all that follows attention runs only at those positions.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from multicourse.models.dropout import add_dropped, dropped
from multicourse.models.kernels import attend


class PostNorm(NamedTuple):
    """The parts of a layer of BERT's kind."""

    projections: tuple[nn.Linear, nn.Linear, nn.Linear]  # query, key and value
    head_width: int
    merge: nn.Linear
    first_norm: nn.LayerNorm
    widen: nn.Linear
    activation: nn.Module
    narrow: nn.Linear
    second_norm: nn.LayerNorm
    rates: tuple[float, float, float]  # of dropout: on the attention weights, and before each norm


def post_norm_layer(layer: Any, hidden: Tensor, mask: Tensor, wanted: Tensor | None) -> Tensor:
    parts, dtype = _parts_of(layer), hidden.dtype
    on_weights, on_context, on_output = parts.rates if layer.training else (0.0, 0.0, 0.0)
    query, key, value = _projected(hidden, parts.projections).unflatten(2, (3, -1)).unbind(2)
    context = _attended(query, key, value, parts.head_width, mask, on_weights)
    hidden, context = _picked(hidden, wanted), _picked(context, wanted)
    # CUDA's autocast would widen the norms' outputs, which the next product only narrows again.
    hidden = parts.first_norm(add_dropped(hidden, parts.merge(context), on_context)).to(dtype)
    output = parts.narrow(parts.activation(parts.widen(hidden)))
    return parts.second_norm(add_dropped(hidden, output, on_output)).to(dtype)


def pre_norm_layer(
    layer: Any, hidden: Tensor, mask: Tensor, turn: tuple[Tensor, Tensor], wanted: Tensor | None
) -> Tensor:
    """ModernBERT's."""
    attention, mlp = layer.attn, layer.mlp
    on_attention, on_gate = (attention.attention_dropout, mlp.drop.p) if layer.training else (0.0, 0.0)
    query, key, value = attention.Wqkv(layer.attn_norm(hidden)).unflatten(2, (3, -1)).unbind(2)
    query, key = _rotated(query, turn, attention.head_dim), _rotated(key, turn, attention.head_dim)
    context = _attended(query, key, value, attention.head_dim, mask, on_attention)
    hidden = add_dropped(_picked(hidden, wanted), attention.Wo(_picked(context, wanted)), on_attention)
    signal, gate = mlp.Wi(layer.mlp_norm(hidden)).chunk(2, dim=-1)
    return hidden + mlp.Wo(dropped(mlp.act(signal) * gate, on_gate))


def rotation(cos: Tensor, sin: Tensor, heads: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """transformers' rotary tables [1, length, head width], laid out for all heads at once and with the sign in."""
    first, second = sin.chunk(2, dim=2)
    return cos.to(dtype).repeat(1, 1, heads), torch.cat([-first, second], dim=2).to(dtype).repeat(1, 1, heads)


def _rotated(values: Tensor, turn: tuple[Tensor, Tensor], head_width: int) -> Tensor:
    halves_swapped = values.unflatten(2, (-1, 2, head_width // 2)).flip(3).flatten(2)
    return torch.addcmul(values * turn[0], halves_swapped, turn[1]).to(values.dtype)


def _projected(hidden: Tensor, projections: tuple[nn.Linear, ...]) -> Tensor:
    """Query, key and value, side by side, from one product."""
    if hasattr(projections[0].weight, "ds_id"):  # ZeRO-3 gathers a weight only while its module is called
        return torch.cat([projection(hidden) for projection in projections], dim=2)
    weight = torch.cat([projection.weight for projection in projections])
    return nn.functional.linear(hidden, weight, torch.cat([projection.bias for projection in projections]))


def _attended(query: Tensor, key: Tensor, value: Tensor, head_width: int, mask: Tensor, rate: float) -> Tensor:
    """All but the mask are [rows, length, heads x head width]."""
    query, key, value = [part.unflatten(2, (-1, head_width)).transpose(1, 2) for part in (query, key, value)]
    return attend(query, key, value, mask, head_width**-0.5, rate).transpose(1, 2).flatten(2)


def _picked(states: Tensor, wanted: Tensor | None) -> Tensor:
    return states if wanted is None else states.flatten(0, 1).index_select(0, wanted)


def _parts_of(layer: Any) -> PostNorm:
    attention = layer.attention
    if hasattr(layer, "ffn"):  # DistilBERT
        ffn, projections = layer.ffn, (attention.q_lin, attention.k_lin, attention.v_lin)
        first = attention.attention_head_size, attention.out_lin, layer.sa_layer_norm
        second = ffn.lin1, ffn.activation, ffn.lin2, layer.output_layer_norm
        return PostNorm(projections, *first, *second, (attention.dropout.p, 0.0, ffn.dropout.p))
    if hasattr(attention, "attn"):  # MPNet
        inner, after = attention.attn, attention
        projections, merge = (inner.q, inner.k, inner.v), inner.o
    else:
        inner, after = attention.self, attention.output
        projections, merge = (inner.query, inner.key, inner.value), after.dense
    middle, output = layer.intermediate, layer.output
    second = middle.dense, middle.intermediate_act_fn, output.dense, output.LayerNorm
    rates = inner.dropout.p, after.dropout.p, output.dropout.p
    return PostNorm(projections, inner.attention_head_size, merge, after.LayerNorm, *second, rates)
