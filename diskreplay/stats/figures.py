"""`View.stats` and `mean_std`: the statistics of a field, as a view yields it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO, Any, Protocol

import numpy as np

from diskreplay.common.types import Array
from diskreplay.common.urls import local_path
from diskreplay.errors import NotEnoughDataError
from diskreplay.sampling.item_spec import ItemSpec
from diskreplay.sampling.query import Part, Query
from diskreplay.stats.scan import Scan
from diskreplay.stats.summaries import Moments, as_shares, exact_quantiles
from diskreplay.store.folders import open_reader

_MAX_COUNT = 2.0**50  # Ranks are worked out as floats.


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
        pieces: Iterable[tuple[int, Array]] = scan
        if query.transform and len(shares):  # A map may be random, and each pass must see the same.
            pieces = _Spool(scan, stack.enter_context(TemporaryFile()))
        parts = [Moments()] * len(query.parts)
        for part, values in pieces:
            parts[part] += Moments.of(values)
        counts = np.array([moments.count for moments in parts])
        if not counts.any():
            query.check_split()
            raise NotEnoughDataError(f"the view has no item with a value of {key!r}")
        repeats = _repeats(query.shares_for(scan.counts), scan.counts, counts)
        total = sum(map(Moments.repeated, parts, repeats), Moments())
        found = np.zeros((0, *np.shape(total.mean)))
        if len(shares):
            found = exact_quantiles(
                lambda: ((values, repeats[part]) for part, values in pieces), total.count, shares
            )
    figures = {"mean": total.mean, "std": total.std, "min": total.low, "max": total.high}
    figures["quantiles"] = np.where(np.isnan(total.low), np.nan, found)
    return {name: np.asarray(figure) for name, figure in figures.items()}


def _repeats(weights: Array, items: Array, counts: Array) -> list[int]:
    """How often to count each value of each view in a mix: in proportion to an item's chance."""
    chances = (weights / np.maximum(items, 1) if len(weights) else 1.0) * (counts > 0)
    ratios = chances / chances[chances > 0].min()
    if ratios.max() > 1:  # Whole numbers keep the counting exact, and large ones keep the ratios.
        scale = _MAX_COUNT / (ratios @ counts)
        ratios = np.ceil(ratios * (scale // 1 or scale))
    return [int(ratio) for ratio in ratios]


class _Spool:
    """Gives the same pieces any number of times, from a file."""

    def __init__(self, pieces: Iterable[tuple[int, Array]], file: IO[bytes]) -> None:
        self._file, self._parts = file, []
        for part, values in pieces:
            np.save(file, values)
            self._parts.append(part)

    def __iter__(self) -> Iterator[tuple[int, Array]]:
        self._file.seek(0)
        return ((part, np.load(self._file)) for part in self._parts)
