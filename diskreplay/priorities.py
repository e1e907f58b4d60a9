"""One priority for each row of a store."""

import threading
import weakref
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from diskreplay import sumtree
from diskreplay.errors import CorruptStoreError
from diskreplay.storage.checkpoints import read_priorities
from diskreplay.storage.entries import Change, Kind
from diskreplay.storage.layout import MAX_IDS, Array
from diskreplay.storage.logwriter import end_of_priorities
from diskreplay.storage.native import brief_kernel
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import Extent
from diskreplay.storage.table import Table, Version
from diskreplay.sumtree import Tree

PIECE = 1 << 17


def _tree_size(rows: int) -> int:
    # From the rows alone, not from their history, so that a restored store draws the same.
    return 1 << max(rows - 1, 0).bit_length()


@brief_kernel
def are_valid(values: Array) -> bool:
    valid = True
    for value in values:
        valid &= 0 <= value < np.inf
    return valid


def parse(saved: str | bytes) -> tuple[int, Array]:
    """The first id and the priorities that `Priorities.encode` wrote; in version 1.0, as bytes."""
    data = b64decode(saved) if isinstance(saved, str) else saved
    first, values = int.from_bytes(data[:8], "little"), np.frombuffer(data[8:], "<f8").copy()
    if first > MAX_IDS or not are_valid(values):
        raise ValueError("these are not priorities")
    return first, values


def _origin(table: Table) -> object:
    """Changes when the saved priorities do, other than by later entries."""
    spans = table.log.spans if table.log else ()
    return table.state.contents.priorities, spans and spans[0].start


