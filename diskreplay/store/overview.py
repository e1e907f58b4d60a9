"""What a store's state and a few of its records show, in the form that `inspection.info` gives."""

import json
import os
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import CorruptStoreError
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Codec, Form
from diskreplay.fields.revised import schema_in
from diskreplay.storage import checkpoints, versions
from diskreplay.storage.chunk import chunk_number
from diskreplay.storage.entries import log_path
from diskreplay.storage.lock import has_writer
from diskreplay.storage.state import CheckpointRef, Revised, State
from diskreplay.storage.system import followed
from diskreplay.store.folders import open_reader
from diskreplay.store.snapshot import Snapshot, size_of

_SAMPLED_ROWS = 100
Sizes = dict[str, int]


def of_store(folder: Path, checkpoint: checkpoints.Reference | None) -> dict[str, Any]:
    writer = has_writer(folder)
    store = open_reader(folder, check_tail=not writer)
    present, sizes = store.latest(), _file_sizes(folder)
    snapshot = (
        Snapshot(store, present)
        if checkpoint is None
        else Snapshot(open_reader(folder, checkpoint))
    )
    fields = _fields(snapshot)
    state, log = present.table.state, present.table.log
    refs = [checkpoints.with_version(folder, state, ref) for ref in checkpoints.listed(present)]
    return {
        "path": str(folder),
        "version": versions.of_rows(snapshot.row_range),
        "rows": snapshot.rows,
        "dropped_rows": snapshot.end - snapshot.first - snapshot.rows,
        "first_id": snapshot.first,
        "capacity": snapshot.row_range.capacity,
        "episodes": snapshot.count_episodes(),
        "fields": fields,
        "bytes": sum(sizes.values()),
        "raw_bytes": sum(field["raw_bytes"] for field in fields.values()),
        "writer": writer,
        **_checkpoints(refs, state, present.table.chunks, log.files if log else (), sizes),
        "attrs": snapshot.attrs,
    }


def of_copy(name: str, state: State, sizes: Sizes) -> dict[str, Any]:
    """From the state alone, since the rows are elsewhere."""
    contents, revised = state.contents, state.contents.revised or Revised()
    schema = schema_in(state, Path(name))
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


def _fields(snapshot: Snapshot) -> dict[str, dict[str, Any]]:
    return {
        name: codec.field.plain()
        | {"raw_bytes": round(snapshot.rows * _row_bytes(snapshot, codec))}
        for name, codec in snapshot.schema.codecs.items()
    }


def _row_bytes(snapshot: Snapshot, codec: Codec) -> float:
    """Where sizes vary, the mean of a few rows."""
    if isinstance(codec, FixedArray):
        return float(codec.size)
    (_, first, end), name, total = snapshot.row_range, codec.name, 0
    ids = np.linspace(first, end - 1, min(_SAMPLED_ROWS, end - first)).round().astype(np.int64)
    for own in ids[:, None]:
        # Not through the snapshot, which would verify the row and the whole revision log.
        with suppress(CorruptStoreError):  # A damaged store has an overview too.
            value = snapshot.store.read(snapshot.row_range, own, [name], Form.RAW)[name][0]
            if codec.kind == "graph":
                value = [store["attributes"] for store in value.values()]
            elif codec.kind == "json":  # As text, so that its keys count.
                value = json.dumps(value, separators=(",", ":"))
            total += size_of(value, overhead=0)
    return total / max(len(ids), 1)
