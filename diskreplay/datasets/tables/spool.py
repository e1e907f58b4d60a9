"""A table's batches in a scratch file, where any rows of any column can be read.

A table's length and types are known only once all of it has been parsed, and so it is parsed once.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Any

import numpy as np

from diskreplay.datasets.columns import MAX_COLUMNS, MAX_DEPTH, TEXT, Columns, Series
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

Leaves = dict[str, Array | str | None]
"""A batch's columns: values, or why they cannot be imported, or None if all are missing."""

_ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class _Piece:
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """That of a row."""
    holds: str
    """One of "numbers", "text" and "bytes"."""


class Spool:
    """`add` every batch, then take the `columns`."""

    def __init__(self, file: IO[bytes]) -> None:
        self.problems: dict[str, str] = {}
        self.gaps: dict[str, None] = {}
        """The columns of numbers in which values were missing."""
        self.edges = [0]
        self._file = file
        self._pieces: dict[str, dict[int, _Piece]] = {}

    def add(self, count: int, leaves: Leaves) -> None:
        for name, values in leaves.items():
            pieces = self._pieces.setdefault(name, {})
            if len(self._pieces) > MAX_COLUMNS or name.count("/") >= MAX_DEPTH:
                raise DatasetError(
                    f"there are over {MAX_COLUMNS} columns, or names nested over {MAX_DEPTH} deep"
                )
            if isinstance(values, str):
                self.problems.setdefault(name, values)
            elif values is not None and name not in self.problems:
                pieces[len(self.edges) - 1] = self._write(values)
        self.edges.append(self.edges[-1] + count)

    def _write(self, values: Array) -> _Piece:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        if values.dtype != TEXT:
            self._file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
            return _Piece(offset, values.dtype, values.shape[1:], "numbers")
        is_text = isinstance(values[0], str)
        cells = [value.encode() for value in values] if is_text else values
        self._file.write(np.cumsum([0, *map(len, cells)], dtype=np.int64).data)
        self._file.write(b"".join(cells))
        return _Piece(offset, TEXT, (), "text" if is_text else "bytes")

    def columns(self) -> Columns:
        self._file.write(b"\0")  # An empty file cannot be mapped.
        self._file.flush()
        data, edges = np.asarray(np.memmap(self._file, np.uint8, "r")), np.array(self.edges)
        return {name: self._column(name, data, edges) for name in self._pieces}

    def _column(self, name: str, data: Array, edges: Array) -> Series:
        pieces = self._pieces[name]
        forms = sorted({(piece.holds, piece.shape) for piece in pieces.values()})
        if name in self.problems or len(forms) != 1:
            mixed = " and ".join(f"{holds} of shape {shape}" for holds, shape in forms[:2])
            return Series.unreadable(name, self.problems.get(name, f"holds {mixed or 'no values'}"))
        ((holds, shape),) = forms
        dtypes = {piece.dtype for piece in pieces.values()}
        if holds == "numbers" and len(pieces) < len(edges) - 1:
            self.gaps[name] = None
            dtypes.add(np.dtype(np.float32))
        dtype = np.result_type(*dtypes)
        if dtype.kind == "f" and any(
            _is_rounded(_rows(data, piece, edges[at + 1] - edges[at]))
            for at, piece in pieces.items()
            if piece.dtype.kind in "iu"
        ):
            return Series.unreadable(name, ROUNDED)
        missing = {"numbers": np.nan, "text": "", "bytes": b""}[holds]

        def read(start: int, stop: int) -> Array:
            parts = []
            for at in range(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop)):
                count = edges[at + 1] - edges[at]
                rows = slice(max(start - edges[at], 0), min(stop - edges[at], count))
                if at in pieces:
                    parts.append(_rows(data, pieces[at], count, rows).astype(dtype, copy=False))
                else:
                    parts.append(np.full((rows.stop - rows.start, *shape), missing, dtype))
            empty = np.empty((0, *shape), dtype)
            return parts[0] if len(parts) == 1 else np.concatenate([empty, *parts])

        return Series(name, (self.edges[-1], *shape), dtype, read)


ROUNDED = "holds integers over 2**53 beside floats or missing values, and would be rounded"


def _is_rounded(values: Array) -> bool:
    return bool(values.size) and max(-int(values.min()), int(values.max())) > 2**53


def _rows(data: Array, piece: _Piece, count: int, rows: slice = slice(None)) -> Array:
    if piece.holds == "numbers":
        return np.ndarray((count, *piece.shape), piece.dtype, data, piece.offset)[rows]
    ends = np.ndarray(count + 1, np.int64, data, piece.offset)[rows.start : rows.stop + 1].tolist()
    blob = data[piece.offset + 8 * (count + 1) :].data
    cells = [bytes(blob[start:stop]) for start, stop in pairwise(ends)]
    return np.array([cell.decode() for cell in cells] if piece.holds == "text" else cells, TEXT)
