"""The kernel that reads a batch: it finds each item's records, then copies all of their fields.

It works in passes, asking for the memory of each pass before using any of it, so that the misses
overlap. When the store is cold they are the disk's, and a pass covers the whole batch. When it is
warm they are the CPU's, and a pass covers only a run of items that fits in its cache.

An item reads rows at some offsets from its own. Each distinct offset is a *slot*, in rising order.
"""

import numpy as np

from diskreplay.reading.offsets import AT_FOLLOWER, AT_ITEM, AT_LAST
from diskreplay.storage import layout as row
from diskreplay.storage.layout import LOW_BITS, MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.storage.native import (
    address_of,
    array_at,
    copy,
    deferred,
    extent_near,
    find_extents,
    inner,
    kernel,
    load8,
    load32,
    load64,
    prefetch,
    record_at,
    record_in,
    request,
    store8,
    store32,
    store64,
    will_need,
    zero,
)
from diskreplay.storage.table import HEAP, HEAP_SIZE, RECORD_SIZE

READ, ADVISE, LIST_ROWS = range(3)
FINE, GONE, DAMAGED, FAULTS = range(4)
NONE = -1
_RUN_ROWS, _LEAST_RUN = 256, 32

# The columns of `sources`: the ids that each has, the bits of its float64 gamma, and the address
# of its REVISED_FIELD records, which end with a place of 0; or 0.
FIRST_ID, END_ID, GAMMA, REVISED = range(4)
# `count` pointers, from that of id `first`, lead to newer values. Where one is 0 or missing, the
# value is at `fill` if that is not 0, and otherwise in the row. A negative one holds the value.
REVISED_FIELD = np.dtype(
    [(n, "i8") for n in ("place", "size", "pointers", "first", "count", "fill")]
)
_revised_at, _REVISED_SIZE = record_at(REVISED_FIELD), REVISED_FIELD.itemsize

# The columns of `ops`, which has a row for each array of the batch. Its STEPS slots, counted from
# its anchor, are in `slots` from SLOTS on. After PLACES come two entries for each source: where in
# its record the value is, and where the value one step past the last row is. A negative place is
# that of a reference into the heap. The array is at START in the batch, with STRIDE bytes an item.
KIND, SIZE, ANCHOR, SLOTS, STEPS, REPEAT, START, STRIDE, PLACES = range(9)
# A ONE_VALUE is a small VALUE of one row, at one place in every source: the common, quick case.
# A RETURN is the discounted sum of its steps, each one float32 or float64.
VALUE, SPAN, RETURN, REAL, ONE_VALUE, DISCOUNT, DECAY = range(7)
NO_PLACE, IN_FOLLOWER = 0, 1
LARGE = 1024

# The rows that follow the slots' ids in `found`: each item's last slot that it uses, the one after
# that, and its first that lies within the episode.
LAST, AFTER, LOW = -3, -2, -1
# The planes of `rows`, which has each item's slots, and the rows of `items`.
_ID, _EXTENT, _RECORD = range(3)
_OWN, _LAST, _AFTER, _LOW, _SOURCE = AT_ITEM, AT_LAST, AT_FOLLOWER, 3, 4
U = np.uint64  # An unsigned index spares Numba's check for a negative one.


@inner
def _place_row(
    table: Array, rows: Array, item: int, slot: int, id: int, extent: int, cold: bool, beside: int
) -> int:
    record = record_in(table, extent, id)
    rows[_ID, U(slot), U(item)] = id
    rows[_EXTENT, U(slot), U(item)] = extent
    rows[_RECORD, U(slot), U(item)] = record
    request(record, table[RECORD_SIZE, U(extent)], cold, beside)
    return record


@inner
def _start_items(sources: Array, ids: Array, own: int, items: Array) -> int:
    """Find each item's source, and have it use its own row alone. Returns an item that is gone."""
    for item in range(len(ids)):
        id = ids[item]
        source = U(id) >> U(SOURCE_SHIFT)
        if source >= len(sources) or not sources[source, FIRST_ID] <= id < sources[source, END_ID]:
            return item
        items[_OWN, item] = items[_LAST, item] = items[_AFTER, item] = items[_LOW, item] = own
        items[_SOURCE, item] = source
    return NONE


