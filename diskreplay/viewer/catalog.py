"""A `Catalog` has a store's episodes, dropped ones too. A `Watcher` keeps it up to date."""

import operator
import secrets
from functools import cached_property

import numpy as np

from diskreplay.common.types import Array
from diskreplay.inspection.episode_table import LABEL, EpisodeTable
from diskreplay.inspection.groups import with_task
from diskreplay.inspection.opening import Location
from diskreplay.sampling.episodes import EpisodeIndex
from diskreplay.store import RowRange
from diskreplay.store.folders import open_reader, version_of
from diskreplay.store.snapshot import Snapshot


class Catalog:
    """The episodes at one moment. When the store changes, a new catalog is made."""

    def __init__(self, snapshot: Snapshot, identity: str) -> None:
        self.snapshot = snapshot
        self.rewind_count = snapshot.row_range.rewind_count
        self.history = f"{identity} {self.rewind_count}"
        """It changes with a `restore`, a `pop` or a new store, after which ids name other rows."""
        self.drops = snapshot.dropped_keys()
        self.version = version_of(snapshot.store)

    @cached_property
    def keys(self) -> Array:
        """For each episode, the number by which labels and drops know it."""
        is_plain = not (len(self.drops) or self.snapshot.first)
        return self.stored["id"] if is_plain else self.snapshot.episode_keys

    @cached_property
    def stored(self) -> EpisodeTable:
        """The table under the store's own names."""
        return EpisodeTable.of(self.snapshot)

    @cached_property
    def table(self) -> EpisodeTable:
        """The columns of `episode_table`, `dropped`, and `evicted` if an episode's start is."""
        table = self.stored
        columns = {LABEL * (name in table.unset) + name: own for name, own in table.items()}
        # A copy does not know the first id, but only that an episode which ended is incomplete.
        evicted, incomplete = self.keys != table["id"], ~table["complete"]
        evicted[incomplete] |= ~np.isin(table["ending"][incomplete], ("open", "interrupted"))
        columns |= {"dropped": np.isin(self.keys, self.drops), "evicted": evicted}
        return EpisodeTable(columns, {LABEL + name: own for name, own in table.unset.items()})

    @cached_property
    def with_task(self) -> EpisodeTable:
        """The table with a task that is only a text field, which takes a read for each episode."""
        return with_task(self.table, self.snapshot)

    @cached_property
    def field_revisions(self) -> dict[str, int]:
        """Changes whenever a field that `check` reads does, so not with an annotation."""
        log, codecs = self.snapshot.table.log, self.snapshot.schema.codecs
        return {n: log.edited(n) if log else 0 for n, own in codecs.items() if own.kind != "str"}

    def locate(self, ids: Array) -> tuple[Array, Array]:
        """The position in the table of each row's episode, and its step there. -1 if it is gone."""
        found = self.snapshot.locate(ids)
        positions = self.table["id"].searchsorted(found["episode"])
        return np.where(found["step"] < 0, -1, positions), found["step"]

    def position(self, id: int) -> tuple[int, int]:
        """`locate` for one row, which must be there."""
        (position,), (step,) = self.locate(self._shift(id, np.zeros(1, np.int64)))
        return int(position), int(step)

    def ids_of(self, last_id: int, length: int, steps: Array) -> Array:
        """The ids at these steps of an episode, as it was when it had this last row and length."""
        return self._shift(last_id, steps - (length - 1))

    def _shift(self, id: int, steps: Array) -> Array:
        """The ids that lie so many steps from a row, in its episode."""
        row = np.array(operator.index(id), np.int64)
        ids = self.snapshot.shift(row, steps.astype(np.int64, casting="safe"))
        if (ids < 0).any():
            raise LookupError(f"The episode of row {id} is not in the store, or has lost rows.")
        return ids


class Watcher:
    """Its catalogs share one episode index, so use them under a lock. Reading rows needs none."""

    def __init__(self, location: Location) -> None:
        self.store, self._index = open_reader(*location), EpisodeIndex()
        self.identity = version_of(self.store) if location.checkpoint else secrets.token_hex(8)
        """It tells the store even from a copy of it that takes its place."""
        self._seen: RowRange | None = None
        self._catalog: Catalog | None = None

    def now(self) -> Catalog:
        if self.forget_stale() or self._catalog is None:
            self._seen = self.store.latest()
            snapshot = Snapshot(self.store, self._seen, with_dropped=True, index=self._index)
            self._catalog = Catalog(snapshot, self.identity)
        return self._catalog

    def forget_stale(self) -> bool:
        """Forget a catalog that is out of date, since its maps keep evicted chunks on the disk."""
        if is_stale := self.store.latest() is not self._seen:
            self._seen = self._catalog = None
        return is_stale
