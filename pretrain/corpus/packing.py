"""Cutting documents into rows of one length, with almost no padding."""

from bisect import bisect_right

import numpy as np

from multicourse.pretrain.corpus.store import Documents

FRAME = 2  # the opening and closing special tokens around each document, or piece of one


class PackedRows:
    """Row `i` of a split, found in logarithmic time.

    Picture all documents end to end, each in its frame, cut every `length - FRAME` tokens. The two spare
    places let a row frame the pieces that the cuts leave at its ends. A row may hold several documents.
    """

    def __init__(self, documents: Documents, length: int, cls_id: int, sep_id: int) -> None:
        self._documents = documents
        self._ends = np.asarray(documents.ends)  # a plain view of a memory map indexes much faster
        self._stride = length - FRAME
        self._cls, self._sep = cls_id, sep_id

    def __len__(self) -> int:
        framed_tokens = len(self._documents.tokens) + FRAME * len(self._ends)
        return max(0, -(-(framed_tokens - 1) // self._stride))  # the last closing token needs no row of its own

    def fill(self, row: int, ids: np.ndarray, documents: np.ndarray) -> None:
        """Write a row's tokens to `ids`, and number its documents from 1 in `documents`. Padding is left as it is."""
        start, stop = row * self._stride, (row + 1) * self._stride
        written = pieces = 0
        for document in range(self._document_at(start), len(self._ends)):
            shift = FRAME * document + 1  # a token's place in the picture, less its place in the file
            first = max(int(self._ends[document - 1]) if document else 0, start - shift)
            last = min(int(self._ends[document]), stop - shift)
            if first >= stop - shift:
                break
            if first < last:
                end = written + last - first + FRAME
                pieces += 1
                ids[written], ids[end - 1] = self._cls, self._sep
                ids[written + 1 : end - 1] = self._documents.stretch(first, last)
                documents[written:end] = pieces
                written = end

    def _document_at(self, place: int) -> int:
        documents = range(len(self._ends))
        return bisect_right(documents, place, key=lambda index: int(self._ends[index]) + FRAME * (index + 1))