@deferred
def _place_found(
    table: Array, found: Array, first: int, rows: Array, items: Array, cold: bool
) -> None:
    """Place the rows that the episode index has found, for the items from `first` on."""
    count = items.shape[1]
    find_extents(table, found[0][first : first + count], rows[_EXTENT, 0])
    for item in range(count):
        at, extent, record = U(first + item), rows[_EXTENT, 0, item], 0
        items[_LAST, item], items[_AFTER, item] = found[LAST, at], found[AFTER, at]
        items[_LOW, item] = found[LOW, at]
        for slot in range(rows.shape[1]):
            extent = extent_near(table, extent, found[slot, at])
            record = _place_row(table, rows, item, slot, found[slot, at], extent, cold, record)


@inner
def _walk_back(
    table: Array, sources: Array, ids: Array, rows: Array, items: Array, cold: bool
) -> None:
    """Place each item's own row, and those before it by their links, which needs no index."""
    own, record = rows.shape[1] - 1, 0
    find_extents(table, ids, rows[_EXTENT, own])
    for item, id in enumerate(ids):
        record = _place_row(table, rows, item, own, id, rows[_EXTENT, own, item], cold, record)
    for slot in range(own, 0, -1):
        for item in range(len(ids)):
            id, here = rows[_ID, slot, item], rows[_RECORD, slot, item]
            back = 0 if load8(here + row.FLAGS) & row.FIRST else load32(here + row.BACK)
            if back and id - back >= sources[items[_SOURCE, item], FIRST_ID]:
                id, items[_LOW, item] = id - back, slot - 1
            extent = extent_near(table, rows[_EXTENT, slot, item], id)
            _place_row(table, rows, item, slot - 1, id, extent, cold, here)


@inner
def _find_wrong_id(rows: Array) -> int:
    """An item with a record that does not bear its id."""
    for slot in range(rows.shape[1]):
        for item in range(rows.shape[2]):
            if load32(rows[_RECORD, slot, item] + row.ID) != rows[_ID, slot, item] & LOW_BITS:
                return item
    return NONE


@inner
def _locate_one(
    table: Array, op: Array, rows: Array, items: Array, spans: Array, cold: bool
) -> int:
    """`_locate` for a ONE_VALUE."""
    steps, place, size = items[op[ANCHOR]], op[PLACES], op[SIZE]
    records, extents = rows[_RECORD], rows[_EXTENT]
    if place > 0 and len(records) == 1:  # A loop that the compiler can vectorize.
        for item in range(len(steps)):
            spans[item] = records[0, item] + place
        return NONE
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
        if not cold:
            prefetch(address)
            for line in range(64, size - 32, 64):
                prefetch(address + line)
            prefetch(address + size - 1)
        elif not item or (address + size) >> 12 != spans[item - 1] >> 12:
            will_need(address, size)
    return NONE


@deferred
def _locate(
    table: Array, op: Array, slots: Array, rows: Array, items: Array, located: Array, cold: bool
) -> int:
    """Find an op's bytes for each item and step; address 0 is padding. Returns a bad item."""
    kind, size, anchors, repeat, index = op[KIND], op[SIZE], items[op[ANCHOR]], op[REPEAT], U(0)
    asked = asked_end = 0
    steps, records = slots[op[SLOTS] : op[SLOTS] + op[STEPS]], rows[_RECORD]
    least = most = 0
    for step in steps:
        least, most = min(least, step), max(most, step)
    for item in range(len(anchors)):
        places, low, last = PLACES + 2 * items[_SOURCE, item], items[_LOW, item], items[_LAST, item]
        own, final = op[places], op[places + 1]
        anchor = anchors[item]
        if own > 0 and kind != SPAN and low <= anchor + least and anchor + most <= last:
            for step in steps:  # The common, quick case: in the record, and with no padding.
                located[0, index] = 1 if kind == REAL else records[U(anchor + step), item] + own
                index += U(1)
            continue
        for step in range(len(steps)):
            slot, place, address, length = anchor + steps[step], own, 0, 0
            if slot == last + 1 and final == IN_FOLLOWER:
                slot = items[_AFTER, item]
            elif slot == last + 1 and final != NO_PLACE:
                slot, place = last, final
            elif not (repeat or low <= slot <= last):
                place = NO_PLACE
            if place == NO_PLACE:
                pass
            elif kind == REAL:
                address = 1
            elif place > 0:
                address, length = records[U(slot), item] + place, size
            else:
                reference = records[U(slot), item] - place
                extent = U(rows[_EXTENT, U(slot), item])
                offset, length = load32(reference), load32(reference + 4)
                if offset + length > table[HEAP_SIZE, extent] or (kind != SPAN and length != size):
                    return item
                address = table[HEAP, extent] + offset
                if not cold:
                    prefetch(address)
                    prefetch(address + min(length - 1, 64))
                elif not asked <= address <= asked_end:
                    will_need(asked, asked_end - asked)
                    asked, asked_end = address, address + length
                else:
                    asked_end = max(asked_end, address + length)
            located[0, index], located[1, index] = address, length
            index += U(1)
    will_need(asked, asked_end - asked)
    return NONE


