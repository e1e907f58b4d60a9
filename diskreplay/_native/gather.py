"""Reads a batch: finds each item's records, then copies all of their fields.

It works in passes, asking for the memory of each pass before using any of it, so that the misses
overlap. When the store is cold they are the disk's, and a pass covers the whole batch. When it is
warm they are the CPU's, and a pass covers only a run of items that fits in its cache.

An item reads rows at some offsets from its own. Each distinct offset is a *slot*, in rising order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from cython import (
    NULL,
    address,
    bint,
    cast,
    ccall,
    cclass,
    cfunc,
    declare,
    double,
    exceptval,
    final,
    nogil,
    pointer,
    void,
)
from cython.cimports.diskreplay._native.memory import (
    Bytes,
    Cloned,
    Ints,
    as_ints,
    bytes_of,
    copy_small,
    floats,
    int64,
    ints,
    length,
    load_float,
    new_ints,
    prefetch,
    store_float,
    uint64,
    will_need,
)
from cython.cimports.diskreplay._native.rows import (
    FIRST,
    LOW_BITS,
    MAX_IDS,
    SOURCE_SHIFT,
    TERMINATED,
    Reference,
    Row,
    extent_near,
    find_extents,
    lies_within,
    request,
    row_in,
    table_of,
)
from cython.cimports.diskreplay._native.structs import (
    AT_FOLLOWER,
    AT_LAST,
    AT_OWN,
    FOLLOWER,
    LARGE_BYTES,
    NOWHERE,
    OP_DECAY,
    OP_DISCOUNT,
    OP_ONE_VALUE,
    OP_REAL,
    OP_RETURN,
    OP_ROW_ID,
    OP_SPAN,
    OP_VALUE,
    SPANNED,
    Call,
    Op,
    Plan,
    Revised,
    Run,
    Source,
)
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.numpy import (
    NPY_ARRAY_CARRAY,
    NPY_UINT8,
    PyArray_EMPTY,
    PyArray_New,
    import_array,
    ndarray,
    npy_intp,
    set_array_base,
)
from cython.cimports.numpy import dtype as Dtype

from diskreplay._native import lookup
from diskreplay.common.threads import SHARE_BYTES, in_runs
from diskreplay.common.types import Array

import_array()

# What an op gives for each step: a value, its span, or whether it is real. Or for each item: the
# discounted sum of its steps' floats, the discount, or that without regard to termination. A
# ONE_VALUE is a small VALUE of one row, at one place in every source. ROW_ID has a step for each
# slot, and gives its row's id or -1; or, with a size of 1, only whether it has a row.
VALUE, SPAN, REAL, ONE_VALUE, ROW_ID = OP_VALUE, OP_SPAN, OP_REAL, OP_ONE_VALUE, OP_ROW_ID
RETURN, DISCOUNT, DECAY = OP_RETURN, OP_DISCOUNT, OP_DECAY
NO_PLACE, IN_FOLLOWER, LARGE = NOWHERE, FOLLOWER, LARGE_BYTES
PLACES = 8
"""The column of `ops`, whose rows are `Op`s, at which the places start."""
LAST, AFTER, LOW = -3, -2, -1
"""The rows of `found` after the slots' ids: each item's last slot that it uses, the one after
that, and its first that lies within the episode."""
_READ, _ADVISE, _LIST_ROWS = range(3)


class DamagedRowError(Exception):
    """A row that an item reads is not as it was written. The argument is the item's id."""


@cfunc
@nogil
@exceptval(check=False)
def _place(run: pointer[Run], at: int64, id: int64, extent: int64, beside: Row) -> Row:
    row = row_in(address(run.table), extent, id)
    request(row, run.table.record_sizes[extent], run.cold, beside)
    run.ids[at], run.extents[at], run.rows[at] = id, extent, row
    return row


@cfunc
@nogil
@exceptval(check=False)
def _start(run: pointer[Run], ids: Ints, own: int64) -> int64:
    """Find each item's source, and have it use its own row alone. Gives one that is gone, or -1."""
    for item in range(run.count):
        id = ids[item]
        source = id >> SOURCE_SHIFT
        if not (
            0 <= source < run.source_count
            and run.sources[source].first <= id < run.sources[source].end
        ):
            return item
        run.source_of[item] = source
    for item in range(4 * run.count):  # The anchors, and the lows after them.
        run.anchors[0][item] = own
    return -1


