"""A view: the items of one store or of a mix, by position, by id, or at random."""

import operator
import time
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from diskreplay.errors import NotEnoughDataError
from diskreplay.fields.codec import Allocate, Form, allocate_plain
from diskreplay.fields.numbers import as_array, is_tensor
from diskreplay.storage.layout import Array
from diskreplay.storage.table import Version
from diskreplay.views import spec as specs
from diskreplay.views.batch import Batch
from diskreplay.views.draws import NOTHING, Population, draw_rows
from diskreplay.views.gather import SOURCE_SHIFT
from diskreplay.views.generator import Generator
from diskreplay.views.plan import Plan
from diskreplay.views.recipe import Recipe
from diskreplay.views.scene import Frame, Scene, output_for
from diskreplay.views.source import Source
from diskreplay.views.spec import Spec

if TYPE_CHECKING:
    from diskreplay.loading import Loader
    from diskreplay.views.prioritized import PrioritizedView

Part = tuple[Source, Spec]
MAX_BATCH = 1 << 31
_POLL_SECONDS = 0.01


def as_integers(values: Any, name: str) -> Array:
    """A flat, contiguous int64 array of ids or positions."""
    if not (type(values) is np.ndarray or is_tensor(values)) and isinstance(values, Iterator | Set):
        values = list(values)
    array = as_array(values, name)
    if array.size and (
        array.dtype.kind not in "iu" or (array.ndim and array.size not in array.shape)
    ):
        raise TypeError(f"{name} must be a flat array of integers, got {array.dtype} {array.shape}")
    if array.dtype.kind == "u":
        array = np.minimum(array, np.uint64(1 << 62))  # Not wrapped round to count from the end.
    return array.astype(np.int64).reshape(-1)


