"""Row checksums. Each covers a record and every heap value that it refers to."""

from typing import Any

import numpy as np

from diskreplay.storage.chunk import Chunk
from diskreplay.storage.layout import CHECK, GENERATION, ID, LOW_BITS, REFERENCES, Array
from diskreplay.storage.native import (
    extent_near,
    inner,
    kernel,
    load8,
    load32,
    load64,
    load_unsigned,
    prefetch,
    record_in,
)
from diskreplay.storage.state import Extent
from diskreplay.storage.table import HEAP, HEAP_SIZE, RECORD_SIZE, table_array

U = np.uint64
_KNOWN_DIGESTS = 1024
_AHEAD = 8192  # Values lie end to end, so the next one's memory can be fetched meanwhile.
_P1, _P2, _P3 = U(0x9E3779B185EBCA87), U(0xC2B2AE3D27D4EB4F), U(0x165667B19E3779F9)
_P4, _P5 = U(0x85EBCA77C2B2AE63), U(0x27D4EB2F165667C5)


@inner
def _rotate(value: Any, bits: Any) -> Any:
    return (value << bits) | (value >> (U(64) - bits))


@inner
def _absorb(lane: Any, word: Any) -> Any:
    return _rotate(lane + word * _P2, U(31)) * _P1


@inner
def xxh64(address: int, size: int) -> Any:
    """The standard XXH64 with seed 0, which a kernel cannot call from a library."""
    stop = address + size
    digest: Any = _P5
    if size >= 32:
        a, b, c, d = _P1 + _P2, _P2, U(0), U(0) - _P1
        while address + 32 <= stop:
            a = _absorb(a, load_unsigned(address))
            b = _absorb(b, load_unsigned(address + 8))
            c = _absorb(c, load_unsigned(address + 16))
            d = _absorb(d, load_unsigned(address + 24))
            address += 32
            prefetch(address + _AHEAD)
        digest = _rotate(a, U(1)) + _rotate(b, U(7)) + _rotate(c, U(12)) + _rotate(d, U(18))
        for lane in (a, b, c, d):
            digest = (digest ^ _absorb(U(0), lane)) * _P1 + _P4
    digest += U(size)
    while address + 8 <= stop:
        digest = _rotate(digest ^ _absorb(U(0), load_unsigned(address)), U(27)) * _P1 + _P4
        address += 8
    if address + 4 <= stop:
        digest = _rotate(digest ^ U(load32(address)) * _P1, U(23)) * _P2 + _P3
        address += 4
    while address < stop:
        digest = _rotate(digest ^ U(load8(address)) * _P5, U(11)) * _P1
        address += 1
    digest = (digest ^ (digest >> U(33))) * _P2
    digest = (digest ^ (digest >> U(29))) * _P3
    return digest ^ (digest >> U(32))


@inner
def with_value(check: Any, column: int, digest: Any) -> Any:
    """Add a heap value's digest to a row's checksum. Each column weighs differently."""
    return check + U(2 * column + 1) * U(digest)


@inner
def _is_intact(
    record: int, size: int, references: int, heap: int, heap_size: int, id: int, known: Array
) -> bool:
    """`known` keeps recent digests, since most values are both a `next_obs` and an `obs`."""
    check = xxh64(record + GENERATION, size - GENERATION)
    for column in range(references):
        offset = load32(record + REFERENCES + 8 * column)
        length = load32(record + REFERENCES + 8 * column + 4)
        if offset + length > heap_size:
            return False
        entry = known[(offset * 0x1E3779B1 >> 24) & (len(known) - 1)]
        if entry[0] != heap + offset or entry[1] != length:
            entry[0], entry[1], entry[2] = heap + offset, length, xxh64(heap + offset, length)
        check = with_value(check, column, entry[2])
    return load32(record + ID) == id & LOW_BITS and bool(np.int64(check) == load64(record + CHECK))


@kernel
def _check_ids(table: Array, references: int, ids: Array, known: Array, good: Array) -> None:
    extent = 0
    for row in range(len(ids)):
        id = ids[row]
        extent = extent_near(table, extent, id)
        record, size = record_in(table, extent, id), table[RECORD_SIZE, extent]
        heap, heap_size = table[HEAP, extent], table[HEAP_SIZE, extent]
        good[row] = _is_intact(record, size, references, heap, heap_size, id, known)


def check_ids(table: Array, references: int, ids: Array) -> Array:
    """For each of these ids of a table, whether its row has that id and matches its checksum."""
    good = np.empty(len(ids), np.bool_)
    _check_ids(table, references, ids, np.zeros((_KNOWN_DIGESTS, 3), np.int64), good)
    return good


def intact(chunk: Chunk, extent: Extent) -> Array:
    """`check_ids` for the rows of one extent."""
    table, ids = table_array([extent], [chunk]), np.arange(extent.rows) + extent.first
    with chunk.map.reading_ahead():
        return check_ids(table, chunk.references, ids)
