"""The loops behind fused.py, which Numba compiles for this CPU at their first use and keeps on disk.

Arithmetic is in fp32. An array is contiguous, and holds fp32, or bf16 as uint16. One thread writes each element of a
result, so results do not depend on the number of threads. Innermost loops count from 0, since the compiler does not
vectorise an index that might be negative.
"""

import math
from typing import Any

import numba
import numpy as np
from numba import prange

Array = Any
f32 = np.float32

# All of fast arithmetic but the promise that there is no NaN, which must reach the loss.
OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz", "arcp"}, "error_model": "numpy"}
inlined = numba.njit(forceinline=True, **OPTIONS)
kernel = numba.njit(parallel=True, cache=True, **OPTIONS)

EXP_SERIES = tuple(f32(1 / math.factorial(power)) for power in range(6, -1, -1))
ERF_SERIES = tuple(map(f32, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)))
ERF_SCALE, PEAK_DENSITY = f32(0.3275911 / math.sqrt(2)), f32(1 / math.sqrt(2 * math.pi))
LN_2, LOWEST_EXPONENT = f32(math.log(2)), f32(-50)


@inlined
def widened(value: Any) -> Any:
    if isinstance(value, np.uint16):
        return np.uint32(np.uint32(value) << 16).view(f32)
    return f32(value)


@inlined
def store(array: Array, at: Any, value: Any) -> None:
    if isinstance(array[at], np.uint16):
        bits = f32(value).view(np.uint32)
        rounded = np.uint32(bits + 0x7FFF + (bits >> 16 & 1))  # to the nearest, and ties to even
        array[at] = np.uint32(rounded if value == value else bits) >> 16
    else:
        array[at] = value


@inlined
def ordered(bits: Any) -> Any:
    """A float's bits as an integer in the same order, and back. The maximum of floats does not vectorise."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@inlined
def polynomial(coefficients: Any, x: Any) -> Any:
    total = f32(0)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@inlined
def exp(x: Any) -> Any:
    """For x <= 0, since math.exp does not vectorise. Tiny results become 0: denormal numbers are slow to multiply."""
    twos = np.rint((x if x > LOWEST_EXPONENT else LOWEST_EXPONENT) / LN_2)
    power = np.int32((np.int32(twos) + 127) << 23).view(f32)
    result = polynomial(EXP_SERIES, x - twos * LN_2) * power
    return f32(0) if x < LOWEST_EXPONENT else result


@inlined
def gelu_and_slope(x: Any) -> tuple[Any, Any]:
    """By Abramowitz and Stegun's formula 7.1.26 for erf."""
    bell, t = exp(f32(-0.5) * x * x), f32(1) / (f32(1) + ERF_SCALE * abs(x))
    tail = f32(0.5) * t * polynomial(ERF_SERIES, t) * bell
    cdf = tail if x < 0 else f32(1) - tail
    return x * cdf, cdf + x * bell * PEAK_DENSITY


@kernel
def gelu(inputs: Array, output: Array) -> None:
    for token in prange(len(inputs)):
        for at in range(inputs.shape[1]):
            store(output, (token, at), gelu_and_slope(widened(inputs[token, at]))[0])


@kernel
def gelu_backward(inputs: Array, grad: Array, result: Array) -> None:
    for token in prange(len(inputs)):
        for at in range(inputs.shape[1]):
            store(result, (token, at), widened(grad[token, at]) * gelu_and_slope(widened(inputs[token, at]))[1])


@kernel
def gated_gelu(both: Array, output: Array) -> None:
    """[tokens, 2, width] -> [tokens, width]"""
    for token in prange(len(both)):
        for at in range(both.shape[2]):
            store(output, (token, at), gelu_and_slope(widened(both[token, 0, at]))[0] * widened(both[token, 1, at]))


@kernel
def gated_gelu_backward(both: Array, grad: Array, result: Array) -> None:
    for token in prange(len(both)):
        for at in range(both.shape[2]):
            value, slope = gelu_and_slope(widened(both[token, 0, at]))
            outer, gate = widened(grad[token, at]), widened(both[token, 1, at])
            store(result, (token, 0, at), outer * gate * slope)
            store(result, (token, 1, at), outer * value)


