"""`EpisodeTable`: how the commands, the report and the viewer filter, sort and show episodes."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.store.snapshot import Snapshot

Episodes = dict[str, Array]
_TESTS: dict[str, Callable[[Array, Any], Any]] = {
    "=": operator.eq,
    "≠": operator.ne,
    "≥": operator.ge,
    "≤": operator.le,
    "has": lambda column, part: np.char.find(column, part) >= 0,
}


def only(table: Episodes, chosen: Array) -> Episodes:
    """The episodes of a table that a mask or some positions choose."""
    return {name: column[chosen] for name, column in table.items()}


class EpisodeTable(Episodes):
    """The columns of `episode_table`, and for each label which episodes have no value (`unset`).

    A column gives those episodes NaN, `""` or `False`, and the last would pass for a verdict.
    """

    def __init__(self, columns: Mapping[str, Array], unset: Mapping[str, Array]) -> None:
        super().__init__(columns)
        self.unset = unset

    @classmethod
    def of(cls, snapshot: Snapshot) -> "EpisodeTable":
        columns, given = snapshot.episode_table(), snapshot.has_labels()
        return cls(columns, {name: ~given[name] | _is_blank(columns[name]) for name in given})

    def __missing__(self, name: str) -> Array:
        raise LookupError(f"The episodes have no column {name!r}.")

    def lacking(self, name: str) -> Array:
        """Which episodes have no value in this column. All do, if there is no such column."""
        return self.unset.get(name, np.full(len(self["id"]), name not in self))

    def passing(self, name: str, test: str, value: Any) -> Array:
        """Which episodes pass a test such as "≥". One that lacks a label passes only "is unset"."""
        column, unset = self[name], self.lacking(name)
        return np.asarray(unset if test == "is unset" else _TESTS[test](column, value) & ~unset)

    def ordered(self, mask: Array, name: str, descending: bool) -> Array:
        """The positions of the episodes in `mask`, sorted by a column, with NaN last either way."""
        positions = np.flatnonzero(mask)
        values = self[name][positions]
        if descending:
            ranks = (
                np.unique(values, return_inverse=True)[1] if values.dtype.kind == "U" else values
            )
            values = -ranks.astype(np.float64)
        return positions[values.argsort(kind="stable")]

    def row(self, position: int) -> dict[str, Any]:
        """One episode as Python values, with `None` for a label that it lacks."""
        row = {name: column.item(position) for name, column in self.items()}
        return row | {name: None for name, unset in self.unset.items() if unset[position]}


def _is_blank(values: Array) -> Array:
    """NaN and the empty text, by which a label is taken off again."""
    return np.asarray(values == "" if values.dtype.kind == "U" else np.isnan(values))
