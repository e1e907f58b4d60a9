"""A table's batches in a scratch file, from which any rows of a column can be read.

A table's length and types are known only once all of it has been parsed, and so it is parsed once.
Arrow's own file cannot serve, since all its batches must have one schema.
"""

import os
import weakref
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, MutableSequence
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT, Column, Columns, check_limits
from diskreplay.datasets.tables import arrow
from diskreplay.datasets.tables.arrow import Problems, UnreadableError, blank

_Index = MutableSequence[int]
"""Five numbers for each piece of a column: its form, first row, end, offset and size."""


class _Form(NamedTuple):
    kind: pa.DataType
    shape: tuple[int, ...]
    has_gaps: bool


class Spool:
    """`add` each file of a table, then take the `columns`. The scratch file goes with them."""

    def __init__(self, folder: Path) -> None:
        self.edges = [0]
        """The first row of each file, and the end of the last."""
        self.gaps: list[str] = []
        """The `columns` of numbers whose missing values are NaN."""
        self.metadata: dict[bytes, bytes] = {}
        self._file = TemporaryFile(dir=folder)  # noqa: SIM115
        self._indexes: dict[str, _Index] = {}
        self._forms: list[_Form] = []
        self._problems: Problems = {}
        weakref.finalize(self, self._file.close)

    def add(self, file: str, batches: Iterable[pa.RecordBatch], problems: Problems) -> None:
        """Add one file, whose parser fills in `problems`. After an error, it has no rows."""
        self.edges.append(self.edges[-1])
        added: dict[str, _Index] = {}
        start = 0
        for batch in batches:
            self.metadata = (batch.schema.metadata or {}) | self.metadata
            names = set()
            for field, rows in arrow.leaves(batch.schema, batch.columns):
                check_limits(len(added), name := field.name)
                if name in names:
                    problems.setdefault(name, "is the name of two columns")
                names.add(name)
                index = added.setdefault(name, array("q"))
                with arrow.spoiling(name, problems):
                    if name not in problems:
                        self._write(field, rows, start, index)
            start += len(batch)
        if start:
            added |= {name: [] for name in problems}
            for name in added.keys() ^ self._indexes.keys() if self._indexes else ():
                place = "the files before " * (name in added)
                problems.setdefault(name, f"is missing from {place}{file}")
            for name, index in added.items():
                self._indexes.setdefault(name, array("q")).extend(index)
            self._problems = problems | self._problems
            self.edges[-1] += start

    def _write(self, field: pa.Field, rows: Any, start: int, index: _Index) -> None:
        values, shape = arrow.flat(field, rows, start)
        if values.null_count == len(values):
            return
        if (form := _Form(values.type, shape, values.null_count > 0)) not in self._forms:
            self._forms.append(form)
        number, first = self._forms.index(form), self.edges[-1] + start
        before = self._forms[(self._indexes.get(field.name) or index or [number])[0]]
        if blank(before.kind) is not blank(form.kind):
            row = rows.is_valid().index(True).as_py()
            raise arrow.misfit(rows[row], start + row)
        if before.shape != shape:
            raise UnreadableError(f"has rows of shapes {before.shape} and {shape}")
        data, offset = pa.record_batch([values], [""]).serialize(), self._file.tell()
        index.extend([number, first, first + len(rows), offset, self._file.write(data)])

    def columns(self) -> Columns:
        self._file.flush()
        # An object that is null for a whole batch looks like a column there.
        groups = {name[:at] for name in self._indexes for at, c in enumerate(name) if c == "/"}
        return {
            name: self._column(name, index)
            for name, index in self._indexes.items()
            if index or name in self._problems or name not in groups
        }

    def _column(self, name: str, index: _Index) -> Column:
        if name in self._problems or not index:
            return Column.unreadable(name, self._problems.get(name, "holds no values"))
        numbers, starts, stops, offsets, sizes = (index[place::5] for place in range(5))
        forms, length = [self._forms[number] for number in numbers], self.edges[-1]
        shape, missing, dtype = forms[0].shape, blank(forms[0].kind), TEXT
        has_gaps = sum(stops) - sum(starts) < length or any(form.has_gaps for form in forms)
        if missing is np.nan:
            dtype = np.result_type(*{form.kind.to_pandas_dtype() for form in forms})
            if has_gaps:
                self.gaps.append(name)
                dtype = np.promote_types(dtype, np.float32)

        @lru_cache(1)
        def piece(at: int) -> Array:
            data = pa.py_buffer(os.pread(self._file.fileno(), sizes[at], offsets[at]))
            values = pa.ipc.read_record_batch(data, pa.schema({"": forms[at].kind}))[0]
            if dtype == TEXT:
                values = values.fill_null(missing)
            elif values.type != (kind := pa.from_numpy_dtype(dtype)):
                values = values.cast(kind)
            return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(-1, *shape)

        def read(start: int, stop: int) -> Array:
            rows = np.empty((stop - start, *shape), dtype)
            if has_gaps:
                rows[:] = missing
            for at in range(bisect_right(stops, start), bisect_left(starts, stop)):
                part = piece(at)[max(start - starts[at], 0) : stop - starts[at]]
                rows[max(starts[at] - start, 0) : stops[at] - start] = part
            return rows

        try:
            for at, form in enumerate(forms if dtype.kind == "f" else ()):
                if pa.types.is_integer(form.kind):
                    piece(at)  # Arrow refuses to round.
        except pa.ArrowInvalid as error:
            problem = f"has floats or missing values, so its integers would be rounded ({error})"
            return Column.unreadable(name, problem)
        return Column(name, (length, *shape), dtype, read)
