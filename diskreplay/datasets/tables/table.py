"""`Table`: the rows of one or more files, as columns over a memory-mapped scratch file.

A table's length and types are known only once all of it is parsed: a column of integers may go on
with floats, and lists of one length with another. So each batch is kept with its own types.
"""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from diskreplay.common.types import Array
from diskreplay.datasets.checks import check_limits
from diskreplay.datasets.columns import MISFIT, TEXT, VARIES, Column, Columns
from diskreplay.datasets.tables import arrow
from diskreplay.datasets.tables.arrow import LISTS, Problems, UnreadableError, converted

_TEXTS = (pa.string(), pa.large_string())
_BYTES = (pa.binary(), pa.large_binary())


class Table:
    """`add` each file, then `finish`. The columns stay readable once `scratch` is deleted."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self.columns: Columns = {}
        self.edges = [0]
        """The first row of each file, and the end of the last."""
        self.gaps: list[str] = []
        """The columns of numbers whose missing values are NaN."""
        self.metadata: dict[bytes, bytes] = {}
        self._scratch, self._names, self._problems = scratch, dict[str, None](), Problems()
        self._batches: list[tuple[int, int, str]] = []
        """Each one's offset in `scratch`, its first row in its file, and the name of that."""
        self._starts = [0]

    def add(self, file: str, batches: Iterable[pa.RecordBatch], problems: Problems) -> None:
        """Add one file, whose parser fills in `problems`. After an error, it has no rows."""
        self.edges.append(self.edges[-1])
        names, added, rows = dict[str, None](), [], 0
        for batch in filter(len, batches):
            self.metadata = (batch.schema.metadata or {}) | self.metadata
            leaves = list(arrow.leaves(batch.schema, batch.columns))
            for name, count in Counter(name for name, _ in leaves).items():
                check_limits(len(leaves), name)
                names[name] = None
                problems |= {name: "is the name of two columns"} if count > 1 else {}
            added.append((self._scratch.tell(), rows, file))
            flat = pa.record_batch(dict(leaves) or {"": pa.nulls(len(batch))})
            with pa.ipc.new_stream(self._scratch, flat.schema) as stream:
                stream.write_batch(flat)
            rows += len(batch)
        if rows:
            names |= dict.fromkeys(problems)
            for name in names.keys() ^ self._names.keys() if self._names else ():
                place = f"the files before {file}" if name in names else file
                problems.setdefault(name, f"is missing from {place}")
            for name, problem in problems.items():
                self._problems.setdefault(
                    name, problem.replace(f", {MISFIT}", f" of {file}, {MISFIT}")
                )
            self._names |= names
            self._batches += added
            self._starts[-1:] = [self.edges[-1] + row for _, row, _ in (*added, (0, rows, ""))]
            self.edges[-1] += rows

    def finish(self) -> None:
        """Fill in `columns` and `gaps`."""
        self._scratch.flush()
        with pa.memory_map(self._scratch.name) as file:
            memory = file.read_buffer()
        batches = [pa.ipc.open_stream(memory[at:]).read_next_batch() for at, _, _ in self._batches]
        # An object that is null for a whole batch looks like a column there.
        groups = {name[:at] for name in self._names for at, c in enumerate(name) if c == "/"}
        for name in self._names:
            arrays = [b[name] if name in b.schema.names else pa.nulls(len(b)) for b in batches]
            if name not in self._problems and any(a.null_count < len(a) for a in arrays):
                with arrow.column_errors(name, self._problems):
                    self.columns[name] = self._column(name, arrays)
            if name not in self.columns and (name in self._problems or name not in groups):
                problem = self._problems.get(name, "holds no values")
                self.columns[name] = Column.unreadable(name, problem)

    def _column(self, name: str, arrays: list[Any]) -> Column:
        """One column of every batch, in the type that holds them all."""
        length, kind = self.edges[-1], pa.null()
        if _are_records(arrays):
            return Column(name, (length,), TEXT, self._reader(arrays, _as_json))
        for array, (_, row, file) in zip(arrays, self._batches, strict=True):
            kind = converted(partial(_widened, kind), array, row, file)
        shape = _shape(kind, arrays)
        values = _values(pa.nulls(0, kind), shape)
        if pa.types.is_nested(values.type) or (shape and values.type in _BYTES):
            raise UnreadableError(f"holds {str(kind)[:60]}, which no field does")
        if values.type in (*_TEXTS, *_BYTES):
            return Column(name, (length,), TEXT, self._reader(arrays, partial(_as_text, kind)))
        dtype = np.dtype(values.type.to_pandas_dtype())
        if any(_values(array.cast(kind, safe=False), shape).null_count for array in arrays):
            self.gaps.append(name)
            dtype = np.promote_types(dtype, np.float32)
        for array, (_, row, file) in zip(arrays, self._batches, strict=True):
            converted(partial(_check, kind, shape, dtype), array, row, file)
        read = self._reader(arrays, partial(_as_numbers, kind, shape, dtype))
        size = max(array.nbytes // len(array) for array in arrays) if VARIES in shape else 0
        return Column.stored(name, (length, *shape), dtype, read, mean_bytes=size)

    def _reader(
        self, arrays: list[Any], convert: Callable[[Any], Array]
    ) -> Callable[[int, int], Array]:
        """A column's `read`, which converts each batch's piece of the rows."""
        starts = self._starts

        def read(start: int, stop: int) -> Array:
            batches = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
            pieces = [arrays[at][max(start - starts[at], 0) : stop - starts[at]] for at in batches]
            return np.concatenate([convert(piece) for piece in pieces or [arrays[0][:0]]])

        return read


def _as_json(cells: Any) -> Array:
    return np.array([json.dumps(row or [], default=str) for row in cells.to_pylist()], TEXT)


def _as_text(kind: Any, cells: Any) -> Array:
    return np.asarray(cells.cast(kind).fill_null("").to_numpy(zero_copy_only=False), TEXT)


def _as_numbers(kind: Any, shape: tuple[int, ...], dtype: np.dtype[Any], cells: Any) -> Array:
    cells = cells.cast(kind, safe=False)
    values: Array = _values(cells, shape).to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    if VARIES not in shape:
        return values.reshape(len(cells), *shape)
    shapes = _row_shapes(cells, shape)
    rows = np.split(values, shapes.prod(axis=1).cumsum()[:-1])
    return np.fromiter(map(np.reshape, rows, shapes.tolist()), object)


def _are_records(arrays: list[Any]) -> bool:
    """Whether they are lists of text, of objects or of nothing, which are kept as JSON text."""
    kinds = {array.type for array in arrays if array.null_count < len(array)}
    items = set(map(arrow.item_type, kinds)) if all(isinstance(k, LISTS) for k in kinds) else set()
    return items == {pa.null()} or any(i in _TEXTS or pa.types.is_struct(i) for i in items)


def _widened(kind: Any, cells: Any) -> Any:
    """The type that holds both the earlier values and these cells."""
    own = cells.type if cells.null_count < len(cells) else pa.null()
    schemas = [pa.schema({"": each}) for each in (kind, own)]
    return pa.unify_schemas(schemas, promote_options="permissive")[0].type


def _shape(kind: Any, arrays: list[Any]) -> tuple[int, ...]:
    """That of a row: the size of the lists at each depth, if they all have one."""
    shape: list[int] = []
    while isinstance(kind, LISTS):
        arrays = [array for array in arrays if isinstance(array.type, LISTS)]
        ranges = [pc.min_max(pc.list_value_length(array)).as_py() for array in arrays]
        sizes = {size for own in ranges for size in own.values()} - {None}
        shape.append(VARIES if len(sizes) > 1 else max(sizes, default=0))
        kind, arrays = kind.value_type, [array.flatten() for array in arrays]
    return tuple(shape)


def _levels(array: Any, shape: tuple[int, ...]) -> Iterator[Any]:
    """The lists at each depth, and then their values. One that is missing is as its neighbours."""
    for size in shape:
        if array.null_count and size != VARIES:
            array = array.fill_null(pa.scalar([None] * size, array.type))
        yield array
        array = array.flatten()
    yield arrow.plain(array)


def _values(array: Any, shape: tuple[int, ...]) -> Any:
    return list(_levels(array, shape))[-1]


def _row_shapes(array: Any, shape: tuple[int, ...]) -> Array:
    """Each row's shape. A list that is missing is empty, if its neighbours vary."""
    shapes, owners = np.tile(np.clip(shape, 0, None), (len(array), 1)), np.arange(len(array))
    for axis, lists in zip(range(len(shape)), _levels(array, shape), strict=False):
        sizes = pc.list_value_length(lists).fill_null(0).to_numpy()
        shapes[owners, axis] = sizes
        if len(odd := owners[shapes[owners, axis] != sizes]):
            raise UnreadableError(
                f"has nested lists of varying length, as in {array[odd[0]].as_py()!r:.60}"
            )
        owners = owners.repeat(sizes)
    return shapes


def _check(kind: Any, shape: tuple[int, ...], dtype: np.dtype[Any], cells: Any) -> None:
    """Raise unless the cells become arrays of this dtype with no loss."""
    if VARIES in shape[1:]:
        _row_shapes(cells.cast(kind, safe=False), shape)
    while isinstance(cells.type, LISTS):
        cells = cells.flatten()
    if pa.types.is_integer(cells.type):
        arrow.as_floats(cells) if dtype.kind == "f" else cells.cast(pa.from_numpy_dtype(dtype))