@inner
def _revised_field(sources: Array, source: int, op: Array) -> int:
    """The address of the record for an op's field, or 0."""
    at: int = sources[U(source), REVISED]
    while at and _revised_at(at).place:
        if _revised_at(at).place == op[PLACES + 2 * source] and _revised_at(at).size == op[SIZE]:
            return at
        at += _REVISED_SIZE
    return 0


@inner
def _newest(at: int, id: int, stored: int) -> int:
    """The address of a row's value, given that of its field's record."""
    field = _revised_at(at)
    pointer: int = field.pointers + 8 * (id - field.first)
    newer = load64(pointer) if U(id - field.first) < U(field.count) else 0
    older: int = field.fill if field.fill else stored
    return pointer if newer < 0 else newer if newer else older


@deferred
def _redirect(
    sources: Array, op: Array, slots: Array, rows: Array, items: Array, spans: Array, cold: bool
) -> None:
    """Point an op's spans at revised values."""
    at, anchors, steps = _revised_field(sources, 0, op), items[op[ANCHOR]], op[STEPS]
    if at and len(sources) == 1:  # First, so that the misses overlap.
        origin = _revised_at(at).pointers - 8 * _revised_at(at).first
        for item in range(len(anchors)):
            prefetch(origin + 8 * rows[_ID, U(anchors[item]), item])
        if op[KIND] == ONE_VALUE and not cold:
            for item in range(len(anchors)):
                spans[item] = _newest(at, rows[_ID, U(anchors[item]), item], spans[item])
                prefetch(spans[item])
            return
    for item in range(len(anchors) if at or len(sources) > 1 else 0):
        source = items[_SOURCE, item]
        at = _revised_field(sources, source, op) if len(sources) > 1 else at
        follows = op[PLACES + 2 * source + 1] == IN_FOLLOWER
        for step in range(steps if at else 0):
            index, slot = U(item * steps + step), anchors[item] + slots[U(op[SLOTS] + step)]
            if spans[index]:
                slot = items[_AFTER, item] if follows and slot == items[_LAST, item] + 1 else slot
                newest = _newest(at, rows[_ID, U(slot), U(item)] & (MAX_IDS - 1), spans[index])
                if cold and newest != spans[index] and op[SIZE] > 4:
                    will_need(newest, op[SIZE])
                spans[index] = newest
                prefetch(newest)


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
def _gamma(sources: Array, items: Array, item: int) -> float:
    return float(np.int64(sources[U(items[_SOURCE, item]), GAMMA]).view(np.float64))


@inner
def _write_discounts(
    sources: Array, rows: Array, items: Array, target: int, terminates: bool
) -> None:
    for item in range(items.shape[1]):
        discount = gamma = _gamma(sources, items, item)
        for _ in range(items[_OWN, item], items[_LAST, item]):
            discount *= gamma
        flags = load8(rows[_RECORD, U(items[_LAST, item]), item] + row.FLAGS)
        if terminates and flags & row.TERMINATED:
            discount = 0.0
        store32(target + 4 * item, int(np.float32(discount).view(np.int32)))


@deferred
def _write_returns(sources: Array, items: Array, spans: Array, target: int, size: int) -> None:
    steps = len(spans) // max(items.shape[1], 1)
    for item in range(items.shape[1]):
        gamma, total, weight = _gamma(sources, items, item), 0.0, 1.0
        for span in spans[item * steps : (item + 1) * steps]:
            if span and size == 4:
                total += weight * float(np.int32(load32(span)).view(np.float32))
            elif span:
                total += weight * float(np.int64(load64(span)).view(np.float64))
            weight *= gamma
        if size == 4:
            store32(target + 4 * item, int(np.float32(total).view(np.int32)))
        else:
            store64(target + 8 * item, int(np.float64(total).view(np.int64)))


