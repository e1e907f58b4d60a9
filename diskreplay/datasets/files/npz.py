"""npz files as columns. `numpy.load` reads a member whole; this streams it."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.datasets.checks import PARTIAL_SUFFIXES
from diskreplay.datasets.columns import (
    PICKLED,
    Column,
    IncompleteError,
    reading,
    skip_advice,
    stored_column,
)
from diskreplay.datasets.files.file import File
from diskreplay.datasets.segments import Job
from diskreplay.errors import DatasetError

DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError)

_reading = partial(reading, damage=DAMAGE)


class NpzFile(File):
    """An npz file, or a folder of .npy files. Slashes in its keys make groups."""

    def __init__(self, path: Path, job: Job, opened: ExitStack) -> None:
        super().__init__(path, job, opened)
        with _reading("the zip directory"):
            self._zip = None if path.is_dir() else opened.enter_context(zipfile.ZipFile(path))
        files = [] if self._zip else sorted(path.glob("[!.]*.npy"))
        unfinished = [f for f in path.glob("[!.]*.npy.*") if f.suffix in PARTIAL_SUFFIXES]
        keys = [*job.usual_arrays, *(Path(file.stem).stem for file in unfinished)]
        for key in keys if path.is_dir() else ():
            if not ((path / f"{key}.npy").is_file() or job.skips(key)):
                raise IncompleteError(f"{key}.npy is missing; {skip_advice(key)}")
        infos = [zipfile.ZipInfo.from_file(f, f.name, strict_timestamps=False) for f in files]
        infos = self._zip.infolist() if self._zip else infos
        self._arrays = {i.filename.removesuffix(".npy").strip("/") or ".": i for i in infos}
        self._groups: dict[str, dict[str, None]] = defaultdict(dict)
        for key in self._arrays:
            while key:
                key, _, name = key.rpartition("/")
                self._groups[key][name] = None

    def members(self, group: str) -> list[str]:
        return list(self._groups.get(group, ()))

    def attrs(self, group: str = "") -> dict[str, Any]:
        """The root's is the zip's comment, if that is `name=value`. NumPy does not look there."""
        comment = self._zip.comment.decode(errors="replace") if self._zip and not group else ""
        name, _, value = comment.partition("=")
        return {name: value} if value else {}

    def _array(self, path: str, name: str) -> Column | None:
        info = self._arrays.get(path)
        if not info or info.is_dir():
            return None
        if path in self._groups:
            raise DatasetError(f"{name!r} is both an array and a group")
        if not info.filename.endswith(".npy"):
            return Column.unreadable(name, "is not an array")
        with _reading(repr(name)):
            if self._zip and info.header_offset < 0:
                raise zipfile.BadZipFile("it starts before the file does")
            stream = self._zip.open(info) if self._zip else (self.path / info.filename).open("rb")
            member = _Member(name, stream, self._opened)
            shape, dtype, size = member.shape, member.dtype, info.file_size - member.offset
            if dtype.hasobject:
                return Column.unreadable(name, PICKLED)
            if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > size:
                raise EOFError(f"it declares shape {shape} but holds only {size} bytes")
        return stored_column(name, shape, dtype, member.read, 1, bool(info.compress_type))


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
