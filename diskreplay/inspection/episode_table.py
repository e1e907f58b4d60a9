"""`EpisodeTable`: how the commands, the report and the viewer filter, sort and show episodes."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from diskreplay._native.lookup import ENDINGS
from diskreplay.common.types import Array
from diskreplay.inspection.formatting import counted
from diskreplay.inspection.typed import UNSET, typed_text, typed_value
from diskreplay.store.snapshot import Snapshot

Episodes = dict[str, Array]
LABEL = "label:"
"""Before a label's name in the viewer's table, so that none can hide a column that it adds."""


def _has(column: Array, part: str) -> Array:
    part = part.casefold()
    return np.array([part in text.casefold() for text in column.tolist()], bool)


_COMPARISONS: dict[str, Callable[[Array, Any], Any]] = {
    "=": operator.eq,
    "≠": operator.ne,
    "≥": operator.ge,
    "≤": operator.le,
    ">": operator.gt,
    "<": operator.lt,
    "has": _has,
}


def only(table: Episodes, chosen: Array) -> Episodes:
    """The episodes of a table that a mask or some positions choose."""
    return {name: column[chosen] for name, column in table.items()}


def no_such_row(snapshot: Snapshot) -> LookupError:
    held = f", with ids {snapshot.ids[0]} to {snapshot.ids[-1]}" if snapshot.rows else ""
    if dropped := snapshot.end - snapshot.first - snapshot.rows:
        held += f", besides {dropped:,} of dropped episodes"
    return LookupError(f"There is no such row: the store has {counted(snapshot.rows, 'row')}{held}")


def episode_of(snapshot: Snapshot, id: int) -> int:
    """The id of the episode that has the row `id`."""
    if not (0 <= id < snapshot.end and snapshot.has(np.array([id]))[0]):
        raise no_such_row(snapshot)
    return int(snapshot.episode_of(np.array([id]))[0])


def is_task(name: str) -> bool:
    """Whether a label or a field of this name says what is to be done. A `subtask` does not."""
    return bool(re.search(r"(?<![a-z])(task|instruction)$", name))


class EpisodeTable(Episodes):
    """The columns of `episode_table`, and for each label which episodes have no value (`unset`).

    A column gives those episodes NaN, `""` or `False`, and the last would pass for a verdict.
    """

    def __init__(self, columns: Mapping[str, Array], unset: Mapping[str, Array]) -> None:
        super().__init__(columns)
        self.unset = unset

    @classmethod
    def of(cls, snapshot: Snapshot, origins: bool = False) -> "EpisodeTable":
        columns, given = snapshot.episode_table(origins=origins), snapshot.has_labels()
        store, ending = snapshot.store, columns["ending"]
        if snapshot.table.state.writing and not (store.checkpoint or store.has_writer()):
            # Its writer was killed. The next would mark them so, even if only to drop or label.
            columns["ending"] = np.where(ending == "open", "interrupted", ending)
        return cls(columns, {name: ~given[name] | _is_blank(columns[name]) for name in given})

    def __missing__(self, name: str) -> Array:
        raise LookupError(f"The episodes have no column {name!r}.")

    def labels(self) -> Episodes:
        """Their columns, with any that holds the task or the instruction first."""
        return {name: self[name] for name in sorted(self.unset, key=is_task, reverse=True)}

    def lacking(self, name: str) -> Array:
        """Which episodes have no value in this column. All do, if there is no such column."""
        return self.unset.get(name, np.full(len(self["id"]), name not in self))

    def passing(self, name: str, test: str, value: Any) -> Array:
        """Which episodes pass a test. One that lacks a label passes only "is unset".

        The others are "=", "≠", "≥", "≤", ">", "<" and "has", which ignores case. The value may
        be text as it was typed, such as "1,000". Raises `ValueError` if it does not fit.
        """
        column, unset = self[name], self.lacking(name)
        if test == UNSET:
            return unset.copy()
        if column.dtype.kind in "UO" and isinstance(value, str):
            holds = _has if test == "has" else operator.eq
            if not holds(column, value).any():
                value = typed_text(value, column, [own.removeprefix(LABEL) for own in self])
            if name == "ending" and not holds(np.array(ENDINGS), value).any():
                raise ValueError(f"{value!r} is no ending; they are {', '.join(ENDINGS)}")
        elif test == "has":
            raise ValueError(f"`has` is for text, which {name!r} does not hold")
        elif isinstance(value, str):
            value = typed_value(value, column)
        if value is True and column.dtype.kind != "b":
            raise ValueError(f"{name!r} is not true or false, so give a value, as in {name}=VALUE")
        if column.dtype.kind == "f":
            column = np.where(_is_rounded(column, value, is_sum=name == "return"), value, column)
        return np.asarray(_COMPARISONS[test](column, value) & ~unset)

    def ordered(self, mask: Array, name: str, descending: bool) -> Array:
        """The positions of those in `mask`, sorted by a column. NaN and unset always come last."""
        positions = np.flatnonzero(mask)
        values = self[name][positions]
        if values.dtype.kind in "UO":
            values = np.unique(values, return_inverse=True)[1]
        if descending:
            values = -values.astype(np.float64)
        return np.asarray(positions[np.lexsort((values, self.lacking(name)[positions]))])

    def row(self, position: int) -> dict[str, Any]:
        """One episode as Python values, with `None` for a label that it lacks."""
        row = {name: column.item(position) for name, column in self.items()}
        return row | {name: None for name, unset in self.unset.items() if unset[position]}


def _is_rounded(column: Array, value: float, is_sum: bool) -> Array:
    """Which numbers are `value` but for float32's rounding, which makes 0.699999988 of 0.7."""
    # Where rewards cancel out, a sum's error is larger than its own size would suggest.
    slack = 1e-7 * abs(value) + min(1e-5 * abs(value), 1e-4)
    with np.errstate(all="ignore"):
        near = abs(column - value) < slack if is_sum else column == float(np.float32(value))
        return np.asarray(near & (column % 1 > 0))


def _is_blank(values: Array) -> Array:
    """NaN and the empty text, which count as no value."""
    return np.asarray(values == "" if values.dtype.kind == "U" else np.isnan(values))
