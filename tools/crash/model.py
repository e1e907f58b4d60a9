"""What a store should hold, as plain values."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tools.crash.rows import Fields, Row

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
    interrupts: bool
    """Whether it left the open episode unfinished."""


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
    paused: frozenset[int] = frozenset()
    """The streams whose open episode is from before a reopening or a restore."""

    def after(self, row: Row, id: int) -> "Notes":
        others = {stream: last for stream, last in self.open.items() if stream != row.stream}
        open = others if row.done else others | {row.stream: id}
        return Notes(self.attrs, open, self.paused - {row.stream})

    def reopened(self, first: int) -> "Notes":
        """With each open episode paused, or forgotten if it has no row from id `first` on."""
        left = {stream: id for stream, id in self.open.items() if id >= first}
        return Notes(self.attrs, left, frozenset(left))


class CheckpointRef(NamedTuple):
    """`tag` is the state of the sampling generator, which tells checkpoints apart."""

    name: str | None
    tag: int
    model: "Model"
    total: int | None = None
    """That of the store when a restore kept it."""


@dataclass(frozen=True)
class Model:
    """`notes`, `priorities` and `revisions` list each version since the last commit, in order."""

    capacity: int | None
    exists: bool = False
    end: int = 0
    rows: tuple[Stored, ...] = ()
    notes: tuple[Notes, ...] = (Notes({}, {}),)
    priorities: tuple[tuple[float | None, ...], ...] = ((),)
    """`None` where any will do: after a drop, a new row's depends on who looks when."""
    pins: tuple[CheckpointRef, ...] = ()
    revisions: tuple[Revisions, ...] = (Revisions({}, {}, frozenset()),)
    episodes: tuple[int, ...] = ()
    """For every id, evicted or not, the first of its episode."""
    fields: Fields = field(default_factory=Fields)
    total: int = 0
    """The rows ever added."""
    had_drops: bool = False

    @property
    def first(self) -> int:
        return self.end - len(self.rows)

    def shown(self, revisions: Revisions | None = None) -> list[Shown]:
        (scores, labels, dropped), found = revisions or self.revisions[-1], []
        for id, (row, back, linked, score, extra, _) in enumerate(self.rows, self.first):
            previous = back if linked and back >= self.first else -1
            if (episode := self.episodes[id]) not in dropped:
                label = labels.get(episode, "")
                found.append(Shown(id, row, previous, scores.get(id, score), extra, label))
        return found

    def unfinished(self, notes: Notes) -> set[int]:
        """The last ids of the episodes that nobody has ended."""
        return {*notes.open.values(), *(each.back for each in self.rows if each.interrupts)}

    def revised(self, **changes: Any) -> "Model":
        now = self.revisions[-1]
        changes = {name: getattr(now, name) | change for name, change in changes.items()}
        return replace(self, revisions=(*self.revisions, now._replace(**changes)))

    def undropped(self, episodes: set[int]) -> "Model":
        now = self.revisions[-1]
        revisions = (*self.revisions, now._replace(dropped=now.dropped - episodes))
        return replace(self, revisions=revisions, had_drops=True)

    def unlabelled(self, episodes: set[int] | None) -> "Model":
        """Once no stored episode has the label, it leaves the evicted ones too."""
        labels = self.revisions[-1].labels
        labelled = {episode for episode in self.episodes[self.first :] if labels.get(episode)}
        is_gone = episodes is None or (labelled and labelled <= episodes)
        return self.revised(labels=dict.fromkeys(labels if is_gone else episodes or (), ""))

    def with_fields(self, **changes: bool) -> "Model":
        fields, rows = self.fields._replace(**changes), self.rows
        if not fields.has_extra:
            rows = tuple(row._replace(extra=FILL) for row in rows)
        return replace(self.committed(), fields=fields, rows=rows)

    def copied(self, shown: Shown, interrupts: bool) -> "Model":
        """A copy's first row in each stream `interrupts` what was open there."""
        model, stream = self, shown.row.stream
        if interrupts:
            notes = tuple(each._replace(paused=each.paused | {stream}) for each in self.notes)
            model = replace(self, notes=notes)
        starts = shown.previous < 0 and not interrupts
        model = model.added(shown.row, shown.score, shown.extra, starts=starts)
        label = {model.episodes[-1]: shown.label}
        revisions = tuple(each._replace(labels=each.labels | label) for each in model.revisions)
        return replace(model, revisions=revisions)

    def added(
        self, row: Row, score: int, extra: int, *, detect_reset: bool = False, starts: bool = False
    ) -> "Model":
        back = None if starts else self.notes[-1].open.get(row.stream)
        paused = back is not None and row.stream in self.notes[-1].paused
        linked = back is not None and not paused
        if detect_reset and back is not None:
            linked = back >= self.first and self.rows[back - self.first].row.key == row.before
        evicted = int(len(self.rows) == self.capacity)
        kept = [values[evicted:] for values in self.priorities]
        return replace(
            self,
            end=self.end + 1,
            rows=(*self.rows[evicted:], Stored(row, back, linked, score, extra, paused > linked)),
            total=self.total + 1,
            episodes=(*self.episodes, self.episodes[back] if linked else self.end),
            notes=tuple(notes.after(row, self.end) for notes in self.notes),
            priorities=tuple((*values, self._new_priority(values)) for values in kept),
        ).expired()

    def _new_priority(self, others: tuple[float | None, ...]) -> float | None:
        is_open = self.had_drops or self.revisions[-1].dropped or None in others
        return None if is_open else max(others, default=1.0)

    def expired(self) -> "Model":
        horizon = self.total - (self.capacity or self.total + 1)
        return replace(
            self, pins=tuple(p for p in self.pins if p.total is None or p.total > horizon)
        )

    def with_attrs(self, attrs: dict[str, object]) -> "Model":
        notes = self.notes[-1]
        return replace(self, notes=(*self.notes, notes._replace(attrs=notes.attrs | attrs)))

    def ended(self, streams: set[int] | None = None) -> "Model":
        attrs, open, paused = self.notes[-1]
        left = {} if streams is None else {s: id for s, id in open.items() if s not in streams}
        return replace(self, notes=(*self.notes, Notes(attrs, left, paused.intersection(left))))

    def paused(self) -> "Model":
        return replace(self, notes=(self.notes[-1].reopened(self.first),))

    def updated(self, changes: dict[int, float]) -> "Model":
        old = enumerate(self.priorities[-1], self.first)
        return replace(self, priorities=(*self.priorities, tuple(changes.get(*at) for at in old)))

    def committed(self) -> "Model":
        return replace(self.unpinned(len(self.pins)), exists=True, priorities=self.priorities[-1:])

    def popped(self) -> "Model":
        (row, back, *_, interrupts), id = self.rows[-1], self.end - 1
        notes = self.notes[-1].after(row._replace(done=back is None), back or 0)
        notes = notes._replace(paused=notes.paused | {row.stream}) if interrupts else notes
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
        return replace(self, capacity=capacity, **rest).committed().expired()

    def pinned(self, name: str | None, tag: int) -> "Model":
        pins = [pin for pin in self.pins if name is None or pin.name != name]
        pins.append(CheckpointRef(name, tag, replace(self.committed(), pins=())))
        unnamed = [pin.tag for pin in pins if pin.name is None and pin.total is None]
        expired = unnamed[:-UNNAMED_KEPT] if self.capacity else []
        return replace(self.committed(), pins=tuple(p for p in pins if p.tag not in expired))

    def restored(self, index: int, tag: int | None, *, keep_open: bool) -> "Model":
        """With a `tag`, what it discards is kept."""
        kept = (
            [CheckpointRef(None, tag, replace(self.committed(), pins=()), self.total)]
            if tag
            else []
        )
        model = replace(self.pins[index].model, pins=(*self.pins, *kept), total=self.total)
        return (model if keep_open else model.paused()).expired()

    def unpinned(self, index: int) -> "Model":
        pins = self.pins[:index] + self.pins[index + 1 :]
        return replace(self, notes=self.notes[-1:], revisions=self.revisions[-1:], pins=pins)
