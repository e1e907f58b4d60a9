"""Which of the items that wait in a queue go next. Callers hold the store's lock."""

import numpy as np

from diskreplay._native import lookup
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.sampling.bitset import BitSet
from diskreplay.sampling.episodes import EpisodeIndex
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
    waits, crosses = reach > needs and part.store.has_writer(), part.spec.cross_episodes
    start, width = waiting.start, count
    while True:
        ids, is_all = waiting.within(start, start + width).listed(), start + width >= waiting.stop
        if needs or waits:
            index = part.store.index.refresh(rows, endings=True)
            places = index.locate(rows.table, ids)
            lasts = _ahead(places, ids, needs, crosses)[0]
            # One that ends beyond these ids may be younger than one that starts there.
            ready = is_all | (lasts < start + width)
            if waits:
                ready &= ~_unfinished(index, rows, places, ids, reach, crosses)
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


def _ahead(places: Array, ids: Array, steps: int, cross_episodes: bool) -> tuple[Array, Array]:
    """The row so many steps after each of these, or else the nearest; and which fall short."""
    found = lookup.fill_slots(places, ids, np.array([steps]), np.array([-1, 0]), cross_episodes)
    return found[0], found[1] < 0


def _unfinished(
    index: EpisodeIndex, rows: RowRange, places: Array, ids: Array, reach: int, cross_episodes: bool
) -> Array:
    """Which of these items lack a row that may still be written."""
    short = _ahead(places, ids, reach, cross_episodes)[1]
    own = lookup.copy_records(places[lookup.EPISODE_AT, short])
    if not cross_episodes:
        short[short] = own["ending"] == lookup.OPEN
    elif len(own) and rows.has_drops:
        # A stream never ends, but no item reads on past a dropped episode.
        episodes = lookup.copy_records(index.changed_since())
        for dropped in episodes[episodes["dropped"] & (episodes["head"] > own["head"].min())]:
            short &= (index.streams(places) != dropped["stream"]) | (ids > dropped["head"])
    return short
