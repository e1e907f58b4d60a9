"""A scratch file of small segments, which an import's first reading fills for its second.

Finding a short episode's arrays costs several times as much as reading them, so it is done once,
and the episodes are then stored together.
"""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from diskreplay.datasets.columns import TEXT, Column, rows_of
from diskreplay.datasets.segments import Segment
from diskreplay.errors import DatasetError
from diskreplay.fields.field import LOSSY

_MEAN_BYTES, _MOST_BYTES = 1 << 20, 2 << 30
_MOST_TEXTS = 10_000


class Cache:
    """A NumPy record for each row. It gives up on a source whose segments are large, or differ."""

    def __init__(self, file: IO[bytes]) -> None:
        self.is_whole = True
        self._file = file
        self._fields: list[tuple[str, np.dtype[Any], tuple[int, ...]]] = []
        self._texts: dict[str, int] = {}
        """The number that stands for each text in the records."""

    def fill(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        """Pass the segments on, and keep them while they fit."""
        for count, segment in enumerate(segments, 1):
            room = min(count * _MEAN_BYTES, _MOST_BYTES) - self._file.tell()
            if self.is_whole and segment.length and not self._write(segment, room):
                self.is_whole = False
                self._file.truncate(0)
            yield segment

    def __iter__(self) -> Iterator[Segment]:
        """All the rows, if the cache `is_whole`."""
        self._file.flush()
        records, texts = np.memmap(self._file, self._record(), "r"), np.array([*self._texts], TEXT)

        def column(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Column:
            values, decode = records[name], texts.take if dtype == TEXT else np.array
            return Column(name, values.shape, dtype, lambda a, b: decode(values[a:b]))

        columns = {field[0]: column(*field) for field in self._fields}
        step = max(_MEAN_BYTES // records.itemsize, 1)
        for start in range(0, len(records), step):
            rows = rows_of(columns, start, start + step)
            yield Segment("the cache", rows["terminated"].length, rows)

    def _record(self) -> np.dtype[np.void]:
        return np.dtype([(n, "i4" if d == TEXT else d, shape) for n, d, shape in self._fields])

    def _write(self, segment: Segment, room: int) -> bool:
        length, texts = segment.length, self._texts
        columns = {n: c for n, c in segment.columns.items() if c.length == length and not c.problem}
        fields = [(name, c.dtype, c.shape[1:]) for name, c in sorted(columns.items())]
        self._fields = self._fields or fields
        is_large = length * sum(column.row_bytes for column in columns.values()) > room
        is_unfit = any(column.compress in LOSSY or column.varies for column in columns.values())
        if is_large or is_unfit or fields != self._fields:
            return False
        records = np.empty(length, self._record())
        for name, column in columns.items():
            try:
                values = column.read(0, length)
            except DatasetError:
                return False  # That column may turn out not to be needed.
            if column.dtype == TEXT:
                values = np.array([texts.setdefault(text, len(texts)) for text in values])
            records[name] = values.reshape(column.shape)
        self._file.write(records.tobytes())
        return len(texts) <= _MOST_TEXTS
