"""Arrow's nested arrays as flat ones, and the errors of a column."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diskreplay.common.types import Array
from diskreplay.datasets.columns import MAX_DEPTH, MAX_ROW_BYTES, TEXT, Column

MISFIT = "which does not fit its column"
"""Marks the problem of a column with a wrong value, which refuses the import."""
UNKNOWN = -1
"""The size of a list that is missing, or that would lie within an empty one."""
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_TEXTS = (pa.string(), pa.large_string())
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


def misfit(cell: Any, row: int, why: object = "") -> UnreadableError:
    cell = cell.as_py() if isinstance(cell, pa.Scalar) else cell
    return UnreadableError(f"holds {cell!r:.60} in data row {row + 1}, {MISFIT}{why}")


def in_file(problem: str, file: str) -> str:
    """A problem with the name of the file after that of the cell, if it names one."""
    return problem.replace(f", {MISFIT}", f" of {file}, {MISFIT}")


def converted(
    convert: Callable[[Any], Any], cells: Any, start: int, row_of: Callable[[int], int] = int
) -> Any:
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
    why = errors[-1] if isinstance(errors[-1], CellError) else ""
    raise misfit(cells[place], start + row_of(place), why)


def as_floats(cells: Any) -> Any:
    """Numbers, or their text, as float64. An integer is never rounded."""
    floats = cells.cast(pa.float64(), safe=False)
    for cell in cells.filter(pc.greater_equal(pc.abs(floats), 2.0**53)).to_pylist():
        if str(cell).lstrip("+-").isdecimal() and int(cell) != float(cell):
            raise CellError(f": among floats, {cell} would be rounded")
    return floats


def check_joinable(part: Column, dtype: np.dtype[Any]) -> None:
    """Raise unless a column can be one dimension of a vector of this dtype."""
    if part.problem or part.shape[1:]:
        raise UnreadableError(part.problem or "is not one number for each step")
    if part.dtype == TEXT or (part.dtype.kind in "iu" and dtype.kind == "f"):
        for start, values in part.slabs():
            converted(as_floats, pa.array(values), start)
    if part.dtype == TEXT:
        raise misfit(part.read(0, 1)[0], 0, " of numbers")


def leaves(fields: Any, arrays: list[Any], prefix: str = "") -> Iterator[tuple[pa.Field, Any]]:
    """The columns, with the members of a struct as `a/b`."""
    for field, array in zip(fields, arrays, strict=True):
        if pa.types.is_struct(field.type) and field.type.num_fields:
            yield from leaves(field.type, array.flatten(), f"{prefix}{field.name}/")
        else:
            yield field.with_name(prefix + field.name), array


def flat(field: pa.Field, array: Any, start: int) -> tuple[Any, Array]:
    """The numbers, text or bytes of the rows from `start` on, end to end, and the rows' shapes.

    There is one shape if it is that of all. A row whose list is missing has no values.
    """
    values, shapes = _plain(array), np.empty((1, 0), np.int64)
    while isinstance(values.type, _LISTS) and values.null_count < max(len(values), 1):
        if shapes.shape[1] == MAX_DEPTH:
            raise UnreadableError(f"has lists nested over {MAX_DEPTH} deep")
        if _is_record(values.type.value_type):
            rows = (json.dumps(row or [], default=str) for row in array.to_pylist())
            return pa.array(rows, pa.large_string()), shapes
        if shapes.shape[1] and values.null_count:  # It is taken for one like its neighbours.
            size = pc.max(pc.list_value_length(values)).as_py()
            if values.null_count * size > MAX_ROW_BYTES:
                raise UnreadableError(f"has rows of {size} values, most of which are missing")
            values = values.fill_null(pa.scalar([None] * size, values.type))
        sizes = pc.list_value_length(values).fill_null(UNKNOWN).to_numpy()
        shapes, values = _deeper(shapes, sizes, len(array), start), _plain(values.flatten())
    if values.null_count < len(values) and pa.types.is_nested(values.type):
        raise UnreadableError(f"holds {str(values.type)[:60]}, which no field does")
    if shapes.shape[1] == 1 and len(known := np.unique(shapes[shapes != UNKNOWN])) == 1:
        values, shape = _as_tensors(field, values, known.tolist())
        shapes = np.where(shapes == UNKNOWN, UNKNOWN, np.array(shape, np.int64))
    return values, shapes


def _deeper(shapes: Array, sizes: Array, rows: int, start: int) -> Array:
    """The rows' shapes with one more axis, given the size of every list on that axis."""
    if len(shapes) == 1 and (sizes == sizes[:1]).all():
        return np.append(shapes, [sizes[:1] if len(sizes) else [UNKNOWN]], axis=1)
    shapes = np.broadcast_to(shapes, (rows, shapes.shape[1]))
    counts, own = shapes.clip(0).prod(axis=1), np.full(rows, UNKNOWN)
    ends = counts.cumsum()
    own[counts > 0] = sizes[ends[counts > 0] - 1]
    if len(odd := np.flatnonzero(own.repeat(counts) != sizes)):
        row = start + ends.searchsorted(odd[0], "right") + 1
        raise UnreadableError(f"has nested lists of varying length within row {row}")
    return np.column_stack([shapes, own])


def blank(kind: pa.DataType) -> float | str | bytes:
    """What stands for a missing value: one thing for numbers, one for text, one for bytes."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.nan
    return "" if kind in _TEXTS else b""


def _is_record(item: pa.DataType) -> bool:
    """Whether a list of these is kept as JSON text, since no array holds it."""
    while isinstance(item, _LISTS):
        item = item.value_type
    return item in _TEXTS or pa.types.is_struct(item)


def _plain(array: Any) -> Any:
    """Without extension types and dictionaries, and with times as seconds."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(array.storage)
    if pa.types.is_dictionary(kind):
        return _plain(array.dictionary).take(array.indices)
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return pc.divide(array.cast(pa.int64()).cast(pa.float64(), safe=False), _TICKS[kind.unit])
    if pa.types.is_decimal(kind) or pa.types.is_temporal(kind):
        return array.cast(pa.float64() if pa.types.is_decimal(kind) else pa.string())
    if pa.types.is_fixed_size_binary(kind):
        return array.cast(pa.binary())
    # Polars writes views of strings, for which pyarrow lacks most functions.
    return array.cast(_VIEWS[kind]) if kind in _VIEWS else array


def _as_tensors(field: pa.Field, values: Any, shape: list[int]) -> tuple[Any, list[int]]:
    """Tensors are flat lists, whose shape Arrow, Ray and Minari each keep in their own way."""
    metadata, given = field.metadata or {}, getattr(field.type, "shape", shape)
    with suppress(ValueError, TypeError, KeyError):  # Older Ray pickled the shape.
        if b"shape" in metadata:
            given = json.loads(b"[%s]" % metadata[b"shape"])
        elif b"tensor" in metadata.get(b"ARROW:extension:name", b""):
            given = json.loads(metadata[b"ARROW:extension:metadata"])
        shape = list(np.empty(shape, bool).reshape(given).shape)
    if order := getattr(field.type, "permutation", None):
        places = np.arange(len(values)).reshape(-1, *shape).transpose(0, *np.add(order, 1))
        return values.take(places.ravel()), list(places.shape[1:])
    return values, shape
