"""`Query`: the inner API of a view, for the loader, the adapters and the copies to build on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from diskreplay._native import bitmap, sumtree
from diskreplay._native.gather import END_ID, FIRST_ID
from diskreplay._native.generator import Generator
from diskreplay.batch import Batch, new_batch
from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.errors import NotEnoughDataError
from diskreplay.fields.arguments import check_count
from diskreplay.fields.codec import Allocate, Form, allocate_plain
from diskreplay.fields.meaning import shared_meaning
from diskreplay.sampling.fetcher import BY_LINKS, Fetcher
from diskreplay.sampling.filters import NO_FILTERS, Filters, episode_tests, row_tests
from diskreplay.sampling.hindsight import Goals, Hindsight, Relabeler
from diskreplay.sampling.item_spec import ItemSpec
from diskreplay.sampling.items import ItemSchema
from diskreplay.sampling.read_plan import ReadPlan
from diskreplay.sampling.readable import Locks, ReadableStore
from diskreplay.sampling.samplers import BY_SIZE, ByPriority, Uniform
from diskreplay.sampling.selection import Selections
from diskreplay.sampling.transforms import Functions, Transforms
from diskreplay.storage.extents import RowRange


@dataclass(frozen=True)
class Part:
    """One store of a view, and what the view asks of it."""

    store: ReadableStore
    offsets: ItemSpec
    filters: Filters = NO_FILTERS
    hindsight: Hindsight | None = None
    transforms: Functions = ()


@dataclass(slots=True)
class SampledIds:
    """Items that are chosen and located. Reading them takes no lock."""

    fetcher: Fetcher | None
    """The one that they were located for. Another thread may compile a new one meanwhile."""
    row_ranges: list[RowRange]
    ids: Array
    found: Array
    chances: Array | None = None
    goals: Sequence[tuple[Relabeler, Goals]] = ()
    complete: bool | None = None
    """For a single episode: whether it is, if its end flags do not show that."""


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
        functions = [part.transforms for part in parts]
        self.transform = Transforms(functions) if any(functions) else None
        """For the caller to apply to what `read` gives, once that is on its device."""
        self._distinct = list(dict.fromkeys(self.stores))
        # In one order for all views, since their locks are taken in it.
        self._lock_order = sorted(self._distinct, key=id)
        places = {store: place for place, store in enumerate(self._distinct)}
        self._places = [places[store] for store in self.stores]
        self._indexes = np.array([store.index.address for store in self.stores])
        self._followed: object = None
        self._attrs: list[dict[str, Any]] = []
        self._schema_versions: list[object] = [None] * len(parts)
        self._item_schemas: list[ItemSchema | None] = [None] * len(parts)
        self._fetcher: Fetcher | None = None
        self._items: Selections | None = None
        self._relabelers: list[Relabeler] = []
        self._complete = self._is_dense = False
        self.locates = False
        """Whether `pick` needs the episode index."""
        for store in self._distinct:
            store.latest()
        self._compile()

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickle cannot carry a lambda to a worker.
        asked = cloudpickle.dumps([replace(part, store=None) for part in self.parts])  # type: ignore[arg-type]
        return _unpickled, (self.stores, asked, self.shares, self.mixed, self.alpha)

    def changed(self, change: Callable[[Part], Part]) -> "Query":
        return Query([change(part) for part in self.parts], self.shares, self.mixed, self.alpha)

    def narrowed(self, episodes: Any, rows: Any, newest: int | None) -> "Query":
        """As `View.where`."""
        filters = [part.filters for part in self.parts]
        if episodes is not None:
            with self.locked():
                tests = episode_tests(self.stores, episodes)
            filters = [own.with_episodes(test) for own, test in zip(filters, tests, strict=True)]
        if rows is not None:
            pairs = zip(filters, row_tests(len(filters), rows), strict=True)
            filters = [replace(own, rows=(*own.rows, test)) for own, test in pairs]
        if newest is not None:
            filters = [
                own.with_newest(check_count(newest, "newest", 0, MAX_IDS)) for own in filters
            ]
        parts = [replace(part, filters=own) for part, own in zip(self.parts, filters, strict=True)]
        return Query(parts, self.shares, self.mixed, self.alpha)

    def check_split(self) -> None:
        """Raise if the view is empty only because `split` left this side none of the items."""
        if all(part.filters == part.filters.unsplit() for part in self.parts):
            return
        whole = self.changed(lambda part: replace(part, filters=part.filters.unsplit()))
        if not len(self) and (count := len(whole)):
            raise NotEnoughDataError(
                f"this side of the split has none of the view's {count} items. They are of too few "
                "whole episodes: use split(by='row'), another seed or another fraction"
            ) from None

    def uuids(self) -> list[str]:
        """What tells the view's stores from any others. A pushed copy has the same."""
        return [store.uuid for store in self.stores]

    def locked(self) -> Any:
        """A context that holds every store's lock, as `follow` and `pick` need."""
        return Locks([s.lock for s in self._lock_order]) if self.mixed else self.store.lock

    def refresh(self) -> tuple[list[RowRange], Selections]:
        """The stores as they are now, and their items, which hold while the locks do."""
        row_ranges, moment = self.sampler.row_ranges(self._distinct)
        if len(row_ranges) < len(self.stores):  # Two views of one store must see one moment.
            row_ranges = [row_ranges[place] for place in self._places]
        if not self._complete:
            self._compile()
        if self.mixed:
            self._follow_attrs(row_ranges)
        items = self._items
        if items is not None and moment == self._followed:
            return row_ranges, items
        self._followed = None
        if self._is_stale(row_ranges):
            self._compile()
        if (items := self._items) is None:
            parts = [
                self.sampler.selection(part.store, item.rule if item else None, part.filters)
                for part, item in zip(self.parts, self._item_schemas, strict=True)
            ]
            items = self._items = Selections(parts)
        for selection, store, row_range in zip(items.parts, self.stores, row_ranges, strict=True):
            selection.refresh(store, row_range)
        self._followed = moment
        return row_ranges, items

    def _is_stale(self, row_ranges: Sequence[RowRange]) -> bool:
        return [row_range.table.schema_version for row_range in row_ranges] != self._schema_versions

    def _compile(self) -> None:
        """Done again whenever a store gets its first row, or its table's edition changes."""
        with self.locked():
            tables, schemas = [store.reader.current.table for store in self.stores], []
            for known, part, table in zip(self._item_schemas, self.parts, tables, strict=True):
                schema = part.store.schema_of(table)
                if schema.fixed and not (known and known.schema is schema):
                    known = ItemSchema(schema, part.offsets)
                schemas.append(known)
            schema_versions: list[object] = [table.schema_version for table in tables]
            if not any(schemas) or (schemas, schema_versions) == (
                self._item_schemas,
                self._schema_versions,
            ):
                return
            if self.mixed:
                self._check_meaning([table.metadata.attrs for table in tables], schemas)
            fetcher, self._relabelers = Fetcher(ReadPlan(schemas), self.store.cold_reads), []
            for hindsight in dict.fromkeys(part.hindsight for part in self.parts):
                pairs = zip(self.parts, schemas, strict=True)
                own = [item if part.hindsight is hindsight else None for part, item in pairs]
                if hindsight and any(own):
                    self._relabelers.append(Relabeler(hindsight, own, self.store.cold_reads))
            self._fetcher, self._item_schemas, self._items = fetcher, schemas, None
            self.locates = fetcher.program.needs_index or bool(self._relabelers)
            is_whole = all(item and not item.rule for item in schemas) and self.alpha is None
            is_whole &= all(part.filters == NO_FILTERS for part in self.parts)
            is_whole &= not any(table.has_drops for table in tables)
            self._is_dense, self._complete = is_whole and not self.locates, all(schemas)
            self._schema_versions = schema_versions  # Last, since `_unlocked` reads it first.

    def _follow_attrs(self, row_ranges: Sequence[RowRange]) -> None:
        """A mix's stores may be given a rate or names after it was made."""
        if (attrs := [row_range.table.metadata.attrs for row_range in row_ranges]) != self._attrs:
            self._check_meaning(attrs, self._item_schemas)
        self._attrs = attrs  # Also if equal, since the same objects compare at once.

    def _check_meaning(
        self, attrs: list[dict[str, Any]], schemas: Sequence[ItemSchema | None]
    ) -> None:
        meanings = [
            (part.store.folder, own, item.outputs)
            for part, own, item in zip(self.parts, attrs, schemas, strict=True)
            if item and not part.transforms
        ]
        shared_meaning(meanings, "give a view a map that makes them alike, or correct attrs")

    @property
    def program(self) -> ReadPlan | None:
        """`None` until a store has fields."""
        return self._fetcher.program if self._fetcher else None

    def _unlocked(self) -> list[RowRange] | None:
        """The stores as they are now, if no lock is needed: every row is an item, with no index."""
        schema_versions, row_ranges = (
            self._schema_versions,
            [],
        )  # Before `_is_dense`, which `_compile` sets first.
        if not self._is_dense:
            return None
        for store in self.stores:
            row_ranges.append(row_range := store.latest())
            if row_range.table.schema_version != schema_versions[len(row_ranges) - 1]:
                return None
        return row_ranges

    def __len__(self) -> int:
        if not self.mixed and (row_ranges := self._unlocked()):
            return row_ranges[0].end - row_ranges[0].first
        with self.locked():
            return len(self.refresh()[1])

    def pick(
        self,
        row_ranges: list[RowRange],
        ids: Array,
        generator: Generator | None = None,
        chances: Array | None = None,
        indexes: Array | None = None,
    ) -> SampledIds:
        """Locate items that `follow` has just shown to be there. `generator` draws their goals.

        `indexes` has the addresses of indexes of these versions, to use in place of the stores'.
        """
        fetcher = self._fetcher
        if fetcher is None or not self.locates:
            return SampledIds(fetcher, row_ranges, ids, BY_LINKS, chances)
        if indexes is None:
            indexes = self._indexes
            for store, row_range in zip(self.stores, row_ranges, strict=True):
                store.index.refresh(row_range)
        places, goals = fetcher.locate(row_ranges, indexes, ids), []
        for relabeler in self._relabelers:
            items, rows = relabeler.draw(places, ids, generator or self.store.generator)
            found = BY_LINKS
            if (reader := relabeler.fetcher).program.needs_index:
                found = reader.find_rows(reader.locate(row_ranges, indexes, rows), rows)
            goals.append((relabeler, Goals(items, rows, found)))
        found = fetcher.find_rows(places, ids) if fetcher.program.needs_index else BY_LINKS
        return SampledIds(fetcher, row_ranges, ids, found, chances, goals)

    def present(
        self, ids: Array, generator: Generator | None = None, *, strict: bool = False
    ) -> SampledIds:
        """Those of the ids that are items. With `strict`, any other raises `KeyError`."""
        row_ranges = None if self.mixed else self._unlocked()
        if row_ranges and bitmap.all_within(ids, row_ranges[0].first, row_ranges[0].end):
            return SampledIds(self._fetcher, row_ranges, ids, BY_LINKS)
        with self.locked():
            row_ranges, items = self.refresh()
            if np.count_nonzero(there := items.contains(ids)) < len(ids):
                if strict:
                    raise KeyError(f"id {ids[~there][0]} is gone, or is not an item of this view")
                ids = ids[there]
            return self.pick(row_ranges, ids, generator)

    def draw(self, generator: Generator, count: int, replace: bool = True) -> SampledIds:
        """Items at random, by the view's sampler."""
        row_ranges = self._unlocked() if replace else None
        if row_ranges and not self.mixed:
            first, end = row_ranges[0].first, row_ranges[0].end
            if first < end:
                ids = generator.integers(first, end, count)
                return SampledIds(self._fetcher, row_ranges, ids, BY_LINKS)
        elif row_ranges and (fetcher := self._fetcher):
            self._follow_attrs(row_ranges)
            sources = fetcher.joined(row_ranges).sources
            starts, stops = sources[:, FIRST_ID], sources[:, END_ID]
            if (ids := generator.from_ranges(starts, stops, self.shares, count)) is not None:
                return SampledIds(fetcher, row_ranges, ids, BY_LINKS)
        with self.locked():
            row_ranges, items = self.refresh()
            try:
                drawn = self.sampler.draw(items, self.shares, generator, count, replace)
            except NotEnoughDataError:
                self.check_split()
                raise
            return self.pick(row_ranges, drawn[0], generator, drawn[1])

    def sample(self, count: int, beta: float, replace: bool) -> Batch:
        """`draw`, then `read`. The commonest case skips both, which cost a tenth of its time."""
        store, schema_version = self.store, self._schema_versions[0]  # As in `_unlocked`.
        if self._is_dense and replace and not self.mixed:
            table, first, end = row_range = store.latest()
            if (
                first < end
                and table.schema_version == schema_version
                and (fetcher := self._fetcher)
            ):
                ids = store.generator.integers(first, end, count)
                batch = fetcher.fetch([row_range], ids, output=store.output)
                return batch if fetcher.program.is_flat else fetcher.nest(batch)
        return self.read(self.draw(store.generator, count, replace), beta)

    def read(
        self,
        picks: SampledIds,
        beta: float | None = None,
        form: Form = Form.BATCH,
        allocate: Allocate = allocate_plain,
        output: str | None = None,
    ) -> Batch:
        """The batch of these items, with importance weights if they have chances and a `beta`."""
        fetcher, ids, chances = picks.fetcher, picks.ids, picks.chances
        output = output or self.store.output
        if fetcher is None:
            batch = new_batch({})
            batch.ids, batch.lengths = ids, {}
            return batch
        revise = partial(_relabel, picks) if picks.goals else None
        batch = fetcher.fetch(picks.row_ranges, ids, picks.found, form, allocate, output, revise)
        if self.mixed:
            batch.source = fetcher.output(output)(ids >> SOURCE_SHIFT)
        if chances is not None and beta is not None:
            batch.weights = fetcher.output(output)(sumtree.importance_weights(chances, beta))
        return batch if fetcher.program.is_flat else fetcher.nest(batch)

    def set_priorities(self, ids: Array, values: Array) -> None:
        """Change the priorities and their sum trees, in one call that cannot be interrupted."""
        with self.locked():
            trees, locks = [], []
            for store in self._distinct:
                store.priorities.refresh()
            for store in self.stores:
                trees.append(store.priorities.trees())
                if store.priorities.writing:  # Its commits copy them.
                    locks.append(store.priorities.lock)
            with locks[0] if len(locks) == 1 else Locks(locks):
                sumtree.update(trees, ids, values)

    def advise(self, picks: SampledIds) -> None:
        """Have the disk start on items that will be read soon."""
        if picks.fetcher and len(picks.ids):
            picks.fetcher.advise(picks.row_ranges, picks.ids, picks.found)


def _relabel(picks: SampledIds, values: dict[str, Any]) -> None:
    for relabeler, goals in picks.goals:
        relabeler.relabel(values, picks.row_ranges, goals)


def _unpickled(stores: list[ReadableStore], asked: bytes, *arguments: Any) -> Query:
    pairs = zip(stores, cloudpickle.loads(asked), strict=True)
    return Query([replace(part, store=store) for store, part in pairs], *arguments)
