"""`Finding`: the rows and the episodes that have one kind of fault."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.inspection.formatting import counted
from diskreplay.store.snapshot import Snapshot

MAX_LISTED_IDS = 1000


class Finding:
    """It counts every row, but keeps only the lowest ids, and the lowest of each episode."""

    def __init__(self, snapshot: Snapshot, kind: str, field: str | None = None) -> None:
        self._snapshot, self.kind, self.field, self.count = snapshot, kind, field, 0
        self.ids: list[int] = []
        self._firsts: dict[int, int] = {}
        self._dimensions: dict[int, int] = {}

    def add(self, ids: Array, dimensions: Array | None = None) -> "Finding":
        """Each row at most once, in any order, and perhaps the dimension at fault in each."""
        if len(ids):
            ids = ids[order := np.argsort(ids)]
            self.count += len(ids)
            self.ids = sorted(self.ids + ids[:MAX_LISTED_IDS].tolist())[:MAX_LISTED_IDS]
            episodes, firsts = np.unique(self._snapshot.episode_of(ids), return_index=True)
            for episode, id in zip(episodes.tolist(), ids[firsts].tolist(), strict=True):
                self._firsts[episode] = min(id, self._firsts.get(episode, id))
            if dimensions is not None:
                kept = np.union1d(firsts, np.flatnonzero(ids <= self.ids[-1]))
                self._dimensions.update(np.stack([ids, dimensions[order]], axis=1)[kept].tolist())
        return self

    @property
    def rows(self) -> str:
        return counted(self.count, "row")

    def plain(self, message: str) -> Iterator[dict[str, Any]]:
        """As `check` gives it, unless no row has the fault."""
        if not self.count:
            return
        episodes = sorted(self._firsts)
        first_ids = [self._firsts[episode] for episode in episodes]
        yield {
            "kind": self.kind,
            "field": self.field,
            "count": self.count,
            "ids": self.ids,
            "episodes": episodes,
            "first_ids": first_ids,
            "dimensions": [self._dimensions.get(id) for id in self.ids],
            "first_dimensions": [self._dimensions.get(id) for id in first_ids],
            "message": message,
        }
