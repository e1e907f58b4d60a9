"""The loops that work out the episode table, and keep it up to date."""

from typing import Any

import numpy as np
from cython import address, cast, nogil, p_char, pointer
from cython.cimports.diskreplay._native.episodes import Episode, episodes_of, id_at, search, tag_of
from cython.cimports.diskreplay._native.memory import (
    as_ints,
    bytes_of,
    equal,
    int32,
    int64,
    ints,
    length,
    new_ints,
    new_table,
    uint32,
)
from cython.cimports.diskreplay._native.rows import find_extent, row_in, table_of
from cython.cimports.libc.string import memcpy
from cython.cimports.numpy import import_array

from diskreplay.common.types import Array

import_array()


def tags(extents: Array, ids: Array) -> Array:
    """The `tag` of each of these stored rows."""
    table, ids, found = table_of(extents), as_ints(ids), new_ints(len(ids))
    given, out, count = ints(ids), ints(found), length(ids, 0)
    with nogil:
        for item in range(count):
            extent = find_extent(address(table), given[item])
            out[item] = tag_of(row_in(address(table), extent, given[item]))
    return found


def origins_as_text(origins: Array) -> Array:
    """Each one's 16 bytes in hexadecimal, with a dash before the 7th and the 13th."""
    digits: p_char = b"0123456789abcdef"
    found = np.empty((len(origins), 34), np.uint32)  # NumPy would zero strings, in small pages.
    given, out = bytes_of(origins), cast(pointer[uint32], bytes_of(found))
    for _ in range(length(origins, 0)):
        out[12], out[25] = ord("-"), ord("-")
        for byte in range(16):
            at: int64 = 2 * byte + (byte >= 6) + (byte >= 12)
            out[at], out[at + 1] = digits[given[byte] >> 4], digits[given[byte] & 15]
        given, out = given + 16, out + 34
    return found.view("U34")[:, 0]


def unsummed(addresses: Array, start: int64, most: int64) -> tuple[Array, int]:
    """Up to `most` of the rows whose rewards the episodes from `start` on have yet to count.

    Gives their ids above their episodes' addresses, and the position to go on from.
    """
    count: int64 = 0
    episodes, found = episodes_of(addresses), new_table(2, most)
    out, total = ints(found), length(addresses, 0)
    while start < total and count < most:
        episode = episodes[start]
        rows = min(episode.length - episode.summed, most - count)
        for step in range(episode.summed, episode.summed + rows):
            out[count], out[most + count] = id_at(episode, step), cast(int64, episode)
            count += 1
        start += episode.summed + rows == episode.length
    return found[:, :count], start


def copy_changes(known: Array, values: Array) -> Array:
    """Make `known` equal to `values`, and give the positions at which they differed."""
    size: int64 = known.itemsize
    old, new, total, changed = bytes_of(known), bytes_of(values), length(known, 0), []
    assert values.nbytes == known.nbytes
    for start in range(0, total, 256):
        stop = min(start + 256, total)
        if not equal(old + start * size, new + start * size, (stop - start) * size):
            for place in range(start, stop):
                if not equal(old + place * size, new + place * size, size):
                    changed.append(place)
            memcpy(old + start * size, new + start * size, (stop - start) * size)
    return np.array(changed, np.int64)


def evict(ids: Array, streams: Array, first: int64, records: Array, end: int64) -> tuple[int, Any]:
    """Take the episodes that start before `first` out of a table that knew the ids below `end`.

    Those among the `records` that go on get their new id. Returns how many places are freed at the
    table's start, and the old positions of the episodes that belong in the places after those.
    """
    gone: int64 = 0
    heads, own, count = ints(ids), cast(pointer[int32], bytes_of(streams)), length(ids, 0)
    episodes, newest, moved = cast(pointer[Episode], bytes_of(records)), {}, []
    while gone < count and heads[gone] < first:
        newest[own[gone]] = gone
        gone += 1
    stop = gone
    for item in range(length(records, 0)):
        episode = episodes + item
        if not episode.whole and episode.head < end:
            before = search(heads, 8, count, gone - 1, 0, -1, episode.head)
            if heads[before] != episode.head:  # Or it lost its start earlier, and is in its place.
                moved.append((episode.head, newest[episode.stream]))
                stop = max(stop, before + 1)
    for head, place in moved:
        heads[cast(int64, place)] = head
    order = sorted([*moved, *[(heads[at], at) for at in range(gone, stop)]])
    return gone - len(moved), np.array([place for _, place in order], np.int64)
