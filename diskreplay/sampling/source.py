"""`Source`: a view's rows at one moment, as copies and exports take them."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from diskreplay.episodes.index import rows_of
from diskreplay.episodes.records import OPEN
from diskreplay.snapshot import Snapshot
from diskreplay.storage.layout import Array


class Piece(NamedTuple):
    """Some rows by flat name, and whether each is the first or the last of its episode."""

    rows: dict[str, Any]
    streams: Array
    firsts: Array
    lasts: Array


class Episodes(NamedTuple):
    """Runs of consecutive steps, by first row."""

    addresses: Array
    steps: Array
    lengths: Array
    complete: Array


class Source:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.schema, self.rows = snapshot, snapshot.schema, snapshot.rows
        self.folder = snapshot.folder

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self.episodes.lengths)

    @cached_property
    def episodes(self) -> Episodes:
        addresses, found = self.snapshot.index.episodes()
        complete = found["whole"] & (found["ending"] != OPEN)
        return Episodes(addresses, np.zeros_like(addresses), found["length"], complete)

    def oldest_first(self, names: Sequence[str] | None = None) -> Iterator[Piece]:
        """Every row, with all its fields or those named."""
        for run in self.snapshot.scan():
            yield from self._pieces(run.ids, names)

    def by_episode(self, chosen: Any, names: Sequence[str] | None = None) -> Iterator[Piece]:
        """The rows of the episodes at these positions, one episode after another."""
        for ids, _ in rows_of(*(column[chosen] for column in self.episodes[:3])):
            yield from self._pieces(ids, names)

    def returns(self) -> Array:
        """The sum of each episode's rewards, over all agents if there are several."""
        returns = np.zeros(len(self))
        for ids, which in rows_of(*self.episodes[:3]):
            np.add.at(returns, which, self.snapshot.rewards(ids))
        return returns

    def _pieces(self, ids: Array, names: Sequence[str] | None) -> Iterator[Piece]:
        for own, rows in self.snapshot.batches(ids, names):
            places = self.snapshot.index.columns(self.snapshot.table, own)
            yield Piece(rows, places["stream"], places["step"] == 0, places["remaining"] == 0)
