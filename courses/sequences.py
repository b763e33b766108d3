"""A batch of token rows, and what the courses need to know about the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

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

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Tensor | slice) -> "Sequences":
        return Sequences(self.ids[rows], self.documents[rows])

    @property
    def real(self) -> Tensor:
        """[rows, length] bool: everything but padding."""
        return self.documents > 0

    def with_ids(self, ids: Tensor) -> "Sequences":
        return Sequences(ids, self.documents)

    @staticmethod
    def join(parts: Sequence["Sequences"]) -> "Sequences":
        return Sequences(torch.cat([part.ids for part in parts]), torch.cat([part.documents for part in parts]))
