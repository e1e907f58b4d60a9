"""The revision log at one moment, and the newest values that it gives.

A value is never overwritten: a reader points each row at its newest value where it lies in the
log. So no read meets half a value, and a checkpoint is a copy of the list of spans.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from diskreplay.common.types import MAX_IDS, Array
from diskreplay.errors import CorruptStoreError
from diskreplay.storage.entries import (
    ANY,
    FILE_SHIFT,
    OF_FIELDS,
    OFFSET,
    PRIORITIES,
    REVISIONS,
    Entry,
    Kind,
    LogFile,
    bit_of,
    log_path,
    next_file,
)
from diskreplay.storage.state import Span, State

DROPPED = ""
"""The name under which dropped episodes are kept among the labels."""
ORIGIN = "\0origin"
"""That of the label which says where copied episodes were first stored."""
OLDEST = -1
"""The last key of each save of priorities. Its value is the oldest id of that time."""
_NONE = np.zeros(0, np.int64)
INLINE, _SIGN = {1: "<u1", 2: "<u2", 4: "<u4"}, np.int64(-1 << 63)
_DTYPES: dict[int, str] = {
    Kind.BOOL: "?",
    Kind.NUMBER: "<f8",
    Kind.DROPPED: "?",
    Kind.ORIGIN: "S16",
}


class Pointers(NamedTuple):
    """For each id from `first` on, the address of a field's newest value, or 0.

    A value of 1, 2 or 4 bytes stands there itself, under a set sign bit, which saves a cache miss.
    """

    first: int
    addresses: Array
    size: int
    edited: int
    """The position of the last entry that changed rows which were already there."""
    kind: int


class Label:
    """The values that one label has been given, by the keys of their episodes."""

    def __init__(self, kind: int) -> None:
        self.kind, self.edited = kind, 0
        self._pieces: list[tuple[Array, Array | None]] = []
        self._sorted: tuple[int, Array, Array] | None = None

    def add(self, keys: Array, values: Array | None, position: int) -> None:
        """With no `values`, these episodes lose the label."""
        self._pieces.append((keys, values))
        self.edited = position

    def columns(self) -> tuple[Array, Array]:
        """The keys in rising order, and the newest value of each."""
        done, *known = self._sorted or (0,)
        if fresh := self._pieces[done:]:
            pieces: list[Any] = [known, *fresh] if known else fresh
            keys = np.concatenate([own for own, _ in pieces])
            values = np.concatenate([own for _, own in pieces if own is not None])
            is_set = np.repeat([v is not None for _, v in pieces], [len(k) for k, _ in pieces])
            order = keys.argsort(kind="stable")
            order = order[(np.diff(keys[order], append=MAX_IDS) != 0) & is_set[order]]
            self._sorted = done + len(fresh), keys[order], values[is_set.cumsum()[order] - 1]
        assert self._sorted
        return self._sorted[1:]

    def frozen(self) -> "Label":
        """A copy that stays as this one is now."""
        copy = Label(self.kind)
        copy.edited, copy._sorted = self.edited, (0, *self.columns())
        return copy

    def of(self, wanted: Array) -> Array:
        """The values for these keys: `False`, NaN or `""` where there is none."""
        keys, values = self.columns()
        found = np.zeros(len(wanted), values.dtype)
        if self.kind == Kind.NUMBER:
            found[:] = np.nan
        if len(keys):
            places = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
            there = keys[places] == wanted
            found[there] = values[places[there]]
        return found


class Newest(NamedTuple):
    fields: dict[str, Pointers]
    labels: dict[str, Label]


class SavedPriorities(NamedTuple):
    """Ids and their priorities, oldest first, from a store of the ids from `first` up to `end`."""

    first: int
    end: int
    pieces: list[tuple[Array, Array]]

    def newest(self) -> Array:
        """The last value of each of those ids."""
        if sum(len(ids) for ids, _ in self.pieces) < self.end - self.first:
            raise ValueError("some rows have none")
        values = np.zeros(self.end - self.first)
        for ids, given in self.pieces:
            kept = ids >= self.first if ids.min() < self.first else slice(None)
            values[ids[kept] - self.first] = given[kept]
        return values


class Replay:
    """The result of applying entries so far. It is shared by a log and those that extend it.

    It has each field under its present name. `names` is as in `Revised`.
    """

    def __init__(self, first: int, names: Mapping[str, str | None]) -> None:
        self.names = names
        self.first, self.position, self.lock = first, 0, threading.RLock()
        self.newest = Newest({}, {})
        self.count = 0
        """How many entries it has applied."""
        self._files: set[LogFile] = set()  # Kept mapped, since the pointers lead into them.

    def apply(self, file: LogFile, entry: Entry, position: int, limit: int) -> None:
        """Apply one entry. Repeating it is harmless, in case it was interrupted."""
        self._files.add(file)
        self.count += 1
        kind, name, keys, values, _ = entry.change
        if kind == Kind.UNLABEL:
            if not len(keys):
                self.newest.labels.pop(name, None)
            elif label := self.newest.labels.get(name):
                label.add(keys[keys < limit], None, position)
        elif kind not in OF_FIELDS:
            self._label(file, entry, position, keys < limit)
        elif len(keys) and (name := self.names.get(name, name) or ""):
            size, start = values.shape[1], file.map.address + entry.offset
            places, top = keys - self.first, min(entry.origin.end, limit) - self.first
            if size in INLINE:
                addresses = np.ndarray(len(keys), INLINE[size], values) | _SIGN
            else:
                addresses = np.arange(start, start + values.size, size) if size else 0 * keys
            if not 0 <= places[places.view(np.uint64).argmax()] < top:  # Quicker than `max`.
                kept = (places >= 0) & (places < top)
                places, addresses = places[kept], addresses[kept]
            before = self.newest.fields.get(name) or Pointers(0, _NONE, size, 0, kind)
            _, known, known_size, edited, known_kind = before
            if size != known_size or kind != known_kind:
                raise CorruptStoreError(f"{file.path} has values of two sizes for {name!r}")
            if len(known) < top:
                grown = np.zeros(top + top // 2, np.int64)
                grown[: len(known)] = known
                known = grown
            known[places] = addresses
            edited = edited if entry.origin.with_rows else position
            self.newest.fields[name] = Pointers(self.first, known, size, edited, kind)

    def _label(self, file: LogFile, entry: Entry, position: int, kept: Array) -> None:
        kind, name, keys, data, _ = entry.change
        label, size = self.newest.labels.get(name) or Label(kind), data.shape[1]
        dtype = f"<U{max(size // 4, 1)}" if kind == Kind.TEXT else _DTYPES.get(kind, "?")
        fits = size == np.dtype(dtype).itemsize
        if not entry.is_intact() or kind != label.kind or (len(keys) and not fits):
            raise CorruptStoreError(f"{file.path} has damaged labels, at byte {entry.offset}")
        label.add(keys[kept], data.reshape(-1).view(dtype)[kept], position)
        if entry.origin.repeats:  # Compaction lists the labels in the order of their making.
            self.newest.labels.pop(name, None)
        self.newest.labels[name] = label


def _raise(fault: str) -> NoReturn:
    raise CorruptStoreError(fault)


class Log:
    """The `spans` of entries that count, and the `cursor` at which the next goes."""

    __slots__ = ("_newest", "cursor", "files", "reached", "replay", "revised_at", "spans")

    def __init__(
        self,
        spans: tuple[Span, ...],
        cursor: int,
        files: Mapping[int, LogFile],
        replay: Replay,
        reached: int = 0,
        revised_at: int = 0,
    ) -> None:
        self.spans, self.cursor, self.files, self.replay = spans, cursor, files, replay
        self.reached = reached
        """The `end` of the last entry since the commit."""
        self.revised_at = revised_at
        """The position after the last revision, if that has come since the commit."""
        self._newest: Newest | None = None

    def alone(self, first: int) -> "Log":
        """A private copy for the ids from `first` on, which no later revision changes."""
        replay = Replay(first, self.replay.names)
        return Log(self.spans, self.cursor, self.files, replay, self.reached, self.revised_at)

    def holds(self, bit: int) -> bool:
        return any(span.holds & bit for span in self.spans)

    def entries(
        self, start: int = 0, report: Callable[[str], object] = _raise, of: int = REVISIONS
    ) -> Iterator[tuple[LogFile, Entry, int, int]]:
        """Each entry from a position on, with the position after it and its span's limit."""
        for position, stop, limit, holds in self.spans:
            position = max(position, start)
            while position < stop and holds & of:
                if (file := self.files.get(number := position >> FILE_SHIFT)) is None:
                    report(f"the store's file {log_path(Path(), number)} is missing")
                    break
                if (entry := file.entry(position & OFFSET)) is None:
                    report(f"{file.path} has damaged revisions, from byte {position & OFFSET} on")
                    break
                position = position & ~OFFSET | entry.stop
                if bit_of(entry.change.kind) & of:
                    yield file, entry, position, limit

    def priorities(self, end: int, start: int = 0) -> SavedPriorities | None:
        """The priorities that were saved from a position on, for the ids below `end`."""
        first, top, pieces = None, 0, []
        for file, entry, _, limit in self.entries(start, of=PRIORITIES):
            _, _, ids, data, _ = entry.change
            values = data.view("<f8")[:, 0] if data.shape[1] == 8 else np.full(1, np.nan)
            if not (entry.is_intact() and len(ids) and 0 <= values.min() <= values.max() < np.inf):
                raise CorruptStoreError(
                    f"{file.path} has damaged priorities, at byte {entry.offset}"
                )
            if ids[-1] == OLDEST:
                first, ids, values = min(int(values[-1]), end), ids[:-1], values[:-1]
            if ids.max(initial=0) >= min(limit, end):
                ids, values = ids[kept := ids < min(limit, end)], values[kept]
            if len(ids):
                pieces.append((ids, values))
                top = max(top, int(ids.max()) + 1)
        return None if first is None else SavedPriorities(first, max(first, top), pieces)

    def newest(self) -> Newest:
        """The newest values, valid while this log is held. Later writes may show through."""
        if self._newest is None:
            with (replay := self.replay).lock:
                for file, entry, position, limit in self.entries(replay.position):
                    replay.apply(file, entry, position, limit)
                    replay.position = position
                fields, labels = dict(replay.newest.fields), dict(replay.newest.labels)
                if DROPPED in labels:  # Rows that were drawn at this moment must stay to be read.
                    labels[DROPPED] = labels[DROPPED].frozen()
                # Never replaced: another thread may have got here first, and use its addresses.
                self._newest = self._newest or Newest(fields, labels)
        return self._newest

    def edited(self, name: str) -> int:
        """Changes whenever this field does in old rows or, for `DROPPED`, the dropped episodes."""
        fields, labels = self.newest()
        known = labels.get(name) if name == DROPPED else fields.get(name)
        return min(known.edited, self.cursor) if known else 0

    def faults(self, start: int = 0, of: int = ANY, kept_from: int = MAX_IDS) -> list[str]:
        """A line for each entry that does not match its checksums.

        From the file `kept_from` on, it checks only the values that stand in their pointers.
        """
        found: list[str] = []
        for file, entry, position, _ in self.entries(start, found.append, of):
            is_checked = (
                position >> FILE_SHIFT < kept_from or entry.change.values.shape[1] in INLINE
            )
            if is_checked and not entry.is_intact():
                kind, name, *_ = entry.change
                what = repr(name or ("priorities" if kind == Kind.PRIORITY else "dropped episodes"))
                found.append(f"{file.path} has damaged revisions of {what}, at byte {entry.offset}")
        return found


