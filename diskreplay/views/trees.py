"""Trees of sums or maxima, with eight children to a node so that they share a cache line.

A node is always worked out afresh from its children, so no error builds up, and a tree depends
on its leaves alone.
"""

import numpy as np

from diskreplay.storage.layout import Array
from diskreplay.storage.native import address_of, inner, kernel, prefetch
from diskreplay.views.generator import uniform

_FAN = 8
U = np.uint64


@inner
def _combine(nodes: Array, at: int, maximum: bool) -> float:
    """In pairs, so that the CPU can work on several at once."""
    a, b, c, d = nodes[U(at)], nodes[U(at + 1)], nodes[U(at + 2)], nodes[U(at + 3)]
    e, f, g, h = nodes[U(at + 4)], nodes[U(at + 5)], nodes[U(at + 6)], nodes[U(at + 7)]
    if maximum:
        return float(max(max(max(a, b), max(c, d)), max(max(e, f), max(g, h))))
    return float(((a + b) + (c + d)) + ((e + f) + (g + h)))


@inner
def _mend(nodes: Array, starts: Array, changed: Array, maximum: bool) -> None:
    """Work out the nodes above the `changed` leaves, a list that this uses up."""
    count = len(changed)
    for level in range(1, len(starts)):
        below, start, kept = starts[level - 1], starts[level], U(0)
        for index in range(count):
            parent = changed[index] >> 3
            value = _combine(nodes, below + _FAN * parent, maximum)
            # A node that is as it was, or was mended a moment ago, changes nothing above it.
            changed[kept] = parent
            kept += U(value != nodes[U(start + parent)])
            nodes[U(start + parent)] = value
        count = np.int64(kept)  # type: ignore[assignment]


@kernel
def _assign(
    nodes: Array, starts: Array, size: int, ids: Array, values: Array, power: float
) -> None:
    leaves = ids & (size - 1)
    for leaf in leaves:
        prefetch(address_of(nodes) + 8 * leaf)
        prefetch(address_of(nodes) + 8 * (starts[1] + (leaf >> 3)))
    for index in range(len(leaves)):
        value = values[index]
        nodes[U(leaves[index])] = value**power if value > 0 and power >= 0 else value
    _mend(nodes, starts, leaves, power < 0)


@kernel
def _descend(nodes: Array, starts: Array, counter: int, leaves: Array, rests: Array) -> None:
    for index in range(len(leaves)):
        leaves[index], rests[index] = 0, uniform(counter + index) * nodes[starts[-1]]
    sums = np.zeros(_FAN)
    for level in range(len(starts) - 2, -1, -1):
        start, below = starts[level], address_of(nodes) + 8 * starts[max(level - 1, 0)]
        for index in range(len(leaves)):
            children, rest, chosen, total = start + _FAN * leaves[index], rests[index], 0, 0.0
            # By counting: a branch here would be guessed wrong half of the time.
            for child in range(_FAN - 1):
                total += nodes[U(children + child)]
                sums[child + 1] = total
                chosen += total <= rest
            while nodes[U(children + chosen)] == 0 and chosen:  # Rounding led past the last one.
                chosen -= 1
            leaves[index], rests[index] = _FAN * leaves[index] + chosen, rest - sums[U(chosen)]
            if level:
                prefetch(below + 8 * _FAN * leaves[index])


@kernel
def _descend_distinct(
    nodes: Array, starts: Array, counter: int, leaves: Array, values: Array
) -> int:
    """Take each leaf out as it is drawn, and put them back afterwards. Returns how many."""
    drawn, one = 0, np.empty(1, np.int64)
    while drawn < len(leaves) and nodes[starts[-1]] > 0:
        _descend(nodes, starts, counter + drawn, one, values[drawn:])
        leaves[drawn], values[drawn], nodes[one[0]] = one[0], nodes[one[0]], 0.0
        _mend(nodes, starts, one, False)
        drawn += 1
    for index in range(drawn):
        nodes[leaves[index]] = values[index]
    _mend(nodes, starts, leaves[:drawn].copy(), False)
    return drawn


@kernel
def _draw(
    nodes: Array,
    starts: Array,
    size: int,
    first: int,
    counter: int,
    replace: bool,
    ids: Array,
    values: Array,
) -> int:
    drawn = len(ids)
    if replace:
        _descend(nodes, starts, counter, ids, values)
    else:
        drawn = _descend_distinct(nodes, starts, counter, ids, values)
    for index in range(drawn):
        values[index] = nodes[U(ids[index])]
        ids[index] = ((ids[index] - first) & (size - 1)) + first
    return drawn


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
        _assign(self._nodes, self._starts, self.size, ids, values, self._power)

    def draw(self, counter: int, count: int, replace: bool, first: int) -> tuple[Array, Array]:
        """Ids from `first` on, in proportion to their leaves, and those. The root must not be 0."""
        ids, values = np.empty(count, np.int64), np.empty(count, np.float64)
        drawn = _draw(self._nodes, self._starts, self.size, first, counter, replace, ids, values)
        return (ids, values) if drawn == count else (ids[:drawn], values[:drawn])
