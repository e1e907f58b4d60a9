"""One priority for each row of a store: kept in a tree of maxima, and saved in the log.

A new row's *default* is the highest priority among the other rows. It is worked out only when
priorities are next used, which gives the same values as at each `add`: the first new row gets the
highest priority, and so passes it on to the rest.

The tree hides dropped rows from that maximum, and keeps their values in case they come back.
Its dirty flags mean one thing to a writer (the log lacks this value), and another to a reader
(it has updated this row itself, so the writer's newer value is not to replace it).
"""

import threading
import weakref
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from diskreplay._native.lookup import EPISODE_AT
from diskreplay._native.sumtree import Tree, are_valid
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.errors import CorruptStoreError
from diskreplay.sampling.episodes import EpisodeIndex
from diskreplay.storage.checkpoints import read_priorities
from diskreplay.storage.entries import Change, Kind
from diskreplay.storage.extents import ExtentTable, RowRange
from diskreplay.storage.log import DROPPED, SavedPriorities
from diskreplay.storage.logwriter import end_of_priorities
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import Extent

PIECE = 1 << 17


def tree_size(rows: int) -> int:
    """It depends on the number of rows alone, so that a restored store draws the same items."""
    return 1 << max(rows - 1, 0).bit_length()


def parse(saved: str | bytes) -> tuple[int, Array]:
    """The first id and the priorities that `Priorities.encode` wrote, or a 1.0 store's file."""
    data = b64decode(saved) if isinstance(saved, str) else saved
    first, values = int.from_bytes(data[:8], "little"), np.frombuffer(data[8:], "<f8").copy()
    if first > MAX_IDS or not are_valid(values):
        raise ValueError("these are not priorities")
    return first, values


def _saved_version(table: ExtentTable) -> object:
    """Changes when the saved priorities are written anew, but not when the log only grows."""
    spans = table.log.spans if table.log else ()
    return table.state.contents.priorities, spans and spans[0].start


def _drops_version(table: ExtentTable) -> int:
    """Changes when the dropped episodes do. It is 0 if there have been none."""
    return table.log.edited(DROPPED) if table.log and table.has_drops else 0


def _oldest_counted(row_range: RowRange, known: int) -> int:
    """The oldest row that remained once row `known` was added, and so counts for its default."""
    table, first, end = row_range
    capacity = table.state.contents.capacity or MAX_IDS
    # If the ring is not full, then rows went by `clear`, not to make room for new ones.
    return known + 1 - capacity if end > known and end - first == capacity else first


