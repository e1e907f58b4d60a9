"""What a store should hold, as plain values."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tools.crash.rows import Row

UNNAMED_KEPT = 3


class Stored(NamedTuple):
    """A row, the last id of its stream's open episode if any, and whether it follows that."""

    row: Row
    back: int | None
    linked: bool


class Notes(NamedTuple):
    attrs: dict[str, object]
    open: dict[int, int]

    def after(self, row: Row, id: int) -> "Notes":
        others = {stream: last for stream, last in self.open.items() if stream != row.stream}
        return Notes(self.attrs, others if row.done else others | {row.stream: id})


class Pin(NamedTuple):
    """`tag` is the state of the sampling generator, which tells checkpoints apart."""

    name: str | None
    tag: int
    model: "Model"


@dataclass(frozen=True)
class Model:
    """`notes` and `priorities` list each version since the last commit, the present one last."""

    capacity: int | None
    exists: bool = False
    end: int = 0
    rows: tuple[Stored, ...] = ()
    notes: tuple[Notes, ...] = (Notes({}, {}),)
    priorities: tuple[tuple[float, ...], ...] = ((),)
    pins: tuple[Pin, ...] = ()

    @property
    def first(self) -> int:
        return self.end - len(self.rows)

    def previous(self) -> list[int]:
        """For each row, the id of the one before it in its episode, or -1."""
        first = self.first
        return [back if linked and back >= first else -1 for _, back, linked in self.rows]

    def added(self, row: Row, *, detect_reset: bool, starts: bool = False) -> "Model":
        back = None if starts else self.notes[-1].open.get(row.stream)
        linked = back is not None
        if detect_reset and linked and back >= self.first:
            linked = self.rows[back - self.first].row.key == row.before
        evicted = int(len(self.rows) == self.capacity)
        kept = [values[evicted:] for values in self.priorities]
        return replace(
            self,
            end=self.end + 1,
            rows=(*self.rows[evicted:], Stored(row, back, linked)),
            notes=tuple(notes.after(row, self.end) for notes in self.notes),
            priorities=tuple((*values, max(values, default=1.0)) for values in kept),
        )

    def with_attrs(self, attrs: dict[str, object]) -> "Model":
        notes = self.notes[-1]
        return replace(self, notes=(*self.notes, notes._replace(attrs=notes.attrs | attrs)))

    def ended(self, streams: set[int] | None = None) -> "Model":
        attrs, open = self.notes[-1]
        left = {} if streams is None else {s: id for s, id in open.items() if s not in streams}
        return replace(self, notes=(*self.notes, Notes(attrs, left)))

    def updated(self, changes: dict[int, float]) -> "Model":
        old = enumerate(self.priorities[-1], self.first)
        return replace(self, priorities=(*self.priorities, tuple(changes.get(*at) for at in old)))

    def committed(self) -> "Model":
        return replace(self, exists=True, notes=self.notes[-1:], priorities=self.priorities[-1:])

    def popped(self) -> "Model":
        row, back, _ = self.rows[-1]
        notes = self.notes[-1].after(row._replace(done=back is None), back or 0)
        rest = {"rows": self.rows[:-1], "priorities": (self.priorities[-1][:-1],)}
        return replace(self, end=self.end - 1, notes=(notes,), **rest)

    def cleared(self) -> "Model":
        return replace(self.ended(), rows=(), priorities=((),)).committed()

    def resized(self, capacity: int | None) -> "Model":
        kept = slice(capacity and -capacity, None)
        rest = {"rows": self.rows[kept], "priorities": (self.priorities[-1][kept],)}
        return replace(self, capacity=capacity, **rest).committed()

    def pinned(self, name: str | None, tag: int) -> "Model":
        pins = [pin for pin in self.pins if name is None or pin.name != name]
        pins.append(Pin(name, tag, replace(self.committed(), pins=())))
        expired = [pin.tag for pin in pins if pin.name is None][:-UNNAMED_KEPT]
        return replace(self.committed(), pins=tuple(p for p in pins if p.tag not in expired))

    def restored(self, index: int, *, keep_open: bool) -> "Model":
        model = replace(self.pins[index].model, pins=self.pins)
        return model if keep_open else model.ended().committed()

    def unpinned(self, index: int) -> "Model":
        return replace(self, notes=self.notes[-1:], pins=self.pins[:index] + self.pins[index + 1 :])
