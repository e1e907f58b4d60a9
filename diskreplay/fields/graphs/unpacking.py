"""Checks the stored parts of some graphs and copies them out of the heaps, without torch."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from diskreplay.fields.codec import DamagedValueError, Gathered, Reading
from diskreplay.fields.graphs import values
from diskreplay.fields.graphs.anatomy import CUSTOM, MAX_COUNT, NUMBER_TYPES, Anatomy, Leaf, fill
from diskreplay.fields.heap import expand
from diskreplay.storage.layout import MAX_ROW_BYTES, Array
from diskreplay.storage.native import copy, inner, kernel, load64, prefetch, store64

# A table has a row for each heap column.
SIZES, SIZE_COUNT = 0, 1  # Where its varying sizes are among a graph's numbers.
UNIT = 2  # Its bytes when they are all 1.
LANES = 3  # The product of the axes before the one along which graphs are joined.
INC, INC_COUNT = 4, 5  # Increments to add to int64s: none, one, or one for each lane.

EXACT, COMPRESSED, IMPOSSIBLE = range(3)
_AHEAD, _AHEAD_BYTES, _LINE = 2, 1024, 64
_ALIGNMENT = 64
_NO_SPANS = np.empty((0, 2), np.int64)


@kernel
def measure(
    table: Array, limits: Array, numbers: Array, spans: Array, sizes: Array, summary: Array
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
    for column in range(len(table)):
        first = table[column, SIZES]
        for graph in range(count):
            size = float(table[column, UNIT])
            bound = max(size, 1.0)  # NumPy refuses huge shapes even when they are empty.
            for place in range(first, first + table[column, SIZE_COUNT]):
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
def join(table: Array, numbers: Array, spans: Array, memory: Array, places: Array) -> None:
    """Copy each column to its (start, size) in `memory`, adding the increments so far."""
    count, width = numbers.shape
    shifts = np.zeros(width, np.int64)
    cursors = places[:, 0] + np.int64(memory.ctypes.data)
    for graph in range(count):
        for column in range(len(table)):
            if graph + _AHEAD < count:
                coming = spans[column, graph + _AHEAD]
                for offset in range(0, min(coming[1], _AHEAD_BYTES), _LINE):
                    prefetch(coming[0] + offset)
            lanes, incs = table[column, LANES], table[column, INC_COUNT]
            source, size = spans[column, graph, 0], spans[column, graph, 1]
            if size == 0:
                continue
            size, stride = size // lanes, places[column, 1] // lanes
            for lane in range(lanes):
                shift = shifts[table[column, INC] + (lane if incs > 1 else 0)] if incs else 0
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


def kernel_shifts(leaf: Leaf) -> bool:
    """Whether the kernel adds its increments. It does for indices as people usually keep them."""
    if leaf.kind != "tensor" or leaf.dtype != np.int64 or leaf.inc_dtype != np.int64:
        return False
    by_lane = (*leaf.batched[: leaf.axis], *[1] * (len(leaf.batched) - leaf.axis))
    return math.prod(leaf.inc_shape) == 1 or leaf.inc_shape == by_lane


class KernelTables:
    """What the kernels need to know of an anatomy."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        self.joined = np.zeros((len(anatomy.heap), 6), np.int64)
        for row, leaf in zip(self.joined, anatomy.heap, strict=True):
            incs = math.prod(leaf.inc_shape) if kernel_shifts(leaf) else 0
            lanes = math.prod(size or 0 for size in leaf.shape[: leaf.axis])
            row[:] = leaf.own.start, len(leaf.varying), leaf.unit, lanes, leaf.inc.start, incs
        self.apart = self.joined.copy()
        """Leaves each graph's bytes as they are, end to end."""
        self.apart[:, LANES], self.apart[:, INC_COUNT] = 1, 0
        self.limits = limits = np.full(anatomy.width, -1, np.int64)
        limits[CUSTOM] = 1
        for store in anatomy.counted:
            limits[store.nodes : store.nodes + 2] = MAX_COUNT, 1
        for leaf in anatomy.leaves:
            limits[leaf.own] = (len(NUMBER_TYPES) - 1, -1) if leaf.kind == "number" else MAX_COUNT


