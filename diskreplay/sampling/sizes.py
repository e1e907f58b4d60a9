"""`Sizes`: how large a view's items are in one ragged field or graph, from the records alone."""

from dataclasses import replace

import numpy as np

from diskreplay._native.lookup import REMAINING
from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.sampling.query import Part, Query

_PIECE_STEPS = 1 << 16


class Sizes:
    """The work of `View.sizes`. Keep one to ask often: making it plans a read of each store."""

    def __init__(self, query: Query, key: str) -> None:
        if not isinstance(key, str):
            raise TypeError(f"key must be a field's flat name, such as 'tokens'; got {key!r:.80}")
        self._query, self._key = query, key
        self._parts = [
            Query([Part(part.store, replace(part.spec, keys=(key,), sizes=True), part.filters)])
            for part in query.parts
        ]

    def all(self) -> Array:
        """The size of each item, by position."""
        with self._query.locked():
            items = self._query.refresh()[1]
            ids = items.select(np.arange(len(items)))
        return self.of(ids)

    def of(self, ids: Array) -> Array:
        """The size of each of these items, as int64. An id that is no longer an item has 0."""
        sizes, sources = np.zeros(len(ids), np.int64), ids >> SOURCE_SHIFT
        for source in np.flatnonzero(np.bincount(sources)):
            own = sources == source
            sizes[own] = self._of(self._parts[source], ids[own] % MAX_IDS)
        return sizes

    def _of(self, query: Query, ids: Array) -> Array:
        sizes, count = np.zeros(len(ids), np.int64), 1 + _PIECE_STEPS // _most_steps(query, ids)
        for start in range(0, len(ids), count):
            own = ids[start : start + count]
            if len((picks := query.present(own)).ids):
                there = slice(None) if len(picks.ids) == len(own) else np.isin(own, picks.ids)
                sizes[start : start + count][there] = query.read(picks, output="numpy")[self._key]
        return sizes


def _most_steps(query: Query, ids: Array) -> int:
    """About how many rows the longest of these items of one store reads."""
    spec, store = query.parts[0].spec, query.store
    if spec.every and spec.every.to_last:
        with store.lock:
            row_range = store.latest()
            places = store.index.refresh(row_range).locate(row_range.table, ids)
        return 1 + int(places[REMAINING].max(initial=0))
    spans = [spec.every, *dict(spec.windows).values()]
    return max((len(steps.offsets) for steps in spans if steps), default=spec.n_step)
