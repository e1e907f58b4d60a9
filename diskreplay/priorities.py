"""One priority for each row of a store."""

import threading
from collections.abc import Callable, Iterator

import numpy as np

from diskreplay.errors import CorruptStoreError
from diskreplay.storage.checkpoints import read_priorities
from diskreplay.storage.layout import MAX_IDS, Array
from diskreplay.storage.native import brief_kernel
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import Extent
from diskreplay.storage.table import Version
from diskreplay.sumtree import Tree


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
        self.writing = self.changed = False
        self._reader = reader
        self._end = 0  # The rows before it have their priorities.
        self._branch: int | None = None
        self._extents: list[Extent] = []
        self._seen: object = None

    def follow(self) -> Version:
        """Catch up with the store."""
        version = self._reader.latest()
        if version.key() != self._seen:
            with self.lock:
                if version.table.state.branch != self._branch or version.end < self._end:
                    version = self._rebase(version)
                self._advance(version)
                if not self.writing:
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
            self.changed = True

    def dump(self, keep: Callable[[bytes], None]) -> None:
        """For a commit: hand over the priorities, unless the last ones lead to the same."""
        if self.changed and self._branch == self._reader.current.table.state.branch:
            keep(self.encode())
            self.changed = False

    def settle(self) -> bool:
        """Before an edit, which the rule for new rows could not see through later.

        Returns whether there are any priorities to save.
        """
        if self._branch is None and not self._reader.latest().table.state.contents.priorities:
            return False
        self.follow()
        self.changed = True
        return True

    def forget(self) -> None:
        """After `clear`."""
        self._branch, self._seen, self.changed = None, None, False

    def _fill(self, first: int, values: Array) -> None:
        tree = Tree(_tree_size(len(values)))
        tree.cover(first, first + len(values))
        tree.fill(first, tree.end, lambda ids: values[ids - first])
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
        """Start from the saved priorities. A reader keeps its own for the rows that it knew."""
        own, known = self.values, self._end
        version, first, values = self._saved(version)
        table, low, end = version
        self._fill(first, values[: max(end - first, 0)])
        if self._branch is not None and not self.writing:
            for start, stop in _shared_ids(self._extents, table.extents):
                start, stop = max(start, low, own.first), min(stop, end, known)
                if start < stop > self._end:
                    self._advance(Version(table, low, stop))
                self.values.fill(start, stop, own.get)
        self._branch, self.changed = table.state.branch, False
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
