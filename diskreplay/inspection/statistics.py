"""`stats` and `episodes`: the statistics of every field, and the table of episodes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from diskreplay._native.lookup import ENDINGS
from diskreplay._native.statistics import rows_before
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.arrays import FixedArray
from diskreplay.inspection.episode_table import Episodes, EpisodeTable, only
from diskreplay.inspection.formatting import QUANTILES, dimension_names, plain
from diskreplay.inspection.groups import by_label, with_task
from diskreplay.inspection.opening import Inspected, snapshot_of
from diskreplay.inspection.values import (
    GRAPH_SIZES,
    has_dimensions,
    in_heap,
    numbers_in,
    shared_rows,
)
from diskreplay.stats.summaries import Columns, Moments, as_shares
from diskreplay.store.snapshot import Run, Snapshot

_SORTED_NUMBERS = 1 << 23


def episodes(source: Inspected, *, progress: bool = False) -> Episodes:
    """A table of the episodes, in the order of `buffer.episodes()`, as a dict of NumPy columns.

    Args:
        source: A store's folder, an open buffer, or a dataset that `import_dataset` reads.
        progress: Whether to draw a bar, if stderr is a terminal.

    Returns:
        `id` and `last_id`, of the first and the last row; `stream`; `length`; `return`, the sum
        of all agents' rewards, if the store has any; `complete`, false if open, interrupted or
        partly evicted; `ending`: "terminated" or "truncated" by its flags, "reset" with no flag,
        "cut" by `end_episode`, "interrupted" where nobody ended it, or "open"; `origin`, which
        names where it was first stored; and each label.
    """
    with snapshot_of(source, progress) as snapshot:
        return dict(EpisodeTable.of(snapshot, origins=True))


def stats(
    source: Inspected,
    *,
    quantiles: Sequence[float] = QUANTILES,
    limit: int | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Statistics of every field, of each of its dimensions, of the episodes, and by label.

    A *summary* below is a dict of `min`, `max`, `mean` and `std`, which leave out NaN and infinity
    and are `None` if nothing else is there, and of `non_finite`, which counts what they left out.

    Args:
        source: A store's folder, an open buffer, or a dataset that `import_dataset` reads.
        quantiles: Those to give for each dimension, from 0 to 1. Where a field has over 8 million
            numbers, they are taken from a random sample.
        limit: The most values to list for a label. Past that, numbers are grouped in ranges, and
            the rarer texts share one group.
        progress: Whether to draw a bar, if stderr is a terminal.

    Returns:
        `rows`; `quantiles`, as given; `fields`, a summary of each field of numbers, and of each
        array in a graph, as in `"obs.x"`; `dimensions`, for each field of up to 1,024 real numbers
        that is no image, a summary of each number with its `name` and `quantiles`; `graphs`, a
        summary of the `nodes` and the `edges` of each graph field; and `episodes`, with their
        `count`, how many are `complete`, a count for each of the `endings`, and a summary with a
        `median` of the `length` and the `return` of the complete ones.

        `labels` has a list of groups for each label, the task first. A group has a `title`; its
        `value`, if it is one; how many `values` it spans, which is 0 for the episodes that lack
        the label; its `episodes` and `rows`; how many episodes are `complete`; their
        `mean_return`; and how many of their returns are `non_finite`, and not in that mean.

    Raises:
        SchemaError: A quantile is not from 0 to 1, or `limit` is below 1.
        CorruptStoreError: A row does not match its checksum.
    """
    shares = as_shares(quantiles)
    if limit is not None and limit < 1:
        raise SchemaError(f"limit is 1 or more, or None for all values; got {limit}")
    with snapshot_of(source, progress) as snapshot:
        return measure(snapshot, EpisodeTable.of(snapshot), shares, limit)


