"""Ragged fields and graphs as the columns of an exported table, and back.

A field's *parts* are its columns, which are named by a suffix to the field's name.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from diskreplay.common.types import Array
from diskreplay.datasets.checks import malformed, skip_advice
from diskreplay.datasets.columns import TEXT, VARIES, Column, Columns
from diskreplay.datasets.tables.arrow import as_arrow
from diskreplay.errors import DatasetError
from diskreplay.fields.arrays import RaggedArray
from diskreplay.fields.codec import Codec, DamagedValueError
from diskreplay.fields.field import Field, widened
from diskreplay.fields.graphs import values as tagged
from diskreplay.fields.graphs.codec import Graph
from diskreplay.fields.graphs.layout import GraphLayout, Leaf, PackedGraph, label
from diskreplay.fields.numbers import cast

_SHAPE, _NUMBERS = "._shape", "._numbers"
_NOTHING = np.empty(0, np.uint8)


def parts_of(codec: Codec | None, rows: Array) -> dict[str, Any]:
    """Those of a slab's ragged arrays or packed graphs, as Arrow's. Other fields have none."""
    if not isinstance(codec, RaggedArray):
        return _graph_parts(rows) if isinstance(codec, Graph) else {}
    parts = {"": _lists(codec.shape, rows)}
    # An empty list does not show the sizes of the axes after its own.
    if codec.shape.count(None) + codec.shape.count(0) > 1:
        parts[_SHAPE] = as_arrow(np.array([row.shape for row in rows]))
    return parts


def _graph_parts(graphs: Array) -> dict[str, Any]:
    """Each attribute and number of nodes, and the graph's numbers as a chunk has them."""
    layout, numbers = graphs[0].layout, np.array([graph.numbers for graph in graphs], np.int64)
    parts = {}
    for leaf in layout.heap:
        arrays = [graph.arrays[leaf.index] for graph in graphs]
        is_json = leaf.kind == "json"
        parts[f".{leaf.label}"] = _texts(arrays) if is_json else _lists(leaf.shape, arrays)
    plain = _repeated(layout, numbers) | {_NUMBERS: numbers}
    return parts | {suffix: as_arrow(values) for suffix, values in plain.items()}


def _lists(shape: Sequence[int | None], rows: Any) -> Any:
    """Each axis is a list: of a fixed size if it has one but 0, which Parquet cannot read back.

    Parquet has no bfloat16 or complex numbers: the latter get a last axis for their parts.
    """
    if rows[0].dtype.kind == "c":
        shape, rows = (*shape, 2), [np.stack([row.real, row.imag], -1) for row in rows]
    array = pa.array(widened(np.concatenate([row.reshape(-1) for row in rows])))
    shapes = np.array([row.shape for row in rows], np.int64)
    for axis, size in reversed([*enumerate(shape)]):
        if size:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:
            sizes = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
            array = pa.ListArray.from_arrays(pa.array(np.append(0, sizes.cumsum()), "int32"), array)
    return array


def _texts(arrays: list[Array]) -> Any:
    """A lone surrogate is no UTF-8, so it gets JSON's escape."""
    texts = (array.tobytes().decode(errors="surrogatepass") for array in arrays)
    return pa.array([text.encode(errors="backslashreplace") for text in texts], pa.string())


def _repeated(layout: GraphLayout, numbers: Array) -> dict[str, Array]:
    """The columns that repeat some of the numbers. One attribute may be of several types."""
    found = {f".{label(s.key, ('num_nodes',))}": numbers[:, s.nodes] for s in layout.counted}
    for leaf in layout.leaves:
        if leaf.kind == "number":
            kinds, stored = numbers[:, leaf.own].T
            found[f".{leaf.label}"] = np.where(kinds > 1, stored.view(np.float64), stored)
    return found


def with_fields_joined(columns: Columns, forms: dict[str, Any], length: int) -> Columns:
    """Put each field in place of its parts. `forms` has its description, and their columns."""
    columns = dict(columns)
    for name, form in forms.items():
        with malformed(f"the description of {name!r}"):
            keys = form["columns"]
            parts = {suffix: columns.pop(key) for suffix, key in keys.items() if key in columns}
            faults = [f"lacks the column {keys[s]!r}" for s in keys if s not in parts] + [
                f"has the column {part.name!r}, which {part.problem}"
                for part in parts.values()
                if part.problem
            ]
            if faults and parts:
                columns[name] = Column.unreadable(name, faults[0])
            elif parts:
                join = _graphs if form["kind"] == "graph" else _ragged
                columns[name] = join(name, form, parts, length)
    return columns


