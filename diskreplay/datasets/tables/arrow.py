"""Arrow's nested arrays as flat ones, and the errors of a column."""

import json
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diskreplay.common.types import Array
from diskreplay.datasets.checks import MAX_DEPTH
from diskreplay.datasets.columns import MISFIT, TEXT, Column
from diskreplay.errors import DatasetError

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_TICKS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_WRONG_VALUE = (pa.ArrowException, ValueError, TypeError, OverflowError)

Problems = dict[str, str]
"""By column, why it cannot be imported."""


class UnreadableError(Exception):
    """Why a column cannot be imported, in words that follow its name."""


class CellError(ValueError):
    """Why a cell does not fit, in words that follow `MISFIT`."""


@contextmanager
def column_errors(name: str, problems: Problems) -> Iterator[None]:
    """Record an error in one column as its problem, so that the others can still be imported."""
    try:
        yield
    except (UnreadableError, pa.ArrowNotImplementedError) as error:
        problems.setdefault(name, str(error)[:400])


def misfit(cell: Any, row: int, why: object = "", file: str = "") -> UnreadableError:
    cell = cell.as_py() if isinstance(cell, pa.Scalar) else cell
    place = f"data row {row + 1}" + (f" of {file}" if file else "")
    return UnreadableError(f"holds {cell!r:.60} in {place}, {MISFIT}{why}")


def converted(convert: Callable[[Any], Any], cells: Any, start: int, file: str = "") -> Any:
    """Convert the cells of the rows from `start` on, or name the first that stands in the way."""
    errors = []

    def fails(last: int) -> bool:
        try:
            convert(cells[: last + 1])
        except _WRONG_VALUE as error:
            errors.append(error)
            return True
        return False

    with suppress(*_WRONG_VALUE):
        return convert(cells)
    place = bisect_left(range(len(cells)), True, key=fails)
    raise misfit(
        cells[place], start + place, errors[-1] if type(errors[-1]) is CellError else "", file
    )


def as_floats(cells: Any) -> Any:
    """Numbers, or their text, as float64. An integer is never rounded."""
    floats = cells.cast(pa.float64(), safe=False)
    for cell in cells.filter(pc.greater_equal(pc.abs(floats), 2.0**53)).to_pylist():
        if str(cell).lstrip("+-").isdecimal() and int(cell) != float(cell):
            raise CellError(f": among floats, {cell} would be rounded")
    return floats


def joined(name: str, parts: list[Column]) -> Column:
    """The columns as the dimensions of one vector."""
    dtype = np.result_type(*{part.dtype for part in parts})
    for part in parts:
        try:
            if part.problem or part.shape[1:]:
                raise UnreadableError(part.problem or "is not one number for each step")
            if part.dtype == TEXT or (part.dtype.kind in "iu" and dtype.kind == "f"):
                for start, values in part.slabs():
                    converted(as_floats, pa.array(values), start)
            if part.dtype == TEXT:
                raise misfit(part.read(0, 1)[0], 0, " of numbers")
        except UnreadableError as error:
            return Column.unreadable(name, f"has the column {part.name!r}, which {error}")
    shape = parts[0].length, len(parts)
    return Column(
        name, shape, dtype, lambda *r: np.stack([p.read(*r) for p in parts], 1, dtype=dtype)
    )


def nested(values: Any, shape: Sequence[int]) -> Any:
    """Flat values as rows of this shape: each axis is a list of fixed size."""
    for size in reversed(shape):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def as_arrow(values: Array) -> Any:
    flat = pa.array(values.reshape(-1), pa.string() if values.dtype == TEXT else None)
    return nested(flat, values.shape[1:])


def item_type(kind: Any, depth: int = 0) -> Any:
    """The type of the values in nested lists."""
    if depth > MAX_DEPTH:
        raise DatasetError(f"the table has lists nested over {MAX_DEPTH} deep")
    return item_type(kind.value_type, depth + 1) if isinstance(kind, LISTS) else kind


def leaves(fields: Any, arrays: list[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The columns, with the members of a struct as `a/b`."""
    for field, array in zip(fields, arrays, strict=True):
        if pa.types.is_struct(field.type) and field.type.num_fields:
            yield from leaves(field.type, array.flatten(), f"{prefix}{field.name}/")
        else:
            item_type(field.type)
            yield prefix + field.name, _as_tensors(field, plain(array))


def plain(array: Any) -> Any:
    """Without extension types and dictionaries, and with times as seconds."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return plain(array.storage)
    if pa.types.is_dictionary(kind):
        return plain(array.dictionary).take(array.indices)
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return pc.divide(array.cast(pa.int64()).cast(pa.float64(), safe=False), _TICKS[kind.unit])
    if pa.types.is_decimal(kind) or pa.types.is_temporal(kind):
        return array.cast(pa.float64() if pa.types.is_decimal(kind) else pa.string())
    if pa.types.is_fixed_size_binary(kind):
        return array.cast(pa.binary())
    if pa.types.is_struct(kind) and not kind.num_fields:
        return pa.nulls(len(array))
    # Polars writes views of strings, for which pyarrow lacks most functions.
    return array.cast(_VIEWS[kind]) if kind in _VIEWS else array


def _as_tensors(field: pa.Field, array: Any) -> Any:
    """Tensors are flat lists, whose shape Arrow, Ray and Minari each keep in their own way."""
    metadata, shape = field.metadata or {}, getattr(field.type, "shape", None)
    with suppress(ValueError, TypeError, KeyError):  # Older Ray pickled the shape.
        if b"shape" in metadata:
            shape = json.loads(b"[%s]" % metadata[b"shape"])
        elif b"tensor" in metadata.get(b"ARROW:extension:name", b""):
            shape = json.loads(metadata[b"ARROW:extension:metadata"])
        if shape is not None and isinstance(array.type, LISTS) and not array.null_count:
            values = array.cast(pa.list_(array.type.value_type, math.prod(shape))).flatten()
            order = np.add(getattr(field.type, "permutation", None) or range(len(shape)), 1)
            places = np.arange(len(values)).reshape(-1, *shape).transpose(0, *order)
            return nested(values.take(places.ravel()), places.shape[1:])
    return array