class Priorities:
    """The priorities as one handle knows them. Callers hold the store's lock, but for a commit.

    New rows get theirs only when someone looks, which gives the same values as at each `add`:
    the first of them has the highest priority, and so passes it on to the rest.

    A writer's tree marks the values that the log lacks, and a reader's those that it has updated.
    """

    def __init__(self, reader: Reader, followers: Sequence[weakref.ref[Any]] = ()) -> None:
        self.lock = threading.RLock()
        """Held while they change, and while a commit copies some."""
        self.values = Tree(1)
        """A new tree takes its place whenever more changes than rows coming and going."""
        self.followers = followers
        """The selections whose sum trees follow the values."""
        self.moment: object = None
        """After `follow`: changes with the store's version, and when `values` is another tree."""
        self.writing = False
        self._reader = reader
        self._end = 0  # The rows before it have their priorities.
        self._branch: int | None = None
        self._extents: list[Extent] = []
        self._seen: object = None
        self._origin: object = None
        self._position = 0  # How far a reader has followed the log.
        self._taken: list[Change] = []  # Unmarked by a commit, and not yet in the log.
        self._taken_updates = self._saved_updates = 0

    def trees(self) -> list[Tree]:
        """All that an update must change."""
        trees = [self.values]
        for follower in self.followers:
            if (selection := follower()) and selection.source is self.values:
                trees.append(selection.tree)
        return trees

    def follow(self) -> Version:
        """Catch up with the store."""
        version = self._reader.latest()
        if version.key() != self._seen:
            with self.lock:
                table = version.table
                is_newer = not self.writing and _origin(table) != self._origin
                if table.state.branch != self._branch or version.end < self._end or is_newer:
                    version = self._rebase(version)
                elif not self.writing and table.log and table.log.cursor != self._position:
                    version = self._follow_log(version)
                self._advance(version)
                self._extents = version.table.extents
                self.moment = version.key(), self.values
                self._seen = version.key()
        return version

    def encode(self) -> str:
        """As text, since torch 2.4 does not load bytes with `weights_only`."""
        values = self.values
        ids = np.arange(values.first, self._end)
        return b64encode(values.first.to_bytes(8, "little") + values.get(ids).tobytes()).decode()

    def replace(self, first: int, values: Array) -> None:
        """Take these for the rows that they cover. Later rows are new again."""
        _, low, end = self.follow()
        start = min(max(first, low), end)
        stop = min(max(first + len(values), start), end)
        known = np.ones(stop - low)
        known[start - low :] = values[start - first : stop - first]
        with self.lock:
            self._fill(low, known, self.writing | (np.arange(low, stop) >= start))
            self.values.updates += 1
            self.follow()  # Or a commit would leave the later rows their old values.

    def are_unsaved(self) -> bool:
        branch = self._reader.current.table.state.branch
        return self.values.updates != self._saved_updates and self._branch == branch

    def take_changes(self) -> list[Change]:
        """What the log lacks. Updates go on while most of it is copied, a piece at a time."""
        with self.lock:
            if not self.are_unsaved():
                return []
            for change in self._taken:  # Their commit has failed, or this one overtakes it.
                self.values.mark(change.keys, True)
            taken = self._taken = []
        for start in [*range(0, self.values.size, PIECE)] * 2:  # The second pass leaves few.
            leaves = start + np.flatnonzero(self.values.marks[start : start + PIECE])
            with self.lock:
                self._take(taken, leaves)
        with self.lock:
            self._take(taken, np.flatnonzero(self.values.marks))
            if taken is self._taken:
                taken.append(end_of_priorities(self.values.first))
                self._taken_updates = self.values.updates
        return taken

    def _take(self, taken: list[Change], leaves: Array) -> None:
        if len(leaves) and taken is self._taken:
            tree = self.values
            ids = tree.first + ((leaves - tree.first) & (tree.size - 1))
            if len(ids := ids[ids < self._end]):
                taken.append(Change(Kind.PRIORITY, "", ids, tree.get(ids)))
                tree.mark(ids, False)

    def save(self, changes: list[Change], write: Callable[[list[Change]], None]) -> bool:
        """Have them written, unless they were overtaken. The caller holds the log's lock."""
        if is_due := changes is self._taken and self.are_unsaved():
            write(changes)
            self._taken, self._saved_updates = [], self._taken_updates
        return is_due

    @contextmanager
    def settling(self, are_logged: bool) -> Iterator[None]:
        """Have an edit save the newest rows' too: their rule could not see through it later."""
        table, were_unsaved = self._reader.latest().table, self.are_unsaved()
        if were_unsaved or are_logged or table.state.contents.priorities:
            self.follow()
            self.values.updates += 1
        try:
            yield
        finally:
            if not were_unsaved:  # Should the edit find no room, no later commit needs any.
                self._saved_updates = self.values.updates

    def become_reader(self) -> None:
        """In a forked child."""
        if self.writing:
            self.values.clear_marks()
            self._has_read(self._reader.current.table)
        self.lock, self.writing = threading.RLock(), False

    def forget(self) -> None:
        """After `clear`."""
        self._branch, self._seen, self._taken = None, None, []

    def _fill(self, first: int, values: Array, marks: Array | bool) -> None:
        tree = Tree(_tree_size(len(values)))
        tree.cover(first, first + len(values))
        tree.fill(first, tree.end, lambda ids: values[ids - first])
        if np.any(marks):
            tree.mark(np.arange(first, tree.end), marks)
        tree.updates = self.values.updates
        self.values, self._end, self._seen = tree, tree.end, None

    def _advance(self, version: Version) -> None:
        (table, first, end), values = version, self.values
        capacity, known = table.state.contents.capacity or MAX_IDS, max(self._end, values.first)
        # If the ring is not full, then rows went by `clear`, not to make room for new ones.
        kept = known + 1 - capacity if end > known and end - first == capacity else first
        values.cover(min(max(kept, values.first), known), known)
        highest, start = values.root or 1.0, max(known, first)
        if _tree_size(end - first) != values.size:
            old, new = np.arange(first, start), (0, end - start)
            marks = np.pad(values.is_marked(old), new, constant_values=self.writing)
            self._fill(first, np.pad(values.get(old), new, constant_values=highest), marks)
            return
        values.cover(first, end)
        values.fill(start, end, lambda ids: np.full(len(ids), highest), self.writing)
        self._end = end

    def _has_read(self, table: Table) -> None:
        self._origin, self._position = _origin(table), table.log.cursor if table.log else 0

    def _follow_log(self, version: Version) -> Version:
        """A reader takes the writer's newer priorities, for the rows that it has not updated."""
        table, low, end = version
        try:
            saved = table.log and table.log.priorities(end, self._position)
        except CorruptStoreError:
            return self._rebase(version)
        if saved and saved.end > self._end:
            first = min(max(saved.first, self.values.first), low)
            self._advance(Version(table, first, saved.end))
        for ids, values in saved.pieces if saved else ():
            theirs = ~self.values.is_marked(ids)
            sumtree.update([self.trees()], ids[theirs], values[theirs], False)
        self._has_read(table)
        return version

    def _rebase(self, version: Version) -> Version:
        """Start from the saved priorities.

        A reader keeps its own for the rows that it has updated, or that were not saved.
        """
        own, known = self.values, self._end
        version, first, values, are_logged = self._saved(version)
        table, low, end = version
        self._fill(first, values[: max(end - first, 0)], self.writing and not are_logged)
        saved = self._end
        if self._branch is not None and not self.writing:
            for start, stop in _shared_ids(self._extents, table.extents):
                start, stop = max(start, low, own.first), min(stop, end, known)
                if start < stop > self._end:
                    self._advance(Version(table, low, stop))
                ids = np.arange(start, stop)
                ids = ids[own.is_marked(ids) | (ids >= saved)]
                self.values.assign(ids, own.get(ids))
                self.values.mark(ids, own.is_marked(ids))
        self._taken, self._saved_updates = [], self.values.updates
        self._has_read(table)
        self._branch = table.state.branch
        return version

    def _saved(self, version: Version) -> tuple[Version, int, Array, bool]:
        """The first id, the values, and whether they are from the log."""
        while True:
            table, folder = version.table, self._reader.folder
            try:
                if saved := table.log and table.log.priorities(version.end):
                    first, values = saved.first, saved.newest()
                else:
                    data = read_priorities(folder, table.state.contents)
                    first, values = parse(data) if data else (version.first, np.zeros(0))
                if first > version.first:
                    raise ValueError("they do not cover its rows")
                return version, first, values, bool(saved)
            except ValueError as error:
                path = folder / (table.state.contents.priorities or "")
                raise CorruptStoreError(f"{path} has damaged priorities: {error}") from None
            except CorruptStoreError:
                # A live writer may have saved them anew, and deleted these.
                version = self._reader.latest()
                if _origin(version.table) == _origin(table):
                    raise


def _shared_ids(old: list[Extent], new: list[Extent]) -> Iterator[tuple[int, int]]:
    """The ranges of ids that name the same slots in both lists of extents."""

    def ranges(extents: list[Extent]) -> dict[tuple[int, int], tuple[int, int]]:
        stops = [extent.first for extent in extents[1:]] + [MAX_IDS]
        pairs = zip(extents, stops, strict=False)
        return {(e.chunk, e.first - e.slot): (e.first, stop) for e, stop in pairs}

    before = ranges(old)
    for place, (start, stop) in ranges(new).items():
        if place in before:
            yield max(start, before[place][0]), min(stop, before[place][1])
