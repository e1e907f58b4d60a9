"""Trees of sums or maxima, with eight children to a node so that they share a cache line.

A node is always worked out afresh from its children, so no error builds up, and a tree depends
on its leaves alone.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from cython import (
    NULL,
    bint,
    cast,
    cclass,
    cfunc,
    declare,
    double,
    exceptval,
    final,
    nogil,
    pointer,
    void,
)
from cython import float as single
from cython.cimports.diskreplay._native.memory import (
    Bytes,
    Floats,
    Ints,
    as_floats,
    as_ints,
    bools,
    bytes_of,
    floats,
    int64,
    ints,
    length,
    new_floats,
    new_ints,
    prefetch,
    uint64,
)
from cython.cimports.diskreplay._native.rows import MAX_IDS, SOURCE_SHIFT
from cython.cimports.diskreplay._native.splitmix import uniform
from cython.cimports.libc.math import INFINITY, copysign, pow
from cython.cimports.numpy import import_array

from diskreplay.common.types import Array

import_array()
_PIECE = 1 << 18


@cfunc
@nogil
@exceptval(check=False)
def _combine(c: Floats, maximum: bint) -> double:
    """Eight children, in pairs, so that the CPU can work on several at once."""
    if maximum:
        return max(max(max(c[0], c[1]), max(c[2], c[3])), max(max(c[4], c[5]), max(c[6], c[7])))
    return ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7]))


@final
@cclass
class Tree:
    """A value for each id of a range, at the leaf `id % size`. The size is a power of two."""

    size = declare(int64, visibility="readonly")
    first = declare(int64, visibility="readonly")
    end = declare(int64, visibility="readonly")
    updates = declare(int64, visibility="public")  # Counted by `update`, along with its work.
    dirty = declare(object, visibility="readonly")

    _array: Array
    nodes: Floats  # Level by level, from the leaves to the root.
    _edges: object
    _starts: Ints
    _levels: int64
    _dirty: Bytes
    _scale_array: Array
    _scales: Floats
    _members: pointer[uint64]
    _power: double
    _is_maximum: bint
    _hides: bint

    def __init__(self, size: int, power: float | None = None) -> None:
        """A tree of the sums of `value ** power`, or of the maxima if there is no power."""
        widths = [max(size, 8)]
        while widths[-1] > 8:
            widths.append(max(widths[-1] // 8, 8))
        spare, self._edges = np.zeros(sum(widths) + 16), np.cumsum([0, *widths])
        self._array = spare[-spare.ctypes.data % 64 // 8 :]
        self.nodes, self._starts = floats(self._array), ints(self._edges)
        self._levels = len(widths)
        self.size, self._is_maximum, self._power = size, power is None, power or 0
        if power is None:
            self.clear_dirty()

    def clear_dirty(self) -> None:
        """A tree of maxima has a dirty flag on each leaf, which is set or cleared along with it."""
        dirty = np.zeros(self.size, np.bool_)
        self._dirty, self.dirty = bools(dirty), dirty

    @property
    def root(self) -> double:
        return self.nodes[self._starts[self._levels]]

    def count(self) -> int:
        """How many leaves are above 0."""
        return int(np.count_nonzero(self._array[: self.size]))

    def get(self, ids: Array) -> Array:
        values: Array = self._array[ids & (self.size - 1)]
        return np.abs(values) if self._hides else values

    def hide(self, ids: Array, hidden: Array) -> None:
        """Choose which of these leaves the maximum leaves out, before they get their values.

        A hidden leaf holds its value negated.
        """
        self._hides = True
        self._array[ids & (self.size - 1)] = np.where(hidden, -0.0, 0.0)

    def scale(self, ids: Array, factors: Array) -> None:
        """Have these leaves of a tree of sums multiplied, from when they next get their values."""
        if not self._scales:
            self._scale_array = np.ones(self.size)
            self._scales = floats(self._scale_array)
        self._scale_array[ids & (self.size - 1)] = factors

    def is_dirty(self, ids: Array) -> Array:
        dirty: Array = self.dirty[ids & (self.size - 1)]
        return dirty

    def set_dirty(self, ids: Array, dirty: Array | bool) -> None:
        self.dirty[ids & (self.size - 1)] = dirty

    def cover(self, first: int64, end: int64, members: int64 = 0) -> None:
        """Move on to these ids, and clear the leaves of those that are left behind.

        `members` is the address of a bitmap by id. If given, other ids are assigned 0.
        """
        self._members = NULL
        self.fill(self.first, min(first, self.end), _zeros)
        self.first, self.end, self._members = first, end, cast(pointer[uint64], members)

    def assign(self, ids: Array, values: Array, set_dirty: bint = False) -> None:
        """Set the leaves of those ids that the tree covers."""
        ids, values, scratch = as_ints(ids), as_floats(values), new_ints(len(ids))
        own, given, changed, count = ints(ids), floats(values), ints(scratch), len(ids)
        with nogil:
            self.set_leaves(own, given, count, set_dirty, changed)

    def fill(
        self, start: int, stop: int, values: Callable[[Array], Array], set_dirty: bool = False
    ) -> None:
        """Assign a range of ids, a piece at a time."""
        for low in range(start, stop, _PIECE):
            ids = np.arange(low, min(low + _PIECE, stop))
            self.assign(ids, values(ids), set_dirty)

    @cfunc
    @nogil
    @exceptval(check=False)
    def set_leaves(
        self, ids: Ints, values: Floats, count: int64, set_dirty: bint, changed: Ints
    ) -> bint:
        """Returns whether it covers any of the ids. `changed` is room for as many."""
        covers: bint
        found: int64
        nodes, mask, covers, found = self.nodes, self.size - 1, False, 0
        for index in range(-16, count):
            if index + 16 < count:  # Early, so that work goes on while it arrives.
                leaf = ids[index + 16] & mask
                prefetch(nodes + leaf)
                if self._is_maximum:
                    prefetch(self._dirty + leaf)
                else:
                    prefetch(nodes + self._starts[1] + (leaf >> 3))
            if index < 0 or not self.first <= ids[index] < self.end:
                continue
            id, value, covers = ids[index], values[index], True
            leaf = changed[found] = id & mask
            if self._members and not self._members[id >> 6] >> (id & 63) & 1:
                value = 0
            if self._is_maximum:
                value = copysign(value, nodes[leaf])  # A hidden leaf stays so.
                higher = max(nodes[leaf], value)
                nodes[leaf], self._dirty[leaf] = value, set_dirty
                # Most leaves are below a sibling before and after, and change nothing above them.
                found += higher >= _combine(nodes + (leaf & -8), True)
            else:
                nodes[leaf] = pow(value, self._power) if value > 0 else value
                if self._scales:
                    nodes[leaf] *= self._scales[leaf]
                found += 1
        self._mend(changed, found)
        return covers

    @cfunc
    @nogil
    @exceptval(check=False)
    def _mend(self, changed: Ints, count: int64) -> void:
        """Work out the nodes above the `changed` leaves. Near the top, that is every node."""
        for level in range(self._levels):
            children = self.nodes + self._starts[level]
            parents = self.nodes + self._starts[level + 1]
            width, last = (parents - children) >> 3, -1
            for index in range(min(width, count)):
                parent = index if width <= count else changed[index] >> 3 * (level + 1)
                if parent != last:
                    parents[parent] = _combine(children + 8 * parent, self._is_maximum)
                last = parent

    @cfunc
    @nogil
    @exceptval(check=False)
    def descend(self, counter: uint64, leaves: Ints, rests: Floats, count: int64) -> void:
        chosen: int64
        sums = declare(double[8])
        sums[0] = 0
        for index in range(count):
            leaves[index] = 0
            rests[index] = uniform(counter + index) * self.nodes[self._starts[self._levels]]
        for level in range(self._levels - 1, -1, -1):
            nodes = self.nodes + self._starts[level]
            below = self.nodes + self._starts[max(level - 1, 0)]
            for index in range(count):
                children, rest, chosen = nodes + 8 * leaves[index], rests[index], 0
                for child in range(7):  # By counting: a branch would be mispredicted half the time.
                    sums[child + 1] = sums[child] + children[child]
                    chosen += sums[child + 1] <= rest
                while children[chosen] == 0 and chosen:  # Rounding led past the last one.
                    chosen -= 1
                leaves[index], rests[index] = 8 * leaves[index] + chosen, rest - sums[chosen]
                if level:
                    prefetch(below + 8 * leaves[index])

    @cfunc
    @nogil
    @exceptval(check=False)
    def descend_distinct(self, counter: uint64, leaves: Ints, values: Floats, count: int64) -> void:
        """Take each leaf out as it is drawn, and put them back afterwards."""
        for index in range(count):
            self.descend(counter + index, leaves + index, values + index, 1)
            values[index] = self.nodes[leaves[index]]
            self.nodes[leaves[index]] = 0
            self._mend(leaves + index, 1)
        for index in range(count):
            self.nodes[leaves[index]] = values[index]
        self._mend(leaves, count)


def _zeros(ids: Array) -> Array:
    return np.zeros(len(ids))


@cfunc
@exceptval(check=False)
def _group(
    keys: Ints, count: int64, shift: int64, sources: int64, order: Ints, edges: Ints
) -> void:
    """List the positions by their source, `key >> shift`, and where each source's start.

    `edges` has room for two more than the sources.
    """
    for source in range(sources + 2):
        edges[source] = 0
    for position in range(count):
        if 0 <= keys[position] >> shift < sources:
            edges[(keys[position] >> shift) + 2] += 1
    for source in range(sources):
        edges[source + 2] += edges[source + 1]
    for position in range(count):
        source = keys[position] >> shift
        if 0 <= source < sources:
            order[edges[source + 1]] = position
            edges[source + 1] += 1


def update(trees: list[Any], ids: Array, values: Array) -> None:
    """Set leaves, as dirty, in the trees of each id's source. No interrupt comes between."""
    ids, values, count, sources = as_ints(ids), as_floats(values), len(ids), len(trees)
    scratch, ordered = new_ints(3 * count + sources + 2), new_floats(count)
    given, priorities, order, own_values = ints(ids), floats(values), ints(scratch), floats(ordered)
    own_ids, changed, edges = order + count, order + 2 * count, order + 3 * count
    _group(given, count, SOURCE_SHIFT, sources, order, edges)
    for index in range(edges[sources]):
        own_ids[index] = given[order[index]] & (MAX_IDS - 1)
        own_values[index] = priorities[order[index]]
    tree: Tree
    for source in range(sources):
        start, size = edges[source], edges[source + 1] - edges[source]
        for tree in trees[source] if size else ():
            tree.updates += tree.set_leaves(
                own_ids + start, own_values + start, size, True, changed
            )


