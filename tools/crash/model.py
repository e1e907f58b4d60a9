"""What a store should hold, as plain values."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tools.crash.rows import Row

UNNAMED_KEPT = 3
FILL = -7


class Stored(NamedTuple):
    """A row, the last id of its stream's open episode if any, and whether it follows that."""

    row: Row
    back: int | None
    linked: bool
    score: int
    extra: int
    """That of the added field."""


class Revisions(NamedTuple):
    """Scores by id; labels, and what is dropped, by the first id of the episode."""

    scores: dict[int, int]
    labels: dict[int, str]
    dropped: frozenset[int]


class Shown(NamedTuple):
    """A row as a reader sees it. `previous` is the id before it in its episode, or -1."""

    id: int
    row: Row
    previous: int
    score: int
    extra: int
    label: str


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
    """`notes`, `priorities` and `revisions` list each version since the last commit, in order."""

    capacity: int | None
    exists: bool = False
    end: int = 0
    rows: tuple[Stored, ...] = ()
    notes: tuple[Notes, ...] = (Notes({}, {}),)
    priorities: tuple[tuple[float, ...], ...] = ((),)
    pins: tuple[Pin, ...] = ()
    revisions: tuple[Revisions, ...] = (Revisions({}, {}, frozenset()),)
    episodes: tuple[int, ...] = ()
    """For every id, evicted or not, the first of its episode."""
    has_extra: bool = False

    @property
    def first(self) -> int:
        return self.end - len(self.rows)

    def shown(self, revisions: Revisions | None = None) -> list[Shown]:
        (scores, labels, dropped), found = revisions or self.revisions[-1], []
        for id, (row, back, linked, score, extra) in enumerate(self.rows, self.first):
            previous = back if linked and back >= self.first else -1
            if (episode := self.episodes[id]) not in dropped:
                label = labels.get(episode, "")
                found.append(Shown(id, row, previous, scores.get(id, score), extra, label))
        return found

    def revised(self, **changes: Any) -> "Model":
        now = self.revisions[-1]
        changes = {name: getattr(now, name) | change for name, change in changes.items()}
        return replace(self, revisions=(*self.revisions, now._replace(**changes)))

    def copied(self, shown: Shown) -> "Model":
        model = self.added(shown.row, shown.score, shown.extra, starts=shown.previous < 0)
        label = {model.episodes[-1]: shown.label}
        revisions = tuple(each._replace(labels=each.labels | label) for each in model.revisions)
        return replace(model, revisions=revisions)

    def added(
        self, row: Row, score: int, extra: int, *, detect_reset: bool = False, starts: bool = False
    ) -> "Model":
        back = None if starts else self.notes[-1].open.get(row.stream)
        linked = back is not None
        if detect_reset and linked and back >= self.first:
            linked = self.rows[back - self.first].row.key == row.before
        evicted = int(len(self.rows) == self.capacity)
        kept = [values[evicted:] for values in self.priorities]
        return replace(
            self,
            end=self.end + 1,
            rows=(*self.rows[evicted:], Stored(row, back, linked, score, extra)),
            episodes=(*self.episodes, self.episodes[back] if linked else self.end),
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
        return replace(self.unpinned(len(self.pins)), exists=True, priorities=self.priorities[-1:])

    def popped(self) -> "Model":
        (row, back, *_), id = self.rows[-1], self.end - 1
        notes = self.notes[-1].after(row._replace(done=back is None), back or 0)
        rest = {"rows": self.rows[:-1], "priorities": (self.priorities[-1][:-1],)}
        scores, labels, dropped = self.revisions[-1]
        scores, labels = ({k: v for k, v in old.items() if k != id} for old in (scores, labels))
        rest |= {"revisions": (Revisions(scores, labels, dropped),), "episodes": self.episodes[:-1]}
        return replace(self, end=id, notes=(notes,), **rest)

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
        pins = self.pins[:index] + self.pins[index + 1 :]
        return replace(self, notes=self.notes[-1:], revisions=self.revisions[-1:], pins=pins)