@cfunc
@nogil
@exceptval(check=False)
def _place_found(run: pointer[Run], found: Ints, stride: int64) -> void:
    """Place the rows that the episode index has found, whose slots lie `stride` apart."""
    table, count, depth = address(run.table), run.count, run.depth
    find_extents(table, found, run.extents, count)
    for item in range(count):
        run.anchors[AT_LAST][item] = found[depth * stride + item]
        run.anchors[AT_FOLLOWER][item] = found[(depth + 1) * stride + item]
        run.lows[item] = found[(depth + 2) * stride + item]
        extent, row = run.extents[item], cast(Row, NULL)
        for slot in range(depth):
            id = found[slot * stride + item]
            extent = extent_near(table, extent, id)
            row = _place(run, slot * count + item, id, extent, row)


@cfunc
@nogil
@exceptval(check=False)
def _walk_back(run: pointer[Run], ids: Ints) -> void:
    """Place each item's own row, and those before it by their links, which needs no index."""
    table, count, row = address(run.table), run.count, cast(Row, NULL)
    own = (run.depth - 1) * count
    find_extents(table, ids, run.extents + own, count)
    for item in range(count):
        row = _place(run, own + item, ids[item], run.extents[own + item], row)
    for slot in range(run.depth - 1, 0, -1):
        for item in range(count):
            at = slot * count + item
            id, row = run.ids[at], run.rows[at]
            back: int64 = 0 if row.flags & FIRST else row.back
            if back and id - back >= run.sources[run.source_of[item]].first:
                id, run.lows[item] = id - back, slot - 1
            _place(run, at - count, id, extent_near(table, run.extents[at], id), row)


@cfunc
@nogil
@exceptval(check=False)
def _find_wrong_id(run: pointer[Run]) -> int64:
    """An item with a record that does not bear its id, or -1."""
    for at in range(run.depth * run.count):
        if run.rows[at].id != run.ids[at] & LOW_BITS:
            return at % run.count
    return -1


@cfunc
@nogil
@exceptval(check=False)
def _locate_one(run: pointer[Run], op: pointer[Op], values: pointer[Bytes]) -> int64:
    """`_locate` for a ONE_VALUE."""
    slots, place, size = run.anchors[op.anchor], op.places[0].own, op.size
    records, count, depth, cold = cast(pointer[Bytes], run.rows), run.count, run.depth, run.cold
    heaps, heap_sizes, extents = run.table.heaps, run.table.heap_sizes, run.extents
    if place > 0:
        for item in range(count):  # With one slot, the compiler vectorises it.
            values[item] = records[item if depth == 1 else slots[item] * count + item] + place
        return -1
    for item in range(count):
        at = slots[item] * count + item
        reference = cast(pointer[Reference], records[at] - place)[0]
        if reference.length != size or not lies_within(reference, heap_sizes[extents[at]]):
            return item
        value = values[item] = heaps[extents[at]] + reference.offset
        if not cold:
            prefetch(value)
            for line in range(64, size - 32, 64):
                prefetch(value + line)
            prefetch(value + size - 1)
        elif not item or cast(uint64, value + size) >> 12 != cast(uint64, values[item - 1]) >> 12:
            will_need(value, size)
    return -1


