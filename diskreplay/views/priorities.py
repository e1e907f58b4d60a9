"""One priority for each row of a store, and the sum trees that views draw from."""

import threading
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from diskreplay.errors import CorruptStoreError
from diskreplay.storage.checkpoints import read_priorities
from diskreplay.storage.layout import MAX_IDS, Array
from diskreplay.storage.native import brief_kernel
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import Extent
from diskreplay.storage.table import Version
from diskreplay.views.items import Rule, items_for
from diskreplay.views.trees import Tree

_PIECE = 1 << 18


def _pieces(start: int, stop: int) -> Iterator[Array]:
    for low in range(start, stop, _PIECE):
        yield np.arange(low, min(low + _PIECE, stop))


def _tree_size(rows: int) -> int:
    # From the rows alone, not from their history, so that a restored store draws the same.
    return 1 << max(rows - 1, 0).bit_length()


@brief_kernel
def are_valid(values: Array) -> bool:
    valid = True
    for value in values:
        valid &= 0 <= value < np.inf
    return valid


@brief_kernel
def _all_within(ids: Array, first: int, end: int) -> bool:
    within = True
    for id in ids:
        within &= first <= id < end
    return within


def parse(data: bytes) -> tuple[int, Array]:
    """The first id and the priorities that `Priorities.encode` wrote."""
    first, values = int.from_bytes(data[:8], "little"), np.frombuffer(data[8:], "<f8").copy()
    if first > MAX_IDS or not are_valid(values):
        raise ValueError("these are not priorities")
    return first, values


class Masses:
    """`priority ** alpha` for the rows that are items of one kind of view, and 0 for others."""

    def __init__(self, rule: Rule | None, alpha: float) -> None:
        self._rule, self._alpha = rule, alpha
        self._values: Tree | None = None

    def follow(self, values: Tree, window: Version) -> None:
        _, first, end = window
        fresh = values is not self._values
        self._values = None  # If this is interrupted, the next call starts again.
        if fresh:
            self.items, self.tree = items_for(self._rule), Tree(values.size, self._alpha)
        for ids in _pieces(self.items.first, min(first, self.items.end)):
            self.tree.assign(ids, np.zeros(len(ids)))
        front, back = self.items.follow(window)
        for ids in (*_pieces(first, front), *_pieces(back, end)):
            self.assign(ids, values.get(ids))
        self._values = values

    def assign(self, ids: Array, values: Array) -> None:
        self.tree.assign(ids, values * self.items.contains(ids) if self._rule else values)


