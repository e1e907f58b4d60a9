"""Which of the items that wait in a queue go next. Callers hold the store's lock."""

import numpy as np

from diskreplay._native import lookup
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.sampling.bitset import BitSet
from diskreplay.sampling.item_spec import Rule
from diskreplay.sampling.query import Part
from diskreplay.storage.extents import RowRange


def oldest_ready(part: Part, rule: Rule, rows: RowRange, waiting: BitSet, count: int) -> Array:
    """The first `count` of them, in the order of the rows that made them items.

    While the store has a writer, it leaves out those that later rows may yet fill out.
    """
    if not waiting:
        return np.zeros(0, np.int64)
    needs, reach = MAX_IDS if rule.complete else rule.followers, _reach(part, rule)
    waits = reach > needs and part.store.has_writer()
    start, width = waiting.start, count
    while True:
        ids, is_all = waiting.within(start, start + width).listed(), start + width >= waiting.stop
        if needs or waits:
            index = part.store.index.refresh(rows, endings=True)
            places = index.locate(rows.table, ids)
            lasts = _ahead(part, places, ids, needs)[0]
            # One that ends beyond these ids may be younger than one that starts there.
            ready = is_all | (lasts < start + width)
            if waits:
                ready &= ~_unfinished(part, rows, places, ids, reach)
            ids = ids[ready][lasts[ready].argsort(kind="stable")]
        if is_all or len(ids) >= count:
            return ids[:count]
        width *= 2


def _reach(part: Part, rule: Rule) -> int:
    """How many rows after its own an item reads, once they are there."""
    spec = part.spec
    if part.hindsight or (spec.every and spec.every.to_last):
        return MAX_IDS
    spans = [steps for steps in (spec.every, *dict(spec.windows).values()) if steps]
    return max([spec.n_step - 1 + rule.or_terminated, *(max(s.offsets) for s in spans)])


def _ahead(part: Part, places: Array, ids: Array, steps: int) -> tuple[Array, Array]:
    """The row so many steps after each of these, or else the nearest; and which fall short."""
    limits = np.array([-1, 0, part.filters.sides.ctypes.data])
    found = lookup.fill_slots(places, ids, np.array([steps]), limits, part.spec.cross_episodes)
    return found[0], found[1] < 0


def _unfinished(part: Part, rows: RowRange, places: Array, ids: Array, reach: int) -> Array:
    """Which of these items lack a row that may still be written."""
    nearest, short = _ahead(part, places, ids, reach)
    if not part.spec.cross_episodes:
        own = lookup.copy_records(places[lookup.EPISODE_AT, short])
        short[short] = own["ending"] == lookup.OPEN
    elif short.any():
        # A stream never ends, but an item stops for good at a dropped episode, or the other side.
        episodes = lookup.copy_records(part.store.index.changed_since(end=rows.end))
        newest = np.unique(episodes["stream"], return_index=True)[1]
        short &= np.isin(nearest, episodes["last"][newest])
    return short
