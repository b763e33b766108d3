"""Cutting documents into rows of one length, with almost no padding, or into a sample of whole texts."""

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from multicourse.pretrain.corpus.store import Documents, Source

SPECIALS = 2  # [CLS] and [SEP], around each document or piece of one


class PackedRows:
    """Row `i` of a split, found in logarithmic time.

    The documents, each with its special tokens, form one stream that is cut every `length - SPECIALS` tokens. That
    leaves each row room to close and open the documents that the cuts split. A row may hold several documents.
    """

    def __init__(self, documents: Documents, length: int, cls_id: int, sep_id: int) -> None:
        self._documents = documents
        self._ends = np.asarray(documents.ends)  # a plain view of a memory map indexes much faster
        self._stride = length - SPECIALS
        self._cls, self._sep = cls_id, sep_id

    def __len__(self) -> int:
        stream_length = len(self._documents.tokens) + SPECIALS * len(self._ends)
        return max(0, -(-(stream_length - 1) // self._stride))  # the last closing token needs no row of its own

    def fill(self, row: int, ids: np.ndarray, documents: np.ndarray) -> None:
        """Write a row's tokens to `ids`, and number its documents from 1 in `documents`. Padding is left as it is."""
        start, stop = row * self._stride, (row + 1) * self._stride
        written = pieces = 0
        for document in range(self._document_at(start), len(self._ends)):
            shift = SPECIALS * document + 1  # a token's offset in the stream, less its offset in the file
            first = max(int(self._ends[document - 1]) if document else 0, start - shift)
            last = min(int(self._ends[document]), stop - shift)
            if first >= stop - shift:
                break
            if first < last:
                end = written + last - first + SPECIALS
                pieces += 1
                ids[written], ids[end - 1] = self._cls, self._sep
                ids[written + 1 : end - 1] = self._documents.stretch(first, last)
                documents[written:end] = pieces
                written = end

    def _document_at(self, offset: int) -> int:
        documents = range(len(self._ends))
        return bisect_right(documents, offset, key=lambda index: int(self._ends[index]) + SPECIALS * (index + 1))


def sample_texts(sources: Sequence[Source], longest: int, tokens: int, *, held_out: bool = False) -> list[list[int]]:
    """A fixed, shuffled sample of about so many `tokens`, or all that there are. Long documents come in pieces.

    Each source gives its share by its weight, or else by its size.
    """
    sides = [source.held_out if held_out else source.train for source in sources]
    shares = np.array(
        [(own.weight or len(side.tokens)) * bool(len(side)) for own, side in zip(sources, sides, strict=True)]
    )
    generator, texts = np.random.default_rng(0), []
    for side, share in zip(sides, shares / shares.sum(), strict=True):
        # Drawing tokens, and taking the piece around each, needs no list of all pieces.
        wanted, starts = share * tokens, set()
        for offset in generator.choice(len(side.tokens), min(len(side.tokens), math.ceil(wanted)), replace=False):
            document = int(np.searchsorted(side.ends, offset, "right"))
            first, end = int(side.ends[document - 1]) if document else 0, int(side.ends[document])
            start = offset - (offset - first) % longest
            if start not in starts:
                starts.add(start)
                texts.append(side.stretch(start, min(start + longest, end)).tolist())
                if (wanted := wanted - len(texts[-1])) <= 0:
                    break
    return [texts[at] for at in generator.permutation(len(texts))]
