"""`info`: what a store's state and a few records show. It must not import Numba."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.fields.arrays import FixedArray, RaggedArray
from diskreplay.fields.codec import Codec
from diskreplay.fields.graphs.codec import Graph
from diskreplay.fields.schema import Schema
from diskreplay.inspection.opening import Inspected, path_of, store_at
from diskreplay.storage.chunk import chunk_number
from diskreplay.storage.entries import log_path
from diskreplay.storage.layout import Array, Layout
from diskreplay.storage.lock import has_writer
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import Pin
from diskreplay.storage.statefile import STATE_FILE
from diskreplay.storage.system import followed
from diskreplay.storage.table import Table, Version

_SAMPLED_ROWS = 100


def info(source: Inspected, *, progress: bool = False) -> dict[str, Any]:
    """A summary of a store. It reads only a few rows, so it is quick at any size.

    Args:
        source: A store's folder, an open buffer, or a dataset that `import_dataset` reads.
        progress: Whether to draw a bar, if stderr is a terminal.

    Returns:
        `path`, `rows`, `dropped_rows`, `first_id`, `capacity`, `episodes` and `attrs`;
        `fields`, with each one's `dtype`, `shape`, `compress` and `raw_bytes`; `bytes` on disk, and
        `raw_bytes`, which the values would take as plain arrays (estimated from a sample where
        sizes vary); `writer`, whether one is alive; `checkpoints`, with each one's `name`, `rows`
        and the `bytes` that it keeps beyond the current rows; and `checkpoint_bytes`, which
        deleting all would free.

    Raises:
        CorruptStoreError: One of the store's files is damaged or missing.
    """
    with store_at(source, progress, compact=True) as folder:
        return describe(folder, path_of(source))


def describe(folder: Path, named: Path) -> dict[str, Any]:
    """`named` is what the user gave: the folder itself, or the dataset that it was made from."""
    writer = has_writer(folder)
    reader = Reader(folder, check_tail=not writer)
    version = table, first, end = reader.latest()
    schema, rows = Schema.parse(table.state.schema, folder / STATE_FILE), end - first
    episodes = table.count_episodes(first, end)
    if table.edition:  # Only such a store waits for Numba.
        from diskreplay.snapshot import Snapshot
        from diskreplay.store import Store

        snapshot = Snapshot(Store(reader, None, "numpy"), version)
        schema, rows, episodes = snapshot.schema, snapshot.rows, snapshot.count_episodes()
    fields, sizes = _fields(schema, version, rows), _file_sizes(folder)
    held = {pin.name: _held_by(pin, table, sizes) for pin in table.state.checkpoints}
    if named != folder:  # It is the temporary store that is compressed, not the dataset.
        for field in fields.values():
            field["compress"] = False
    return {
        "path": str(named),
        "rows": rows,
        "dropped_rows": end - first - rows,
        "first_id": first,
        "capacity": table.state.contents.capacity,
        "episodes": episodes,
        "fields": fields,
        "bytes": sum(sizes.values()) if named == folder else _dataset_bytes(named),
        "raw_bytes": sum(field["raw_bytes"] for field in fields.values()),
        "writer": writer,
        "checkpoints": [
            {"name": pin.name, "rows": pin.rows, "bytes": sum(map(sizes.__getitem__, files))}
            for pin, files in zip(table.state.checkpoints, held.values(), strict=True)
        ],
        "checkpoint_bytes": sum(sizes[name] for name in set().union(*held.values())),
        "attrs": table.notes.attrs,
    }


def _file_sizes(folder: Path) -> dict[str, int]:
    sizes = {}
    for name in os.listdir(folder):
        with suppress(FileNotFoundError):  # A live writer has just deleted it.
            sizes[name] = os.lstat(followed(folder / name)).st_size
    return sizes


def _dataset_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _held_by(pin: Pin, table: Table, sizes: dict[str, int]) -> set[str]:
    """The files that a checkpoint needs and the current rows do not."""
    own = {pin.file, pin.priorities} - {table.state.contents.priorities}
    own |= {
        log_path(Path(), n).name for n in pin.revisions if not (table.log and n in table.log.files)
    }
    numbers = {name: chunk_number(name) for name in sizes}
    return {
        name
        for name, number in numbers.items()
        if name in own or (number and pin.holds(number) and number not in table.chunks)
    }


def _fields(schema: Schema, version: Version, rows: int) -> dict[str, dict[str, Any]]:
    fields = {name: field.plain() | {"raw_bytes": 0} for name, field in schema.fields().items()}
    if rows:
        records = _some_records(version, schema.layout)
        for name, codec in schema.codecs.items():
            fields[name]["raw_bytes"] = round(_row_bytes(codec, records) * rows)
    return fields


def _some_records(version: Version, layout: Layout) -> Array:
    table, first, end = version
    records = []
    for id in np.linspace(first, end - 1, min(_SAMPLED_ROWS, end - first)).round().tolist():
        ((number, slot, _, _),) = table.clip(int(id), int(id) + 1)
        chunk = table.chunks[number]
        records.append(chunk.map.bytes()[chunk.rows_offset + slot * layout.size :][: layout.size])
    return np.concatenate(records).view(layout.dtype)


def _row_bytes(codec: Codec, records: Array) -> float:
    if isinstance(codec, FixedArray):
        return float(codec.size)
    if isinstance(codec, RaggedArray):
        counts = records[codec.columns()[1].name].prod(axis=1, dtype=np.float64)
        fixed = math.prod([axis for axis in codec.shape if axis is not None])
        return float(counts.mean() * fixed * codec.dtype.itemsize)
    if isinstance(codec, Graph):
        numbers = records[codec.name]
        leaves = codec.anatomy.heap
        sizes = [numbers[:, leaf.own].prod(axis=1, dtype=float) * leaf.unit for leaf in leaves]
        return float(np.sum(sizes) / len(records))
    return float(records[codec.name][:, 1].mean())
