"""`Order`: a source's rows, brought together by episode and put in the order of their steps."""

import numpy as np

from diskreplay.common.types import Array
from diskreplay.datasets.columns import NO_ROWS, TEXT, Column
from diskreplay.datasets.rules.keys import no_ids
from diskreplay.errors import DatasetError


class Order:
    """Runs of rows that have the same keys and count up by one, sorted into episodes.

    `ends` are the episodes' last rows after that. `gaps` says by how much the count skips ahead,
    or goes back, between runs with the same keys. `breaks` are the ends at such a gap, unless the
    count starts again there.
    """

    def __init__(
        self, keys: list[Column], ids: Column | None, step: Column | None, files: Array, length: int
    ) -> None:
        changes = [_changes(key, 0) for key in keys] + ([_changes(step, 1)] if step else [])
        starts = np.unique(np.concatenate([files, *changes]))
        sizes = np.diff(starts, append=length)
        values = [_codes(key, starts) for key in keys]
        # Shards of one table share their ids; the logs of several runs each start them again.
        firsts = [_codes(column, files) for column in (ids, step) if ids and column]
        counts = step.take(starts).astype(np.int64) if step else np.zeros_like(starts)
        if ids:
            are_shards = np.unique(firsts, axis=1).shape[1] == len(files) or ids.name == "eps_id"
        else:  # A count that starts again shows for itself where an episode does.
            are_shards = bool(step) and np.count_nonzero(counts == counts.min()) > 1
        values.append(files.searchsorted(starts, "right") * (not are_shards))
        _, seen, which = np.unique(values, axis=1, return_index=True, return_inverse=True)
        episodes = seen[which.ravel()]
        order = np.lexsort((counts, episodes))
        # An id that was used twice has some step twice, and then the file's order decides.
        overlap = np.diff(counts[order]) < sizes[order][:-1]
        self._has_step = bool(step)
        self._repeats = bool(step and (overlap & (np.diff(episodes[order]) == 0)).any())
        if not ids or self._repeats:
            order = episodes.argsort(kind="stable")
        same = np.diff(episodes[order]) == 0
        self.gaps = (np.diff(counts[order]) - sizes[order][:-1]) * same * bool(step)
        self.are_moved = bool((np.diff(order) < 0).any())
        self._stops = sizes[order].cumsum()
        self._shifts = (starts + sizes)[order] - self._stops
        self.ends: Array = self._stops[np.append(~same | (self.gaps != 0), True)] - 1
        goes_on = counts[order][1:] > max(counts.min(), 1)
        self.breaks: Array = self._stops[:-1][(self.gaps != 0) & goes_on] - 1

    def gathered(self, column: Column) -> Column:
        """A column with its rows in the new order."""
        length = int(self._stops[-1])
        return column.fitting(length).picked(length, self._sources) if self.are_moved else column

    def tells_runs(self, key: Column) -> bool:
        """Whether a `seed` or a `run` tells runs apart, and is no step's own seed or button."""
        values = np.unique(firsts := next(key.slabs())[1])
        if 2 * len(values) > len(firsts):
            return False
        if self._repeats or not {*values.tolist()} <= {0, 1}:
            return True
        within = np.setdiff1d(_changes(self.gathered(key), 0) - 1, self.ends)
        return not self._has_step and bool(np.diff(self.ends.searchsorted(within)).all())

    def _sources(self, rows: Array) -> Array:
        return np.asarray(rows + self._shifts[self._stops.searchsorted(rows, "right")])


def _changes(column: Column, by: int) -> Array:
    """The rows whose value is not the one before plus `by`."""
    found = [NO_ROWS]
    for start, values in column.rows(1, column.length).slabs():
        before = column.read(start, start + len(values))
        found.append(start + 1 + np.flatnonzero(values != (before + by if by else before)))
    return np.concatenate(found)


def _codes(column: Column, rows: Array) -> Array:
    """The ids at some rows, as small integers."""
    values = column.take(rows)
    if len(empty := rows[values == "" if values.dtype == TEXT else values != values]):
        raise DatasetError(f"{column.name!r} is empty at row {empty[0]}; fill it, or {no_ids()}")
    return np.unique(values, return_inverse=True)[1]
