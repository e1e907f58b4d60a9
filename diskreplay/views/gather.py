"""The kernel that reads a batch: it finds each item's rows, then copies all of their fields.

It works in passes over the whole batch, asking for the memory of each pass before using any
of it, so that the misses overlap: in the CPU's cache when warm, and on the disk when cold.
"""

import numpy as np

from diskreplay.storage.layout import FLAGS, ID, LOW_BITS, TERMINATED, Array
from diskreplay.storage.native import (
    address_of,
    copy,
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
from diskreplay.storage.table import FIRST_ID, HEAP, HEAP_SIZE, RECORD_SIZE
from diskreplay.views.links import (
    NONE,
    extent_near,
    follower,
    likely_follower,
    links_back,
    previous,
)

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
# A ONE_VALUE is a small VALUE of one row, at one place in every source: the common, quick case.
VALUE, SPAN, ROW_ID, REAL, ONE_VALUE, ITEM_ID, DISCOUNT, DECAY = range(8)
AT_ITEM, AT_LAST, AT_FOLLOWER = range(3)
NO_PLACE, IN_FOLLOWER = 0, 1
LARGE = 1024

# The planes of `rows`, which holds each item's window, and the rows of `items`.
_ID, _EXTENT, _RECORD = range(3)
_OWN, _LAST, _AFTER, _LOW, _SOURCE = AT_ITEM, AT_LAST, AT_FOLLOWER, 3, 4
U = np.uint64  # An unsigned index spares Numba's check for a negative one.


@inner
def _place_row(table: Array, rows: Array, item: int, step: int, id: int, extent: int) -> int:
    record = record_in(table, extent, id)
    rows[_ID, U(step), U(item)] = id
    rows[_EXTENT, U(step), U(item)] = extent
    rows[_RECORD, U(step), U(item)] = record
    return record


@inner
def _request_record(record: int, size: int, mode: int, beside: int) -> None:
    if mode == WARM:
        prefetch(record + ID)
        prefetch(record + min(size - 1, ID + 64))
    elif record >> 12 != beside >> 12 or (record + size) >> 12 != beside >> 12:
        will_need(record, size)


@inner
def _find_items(
    table: Array, sources: Array, ids: Array, rows: Array, items: Array, back: int, mode: int
) -> int:
    """Place each item's own row. Returns an item that is gone."""
    for item in range(len(ids)):
        source = U(ids[item]) >> U(SOURCE_SHIFT)
        if source >= len(sources) or not sources[source, FIRST] <= ids[item] < sources[source, END]:
            return item
        items[_SOURCE, item] = source
    items[:_SOURCE] = back
    # One binary search for all of them, step by step, so that no load waits for another.
    extents, firsts, count = rows[_EXTENT, back], table[FIRST_ID], table.shape[1]
    extents[:] = 0
    while count > 1:
        half = count >> 1
        for item in range(len(ids)):
            extents[item] += half * (firsts[U(extents[item] + half)] <= ids[item])
        count -= half
    record = 0
    for item in range(len(ids)):
        beside, record = record, _place_row(table, rows, item, back, ids[item], extents[item])
        _request_record(record, table[RECORD_SIZE, U(extents[item])], mode, beside)
    return NONE


@inner
def _walk_back(
    table: Array, sources: Array, rows: Array, items: Array, back: int, mode: int
) -> None:
    for step in range(back, 0, -1):
        for item in range(items.shape[1]):
            if items[_LOW, item] == step:
                here = rows[_RECORD, step, item]
                id = previous(here, rows[_ID, step, item], sources[items[_SOURCE, item], FIRST])
                if id != NONE:
                    extent = extent_near(table, rows[_EXTENT, step, item], id)
                    record = _place_row(table, rows, item, step - 1, id, extent)
                    _request_record(record, table[RECORD_SIZE, extent], mode, here)
                    items[_LOW, item] = step - 1


@inner
def _goes_on(sources: Array, items: Array, item: int, step: int, back: int) -> bool:
    source = U(items[_SOURCE, item])
    wanted = sources[source, AHEAD] + sources[source, FOLLOWS]
    return bool(items[_LAST, item] == step and step - back < wanted)


@inner
def _walk_ahead(
    table: Array, sources: Array, rows: Array, items: Array, back: int, mode: int
) -> None:
    for step in range(back, rows.shape[1] - 1):
        ids, extents, records = rows[_ID, step], rows[_EXTENT, step], rows[_RECORD, step]
        for item in range(len(ids)):
            if _goes_on(sources, items, item, step, back):
                end = sources[U(items[_SOURCE, item]), END]
                guess = min(likely_follower(records[item], ids[item]), end - 1)
                extent = extent_near(table, extents[item], guess)
                record = _place_row(table, rows, item, step + 1, guess, extent)
                _request_record(record, table[RECORD_SIZE, U(extent)], mode, records[item])
        for item in range(len(ids)):
            if _goes_on(sources, items, item, step, back):
                gap = rows[_ID, step + 1, item] - ids[item]
                if not links_back(rows[_RECORD, step + 1, item], gap):
                    id = follower(
                        table, extents[item], ids[item], sources[items[_SOURCE, item], END]
                    )
                    if id == NONE:
                        continue
                    _place_row(
                        table, rows, item, step + 1, id, extent_near(table, extents[item], id)
                    )
                items[_LAST, item] = step + 1


@inner
def _find_stranger(rows: Array, items: Array) -> int:
    """An item with a record that does not bear its id."""
    for item in range(items.shape[1]):
        for step in range(items[_LOW, item], items[_LAST, item] + 1):
            if load32(rows[_RECORD, U(step), item] + ID) != rows[_ID, U(step), item] & LOW_BITS:
                return item
    return NONE


@inner
def _set_aside_followers(sources: Array, rows: Array, items: Array, back: int) -> int:
    """Without a stored `next_obs`, a window's final row only gives its `obs`."""
    for item in range(items.shape[1]):
        source, last = U(items[_SOURCE, item]), items[_LAST, item]
        items[_AFTER, item] = last
        if sources[source, FOLLOWS]:
            terminated = load8(rows[_RECORD, last, item] + FLAGS) & TERMINATED
            if last - back > sources[source, AHEAD] or not terminated:
                if last == back:
                    return item
                items[_LAST, item] = last - 1
    return NONE


@inner
def _locate_one(table: Array, op: Array, rows: Array, items: Array, spans: Array, mode: int) -> int:
    """`_locate` for a ONE_VALUE."""
    steps, place, size = items[op[ANCHOR]], op[PLACES], op[SIZE]
    records, extents = rows[_RECORD], rows[_EXTENT]
    if place > 0:
        for item in range(len(steps)):
            spans[item] = records[U(steps[item]), item] + place
        return NONE
    for item in range(len(steps)):
        reference, extent = records[U(steps[item]), item] - place, U(extents[U(steps[item]), item])
        offset = load32(reference)
        if offset + size > table[HEAP_SIZE, extent] or load32(reference + 4) != size:
            return item
        spans[item] = address = table[HEAP, extent] + offset
        if mode == WARM:
            prefetch(address)
            prefetch(address + size - 1)
        elif not item or (address + size) >> 12 != spans[item - 1] >> 12:
            will_need(address, size)
    return NONE


@inner
def _locate(
    table: Array, op: Array, rows: Array, items: Array, spans: Array, lengths: Array, mode: int
) -> int:
    """Find an op's bytes for each item and step; address 0 is padding. Returns a bad item."""
    kind, size, steps, index = op[KIND], op[SIZE], op[STEPS], U(0)
    anchors, shift, repeat = items[op[ANCHOR]], op[SHIFT], op[REPEAT]
    asked = asked_end = 0
    for item in range(len(anchors)):
        places, low, last = PLACES + 2 * items[_SOURCE, item], items[_LOW, item], items[_LAST, item]
        own, final = op[places], op[places + 1]
        for wanted in range(anchors[item] + shift, anchors[item] + shift + steps):
            step, place, address, length = wanted, own, 0, 0
            if wanted < low:
                step, place = low, own if repeat else NO_PLACE
            elif wanted == last + 1 and final == IN_FOLLOWER:
                step = items[_AFTER, item]
            elif wanted > last:
                step, place = last, final if wanted == last + 1 else NO_PLACE
            if place == NO_PLACE:
                length = NONE if kind == ROW_ID else 0
            elif kind >= ROW_ID:
                address, length = 1, rows[_ID, U(step), item]
            elif place > 0:
                address, length = rows[_RECORD, U(step), item] + place, size
            else:
                reference = rows[_RECORD, U(step), item] - place
                extent = U(rows[_EXTENT, U(step), item])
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
            spans[index], lengths[index] = address, length
            index += U(1)
    will_need(asked, asked_end - asked)
    return NONE


@inner
def _copy_values(spans: Array, target: int, size: int) -> None:
    """Small sizes have loops of their own, in which a copy is a few moves and not a call."""
    if size == 1:
        for index in range(len(spans)):
            store8(target + index, load8(spans[index]) if spans[index] else 0)
    elif size == 4:
        for index in range(len(spans)):
            store32(target + 4 * index, load32(spans[index]) if spans[index] else 0)
    elif size == 8:
        for index in range(len(spans)):
            store64(target + 8 * index, load64(spans[index]) if spans[index] else 0)
    else:
        for source in spans:
            if source == 0:
                zero(target, size)
            elif 16 <= size <= 32:
                copy(target, source, 16)
                copy(target + size - 16, source + size - 16, 16)
            elif 64 <= size <= 96:
                copy(target, source, 64)
                copy(target + size - 32, source + size - 32, 32)
            else:
                copy(target, source, size)
            target += size


@inner
def _write_discounts(
    sources: Array, rows: Array, items: Array, target: int, terminates: bool
) -> None:
    for item in range(items.shape[1]):
        discount = gamma = np.int64(sources[U(items[_SOURCE, item]), GAMMA]).view(np.float64)
        for _ in range(items[_OWN, item], items[_LAST, item]):
            discount *= gamma
        if terminates and load8(rows[_RECORD, U(items[_LAST, item]), item] + FLAGS) & TERMINATED:
            discount = np.float64(0)
        store32(target + 4 * item, int(np.float32(discount).view(np.int32)))


@inner
def _write(op: Array, spans: Array, lengths: Array, target: int) -> None:
    if op[KIND] == SPAN:
        for index in range(len(spans)):
            store64(target + 16 * index, spans[index])
            store64(target + 16 * index + 8, lengths[index])
    elif op[KIND] == ROW_ID:
        for index in range(len(spans)):
            store64(target + 8 * index, lengths[index])
    elif op[KIND] == REAL:
        for index in range(len(spans)):
            store8(target + index, spans[index])
    else:
        _copy_values(spans, target, op[SIZE])


@inner
def _copy_large(ops: Array, spans: Array, count: int, target: int) -> None:
    """Item by item, so that the frames that `obs` and `next_obs` share are read from cache."""
    for item in range(count):
        at = 0
        for op in ops:
            steps, size = op[STEPS], op[SIZE]
            if op[KIND] == VALUE and size >= LARGE:
                own = spans[at + item * steps : at + (item + 1) * steps]
                _copy_values(own, target + op[START] + item * steps * size, size)
            at += count * steps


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
    count, target = len(ids), address_of(out)
    rows = np.empty((3, back + 1 + ahead, count), np.int64)
    items = np.empty((5, count), np.int64)
    located = np.empty((2, count * ops[:, STEPS].sum()), np.int64)
    spans, lengths = located[0], located[1]
    bad = _find_items(table, sources, ids, rows, items, back, mode)
    if bad != NONE:
        return GONE + 4 * bad
    _walk_back(table, sources, rows, items, back, mode)
    _walk_ahead(table, sources, rows, items, back, mode)
    bad = _find_stranger(rows, items)
    if bad != NONE:
        return DAMAGED + 4 * bad
    bad = _set_aside_followers(sources, rows, items, back) if ahead else NONE
    if bad != NONE:
        return GONE + 4 * bad

    at = large = 0
    for op in ops:
        if op[KIND] == ONE_VALUE:
            bad = _locate_one(table, op, rows, items, spans[at:], mode)
        elif op[KIND] <= REAL:
            bad = _locate(table, op, rows, items, spans[at:], lengths[at:], mode)
        if bad != NONE:
            return DAMAGED + 4 * bad
        at += count * op[STEPS]
    if mode == ADVISE_ONLY:
        return FINE

    # Backwards, which gives the heap values, whose ops tend to come first, longest to arrive.
    for index in range(len(ops) - 1, -1, -1):
        op = ops[index]
        stop, at = at, at - count * op[STEPS]
        if op[KIND] >= DISCOUNT:
            _write_discounts(sources, rows, items, target + op[START], op[KIND] == DISCOUNT)
        elif op[KIND] == ITEM_ID:
            copy(target + op[START], address_of(ids), 8 * count)
        elif op[KIND] == VALUE and op[SIZE] >= LARGE:
            large += 1
        else:
            _write(op, spans[at:stop], lengths[at:stop], target + op[START])
    if large:
        _copy_large(ops, spans, count, target)
    return FINE
