"""Cuts a series of items into batches: by their number, and by the sum of their sizes."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy

import numpy as np

from diskreplay._native.generator import Generator
from diskreplay.common.types import Array
from diskreplay.fields.arguments import check_count
from diskreplay.loader.jobs import Job
from diskreplay.sampling.query import Query
from diskreplay.sampling.sizes import Sizes

_MAX_BUDGET = 1 << 62
_FIRST_DRAW = 256


class Budget:
    """At most `batch_size` items, and for each key of `limits` at most so much in `View.sizes`."""

    def __init__(self, query: Query, batch_size: int, limits: Mapping[str, int] | None) -> None:
        if limits is not None and not (isinstance(limits, Mapping) and limits):
            raise TypeError(
                f"budget maps fields to limits, as in {{'tokens': 4096}}; got {limits!r:.80}"
            )
        self._query, self.batch_size = query, batch_size
        self.limits = {
            key: check_count(limit, f"budget[{key!r}]", 1, _MAX_BUDGET)
            for key, limit in (limits or {}).items()
        }
        self._sizes = [Sizes(query, key) for key in self.limits]

    def _totals(self, ids: Array) -> list["memoryview[int]"]:
        """For each key, the sum of the sizes before each item, and then of all."""
        return [np.append(0, sizes.of(ids).cumsum()).data for sizes in self._sizes]

    def _stop(self, totals: list["memoryview[int]"], start: int) -> int:
        """Where the batch from `start` ends: past the last item, if it has room for another."""
        stop = start + self.batch_size
        for sums, limit in zip(totals, self.limits.values(), strict=True):
            if (over := bisect_right(sums, sums[start] + limit, start)) < len(sums):
                stop = min(stop, max(over - 1, start + 1))
        return stop

    def edges(self, pieces: Iterable[Array]) -> list[int]:
        """0, and then where each full batch of these ids ends."""
        edges, left = [0], np.zeros(0, np.int64)
        for piece in pieces:
            ids, start, before = np.concatenate([left, piece]), 0, edges[-1]
            totals = self._totals(ids)
            while (stop := self._stop(totals, start)) <= len(ids):
                edges.append(before + (start := stop))
            left = ids[start:]
        return edges

    def drawn(self, generators: Iterable[Generator], carried: Sequence[float]) -> Iterator[Job]:
        """Sampled batches. Each starts with the item that did not fit in the one before.

        To draw afresh instead would favour small items. `carried` is its id and any chance.
        """
        for generator in generators:
            ids = self._query.present(np.array(carried[:1], np.int64), copy(generator)).ids
            chances = np.array(carried[1:] if len(ids) else [])
            stop = len(ids) + 1
            while stop > len(ids):
                count = min(max(len(ids), _FIRST_DRAW), self.batch_size)
                picks = self._query.draw(generator, count)
                ids = np.append(ids, picks.ids)
                chances = chances if picks.chances is None else np.append(chances, picks.chances)
                stop = self._stop(self._totals(ids), 0)
            carried = ids[stop : stop + 1].tolist() + chances[stop : stop + 1].tolist()
            yield Job(ids[:stop], generator, chances[:stop] if len(chances) else None, carried)
