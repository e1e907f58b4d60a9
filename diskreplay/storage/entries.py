"""The files of the revision log. Each holds entries, end to end, and none is ever overwritten."""

import os
import re
import struct
from enum import IntEnum
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from diskreplay._native.values import join_spans, revised_values
from diskreplay.common.types import Array
from diskreplay.storage import system

FILE_SHIFT = 36
"""A position in the log has the number of its file above this bit, and an offset below."""
OFFSET = (1 << FILE_SHIFT) - 1
_NAME = re.compile(r"revisions-(\d{8,18})\.bin")
_CHECK = struct.Struct("<Q")
# The values' check, `after`, `end`, count, size of a value, generation, name length, kind, flags.
_HEADER = struct.Struct("<QQQQQIHBB")
_NAME_AT = _CHECK.size + _HEADER.size
_CACHED_BYTES = 256 << 10
_new = tuple.__new__  # Twice as fast as a named tuple's constructor.


class Kind(IntEnum):
    """What an entry sets: a field or the priority of some rows, or something of some episodes."""

    FIELD, BOOL, NUMBER, TEXT, DROPPED, PRIORITY = range(6)
    UNLABEL = 6
    """Takes a label off its keys or, if it has none, out of the store."""
    VARYING = 7
    """As `FIELD`, for values of varying size. Each is a *descriptor* of bytes that follow them."""
    ORIGIN = 8


LABEL_KINDS = {"b": Kind.BOOL, "f": Kind.NUMBER, "U": Kind.TEXT, "S": Kind.ORIGIN}
"""By the kind of their values' dtype."""
OF_FIELDS = (Kind.FIELD, Kind.VARYING)
SPAN_BYTES = 16
"""A descriptor starts with how far after it its bytes lie, and their length. Sizes follow."""

_VARYING = int(Kind.VARYING)  # Looking up a member of an enum is slow.
REVISIONS, PRIORITIES, ANY = 1, 2, 3
"""Bits for what a span of entries holds, so that a reader can skip what it does not need."""


def bit_of(kind: int) -> int:
    return PRIORITIES if kind == Kind.PRIORITY else REVISIONS


class Change(NamedTuple):
    """New values, along axis 0 of a C-contiguous array, for rows by id or episodes by key."""

    kind: int
    name: str
    keys: Array
    values: Array
    heap: Array | None = None
    """What the descriptors of a `VARYING` change lead to."""

    def bytes_needed(self) -> int:
        name, heap = _padded(len(self.name.encode())), 0 if self.heap is None else len(self.heap)
        return _NAME_AT + name + self.keys.nbytes + _padded(self.values.nbytes + heap)


def are_new(spans: Array) -> Array:
    """Whether each (address, length) differs from the one before it."""
    return np.asarray(np.diff(spans[:, :2], axis=0, prepend=-1).any(axis=1))


def describe(spans: Array) -> tuple[Array, Array]:
    """The descriptors and the heap for values in memory. A run of one value is stored once.

    Each row of `spans` has an address and a length, and then any sizes, all as int64s.
    """
    is_new, descriptors = are_new(spans), spans.copy()
    heap, starts = join_spans(np.ascontiguousarray(spans[is_new, :2]))
    to_heap = descriptors.strides[0] * np.arange(len(spans), 0, -1)
    descriptors[:, 0] = to_heap + starts[is_new.cumsum() - 1]
    return descriptors, heap


def spans_at(addresses: Array, size: int) -> Array:
    """What `describe` takes, for the descriptors of `size` bytes at these addresses."""
    spans = revised_values(addresses, size).view(np.int64)
    spans[:, 0] += addresses
    return spans


class Origin(NamedTuple):
    """When an entry was written. Recovery takes it only if that fits the rows and the log."""

    after: int
    """The position at which the entry before it stops."""
    end: int
    """The entry counts only once the store's ids reach this."""
    generation: int
    last: bool
    """Whether it ends a call."""
    with_rows: bool
    """Whether that call also adds the rows that it is about."""
    repeats: bool
    """Whether compaction wrote it, so that it changes nothing."""


class Entry(NamedTuple):
    """A change as a file holds it. Its values are bytes, `[count, size]`."""

    change: Change
    origin: Origin
    check: int
    offset: int
    """Where the values start in the file."""
    stop: int

    def is_intact(self) -> bool:
        """Whether the values match their checksum. All else was checked as it was read."""
        *_, values, heap = self.change
        return xxh3_64_intdigest((values if heap is None else heap).data) == self.check


