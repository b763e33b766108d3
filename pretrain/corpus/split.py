"""Choosing the held-out documents.

Documents are ranked by a hash of their tokens, and the first are held out. The choice so depends on content alone,
and copies of a document land on one side. Everything here streams, so memory does not grow with the corpus.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from multicourse.errors import InputError
from multicourse.pretrain.corpus.store import INT64
from multicourse.pretrain.corpus.tokenizing import LOG_ENDS, LOG_TOKENS, Progress

DEFAULT_SHARE = 0.01
FEWEST_TOKENS, MOST_TOKENS = 25_000, 5_000_000  # held out by default
LARGEST_DEFAULT_SHARE = 0.1
LARGEST_DOCUMENT_SHARE = 0.25
DOCUMENTS_AT_ONCE = 1 << 18
BLOCK_BYTES = 1 << 22
LOG_HASHES = "all.hashes"


def target_tokens(total: int, share: float | None) -> int:
    if share is None:
        share = np.clip(DEFAULT_SHARE, FEWEST_TOKENS / total, MOST_TOKENS / total).clip(max=LARGEST_DEFAULT_SHARE)
    return max(round(float(share) * total), 1)


def blocks(file: BinaryIO, size: int) -> Iterator[bytes]:
    for start in range(0, size, BLOCK_BYTES):
        yield file.read(min(BLOCK_BYTES, size - start))


class Split:
    """Which of the log's documents are held out. If all are too long, the end of each source's longest is."""

    def __init__(self, work: Path, sources: Sequence[Progress], token_bytes: int, share: float | None) -> None:
        self._work, self._sources = work, sources
        self._first_documents = np.cumsum([0, *(source.documents for source in sources)])
        self._longest = self._write_hashes(token_bytes)
        self._total = sum(source.tokens for source in sources)
        self._target = target_tokens(self._total, share)
        self._chosen = self._choose(self._target)
        if not len(self._chosen):  # there are few short documents, as among books
            self._chosen = self._choose(int(LARGEST_DOCUMENT_SHARE * self._total))
        if self.cuts_documents and all(length < 2 for _, length, _ in self._longest):
            raise InputError(f"The corpus has only {self._total} tokens, too few to hold some out. Add text.")

    @property
    def cuts_documents(self) -> bool:
        return not len(self._chosen)

    def documents(self, source: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The lengths of a source's documents and whether each is held out, many at a time."""
        longest, length, _ = self._longest[source]
        for first, lengths in self._lengths(source):
            held = _is_among(self._hashes(first, len(lengths)), self._chosen)
            if self.cuts_documents and 0 <= (at := longest - first) < len(lengths) and length > 1:
                tail = min(-(-self._target * self._sources[source].tokens // self._total), length // 2)
                lengths[at] -= tail
                lengths, held = np.insert(lengths, at + 1, tail), np.insert(held, at + 1, True)
            yield lengths, held

    def _write_hashes(self, token_bytes: int) -> list[tuple[int, int, int]]:
        """Hash every document, and return the index, length and hash of each source's longest."""
        longest = []
        with (self._work / LOG_TOKENS).open("rb") as tokens, (self._work / LOG_HASHES).open("wb") as out:
            for source in range(len(self._sources)):
                best = (0, 0, 0)
                for first, lengths in self._lengths(source):
                    hashes = [_hash(tokens, length * token_bytes) for length in lengths.tolist()]
                    out.write(np.array(hashes, np.uint64).data)
                    index = int(lengths.argmax())
                    if lengths[index] > best[1]:
                        best = (first + index, int(lengths[index]), hashes[index])
                longest.append(best)
        return longest

    def _choose(self, limit: int) -> np.ndarray:
        """The lowest hashes that reach the target, among documents whose copies together are within `limit`."""
        always_trained_on = np.sort(np.array([digest for _, _, digest in self._longest], np.uint64))
        pool: np.ndarray = np.empty(0, np.uint64)  # the lowest hashes so far
        sizes: np.ndarray = np.empty(0)  # the tokens in all copies of each
        reached: np.ndarray = np.zeros(1)  # their running total
        for source in range(len(self._sources)):
            for first, lengths in self._lengths(source):
                hashes = self._hashes(first, len(lengths))
                eligible = (lengths <= limit) & ~_is_among(hashes, always_trained_on)
                if reached[-1] >= self._target:
                    eligible &= hashes <= pool[-1]
                pool, group = np.unique(np.concatenate([pool, hashes[eligible]]), return_inverse=True)
                sizes = np.bincount(group, np.concatenate([sizes, lengths[eligible]]))
                reached = np.cumsum(np.append(0, np.where(sizes <= limit, sizes, 0)))
                kept = np.searchsorted(reached, self._target)
                pool, sizes, reached = pool[:kept], sizes[:kept], reached[: kept + 1]
        return pool[sizes <= limit] if 2 * reached[-1] >= self._target else pool[:0]

    def _lengths(self, source: int) -> Iterator[tuple[int, np.ndarray]]:
        start, stop = self._first_documents[source : source + 2].tolist()
        last_end = 0
        for first in range(start, stop, DOCUMENTS_AT_ONCE):
            count = min(DOCUMENTS_AT_ONCE, stop - first)
            ends = np.fromfile(self._work / LOG_ENDS, INT64, count, offset=first * INT64.itemsize)
            yield first, np.diff(ends, prepend=last_end)
            last_end = ends[-1]

    def _hashes(self, first: int, count: int) -> np.ndarray:
        return np.fromfile(self._work / LOG_HASHES, np.uint64, count, offset=first * INT64.itemsize)


def _hash(tokens: BinaryIO, size: int) -> int:
    if size <= BLOCK_BYTES:
        return xxhash.xxh3_64_intdigest(tokens.read(size))
    digest = xxhash.xxh3_64()
    for block in blocks(tokens, size):
        digest.update(block)
    return digest.intdigest()


def _is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return np.searchsorted(ordered, values, "right") > np.searchsorted(ordered, values, "left")
