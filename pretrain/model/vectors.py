"""Whole texts, packed into rows, and the encoder's vector for each of them or of their words."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from multicourse.courses.sequences import Sequences, Vocabulary
from multicourse.pretrain.corpus.packing import SPECIALS
from multicourse.pretrain.model.networks import Networks
from multicourse.train.hardware import local_device
from multicourse.train.stage import moved

NO_ITEM = -1
TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class Items:
    """Texts or words, each of which gets one vector: the mean of the states at its positions."""

    text: Sequences
    numbers: Tensor  # [rows, length]: the item that each position belongs to, or NO_ITEM

    @staticmethod
    def pack(
        texts: Sequence[Sequence[int]], numbers: Iterable[Sequence[int]], length: int, vocabulary: Vocabulary
    ) -> "Items":
        """Each text fits into a row. Its `numbers` are for its tokens, and for the special ones around them."""
        ids = np.full((max(len(texts), 1), length), vocabulary.pad_id)
        documents, items = np.zeros_like(ids), np.full_like(ids, NO_ITEM)
        row = end = 0
        for text, own in zip(texts, numbers, strict=True):
            if end + len(text) + SPECIALS > length:
                row, end = row + 1, 0
            start, end = end, end + len(text) + SPECIALS
            ids[row, start:end] = vocabulary.cls_id, *text, vocabulary.sep_id
            documents[row, start:end], items[row, start:end] = documents[row].max() + 1, own
        rows = [torch.from_numpy(array[: row + 1].copy()) for array in (ids, documents, items)]
        return Items(Sequences(rows[0], rows[1]), rows[2])

    @staticmethod
    def of_texts(
        texts: Sequence[Sequence[int]], length: int, vocabulary: Vocabulary, *, by_first_token: bool = False
    ) -> "Items":
        numbers = (
            [number] + [NO_ITEM if by_first_token else number] * (len(text) + 1) for number, text in enumerate(texts)
        )
        return Items.pack(texts, numbers, length, vocabulary)

    def parts(self, rows: int) -> Iterator["Items"]:
        for start in range(0, len(self.text), rows):
            yield Items(self.text[start : start + rows], self.numbers[start : start + rows])

    def vectors(self, networks: Networks) -> dict[int, np.ndarray]:
        states, numbers = networks.encode(self.text).float().cpu(), self.numbers.cpu()
        found, places, sizes = numbers[numbers != NO_ITEM].unique(return_inverse=True, return_counts=True)
        sums = states.new_zeros(len(found), states.shape[2]).index_add_(0, places, states[numbers != NO_ITEM])
        return dict(zip(found.tolist(), (sums / sizes[:, None]).numpy(), strict=True))


@torch.no_grad()
def all_vectors(networks: Networks, items: Items) -> np.ndarray:
    """[items, width], outside the training loop. The networks end on the CPU, where an engine expects them."""
    device, rows = local_device(), max(TOKENS_AT_ONCE // items.numbers.shape[1], 1)
    networks.to(device).eval()
    vectors = [vector for part in items.parts(rows) for vector in moved(part, device).vectors(networks).values()]
    networks.cpu()
    return np.stack(vectors)
