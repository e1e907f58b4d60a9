"""A `Catalog` has a store's episodes, dropped ones too. A `Watcher` keeps it up to date."""

import operator
from dataclasses import replace
from functools import cached_property

import numpy as np

from diskreplay.common.types import Array
from diskreplay.inspection.labels import lacking
from diskreplay.inspection.opening import Source
from diskreplay.sampling.episodes import COLUMNS, EpisodeIndex, episode_keys
from diskreplay.storage.extents import RowRange
from diskreplay.storage.log import DROPPED
from diskreplay.storage.reader import Reader
from diskreplay.store.snapshot import Snapshot
from diskreplay.store.store import Store

LABEL = "label:"
"""Before a label's name in the table, so that none can hide a column that the viewer adds."""


class Catalog:
    """The episodes at one moment. When the store changes, a new catalog is made."""

    def __init__(self, store: Store, index: EpisodeIndex, row_range: RowRange) -> None:
        table, first, end = row_range
        # The index and the snapshot are not told of drops, so a dropped episode can be watched.
        whole = (
            replace(table, schema_version=(table.schema_version[0], False))
            if table.has_drops
            else table
        )
        self.row_range = RowRange(whole, first, end)
        self.store, self.snapshot = store, Snapshot(store, self.row_range)
        self._index = index.refresh(self.row_range, endings=True)
        self.rewind_count = table.state.rewind_count
        """It rises with a `restore` or a `pop`, after which the same ids may name other rows."""
        fields, labels = table.log.newest() if table.log else ({}, {})
        edited = max((field.edited for field in fields.values()), default=0)
        self.revision = f"{table.state.uuid} {self.rewind_count} {edited}"
        """It changes whenever the values of rows do."""
        keys, dropped = labels[DROPPED].columns() if DROPPED in labels else np.zeros((2, 0), "?")
        self.drops: Array = keys[dropped]
        """The keys of the dropped episodes."""

    @cached_property
    def table(self) -> dict[str, Array]:
        """The columns of `episode_table`, and `dropped`."""
        table = self.store.episode_table(self.row_range, self._index)
        named = {name if name in COLUMNS else LABEL + name: table[name] for name in table}
        keys = self.keys if len(self.drops) else table["id"]
        return named | {"dropped": np.isin(keys, self.drops)}

    @cached_property
    def unset(self) -> dict[str, Array]:
        """For each label's column, which episodes have no value."""
        return {LABEL + name: own for name, own in lacking(self.row_range, self._index).items()}

    @cached_property
    def keys(self) -> Array:
        return episode_keys(self.row_range, self._index.episodes()[1])

    def locate(self, ids: Array) -> tuple[Array, Array]:
        """The place in the table of each row's episode, and its step there. -1 if it is gone."""
        found = self._index.columns(self.row_range.table, ids)
        places = self.table["id"].searchsorted(found["episode"])
        return np.where(found["step"] < 0, -1, places), found["step"]

    def place(self, id: int) -> tuple[int, int]:
        """`locate` for one row, which must be there."""
        (place,), (step,) = self.locate(self.shift(id, np.zeros(1, np.int64)))
        return int(place), int(step)

    def shift(self, id: int, steps: Array) -> Array:
        """The ids that lie so many steps from a row, in its episode."""
        row = np.array(operator.index(id), np.int64)
        ids = self._index.shift(self.row_range.table, row, steps.astype(np.int64, casting="safe"))
        if (ids < 0).any():
            raise LookupError(f"The episode of row {id} is not in the store, or has lost rows.")
        return ids


class Watcher:
    """Its catalogs share one index, so use them under a lock. Their snapshots need none."""

    def __init__(self, source: Source) -> None:
        self.store = Store(Reader(source.path, checkpoint=source.checkpoint), None, "numpy")
        self._index = EpisodeIndex()
        self._seen: RowRange | None = None
        self._catalog: Catalog | None = None

    def now(self) -> Catalog:
        if self.let_go() or self._catalog is None:
            self._seen = self.store.latest()
            self._catalog = Catalog(self.store, self._index, self._seen)
        return self._catalog

    def let_go(self) -> bool:
        """Forget a catalog that is out of date, since its maps keep evicted chunks on the disk."""
        if passed := self.store.latest() is not self._seen:
            self._seen = self._catalog = None
        return passed
