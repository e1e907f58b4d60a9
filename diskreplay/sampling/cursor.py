"""`Cursor`: which of one store's items a queue has delivered, and how many it has missed."""

import base64
import ctypes
import json
import zlib
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from diskreplay._native import lookup
from diskreplay._native.bitmap import Ids
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.sampling.episodes import EpisodeIndex, are_complete
from diskreplay.sampling.item_spec import Rule
from diskreplay.sampling.query import Part
from diskreplay.storage.extents import RowRange
from diskreplay.storage.layout import FIRST, LOW_BITS
from diskreplay.storage.state import Extent, clip

_SETS = ("done", "waiting")


def _ones(count: int) -> int:
    return (1 << max(count, 0)) - 1


def _without(members: int, others: int) -> int:
    """As `members & ~others`, which is slower for going through negative numbers."""
    return members ^ members & others if others else members


def _listed(members: int, base: int) -> Array:
    packed = np.frombuffer(members.to_bytes(members.bit_length() + 7 >> 3, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little").view(np.bool_)) + base


class History(NamedTuple):
    """While this stays the same, each id of a store names the same row."""

    generation: int
    rewind_count: int
    rewound: int
    """How many ids have been wound back."""


@dataclass
class Cursor:
    """A set of ids is an int, whose lowest bit stands for `base`. Callers hold the store's lock.

    After `pop` or `restore` an id may name another row, so what has been delivered is carried over
    by each row's *place*: its chunk and its slot, which no other row ever has.
    """

    first: int
    end: int
    """These two are the store's ids at the last look."""
    base: int
    """No id below it is still to come."""
    done: int = 0
    waiting: int = 0
    """The items that are not `done`."""
    missed: int = 0
    heads: list[int] = field(default_factory=list)
    """The first ids of the open episodes, if the items are complete episodes."""
    started: int = 0
    """The store's count of episodes."""
    history: History | None = None
    generations: list[int] = field(default_factory=list)
    """Those of all the rows that it has seen."""
    extents: list[Extent] = field(default_factory=list)
    """Where the rows lay at the last look."""
    floor: list[int] = field(default_factory=lambda: [0, 0])
    """The rows before this place were evicted, and do not come again if they are restored."""
    ceiling: list[int] = field(default_factory=lambda: [0, 0])
    """The place of the next row."""
    away: dict[int, int] = field(default_factory=dict)
    """By chunk: the slots that were delivered, and that a `restore` may bring back."""

    def saved(self) -> str:
        plain = vars(self) | {name: hex(getattr(self, name)) for name in _SETS}
        plain["away"] = [(chunk, hex(slots)) for chunk, slots in self.away.items()]
        return base64.b64encode(zlib.compress(json.dumps(plain).encode())).decode()

    @classmethod
    def parse(cls, saved: str) -> "Cursor":
        plain = json.loads(zlib.decompress(base64.b64decode(saved)))
        plain["away"] = {chunk: int(slots, 16) for chunk, slots in plain["away"]}
        plain["history"] = History(*plain["history"])
        plain["extents"] = [Extent(*extent) for extent in plain["extents"]]
        return cls(**plain | {name: int(plain[name], 16) for name in _SETS})

    def _set_of(self, ids: Array) -> int:
        if not (len(ids) and len(ids := ids[ids >= self.base])):
            return 0
        low = int(ids.min())
        mask = np.zeros(ids.max() + 1 - low, np.bool_)
        mask[ids - low] = True
        return int.from_bytes(np.packbits(mask, bitorder="little"), "little") << low - self.base

    def oldest(self, part: Part, rows: RowRange, count: int, but: Array) -> Array:
        """The first `count` waiting items `but` some, by the rows that made them items.

        While the store has a writer, it leaves out those that later rows may yet fill out.
        """
        if not (items := _without(self.waiting, self._set_of(but))):
            return but[:0]
        rule = _rule(part)
        needs, reach = MAX_IDS if rule.complete else rule.followers, _reach(part, rule)
        waits = reach > needs and part.store.has_writer()
        low, width = (items ^ items - 1).bit_length() - 1, count
        while True:
            is_all = low + width >= items.bit_length()
            ids = _listed(
                items >> low & _ones(min(width, items.bit_length() - low)), self.base + low
            )
            if needs or waits:
                index = part.store.index.refresh(rows, endings=True)
                places = index.locate(rows.table, ids)
                lasts = _ahead(places, ids, needs, part.spec.cross_episodes)[0]
                # One that ends beyond these ids may be younger than one that starts there.
                ready = is_all | (lasts < self.base + low + width)
                if waits:
                    ready &= ~_unfinished(index, rows, places, ids, reach, part.spec.cross_episodes)
                ids = ids[ready][lasts[ready].argsort(kind="stable")]
            if is_all or len(ids) >= count:
                return ids[:count]
            width *= 2

    def mark(self, ids: Array) -> None:
        """Note these items as delivered."""
        if delivered := self._set_of(ids):
            self.done, self.waiting = self.done | delivered, _without(self.waiting, delivered)
            self._move_to(self.base + (self.done ^ self.done + 1).bit_length() - 1)

    def _move_to(self, base: int) -> None:
        if (shift := base - self.base) > 0:
            self.base, self.done, self.waiting = base, self.done >> shift, self.waiting >> shift

    def look(self, part: Part, rows: RowRange, items: Ids, haste: int = 0) -> None:
        """Catch up with the store.

        If it has lost items since the last look, also give up on `haste` times as many rows.
        """
        (table, stored, end), rule = rows, _rule(part)
        stored = max(stored, end - (end if part.filters.newest is None else part.filters.newest))
        first = stored
        if haste and self._waiting_before(first):
            first = min(first + haste * (first - self.first), (first + end) // 2)
        history = History(table.state.generation, table.state.rewind_count, table.state.rewound)
        if first > self.first:
            self._count_missed(part, rule, rows, first)
            self.floor = max(self.floor, _place(rows, first))
        unseen = self._note_generations(rows)
        if self.history and (history != self.history or end < self.end or stored < self.first):
            self._carry_over(rows, stored, unseen)
        self._move_to(first)
        if rule.heads and not rule.complete and self.history:
            # Eviction gives an episode a new first row, which does not make it a new item.
            for headers in table.cut_off(rows.first, end):
                offsets = headers["id"][headers["flags"] & FIRST == 0] - np.int64(rows.first)
                self.done |= self._set_of(rows.first + (offsets & LOW_BITS)) & ~self.waiting
        self.waiting = _without(_members(items, self.base), self.done)
        self.first, self.end, self.history = stored, end, history
        self.extents = table.closed_at(end)
        self.ceiling = _place(rows, end)
        if rule != Rule() and rows.first < end:
            self.started = int(table.header(end - 1)["episodes"])
        if rule.complete:
            lasts = np.array([*rows.open_episodes().values()], np.int64)
            episodes = part.store.index.refresh(rows).locate(table, lasts)[lookup.EPISODE_AT]
            found = lookup.copy_records(episodes[episodes != 0])
            self.heads = found["head"][found["whole"] & (found["head"] >= self.base)].tolist()

    def _count_missed(self, part: Part, rule: Rule, rows: RowRange, first: int) -> None:
        known = first
        if self.history and _place(rows, first) >= self.ceiling:
            # Rows may have come and gone unseen.
            known = min(self.end - max(rows.table.state.rewound - self.history.rewound, 0), first)
            if (count := first - max(known, part.filters.since)) >= 0:
                self.missed += self._items_among(part, rule, rows, first, count)
        self.missed += self._waiting_before(known) + sum(head < known for head in self.heads)

    def _waiting_before(self, id: int) -> int:
        return (self.waiting & _ones(min(id, self.end) - self.base)).bit_count()

    def _items_among(self, part: Part, rule: Rule, rows: RowRange, first: int, count: int) -> int:
        """About how many items the `count` evicted rows before `first` had."""
        if rule == Rule() or first == rows.end:
            return count
        least, found = min(count, 1), part.store.index.refresh(rows).episodes()[1]
        header = rows.table.header(first)
        started = (int(header["episodes"]) - self.started) % (1 << 32)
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

    def _note_generations(self, rows: RowRange) -> int:
        """Gives the id from which the rows are of writers that no look has seen a row of."""

        def of(id: int) -> int:
            return int(rows.table.header(id)["generation"])

        start = rows.end
        if rows.table.state.generation in self.generations:
            return start
        while start > rows.first and of(start - 1) not in self.generations:
            self.generations.append(of(start - 1))
            start = bisect_left(
                range(start), True, rows.first, key=lambda id: of(id) == self.generations[-1]
            )
        return start

    def is_rewound(self, rows: RowRange) -> bool:
        """Whether ids may name other rows than at the last look."""
        return not self.history or self.history.rewind_count != rows.rewind_count

    def _carry_over(self, rows: RowRange, first: int, unseen: int) -> None:
        """Make `done` right for the rows that the ids name now."""
        away = dict(self.away)
        behind = self.base - self.first
        done = self.done << behind | _ones(behind)
        for chunk, slot, start, count in clip(self.extents, self.first, self.end):
            away[chunk] = away.get(chunk, 0) | (done >> start - self.first & _ones(count)) << slot
        # A later writer reuses the places of any rows that a loss of power took.
        last, limit = _place(rows, unseen)
        away[last] = away.get(last, 0) & _ones(limit)
        away = {chunk: slots for chunk, slots in away.items() if self.floor[0] <= chunk <= last}
        self.waiting = self.waiting << max(self.base - first, 0) >> max(first - self.base, 0)
        self.base, self.done = first, 0
        for chunk, slot, start, count in rows.table.clip(first, rows.end):
            slots = away.get(chunk, 0) | _ones(self.floor[1] * (chunk == self.floor[0]))
            slots = -1 if chunk < self.floor[0] else slots
            self.done |= (slots >> slot & _ones(count)) << start - first
            away[chunk] = away.get(chunk, 0) & ~(_ones(count) << slot)
        self.away = {chunk: slots for chunk, slots in away.items() if slots}


def _rule(part: Part) -> Rule:
    roles = part.store.schema().roles
    if part.spec.gamma is not None and roles["obs"] and not roles["next_obs"]:
        return Rule(followers=1, or_terminated=True)
    return part.spec.rule or Rule()


def _reach(part: Part, rule: Rule) -> int:
    """How many rows after its own an item reads, once they are there."""
    spec = part.spec
    if part.hindsight or (spec.every and spec.every.to_last):
        return MAX_IDS
    spans = [steps for steps in (spec.every, *dict(spec.windows).values()) if steps]
    return max([spec.n_step - 1 + rule.or_terminated, *(max(s.offsets) for s in spans)])


def _ahead(places: Array, ids: Array, steps: int, cross_episodes: bool) -> tuple[Array, Array]:
    """The row so many steps after each of these, or else the nearest; and which fall short."""
    found = lookup.fill_slots(places, ids, np.array([steps]), np.array([-1, 0]), cross_episodes)
    return found[0], found[1] < 0


def _unfinished(
    index: EpisodeIndex, rows: RowRange, places: Array, ids: Array, reach: int, cross_episodes: bool
) -> Array:
    """Which of these items lack a row that may still be written."""
    short = _ahead(places, ids, reach, cross_episodes)[1]
    own = lookup.copy_records(places[lookup.EPISODE_AT, short])
    if not cross_episodes:
        short[short] = own["ending"] == lookup.OPEN
    elif (
        len(own) and rows.has_drops
    ):  # A stream never ends, but no item reads on past a dropped episode.
        episodes = lookup.copy_records(index.changed_since())
        for dropped in episodes[episodes["dropped"] & (episodes["head"] > own["head"].min())]:
            short &= (index.streams(places) != dropped["stream"]) | (ids > dropped["head"])
    return short


def _place(rows: RowRange, id: int) -> list[int]:
    extents = rows.table.extents
    if not extents:
        return [*rows.table.state.cursor[:2]]
    chunk, slot, first, _ = extents[max(bisect_right(extents, id, key=lambda e: e.first) - 1, 0)]
    return [chunk, slot + id - first]


def _members(items: Ids, base: int) -> int:
    """The items from `base` on, as a set."""
    first = max(items.first, base)
    members = _ones(items.end - first)
    if items.members and members:
        words = ctypes.string_at(items.members + first // 8, (items.end + 7) // 8 - first // 8)
        members &= int.from_bytes(words, "little") >> first % 8
    return members << first - base if first > base else members
