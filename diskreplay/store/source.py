"""`Source`: a view's rows at one moment, as copies and exports take them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from diskreplay._native import lookup
from diskreplay._native.bitmap import Selections
from diskreplay._native.lookup import ENDINGS, EPISODE_AT, INTERRUPTED, NO_START, OPEN, STEP
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Form
from diskreplay.fields.meaning import dimension_names, imported_metadata
from diskreplay.fields.roles import FLAGS, Endings, Roles
from diskreplay.fields.schema import Schema
from diskreplay.sampling.columns import origins, origins_at
from diskreplay.sampling.episodes import endings_of, episode_keys, rows_of, user_labels
from diskreplay.sampling.filters import among
from diskreplay.sampling.query import Query
from diskreplay.storage.layout import ENDED, TERMINATED
from diskreplay.storage.log import ORIGIN
from diskreplay.store.rewriting import Rewriter
from diskreplay.store.snapshot import Snapshot

_NO_IDS = np.zeros(0, np.int64)


class Piece(NamedTuple):
    """Some rows by flat name, and whether each is the first or the last of its episode."""

    rows: dict[str, Any]
    streams: Array
    firsts: Array
    lasts: Array
    partial: Array
    """Whether it is a first row with rows missing before it, or a last with rows missing after."""
    labels: dict[str, tuple[Array, Array]]
    """For each label: where the first rows of the episodes that have it are, and its values.

    Rows in the form `STORED` are for another store, and have `ORIGIN` among their labels.
    """
    ends: Array | None
    """Each row's header flags for its ending, unless a `map` has left no end flag."""


class Episodes(NamedTuple):
    """By first row. Where rows of one are left out, or a map ends it, each part is an episode."""

    addresses: Array
    steps: Array
    lengths: Array
    endings: Array
    """As in `episode_table`. A part that stops short of its episode's end is interrupted."""
    has_start: Array
    has_end: Array

    @property
    def complete(self) -> Array:
        return np.asarray(self.has_start & self.has_end)


class _Survey(NamedTuple):
    """What only a pass over all the rows can tell of a `map`, or of other roles."""

    ended: Array
    """The ids of the rows whose end flags are set, in order."""
    terminated: Array
    """Those of them that terminate."""
    unchanged: dict[str, str]
    """The stored names of the fields that are left as they were, of those that `attrs` describe."""


