"""Appends entries to the revision log, and compacts it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from diskreplay._native.values import revised_values
from diskreplay.common.types import Array
from diskreplay.errors import CorruptStoreError, SchemaError
from diskreplay.storage import system
from diskreplay.storage.background import Spare
from diskreplay.storage.entries import (
    FILE_SHIFT,
    OF_FIELDS,
    OFFSET,
    PRIORITIES,
    REVISIONS,
    Change,
    Kind,
    LogFile,
    Origin,
    are_new,
    bit_of,
    describe,
    log_path,
    next_file,
    spans_at,
)
from diskreplay.storage.extents import ExtentTable, RowRange
from diskreplay.storage.lock import WriterLock
from diskreplay.storage.log import OLDEST, ORIGIN, Log, Pointers, Replay, joined

SMALLEST_FILE, SLOW_FILE, _LARGEST_FILE = 64 << 10, 1 << 20, 128 << 20
SLACK = 1 << 20
"""The log is compacted once it holds twice the bytes that count, and this many more."""
_SHARE = 8
"""A file is about this fraction of the log, and compaction takes at least as much."""
_PER_ENTRY, _PER_ROW, _PER_LABEL_BYTE = 32 << 10, 256, 4
"""The bytes of files that a compaction must take to be worth its work on each of these."""
_PIECE_BYTES, _SCAN_ROWS = 1 << 20, 1 << 17
PAST_ORIGINS = 100_000
"""Of how many evicted episodes the origins are kept, so that they are not copied here again."""
_NOWHERE = np.zeros(0, np.uint8)


def end_of_priorities(first: int) -> Change:
    return Change(Kind.PRIORITY, "", np.array([OLDEST]), np.array([first], np.float64))


def changes_at(kind: int, name: str, ids: Array, addresses: Array, size: int) -> Iterator[Change]:
    """Changes of bounded size, with the values that a field's pointers lead to."""
    if kind == Kind.FIELD:
        yield Change(kind, name, ids, revised_values(addresses, size))
        return
    spans = spans_at(addresses, size)
    pieces = np.cumsum(spans[:, 1] * are_new(spans)) // _PIECE_BYTES
    cuts = np.flatnonzero(np.diff(pieces)) + 1
    for keys, own in zip(np.split(ids, cuts), np.split(spans, cuts), strict=True):
        yield Change(kind, name, keys, *describe(own))


def _oldest_key(name: str, keys: Array, first: int) -> int:
    evicted = keys[: keys.searchsorted(first)] if name == ORIGIN else keys[:0]
    return int(evicted[-PAST_ORIGINS:].min(initial=first))


def _lie_outside(addresses: Array, files: Iterable[LogFile]) -> Array:
    edges = sorted(file.map.address + offset for file in files for offset in (0, file.size))
    return np.asarray(np.searchsorted(np.array(edges, np.int64), addresses, "right") & 1 == 0)


def _live_changes(row_range: RowRange, kept: Sequence[LogFile]) -> Iterator[Change]:
    """The newest revision of each row and episode that is still in the store.

    It leaves out the values that pointers find in the `kept` files.
    """
    table, first, end = row_range
    assert table.log
    fields, labels = table.log.newest()
    for name, (start, addresses, size, _, kind) in fields.items():
        step = 1 + _PIECE_BYTES // (size + 8)
        for low in range(first - start, min(end - start, len(addresses)), _SCAN_ROWS):
            found = low + np.flatnonzero(addresses[low : low + _SCAN_ROWS])
            found = found[_lie_outside(addresses[found], kept)]
            for at in range(0, len(found), step):
                places = found[at : at + step]
                yield from changes_at(kind, name, places + start, addresses[places], size)
    starts = list(table.starts(first).values()) if labels else []
    for name, label in labels.items():
        keys, values = label.columns()
        live = (keys >= _oldest_key(name, keys, first)) | (keys < 0) | np.isin(keys, starts)
        yield Change(label.kind, name, keys[live], values[live])
    if saved := table.log.priorities(end):  # With evicted rows', from which new rows get theirs.
        values, step = saved.newest(), _PIECE_BYTES // 16
        for low in range(0, len(values), step):
            piece = values[low : low + step]
            yield Change(Kind.PRIORITY, "", np.arange(len(piece)) + saved.first + low, piece)
        yield end_of_priorities(saved.first)


def _field_bytes(pointers: Pointers, first: int) -> int:
    addresses = pointers.addresses[first - pointers.first :]
    total = np.count_nonzero(addresses) * (pointers.size + 8)
    if pointers.kind == Kind.VARYING:
        spans = spans_at(addresses[addresses != 0], pointers.size)
        total += spans[are_new(spans), 1].sum()
    return int(total)


def _live_bytes(log: Log, first: int, end: int) -> int:
    fields, labels = log.newest()
    rows = 16 * (end - first) * log.holds(PRIORITIES)
    rows += sum(_field_bytes(pointers, first) for pointers in fields.values())
    for name, label in labels.items():
        keys, values = label.columns()
        rows += int((keys >= _oldest_key(name, keys, first)).sum()) * (8 + values.itemsize)
    return int(rows)