@kernel
def block_sums(logits: Array, peaks: Array, block: int, temperature: float, sums: Array) -> None:
    sharpness = f32(1 / temperature)
    for token in prange(len(logits)):
        for number in range(sums.shape[1]):
            part, peak, total = logits[token, number * block : (number + 1) * block], peaks[token, 0], f32(0)
            for at in range(len(part)):
                total += exp((widened(part[at]) - peak) * sharpness)
            sums[token, number] = total


@kernel
def scale_exponentials(peaks: Array, factors: Array, logits: Array) -> None:
    for token in prange(len(logits)):
        peak, factor = peaks[token, 0], factors[token, 0]
        for at in range(logits.shape[1]):
            store(logits, (token, at), exp(widened(logits[token, at]) - peak) * factor)


@kernel
def split_heads(qkv: Array, cos: Array, sin: Array, parts: Array) -> None:
    """[rows, length, 3, heads, 2, width / 2] -> [3, rows, heads, length, 2, width / 2], and rotated."""
    rows, length, _, heads, _, half = qkv.shape
    for task in prange(rows * 3):
        row, part = task // 3, task % 3
        for place in range(length):
            for head in range(heads):
                for at in range(half):
                    low, high = widened(qkv[row, place, part, head, 0, at]), widened(qkv[row, place, part, head, 1, at])
                    along, across = cos[part, place, at], sin[part, place, at]
                    store(parts, (part, row, head, place, 0, at), low * along - high * across)
                    store(parts, (part, row, head, place, 1, at), high * along + low * across)


@kernel
def join_heads(grad: Array, cos: Array, sin: Array, part: int, result: Array) -> None:
    """The gradient of one part of `split_heads`."""
    rows, heads, length, _, half = grad.shape
    for row in prange(rows):
        for place in range(length):
            for head in range(heads):
                for at in range(half):
                    low, high = widened(grad[row, head, place, 0, at]), widened(grad[row, head, place, 1, at])
                    along, across = cos[part, place, at], sin[part, place, at]
                    store(result, (row, place, part, head, 0, at), low * along + high * across)
                    store(result, (row, place, part, head, 1, at), high * along - low * across)


@kernel
def softmax(mask: Array, scores: Array) -> None:
    """In place. `scores` is [rows, heads, queries, keys], and `mask`, which is added, has one head or as many."""
    rows, heads, queries, keys = scores.shape
    for task in prange(rows * heads):
        row, head, weights = task // heads, task % heads, np.empty(keys, f32)
        masks_head = head % mask.shape[1]
        for query in range(queries):
            peak, total = np.int32(-(2**31)), f32(0)
            for at in range(keys):
                weights[at] = widened(scores[row, head, query, at]) + widened(mask[row, masks_head, query, at])
                peak = max(peak, ordered(f32(weights[at]).view(np.int32)))
            highest = np.int32(ordered(peak)).view(f32)
            for at in range(keys):
                weights[at] = exp(weights[at] - highest)
                total += weights[at]
            for at in range(keys):
                store(scores, (row, head, query, at), weights[at] / total)


@kernel
def window_products(left: Array, right: Array, band: Array) -> None:
    """The band [matrices, length, 2 x window + 1] around the diagonal of left @ right.T, with 0 past the ends."""
    matrices, length, width = left.shape
    window = band.shape[2] // 2
    for matrix in prange(matrices):
        for place in range(length):
            for offset in range(band.shape[2]):
                other, total = place + offset - window, f32(0)
                if 0 <= other < length:
                    for at in range(width):
                        total += widened(left[matrix, place, at]) * widened(right[matrix, other, at])
                store(band, (matrix, place, offset), total)


@kernel
def window_sums(band: Array, values: Array, transposed: bool, result: Array) -> None:
    """The banded matrix, or its transpose, times `values`."""
    matrices, length, width = values.shape
    window = band.shape[2] // 2
    for matrix in prange(matrices):
        totals = np.zeros((length, width), f32)
        for place in range(length):
            for other in range(max(place - window, 0), min(place + window + 1, length)):
                query, key = (other, place) if transposed else (place, other)
                weight = widened(band[matrix, query, key - query + window])
                for at in range(width):
                    totals[place, at] += weight * widened(values[matrix, other, at])
            for at in range(width):
                store(result, (matrix, place, at), totals[place, at])
