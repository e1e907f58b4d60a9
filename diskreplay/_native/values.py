"""Copies values by their addresses. A span is an address and a length, checked against its heap."""

from collections.abc import Callable

import numpy as np
from cython import bint, cast, cfunc, exceptval, nogil, pointer
from cython.cimports.diskreplay._native.memory import (
    Bytes,
    Ints,
    as_ints,
    bytes_of,
    int64,
    ints,
    length,
    new_ints,
    new_table,
    uint64,
)
from cython.cimports.diskreplay._native.rows import MAX_ROW_BYTES, Span
from cython.cimports.diskreplay._native.structs import Packed
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.numpy import import_array

from diskreplay.common.types import Array

import_array()


def any_starts_with(spans: Array, byte: int64) -> bool:
    spans = as_ints(spans)
    given = cast(pointer[Span], ints(spans))
    for index in range(length(spans, 0)):
        if given[index].length and given[index].address[0] == byte:
            return True
    return False


def join_spans(spans: Array, allocate: Callable[[int], Array] | None = None) -> tuple[Array, Array]:
    """The bytes end to end, and where each span starts and the last one ends."""
    spans, count, edges = as_ints(spans), len(spans), new_ints(len(spans) + 1)
    given, starts = cast(pointer[Span], ints(spans)), ints(edges)
    starts[0] = 0
    for index in range(count):
        starts[index + 1] = starts[index] + given[index].length
    joined = allocate(starts[count]) if allocate else np.empty(starts[count], np.uint8)
    target = bytes_of(joined)
    with nogil:
        for index in range(count):
            memcpy(target + starts[index], given[index].address, given[index].length)
    return joined, edges


def ranges(edges: Array, positions: Array) -> Array:
    """The numbers in some of the runs between `edges`, end to end."""
    edges, positions, kept = as_ints(edges), as_ints(positions), new_ints(len(positions) + 1)
    old, chosen, new, count = ints(edges), ints(positions), ints(kept), length(positions, 0)
    new[0] = 0
    for run in range(count):
        at = chosen[run]
        if not (0 <= at < length(edges, 0) - 1 and 0 <= old[at] <= old[at + 1]):
            raise IndexError(f"the offsets have no item {at}")
        new[run + 1] = new[run] + old[at + 1] - old[at]
    found = new_ints(new[count])
    numbers = ints(found)
    for run in range(count):
        start, shift = new[run], old[chosen[run]] - new[run]
        for at in range(start, new[run + 1]):
            numbers[at] = at + shift
    return found


def copy_padded(spans: Array, address: int64, size: int64) -> None:
    """Copy each span, of `size` bytes at most, to its own `size` bytes. The rest is zeros."""
    spans, count = as_ints(spans), len(spans)
    given = cast(pointer[Span], ints(spans))
    with nogil:
        for index in range(count):
            target, used = cast(Bytes, address) + index * size, min(given[index].length, size)
            memcpy(target, given[index].address, used)
            memset(target + used, 0, size - used)


@cfunc
@exceptval(check=False)
def _is_packed(span: Span, size: int64) -> bint:
    return cast(bint, span.address) and span.length != size


def packed_size(spans: Array, sizes: Array) -> int64:
    """The raw bytes of the compressed values, or -1 if one of them cannot be such."""
    given, raw, total = cast(pointer[Span], ints(spans)), ints(sizes), 0
    for index in range(length(spans, 0)):
        if _is_packed(given[index], raw[index]):
            if not 0 < given[index].length < raw[index] <= MAX_ROW_BYTES:
                return -1
            total += raw[index]
    return total


@cfunc
@exceptval(check=False)
def _entry(entries: Ints, mask: int64, values: pointer[Packed], stored: Bytes) -> Ints:
    """In a hash table of positions among `values`: the entry for this address, or a free one."""
    at = cast(int64, cast(uint64, stored) * 0x1E3779B1 >> 24) & mask
    while entries[at] >= 0 and values[entries[at]].stored.address != stored:
        at = (at + 1) & mask
    return entries + at


def place_values(spans: Array, sizes: Array, known: Array) -> tuple[Array, Array, Array, bool]:
    """Point the spans of compressed values at where their raw bytes are, or will be.

    Returns the `known` rows of `Packed` with the new ones, their frames end to end, the memory for
    them, and whether each value has one size.
    """
    is_sound: bint
    rows, old, count = length(spans, 0), length(known, 0), length(known, 0)
    found, table = new_table(old + rows, 4), np.full(2 << int(old + rows).bit_length(), -1)
    found[:old] = known
    given, raw = cast(pointer[Span], ints(spans)), ints(sizes)
    values = cast(pointer[Packed], ints(found))
    entries, mask, packed_bytes, raw_bytes = ints(table), length(table, 0) - 1, 0, 0
    for index in range(old):
        _entry(entries, mask, values, values[index].stored.address)[0] = index
    for index in range(rows):
        entry = _entry(entries, mask, values, given[index].address)
        if _is_packed(given[index], raw[index]) and entry[0] < 0:
            entry[0], values[count].stored = count, given[index]
            values[count].raw.length = raw[index]
            count, packed_bytes = count + 1, packed_bytes + given[index].length
            raw_bytes = raw_bytes + raw[index]
    frames, memory = np.empty(packed_bytes, np.uint8), np.empty(raw_bytes, np.uint8)
    frame, target, is_sound = bytes_of(frames), bytes_of(memory), True
    with nogil:
        for index in range(old, count):
            value = values + index
            memcpy(frame, value.stored.address, value.stored.length)
            value.raw.address = target
            frame, target = frame + value.stored.length, target + value.raw.length
    for index in range(rows):
        if _is_packed(given[index], raw[index]):
            given[index] = values[_entry(entries, mask, values, given[index].address)[0]].raw
            is_sound &= given[index].length == raw[index]
    return found[:count], frames, memory, is_sound


def revised_values(pointers: Array, size: int64) -> Array:
    """The bytes that each of a revised field's pointers leads to. A negative one holds them."""
    values = np.empty((len(pointers), size), np.uint8)
    given, target = ints(pointers), bytes_of(values)
    for row in range(length(pointers, 0)):
        source = cast(Bytes, given + row) if given[row] < 0 else cast(Bytes, given[row])
        memcpy(target + row * size, source, size)
    return values


def put(batch: Array, items: Array, values: Array) -> None:
    """Fill some items, stacked or not, with a value each. It takes a third of NumPy's time."""
    target, source, chosen = bytes_of(batch), bytes_of(values), ints(items)
    size: int64 = values.nbytes // len(items)
    stride: int64 = batch.nbytes // len(batch)
    for index in range(length(items, 0)):
        for frame in range(stride // max(size, 1)):
            memcpy(target + chosen[index] * stride + frame * size, source + index * size, size)