@cfunc
@nogil
@exceptval(check=False)
def _locate(
    run: pointer[Run], op: pointer[Op], steps: Ints, values: pointer[Bytes], lengths: Ints
) -> int64:
    """Find an op's bytes for each item and step; NULL is padding. Gives a bad item, or -1."""
    kind, size, count, step_count = op.kind, op.size, run.count, op.steps
    records, asked, asked_end = cast(pointer[Bytes], run.rows), cast(Bytes, NULL), cast(Bytes, NULL)
    least, most = 0, 0
    for step in range(step_count):
        least, most = min(least, steps[step]), max(most, steps[step])
    for item in range(count):
        places, anchor = op.places[run.source_of[item]], run.anchors[op.anchor][item]
        low, last, index = run.lows[item], run.anchors[AT_LAST][item], item * step_count
        if places.own > 0 and kind != OP_SPAN and low <= anchor + least and anchor + most <= last:
            for step in range(step_count):  # In the record, and with no padding.
                values[index + step] = records[(anchor + steps[step]) * count + item] + places.own
            continue
        for step in range(step_count):
            slot, place, value, found = anchor + steps[step], places.own, cast(Bytes, NULL), 0
            if slot == last + 1 and places.final == FOLLOWER:
                slot = run.anchors[AT_FOLLOWER][item]
            elif slot == last + 1 and places.final != NOWHERE:
                slot, place = last, places.final
            elif not (op.repeat or low <= slot <= last):
                place = NOWHERE
            at = slot * count + item
            if place != NOWHERE and kind == OP_REAL:
                value = records[item]
            elif place > 0:
                value, found = records[at] + place, size
            elif place < 0:
                reference = cast(pointer[Reference], records[at] - place)[0]
                extent = run.extents[at]
                value, found = run.table.heaps[extent] + reference.offset, reference.length
                if not lies_within(reference, run.table.heap_sizes[extent]) or (
                    kind != OP_SPAN and found != size
                ):
                    return item
                if not run.cold:
                    prefetch(value)
                    prefetch(value + min(found - 1, 64))
                elif asked <= value <= asked_end:
                    asked_end = max(asked_end, value + found)
                else:
                    will_need(asked, asked_end - asked)
                    asked, asked_end = value, value + found
            values[index + step], lengths[index + step] = value, found
    if asked:
        will_need(asked, asked_end - asked)
    return -1


@cfunc
@nogil
@exceptval(check=False)
def _revised(run: pointer[Run], source: int64, place: int64, size: int64) -> pointer[Revised]:
    """The revisions of a column, or NULL if it has none."""
    field = run.sources[source].revised
    while field and field.place:
        if field.place == place and field.size == size:
            return field
        field += 1
    return NULL


@cfunc
@nogil
@exceptval(check=False)
def _newest(field: pointer[Revised], id: int64, stored: Bytes) -> Bytes:
    """Where a row's newest value is. It has no branch, since none could be predicted."""
    at = id - field.first
    newer = field.pointers[at] if 0 <= at < field.count else 0
    older, held = cast(int64, field.fill if field.fill else stored), newer >> 63
    found = newer & ~held | cast(int64, field.pointers + at) & held
    return cast(Bytes, found | older & -cast(int64, newer == 0))


@cfunc
@nogil
@exceptval(check=False)
def _redirect(
    run: pointer[Run], op: pointer[Op], steps: Ints, values: pointer[Bytes], lengths: Ints
) -> void:
    """Point an op's values at their revisions.

    The op after a ragged field's spans is that of its sizes. Both get theirs from one reading of
    the pointer, which another thread may be changing.
    """
    own = _revised(run, 0, op.places[0].own, op.size)
    twin = _revised(run, 0, op.places[0].final, op.size)
    anchors, count, source = run.anchors[op.anchor], run.count, 0
    ids, lasts, step_count = run.ids, run.anchors[AT_LAST], op.steps
    is_mix: bint = run.source_count > 1
    advises: bint = run.cold and (op.size > 4 or op.kind == OP_SPAN)
    if not (own or twin or is_mix):
        return
    for item in range(count if own and not is_mix else 0):  # First, so that the misses overlap.
        prefetch(own.pointers + (ids[anchors[item] * count + item] - own.first))
    if op.kind == OP_ONE_VALUE and not (is_mix or advises or own.part):
        for item in range(count):
            values[item] = _newest(own, ids[anchors[item] * count + item], values[item])
            prefetch(values[item])
        return
    for item in range(count):
        if is_mix:
            source = run.source_of[item]
            own = _revised(run, source, op.places[source].own, op.size)
            twin = _revised(run, source, op.places[source].final, op.size)
        past = op.places[source].final if op.kind != OP_ONE_VALUE else NOWHERE
        for step in range(step_count if own or twin else 0):
            at, slot, field = item * step_count + step, anchors[item] + steps[step], own
            if slot == lasts[item] + 1 and past == FOLLOWER:
                slot = run.anchors[AT_FOLLOWER][item]
            elif slot == lasts[item] + 1 and past != NOWHERE:
                slot, field = slot - 1, twin
            if not (field and values[at]):
                continue
            newest, size = (
                _newest(field, ids[slot * count + item] & (MAX_IDS - 1), values[at]),
                op.size,
            )
            if newest == values[at]:
                continue
            if field.part == SPANNED:
                if (field + 1).part > 0:
                    values[at + count * step_count] = newest + (field + 1).part
                span = cast(Ints, newest)
                newest, size, lengths[at] = newest + span[0], span[1], span[1]
            else:
                newest += field.part
            if advises:
                will_need(newest, size)
            values[at] = newest
            prefetch(newest)