class View:
    """Says what one item is. It is cheap, live, and pickles by path, as a reader.

    Views come from a buffer's `steps`, `transitions`, `sequences` and `episodes`, or from `mix`.
    """

    def __init__(
        self, parts: Sequence[Part], shares: Array | None = None, mixed: bool = False
    ) -> None:
        self._parts, self._shares, self._mixed = list(parts), shares, mixed
        self._source = parts[0][0]
        self._readers = [source.reader for source, _ in parts]
        # In one order for all views, since their locks are taken in it.
        self._distinct = sorted({source for source, _ in parts}, key=id)
        self._recipes: list[Recipe | None] = [None] * len(parts)
        self._plan: Plan | None = None
        self._frame: Frame | None = None
        self._by_priority: PrioritizedView | None = None
        self._complete = self._is_dense = self._is_plain = False
        self._windows()

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self._parts, self._shares, self._mixed)

    def __repr__(self) -> str:
        views = [f"{spec.kind} of {str(source.reader.folder)!r}" for source, spec in self._parts]
        return f"<{type(self).__name__}: {', '.join(views)}>"

    def __len__(self) -> int:
        """The number of items."""
        if self._is_plain:
            _, first, end = self._readers[0].latest()
            return end - first
        with self._looking() as (_, population):
            return population.count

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
        with self._looking() as (windows, population):
            ids = population.select(_positions(position, population.count))
        if not single:
            return self._batch(windows, ids)
        batch = self._scene(windows).read(ids, Form.ITEM)
        extras = {
            "_discount": batch.discount,
            "_mask": batch.mask,
            "_lengths": batch.lengths or None,
        }
        return {**batch, **{key: value for key, value in extras.items() if value is not None}}

    def read(self, ids: Any) -> Batch:
        """The items with these ids, in the order given.

        Raises:
            KeyError: An id is gone, or is not an item of this view.
        """
        ids = as_integers(ids, "ids")
        with self._looking() as (windows, population):
            absent = ids[~population.contains(ids)]
        if len(absent):
            raise KeyError(f"id {absent[0]} is gone, or is not an item of this view")
        return self._batch(windows, ids)

    def sample(self, batch_size: int, *, replace: bool = True) -> Batch:
        """Items drawn uniformly. With `replace=False` they are distinct, and all if too few.

        Raises:
            NotEnoughDataError: The view has no item.
        """
        if type(batch_size) is not int or not 0 < batch_size <= MAX_BATCH:
            batch_size = specs.count(batch_size, "batch_size", 1, MAX_BATCH)
        return self._batch(*self._draw(self._source.generator, batch_size, replace))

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
            batch_size,
            steps=steps,
            shuffle=shuffle,
            drop_last=drop_last,
            device=device,
            num_workers=num_workers,
            seed=seed,
        )

    def prioritized(self, alpha: float = 0.6) -> "PrioritizedView":
        """The same items, drawn in proportion to `priority ** alpha`."""
        from diskreplay.views.prioritized import PrioritizedView

        # Kept, so that one made anew for each sample does not plan anew.
        if self._by_priority is None or self._by_priority._alpha != alpha:
            self._by_priority = PrioritizedView(self._parts, self._shares, self._mixed, alpha)
        return self._by_priority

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

    def _windows(self) -> list[Version]:
        windows = [reader.latest() for reader in self._readers]
        if len(self._distinct) < len(windows):  # Two views of one store must see one moment.
            moments = dict(zip(self._readers, windows, strict=True))
            windows = [moments[reader] for reader in self._readers]
        if not self._complete:
            self._make_plan()
        return windows

    def _make_plan(self) -> None:
        """Done again whenever one more store gets its first row."""
        schemas = [source.schema() for source, _ in self._parts]
        recipes = [
            known or (Recipe(schema, spec) if schema.fixed else None)
            for known, schema, (_, spec) in zip(self._recipes, schemas, self._parts, strict=True)
        ]
        if recipes != self._recipes:
            plan = Plan(recipes)
            self._output: Any = None
            self._plan, self._recipes, self._complete = plan, recipes, all(recipes)
            self._is_dense = all(recipe and not recipe.rule for recipe in recipes)
            self._is_plain = self._is_dense and not self._mixed

    @contextmanager
    def _looking(self) -> Iterator[tuple[list[Version], Population]]:
        """The windows and their items. Other threads share the indexes, hence the locks."""
        with self._locked(lambda source: source.lock):
            windows, items = self._windows(), []
            for (source, _), recipe, window in zip(
                self._parts, self._recipes, windows, strict=True
            ):
                items.append(source.items(recipe.rule if recipe else None))
                items[-1].follow(window)
            yield windows, Population(items)

    def _locked(self, lock: Callable[[Source], Any]) -> AbstractContextManager[Any]:
        if len(self._distinct) == 1:
            return lock(self._source)  # type: ignore[no-any-return]
        with ExitStack() as locks:
            for source in self._distinct:
                locks.enter_context(lock(source))
            return locks.pop_all()

    def _draw(
        self, generator: Generator, count: int, replace: bool = True
    ) -> tuple[list[Version], Array]:
        if self._is_plain and replace:
            window = _, first, end = self._readers[0].latest()
            if first == end:
                raise NotEnoughDataError(NOTHING)
            return [window], generator.integers(first, end, count)
        if self._is_dense and replace:  # Every row is an item, so there is no index to consult.
            windows = self._windows()
            sources = self._scene(windows, "numpy").frame.sources
            return windows, draw_rows(generator, sources, self._shares, count)
        with self._looking() as (windows, population):
            return windows, population.draw(generator, count, replace, self._shares)

    def _scene(self, windows: list[Version], output: str | None = None) -> Scene:
        frame, plan = self._frame, self._plan
        assert plan is not None
        if frame is None or frame.plan is not plan or not frame.shows(windows):
            frame = self._frame = Frame(plan, windows, frame)
        if output:
            return Scene(frame, windows, output_for(output, plan), self._source.pressure)
        if self._output is None:
            self._output = output_for(self._source.output, plan)
        return Scene(frame, windows, self._output, self._source.pressure)

    def _batch(
        self,
        windows: list[Version],
        ids: Array,
        allocate: Allocate = allocate_plain,
        output: str | None = None,
    ) -> Batch:
        if self._plan is None:
            batch = Batch()
            batch.ids, batch.lengths = ids, {}
            return batch
        scene = self._scene(windows, output)
        batch = scene.read(ids, Form.BATCH, allocate)
        if self._mixed:
            batch.source = scene.output(ids >> SOURCE_SHIFT)
        return batch

    # What loaders and tools use.

    def _ids(self) -> range | Array:
        """The ids of the items now, by position."""
        with self._looking() as (windows, population):
            if self._is_plain:
                return range(*windows[0][1:])
            return population.select(np.arange(population.count))

    def _load(
        self, ids: Array, allocate: Allocate = allocate_plain, output: str | None = None
    ) -> Batch:
        """Like `read`, but it leaves out the ids that are gone."""
        with self._looking() as (windows, population):
            ids = ids[population.contains(ids)]
        return self._batch(windows, ids, allocate, output)

    def _advise(self, ids: Array) -> None:
        """If batches are coming from the disk, have it start on these items."""
        if self._source.pressure.mode:
            with self._looking() as (windows, population):
                ids = ids[population.contains(ids)]
            if len(ids):
                self._scene(windows, "numpy").advise(ids)

    def _exact(self, ids: Array, form: Form = Form.ROWS) -> Batch:
        """Rows of a `steps` view as NumPy arrays and lists, with nothing padded or batched."""
        return self._scene(self._windows(), "numpy").read(as_integers(ids, "ids"), form)

    def _rows(self, id: int) -> Array:
        """The ids of the rows of one item, such as an episode."""
        ids = np.array([id], np.int64)
        with self._looking() as (windows, population):
            if not population.contains(ids)[0]:
                raise KeyError(f"id {id} is gone, or is not an item of this view")
        rows = self._scene(windows, "numpy").row_ids(ids)[0]
        return np.unique(rows[rows >= 0])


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
