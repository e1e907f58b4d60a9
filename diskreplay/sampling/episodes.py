"""`EpisodeIndex`: built from the records' headers on first use, then kept up by new rows only."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from diskreplay._native import indexing, lookup, tables
from diskreplay._native.lookup import (
    CUT,
    INTERRUPTED,
    NO_END,
    OPEN,
    RESET,
    TERMINATED,
    TRUNCATED,
    UNFINISHED,
)
from diskreplay.common.types import Array
from diskreplay.errors import CorruptStoreError, DiskReplayError
from diskreplay.storage.entries import OF_FIELDS
from diskreplay.storage.extents import ExtentTable, RowRange
from diskreplay.storage.log import DROPPED, ORIGIN, Label, Log
from diskreplay.storage.state import UnsyncedMetadata

_FEW_ROWS, _PIECE_ROWS = 1 << 13, 1 << 16
COLUMNS = ("id", "last_id", "stream", "length", "return", "ending", "complete")
"""The columns of `episode_table`, apart from labels and `origin`, whose name a label may take."""


class EpisodeIndex(indexing.Episodes):
    """The episodes of one store. The addresses that it gives hold until the next `refresh`."""

    def __init__(self) -> None:
        self.addresses = np.array([self.address])
        self._rewind_count: int | None = None
        self._first = self._end = 0
        self._metadata: UnsyncedMetadata | None = None
        self._interrupted: tuple[int, ...] = ()
        self._drops: object = None
        self._summed: object = None
        self._cursor = 0

    def refresh(self, row_range: RowRange, *, endings: bool = False) -> "EpisodeIndex":
        """Catch up. Only with `endings` does it tell open episodes from those that were cut."""
        table, first, end = row_range
        rewind_count = table.state.rewind_count
        if rewind_count != self._rewind_count or first != self._first or end != self._end:
            if rewind_count != self._rewind_count or first < self._first or end < self._end:
                self._reset(first)
            self.forget()  # If this is interrupted, the next call starts again.
            if end - self._end > _FEW_ROWS:  # `headers` has the disk read ahead.
                for start, run in table.headers(max(self._end, first), end):
                    self._advance(table, first, start + len(run))
            self._advance(table, first, end)
            self._first, self._end, self._rewind_count = first, end, rewind_count
        if table.log and table.has_drops:
            self._mark_dropped(row_range, table.log)
        if endings and table.metadata is not self._metadata:
            pairs = np.array(table.metadata.open, np.int64).reshape(-1, 2)
            self.apply_notes(pairs, table.metadata.end)
            self._metadata = table.metadata
        if endings and (interrupted := table.state.contents.interrupted) != self._interrupted:
            self.mark_interrupted(self.locate(table, np.array(interrupted, np.int64)))
            self._interrupted = interrupted
        return self

    def _mark_dropped(self, row_range: RowRange, log: Log) -> None:
        # A dropped episode that is open may go on after all of its rows were evicted.
        drops = log.edited(DROPPED), self.headless
        if drops != self._drops and (label := log.newest().labels.get(DROPPED)):
            addresses = self.changed_since()
            keys = episode_keys(row_range, lookup.copy_records(addresses))
            lookup.mark_dropped(addresses, label.of(keys))
            # Mark the interrupted ones again: `locate` does not find a dropped episode.
            self._drops, self._interrupted = drops, ()

    def forget(self) -> None:
        """Have the next `refresh` start afresh."""
        self._rewind_count = None

    def _reset(self, first: int) -> None:
        self.reset(first)
        self._end, self._metadata, self._interrupted, self._drops = first, None, (), None

    def _advance(self, table: ExtentTable, first: int, end: int) -> None:
        status, id = self.advance(table.array, first, end), self.end
        if status == indexing.TOO_WIDE:
            raise DiskReplayError(f"the episode of id {id} is spread over more than 2**32 ids")
        if status == indexing.DAMAGED:
            raise CorruptStoreError(
                f"{table.chunk_of(id).path} or a chunk before it is damaged: id {id} does not go "
                "on from the rows before it; verify() lists the damaged rows"
            )

    def locate(self, table: ExtentTable, ids: Array) -> Array:
        """`lookup.locate` for a flat array of this store's ids."""
        return lookup.locate(table.array, self.addresses, ids, False)

    def streams(self, places: Array) -> Array:
        """The stream of each row that `locate` has found."""
        return self.stream_numbers(places[lookup.STREAM_AT])

    def columns(self, table: ExtentTable, ids: Array) -> dict[str, Array]:
        """The `episode`, `stream`, `step` and `remaining` of each row, or -1 if it is absent."""
        places = episodes, steps, remaining, _ = self.locate(table, ids)
        heads, streams = lookup.ids_at(episodes, np.zeros_like(ids)), self.streams(places)
        columns = {"episode": heads, "stream": streams, "step": steps, "remaining": remaining}
        return {name: np.where(episodes, column, -1) for name, column in columns.items()}

    def shift(self, table: ExtentTable, ids: Array, steps: Array | int) -> Array:
        """The ids `steps` rows on in the same episode, or -1. The two broadcast."""
        found = self.locate(table, ids.reshape(-1)).reshape(4, *ids.shape)
        episodes, steps = np.broadcast_arrays(found[lookup.EPISODE_AT], found[lookup.STEP] + steps)
        return lookup.ids_at(episodes.flatten(), steps.flatten()).reshape(steps.shape)

    def unflagged_completeness(self, row_range: RowRange, id: int) -> bool | None:
        """Whether a row's episode is complete, or `None` if its end flags show that."""
        places = self.refresh(row_range, endings=True).locate(row_range.table, np.array([id]))
        found = lookup.copy_records(places[lookup.EPISODE_AT])
        complete = bool(are_complete(found)[0])
        return None if complete == (found["ending"][0] in (TERMINATED, TRUNCATED)) else complete

    def episodes(self) -> tuple[Array, Array]:
        """The address and the record of every episode that is not dropped, by first row."""
        addresses = self.changed_since()[::-1].copy()
        found = lookup.copy_records(addresses)
        if found["dropped"].any():
            addresses, found = addresses[~found["dropped"]], found[~found["dropped"]]
        if self.stream_count == 1:
            return addresses, found
        addresses = addresses[found["head"].argsort(kind="stable")]
        return addresses, lookup.copy_records(addresses)

    def revised(self, table: ExtentTable, cursor: int, names: Sequence[str]) -> Array:
        """The episodes in which the log has changed these fields, from a position on."""
        entries = table.log.entries(cursor) if table.log else ()
        changes = (entry.change for _, entry, _, _ in entries if not entry.origin.with_rows)
        renamed = table.state.contents.names
        ids = [
            c.keys for c in changes if c.kind in OF_FIELDS and renamed.get(c.name, c.name) in names
        ]
        if not ids:
            return np.zeros(0, np.int64)
        found = self.locate(table, np.concatenate(ids))[lookup.EPISODE_AT]
        return np.unique(found[found != 0])

    def returns(
        self,
        row_range: RowRange,
        addresses: Array,
        names: Sequence[str],
        sums: Callable[[RowRange, Array], Array],
    ) -> Array:
        """Of these episodes. `sums` of the fields `names` reads only new and revised rows."""
        table, log = row_range.table, row_range.table.log
        # Not only the fields: `revised` does not find a dropped episode, which may come back.
        summed = names, table.schema_version, log and table.has_drops and log.edited(DROPPED)
        cursor = log.cursor if log else 0
        if summed != self._summed or cursor < self._cursor:
            lookup.forget_rewards(self.changed_since())
        elif cursor > self._cursor:
            lookup.forget_rewards(self.revised(table, self._cursor, names))
        self._summed, self._cursor, start = summed, cursor, 0
        while start < len(addresses):
            (ids, owners), start = tables.unsummed(addresses, start, _PIECE_ROWS)
            if len(ids):
                lookup.add_rewards(owners, sums(row_range, ids))
        return lookup.copy_records(addresses)["total"]