@cfunc
@nogil
@exceptval(check=False)
def _copy_each(values: pointer[Bytes], count: int64, target: Bytes, size: int64) -> void:
    for index in range(count):
        source, to = values[index], target + index * size
        for line in range(0, size - 32 if size < LARGE_BYTES else 0, 64):
            prefetch(to + count * size + line)  # For the next run: a new batch is seldom cached.
        if not source:
            memset(to, 0, size)
        else:
            copy_small(to, source, size)


@cfunc
@nogil
@exceptval(check=False)
def _copy(values: pointer[Bytes], count: int64, target: Bytes, size: int64) -> void:
    """The compiler makes a loop for each size that it can see, in which a copy is no call."""
    if size == 1:
        _copy_each(values, count, target, 1)
    elif size == 4:
        _copy_each(values, count, target, 4)
    elif size == 8:
        _copy_each(values, count, target, 8)
    else:
        _copy_each(values, count, target, size)


@cfunc
@nogil
@exceptval(check=False)
def _write_discounts(run: pointer[Run], target: Bytes, terminates: bint) -> void:
    for item in range(run.count):
        gamma, last = run.sources[run.source_of[item]].gamma, run.anchors[AT_LAST][item]
        discount = gamma
        for _ in range(run.anchors[AT_OWN][item], last):
            discount *= gamma
        if terminates and run.rows[last * run.count + item].flags & TERMINATED:
            discount = 0
        store_float(target + 4 * item, 4, discount)


@cfunc
@nogil
@exceptval(check=False)
def _write_returns(
    run: pointer[Run], op: pointer[Op], values: pointer[Bytes], target: Bytes
) -> void:
    for item in range(run.count):
        total: double = 0
        weight: double = 1
        for index in range(item * op.steps, (item + 1) * op.steps):
            if values[index]:
                total += weight * load_float(values[index], op.size)
            weight *= run.sources[run.source_of[item]].gamma
        store_float(target + op.size * item, op.size, total)


@cfunc
@nogil
@exceptval(check=False)
def _write_row_ids(run: pointer[Run], target: Bytes, size: int64) -> void:
    ids, count, depth = run.ids, run.count, run.depth
    memset(target, 0 if size == 1 else -1, count * depth * size)
    for item in range(count):
        low, stop = run.lows[item], run.anchors[AT_LAST][item] + 1
        if size == 1:
            memset(target + item * depth + low, 1, stop - low)
        else:
            for slot in range(low, stop):
                cast(Ints, target)[item * depth + slot] = ids[slot * count + item]


@cfunc
@nogil
@exceptval(check=False)
def _is_large(op: pointer[Op]) -> bint:
    return op.kind == OP_VALUE and op.size >= LARGE_BYTES


@cfunc
@nogil
@exceptval(check=False)
def _write(
    run: pointer[Run], op: pointer[Op], values: pointer[Bytes], lengths: Ints, target: Bytes
) -> void:
    count = run.count * op.steps
    if op.kind == OP_ROW_ID:
        _write_row_ids(run, target, op.size)
    elif op.kind >= OP_DISCOUNT:
        _write_discounts(run, target, op.kind == OP_DISCOUNT)
    elif op.kind == OP_RETURN:
        _write_returns(run, op, values, target)
    elif op.kind == OP_SPAN:
        spans = cast(Ints, target)
        for index in range(count):
            spans[2 * index], spans[2 * index + 1] = cast(int64, values[index]), lengths[index]
    elif op.kind == OP_REAL:
        for index in range(count):
            target[index] = values[index] != NULL
    else:
        _copy(values, count, target, op.size)


