"""Appending a source's segments to a store, a slab of rows at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import IO, Any

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import Array
from diskreplay.datasets.columns import MAX_ROW_BYTES, SLAB_BYTES, TEXT, Column, Slab, nest, rows_of
from diskreplay.datasets.files.images import decoded_jpegs
from diskreplay.datasets.planning import Plan
from diskreplay.datasets.segments import Segment
from diskreplay.errors import DatasetError
from diskreplay.fields.field import LOSSY, Field
from diskreplay.store import FIRST, INTERRUPTS, PARTIAL

_HEADER_FLAGS = {"is_first": FIRST, "interrupts": INTERRUPTS, "lacks_start": PARTIAL}
_COMMIT_BYTES = 16 << 20
_VIDEO_RATIO = 16  # Pixels to packets, by size. A low guess, used only to size slabs.
_MEAN_BYTES, _MOST_BYTES = 1 << 20, 2 << 30
_MOST_TEXTS = 10_000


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


class Cache:
    """A scratch file with a record for each row, which the first reading fills for the second.

    Finding a short episode's arrays costs several times as much as reading them, so it is done
    once. It gives up on a source whose segments are large, or differ.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.is_whole = True
        self._file = file
        self._fields: list[tuple[str, np.dtype[Any], tuple[int, ...]]] = []
        self._texts: dict[str, int] = {}
        """The number that stands for each text in the records."""

    def fill(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        """Pass the segments on, and keep them while they fit."""
        for count, segment in enumerate(segments, 1):
            room = min(count * _MEAN_BYTES, _MOST_BYTES) - self._file.tell()
            if self.is_whole and segment.length and not self._write(segment, room):
                self.is_whole = False
                self._file.truncate(0)
            yield segment

    def __iter__(self) -> Iterator[Segment]:
        """All the rows, if the cache `is_whole`."""
        self._file.flush()
        records, texts = np.memmap(self._file, self._record(), "r"), np.array([*self._texts], TEXT)

        def column(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Column:
            values, decode = records[name], texts.take if dtype == TEXT else np.array
            return Column(name, values.shape, dtype, lambda a, b: decode(values[a:b]))

        columns = {field[0]: column(*field) for field in self._fields}
        step = max(_MEAN_BYTES // records.itemsize, 1)
        for start in range(0, len(records), step):
            rows = rows_of(columns, start, start + step)
            yield Segment("the cache", rows["terminated"].length, rows)

    def _record(self) -> np.dtype[np.void]:
        return np.dtype([(n, "i4" if d == TEXT else d, shape) for n, d, shape in self._fields])

    def _write(self, segment: Segment, room: int) -> bool:
        length, texts = segment.length, self._texts
        columns = {n: c for n, c in segment.columns.items() if c.length == length and not c.problem}
        fields = [(name, c.dtype, c.shape[1:]) for name, c in sorted(columns.items())]
        self._fields = self._fields or fields
        is_large = length * sum(column.row_bytes for column in columns.values()) > room
        is_unfit = any(column.compress in LOSSY or column.varies for column in columns.values())
        if is_large or is_unfit or fields != self._fields:
            return False
        records = np.empty(length, self._record())
        for name, column in columns.items():
            try:
                values = column.read(0, length)
            except DatasetError:
                return False  # That column may turn out not to be needed.
            if column.dtype == TEXT:
                values = np.array([texts.setdefault(text, len(texts)) for text in values])
            records[name] = values.reshape(column.shape)
        self._file.write(records.tobytes())
        return len(texts) <= _MOST_TEXTS
