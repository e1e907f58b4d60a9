"""The range, mean and deviation of numbers that come in pieces."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.fields.field import is_bfloat16
from diskreplay.storage.layout import Array
from diskreplay.storage.native import kernel

_BLOCK = 1 << 16  # So many squares of a byte fit in 32 bits.


def real_numbers(values: Array) -> Array:
    """Flat, and of a dtype that NumPy computes in. A complex number counts as its two parts."""
    values = np.ascontiguousarray(values).reshape(-1)
    if is_bfloat16(values.dtype):
        return values.astype(np.float32)
    if values.dtype.kind == "c":
        return values.view(values.real.dtype)
    return values.view(np.uint8) if values.dtype == np.bool_ else values


@kernel
def _sum_bytes(values: Array) -> tuple[int, int]:
    """The sum, and the sum of squares. Narrow lanes make it as fast as memory."""
    total = squares = 0
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        part = part_squares = np.uint32(0)
        for index in range(len(block)):
            value = np.uint32(block[index])
            part = np.uint32(part + value)
            part_squares = np.uint32(part_squares + value * value)
        total += int(part)
        squares += int(part_squares)
    return total, squares


@dataclass(frozen=True)
class Moments:
    """Of the finite numbers. The others are only counted."""

    count: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared distances from the mean."""
    non_finite: int = 0

    @classmethod
    def of(cls, array: Array) -> "Moments":
        values = real_numbers(array)
        given = len(values)
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            values = values[finite]
        if not (count := len(values)):
            return cls(non_finite=given)
        if values.dtype == np.uint8:
            total, squared = _sum_bytes(values)
            mean, squares = total / count, (squared * count - total * total) / count
        else:
            with np.errstate(all="ignore"):
                wide = values.astype(np.float64)
                mean = float(wide.mean())
                wide -= mean
                squares = float(np.einsum("i,i", wide, wide))
        return cls(count, values.min().item(), values.max().item(), mean, squares, given - count)

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        return Moments(
            count,
            min(self.low, other.low),
            max(self.high, other.high),
            self.mean + gap * share,
            self.squares + other.squares + gap * (gap * (self.count * share)),
            self.non_finite + other.non_finite,
        )

    def plain(self) -> dict[str, Any]:
        """A figure is `None` if there is no finite number, or if it overflows."""
        std = math.sqrt(self.squares / max(self.count, 1))
        figures = {"min": self.low, "max": self.high, "mean": self.mean, "std": std}
        return {
            name: value if self.count and math.isfinite(value) else None
            for name, value in figures.items()
        } | {"non_finite": self.non_finite}