@cfunc
@nogil
@exceptval(check=False)
def _locate_all(run: pointer[Run], plan: pointer[Plan]) -> int64:
    """Find the values of every op. Gives an item that is damaged, or -1."""
    bad, at = -1, 0
    for index in range(plan.count):
        op = cast(pointer[Op], plan.ops + index * plan.words)
        if bad < 0 and op.kind == OP_ONE_VALUE:
            bad = _locate_one(run, op, plan.values + at)
        elif bad < 0 and op.kind <= OP_REAL:
            bad = _locate(run, op, plan.slots + op.slots, plan.values + at, plan.lengths + at)
        at += run.count * op.steps
    if bad < 0:  # Only now, so that values are asked for while the last records arrive.
        bad = _find_wrong_id(run)
    # Backwards, so that a span has the last word on the sizes that follow it.
    for index in range(plan.count - 1 if bad < 0 and plan.has_revisions else -1, -1, -1):
        op = cast(pointer[Op], plan.ops + index * plan.words)
        at -= run.count * op.steps
        if op.kind <= OP_ONE_VALUE and op.kind != OP_REAL:
            _redirect(run, op, plan.slots + op.slots, plan.values + at, plan.lengths + at)
    return bad


@cfunc
@nogil
@exceptval(check=False)
def _write_all(run: pointer[Run], plan: pointer[Plan], first: int64, batch: Bytes) -> void:
    """Fill in the items of a run, which starts at item `first` of the batch."""
    at, has_large = run.count * plan.steps, False
    # Backwards, which gives the heap values, whose ops tend to come first, longest to arrive.
    for index in range(plan.count - 1, -1, -1):
        op = cast(pointer[Op], plan.ops + index * plan.words)
        at -= run.count * op.steps
        has_large |= _is_large(op)
        if not _is_large(op):
            _write(
                run, op, plan.values + at, plan.lengths + at, batch + op.start + first * op.stride
            )
    # Item by item, so that the frames that `obs` and `next_obs` share are read from the cache.
    for item in range(run.count if has_large else 0):
        at = 0
        for index in range(plan.count):
            op = cast(pointer[Op], plan.ops + index * plan.words)
            if _is_large(op):
                target = batch + op.start + (first + item) * op.stride
                _copy(plan.values + at + item * op.steps, op.steps, target, op.size)
            at += run.count * op.steps


@cfunc
@nogil
@exceptval(check=False)
def _lay_out(run: pointer[Run], plan: pointer[Plan], memory: Ints) -> void:
    """Share out the scratch memory among a run's arrays."""
    count, rows = run.count, run.count * run.depth
    run.ids, run.extents, run.rows = memory, memory + rows, cast(pointer[Row], memory + 2 * rows)
    memory += 3 * rows
    for anchor in range(3):
        run.anchors[anchor] = memory + anchor * count
    run.lows, run.source_of = memory + 3 * count, memory + 4 * count
    plan.values = cast(pointer[Bytes], memory + 5 * count)
    plan.lengths = memory + (5 + plan.steps) * count


@cfunc
@nogil
@exceptval(check=False)
def _gather(run: Run, plan: Plan, call: pointer[Call], stop: int64) -> Cloned:
    """Run by run. The structs are copies, which the compiler knows that no store can change."""
    while call.done < stop:
        first, run.count = call.done, min(call.run_items, stop - call.done)
        _lay_out(address(run), address(plan), call.scratch)
        call.gone = _start(address(run), call.ids + first, call.own)
        if call.gone >= 0:
            return
        if call.found:
            _place_found(address(run), call.found + first, call.count)
        else:
            _walk_back(address(run), call.ids + first)
        if call.lists:
            memcpy(call.batch, run.ids, 8 * run.depth * run.count)
            return
        call.damaged = _locate_all(address(run), address(plan))
        if call.damaged >= 0 or not call.reads:
            return
        _write_all(address(run), address(plan), first, call.batch)
        call.done += run.count


