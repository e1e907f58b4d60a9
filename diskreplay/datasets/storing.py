"""Appending a source's segments to a store, a slab of rows at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import Array
from diskreplay.datasets.columns import MAX_ROW_BYTES, SLAB_BYTES, TEXT, Column, Slab
from diskreplay.datasets.files.images import decoded_jpegs
from diskreplay.datasets.nesting import nest
from diskreplay.datasets.planning import Plan
from diskreplay.datasets.segments import Segment
from diskreplay.errors import DatasetError
from diskreplay.fields.field import Field
from diskreplay.store import FIRST, INTERRUPTS, PARTIAL

_HEADER_FLAGS = {"is_first": FIRST, "interrupts": INTERRUPTS, "lacks_start": PARTIAL}
_COMMIT_BYTES = 16 << 20
_VIDEO_RATIO = 16  # Pixels to packets, by size. A low guess, used only to size slabs.


def store(
    segments: Iterable[Segment], plan: Plan, buffer: ReplayBuffer, advance: Callable[[int], None]
) -> None:
    """Append the planned fields of every segment, with the planned endings and labels."""
    endings = plan.endings
    # Compressed rows vary too much in size to make room for them ahead.
    expected = 0 if any(field.compress for field in plan.fields.values()) else endings.rows
    buffer.appender.trust()
    stored = unsynced = 0
    with ThreadPoolExecutor(1) as thread:
        for slab in (
            slab for each in segments if each.length for slab in _slabs(each, plan.fields, thread)
        ):
            count = len(slab["terminated"])
            flags = {
                name: flag.read(stored, stored + count) for name, flag in endings.flags.items()
            }
            headers = np.zeros(count, np.uint8)
            for name, bit in _HEADER_FLAGS.items():
                headers[flags.pop(name)] |= bit
            buffer.store.expect(expected)
            rows = nest({n: v.tolist() if v.dtype == TEXT else v for n, v in slab.items()} | flags)
            buffer.appender.extend(rows, 0, None, headers)
            del rows  # Or this slab is held while the one after the next is read.
            unsynced += sum(values.nbytes for values in slab.values())
            if unsynced >= _COMMIT_BYTES:  # So the disk works meanwhile, not only at the end.
                buffer.store.commit_soon()
                unsynced = 0
            stored += count
            advance(count)
    if stored != endings.rows:
        raise DatasetError("the source changed while it was being read; import it again")
    if endings.ends_in_cut:
        buffer.end_episode()
    buffer.store.interrupt()
    plan.labels.store(buffer, endings.lasts)


def _slabs(segment: Segment, fields: dict[str, Field], thread: Executor) -> Iterator[Slab]:
    """The rows in bounded pieces. The thread reads one while the one before is stored."""
    columns = {name: _as_stored(segment.columns[name], field) for name, field in fields.items()}
    row_bytes = sum(
        c.row_bytes // (_VIDEO_RATIO if c.read_packets else 1) for c in columns.values()
    )
    step = max(SLAB_BYTES // row_bytes, 1)
    # A compressed chunk that two slabs share is unpacked twice.
    block = max(columns.values(), key=lambda column: column.row_bytes).block
    if block * row_bytes <= MAX_ROW_BYTES:
        step = max(step // block, 1) * block

    def read(start: int) -> Slab:
        stop = min(start + step, segment.length)
        return {name: (c.read_packets or c.read)(start, stop) for name, c in columns.items()}

    slab = read(0)
    for start in range(step, segment.length, step):
        following = thread.submit(read, start)
        yield slab
        slab = following.result()
    yield slab


def _as_stored(column: Column, field: Field) -> Column:
    """The column, with values in the form that its field takes."""

    def read(start: int, stop: int) -> Array:
        values = column.read(start, stop)
        if str(field.dtype) == "json":
            return np.fromiter(map(json.loads, values), object, len(values))
        if None in (field.shape or ()):
            return np.fromiter((row.astype(field.dtype, copy=False) for row in values), object)
        if values.dtype == TEXT and (column.compress != "jpeg" or field.compress == "jpeg"):
            return values
        values = decoded_jpegs(column, values) if values.dtype == TEXT else values
        return values.astype(field.dtype, copy=False).reshape(stop - start, *field.shape or ())

    packets = column.read_packets if field.compress == "video" else None
    return replace(column, read=read, read_packets=packets)
