"""HDF5 files as columns, with nothing read from outside the file.

This uses h5py's low-level API, which opens a short episode in a fraction of the time.
"""

import io
import math
import os
import re
import struct
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5s, h5t, h5z

from diskreplay.common.types import Array
from diskreplay.datasets.checks import MAX_CHUNK_BYTES, MAX_ROW_BYTES, needing, reading
from diskreplay.datasets.columns import PICKLED, Column
from diskreplay.datasets.files.file import File
from diskreplay.datasets.files.images import padded_frames
from diskreplay.datasets.job import Job
from diskreplay.errors import DatasetError

_CACHE_BYTES = 1 << 20
_HEAP = b"GCOL\x01\0\0\0"
_KIND, _PLAIN_KINDS = "__data_type__", ("ndarray", "Tensor")
"""Tianshou's attribute. Any other value is the name of a pickled class."""
_ONLY_THIS_FILE = "only data inside the file is imported, so copy it in first"

_reading = partial(
    reading, damage=(OSError, KeyError, RuntimeError, ValueError, TypeError, struct.error)
)


class _CheckedFile(io.FileIO):
    """HDF5 loops for ever, deaf to signals, in a heap of strings whose sizes do not add up."""

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if count >= 16 and (head := bytes(memoryview(buffer)[:16])).startswith(_HEAP):
            start, size = self.tell() - count, int.from_bytes(head[8:], "little")
            place = 16
            while place + 16 <= size:
                number, length = struct.unpack("<H6xQ", os.pread(self.fileno(), 16, start + place))
                # Object 0 is the free space, and its size counts its header.
                place += (step := 16 + -(-length // 8) * 8 if number else length)
                if not step or place > size:
                    raise ValueError(f"the heap at byte {start} is malformed")
        return count


class Hdf5File(File):
    def __init__(self, path: Path, job: Job, opened: ExitStack) -> None:
        super().__init__(path, job, opened)
        self._open = lru_cache(8)(self._open_anew)
        with _reading("the HDF5 header"):
            self._file = opened.enter_context(h5py.File(opened.enter_context(_CheckedFile(path))))
            self._limit_cache(0)

    def members(self, group: str) -> list[str]:
        # A group outside the file is refused only if it is read.
        with _reading(f"group {group or '/'!r}"), suppress(DatasetError):
            if isinstance(node := self._open(group), h5g.GroupID):
                names = [name.decode(errors="backslashreplace") for name in node]
                if len(names) > self._most_names:
                    self._limit_cache(len(names))
                return names
        return []

    def attrs(self, group: str = "", without: Collection[str] = ()) -> dict[str, Any]:
        with _reading(f"the attributes of {group or '/'!r}"):
            named = _attributes(self._open(group))
            wanted = [name for name in named if name not in without and not self._job.skips(name)]
            return {name: _value(named[name]) for name in wanted}

    def _open_anew(self, path: str) -> Any:
        """The object at a path, or None. It is opened a link at a time, so that each is checked."""
        parent, _, name = path.rpartition("/")
        if name in ("", "."):
            return self._open(parent) if parent else h5o.open(self._file.id, b"/")
        group, key = self._open(parent), name.encode()
        if not isinstance(group, h5g.GroupID) or not group.links.exists(key):
            return None
        if group.links.get_info(key).type == h5l.TYPE_HARD:
            return h5o.open(group, key)
        if self._has_external_link:  # Then any soft link may lead through that one.
            raise DatasetError(f"{path!r} may lead through an external link; {_ONLY_THIS_FILE}")
        return h5o.open(group, key) if h5o.exists_by_name(group, key) else None

    @cached_property
    def _has_external_link(self) -> bool:
        inner = (h5l.TYPE_HARD, h5l.TYPE_SOFT)
        return bool(self._file.id.links.visit(lambda _, i: i.type not in inner or None, info=True))

    def _limit_cache(self, names: int) -> None:
        """HDF5's cache of metadata would grow to 300 MB. It must hold a group's list of names."""
        self._most_names, config = names, self._file.id.get_mdc_config()
        size = min(max(_CACHE_BYTES, 32 * names), 32 * _CACHE_BYTES)
        config.min_size = config.max_size = config.initial_size = size
        self._file.id.set_mdc_config(config)

    def _array(self, path: str, name: str) -> Column | None:
        with _reading(repr(name)):
            if (node := self._open(path)) is None:
                if "\\x" in name:
                    raise DatasetError(f"the name {name} is not UTF-8, so the file may be damaged")
                return Column.unreadable(name, "is absent, or a link to something absent")
            attrs = _attributes(node)
            if (unread := sorted(attrs.keys() - {_KIND})) and not self._job.skips(name):
                owner = re.sub(r"\d+$", "N", name)  # One note, where each episode has its own key.
                self._job.note(f"skipped the attributes {unread} of {owner!r}")
            if not isinstance(node, h5d.DatasetID):
                return None
            if _KIND in attrs and _value(attrs[_KIND]) not in _PLAIN_KINDS:
                return Column.unreadable(name, PICKLED)
            return self._dataset(node, f"/{path}", name)

    def _dataset(self, dataset: Any, path: str, name: str) -> Column:
        shape, (dtype, memory_type) = dataset.shape, _types(dataset.get_type().encode())
        settings = dataset.get_create_plist()
        if not _is_in_place(settings):
            self._refuse_outside_data(settings, path)
        chunks = settings.get_chunk() if settings.get_layout() == h5d.CHUNKED else ()
        problem = _missing_filter(settings) if chunks else None
        if problem := problem or self._problem(dataset, shape, dtype, chunks):
            return Column.unreadable(name, problem)

        def read(start: int, stop: int) -> Array:
            values, memory, space = np.zeros((stop - start, *shape[1:]), dtype), h5s.ALL, h5s.ALL
            with _reading(repr(path)):
                if values.size and shape and stop - start != shape[0]:
                    count = (stop - start, *shape[1:])
                    memory, space = h5s.create_simple(count), dataset.get_space()
                    space.select_hyperslab((start, *(0 for _ in shape[1:])), count)
                if values.size:
                    dataset.read(memory, space, values, memory_type)
            return values

        if _may_hold_images(shape, dtype) and (frames := padded_frames(name, shape[0], read)):
            return frames
        if dtype.kind == "O" and not h5py.check_string_dtype(dtype):
            return Column(name, shape, dtype, read, "has rows of varying length, or references")
        block, compress = chunks[0] if chunks else 1, settings.get_nfilters() > 0 or None
        return Column.stored(name, shape, dtype, read, block=block, compress=compress)

    def _refuse_outside_data(self, settings: Any, path: str) -> None:
        """Only a virtual dataset over plain datasets of this file passes."""
        if settings.get_external_count():
            raise DatasetError(f"{path!r} has external storage; {_ONLY_THIS_FILE}")
        for index in range(settings.get_virtual_count()):
            file, name = settings.get_virtual_filename(index), settings.get_virtual_dsetname(index)
            source = self._open(name) if file == "." and "%" not in name else None
            if not (isinstance(source, h5d.DatasetID) and _is_in_place(source.get_create_plist())):
                raise DatasetError(
                    f"{path!r} is a virtual dataset over {name!r} in {file!r}; {_ONLY_THIS_FILE}"
                )

    def _problem(
        self, dataset: Any, shape: tuple[int, ...] | None, dtype: Any, chunks: tuple[int, ...]
    ) -> str | None:
        if shape is None:
            return "is empty"
        chunk_bytes = math.prod(chunks) * dtype.itemsize if chunks else 0
        if chunk_bytes > MAX_CHUNK_BYTES:
            return f"has HDF5 chunks of over {MAX_CHUNK_BYTES >> 30} GiB"
        # HDF5 fills in what was never written. That suits a sparse flag, but it also lets a tiny
        # file claim any size.
        if (declared := math.prod(shape) * dtype.itemsize) > MAX_ROW_BYTES:
            written = dataset.get_num_chunks() * chunk_bytes if chunks else 0
            if declared > 2 * max(written, self.path.stat().st_size):
                return f"declares shape {shape}, most of which was never written"
        return None


def _is_in_place(settings: Any) -> bool:
    return bool(settings.get_layout() != h5d.VIRTUAL and not settings.get_external_count())


@lru_cache(1024)
def _types(encoded: bytes) -> tuple[Any, Any]:
    """A type in NumPy's and in HDF5's terms. For a bool, finding them costs more than a read."""
    dtype = h5t.decode(encoded).dtype
    return dtype, h5t.py_create(dtype)


def _attributes(node: Any) -> dict[str, Any]:
    opened = (h5a.open(node, index=index) for index in range(h5a.get_num_attrs(node)))
    return {attr.name.decode(errors="replace"): attr for attr in opened}


def _value(attr: Any) -> Any:
    if (shape := attr.shape) is None:
        return None
    dtype, memory_type = _types(attr.get_type().encode())
    if (values := np.zeros(shape, dtype)).size:
        attr.read(values, memory_type)
    return _plain(values)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, bool | int | float | str) else None


def _missing_filter(settings: Any) -> str | None:
    """hdf5plugin registers Blosc, Zstandard, LZ4 and others when it is imported."""
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5z.filter_avail(code):
            with needing("hdf5"):
                import hdf5plugin  # noqa: F401
            if not h5z.filter_avail(code):
                return f"needs the HDF5 filter {code} {name[:60]!r}, which is not installed"
    return None


def _may_hold_images(shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether each row is bytes, and enough of them for an image."""
    if dtype.kind == "O" and h5py.check_vlen_dtype(dtype) == np.dtype(np.uint8):
        return len(shape) == 1 and shape[0] > 0
    is_bytes = len(shape) == 2 if dtype == np.uint8 else len(shape) == 1 and dtype.kind == "S"
    return is_bytes and shape[0] > 0 and 64 < math.prod(shape[1:]) * dtype.itemsize <= MAX_ROW_BYTES
