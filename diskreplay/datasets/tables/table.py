"""`Table`: the rows of one or more files, as columns over a memory-mapped scratch file.

A table's length and types are known only once all of it is parsed: a column of integers may go on
with floats, and lists of one length with another. So each batch leaves a *piece* of each column:
an Arrow stream with its own type, which has the values end to end and the shapes of their rows.
"""

import json
import math
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import IO, Any

import numpy as np
import pyarrow as pa

from diskreplay.common.types import Array
from diskreplay.datasets.columns import (
    MAX_ROW_BYTES,
    NO_VALUES,
    TEXT,
    VARIES,
    Column,
    Columns,
    check_limits,
)
from diskreplay.datasets.tables import arrow
from diskreplay.datasets.tables.arrow import UNKNOWN, Problems, UnreadableError, blank, in_file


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
                    piece = Piece(len(batch), *arrow.flat(field, cells, rows))
                    has_lists = piece.shapes.size and not pa.types.is_nested(piece.values.type)
                    if has_lists or not piece.is_blank:
                        pieces += self.edges[-1] + rows, self._scratch.tell()
                        self._scratch.writelines(piece.serialized())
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
                    self.columns[name] = self._column(name, pieces, memory)
            if name in self._problems or not (pieces or name in groups):
                problem = self._problems.get(name, NO_VALUES)
                self.columns[name] = Column.unreadable(name, problem)

    def _column(self, name: str, places: MutableSequence[int], memory: pa.Buffer) -> Column:
        def load(at: int) -> Piece:
            return Piece.parse(memory[places[2 * at + 1] :])

        pieces = Pieces(places[::2], load, self.edges[-1], self._place)
        if pieces.has_gaps and pieces.dtype != TEXT:
            self.gaps.append(name)
        return pieces.column(name)

    def _place(self, row: int) -> tuple[str, int]:
        file = bisect_right(self.edges, row) - 1
        return self._files[file], row - self.edges[file]


@dataclass
class Piece:
    rows: int
    values: Any
    shapes: Array
    """As `arrow.flat` gives them."""

    def serialized(self) -> list[pa.Buffer]:
        about = json.dumps([self.rows, self.shapes.shape])
        batch = pa.record_batch([self.values], [about], metadata={"shapes": self.shapes.tobytes()})
        return [batch.schema.serialize(), batch.serialize()]

    @classmethod
    def parse(cls, memory: pa.Buffer) -> "Piece":
        batch = pa.ipc.open_stream(memory).read_next_batch()
        rows, shape = json.loads(batch.schema.names[0])
        shapes = np.frombuffer(batch.schema.metadata[b"shapes"], np.int64)
        return cls(rows, batch[0], shapes.reshape(shape))

    @property
    def is_blank(self) -> bool:
        return bool(self.values.null_count == len(self.values))

    @cached_property
    def each(self) -> Array:
        """Each row's shape. A row that is missing is empty."""
        return np.broadcast_to(self.shapes.clip(0), (self.rows, self.shapes.shape[1]))

    @cached_property
    def edges(self) -> Array:
        """Where each row's values start, and where the last one's end."""
        return np.append(0, self.each.prod(axis=1).cumsum())

    def filled(self, size: int) -> Any:
        """The values of rows that all have `size`, with nulls for those that are missing."""
        if len(self.values) == self.rows * size:
            return self.values
        if self.rows * size - len(self.values) > MAX_ROW_BYTES:
            raise UnreadableError(f"has rows of {size} values, most of which are missing")
        lacking = self.each.prod(axis=1) == 0
        cells = pa.FixedSizeListArray.from_arrays(self.values, size)
        cells = cells.take(pa.array((~lacking).cumsum() - 1, mask=lacking))
        return cells.fill_null(pa.scalar([None] * size, cells.type)).flatten()


