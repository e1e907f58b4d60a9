"""A table's batches in a scratch file, where any rows of any column can be read.

A table's length and types are known only once all of it has been parsed, and so it is parsed once.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any

import numpy as np

from diskreplay.datasets.columns import TEXT, Column, Columns, check_limits
from diskreplay.storage.layout import Array

Leaves = dict[str, Array | str | None]
"""A batch's columns: values, or why they cannot be imported, or None if all are missing."""
ROUNDED = "holds integers over 2**53 beside floats or missing values, and would be rounded"


@dataclass(frozen=True, slots=True)
class _Piece:
    """Where one batch of one column lies in the file."""

    offset: int
    count: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """That of a row."""
    holds: str
    """One of "numbers", "text" and "bytes"."""


class Spool:
    """`add` every batch, then take the `columns`, which open the file again by its name."""

    def __init__(self, file: IO[bytes]) -> None:
        self.problems: dict[str, str] = {}
        self.gaps: dict[str, None] = {}
        """The columns of numbers in which values were missing."""
        self.edges = [0]
        """The first row of each batch, and the end of the last."""
        self._file = file
        self._pieces: dict[str, dict[int, _Piece]] = {}

    def add(self, count: int, leaves: Leaves) -> None:
        for name, values in leaves.items():
            pieces = self._pieces.setdefault(name, {})
            check_limits(len(self._pieces), name)
            if isinstance(values, str):
                self.problems.setdefault(name, values)
            elif values is not None and name not in self.problems:
                pieces[len(self.edges) - 1] = self._write(values)
        self.edges.append(self.edges[-1] + count)

    def _write(self, values: Array) -> _Piece:
        offset = self._file.tell()
        if values.dtype != TEXT:
            self._file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
            return _Piece(offset, len(values), values.dtype, values.shape[1:], "numbers")
        is_text = isinstance(values[0], str)
        cells = [value.encode() for value in values] if is_text else values
        self._file.write(np.cumsum([0, *map(len, cells)], dtype=np.int64).data)
        self._file.write(b"".join(cells))
        return _Piece(offset, len(values), TEXT, (), "text" if is_text else "bytes")

    def columns(self) -> Columns:
        self._file.flush()
        edges = np.array(self.edges)
        return {name: self._column(name, self._file.name, edges) for name in self._pieces}

    def _column(self, name: str, path: str, edges: Array) -> Column:
        pieces = self._pieces[name]
        forms = sorted({(piece.holds, piece.shape) for piece in pieces.values()})
        if name in self.problems or len(forms) != 1:
            mixed = " and ".join(f"{holds} of shape {shape}" for holds, shape in forms[:2])
            return Column.unreadable(name, self.problems.get(name, f"holds {mixed or 'no values'}"))
        ((holds, shape),) = forms
        dtypes = {piece.dtype for piece in pieces.values()}
        if holds == "numbers" and len(pieces) < len(edges) - 1:
            self.gaps[name] = None
            dtypes.add(np.dtype(np.float32))
        dtype = np.result_type(*dtypes)
        if dtype.kind == "f" and any(
            would_round(_rows(path, piece, slice(0, piece.count)))
            for piece in pieces.values()
            if piece.dtype.kind in "iu"
        ):
            return Column.unreadable(name, ROUNDED)
        missing = {"numbers": np.nan, "text": "", "bytes": b""}[holds]

        def read(start: int, stop: int) -> Array:
            parts = []
            for at in range(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop)):
                rows = slice(max(start - edges[at], 0), min(stop, edges[at + 1]) - edges[at])
                if at in pieces:
                    parts.append(_rows(path, pieces[at], rows).astype(dtype, copy=False))
                else:
                    parts.append(np.full((rows.stop - rows.start, *shape), missing, dtype))
            empty = np.empty((0, *shape), dtype)
            return parts[0] if len(parts) == 1 else np.concatenate([empty, *parts])

        return Column(name, (self.edges[-1], *shape), dtype, read)


def would_round(values: Array) -> bool:
    """Whether some of these integers are too large for a float64."""
    return bool(values.size) and max(-int(values.min()), int(values.max())) > 2**53


def _rows(path: str, piece: _Piece, rows: slice) -> Array:
    count = rows.stop - rows.start
    if piece.holds == "numbers":
        size = math.prod(piece.shape)
        offset = piece.offset + rows.start * size * piece.dtype.itemsize
        return np.fromfile(path, piece.dtype, count * size, offset=offset).reshape(-1, *piece.shape)
    ends = np.fromfile(path, np.int64, count + 1, offset=piece.offset + 8 * rows.start)
    offset = piece.offset + 8 * (piece.count + 1) + ends[0]
    blob = np.fromfile(path, np.uint8, ends[-1] - ends[0], offset=offset).data
    cells = [bytes(blob[start:stop]) for start, stop in pairwise((ends - ends[0]).tolist())]
    return np.array([cell.decode() for cell in cells] if piece.holds == "text" else cells, TEXT)
