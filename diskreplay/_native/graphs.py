"""Checks the stored parts of graphs, and joins them into the arrays of a batch.

A graph has a row of numbers, such as its sizes, and a value in each of some heap columns.
"""

from cython import bint, cast, cfunc, double, exceptval, nogil, pointer
from cython.cimports.diskreplay._native.memory import (
    Bytes,
    Cloned,
    bytes_of,
    int64,
    ints,
    length,
    load64,
    new_ints,
    prefetch,
    uint64,
)
from cython.cimports.diskreplay._native.rows import MAX_ROW_BYTES, Span
from cython.cimports.diskreplay._native.structs import Column
from cython.cimports.libc.string import memcpy
from cython.cimports.numpy import import_array

from diskreplay.common.types import Array

import_array()

LANES, INCREMENT_COUNT = 3, 5
"""Members of a `Column`, as a row of a table."""
EXACT, COMPRESSED, IMPOSSIBLE = range(3)


def measure(
    table: Array, limits: Array, numbers: Array, spans: Array, sizes: Array, summary: Array
) -> int:
    """Check the numbers, and find the bytes of each value.

    `summary` gets the sum of each number, then the highest as unsigned, then each column's bytes.
    """
    is_exact: bint
    count, width, given, found = length(numbers, 0), length(numbers, 1), ints(numbers), ints(sizes)
    columns, stored = cast(pointer[Column], ints(table)), cast(pointer[Span], ints(spans))
    is_exact = True
    summary.fill(0)
    sums, highest, most = ints(summary), cast(pointer[uint64], ints(summary) + width), ints(limits)
    for graph in range(count):
        for place in range(width):
            sums[place] += given[graph * width + place]
            highest[place] = max(highest[place], cast(uint64, given[graph * width + place]))
    for place in range(width):
        if highest[place] > cast(uint64, most[place]):
            return IMPOSSIBLE
    for index in range(length(table, 0)):
        column = columns[index]
        for graph in range(count):
            size: double = column.unit
            bound, at = max(size, 1.0), index * count + graph
            for place in range(column.sizes, column.sizes + column.size_count):
                size *= given[graph * width + place]
                bound *= max(given[graph * width + place], 1)
            # NumPy refuses huge shapes even when they are empty.
            if size > MAX_ROW_BYTES or bound > 2.0**62 or stored[at].length > size:
                return IMPOSSIBLE
            found[at] = cast(int64, size)
            sums[2 * width + index] += found[at]
            is_exact &= stored[at].length == found[at]
    return EXACT if is_exact else COMPRESSED


@cfunc
@nogil
@exceptval(check=False)
def _copy_shifted(target: Bytes, source: Bytes, size: int64, shift: int64) -> Cloned:
    out = cast(pointer[uint64], target)
    for index in range(size >> 3):
        out[index] = load64(source + 8 * index) + shift


def join(table: Array, numbers: Array, spans: Array, memory: Array, places: Array) -> None:
    """Copy each column into `memory`, shifted. `places` has a row of starts and one of sizes."""
    count, width, total = length(numbers, 0), length(numbers, 1), length(table, 0)
    columns, stored = cast(pointer[Column], ints(table)), cast(pointer[Span], ints(spans))
    scratch, given = new_ints(width + total), ints(numbers)
    where, batch = ints(places), bytes_of(memory)
    scratch.fill(0)
    shifts, used = ints(scratch), ints(scratch) + width
    with nogil:
        for graph in range(count):
            for index in range(total):
                column, value = columns[index], stored + index * count + graph
                for offset in range(0, min(value[2].length, 1024) if graph + 2 < count else 0, 64):
                    prefetch(value[2].address + offset)
                if not value.length:
                    continue
                size, stride = value.length // column.lanes, where[total + index] // column.lanes
                for lane in range(column.lanes):
                    target = batch + where[index] + used[index] + lane * stride
                    source = value.address + lane * size
                    at = column.increments + (lane if column.increment_count > 1 else 0)
                    if column.increment_count and shifts[at]:
                        _copy_shifted(target, source, size, shifts[at])
                    else:
                        memcpy(target, source, size)
                used[index] += size
            for place in range(width):
                shifts[place] += given[graph * width + place]


def assign(numbers: Array, place: int64, batch: Array, ptr: Array) -> None:
    """PyG's `batch` and `ptr`, for the counts at one place of the numbers."""
    given, width, graphs, starts = ints(numbers), length(numbers, 1), ints(batch), ints(ptr)
    starts[0] = 0
    for graph in range(length(numbers, 0)):
        start, stop = starts[graph], starts[graph] + given[graph * width + place]
        starts[graph + 1] = stop
        for node in range(start, stop):
            graphs[node] = graph
