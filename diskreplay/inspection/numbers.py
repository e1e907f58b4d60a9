"""The numbers in some rows of a field, whatever its kind."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from diskreplay.fields.codec import Codec
from diskreplay.inspection import graphs
from diskreplay.inspection.moments import real_numbers
from diskreplay.storage.layout import Array


class Numbers(NamedTuple):
    """The numbers of several rows, end to end."""

    values: Array
    ends: Array
    """Where each row's stop."""

    def rows_with(self, marked: Array) -> Array:
        """The rows that have any of the marked values."""
        return np.unique(np.searchsorted(self.ends, np.flatnonzero(marked), side="right"))


def numbers_in(codec: Codec, rows: Any) -> dict[str, Numbers]:
    """By what each array adds to the field's name: nothing, or `".x"` for one in a graph."""
    if codec.kind == "array":
        values = real_numbers(rows)
        return {"": Numbers(values, np.arange(1, len(rows) + 1) * (len(values) // len(rows)))}
    if codec.kind == "ragged":
        return {"": _joined(dict(enumerate(rows)), len(rows))}
    parts: dict[str, dict[int, Array]] = defaultdict(dict)
    if codec.kind == "graph":
        for row, graph in enumerate(rows):
            for name, value in graphs.attributes(graph).items():
                numeric = isinstance(value, np.ndarray | np.generic | int | float)
                if numeric and (array := np.asarray(value)).dtype.kind not in "OSU":
                    parts[f".{name}"][row] = array
    return {name: _joined(arrays, len(rows)) for name, arrays in parts.items()}


def _joined(arrays: dict[int, Array], rows: int) -> Numbers:
    flat = [real_numbers(array) for array in arrays.values()]
    counts = np.zeros(rows, np.int64)
    counts[list(arrays)] = [len(array) for array in flat]
    return Numbers(np.concatenate(flat), np.cumsum(counts))
