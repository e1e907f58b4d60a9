"""`View`: the items of one store or of a mix, by position, by id, or at random."""

import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from diskreplay._native.sumtree import are_valid
from diskreplay.batch import Batch, as_item, unbatch
from diskreplay.batch.fetching import fetched
from diskreplay.batch.unpadding import Episode
from diskreplay.common.types import MAX_IDS, Array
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
from diskreplay.sampling import locating
from diskreplay.sampling import priorities as saved
from diskreplay.sampling.dataframe import to_pandas
from diskreplay.sampling.filters import check_sources
from diskreplay.sampling.hindsight import Hindsight
from diskreplay.sampling.mixing import Member
from diskreplay.sampling.query import POLL_SECONDS, Part, Query, SampledIds
from diskreplay.sampling.samplers import BY_SIZE
from diskreplay.sampling.sizes import Sizes
from diskreplay.stats.figures import field_stats

if TYPE_CHECKING:
    from diskreplay.loader import Loader

MAX_VIEWS = 1 << 14
MAX_DEPTH = 32


class View:
    """A way to read a store's rows as *items*, such as transitions, sequences or episodes.

    Views come from a buffer's `steps`, `transitions`, `sequences`, `windows` and `episodes`, or
    from `mix`. `where`, `split`, `map`, `hindsight` and `prioritized` make new ones, in any order.
    A view copies no rows and follows the store as it changes. Pickled, it opens the store again,
    as a reader.

    `len(view)` counts the items. `view[i]` is the item at position `i` (0 is the oldest) as a
    dict, and a slice, a mask or an array of positions gives a `Batch`. An item's *id* is that of
    the row it is built around, its *own row*. Positions shift as rows are evicted; ids do not.
    """

    def __init__(self, query: Query) -> None:
        self.query = query
        """The inner API, which may change between releases."""
        self._by_priority: View | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.query,)

    def __repr__(self) -> str:
        views = [f"{part.spec.name} of {str(part.store.folder)!r}" for part in self.query.parts]
        return f"<View: {'prioritized ' * (self.query.alpha is not None)}{', '.join(views)}>"

    def __len__(self) -> int:
        """The number of items."""
        return len(self.query)

    @overload
    def __getitem__(self, position: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, position: slice | Sequence[int] | Array) -> Batch: ...
    def __getitem__(self, position: Any) -> dict[str, Any]:
        """By position, 0 the oldest. An int gives a dict; a slice or an array, a `Batch`."""
        if isinstance(position, str):
            raise TypeError(
                f"a view is indexed by position; for a field, use view[:][{position!r}]"
            )
        single = not isinstance(position, slice) and not np.iterable(position)
        query, picks = self.query, self._at(position, single)
        if not single:
            return self._mapped(query.read(picks))
        if query.transform or picks.goals:
            item = unbatch(self._mapped(query.read(picks)), 1)[0]
        else:
            item = as_item(query.read(picks, form=Form.ITEM))
        if picks.complete is not None and type(item) is dict:
            item = Episode(item)
            item.complete = picks.complete
        return item  # type: ignore[no-any-return]

    def __getitems__(self, positions: Sequence[int]) -> Sequence[dict[str, Any]]:
        """`[view[i] for i in positions]` in one read, for torch's and PyG's own loaders."""
        from diskreplay.loader.collating import items_of

        query, picks = self.query, self._at(positions)
        pads = (picks.pieces or (picks.plan and picks.plan.pads_items)) and not query.transform
        if pads or type(self).__getitem__ is not View.__getitem__:  # A subclass may change items.
            return [self[position] for position in positions]
        if query.transform:
            return items_of(query.transform(query.read(picks)), len(picks.ids))  # type: ignore[no-any-return]
        return items_of(query.read(picks, form=Form.ROWS), len(picks.ids))  # type: ignore[no-any-return]

    def _at(self, position: Any, single: bool = False) -> SampledIds:
        query = self.query
        with query.locked():
            row_ranges, items = query.refresh()
            if not (count := len(items)) and single:  # A `for` loop would just end.
                query.check_split()
            picks = query.pick(row_ranges, items.select(_positions(position, count)))
            if single:
                source, id = divmod(int(picks.ids[0]), MAX_IDS)
                if (rule := query.parts[source].spec.rule) and rule.heads:
                    index = query.stores[source].index
                    picks.complete = index.unflagged_completeness(row_ranges[source], id)
            return picks

    def _mapped(self, batch: Batch) -> Batch:
        transform = self.query.transform
        return transform(batch) if transform else batch

    def _ids(self, given: Any, *, flat: bool = True) -> Array:
        ids = as_integers(given, "ids", flat=flat)
        is_narrow = getattr(getattr(given, "dtype", None), "itemsize", 8) < 8
        if is_narrow and ids.size and len(self.query.stores) > 1:
            raise SchemaError(
                "a mix's ids need 64 bits, and these have too few to tell its stores apart; "
                "give batch.ids as it was sampled, and keep it out of JAX"
            )
        return ids

    def read(self, ids: Any) -> Batch:
        """A batch of the items with these ids, in the order given. Ids may repeat.

        Raises:
            KeyError: An id is not in the store, or is not an item of this view.
        """
        picks = self.query.present(self._ids(ids), strict=True)
        return self._mapped(self.query.read(picks))

    def sample(self, batch_size: int, beta: float | None = None, *, replace: bool = True) -> Batch:
        """A batch of random items, with each field shaped `[batch_size, ...]`.

        Args:
            batch_size: How many items to draw.
            beta: For a prioritized view; 0.4 by default. `batch.weights` is `(N * P) ** -beta` over
                its maximum in the batch, for `N` items and an item's probability `P`.
            replace: With `False`, no item repeats, and a view with too few gives all that it has.

        Raises:
            NotEnoughDataError: The view has no item, or none with a priority above 0.
        """
        query, count = self.query, check_count(batch_size, "batch_size", 1, MAX_BATCH)
        if beta is None:
            beta = 0.4
        else:
            self._require_priorities("beta")
            beta = check_exponent(beta, "beta")
        batch = query.read(query.draw(query.store.generator, count, replace), beta)
        return query.transform(batch) if query.transform else batch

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
        follow: bool = False,
        budget: Mapping[str, int] | None = None,
    ) -> "Loader":
        """A `torch.utils.data.DataLoader` of this view's batches. Each loop over it is a *pass*.

        Args:
            batch_size: Items in a batch, on each `torch.distributed` rank.
            steps: A pass is this many sampled batches. With `None`, it gives every item once,
                which a view with priorities or weights refuses.
            shuffle: Whether a pass over every item is in random order.
            drop_last: Whether such a pass leaves out a last, smaller batch.
            device: Where a background thread copies the batches, such as `"cuda"`.
            num_workers: Processes that read the batches. Usually 0 is fastest.
            seed: Fixes the order. With `None`, it comes from the buffer's generator.
            samples_per_insert: Waits for writers, so that each rank gets at most this many items
                for each row ever added. It raises `NotEnoughDataError` once no row has come for
                `loader.timeout` seconds or, if that is not set, once no writer is left.
            follow: Makes it a queue: each item once, in the order in which they became items.
                Then it waits for more, as `samples_per_insert` does. `shuffle` does not apply.
            budget: Limits on a batch's sum of `sizes(key)`, as in `{"tokens": 4096}`. A batch takes
                items until one more would pass a limit. An item above it is a batch alone.
        """
        from diskreplay.loader import Loader

        reading = steps, shuffle, drop_last, device, num_workers, seed
        return Loader(self, batch_size, *reading, samples_per_insert, follow, budget)

    def where(
        self,
        *,
        episodes: Any = None,
        rows: Any = None,
        newest: int | None = None,
        since: int | None = None,
    ) -> "View":
        """A view of the items whose own row passes every test given.

        The other rows that an item reads, such as stacked frames, need not pass.

        Args:
            episodes: The id of any row of each episode; a bool mask over `episode_table()`; or a
                function from that table to a mask, called again whenever the table changes.
            rows: Row ids, or a function from a mapping of NumPy fields, `[rows, ...]`, to a mask.
                It gets the rows a batch at a time, and must judge each row alone. When rows are
                added, it gets the oldest kept row again, and then all if that no longer passes.
            newest: Keeps only this many of the store's newest rows.
            since: Keeps the rows from this id on, with those that are added later.

        Raises:
            SchemaError: A mask has the wrong shape; a function's is checked when the view is used.
                Or `since` is given to a mix of stores, which each have ids of their own.
        """
        return View(self.query.narrowed(episodes, rows, newest, since))

    def weighted(self, function: Callable[[dict[str, Array]], Any]) -> "View":
        """The same items, each sampled in proportion to the weight of its own row's episode.

        Weights multiply with each other, and with priorities. An item of weight 0 is never drawn.

        Args:
            function: From `episode_table()` to a number for each episode. It is called again
                whenever the table changes, and in a mix, for each store.

        Raises:
            SchemaError: When the view is used, a weight is missing, negative or not finite.
        """
        if not callable(function):
            raise SchemaError(
                f"weighted takes a function of the episode table, got {function!r:.80}"
            )
        return self._with(lambda part: replace(part, filters=part.filters.with_weights(function)))

    def split(
        self, fraction: float = 0.1, *, seed: int = 0, by: Literal["episode", "row"] = "episode"
    ) -> tuple["View", "View"]:
        """Two views with no item in common, `(train, validation)`.

        An item stays on its side as the store grows or is reopened.

        Args:
            fraction: The share that goes to validation.
            seed: Chooses which.
            by: `"episode"` keeps each episode together, and leaves out a partly evicted one. No
                item reads a row of the other side. `"row"` is for stores without episodes.
                Sampling, or a loop, on a side with none of the items raises `NotEnoughDataError`.
        """
        if not 0 < fraction < 1:
            raise SchemaError(f"fraction must be above 0 and below 1, got {fraction!r}")
        if by not in ("episode", "row"):
            raise SchemaError(f"by must be 'episode' or 'row', got {by!r}")
        split = float(fraction), check_seed(seed), by

        def side(held_out: bool) -> View:
            return self._with(lambda p: replace(p, filters=p.filters.with_side(*split, held_out)))

        return side(False), side(True)

    def map(self, function: Callable[[Batch], Any], *, workers: bool = False) -> "View":
        """A view that gives `function(batch)` in place of each batch, as for normalizing.

        Return `batch | {"obs": ...}` to replace fields and keep the attributes. `where` and
        `hindsight` still see stored values.

        Args:
            function: In a loader, it runs after the copy to the device.
            workers: A loader runs it, and the functions before it, in its workers or on its
                thread, before that copy. Torch's and NumPy's global generators are seeded for each
                batch there, so a resumed run augments alike.
        """
        if not callable(function):
            raise TypeError(f"map takes a function of a batch, got {function!r:.80}")

        def mapped(part: Part) -> Part:
            early = len(part.transforms) + 1 if workers else part.early
            return replace(part, transforms=(*part.transforms, function), early=early)

        return self._with(mapped)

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
        """Hindsight experience replay: one-step transitions with goals that were in fact reached.

        Goals are drawn anew at each read. End flags and `batch.discount` stay as they were stored:
        for a task that ends at its goal, set them in a `map`.

        Args:
            achieved: The field with the goal reached, such as `"obs/achieved_goal"`. New goals are
                values of its `next_` field.
            goal: The field to replace, such as `"obs/desired_goal"`, along with its `next_` field.
            reward: Computes the changed items' rewards from `(next_achieved, new_goal)`, as NumPy
                arrays. `None` leaves rewards as they are.
            share: The fraction of items that get a new goal.
            strategy: The goal is from the item's own row or a later one (`"future"`), or from the
                episode's last (`"final"`).
            gamma: For `"future"`: the row `k` steps later is drawn in proportion to `gamma ** k`.
                With `None`, all are equally likely.

        Raises:
            SchemaError: The view is not of one-step transitions, or a field does not fit.
        """
        for part in self.query.parts:
            if part.spec.gamma is None or part.spec.n_step > 1 or part.hindsight:
                raise SchemaError("hindsight applies once, to transitions() with n_step=1")
        hindsight = Hindsight(achieved, goal, reward, share, strategy, gamma)
        return self._with(lambda part: replace(part, hindsight=hindsight))

    def _with(self, change: Callable[[Part], Part]) -> "View":
        return View(self.query.changed(change))

    def packed(self) -> "View":
        """A view whose ragged fields come joined along their first axis, with no padding.

        `batch.lengths[name]` has each value's length, and `batch.offsets[name]`, `[B + 1]`, where
        each item starts. An item's steps lie end to end. A `map` gets the packed batch.

        Raises:
            SchemaError: A field varies along another axis.
        """
        return self._with(lambda part: replace(part, spec=replace(part.spec, packed=True)))

    def sizes(self, key: str) -> Array:
        """Each item's size, by position, as int64. It reads no value, and runs no `map`.

        That is the length of a ragged field or the nodes of a graph, summed over the item's steps.
        Padding does not count, but a step that `pad="repeat"` repeats does.

        Raises:
            SchemaError: `key` is not the flat name of such a field.
        """
        return Sizes(self.query, key).all()

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with a row for each item. It reads them all into memory.

        The columns are `id`, `episode` and `step`, as `locate` gives them, and each field under
        its flat name, after any `map`. An array or a graph is an object in each cell, as `view[i]`
        has it. If a field has one of the first three names, that column is `_step` and so on.
        """
        return to_pandas(self.query)

    def stats(self, key: str, quantiles: Any = ()) -> dict[str, Array]:
        """Statistics of the field `key` as the view yields it: after any `map`, without padding.

        Every real step of every item counts, and of a frame stack the newest frame. Items count
        by `weighted` and by a mix's `weights`, but not by their priorities. An attribute of graphs
        is named as in `"obs.x"`, and each of its rows counts.

        Returns:
            NumPy arrays: `mean`, `std`, `min` and `max`, each shaped like one step's value without
            any ragged axes, and `quantiles`, as `[len(quantiles), ...]`. They are exact. A NaN in
            the data gives a NaN.

        Raises:
            SchemaError: There is no such field, it does not hold real numbers, or a `map` has left
                no way to tell which of its steps are padding.
            NotEnoughDataError: The view has no item.
        """
        return field_stats(self.query, key, quantiles)

    def episode_table(self) -> dict[str, Array]:
        """A dict of NumPy columns with one entry for each episode, in the order of `episodes()`.

        It lists all the episodes of the view's stores, whatever `where` and `split` leave out.

        Returns:
            `id` and `last_id`, of its first and last row; `stream`; `length`; `return`, the sum of
            its rewards, if the store has any; `ending`, such as `"terminated"` or `"open"`;
            `complete`, false if it is still open, was interrupted or is partly evicted; `origin`,
            a string that names where it was first stored, which copies keep; and each label, with
            `False`, NaN or `""` for an episode that lacks it. A mix adds `source`. A label named
            `origin` or `source` takes that column's place.
        """
        with (query := self.query).locked():
            if query.mixed:
                return locating.episode_table(query.stores)
            return query.store.episode_table()

    def locate(self, ids: Any) -> dict[str, Array]:
        """Find each row's episode, and its place there.

        Returns:
            NumPy arrays shaped like `ids`: `episode`, the id of the episode's first stored row;
            `stream`; `step`, the number of its stored rows before this one; and `remaining`, the
            number after. For an id of -1, all are -1.

        Raises:
            KeyError: An id is not in the store.
        """
        stores, ids = self.query.stores, self._ids(ids, flat=False)
        with self.query.locked():
            return locating.locate(stores, [store.latest() for store in stores], ids)

    def shift(self, ids: Any, steps: Any) -> Array:
        """The ids `steps` rows later (earlier, if negative) in the same episode, or -1 if none.

        The arguments broadcast: `shift(batch.ids[:, None], range(8))` gives the `[B, 8]` ids of
        the rows in a batch of sequences. An id that is not in the store gives -1.
        """
        ids, steps = self._ids(ids, flat=False), as_integers(steps, "steps", flat=False)
        with self.query.locked():
            return locating.shift(self.query.stores, ids, steps)

    def prioritized(self, alpha: float = 0.6) -> "View":
        """Prioritized replay: the same items, sampled in proportion to `priority ** alpha`.

        Each row has one priority, which all of a buffer's views share and `update` sets. A new row
        gets the highest among the rows that are not dropped, or 1 if none is above 0. A writer
        saves the priorities at each commit, so a kill loses the updates since the last.
        """
        # Kept, so that one made anew for each sample is not planned anew.
        if self._by_priority is None or self._by_priority.query.alpha != alpha:
            query, alpha = self.query, check_exponent(alpha, "alpha")
            self._by_priority = View(Query(query.parts, query.shares, query.mixed, alpha))
        return self._by_priority

    def update(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of a prioritized view's items, usually to their absolute TD errors.

        Args:
            ids: Usually `batch.ids`. Evicted ids are skipped.
            priorities: An array or a tensor on any device, `[B]` or `[B, 1]`, or one number.

        Raises:
            ValueError: A priority is negative or not finite, or an id is of another mix. Nothing
                has changed.
        """
        self._require_priorities("update")
        if not getattr(ids, "is_cpu", True):
            # They share a transfer. A copy of the ids on the host could miss a collective's change.
            ids, priorities = fetched(ids, priorities)
        ids = check_sources(self._ids(ids), len(self.query.stores))
        given = as_array(priorities, "priorities")
        if given.dtype.kind == "c" or given.shape not in (ids.shape, (len(ids), 1), ()):
            raise ValueError(
                f"{len(ids)} ids need as many real priorities, got shape {given.shape}"
            )
        values = given.astype(np.float64)
        if values.ndim != 1:
            values = values.ravel() if values.ndim else np.full(len(ids), values)
        if not are_valid(values):
            bad = values[~((values >= 0) & (values < np.inf))][0]
            raise ValueError(f"priorities must be finite and not negative, got {bad}")
        self.query.set_priorities(ids, values)

    def state_dict(self) -> dict[str, Any]:
        """The sampling generator and any priorities, for a reader, which cannot checkpoint."""
        query = self.query
        with query.locked():
            query.refresh()
            priorities = [s.priorities.encode() for s in query.stores if query.alpha is not None]
        generator = query.store.generator.state
        return {"stores": query.uuids(), "priorities": priorities, "generator": generator}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Return to a `state_dict`. Rows added since then get the priority of a new row.

        A mix may have gained, lost or reordered stores since. A new one is left as it is.

        Raises:
            ValueError: It is of none of the view's stores.
        """
        places = self.query.places_in(state["stores"])
        if all(place is None for place in places):
            raise ValueError("this state_dict is of other stores: the view has none of them")
        priorities = [saved.parse(data) for data in state["priorities"]]
        with self.query.locked():
            for store, place in zip(self.query.stores, places, strict=True):
                if place is not None and priorities:
                    store.priorities.replace(*priorities[place])
        self.query.store.generator.state = int(state["generator"])

    def _require_priorities(self, what: str) -> None:
        if self.query.alpha is None:
            raise TypeError(f"{what} is for a prioritized view; use view.prioritized()")

    def wait(self, count: int, *, timeout: float | None = None) -> None:
        """Block until the view has `count` items, as other threads or processes add rows.

        Raises:
            NotEnoughDataError: `timeout` seconds passed first.
            SchemaError: No episode had a label in `keys` by then, or within 10 s with no `timeout`.
        """
        started = time.monotonic()
        while (items := len(self)) < count:
            if timeout is not None and time.monotonic() - started >= timeout:
                raise NotEnoughDataError(f"the view has {items} of {count} items after {timeout} s")
            time.sleep(POLL_SECONDS)
        self.query.await_labels(None if timeout is None else started + timeout)


def mix(views: Iterable[View], weights: Iterable[float] | None = None) -> View:
    """One view over the items of several stores, such as one for each actor or each robot.

    Each store may have a live writer. `batch.source` gives the index of an item's view, and its id
    is `index * 2**48` plus the row's id. The views of an inner mix are counted one by one. The
    sampling generator and `output` are the first view's.

    Args:
        views: Views or mixes whose batches, after their `map`s, have the same fields, dtypes and
            shapes. A buffer stands for its `steps()`.
        weights: Each view's share of a sample, among the views that have items. With `None`, it is
            in proportion to their items. An inner mix divides its share by its own weights.

    Raises:
        SchemaError: The views disagree on a field, which for those with a `map` shows once they
            share a batch; or views with no `map` are of stores that differ in `attrs["fps"]`, or
            in `attrs["names"]` for a field that they read.
    """
    views = [views] if isinstance(views, View) else list(views)
    if not all(isinstance(view, View) for view in views):
        raise TypeError("mix takes a list of buffers or views")
    if not 0 < (count := sum(len(view.query.parts) for view in views)) <= MAX_VIEWS:
        raise ValueError(f"mix takes from 1 to {MAX_VIEWS} views, got {count}")
    given = [None] * len(views) if weights is None else _weights(weights, len(views))
    parts = [
        replace(part, mixes=(Member(at, weight, len(part.transforms)), *part.mixes))
        for at, (view, weight) in enumerate(zip(views, given, strict=True))
        for part in view.query.parts
    ]
    if (depth := max(len(part.mixes) for part in parts)) > MAX_DEPTH:
        raise ValueError(f"mixes nest at most {MAX_DEPTH} deep; give one mix all the views")
    if len(alphas := {view.query.alpha for view in views}) > 1:
        raise ValueError("the views are not prioritized alike; use mix(views).prioritized(alpha)")
    shares = BY_SIZE
    if any(member.weight is not None for part in parts for member in part.mixes):
        shares = np.array(given) if depth == 1 else np.ones(count)  # Nested ones follow the sizes.
    return View(Query(parts, shares, True, alphas.pop()))


def _weights(given: Iterable[float], count: int) -> list[Any]:
    if isinstance(given, Mapping | Set):
        raise SchemaError(f"weights takes a list, in the order of the views; got {given!r:.80}")
    weights = np.array(list(given), np.float64)
    wanted = f"weights needs {count} finite numbers, none negative and not all 0"
    if weights.shape != (count,):
        raise SchemaError(f"{wanted}; got shape {weights.shape}")
    for view in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0))):
        raise SchemaError(f"{wanted}; view {view} has {weights[view]}")
    if not 0 < weights.sum() < np.inf:
        raise SchemaError(f"{wanted}; they sum to {weights.sum()}")
    return list(weights.tolist())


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
