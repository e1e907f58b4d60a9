"""`Source`: a view's rows at one moment, as copies, exports and figures take them."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from diskreplay.episodes import lookup
from diskreplay.episodes.index import are_complete, labels_of, rows_of
from diskreplay.episodes.lookup import EPISODE_AT, STEP
from diskreplay.fields.codec import Form
from diskreplay.fields.schema import Schema
from diskreplay.sampling.query import Part, Query
from diskreplay.sampling.rewriting import Rewriter
from diskreplay.sampling.selection import Selections
from diskreplay.snapshot import Snapshot
from diskreplay.storage.layout import Array


class Piece(NamedTuple):
    """Some rows by flat name, and whether each is the first or the last of its episode."""

    rows: dict[str, Any]
    streams: Array
    firsts: Array
    lasts: Array
    labels: dict[str, Array]
    """With a value for each first row."""


class Episodes(NamedTuple):
    """By first row. Where rows of one are left out, each run of the rest is an episode."""

    addresses: Array
    steps: Array
    lengths: Array
    complete: Array


class Source:
    """The selected rows of one store, with the fields that its view's `keys` and `map` leave."""

    def __init__(self, snapshot: Snapshot, items: Selections, part: Part) -> None:
        self.snapshot, self.folder, self.rows = snapshot, snapshot.folder, len(items)
        self._items, self._part = items, part

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self.episodes.lengths)

    @cached_property
    def _rewriter(self) -> Rewriter | None:
        part = self._part
        if not self.rows or (part.offsets.keys is None and not part.transforms):
            return None
        return Rewriter(self.snapshot, part, self._items.select(np.zeros(1, np.int64)))

    @property
    def schema(self) -> Schema:
        return self._rewriter.schema if self._rewriter else self.snapshot.schema

    @cached_property
    def episodes(self) -> Episodes:
        index = self.snapshot.index
        if self.rows == self.snapshot.rows:
            addresses, found = index.episodes()
            steps, lengths = np.zeros_like(addresses), found["length"]
        else:
            addresses, steps, lengths = self._runs()
            found = lookup.copy_records(addresses)
        complete = are_complete(found) & (lengths == found["length"])
        return Episodes(addresses, steps, lengths, complete)

    def _runs(self) -> tuple[Array, Array, Array]:
        bounds: tuple[list[Array], list[Array]] = [], []
        for ids in (np.zeros(0, np.int64), *self._items.ids()):
            places = self.snapshot.index.locate(self.snapshot.table, ids)
            for found, step in zip(bounds, (-1, 1), strict=True):
                found.append(places[:, self._lacks(places, step)])
        starts, stops = (np.concatenate(found, axis=1) for found in bounds)
        # Within an episode, runs start and stop in the same order.
        lengths = np.empty(starts.shape[1], np.int64)
        one, two = (places[EPISODE_AT].argsort(kind="stable") for places in (starts, stops))
        lengths[one] = stops[STEP, two] - starts[STEP, one] + 1
        return starts[EPISODE_AT].copy(), starts[STEP], lengths

    def _lacks(self, places: Array, step: int) -> Array:
        """Whether the row `step` on from each is absent, or left out."""
        return ~self._items.contains(lookup.ids_at(places[EPISODE_AT], places[STEP] + step))

    def open_streams(self) -> set[int]:
        """The streams whose last row here may be followed."""
        lasts = self.snapshot.table.open_episodes(self.snapshot.end)
        kept = self._items.contains(np.array(list(lasts.values()), np.int64))
        return {stream for stream, is_kept in zip(lasts, kept, strict=True) if is_kept}

    def stored(self, name: str) -> Iterator[Array]:
        """The stored values of each item's own row or, if items are episodes, of all their rows."""
        snapshot, rule = self.snapshot, self._part.offsets.rule
        for ids in self._items.ids():
            pieces: Any = [(ids, None)]
            if rule and rule.heads:
                episodes, steps, remaining, _ = snapshot.index.locate(snapshot.table, ids)
                pieces = rows_of(episodes, steps, remaining + 1)
            for rows, _ in pieces:
                yield from (values for _, values in snapshot.pieces(name, rows))

    def values(self, name: str) -> Iterator[Array]:
        """One field of `schema` for every row, oldest first."""
        if not self._part.transforms:
            return self.stored(name)
        return (piece.rows[name] for piece in self.oldest_first())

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

    def labels(self, addresses: Array) -> dict[str, Array]:
        """Those of the episodes at these addresses."""
        return labels_of(self.snapshot.version, lookup.copy_records(addresses))

    def _pieces(self, ids: Array, names: Sequence[str] | None, form: Form) -> Iterator[Piece]:
        snapshot, rewriter = self.snapshot, self._rewriter
        asked = (rewriter.names, Form.BATCH) if rewriter else (names, form)
        for own, batch in snapshot.batches(ids, *asked):
            places = snapshot.index.locate(snapshot.table, own)
            rows, streams = (
                rewriter.rows(batch) if rewriter else batch,
                snapshot.index.streams(places),
            )
            if rewriter and form is Form.STORED:
                rows |= rewriter.unchanged_frames(own, rows)
            firsts = self._lacks(places, -1)
            labels = self.labels(places[EPISODE_AT][firsts])
            yield Piece(rows, streams, firsts, self._lacks(places, 1), labels)


def sources_of(query: Query) -> list[Source]:
    """One for each of a view's stores."""
    with query.locked():
        versions, items = query.follow()
        return [
            Source(Snapshot(part.store, version), Selections([selection.frozen()]), part)
            for part, version, selection in zip(query.parts, versions, items.parts, strict=True)
        ]


def rows_to_copy(query: Query) -> list[Source]:
    """`sources_of` a view whose items are plain rows."""
    for part in query.parts:
        if part.offsets.name != "steps" or part.offsets.stack != 1:
            raise TypeError(
                "a copy takes a whole buffer, or its where, split, map or steps(keys=...), not a "
                f"view of {'stacks' if part.offsets.name == 'steps' else part.offsets.name}"
            )
    return sources_of(query)
