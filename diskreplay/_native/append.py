"""Makes records of staged rows, links them to their episodes, and stores repeated values once."""

from typing import Any

from cython import (
    NULL,
    address,
    bint,
    cast,
    cclass,
    cfunc,
    declare,
    exceptval,
    final,
    nogil,
    pointer,
    void,
)
from cython.cimports.diskreplay._native.memory import (
    Bytes,
    Ints,
    bytes_of,
    equal,
    int64,
    ints,
    length,
    prefetch,
    publish,
    uint8,
)
from cython.cimports.diskreplay._native.rows import (
    END_OF_CALL,
    ENDED,
    FIRST,
    INTERRUPTS,
    LINKED,
    LOW_BITS,
    PARTIAL,
    Row,
    Span,
    Table,
    find_extent,
    lies_within,
    references,
    row_in,
    table_of,
)
from cython.cimports.diskreplay._native.structs import (
    IS_PAUSED,
    NEW,
    OTHER,
    SAME,
    TWIN,
    UNKNOWN,
    Inline,
    Sharing,
    Tail,
    Value,
    Watched,
)
from cython.cimports.diskreplay._native.xxh64 import of_record, with_value, xxh64
from cython.cimports.libc.string import memcpy
from cython.cimports.numpy import import_array

from diskreplay.common.types import Array

import_array()

LAST_END, IS_OPEN, DIGESTS = range(3)
"""The columns of `streams`. From the last on, they keep the digests of a row's heap values."""
PAUSED = IS_PAUSED
"""In place of True, for an open episode that is one of `Contents.paused`."""


