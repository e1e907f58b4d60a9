"""`Places`: lets a queue know the rows that it delivered, after `pop` or `restore`.

An id may name another row then. A row's *place*, its chunk and its slot, is never another's, and
later rows have later places.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import Any

from diskreplay.sampling.bitset import BitSet
from diskreplay.storage.extents import RowRange
from diskreplay.storage.state import Extent


@dataclass
class Places:
    extents: list[Extent] = field(default_factory=list)
    """Where the rows lay at the last look."""
    floor: list[int] = field(default_factory=lambda: [0, 0])
    """The rows before this place were evicted, and do not come again if they are restored."""
    ceiling: list[int] = field(default_factory=lambda: [0, 0])
    """The place of the next row."""
    generations: list[int] = field(default_factory=list)
    """Those of all the rows that it has seen."""
    away: dict[int, BitSet] = field(default_factory=dict)
    """By chunk: the slots that were delivered, and that a `restore` may bring back."""

    def saved(self) -> dict[str, Any]:
        return vars(self)

    @classmethod
    def parse(cls, plain: dict[str, Any]) -> "Places":
        away = {int(chunk): BitSet.parse(slots) for chunk, slots in plain["away"].items()}
        plain |= {"extents": [Extent(*extent) for extent in plain["extents"]], "away": away}
        return cls(**plain)

    def note_rows(self, rows: RowRange) -> None:
        self.extents, self.ceiling = rows.table.closed_at(rows.end), _place(rows, rows.end)

    def give_up_before(self, rows: RowRange, id: int) -> None:
        self.floor = max(self.floor, _place(rows, id))

    def is_beyond(self, rows: RowRange, id: int) -> bool:
        """Whether this row came since the last look, so that others may have come and gone."""
        return _place(rows, id) >= self.ceiling

    def note_writers(self, rows: RowRange) -> int:
        """Gives the id from which the rows are of writers that no look has seen a row of."""

        def generation(id: int) -> int:
            return int(rows.table.header(id)["generation"])

        def is_newest(id: int) -> bool:
            return generation(id) == self.generations[-1]

        def note_back_from(id: int) -> int:
            while id > rows.first and generation(id - 1) not in self.generations:
                self.generations.append(generation(id - 1))
                id = bisect_left(range(id), True, rows.first, key=is_newest)
            return id

        if rows.table.state.generation in self.generations:
            return rows.end
        unseen = note_back_from(rows.end)
        if rows.first < unseen:  # A `restore` may bring back rows from before the first look.
            note_back_from(
                bisect_left(range(unseen), min(self.generations), rows.first, key=generation)
            )
        return unseen

    def carry_over(self, done: BitSet, rows: RowRange, first: int, unseen: int) -> BitSet:
        """From the ids that were `done` at the last look, those from `first` on that are now."""
        away, (oldest, evicted), none = self.away, self.floor, BitSet()
        for chunk, slot, start, count in self.extents:
            slots = done.within(start, start + count).shifted(slot - start)
            away[chunk] = away.get(chunk, none) | slots
        # A later writer reuses the places of any rows that a loss of power took. So none counts
        # that is yet to be written, or that has the row of an `unseen` writer.
        newest, limit = _place(rows, rows.end)
        away[newest] = away.get(newest, none).within(0, limit)
        away = {chunk: slots for chunk, slots in away.items() if oldest <= chunk <= newest}
        done = none
        for chunk, slot, start, count in rows.table.clip(first, rows.end):
            stored, slots = BitSet.span(slot, slot + count), away.get(chunk, none)
            given_up = stored if chunk < oldest else BitSet.span(0, evicted * (chunk == oldest))
            delivered = slots.within(slot, slot + unseen - start)
            done |= (delivered | given_up).within(slot, slot + count).shifted(start - slot)
            away[chunk] = slots - stored
        self.away = {chunk: slots for chunk, slots in away.items() if slots}
        return done


def _place(rows: RowRange, id: int) -> list[int]:
    extents = rows.table.extents
    if not extents:
        return [*rows.table.state.cursor[:2]]
    chunk, slot, first, _ = extents[max(bisect_right(extents, id, key=lambda e: e.first) - 1, 0)]
    return [chunk, slot + id - first]
