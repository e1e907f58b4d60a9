"""HDF5 files as columns, with nothing read from outside the file."""

import io
import math
import os
import re
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import cached_property, lru_cache, partial
from itertools import accumulate, filterfalse, takewhile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from diskreplay.common.types import Array
from diskreplay.datasets.columns import (
    MAX_CHUNK_BYTES,
    MAX_ROW_BYTES,
    PICKLED,
    Column,
    Columns,
    check_limits,
    reading,
    stored_column,
)
from diskreplay.datasets.extras import needing
from diskreplay.datasets.files.images import padded_frames
from diskreplay.errors import DatasetError
from diskreplay.fields.tree import join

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


class Hdf5File:
    """An open HDF5 source. Groups are named by their path, the root by ""."""

    def __init__(
        self, path: Path, skips: Callable[[str], bool], note: Callable[[str], None]
    ) -> None:
        self.path, self._skips, self._note = path, skips, note
        with ExitStack() as opened, _reading("the HDF5 header"):
            self._root = opened.enter_context(h5py.File(opened.enter_context(_CheckedFile(path))))
            self._limit_cache(0)
            self.names = self.members("")
            self.close = opened.pop_all().close

    def members(self, group: str) -> list[str]:
        """The names in a group; none if there is no such group."""
        with _reading(f"group {group or '/'!r}"):
            node = None if self._may_leave(group) else self._root.get(group or "/")
            members = node.id if isinstance(node, h5py.Group) else []
            names = [name.decode(errors="backslashreplace") for name in members]
        if len(names) > self._most_names:
            self._limit_cache(len(names))
        return names

    def numbered(self, group: str, prefix: str) -> list[str]:
        """The members called `<prefix>_<number>`, in the order of their numbers."""
        names = filter(re.compile(rf"{prefix}_\d{{1,99}}").fullmatch, self.members(group))
        return sorted(
            filterfalse(self._skips, names), key=lambda name: int(name[len(prefix) + 1 :])
        )

    def attrs(self, group: str = "", without: Collection[str] = ()) -> dict[str, Any]:
        """A group's attributes, as plain Python values."""
        with _reading(f"the attributes of {group or '/'!r}"):
            node = self._open(group)
            named = _attributes(node)
            wanted = [name for name in named if name not in without and not self._skips(name)]
            return {name: _plain(self._attr(node, named[name])) for name in wanted}

    @staticmethod
    def _attr(node: Any, attr: Any) -> Any:
        """A single number is read at h5py's low level, which is quicker."""
        dtype = _dtype(attr.get_type().encode())
        if dtype.kind not in "biuf" or attr.shape != ():
            return h5py.Group(node).attrs[attr.name]
        value = np.empty((), dtype)
        attr.read(value, _memory_type(dtype))
        return value

    def columns(self, group: str = "", without: tuple[str, ...] = ()) -> Columns:
        """Every dataset under a group, by its path from there, less the members `without`."""
        with _reading(f"group {group or '/'!r}"):
            node = self._open(group)
            if not isinstance(node, h5py.h5g.GroupID):
                raise DatasetError(f"{group!r} is a dataset where a group was expected")
            found: Columns = {}
            for column in self._walk(node, group, "", without):
                found[column.name] = column
                check_limits(len(found), "")
        return found

    def _walk(
        self, node: Any, group: str, prefix: str, without: tuple[str, ...]
    ) -> Iterator[Column]:
        """A key that cannot be opened is a column too, so that `skip` gets past it."""
        for key in node:
            name = prefix + key.decode(errors="backslashreplace")
            if name in without:
                continue
            try:
                with _reading(repr(name)):
                    check_limits(0, name)
                    member = self._member(node, key, name, join(group, name))
            except DatasetError as error:
                member = Column.failing(name, error)
            if isinstance(member, Column):
                yield member
            elif isinstance(member, h5py.h5g.GroupID) and not self._skips(name):
                yield from self._walk(member, group, f"{name}/", ())

    def _member(self, node: Any, key: bytes, name: str, path: str) -> Any:
        """A dataset's column, or any other member's low-level object."""
        if not name.encode().endswith(key):
            raise DatasetError(f"the name {key!r} is not UTF-8, so the file may be damaged")
        if node.links.get_info(key).type != h5py.h5l.TYPE_HARD:
            self._refuse_outside_link(path)
        try:
            member = h5py.h5o.open(node, key)
        except KeyError:
            if node.links.get_info(key).type != h5py.h5l.TYPE_SOFT:
                raise
            target = node.links.get_val(key).decode(errors="replace")
            return Column.unreadable(name, f"is a link to {target!r}, which is absent")
        attrs = _attributes(member)
        if (unread := sorted(attrs.keys() - {_KIND})) and not self._skips(name):
            owner = re.sub(r"\d+$", "N", name)  # One note, where each episode has its own key.
            self._note(f"skipped the attributes {unread} of {owner!r}")
        if not isinstance(member, h5py.h5d.DatasetID):
            return member
        if _KIND in attrs and _plain(h5py.Dataset(member).attrs[_KIND]) not in _PLAIN_KINDS:
            return Column.unreadable(name, PICKLED)
        return self._column(name, member, f"/{path}")

    def column(self, name: str) -> Column:
        """One dataset, by its path."""
        with _reading(repr(name)):
            self._refuse_outside_link(name)
            found = name in self._root and self._member(self._root.id, name.encode(), name, name)
        if not isinstance(found, Column):
            raise DatasetError(f"the dataset {name!r} is missing")
        return found

    def _limit_cache(self, names: int) -> None:
        """HDF5's cache of metadata would grow to 300 MB. It must hold a group's list of names."""
        self._most_names, config = names, self._root.id.get_mdc_config()
        config.min_size = config.max_size = config.initial_size = min(
            max(_CACHE_BYTES, 32 * names), 32 * _CACHE_BYTES
        )
        self._root.id.set_mdc_config(config)

    def _open(self, path: str) -> Any:
        """h5py's low level costs a fraction of its objects, and an episode has several datasets."""
        self._refuse_outside_link(path)
        return h5py.h5o.open(self._root.id, path.encode() or b"/")

    @cached_property
    def _has_external_link(self) -> bool:
        inner = (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)
        return bool(self._root.id.links.visit(lambda _, i: i.type not in inner or None, info=True))

    def _may_leave(self, path: str) -> bool:
        """In a file that has an external link, any soft link may lead through it."""
        links, names = self._root.id.links, (n for n in path.split("/") if n not in ("", "."))
        for step in takewhile(links.exists, map(str.encode, accumulate(names, join))):
            if links.get_info(step).type != h5py.h5l.TYPE_HARD and self._has_external_link:
                return True
        return False

    def _refuse_outside_link(self, path: str) -> None:
        if self._may_leave(path):
            raise DatasetError(f"{path!r} may lead through an external link; {_ONLY_THIS_FILE}")

    def _refuse_outside_data(self, dataset: h5py.Dataset, depth: int = 0) -> None:
        if dataset.external:
            raise DatasetError(f"{dataset.name!r} has external storage; {_ONLY_THIS_FILE}")
        if not dataset.is_virtual:
            return
        for file, name in {(s.file_name, s.dset_name) for s in dataset.virtual_sources()}:
            self._refuse_outside_link(name)
            source = self._root.get(name) if file == "." and "%" not in name else None
            if not isinstance(source, h5py.Dataset) or depth >= 2:
                raise DatasetError(
                    f"{dataset.name!r} is a virtual dataset over {name!r} in {file!r}; "
                    f"{_ONLY_THIS_FILE}"
                )
            self._refuse_outside_data(source, depth + 1)

    def _column(self, name: str, dataset: Any, path: str) -> Column:
        shape, dtype = dataset.shape, _dtype(dataset.get_type().encode())
        settings = dataset.get_create_plist()
        layout = settings.get_layout()
        if layout == h5py.h5d.VIRTUAL or settings.get_external_count():
            self._refuse_outside_data(h5py.Dataset(dataset))
        chunks = settings.get_chunk() if layout == h5py.h5d.CHUNKED else ()
        problem = _missing_filter(settings) if chunks else None
        if problem := problem or self._problem(dataset, shape, dtype, chunks):
            return Column.unreadable(name, problem)

        def read(start: int, stop: int) -> Array:
            with _reading(repr(path)):
                if not shape or dtype.kind not in "biuf" or stop <= start:
                    whole = h5py.Dataset(dataset)
                    return np.asarray(whole[start:stop] if shape else [whole[()]])
                values = np.empty((stop - start, *shape[1:]), dtype)
                memory = space = h5py.h5s.ALL
                if values.size and values.shape != shape:
                    memory, space = h5py.h5s.create_simple(values.shape), dataset.get_space()
                    space.select_hyperslab((start, *(0 for _ in shape[1:])), values.shape)
                if values.size:
                    dataset.read(memory, space, values, _memory_type(dtype))
                return values

        if _may_hold_images(shape, dtype) and (frames := padded_frames(name, shape[0], read)):
            return frames
        if dtype.kind == "O" and h5py.check_vlen_dtype(dtype) not in (None, str, bytes):
            return Column(name, shape, dtype, read, problem="has rows of varying length")
        return stored_column(
            name, shape, dtype, read, chunks[0] if chunks else 1, settings.get_nfilters() > 0
        )

    def _problem(
        self, dataset: Any, shape: tuple[int, ...] | None, dtype: Any, chunks: tuple[int, ...]
    ) -> str | None:
        if shape is None:
            return "is empty"
        if dtype.kind == "O" and h5py.check_ref_dtype(dtype):
            return "holds HDF5 references"
        chunk_bytes = math.prod(chunks) * dtype.itemsize if chunks else 0
        if chunk_bytes > MAX_CHUNK_BYTES:
            return f"has HDF5 chunks of over {MAX_CHUNK_BYTES >> 30} GiB"
        # HDF5 fills in what was never written. That suits a sparse flag, but it also lets a tiny
        # file claim any size.
        declared = math.prod(shape) * dtype.itemsize
        if declared > MAX_ROW_BYTES:
            written = dataset.get_num_chunks() * chunk_bytes if chunk_bytes else 0
            if declared > 2 * max(written, self.path.stat().st_size):
                return f"declares shape {shape}, most of which was never written"
        return None


