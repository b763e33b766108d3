"""Putting inputs of like length into batches. Imports no torch."""

from collections.abc import Iterator, Sequence
from itertools import groupby

BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}


def by_length(lengths: Sequence[int], rows: int | None, tokens: int) -> Iterator[list[int]]:
    """The longest come first, so that memory runs out at once or never."""
    order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    start = 0
    while start < len(order):
        size = rows or max(tokens // lengths[order[start]], 1)
        yield order[start : start + size]
        start += size


def of_equal_length(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Batches that need no padding, with the longest first."""
    for length, group in groupby(sorted(range(len(lengths)), key=lambda at: -lengths[at]), lengths.__getitem__):
        places, size = list(group), max(tokens // length, 1)
        yield from (places[start : start + size] for start in range(0, len(places), size))