class Priorities:
    """The priorities as one handle knows them. All callers but a commit hold the store's lock."""

    def __init__(
        self, reader: Reader, index: EpisodeIndex, followers: Sequence[weakref.ref[Any]] = ()
    ) -> None:
        self.lock = threading.RLock()
        """Held while they change, and while a commit copies some."""
        self.values = Tree(1)
        """Replaced by a new tree at any change other than updates, and rows coming and going."""
        self.followers = followers
        """The selections whose sum trees follow the values."""
        self.writing = False
        self._reader, self._index = reader, index

        # What the values are up to date with.
        self._end = 0  # The rows before this id have their priorities.
        self._seen: object = None
        self._rewind_count: int | None = None
        self._drops_version = 0
        self._saved_first: int | None = None  # The first id of the saved priorities, if any.

        # A reader's, to follow the writer.
        self._saved = np.zeros(0)  # A copy of the saved priorities, evicted rows' included.
        self._saved_version: object = None
        self._log_cursor = 0
        self._extents: list[Extent] = []
        self._defaults_are_stale = False

        # A writer's, to save them.
        self._taken: list[Change] = []  # No longer dirty, but not yet in the log.
        self._taken_updates = self._saved_updates = 0  # `values.updates` as of each.

    def trees(self) -> list[Tree]:
        """The trees that an update must change."""
        trees = [self.values]
        for follower in self.followers:
            if (selection := follower()) and selection.source is self.values:
                trees.append(selection.tree)
        return trees

    def refresh(self) -> RowRange:
        """Catch up with the store."""
        row_range = self._reader.latest()
        if row_range.key() != self._seen:
            with self.lock:
                table, is_reader = row_range.table, not self.writing
                rewound = row_range.rewind_count != self._rewind_count or row_range.end < self._end
                if rewound or (is_reader and _saved_version(table) != self._saved_version):
                    row_range = self._reload(row_range)
                elif is_reader and table.log and table.log.cursor != self._log_cursor:
                    row_range = self._follow_log(row_range)
                self._give_defaults(row_range, row_range.end)
                if self._defaults_are_stale:
                    self._redo_defaults(row_range)
                self._extents = row_range.table.extents
                self._seen = row_range.key()
        return row_range

    def encode(self) -> str:
        """As text, since torch 2.4 does not load bytes with `weights_only`."""
        values = self.values
        ids = np.arange(values.first, self._end)
        return b64encode(values.first.to_bytes(8, "little") + values.get(ids).tobytes()).decode()

    def replace(self, first: int, values: Array) -> None:
        """Set the priorities from id `first` on. Earlier rows get 1, and later ones the default."""
        _, low, end = row_range = self.refresh()
        start = min(max(first, low), end)
        stop = min(max(first + len(values), start), end)
        known = np.ones(stop - low)
        known[start - low :] = values[start - first : stop - first]
        with self.lock:
            self._rebuild(row_range, low, known, self.writing | (np.arange(low, stop) >= start))
            self.values.updates += 1
            self.refresh()  # Now, so that the next commit saves the later rows' defaults too.

    def are_unsaved(self) -> bool:
        rewind_count = self._reader.current.table.state.rewind_count
        return self.values.updates != self._saved_updates and self._rewind_count == rewind_count

    def take_changes(self) -> list[Change]:
        """The priorities that the log lacks. Most are copied in pieces, so updates can go on."""
        with self.lock:
            if not self.are_unsaved():
                return []
            for change in self._taken:  # Their commit has failed, or this one replaces it.
                self.values.set_dirty(change.keys, True)
            taken = self._taken = []
        for start in [*range(0, self.values.size, PIECE)] * 2:  # Twice, so that few are left.
            leaves = start + np.flatnonzero(self.values.dirty[start : start + PIECE])
            with self.lock:
                self._take(taken, leaves)
        with self.lock:
            self._take(taken, np.flatnonzero(self.values.dirty))
            if taken is self._taken:
                taken.append(end_of_priorities(self.values.first))
                self._taken_updates = self.values.updates
        return taken

    def _take(self, taken: list[Change], leaves: Array) -> None:
        """Move dirty leaves to `taken`, unless a later commit has taken over."""
        if len(leaves) and taken is self._taken:
            tree = self.values
            ids = tree.first + ((leaves - tree.first) & (tree.size - 1))
            if len(ids := ids[ids < self._end]):
                taken.append(Change(Kind.PRIORITY, "", ids, tree.get(ids)))
                tree.set_dirty(ids, False)

    def save(self, changes: list[Change], write: Callable[[list[Change]], None]) -> bool:
        """`write` the changes, unless a later commit took over. Callers hold the log's lock."""
        if is_due := changes is self._taken and self.are_unsaved():
            write(changes)
            self._saved_first = int(changes[-1].values[0])
            self._taken, self._saved_updates = [], self._taken_updates
        return is_due

    def settle(self, are_logged: bool) -> None:
        """Have new rows' defaults saved: after an edit or a drop, they cannot be recomputed."""
        in_a_file = self._reader.latest().table.state.contents.priorities
        if self.are_unsaved() or are_logged or in_a_file:
            self.refresh()
            if self.values.first != self._saved_first or self.values.dirty.any():
                self.values.updates += 1

    @contextmanager
    def settling(self, are_logged: bool) -> Iterator[None]:
        """`settle`, for an edit that commits."""
        were_unsaved = self.are_unsaved()
        self.settle(are_logged)
        try:
            yield
        finally:
            if not were_unsaved:  # If the disk was full, later commits must not need room.
                self._saved_updates = self.values.updates

    def become_reader(self) -> None:
        """For a forked child, which keeps the values but may not write."""
        if self.writing:
            self.values.clear_dirty()
            self._note_read(self._reader.current.table)
            self._saved_first, self._saved = self._end, np.zeros(0)
        self.lock, self.writing = threading.RLock(), False

    def forget(self) -> None:
        """Start afresh at the next `refresh`, as after `clear`."""
        self._rewind_count, self._seen, self._taken = None, None, []

    def _rebuild(self, row_range: RowRange, first: int, values: Array, dirty: Array | bool) -> None:
        """Replace the tree by one with these values from id `first` on."""
        tree = Tree(tree_size(len(values)))
        tree.cover(first, first + len(values))
        self._hide_dropped(tree, row_range, first)
        tree.fill(first, tree.end, lambda ids: values[ids - first])
        if np.any(dirty):
            tree.set_dirty(np.arange(first, tree.end), dirty)
        tree.updates = self.values.updates
        self.values, self._end, self._seen = tree, tree.end, None
        self._drops_version = _drops_version(row_range.table)

    def _hide_dropped(self, tree: Tree, row_range: RowRange, start: int) -> None:
        for low in range(start, tree.end, PIECE) if _drops_version(row_range.table) else ():
            ids = np.arange(low, min(low + PIECE, tree.end))
            places = self._index.refresh(row_range).locate(row_range.table, ids)
            tree.hide(ids, places[EPISODE_AT] == 0)

    def _give_defaults(self, row_range: RowRange, end: int) -> None:
        """Give the new rows up to `end` their default, and forget the evicted ones."""
        (table, first, _), values = row_range, self.values
        known, drops = max(self._end, values.first), _drops_version(table)
        if drops or self._drops_version:
            self._follow_drops(row_range, drops)
            values = self.values
        # Nothing tells whether an evicted row was dropped, so with drops none counts.
        oldest = first if drops else _oldest_counted(row_range, known)
        values.cover(min(max(oldest, values.first), known), known)
        highest, start = values.root if values.root > 0 else 1.0, max(known, first)
        if tree_size(end - first) != values.size:
            old, new = np.arange(first, start), (0, end - start)
            dirty = np.pad(values.is_dirty(old), new, constant_values=self.writing)
            priorities = np.pad(values.get(old), new, constant_values=highest)
            self._rebuild(row_range, first, priorities, dirty)
            return
        values.cover(first, end)
        if drops:
            self._hide_dropped(values, row_range, start)
        values.fill(start, end, lambda ids: np.full(len(ids), highest), self.writing)
        self._end = end

    def _follow_drops(self, row_range: RowRange, drops: int) -> None:
        """Hide the dropped rows, and see that all handles agree on the defaults.

        With drops, a default depends on when it is worked out. So a writer saves the defaults, and
        a reader that has made no update works them out again.
        """
        values = self.values
        if self.writing:
            values.updates += row_range.end > self._end
        elif not values.updates and self._saved_first is not None:
            has_saved_rows = values.first < self._saved_first + len(self._saved)
            self._defaults_are_stale |= has_saved_rows or drops != self._drops_version
        if drops != self._drops_version:
            ids = np.arange(values.first, self._end)
            self._rebuild(row_range, values.first, values.get(ids), values.is_dirty(ids))

    def _redo_defaults(self, row_range: RowRange) -> None:
        """For a reader: recompute the default of the rows that are neither saved nor updated."""
        values, first = self.values, self._saved_first or 0
        known = first + len(self._saved)
        ids = np.arange(max(known, row_range.first), row_range.end)
        ids = ids[~values.is_dirty(ids)]
        values.assign(ids, np.zeros(len(ids)))
        oldest = max(
            row_range.first if self._drops_version else _oldest_counted(row_range, known), first
        )
        evicted = self._saved[oldest - first : max(row_range.first - first, 0)]
        highest = evicted.max(initial=max(values.root, 0)) or 1.0
        for tree in self.trees():
            tree.assign(ids, np.full(len(ids), highest))
        self._defaults_are_stale = False

    def _note_read(self, table: ExtentTable) -> None:
        self._saved_version, self._log_cursor = (
            _saved_version(table),
            table.log.cursor if table.log else 0,
        )

    def _follow_log(self, row_range: RowRange) -> RowRange:
        """For a reader: take the writer's newer priorities, except for rows updated here."""
        table = row_range.table
        try:
            newer = table.log and table.log.priorities(row_range.end, self._log_cursor)
        except CorruptStoreError:
            return self._reload(row_range)
        if newer:
            self._give_defaults(row_range, row_range.end)
            self._copy_saved(newer)
            for ids, values in newer.pieces:
                theirs = ~self.values.is_dirty(ids)
                for tree in self.trees():
                    tree.assign(ids[theirs], values[theirs])
        self._note_read(table)
        return row_range

    def _copy_saved(self, newer: SavedPriorities) -> None:
        """Bring `_saved` up to date with these later entries of the log."""
        first = self._saved_first or 0
        kept = self._saved[max(newer.first - first, 0) :]
        start = max(first - newer.first, 0) if len(kept) else 0
        saved = np.zeros(max(newer.end - newer.first, start + len(kept)))
        saved[start : start + len(kept)] = kept
        for ids, values in newer.pieces:
            saved[ids[ids >= newer.first] - newer.first] = values[ids >= newer.first]
        self._saved_first, self._saved, self._defaults_are_stale = newer.first, saved, True

    def _reload(self, row_range: RowRange) -> RowRange:
        """Start from the saved priorities.

        A reader keeps its own values for the rows that it has updated or, if the writer has never
        saved any, for all rows.
        """
        own, known = self.values, self._end
        row_range, first, values, are_logged = self._read_saved(row_range)
        table, low, end = row_range
        are_saved = are_logged or bool(table.state.contents.priorities)
        keeps_all = not are_saved and self._saved_first is None
        values = values[: max(end - first, 0)]
        self._rebuild(row_range, first, values, self.writing and not are_logged)
        if self.writing:
            self._saved_first = first if are_logged else None
        else:
            self._saved_first, self._saved = first if are_saved else None, values
            self._defaults_are_stale = are_saved
        if self._rewind_count is not None and not self.writing:
            for start, stop in _unchanged_ids(self._extents, table.extents):
                ids = np.arange(max(start, low, own.first), min(stop, end, known))
                if len(ids := ids[own.is_dirty(ids) | keeps_all]):
                    self._give_defaults(row_range, max(int(ids[-1]) + 1, self._end))
                    self.values.assign(ids, own.get(ids))
                    self.values.set_dirty(ids, own.is_dirty(ids))
        self._taken, self._saved_updates = [], self.values.updates
        self._note_read(table)
        self._rewind_count = table.state.rewind_count
        return row_range

    def _read_saved(self, row_range: RowRange) -> tuple[RowRange, int, Array, bool]:
        """The rows that they are for, their first id, the values, and whether the log had them."""
        while True:
            table, folder = row_range.table, self._reader.folder
            try:
                if saved := table.log and table.log.priorities(row_range.end):
                    first, values = saved.first, saved.newest()
                else:
                    data = read_priorities(folder, table.state.contents)
                    first, values = parse(data) if data else (row_range.first, np.zeros(0))
                if first > row_range.first:
                    raise ValueError("they do not cover its rows")
                return row_range, first, values, bool(saved)
            except ValueError as error:
                path = folder / (table.state.contents.priorities or "")
                raise CorruptStoreError(f"{path} has damaged priorities: {error}") from None
            except CorruptStoreError:
                # A live writer may have saved them anew, and deleted these.
                row_range = self._reader.latest()
                if _saved_version(row_range.table) == _saved_version(table):
                    raise


def _unchanged_ids(old: list[Extent], new: list[Extent]) -> Iterator[tuple[int, int]]:
    """The ranges of ids that a rewind left alone: they name the same slots in both lists."""

    def ranges(extents: list[Extent]) -> dict[tuple[int, int], tuple[int, int]]:
        stops = [extent.first for extent in extents[1:]] + [MAX_IDS]
        pairs = zip(extents, stops, strict=False)
        return {(e.chunk, e.first - e.slot): (e.first, stop) for e, stop in pairs}

    before = ranges(old)
    for place, (start, stop) in ranges(new).items():
        if place in before:
            yield max(start, before[place][0]), min(stop, before[place][1])