def joined(spans: tuple[Span, ...], start: int, stop: int, holds: int) -> tuple[Span, ...]:
    """The spans with one more, which is merged into the last if they touch."""
    if spans and (last := spans[-1]).stop == start and last.limit == MAX_IDS:
        return (*spans[:-1], Span(last.start, stop, MAX_IDS, last.holds | holds))
    return (*spans, Span(start, stop, MAX_IDS, holds))


def open_files(
    folder: Path, uuid: str, spans: tuple[Span, ...], known: Mapping[int, LogFile]
) -> dict[int, LogFile]:
    """Map the spans' files. Damage to one with only priorities raises when they are read."""
    files: dict[int, LogFile] = {}
    for start, stop, _, holds in spans:
        number = start >> FILE_SHIFT
        try:
            files[number] = file = (
                files.get(number) or known.get(number) or LogFile(folder, number, uuid)
            )
            if file.size < stop & OFFSET:
                raise CorruptStoreError(f"{file.path} is cut short: {file.size} bytes")
        except (FileNotFoundError, CorruptStoreError):
            if holds & REVISIONS:
                raise
    return files


def read_log(
    folder: Path,
    state: State,
    end: int,
    before: Log | None,
    known: Mapping[int, LogFile],
    *,
    check: bool = True,
) -> Log | None:
    """A commit's log, and the whole calls after it that need no id from `end` on.

    `before` is an earlier reading in the same generation, which this goes on from. The `known`
    files are mapped already.
    """
    if state.contents.revised is None:
        return None
    spans, cursor, reached, revised_at = state.contents.revised.spans, state.log, 0, 0
    if before and before.cursor > cursor and before.reached <= end:
        for start, stop, _, holds in before.spans:
            spans = joined(spans, max(start, cursor), stop, holds) if stop > cursor else spans
        cursor, reached, revised_at = before.cursor, before.reached, before.revised_at
    files = open_files(folder, state.uuid, spans, known)

    def entry_at(position: int, after: int) -> Entry | None:
        number = position >> FILE_SHIFT
        with suppress(FileNotFoundError):
            file = files[number] = files.get(number) or LogFile(folder, number, state.uuid)
            entry = file.entry(position & OFFSET)
            if entry and (entry.origin.after, entry.origin.generation) == (after, state.generation):
                return (
                    entry if entry.origin.end <= end and (not check or entry.is_intact()) else None
                )
        return None

    tail, after = spans, cursor
    while (entry := entry_at(at := after, after)) or (
        entry := entry_at(at := next_file(after), after)
    ):
        after = at & ~OFFSET | entry.stop
        tail = joined(tail, at, after, bit_of(entry.change.kind))
        if entry.origin.last:
            spans, cursor, reached = tail, after, entry.origin.end
            if entry.change.kind != Kind.PRIORITY and not entry.origin.repeats:
                revised_at = after
    # A file with no entry that counts may be made again, so its map must not be kept.
    files = open_files(folder, state.uuid, spans, files)
    goes_on = before and before.spans and spans and before.spans[0].start == spans[0].start
    first, names = state.contents.first, state.contents.names
    replay = before.replay if before and goes_on else Replay(first, names)
    return Log(spans, cursor, files, replay, reached, revised_at)
