"""`Scan`: one field of all that a view yields at one moment, without the padding."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from diskreplay._native.bitmap import Selections
from diskreplay._native.generator import Generator
from diskreplay._native.lookup import REMAINING
from diskreplay.batch import Batch
from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.errors import SchemaError
from diskreplay.sampling.query import Query
from diskreplay.stats.padding import field_for, real_values
from diskreplay.store.snapshot import Snapshot, size_of

_PIECE_BYTES = 4 << 20


class Scan:
    """Each pass over it gives the real values, `[n, ...]`, in pieces of bounded size.

    A piece comes with the index of its view in the mix. Views of weight 0 are left out.
    """

    def __init__(self, query: Query, key: str) -> None:
        if not isinstance(key, str):
            raise TypeError(
                f"key must be a field's flat name, such as 'obs/state'; got {key!r:.80}"
            )
        parts = query.parts
        len(query)  # So that it knows the fields.
        if query.plan and not query.transform:
            name = field_for(key, [*query.plan.fields, *query.plan.labels])
            if not any(part.hindsight for part in parts):  # Then no other field bears on it.
                parts = [replace(p, spec=replace(p.spec, keys=(name,))) for p in parts]
        # A query of its own, which nothing moves on to a later moment.
        self._query, self._key = Query(parts, query.shares, query.mixed), key
        with self._query.locked():
            row_ranges, items = self._query.refresh()
            self._items = [Selections([selection.frozen()]) for selection in items.parts]
            self._snapshots = [*map(Snapshot, query.stores, row_ranges)]
        self.counts = np.array([len(own) for own in self._items])
        """How many items each view has."""

    def __iter__(self) -> Iterator[tuple[int, Array]]:
        forms, weights = set(), self._query.shares
        generator = Generator(0)  # For hindsight's goals, which must be the same in each pass.
        for part in np.flatnonzero(weights).tolist() if len(weights) else range(len(self.counts)):
            for values in self._pieces(part, generator):
                if len(values):
                    forms.add(f"{values.dtype} {values.shape[1:]}")
                    if len(forms) > 1:
                        raise SchemaError(f"the steps of {self._key!r} differ: {sorted(forms)}")
                    yield part, values

    def _pieces(self, part: int, generator: Generator) -> Iterator[Array]:
        query, snapshots, snapshot = self._query, self._snapshots, self._snapshots[part]
        row_ranges, rule = [each.row_range for each in snapshots], query.parts[part].spec.rule
        indexes = np.array([each.index.address for each in snapshots if query.locates])
        most = 2  # Items, or steps of episodes. It grows to what fits in a piece.
        for ids in self._items[part].ids():
            steps = np.ones_like(ids)
            if rule and rule.heads:
                steps += snapshot.index.locate(snapshot.table, ids)[REMAINING]
            while len(ids):
                padded = np.maximum.accumulate(steps[:most]) * np.arange(1, len(ids[:most]) + 1)
                count = max(int(padded.searchsorted(most, "right")), 1)
                own = ids[:count] + (part << SOURCE_SHIFT)
                picks = query.pick(row_ranges, own, generator, indexes=indexes)
                assert picks.plan
                item = picks.plan.items[part]
                assert item
                rows = picks.plan.gatherer.rows_read(row_ranges, own, picks.found)
                snapshot.verify(rows % MAX_IDS)
                read = partial(query.read, picks, output=None if query.transform else "numpy")
                batch = read()
                fitting = _PIECE_BYTES * int(padded[count - 1]) // size_of(batch)
                ids, steps, most = ids[count:], steps[count:], min(16 * most, 2 + fitting)
                yield real_values(
                    self._key, batch, item.outputs, query.transform or Batch.copy, read
                )
