"""npz files as columns. `numpy.load` reads a member whole; this streams it."""

import math
import shutil
import tempfile
import zipfile
import zlib
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.datasets.columns import (
    PICKLED,
    Column,
    Columns,
    check_limits,
    reading,
    stored_column,
    top,
)
from diskreplay.errors import DatasetError

DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError)

_reading = partial(reading, damage=DAMAGE)


class NpzFile:
    """An open npz source, or a folder of .npy files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open = ExitStack()
        self._zip = None
        if path.is_dir():
            files = sorted(path.glob("[!.]*.npy"))
            infos = [zipfile.ZipInfo.from_file(f, f.name, strict_timestamps=False) for f in files]
        else:
            with _reading("the zip directory"):
                self._zip = self._open.enter_context(zipfile.ZipFile(path))
            infos = self._zip.infolist()
        self._members = {m.filename.removesuffix(".npy"): m for m in infos}
        self.names = list(self._members)

    def attrs(self) -> dict[str, Any]:
        """The zip's comment, if that is `name=value`. NumPy does not look there."""
        comment = self._zip.comment.decode(errors="replace") if self._zip else ""
        name, _, value = comment.partition("=")
        return {name: value} if value else {}

    def close(self) -> None:
        """Close the file; its columns stop working."""
        self._open.close()

    def columns(self, *, without: tuple[str, ...] = ()) -> Columns:
        """Every array by its key, less those nested in a name in `without`."""
        for name in self.names:
            check_limits(len(self.names), name)
        return {name: self.column(name) for name in self.names if top(name) not in without}

    def column(self, name: str) -> Column:
        """One array, by its key."""
        if name not in self._members:
            raise DatasetError(f"the array {name!r} is missing")
        info = self._members[name]
        if not info.filename.endswith(".npy"):
            return Column.unreadable(name, "is not an array")
        try:
            with _reading(repr(name)):
                return self._column(name, info)
        except DatasetError as error:
            return Column.failing(name, error)

    def _column(self, name: str, info: zipfile.ZipInfo) -> Column:
        if self._zip and info.header_offset < 0:
            raise zipfile.BadZipFile("it starts before the file does")
        stream = self._zip.open(info) if self._zip else (self.path / info.filename).open("rb")
        member = _Member(name, stream, self._open)
        if member.dtype.hasobject:
            return Column.unreadable(name, PICKLED)
        needed = math.prod(member.shape) * member.dtype.itemsize
        if min(member.shape, default=0) < 0 or needed > info.file_size - member.offset:
            size = info.file_size - member.offset
            raise EOFError(f"it declares shape {member.shape} but holds only {size} bytes")
        return stored_column(
            name, member.shape, member.dtype, member.read, is_compressed=bool(info.compress_type)
        )


class _Member:
    """One array in the zip. Quick to read forward; going back starts the member again."""

    def __init__(self, name: str, stream: IO[bytes], opened: ExitStack) -> None:
        self._name = name
        self._opened = opened
        self._stream = opened.enter_context(stream)
        old = np.lib.format.read_magic(self._stream) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, self._fortran, self.dtype = header(self._stream)
        self.offset = self._stream.tell()
        self._spilled: Array | None = None
        # The last read is kept, because `obs` and `next_obs` ask for nearly the same rows.
        self._kept = b""

    def read(self, start: int, stop: int) -> Array:
        with _reading(repr(self._name)):
            if self._fortran and len(self.shape) > 1:
                return np.ascontiguousarray(self._spill()[start:stop])
            row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            data = self._bytes(self.offset + start * row_bytes, (stop - start) * row_bytes)
            return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])

    def _bytes(self, first: int, size: int) -> bytes:
        behind = self._stream.tell() - first
        if 0 <= behind <= len(self._kept):
            kept = self._kept[len(self._kept) - behind :]
        else:
            self._stream.seek(first)
            kept = b""
        self._kept = kept + self._stream.read(max(size - len(kept), 0))
        return self._kept[:size]

    def _spill(self) -> Array:
        """In Fortran order a row is spread over the member, so map an unpacked copy of it."""
        if self._spilled is None:
            copy = self._opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(self._stream, copy)
            copy.flush()
            self._spilled = np.memmap(copy, self.dtype, "r", shape=self.shape, order="F")
        return self._spilled
