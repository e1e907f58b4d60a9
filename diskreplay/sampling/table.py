"""The episode table that a view's functions get, kept up at the cost of what changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import reduce
from typing import Any

import numpy as np

from diskreplay._native import lookup, tables
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.errors import NoFieldError
from diskreplay.sampling.columns import Columns
from diskreplay.sampling.episodes import user_labels
from diskreplay.sampling.readable import ReadableStore
from diskreplay.storage.entries import LABEL_KINDS, OF_FIELDS, Entry, Kind
from diskreplay.storage.extents import RowRange

_NO_IDS = np.zeros(0, np.int64)


class Table(dict[str, Any]):
    """Each column is read when it is asked for. It is a dict since pandas needs one."""

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

    def __init__(
        self, names: list[str], read: Callable[[str], Array], peers: Iterable[ReadableStore]
    ) -> None:
        """A label that only the `peers` in a mix have so far is a column too."""
        super().__init__(dict.fromkeys(names))
        self.read, self._peers = read, peers

    def __iter__(self) -> Iterator[str]:
        """With this overridden, `dict(table)` and `**table` go through `__getitem__`."""
        return super().__iter__()

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            for peer in self._peers:
                if label := user_labels(peer.reader.current.table.log).get(name):
                    return label.of(np.full_like(self.read("id"), -MAX_IDS))
            raise NoFieldError(f"the episode table has no column {name!r}; it has {list(self)}")
        if (column := super().__getitem__(name)) is None:
            column = self[name] = self.read(name)
        return column

    def pop(self, name: str, *default: Any) -> Any:
        self.get(name)
        return super().pop(name, *default)

    def __repr__(self) -> str:
        return repr(dict(self))


TableFunction = Callable[[Table, int], Array]
"""Gives a checked value for each of so many episodes."""


class KeptTable:
    """The columns that were asked for, and the last answers about each episode.

    Its owner makes a new one when ids are wound back, or episodes are dropped or brought back.
    """

    def __init__(self) -> None:
        self._kept: dict[str, Array] = {}
        self._answers: dict[str, Array] = {}
        self._low = self._high = 0
        """Each of those arrays has the episodes between these, and room after them."""
        self._now: object = None
        self._end = self._stamp = self._cursor = 0
        self._labels: Set[str] = set()

    @property
    def _ids(self) -> Array:
        return self._kept["id"][self._low : self._high]

    def ask(
        self,
        store: ReadableStore,
        row_range: RowRange,
        name: str,
        tests: Sequence[TableFunction],
        peers: Iterable[ReadableStore],
    ) -> Array:
        """Keep the product of the tests' answers. Gives the episodes whose answer changed."""
        columns = store.columns(row_range)
        if (now := row_range.key()) != self._now:
            if self._kept:
                self._update(columns)
            else:
                self._kept = columns.table(["id", "stream"])
                self._high = len(self._kept["id"])
            log, self._now, self._end = row_range.table.log, now, row_range.end
            self._stamp, self._cursor = store.index.stamp, log.cursor if log else 0
            self._labels = columns.labels.keys()
        if self._low == self._high:
            return _NO_IDS

        def read(name: str) -> Array:
            with store.lock:
                if now != self._now:  # The user has kept an old table.
                    return columns.table([name])[name]
                if name not in self._kept:
                    self._keep(self._kept, name, columns.table([name])[name])
                # The function may change it, even through torch, which ignores a read-only flag.
                return self._kept[name][self._low : self._high].copy()

        names, count = columns.names(), self._high - self._low
        values = reduce(np.multiply, [own(Table(names, read, peers), count) for own in tests])
        if name not in self._answers:
            self._keep(self._answers, name, values)
            return _NO_IDS
        known = self._answers[name][self._low : self._high]
        return self._ids[tables.copy_changes(known, np.ascontiguousarray(values))]

    def answers(self, name: str, heads: Array) -> Array:
        """Those for the episodes with these ids. An id that the table lacks gets any value."""
        if self._low == self._high:
            return np.zeros(len(heads), np.bool_)
        known = self._answers[name][self._low : self._high]
        return known.take(self._ids.searchsorted(heads), mode="clip")

    def _keep(self, arrays: dict[str, Array], name: str, values: Array) -> None:
        arrays[name] = np.zeros(len(self._kept["id"]), values.dtype)
        arrays[name][self._low : self._high] = values

    def _update(self, columns: Columns) -> None:
        (table, first, _), index, labels = columns.row_range, columns.index(), columns.labels
        if labels.keys() != self._labels:
            self._forget(*(labels.keys() ^ self._labels))
        addresses, entries = index.changed_since(self._stamp, self._end), []
        if table.log and table.log.cursor != self._cursor:
            entries = [entry for _, entry, _, _ in table.log.entries(self._cursor)]
            if "return" in self._kept:
                revised = index.revised(table, self._cursor, columns.rewards)
                addresses = np.union1d(addresses, revised)
        found = lookup.copy_records(addresses)
        if table.has_drops:
            addresses, found = addresses[~found["dropped"]], found[~found["dropped"]]
        heads = found["head"]
        if self._low < self._high and self._kept["id"][self._low] < first:
            self._evict(first, found)
        if len(new := found[heads >= self._end]):
            self._append(new, labels.keys())
            if labels and not new["whole"].all():
                self._forget(*labels)  # It may be an old episode, whose known rows are all gone.
        places = self._low + self._ids.searchsorted(heads)
        for name, column in self._kept.items():
            if name not in ("id", "stream") and name not in labels:
                column[places] = columns.of(name, addresses, found)
        for entry in entries:
            change = entry.change
            if change.kind not in OF_FIELDS and change.name in self._kept:
                self._relabel(entry, first)

    def _forget(self, *names: str) -> None:
        """Have these columns worked out afresh, if they are asked for again."""
        for name in names:
            self._kept.pop(name, None)

    def _evict(self, first: int, found: Array) -> None:
        streams = self._kept["stream"][self._low : self._high]
        freed, order = tables.evict(self._ids, streams, first, found, self._end)
        order += self._low
        self._low += freed
        for column in (*self._kept.values(), *self._answers.values()) if len(order) else ():
            column[self._low : self._low + len(order)] = column[order]

    def _append(self, found: Array, labels: Set[str]) -> None:
        count, heads = self._high - self._low, found["head"]
        if self._high + len(heads) > len(self._kept["id"]):
            room = len(heads) + count // 4 + 16
            for arrays in (self._kept, self._answers):
                for name, column in arrays.items():
                    kept = column[self._low : self._high]
                    arrays[name] = np.append(kept, np.zeros(room, column.dtype))
            self._low, self._high = 0, count
        new = slice(self._high, self._high + len(heads))
        order, self._high = heads.argsort(), new.stop
        self._kept["id"][new], self._kept["stream"][new] = heads[order], found["stream"][order]
        for name, column in self._kept.items():
            if name in labels and column.dtype.kind == "f":
                column[new] = np.nan

    def _relabel(self, entry: Entry, first: int) -> None:
        """Apply an entry of the log, unless it takes more than setting whole episodes' values."""
        change, ids = entry.change, self._ids
        column, size = self._kept[change.name], change.values.shape[1]
        fits = change.kind == LABEL_KINDS[column.dtype.kind] and 0 < size <= column.itemsize
        if entry.origin.repeats or not fits or change.keys.min(initial=first) < first:
            self._forget(change.name)
        elif len(ids):
            dtype = f"<U{size // 4}" if change.kind == Kind.TEXT else column.dtype
            places = ids.searchsorted(change.keys)
            there = ids.take(places, mode="clip") == change.keys
            column[self._low + places[there]] = change.values.reshape(-1).view(dtype)[there]
