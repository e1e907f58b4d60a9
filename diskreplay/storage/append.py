"""The kernel that copies staged rows into a chunk, links them, and shares repeated values."""

import numpy as np

from diskreplay.storage import layout as row
from diskreplay.storage.checksums import with_value, xxh64
from diskreplay.storage.layout import LOW_BITS, REFERENCES, Array
from diskreplay.storage.native import (
    array_at,
    brief_kernel,
    copy,
    equal,
    find_extent,
    inner,
    kernel,
    load8,
    load32,
    publish32,
    record_in,
    store8,
    store32,
    store64,
)
from diskreplay.storage.table import HEAP, HEAP_SIZE

# The entries of `place`, the writer's position. The kernel moves the first five on.
END, SLOT, HEAP_USED, EPISODES, REACH = range(5)
RECORDS, SLOTS, HEAP_START, HEAP_ROOM, GENERATION, FLOOR, CAPACITY = range(5, 12)
# And what it reports: the heap bytes of a row that did not fit, and the resets that it found.
NEEDED, RESETS = range(12, 14)
# The size of a record, and the addresses and the lengths of the arrays that the kernel uses.
RECORD_SIZE, COLUMNS, SHARING, WATCHING, WATCHED, TABLE, EXTENTS, STREAMS = range(14, 22)
SCRATCH = 22  # Then two entries for each heap column.

# The columns of `streams`. Those after them keep the digests of the last row's heap values.
LAST_END, IS_OPEN, DIGESTS = range(3)
_NEW, _TWIN = -1, -2


@inner
def _differs_inline(staged: int, before: int, watching: Array) -> bool:
    for index in range(len(watching)):
        if not equal(staged + watching[index, 0], before + watching[index, 1], watching[index, 2]):
            return True
    return False


@inner
def _find_twins(
    place: Array, table: Array, sharing: Array, values: Array, extent: int, before: int
) -> tuple[int, int]:
    """Note where each value already is, if anywhere.

    Returns the bytes that are new, and 0 with nothing watched, 1 if all of that went on from
    the row before, or 2 if some did not.
    """
    needed = verdict = 0
    for column in range(len(sharing)):
        address, length, found = values[column, 0], values[column, 1], _NEW
        if before:
            reference = before + REFERENCES + 8 * sharing[column, 0]
            offset = load32(reference)
            same = (
                load32(reference + 4) == length
                and offset + length <= table[HEAP_SIZE, extent]
                and equal(address, table[HEAP, extent] + offset, length)
            )
            # References never leave their chunk.
            if same and table[HEAP, extent] == table[HEAP, -1]:
                found = offset
            if sharing[column, 2]:
                verdict = max(verdict, 1 if same else 2)
        twin = sharing[column, 1]
        comparable = found == _NEW and twin >= 0 and values[twin, 1] == length
        if comparable and equal(address, values[twin, 0], length):
            found = _TWIN
        needed += length if found == _NEW else 0
        place[SCRATCH + 2 * column] = found
    return needed, verdict


@inner
def _store_values(place: Array, sharing: Array, values: Array, staged: int, stream: Array) -> None:
    """Write the new values, and give the staged record its references."""
    for column in range(len(sharing)):
        address, length = values[column, 0], values[column, 1]
        offset, digest = place[SCRATCH + 2 * column], 0
        if offset == _TWIN:
            twin = SCRATCH + 2 * sharing[column, 1]
            offset, digest = place[twin], place[twin + 1]
        elif offset == _NEW:
            offset = place[HEAP_USED]
            copy(place[HEAP_START] + offset, address, length)
            place[HEAP_USED] += length
        else:
            digest = stream[DIGESTS + sharing[column, 0]]
        if digest == 0:
            # Of the copy, since another thread may be changing the caller's array.
            digest = np.int64(xxh64(place[HEAP_START] + offset, length))  # type: ignore[assignment]
        place[SCRATCH + 2 * column], place[SCRATCH + 2 * column + 1] = offset, digest
        store32(staged + REFERENCES + 8 * column, offset)
        store32(staged + REFERENCES + 8 * column + 4, length)


@kernel
def append_rows(at: int, records: int, spans: int, count: int, start: int, mark: bool) -> int:
    """Write staged rows from `start` on, until the chunk is full. Returns where it stopped.

    `at` is the address of `place`.
    """
    columns = array_at(at, SCRATCH)[COLUMNS]
    place = array_at(at, SCRATCH + 2 * columns)
    sharing, values = array_at(place[SHARING], (columns, 3)), array_at(spans, (count, columns, 2))
    watching = array_at(place[WATCHING], (place[WATCHED], 3))
    table = array_at(place[TABLE], (HEAP_SIZE + 1, place[EXTENTS]))
    streams = array_at(place[STREAMS], (row.MAX_STREAMS, DIGESTS + columns))
    size = place[RECORD_SIZE]
    for index in range(start, count):
        staged, id = records + index * size, place[END]
        stream = streams[load32(staged + row.STREAM)]
        last = stream[LAST_END] - 1
        extent = before = 0
        if last >= max(place[FLOOR], id - place[CAPACITY]):
            extent = find_extent(table, last)
            before = record_in(table, extent, last)
        needed, verdict = _find_twins(place, table, sharing, values[index], extent, before)
        if before and len(watching):
            verdict = max(verdict, 2 if _differs_inline(staged, before, watching) else 1)
        if place[SLOT] == place[SLOTS] or place[HEAP_USED] + needed > place[HEAP_ROOM]:
            place[NEEDED] = values[index, :, 1].sum()
            return index

        flags = load8(staged + row.FLAGS)
        linked = stream[IS_OPEN] and not flags & row.FIRST and id - last <= LOW_BITS
        back = id - last if linked else 0
        reset = verdict == 2 and not flags & row.LINKED
        flags &= ~row.LINKED
        if not linked or reset:
            flags |= row.FIRST
            place[EPISODES] += 1
            place[RESETS] += linked
        while back >> place[REACH]:
            place[REACH] += 1
        _store_values(place, sharing, values[index], staged, stream)
        store32(staged + row.GENERATION, place[GENERATION])
        store32(staged + row.ID, id)
        store32(staged + row.BACK, back)
        store32(staged + row.EPISODES, place[EPISODES])
        store8(staged + row.FLAGS, flags | (row.MARK if mark and index == count - 1 else 0))
        store8(staged + row.REACH, place[REACH])
        check = xxh64(staged + row.GENERATION, size - row.GENERATION)
        for column in range(len(sharing)):
            stream[DIGESTS + column] = place[SCRATCH + 2 * column + 1]
            check = with_value(check, column, stream[DIGESTS + column])

        record = place[RECORDS] + place[SLOT] * size
        store64(record + row.CHECK, check)
        copy(record + row.ID, staged + row.ID, size - row.ID)
        # Last: to a live reader, the row is there once it bears the generation.
        publish32(record + row.GENERATION, place[GENERATION])

        if verdict == 1 and load8(before + row.FLAGS) & row.ENDED:
            store8(staged + row.FLAGS, flags | row.RESUMED)
        stream[LAST_END], stream[IS_OPEN] = id + 1, not flags & row.ENDED
        place[END] += 1
        place[SLOT] += 1
    return count


@brief_kernel
def append_row(at: int, record: int, spans: int) -> int:
    """`append_rows` for a call of one row. Returns the new end, or 0 if the chunk is full."""
    start, count = np.int64(0), np.int64(1)  # Not literals, for which it would be compiled again.
    if not append_rows(at, record, spans, count, start, count > 0):  # type: ignore[arg-type]
        return 0
    return int(array_at(at, SCRATCH)[END])
