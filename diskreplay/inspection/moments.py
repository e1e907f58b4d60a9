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
def _measure_bytes(memory: Array, starts: Array, size: int) -> tuple[int, int, int, int]:
    """The least, the greatest, the sum and the sum of squares. Narrow lanes make it quick."""
    low, high = np.uint8(255), np.uint8(0)
    total = squares = 0
    for start in starts:
        for offset in range(0, size, _BLOCK):
            block = memory[start + offset : start + min(offset + _BLOCK, size)]
            part = part_squares = np.uint32(0)
            for index in range(len(block)):
                value = np.uint32(block[index])
                part = np.uint32(part + value)
                part_squares = np.uint32(part_squares + value * value)
            for index in range(len(block)):  # Apart, these run on lanes of one byte.
                low, high = min(low, block[index]), max(high, block[index])
            total += int(part)
            squares += int(part_squares)
    return int(low), int(high), total, squares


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
            return cls.of_bytes(values, np.zeros(1, np.int64), count)
        with np.errstate(all="ignore"):
            wide = values.astype(np.float64)
            mean = float(wide.mean())
            wide -= mean
            squares = float(np.einsum("i,i", wide, wide))
        return cls(count, values.min().item(), values.max().item(), mean, squares, given - count)

    @classmethod
    def of_bytes(cls, memory: Array, starts: Array, size: int) -> "Moments":
        """Of the `size` bytes from each of `starts`."""
        if not (count := len(starts) * size):
            return cls()
        low, high, total, squared = _measure_bytes(memory, starts, size)
        return cls(count, low, high, total / count, (squared * count - total * total) / count)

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