def allocate_plain(size: int) -> Array:
    """That many uninitialised bytes, in half the time of `np.empty`."""
    count: npy_intp = size
    memory: Array = PyArray_EMPTY(1, address(count), NPY_UINT8, 0)
    return memory


@cfunc
def _array_in(memory: Array, shape: Array, dtype: Dtype, start: int64) -> Any:
    """`np.ndarray(shape, dtype, memory, start)`, without the cost of parsing its arguments."""
    axes, data = cast(pointer[npy_intp], ints(shape)), bytes_of(memory) + start
    number, size = dtype.type_num, dtype.itemsize
    array: ndarray = PyArray_New(
        ndarray, len(shape), axes, number, NULL, data, size, NPY_ARRAY_CARRAY, None
    )
    set_array_base(array, memory)
    return array if array.descr is dtype else array.view(dtype)  # A number omits a struct's fields.


def made(values: dict[str, Any], arrays: Any, convert: Any, reading: Any) -> dict[str, Any]:
    """Each `Value` of a read plan, from the ops' arrays."""
    result = values.copy()  # Which is quicker than growing a new one.
    for name, value in values.items():
        result[name] = convert(arrays[value]) if type(value) is int else value(arrays, reading)
    return result


def have_tables(row_ranges: Any, tables: list[Any]) -> bint:
    """Whether the stores' `RowRange`s have the tables to which these are weak references."""
    for source in range(len(tables)):  # noqa: SIM110
        if row_ranges[source].table is not tables[source]():
            return False
    return True


