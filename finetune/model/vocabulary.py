"""Training only the embeddings of the tokens that occur. Those of a multilingual encoder are most of its weights."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

FEWEST_UNUSED = 10_000  # tokens. Fewer are not worth leaving out


class UsedEmbeddings(nn.Embedding):
    """Some rows of a table, under their own ids. Any other id is out of range."""

    places: Tensor

    def __init__(self, table: nn.Embedding, ids: Tensor) -> None:
        places = torch.full((table.num_embeddings,), -1).index_copy_(0, ids, torch.arange(len(ids)))
        padding = None if table.padding_idx is None else int(places[table.padding_idx])
        super().__init__(len(ids), table.embedding_dim, padding, _weight=table.weight.detach()[ids])
        self.register_buffer("places", places, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(self.places[ids])


def ids_to_train(network: Any, used: Iterable[int]) -> Tensor | None:
    """The used ids in order, or None if the whole table may as well be trained."""
    table = network.base_model.get_input_embeddings()
    if type(table) is not nn.Embedding:
        return None
    ids = sorted({*used, table.padding_idx or 0})
    return torch.tensor(ids) if table.num_embeddings - len(ids) >= FEWEST_UNUSED else None


def copy_with_tokens(network: Any, ids: Tensor | None) -> Any:
    """A copy that has only these tokens' embeddings, or all without any."""
    if ids is None:
        return copy.deepcopy(network)
    table = network.base_model.get_input_embeddings()
    return copy.deepcopy(network, {id(table): UsedEmbeddings(table, ids)})


@torch.no_grad()
def restore_vocabulary(network: Any, original: Any) -> None:
    """Give a copy the original's other tokens back."""
    if isinstance(used := network.base_model.get_input_embeddings(), UsedEmbeddings):
        table = copy.deepcopy(original.base_model.get_input_embeddings())
        table.weight[used.places >= 0] = used.weight
        network.base_model.set_input_embeddings(table)