def draw(trees: list[Any], sources: Array, counter: uint64, replace: bint) -> tuple[Array, Array]:
    """For each of `sources`, an id in proportion to the leaves of that tree, and its leaf.

    Such a tree needs a leaf above 0, and without `replace`, one for each of its draws.
    """
    count = length(sources, 0)
    drawn, chances = new_ints(count), new_floats(count)
    scratch, spare = new_ints(2 * count + len(trees) + 2), new_floats(count)
    ids, values, order, rests = ints(drawn), floats(chances), ints(scratch), floats(spare)
    leaves, edges = order + count, order + 2 * count
    _group(ints(sources), count, 0, len(trees), order, edges)
    for source in range(len(trees)):
        tree: Tree = trees[source]
        start, stop = edges[source], edges[source + 1]
        if replace:
            tree.descend(counter + start, leaves + start, rests + start, stop - start)
        else:
            tree.descend_distinct(counter + start, leaves + start, rests + start, stop - start)
        for index in range(start, stop):
            id = ((leaves[index] - tree.first) & (tree.size - 1)) + tree.first
            ids[order[index]] = (cast(int64, source) << SOURCE_SHIFT) + id
            values[order[index]] = tree.nodes[leaves[index]]
    return drawn, chances


def are_valid(priorities: Array) -> bint:
    """Whether all are finite, and not negative."""
    valid: bint
    priorities, valid = as_floats(priorities), True
    values = floats(priorities)
    for index in range(length(priorities, 0)):
        valid &= 0 <= values[index] < INFINITY
    return valid


def importance_weights(chances: Array, beta: double) -> Array:
    """`(N * P) ** -beta` over its maximum, as float32, given numbers in proportion to each `P`."""
    chances, weights = as_floats(chances), np.empty(len(chances), np.float32)
    given, lowest = floats(chances), INFINITY
    out, count = cast(pointer[single], bytes_of(weights)), length(chances, 0)
    for index in range(count):
        lowest = min(lowest, given[index])
    for index in range(count):
        out[index] = pow(lowest / given[index], beta)
    return weights
