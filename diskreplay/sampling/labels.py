"""The labels that a view's `keys` name: for each item, the value of its own episode."""

from collections.abc import Sequence

import numpy as np

from diskreplay._native import lookup
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import SchemaError
from diskreplay.sampling.episodes import episode_keys
from diskreplay.storage.extents import RowRange
from diskreplay.storage.log import Label

_NO_KEYS, _LOWEST = np.zeros(0, np.int64), np.array([-1 << 62])


class LabelColumn:
    """One label of all of a view's stores, as a table that is made again when any of them changes.

    Args:
        sources: The indices of the stores that are read.
    """

    def __init__(self, name: str, sources: Sequence[int]) -> None:
        self._name, self._sources = name, sources
        self._edits: list[tuple[Label, int]] = []
        self._own: dict[tuple[Label, int], tuple[Array, Array]] = {}
        self._starts = self._keys = self._values = _NO_KEYS

    def of(self, row_ranges: Sequence[RowRange], ids: Array, places: Array) -> Array:
        """The values for some located items. Strings come as objects."""
        edits = [self._edit(row_ranges[source]) for source in self._sources]
        if edits != self._edits:
            self._join(edits, len(row_ranges))
        positions, headless = lookup.find_keys(places, ids, self._keys, self._starts)
        values = self._values.take(positions)
        if headless:  # Their episodes' first rows are evicted, so only the store knows their keys.
            for source, (label, _) in zip(self._sources, edits, strict=True):
                if (own := (positions < 0) & (ids >> SOURCE_SHIFT == source)).any():
                    found = lookup.copy_records(places[lookup.EPISODE_AT, own])
                    values[own] = label.of(episode_keys(row_ranges[source], found))
        return values

    def _edit(self, row_range: RowRange) -> tuple[Label, int]:
        log = row_range.table.log
        if not (label := log.newest().labels.get(self._name) if log else None):
            raise SchemaError(f"keys= names the label {self._name!r}, which has been removed")
        return label, label.edited

    def _join(self, edits: list[tuple[Label, int]], stores: int) -> None:
        if len({label.kind for label, _ in edits}) > 1:
            raise SchemaError(
                f"the views cannot be mixed: label {self._name!r} holds values of different types"
            )
        self._own = {edit: self._own.get(edit) or _table(edit[0]) for edit in edits}
        keys, values = zip(*map(self._own.__getitem__, edits), strict=True)
        counts = np.zeros(stores + 1, np.int64)
        counts[np.add(self._sources, 1)] = list(map(len, keys))
        self._starts, self._keys = counts.cumsum(), np.concatenate(keys)
        self._values, self._edits = np.concatenate(values), edits


def _table(label: Label) -> tuple[Array, Array]:
    """Its keys and their values, after a first pair that stands for the episodes without one."""
    keys, values = label.columns()
    values = np.concatenate([label.of(_LOWEST), values])
    return np.concatenate([_LOWEST, keys]), values.astype(
        object
    ) if values.dtype.kind == "U" else values