class Pieces:
    """Finds a column's shape and dtype, or raises `UnreadableError`.

    Args:
        starts: The first row of each piece. Rows between pieces are missing.
        place: Gives the file that has a row, and the row's number in that.
    """

    def __init__(
        self,
        starts: Sequence[int],
        load: Callable[[int], Piece],
        length: int,
        place: Callable[[int], tuple[str, int]],
    ) -> None:
        self._starts, self._load, self._length, self._place = starts, load, length, place
        first = next((p for p in map(load, range(len(starts))) if not p.is_blank), None)
        if not first and (load(0).values.type != pa.null() or len(load(0).values)):
            raise UnreadableError(NO_VALUES)
        self._missing = blank(first.values.type) if first else ""
        self._rank = first.shapes.shape[1] if first else 0
        self._piece = lru_cache(1)(self._conformed)
        self.shape = self._shape()
        self.dtype, self.has_gaps = self._dtype()

    def column(self, name: str) -> Column:
        if VARIES not in self.shape:
            return Column(name, (self._length, *self.shape), self.dtype, self._read_fixed)
        if self.dtype == TEXT:
            raise UnreadableError("holds lists of bytes, which no field does")
        most = max(len(piece.values) // piece.rows for _, piece in self._all())
        shape, size = (self._length, *self.shape), most * self.dtype.itemsize
        return Column(name, shape, self.dtype, self._read_ragged, mean_bytes=size)

    def _all(self) -> Iterator[tuple[int, Piece]]:
        return ((start, self._piece(at)) for at, start in enumerate(self._starts))

    def _conformed(self, at: int) -> Piece:
        """Empty lists in JSON show neither what they would hold, nor how deep."""
        piece = self._load(at)
        rank = piece.shapes.shape[1]
        if piece.is_blank and self._missing == "":
            texts = [json.dumps(np.full(shape, None).tolist()) for shape in piece.each]
            return Piece(piece.rows, pa.array(texts), np.empty((1, 0), np.int64))
        if not len(piece.values) and rank < self._rank:
            more = (0, 0), (0, self._rank - rank)
            piece.shapes = np.pad(piece.shapes, more, constant_values=UNKNOWN)
        return piece

    def _shape(self) -> tuple[int, ...]:
        sizes: list[set[int]] = [set() for _ in range(self._rank)]
        for _, piece in self._all():
            if piece.shapes.shape[1] != self._rank:
                shapes = tuple(max(own, default=0) for own in sizes), tuple(piece.each[0].tolist())
                raise UnreadableError("has rows of shapes {} and {}".format(*shapes))
            for own, given in zip(sizes, piece.shapes.T, strict=True):
                own.update(np.unique(given[given != UNKNOWN])[:2].tolist())
        return tuple(own.pop() if len(own) == 1 else VARIES for own in sizes)

    def _dtype(self) -> tuple[np.dtype[Any], bool]:
        """Also whether numbers are missing, and so are NaN."""

        def same_kind(values: Any) -> None:
            if blank(values.type) is not self._missing and values.null_count < len(values):
                raise TypeError("text among numbers, or the reverse")

        dtypes, given, nulls = set(), 0, 0
        for start, piece in self._all():
            self._check(start, piece, same_kind)
            if not piece.is_blank:
                dtypes.add(piece.values.type.to_pandas_dtype() if self._missing is np.nan else TEXT)
            if VARIES not in self.shape:
                piece.filled(math.prod(self.shape))
            given, nulls = given + len(piece.values), nulls + piece.values.null_count
        dtype = np.result_type(*dtypes)
        is_short = VARIES not in self.shape and given < self._length * math.prod(self.shape)
        if (nulls or is_short) and dtype != TEXT:
            dtype = np.promote_types(dtype, np.float32)
        if dtype.kind == "f" and dtypes & {np.int64, np.uint64}:
            for start, piece in self._all():
                self._check(start, piece, arrow.as_floats)
        return dtype, bool(nulls or is_short)

    def _check(self, start: int, piece: Piece, convert: Callable[[Any], Any]) -> None:
        file, row = self._place(start)
        try:
            arrow.converted(
                convert, piece.values, row, lambda at: bisect_right(piece.edges, at) - 1
            )
        except UnreadableError as error:
            raise UnreadableError(in_file(str(error), file)) from None

    def _between(self, start: int, stop: int) -> Iterator[tuple[int, Piece]]:
        """The pieces that may have these rows, each with the place of its first among them."""
        first, end = max(bisect_right(self._starts, start) - 1, 0), bisect_left(self._starts, stop)
        return ((self._starts[at] - start, self._piece(at)) for at in range(first, end))

    def _read_fixed(self, start: int, stop: int) -> Array:
        size = math.prod(self.shape)
        rows = np.empty((stop - start) * size, self.dtype)
        if self.has_gaps:
            rows[:] = self._missing
        for first, piece in self._between(start, stop):
            shift = first * size
            values = piece.filled(size)[max(-shift, 0) : len(rows) - shift]
            values = values.fill_null(self._missing) if self.dtype == TEXT else values
            rows[max(shift, 0) :][: len(values)] = values.to_numpy(zero_copy_only=False)
        return rows.reshape(-1, *self.shape)

    def _read_ragged(self, start: int, stop: int) -> Array:
        rows, least = np.empty(stop - start, object), np.clip(self.shape, 0, None)
        rows.fill(np.empty(least, self.dtype))
        for first, piece in self._between(start, stop):
            low, high = max(-first, 0), min(len(rows) - first, piece.rows)
            if low < high:
                edges = piece.edges[low : high + 1]
                values = piece.values[edges[0] : edges[-1]].to_numpy(zero_copy_only=False)
                cells = np.split(values.astype(self.dtype), edges[1:-1] - edges[0])
                shapes = np.maximum(piece.each[low:high], least).tolist()
                for row, (cell, shape) in enumerate(zip(cells, shapes, strict=True), first + low):
                    rows[row] = cell.reshape(shape)
        return rows
