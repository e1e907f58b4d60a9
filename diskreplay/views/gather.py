"""The kernel that reads a batch: it finds each item's rows, then copies all of their fields.

It works in passes over the whole batch, asking for the memory of each pass before using any
of it, so that the misses overlap: in the CPU's cache when warm, and on the disk when cold.
"""

import numpy as np

from diskreplay.storage.layout import FLAGS, ID, LOW_BITS, TERMINATED, Array
from diskreplay.storage.native import (
    copy,
    find_extent,
    inner,
    kernel,
    load8,
    load32,
    load64,
    prefetch,
    record_in,
    store8,
    store32,
    store64,
    will_need,
    zero,
)
from diskreplay.storage.table import HEAP, HEAP_SIZE, RECORD_SIZE
from diskreplay.views.links import NONE, extent_near, follower, likely_follower, previous

SOURCE_SHIFT = 48
"""In a mix, an id has its source's index above this bit."""
WARM, COLD, ADVISE_ONLY = range(3)
FINE, GONE, DAMAGED = range(3)

# The columns of `sources`: the ids that each has, how many rows an item takes after its own,
# whether it needs one more for `next_obs`, and the bits of its float64 gamma.
FIRST, END, AHEAD, FOLLOWS, GAMMA = range(5)

# The columns of `ops`, which has a row for each array of the batch. After PLACES come two
# entries for each source: where in its record the value is, and where the value one step past
# the last row is. A negative place is that of a reference into the heap.
KIND, SIZE, ANCHOR, SHIFT, STEPS, REPEAT, START, PLACES = range(8)
VALUE, SPAN, ROW_ID, REAL, DISCOUNT, DECAY = range(6)
AT_ITEM, AT_LAST = range(2)
NO_PLACE, IN_FOLLOWER = 0, 1

# The planes of `rows`, which holds each item's window, and the columns of `items`.
_ID, _EXTENT, _RECORD = range(3)
_SOURCE, _LOW, _LAST, _AFTER = range(4)
_LARGE = 1024


@inner
def _place_row(table: Array, rows: Array, item: int, step: int, id: int, extent: int) -> int:
    record = record_in(table, extent, id)
    rows[_ID, step, item], rows[_EXTENT, step, item], rows[_RECORD, step, item] = id, extent, record
    return record


@inner
def _request_record(record: int, size: int, mode: int, beside: int) -> None:
    if mode == WARM:
        prefetch(record + ID)
        prefetch(record + min(size - 1, ID + 64))
    elif record >> 12 != beside >> 12 or (record + size) >> 12 != beside >> 12:
        will_need(record, size)


@inner
def _walk_back(
    table: Array, sources: Array, rows: Array, items: Array, back: int, mode: int
) -> None:
    for step in range(back, 0, -1):
        for item in range(len(items)):
            if items[item, _LOW] == step:
                here = rows[_RECORD, step, item]
                id = previous(here, rows[_ID, step, item], sources[items[item, _SOURCE], FIRST])
                if id != NONE:
                    extent = extent_near(table, rows[_EXTENT, step, item], id)
                    record = _place_row(table, rows, item, step - 1, id, extent)
                    _request_record(record, table[RECORD_SIZE, extent], mode, here)
                    items[item, _LOW] = step - 1


@inner
def _goes_on(sources: Array, items: Array, item: int, step: int, back: int) -> bool:
    source = items[item, _SOURCE]
    wanted = sources[source, AHEAD] + sources[source, FOLLOWS]
    return bool(items[item, _LAST] == step and step - back < wanted)


@inner
def _walk_ahead(
    table: Array, sources: Array, rows: Array, items: Array, back: int, mode: int
) -> None:
    for step in range(back, rows.shape[1] - 1):
        for item in range(len(items)):
            if _goes_on(sources, items, item, step, back):
                here, end = rows[_RECORD, step, item], sources[items[item, _SOURCE], END]
                guess = min(likely_follower(here, rows[_ID, step, item]), end - 1)
                extent = extent_near(table, rows[_EXTENT, step, item], guess)
                record = record_in(table, extent, guess)
                _request_record(record, table[RECORD_SIZE, extent], mode, here)
        for item in range(len(items)):
            if _goes_on(sources, items, item, step, back):
                extent, end = rows[_EXTENT, step, item], sources[items[item, _SOURCE], END]
                id = follower(table, extent, rows[_ID, step, item], end)
                if id != NONE:
                    _place_row(table, rows, item, step + 1, id, extent_near(table, extent, id))
                    items[item, _LAST] = step + 1


@inner
def _set_aside_followers(sources: Array, rows: Array, items: Array, back: int) -> int:
    """Without a stored `next_obs`, a window's final row only gives its `obs`."""
    for item in range(len(items)):
        source, last = sources[items[item, _SOURCE]], items[item, _LAST]
        items[item, _AFTER] = last
        if source[FOLLOWS]:
            terminated = load8(rows[_RECORD, last, item] + FLAGS) & TERMINATED
            if last - back > source[AHEAD] or not terminated:
                if last == back:
                    return item
                items[item, _LAST] = last - 1
    return NONE