def _attributes(node: Any) -> dict[str, Any]:
    found = {}
    for index in range(h5py.h5a.get_num_attrs(node)):
        attr = h5py.h5a.open(node, index=index)
        found[attr.name.decode(errors="replace")] = attr
    return found


@lru_cache(1024)
def _dtype(encoded: bytes) -> Any:
    """h5py works a type out anew for each dataset, which for a bool costs more than a read."""
    return h5py.h5t.decode(encoded).dtype


_memory_type = lru_cache(1024)(h5py.h5t.py_create)


def _missing_filter(settings: Any) -> str | None:
    """hdf5plugin registers Blosc, Zstandard, LZ4 and others when it is imported."""
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            with needing("hdf5"):
                import hdf5plugin  # noqa: F401
            if not h5py.h5z.filter_avail(code):
                return f"needs the HDF5 filter {code} {name[:60]!r}, which is not installed"
    return None


def _may_hold_images(shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether each row is bytes, and enough of them for an image."""
    if dtype.kind == "O" and h5py.check_vlen_dtype(dtype) == np.dtype(np.uint8):
        return len(shape) == 1 and shape[0] > 0
    is_bytes = len(shape) == 2 if dtype == np.uint8 else len(shape) == 1 and dtype.kind == "S"
    return is_bytes and shape[0] > 0 and 64 < math.prod(shape[1:]) * dtype.itemsize <= MAX_ROW_BYTES


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, bool | int | float | str) else None
