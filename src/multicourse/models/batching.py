"""Putting inputs of like length into batches. Imports no torch."""

from collections.abc import Iterator, Sequence

BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}


def by_length(lengths: Sequence[int], rows: int | None, tokens: int) -> Iterator[list[int]]:
    """The longest come first, so that memory runs out at once or never."""
    order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    start = 0
    while start < len(order):
        size = rows or max(tokens // lengths[order[start]], 1)
        yield order[start : start + size]
        start += size
