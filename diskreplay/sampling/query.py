"""`Query`: the inner API of a view, for the loader, the adapters and the copies to build on."""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import cloudpickle
import numpy as np

from diskreplay._native import sumtree
from diskreplay._native.bitmap import Ids, Selections
from diskreplay._native.gather import DamagedRowError, allocate_plain, have_tables
from diskreplay._native.generator import Generator
from diskreplay.batch import Batch, new_batch
from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.errors import NotEnoughDataError, SchemaError
from diskreplay.fields.arguments import check_count
from diskreplay.fields.codec import Allocate, Form
from diskreplay.fields.meaning import shared_meaning
from diskreplay.sampling.episodes import user_labels
from diskreplay.sampling.filters import (
    NO_FILTERS,
    Filters,
    episode_tests,
    first_id,
    row_tests,
    sharing_functions,
)
from diskreplay.sampling.hindsight import Goals, Hindsight, Relabeler
from diskreplay.sampling.item_spec import ItemSpec, Rule
from diskreplay.sampling.items import ItemSchema
from diskreplay.sampling.labels import LabelColumn
from diskreplay.sampling.mixing import Member, Shares, groups_of
from diskreplay.sampling.pieces import Piece, bundle, joined, pad_alike
from diskreplay.sampling.read_plan import BY_LINKS, Labels, ReadPlan
from diskreplay.sampling.readable import Locks, ReadableStore
from diskreplay.sampling.samplers import BY_SIZE, sampler_for
from diskreplay.sampling.selection import Selection
from diskreplay.sampling.transforms import Functions, Transforms, identity_of
from diskreplay.storage.extents import ExtentTable, RowRange

POLL_SECONDS = 0.01
_LABEL_SECONDS = 10.0
_TOO_SHORT = ". A sequence stops at the other side, so short episodes may need partial=True"


@dataclass(frozen=True)
class Part:
    """One store of a view, and what the view asks of it."""

    store: ReadableStore
    spec: ItemSpec
    filters: Filters = NO_FILTERS
    hindsight: Hindsight | None = None
    transforms: Functions = ()
    early: int = 0
    """How many of the `transforms` a loader runs before the copy to the device."""
    mixes: tuple[Member, ...] = ()
    """Its place in each mix that holds it, from the outermost in."""


@dataclass(slots=True)
class SampledIds:
    """Items that are chosen and located. Reading them takes no lock."""

    plan: ReadPlan | None
    """The plan that they were located for. Another thread may make a new one meanwhile."""
    row_ranges: list[RowRange]
    ids: Array
    found: Array
    chances: Array | None = None
    goals: Sequence[tuple[Relabeler, Goals]] = ()
    labels: Labels = ()
    complete: bool | None = None
    """For a single episode: whether it is complete, if its end flags do not show that."""
    pieces: "Sequence[tuple[Array, SampledIds]]" = ()
    """For items of unlike stores, which have no one plan: each group's, after their positions."""


@dataclass(slots=True)
class _Group:
    """Stores whose items are alike, and so are read in one gather."""

    plan: ReadPlan
    relabelers: list[Relabeler]
    locates: bool

    def pick(
        self,
        row_ranges: list[RowRange],
        ids: Array,
        generator: Generator,
        chances: Array | None,
        indexes: Array,
        ahead: int = 0,
    ) -> SampledIds:
        if not self.locates:
            return SampledIds(self.plan, row_ranges, ids, BY_LINKS, chances)
        (places, found), goals = self.plan.locate(row_ranges, indexes, ids, ahead), []
        for relabeler in self.relabelers:
            goals.append((relabeler, relabeler.draw(row_ranges, indexes, ids, places, generator)))
        labels = self.plan.labels_of(row_ranges, ids, places) if self.plan.labels else ()
        return SampledIds(self.plan, row_ranges, ids, found, chances, goals, labels)


