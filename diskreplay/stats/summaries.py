"""The range, mean, deviation and quantiles of numbers that come in pieces."""

import math
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from diskreplay._native.statistics import count_digits, measure_bytes
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.field import widened

MAX_QUANTILES = 1000
_COUNTERS = 1 << 21


def real_numbers(values: Array) -> Array:
    """Flat, and of a dtype that NumPy computes in. A complex number counts as its two parts."""
    values = widened(np.ascontiguousarray(values).reshape(-1))
    if values.dtype.kind == "c":
        return values.view(values.real.dtype)
    return values.view(np.uint8) if values.dtype == np.bool_ else values


@dataclass(frozen=True)
class Moments:
    """Of values along axis 0, so that each is shaped like one value. `+` joins two pieces."""

    count: Any = 0
    low: Any = None
    high: Any = None
    mean: Any = 0.0
    squares: Any = 0.0
    """The sum of squared distances from the mean."""
    non_finite: Any = 0
    """How many values were left out."""

    @classmethod
    def of(cls, values: Array) -> "Moments":
        if not len(values):
            return cls()
        values = widened(values)
        with np.errstate(all="ignore"):
            wide = values.astype(np.float64)
            mean = wide.mean(axis=0)
            wide -= mean
            squares = np.einsum("i...,i...->...", wide, wide)
        return cls(len(values), values.min(axis=0), values.max(axis=0), mean, squares)

    @classmethod
    def of_finite(cls, array: Array) -> "Moments":
        """Of all the finite numbers in an array."""
        values = real_numbers(array)
        if values.dtype == np.uint8:
            return cls.of_bytes(values, np.zeros(1, np.int64), len(values))
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            return replace(cls.of(values[finite]), non_finite=int(np.sum(~finite)))
        return cls.of(values)

    @classmethod
    def of_bytes(cls, memory: Array, starts: Array, size: int) -> "Moments":
        """Of the `size` bytes from each of `starts`."""
        if not (count := len(starts) * size):
            return cls()
        low, high, total, squared = measure_bytes(memory, starts, size)
        return cls(count, low, high, total / count, (squared * count - total * total) / count)

    def __add__(self, other: "Moments") -> "Moments":
        non_finite = self.non_finite + other.non_finite
        if self.low is None or other.low is None:
            return replace(other if self.low is None else self, non_finite=non_finite)
        count = self.count + other.count
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        # Each is about its own mean, so a large offset costs no precision.
        with np.errstate(all="ignore"):
            gap, share = other.mean - self.mean, other.count / np.maximum(count, 1)
            squares = self.squares + other.squares + gap * (gap * (self.count * share))
            return Moments(count, low, high, self.mean + gap * share, squares, non_finite)

    def repeated(self, times: int) -> "Moments":
        """As if each value had come so many times, which must not be 0 if there are any."""
        return replace(self, count=self.count * times, squares=self.squares * times)

    @property
    def std(self) -> Any:
        return np.sqrt(self.squares / np.maximum(self.count, 1))

    def plain(self) -> dict[str, Any]:
        """For JSON, of single numbers. A figure is `None` if there is none, or if it overflows."""
        figures = {"min": self.low, "max": self.high, "mean": self.mean, "std": self.std}
        return {
            name: np.asarray(value).item() if self.count and math.isfinite(value) else None
            for name, value in figures.items()
        } | {"non_finite": self.non_finite}


class Columns:
    """Of the finite numbers in each column of a table: exact moments, and sampled quantiles.

    `chance` is that of each row to be kept for the quantiles.
    """

    def __init__(self, chance: float) -> None:
        self.moments = Moments()
        self._chance, self._rng = chance, np.random.default_rng(0)
        self._sample: list[Array] = []

    def add(self, rows: Array) -> None:
        table = rows.reshape(len(rows), -1).astype(np.float64, order="F")
        self._sample.append(table[self._rng.random(len(table)) < self._chance])
        finite = np.isfinite(table)
        count, where = finite.sum(axis=0), True if finite.all() else finite  # A mask is slow.
        low = table.min(axis=0, where=where, initial=np.inf)
        high = table.max(axis=0, where=where, initial=-np.inf)
        with np.errstate(all="ignore"):
            mean = table.sum(axis=0, where=where) / np.maximum(count, 1)
            squares = np.square(table - mean).sum(axis=0, where=where)
        self.moments += Moments(count, low, high, mean, squares, len(table) - count)

    def quantiles(self, shares: Any) -> Array:
        """As `[shares, columns]`."""
        return finite_quantiles(np.concatenate(self._sample), shares)

    def plain(self, shares: Array) -> Iterator[dict[str, Any]]:
        """Each column's `Moments.plain`, with its `quantiles`."""
        columns = (figure.tolist() for figure in astuple(self.moments))
        for *figures, quantiles in zip(*columns, self.quantiles(shares).T.tolist(), strict=True):
            column = Moments(*figures)
            yield column.plain() | {"quantiles": [q if column.count else None for q in quantiles]}


def as_shares(wanted: Any) -> Array:
    shares = np.array(wanted, np.float64, ndmin=1)
    if shares.ndim > 1 or len(shares) > MAX_QUANTILES or not ((shares >= 0) & (shares <= 1)).all():
        raise SchemaError(
            f"quantiles are up to {MAX_QUANTILES} numbers from 0 to 1, got {wanted!r:.80}"
        )
    return shares


def finite_quantiles(table: Array, shares: Any, *, whole: bool = False) -> Array:
    """Of each column's finite numbers, or zero. With `whole`, the lower of two, not a blend."""
    ordered = np.where(np.isfinite(table), table, np.nan).T.copy()
    ordered.sort()
    places = np.outer(shares, np.isfinite(table).sum(axis=0) - 1).clip(0)
    ranks = np.array([np.floor(places), np.floor(places) if whole else np.ceil(places)], np.int64)
    low, high = np.nan_to_num(ordered[np.arange(len(ordered)), ranks])
    blend: Array = np.where(low == high, low, low * (1 - places % 1) + high * (places % 1))
    return blend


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


def exact_quantiles(
    pieces: Callable[[], Iterator[tuple[Array, int]]], count: int, shares: Array
) -> Array:
    """As `np.quantile` along axis 0, but for NaN, of the `count` values that `pieces` gives.

    Each piece comes with how many times its values count. This is radix selection: each pass over
    them settles a few more bits of each value that is wanted, so none is held in memory.
    """
    sample, places = next(pieces())[0], shares * (count - 1)
    ranks, where = np.unique([np.floor(places), np.ceil(places)], return_inverse=True)
    left = np.tile(ranks.astype(np.int64), (sample[0].size, 1))
    prefixes, shift = np.zeros(left.shape, np.uint64), 8 * sample.itemsize
    widest = max(min(_COUNTERS // max(left.size, 1), max(count, 256), 1 << 16).bit_length() - 1, 1)
    while shift and left.size:
        bits = min(widest, shift)
        shift -= bits
        counts = np.zeros((*left.shape, 1 << bits), np.int64)
        for values, times in pieces():
            count_digits(_as_keys(values).astype(np.uint64), times, prefixes, shift, bits, counts)
        below = counts.cumsum(axis=2) <= left[..., None]
        left -= (counts * below).sum(axis=2)
        prefixes = prefixes << np.uint64(bits) | below.sum(axis=2).astype(np.uint64)
    low, high = _as_values(prefixes, sample.dtype).T[where.reshape(2, -1)]
    with np.errstate(all="ignore"):
        between: Array = np.where(low == high, low, low + (high - low) * (places % 1)[:, None])
    return between.reshape(len(shares), *sample.shape[1:])
