"""How the values of each field are spread, from a sample of its rows."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from diskreplay.common.types import Array
from diskreplay.fields.codec import Codec
from diskreplay.inspection.values import is_clock, numbers_in, shown_fields
from diskreplay.report import plots
from diskreplay.store.snapshot import Snapshot

_MOST = 32
_ROWS, _GRAPHS, _NUMBERS = 100_000, 2000, 4_000_000


class Histogram(NamedTuple):
    name: str
    url: str
    rows: int
    """How many were read for it."""


def plotted_fields(snapshot: Snapshot) -> list[Codec]:
    """Those with numbers, but for timestamps."""
    codecs = snapshot.schema.codecs
    names = shown_fields(snapshot.schema, ("reward", "action", "obs"))
    numeric = (codecs[name] for name in names if codecs[name].kind not in ("str", "json"))
    return [codec for codec in numeric if not is_clock(codec)]


def field_histograms(snapshot: Snapshot) -> tuple[list[Histogram], bool]:
    """The first ones, and whether there would be more."""
    every = (found for codec in plotted_fields(snapshot) for found in _histograms(snapshot, codec))
    return list(islice(every, _MOST)), next(every, None) is not None


def _histograms(snapshot: Snapshot, codec: Codec) -> Iterator[Histogram]:
    name, rng = codec.name, np.random.default_rng(0)
    count = min(snapshot.rows, _GRAPHS if codec.kind == "graph" else _ROWS)
    ids = snapshot.at(rng.choice(snapshot.rows, count, replace=False))
    parts: dict[str, list[Array]] = defaultdict(list)
    rows = numbers = 0
    for read, values in snapshot.pieces(name, ids):
        for part, found in numbers_in(codec, values).items():
            if len(found) and not part.endswith(".edge_index"):
                parts[part].append(found)
            numbers += len(found)
        rows += len(read)
        if numbers >= _NUMBERS:
            break
    for part, pieces in parts.items():
        yield Histogram(name + part, plots.histogram(np.concatenate(pieces), plots.SMALL), rows)
