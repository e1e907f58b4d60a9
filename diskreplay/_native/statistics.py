"""The loops behind statistics and `check`."""

import numpy as np
from cython import NULL, address, bint, cast, cfunc, declare, exceptval, nogil, pointer
from cython import float as single
from cython.cimports.diskreplay._native.memory import (
    Bytes,
    Cloned,
    Ints,
    as_ints,
    bools,
    bytes_of,
    floats,
    int32,
    int64,
    ints,
    length,
    load_float,
    new_ints,
    prefetch,
    uint8,
    uint16,
    uint32,
    uint64,
)
from cython.cimports.diskreplay._native.rows import FIRST, Row
from cython.cimports.diskreplay._native.structs import Pixel, Signal
from cython.cimports.libc.math import fabs, fabsf
from cython.cimports.numpy import PyArray_DATA, PyArray_STRIDE, import_array

from diskreplay.common.types import Array

import_array()

NO_ROW, EARLIER_RUN = -1, -2
GRID = 16
"""A thumbnail's cells to a side."""


@cfunc
@nogil
@exceptval(check=False)
def _measure_block(block: Bytes, size: int64, figures: Ints) -> Cloned:
    """Narrow lanes make it quick: the squares of 65,536 bytes fit in 32 bits."""
    total: uint32 = 0
    squares: uint32 = 0
    low: uint8 = figures[0]
    high: uint8 = figures[1]
    for index in range(size):
        total += block[index]
        squares += cast(uint16, block[index] * block[index])
    for index in range(size):  # Apart, these run on lanes of one byte.
        low, high = min(low, block[index]), max(high, block[index])
    figures[0], figures[1] = low, high
    figures[2], figures[3] = figures[2] + total, figures[3] + squares


def measure_bytes(memory: Array, starts: Array, size: int64) -> list[int]:
    """The least, the greatest, the sum and the sum of squares of `size` bytes from each start."""
    starts, found = as_ints(starts), np.array([255, 0, 0, 0])
    values, given, count, figures = bytes_of(memory), ints(starts), length(starts, 0), ints(found)
    with nogil:
        for index in range(count):
            for offset in range(0, size, 65536):
                _measure_block(values + given[index] + offset, min(size - offset, 65536), figures)
    return [int(figure) for figure in found]


def count_digits(
    keys: Array, times: int64, prefixes: Array, shift: int64, bits: int64, counts: Array
) -> None:
    """For each element and rank, count the next digit of the keys that start with its prefix."""
    rows, elements, ranks, out = length(keys, 0), length(keys, 1), length(prefixes, 1), ints(counts)
    given, wanted = cast(pointer[uint64], bytes_of(keys)), cast(pointer[uint64], bytes_of(prefixes))
    with nogil:
        for row in range(rows):
            for element in range(elements):
                rest = given[row * elements + element] >> shift
                for at in range(element * ranks, (element + 1) * ranks):
                    if rest >> bits == wanted[at]:
                        out[(at << bits) + cast(int64, rest - (wanted[at] << bits))] += times


def rows_before(ids: Array, records: Array) -> Array:
    """The position in a run of each row's previous step; or `NO_ROW`, or `EARLIER_RUN`."""
    ids, found = as_ints(ids), new_ints(len(ids))
    given, places, start = ints(ids), ints(found), bytes_of(records)
    size: int64 = records.itemsize
    for at in range(length(ids, 0)):
        prefetch(start + (at + 32) * size + 20)
        row, places[at] = cast(Row, start + at * size), -1
        if row.back and not row.flags & FIRST:
            wanted, places[at] = given[at] - row.back, at - row.back
            if wanted < given[0]:
                places[at] = -2
            elif places[at] < 0 or given[places[at]] != wanted:  # Dropped rows lie between.
                places[at] = ids.searchsorted(wanted)
    return found


@cfunc
@nogil
@exceptval(check=False)
def _is_usual(now: Bytes, then: Bytes, size: int64, signal: pointer[Signal]) -> bint:
    """Whether a value and its step are in bounds. With no branch, so that it is vectorized."""
    usual: int64 = 1
    for at in range(signal.width):
        value = load_float(now + at * size, size)
        step = value - load_float(then + at * size, size)
        usual &= fabs(value - signal.centres[at]) <= signal.reaches[at]
        usual &= (signal.least_steps[at] <= step) & (step <= signal.most_steps[at])
    return usual


