"""`Cursor`: which of one store's items a queue has delivered, and how many it has missed."""

import base64
import json
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from diskreplay._native import lookup
from diskreplay._native.bitmap import Ids
from diskreplay.common.types import Array
from diskreplay.sampling.bitset import BitSet
from diskreplay.sampling.episodes import are_complete
from diskreplay.sampling.item_spec import Rule
from diskreplay.sampling.places import Places
from diskreplay.sampling.query import Part
from diskreplay.storage.extents import RowRange
from diskreplay.storage.layout import FIRST, LOW_BITS


class History(NamedTuple):
    """While this stays the same, each id of a store names the same row."""

    generation: int
    rewind_count: int
    rewound: int
    """How many ids have been wound back."""


@dataclass
class Cursor:
    """What the last `look` found, and what was delivered since. Callers hold the store's lock."""

    first: int
    end: int
    base: int
    """No id below it is still to come."""
    done: BitSet = field(default_factory=BitSet)
    waiting: BitSet = field(default_factory=BitSet)
    """The items that are not `done`."""
    missed: int = 0
    open_heads: list[int] = field(default_factory=list)
    """If the items are complete episodes: the first ids of those that may become items."""
    started: int = 0
    """The store's count of episodes."""
    history: History | None = None
    places: Places = field(default_factory=Places)

    def saved(self) -> str:
        text = json.dumps(vars(self), default=lambda part: part.saved())
        return base64.b64encode(zlib.compress(text.encode())).decode()

    @classmethod
    def parse(cls, saved: str) -> "Cursor":
        plain = json.loads(zlib.decompress(base64.b64decode(saved)))
        plain |= {name: BitSet.parse(plain[name]) for name in ("done", "waiting")}
        plain |= {"history": History(*plain["history"]), "places": Places.parse(plain["places"])}
        return cls(**plain)

    def is_rewound(self, rows: RowRange) -> bool:
        """Whether ids may name other rows than at the last look."""
        return not self.history or self.history.rewind_count != rows.rewind_count

    def mark(self, ids: Array) -> None:
        """Note these items as delivered."""
        if delivered := BitSet.of(ids):
            self.done, self.waiting = self.done | delivered, self.waiting - delivered
            self._move_to(self.done.first_absent(self.base))

    def _move_to(self, base: int) -> None:
        if base > self.base:
            self.base = base
            self.done, self.waiting = self.done.since(base), self.waiting.since(base)

    def look(self, part: Part, rule: Rule, rows: RowRange, items: Ids, haste: int = 0) -> None:
        """Catch up with the store.

        If it has lost items since the last look, also give up on `haste` times as many rows.
        """
        (table, first, end), newest = rows, part.filters.newest
        kept = first = first if newest is None else max(first, end - newest)
        if haste and self.waiting.within(self.base, first):
            kept = min(first + haste * (first - self.first), (first + end) // 2)
        if kept > self.first:
            self._count_missed(part, rule, rows, kept)
            self.places.give_up_before(rows, kept)

        history = History(table.state.generation, table.state.rewind_count, table.state.rewound)
        unseen = self.places.note_writers(rows)
        if self.history and (history != self.history or end < self.end or first < self.first):
            done = self.done | BitSet.span(self.first, self.base)
            self.base, self.done = first, self.places.carry_over(done, rows, first, unseen)
        self._move_to(max(kept, min(part.filters.since, end)))

        if rule.heads and not rule.complete and self.history:
            # Eviction gives an episode a new first row, which does not make it a new item.
            self.done |= _new_heads(rows) - self.waiting
        self.waiting = BitSet.selected(items, self.base) - self.done
        self.first, self.end, self.history = first, end, history
        self.places.note_rows(rows)
        if rule != Rule() and rows.first < end:
            self.started = int(table.header(end - 1)["episodes"])
        if rule.complete:
            self.open_heads = [head for head in _open_heads(part, rows) if head >= self.base]

    def _count_missed(self, part: Part, rule: Rule, rows: RowRange, first: int) -> None:
        """Count the items before `first`: those that it saw, and an estimate of any others."""
        seen = first
        if self.history and self.places.is_beyond(rows, first):
            seen = min(self.end - max(rows.table.state.rewound - self.history.rewound, 0), first)
            if (unseen := first - max(seen, part.filters.since)) >= 0:
                self.missed += self._items_among(part, rule, rows, first, unseen)
        self.missed += len(self.waiting.within(self.base, seen))
        self.missed += sum(head < seen for head in self.open_heads)

    def _items_among(self, part: Part, rule: Rule, rows: RowRange, first: int, count: int) -> int:
        """About how many items the `count` evicted rows before `first` had."""
        if rule == Rule() or first == rows.end:
            return count
        least, found = min(count, 1), part.store.index.refresh(rows).episodes()[1]
        started = (int(rows.table.header(first)["episodes"]) - self.started) % (1 << 32)
        started -= int(found["whole"][found["head"] == first].any())
        if rule.heads:
            return min(started, count)
        if not (rule.cross_episodes or rule.or_terminated):
            # An episode's last rows start no item, and those of a few are still there.
            count += int(found["length"][~found["whole"]].clip(max=rule.followers).sum())
            lengths = found["length"][are_complete(found)]
            items = -((rule.followers - lengths).clip(max=0) // rule.stride)
            spare = (lengths - items * rule.stride).mean() if len(lengths) else rule.followers
            count -= int(started * spare)
        return max(count // rule.stride, least)


def _new_heads(rows: RowRange) -> BitSet:
    """The first rows of the episodes that have lost their start."""
    heads = BitSet()
    for headers in rows.table.cut_off(rows.first, rows.end):
        offsets = headers["id"][headers["flags"] & FIRST == 0] - np.int64(rows.first)
        heads |= BitSet.of(rows.first + (offsets & LOW_BITS))
    return heads


def _open_heads(part: Part, rows: RowRange) -> list[int]:
    """The first ids of the open episodes that still have their start."""
    lasts = np.array([*rows.open_episodes().values()], np.int64)
    episodes = part.store.index.refresh(rows).locate(rows.table, lasts)[lookup.EPISODE_AT]
    found = lookup.copy_records(episodes[episodes != 0])
    return list(found["head"][found["whole"]].tolist())
