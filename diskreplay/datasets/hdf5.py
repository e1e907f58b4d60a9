"""HDF5 files as columns, with nothing read from outside the file."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from diskreplay.datasets.columns import (
    MAX_COLUMNS,
    MAX_DEPTH,
    MAX_ROW_BYTES,
    Columns,
    Series,
    reading,
    stored_column,
)
from diskreplay.datasets.images import padded_frames
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

RAGGED = "has rows of varying length"

_MAX_CHUNK_BYTES = 1 << 30
_ONLY_THIS_FILE = "only data inside the file is imported, so copy it in first"

_reading = partial(reading, damage=(OSError, KeyError, RuntimeError, ValueError, TypeError))


class Hdf5File:
    """An open HDF5 source. Groups are named by their path, the root by ""."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading("the HDF5 header"):
            self._root = h5py.File(path, "r")
        try:
            self._refuse_external_links()
            self.names = self.members("")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the file; its columns stop working."""
        self._root.close()

    def members(self, group: str) -> list[str]:
        """The names in a group; none if there is no such group."""
        with _reading(f"group {group or '/'!r}"):
            node = self._root.get(group or "/")
            return _names(node) if isinstance(node, h5py.Group) else []

    def numbered(self, group: str, prefix: str) -> list[str]:
        """The members called `<prefix>_<number>`, in the order of their numbers."""
        found = (re.fullmatch(rf"{prefix}_(\d+)", name) for name in self.members(group))
        return [match[0] for match in sorted(filter(None, found), key=lambda m: int(m[1]))]

    def attrs(self, group: str = "") -> dict[str, Any]:
        """A group's attributes, as plain Python values."""
        with _reading(f"the attributes of {group or '/'!r}"):
            return {name: _plain(value) for name, value in self._root[group or "/"].attrs.items()}

    def attr_names(self, group: str) -> list[str]:
        """The names of a group's attributes, which is quicker than reading them."""
        with _reading(f"the attributes of {group!r}"):
            return list(self._root[group].attrs)

    def columns(self, group: str = "", without: tuple[str, ...] = ()) -> Columns:
        """Every dataset under a group, by its path from there, less the members `without`."""
        found: Columns = {}
        with _reading(f"group {group or '/'!r}"):
            node = self._root[group or "/"]
            if not isinstance(node, h5py.Group):
                raise DatasetError(f"{group!r} is a dataset where a group was expected")
            for count, (name, member) in enumerate(_walk(node, "", without)):
                if count >= MAX_COLUMNS or name.count("/") >= MAX_DEPTH:
                    raise DatasetError(
                        f"group {group or '/'!r} has over {MAX_COLUMNS} members, "
                        f"or nests them over {MAX_DEPTH} deep"
                    )
                if isinstance(member, h5py.Dataset):
                    found[name] = self._column(name, member)
        return found

    def column(self, name: str) -> Series:
        """One dataset, by its path."""
        with _reading(repr(name)):
            dataset = self._root.get(name)
            if not isinstance(dataset, h5py.Dataset):
                raise DatasetError(f"the dataset {name!r} is missing")
            return self._column(name, dataset)

    def _refuse_external_links(self) -> None:
        # For the whole file at once, because a soft link can lead through any other link.
        def foreign(name: bytes, info: Any) -> bytes | None:
            return None if info.type in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT) else name

        with _reading("the list of groups"):
            name = self._root.id.links.visit(foreign, info=True)
        if name is not None:
            link = name.decode(errors="replace")
            raise DatasetError(f"{link!r} is an external link; {_ONLY_THIS_FILE}")

    def _refuse_outside_data(self, dataset: h5py.Dataset, depth: int = 0) -> None:
        if dataset.external:
            raise DatasetError(f"{dataset.name!r} has external storage; {_ONLY_THIS_FILE}")
        if not dataset.is_virtual:
            return
        for file, name in {(s.file_name, s.dset_name) for s in dataset.virtual_sources()}:
            source = self._root.get(name) if file == "." and "%" not in name else None
            if not isinstance(source, h5py.Dataset) or depth >= 2:
                raise DatasetError(
                    f"{dataset.name!r} is a virtual dataset over {name!r} in {file!r}; "
                    f"{_ONLY_THIS_FILE}"
                )
            self._refuse_outside_data(source, depth + 1)

    def _column(self, name: str, dataset: h5py.Dataset) -> Series:
        self._refuse_outside_data(dataset)
        shape, dtype = dataset.shape, dataset.dtype
        problem = self._problem(dataset)
        if problem:
            return Series.unreadable(name, problem)

        def read(start: int, stop: int) -> Array:
            with _reading(repr(dataset.name)):
                return np.asarray(dataset[start:stop] if shape else [dataset[()]])

        if _may_hold_files(dataset) and (frames := padded_frames(name, shape[0], read)):
            return frames
        if h5py.check_vlen_dtype(dtype) not in (None, str, bytes):
            return Series(name, shape, dtype, read, problem=RAGGED)
        return stored_column(name, shape, dtype, read, dataset.chunks[0] if dataset.chunks else 1)

    def _problem(self, dataset: h5py.Dataset) -> str | None:
        if dataset.shape is None:
            return "is empty"
        if h5py.check_ref_dtype(dataset.dtype):
            return "holds HDF5 references"
        # Tianshou's mark: anything but these two is the name of a pickled class.
        if _plain(dataset.attrs.get("__data_type__", "ndarray")) not in ("ndarray", "Tensor"):
            return "is pickled, and nothing is ever unpickled"
        itemsize = dataset.dtype.itemsize
        chunk_bytes = math.prod(dataset.chunks) * itemsize if dataset.chunks else 0
        if chunk_bytes > _MAX_CHUNK_BYTES:
            return f"has HDF5 chunks of over {_MAX_CHUNK_BYTES >> 30} GiB"
        # HDF5 makes up what was never written. A sparse flag relies on that; so does a lie.
        declared = math.prod(dataset.shape) * itemsize
        if declared > MAX_ROW_BYTES:
            written = dataset.id.get_num_chunks() * chunk_bytes if chunk_bytes else 0
            if declared > 2 * max(written, self.path.stat().st_size):
                return f"declares shape {dataset.shape}, most of which was never written"
        return None


def _may_hold_files(dataset: h5py.Dataset) -> bool:
    """Whether each row is bytes, and enough of them for an image."""
    shape, dtype = dataset.shape, dataset.dtype
    if h5py.check_vlen_dtype(dtype) == np.dtype(np.uint8):
        return len(shape) == 1 and shape[0] > 0
    is_bytes = len(shape) == 2 if dtype == np.uint8 else len(shape) == 1 and dtype.kind == "S"
    return is_bytes and shape[0] > 0 and 64 < math.prod(shape[1:]) * dtype.itemsize <= MAX_ROW_BYTES


def _names(group: h5py.Group) -> list[str]:
    names = list(group)
    for name in names:
        if isinstance(name, bytes):
            raise DatasetError(f"the name {name!r} is not UTF-8, so the file may be damaged")
    return names


def _walk(group: h5py.Group, prefix: str, without: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for name in _names(group):
        if name not in without:
            member = group[name]
            yield prefix + name, member
            if isinstance(member, h5py.Group):
                yield from _walk(member, f"{prefix}{name}/", ())


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, bool | int | float | str) else None