@cfunc
@nogil
@exceptval(check=False)
def _mark_odd(
    signal: pointer[Signal], rows: Ints, count: int64, before: Ints, start: int64, odd: Bytes
) -> Cloned:
    for row in range(count):
        later = signal.values + rows[min(row + 32, count - 1)] * signal.stride
        prefetch(later)
        prefetch(later + signal.width * signal.size - 1)
        now, place = signal.values + rows[row] * signal.stride, before[row] if before else -1
        then = signal.values + rows[place - start] * signal.stride if place >= start else now
        if place < start and place != -1:  # The row before is in an earlier piece.
            odd[row] = True
        elif signal.size == 4:
            odd[row] |= not _is_usual(now, then, 4, signal)
        else:
            odd[row] |= not _is_usual(now, then, 8, signal)


def mark_odd(
    table: Array, rows: Array, before: Array, start: int64, bounds: Array, odd: Array
) -> None:
    """Flag in `odd` the rows whose value, or step from the row before, may be out of `bounds`.

    `table[rows]` has the floats of a run's rows from `start` on. `before` is by `rows_before`.
    """
    signal, columns = declare(Signal), bounds.T.copy()
    signal.values, signal.stride = cast(Bytes, PyArray_DATA(table)), PyArray_STRIDE(table, 0)
    signal.size, signal.width = table.itemsize, length(table, 1)
    signal.centres, signal.reaches = floats(columns[0]), floats(columns[1])
    signal.least_steps, signal.most_steps = floats(columns[2]), floats(columns[3])
    places = ints(before) if np.isfinite(columns[3]).any() else cast(Ints, NULL)
    own, count, flags = ints(rows), length(rows, 0), bools(odd)
    with nogil:
        _mark_odd(address(signal), own, count, places, start, flags)


@cfunc
@nogil
@exceptval(check=False)
def _shrink(
    picture: pointer[Pixel],
    height: int64,
    width: int64,
    sums: pointer[single],
    cells: pointer[single],
) -> Cloned:
    stride = max(height // 64, 1)  # So that each cell reads about four lines.
    for band in range(16):
        y, stop, lines = band * height // 16, (band + 1) * height // 16, 0
        for x in range(width):
            sums[x] = 0
        while y < stop:
            for x in range(width):
                sums[x] += picture[y * width + x]
            y, lines = y + stride, lines + 1
        for cell in range(16):
            left, right, total = cell * width >> 4, (cell + 1) * width >> 4, 0.0
            for x in range(left, right):
                total += sums[x]
            cells[16 * band + cell] = total / ((right - left) * lines)


def shrink(memory: Array, starts: Array, height: int64, width: int64) -> Array:
    """The mean of each cell of the pictures, of bytes or float32s, that begin at `starts`."""
    thumbnails = np.empty((len(starts), GRID * GRID), np.float32)
    scratch = np.empty(width, np.float32)
    cells = cast(pointer[single], bytes_of(thumbnails))
    sums = cast(pointer[single], bytes_of(scratch))
    pixels, given, count = bytes_of(memory), ints(starts), length(starts, 0)
    is_bytes: bint = memory.itemsize == 1
    with nogil:
        for row in range(count):
            if is_bytes:
                _shrink(pixels + given[row], height, width, sums, cells + 256 * row)
            else:
                _shrink(
                    cast(pointer[single], pixels) + given[row],
                    height,
                    width,
                    sums,
                    cells + 256 * row,
                )
    return thumbnails


def count_repeats(
    thumbnails: Array, streams: Array, linked: Array, noise: single, held: Array, counts: Array
) -> Array:
    """For how many steps each row's stream has shown the same frame, which is kept in `held`."""
    found = new_ints(len(streams))
    cells, kept = cast(pointer[single], bytes_of(thumbnails)), cast(pointer[single], bytes_of(held))
    own, follows, running, repeats = ints(streams), bools(linked), ints(counts), ints(found)
    for row in range(length(streams, 0)):
        new, old = cells + 256 * row, kept + 256 * own[row]
        changed: int32 = 0
        for cell in range(256):
            changed += fabsf(new[cell] - old[cell]) > noise
        repeats[row] = running[own[row]] + 1 if follows[row] and not changed else 0
        running[own[row]] = repeats[row]
        for cell in range(0 if repeats[row] else 256):
            old[cell] = new[cell]
    return found
