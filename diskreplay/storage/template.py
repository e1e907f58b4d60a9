"""Makes chunk files. h5py lays one out in memory; only plain writes touch the disk."""

import mmap
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import h5py
import numpy as np
from xxhash import xxh64_intdigest

from diskreplay.storage import checksummed_json, system
from diskreplay.storage.chunk import chunk_path, metadata_ranges
from diskreplay.storage.layout import Layout
from diskreplay.storage.lock import WriterLock

PADDING = 32 << 10
"""A file is padded by up to this much, if it then ends with a whole huge page."""
_METADATA_BYTES = 1 << 20  # Far more than HDF5 needs.


class Template(NamedTuple):
    """What an empty chunk holds: its header but for its identity, and HDF5's own bytes."""

    header: dict[str, int]
    metadata: list[tuple[int, bytes]]


def _as_empty_file(memory: mmap.mmap, sizes: list[int]) -> object:
    """A file for h5py that notes the `sizes` it is given. `int` returns 0, and does nothing else.

    Its methods are all built in: Python code could be interrupted within libhdf5.
    """
    methods = {"read": memory.read, "write": memory.write, "seek": memory.seek}
    return SimpleNamespace(**methods, truncate=sizes.append, tell=int, flush=int)


def _dataset(file: Any, name: bytes, dtype: np.dtype[Any], count: int) -> Any:
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    options.set_obj_track_times(False)
    kind, space = h5py.h5t.py_create(dtype, logical=True), h5py.h5s.create_simple((count,))
    return h5py.h5d.create(file.id, name, kind, space, options)


@lru_cache(maxsize=8)
def _lay_out(record: np.dtype[Any], schema: bytes, slots: int, heap_size: int) -> Template:
    # h5py allocates the rows and the heap but writes neither, so few of these pages are touched.
    memory = mmap.mmap(-1, slots * record.itemsize + heap_size + len(schema) + _METADATA_BYTES)
    sizes: list[int] = []
    with h5py.File(
        _as_empty_file(memory, sizes),
        "w",
        libver=("v108", "v108"),
        userblock_size=system.PAGE,
        alignment_threshold=system.PAGE,
        alignment_interval=system.PAGE,
    ) as file:
        text = file.create_dataset("schema", data=np.bytes_(schema), track_times=False)
        rows = _dataset(file, b"rows", record, slots)
        heap = _dataset(file, b"heap", np.dtype(np.uint8), heap_size)
        offsets = {
            "schema_offset": text.id.get_offset(),
            "rows_offset": rows.get_offset(),
            "heap_offset": heap.get_offset(),
        }
    size = sizes[-1]
    if -size % system.HUGE_PAGE < PADDING:
        size += -size % system.HUGE_PAGE
    parts = offsets["rows_offset"], slots * record.itemsize, offsets["heap_offset"], heap_size
    pieces = [(a, memory[a:b]) for a, b in metadata_ranges(*parts, size)]
    check = xxh64_intdigest(b"".join(piece for _, piece in pieces))
    return Template(offsets | {"size": size, "metadata_check": check}, pieces)


def template_for(layout: Layout, schema: bytes, slots: int, heap_size: int) -> Template:
    """The template of a chunk of at least the given size.

    Call it on the user's thread only. That may hold h5py's lock, as in `for ... in file.items()`,
    and would deadlock if it waited for another thread that needed the lock.
    """
    slots = max(slots, -(-system.PAGE // layout.size))
    heap_size = max(heap_size, system.PAGE)
    entries, metadata = _lay_out(layout.file_dtype, schema, slots, heap_size)
    header = {
        "slots": slots,
        "record_size": layout.size,
        "references": len(layout.heap),
        "heap_size": heap_size,
        "schema_size": len(schema),
    }
    return Template(header | entries, metadata)


def create_chunk(lock: WriterLock, number: int, uuid: str, template: Template) -> system.Map:
    """Make an empty chunk, with its blocks reserved. Returns a writable map of it."""
    header = checksummed_json.seal({"uuid": uuid, "chunk": number, **template.header})
    pieces = [(0, header), *template.metadata]
    path = chunk_path(lock.folder(), number)
    return system.create_mapped(path, template.header["size"], lock.folder, pieces)
