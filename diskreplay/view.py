"""`View`: the items of one store or of a mix, by position, by id, or at random."""

import operator
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from diskreplay import priorities as saved
from diskreplay.errors import NotEnoughDataError
from diskreplay.fields.arguments import MAX_BATCH, as_integers, check_count, check_exponent
from diskreplay.fields.codec import Form
from diskreplay.fields.numbers import as_array
from diskreplay.reading.batch import Batch, as_item
from diskreplay.sampling.query import Query
from diskreplay.sampling.samplers import BY_SIZE, set_priorities
from diskreplay.storage.layout import Array

if TYPE_CHECKING:
    from diskreplay.loading import Loader

MAX_VIEWS = 1 << 14
_POLL_SECONDS = 0.01


class View:
    """Says what one item is, and how items are drawn. It is cheap, live, and pickles by path.

    Views come from a buffer's `steps`, `transitions`, `sequences` and `episodes`, or from `mix`.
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
        query = self.query
        with query.locked():
            versions, items = query.follow()
            picks = query.pick(versions, items.select(_positions(position, len(items))))
        return as_item(query.read(picks, form=Form.ITEM)) if single else query.read(picks)

    def read(self, ids: Any) -> Batch:
        """The items with these ids, in the order given.

        Raises:
            KeyError: An id is gone, or is not an item of this view.
        """
        return self.query.read(self.query.present(as_integers(ids, "ids"), strict=True))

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
        return query.read(picks, 0.4 if beta is None else beta)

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
        """
        from diskreplay.loading import Loader

        return Loader(
            self,
            self.query,
            batch_size,
            steps=steps,
            shuffle=shuffle,
            drop_last=drop_last,
            device=device,
            num_workers=num_workers,
            seed=seed,
        )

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
        with self.query.locked():
            set_priorities(self.query.stores, ids, values)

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
