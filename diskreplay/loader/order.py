"""The items that a pass over a view goes through, and the order in which it does."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from diskreplay._native.generator import permute
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.sampling.query import Query

_PIECE = 1 << 16
_MIN_SIDE = 16
"""A Feistel network on a smaller square favours some orders."""


@dataclass(frozen=True)
class Order:
    """The ids of a view's items at one moment, as runs of consecutive ids.

    Attributes:
        stores: The UUIDs of the view's stores.
        count: The number of items.
        starts: The position at which each run starts.
        shifts: What each run adds to a position to make it an id.
        edges: With a budget, the place in the pass at which each batch starts.
    """

    stores: list[str]
    count: int
    starts: list[int]
    shifts: list[int]
    edges: list[int] | None = None

    @classmethod
    def of(cls, query: Query) -> "Order":
        """The view's items now."""
        starts: list[int] = []
        shifts: list[int] = []
        with query.locked():
            items = query.refresh()[1]
            for low in range(0, len(items), _PIECE):
                high = min(low + _PIECE, len(items))
                first, last = items.select(np.array([low, high - 1]))
                positions = np.arange(low, low + 1 if last - first == high - 1 - low else high)
                piece = items.select(positions) - positions
                new = np.diff(piece, prepend=shifts[-1:] or -1) != 0
                starts += positions[new].tolist()
                shifts += piece[new].tolist()
            return cls(query.uuids(), len(items), starts, shifts)

    def suits(self, other: "Order") -> bool:
        """Whether it is of the same stores as `other`, or of others with the very same ids."""
        runs = (self.count, self.starts, self.shifts)
        return self.stores == other.stores or runs == (other.count, other.starts, other.shifts)

    def moved(self, stores: list[str], places: list[int | None]) -> "Order":
        """The same items in a view of `stores`, which had these places in this one's.

        Those of a store that is gone get ids that no item has.
        """
        now = {was: source for source, was in enumerate(places)}
        pairs = zip(self.starts, self.shifts, strict=True)
        sources = [(start + shift) >> SOURCE_SHIFT for start, shift in pairs]
        moves = [now.get(was, len(stores)) - was << SOURCE_SHIFT for was in sources]
        return replace(self, stores=stores, shifts=[*map(operator.add, self.shifts, moves)])

    def pieces(self, key: int | None) -> Iterator[Array]:
        """All the ids of the pass, as `ids` orders them."""
        for low in range(0, self.count, _PIECE):
            yield self.ids(np.arange(low, min(low + _PIECE, self.count)), key)

    @cached_property
    def _runs(self) -> tuple[Array, Array]:
        return np.array(self.starts[1:], np.int64), np.array(self.shifts, np.int64)

    def ids(self, places: Array, key: int | None) -> Array:
        """The ids at these places in the pass, shuffled by `key`, or else oldest first."""
        if key is not None:
            permute(places, self.count, max(_MIN_SIDE, math.isqrt(self.count) + 1), key)
        ends, shifts = self._runs
        places += shifts[ends.searchsorted(places, "right")] if len(ends) else shifts
        return places
