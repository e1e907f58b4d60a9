"""Exact quantiles of values that do not fit in memory, by radix selection."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diskreplay._native.statistics import count_digits
from diskreplay.common.types import Array

_COUNTERS = 1 << 21
U = np.uint64


def _as_keys(values: Array) -> Array:
    """Unsigned integers in the same order, as `[rows, elements]`."""
    values = np.ascontiguousarray(values).reshape(len(values), -1)
    bits: Array = values.view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << (8 * values.itemsize - 1))
    if values.dtype.kind in "bu":
        return bits
    return bits ^ sign if values.dtype.kind == "i" else np.where(bits & sign, ~bits, bits | sign)


def _as_values(keys: Array, dtype: np.dtype[Any]) -> Array:
    """The reverse of `_as_keys`, as float64."""
    bits = keys.astype(f"u{dtype.itemsize}")
    sign = bits.dtype.type(1 << (8 * dtype.itemsize - 1))
    if dtype.kind not in "bu":
        bits = bits ^ sign if dtype.kind == "i" else np.where(bits & sign, bits ^ sign, ~bits)
    return bits.view(dtype).astype(np.float64)


def quantiles(
    pieces: Callable[[], Iterator[tuple[Array, int]]], count: int, shares: Array
) -> Array:
    """As `np.quantile` along axis 0, but for NaN, of the `count` values that `pieces` gives.

    Each piece comes with how many times its values count. Each pass over them settles a few more
    bits of each value that is wanted.
    """
    sample, places = next(pieces())[0], shares * (count - 1)
    ranks, where = np.unique([np.floor(places), np.ceil(places)], return_inverse=True)
    left = np.tile(ranks.astype(np.int64), (sample[0].size, 1))
    prefixes, shift = np.zeros(left.shape, U), 8 * sample.itemsize
    widest = max(min(_COUNTERS // max(left.size, 1), max(count, 256), 1 << 16).bit_length() - 1, 1)
    while shift and left.size:
        bits = min(widest, shift)
        shift -= bits
        counts = np.zeros((*left.shape, 1 << bits), np.int64)
        for values, times in pieces():
            count_digits(_as_keys(values).astype(U), times, prefixes, shift, bits, counts)
        below = counts.cumsum(axis=2) <= left[..., None]
        left -= (counts * below).sum(axis=2)
        prefixes = prefixes << U(bits) | below.sum(axis=2).astype(U)
    low, high = _as_values(prefixes, sample.dtype).T[where.reshape(2, -1)]
    with np.errstate(all="ignore"):
        between: Array = np.where(low == high, low, low + (high - low) * (places % 1)[:, None])
    return between.reshape(len(shares), *sample.shape[1:])
