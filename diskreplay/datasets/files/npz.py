"""npz files as columns. `numpy.load` reads a member into memory; this maps an unpacked copy."""

import io
import math
import shutil
import zipfile
import zlib
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from tokenize import TokenError
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.datasets.checks import PARTIAL_SUFFIXES, IncompleteError, reading, skip_advice
from diskreplay.datasets.columns import PICKLED, SLAB_BYTES, Column
from diskreplay.datasets.files.file import File
from diskreplay.datasets.job import Job
from diskreplay.errors import DatasetError

DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError)


class NpzFile(File):
    """An npz file, or a folder of .npy files. Slashes in its keys make groups."""

    def __init__(self, path: Path, job: Job, opened: ExitStack) -> None:
        super().__init__(path, job, opened)
        with reading("the zip directory", DAMAGE):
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
        if self._zip and info.header_offset < 0:
            raise IncompleteError(f"{name!r} starts before the file does, so that is cut short")
        with reading(repr(name), DAMAGE), self._open(info) as stream:
            npy = np.lib.format
            is_old = npy.read_magic(stream) == (1, 0)
            header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            shape, _, dtype = header(stream)
            if dtype.hasobject:
                return Column.unreadable(name, PICKLED)
            size = info.file_size - stream.tell()
            if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > size:
                raise EOFError(f"it declares shape {shape} but holds only {size} bytes")
        values, compress = cache(lambda: self._load(info, name)), bool(info.compress_type) or None
        return Column.stored(name, shape, dtype, lambda a, b: values()[a:b], compress=compress)

    def _open(self, info: zipfile.ZipInfo) -> Any:
        return self._zip.open(info) if self._zip else (self.path / info.filename).open("rb")

    def _load(self, info: zipfile.ZipInfo, name: str) -> Array:
        """A member is read to its end before any row is used, since its checksum is there."""
        with reading(repr(name), DAMAGE), self._open(info) as stream:
            if info.file_size <= SLAB_BYTES:
                return np.atleast_1d(np.load(io.BytesIO(stream.read())))
            if not self._zip:
                return _mapped(stream.name)
            with NamedTemporaryFile(dir=self._job.scratch) as copy:
                shutil.copyfileobj(stream, copy)
                copy.flush()
                return _mapped(copy.name)


def _mapped(file: str) -> Array:
    return np.atleast_1d(np.asarray(np.load(file, "r")))
