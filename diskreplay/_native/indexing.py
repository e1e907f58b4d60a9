"""Keeps the episode index up to date as rows come and go.

A list that is full moves to the pool's free end. When that runs out, all move to a new pool.
"""

from typing import Any

import numpy as np
from cython import NULL, address, bint, cast, cclass, cfunc, exceptval, nogil, pointer, sizeof, void
from cython.cimports.diskreplay._native.episodes import (
    AN_ENDING,
    BY_CUT,
    BY_RESET,
    BY_TERMINATION,
    BY_TRUNCATION,
    ITS_END,
    ITS_START,
    STILL_OPEN,
    Counts,
    Episode,
    Index,
    Stream,
    episodes_of,
    id_at,
    places_of,
    search,
    step_at,
    tag_of,
)
from cython.cimports.diskreplay._native.memory import (
    Bytes,
    bytes_of,
    int32,
    int64,
    ints,
    length,
    new_ints,
    prefetch,
    uint32,
)
from cython.cimports.diskreplay._native.rows import (
    ENDED,
    FIRST,
    INTERRUPTS,
    LOW_BITS,
    MAX_IDS,
    MAX_STREAMS,
    PARTIAL,
    TERMINATED,
    Row,
    Table,
    extent_near,
    row_in,
    table_of,
)
from cython.cimports.diskreplay._native.structs import (
    ADDED,
    IS_DAMAGED,
    IS_TOO_WIDE,
    NEEDS_POOL,
    NEEDS_STREAM,
)
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.numpy import import_array

from diskreplay.common.types import Array

import_array()

DAMAGED, TOO_WIDE = IS_DAMAGED, IS_TOO_WIDE
_POOL_GROWTH, _POOL_BYTES = 1.75, 1 << 12
"""With lists that grow by half, this keeps an id within 10.5 bytes."""


@cfunc
@nogil
@exceptval(check=False)
def _allocate(index: pointer[Index], size: int64) -> Bytes:
    """That many bytes of the pool, or NULL."""
    index.needed = (size + 7) & -8
    if index.limit - index.free < index.needed:
        return NULL
    index.free += index.needed
    return index.free - index.needed


@cfunc
@nogil
@exceptval(check=False)
def _evict(index: pointer[Index], stream: pointer[Stream]) -> void:
    stream.stamp, stream.head = index.stamp, MAX_IDS
    while stream.start < stream.stop and stream.start.last < index.first:
        stream.start += 1
        index.count -= 1
    if stream.start < stream.stop:
        oldest = stream.start
        if oldest.head < index.first:
            gone = step_at(oldest, index.first - 1) + 1
            oldest.head = id_at(oldest, gone)
            oldest.ids += gone if oldest.ids else 0
            oldest.length -= gone
            oldest.whole, oldest.total, oldest.summed = False, 0, 0
        stream.head = oldest.head


@cfunc
@nogil
@exceptval(check=False)
def _extend(index: pointer[Index], episode: pointer[Episode], id: int64) -> int64:
    gap = id - episode.last
    if not episode.ids and (episode.length == 1 or gap == episode.stride):
        episode.stride = gap
    elif id - episode.head > LOW_BITS:
        return IS_TOO_WIDE
    else:
        if not episode.room:
            room = (episode.length >> 1) + 4
            ids = cast(pointer[uint32], _allocate(index, 4 * (episode.length + room)))
            if not ids:
                return NEEDS_POOL
            if episode.ids:
                memcpy(ids, episode.ids, 4 * episode.length)
            else:
                for step in range(episode.length):
                    ids[step] = id_at(episode, step)
            episode.ids, episode.room = ids, room
        episode.ids[episode.length] = id
        episode.room -= 1
    episode.last = id
    episode.lacks &= ITS_START
    episode.length += 1
    return ADDED


@cfunc
@nogil
@exceptval(check=False)
def _start(index: pointer[Index], stream: pointer[Stream], row: Row, id: int64) -> int64:
    count = stream.stop - stream.start
    if stream.stop == stream.limit:
        room = count + count // 2 + 1
        start = cast(pointer[Episode], _allocate(index, room * sizeof(Episode)))
        if not start:
            return NEEDS_POOL
        if count:
            memcpy(start, stream.start, count * sizeof(Episode))
        stream.start, stream.stop, stream.limit = start, start + count, start + room
    before, new = stream.stop - 1, stream.stop
    if not count:
        stream.head = id
    elif before.ending >= BY_CUT:
        before.ending = BY_RESET if row.back else BY_CUT
        before.lacks |= AN_ENDING if row.flags & INTERRUPTS else 0
    memset(new, 0, sizeof(Episode))
    new.head, new.last, new.length, new.stride = id, id, 1, 1
    new.number, new.stream, new.whole = row.episodes, row.stream, row.flags & FIRST
    new.origin = id if new.whole else id - row.back
    stream.stop += 1
    index.count += 1
    index.headless += not new.whole
    return ADDED