def _joined(name: str, shape: Any, dtype: Any, parts: Columns, read: Callable[..., Any]) -> Column:
    def checked(start: int, stop: int) -> Array:
        try:
            return np.fromiter(read(start, stop), object, stop - start)
        except (ValueError, TypeError, LookupError, AttributeError, DamagedValueError) as error:
            raise DatasetError(
                f"the columns of {name!r} have changed since they were exported ({error}); to "
                f"import them as plain lists, remove the file's metadata; {skip_advice(name)}"
            ) from error

    size = sum(part.row_bytes for part in parts.values())
    return Column(name, shape, dtype, checked, mean_bytes=size)


def _ragged(name: str, form: dict[str, Any], parts: Columns, length: int) -> Column:
    field = Field(form["dtype"], form["shape"])
    shape = field.shape or ()

    def read(start: int, stop: int) -> Iterator[Array]:
        sizes = parts[_SHAPE].read(start, stop).tolist() if _SHAPE in parts else None
        for row, cell in enumerate(_cells(parts[""], field.dtype, start, stop)):
            count = cell.shape[shape.index(None)] if cell.size else 0
            own = [count if size is None else size for size in shape]
            yield _shaped(cell, sizes[row] if sizes else own, parts[""])

    sizes = (VARIES if size is None else size for size in shape)
    return _joined(name, (length, *sizes), field.dtype, parts, read)


def _graphs(name: str, form: dict[str, Any], parts: Columns, length: int) -> Column:
    layout = GraphLayout(form)
    limits = layout.limits.view(np.uint64)  # So negative sizes are too large.

    def arrays(leaf: Leaf, numbers: Array, start: int, stop: int) -> Iterator[Array]:
        part = parts[f".{leaf.label}"]
        if leaf.kind == "number":
            yield from [_NOTHING] * len(numbers)
        elif leaf.kind == "json":
            for row, text in enumerate(part.read(start, stop)):
                stored = tagged.encode(tagged.decode(text.encode()))
                numbers[row, leaf.own] = len(stored)
                yield np.frombuffer(stored, np.uint8)
        else:
            shapes = np.tile(np.array([size or 0 for size in leaf.shape], int), (len(numbers), 1))
            shapes[:, leaf.varying] = numbers[:, leaf.own]
            cells = zip(_cells(part, leaf.dtype, start, stop), shapes.tolist(), strict=True)
            yield from (_shaped(cell, shape, part) for cell, shape in cells)

    def read(start: int, stop: int) -> Iterator[PackedGraph]:
        numbers = parts[_NUMBERS].read(start, stop).astype(np.int64, casting="safe")
        if numbers.shape[1:] != limits.shape or (numbers.view(np.uint64) > limits).any():
            raise ValueError(f"{parts[_NUMBERS].name!r} has impossible sizes")
        for suffix, values in _repeated(layout, numbers).items():
            if not np.array_equal(parts[suffix].read(start, stop), values, equal_nan=True):
                raise ValueError(f"{parts[suffix].name!r} disagrees with {parts[_NUMBERS].name!r}")
        each = [list(arrays(leaf, numbers, start, stop)) for leaf in layout.leaves]
        for row, own in enumerate(numbers.tolist()):
            yield PackedGraph(layout, own, [column[row] for column in each])

    return _joined(name, (length, VARIES), TEXT, parts, read)


def _cells(part: Column, dtype: np.dtype[Any], start: int, stop: int) -> Iterator[Array]:
    """Each row's array. One that is empty may lack axes."""
    for cell in part.read(start, stop):
        if dtype.kind == "c" and cell.size:
            cell = np.ascontiguousarray(cell, np.finfo(dtype).dtype).view(dtype).squeeze(-1)
        yield np.asarray(cell, dtype) if not cell.size else cast(np.asarray(cell), dtype, part.name)


def _shaped(cell: Array, shape: list[int], part: Column) -> Array:
    if list(cell.shape) != shape and (cell.size or math.prod(shape)):
        raise ValueError(f"a row of {part.name!r} has shape {cell.shape}, not {tuple(shape)}")
    return cell.reshape(shape)
