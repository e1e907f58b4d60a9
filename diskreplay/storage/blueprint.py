"""Makes chunk files. h5py lays one out in memory; only plain writes touch the disk."""

import io
import os
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from xxhash import xxh64_intdigest

from diskreplay.storage import sealed, system
from diskreplay.storage.chunk import chunk_path, metadata_ranges
from diskreplay.storage.layout import Layout

# A child forked in the middle of a call would inherit libhdf5's lock, held for ever.
_in_hdf5 = threading.Lock()
os.register_at_fork(
    before=_in_hdf5.acquire, after_in_parent=_in_hdf5.release, after_in_child=_in_hdf5.release
)


class _SparseFile(io.RawIOBase):
    """Keeps only what is written: h5py allocates the rows and the heap, but writes neither."""

    def __init__(self) -> None:
        self.pieces: list[tuple[int, bytes]] = []
        self.size = self._position = 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def write(self, data: Any, /) -> int:
        self.pieces.append((self._position, bytes(data)))
        self.size = max(self.size, self.seek(len(data), os.SEEK_CUR))
        return len(data)

    def truncate(self, size: int | None = None, /) -> int:
        self.size = size or 0
        return self.size

    def between(self, start: int, stop: int) -> bytes:
        data = bytearray(stop - start)
        for offset, piece in self.pieces:
            if start <= offset < stop:
                data[offset - start : offset - start + len(piece)] = piece
        return bytes(data)


def _dataset(file: Any, name: bytes, dtype: np.dtype[Any], count: int) -> Any:
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    options.set_obj_track_times(False)
    kind, space = h5py.h5t.py_create(dtype, logical=True), h5py.h5s.create_simple((count,))
    return h5py.h5d.create(file.id, name, kind, space, options)


@lru_cache(maxsize=8)
def _lay_out(
    record: np.dtype[Any], schema: bytes, slots: int, heap_size: int
) -> tuple[list[tuple[int, bytes]], dict[str, int]]:
    """HDF5's own bytes with their offsets, and the header's entries for this layout."""
    metadata = _SparseFile()
    with (
        _in_hdf5,
        h5py.File(
            metadata,
            "w",
            libver=("v108", "v108"),
            userblock_size=system.PAGE,
            alignment_threshold=system.PAGE,
            alignment_interval=system.PAGE,
        ) as file,
    ):
        text = file.create_dataset("schema", data=np.bytes_(schema), track_times=False)
        rows = _dataset(file, b"rows", record, slots)
        heap = _dataset(file, b"heap", np.dtype(np.uint8), heap_size)
        offsets = {
            "schema_offset": text.id.get_offset(),
            "rows_offset": rows.get_offset(),
            "heap_offset": heap.get_offset(),
        }
    parts = offsets["rows_offset"], slots * record.itemsize, offsets["heap_offset"], heap_size
    pieces = [(a, metadata.between(a, b)) for a, b in metadata_ranges(*parts, metadata.size)]
    check = xxh64_intdigest(b"".join(piece for _, piece in pieces))
    return pieces, offsets | {"size": metadata.size, "metadata_check": check}


def create_chunk(
    folder: Path, number: int, uuid: str, layout: Layout, schema: bytes, slots: int, heap_size: int
) -> None:
    """Make an empty chunk of at least the given size, with its blocks reserved."""
    slots = max(slots, -(-system.PAGE // layout.size))
    heap_size = max(heap_size, system.PAGE)
    metadata, entries = _lay_out(layout.file_dtype, schema, slots, heap_size)
    header = {
        "uuid": uuid,
        "chunk": number,
        "slots": slots,
        "record_size": layout.size,
        "references": len(layout.heap),
        "heap_size": heap_size,
        "schema_size": len(schema),
        **entries,
    }
    pieces = [(0, sealed.seal(header)), *metadata]
    system.create_file(chunk_path(folder, number), entries["size"], pieces)
