"""`IdSet`: a set of ids in a range, at one bit each."""

from collections.abc import Iterator

import numpy as np

from diskreplay._native.bitmap import are_set, set_each
from diskreplay.common.types import Array

_PIECE_WORDS = 1 << 13


class IdSet:
    def __init__(self, first: int, end: int) -> None:
        self._first, self._bits = first, np.zeros((end - first) // 64 + 1, np.int64)

    def add(self, ids: Array) -> None:
        set_each(self._bits, ids - self._first)

    def has(self, ids: Array) -> Array:
        return are_set(self._bits, ids.ravel() - self._first).reshape(ids.shape)

    def pieces(self, most: int) -> Iterator[Array]:
        """The ids in order, up to `most` at a time."""
        for start in range(0, len(self._bits), _PIECE_WORDS):
            if (own := self._bits[start : start + _PIECE_WORDS].view(np.uint8)).any():
                ids = np.flatnonzero(np.unpackbits(own, bitorder="little").view(np.bool_))
                yield from np.split(self._first + 64 * start + ids, range(most, len(ids), most))
