"""A view whose items are drawn by priority."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from diskreplay.errors import NotEnoughDataError
from diskreplay.fields.codec import Allocate, allocate_plain
from diskreplay.fields.numbers import as_array
from diskreplay.storage.layout import MAX_IDS, Array
from diskreplay.storage.native import brief_kernel
from diskreplay.storage.table import Version
from diskreplay.views import spec as specs
from diskreplay.views.batch import Batch
from diskreplay.views.draws import quotas
from diskreplay.views.gather import SOURCE_SHIFT
from diskreplay.views.generator import Generator
from diskreplay.views.priorities import Masses, are_valid, parse
from diskreplay.views.trees import Tree
from diskreplay.views.view import MAX_BATCH, Part, View, as_integers


def _check_exponent(value: float, name: str) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value!r}")
    return float(value)


def _check_total(total: float) -> None:
    if not total:
        raise NotEnoughDataError("the view has no item with a priority above 0")
    if total == math.inf:
        raise ValueError("priority ** alpha overflows; use smaller priorities")


@brief_kernel
def _weigh(chances: Array, beta: float, weights: Array) -> None:
    lowest = chances.min()
    for index in range(len(chances)):
        weights[index] = (lowest / chances[index]) ** beta


class PrioritizedView(View):
    """Draws items in proportion to `priority ** alpha`.

    A row has one priority, which all the views of a handle share. A new row gets the highest
    priority among the rows that remain once it is in, or 1 if none is above 0.
    """

    def __init__(
        self, parts: Sequence[Part], shares: Array | None, mixed: bool, alpha: float
    ) -> None:
        super().__init__(parts, shares, mixed)
        self._alpha = _check_exponent(alpha, "alpha")
        self._kept: dict[int, Masses] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PrioritizedView, (self._parts, self._shares, self._mixed, self._alpha)

    def sample(self, batch_size: int, beta: float = 0.4, *, replace: bool = True) -> Batch:
        """Items drawn by priority, with `batch.weights`: `(N * P) ** -beta` over its maximum.

        Raises:
            NotEnoughDataError: No item has a priority above 0.
        """
        if type(batch_size) is not int or not 0 < batch_size <= MAX_BATCH:
            batch_size = specs.count(batch_size, "batch_size", 1, MAX_BATCH)
        return self._sample(self._source.generator, batch_size, beta, replace)

    def update(self, ids: Any, priorities: Any) -> None:
        """Set priorities, given as `[B]` or `[B, 1]`. Ids that are gone are skipped.

        Raises:
            ValueError: A priority is negative or not finite. Nothing has changed.
        """
        ids, given = as_integers(ids, "ids"), as_array(priorities, "priorities")
        if given.dtype.kind == "c" or given.shape not in (ids.shape, (len(ids), 1), ()):
            raise ValueError(
                f"{len(ids)} ids need as many real priorities, got shape {given.shape}"
            )
        values = np.empty(len(ids))
        values[:] = given.reshape(-1)
        if not are_valid(values):
            bad = values[~((values >= 0) & (values < np.inf))][0]
            raise ValueError(f"priorities must be finite and not negative, got {bad}")
        for index, (source, _) in enumerate(self._parts):
            own = ids >> SOURCE_SHIFT == index if self._mixed else slice(None)
            with source.priorities.lock:
                source.priorities.update(ids[own] % MAX_IDS if self._mixed else ids, values[own])

    def state_dict(self) -> dict[str, Any]:
        """The priorities and the sampling generator, for a reader, whose own are not saved."""
        priorities = []
        for source, _ in self._parts:
            with source.priorities.lock:
                source.priorities.follow()
                priorities.append(source.priorities.encode())
        generator = self._source.generator.state
        return {"stores": self._stores(), "priorities": priorities, "generator": generator}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a `state_dict`. Rows added since then are new rows again."""
        if list(state["stores"]) != self._stores():
            raise ValueError("this state_dict is of other stores, or of the same in another order")
        saved = [parse(data) for data in state["priorities"]]
        for (source, _), (first, values) in zip(self._parts, saved, strict=True):
            with source.priorities.lock:
                source.priorities.replace(first, values)
        self._source.generator.state = int(state["generator"])

    def _stores(self) -> list[str]:
        return [reader.latest().table.state.uuid for reader in self._readers]

    def _masses(self, index: int) -> tuple[Version, Masses]:
        """One store's masses, caught up. The caller holds its priorities' lock."""
        priorities, recipe = self._parts[index][0].priorities, self._recipes[index]
        masses = self._kept[index] = priorities.masses(recipe.rule if recipe else None, self._alpha)
        return priorities.follow(), masses

    def _sample(
        self,
        generator: Generator,
        count: int,
        beta: float,
        replace: bool = True,
        allocate: Allocate = allocate_plain,
        output: str | None = None,
    ) -> Batch:
        beta = _check_exponent(beta, "beta")
        windows, ids, chances = self._draw_by_priority(generator, count, replace)
        batch = self._batch(windows, ids, allocate, output)
        weights = allocate(4 * len(ids)).view(np.float32)
        _weigh(chances, beta, weights)
        batch.weights = self._scene(windows, output).output(weights)
        return batch

    def _draw_by_priority(
        self, generator: Generator, count: int, replace: bool = True
    ) -> tuple[list[Version], Array, Array]:
        """The windows, the ids, and numbers in proportion to the chance of each."""
        windows = self._windows()
        with self._locked(lambda source: source.priorities.lock):
            trees = {}
            for index, recipe in enumerate(self._recipes):
                if recipe:
                    windows[index], masses = self._masses(index)
                    trees[index] = masses.tree
            if self._mixed:
                return windows, *self._draw_across(generator, count, replace, windows, trees)
            _check_total(trees[0].root if trees else 0)
            return windows, *trees[0].draw(generator.take(count), count, replace, windows[0][1])

    def _draw_across(
        self,
        generator: Generator,
        count: int,
        replace: bool,
        windows: list[Version],
        trees: dict[int, Tree],
    ) -> tuple[Array, Array]:
        totals = np.array([trees[i].root if i in trees else 0 for i in range(len(windows))])
        shares = totals if self._shares is None else self._shares * (totals > 0)
        _check_total(totals.sum() if shares.any() else 0)
        if replace:
            sources = generator.sources(shares, count)
        else:
            limits = [trees[i].count() if i in trees else 0 for i in range(len(windows))]
            sources = quotas(generator, shares, np.array(limits), count)
        ids, chances = np.empty(len(sources), np.int64), np.empty(len(sources))
        for index, size in enumerate(np.bincount(sources).tolist()):
            if size:
                drawn, masses = trees[index].draw(
                    generator.take(size), size, replace, windows[index][1]
                )
                own = sources == index
                ids[own] = drawn + (index << SOURCE_SHIFT)
                chances[own] = masses * (shares[index] / totals[index])
        return ids, chances
