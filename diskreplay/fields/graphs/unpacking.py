"""Checks the stored parts of some graphs and copies them out of the heaps, without torch."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from diskreplay._native.graphs import COMPRESSED, IMPOSSIBLE, INCREMENT_COUNT, LANES, join, measure
from diskreplay.common.types import Array
from diskreplay.fields.codec import DamagedValueError, Gathered, Reading
from diskreplay.fields.graphs import values
from diskreplay.fields.graphs.layout import NUMBER_TYPES, GraphLayout, Leaf, fill
from diskreplay.fields.heap import expand

_ALIGNMENT = 64
_NO_SPANS = np.empty((0, 2), np.int64)


class KernelTables:
    """What the kernels need to know of a layout."""

    def __init__(self, layout: GraphLayout) -> None:
        self.layout = layout
        self.joined = np.zeros((len(layout.heap), 6), np.int64)
        for row, leaf in zip(self.joined, layout.heap, strict=True):
            incs = math.prod(leaf.inc_shape) if leaf.is_usual_index else 0
            lanes = math.prod(size or 0 for size in leaf.shape[: leaf.axis])
            row[:] = leaf.own.start, len(leaf.varying), leaf.unit, lanes, leaf.inc.start, incs
        self.apart = self.joined.copy()
        """Leaves each graph's bytes as they are, end to end."""
        self.apart[:, LANES], self.apart[:, INCREMENT_COUNT] = 1, 0


class Unpacked:
    """The real graphs among those gathered, in order."""

    def __init__(
        self, tables: KernelTables, gathered: Gathered, reading: Reading, joined: bool
    ) -> None:
        self.layout = layout = tables.layout
        self.reading, self.joined = reading, joined
        real, width, columns = gathered.real.reshape(-1), layout.width, len(layout.heap)
        # A copy: a batch keeps it, and must not hold on to pinned memory once on a device.
        numbers = gathered.columns[0].reshape(-1, width).copy()
        spans = np.concatenate(gathered.columns[1:] or [_NO_SPANS]).reshape(columns, len(real), 2)
        if np.count_nonzero(real) < len(real):
            numbers, spans = numbers[real], spans.compress(real, axis=1)
        self.numbers: Array = numbers
        self._sizes = np.empty((columns, len(numbers)), np.int64)
        summary = np.empty(2 * width + columns, np.int64)
        status = measure(tables.joined, layout.limits, numbers, spans, self._sizes, summary)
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
        *self.starts, size = accumulate((own + -own % _ALIGNMENT for own in totals), initial=0)
        self.reading.guard(size)
        self.memory = self.reading.allocate(size)
        self.columns = {leaf: column for column, leaf in enumerate(self.layout.heap)}
        if size:
            join(table, self.numbers, spans, self.memory, np.array([self.starts, totals]))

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
        columns = [self.each(leaf) for leaf in self.layout.leaves]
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
                    name: leaf.increments(numbers[None])[0, ...]
                    for name, leaf in store.attributes.items()
                    if isinstance(leaf, Leaf) and leaf.inc_dtype is not None
                    if name == "edge_index" or numbers[leaf.inc].any()
                },
            }
            for store in self.layout.stores
        }
