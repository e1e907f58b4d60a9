"""`View.to_pandas`: a view's items as the rows of a data frame."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.batch import Batch, as_item, find, lengths_of, split_lists, unbatch
from diskreplay.common.extras import needing
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.inference import is_graph
from diskreplay.fields.numbers import as_array, is_tensor
from diskreplay.fields.tree import flatten
from diskreplay.sampling.locating import locate
from diskreplay.sampling.query import Query, SampledIds


def to_pandas(query: Query) -> Any:
    with needing("pandas", "to_pandas"):
        import pandas as pd

    with query.locked():
        row_ranges, items = query.refresh()
        ids = items.select(np.arange(len(items)))
        found = locate(query.stores, row_ranges, ids)
        places = {"id": ids, "episode": found["episode"], "step": found["step"]}
        first = _read(query, pick := query.pick(row_ranges, ids[:1]))
        alone = len(ids) > 0 and _varies(pick, first)
        picks = [query.pick(row_ranges, own) for own in (ids[:, None] if alone else [ids])]
    if alone:
        rows = [unbatch(_read(query, own), 1)[0] for own in picks]
        fields = {name: [find(row, name) for row in rows] for name in _flat(first)}
    else:
        fields = _flat(_read(query, picks[0]))
    places = {f"_{name}" if name in fields else name: own for name, own in places.items()}
    return pd.DataFrame(places | {name: _column(name, own) for name, own in fields.items()})


def _read(query: Query, picks: SampledIds) -> Any:
    if not query.transform:
        return query.read(picks, output="numpy")
    return query.transform(query.read(picks)) if len(picks.ids) else {}


def _varies(pick: SampledIds, batch: Any) -> bool:
    """Whether items must be read alone, since a batch would pad or join them."""
    if pick.plan and pick.plan.pads_items:
        return True
    return bool(lengths_of(batch)) or any(map(is_graph, _flat(batch).values()))


def _flat(batch: Any) -> dict[str, Any]:
    """The fields, with the attributes that an item needs. A lone value's length is no news."""
    if not isinstance(batch, Mapping):
        raise SchemaError(f"to_pandas needs map to give a mapping, not a {type(batch).__name__}")
    fields = flatten(as_item(batch) if isinstance(batch, Batch) else batch, split=split_lists)
    return {
        name: value
        for name, value in fields.items()
        if not (name.startswith(("_lengths/", "_offsets/")) and value.ndim == 1)
    }


def _column(name: str, values: Any) -> Any:
    """Numbers as they are, and any other value as an object in each cell."""
    if not isinstance(values, list):
        values = _plain(name, values)
        if np.ndim(values) <= 1:
            return values
    cells: Array = np.fromiter((_plain(name, value) for value in values), object, len(values))
    is_number = (isinstance(cell, np.ndarray | np.generic) and not cell.ndim for cell in cells)
    return np.stack(list(cells)) if len(cells) and all(is_number) else cells


def _plain(name: str, value: Any) -> Any:
    value = as_array(value, name) if is_tensor(value) else value
    is_bfloat16 = isinstance(value, np.ndarray | np.generic) and value.dtype.name == "bfloat16"
    return value.astype(np.float32) if is_bfloat16 else value
