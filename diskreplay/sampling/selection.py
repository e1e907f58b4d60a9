"""Which ids of a store are the items of a view, kept up to date as the store changes."""

from functools import reduce
from weakref import WeakSet

import numpy as np

from diskreplay._native import bitmap, lookup
from diskreplay._native.bitmap import BY_EPISODE, BY_ROW, ITEMS, RANKS, SKIPPED, Ids
from diskreplay.common.types import Array
from diskreplay.fields.arrays import row_bytes
from diskreplay.sampling.filters import NO_FILTERS, EpisodeIds, Filters, RowFunction, Rows
from diskreplay.sampling.item_spec import Rule
from diskreplay.sampling.readable import ReadableStore
from diskreplay.sampling.table import KeptTable
from diskreplay.storage.evicted import Counter
from diskreplay.storage.extents import ExtentTable, RowRange
from diskreplay.storage.log import DROPPED

_NO_IDS = np.zeros(0, np.int64)
_PIECE_ROWS, _PIECE_BYTES = 1 << 16, 64 << 20


class Selection(Ids):
    """The rows that pass a rule and filters, in a bitmap if they are no range.

    It judges a row once, and an episode again only when that has changed. It starts afresh when
    episodes are dropped, a field that it has judged by is written, or a function of rows changes
    its answer for the oldest row that it kept. Callers hold the store's lock.
    """

    def __init__(self, rule: Rule | None, filters: Filters) -> None:
        self._filters, self.is_narrowed = filters, filters != NO_FILTERS
        self._rule = rule or (Rule() if filters.episodes or filters.tables else None)
        self._functions = [test for test in filters.rows if isinstance(test, RowFunction)]
        self._stride = rule.stride if rule else 1
        self._counter: Counter | None = None
        self._counted_since = 0
        self._table = KeptTable()
        self._oldest = 0  # No row before it has passed the tests of rows.
        self._seen: object = None
        self._rewind_count: int | None = None
        self._asked = {DROPPED}
        self._revisions: object = None
        self.peers: WeakSet[ReadableStore] = WeakSet()
        """The stores of the mixes that have it. It may outlive those, and keeps none open."""

    def refresh(self, store: ReadableStore, row_range: RowRange) -> Array | None:
        """Catch up. Gives the old rows that came into it or left it; `None` if any may have."""
        if (key := row_range.key()) == self._seen:
            return _NO_IDS
        table, first, end = row_range
        first = max(first, min(self._filters.since, end))
        if self._filters.newest is not None:
            first = max(first, end - self._filters.newest)
        rewind_count = table.state.rewind_count
        fresh = rewind_count != self._rewind_count or first < self.first or end < self.end
        if self._stride > 1:  # A stream that the store has forgotten is counted from 0 again.
            since = table.state.contents.evicted.since
            fresh, self._counted_since = fresh or since != self._counted_since, since
        if table.log:
            fresh |= self._revised(table) != (self._revisions or ((), {}))
            self._rule = self._rule or (Rule() if table.has_drops else None)
        self._rewind_count = self._seen = None  # So that after an interrupt it starts afresh.
        flipped = _NO_IDS
        if fresh:
            self._table = KeptTable()
        if self._rule or self._filters.rows:
            if fresh or not self._judge_rows(store, row_range, first):
                self.end, self._stamp, self._oldest = row_range.first, -1, first
                self._base, self._words = 0, np.zeros((RANKS + 1, 0), np.int64)
                self._counter = None
                self._judge_rows(store, row_range, first, in_doubt=not fresh)
                fresh = True
            flipped = self._update(store, row_range, first)
        self.first, self.end = first, end
        self._revisions = self._revised(table) if table.log else None
        self._rewind_count, self._seen = rewind_count, key
        return None if fresh else flipped

    def judge_oldest(self, store: ReadableStore, row_range: RowRange) -> None:
        """For a store that stands still while others with the same function get rows."""
        if row_range.key() == self._seen and self.first < self.end:
            was_kept = self._oldest_kept(self.first)
            ids = np.full(2, self._oldest if was_kept else self.first)
            rows = Rows(store, row_range, ids, self._asked)
            if all(test(rows)[0] for test in self._filters.rows) != was_kept:
                self._rewind_count = self._seen = None

    def _oldest_kept(self, first: int) -> bool:
        """Find the oldest row from `first` on that passed the tests of rows, if there is one."""
        start, stop = max(self._oldest, first) - self._base, self.end - self._base
        self._oldest = self._base + bitmap.next_set(self._words[BY_ROW], start, stop)
        return bool(self._oldest < self.end)

    def _revised(self, table: ExtentTable) -> object:
        """Changes when episodes are dropped, or a field that a filter has read is written."""
        assert table.log
        names = self._asked if table.has_drops else self._asked - {DROPPED}
        return table.schema_version, {name: at for name in names if (at := table.log.edited(name))}

    def frozen(self) -> "Selection":
        """A copy that stays as this one is now."""
        copy = Selection(None, NO_FILTERS)
        copy.first, copy.end = self.first, self.end
        if self.members:
            copy._use(self._words.copy(), self._base)
        return copy

    def _update(self, store: ReadableStore, row_range: RowRange, first: int) -> Array:
        """Combine the verdicts on episodes and on rows. Gives the old rows that changed."""
        end, known = row_range.end, self.end
        words, base, front, back = self._words, self._base, first, known
        if self._rule:
            front, back = self._judge_episodes(store, row_range, self._rule)
            if self._stride > 1:
                self._mark_strides(row_range, max(known, first), self._rule.cross_episodes)
        planes = BY_EPISODE if self._rule else BY_ROW, BY_ROW if self._filters.rows else BY_EPISODE
        bits = (id - base for id in (first, front, min(back, known), known, end))
        return bitmap.recount(words, *planes, *bits) + base

    def _judge_rows(
        self, store: ReadableStore, row_range: RowRange, first: int, in_doubt: bool = False
    ) -> bool:
        """Take in the new rows. False if the verdicts on the old ones are found to be outdated.

        After that, or if the rows take several calls, it is `in_doubt` that each is judged alone.
        """
        self._make_room(row_range.first, row_range.end)
        if not self._filters.rows:
            return True
        words, base, start = self._words[BY_ROW], self._base, max(self.end, first)
        step, again, was_kept = _PIECE_ROWS, 0, False
        if self._functions:
            step = min(step, 1 + _PIECE_BYTES // row_bytes(store.schema().codecs.values()))
            again, was_kept = int(first < start), self._oldest_kept(first)
        doubted = self._functions if in_doubt or row_range.end - start > step else []
        samples = {}
        for low in range(start, row_range.end, step):
            ids = np.arange(low - again, min(low + step, row_range.end))
            if again:  # In the same call as the new ones, where it costs next to nothing.
                ids[0] = self._oldest if was_kept else first
            rows = Rows(store, row_range, ids, self._asked)
            masks = {test: test(rows) for test in self._filters.rows}
            for test in doubted:
                if test not in samples and masks[test].any() and not masks[test].all():
                    samples[test] = rows, masks[test].copy()
            passing = reduce(np.logical_and, masks.values())
            if again and passing[0] != was_kept:
                return False
            bitmap.set_run(words, low - base, passing[again:])
            again = 0
        for test, sample in samples.items():  # Last, so that a seeded function's draws stay.
            test.check_alone(*sample)
        return True

    def _mark_strides(self, row_range: RowRange, start: int, in_stream: bool) -> None:
        """Mark the rows from `start` on that lie between strides."""
        self._counter = counter = row_range.table.counted(start, self._counter)
        for low, headers in row_range.headers(start, row_range.end):
            between = counter.count(headers, in_stream) % self._stride != 0
            bitmap.set_run(self._words[SKIPPED], low - self._base, between)

    def _judge_episodes(
        self, store: ReadableStore, row_range: RowRange, rule: Rule
    ) -> tuple[int, int]:
        """Judge the episodes that changed. Gives a range of ids in which no verdict did."""
        filters, (extents, first, end), flipped = self._filters, row_range, _NO_IDS
        if filters.tables:  # One new episode can change the answer for any other.
            flipped = self._table.ask(store, row_range, "passing", filters.tables, self.peers)
        # Only now, since the user's function may have moved the index on.
        index = store.index.refresh(row_range, endings=rule.complete)
        reach = rule.followers * rule.cross_episodes
        episodes = index.changed_since(self._stamp, self.end, reach)
        if len(flipped):
            episodes = np.append(episodes, index.locate(extents, flipped)[lookup.EPISODE_AT])
        passing = np.ones(len(episodes), np.bool_)
        if filters.tables or filters.episodes:
            records = lookup.copy_records(episodes)
            if filters.tables:
                passing = self._table.answers("passing", records["head"])
            for test in filters.episodes:
                if isinstance(test, EpisodeIds):
                    test.refresh(index, row_range)
                passing &= test(records)
        self._stamp, words = index.stamp, self._words[BY_EPISODE]
        return bitmap.mark(
            words, self._base, index.address, episodes, passing, rule, filters.sides, first, end
        )

    def _make_room(self, first: int, end: int) -> None:
        if ((end - self._base) >> 6) + 1 >= self._words.shape[1]:
            kept, base = self._words[:, (first - self._base) >> 6 :], first - first % 64
            words = np.zeros((len(kept), ((end - base) >> 6) * 5 // 4 + 16), np.int64)
            words[:, : kept.shape[1]] = kept
            self._use(words, base)

    def _use(self, words: Array, base: int) -> None:
        items, ranks = (words[row].ctypes.data - base // 8 for row in (ITEMS, RANKS))
        self._words, self._base, self.members, self.ranks = words, base, items, ranks