@inner
def _write(op: Array, spans: Array, lengths: Array, target: int) -> None:
    if op[KIND] == SPAN:
        for index in range(len(spans)):
            store64(target + 16 * index, spans[index])
            store64(target + 16 * index + 8, lengths[index])
    elif op[KIND] == REAL:
        for index in range(len(spans)):
            store8(target + index, spans[index])
    else:
        _copy_values(spans, target, op[SIZE])


@deferred
def _copy_large(ops: Array, spans: Array, first: int, count: int, target: int) -> None:
    """Item by item, so that the frames that `obs` and `next_obs` share are read from cache."""
    for item in range(count):
        at = 0
        for op in ops:
            steps, size = op[STEPS], op[SIZE]
            if op[KIND] == VALUE and size >= LARGE:
                own = spans[at + item * steps : at + (item + 1) * steps]
                _copy_values(own, target + op[START] + (first + item) * op[STRIDE], size)
            at += count * steps


@kernel
def gather(
    table: Array,
    sources: Array,
    ops: Array,
    slots: Array,
    ids: Array,
    found: Array,
    own: int,
    out: Array,
    task: int,
    cold: bool,
) -> int:
    """Fill `out` for these ids. Returns FINE, or GONE or DAMAGED plus FAULTS times the item.

    `own` is the slot of an item's own row. `found` is empty if no slot lies after that one.
    """
    depth, steps, has_revisions = len(found) + LAST if len(found) else own + 1, 0, False
    for index in range(len(ops)):
        steps += ops[index, STEPS]
    for source in range(len(sources)):
        has_revisions |= sources[source, REVISED] != 0
    run = len(ids) if cold or task != READ else min(max(_RUN_ROWS // depth, _LEAST_RUN), len(ids))
    scratch, target = np.empty(run * (3 * depth + 5 + 2 * steps), np.int64), address_of(out)
    for first in range(0, len(ids), max(run, 1)):
        count = min(run, len(ids) - first)
        own_ids = ids[first : first + count]
        rows = array_at(address_of(scratch), (3, depth, count))
        items = array_at(address_of(rows) + 8 * rows.size, (5, count))
        located = array_at(address_of(items) + 8 * items.size, (2, count * steps))
        spans, lengths = located[0], located[1]
        bad = _start_items(sources, own_ids, own, items)
        if bad != NONE:
            return GONE + FAULTS * (first + bad)
        if len(found):
            _place_found(table, found, first, rows, items, cold)
        else:
            _walk_back(table, sources, own_ids, rows, items, cold)
        if task == LIST_ROWS:
            # Not from `rows`: Numba frees `scratch` on a path that no longer names it.
            for index in range(depth * count):
                store64(target + 8 * index, scratch[index])
            return FINE

        at = large = 0
        bad = _find_wrong_id(rows)
        for op in ops:
            if bad == NONE and op[KIND] == ONE_VALUE:
                bad = _locate_one(table, op, rows, items, spans[at:], cold)
            elif bad == NONE and op[KIND] <= REAL:
                bad = _locate(table, op, slots, rows, items, located[:, at:], cold)
            if has_revisions and bad == NONE and op[KIND] <= ONE_VALUE and op[KIND] != REAL:
                _redirect(sources, op, slots, rows, items, spans[at:], cold)
            at += count * op[STEPS]
        if bad != NONE or task == ADVISE:
            return FINE if bad == NONE else DAMAGED + FAULTS * (first + bad)

        # Backwards, which gives the heap values, whose ops tend to come first, longest to arrive.
        for index in range(len(ops) - 1, -1, -1):
            op = ops[index]
            stop, at, to = at, at - count * op[STEPS], target + op[START] + first * op[STRIDE]
            if op[KIND] >= DISCOUNT:
                _write_discounts(sources, rows, items, to, op[KIND] == DISCOUNT)
            elif op[KIND] == RETURN:
                _write_returns(sources, items, spans[at:stop], to, op[SIZE])
            elif op[KIND] == VALUE and op[SIZE] >= LARGE:
                large += 1
            else:
                _write(op, spans[at:stop], lengths[at:stop], to)
        if large:
            _copy_large(ops, spans, first, count, target)
    return FINE