@cfunc
@nogil
@exceptval(check=False)
def _add(index: pointer[Index], row: Row, id: int64) -> int64:
    number: int64 = row.stream
    if row.id != id & LOW_BITS or number >= MAX_STREAMS:
        return IS_DAMAGED
    if number >= index.width:
        index.needed = number
        return NEEDS_STREAM
    stream, before, flags = index.streams + number, id - row.back, row.flags
    is_empty: bint = stream.start == stream.stop
    if flags & FIRST or (is_empty and before < index.first):
        status = _start(index, stream, row, id)
    elif not is_empty and stream.stop[-1].last == before:
        status = _extend(index, stream.stop - 1, id)
    else:
        return IS_DAMAGED
    if status == ADDED:
        episode = stream.stop - 1
        by_flags = BY_TERMINATION if flags & TERMINATED else BY_TRUNCATION
        episode.ending = by_flags if flags & ENDED else STILL_OPEN
        if flags & PARTIAL:
            episode.lacks |= ITS_END | (ITS_START if flags & FIRST else 0)
        if not stream.stamp:
            index.numbers[index.used] = number
            index.used += 1
        stream.stamp = index.stamp
    return status


@cfunc
@nogil
@exceptval(check=False)
def _stream_of(index: pointer[Index], record: Bytes) -> pointer[Stream]:
    number: int64 = cast(Row, record).stream
    return index.streams + (number if number < index.width else 0)


@cfunc
@nogil
@exceptval(check=False)
def _prefetch_ahead(index: pointer[Index], record: Bytes, step: int64) -> void:
    """Each row leads to a stream, that to an episode, and that to a list: ask for each in time."""
    prefetch(record + 4 * step + 12)
    stream = _stream_of(index, record + 3 * step)
    prefetch(stream)
    prefetch(address(stream.noted))
    stream = _stream_of(index, record + 2 * step)
    prefetch(stream.stop - 1)
    prefetch(cast(Bytes, stream.stop) - 1)
    stream = _stream_of(index, record + step)
    if stream.start < stream.stop:
        prefetch(stream.stop[-1].ids + stream.stop[-1].length)


@cfunc
@nogil
@exceptval(check=False)
def _advance(index: pointer[Index], table: pointer[Table], first: int64, end: int64) -> int64:
    """Unless it gives ADDED, it can go on later."""
    index.stamp += 1
    if first > index.first:
        index.first, index.end = first, max(index.end, first)
        for place in range(index.used - 1, -1, -1):
            stream = index.streams + index.numbers[place]
            if stream.head < first:
                _evict(index, stream)
            if stream.start == stream.stop:  # Or streams that come and go would slow every call.
                memset(stream, 0, sizeof(Stream))
                index.used -= 1
                index.numbers[place] = index.numbers[index.used]
    extent = 0
    while index.end < end:
        extent = extent_near(table, extent, index.end)
        stop = min(end, table.first_ids[extent + 1]) if extent + 1 < table.count else end
        for id in range(index.end, stop):
            row = row_in(table, extent, id)
            if index.used > 256 and id + 3 * 8 < stop:
                _prefetch_ahead(index, cast(Bytes, row), 8 * table.record_sizes[extent])
            status = _add(index, row, id)
            if status != ADDED:
                return status
            index.end = id + 1
    return ADDED


@cfunc
@nogil
@exceptval(check=False)
def _compact(index: pointer[Index], pool: Bytes) -> int64:
    """Move every list to `pool`, end to end, and return their bytes. NULL only measures them."""
    used = 0
    for place in range(index.used):
        stream = index.streams + index.numbers[place]
        count, room = stream.stop - stream.start, stream.limit - stream.start
        for at in range(count):
            episode = stream.start + at
            if episode.ids:
                episode.room = episode.room if at == count - 1 else 0
                if pool:
                    episode.ids = cast(
                        pointer[uint32], memcpy(pool + used, episode.ids, 4 * episode.length)
                    )
                used += 4 * (episode.length + episode.room)
        used = (used + 7) & -8
        if pool:
            start = cast(
                pointer[Episode], memcpy(pool + used, stream.start, count * sizeof(Episode))
            )
            stream.start, stream.stop, stream.limit = start, start + count, start + room
        used += room * cast(int64, sizeof(Episode))
    return used


def count_rows(
    headers: Array, start: int64, first: int64, counts: Array, places: Array, in_stream: bint
) -> int64:
    """The loop of `Counter.count`. It stops at a row whose stream `counts` lacks, or gives -1."""
    own: pointer[Counts]
    guess: int64
    records: int64 = headers.ctypes.data
    size: int64 = headers.strides[0]
    listed, streams = cast(pointer[Counts], bytes_of(counts)), length(counts, 0)
    out, rows = ints(places), length(places, 0)
    with nogil:
        while start < rows and streams:
            row = cast(Row, records + start * size)
            prefetch(cast(Bytes, row) + 16 * size)
            guess = min(cast(int64, row.stream), streams - 1)
            own = listed + guess
            if own.stream != row.stream:
                own = listed + search(
                    listed, sizeof(Counts), streams, guess, 0, LOW_BITS, row.stream
                )
            if own.stream != row.stream:
                break
            if row.flags & FIRST:
                own.start, own.tag, own.steps = first + start, tag_of(row), 0
            out[start] = own.rows if in_stream else own.steps
            own.steps += 1
            own.rows += 1
            start += 1
    return start if start < rows else -1


