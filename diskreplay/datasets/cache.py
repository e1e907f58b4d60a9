"""`Cache`: the rows of short episodes, which the first reading keeps for the second."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from diskreplay.datasets.columns import TEXT, Column
from diskreplay.datasets.segments import Segment
from diskreplay.errors import DatasetError
from diskreplay.fields.field import LOSSY

_SEGMENT_BYTES, _MOST_BYTES = 1 << 20, 2 << 30


class Cache:
    """Finding a short episode's arrays costs several times as much as reading them.

    So they go into a file with a record for each row, unless any is large, differs or is no number.
    """

    def __init__(self, path: Path) -> None:
        self.is_whole, self._path, self._record, self._rows = True, path, np.dtype([]), 0

    def add(self, segment: Segment) -> None:
        columns = {
            n: c for n, c in sorted(segment.columns.items()) if not (c.problem or c.is_spare)
        }
        may_fit, self.is_whole = self.is_whole, False
        if not may_fit or not all(_is_plain(column, segment.length) for column in columns.values()):
            return
        record = np.dtype([(name, c.dtype, c.shape[1:]) for name, c in columns.items()])
        self._record = self._record if self._rows else record
        self._rows += segment.length
        size, total = segment.length * record.itemsize, self._rows * record.itemsize
        if record == self._record and 0 < size <= _SEGMENT_BYTES and total <= _MOST_BYTES:
            rows = np.empty(segment.length, record)
            # A column that cannot be read may turn out not to be needed.
            with suppress(DatasetError), self._path.open("ab") as file:
                for name, column in columns.items():
                    rows[name] = column.read(0, segment.length)
                self.is_whole = file.write(rows.tobytes()) == size

    def __iter__(self) -> Iterator[Segment]:
        """All the rows, if the cache `is_whole`. Their episodes are in the plan."""
        records = np.asarray(np.memmap(self._path, self._record, "r"))
        for start in range(0, self._rows, step := _SEGMENT_BYTES // self._record.itemsize):
            rows = records[start : start + step]
            columns = {name: Column.of(name, rows[name]) for name in self._record.names or ()}
            yield Segment("the cache", columns, np.array([len(rows) - 1]), {}, {})


def _is_plain(column: Column, length: int) -> bool:
    is_numbers = column.dtype != TEXT and not column.varies and column.compress not in LOSSY
    return is_numbers and column.length == length
