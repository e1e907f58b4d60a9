"""`View.stats` and `mean_std`: the statistics of a field, as a view yields it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Any, Protocol

import numpy as np

from diskreplay._native.bitmap import Selections
from diskreplay._native.generator import Generator
from diskreplay._native.lookup import REMAINING
from diskreplay.batch import Batch
from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.common.urls import local_path
from diskreplay.errors import NotEnoughDataError, SchemaError
from diskreplay.sampling.item_spec import ItemSpec
from diskreplay.sampling.query import Part, Query
from diskreplay.stats.padding import field_for, real_values
from diskreplay.stats.summaries import Moments, as_shares, exact_quantiles
from diskreplay.store.folders import open_reader
from diskreplay.store.snapshot import Snapshot, size_of

_MAX_COUNT = 2.0**50  # Ranks are worked out as floats.
_LEAST_RATIO = 1e-100  # So that no ratio of two chances overflows.
_PIECE_BYTES = 4 << 20


class AnyView(Protocol):
    query: Query


def mean_std(source: AnyView | str | os.PathLike[str], key: str) -> tuple[Array, Array]:
    """The `mean` and `std` of `View.stats`: a field's mean and population standard deviation.

    Args:
        source: A buffer, any view, or the path of a store.
        key: The field's name, such as `"action"` or `"obs/state"`.

    Returns:
        `(mean, std)`, as float64 arrays shaped like one step's value. A NaN in the data gives NaN.

    Raises:
        SchemaError: There is no such field, or it does not hold real numbers.
        NotEnoughDataError: There is no item.
    """
    if isinstance(source, str | os.PathLike):
        store = open_reader(local_path(source).resolve())
        query = Query([Part(store, ItemSpec())])
    elif isinstance(getattr(source, "query", None), Query):
        query = source.query
    else:
        raise TypeError(f"expected a ReplayBuffer, a view or a path, got {type(source).__name__}")
    figures = field_stats(query, key, ())
    return figures["mean"], figures["std"]


def field_stats(query: Query, key: str, wanted: Any) -> dict[str, Array]:
    shares, scan = as_shares(wanted), Scan(query, key)
    with ExitStack() as stack:
        pieces: Iterable[tuple[float, Array]] = scan
        if query.transform and len(shares):  # A map may be random, and each pass must see the same.
            pieces = _Spool(scan, stack.enter_context(TemporaryFile()))
        by_chance: dict[float, Moments] = {}
        for chance, values in pieces:
            by_chance[chance] = by_chance.get(chance, Moments()) + Moments.of(values)
        if not by_chance:
            query.check_split()
            raise NotEnoughDataError(f"the view has no item with a value of {key!r}")
        repeats = _repeats(by_chance)
        total = sum(map(Moments.repeated, by_chance.values(), repeats.values()), Moments())
        found = np.zeros((0, *np.shape(total.mean)))
        if len(shares):
            found = exact_quantiles(
                lambda: ((values, repeats[own]) for own, values in pieces), total.count, shares
            )
    figures = {"mean": total.mean, "std": total.std, "min": total.low, "max": total.high}
    figures["quantiles"] = np.where(np.isnan(total.low), np.nan, found)
    return {name: np.asarray(figure) for name, figure in figures.items()}


def _repeats(by_chance: dict[float, Moments]) -> dict[float, int]:
    """How often to count each value: in proportion to its item's chance."""
    ratios = (np.array([*by_chance]) / max(by_chance)).clip(min=_LEAST_RATIO)
    ratios /= ratios.min()
    if ratios.max() > 1:  # Whole numbers keep the counting exact, and large ones keep the ratios.
        scale = _MAX_COUNT / (ratios @ [moments.count for moments in by_chance.values()])
        ratios = np.ceil(ratios * (scale // 1 or scale))
    return dict(zip(by_chance, map(int, ratios), strict=True))


class _Spool:
    """Gives the same pieces any number of times, from a file."""

    def __init__(self, pieces: Iterable[tuple[float, Array]], file: IO[bytes]) -> None:
        self._file, self._chances = file, []
        for chance, values in pieces:
            np.save(file, values)
            self._chances.append(chance)

    def __iter__(self) -> Iterator[tuple[float, Array]]:
        self._file.seek(0)
        return ((chance, np.load(self._file)) for chance in self._chances)


class Scan:
    """Each pass over it gives the real values, `[n, ...]`, in pieces of bounded size.

    A piece comes with a number in proportion to the chance of each of its items, by the weights
    of mixes and of episodes. Items that have no chance are left out.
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
            self._weights = [
                np.concatenate([[], *map(selection.tree.get, own.ids())])
                if part.filters.weights
                else None
                for part, selection, own in zip(parts, items.parts, self._items, strict=True)
            ]
            totals = self._query.sampler.totals(items)
        shares = query.shares_for(totals)
        self._scales = shares / np.where(totals, totals, 1) if len(shares) else np.ones(len(parts))

    def __iter__(self) -> Iterator[tuple[float, Array]]:
        forms = set()
        generator = Generator(0)  # For hindsight's goals, which must be the same in each pass.
        for part in np.flatnonzero(self._scales).tolist():
            for weight, values in self._pieces(part, generator):
                if len(values):
                    forms.add(f"{values.dtype} {values.shape[1:]}")
                    if len(forms) > 1:
                        raise SchemaError(f"the steps of {self._key!r} differ: {sorted(forms)}")
                    yield weight * self._scales[part], values

    def _by_weight(self, part: int) -> Iterator[tuple[float, Array]]:
        """A view's ids, in groups that have one weight."""
        items, weights = self._items[part], self._weights[part]
        if weights is None:
            yield from ((1, ids) for ids in items.ids())
            return
        order = weights.argsort(kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(weights[order], prepend=0)))[1:]:
            yield weights[positions[0]], items.select(positions)

    def _pieces(self, part: int, generator: Generator) -> Iterator[tuple[float, Array]]:
        query, snapshots, snapshot = self._query, self._snapshots, self._snapshots[part]
        row_ranges, rule = [each.row_range for each in snapshots], query.parts[part].spec.rule
        indexes = np.array([each.index.address for each in snapshots if query.locates])
        most = 2  # Items, or steps of episodes. It grows to what fits in a piece.
        for weight, ids in self._by_weight(part):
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
                transform = query.transform or Batch.copy
                yield weight, real_values(self._key, batch, item.outputs, transform, read)
