"""The labels that a view's `keys` name: for each item, the value of its own episode."""

from collections.abc import Sequence

import numpy as np

from diskreplay._native import lookup
from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import SchemaError
from diskreplay.sampling.episodes import episode_keys, user_labels
from diskreplay.sampling.items import ItemSchema
from diskreplay.storage.extents import RowRange
from diskreplay.storage.log import Label

_NO_KEYS, _LOWEST = np.zeros(0, np.int64), np.array([-1 << 62])


class LabelColumn:
    """One label of a group of stores, as a table that is made again when any of them changes.

    A store may get the label after its first rows. Until then, its episodes are unlabelled ones.

    Args:
        items: Those of the view's stores, with `None` for the ones that are not read.
    """

    def __init__(self, name: str, items: Sequence[ItemSchema | None]) -> None:
        self._name, self._items = name, items
        self._sources = [source for source, item in enumerate(items) if item]
        self._edits: dict[int, tuple[Label, int]] = {}
        self._tables: dict[tuple[Label, int], tuple[Array, Array]] = {}
        self._starts = self._keys = self._values = _NO_KEYS

    def edits(self, row_ranges: Sequence[RowRange]) -> dict[int, tuple[Label, int]]:
        """For each source that has the label: it, and where in the log it was last changed."""
        found = {}
        for source in self._sources:
            log = row_ranges[source].table.log
            if log and (label := log.newest().labels.get(self._name)):
                found[source] = label, label.edited
        return found

    def absence(self, row_ranges: Sequence[RowRange]) -> SchemaError:
        """The error for when no store has it."""
        item = self._items[source := self._sources[0]]
        assert item
        return item.no_such(self._name, user_labels(row_ranges[source].table.log))

    def of(self, row_ranges: Sequence[RowRange], ids: Array, places: Array) -> Array:
        """The values for some located items. Strings come as objects."""
        if not (edits := self.edits(row_ranges)):
            raise self.absence(row_ranges)
        if edits != self._edits:
            self._join(edits)
        positions, headless = lookup.find_keys(places, ids, self._keys, self._starts)
        values = self._values.take(positions)
        if headless:  # Their episodes' first rows are evicted, so only the store knows their keys.
            values[positions < 0] = self._values[0]
            for source, (label, _) in edits.items():
                if (own := (positions < 0) & (ids >> SOURCE_SHIFT == source)).any():
                    found = lookup.copy_records(places[lookup.EPISODE_AT, own])
                    values[own] = label.of(episode_keys(row_ranges[source], found))
        return values

    def _join(self, edits: dict[int, tuple[Label, int]]) -> None:
        (one, (first, _)), *others = edits.items()
        for other, (label, _) in others:
            if label.kind != first.kind:
                raise SchemaError(
                    f"views {one} and {other} cannot be mixed: label {self._name!r} holds values "
                    "of different types"
                )
        self._tables = {edit: self._tables.get(edit) or _table(edit[0]) for edit in edits.values()}
        unlabelled = tuple(column[:1] for column in self._tables[edits[one]])
        sources = range(len(self._items))
        tables = [self._tables[edits[n]] if n in edits else unlabelled for n in sources]
        keys, values = zip(*tables, strict=True)
        self._starts, self._keys = np.cumsum([0, *map(len, keys)]), np.concatenate(keys)
        self._values, self._edits = np.concatenate(values), edits


def _table(label: Label) -> tuple[Array, Array]:
    """Its keys and their values, after a first pair that stands for the episodes without one."""
    keys, values = label.columns()
    values = np.concatenate([label.of(_LOWEST), values])
    values = values.astype(object) if values.dtype.kind == "U" else values
    return np.concatenate([_LOWEST, keys]), values
