"""Running a transformers encoder on rows that hold several documents, as if each stood alone."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from multicourse.core.kernels import compute_dtype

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


def run_packed(model: Any, ids: Tensor, documents: Tensor) -> Any:
    """Call a model with positions that restart, and attention that stays, within each document.

    `documents` [rows, length] is 0 on padding. Padding attends to padding, so no row of the mask is empty.
    """
    config = model.config
    allowed = rearrange(documents, "rows query -> rows 1 query 1") == rearrange(documents, "rows key -> rows 1 1 key")
    dtype = compute_dtype(next(model.parameters()).dtype, ids.device)

    if config.model_type == "modernbert":
        places = torch.arange(ids.shape[1], device=ids.device)
        near = (places[:, None] - places).abs() <= config.sliding_window
        reach = {"full_attention": allowed, "sliding_attention": allowed & near}
        masks = {kind: _additive(reach[kind], dtype) for kind in set(config.layer_types)}
        return model(input_ids=ids, attention_mask=masks)  # rotary positions are relative, and need no restart

    inputs = {"input_ids": ids, "position_ids": positions_in_document(documents) + first_position(config)}
    if config.model_type == "deberta-v2":
        # Its embeddings take only a mask per token, so the mask per pair goes straight to its layers.
        def swap_mask(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return (arguments[0], allowed.squeeze(1), *arguments[2:])

        with model.base_model.encoder.register_forward_pre_hook(swap_mask):
            return model(**inputs)
    return model(**inputs, attention_mask=_additive(allowed, dtype))


def _additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return (~allowed).to(dtype).mul_(torch.finfo(dtype).min / 2)
