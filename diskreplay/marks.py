"""`Marks`: a set of ids in a range, at one bit each."""

from collections.abc import Iterator

import numpy as np

from diskreplay.storage.layout import Array
from diskreplay.storage.native import kernel

_PIECE_BYTES = 1 << 16


@kernel
def _set(bits: Array, places: Array) -> None:
    for place in places:
        if 0 <= place >> 3 < len(bits):
            bits[place >> 3] |= 1 << (place & 7)


@kernel
def _get(bits: Array, places: Array) -> Array:
    found = np.empty(len(places), np.bool_)
    for at, place in enumerate(places):
        found[at] = 0 <= place >> 3 < len(bits) and bits[place >> 3] >> (place & 7) & 1 == 1
    return found


class Marks:
    def __init__(self, first: int, end: int) -> None:
        self._first, self._bits = first, np.zeros((end - first) // 8 + 1, np.uint8)

    def add(self, ids: Array) -> None:
        _set(self._bits, ids - self._first)

    def has(self, ids: Array) -> Array:
        return _get(self._bits, ids.ravel() - self._first).reshape(ids.shape)

    def pieces(self, most: int) -> Iterator[Array]:
        """The ids in order, up to `most` at a time."""
        for start in range(0, len(self._bits), _PIECE_BYTES):
            if (own := self._bits[start : start + _PIECE_BYTES]).any():
                ids = np.flatnonzero(np.unpackbits(own, bitorder="little").view(np.bool_))
                yield from np.split(self._first + 8 * start + ids, range(most, len(ids), most))
