"""The figures of each dimension of a field, with quantiles."""

from typing import Any

import numpy as np

from diskreplay.fields.arrays import FixedArray
from diskreplay.inspection.images import is_image
from diskreplay.inspection.numbers import MAX_DIMENSIONS, finite_quantiles
from diskreplay.inspection.wording import dimension_names, visible
from diskreplay.moments import Moments
from diskreplay.snapshot import Snapshot
from diskreplay.storage.layout import Array

_SORTED_NUMBERS = 1 << 23


def measure_dimensions(snapshot: Snapshot, shares: Array) -> dict[str, list[dict[str, Any]]]:
    return {
        name: _figures(snapshot, codec, shares)
        for name, codec in snapshot.schema.codecs.items()
        if isinstance(codec, FixedArray) and codec.dtype.kind != "c" and not is_image(codec)
        if snapshot.rows and 0 < codec.size <= MAX_DIMENSIONS * codec.dtype.itemsize
    }


def _figures(snapshot: Snapshot, codec: FixedArray, shares: Array) -> list[dict[str, Any]]:
    names, rng = dimension_names(snapshot.attrs, codec.name, codec.shape), np.random.default_rng(0)
    chance = _SORTED_NUMBERS / len(names) / snapshot.rows
    moments, kept = Moments(), []
    for run in snapshot.scan(f"Measuring {visible(codec.name, 40)}"):
        for _, values in snapshot.pieces(codec.name, run.ids):
            table = values.reshape(len(values), -1).astype(np.float64)
            moments += Moments.of_columns(table)
            kept.append(table[rng.random(len(table)) < chance])
    quantiles = finite_quantiles(np.concatenate(kept), shares).T.tolist()
    return [
        {"name": name, **column.plain(), "quantiles": [q if column.count else None for q in own]}
        for name, column, own in zip(names, moments.columns(), quantiles, strict=True)
    ]