@final
@cclass
class Gatherer:
    """Runs one view's ops. Each call takes the stores' `RowRange`s, which keep their rows mapped.

    `found` has the id of each slot of each item, as `lookup.fill_slots` gives them. It is empty if
    no slot lies after an item's own row, since links then lead to the others.

    Args:
        offsets: Those of the slots that every batch reads.
        layout: Gives the `Layout` for a number of items, and of slots after those.
        gammas: Each store's discount factor.
        revised: Gives the `Revised` records, or `None`, for a store's index and `ExtentTable`.
        cold_reads: The `ColdReadDetector` to read under.
    """

    _own: int64
    _depth: int64
    _layout: Any
    _gammas: Array
    _revised: Any
    _cold_reads: Any
    _joined: tuple[Any, ...]  # Replaced whole, since other threads may be reading with it.

    def __init__(
        self, offsets: Array, layout: Any, gammas: Array, revised: Any, cold_reads: Any
    ) -> None:
        self._own, self._depth = offsets.searchsorted(0), len(offsets)
        self._layout, self._gammas, self._revised = layout, gammas, revised
        self._cold_reads = cold_reads
        self._joined = None, [None] * len(gammas), [None] * len(gammas)

    @cfunc
    def _join(self, row_ranges: Any) -> tuple[Any, ...]:
        """The stores' tables end to end, each store's own, and each store's revisions."""
        joined = self._joined
        known: list[Any] = joined[1]
        for source in range(len(known)):
            if row_ranges[source].table.array is not known[source]:
                break
        else:
            return joined
        arrays, revised = [row_range.table.array for row_range in row_ranges], joined[2].copy()
        table = np.concatenate(arrays, axis=1)
        first_ids = ints(table)
        for source in range(len(known)):
            if arrays[source] is not known[source]:
                revised[source] = self._revised(source, row_ranges[source].table)
            for extent in range(length(arrays[source], 1)):
                first_ids[extent] += cast(int64, source) << SOURCE_SHIFT
            first_ids += length(arrays[source], 1)
        self._joined = joined = table, arrays, revised
        return joined

    @cfunc
    def _layout_of(self, ids: Array, found: Array) -> Any:
        return self._layout(len(ids), max(len(found) - 3 - self._depth, 0))

    def locate(self, row_ranges: Any, indexes: Array, ids: Array) -> Array:
        """`lookup.locate` for ids that are in the stores, whose `indexes` are up to date."""
        table, start = self._join(row_ranges)[0], self._cold_reads.start()
        places: Array = lookup.locate(table, indexes, ids, self._cold_reads.cold)
        self._cold_reads.stop(start)
        episodes = ints(places)
        for item in range(length(places, 1)):
            if not episodes[item]:
                raise DamagedRowError(ids[item])
        return places

    def read(
        self, row_ranges: Any, ids: Array, found: Array, allocate: Callable[[int], Array]
    ) -> Sequence[Array]:
        """Each op's array for these items. Threads share the items of a large batch."""
        layout = self._layout_of(ids, found)
        size = layout.size
        memory = allocate(size)
        if size < 2 * SHARE_BYTES:
            self._run(_READ, layout, row_ranges, ids, found, memory, slice(0, len(ids)))
        else:
            call = partial(self._run, _READ, layout, row_ranges, ids, found, memory)
            in_runs(call, len(ids), size)
        return [_array_in(memory, shape, dtype, start) for shape, dtype, start in layout.arrays]

    def advise(self, row_ranges: Any, ids: Array, found: Array) -> None:
        """Have the system start reading the values of these items from disk."""
        layout = self._layout_of(ids, found)
        self._run(_ADVISE, layout, row_ranges, ids, found, new_ints(0), slice(0, len(ids)))

    def rows_read(self, row_ranges: Any, ids: Array, found: Array) -> Array:
        """The ids of the rows that these items read, flat and with repeats."""
        if len(found):
            return found[:LAST].reshape(-1)
        rows, layout = new_ints(self._depth * len(ids)), self._layout_of(ids, found)
        self._run(_LIST_ROWS, layout, row_ranges, ids, found, rows, slice(0, len(ids)))
        return rows

    @ccall
    def _run(
        self,
        task: int,
        layout: Any,
        row_ranges: Any,
        ids: Array,
        found: Array,
        out: Array,
        items: slice,
    ) -> None:
        """Do the task for some of a batch's items."""
        table, _, revised = self._join(row_ranges)
        ids, ops, run, plan, call = (
            as_ints(ids),
            layout.ops,
            declare(Run),
            declare(Plan),
            declare(Call),
        )
        stop: int64 = items.stop
        call.ids, call.count, call.batch = ints(ids), length(ids, 0), bytes_of(out)
        call.found = ints(found) if len(found) else cast(Ints, NULL)
        call.reads, call.lists = task == _READ, task == _LIST_ROWS
        call.own, call.done, call.gone, call.damaged = self._own, items.start, -1, -1
        run.table, run.cold, run.source_count = table_of(table), self._cold_reads.cold, len(revised)
        run.depth = len(found) - 3 if call.found else self._own + 1
        plan.ops, plan.count, plan.words = ints(ops), len(ops), length(ops, 1)
        plan.slots, plan.steps, plan.has_revisions = ints(layout.slots), 0, False
        for index in range(plan.count):
            plan.steps += cast(pointer[Op], plan.ops + index * plan.words).steps
        call.run_items = stop - call.done
        if call.reads and not run.cold:
            call.run_items = min(max(512 // run.depth, 8), 64, call.run_items)
        words: int64 = call.run_items * (3 * run.depth + 5 + 2 * plan.steps)
        scratch = new_ints(words + 4 * run.source_count)
        call.scratch, run.sources = ints(scratch), cast(pointer[Source], ints(scratch) + words)
        for index in range(run.source_count):
            source, row_range = run.sources + index, row_ranges[index]
            source.first = cast(int64, row_range.first) + (index << SOURCE_SHIFT)
            source.end = cast(int64, row_range.end) + (index << SOURCE_SHIFT)
            source.gamma, source.revised = floats(self._gammas)[index], NULL
            if revised[index] is not None:
                source.revised = cast(pointer[Revised], ints(revised[index]))
                plan.has_revisions = True
        start = self._cold_reads.start()
        with nogil:
            _gather(run, plan, address(call), stop)
        self._cold_reads.stop(start)
        if call.gone >= 0:
            raise KeyError(f"id {ids[call.done + call.gone]} is not an item of this view")
        if call.damaged >= 0:
            raise DamagedRowError(ids[call.done + call.damaged])
