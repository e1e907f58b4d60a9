"""The columns of `episode_table`: how each is worked out, for any of a store's episodes."""

from collections.abc import Callable, Sequence

import numpy as np

from diskreplay._native import lookup, tables
from diskreplay.common.types import Array
from diskreplay.sampling.episodes import (
    COLUMNS,
    EpisodeIndex,
    are_complete,
    endings_of,
    episode_keys,
    user_labels,
)
from diskreplay.storage.extents import RowRange
from diskreplay.storage.log import ORIGIN

IS_OPEN = "\0open"
"""A column that is not listed, like `ORIGIN`: whether the episode may get more rows."""
_MEMBERS = {"id": "head", "last_id": "last", "stream": "stream", "length": "length"}
_ENDINGS = np.array(lookup.ENDINGS)


class Columns:
    """Those of one moment.

    Args:
        rewards: The fields that make the return.
        sums: Gives the sum of those fields for each of some ids.
    """

    def __init__(
        self,
        index: EpisodeIndex,
        row_range: RowRange,
        rewards: Sequence[str],
        sums: Callable[[RowRange, Array], Array],
    ) -> None:
        self.row_range, self.rewards, self._index, self._sums = row_range, rewards, index, sums
        self.labels = user_labels(row_range.table.log)

    def index(self) -> EpisodeIndex:
        """At this moment, though a user's function may have moved it on."""
        return self._index.refresh(self.row_range, endings=True)

    def names(self) -> list[str]:
        """A label named `origin` takes the place of that column."""
        own = [name for name in COLUMNS if self.rewards or name != "return"]
        return [*own, *self.labels] if "origin" in self.labels else [*own, "origin", *self.labels]

    def table(self, names: Sequence[str]) -> dict[str, Array]:
        """These columns, for all the episodes."""
        addresses, found = self.index().episodes()
        return {name: np.ascontiguousarray(self.of(name, addresses, found)) for name in names}

    def of(self, name: str, addresses: Array, found: Array) -> Array:
        """One column, for the episodes with these addresses and records."""
        if name in _MEMBERS:
            return found[_MEMBERS[name]]
        if name == "return":
            return self._index.returns(self.row_range, addresses, self.rewards, self._sums)
        if name in self.labels:
            return self.labels[name].of(episode_keys(self.row_range, found))
        if name == "ending":
            return _ENDINGS.take(endings_of(found))
        if name == "complete":
            return are_complete(found)
        if name == IS_OPEN:
            return np.asarray(found["ending"] == lookup.OPEN)
        own = origins(self.row_range, found)
        return own if name == ORIGIN else tables.origins_as_text(own)


def origins(row_range: RowRange, found: Array) -> Array:
    """Where each episode was first stored, as bytes. Only a copy keeps them, as a hidden label."""
    table, starts, whole = row_range.table, found["head"].copy(), found["whole"].copy()
    tags = np.zeros_like(starts)
    tags[whole] = tables.tags(table.array, starts[whole])
    if not whole.all():
        gone = table.evicted(row_range.first).of(found["stream"][~whole])
        starts[~whole] = np.where(gone["tag"], gone["start"], gone["stream"])
        tags[~whole] = gone["tag"]
    own = packed_origins(table.state.uuid, starts, tags)
    if not (label := table.log and table.log.newest().labels.get(ORIGIN)):
        return own
    copied = label.of(episode_keys(row_range, found))
    return np.where(copied == b"", own, copied)


def origins_at(row_range: RowRange, ids: Array) -> Array:
    """For episodes that a copy starts at these rows."""
    return packed_origins(row_range.table.state.uuid, ids, tables.tags(row_range.table.array, ids))


def packed_origins(uuid: str, starts: Array, tags: Array) -> Array:
    """16 bytes each: 6 of the store's uuid, 6 of the first row's id, and 4 of its tag."""
    store, starts = np.uint64(int(uuid[:12], 16) << 16), starts.astype(np.uint64)
    words = np.empty((len(starts), 2), ">u8")
    words[:, 0] = store | starts >> np.uint64(32)
    words[:, 1] = starts << np.uint64(32) | tags.astype(np.uint64)
    return words.view("S16")[:, 0]
