"""How items are drawn: uniformly, or by priority. Callers hold the stores' locks."""

import math
import weakref
from collections.abc import Sequence

import numpy as np

from diskreplay._native import bitmap, sumtree
from diskreplay._native.bitmap import Ids, Selections
from diskreplay._native.generator import Generator
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import NotEnoughDataError
from diskreplay.sampling.filters import NO_FILTERS, Filters
from diskreplay.sampling.item_spec import Rule
from diskreplay.sampling.readable import ReadableStore
from diskreplay.sampling.selection import Selection
from diskreplay.storage.extents import RowRange

BY_SIZE = np.zeros(0)
"""The shares of a mix that has no weights."""
_DENSE = 4
NO_ITEMS = (
    "the view has no item to draw: the store is empty, where or split leaves no row, or no row "
    "has the rows after it that an item needs (a sequence lies within one episode, unless "
    "partial=True)"
)
NO_PRIORITY = "the view has no item with a priority above 0"


def check_total(total: float) -> None:
    if not total:
        raise NotEnoughDataError(NO_PRIORITY)
    if total == math.inf:
        raise ValueError("priority ** alpha overflows; use smaller priorities")


def _quotas(generator: Generator, weights: Array, limits: Array, count: int) -> Array:
    """The source of each of `count` draws, of which no source can give more than its limit."""
    taken = np.zeros(len(weights), np.int64)
    while (wanted := count - taken.sum()) and (left := weights * (taken < limits)).any():
        drawn = np.bincount(generator.sources(left, int(wanted)), minlength=len(weights))
        taken = np.minimum(taken + drawn, limits)
    sources: Array = generator.numpy().permutation(np.repeat(np.arange(len(weights)), taken))
    return sources


class Uniform:
    """Every item is as likely as any other in its store."""

    alpha: float | None = None

    def selection(
        self, store: ReadableStore, row_range: RowRange, rule: Rule | None, filters: Filters
    ) -> Ids:
        """The selection that this sampler draws from, until the store's schema version changes."""
        if not (rule or row_range.table.has_drops) and filters == NO_FILTERS and self.alpha is None:
            return Ids()
        key = (self.alpha, rule, filters)  # The views of a handle share it.
        if (selection := store.selections.get(key)) is None:
            selection = store.selections[key] = self._new_selection(store, rule, filters)
        if filters == NO_FILTERS:  # So that a view made anew for each sample is cheap.
            store.last_selection = selection
        assert isinstance(selection, Selection)
        return selection

    def _new_selection(
        self, store: ReadableStore, rule: Rule | None, filters: Filters
    ) -> Selection:
        return Selection(rule, filters)

    def row_ranges(self, stores: Sequence[ReadableStore]) -> list[RowRange]:
        """The stores as they are now."""
        return [store.latest() for store in stores]

    def totals(self, items: Selections) -> Array:
        """For each store, the sum of the numbers to which its items' chances are in proportion."""
        return items.counts()

    def total(self, items: Selections) -> float:
        return float(self.totals(items).sum())

    def draw(
        self, items: Selections, shares: Array, generator: Generator, count: int, replace: bool
    ) -> tuple[Array, Array | None]:
        """The ids and, unless all are equally likely, numbers in proportion to their chances."""
        if replace:
            if not items.by_source and (part := items.parts[0]).count:
                if not part.members:
                    return generator.integers(part.first, part.end, count), None
                if part.is_narrowed and _DENSE * part.count > part.end - part.first:
                    return bitmap.draw_dense(part.address, generator.take(count), count), None
                positions = generator.integers(0, part.count, count)
            elif (positions := generator.positions(items.counts(), shares, count)) is None:
                raise NotEnoughDataError(NO_ITEMS)
            return items.select_by_source(positions), None
        counts = items.counts()
        if not (shares * counts if len(shares) else counts).any():
            raise NotEnoughDataError(NO_ITEMS)
        if len(shares):
            sources = _quotas(generator, shares, counts, count)
            positions = sources << SOURCE_SHIFT
            for index, size in enumerate(np.bincount(sources).tolist()):
                positions[sources == index] += generator.numpy().choice(counts[index], size, False)
            return items.select_by_source(positions), None
        size = min(count, len(items))
        return items.select(generator.numpy().choice(len(items), size, replace=False)), None


class Weighted(Selection):
    """A selection with a sum tree of `priority ** alpha` for its items, and 0 for other rows."""

    def __init__(self, rule: Rule | None, filters: Filters, alpha: float) -> None:
        super().__init__(rule, filters)
        self._alpha, self.tree = alpha, sumtree.Tree(1, alpha)
        self.source: sumtree.Tree | None = None
        """The priorities that the tree agrees with."""

    def refresh(self, store: ReadableStore, row_range: RowRange) -> Array | None:
        values = store.priorities.values
        if values is self.source and row_range.key() == self._seen:
            return None
        fresh, self.source = values is not self.source, None  # In case of an interrupt.
        flipped = super().refresh(store, row_range)
        if fresh or flipped is None:
            self.tree, flipped = sumtree.Tree(values.size, self._alpha), None
        known = max(self.tree.end, self.first)
        self.tree.cover(self.first, self.end, self.members)
        self.tree.fill(known, self.end, values.get)
        if flipped is not None and len(flipped):
            self.tree.assign(flipped, values.get(flipped))
        self.source = values
        return flipped


class ByPriority(Uniform):
    """Items are drawn in proportion to `priority ** alpha`."""

    alpha: float

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha

    def _new_selection(
        self, store: ReadableStore, rule: Rule | None, filters: Filters
    ) -> Selection:
        selection = Weighted(rule, filters, self.alpha)
        followers = (known for known in store.priorities.followers if known())
        store.priorities.followers = [*followers, weakref.ref(selection)]
        return selection

    def row_ranges(self, stores: Sequence[ReadableStore]) -> list[RowRange]:
        return [store.priorities.refresh() for store in stores]

    def totals(self, items: Selections) -> Array:
        return np.array([tree.root for tree in _trees(items)])

    def draw(
        self, items: Selections, shares: Array, generator: Generator, count: int, replace: bool
    ) -> tuple[Array, Array | None]:
        trees = _trees(items)
        if len(trees) == 1 and not len(shares):
            [tree] = trees
            check_total(tree.root)
            sources = np.zeros(count if replace else min(count, tree.count()), np.int64)
            return sumtree.draw(trees, sources, generator.take(count), replace)
        totals = self.totals(items)
        weights = shares * (totals > 0) if len(shares) else totals
        check_total(totals.sum() if weights.any() else 0)
        if replace:
            sources = generator.sources(weights, count)
        else:
            sources = _quotas(generator, weights, np.array([t.count() for t in trees]), count)
        ids, chances = sumtree.draw(trees, sources, generator.take(len(sources)), replace)
        return ids, chances * (weights[sources] / totals[sources]) if len(shares) else chances


def _trees(items: Selections) -> list[sumtree.Tree]:
    return [part.tree for part in items.parts]
