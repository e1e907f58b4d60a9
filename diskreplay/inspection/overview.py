"""`info`: what a store's state and a few records show."""

import math
import os
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.common.urls import is_url
from diskreplay.fields.arrays import FixedArray, RaggedArray
from diskreplay.fields.codec import Codec
from diskreplay.fields.graphs.codec import Graph
from diskreplay.fields.schema import Schema
from diskreplay.inspection.opening import Inspected, Source, source_of, store_at
from diskreplay.storage import checkpoints, versions
from diskreplay.storage.chunk import chunk_number
from diskreplay.storage.entries import log_path
from diskreplay.storage.extents import RowRange
from diskreplay.storage.layout import Layout
from diskreplay.storage.lock import has_writer
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import CheckpointRef, Revised, State
from diskreplay.storage.statefile import STATE_FILE
from diskreplay.storage.system import followed

_SAMPLED_ROWS = 100
Sizes = dict[str, int]


def info(source: Inspected, *, progress: bool = False) -> dict[str, Any]:
    """A summary of a store. It reads only a few rows, so it is quick at any size.

    Args:
        source: A store's folder, an open buffer, a dataset that `import_dataset` reads, or the URL
            of a pushed copy. Of that only the state is fetched, so `episodes`, `raw_bytes` and
            `writer` are `None`; if any episode was dropped, so is `dropped_rows`, and `rows`
            counts those too.
        progress: Whether to draw a bar, if stderr is a terminal.

    Returns:
        `path`, `version` (`None` for a dataset), `rows`, `dropped_rows`, `first_id`, `capacity`,
        `episodes` and `attrs`; `fields`, with each one's `dtype`, `shape`, `compress` and
        `raw_bytes`; `bytes` on disk, and `raw_bytes`, which the values would take as plain arrays
        (estimated from a sample where sizes vary); `writer`, whether one is alive; `checkpoints`,
        with each one's `name`, `version`, `rows` and the `bytes` that it keeps beyond the current
        rows; and `checkpoint_bytes`, which deleting all would free.

    Raises:
        CorruptStoreError: One of the store's files is damaged or missing.
    """
    if isinstance(source, str) and is_url(source.strip()):
        return _describe_copy(source)
    with store_at(source, progress, compact=True) as folder:
        return describe(folder, source_of(source))


def describe(folder: Path, named: Source) -> dict[str, Any]:
    """`named` is what the user gave: the folder itself, or the dataset that it was made from."""
    writer = has_writer(folder)
    reader = Reader(folder, check_tail=not writer)
    present, sizes = reader.latest(), _file_sizes(folder)
    if named.checkpoint is not None:
        reader = Reader(folder, checkpoint=named.checkpoint)
    row_range = table, first, end = reader.current
    schema, rows = Schema.parse(table.state.schema, folder / STATE_FILE), end - first
    episodes = table.count_episodes(first, end)
    if table.schema_version:  # Only such a store waits for the rest of the package.
        from diskreplay.store.snapshot import Snapshot
        from diskreplay.store.store import Store

        snapshot = Snapshot(Store(reader, None, "numpy"), row_range)
        schema, rows, episodes = snapshot.schema, snapshot.rows, snapshot.count_episodes()
    fields, is_store = _fields(schema, row_range, rows), named.path == folder
    if not is_store:  # It is the temporary store that is compressed, not the dataset.
        for field in fields.values():
            field["compress"] = False
    state, log = present.table.state, present.table.log
    refs = [checkpoints.with_version(folder, state, ref) for ref in checkpoints.listed(present)]
    return {
        "path": str(named.path),
        "version": versions.of_moment(row_range) if is_store else None,
        "rows": rows,
        "dropped_rows": end - first - rows,
        "first_id": first,
        "capacity": table.state.contents.capacity,
        "episodes": episodes,
        "fields": fields,
        "bytes": sum(sizes.values()) if is_store else _dataset_bytes(named.path),
        "raw_bytes": sum(field["raw_bytes"] for field in fields.values()),
        "writer": writer,
        **_checkpoints(refs, state, present.table.chunks, log.files if log else (), sizes),
        "attrs": table.metadata.attrs,
    }


def _describe_copy(url: str) -> dict[str, Any]:
    from diskreplay.mirror.transfer import read_copy

    name, state, sizes = read_copy(url)
    contents, revised = state.contents, state.contents.revised or Revised()
    schema = Schema.parse(state.schema, Path(name))
    schema = schema.with_added(revised.fields) if revised.fields else schema
    chunks = {extent.chunk for extent in contents.extents}
    return {
        "path": name,
        "version": versions.of_state(state),
        "rows": contents.end - contents.first,
        "dropped_rows": None if revised.drops else 0,
        "first_id": contents.first,
        "capacity": contents.capacity,
        "episodes": None,
        "fields": {n: field.plain() | {"raw_bytes": None} for n, field in schema.fields().items()},
        "bytes": sum(sizes.values()),
        "raw_bytes": None,
        "writer": None,
        **_checkpoints(state.checkpoints, state, chunks, contents.log_files(), sizes),
        "attrs": contents.metadata.attrs,
    }


def _checkpoints(
    refs: list[CheckpointRef],
    state: State,
    chunks: Container[int],
    logs: Container[int],
    sizes: Sizes,
) -> dict[str, Any]:
    """Each, with the size of the files that it needs beyond the current `chunks` and `logs`."""
    spare = {name: n for name in sizes if (n := chunk_number(name)) and n not in chunks}
    listed, held = [], set[str]()
    for ref in refs:
        files = {ref.file, ref.priorities} - {state.contents.priorities}
        files |= {log_path(Path(), n).name for n in ref.revisions if n not in logs}
        own = sizes.keys() & (files | {name for name, n in spare.items() if ref.holds(n)})
        size, version = sum(sizes[name] for name in own), ref.version or None
        listed.append({"name": ref.name, "version": version, "rows": ref.rows, "bytes": size})
        held |= own
    return {"checkpoints": listed, "checkpoint_bytes": sum(sizes[name] for name in held)}


def _file_sizes(folder: Path) -> Sizes:
    sizes = {}
    for name in os.listdir(folder):
        with suppress(FileNotFoundError):  # A live writer has just deleted it.
            sizes[name] = os.lstat(followed(folder / name)).st_size
    return sizes


def _dataset_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _fields(schema: Schema, row_range: RowRange, rows: int) -> dict[str, dict[str, Any]]:
    fields = {name: field.plain() | {"raw_bytes": 0} for name, field in schema.fields().items()}
    if rows:
        records = _some_records(row_range, schema.layout)
        for name, codec in schema.codecs.items():
            fields[name]["raw_bytes"] = round(_row_bytes(codec, records) * rows)
    return fields


def _some_records(row_range: RowRange, layout: Layout) -> Array:
    table, first, end = row_range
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
