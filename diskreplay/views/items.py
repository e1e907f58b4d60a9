"""Which ids are the items of a view: all of them, or those in an index kept up to date."""

from typing import NamedTuple

import numpy as np

from diskreplay.storage.layout import Array
from diskreplay.storage.state import Notes
from diskreplay.storage.table import Table, Version
from diskreplay.views import bits
from diskreplay.views.links import NONE


class Rule(NamedTuple):
    """What makes a row an item: that enough rows follow it, or that it heads an episode."""

    followers: int = 0
    or_terminated: bool = False
    heads: bool = False
    complete: bool = False


class Items:
    """Every row is an item."""

    def __init__(self) -> None:
        self.first = self.end = self.count = 0

    def follow(self, window: Version) -> tuple[int, int]:
        """Catch up. Of the ids that stay, only those below one and from the other have changed."""
        known = self.end
        _, self.first, self.end = window
        self.count = self.end - self.first
        return self.first, max(known, self.first)

    def select(self, positions: Array) -> Array:
        return positions + self.first

    def contains(self, ids: Array) -> Array:
        return (ids >= self.first) & (ids < self.end)


class Index(Items):
    """Two bits of memory for each row. It reads each row once, and then only the new ones."""

    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self._rule = rule
        self._moment: object = None
        self._reset(0, -1)

    def _reset(self, first: int, branch: int) -> None:
        self.first = self.end = first
        self._base, self._branch = first - first % 64, branch
        self.words, self._ranks = np.zeros(1, np.int64), np.zeros(2, np.int64)
        self._open: dict[int, tuple[int, int]] = {}
        self._notes: tuple[Notes, Notes] | None = None

    def follow(self, window: Version) -> tuple[int, int]:
        table, first, end = window
        # Not the table itself, which would keep the chunks of an idle view on disk.
        moment = (first, end, table.state.branch, table.notes if self._rule.complete else None)
        if moment == self._moment:
            return first, end
        if table.state.branch != self._branch or not self.first <= first <= self.end <= end:
            self._reset(first, table.state.branch)
        self._branch, self._moment = -1, None  # If this is interrupted, the next call starts again.
        self._make_room(first, end)
        front, back = first, self.end
        for start, run in table.headers(self.end, end):
            back = min(back, self._scan(table, first, start, start + len(run)))
        if self._rule.complete:
            back = min([back, *self._leave_out_open(table, first, end)])
        elif self._rule.heads and self.first < first < end:
            front = min(self.end, first + table.reach(end))
            self._scan(table, first, first, front)
        places = (id - self._base for id in (first, front, back, end))
        self.count = bits.recount(self.words, self._ranks, *places)
        self.first, self.end, self._branch, self._moment = first, end, table.state.branch, moment
        return front, back

    def _make_room(self, first: int, end: int) -> None:
        if (end - self._base) >> 6 < len(self.words):
            return
        dropped = (first - self._base) >> 6
        self._base += 64 * dropped
        size = ((end - self._base) >> 6) * 5 // 4 + 16
        words, ranks = self.words[dropped:], self._ranks[dropped:]
        self.words = np.pad(words, (0, size - len(words)))
        self._ranks = np.pad(ranks, (0, size + 1 - len(ranks)))

    def _scan(self, table: Table, first: int, start: int, stop: int) -> int:
        rule, shared = self._rule, (table.array, self.words, self._base, first, start, stop)
        if rule.heads:
            bits.mark_heads(*shared, rule.complete)
            return start
        return bits.mark_followed(*shared, rule.followers, rule.or_terminated)

    def _leave_out_open(self, table: Table, first: int, end: int) -> list[int]:
        """Clear the heads of open episodes, and set those that have closed. Returns both."""
        known = self._notes[1] if self._notes and self._notes[0] is table.notes else None
        episodes = table.open_episodes(end, known if known and known.end >= first else None)
        self._notes = table.notes, Notes(end, list(episodes.items()))
        lasts = np.array(list(episodes.values()), np.int64)
        pairs = np.array([self._open.get(s, (NONE, NONE)) for s in episodes], np.int64)
        heads = bits.find_heads(table.array, first, lasts, pairs.reshape(-1, 2)).tolist()
        before = {head for _, head in self._open.values()}
        self._open = dict(zip(episodes, zip(episodes.values(), heads, strict=True), strict=True))
        changed = [head for head in before ^ set(heads) if head >= first]
        for head in changed:
            self.words.view(np.uint64)[(head - self._base) >> 6] ^= np.uint64(1 << head % 64)
        return changed

    def select(self, positions: Array) -> Array:
        first, end = self.first - self._base, self.end - self._base
        return bits.select(self.words, self._ranks, first, end, positions) + self._base

    def contains(self, ids: Array) -> Array:
        found = super().contains(ids)
        places = ids[found] - self._base
        found[found] = self.words[places >> 6] >> (places & 63) & 1
        return found


def items_for(rule: Rule | None) -> Items:
    return Index(rule) if rule else Items()