class Query:
    """Chooses items under the stores' locks, and reads them outside. It pickles by path.

    Args:
        parts: One, unless `mixed`.
        shares: The weights of a mix. Where mixes nest, `shares_for` gives those that hold now.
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
        self.sampler = sampler_for(alpha, (part.filters for part in parts))
        self._nested = None
        if len(shares) and any(len(part.mixes) > 1 for part in parts):
            self._nested = Shares([part.mixes for part in parts])
        self.transform = None
        """For the caller to apply to what `read` gives, which may be pieces that this joins."""
        if any(part.transforms for part in parts):
            views = [(p.transforms, p.early, p.mixes if mixed else ()) for p in parts]
            self.transform = Transforms(views)
        self.early: Callable[[Batch], Any] | None = None
        self.late: Callable[[Any], Any] | None = self.transform
        """`transform` in two halves, for a loader: before the copy to the device, and after."""
        if self.transform and any(part.early for part in parts):
            self.early, self.late = self.transform.early, self.transform.late
        self._distinct = list(dict.fromkeys(self.stores))
        # In one order for all views, since their locks are taken in it.
        self._lock_order = sorted(self._distinct, key=id)
        places = {store: place for place, store in enumerate(self._distinct)}
        self._places = [places[store] for store in self.stores]
        self._indexes = np.array([store.index.address for store in self.stores])
        self.plan: ReadPlan | None = None
        """`None` until a store has fields. In a mix of unlike stores, it is the first group's."""
        self.locates = False
        """Whether `pick` needs the episode index."""
        self._groups: list[_Group] = []
        self._labels: list[LabelColumn] = []
        self._group_of = np.zeros(len(parts), np.int64)
        self._items: Selections | None = None
        self._sharing = sharing_functions([part.filters for part in parts]) if mixed else []
        self._ends: list[int] = []
        """How far the `_sharing` stores had got at the last `refresh`."""
        # What the plan and the check of a mix's meaning are up to date with. The references are
        # weak so that an idle view keeps no evicted chunk mapped.
        self._tables: list[weakref.ref[ExtentTable]] = []
        self._schema_versions: object = None
        self._checked: object = None
        self._item_schemas: list[ItemSchema | None] = [None] * len(parts)
        self._follow_schemas([store.latest() for store in self.stores])
        if self._labels and not self._has_other_writer():
            self.await_labels()  # It raises at once.

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickle cannot carry a lambda to a worker.
        asked = cloudpickle.dumps([replace(part, store=None) for part in self.parts])  # type: ignore[arg-type]
        return _unpickled, (self.stores, asked, self.shares, self.mixed, self.alpha)

    def changed(self, change: Callable[[Part], Part]) -> "Query":
        return Query([change(part) for part in self.parts], self.shares, self.mixed, self.alpha)

    def narrowed(self, episodes: Any, rows: Any, newest: int | None, since: int | None) -> "Query":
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
        if since is not None:
            since = first_id(self.stores, since)
            filters = [replace(own, since=max(own.since, since)) for own in filters]
        parts = [replace(part, filters=own) for part, own in zip(self.parts, filters, strict=True)]
        return Query(parts, self.shares, self.mixed, self.alpha)

    def check_split(self) -> None:
        """Raise if the view is empty only because `split` left this side none of the items."""
        if all(part.filters == part.filters.unsplit() for part in self.parts):
            return
        whole = self.changed(lambda part: replace(part, filters=part.filters.unsplit()))
        if not len(self) and (count := len(whole)):
            hint = _TOO_SHORT if self.parts[0].spec.cross_episodes else ""
            raise NotEnoughDataError(
                f"this side of the split has none of the view's {count} items. They are of too few "
                f"whole episodes: use split(by='row'), another seed or another fraction{hint}"
            ) from None

    def uuids(self) -> list[str]:
        """What tells the view's stores from any others. A pushed copy has the same."""
        return [store.uuid for store in self.stores]

    def places_in(self, saved: Sequence[str]) -> list[int | None]:
        """For each part, its place among the `uuids` of a saved state, if it was there.

        Views of one store are matched in their order.
        """
        places: dict[str, list[int]] = {}
        for place, uuid in reversed(list(enumerate(saved))):
            places.setdefault(uuid, []).append(place)
        return [own.pop() if (own := places.get(uuid)) else None for uuid in self.uuids()]

    def without_late(self) -> "Query":
        """For a loader's workers: the late functions, which may not pickle, have stand-ins."""
        # One for each function, since views that have the same functions are mapped together.
        stand_ins: dict[object, Any] = defaultdict(lambda: partial(Batch.copy))

        def without(part: Part) -> Part:
            late = (stand_ins[identity_of(function)] for function in part.transforms[part.early :])
            return replace(part, transforms=(*part.transforms[: part.early], *late))

        return self.changed(without) if self.transform else self

    def locked(self) -> Any:
        """A context that holds every store's lock, as `refresh` and `pick` need."""
        return Locks([s.lock for s in self._lock_order]) if self.mixed else self.store.lock

    def refresh(self) -> tuple[list[RowRange], Selections]:
        """The stores as they are now, and their items, which hold while the locks do."""
        row_ranges = []
        for store in self._distinct:  # Before Python 3.12, a comprehension would be slower.
            row_ranges.append(store.latest() if self.alpha is None else store.priorities.refresh())
        if len(row_ranges) < len(self.stores):  # Two views of one store must see one moment.
            row_ranges = [row_ranges[place] for place in self._places]
        if self._items is None or not have_tables(row_ranges, self._tables):
            self._follow_schemas(row_ranges)
            self._tables = [weakref.ref(row_range.table) for row_range in row_ranges]
            if self._items is None:
                self._items = self._select(row_ranges)
        if self._sharing and (ends := [row_ranges[at].end for at in self._sharing]) != self._ends:
            for source in self._sharing:
                self._items.parts[source].judge_oldest(self.stores[source], row_ranges[source])
            self._ends = ends
        self._items.refresh(self.stores, row_ranges)
        return row_ranges, self._items

    def _select(self, row_ranges: Sequence[RowRange]) -> Selections:
        parts = [
            self.sampler.selection(part.store, row_range, item.rule if item else None, part.filters)
            for part, row_range, item in zip(
                self.parts, row_ranges, self._item_schemas, strict=True
            )
        ]
        for part, selection in zip(self.parts, parts, strict=True):
            if self.mixed and (part.filters.tables or part.filters.weights):
                cast(Selection, selection).peers.update(self._distinct)
        # For a mix of one view, this only settles which items a seed draws.
        return Selections(parts, self.mixed and not self.locates and type(parts[0]) is Ids)

    def rule(self, source: int) -> Rule:
        """Which of a store's rows can be items, as of the last `refresh`."""
        item = self._item_schemas[source]
        return (item and item.rule) or Rule()

    def _follow_schemas(self, row_ranges: Sequence[RowRange]) -> None:
        """Plan anew if a store's fields have changed, and check that a mix's mean the same."""
        schema_versions = [row_range.table.schema_version for row_range in row_ranges]
        if schema_versions != self._schema_versions or not all(self._item_schemas):
            self._make_plan(row_ranges, schema_versions)
        if self.mixed:
            attrs = [row_range.attrs for row_range in row_ranges]
            if (attrs, self.plan) != self._checked:  # A rate or names may be set at any time.
                meanings = [
                    (part.store.folder, own, item.outputs)
                    for part, own, item in zip(self.parts, attrs, self._item_schemas, strict=True)
                    if item and not part.transforms
                ]
                way_out = "give a view a map that makes them alike, or correct attrs"
                shared_meaning(meanings, way_out)
            self._checked = attrs, self.plan  # Also if equal: the same objects compare at once.

    def _make_plan(self, row_ranges: Sequence[RowRange], schema_versions: object) -> None:
        items = []
        for item, part, row_range in zip(self._item_schemas, self.parts, row_ranges, strict=True):
            schema = part.store.schema_of(row_range.table)
            if schema.fixed and not (item and item.schema is schema):
                item = ItemSchema(schema, part.spec, user_labels(row_range.table.log))
            items.append(item)
        is_same = items == self._item_schemas and schema_versions == self._schema_versions
        if is_same or not any(items):
            return
        maps = [[member.maps for member in part.mixes] or [0] for part in self.parts]
        with_own = {source for source, counts in enumerate(maps) if counts[-1]}
        try:
            numbers = groups_of(items, [counts[0] > 0 for counts in maps], with_own)
        except SchemaError as error:
            raise SchemaError(f"{error}. A map on each view can also make them alike") from None
        groups = [
            self._group(
                [item if n == own else None for item, n in zip(items, numbers, strict=True)]
            )
            for own in range(numbers.max() + 1)
        ]
        self.plan, self._groups, self._group_of, self._items = groups[0].plan, groups, numbers, None
        self.locates = any(group.locates for group in groups)
        self._labels = [label for group in groups for label in group.plan.labels.values()]
        self._item_schemas, self._schema_versions = items, schema_versions
        if self.transform:
            self.transform.forget_forms()

    def _group(self, items: Sequence[ItemSchema | None]) -> _Group:
        """`items` has `None` for the stores that are not of it."""
        sides = [part.filters.sides for part in self.parts]
        plan, relabelers = ReadPlan(items, self.store.cold_reads, sides), []
        for hindsight in dict.fromkeys(part.hindsight for part in self.parts):
            pairs = zip(self.parts, items, strict=True)
            own = [item if part.hindsight is hindsight else None for part, item in pairs]
            if hindsight and any(own):
                relabelers.append(Relabeler(hindsight, own, self.store.cold_reads))
        return _Group(plan, relabelers, plan.needs_index or bool(relabelers))

    def _has_other_writer(self) -> bool:
        return any(not store.writable and store.has_writer() for store in self._distinct)

    def await_labels(self, deadline: float | None = None) -> None:
        """Give an actor, which can label an episode only after adding to it, the time to do so.

        Raises:
            SchemaError: No episode got a label that `keys` names, so it may be a misspelt field.
        """
        deadline = deadline or time.monotonic() + _LABEL_SECONDS
        for label in self._labels:
            while not label.edits(row_ranges := [store.latest() for store in self.stores]):
                if time.monotonic() >= deadline or not self._has_other_writer():
                    raise label.absence(row_ranges)
                time.sleep(POLL_SECONDS)

    def shares_for(self, totals: Array) -> Array:
        """Each store's share of a sample, given how much each has to draw from."""
        return self._nested.of(totals) if self._nested else self.shares

    def __len__(self) -> int:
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
        """Locate items that `refresh` has just shown to be there. `generator` draws their goals.

        `indexes` has the addresses of episode indexes to use in place of the stores' own.
        """
        if not self.locates and len(self._groups) < 2:
            return SampledIds(self.plan, row_ranges, ids, BY_LINKS, chances)
        if indexes is None:
            indexes = self._indexes
            if self.locates:
                for source, store in enumerate(self.stores):
                    store.index.refresh(row_ranges[source])
        groups, generator = self._groups, generator or self.store.generator
        if len(groups) == 1 or not len(ids):
            return groups[0].pick(row_ranges, ids, generator, chances, indexes)
        numbers = self._group_of[ids >> SOURCE_SHIFT]
        drawn: list[tuple[_Group, Array]]
        drawn = [(groups[n], np.flatnonzero(numbers == n)) for n in np.unique(numbers).tolist()]
        if len(drawn) == 1:
            return drawn[0][0].pick(row_ranges, ids, generator, chances, indexes)
        ahead = max(group.plan.longest(row_ranges, indexes, ids[own]) for group, own in drawn)
        pieces = [
            (own, group.pick(row_ranges, ids[own], generator, None, indexes, ahead))
            for group, own in drawn
        ]
        return SampledIds(None, row_ranges, ids, BY_LINKS, chances, pieces=pieces)

    def present(
        self, ids: Array, generator: Generator | None = None, *, strict: bool = False
    ) -> SampledIds:
        """Those of the ids that are items. With `strict`, any other raises `KeyError`."""
        with self.locked():
            row_ranges, items = self.refresh()
            kept = items.keep(ids)
            if strict and len(kept) < len(ids):
                gone = ids[~items.contains(ids)][0]
                raise KeyError(f"id {gone} is gone, or is not an item of this view")
            return self.pick(row_ranges, kept, generator)

    def draw(self, generator: Generator, count: int, replace: bool = True) -> SampledIds:
        """Items at random, by the view's sampler."""
        with self.locked():
            row_ranges, items = self.refresh()
            shares = self._nested.of(self.sampler.totals(items)) if self._nested else self.shares
            try:
                ids, chances = self.sampler.draw(items, shares, generator, count, replace)
            except NotEnoughDataError:
                self.check_split()
                raise
            return self.pick(row_ranges, ids, generator, chances)

    def read(
        self,
        picks: SampledIds,
        beta: float | None = None,
        form: Form = Form.BATCH,
        allocate: Allocate = allocate_plain,
        output: str | None = None,
    ) -> Batch:
        """The batch of these items, with importance weights if they have chances and a `beta`."""
        ids, chances, output = picks.ids, picks.chances, output or self.store.output
        weights = None
        if chances is not None and beta is not None:
            weights = sumtree.importance_weights(chances, beta)
        # Only a piece tells the functions which stores a batch of one group, or no items, is from.
        is_piece = self.transform and self.mixed and (len(self._groups) > 1 or not len(ids))
        if not (picks.pieces or (is_piece and picks.plan)):
            return self._read(picks, weights, form, allocate, output)
        pieces, items = [], []
        for places, own in picks.pieces or [(np.arange(len(ids)), picks)]:
            batch = self._read(
                own, None if weights is None else weights[places], form, allocate, output
            )
            assert own.plan
            first, item = next((at, item) for at, item in enumerate(own.plan.items) if item)
            view = int(own.ids[0] >> SOURCE_SHIFT) if len(ids) else first
            pieces.append(Piece.of(batch, places, view, group=first))
            items.append(item)
        pad_alike([piece.value for piece in pieces], items)
        if not self.transform:
            return cast(Batch, joined(pieces).value)
        return bundle([(None, piece) for piece in pieces], ids)

    def _read(
        self, picks: SampledIds, weights: Array | None, form: Form, allocate: Allocate, output: str
    ) -> Batch:
        plan, ids = picks.plan, picks.ids
        if plan is None:
            batch = new_batch({})
            batch.ids, batch.lengths = ids, {}
            return batch
        revise = partial(_relabel, picks) if picks.goals else None
        batch = plan.read(
            picks.row_ranges, ids, picks.found, form, allocate, output, revise, picks.labels
        )
        if self.mixed:
            batch.source = plan.output(output)(ids >> SOURCE_SHIFT)
        if weights is not None:
            batch.weights = plan.output(output)(weights)
        return batch if plan.is_flat else plan.nest(batch)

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
        for _, own in picks.pieces:
            self.advise(own)
        if picks.plan and len(picks.ids):
            with suppress(DamagedRowError):  # Reading them will report it.
                picks.plan.gatherer.advise(picks.row_ranges, picks.ids, picks.found)


def _relabel(picks: SampledIds, values: dict[str, Any]) -> None:
    for relabeler, goals in picks.goals:
        relabeler.relabel(values, picks.row_ranges, goals)


def _unpickled(stores: list[ReadableStore], asked: bytes, *arguments: Any) -> Query:
    pairs = zip(stores, cloudpickle.loads(asked), strict=True)
    return Query([replace(part, store=store) for store, part in pairs], *arguments)
