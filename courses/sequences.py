"""A batch of token rows, and what the courses need to know about the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Vocabulary:
    cls_id: int
    sep_id: int
    pad_id: int
    mask_id: int
    is_special: Tensor  # [vocabulary] bool
    starts_word: Tensor  # [vocabulary] bool


@dataclass(frozen=True)
class Sequences:
    """Each row holds one or more documents, each between its own special tokens, and then padding."""

    ids: Tensor  # [rows, length]
    documents: Tensor  # [rows, length], counting from 1 in each row, and 0 on padding
    max_spans: int | None = None  # a bound on the documents and stretches of padding, which FlashAttention needs

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Tensor | slice) -> "Sequences":
        return Sequences(self.ids[rows], self.documents[rows], self.max_spans)

    @property
    def real(self) -> Tensor:
        """[rows, length] bool: everything but padding."""
        return self.documents > 0

    def with_ids(self, ids: Tensor) -> "Sequences":
        return Sequences(ids, self.documents, self.max_spans)

    @staticmethod
    def join(parts: Sequence["Sequences"]) -> "Sequences":
        ids, documents = torch.cat([part.ids for part in parts]), torch.cat([part.documents for part in parts])
        bounds = [part.max_spans for part in parts if part.max_spans]
        return Sequences(ids, documents, sum(bounds) if len(bounds) == len(parts) else None)


SPACE_MARKS = ("\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}", "\N{LOWER ONE EIGHTH BLOCK}")  # byte-level, SentencePiece
BYTE_LEVEL_NEWLINE = "\N{LATIN CAPITAL LETTER C WITH DOT ABOVE}"


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    pieces = tokenizer.get_vocab()
    size = max(pieces.values()) + 1
    is_special, starts_word = torch.zeros(size, dtype=torch.bool), torch.zeros(size, dtype=torch.bool)
    marked = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    is_special[[*tokenizer.all_special_ids, *marked]] = True

    if prefix := getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None):  # WordPiece's ##
        starts = [index for piece, index in pieces.items() if not piece.startswith(prefix)]
    else:
        marks = (*SPACE_MARKS, BYTE_LEVEL_NEWLINE)
        starts = [index for piece, index in pieces.items() if piece.startswith(marks) or _is_punctuation(piece)]
    starts_word[starts] = True
    ids = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id, tokenizer.mask_token_id
    return Vocabulary(*ids, is_special, starts_word)


def _is_punctuation(piece: str) -> bool:
    return piece.isascii() and not any(character.isalnum() for character in piece)


@torch.no_grad()
def start_at_frequencies(bias: Tensor, token_counts: np.ndarray) -> None:
    """Make the bias of an output layer over the vocabulary predict how common each token is."""
    counts = torch.full_like(bias, 0.5)
    counts[: len(token_counts)] += torch.from_numpy(token_counts)
    bias.copy_((counts / counts.sum()).log())
