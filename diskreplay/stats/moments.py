"""The range, mean and deviation of numbers that come in pieces."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from diskreplay._native.statistics import measure_bytes
from diskreplay.common.types import Array
from diskreplay.fields.field import widened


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
    def of_columns(cls, values: Array) -> "Moments":
        """Of the finite numbers in each column, so that even the counts are arrays."""
        finite = np.isfinite(values)
        count = finite.sum(axis=0)
        with np.errstate(all="ignore"):
            mean = values.sum(axis=0, where=finite) / np.maximum(count, 1)
            squares = np.square(values - mean).sum(axis=0, where=finite)
        low = values.min(axis=0, where=finite, initial=np.inf)
        high = values.max(axis=0, where=finite, initial=-np.inf)
        return cls(count, low, high, mean, squares, len(values) - count)

    def columns(self) -> list["Moments"]:
        figures = self.count, self.low, self.high, self.mean, self.squares, self.non_finite
        return [Moments(*own) for own in zip(*(each.tolist() for each in figures), strict=True)]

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
        return np.sqrt(self.squares / max(self.count, 1))

    def plain(self) -> dict[str, Any]:
        """For single numbers. A figure is `None` if there is none, or if it overflows."""
        figures = {"min": self.low, "max": self.high, "mean": self.mean, "std": self.std}
        return {
            name: np.asarray(value).item() if self.count and math.isfinite(value) else None
            for name, value in figures.items()
        } | {"non_finite": self.non_finite}
