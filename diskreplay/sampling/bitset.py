"""`BitSet`: a set of ids or slots that lie close together, held in the bits of one int."""

import ctypes
from dataclasses import dataclass

import numpy as np

from diskreplay._native.bitmap import Ids
from diskreplay.common.types import Array


@dataclass(slots=True)
class BitSet:
    """Bit `n` of `bits` stands for the number `base + n`. No method changes it."""

    base: int = 0
    bits: int = 0

    @classmethod
    def span(cls, start: int, stop: int) -> "BitSet":
        return cls(start, (1 << max(stop - start, 0)) - 1)

    @classmethod
    def of(cls, numbers: Array) -> "BitSet":
        """They must be distinct."""
        if not len(numbers):
            return cls()
        base, last = numbers.item(numbers.argmin()), numbers.item(numbers.argmax())
        if last - base < len(numbers):
            return cls.span(base, last + 1)
        mask = np.zeros(last + 1 - base, np.bool_)
        mask[numbers - base] = True
        return cls(base, int.from_bytes(np.packbits(mask, bitorder="little"), "little"))

    @classmethod
    def selected(cls, items: Ids, start: int) -> "BitSet":
        """A selection's ids from `start` on."""
        start = max(items.first, start)
        if not items.members or start >= items.end:
            return cls.span(start, items.end)
        low, high = start // 8, (items.end + 7) // 8
        words = ctypes.string_at(items.members + low, high - low)
        return cls(8 * low, int.from_bytes(words, "little")).within(start, items.end)

    def _bits_from(self, base: int) -> int:
        shift = self.base - base
        return self.bits >> -shift if shift < 0 else self.bits << shift if shift else self.bits

    def __bool__(self) -> bool:
        return self.bits != 0

    def __len__(self) -> int:
        return self.bits.bit_count()

    def __or__(self, other: "BitSet") -> "BitSet":
        if not (self and other):
            return self or other
        base = min(self.base, other.base)
        return BitSet(base, self._bits_from(base) | other._bits_from(base))

    def __sub__(self, other: "BitSet") -> "BitSet":
        if not other:
            return self
        # `& ~` would go through negative numbers, which is slower.
        return BitSet(self.base, self.bits ^ (self.bits & other._bits_from(self.base)))

    @property
    def start(self) -> int:
        """The lowest member."""
        return self.base + (self.bits ^ (self.bits - 1)).bit_length() - 1

    @property
    def stop(self) -> int:
        """One past the highest member."""
        return self.base + self.bits.bit_length()

    def first_absent(self, start: int) -> int:
        bits = self._bits_from(start)
        return start + (bits ^ (bits + 1)).bit_length() - 1

    def since(self, start: int) -> "BitSet":
        return BitSet(start, self._bits_from(start)) if start > self.base else self

    def within(self, start: int, stop: int) -> "BitSet":
        start = max(start, self.base)
        return BitSet(start, self._bits_from(start) & BitSet.span(start, min(stop, self.stop)).bits)

    def shifted(self, by: int) -> "BitSet":
        return BitSet(self.base + by, self.bits)

    def listed(self) -> Array:
        packed = self.bits.to_bytes((self.bits.bit_length() + 7) // 8, "little")
        mask = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
        return mask.view(np.bool_).nonzero()[0] + self.base

    def saved(self) -> tuple[int, str]:
        """In hexadecimal, since Python limits the decimal digits of an int."""
        return self.base, hex(self.bits)

    @classmethod
    def parse(cls, saved: tuple[int, str]) -> "BitSet":
        return cls(saved[0], int(saved[1], 16))