def measure(
    snapshot: Snapshot, table: EpisodeTable, shares: Array | None, limit: int | None
) -> dict[str, Any]:
    """What `stats` gives. The report gives no `shares` of quantiles, and gets no dimensions."""
    tally = _Tally(snapshot, by_dimension=shares is not None)
    for run in snapshot.scan("Measuring"):
        tally.add(run)
    fields: dict[str, Any] = {}
    graphs, dimensions = {}, {}
    for name, parts in tally.numbers.items():
        if snapshot.schema.codecs[name].kind == "graph":
            graphs[name] = {s: parts.pop(p).plain() for s, p in GRAPH_SIZES.items() if p in parts}
        fields |= {name + part: moments.plain() for part, moments in parts.items()}
    for field, columns in tally.columns.items():
        names = dimension_names(snapshot.attrs, field, snapshot.schema.codecs[field].field.shape)
        pairs = zip(names, columns.plain(np.asarray(shares)), strict=True)
        dimensions[field] = [{"name": name} | figures for name, figures in pairs]
    return {
        "rows": snapshot.rows,
        "fields": fields,
        "graphs": graphs,
        "episodes": _episode_figures(table),
        "quantiles": plain(shares),
        "dimensions": dimensions,
        "labels": by_label(with_task(table, snapshot), limit),
    }


def _episode_figures(episodes: Episodes) -> dict[str, Any]:
    done = only(episodes, episodes["complete"])
    return {
        "count": len(episodes["id"]),
        "complete": len(done["id"]),
        "endings": {ending: int((episodes["ending"] == ending).sum()) for ending in ENDINGS},
        "length": _with_median(done["length"]),
        "return": _with_median(done["return"]) if "return" in done else None,
    }


def _with_median(values: Array) -> dict[str, Any]:
    halves = values[np.isfinite(values)] / 2  # So that the middle two cannot overflow.
    median = 2 * float(np.median(halves)) if len(halves) else None
    return Moments.of_finite(values).plain() | {"median": median}


class _Tally:
    """The statistics of every field so far."""

    def __init__(self, snapshot: Snapshot, by_dimension: bool) -> None:
        self._snapshot = snapshot
        codecs = snapshot.schema.codecs
        self.numbers: dict[str, dict[str, Moments]] = {
            name: defaultdict(Moments)
            for name, codec in codecs.items()
            if codec.kind not in ("str", "json")
        }
        """By field, and then by suffix, as `numbers_in` gives them."""
        self.columns = {
            name: Columns(_SORTED_NUMBERS / math.prod(codec.shape) / snapshot.rows)
            for name, codec in codecs.items()
            if by_dimension and snapshot.rows and has_dimensions(codec)
        }
        self._pairs = [
            pair
            for pair in snapshot.schema.successors.items()
            if all(isinstance(codec := codecs[n], FixedArray) and codec.heap for n in pair)
            and codecs[pair[0]].describe() == codecs[pair[1]].describe()
        ]

    def add(self, run: Run) -> None:
        unread, codecs = dict.fromkeys(self.numbers, run.ids), self._snapshot.schema.codecs
        for name, later in self._pairs:
            # A frame that is stored once, as an `obs` and a `next_obs`, is read once.
            before = rows_before(run.ids, run.records)
            same = shared_rows(run, before, codecs[name], codecs[later])
            self._count(run, run.ids[same], name, later)
            unread[name], unread[later] = run.ids[~same], np.delete(run.ids, before[same])
        for name, ids in unread.items():
            self._count(run, ids, name)

    def _count(self, run: Run, ids: Array, *names: str) -> None:
        """Read the first of these fields, and count its values for all of them."""
        codec = self._snapshot.schema.codecs[names[0]]
        # Plain frames would cost more to gather than to measure where they lie.
        starts = None if codec.name in self.columns else in_heap(self._snapshot, run, codec)
        if starts is not None and isinstance(codec, FixedArray) and codec.field.dtype == np.uint8:
            starts = starts[run.ids.searchsorted(ids)]
            moments = Moments.of_bytes(run.heap, starts, codec.size)
            for name in names:
                self.numbers[name][""] += moments
            return
        for _, values in self._snapshot.pieces(codec.name, ids):
            for part, numbers in numbers_in(codec, values).items():
                moments = Moments.of_finite(numbers)
                for name in names:
                    self.numbers[name][part] += moments
            for name in self.columns.keys() & names:
                self.columns[name].add(values)
