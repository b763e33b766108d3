"""Randomness without state: each number is a hash of what it is for.

Nothing needs saving in a checkpoint, and no number depends on the rank that asks or on what it asked before.
"""

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

FEISTEL_ROUNDS = 6


def hashed(*parts: ArrayLike | str) -> NDArray[np.uint64]:
    """64 well-mixed bits from names and non-negative integers. Arrays broadcast."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        number = xxhash.xxh3_64_intdigest(part.encode()) if isinstance(part, str) else part
        # The SplitMix64 finaliser.
        state = (state ^ np.asarray(number, np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def shuffled(places: ArrayLike, size: int, key: ArrayLike) -> NDArray[np.int64]:
    """The items at `places` in the shuffle of `range(size)` that `key` names, without building the shuffle.

    A Feistel network permutes the next power of four; values past `size` go through it again.
    """
    half = np.uint64((max(size - 1, 1).bit_length() + 1) // 2)
    low_bits = np.uint64((1 << int(half)) - 1)
    items = np.array(places, np.uint64, ndmin=1)
    keys = np.broadcast_to(np.asarray(key, np.uint64), items.shape)
    pending = np.arange(len(items))
    while len(pending):
        left, right = items[pending] >> half, items[pending] & low_bits
        for turn in range(FEISTEL_ROUNDS):
            left, right = right, left ^ (hashed(keys[pending] + np.uint64(turn), right) & low_bits)
        items[pending] = (left << half) | right
        pending = pending[items[pending] >= size]
    return items.astype(np.int64)
