"""Whole texts, packed into rows, and the encoder's vector for each of them or of their words."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from multicourse.courses.sequences import Sequences, Vocabulary, vocabulary_of
from multicourse.errors import InputError
from multicourse.models.pooling import Pooling
from multicourse.models.tokenization import text_encoder
from multicourse.models.vectors import Pooler
from multicourse.pretrain.corpus.packing import SPECIALS
from multicourse.pretrain.model.networks import Networks
from multicourse.train.hardware import local_device
from multicourse.train.stage import moved

NO_ITEM = -1
TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class Items:
    """Texts or words, each of which gets one vector, from the states at its positions."""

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
    def of_texts(texts: Sequence[Sequence[int]], length: int, vocabulary: Vocabulary) -> "Items":
        return Items.pack(texts, ([at] * (len(text) + SPECIALS) for at, text in enumerate(texts)), length, vocabulary)

    def parts(self, rows: int) -> Iterator["Items"]:
        for start in range(0, len(self.text), rows):
            yield Items(self.text[start : start + rows], self.numbers[start : start + rows])

    def vectors(self, networks: Networks, pooler: Pooler | None = None) -> dict[int, np.ndarray]:
        """Without a `pooler`, an item's vector is the mean of its states."""
        numbers, is_item = self.numbers, self.numbers != NO_ITEM
        firsts = numbers.masked_fill(~is_item, numbers.max()).amin(1, keepdim=True)  # a row's items are consecutive
        own = firsts + torch.arange(max(int((numbers - firsts).max()) + 1, 1), device=numbers.device)
        members = (numbers[:, None] == own[..., None]) & is_item[:, None]
        vectors, found = (pooler or Pooler()).packed(networks.encode(self.text), members), members.any(2)
        return dict(zip(own[found].tolist(), vectors[found].cpu().numpy(), strict=True))


@dataclass(frozen=True)
class ServedVectors:
    """The vectors that a sentence encoder gives its users, with its default prompt, its pooling and its projection."""

    pooler: Pooler
    prompt: list[int]
    vocabulary: Vocabulary

    @staticmethod
    def of(tokenizer: Any, pooling: Pooling | None) -> "ServedVectors":
        """They are not scaled to length 1. An encoder without a `pooling` gives the mean of its states."""
        text = pooling.default_prompt.rstrip() if pooling else ""
        prompt = text_encoder(tokenizer).encode(text, add_special_tokens=False).ids if text else []
        unpooled = 1 + len(prompt) if prompt and pooling and not pooling.pools_prompt else 0
        pooler = Pooler.of(pooling, unpooled, scaled=False).to(local_device())
        return ServedVectors(pooler, prompt, vocabulary_of(tokenizer))

    def room(self, length: int) -> int:
        """How many of a text's tokens fit into a row."""
        if (room := length - SPECIALS - len(self.prompt)) < 1:
            raise InputError(f"The model's prompt leaves no room for a text in --seq-len {length}. Raise it.")
        return room

    def items(self, texts: Sequence[Sequence[int]], length: int) -> Items:
        return Items.of_texts([[*self.prompt, *text] for text in texts], length, self.vocabulary)


@torch.no_grad()
def all_vectors(networks: Networks, items: Items, pooler: Pooler | None = None) -> np.ndarray:
    """[items, width], outside the training loop. The networks end on the CPU, where an engine expects them."""
    device, rows = local_device(), max(TOKENS_AT_ONCE // items.numbers.shape[1], 1)
    networks.to(device).eval()
    parts = (moved(part, device).vectors(networks, pooler) for part in items.parts(rows))
    vectors = [vector for part in parts for vector in part.values()]
    networks.cpu()
    return np.stack(vectors)
