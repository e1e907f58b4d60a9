"""`View`: the items of one store or of a mix, by position, by id, or at random."""

import dataclasses
import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from diskreplay import priorities as saved
from diskreplay.errors import NotEnoughDataError, SchemaError
from diskreplay.fields.arguments import (
    MAX_BATCH,
    as_integers,
    check_count,
    check_exponent,
    check_seed,
)
from diskreplay.fields.codec import Form
from diskreplay.fields.numbers import as_array
from diskreplay.reading.batch import Batch, as_item, unbatch
from diskreplay.sampling.hindsight import Hindsight
from diskreplay.sampling.query import Part, Picks, Query
from diskreplay.sampling.samplers import BY_SIZE
from diskreplay.sampling.source import sources_of
from diskreplay.sampling.statistics import field_stats
from diskreplay.storage.layout import Array

if TYPE_CHECKING:
    from diskreplay.loading import Loader

MAX_VIEWS = 1 << 14
_POLL_SECONDS = 0.01


class View:
    """Says what one item is, and how items are drawn. It is cheap, live, and pickles by path.

    Views come from a buffer's `steps`, `transitions`, `sequences`, `windows` and `episodes`, or
    from `mix`. `where`, `split`, `map`, `hindsight` and `prioritized` make new ones, in any order.
    """

    def __init__(self, query: Query) -> None:
        self.query = query
        """The inner API, which may change between releases."""
        self._by_priority: View | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.query,)

    def __repr__(self) -> str:
        views = [f"{part.offsets.name} of {str(part.store.folder)!r}" for part in self.query.parts]
        return f"<View: {'prioritized ' * (self.query.alpha is not None)}{', '.join(views)}>"

    def __len__(self) -> int:
        """The number of items."""
        return len(self.query)

    @overload
    def __getitem__(self, position: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, position: slice | Sequence[int] | Array) -> Batch: ...
    def __getitem__(self, position: Any) -> dict[str, Any]:
        """By position, 0 the oldest. An int gives a plain dict; a slice or an array, a `Batch`."""
        if isinstance(position, str):
            raise TypeError(
                f"a view is indexed by position; for a field, use view[:][{position!r}]"
            )
        single = not isinstance(position, slice) and not np.iterable(position)
        query, picks = self.query, self._at(position)
        if single and not (query.transform or picks.goals):
            return as_item(query.read(picks, form=Form.ITEM))
        batch = self._mapped(query.read(picks))
        return unbatch(batch, 1)[0] if single else batch

    def __getitems__(self, positions: Sequence[int]) -> Sequence[dict[str, Any]]:
        """`[view[i] for i in positions]` in one read, for torch's and PyG's own loaders."""
        from diskreplay.loading.collating import items_of

        query, picks = self.query, self._at(positions)
        pads = query.program and query.program.pads_items and not query.transform
        if pads or type(self).__getitem__ is not View.__getitem__:  # A subclass may change items.
            return [self[position] for position in positions]
        if query.transform:
            return items_of(query.transform(query.read(picks)), len(picks.ids))  # type: ignore[no-any-return]
        return items_of(query.read(picks, form=Form.ROWS), len(picks.ids))  # type: ignore[no-any-return]

    def _at(self, position: Any) -> Picks:
        with self.query.locked():
            versions, items = self.query.follow()
            return self.query.pick(versions, items.select(_positions(position, len(items))))

    def _mapped(self, batch: Batch) -> Batch:
        transform = self.query.transform
        return transform(batch) if transform else batch

    def read(self, ids: Any) -> Batch:
        """The items with these ids, in the order given.

        Raises:
            KeyError: An id is gone, or is not an item of this view.
        """
        picks = self.query.present(as_integers(ids, "ids"), strict=True)
        return self._mapped(self.query.read(picks))

    def sample(self, batch_size: int, beta: float | None = None, *, replace: bool = True) -> Batch:
        """Items drawn at random. With `replace=False` they are distinct, and all if too few.

        A prioritized view gives `batch.weights`: `(N * P) ** -beta` over its maximum, with a
        `beta` of 0.4 unless it is given.

        Raises:
            NotEnoughDataError: The view has no item, or none with a priority above 0.
        """
        query, count = self.query, check_count(batch_size, "batch_size", 1, MAX_BATCH)
        if beta is not None:
            self._require_priorities("beta")
            beta = check_exponent(beta, "beta")
        picks = query.draw(query.store.generator, count, replace)
        return self._mapped(query.read(picks, 0.4 if beta is None else beta))

    def loader(
        self,
        batch_size: int,
        *,
        steps: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        device: Any = None,
        num_workers: int = 0,
        seed: int | None = None,
        samples_per_insert: float | None = None,
    ) -> "Loader":
        """A `torch.utils.data.DataLoader` of batches of this view.

        Args:
            batch_size: Items in a batch, on each `torch.distributed` rank.
            steps: How many sampled batches make a pass. `None`: every item once.
            shuffle: Whether a pass over every item is in random order.
            drop_last: Whether such a pass leaves out a last, smaller batch.
            device: Where the batches go.
            num_workers: Processes that read the batches. None are needed for speed.
            seed: Fixes the order. `None`: it comes from the buffer's generator.
            samples_per_insert: Waits so that the items delivered, on each rank, stay within this
                many for each row ever added. With no actor left, it raises `NotEnoughDataError`.
        """
        from diskreplay.loading import Loader

        return Loader(
            self,
            batch_size,
            steps=steps,
            shuffle=shuffle,
            drop_last=drop_last,
            device=device,
            num_workers=num_workers,
            seed=seed,
            samples_per_insert=samples_per_insert,
        )

    def where(self, *, episodes: Any = None, rows: Any = None, newest: int | None = None) -> "View":
        """Only the items whose own row passes every test given. They still read their neighbours.

        Args:
            episodes: The id of any row of each; a bool mask over `episode_table()`; or a function
                from that table to a mask, which is called again whenever the table changes.
            rows: Ids, or a function from a mapping of fields, in NumPy, to a mask. It is called
                once for each run of rows, and must judge each row alone.
            newest: How many of the store's newest rows pass.

        Raises:
            SchemaError: A mask does not fit. For a function's, that is when the view is used.
        """
        return View(self.query.narrowed(episodes, rows, newest))

    def split(
        self, fraction: float = 0.1, *, seed: int = 0, by: Literal["episode", "row"] = "episode"
    ) -> tuple["View", "View"]:
        """Disjoint views `(train, validation)`, of which the second has `fraction` of the episodes.

        An item keeps its side as the store grows or is reopened. A partly evicted episode is on
        neither. `by="row"` is for stores without episodes.
        """
        if not 0 < fraction < 1:
            raise SchemaError(f"fraction must be above 0 and below 1, got {fraction!r}")
        if by not in ("episode", "row"):
            raise SchemaError(f"by must be 'episode' or 'row', got {by!r}")
        split = float(fraction), check_seed(seed), by

        def side(held_out: bool) -> View:
            return self._with(
                lambda p: dataclasses.replace(p, filters=p.filters.with_side(*split, held_out))
            )

        return side(False), side(True)

    def map(self, function: Callable[[Batch], Any]) -> "View":
        """Gives `function(batch)` in place of each batch; in a loader, once that is on the device.

        `batch | {"obs": ...}` replaces fields and keeps the attributes. `where`, `hindsight` and
        `stats` go on seeing the stored values.
        """
        if not callable(function):
            raise TypeError(f"map takes a function of a batch, got {function!r:.80}")
        return self._with(
            lambda part: dataclasses.replace(part, transforms=(*part.transforms, function))
        )

    def hindsight(
        self,
        achieved: str,
        goal: str,
        *,
        reward: Callable[[Array, Array], Any] | None = None,
        share: float = 0.8,
        strategy: Literal["future", "final"] = "future",
        gamma: float | None = None,
    ) -> "View":
        """One-step transitions, of which `share` get a goal that their episode achieved.

        Goals are drawn anew at each read. End flags and `batch.discount` stay as they were stored:
        for a task that ends at its goal, set them in a `map`.

        Args:
            achieved: The field whose `next_` twin gives the new goals.
            goal: The field that they replace, along with its `next_` twin.
            reward: Gives those items' rewards from `(next_achieved, new_goal)`, as NumPy arrays.
                `None` leaves rewards as they are.
            strategy: The goal is from the item's own row or a later one (`"future"`), or from the
                episode's last (`"final"`).
            gamma: For `"future"`: the row `k` steps on is drawn in proportion to `gamma ** k`.

        Raises:
            SchemaError: The view is not of one-step transitions, or a field does not fit.
        """
        for part in self.query.parts:
            if part.offsets.gamma is None or part.offsets.n_step > 1 or part.hindsight:
                raise SchemaError("hindsight applies once, to transitions() with n_step=1")
        hindsight = Hindsight(achieved, goal, reward, share, strategy, gamma)
        return self._with(lambda part: dataclasses.replace(part, hindsight=hindsight))

    def _with(self, change: Callable[[Part], Part]) -> "View":
        return View(self.query.changed(change))

    def stats(self, key: str, quantiles: Any = ()) -> dict[str, Array]:
        """Figures of a stored field over the items' own rows; for episodes, over all their rows.

        Returns:
            `mean`, `std`, `min` and `max`, each shaped like one value, and `quantiles`, as
            `[len(quantiles), ...]`. They are exact, and a NaN in the data gives a NaN.

        Raises:
            SchemaError: There is no such field, or it does not hold real numbers of one shape.
            NotEnoughDataError: The view has no item.
        """
        return field_stats(sources_of(self.query), key, quantiles)

    def prioritized(self, alpha: float = 0.6) -> "View":
        """The same items, drawn in proportion to `priority ** alpha`.

        A row has one priority, which all the views of a handle share. A new row gets the highest
        priority among the rows that remain once it is in, or 1 if none is above 0.
        """
        # Kept, so that one made anew for each sample is not compiled anew.
        if self._by_priority is None or self._by_priority.query.alpha != alpha:
            query, alpha = self.query, check_exponent(alpha, "alpha")
            self._by_priority = View(Query(query.parts, query.shares, query.mixed, alpha))
        return self._by_priority

    def update(self, ids: Any, priorities: Any) -> None:
        """Set a prioritized view's priorities, as `[B]` or `[B, 1]`. Ids that are gone are skipped.

        Raises:
            ValueError: A priority is negative or not finite. Nothing has changed.
        """
        self._require_priorities("update")
        ids, given = as_integers(ids, "ids"), as_array(priorities, "priorities")
        if given.dtype.kind == "c" or given.shape not in (ids.shape, (len(ids), 1), ()):
            raise ValueError(
                f"{len(ids)} ids need as many real priorities, got shape {given.shape}"
            )
        values = np.empty(len(ids))
        values[:] = given.reshape(-1)
        if not saved.are_valid(values):
            bad = values[~((values >= 0) & (values < np.inf))][0]
            raise ValueError(f"priorities must be finite and not negative, got {bad}")
        self.query.set_priorities(ids, values)

    def state_dict(self) -> dict[str, Any]:
        """The sampling generator and any priorities, for a reader, whose own are not saved."""
        query = self.query
        with query.locked():
            stores = [version.table.state.uuid for version in query.follow()[0]]
            priorities = [s.priorities.encode() for s in query.stores if query.alpha is not None]
        generator = query.store.generator.state
        return {"stores": stores, "priorities": priorities, "generator": generator}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`. Rows added since then are new rows again."""
        stores = self.query.stores
        if list(state["stores"]) != [store.reader.latest().table.state.uuid for store in stores]:
            raise ValueError("this state_dict is of other stores, or of the same in another order")
        priorities = [saved.parse(data) for data in state["priorities"]]
        with self.query.locked():
            for store, (first, values) in zip(stores, priorities, strict=False):
                store.priorities.replace(first, values)
        self.query.store.generator.state = int(state["generator"])

    def _require_priorities(self, what: str) -> None:
        if self.query.alpha is None:
            raise TypeError(f"{what} is for a prioritized view; use view.prioritized()")

    def wait(self, count: int, *, timeout: float | None = None) -> None:
        """Return once other threads or processes have given the view `count` items.

        Raises:
            NotEnoughDataError: `timeout` seconds passed first.
        """
        started = time.monotonic()
        while (items := len(self)) < count:
            if timeout is not None and time.monotonic() - started >= timeout:
                raise NotEnoughDataError(f"the view has {items} of {count} items after {timeout} s")
            time.sleep(_POLL_SECONDS)


def mix(views: Iterable[View], weights: Iterable[float] | None = None) -> View:
    """One view over several stores, each of which may have a live writer.

    An id has its view's index in its high bits, and `batch.source` gives that index. The
    sampling generator and the output type are those of the first view.

    Args:
        views: Views whose items have the same form. A buffer stands for its `steps()`.
        weights: Each view's share of the draws, among the views that have items. `None`: by size.

    Raises:
        SchemaError: The views disagree on a field, which it names.
    """
    views = [views] if isinstance(views, View) else list(views)
    if not all(isinstance(view, View) and not view.query.mixed for view in views):
        raise TypeError("mix takes a list of buffers or views, none of them itself a mix")
    if not 0 < len(views) <= MAX_VIEWS:
        raise ValueError(f"mix takes from 1 to {MAX_VIEWS} views, got {len(views)}")
    shares = BY_SIZE if weights is None else np.array(list(weights), np.float64)
    if weights is not None and not (
        shares.shape == (len(views),) and (shares >= 0).all() and 0 < shares.sum() < np.inf
    ):
        raise ValueError(f"weights needs {len(views)} numbers, none negative and not all 0")
    alphas = {view.query.alpha for view in views}
    if len(alphas) > 1:
        raise ValueError("the views are not prioritized alike; use mix(views).prioritized(alpha)")
    return View(Query([view.query.parts[0] for view in views], shares, True, alphas.pop()))


def _positions(given: Any, count: int) -> Array:
    if isinstance(given, slice):
        return np.arange(*given.indices(count))
    if not np.iterable(given):
        given = [max(min(operator.index(given), 1 << 62), -1 << 62)]
    elif (mask := as_array(given, "positions")).dtype == np.bool_:
        if mask.shape != (count,):
            raise IndexError(f"a mask of shape {mask.shape} does not fit {count} items")
        return np.flatnonzero(mask)
    positions = as_integers(given, "positions")
    outside = positions[(positions < -count) | (positions >= count)]
    if len(outside):
        raise IndexError(f"position {outside[0]} is out of range for {count} items")
    return np.where(positions < 0, positions + count, positions)
