"""`Table`: the rows of one or more files, as columns over a memory-mapped scratch file."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, MutableSequence
from typing import IO

import pyarrow as pa

from diskreplay.datasets.columns import NO_VALUES, TEXT, Column, Columns, check_limits
from diskreplay.datasets.tables import arrow
from diskreplay.datasets.tables.arrow import Problems, in_file
from diskreplay.datasets.tables.pieces import Piece, Pieces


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
