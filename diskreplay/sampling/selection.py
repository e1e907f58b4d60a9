"""Which ids of a store are the items of a view, kept up to date as the store changes."""

from collections.abc import Iterator, Sequence

import numpy as np

from diskreplay.episodes import lookup
from diskreplay.reading.offsets import Rule
from diskreplay.sampling import bitmap
from diskreplay.sampling.bitmap import BY_EPISODE, ITEMS, RANKS
from diskreplay.storage.layout import SOURCE_SHIFT, Array
from diskreplay.storage.table import Version
from diskreplay.store import Store

_NO_IDS = np.zeros(0, np.int64)
_PIECE = 1 << 16


class Selection:
    """A range of ids or, if not all of them are items, a bitmap. Callers hold the store's lock."""

    def __init__(self, rule: Rule | None) -> None:
        self._rule = rule
        self.first = self.end = self.count = 0
        self.members = 0
        """The address that the bitmap of items would have if it began at id 0, or 0."""
        self._state = np.zeros(4, np.int64)
        self.address: int = self._state.ctypes.data
        self._seen: object = None
        self._branch: int | None = None

    def follow(self, store: Store, version: Version) -> Array | None:
        """Catch up. Gives the old rows that became items or ceased to; `None` if all may have."""
        if version.key() == self._seen:
            return _NO_IDS
        table, first, end = version
        fresh = table.state.branch != self._branch or not self.first <= first <= self.end <= end
        self._branch = self._seen = None  # If this is interrupted, the next call starts again.
        flipped, self.count = _NO_IDS, end - first
        if self._rule:
            if fresh:
                self._reset(first)
            flipped = self._update(store, version)
        self.first, self.end = first, end
        self._state[2], self._state[3] = first, end
        self._branch, self._seen = table.state.branch, version.key()
        return None if fresh else flipped

    def _reset(self, first: int) -> None:
        self.first = self.end = first
        self._base, self._stamp = first - first % 64, -1
        self._words = np.zeros((RANKS + 1, 0), np.int64)

    def _update(self, store: Store, version: Version) -> Array:
        (_, first, end), rule = version, self._rule
        assert rule is not None
        self._make_room(first, end)
        words, base = self._words, self._base
        index = store.index.follow(version, endings=rule.complete)
        reach = rule.followers * rule.cross_episodes
        episodes, later = lookup.changed_since(index.address, self._stamp, self.end, reach)
        front, back = bitmap.mark(words[BY_EPISODE], base, episodes, later, rule, first, end)
        self._stamp = index.stamp
        bits = (id - base for id in (first, front, min(back, self.end), self.end, end))
        flipped = bitmap.recount(words, *bits) + base
        self.count = int(words[RANKS, ((end - base) >> 6) + 1] - words[RANKS, (first - base) >> 6])
        return flipped

    def _make_room(self, first: int, end: int) -> None:
        if ((end - self._base) >> 6) + 1 >= self._words.shape[1]:
            kept = self._words[:, (first - self._base) >> 6 :]
            self._base = first - first % 64
            self._words = np.zeros((len(kept), ((end - self._base) >> 6) * 5 // 4 + 16), np.int64)
            self._words[:, : kept.shape[1]] = kept
            self._place()

    def _place(self) -> None:
        items, ranks = (self._words[row].ctypes.data - self._base // 8 for row in (ITEMS, RANKS))
        self.members, self._state[:2] = items, (items, ranks)


class Selections:
    """The selections of a view's stores, end to end."""

    def __init__(self, parts: Sequence[Selection]) -> None:
        self.parts = parts
        self.addresses = np.array([part.address for part in parts])

    def __len__(self) -> int:
        return sum([part.count for part in self.parts])

    def counts(self) -> Array:
        return np.array([part.count for part in self.parts])

    def select(self, positions: Array) -> Array:
        """The ids at these positions, which must be in range."""
        if len(self.parts) > 1:
            starts = np.cumsum([0, *self.counts()])
            sources = starts.searchsorted(positions, "right") - 1
            positions = positions - starts[sources] + (sources << SOURCE_SHIFT)
        return bitmap.select(self.addresses, positions)

    def contains(self, ids: Array) -> Array:
        return bitmap.contains(self.addresses, ids)

    def ids(self) -> Iterator[Array]:
        """Every id, by position, in pieces."""
        for start in range(0, len(self), _PIECE):
            yield self.select(np.arange(start, min(start + _PIECE, len(self))))
