"""`Table`: the rows of one or more files, as columns over a memory-mapped Arrow file.

A table's length and types are known only once all of it is parsed: a column of integers may go on
with floats. So each batch of each column is written as an Arrow stream with its own type:
the values end to end, in a column whose name is the shape of a row.
"""

import json
import math
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, MutableSequence
from functools import lru_cache
from typing import IO, Any

import numpy as np
import pyarrow as pa

from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT, Column, Columns, check_limits
from diskreplay.datasets.tables import arrow
from diskreplay.datasets.tables.arrow import Problems, UnreadableError, blank, in_file


class Table:
    """`add` each file, then `finish`. The columns stay readable once `scratch` is deleted."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self.columns: Columns = {}
        self.edges = [0]
        """The first row of each file, and the end of the last."""
        self.gaps: list[str] = []
        """The columns of numbers whose missing values are NaN."""
        self.metadata: dict[bytes, bytes] = {}
        self._scratch = scratch
        self._files: list[str] = []
        self._pieces: dict[str, MutableSequence[int]] = {}
        """By column, the first row and the offset in `scratch` of each batch that has values."""
        self._problems: Problems = {}

    def add(self, file: str, batches: Iterable[pa.RecordBatch], problems: Problems) -> None:
        """Add one file, whose parser fills in `problems`. After an error, it has no rows."""
        self.edges.append(self.edges[-1])
        self._files.append(file)
        added: dict[str, list[int]] = {}
        rows = 0
        for batch in batches:
            self.metadata = (batch.schema.metadata or {}) | self.metadata
            leaves = list(arrow.leaves(batch.schema, batch.columns))
            counts = Counter(field.name for field, _ in leaves)
            problems |= {n: "is the name of two columns" for n in counts if counts[n] > 1}
            for field, cells in leaves:
                check_limits(len(added), field.name)
                pieces = added.setdefault(field.name, [])
                with arrow.column_errors(field.name, problems):
                    values, shape = arrow.flat(field, cells, rows)
                    if values.null_count < len(values):
                        pieces += self.edges[-1] + rows, self._scratch.tell()
                        piece = pa.record_batch([values], [json.dumps(shape)])
                        self._scratch.writelines([piece.schema.serialize(), piece.serialize()])
            rows += len(batch)
        if rows:
            added |= {name: [] for name in problems}
            for name in added.keys() ^ self._pieces.keys() if self._pieces else ():
                place = f"the files before {file}" if name in added else file
                problems.setdefault(name, f"is missing from {place}")
            for name, pieces in added.items():
                self._pieces.setdefault(name, array("q")).extend(pieces)
            self._problems = {n: in_file(p, file) for n, p in problems.items()} | self._problems
            self.edges[-1] += rows

    def finish(self) -> None:
        """Fill in `columns` and `gaps`."""
        self._scratch.flush()
        with pa.memory_map(self._scratch.name) as file:
            memory = file.read_buffer()
        # An object that is null for a whole batch looks like a column there.
        groups = {name[:at] for name in self._pieces for at, c in enumerate(name) if c == "/"}
        for name, pieces in self._pieces.items():
            if pieces and name not in self._problems:
                with arrow.column_errors(name, self._problems):
                    self.columns[name] = self._column(name, pieces[::2], pieces[1::2], memory)
            if name in self._problems or not (pieces or name in groups):
                problem = self._problems.get(name, "holds no values")
                self.columns[name] = Column.unreadable(name, problem)

    def _column(self, name: str, starts: Any, offsets: Any, memory: pa.Buffer) -> Column:
        @lru_cache(1)
        def piece(at: int) -> tuple[Any, list[int]]:
            batch = pa.ipc.open_stream(memory[offsets[at] :]).read_next_batch()
            return batch[0], json.loads(batch.schema.names[0])

        def check(at: int, convert: Callable[[Any], Any]) -> None:
            file = bisect_right(self.edges, starts[at]) - 1
            try:
                arrow.converted(convert, piece(at)[0], starts[at] - self.edges[file], size)
            except UnreadableError as error:
                raise UnreadableError(in_file(str(error), self._files[file])) from None

        def same_kind(values: Any) -> None:
            if blank(values.type) is not missing and values.null_count < len(values):
                raise TypeError("text among numbers, or the reverse")

        first, shape = piece(0)
        length, size, missing = self.edges[-1], math.prod(shape), blank(first.type)
        dtypes, present = set(), 0
        for at in range(len(starts)):
            values, own_shape = piece(at)
            if own_shape != shape:
                raise UnreadableError(f"has rows of shapes {tuple(shape)} and {tuple(own_shape)}")
            check(at, same_kind)
            dtypes.add(values.type.to_pandas_dtype() if missing is np.nan else TEXT)
            present += len(values) - values.null_count
        dtype, has_gaps = np.result_type(*dtypes), present < length * size
        if has_gaps and dtype != TEXT:
            self.gaps.append(name)
            dtype = np.promote_types(dtype, np.float32)
        if dtype.kind == "f" and dtypes & {np.int64, np.uint64}:
            for at in range(len(starts)):
                check(at, arrow.as_floats)

        def read(start: int, stop: int) -> Array:
            rows = np.empty((stop - start) * size, dtype)
            if has_gaps:
                rows[:] = missing
            for at in range(max(bisect_right(starts, start) - 1, 0), bisect_left(starts, stop)):
                shift = (starts[at] - start) * size
                values = piece(at)[0][max(-shift, 0) : len(rows) - shift]
                values = values.fill_null(missing) if dtype == TEXT else values
                rows[max(shift, 0) :][: len(values)] = values.to_numpy(zero_copy_only=False)
            return rows.reshape(-1, *shape)

        return Column(name, (length, *shape), dtype, read)