class Priorities:
    """The priorities as one handle knows them. Callers hold `lock`.

    New rows get theirs only when someone looks, which gives the same values as at each `add`:
    the first of them has the highest priority, and so passes it on to the rest.
    """

    def __init__(self, reader: Reader) -> None:
        self.lock = threading.RLock()
        self.writing = False
        self._reader = reader
        self._masses: dict[object, weakref.ref[Masses]] = {}
        self._last_used: Masses | None = None
        self._values = Tree(1)
        self._first = self._end = 0
        self._branch: int | None = None
        self._extents: list[Extent] = []
        self._moment: object = None
        self._changed = False

    def masses(self, rule: Rule | None, alpha: float) -> Masses:
        known = self._masses.get((rule, alpha))
        masses = known() if known else None
        if masses is None:
            masses = Masses(rule, alpha)
            self._masses = {key: known for key, known in self._masses.items() if known()}
            self._masses[rule, alpha] = weakref.ref(masses)
            self._moment = None
        self._last_used = masses  # So that a view made anew for each sample is cheap.
        return masses

    def _masses_in_use(self) -> list[Masses]:
        return [masses for known in self._masses.values() if (masses := known())]

    def follow(self) -> Version:
        """Catch up with the store."""
        window = self._reader.latest()
        table, first, end = window
        moment = (first, end, table.state.branch, table.notes.open)
        if moment != self._moment:
            if table.state.branch != self._branch or end < self._end:
                window = self._rebase(window)
            self._advance(window)
            for masses in self._masses_in_use():
                masses.follow(self._values, window)
            if not self.writing:
                self._extents = window[0].extents
            self._moment = moment
        return window

    def update(self, ids: Array, values: Array) -> None:
        self.follow()
        if not _all_within(ids, self._first, self._end):
            present = (ids >= self._first) & (ids < self._end)
            ids, values = ids[present], values[present]
        try:
            self._values.assign(ids, values)
            for masses in self._masses_in_use():
                masses.assign(ids, values)
        finally:
            self._changed |= ids.size > 0  # Last, since a signal handler may commit meanwhile.

    def encode(self) -> bytes:
        values = self._values.get(np.arange(self._first, self._end))
        return self._first.to_bytes(8, "little") + values.tobytes()

    def replace(self, first: int, values: Array) -> None:
        """Take these for the rows that they cover. Later rows are new again."""
        _, low, end = self.follow()
        start = min(max(first, low), end)
        stop = min(max(first + len(values), start), end)
        known = np.ones(stop - low)
        known[start - low :] = values[start - first : stop - first]
        self._fill(low, known)
        self._changed = True

    def dump(self, keep: Callable[[bytes], None]) -> None:
        """For a commit: hand over the priorities, unless the last ones lead to the same."""
        if self._changed and self._branch == self._reader.current.table.state.branch:
            keep(self.encode())
            self._changed = False

    def settle(self) -> bool:
        """Before an edit, which the rule for new rows could not see through later.

        Returns whether there are any priorities to save.
        """
        if self._branch is None and not self._reader.latest().table.state.contents.priorities:
            return False
        self.follow()
        self._changed = True
        return True

    def forget(self) -> None:
        """After `clear`."""
        self._branch, self._moment, self._changed = None, None, False

    def _fill(self, first: int, values: Array) -> None:
        tree = Tree(_tree_size(len(values)))
        for ids in _pieces(first, first + len(values)):
            tree.assign(ids, values[ids - first])
        self._values, self._first, self._end, self._moment = tree, first, first + len(values), None

    def _advance(self, window: Version) -> None:
        table, first, end = window
        capacity = table.state.contents.capacity or MAX_IDS
        # If the ring is not full, then rows went by `clear`, not to make room for new ones.
        self._evict(
            self._end + 1 - capacity if end > self._end and end - first == capacity else first
        )
        highest = self._values.root or 1.0
        self._evict(first)
        if _tree_size(end - first) != self._values.size:
            kept = self._values.get(np.arange(first, max(self._end, first)))
            self._fill(first, np.pad(kept, (0, end - first - len(kept)), constant_values=highest))
        for ids in _pieces(max(self._end, first), end):
            self._values.assign(ids, np.full(len(ids), highest))
        self._first, self._end = first, end

    def _evict(self, first: int) -> None:
        for ids in _pieces(self._first, min(first, self._end)):
            self._values.assign(ids, np.zeros(len(ids)))
        self._first = max(self._first, min(first, self._end))

    def _rebase(self, window: Version) -> Version:
        """Start from the saved priorities. A reader keeps its own for the rows that it knew."""
        own, known_first, known_end = self._values, self._first, self._end
        window, first, values = self._saved(window)
        table, low, end = window
        self._fill(first, values[: max(end - first, 0)])
        if self._branch is not None and not self.writing:
            for start, stop in _shared_ids(self._extents, table.extents):
                start, stop = max(start, low, known_first), min(stop, end, known_end)
                if start < stop:
                    if stop > self._end:
                        self._advance(Version(table, low, stop))
                    ids = np.arange(start, stop)
                    self._values.assign(ids, own.get(ids))
        self._branch, self._changed = table.state.branch, False
        return window

    def _saved(self, window: Version) -> tuple[Version, int, Array]:
        while True:
            contents = window[0].state.contents
            try:
                data = read_priorities(self._reader.folder, contents)
                first, values = parse(data) if data else (window[1], np.zeros(0))
                if first > window[1]:
                    raise ValueError("it does not cover the store's rows")
                return window, first, values
            except ValueError as error:
                path = self._reader.folder / str(contents.priorities)
                raise CorruptStoreError(f"{path} is damaged: {error}") from None
            except CorruptStoreError:
                # A live writer may have saved newer ones, and deleted these.
                window = self._reader.latest()
                if window[0].state.contents.priorities == contents.priorities:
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