def endings_of(found: Array) -> Array:
    """Each episode's ending, as a place in `ENDINGS`."""
    unflagged = (found["ending"] == RESET) | (found["ending"] == CUT)
    bits = np.where(unflagged, UNFINISHED | NO_END, UNFINISHED)
    return np.where(found["lacks"] & bits, INTERRUPTED, found["ending"])


def are_complete(found: Array) -> Array:
    complete: Array = found["whole"] & (found["ending"] != OPEN) & (found["lacks"] == 0)
    return complete


def episode_keys(row_range: RowRange, found: Array) -> Array:
    """What labels know these episodes by: their first ids, which eviction does not change.

    If that row had gone before the store had any label, the key is -1 minus the stream.
    """
    keys = found["head"].copy()
    if len(partial := np.flatnonzero(~found["whole"])):
        starts = row_range.table.starts(row_range.first)
        keys[partial] = [starts.get(s, -1 - s) for s in found["stream"][partial].tolist()]
    return keys


def user_labels(log: Log | None) -> dict[str, Label]:
    """The labels, without those that the store keeps for itself."""
    labels = log.newest().labels if log else {}
    return {name: label for name, label in labels.items() if name not in (DROPPED, ORIGIN)}


def rows_of(episodes: Array, steps: Array, lengths: Array) -> Iterator[tuple[Array, Array]]:
    """The ids of `lengths` rows of each episode from its step in `steps`, one run after another.

    They come in pieces of bounded size, with the position in `episodes` that each id belongs to.
    """
    stops = np.cumsum(lengths)
    shifts, total = steps + lengths - stops, int(lengths.sum())
    for start in range(0, total, _PIECE_ROWS):
        places = np.arange(start, min(start + _PIECE_ROWS, total))
        which = stops.searchsorted(places, "right")
        yield lookup.ids_at(episodes[which], places + shifts[which]), which
