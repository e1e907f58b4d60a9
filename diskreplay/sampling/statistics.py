"""The figures of `View.stats`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from diskreplay.errors import NotEnoughDataError, SchemaError
from diskreplay.moments import Moments
from diskreplay.quantiles import quantiles
from diskreplay.sampling.source import Source
from diskreplay.storage.layout import Array

MAX_QUANTILES = 1000


def as_shares(wanted: Any) -> Array:
    shares = np.array(wanted, np.float64, ndmin=1)
    if shares.ndim > 1 or len(shares) > MAX_QUANTILES or not ((shares >= 0) & (shares <= 1)).all():
        raise SchemaError(
            f"quantiles are up to {MAX_QUANTILES} numbers from 0 to 1, got {wanted!r:.80}"
        )
    return shares


def field_stats(sources: Sequence[Source], key: str, wanted: Any) -> dict[str, Array]:
    shares = as_shares(wanted)
    schemas = [source.snapshot.schema for source in sources]
    forms = {schema.require_numbers(key).field.brief() for schema in schemas if schema.fixed}
    if len(forms) > 1:
        raise SchemaError(f"the stores disagree on field {key!r}: {sorted(forms)}")

    def pieces() -> Iterator[Array]:
        return (values for source in sources for values in source.stored(key))

    moments = sum(map(Moments.of, pieces()), Moments())
    if not moments.count:
        raise NotEnoughDataError("the view has no item")
    figures = {"mean": moments.mean, "std": moments.std, "min": moments.low, "max": moments.high}
    figures["quantiles"] = np.where(
        np.isnan(moments.low), np.nan, quantiles(pieces, moments.count, shares)
    )
    return {name: np.asarray(figure) for name, figure in figures.items()}
