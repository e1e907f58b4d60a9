"""Checks the arguments that calls share: counts, ids, streams, masks and rows."""

import math
import numbers
import operator
from collections.abc import Iterator, Mapping, Set, Sized
from typing import Any

import numpy as np

from diskreplay.common.types import MAX_STREAMS, Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.inference import is_graph
from diskreplay.fields.numbers import as_array, is_frame, is_tensor

MAX_STEPS = 1 << 20
MAX_BATCH = 1 << 31
_INT64 = np.dtype(np.int64)


def check_count(value: Any, name: str, least: int = 1, most: int = MAX_STEPS) -> int:
    """`value` as an int. A whole float, such as `1e6`, will do."""
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if not (least <= float(value) <= most and float(value).is_integer()):
        raise ValueError(f"{name} must be a whole number from {least} to {most}, got {value!r}")
    return int(value)  # type: ignore[call-overload,no-any-return]


def check_seed(value: Any) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise ValueError(f"seed must be an integer that is not negative, got {value!r}")
    return int(value)


def check_exponent(value: float, name: str) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value!r}")
    return float(value)


def check_output(output: str) -> None:
    if output not in ("torch", "numpy"):
        raise ValueError(f"output must be 'torch' or 'numpy', got {output!r}")


def as_integers(values: Any, name: str, *, flat: bool = True) -> Array:
    """A new, contiguous int64 array of ids or positions: `flat`, or of the shape given."""
    if not (type(values) is np.ndarray or is_tensor(values)) and isinstance(values, Iterator | Set):
        values = list(values)
    array = as_array(values, name)
    if array.dtype is _INT64 and array.ndim == 1:
        return array.copy()
    is_flat = not array.ndim or array.size in array.shape
    if array.size and (array.dtype.kind not in "iu" or (flat and not is_flat)):
        wanted = "a flat array of integers" if flat else "integers"
        raise TypeError(f"{name} must be {wanted}, got {array.dtype} {array.shape}")
    if array.dtype.kind == "u":
        array = np.minimum(array, np.uint64(1 << 62))  # Not wrapped round to count from the end.
    array = np.array(array, np.int64, order="C")
    return array.reshape(-1) if flat else array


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
    if type(row) is dict and not fields:
        return row
    mapping = trees.as_mapping(row)
    if mapping is None and is_frame(row) and hasattr(row, "items"):
        mapping = dict(row.items())
        if len(mapping) < len(row.columns):
            raise SchemaError(f"two columns have the same name, among {list(row.columns)}")
    if mapping is None:
        raise SchemaError(
            f"fields come as keywords, a mapping or a named tuple, got {type(row).__name__}"
        )
    if twice := [name for name in fields if name in mapping]:
        raise SchemaError(f"field {twice[0]!r} was given twice")
    return {**mapping, **fields} if fields else mapping


def has_rows(rows: Any, depth: int = 0) -> bool:
    """Whether what `extend` was given may hold a row, and so can fix a new store's fields."""
    parts = rows.values() if isinstance(rows, Mapping) else rows
    if isinstance(rows, Mapping | tuple) and depth <= trees.MAX_DEPTH:
        return (not depth and not list(parts)) or any(has_rows(part, depth + 1) for part in parts)
    if is_graph(rows):  # A `HeteroData` raises when asked whether it is iterable.
        return True
    return rows is not None and not (
        np.iterable(rows) and isinstance(rows, Sized) and len(rows) == 0
    )
