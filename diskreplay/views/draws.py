"""Positions and uniform draws over the items of one store, or of several end to end."""

from collections.abc import Sequence

import numpy as np

from diskreplay.errors import NotEnoughDataError
from diskreplay.storage.layout import MAX_IDS, Array
from diskreplay.storage.native import brief_kernel
from diskreplay.views.gather import END, FIRST, SOURCE_SHIFT
from diskreplay.views.generator import Generator, below, draw_sources
from diskreplay.views.items import Index, Items

NOTHING = (
    "the view has no item to draw: the store is empty, or no row has the rows after it that "
    "an item needs (a sequence lies within one episode, unless partial=True)"
)
_BY_SIZE = np.zeros(0)


@brief_kernel
def _draw_within(counter: int, sources: Array, counts: Array) -> Array:
    positions = np.empty(len(sources), np.int64)
    for index in range(len(sources)):
        positions[index] = below(counter + index, counts[sources[index]])
    return positions


@brief_kernel
def _draw_rows(counter: int, bounds: Array, shares: Array, ids: Array) -> bool:
    counts = bounds[:, END] - bounds[:, FIRST]
    masses = shares * (counts > 0) if len(shares) else counts * 1.0
    if not masses.any():
        return False
    draw_sources(counter, masses, ids)
    positions = _draw_within(counter + len(ids) + 1, ids, counts)
    for index in range(len(ids)):
        ids[index] = bounds[ids[index], FIRST] + positions[index]
    return True


def draw_rows(generator: Generator, bounds: Array, shares: Array | None, count: int) -> Array:
    """`Population.draw` in one call, where every row within the gather's `bounds` is an item."""
    ids, counter = np.zeros(count, np.int64), generator.take(2 * count + 1)
    if not _draw_rows(counter, bounds, _BY_SIZE if shares is None else shares, ids):
        raise NotEnoughDataError(NOTHING)
    return ids


def quotas(generator: Generator, masses: Array, limits: Array, count: int) -> Array:
    """The source of each of `count` draws, of which no source can give more than its limit."""
    taken = np.zeros(len(masses), np.int64)
    while (wanted := count - taken.sum()) and (left := masses * (taken < limits)).any():
        drawn = np.bincount(generator.sources(left, int(wanted)), minlength=len(masses))
        taken = np.minimum(taken + drawn, limits)
    return generator.numpy().permutation(np.repeat(np.arange(len(masses)), taken))


class Population:
    """The items of each store of a view, caught up. It is valid while their locks are held."""

    def __init__(self, items: Sequence[Items]) -> None:
        self._items = items
        self.counts = [part.count for part in items]
        self.count = sum(self.counts)

    def select(self, positions: Array) -> Array:
        if len(self._items) == 1:
            return self._items[0].select(positions)
        starts = np.cumsum([0, *self.counts])
        sources = np.searchsorted(starts, positions, "right") - 1
        return self._select_within(sources, positions - starts[sources])

    def _select_within(self, sources: Array, positions: Array) -> Array:
        firsts = np.array([(i << SOURCE_SHIFT) + part.first for i, part in enumerate(self._items)])
        ids: Array = positions + firsts[sources]
        for index, part in enumerate(self._items):
            if isinstance(part, Index):
                own = sources == index
                ids[own] = part.select(positions[own]) + (index << SOURCE_SHIFT)
        return ids

    def contains(self, ids: Array) -> Array:
        if len(self._items) == 1:
            return self._items[0].contains(ids)
        found = np.zeros(len(ids), np.bool_)
        for index, part in enumerate(self._items):
            own = ids >> SOURCE_SHIFT == index
            found[own] = part.contains(ids[own] % MAX_IDS)
        return found

    def draw(self, generator: Generator, count: int, replace: bool, shares: Array | None) -> Array:
        counts = np.array(self.counts)
        masses = counts * 1.0 if shares is None else shares * (counts > 0)
        if not masses.any():
            raise NotEnoughDataError(NOTHING)
        if shares is None and not replace:
            size = min(count, self.count)
            return self.select(generator.numpy().choice(self.count, size, replace=False))
        if len(counts) == 1:
            return self.select(generator.integers(0, self.count, count))
        if replace:
            sources = generator.sources(masses, count)
            return self._select_within(
                sources, _draw_within(generator.take(count), sources, counts)
            )
        sources = quotas(generator, masses, counts, count)
        positions = np.empty(len(sources), np.int64)
        for index, size in enumerate(np.bincount(sources).tolist()):
            positions[sources == index] = generator.numpy().choice(counts[index], size, False)
        return self._select_within(sources, positions)