class Source:
    """The selected rows of one store, with the fields that its view's `keys` and `map` leave."""

    def __init__(
        self,
        snapshot: Snapshot,
        items: Selections,
        query: Query,
        source: int,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        self.snapshot, self.folder, self.rows = snapshot, snapshot.folder, len(items)
        self._items, self._roles = items, roles
        self._query, self._source, self._part = query, source, query.parts[source]

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self.episodes.lengths)

    def with_roles(self, roles: Mapping[str, str]) -> "Source":
        """The same rows for a store that has these roles, and so may see more end flags."""
        return Source(self.snapshot, self._items, self._query, self._source, roles)

    @cached_property
    def _rewriter(self) -> Rewriter | None:
        if not self.rows or (self._part.spec.keys is None and not self._part.transforms):
            return None
        first = self._items.select(np.zeros(1, np.int64))
        return Rewriter(self.snapshot, self._query, self._source, first)

    @property
    def schema(self) -> Schema:
        return self._rewriter.schema if self._rewriter else self.snapshot.schema

    @cached_property
    def attrs(self) -> dict[str, Any]:
        """The store's, less the names of dimensions and the spaces that the view makes untrue."""
        attrs = dict(self.snapshot.attrs)
        for key, names in self._spaces.items():
            if any(self._survey.unchanged.get(name) != name for name in names):
                attrs[key] = None
        if self._rewriter and isinstance(names := attrs.pop("names", None), Mapping):
            if self._part.transforms:
                unchanged = self._survey.unchanged.items()
                kept = {name: names[stored] for name, stored in unchanged if stored in names}
            else:
                kept = dimension_names(self.snapshot.attrs, self.schema.codecs)
            attrs |= {"names": kept} if kept else {}
        return attrs

    @cached_property
    def _spaces(self) -> dict[str, list[str]]:
        """The env's spaces in `attrs`, each with its arrays, if a `map` may change those."""
        stored = self.snapshot.schema
        known = {**self.snapshot.attrs, **imported_metadata(self.snapshot.attrs)}
        return {
            key: [n for n in stored.roles[role] if isinstance(stored.codecs[n], FixedArray)]
            for role, key in (("obs", "observation_space"), ("action", "action_space"))
            if self._part.transforms and known.get(key)
        }

    @cached_property
    def _flags(self) -> Endings | None:
        """The end flags, if they may end episodes where the store does not."""
        endings, codecs = self.schema.endings, self.schema.codecs
        if self._roles is not None:
            endings = Endings(Roles(self._roles, list(codecs)), codecs)
        kept, stored = endings.codecs.keys(), self.snapshot.schema
        # Fewer flags end no episode sooner, unless some agents' are gone. And without its
        # `truncated`, a `done` would make terminations of time limits.
        by_role = [set(stored.roles[role]) for role in FLAGS]
        are_stored = kept == set().union(*(names for names in by_role if names & kept))
        are_stored |= stored.endings.count == 1 and kept < stored.endings.codecs.keys()
        return endings if endings.codecs and (self._part.transforms or not are_stored) else None

    @cached_property
    def _survey(self) -> _Survey:
        flags, rewriter = self._flags, self._rewriter if self._part.transforms else None
        stored = self.snapshot.schema.codecs
        named = {*dimension_names(self.snapshot.attrs, stored), *chain(*self._spaces.values())}
        unchanged = {
            name: origin
            for name, origin in (rewriter.origins if rewriter else {}).items()
            if origin in named and isinstance(stored[origin], FixedArray)
        }
        ended, terminated = [_NO_IDS], [_NO_IDS]
        asked = rewriter.names if rewriter else list(flags.codecs if flags else ())
        batches = (self.snapshot.batches(ids, asked, Form.BATCH) for ids in self._items.ids())
        for own, batch in chain.from_iterable(batches) if flags or unchanged else ():
            # Copies, since a function may change its batch in place.
            before = {name: batch[origin].copy() for name, origin in unchanged.items()}
            rows = rewriter.rows(batch) if rewriter else batch
            unchanged = {n: o for n, o in unchanged.items() if _same(before[n], rows[n])}
            if flags:
                found = flags.row_flags(rows.__getitem__, len(own))
                if flags.is_only_done:  # It cannot tell a time limit, and the store can.
                    places = self.snapshot.index.locate(self.snapshot.table, own)
                    found[(found != 0) & (_end_flags(places) == ENDED)] = ENDED
                ended.append(own[found != 0])
                terminated.append(own[found & TERMINATED != 0])
        return _Survey(np.concatenate(ended), np.concatenate(terminated), unchanged)

    @cached_property
    def episodes(self) -> Episodes:
        index, (ended, terminated, _) = self.snapshot.index, self._survey
        if self.rows == self.snapshot.rows and not len(ended):
            addresses, found = index.episodes()
            steps, lengths = np.zeros_like(addresses), found["length"]
        else:
            addresses, steps, lengths = self._runs()
            found = lookup.copy_records(addresses)
        lasts = lookup.ids_at(addresses, steps + lengths - 1)
        endings = np.select(
            [among(lasts, terminated), among(lasts, ended), lasts == found["last"]],
            [lookup.TERMINATED, lookup.TRUNCATED, endings_of(found).astype(int)],
            INTERRUPTED,
        )
        has_start = np.where(
            steps == 0,
            found["whole"] & (found["lacks"] & NO_START == 0),
            among(lookup.ids_at(addresses, steps - 1), ended),
        )
        has_end = ~np.isin(endings, (OPEN, INTERRUPTED))
        return Episodes(addresses, steps, lengths, np.take(ENDINGS, endings), has_start, has_end)

    @cached_property
    def _partial(self) -> Array:
        """The ids of the rows that are `Piece.partial`, in order."""
        addresses, steps, lengths, _, has_start, has_end = self.episodes
        firsts = lookup.ids_at(addresses[~has_start], steps[~has_start])
        lasts = lookup.ids_at(addresses[~has_end], (steps + lengths - 1)[~has_end])
        return np.union1d(firsts, lasts)

    @cached_property
    def _later_parts(self) -> Array:
        """The first ids of all but the first part of each episode, in order."""
        addresses, steps = self.episodes[:2]
        firsts = np.unique(addresses, return_index=True)[1]
        return np.delete(lookup.ids_at(addresses, steps), firsts)

    def _runs(self) -> tuple[Array, Array, Array]:
        bounds: tuple[list[Array], list[Array]] = [], []
        for ids in (_NO_IDS, *self._items.ids()):
            places = self.snapshot.index.locate(self.snapshot.table, ids)
            for found, is_bound in zip(bounds, self._bounds(ids, places), strict=True):
                found.append(places[:, is_bound])
        starts, stops = (np.concatenate(found, axis=1) for found in bounds)
        # Within an episode, runs start and stop in the same order.
        lengths = np.empty(starts.shape[1], np.int64)
        one, two = (places[EPISODE_AT].argsort(kind="stable") for places in (starts, stops))
        lengths[one] = stops[STEP, two] - starts[STEP, one] + 1
        return starts[EPISODE_AT].copy(), starts[STEP], lengths

    def _bounds(self, ids: Array, places: Array) -> tuple[Array, Array]:
        """Whether each row is the first of one of `episodes`, and whether it is the last."""
        before, after = (lookup.ids_at(places[EPISODE_AT], places[STEP] + n) for n in (-1, 1))
        has, ended = self._items.contains, self._survey.ended
        return ~has(before) | among(before, ended), ~has(after) | among(ids, ended)

    def open_streams(self) -> set[int]:
        """The streams whose last row here may be followed."""
        lasts = self.snapshot.table.open_episodes(self.snapshot.end)
        kept = self._items.contains(np.array(list(lasts.values()), np.int64))
        return {stream for stream, is_kept in zip(lasts, kept, strict=True) if is_kept}

    def oldest_first(self, form: Form = Form.ROWS) -> Iterator[Piece]:
        for ids in self._items.ids():
            yield from self._pieces(ids, None, form)

    def by_episode(
        self, chosen: Any, names: Sequence[str] | None = None, form: Form = Form.ROWS
    ) -> Iterator[Piece]:
        """The episodes at these positions, one after another, with at least the fields named."""
        for ids, _ in rows_of(*(column[chosen] for column in self.episodes[:3])):
            yield from self._pieces(ids, names, form)

    def returns(self) -> Array:
        """The sum of each episode's stored rewards, over all agents if there are several."""
        returns = np.zeros(len(self))
        for ids, which in rows_of(*self.episodes[:3]):
            np.add.at(returns, which, self.snapshot.rewards(ids))
        return returns

    def labels(self, addresses: Array) -> dict[str, Any]:
        """Those of the episodes at these addresses, masked where one was not given."""
        keys = episode_keys(self.snapshot.row_range, lookup.copy_records(addresses))
        return {
            name: np.ma.masked_array(label.of(keys), ~among(keys, label.columns()[0]))
            for name, label in user_labels(self.snapshot.table.log).items()
        }

    def _pieces(self, ids: Array, names: Sequence[str] | None, form: Form) -> Iterator[Piece]:
        snapshot, rewriter = self.snapshot, self._rewriter
        asked = (rewriter.names, Form.BATCH) if rewriter else (names, form)
        for own, batch in snapshot.batches(ids, *asked):
            places = snapshot.index.locate(snapshot.table, own)
            rows = rewriter.rows(batch) if rewriter else batch
            if rewriter and self._flags:
                ended = self._flags.row_flags(rows.__getitem__, len(own)) != 0
                if (ended != among(own, self._survey.ended)).any():
                    raise SchemaError(
                        "to be stored, map must give a row the same end flags each time, whatever "
                        "rows are in its batch"
                    )
            if rewriter and form is Form.STORED:
                rows |= rewriter.unchanged_frames(own, rows)
            firsts, lasts = self._bounds(own, places)
            heads = np.flatnonzero(firsts)
            values = self.labels(addresses := places[EPISODE_AT][heads])
            labels = {n: (heads[~own.mask], own.data[~own.mask]) for n, own in values.items()}
            if form is Form.STORED:
                known = origins(snapshot.row_range, lookup.copy_records(addresses))
                later = among(own[heads], self._later_parts)  # Or one would pass for all.
                known[later] = origins_at(snapshot.row_range, own[heads[later]])
                labels[ORIGIN] = heads, known
            streams = snapshot.index.streams(places)
            ends = None
            if self._flags:
                ends = ENDED * among(own, self._survey.ended).astype(np.uint8)
                ends[among(own, self._survey.terminated)] |= TERMINATED
            elif not self._part.transforms:
                ends = _end_flags(places)
            yield Piece(rows, streams, firsts, lasts, among(own, self._partial), labels, ends)


