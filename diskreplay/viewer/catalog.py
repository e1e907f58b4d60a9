"""A `Catalog` has a store's episodes, dropped ones too. A `Watcher` keeps it up to date."""

import operator
from functools import cached_property

import numpy as np

from diskreplay.common.types import Array
from diskreplay.inspection.episode_table import EpisodeTable
from diskreplay.inspection.opening import Location
from diskreplay.sampling.episodes import EpisodeIndex
from diskreplay.store import RowRange
from diskreplay.store.folders import open_reader
from diskreplay.store.snapshot import Snapshot

LABEL = "label:"
"""Before a label's name in the table, so that none can hide a column that the viewer adds."""


class Catalog:
    """The episodes at one moment. When the store changes, a new catalog is made."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.rewind_count = snapshot.row_range.rewind_count
        """It rises with a `restore` or a `pop`, after which the same ids may name other rows."""
        self.drops = snapshot.dropped_keys()

    @cached_property
    def table(self) -> EpisodeTable:
        """The columns of `episode_table`, and `dropped`."""
        table = EpisodeTable.of(self.snapshot)
        columns = {LABEL * (name in table.unset) + name: own for name, own in table.items()}
        keys = self.snapshot.episode_keys if len(self.drops) else table["id"]
        unset = {LABEL + name: own for name, own in table.unset.items()}
        return EpisodeTable(columns | {"dropped": np.isin(keys, self.drops)}, unset)

    def locate(self, ids: Array) -> tuple[Array, Array]:
        """The position in the table of each row's episode, and its step there. -1 if it is gone."""
        found = self.snapshot.locate(ids)
        positions = self.table["id"].searchsorted(found["episode"])
        return np.where(found["step"] < 0, -1, positions), found["step"]

    def position(self, id: int) -> tuple[int, int]:
        """`locate` for one row, which must be there."""
        (position,), (step,) = self.locate(self.shift(id, np.zeros(1, np.int64)))
        return int(position), int(step)

    def shift(self, id: int, steps: Array) -> Array:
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
        self._seen: RowRange | None = None
        self._catalog: Catalog | None = None

    def now(self) -> Catalog:
        if self.forget_stale() or self._catalog is None:
            self._seen = self.store.latest()
            snapshot = Snapshot(self.store, self._seen, with_dropped=True, index=self._index)
            self._catalog = Catalog(snapshot)
        return self._catalog

    def forget_stale(self) -> bool:
        """Forget a catalog that is out of date, since its maps keep evicted chunks on the disk."""
        if is_stale := self.store.latest() is not self._seen:
            self._seen = self._catalog = None
        return is_stale