class Unpacked:
    """The real graphs among those gathered, in order."""

    def __init__(
        self, tables: KernelTables, gathered: Gathered, reading: Reading, joined: bool
    ) -> None:
        self.anatomy = anatomy = tables.anatomy
        self.reading, self.joined = reading, joined
        real, width, columns = gathered.real.reshape(-1), anatomy.width, len(anatomy.heap)
        # A copy: a batch keeps it, and must not hold on to pinned memory once on a device.
        numbers = gathered.columns[0].reshape(-1, width).copy()
        spans = np.concatenate(gathered.columns[1:] or [_NO_SPANS]).reshape(columns, len(real), 2)
        if np.count_nonzero(real) < len(real):
            numbers, spans = numbers[real], spans.compress(real, axis=1)
        self.numbers: Array = numbers
        self._sizes = np.empty((columns, len(numbers)), np.int64)
        summary = np.empty(2 * width + columns, np.int64)
        status = measure(tables.joined, tables.limits, numbers, spans, self._sizes, summary)
        if status == COMPRESSED:
            spans = expand(spans, self._sizes, reading)
        if status == IMPOSSIBLE or (status and (spans[..., 1] != self._sizes).any()):
            raise DamagedValueError(f"a graph in field {gathered.name!r} has impossible sizes")
        listed = summary.tolist()
        self.totals: list[int] = listed[:width]
        self.highest: list[int] = listed[width : 2 * width]
        """Zero at the places where every graph has zero."""
        self._copy(tables.joined if joined else tables.apart, spans, listed[2 * width :])

    def _copy(self, table: Array, spans: Array, totals: list[int]) -> None:
        places, size = [], 0
        for total in totals:
            places.append((size, total))
            size += -(-total // _ALIGNMENT) * _ALIGNMENT
        self.reading.guard(size)
        self.memory = self.reading.allocate(size)
        self.columns = {leaf: column for column, leaf in enumerate(self.anatomy.heap)}
        self.starts = [start for start, _ in places]
        if size:
            join(table, self.numbers, spans, self.memory, np.array(places))

    def tensor(self, leaf: Leaf) -> Array:
        """The joined values of a tensor attribute."""
        length = self.totals[leaf.own.start] if leaf.varying else len(self.numbers)
        shape = [length if size is None else size for size in leaf.batched]
        return np.ndarray(shape, leaf.dtype, self.memory, self.starts[self.columns[leaf]])

    def each(self, leaf: Leaf) -> list[Any]:
        """Each graph's value. For a tensor it is an array, and they must not have been joined."""
        own = self.numbers[:, leaf.own]
        if leaf.kind == "number":
            rows = zip(own.tolist(), own[:, 1].view(np.float64).tolist(), strict=True)
            return [NUMBER_TYPES[kind](real if kind > 1 else whole) for (kind, whole), real in rows]
        column = self.columns[leaf]
        shapes = np.tile(np.array([size or 0 for size in leaf.shape], np.int64), (len(own), 1))
        shapes[:, leaf.varying] = own
        starts = accumulate(self._sizes[column].tolist(), initial=self.starts[column])
        dtype, memory, ndarray = leaf.dtype, self.memory, np.ndarray
        places = zip(shapes.tolist(), starts, strict=False)
        arrays = [ndarray(shape, dtype, memory, start) for shape, start in places]
        if leaf.kind == "json":
            return [values.decode(array.tobytes()) for array in arrays]
        # These stay on the host when a batch is moved, and must not hold on to pinned memory.
        return [array.copy() for array in arrays] if self.joined else arrays

    def raw(self) -> list[dict[Any, dict[str, Any]]]:
        """Each graph as the plain dict that `Graph` documents."""
        columns = [self.each(leaf) for leaf in self.anatomy.leaves]
        return [
            self._raw(numbers, [column[graph] for column in columns])
            for graph, numbers in enumerate(self.numbers)
        ]

    def _raw(self, numbers: Array, own: list[Any]) -> dict[Any, dict[str, Any]]:
        return {
            store.key: {
                "attributes": fill(store.attributes, lambda leaf: own[leaf.index]),
                "num_nodes": int(numbers[store.nodes]) if store.counted else None,
                "increments": {
                    name: increments(leaf, numbers[None])[0, ...]
                    for name, leaf in store.attributes.items()
                    if isinstance(leaf, Leaf) and leaf.inc_dtype is not None
                    if name == "edge_index" or numbers[leaf.inc].any()
                },
            }
            for store in self.anatomy.stores
        }


def increments(leaf: Leaf, numbers: Array) -> Array:
    """What `__inc__` answered for each graph."""
    assert leaf.inc_dtype is not None
    stored = numbers[:, leaf.inc]
    stored = stored.view(np.float64) if leaf.inc_dtype.kind == "f" else stored
    return stored.astype(leaf.inc_dtype).reshape(len(numbers), *leaf.inc_shape)
