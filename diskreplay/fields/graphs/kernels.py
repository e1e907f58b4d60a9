"""Kernels that join the arrays of many graphs, straight from the heaps."""

import numpy as np

from diskreplay.storage.layout import MAX_ROW_BYTES, Array
from diskreplay.storage.native import copy, inner, kernel, load64, prefetch, store64

# A plan has a row for each heap column.
SIZES, SIZE_COUNT = 0, 1  # Where its varying sizes are among a graph's numbers.
UNIT = 2  # Its bytes when they are all 1.
LANES = 3  # The product of the axes before the one along which graphs are joined.
INC, INC_COUNT = 4, 5  # Increments to add to int64s: none, one, or one for each lane.

EXACT, COMPRESSED, IMPOSSIBLE = range(3)
_AHEAD, _AHEAD_BYTES, _LINE = 2, 1024, 64


@kernel
def measure(
    plan: Array, limits: Array, numbers: Array, spans: Array, sizes: Array, summary: Array
) -> int:
    """Check the numbers, and find the bytes of each value.

    `summary` gets the sum of each number, then the highest as unsigned, then each column's bytes.
    """
    count, width = numbers.shape
    summary[:] = 0
    for graph in range(count):
        for place in range(width):
            number = numbers[graph, place]
            summary[place] += number
            if np.uint64(number) > np.uint64(summary[width + place]):
                summary[width + place] = number
    for place in range(width):
        if np.uint64(summary[width + place]) > np.uint64(limits[place]):
            return IMPOSSIBLE
    status = EXACT
    for column in range(len(plan)):
        first = plan[column, SIZES]
        for graph in range(count):
            size = float(plan[column, UNIT])
            bound = max(size, 1.0)  # NumPy refuses huge shapes even when they are empty.
            for place in range(first, first + plan[column, SIZE_COUNT]):
                size *= numbers[graph, place]
                bound *= max(numbers[graph, place], 1)
            if size > MAX_ROW_BYTES or bound > 2.0**62 or spans[column, graph, 1] > size:
                return IMPOSSIBLE
            sizes[column, graph] = size
            summary[2 * width + column] += sizes[column, graph]
            if spans[column, graph, 1] != size:
                status = COMPRESSED
    return status


@inner
def _copy_shifted(target: int, source: int, size: int, shift: int) -> None:
    if shift == 0:
        copy(target, source, size)
        return
    for index in range(size >> 3):
        store64(target + 8 * index, load64(source + 8 * index) + shift)


@kernel
def join(plan: Array, numbers: Array, spans: Array, memory: Array, places: Array) -> None:
    """Copy each column to its (start, size) in `memory`, adding the increments so far."""
    count, width = numbers.shape
    shifts = np.zeros(width, np.int64)
    cursors = places[:, 0] + np.int64(memory.ctypes.data)
    for graph in range(count):
        for column in range(len(plan)):
            if graph + _AHEAD < count:
                coming = spans[column, graph + _AHEAD]
                for offset in range(0, min(coming[1], _AHEAD_BYTES), _LINE):
                    prefetch(coming[0] + offset)
            lanes, incs = plan[column, LANES], plan[column, INC_COUNT]
            source, size = spans[column, graph, 0], spans[column, graph, 1]
            if size == 0:
                continue
            size, stride = size // lanes, places[column, 1] // lanes
            for lane in range(lanes):
                shift = shifts[plan[column, INC] + (lane if incs > 1 else 0)] if incs else 0
                _copy_shifted(cursors[column] + lane * stride, source + lane * size, size, shift)
            cursors[column] += size
        for place in range(width):
            shifts[place] += numbers[graph, place]


@kernel
def assign(numbers: Array, place: int, batch: Array, ptr: Array) -> None:
    """PyG's `batch` and `ptr`, for the counts at one place of the numbers."""
    ptr[0] = 0
    for graph in range(len(numbers)):
        ptr[graph + 1] = ptr[graph] + numbers[graph, place]
        batch[ptr[graph] : ptr[graph + 1]] = graph