def log_path(folder: Path, number: int) -> Path:
    return folder / f"revisions-{number:08d}.bin"


def log_number(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def next_file(position: int) -> int:
    """The first position from this one on that starts a file."""
    return -(-max(position, 1) >> FILE_SHIFT) << FILE_SHIFT


def _padded(size: int) -> int:
    return size + -size % 8


class LogFile:
    """A map of one file. Checksums are seeded by `uuid`, so no other store's file passes."""

    def __init__(self, folder: Path, number: int, uuid: str) -> None:
        self.path, self._seed = log_path(folder, number), xxh3_64_intdigest(uuid.encode())
        with system.opened(self.path) as descriptor:
            self.size = os.fstat(descriptor).st_size
            self.map = system.Map(descriptor, max(self.size, 1))
        self._bytes = self.map.bytes()[: self.size].data

    def entry(self, offset: int) -> Entry | None:
        """The entry there, unless its header or its keys are torn or damaged."""
        data = self._bytes
        if offset + _NAME_AT > self.size:
            return None
        check, after, end, count, size, generation, length, kind, flags = _HEADER.unpack_from(
            data, offset + _CHECK.size
        )
        keys_at = offset + _NAME_AT + _padded(length)
        values_at = keys_at + 8 * count
        stop = values_at + _padded(count * size)
        if stop > self.size or size >> 32 or not generation:
            return None
        varies = kind == _VARYING  # Readers follow descriptors, so those are checked as keys are.
        head = data[offset + _CHECK.size : stop if varies else values_at]
        own = xxh3_64_intdigest(head, self._seed)
        if own != _CHECK.unpack_from(data, offset)[0]:
            return None
        name = str(data[offset + _NAME_AT : offset + _NAME_AT + length], "utf-8", "replace")
        keys: Array = np.ndarray(count, np.int64, data, keys_at)
        values: Array = np.ndarray((count, size), np.uint8, data, values_at)
        heap = None
        if varies:
            if (heap := self._heap_of(values, stop)) is None:
                return None
            stop += _padded(len(heap))
        origin = _new(Origin, (after, end, generation, flags & 1 > 0, flags & 2 > 0, flags & 4 > 0))
        change = _new(Change, (kind, name, keys, values, heap))
        return _new(Entry, (change, origin, check, values_at, stop))

    def _heap_of(self, descriptors: Array, start: int) -> Array | None:
        """The bytes from `start` on that they lead to, unless any lie outside the file."""
        count, size = descriptors.shape
        if size < SPAN_BYTES or size % 8:
            return None
        spans = descriptors.view(np.uint64)[:, :2]
        starts = spans[:, 0].view(np.int64) - size * np.arange(count, 0, -1)
        length = int((starts + spans[:, 1].view(np.int64)).max(initial=0))
        if (spans > self.size).any() or (starts < 0).any() or start + length > self.size:
            return None
        return np.ndarray(length, np.uint8, self._bytes, start)

    def put(self, memory: Array, offset: int, change: Change, origin: Origin) -> None:
        """Write an entry through `memory`, a writable map of this file."""
        kind, name, keys, values, heap = change
        # By the shape, since readers check the size even of an entry that has no value.
        text, count, size = name.encode(), len(keys), values.itemsize * prod(values.shape[1:])
        rest = text.ljust(_padded(len(text)), b"\0") + keys.tobytes()
        if heap is not None:
            rest, values = rest + values.tobytes(), heap
        data, values_at = memory.data, offset + _NAME_AT + len(rest)
        after, end, generation, last, with_rows, repeats = origin
        check, flags = _copy(values, data[values_at:]), last | with_rows << 1 | repeats << 2
        head = (
            _HEADER.pack(check, after, end, count, size, generation, len(text), kind, flags) + rest
        )
        data[offset + _CHECK.size : values_at] = head
        _CHECK.pack_into(data, offset, xxh3_64_intdigest(head, self._seed))


def _copy(values: Array, target: memoryview) -> int:
    """Returns the checksum of the copy, since another thread may be changing the caller's array."""
    if values.nbytes <= _CACHED_BYTES:
        target[: values.nbytes] = data = values.tobytes()
        return xxh3_64_intdigest(data)
    check, source = xxh3_64(), values.reshape(-1).view(np.uint8)
    for start in range(0, len(source), _CACHED_BYTES):
        piece = np.asarray(target[start : min(start + _CACHED_BYTES, len(source))])
        piece[:] = source[start : start + _CACHED_BYTES]
        check.update(piece.data)
    return check.intdigest()