def _end_flags(places: Array) -> Array:
    flags, lasts = np.zeros(places.shape[1], np.uint8), places[lookup.REMAINING] == 0
    endings = lookup.copy_records(places[EPISODE_AT][lasts])["ending"]
    kinds = [endings == lookup.TERMINATED, endings == lookup.TRUNCATED]
    flags[lasts] = np.select(kinds, [ENDED | TERMINATED, ENDED])
    return flags


def _same(before: Array, after: Any) -> bool:
    is_numbers = isinstance(after, np.ndarray) and after.dtype.kind not in "OUT"
    return is_numbers and np.array_equal(before, after, equal_nan=True)


def rows_to_copy(query: Query) -> list[Source]:
    """A source for each store of a view, whose items must be plain rows."""
    if len(query.shares):
        raise ValueError(
            "a copy has each row once, and would lose the mix's weights; mix the views without them"
        )
    for part in query.parts:
        if part.filters.weights:
            raise ValueError(
                "a copy has each row once, and would lose the view's weights; copy it without them"
            )
        if part.spec.name != "steps" or part.spec.stack != 1:
            raise TypeError(
                "a copy takes a whole buffer, or its where, split, map or steps(keys=...), not a "
                f"view of {'stacks' if part.spec.name == 'steps' else part.spec.name}"
            )
    with query.locked():
        row_ranges, items = query.refresh()
        return [
            Source(snapshot, Selections([items.parts[source].frozen()]), query, source)
            for source, snapshot in enumerate(map(Snapshot, query.stores, row_ranges))
        ]
