"""Running a transformers encoder on rows that hold several documents, as if each stood alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from multicourse.models.kernels import compute_dtype, layer_stack
from multicourse.models.layers import post_norm_layer, pre_norm_layer, rotation
from multicourse.train.compiling import compiled

ARCHITECTURES = (
    "bert",
    "roberta",
    "xlm-roberta",
    "camembert",
    "distilbert",
    "electra",
    "mpnet",
    "deberta-v2",
    "modernbert",
)


def positions_in_document(documents: Tensor) -> Tensor:
    """[rows, length]: counts from 0 again wherever the document number changes."""
    places = torch.arange(documents.shape[1], device=documents.device)
    return places - (places * (documents != documents.roll(1, dims=1))).cummax(dim=1).values


def first_position(config: Any) -> int:
    """RoBERTa and its kin number their positions from just past the padding index."""
    if config.model_type == "mpnet":
        return 2  # transformers fixes its padding index at 1, whatever the config says
    return config.pad_token_id + 1 if config.model_type in ("roberta", "xlm-roberta", "camembert") else 0


def longest_input(config: Any) -> int:
    return config.max_position_embeddings - first_position(config)


@dataclass(frozen=True)
class Execution:
    """How the layers run. Neither changes the result."""

    recompute: bool = False
    compile: bool = False

    def __call__(self, layer: Callable[..., Tensor], *arguments: Any) -> Tensor:
        layer = compiled(layer) if self.compile else layer
        return checkpoint(layer, *arguments, use_reentrant=False) if self.recompute else layer(*arguments)


PLAINLY = Execution()


def encode_packed(
    body: Any, ids: Tensor, documents: Tensor, wanted: Tensor | None = None, run: Execution = PLAINLY
) -> Tensor:
    """The last states [rows, length, width], with positions that restart, and attention that stays, in each document.

    `documents` [rows, length] is 0 on padding. Padding attends to padding, so no row of the mask is empty.
    With `wanted`, indices into the flattened rows, most of the last layer runs only there: [wanted, width].
    """
    allowed = rearrange(documents, "rows query -> rows 1 query 1") == rearrange(documents, "rows key -> rows 1 1 key")
    dtype = compute_dtype(next(body.parameters()).dtype, ids.device)
    if body.config.model_type == "modernbert":
        return _through_pre_norm_layers(body, ids, allowed, dtype, wanted, run)
    positions = positions_in_document(documents) + first_position(body.config)
    if body.config.model_type == "deberta-v2":
        states = _through_deberta(body, ids, positions, allowed)
        return states if wanted is None else states.flatten(0, 1).index_select(0, wanted)

    hidden = body.embeddings(input_ids=ids, position_ids=positions)
    hidden = (body.embeddings_project(hidden) if hasattr(body, "embeddings_project") else hidden).to(dtype)
    mask = _additive(allowed, dtype)
    if body.config.model_type == "mpnet":
        mask = mask + body.encoder.compute_position_bias(hidden[:1]).to(dtype)
    *layers, last = layer_stack(body)
    for layer in layers:
        hidden = run(post_norm_layer, layer, hidden, mask, None)
    return run(post_norm_layer, last, hidden, mask, wanted)


def vocabulary_logits(model: Any, states: Tensor) -> Tensor:
    """A masked language model's head, on its body's states."""
    match model.config.model_type:
        case "electra":
            return model.generator_lm_head(model.generator_predictions(states))
        case "modernbert":
            return model.decoder(model.head(states))
        case "distilbert":
            return model.vocab_projector(model.vocab_layer_norm(model.activation(model.vocab_transform(states))))
        case "deberta-v2" if not model.legacy:
            return model.lm_predictions(states, model.get_input_embeddings())
        case "bert" | "deberta-v2":
            return model.cls(states)
    return model.lm_head(states)


def _through_pre_norm_layers(
    body: Any, ids: Tensor, allowed: Tensor, dtype: torch.dtype, wanted: Tensor | None, run: Execution
) -> Tensor:
    hidden, places = body.embeddings(input_ids=ids), torch.arange(ids.shape[1], device=ids.device)
    near = (places[:, None] - places).abs() <= body.config.sliding_window
    masks, turns = {}, {}
    for kind in dict.fromkeys(body.config.layer_types):
        masks[kind] = _additive(allowed & near if kind == "sliding_attention" else allowed, dtype)
        # Rotary positions are relative, and need no restart.
        cos, sin = body.rotary_emb(hidden, places[None], kind)
        turns[kind] = rotation(cos, sin, body.config.num_attention_heads, dtype)
    for layer in body.layers:
        kind, is_last = layer.attention_type, layer is body.layers[-1]
        hidden = run(pre_norm_layer, layer, hidden, masks[kind], turns[kind], wanted if is_last else None)
    return body.final_norm(hidden)


def _through_deberta(body: Any, ids: Tensor, positions: Tensor, allowed: Tensor) -> Tensor:
    """Its own layers, at their own speed. Its embeddings take no mask per pair, so that goes straight to them."""

    def swap_mask(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return (arguments[0], allowed.squeeze(1), *arguments[2:])

    with body.encoder.register_forward_pre_hook(swap_mask):
        return body(input_ids=ids, position_ids=positions).last_hidden_state


def _additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return (~allowed).to(dtype).mul_(torch.finfo(dtype).min / 2)
