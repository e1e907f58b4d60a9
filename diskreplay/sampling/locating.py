"""`locate`, `shift` and `episode_table` over the stores of a view. Callers hold their locks."""

from collections.abc import Sequence

import numpy as np

from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.errors import SchemaError
from diskreplay.sampling.readable import ReadableStore
from diskreplay.storage.extents import RowRange


def _in_mix(ids: Array, source: int) -> Array:
    return np.where(ids < 0, ids, ids + (source << SOURCE_SHIFT))


def locate(
    stores: Sequence[ReadableStore], row_ranges: Sequence[RowRange], ids: Array
) -> dict[str, Array]:
    """As `View.locate`."""
    flat = ids.reshape(-1)
    columns = {name: np.full(len(flat), -1) for name in ("episode", "stream", "step", "remaining")}
    for source, (store, rows) in enumerate(zip(stores, row_ranges, strict=True)):
        if (own := flat >> SOURCE_SHIFT == source).any():
            found = store.index.refresh(rows).columns(rows.table, flat[own] % MAX_IDS)
            found["episode"] = _in_mix(found["episode"], source)
            for name, column in columns.items():
                column[own] = found[name]
    if len(gone := flat[(columns["step"] < 0) & (flat != -1)]):
        raise KeyError(f"id {gone[0]} is gone, or was never given")
    return {name: column.reshape(ids.shape) for name, column in columns.items()}


def shift(stores: Sequence[ReadableStore], ids: Array, steps: Array) -> Array:
    """As `View.shift`."""
    if len(stores) == 1:
        row_range = stores[0].latest()
        return stores[0].index.refresh(row_range).shift(row_range.table, ids, steps)
    ids, steps = np.broadcast_arrays(ids, steps)
    shifted, sources = np.full(ids.shape, -1), ids >> SOURCE_SHIFT
    for source, store in enumerate(stores):
        if (own := sources == source).any():
            shifted[own] = _in_mix(shift([store], ids[own] % MAX_IDS, steps[own]), source)
    return shifted


def episode_table(stores: Sequence[ReadableStore]) -> dict[str, Array]:
    """The stores' tables, one after another."""
    tables = [store.episode_table() for store in stores]
    for source, table in enumerate(tables):
        table |= {name: _in_mix(table[name], source) for name in ("id", "last_id")}
    joined = {name: _joined(name, tables) for name in {n: None for own in tables for n in own}}
    joined.setdefault("source", joined["id"] >> SOURCE_SHIFT)
    return joined


def _joined(name: str, tables: Sequence[dict[str, Array]]) -> Array:
    having = {own[name].dtype.kind: (at, own[name]) for at, own in enumerate(tables) if name in own}
    (one, first), *others = having.values()
    for other, column in others:
        raise SchemaError(
            f"views {one} and {other} have no table in common: the label {name!r} is {first.dtype} "
            f"in one and {column.dtype} in the other; set it anew in one of them"
        )
    lacking = np.nan if first.dtype.kind == "f" else np.zeros((), first.dtype)
    return np.concatenate(
        [own.get(name, np.full(len(own["id"]), lacking, first.dtype)) for own in tables]
    )
