"""HDF5 files as columns, with nothing read from outside the file."""

import math
import re
from collections.abc import Collection, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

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
from diskreplay.storage.layout import Array

_CACHE_BYTES = 1 << 20
_ONLY_THIS_FILE = "only data inside the file is imported, so copy it in first"

_reading = partial(reading, damage=(OSError, KeyError, RuntimeError, ValueError, TypeError))


class Hdf5File:
    """An open HDF5 source. Groups are named by their path, the root by ""."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading("the HDF5 header"):
            self._root = h5py.File(path, "r")
        try:
            self._limit_cache(0)
            self._dangling = self._check_links()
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
            names = _names(node.id) if isinstance(node, h5py.Group) else []
        if len(names) > self._most_names:
            self._limit_cache(len(names))
        return names

    def numbered(self, group: str, prefix: str) -> list[str]:
        """The members called `<prefix>_<number>`, in the order of their numbers."""
        found = (re.fullmatch(rf"{prefix}_(\d+)", name) for name in self.members(group))
        names = [match[0] for match in sorted(filter(None, found), key=lambda m: int(m[1]))]
        return [name for name in names if f"{group}/{name}".lstrip("/") not in self._dangling]

    def attrs(self, group: str = "", without: Collection[str] = ()) -> dict[str, Any]:
        """A group's attributes, as plain Python values."""
        with _reading(f"the attributes of {group or '/'!r}"):
            node = self._open(group)
            attrs = (h5py.h5a.open(node, index=n) for n in range(h5py.h5a.get_num_attrs(node)))
            named = {attr.name.decode(errors="replace"): attr for attr in attrs}
            return {n: _plain(self._attr(node, a)) for n, a in named.items() if n not in without}

    @staticmethod
    def _attr(node: Any, attr: Any) -> Any:
        """A single number is read at h5py's low level, which is quicker."""
        dtype = _dtype(attr.get_type().encode())
        if dtype.kind not in "biuf" or attr.get_storage_size() != dtype.itemsize or attr.shape:
            return h5py.Group(node).attrs[attr.name]
        value = np.empty((), dtype)
        attr.read(value, _memory_type(dtype))
        return value

    def columns(self, group: str = "", without: tuple[str, ...] = ()) -> Columns:
        """Every dataset under a group, by its path from there, less the members `without`."""
        found: Columns = {}
        with _reading(f"group {group or '/'!r}"):
            node = self._open(group)
            if not isinstance(node, h5py.h5g.GroupID):
                raise DatasetError(f"{group!r} is a dataset where a group was expected")
            for count, (name, member) in enumerate(_walk(node, "", without), 1):
                check_limits(count, name)
                if isinstance(member, h5py.h5d.DatasetID):
                    found[name] = self._column(name, member, f"/{group}/{name}".replace("//", "/"))
                elif isinstance(member, str):
                    problem = f"is a link to {member!r}, which is absent"
                    found[name] = Column.unreadable(name, problem)
        return found

    def column(self, name: str) -> Column:
        """One dataset, by its path."""
        with _reading(repr(name)):
            dataset = self._root.get(name)
            if not isinstance(dataset, h5py.Dataset):
                raise DatasetError(f"the dataset {name!r} is missing")
            return self._column(name, dataset.id, dataset.name)

    def _limit_cache(self, names: int) -> None:
        """HDF5's cache of metadata would grow to 300 MB. It must hold a group's list of names."""
        self._most_names, config = names, self._root.id.get_mdc_config()
        config.min_size = config.max_size = config.initial_size = min(
            max(_CACHE_BYTES, 32 * names), 32 * _CACHE_BYTES
        )
        self._root.id.set_mdc_config(config)

    def _open(self, path: str) -> Any:
        """h5py's low level costs a fraction of its objects, and an episode has several datasets."""
        return h5py.h5o.open(self._root.id, path.encode() or b"/")

    def _check_links(self) -> set[str]:
        """Refuse links that leave the file, and return those that lead nowhere."""
        soft = []

        # For the whole file at once, because a soft link can lead through any other link.
        def foreign(name: bytes, info: Any) -> bytes | None:
            if info.type == h5py.h5l.TYPE_SOFT:
                soft.append(name)
            return None if info.type in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT) else name

        with _reading("the list of groups"):
            if (name := self._root.id.links.visit(foreign, info=True)) is not None:
                link = name.decode(errors="replace")
                raise DatasetError(f"{link!r} is an external link; {_ONLY_THIS_FILE}")
            return {n.decode(errors="replace") for n in soft if self._root.get(n) is None}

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
        return stored_column(name, shape, dtype, read, chunks[0] if chunks else 1)

    def _problem(
        self, dataset: Any, shape: tuple[int, ...] | None, dtype: Any, chunks: tuple[int, ...]
    ) -> str | None:
        if shape is None:
            return "is empty"
        if dtype.kind == "O" and h5py.check_ref_dtype(dtype):
            return "holds HDF5 references"
        # Tianshou's mark: anything but these two is the name of a pickled class.
        if h5py.h5a.exists(dataset, b"__data_type__"):
            mark = _plain(h5py.Dataset(dataset).attrs["__data_type__"])
            if mark not in ("ndarray", "Tensor"):
                return PICKLED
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


def _names(group: Any) -> list[str]:
    try:
        return [name.decode() for name in group]
    except UnicodeDecodeError as error:
        raise DatasetError(
            f"the name {error.object!r} is not UTF-8, so the file may be damaged"
        ) from None


def _walk(group: Any, prefix: str, without: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Each member's low-level object, or for a link that leads nowhere its target."""
    for name in _names(group):
        if name not in without:
            try:
                member = h5py.h5o.open(group, name.encode())
            except KeyError:
                if group.links.get_info(name.encode()).type != h5py.h5l.TYPE_SOFT:
                    raise
                member = group.links.get_val(name.encode()).decode(errors="replace")
            yield prefix + name, member
            if isinstance(member, h5py.h5g.GroupID):
                yield from _walk(member, f"{prefix}{name}/", ())


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, bool | int | float | str) else None