@final
@cclass
class RowWriter:
    """The place where the next row goes, which `write` moves on."""

    oldest = declare(int64, visibility="public")
    end = declare(int64, visibility="public")
    capacity = declare(int64, visibility="public")
    generation = declare(int64, visibility="public")
    episodes = declare(int64, visibility="public")
    reach = declare(int64, visibility="public")
    slot = declare(int64, visibility="public")
    heap_used = declare(int64, visibility="public")
    needed = declare(int64, visibility="readonly")  # The heap bytes of a row that did not fit.
    resets = declare(int64, visibility="public")  # How many more it passes before it stops at one.
    is_at_reset = declare(bint, visibility="readonly")

    _records: Bytes
    _slots: int64
    _heap: Bytes
    _heap_room: int64
    _table: Table
    _tails: Ints
    _draft: Row
    _size: int64
    _inline: pointer[Inline]
    _inline_count: int64
    _sharing: pointer[Sharing]
    _columns: int64
    _watched: pointer[Watched]
    _watched_count: int64
    _compares: bint
    _arrays: object
    _extents: object
    _streams: object

    def __init__(self, layout: Any, draft: Array) -> None:
        """Each record of the `Layout` is put together in `draft`."""
        inline, sharing, watched = layout.placing, layout.sharing, layout.watching
        self._arrays, self._compares = (draft, inline, sharing, watched), layout.compares
        self._draft, self._size = cast(Row, bytes_of(draft)), len(draft)
        self._inline, self._inline_count = cast(pointer[Inline], ints(inline)), len(inline)
        self._sharing, self._columns = cast(pointer[Sharing], ints(sharing)), len(sharing)
        self._watched, self._watched_count = cast(pointer[Watched], ints(watched)), len(watched)

    def use_table(self, extents: Array) -> None:
        self._table, self._extents = table_of(extents), extents

    def use_streams(self, streams: Array) -> None:
        """It needs a row for each stream that is written to."""
        self._tails, self._streams = ints(streams), streams

    def use_chunk(self, records: int64, slots: int64, heap: int64, heap_room: int64) -> None:
        """The addresses of a writable map. Until it has one, no row fits."""
        self._records, self._slots = cast(Bytes, records), slots
        self._heap, self._heap_room = cast(Bytes, heap), heap_room

    def write(self, staged: int64, start: int64, count: int64, mark: bint) -> int64:
        """Write the rows at `Staging.at` from `start` on, up to one that it must stop at.

        Returns that row, or `count`. With `mark`, the last one ends a call.
        """
        if count == 1:  # Getting the GIL back from a busy thread would take milliseconds.
            return self._write(cast(pointer[Bytes], staged), start, count, mark)
        with nogil:
            start = self._write(cast(pointer[Bytes], staged), start, count, mark)
        return start

    @cfunc
    @nogil
    @exceptval(check=False)
    def _write(self, columns: pointer[Bytes], start: int64, count: int64, mark: bint) -> int64:
        """After the inline `columns` come the heap values, and each heap column's run if any."""
        staged = cast(pointer[Value], columns[self._inline_count])
        runs = cast(pointer[Span], columns + self._inline_count + 1)
        for index in range(start, count):
            for column in range(self._inline_count):
                offset, size = self._inline[column].offset, self._inline[column].size
                memcpy(cast(Bytes, self._draft) + offset, columns[column] + index * size, size)
            values = staged + index * self._columns
            for column in range(self._columns):
                if runs[column].address:
                    values[column].address = runs[column].address + index * runs[column].length
                    values[column].length = runs[column].length
            if not self._append(values, mark and index == count - 1):
                return index
        return count

    @cfunc
    @nogil
    @exceptval(check=False)
    def _append(self, values: pointer[Value], mark: bint) -> bint:
        """Store the draft with its heap values, if they fit."""
        draft = self._draft
        tail = cast(pointer[Tail], self._tails + (2 + self._columns) * draft.stream)
        obs, needed, self.needed = self._compare(values, tail.end - 1), 0, 0
        for column in range(self._columns):
            self.needed += values[column].length
            needed += values[column].length if values[column].offset == NEW else 0
        fits: bint = self.slot < self._slots and self.heap_used + needed <= self._heap_room
        self.is_at_reset = fits and not self._link(tail, obs)
        if self.is_at_reset or not fits:
            return False
        self._store_values(values, tail)
        draft.generation, draft.id = self.generation, self.end
        draft.flags |= END_OF_CALL if mark else 0
        check = of_record(draft, self._size)
        for column in range(self._columns):
            tail.digests[column] = values[column].digest
            check = with_value(check, column, values[column].digest)

        record = self._records + self.slot * self._size
        for line in range(0, self._size, 64):  # Or writing the next record would wait for it.
            prefetch(record + 2 * self._size + line)
        row = cast(Row, record)
        row.check = check
        memcpy(record + 12, cast(Bytes, draft) + 12, self._size - 12)
        # Last: to a live reader, the row is there once it bears the generation.
        publish(record + 8, self.generation)

        self.end += 1
        self.slot += 1
        self.oldest = max(self.oldest, self.end - self.capacity)
        tail.end, tail.is_open = self.end, not draft.flags & ENDED
        return True

    @cfunc
    @nogil
    @exceptval(check=False)
    def _compare(self, values: pointer[Value], last: int64) -> int64:
        """Note where each heap value already is, if anywhere. Returns how `obs` compares."""
        table, before, extent, obs = address(self._table), cast(Row, NULL), 0, cast(int64, UNKNOWN)
        if last >= self.oldest:
            extent = find_extent(table, last)
            before = row_in(table, extent, last)
        for column in range(self._columns):
            value, sharing = values + column, self._sharing[column]
            value.offset = NEW
            if before:
                reference, heap = references(before)[sharing.before], table.heaps[extent]
                same: bint = (
                    reference.length == value.length
                    and lies_within(reference, table.heap_sizes[extent])
                    and equal(value.address, heap + reference.offset, value.length)
                )
                if same and heap == table.heaps[table.count - 1]:  # None leaves its chunk.
                    value.offset = reference.offset
                if sharing.watched and obs != OTHER:
                    obs = SAME if same else OTHER
            if value.offset == NEW and sharing.twin >= 0:
                twin = values + sharing.twin
                if twin.length == value.length and equal(value.address, twin.address, value.length):
                    value.offset = TWIN
        for column in range(self._watched_count if before else 0):
            watched, own = self._watched[column], cast(Bytes, self._draft)
            same = equal(own + watched.own, cast(Bytes, before) + watched.before, watched.size)
            obs = SAME if same and obs != OTHER else OTHER
        return obs

    @cfunc
    @nogil
    @exceptval(check=False)
    def _link(self, tail: pointer[Tail], obs: int64) -> bint:
        """Have the draft go on with its stream's episode, or start one; or stop at a reset."""
        flags: uint8 = self._draft.flags
        back = self.end + 1 - tail.end
        if not tail.is_open or back > LOW_BITS or flags & (FIRST | INTERRUPTS) == FIRST:
            flags, back = flags & ~INTERRUPTS | FIRST, 0
        elif obs != SAME and not flags & (FIRST | LINKED):
            if tail.is_open == IS_PAUSED:
                flags |= FIRST | INTERRUPTS
            elif obs == OTHER:
                if not self.resets:
                    return False
                flags |= FIRST
                self.resets -= 1
            elif self._compares:  # The row before is evicted: this may or may not be a start.
                flags |= FIRST | PARTIAL
        self.episodes += flags & FIRST
        while back >> self.reach:
            self.reach += 1
        draft = self._draft
        draft.flags, draft.back = flags & ~LINKED, back
        draft.episodes, draft.reach = self.episodes, self.reach
        return True

    @cfunc
    @nogil
    @exceptval(check=False)
    def _store_values(self, values: pointer[Value], tail: pointer[Tail]) -> void:
        """Write the new values, and give the draft its references."""
        for column in range(self._columns):
            value, sharing = values + column, self._sharing[column]
            if value.offset == TWIN:
                value.offset = values[sharing.twin].offset
                value.digest = values[sharing.twin].digest
            elif value.offset == NEW:
                value.offset, value.digest = self.heap_used, 0
                memcpy(self._heap + value.offset, value.address, value.length)
                self.heap_used += value.length
            else:
                value.digest = tail.digests[sharing.before]
            if not value.digest:  # Of the copy: another thread may be changing the caller's array.
                value.digest = xxh64(self._heap + value.offset, value.length)
            reference = references(self._draft) + column
            reference.offset, reference.length = value.offset, value.length