def first_kept(log: Log, rows: int, limit: int) -> int:
    """The number of the oldest file to keep, of a log that should be within `limit` bytes.

    The older a file, the less of it still counts. But each compaction goes through all entries
    and rows, and copies all labels, so where that is most of the work it takes the whole log.
    """
    (fields, labels), held = log.newest(), _size(log.files)
    columns = len(fields) + log.holds(PRIORITIES)
    label_bytes = sum(column.nbytes for label in labels.values() for column in label.columns())
    worth = _PER_ENTRY * log.replay.count + _PER_ROW * rows * columns
    wanted = max(worth + _PER_LABEL_BYTE * label_bytes, held // _SHARE, 2 * (held - limit))
    for number, following in pairwise(sorted(log.files)):
        wanted -= log.files[number].size
        if wanted <= 0:
            return following
    return next_file(log.cursor) >> FILE_SHIFT


def _size(files: Mapping[int, LogFile]) -> int:
    return sum(file.size for file in files.values())


class LogWriter:
    """The log's writer for one generation. It never writes to a file of an earlier one."""

    def __init__(self, folder_lock: WriterLock, table: ExtentTable) -> None:
        state, names = table.state, table.state.contents.names
        self.log = table.log or Log((), state.log or 1, {}, Replay(state.contents.first, names))
        """The whole calls so far."""
        self._stored_names = {name: stored for stored, name in names.items()}
        self._folder_lock, self._uuid, self._generation = folder_lock, state.uuid, state.generation
        self._memory = _NOWHERE
        self._spare, self._spare_number = Spare[system.Map](), 0
        # Check for compaction on the first write, so that short-lived writers compact too.
        self._due_at, self._has_new_file = SLACK, True

    def append(
        self,
        log: Log,
        changes: Sequence[Change],
        end: int,
        last: bool,
        with_rows: bool = False,
        repeats: bool = False,
    ) -> Log:
        """The log with these entries. They count once one is `last`, and the ids reach `end`."""
        spans, cursor, files, revised_at = log.spans, log.cursor, log.files, log.revised_at
        for number, change in enumerate(changes, 1):
            if change.name in self._stored_names and change.kind in OF_FIELDS:
                change = change._replace(name=self._stored_names[change.name])
            start, needed = cursor, change.bytes_needed()
            if not spans or (cursor & OFFSET) + needed > len(self._memory):
                start = next_file(cursor)
                file = self._next_file(start >> FILE_SHIFT, needed, _size(files))
                files = {**files, start >> FILE_SHIFT: file}
            origin = Origin(
                cursor, end, self._generation, last and number == len(changes), with_rows, repeats
            )
            files[start >> FILE_SHIFT].put(self._memory, start & OFFSET, change, origin)
            cursor = start + needed
            spans = joined(spans, start, cursor, bit_of(change.kind))
            if change.kind != Kind.PRIORITY and not repeats:
                revised_at = cursor
        return Log(spans, cursor, files, log.replay, end, revised_at)

    def _next_file(self, number: int, needed: int, held: int) -> LogFile:
        """Go on in a new file, and have the one after it made meanwhile if that takes long."""
        if needed > OFFSET - system.HUGE_PAGE:
            raise SchemaError(f"a call may revise {OFFSET + 1 >> 30} GiB of a field; use several")
        finished: list[object] = [self._memory]
        size = max(min(held // _SHARE, 2 * len(self._memory), _LARGEST_FILE), needed, SMALLEST_FILE)
        spare = self._spare.take()
        map = spare if spare and spare.size >= needed else self._create(number, size)
        if len(self._memory) >= SLOW_FILE <= size <= _LARGEST_FILE:
            self._spare_number = number + 1
            self._spare.order(lambda: self._create(number + 1, size), finished)
        self._memory, self._has_new_file = map.bytes(), True
        return LogFile(self._folder_lock.folder(), number, self._uuid)

    def _create(self, number: int, size: int) -> system.Map:
        size += -size % (system.HUGE_PAGE if size > system.HUGE_PAGE else system.PAGE)
        lock = self._folder_lock
        return system.create_mapped(log_path(lock.folder(), number), size, lock.folder)

    def discard(self) -> None:
        if self._spare.take():
            log_path(self._folder_lock.folder(), self._spare_number).unlink(missing_ok=True)

    def is_due(self, row_range: RowRange) -> bool:
        """Whether compacting would free half of the log's disk, or of its readers' pointers."""
        table, first, end = row_range
        log = table.log
        assert log
        if first - log.replay.first > end - first + SLACK:
            return True
        if not self._has_new_file:
            return False
        self._has_new_file = False
        # Not the newest file, which is mostly empty.
        held = _size(log.files) - len(self._memory)
        if held > self._due_at:
            self._due_at = 2 * _live_bytes(log, first, end) + SLACK
        return held > self._due_at

    def compacted(self, row_range: RowRange) -> Log:
        """The log without its oldest files. What counts in them is appended again."""
        table, first, end = row_range
        old = table.log
        assert old
        kept_from = first_kept(old, end - first, self._due_at + len(self._memory))
        # The copies would get checksums of their own.
        if faults := old.faults(of=REVISIONS, kept_from=kept_from):
            raise CorruptStoreError(f"{faults[0]}; salvage copies what is intact")
        spans = tuple(span for span in old.spans if span.start >> FILE_SHIFT >= kept_from)
        log = Log(spans, old.cursor, old.files, Replay(first, old.replay.names))
        kept = [file for number, file in old.files.items() if number >= kept_from]
        copied = 0
        for change in _live_changes(row_range, kept):
            log = self.append(log, [change], end, True, repeats=True)
            copied += change.bytes_needed()
        # The estimate leaves out evicted rows' priorities, which are many after `resize`.
        self._due_at = max(self._due_at, 2 * copied)
        files = {number: file for number, file in log.files.items() if number >= kept_from}
        return Log(log.spans, log.cursor, files, log.replay, end, old.revised_at)
