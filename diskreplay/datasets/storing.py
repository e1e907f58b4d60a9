"""Appending a source's segments to a store, a slab of rows at a time."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import Array
from diskreplay.datasets.columns import MAX_ROW_BYTES, SLAB_BYTES, TEXT, Column, Slab
from diskreplay.datasets.endings import number_steps
from diskreplay.datasets.files.images import decoded_jpegs
from diskreplay.datasets.nesting import nest
from diskreplay.datasets.planning import Plan, PlannedField
from diskreplay.datasets.segments import NO_START, Job, Segment
from diskreplay.storage.layout import FIRST, INTERRUPTS, PARTIAL

_UNFINISHED = "the data stops in the middle of an episode, which is marked interrupted"
_COMMIT_BYTES = 16 << 20
_VIDEO_RATIO = 16  # Pixels to packets, by size. A low guess, used only to size slabs.


def store(
    segments: Iterator[Segment],
    plan: Plan,
    job: Job,
    buffer: ReplayBuffer,
    advance: Callable[[int], None],
) -> None:
    """Append the planned fields of every segment, and close the episodes that no flag ends."""
    writer = buffer.store.writing()
    # Compressed rows vary too much in size to make room for them ahead.
    expected = 0 if any(planned.compress for planned in plan.fields.values()) else plan.rows
    buffer.appender.trust()
    open_steps = stored = unsynced = 0
    is_cut = False
    with ThreadPoolExecutor(1) as thread:
        for segment in segments:
            if open_steps and not segment.resumes:
                job.note(_UNFINISHED)
                open_steps = 0
            for slab, labels in _slabs(segment, plan, thread):
                steps, open_steps = number_steps(slab, open_steps, job.max_episode_steps)
                if plan.time_limit and not segment.succeeds:
                    plan.time_limit.apply(slab, steps, stored)
                # With `detect_resets` the store also cuts episodes, and only it knows where.
                may_be_last = slab["terminated"] | slab["truncated"] | job.detect_resets
                flags, is_cut = _row_flags(slab, labels, steps == 1, is_cut)
                writer.chunk_writer.expected_end = expected
                rows = nest({n: v.tolist() if v.dtype == TEXT else v for n, v in slab.items()})
                buffer.appender.extend(rows, 0, None, flags)
                del rows  # Or this slab is held while the one after the next is read.
                if labels:
                    may_be_last[-1] = True
                    plan.labels.add(labels, np.flatnonzero(may_be_last), stored)
                    plan.labels.flush(buffer)
                unsynced += sum(values.nbytes for values in slab.values())
                if unsynced >= _COMMIT_BYTES:  # So the disk works meanwhile, not only at the end.
                    writer.background.hurry()
                    unsynced = 0
                stored += len(steps)
                advance(len(steps))
    plan.labels.flush(buffer, at_least=1)
    if open_steps:
        job.note(_UNFINISHED)
    if is_cut:
        buffer.end_episode()
    buffer.store.interrupt()


def _row_flags(
    slab: Slab, labels: dict[str, Any], firsts: Array, follows_cut: bool
) -> tuple[Array, bool]:
    """Act on the labels `complete` and `ending`, take them out, and say if the last row is cut.

    An export marks truncated the episodes that no flag ends, for readers that know only the flags.
    """
    flags, cuts = firsts * np.uint8(FIRST | INTERRUPTS), np.zeros_like(firsts)
    if NO_START.keys() <= labels.keys():
        incomplete, endings = np.logical_not(labels.pop("complete")), labels.pop("ending")
        interrupted = incomplete & np.isin(endings, ("open", "interrupted"))
        cuts = slab["truncated"] & np.isin(endings, ("cut", "reset"))
        slab["truncated"] = slab["truncated"] & ~(interrupted | cuts)
        flags |= (firsts & incomplete & ~interrupted) * np.uint8(PARTIAL)
    flags[np.append(follows_cut, cuts[:-1])] &= ~np.uint8(INTERRUPTS)
    return flags, bool(cuts[-1])


def _slabs(segment: Segment, plan: Plan, thread: Executor) -> Iterator[tuple[Slab, dict[str, Any]]]:
    """The rows in bounded pieces, with their labels. The thread reads one while one is stored."""
    fields = plan.fields
    columns = {name: segment.columns[name] for name in fields}
    row_bytes = sum(
        column.row_bytes // (_VIDEO_RATIO if _packet_reader(column, fields[name]) else 1)
        for name, column in columns.items()
    )
    step = max(SLAB_BYTES // row_bytes, 1)
    # A compressed chunk that two slabs share is unpacked twice.
    block = max(columns.values(), key=lambda column: column.row_bytes).block
    if block * row_bytes <= MAX_ROW_BYTES:
        step = max(step // block, 1) * block

    def read(start: int) -> tuple[Slab, dict[str, Any]]:
        stop = min(start + step, segment.length)
        slab = {name: _read(column, fields[name], start, stop) for name, column in columns.items()}
        # Labels too: one may share a field's place in the file, which two threads cannot move.
        return slab, plan.labels.read(segment, start, stop)

    slab = read(0)
    for start in range(step, segment.length, step):
        following = thread.submit(read, start)
        yield slab
        slab = following.result()
    yield slab


def _packet_reader(column: Column, planned: PlannedField) -> Callable[[int, int], Array] | None:
    return column.read_packets if planned.compress == "video" else None


def _read(column: Column, planned: PlannedField, start: int, stop: int) -> Array:
    if read_packets := _packet_reader(column, planned):
        return read_packets(start, stop)
    values = column.read(start, stop)
    if planned.is_json:
        return np.fromiter(map(json.loads, values), object, len(values))
    if column.compress == "jpeg" and values.dtype == TEXT:
        if planned.compress == "jpeg":
            return values
        values = decoded_jpegs(column, values)
    return values.astype(planned.dtype, copy=False).reshape(stop - start, *planned.shape)