@cfunc
@exceptval(check=False)
def _put_digits(number: int64, last: Bytes) -> void:
    last[0] = 48 + number % 10
    if number >= 10:
        _put_digits(number // 10, last - 1)


def list_open(streams: Array, index: Array, cells: Array, blank: bytes, listed: int64) -> int64:
    """Bring the `listed` cells of text, one for each open episode, up to date with `streams`.

    `index` has each stream's `LAST_END` as its cell shows it, or 0; each stream's cell; and each
    cell's stream. Returns how many cells there are now.
    """
    count, words, tails = length(streams, 0), length(streams, 1), ints(streams)
    shown, text, width = ints(index), bytes_of(cells), len(blank)
    places, owners = shown + count, shown + 2 * count
    comma: int64 = blank.index(b",")
    for stream in range(count):
        tail = cast(pointer[Tail], tails + stream * words)
        end = tail.end if tail.is_open else 0
        if end == shown[stream]:
            continue
        if not shown[stream]:
            memcpy(text + listed * width, cast(Bytes, blank), width)
            _put_digits(stream, text + listed * width + comma - 1)
            places[stream], owners[listed] = listed, stream
            listed += 1
        place, shown[stream] = places[stream], end
        if end:  # Ids only rise, so these digits cover the old.
            _put_digits(end - 1, text + (place + 1) * width - 3)
            continue
        listed -= 1
        if place < listed:  # The last cell fills the gap, so that no other moves.
            memcpy(text + place * width, text + listed * width, width)
            owners[place], places[owners[listed]] = owners[listed], place
    return listed
