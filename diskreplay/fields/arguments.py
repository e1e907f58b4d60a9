"""Checks the arguments that come with rows."""

import operator
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.inference import is_graph
from diskreplay.fields.numbers import as_array
from diskreplay.storage.layout import MAX_STREAMS, Array


def check_streams(given: Any) -> Array:
    streams = as_array(given, "stream")
    fine = streams.dtype.kind in "iu" and streams.ndim <= 1
    if streams.size and not (fine and streams.min() >= 0 and streams.max() < MAX_STREAMS):
        raise SchemaError(
            f"stream must be an integer from 0 to {MAX_STREAMS - 1}, or one for each row; "
            f"got {given!r:.80}"
        )
    return streams


def check_stream(given: Any) -> int:
    if check_streams(given).ndim:
        raise SchemaError(f"stream must be one integer here, got {given!r:.80}")
    return operator.index(given)


def check_mask(given: Any) -> Array:
    mask = as_array(given, "where")
    if mask.ndim != 1 or (mask.size and mask.dtype != np.bool_):
        raise SchemaError(f"where must be a boolean for each row, got {mask.dtype} {mask.shape}")
    return mask.astype(np.bool_, copy=False)


def combine(row: Any, fields: dict[str, Any]) -> Any:
    """The one mapping that a positional row and keywords make."""
    mapping = trees.as_mapping(row)
    if mapping is None:
        raise SchemaError(
            f"fields come as keywords, a mapping or a named tuple, got {type(row).__name__}"
        )
    if twice := [name for name in fields if name in mapping]:
        raise SchemaError(f"field {twice[0]!r} was given twice")
    return {**mapping, **fields} if fields else mapping


def has_rows(rows: Any, depth: int = 0) -> bool:
    parts = rows.values() if isinstance(rows, Mapping) else rows
    if isinstance(rows, Mapping | tuple) and depth <= trees.MAX_DEPTH:
        return (not depth and not list(parts)) or any(has_rows(part, depth + 1) for part in parts)
    if is_graph(rows):  # A `HeteroData` raises when asked whether it is iterable.
        return True
    return rows is not None and not (
        np.iterable(rows) and isinstance(rows, Sized) and len(rows) == 0
    )
