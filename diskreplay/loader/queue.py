"""`Queue`: the items that a loader with `follow=True` delivers next."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.loader import ranks
from diskreplay.loader.budget import Budget
from diskreplay.loader.pacing import polls
from diskreplay.sampling.bitset import BitSet
from diskreplay.sampling.cursor import Cursor
from diskreplay.sampling.filters import by_store
from diskreplay.sampling.query import Query
from diskreplay.sampling.readiness import oldest_ready

PAUSE_SECONDS = 1.0
"""After so long with no new row, a batch is delivered though it is not full."""
_NEED = "with follow=True, the loader needs more rows, or an episode's end, for its next batch"
_LINE = 1 << 16
_NO_IDS = np.zeros(0, np.int64)


class Run:
    """Batches that were planned together, on the loop's thread, and may be read ahead."""

    def __init__(self, line: Array, edges: list[int], rank: int = 0, ranks: int = 1) -> None:
        self.line, self.edges, self.rank, self.ranks = line, edges, rank, ranks
        self.delivered = 0
        """How many of the batches, over all ranks."""
        self.is_stale = False

    def __iter__(self) -> Iterator[Array]:
        """The ids of this rank's batches."""
        line, edges = self.line.copy(), self.edges  # Users may change `batch.ids`.
        for turn in range(self.rank, len(edges) - 1, self.ranks):
            if not self.is_stale:
                yield line[edges[turn] : edges[turn + 1]]


