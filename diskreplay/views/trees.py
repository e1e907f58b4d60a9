"""Trees of sums or maxima, with eight children to a node so that they share a cache line.

A node is always worked out afresh from its children, so no error builds up, and a tree depends
on its leaves alone.
"""

import numpy as np

from diskreplay.storage.layout import Array
from diskreplay.storage.native import address_of, inner, kernel, prefetch
from diskreplay.views.generator import uniform

_FAN = 8


@inner
def _mend(nodes: Array, starts: Array, leaves: Array, maximum: bool) -> None:
    for level in range(1, len(starts)):
        done = -1
        for leaf in leaves:
            parent = leaf >> (3 * level)
            if parent != done:
                value, children = 0.0, np.uint64(starts[level - 1] + _FAN * parent)
                for child in range(_FAN):
                    weight = nodes[children + np.uint64(child)]
                    value = max(value, weight) if maximum else value + weight
                nodes[starts[level] + parent] = value
                done = parent


@kernel
def _assign(nodes: Array, starts: Array, leaves: Array, values: Array, power: float) -> None:
    for leaf in leaves:
        prefetch(address_of(nodes) + 8 * leaf)
    for index in range(len(leaves)):
        value = values[index]
        nodes[leaves[index]] = value**power if value > 0 and power >= 0 else value
    _mend(nodes, starts, leaves, power < 0)


@inner
def _descend(nodes: Array, starts: Array, counter: int, leaves: Array, rests: Array) -> None:
    for index in range(len(leaves)):
        leaves[index], rests[index] = 0, uniform(counter + index) * nodes[starts[-1]]
    for level in range(len(starts) - 2, -1, -1):
        for index in range(len(leaves)):
            children, rest = starts[level] + _FAN * leaves[index], rests[index]
            chosen, before, total = 0, 0.0, 0.0
            # The last child with any weight that starts at or before the rest: never a zero.
            for child in range(_FAN):
                weight = nodes[np.uint64(children + child)]
                taken = (weight > 0) & (total <= rest)
                chosen, before = (child, total) if taken else (chosen, before)
                total += weight
            leaves[index], rests[index] = _FAN * leaves[index] + chosen, rest - before
            if level:
                below = starts[level - 1] + _FAN * leaves[index]
                prefetch(address_of(nodes) + 8 * below)


@kernel
def _draw(nodes: Array, starts: Array, counter: int, count: int, replace: bool) -> Array:
    leaves, rests = np.empty(count, np.int64), np.empty(count, np.float64)
    if replace:
        _descend(nodes, starts, counter, leaves, rests)
        return leaves
    weights, drawn = np.empty(count, np.float64), 0
    while drawn < count and nodes[starts[-1]] > 0:
        one = leaves[drawn : drawn + 1]
        _descend(nodes, starts, counter + drawn, one, rests)
        weights[drawn], nodes[one[0]] = nodes[one[0]], 0.0
        _mend(nodes, starts, one, False)
        drawn += 1
    for index in range(drawn):
        nodes[leaves[index]] = weights[index]
    _mend(nodes, starts, leaves[:drawn], False)
    return leaves[:drawn]


class Tree:
    """A value for each id of a window, at the leaf `id % size`. The size is a power of two."""

    def __init__(self, size: int, power: float | None = None) -> None:
        """A tree of the sums of `value ** power`, or of the maxima if there is no power."""
        self.size = size
        self._power = -1.0 if power is None else power
        widths = [max(size, _FAN)]
        while widths[-1] > _FAN:
            widths.append(max(widths[-1] // _FAN, _FAN))
        self._starts = np.cumsum([0, *widths])
        spare = np.zeros(self._starts[-1] + 2 * _FAN, np.float64)
        self._nodes = spare[-spare.ctypes.data % 64 // 8 :]
        self._top = int(self._starts[-1])

    @property
    def root(self) -> float:
        return float(self._nodes[self._top])

    def count(self) -> int:
        """How many leaves are above 0."""
        return int(np.count_nonzero(self._nodes[: self.size]))

    def get(self, ids: Array) -> Array:
        values: Array = self._nodes[ids & (self.size - 1)]
        return values

    def assign(self, ids: Array, values: Array) -> None:
        _assign(self._nodes, self._starts, ids & (self.size - 1), values, self._power)

    def draw(self, counter: int, count: int, replace: bool, first: int) -> Array:
        """Ids from `first` on, in proportion to their values. The root must not be 0."""
        leaves = _draw(self._nodes, self._starts, counter, count, replace)
        ids: Array = ((leaves - first) & (self.size - 1)) + first
        return ids
