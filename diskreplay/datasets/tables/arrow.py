"""Arrow's nested, nullable arrays as flat NumPy ones."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diskreplay.datasets.columns import MAX_ROW_BYTES, TEXT
from diskreplay.datasets.tables.spool import ROUNDED, Leaves, would_round
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_PLAIN = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_TICKS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class UnreadableError(Exception):
    """Why a column cannot be imported, in words that follow its name."""


def leaves(batch: pa.RecordBatch, gaps: dict[str, None]) -> Leaves:
    """A batch's columns, with a struct's members as `a/b`. `gaps` gets those with nulls."""
    found: Leaves = {}
    pending = [(f.name, f, array) for f, array in zip(batch.schema, batch.columns, strict=True)]
    while pending:
        name, field, array = pending.pop(0)
        if pa.types.is_struct(array.type) and array.type.names == ["bytes", "path"]:
            array = array.flatten()[0]  # An image, as Hugging Face's datasets hold it.
        if pa.types.is_struct(array.type):
            members = zip(array.type, array.flatten(), strict=True)
            pending[:0] = [(f"{name}/{member.name}", member, child) for member, child in members]
            continue
        if name in found:
            raise DatasetError(f"two columns are named {name!r}; rename one")
        try:
            found[name] = _shaped(_values(array, name, gaps), field)
        except UnreadableError as error:
            found[name] = str(error)
        except pa.ArrowException as error:
            found[name] = f"cannot be converted ({str(error)[:200]})"
    return found


def _values(array: Any, name: str, gaps: dict[str, None]) -> Array | None:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _values(array.storage, name, gaps)
    # Polars writes views of strings, for which pyarrow lacks most functions.
    if pa.types.is_dictionary(kind):
        words = array.dictionary.cast(_PLAIN.get(kind.value_type, kind.value_type))
        return _values(words.take(array.indices), name, gaps)
    if kind in _PLAIN:
        return _values(array.cast(_PLAIN[kind]), name, gaps)
    if array.null_count == len(array):
        return None
    if array.null_count:
        return _with_gaps(array, name, gaps)
    if isinstance(kind, _LISTS):
        sizes = pc.min_max(pc.list_value_length(array)).as_py()
        if sizes["min"] != sizes["max"]:
            raise UnreadableError(f"has rows of {sizes['min']} and of {sizes['max']} values")
        inner = _values(array.flatten(), name, gaps)
        if inner is not None and inner.dtype == TEXT:
            raise UnreadableError("holds lists of text")
        return None if inner is None else inner.reshape(len(array), -1, *inner.shape[1:])
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return np.asarray(array.cast(pa.int64()).to_numpy() / _TICKS[kind.unit])
    if pa.types.is_decimal(kind):
        array = array.cast(pa.float64())
    elif pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        array = array.cast(pa.string())
    elif pa.types.is_nested(kind) or pa.types.is_interval(kind):
        raise UnreadableError(f"holds {str(kind)[:60]}, which no field does")
    return np.asarray(array.to_numpy(zero_copy_only=False))


def _with_gaps(array: Any, name: str, gaps: dict[str, None]) -> Array | None:
    """A missing number is NaN, and missing text is empty."""
    given = _values(array.drop_null(), name, gaps)
    if given is None:
        return None
    if given.nbytes // len(given) * len(array) > 4 * MAX_ROW_BYTES:
        raise UnreadableError(f"has rows of shape {given.shape[1:]}, most of which are missing")
    if given.dtype == TEXT:
        values = np.full(len(array), given[0][:0], TEXT)
    elif given.dtype.kind in "iu" and would_round(given):
        raise UnreadableError(ROUNDED)
    else:
        gaps[name] = None
        values = np.full((len(array), *given.shape[1:]), np.nan, np.result_type(given, np.float32))
    values[array.is_valid().to_numpy(zero_copy_only=False)] = given
    return values


def _shaped(values: Array | None, field: pa.Field) -> Array | None:
    """Tensors are flat lists, whose shape Arrow, Ray and Minari each keep in their own way."""
    metadata = field.metadata or {}
    if values is None or values.ndim != 2:
        return values
    try:
        if b"shape" in metadata:
            shape = json.loads(b"[%s]" % metadata[b"shape"])
        elif b"tensor" in metadata.get(b"ARROW:extension:name", b""):
            shape = json.loads(metadata[b"ARROW:extension:metadata"])
        else:
            shape = getattr(field.type, "shape", values.shape[1:])
        values = values.reshape(len(values), *shape)
    except (ValueError, TypeError, KeyError):
        return values  # Older Ray pickled the shape.
    order = getattr(field.type, "permutation", None)
    return values.transpose(0, *(axis + 1 for axis in order)) if order else values
