"""The files of the revision log. Each holds entries, end to end, and none is ever overwritten."""

import os
import re
import struct
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from diskreplay.storage import system
from diskreplay.storage.layout import Array

FILE_SHIFT = 40
"""A position in the log has the number of its file above this bit, and an offset below."""
OFFSET = (1 << FILE_SHIFT) - 1
_NAME = re.compile(r"revisions-(\d{8,18})\.bin")
_CHECK = struct.Struct("<Q")
# The values' check, `after`, `end`, count, size of a value, generation, name length, kind, flags.
_HEADER = struct.Struct("<QQQQQIHBB")
_NAME_AT = _CHECK.size + _HEADER.size


class Kind(IntEnum):
    """What an entry sets: a field or the priority of some rows, or something of some episodes."""

    FIELD, BOOL, NUMBER, TEXT, DROPPED, PRIORITY = range(6)


REVISIONS, PRIORITIES, ANY = 1, 2, 3
"""Bits for what a run of entries holds. Those who want only the one can pass over the other."""


def bit_of(kind: int) -> int:
    return PRIORITIES if kind == Kind.PRIORITY else REVISIONS


class Change(NamedTuple):
    """New values, along axis 0 of a C-contiguous array, for rows by id or episodes by key."""

    kind: int
    name: str
    keys: Array
    values: Array

    def bytes_needed(self) -> int:
        name = _padded(len(self.name.encode()))
        return _NAME_AT + name + self.keys.nbytes + _padded(self.values.nbytes)


class Stamp(NamedTuple):
    """What ties an entry to its place in the store's history."""

    after: int
    """The position at which the entry before it stops."""
    end: int
    """The entry counts only once the store's ids reach this."""
    generation: int
    last: bool
    """Whether it ends a call."""
    with_rows: bool
    """Whether that call also adds the rows that it is about."""


class Entry(NamedTuple):
    """A change as a file holds it. Its values are bytes, `[count, size]`."""

    change: Change
    stamp: Stamp
    check: int
    offset: int
    """That of the values."""
    stop: int

    def is_intact(self) -> bool:
        """Whether the values match their checksum. All else was checked as it was read."""
        return xxh3_64_intdigest(self.change.values.reshape(-1).data) == self.check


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
    """A map of one file. Checksums start from the store's `uuid`, so no stranger's file passes."""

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
        own = xxh3_64_intdigest(data[offset + _CHECK.size : values_at], self._seed)
        if own != _CHECK.unpack_from(data, offset)[0]:
            return None
        name = str(data[offset + _NAME_AT : offset + _NAME_AT + length], "utf-8", "replace")
        keys: Array = np.ndarray(count, np.int64, data, keys_at)
        values: Array = np.ndarray((count, size), np.uint8, data, values_at)
        stamp = Stamp(after, end, generation, bool(flags & 1), bool(flags & 2))
        return Entry(Change(kind, name, keys, values), stamp, check, values_at, stop)

    def put(self, memory: Array, offset: int, change: Change, stamp: Stamp) -> None:
        """Write an entry through `memory`, a writable map of this file."""
        kind, name, keys, values = change
        text, data, count = name.encode(), memory.data, len(keys)
        keys_at = offset + _NAME_AT + _padded(len(text))
        values_at = keys_at + 8 * count
        stop = values_at + values.nbytes
        data[offset + _NAME_AT : offset + _NAME_AT + len(text)] = text
        memory[keys_at:values_at] = keys.view(np.uint8)
        memory[values_at:stop] = values.reshape(-1).view(np.uint8)
        # Of the copy, since another thread may be changing the caller's array.
        check, size = xxh3_64_intdigest(data[values_at:stop]), values.nbytes // max(count, 1)
        after, end, generation, last, with_rows = stamp
        header = check, after, end, count, size, generation, len(text), kind, last | with_rows << 1
        _HEADER.pack_into(data, offset + _CHECK.size, *header)
        own = xxh3_64_intdigest(data[offset + _CHECK.size : values_at], self._seed)
        _CHECK.pack_into(data, offset, own)
