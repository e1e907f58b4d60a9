"""Kernels that follow an episode through its rows. Only backward links are stored."""

import numpy as np

from diskreplay.storage.layout import BACK, ENDED, FIRST, FLAGS, REACH, STREAM, Array
from diskreplay.storage.native import find_extent, inner, kernel, load8, load32, record_in
from diskreplay.storage.table import FIRST_ID

NONE = -1
_NEAR = 64


@inner
def extent_near(table: Array, extent: int, id: int) -> int:
    """The extent of `id`, which is most likely `extent`."""
    is_last = extent + 1 == table.shape[1]
    if table[FIRST_ID, extent] <= id and (is_last or id < table[FIRST_ID, extent + 1]):
        return extent
    return find_extent(table, id)


@inner
def record_near(table: Array, extent: int, id: int) -> int:
    return record_in(table, extent_near(table, extent, id), id)


@inner
def previous(record: int, id: int, first: int) -> int:
    """The row before in the episode, if it is still in the store."""
    back = load32(record + BACK)
    if load8(record + FLAGS) & FIRST or back == 0 or id - back < first:
        return NONE
    return id - back


@inner
def likely_follower(record: int, id: int) -> int:
    """Streams take turns, so the next gap is most likely the last one."""
    return id + max(load32(record + BACK), 1)


@inner
def links_back(record: int, gap: int) -> bool:
    """Whether the row goes on with the episode of the one `gap` ids before it."""
    return gap > 0 and load32(record + BACK) == gap and not load8(record + FLAGS) & FIRST


@inner
def follower(table: Array, extent: int, id: int, end: int) -> int:
    """The row after in the episode: the one row that links back to this one."""
    record = record_in(table, extent, id)
    if load8(record + FLAGS) & ENDED or id + 1 >= end:
        return NONE
    guess = min(likely_follower(record, id), end - 1)
    if load32(record + BACK) == 0:  # No gap of its own yet, so its neighbour's.
        guess = min(likely_follower(record_near(table, extent, id + 1), id), end - 1)
    for step in range(2 * min(guess - id, _NEAR)):
        later = guess + (step + 1) // 2 if step % 2 else guess - step // 2
        if later < end:
            found = record_near(table, extent, later)
            if load32(found + BACK) == later - id:
                return NONE if load8(found + FLAGS) & FIRST else later
    reach = 1 << min(load8(record_near(table, extent, end - 1) + REACH), 32)
    for later in range(id + 1, min(end, id + reach)):
        extent = extent_near(table, extent, later)
        found = record_in(table, extent, later)
        if load32(found + STREAM) == load32(record + STREAM):
            return later if previous(found, later, id) == id else NONE
    return NONE


@kernel
def count_followers(table: Array, ids: Array, ends: Array) -> Array:
    """How many rows follow each row in its episode, up to the end given for it."""
    counts = np.zeros(len(ids), np.int64)
    for index in range(len(ids)):
        id, extent = ids[index], 0
        while id != NONE:
            extent = extent_near(table, extent, id)
            id = follower(table, extent, id, ends[index])
            counts[index] += id != NONE
    return counts