@inner
def _locate(
    table: Array, op: Array, rows: Array, items: Array, back: int, spans: Array, mode: int
) -> int:
    """Find an op's bytes for each item and step; address 0 is padding. Returns a bad item."""
    kind, size, steps, index = op[KIND], op[SIZE], op[STEPS], 0
    at_last, shift, repeat = op[ANCHOR] == AT_LAST, op[SHIFT], op[REPEAT]
    asked = asked_end = 0
    for item in range(len(items)):
        places, low, last = PLACES + 2 * items[item, _SOURCE], items[item, _LOW], items[item, _LAST]
        start = (last if at_last else back) + shift
        for step in range(start, start + steps):
            place, address, length = op[places], 0, 0
            if step < low:
                step, place = low, place if repeat else NO_PLACE
            elif step > last:
                final = op[places + 1] if step == last + 1 else NO_PLACE
                step, place = (
                    (items[item, _AFTER], place) if final == IN_FOLLOWER else (last, final)
                )
            if place == NO_PLACE:
                length = NONE if kind == ROW_ID else 0
            elif kind >= ROW_ID:
                address, length = 1, rows[_ID, step, item]
            elif place > 0:
                address, length = rows[_RECORD, step, item] + place, size
            else:
                reference, extent = rows[_RECORD, step, item] - place, rows[_EXTENT, step, item]
                offset, length = load32(reference), load32(reference + 4)
                if offset + length > table[HEAP_SIZE, extent] or (kind == VALUE and length != size):
                    return item
                address = table[HEAP, extent] + offset
                if mode == WARM:
                    prefetch(address)
                    prefetch(address + min(length - 1, 64))
                elif not asked <= address <= asked_end:
                    will_need(asked, asked_end - asked)
                    asked, asked_end = address, address + length
                else:
                    asked_end = max(asked_end, address + length)
            spans[index, 0], spans[index, 1] = address, length
            index += 1
    will_need(asked, asked_end - asked)
    return NONE


@inner
def _copy_values(spans: Array, target: int, size: int) -> None:
    for index in range(len(spans)):
        source = spans[index, 0]
        if source == 0:
            zero(target, size)
        elif size == 1:
            store8(target, load8(source))
        elif size == 4:
            store32(target, load32(source))
        elif size == 8:
            store64(target, load64(source))
        else:
            copy(target, source, size)
        target += size


@inner
def _write_discounts(
    sources: Array, rows: Array, items: Array, back: int, target: int, terminates: bool
) -> None:
    for item in range(len(items)):
        gamma = np.int64(sources[items[item, _SOURCE], GAMMA]).view(np.float64)
        last, discount = items[item, _LAST], 1.0
        for _ in range(back, last + 1):
            discount *= gamma
        if terminates and load8(rows[_RECORD, last, item] + FLAGS) & TERMINATED:
            discount = 0.0
        store32(target + 4 * item, np.float32(discount).view(np.int32))  # type: ignore[arg-type]


@inner
def _write(op: Array, spans: Array, target: int) -> None:
    if op[KIND] == VALUE:
        _copy_values(spans, target, op[SIZE])
    elif op[KIND] == SPAN:
        copy(target, np.int64(spans.ctypes.data), 16 * len(spans))  # type: ignore[arg-type]
    elif op[KIND] == ROW_ID:
        for index in range(len(spans)):
            store64(target + 8 * index, spans[index, 1])
    else:
        for index in range(len(spans)):
            store8(target + index, spans[index, 0])


@kernel
def gather(
    table: Array,
    sources: Array,
    ops: Array,
    ids: Array,
    back: int,
    ahead: int,
    out: Array,
    mode: int,
) -> int:
    """Fill `out` for these ids. Returns FINE, or GONE or DAMAGED plus 4 times the item."""
    count, target = len(ids), np.int64(out.ctypes.data)
    rows = np.empty((3, back + 1 + ahead, count), np.int64)
    items = np.empty((count, 4), np.int64)
    for item in range(count):
        id = ids[item]
        source = id >> SOURCE_SHIFT
        if not (0 <= source < len(sources) and sources[source, FIRST] <= id < sources[source, END]):
            return GONE + 4 * item
        extent = find_extent(table, id)
        record = _place_row(table, rows, item, back, id, extent)
        beside = rows[_RECORD, back, item - 1] if item else 0
        _request_record(record, table[RECORD_SIZE, extent], mode, beside)
        items[item, _SOURCE], items[item, _LOW], items[item, _LAST] = source, back, back
    _walk_back(table, sources, rows, items, back, mode)
    _walk_ahead(table, sources, rows, items, back, mode)
    for item in range(count):
        for step in range(items[item, _LOW], items[item, _LAST] + 1):
            if load32(rows[_RECORD, step, item] + ID) != rows[_ID, step, item] & LOW_BITS:
                return DAMAGED + 4 * item
    bad = _set_aside_followers(sources, rows, items, back)
    if bad != NONE:
        return GONE + 4 * bad

    spans = np.empty((count * ops[:, STEPS].sum(), 2), np.int64)
    at = 0
    for op in ops:
        if op[KIND] < DISCOUNT:
            bad = _locate(table, op, rows, items, back, spans[at:], mode)
            if bad != NONE:
                return DAMAGED + 4 * bad
        at += count * op[STEPS]
    if mode == ADVISE_ONLY:
        return FINE

    at = large = 0
    for op in ops:
        if op[KIND] >= DISCOUNT:
            _write_discounts(sources, rows, items, back, target + op[START], op[KIND] == DISCOUNT)
        elif op[KIND] == VALUE and op[SIZE] >= _LARGE:
            large += 1
        else:
            _write(op, spans[at : at + count * op[STEPS]], target + op[START])
        at += count * op[STEPS]
    # Item by item, so that the frames that `obs` and `next_obs` share are read from cache.
    for item in range(count if large else 0):
        at = 0
        for op in ops:
            steps, size = op[STEPS], op[SIZE]
            if op[KIND] == VALUE and size >= _LARGE:
                own = spans[at + item * steps : at + (item + 1) * steps]
                _copy_values(own, target + op[START] + item * steps * size, size)
            at += count * steps
    return FINE