class Queue:
    """Each item once, in the order in which they became items. The views of a mix take turns.

    It puts the next items in a line, and cuts that into a `Run`. Only those that are delivered
    count: if one of a batch's has gone by then, the rest of the run is planned again.
    """

    def __init__(self, query: Query, budget: Budget, drop_last: bool) -> None:
        self._query, self._budget, self._drop_last = query, budget, drop_last
        self._names, seen = [], Counter[str]()
        for part in query.parts:  # A mix may hold several views of one store.
            name = f"{part.store.uuid} {part.spec.name}"
            self._names.append(f"{name} {seen[name]}")
            seen[name] += 1
        self._cursors: dict[str, Cursor] = {}
        self._turn = 0
        self._line, self._marked = _NO_IDS, 0
        self._run = Run(_NO_IDS, [0])
        self._failures = 0
        """How many runs in a row had lost an item before their first batch was delivered."""
        with query.locked():
            self._look()

    @property
    def missed(self) -> int:
        return sum(cursor.missed for cursor in self._cursors.values())

    def state(self) -> dict[str, object]:
        self._mark()
        return {"turn": self._turn, "stores": {n: c.saved() for n, c in self._cursors.items()}}

    def load(self, state: Mapping[str, Any]) -> None:
        """A store that has left the view keeps its cursor, in case it comes back."""
        self._cursors = {name: Cursor.parse(saved) for name, saved in state["stores"].items()}
        self._run.is_stale, self._turn = True, state["turn"]
        self._line, self._marked, self._run = _NO_IDS, 0, Run(_NO_IDS, [0])
        with self._query.locked():
            self._look()

    def runs(self, timeout: float) -> Iterator[Run]:
        """Each waits until there is a batch for every rank. Rank 0 plans for all."""
        ranks.check_stores(ranks.of_first(lambda: self._names) == self._names)
        rank, count = ranks.place()
        wait = partial(self._wait, timeout, count)
        while True:
            self._mark()
            self._run.is_stale = True
            self._line, edges, self._cursors = ranks.of_first(wait)
            self._marked, self._run = 0, Run(self._line, edges, rank, count)
            self._failures += 1
            yield self._run

    def accept(self, run: Run, count: int) -> bool:
        """Count the run's next batch as delivered, if its `count` items are all still there."""
        if run.is_stale:
            return False
        start, stop = run.edges[(turn := run.delivered + run.rank) : turn + 2]
        is_whole = count == stop - start
        if run.rank or [store.latest().key() for store in self._query.stores] != self._moment:
            with self._query.locked():
                row_ranges, items = self._query.refresh()
                is_whole &= not self._is_rewound(row_ranges)
                is_whole &= len(items.keep(run.line[start:stop])) == count
        if run.ranks > 1:
            is_whole = all(ranks.of_all(is_whole))
        if is_whole:
            run.delivered += run.ranks
            self._failures = 0
        run.is_stale = not is_whole
        return is_whole

    def _is_rewound(self, row_ranges: list[Any]) -> bool:
        pairs = zip(self._names, row_ranges, strict=True)
        return any(self._cursors[name].is_rewound(rows) for name, rows in pairs)

    def _mark(self) -> None:
        """Move the ids that were delivered from the line to the cursors."""
        count = self._run.edges[self._run.delivered] - self._marked
        for cursor, ids in self._by_store(self._line[:count]):
            cursor.mark(ids)
        if count:
            self._turn = int(self._line[count - 1] >> SOURCE_SHIFT) + 1
        self._line, self._marked = self._line[count:], self._marked + count

    def _by_store(self, ids: Array) -> Iterator[tuple[Cursor, Array]]:
        parts = by_store(ids, count) if (count := len(self._names)) > 1 else [ids]
        return zip(map(self._cursors.__getitem__, self._names), parts, strict=True)

    def _look(self, haste: int = 0) -> list[Any]:
        """Bring the cursors and the line up to date. Gives the stores' row ranges."""
        row_ranges, items = self._query.refresh()
        if len(self._line):
            self._line = _NO_IDS if self._is_rewound(row_ranges) else items.keep(self._line)
        for source, (name, rows) in enumerate(zip(self._names, row_ranges, strict=True)):
            part, own = self._query.parts[source], items.parts[source]
            cursor = self._cursors.setdefault(name, Cursor(own.first, rows.end, rows.first))
            cursor.look(part, self._query.rule(source), rows, own, haste)
        if haste:
            bases = np.array([self._cursors[name].base for name in self._names])
            self._line = self._line[self._line % MAX_IDS >= bases[self._line >> SOURCE_SHIFT]]
        self._moment = [rows.key() for rows in row_ranges]
        return row_ranges

    def _wait(self, timeout: float, count: int) -> tuple[Array, list[int], dict[str, Cursor]]:
        pause = min(PAUSE_SECONDS, timeout / 2) if timeout else PAUSE_SECONDS
        # A learner that only ever asks for the oldest rows of a fast ring would get none.
        haste, tried = max(self._failures - 1, 0), None
        for idle in polls(self._query, timeout, lambda: _NEED):
            # Again after each pause too, since a writer that dies leaves no trace in its store.
            now = [store.latest().key() for store in self._query.stores], idle // pause
            if now == tried:
                continue
            tried = now
            with self._query.locked():
                self._extend(self._look(haste), self._budget.batch_size * count)
            edges, haste = self._budget.edges([self._line]), 0
            takes_rest = len(edges) <= count <= len(self._line) and idle >= pause
            edges = ranks.levelled(edges, len(self._line), self._drop_last or not takes_rest)
            if len(edges) > 1:
                break
        return self._line, edges, self._cursors

    def _extend(self, row_ranges: list[Any], least: int) -> None:
        """Put more items in the line, unless it has at `least` so many."""
        if len(self._line) >= least:
            return
        count, pieces = max(_LINE // len(self._names), least), []
        for source, (cursor, lined) in enumerate(self._by_store(self._line)):
            part, waiting = self._query.parts[source], cursor.waiting - BitSet.of(lined)
            ids = oldest_ready(part, self._query.rule(source), row_ranges[source], waiting, count)
            pieces.append(ids + (source << SOURCE_SHIFT))
        if len(pieces) > 1:
            turn = int(self._line[-1] >> SOURCE_SHIFT) + 1 if len(self._line) else self._turn
            pieces = pieces[turn:] + pieces[:turn]
            rounds = np.concatenate([np.arange(len(piece)) for piece in pieces])
            pieces = [np.concatenate(pieces)[rounds.argsort(kind="stable")]]
        self._line = np.concatenate([self._line, *pieces])
