"""How items are drawn: uniformly, or by weight and priority. Callers hold the stores' locks."""

import math
import weakref
from collections.abc import Iterable

import numpy as np

from diskreplay._native import bitmap, lookup, sumtree
from diskreplay._native.bitmap import Ids, Selections
from diskreplay._native.generator import Generator
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import NotEnoughDataError, SchemaError
from diskreplay.sampling.episodes import rows_of
from diskreplay.sampling.filters import NO_FILTERS, Filters
from diskreplay.sampling.item_spec import Rule
from diskreplay.sampling.priorities import tree_size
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
NO_PRIORITY = "the view has no item with a priority above 0, or none with a weight above 0"


def check_total(total: float) -> None:
    if not total:
        raise NotEnoughDataError(NO_PRIORITY)
    if total == math.inf:
        raise SchemaError("priority ** alpha overflows, or the weights do; use smaller ones")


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
    is_uniform = True
    """If not, a pass over every item would ignore the chances."""

    def selection(
        self, store: ReadableStore, row_range: RowRange, rule: Rule | None, filters: Filters
    ) -> Ids:
        """The selection that this sampler draws from, until the store's schema version changes."""
        if not (rule or row_range.table.has_drops) and filters == NO_FILTERS and self.is_uniform:
            return Ids()
        key = (self.is_uniform, self.alpha, rule, filters)  # The views of a handle share it.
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
    """A selection with a sum tree of its items' chances, and 0 for other rows.

    A chance is the episode's weight, times `priority ** alpha` if there is an `alpha`.
    """

    def __init__(self, rule: Rule | None, filters: Filters, alpha: float | None) -> None:
        super().__init__(rule, filters)
        self._alpha, self.tree, self._is_filled = alpha, sumtree.Tree(1, 1), False
        self.source: sumtree.Tree | None = None
        """The priorities that the tree agrees with."""

    def refresh(self, store: ReadableStore, row_range: RowRange) -> Array | None:
        source = None if self._alpha is None else store.priorities.values
        if self._is_filled and source is self.source and row_range.key() == self._seen:
            return None
        if not self._is_filled:  # The last call failed, or was interrupted.
            self._rewind_count = self._seen = None
        size = source.size if source else tree_size(row_range.end - row_range.first)
        fresh = source is not self.source or size != self.tree.size
        self.source, self._is_filled = None, False
        flipped, reweighed = super().refresh(store, row_range), np.zeros(0, np.int64)
        if self._filters.weights:
            weights = self._filters.weights
            reweighed = self._table.ask(store, row_range, "weight", weights, self.peers)
        if fresh or flipped is None:
            self.tree = sumtree.Tree(size, 1 if self._alpha is None else self._alpha)
            flipped, reweighed = None, reweighed[:0]
        self._fill(store, row_range, source, flipped, reweighed)
        self.source, self._is_filled = source, True
        return flipped

    def _fill(
        self,
        store: ReadableStore,
        row_range: RowRange,
        source: sumtree.Tree | None,
        flipped: Array | None,
        reweighed: Array,
    ) -> None:
        """Set the leaves of the new rows, the `flipped` ones, and some episodes'."""
        tree, table, known = self.tree, row_range.table, max(self.tree.end, self.first)

        def values(ids: Array, weights: Array | None = None) -> Array:
            if not self._filters.weights:
                return source.get(ids) if source else np.ones(len(ids))
            if weights is None:
                episodes = store.index.refresh(row_range).locate(table, ids)[lookup.EPISODE_AT]
                weights = self._table.answers("weight", lookup.ids_at(episodes, np.zeros_like(ids)))
            if not source:
                return weights
            tree.scale(ids, weights)
            return source.get(ids)

        tree.cover(self.first, self.end, self.members)
        tree.fill(known, self.end, values)
        if flipped is not None and len(flipped):
            tree.assign(flipped, values(flipped))
        if len(reweighed := reweighed[reweighed < known]):
            episodes, steps, remaining, _ = store.index.refresh(row_range).locate(table, reweighed)
            weights = self._table.answers("weight", reweighed)
            for ids, which in rows_of(episodes, steps, remaining + 1):
                tree.assign(ids, values(ids, weights[which]))


class ByWeight(Uniform):
    """Items are drawn in proportion to their episodes' weights, and to `priority ** alpha`."""

    is_uniform = False

    def __init__(self, alpha: float | None) -> None:
        self.alpha = alpha

    def _new_selection(
        self, store: ReadableStore, rule: Rule | None, filters: Filters
    ) -> Selection:
        selection = Weighted(rule, filters, self.alpha)
        if self.alpha is not None:
            followers = (known for known in store.priorities.followers if known())
            store.priorities.followers = [*followers, weakref.ref(selection)]
        return selection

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
            ids, chances = sumtree.draw(trees, sources, generator.take(count), replace)
            return ids, None if self.alpha is None else chances
        totals = self.totals(items)
        weights = shares * (totals > 0) if len(shares) else totals
        check_total(totals.sum() if weights.any() else 0)
        if replace:
            sources = generator.sources(weights, count)
        else:
            sources = _quotas(generator, weights, np.array([t.count() for t in trees]), count)
        ids, chances = sumtree.draw(trees, sources, generator.take(len(sources)), replace)
        if self.alpha is None:
            return ids, None
        return ids, chances * (weights[sources] / totals[sources]) if len(shares) else chances


def _trees(items: Selections) -> list[sumtree.Tree]:
    return [part.tree for part in items.parts]


def sampler_for(alpha: float | None, filters: Iterable[Filters]) -> Uniform:
    """In a mix that has weighted views, the others' items have a weight of 1."""
    return ByWeight(alpha) if alpha is not None or any(f.weights for f in filters) else Uniform()
