"""One priority for each row of a store."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from diskreplay.errors import CorruptStoreError
from diskreplay.storage.checkpoints import read_priorities
from diskreplay.storage.layout import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.storage.native import brief_kernel
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import Extent
from diskreplay.storage.table import Version
from diskreplay.sumtree import Tree

_SPARE_ROWS = 1 << 20


def _tree_size(rows: int) -> int:
    # From the rows alone, not from their history, so that a restored store draws the same.
    return 1 << max(rows - 1, 0).bit_length()


@brief_kernel
def are_valid(values: Array) -> bool:
    valid = True
    for value in values:
        valid &= 0 <= value < np.inf
    return valid


def parse(data: bytes) -> tuple[int, Array]:
    """The first id and the priorities that `Priorities.encode` wrote."""
    first, values = int.from_bytes(data[:8], "little"), np.frombuffer(data[8:], "<f8").copy()
    if first > MAX_IDS or not are_valid(values):
        raise ValueError("these are not priorities")
    return first, values


class _Draft(NamedTuple):
    """A copy made with no lock held: a spare word, then the priorities of `first` to `end`."""

    tree: Tree
    first: int
    end: int
    words: Array


class Priorities:
    """The priorities as one handle knows them. Callers hold the store's lock.

    New rows get theirs only when someone looks, which gives the same values as at each `add`:
    the first of them has the highest priority, and so passes it on to the rest.
    """

    def __init__(self, reader: Reader) -> None:
        self.lock = threading.RLock()
        """Held while they change, and by the commit that saves them."""
        self.values = Tree(1)
        """A new tree takes its place whenever more changes than rows coming and going."""
        self.writing = False
        self._reader = reader
        self._end = 0  # The rows before it have their priorities.
        self._branch: int | None = None
        self._extents: list[Extent] = []
        self._seen: object = None
        self._file: str | None = None
        self._own = np.zeros(1, np.int64)
        """One more than each id that a reader has updated, at the place of its leaf."""
        self._draft: _Draft | None = None
        self._updates: list[Array] | None = None
        """The ids that have been updated since the draft was begun."""

    def follow(self) -> Version:
        """Catch up with the store."""
        version = self._reader.latest()
        if version.key() != self._seen:
            with self.lock:
                state = version.table.state
                is_newer = not self.writing and state.contents.priorities != self._file
                if state.branch != self._branch or version.end < self._end or is_newer:
                    version = self._rebase(version)
                self._advance(version)
                self._extents = version.table.extents
                self._seen = version.key()
        return version

    def encode(self) -> bytes:
        values = self.values
        ids = np.arange(values.first, self._end)
        return values.first.to_bytes(8, "little") + values.get(ids).tobytes()

    def replace(self, first: int, values: Array) -> None:
        """Take these for the rows that they cover. Later rows are new again."""
        _, low, end = self.follow()
        start = min(max(first, low), end)
        stop = min(max(first + len(values), start), end)
        known = np.ones(stop - low)
        known[start - low :] = values[start - first : stop - first]
        with self.lock:
            self._fill(low, known)
            self.values.updated = True
            if not self.writing:
                self.before_update(np.arange(start, stop), 0)

    def before_update(self, ids: Array, source: int) -> None:
        """Note which rows are about to get priorities. `source` is in their ids' high bits."""
        updates = self._updates
        if self.writing and updates is None:
            return
        ids, values = ids - (source << SOURCE_SHIFT), self.values
        ids = ids[(ids >= values.first) & (ids < self._end)]
        if updates is not None:
            updates.append(ids)
        else:
            if len(self._own) < values.size:
                known, self._own = self._own[self._own > 0], np.zeros(values.size, np.int64)
                self._own[(known - 1) & (values.size - 1)] = known
            self._own[ids & (len(self._own) - 1)] = ids + 1

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """Copy them while updates go on, so that `dump` need only mend what changed meanwhile."""
        try:
            if self.values.updated and self.lock.acquire(timeout=0.1):
                tree, first, end = self.values, self.values.first, self._end
                self._updates = []
                self.lock.release()
                words = np.empty(1 + end - first + _SPARE_ROWS)
                tree.copy_to(words[1 : 1 + end - first], first)
                self._draft = _Draft(tree, first, end, words)
            yield
        finally:
            self._draft = self._updates = None

    def dump(self, keep: Callable[[bytes | memoryview], None]) -> None:
        """For a commit: hand over the priorities, unless the last ones lead to the same."""
        if self.values.updated and self._branch == self._reader.current.table.state.branch:
            keep(self._mended() or self.encode())
            self.values.updated = False

    def _mended(self) -> memoryview | None:
        draft, updates, self._draft = self._draft, self._updates, None
        values, end = self.values, self._end
        if not draft or updates is None or draft.tree is not values:
            return None
        if not values.first <= draft.end <= end <= draft.end + _SPARE_ROWS:
            return None
        ids = np.concatenate([*updates, np.arange(draft.end, end)])
        draft.words[1 + ids - draft.first] = values.get(ids)
        words = draft.words[values.first - draft.first : 1 + end - draft.first]
        words.view(np.int64)[0] = values.first
        return words.view(np.uint8).data

    def settle(self) -> bool:
        """Before an edit, which the rule for new rows could not see through later.

        Returns whether there are any priorities, which the edit must then save.
        """
        if self._branch is None and not self._reader.latest().table.state.contents.priorities:
            return False
        self.follow()
        return True

    def become_reader(self) -> None:
        """In a forked child."""
        if self.writing:
            self._file = self._reader.current.table.state.contents.priorities
        self.lock, self.writing = threading.RLock(), False
        self._draft = self._updates = None

    def forget(self) -> None:
        """After `clear`."""
        self._branch, self._seen, self.values.updated = None, None, False

    def _fill(self, first: int, values: Array) -> None:
        tree = Tree(_tree_size(len(values)))
        tree.cover(first, first + len(values))
        tree.fill(first, tree.end, lambda ids: values[ids - first])
        tree.updated = self.values.updated
        self.values, self._end, self._seen = tree, tree.end, None

    def _advance(self, version: Version) -> None:
        (table, first, end), values = version, self.values
        capacity, known = table.state.contents.capacity or MAX_IDS, max(self._end, values.first)
        # If the ring is not full, then rows went by `clear`, not to make room for new ones.
        kept = known + 1 - capacity if end > known and end - first == capacity else first
        values.cover(min(max(kept, values.first), known), known)
        highest, start = values.root or 1.0, max(known, first)
        if _tree_size(end - first) != values.size:
            old = values.get(np.arange(first, start))
            self._fill(first, np.pad(old, (0, end - start), constant_values=highest))
            return
        values.cover(first, end)
        values.fill(start, end, lambda ids: np.full(len(ids), highest))
        self._end = end

    def _rebase(self, version: Version) -> Version:
        """Start from the saved priorities.

        A reader keeps its own for the rows that it has updated, or that were not saved.
        """
        own, known = self.values, self._end
        version, first, values = self._saved(version)
        table, low, end = version
        self._fill(first, values[: max(end - first, 0)])
        saved, updated, self._own = self._end, self._own, np.zeros_like(self._own)

        def merged(ids: Array) -> Array:
            places = ids & (len(updated) - 1)
            is_own = updated[places] == ids + 1
            self._own[places[is_own]] = ids[is_own] + 1
            return np.where(is_own | (ids >= saved), own.get(ids), self.values.get(ids))

        if self._branch is not None and not self.writing:
            for start, stop in _shared_ids(self._extents, table.extents):
                start, stop = max(start, low, own.first), min(stop, end, known)
                if start < stop > self._end:
                    self._advance(Version(table, low, stop))
                self.values.fill(start, stop, merged)
        self._branch, self.values.updated = table.state.branch, False
        self._file = table.state.contents.priorities
        return version

    def _saved(self, version: Version) -> tuple[Version, int, Array]:
        while True:
            contents = version.table.state.contents
            try:
                data = read_priorities(self._reader.folder, contents)
                first, values = parse(data) if data else (version.first, np.zeros(0))
                if first > version.first:
                    raise ValueError("it does not cover the store's rows")
                return version, first, values
            except ValueError as error:
                path = self._reader.folder / str(contents.priorities)
                raise CorruptStoreError(f"{path} is damaged: {error}") from None
            except CorruptStoreError:
                # A live writer may have saved newer ones, and deleted these.
                version = self._reader.latest()
                if version.table.state.contents.priorities == contents.priorities:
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
