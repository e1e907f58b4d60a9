"""Kernels over a bitmap of ids, from `base` on, with a running count for each word of it."""

import numpy as np

from diskreplay.storage.layout import FIRST, FLAGS, TERMINATED, Array
from diskreplay.storage.native import count_bits, inner, kernel, load8, lowest_bit, record_in
from diskreplay.views.links import NONE, extent_near, previous


@inner
def is_set(words: Array, bit: int) -> bool:
    return bool(words[bit >> 6] >> (bit & 63) & 1)


@inner
def _set(words: Array, bit: int) -> None:
    words[bit >> 6] |= 1 << (bit & 63)


@kernel
def mark_followed(
    table: Array, words: Array, base: int, first: int, start: int, stop: int, need: int, ends: bool
) -> int:
    """Set the rows that now have `need` followers, given the new rows from `start` to `stop`.

    With `ends`, terminated rows too. Returns the lowest id that may have changed.
    """
    followers = np.zeros(stop - start, np.int64)
    lowest, extent = start, 0
    for newest in range(stop - 1, start - 1, -1):
        id, count = newest, followers[newest - start]
        while True:
            extent = extent_near(table, extent, id)
            record = record_in(table, extent, id)
            if count >= need or (ends and load8(record + FLAGS) & TERMINATED):
                _set(words, id - base)
                lowest = min(lowest, id)
            id, count = previous(record, id, first), count + 1
            if id >= start:
                followers[id - start] = count
            if id >= start or id == NONE or is_set(words, id - base):
                break
    return lowest


@kernel
def mark_heads(
    table: Array, words: Array, base: int, first: int, start: int, stop: int, whole: bool
) -> None:
    """Set the rows that start an episode or, unless `whole`, what is left of one."""
    extent = 0
    for id in range(start, stop):
        extent = extent_near(table, extent, id)
        record = record_in(table, extent, id)
        if load8(record + FLAGS) & FIRST if whole else previous(record, id, first) == NONE:
            _set(words, id - base)


@kernel
def find_heads(table: Array, first: int, lasts: Array, known: Array) -> Array:
    """The first row of each row's episode, or NONE if that is evicted.

    `known` has a (row, head) pair for each, at which the walk can stop.
    """
    heads = np.full(len(lasts), NONE, np.int64)
    extent = 0
    for index in range(len(lasts)):
        id = lasts[index]
        while id >= first:
            if id == known[index, 0]:
                heads[index] = known[index, 1]
                break
            extent = extent_near(table, extent, id)
            record = record_in(table, extent, id)
            if load8(record + FLAGS) & FIRST:
                heads[index] = id
                break
            id = previous(record, id, first)
    return heads


@kernel
def recount(words: Array, ranks: Array, first: int, front: int, back: int, end: int) -> int:
    """Clear the bits below `first`, and mend the counts below `front` and from `back` on.

    Only differences between counts matter, so those in between stay. Returns the bits set.
    """
    words[first >> 6] &= -1 << (first & 63)
    middle = min((max(front, first) >> 6) + 1, back >> 6)
    if middle < back >> 6:
        for word in range(middle - 1, (first >> 6) - 1, -1):
            ranks[word] = ranks[word + 1] - count_bits(words[word])
    for word in range(back >> 6 if middle < back >> 6 else first >> 6, (end >> 6) + 1):
        ranks[word + 1] = ranks[word] + count_bits(words[word])
    return int(ranks[(end >> 6) + 1] - ranks[first >> 6])


@kernel
def select(words: Array, ranks: Array, first: int, end: int, positions: Array) -> Array:
    """The set bit at each position, counting from `first`."""
    bits = np.empty(len(positions), np.int64)
    for index in range(len(positions)):
        word, count = first >> 6, (end >> 6) - (first >> 6) + 1
        rank = ranks[word] + positions[index]
        while count > 1:
            half = count >> 1
            word += half * (ranks[np.uint64(word + half)] <= rank)
            count -= half
        rest = words[word]
        for _ in range(rank - ranks[word]):
            rest &= rest - 1
        bits[index] = 64 * word + lowest_bit(rest)
    return bits
