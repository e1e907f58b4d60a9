"""Appending a source's segments to a store, a slab of rows at a time."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.threads import Pool
from diskreplay.common.types import Array
from diskreplay.datasets.checks import MAX_ROW_BYTES
from diskreplay.datasets.columns import SLAB_BYTES, TEXT, Column, nest
from diskreplay.datasets.files.images import decoded_jpegs
from diskreplay.datasets.planning import Plan
from diskreplay.datasets.segments import END_FLAGS, Segment
from diskreplay.errors import DatasetError
from diskreplay.fields.field import Field
from diskreplay.store import FIRST, INTERRUPTS, PARTIAL

_HEADER_FLAGS = {"is_first": FIRST, "interrupts": INTERRUPTS, "lacks_start": PARTIAL}
_COMMIT_BYTES = 16 << 20
_VIDEO_RATIO = 16  # Pixels to packets, by size. A low guess, used only to size slabs.
_THREADS = min(os.cpu_count() or 1, 16)


def store(
    segments: Iterable[Segment], plan: Plan, buffer: ReplayBuffer, advance: Callable[[int], None]
) -> None:
    """Append the planned fields of every segment, with the planned endings and labels.

    One thread appends a slab while the next is read, and others transcode the video of a few more.
    """
    episodes, stored, unsynced = plan.episodes, 0, 0
    flags = {name: Column.flag(name, rows, episodes.rows) for name, rows in episodes.flags.items()}
    # Room is made ahead only for rows of one size.
    vary = (f.compress or f.shape is None or None in f.shape for f in plan.fields.values())
    expected = 0 if any(vary) else episodes.rows

    def append(slab: dict[str, Any], start: int, stop: int) -> None:
        nonlocal unsynced
        slab = {name: v.result() if isinstance(v, Future) else v for name, v in slab.items()}
        ends = {name: flag.read(start, stop) for name, flag in flags.items()}
        headers = np.sum([ends.pop(name) * bit for name, bit in _HEADER_FLAGS.items()], axis=0)
        rows = nest({name: v.tolist() if v.dtype == TEXT else v for name, v in slab.items()} | ends)
        buffer.store.expect(expected)
        buffer.appender.extend(rows, 0, None, headers)
        unsynced += sum(values.nbytes for values in slab.values())
        if unsynced >= _COMMIT_BYTES:  # So the disk works meanwhile, not only at the end.
            buffer.store.commit_soon()
            unsynced = 0
        advance(stop - start)

    buffer.appender.trust()
    with Pool(_THREADS) as transcoders, Pool(1) as appender:
        waiting: deque[Future[None]] = deque()
        for count, slab in (s for each in segments for s in _slabs(each, plan.fields, transcoders)):
            waiting.append(appender.submit(append, slab, stored, stored := stored + count))
            ahead = _THREADS if any(isinstance(v, Future) for v in slab.values()) else 1
            while len(waiting) > ahead:
                waiting.popleft().result()
        while waiting:
            waiting.popleft().result()
    if stored != episodes.rows:
        raise DatasetError("the source changed while it was being read; import it again")
    if episodes.ends_in_cut:
        buffer.end_episode()
    buffer.store.interrupt()
    episodes.label(buffer)


def _slabs(
    segment: Segment, fields: dict[str, Field], transcoders: Executor
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The rows in bounded pieces, each after its length. Video comes as a future."""
    columns = {name: segment.columns[name] for name in fields if name not in END_FLAGS}
    videos = {n: c.transcode for n, c in columns.items() if fields[n].compress == "video"}
    row_bytes = sum(
        c.row_bytes // (_VIDEO_RATIO if videos.get(n) else 1) for n, c in columns.items()
    )
    step = max(SLAB_BYTES // max(row_bytes, 8), 1)
    # A compressed chunk that two slabs share is unpacked twice.
    block = max(columns.values(), key=lambda column: column.row_bytes).block
    if block * row_bytes <= MAX_ROW_BYTES:
        step = max(step // block, 1) * block
    for start in range(0, segment.length, step):
        stop = min(start + step, segment.length)
        slab: dict[str, Any] = {}
        for name, column in columns.items():
            if transcode := videos.get(name):
                slab[name] = transcoders.submit(transcode, start, stop)
            else:
                slab[name] = _as_stored(column.read(start, stop), column, fields[name])
        yield stop - start, slab


def _as_stored(values: Array, column: Column, field: Field) -> Array:
    """A column's values in the form that its field takes."""
    if isinstance(field.dtype, str) and field.dtype == "json":
        return np.fromiter(map(json.loads, values), object, len(values))
    if None in (field.shape or ()):
        return np.fromiter((row.astype(field.dtype, copy=False) for row in values), object)
    if values.dtype == TEXT and (column.compress != "jpeg" or field.compress == "jpeg"):
        return values
    values = decoded_jpegs(column, values) if values.dtype == TEXT else values
    return np.ascontiguousarray(values, field.dtype).reshape(len(values), *field.shape or ())
