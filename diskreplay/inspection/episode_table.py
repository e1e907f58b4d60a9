"""`episodes`: the table of every episode."""

import numpy as np

from diskreplay.inspection.locating import Inspected, snapshot_of
from diskreplay.snapshot import Snapshot
from diskreplay.storage.layout import Array

Episodes = dict[str, Array]


def episodes(source: Inspected, *, progress: bool = False) -> Episodes:
    """A table of the episodes, in the order of `buffer.episodes()`, as a dict of columns.

    Returns:
        `id` and `last_id`, of the first and the last row; `stream`; `length`; `return`, the sum
        of all agents' rewards, if the store has any; `complete`, false if open or partly evicted;
        and `ending`: "terminated" or "truncated" by its flags, "reset" with no flag, "cut" by
        `end_episode` or by reopening, or "open".
    """
    with snapshot_of(source, progress) as snapshot:
        return snapshot.episode_table()


def only(table: Episodes, rows: Array) -> Episodes:
    return {name: column[rows] for name, column in table.items()}


def rows_of_episode(snapshot: Snapshot, id: int) -> Array:
    """The ids of the episode that has the row `id`."""
    _, step, remaining, _ = snapshot.index.locate(snapshot.table, np.array([id]))[:, 0]
    return snapshot.shift(np.array(id), np.arange(-step, remaining + 1))
