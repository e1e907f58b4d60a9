"""The sampling generator, whose whole state is one counter, and the draws that are made with it."""

import os
from functools import lru_cache
from typing import Any

import numpy as np
from cython import bint, cast, ccall, cclass, cfunc, declare, double, exceptval, final, nogil, void
from cython.cimports.diskreplay._native.episodes import id_at, places_of
from cython.cimports.diskreplay._native.memory import (
    Floats,
    Ints,
    as_floats,
    as_ints,
    bools,
    floats,
    int64,
    ints,
    length,
    new_bools,
    new_floats,
    new_ints,
    new_table,
    uint64,
)
from cython.cimports.diskreplay._native.rows import MAX_IDS, SOURCE_SHIFT
from cython.cimports.diskreplay._native.splitmix import below, is_held_out, uniform
from cython.cimports.libc.math import log, log1p, pow
from cython.cimports.numpy import import_array

from diskreplay.common.types import Array

import_array()


@cfunc
@exceptval(check=False)
def _draw_sources(
    counter: uint64, weights: Floats, sources: int64, out: Ints, count: int64
) -> void:
    """Systematic sampling, then a shuffle. It uses `count + 1` random numbers."""
    total, last = 0.0, 0
    for source in range(sources):
        total += weights[source]
        last = source if weights[source] else last
    step, offset, source, reached = total / count, uniform(counter + count), 0, weights[0]
    for index in range(count):
        while source < last and (index + offset) * step >= reached:
            source += 1
            reached += weights[source]
        other = below(counter + index, index + 1)
        out[index] = out[other]
        out[other] = source


@final
@cclass
class Generator:
    """A stream of random numbers that is cheap to start, and to save."""

    state = declare(uint64, visibility="public")

    def __init__(self, *seed: int) -> None:
        """From any non-negative integers, or from the system's entropy if there are none."""
        if seed:
            self.state = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]) % 2**62
        else:  # Without `np.random`, which is slow to import.
            self.state = int.from_bytes(os.urandom(8), "little") % 2**62

    @ccall
    def take(self, count: int64) -> uint64:
        """Set aside `count` numbers, and give the counter of the first."""
        counter = self.state
        self.state = (counter + count) << 2 >> 2
        return counter

    def numpy(self) -> Any:
        """A NumPy generator seeded from this one, for draws that are not on the hot path."""
        return np.random.default_rng(self.take(1))

    def integers(self, low: int64, high: int64, count: int64) -> Array:
        drawn = new_ints(count)
        out, counter = ints(drawn), self.take(count)
        for index in range(count):
            out[index] = low + below(counter + index, high - low)
        return drawn

    def sources(self, weights: Array, count: int64) -> Array:
        """Indices in random order, each as often as its weight asks, to within one."""
        weights, drawn = as_floats(weights), new_ints(count)
        _draw_sources(self.take(count + 1), floats(weights), len(weights), ints(drawn), count)
        return drawn

    def positions(self, sizes: Array, shares: Array, count: int64) -> Any:
        """Positions in sources of these sizes, each with its source above `SOURCE_SHIFT`.

        Sources are drawn by their `shares` or, if that is empty, by size. `None` if none can be.
        """
        has_any: bint
        shares, sources = as_floats(shares), len(sizes)
        drawn, scratch, has_any = new_ints(count), new_floats(sources), False
        limits, given, weights, out = ints(sizes), floats(shares), floats(scratch), ints(drawn)
        by_size = not length(shares, 0)
        for source in range(sources):
            weights[source] = limits[source] if by_size else given[source] * (limits[source] > 0)
            has_any |= weights[source] != 0
        if not has_any:
            return None
        counter = self.take(2 * count + 1)
        _draw_sources(counter, weights, sources, out, count)
        for index in range(count):
            position = below(counter + count + 1 + index, limits[out[index]])
            out[index] = (out[index] << SOURCE_SHIFT) + position
        return drawn

    def goals(
        self, located: Array, ids: Array, follows: Array, share: double, gamma: double, last: bint
    ) -> Array:
        """For hindsight: a `share` of the items, a later row of each one's episode, and its own.

        `follows` is 1 for a source without `next_obs`, where nothing shows what an episode's last
        row achieved, and -1 for one that is not relabelled.
        """
        ahead: int64
        left: int64
        ids, places, total, scratch = as_ints(ids), places_of(located), len(ids), new_ints(len(ids))
        own, spares, aheads, left = ints(ids), ints(follows), ints(scratch), 0
        counter = self.take(2 * total + 1)
        for item in range(total):
            spare = spares[own[item] >> SOURCE_SHIFT]
            aheads[item] = -1 if spare < 0 else places.remaining[item] - spare
            left += aheads[item] >= 0
        count: int64 = min(cast(int64, share * left + uniform(counter + 2 * total)), left)
        drawn, taken = new_table(3, count), 0
        out = ints(drawn)
        for item in range(total):
            ahead, chance = aheads[item], uniform(counter + 2 * item + 1)
            left -= ahead >= 0
            if ahead < 0 or below(counter + 2 * item, left + 1) >= count - taken:
                continue
            if gamma < 1:  # The inverse of a geometric distribution that stops at `ahead`.
                within = 1 - pow(gamma, ahead + 1)
                ahead = min(cast(int64, log1p(-chance * within) / log(gamma)), ahead)
            elif not last:
                ahead = min(cast(int64, chance * (ahead + 1)), ahead)
            goal = (own[item] & -MAX_IDS) + id_at(places.episodes[item], places.steps[item] + ahead)
            out[taken], out[count + taken], out[2 * count + taken] = item, goal, own[item]
            taken += 1
        return drawn


def held_out(numbers: Array, share: int64, whole: int64, key: uint64) -> Array:
    numbers, mask = as_ints(numbers), new_bools(len(numbers))
    given, out = ints(numbers), bools(mask)
    for index in range(length(numbers, 0)):
        out[index] = is_held_out(given[index], share, whole, key)
    return mask


@cfunc
@nogil
@exceptval(check=False)
def _scramble(value: int64, side: int64, rounds: Ints) -> int64:
    left, right = value // side, value % side
    for turn in range(6):
        left += rounds[turn * side + right] - side
        left, right = right, left + (side & left >> 63)  # No branch could be predicted.
    return left * side + right


@lru_cache(4)
def _rounds(key: int, side: int) -> Array:
    """What each of six rounds adds to one half of a value, for each value of the other half."""
    generator = Generator.__new__(Generator)
    generator.state = key
    return generator.integers(0, side, 6 * side)


def permute(values: Array, count: int64, side: int64, key: uint64) -> None:
    """Apply a random permutation of `range(count)` in place, without ever holding it.

    A Feistel network permutes `range(side ** 2)`. Following its cycles until they come back
    below `count` leaves a permutation of the smaller range.
    """
    table = _rounds(key, side)
    out, total, rounds = ints(values), length(values, 0), ints(table)
    with nogil:
        for index in range(total):
            out[index] = _scramble(out[index], side, rounds)
            while out[index] >= count:
                out[index] = _scramble(out[index], side, rounds)
