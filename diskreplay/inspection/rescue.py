"""`salvage`: copies intact records, byte for byte, into a new store."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.atomic import staged
from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import CorruptStoreError, DatasetError, StoreLockedError
from diskreplay.inspection.survey import Survey, survey
from diskreplay.progress import progress_bar
from diskreplay.storage.chunk import Chunk
from diskreplay.storage.layout import (
    ENDED,
    FIRST,
    LINKED,
    MAX_STREAMS,
    TERMINATED,
    Array,
    Layout,
    Staging,
)
from diskreplay.storage.lock import has_writer
from diskreplay.storage.state import Extent, clip
from diskreplay.storage.writer import Writer

_PIECE_BYTES = 16 << 20


def salvage(
    source: str | os.PathLike[str], path: str | os.PathLike[str], *, progress: bool = False
) -> dict[str, Any]:
    """Copy every intact row of a damaged store into a new one. The source is left as it is.

    Rows keep their order and streams, and get ids from 0. An episode that lost rows becomes
    several: none is joined across a gap. The new store appears whole or not at all.

    Returns:
        `rows`, how many were copied; `lost`, the source's ids that were not, as `[first, last]`
        runs; `lost_rows`, their count; and `notes`, on damaged files and on what was assumed.

    Raises:
        CorruptStoreError: Not even the schema is left.
        StoreLockedError: The source has a live writer.
        FileExistsError: `path` exists.
    """
    folder, target = Path(source).expanduser(), Path(path).expanduser()
    if has_writer(folder):
        raise StoreLockedError(f"{folder} is open for writing; stop that writer first")
    if target.resolve().parent.is_relative_to(folder.resolve()):
        raise DatasetError(f"{target} is inside the damaged store; choose a path outside it")
    with staged(target) as draft:
        found = survey(folder)
        with ReplayBuffer(draft, found.capacity, mode="x", output="numpy") as buffer:
            _copy(found, buffer.store.writing(), progress)
    lost = found.lost()
    return {
        "rows": sum(run.rows for run in found.intact),
        "lost": [list(run) for run in lost],
        "lost_rows": sum(last + 1 - first for first, last in lost),
        "notes": found.remarks,
    }


def _copy(found: Survey, writer: Writer, progress: bool) -> None:
    layout, latest = found.schema.layout, np.full(MAX_STREAMS, -1)
    writer.edit(lambda state: replace(state, schema=found.schema.plain()), layout)
    with progress_bar("Salvaging", sum(run.rows for run in found.intact), progress) as advance:
        for run in found.intact:
            if run.first in found.seams:
                latest[:] = -1
            chunk = found.chunks[run.chunk]
            assert chunk is not None
            step = 1 + _PIECE_BYTES * chunk.slots // chunk.map.size
            for start in range(run.first, run.first + run.rows, step):
                (piece,) = clip([run], start, start + step)
                staging = _stage(chunk, piece, layout)
                _link(staging.header, piece.first, latest)
                with writer.lock, chunk.map.reading_ahead():
                    writer.append(staging, int(staging.header["stream"].max()))
                advance(piece.rows)
    notes = found.notes
    # An episode may go on only if the row that it would go on from is known to be its last.
    still_open = {s for s, last in notes.open if latest[s] == last} if notes else set()
    ended = set(np.flatnonzero(latest >= 0).tolist()) - still_open
    writer.note(ended=ended, attrs=notes.attrs if notes else None)


def _stage(chunk: Chunk, piece: Extent, layout: Layout) -> Staging:
    staging = Staging(layout, piece.rows)
    offset = chunk.rows_offset + piece.slot * layout.size
    staging.bytes[:] = np.ndarray(staging.bytes.shape, np.uint8, chunk.map.bytes(), offset)
    for name in layout.heap:
        offsets, lengths = staging.records[name].astype(np.int64).T
        staging.put_spans(name, chunk.heap_address + offsets, lengths, chunk)
    return staging


def _link(headers: Array, first: int, latest: Array) -> None:
    """Let a row go on with its episode only if the row before it was copied.

    `latest`, which is brought up to date, has the last id copied of each stream.
    """
    ids, streams = first + np.arange(len(headers)), headers["stream"]
    if streams.max() >= MAX_STREAMS:
        raise CorruptStoreError(f"the rows from id {first} on have a stream that no store can have")
    before = ids - headers["back"]
    copied = (before >= first) | (before == latest[streams])
    linked = copied & (headers["flags"] & FIRST == 0)
    headers["flags"] = headers["flags"] & (ENDED | TERMINATED) | np.where(linked, LINKED, FIRST)
    np.maximum.at(latest, streams, ids)
