"""Makes records of staged rows, links them to their episodes, and stores repeated values once."""

from typing import Any

import numpy as np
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
    inline,
    nogil,
    pointer,
    sizeof,
    void,
)
from cython.cimports.diskreplay._native.memory import (
    Bytes,
    Ints,
    bytes_of,
    copy_small,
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
    extent_near,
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
BLOCK_BYTES = declare(int64, 4096)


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
    _near: int64
    _drafts: Bytes
    _values: pointer[Value]  # Those of the drafts.
    _most_drafts: int64
    _first_draft: int64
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

    def __init__(self, layout: Any) -> None:
        placing, sharing, watched = layout.placing, layout.sharing, layout.watching
        drafts = np.zeros((1 + BLOCK_BYTES // layout.size, layout.size), np.uint8)
        values = np.zeros((len(drafts), len(sharing), sizeof(Value)), np.uint8)
        self._arrays = drafts, values, placing, sharing, watched
        self._values, self._compares = cast(pointer[Value], bytes_of(values)), layout.compares
        self._drafts, self._most_drafts, self._size = bytes_of(drafts), len(drafts), layout.size
        self._inline, self._inline_count = cast(pointer[Inline], ints(placing)), len(placing)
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
        """Draft a block of rows, then store it: to hash bytes just written stalls the CPU."""
        goes_on: bint = True
        while start < count and goes_on:
            first, stop = start, min(start + self._most_drafts, count)
            self._first_draft, heap_stop = self.end, self.heap_used + BLOCK_BYTES
            while start < stop and self.heap_used < heap_stop and goes_on:
                draft = self._draft_of(self.end)
                values = self._values + (start - first) * self._columns
                self._take(columns, start, draft, values)
                goes_on = self._place(draft, values)
                start += goes_on
            if mark and start == count:
                self._draft_of(self.end - 1).flags |= END_OF_CALL
            for index in range(start - first):
                self._store(self._first_draft + index, self._values + index * self._columns)
        return start

    @cfunc
    @inline
    @nogil
    @exceptval(check=False)
    def _draft_of(self, id: int64) -> Row:
        return cast(Row, self._drafts + (id - self._first_draft) * self._size)

    @cfunc
    @inline
    @nogil
    @exceptval(check=False)
    def _take(
        self, columns: pointer[Bytes], row: int64, draft: Row, values: pointer[Value]
    ) -> void:
        """After the inline `columns` come the heap values, and each heap column's run if any."""
        for column in range(self._inline_count):
            offset, size = self._inline[column].offset, self._inline[column].size
            copy_small(cast(Bytes, draft) + offset, columns[column] + row * size, size)
        spans = cast(pointer[Span], columns[self._inline_count]) + row * self._columns
        runs = cast(pointer[Span], columns + self._inline_count + 1)
        for column in range(self._columns):
            run = runs[column]
            span = (
                Span(run.address + row * run.length, run.length) if run.address else spans[column]
            )
            values[column].address, values[column].length = span.address, span.length

    @cfunc
    @inline
    @nogil
    @exceptval(check=False)
    def _tail_of(self, draft: Row) -> pointer[Tail]:
        return cast(pointer[Tail], self._tails + (2 + self._columns) * draft.stream)

    @cfunc
    @inline
    @nogil
    @exceptval(check=False)
    def _place(self, draft: Row, values: pointer[Value]) -> bint:
        """Give a draft its id and its links, and copy its new values to the heap, if it fits."""
        tail = self._tail_of(draft)
        obs, needed, self.needed = self._compare(draft, values, tail.end - 1), 0, 0
        for column in range(self._columns):
            self.needed += values[column].length
            needed += values[column].length if values[column].offset == NEW else 0
        fits: bint = self.slot < self._slots and self.heap_used + needed <= self._heap_room
        self.is_at_reset = fits and not self._link(draft, tail, obs)
        if self.is_at_reset or not fits:
            return False
        for column in range(self._columns):
            value, reference = values + column, references(draft) + column
            reference.offset, reference.length = value.offset, value.length
            if value.offset == TWIN:
                reference.offset = references(draft)[self._sharing[column].twin].offset
            elif value.offset == NEW:
                reference.offset = self.heap_used
                memcpy(self._heap + self.heap_used, value.address, value.length)
                self.heap_used += value.length
        draft.generation, draft.id = self.generation, self.end
        for line in range(0, self._size, 64):  # Or storing the record would wait for it.
            prefetch(self._records + self.slot * self._size + line)
        self.end += 1
        self.slot += 1
        self.oldest = max(self.oldest, self.end - self.capacity)
        tail.end, tail.is_open = self.end, not draft.flags & ENDED
        return True

    @cfunc
    @inline
    @nogil
    @exceptval(check=False)
    def _compare(self, draft: Row, values: pointer[Value], last: int64) -> int64:
        """Note where each heap value already is, if anywhere. Returns how `obs` compares."""
        table, before, obs = address(self._table), cast(Row, NULL), cast(int64, UNKNOWN)
        extent = table.count - 1
        if last >= max(self._first_draft, self.oldest):
            before = self._draft_of(last)
        elif last >= self.oldest:
            extent = self._near = extent_near(table, min(self._near, extent), last)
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
            watched, own = self._watched[column], cast(Bytes, draft)
            same = equal(own + watched.own, cast(Bytes, before) + watched.before, watched.size)
            obs = SAME if same and obs != OTHER else OTHER
        return obs

    @cfunc
    @inline
    @nogil
    @exceptval(check=False)
    def _link(self, draft: Row, tail: pointer[Tail], obs: int64) -> bint:
        """Have the draft go on with its stream's episode, or start one; or stop at a reset."""
        flags: uint8 = draft.flags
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
        draft.flags, draft.back = flags & ~LINKED, back
        draft.episodes, draft.reach = self.episodes, self.reach
        return True

    @cfunc
    @inline
    @nogil
    @exceptval(check=False)
    def _store(self, id: int64, values: pointer[Value]) -> void:
        """Checksum a draft, and copy it into the chunk."""
        draft = self._draft_of(id)
        tail, check = self._tail_of(draft), of_record(draft, self._size)
        for column in range(self._columns):
            value, sharing = values + column, self._sharing[column]
            stored = self._heap + references(draft)[column].offset
            # Values tend to lie end to end, so the next block's arrive while this one is hashed.
            for line in range(0, value.length if value.length < BLOCK_BYTES else 0, 64):
                prefetch(value.address + BLOCK_BYTES + line)
                prefetch(stored + BLOCK_BYTES + line)
            if value.offset == TWIN:
                value.digest = values[sharing.twin].digest
            else:
                value.digest = 0 if value.offset == NEW else tail.digests[sharing.before]
            if not value.digest:  # Of the copy: another thread may be changing the caller's array.
                value.digest = xxh64(stored, value.length)
        for column in range(self._columns):
            tail.digests[column] = values[column].digest
            check = with_value(check, column, values[column].digest)
        record = self._records + (self.slot - (self.end - id)) * self._size
        row = cast(Row, record)
        row.check = check
        copy_small(record + 12, cast(Bytes, draft) + 12, self._size - 12)
        # Last: to a live reader, the row is there once it bears the generation.
        publish(record + 8, self.generation)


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
