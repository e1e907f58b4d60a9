"""`Query`: the workings of a view, for the loader, the adapters and the copies to build on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diskreplay.errors import NotEnoughDataError
from diskreplay.fields.codec import Allocate, Form, allocate_plain
from diskreplay.generator import Generator
from diskreplay.reading.batch import Batch
from diskreplay.reading.fetcher import BY_LINKS, Fetcher
from diskreplay.reading.gather import END_ID, FIRST_ID
from diskreplay.reading.items import ItemSchema
from diskreplay.reading.offsets import Offsets
from diskreplay.reading.program import Program
from diskreplay.sampling import samplers
from diskreplay.sampling.samplers import BY_SIZE, ByPriority, Uniform
from diskreplay.sampling.selection import Selections
from diskreplay.storage.layout import SOURCE_SHIFT, Array
from diskreplay.storage.table import Version
from diskreplay.store import Locks, Store


@dataclass(frozen=True)
class Part:
    """One store of a view, and what the view asks of it."""

    store: Store
    offsets: Offsets


class Picks(NamedTuple):
    """Items that are chosen and located. Reading them takes no lock."""

    versions: list[Version]
    ids: Array
    found: Array = BY_LINKS
    chances: Array | None = None


class Query:
    """Chooses items under the stores' locks, and reads them outside. It pickles by path.

    Args:
        parts: One, unless `mixed`.
        shares: The weights of a mix.
        alpha: The exponent of the priorities. `None`: draws are uniform.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        shares: Array = BY_SIZE,
        mixed: bool = False,
        alpha: float | None = None,
    ) -> None:
        self.parts, self.shares, self.mixed, self.alpha = list(parts), shares, mixed, alpha
        self.stores = [part.store for part in parts]
        self.store = self.stores[0]
        """Its generator and its output type are the view's."""
        self.sampler = Uniform() if alpha is None else ByPriority(alpha)
        # In one order for all views, since their locks are taken in it.
        self._distinct = sorted(set(self.stores), key=id)
        self._item_schemas: list[ItemSchema | None] = [None] * len(parts)
        self._fetcher: Fetcher | None = None
        self._items: Selections | None = None
        self._complete = self._is_dense = False
        for store in self._distinct:
            store.reader.latest()
        self._compile()

    def __reduce__(self) -> tuple[Any, ...]:
        return Query, (self.parts, self.shares, self.mixed, self.alpha)

    def locked(self) -> Any:
        """A context that holds every store's lock, as `follow` and `pick` need."""
        return Locks([s.lock for s in self._distinct]) if self.mixed else self.store.lock

    def follow(self) -> tuple[list[Version], Selections]:
        """The stores as they are now, and their items, which hold while the locks do."""
        moments = {store: self.sampler.version(store) for store in self._distinct}
        versions = [moments[store] for store in self.stores]
        if not self._complete:
            self._compile()
        items = self._items
        if items is None:
            pairs = zip(self.stores, self._item_schemas, strict=True)
            parts = [
                self.sampler.selection(store, item.rule if item else None) for store, item in pairs
            ]
            items = self._items = Selections(parts)
        for selection, store, version in zip(items.parts, self.stores, versions, strict=True):
            selection.follow(store, version)
        return versions, items

    def _compile(self) -> None:
        """Done again whenever one more store gets its first row."""
        with self.locked():
            schemas = [
                known or (ItemSchema(schema, part.offsets) if schema.fixed else None)
                for known, part in zip(self._item_schemas, self.parts, strict=True)
                for schema in [part.store.schema()]
            ]
            if schemas != self._item_schemas:
                self._fetcher = fetcher = Fetcher(Program(schemas), self.store.paging)
                self._item_schemas, self._items, self._complete = schemas, None, all(schemas)
                is_whole = all(item and not item.rule for item in schemas) and self.alpha is None
                self._is_dense = is_whole and not fetcher.program.needs_index

    def __len__(self) -> int:
        if self._is_dense and not self.mixed:
            _, first, end = self.store.reader.latest()
            return end - first
        with self.locked():
            return len(self.follow()[1])

    def pick(self, versions: list[Version], ids: Array, chances: Array | None = None) -> Picks:
        """Locate items that `follow` has just shown to be there."""
        fetcher = self._fetcher
        if fetcher is None or not fetcher.program.needs_index:
            return Picks(versions, ids, BY_LINKS, chances)
        pairs = zip(self.stores, versions, strict=True)
        indexes = np.array([store.index.follow(version).address for store, version in pairs])
        places = fetcher.locate(versions, indexes, ids)
        return Picks(versions, ids, fetcher.find_rows(places, ids), chances)

    def present(self, ids: Array, *, strict: bool = False) -> Picks:
        """Those of the ids that are items. With `strict`, any other raises `KeyError`."""
        with self.locked():
            versions, items = self.follow()
            if np.count_nonzero(there := items.contains(ids)) < len(ids):
                if strict:
                    raise KeyError(f"id {ids[~there][0]} is gone, or is not an item of this view")
                ids = ids[there]
            return self.pick(versions, ids)

    def draw(self, generator: Generator, count: int, replace: bool = True) -> Picks:
        if not (self._is_dense and replace):
            with self.locked():
                versions, items = self.follow()
                drawn = self.sampler.draw(items, self.shares, generator, count, replace)
                return self.pick(versions, *drawn)
        # Every row is an item, and none needs the index, so there is nothing to lock.
        if self.mixed:
            assert self._fetcher is not None
            versions, ids = [s.reader.latest() for s in self.stores], np.zeros(count, np.int64)
            sources, counter = self._fetcher.joined(versions).sources, generator.take(2 * count + 1)
            if samplers.draw_ranges(
                counter, sources[:, FIRST_ID], sources[:, END_ID], self.shares, ids
            ):
                return Picks(versions, ids)
        else:
            version = _, first, end = self.store.reader.latest()
            if first < end:
                return Picks([version], generator.integers(first, end, count))
        raise NotEnoughDataError(samplers.NO_ITEMS)

    def read(
        self,
        picks: Picks,
        beta: float | None = None,
        form: Form = Form.BATCH,
        allocate: Allocate = allocate_plain,
        output: str | None = None,
    ) -> Batch:
        """The batch of these items, with importance weights if they have chances and a `beta`."""
        versions, ids, found, chances = picks
        fetcher, output = self._fetcher, output or self.store.output
        if fetcher is None:
            batch = Batch()
            batch.ids, batch.lengths = ids, {}
            return batch
        batch = fetcher.fetch(versions, ids, found, form, allocate, output)
        if self.mixed:
            batch.source = fetcher.output(output)(ids >> SOURCE_SHIFT)
        if chances is not None and beta is not None:
            weights = np.empty(len(ids), np.float32)
            samplers.importance_weights(chances, beta, weights)
            batch.weights = fetcher.output(output)(weights)
        return fetcher.nest(batch)

    def advise(self, picks: Picks) -> None:
        """Have the disk start on items that will be read soon."""
        if self._fetcher and len(picks.ids):
            self._fetcher.advise(picks.versions, picks.ids, picks.found)