@cclass
class Episodes:
    """The episodes of one store. An episode is named by its address, until the next `advance`."""

    _index: Index
    _streams: object
    _numbers: object
    _pool: object

    @property
    def address(self) -> Any:
        """What `locate` takes."""
        return cast(int64, address(self._index))

    @property
    def stamp(self) -> Any:
        """Rises with each change."""
        return self._index.stamp

    @property
    def headless(self) -> Any:
        """How many episodes were added without their first row."""
        return self._index.headless

    @property
    def stream_count(self) -> Any:
        return self._index.used

    @property
    def end(self) -> Any:
        """The id that it has got to."""
        return self._index.end

    def reset(self, first: int64) -> None:
        stamp = self._index.stamp
        memset(address(self._index), 0, sizeof(Index))
        self._index.stamp, self._index.first, self._index.end = stamp, first, first
        self._streams = self._numbers = self._pool = None

    def advance(self, extents: Array, first: int64, end: int64) -> int64:
        """Drop the rows before `first`, and add those up to `end`. Gives 0, DAMAGED or TOO_WIDE."""
        table, index = table_of(extents), address(self._index)
        while True:
            with nogil:
                status = _advance(index, address(table), first, end)
            if status == NEEDS_POOL:
                self._grow_pool()
            elif status == NEEDS_STREAM:
                self._grow_streams()
            else:
                return status

    def _grow_pool(self) -> None:
        index = address(self._index)
        size = int(_POOL_GROWTH * _compact(index, NULL)) + index.needed + _POOL_BYTES
        pool = np.empty(size + 8, np.uint8)  # A search reads past a list's last id.
        start = bytes_of(pool)
        index.free, index.limit = start + _compact(index, start), start + length(pool, 0) - 8
        self._pool = pool

    def _grow_streams(self) -> None:
        """Only the pages of streams in use are touched, however high their numbers."""
        index = address(self._index)
        width = 1 << int(index.needed).bit_length()
        memory, listed = np.zeros(width * sizeof(Stream), np.uint8), np.zeros(width, np.int32)
        streams = cast(pointer[Stream], bytes_of(memory))
        numbers = cast(pointer[int32], bytes_of(listed))
        for place in range(index.used):
            numbers[place] = index.numbers[place]
            streams[numbers[place]] = index.streams[numbers[place]]
        index.streams, index.numbers, index.width = streams, numbers, width
        self._streams, self._numbers = memory, listed

    def stream_numbers(self, streams: Array) -> Array:
        """Given their addresses, as `locate` has them."""
        numbers: Array = (streams - cast(int64, self._index.streams)) // sizeof(Stream)
        return numbers

    def apply_notes(self, pairs: Array, end: int64) -> None:
        """Cut each episode that stops before `end`, unless `pairs` has its stream and last id."""
        index, listed = address(self._index), ints(pairs)
        index.stamp += 1
        for pair in range(length(pairs, 0)):
            if listed[2 * pair] < index.width:
                index.streams[listed[2 * pair]].noted = listed[2 * pair + 1] + 1
        for place in range(index.used):
            stream = index.streams + index.numbers[place]
            newest, noted = stream.stop - 1, stream.noted
            stream.noted = 0
            ending = STILL_OPEN if newest.last >= end or newest.last + 1 == noted else BY_CUT
            if newest.ending >= BY_CUT and newest.ending != ending:
                newest.ending, stream.stamp = ending, index.stamp

    def mark_interrupted(self, located: Array) -> None:
        """Mark the episodes that end at the rows which `locate` has found."""
        places = places_of(located)
        self._index.stamp += 1
        for item in range(length(located, 1)):
            if places.episodes[item] and not places.remaining[item]:
                places.episodes[item].lacks |= AN_ENDING
                places.streams[item].stamp = self._index.stamp

    def changed_since(self, stamp: int64 = -1, end: int64 = -1, reach: int64 = 0) -> Array:
        """The episodes that may have changed since the index had `stamp` and ended at `end`.

        They include those within `reach` rows of their stream's new ones, and dropped ones. Each
        stream's newest comes first.
        """
        index, count = address(self._index), 0
        found = new_ints(index.count)
        episodes = episodes_of(found)
        for place in range(index.used):
            stream = index.streams + index.numbers[place]
            episode, old_rows = stream.stop - 1, 0
            while stream.stamp > stamp and episode >= stream.start:
                episodes[count] = episode
                count += 1
                old_rows += episode.length if episode.last < end else 0
                episode -= 1
                if old_rows > reach and episode > stream.start:  # Only the oldest may have too.
                    episode = stream.start
        return found[:count]
