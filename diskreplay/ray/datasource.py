"""Splits a store into Ray Data's read tasks, and its rows into columns."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import ray.data
from ray.data.block import Block, BlockAccessor, BlockMetadata

from diskreplay.errors import SchemaError
from diskreplay.fields.codec import Codec, Form
from diskreplay.fields.field import is_bfloat16
from diskreplay.fields.text import to_json
from diskreplay.fields.tree import Tree, children
from diskreplay.storage.layout import Array
from diskreplay.views.copying import size_of
from diskreplay.views.view import View

_BLOCK_BYTES = 32 << 20
_ADDED = ("_id", "_stream")


def _codecs(view: View) -> dict[str, Codec]:
    recipe = view._recipes[0]
    return {name: output.codec for name, output in recipe.outputs.items()} if recipe else {}


class Store(ray.data.Datasource):
    """The rows that a `steps` view has now. Each task opens the store for itself."""

    def __init__(self, view: View) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._view = view
        [(table, self._first, self._end)] = view._windows()
        self._branch = table.state.branch
        for name, codec in _codecs(view).items():
            if codec.kind == "graph" or "complex" in str(codec.field.dtype) or name in _ADDED:
                raise SchemaError(
                    f"field {name!r} cannot be a column, which holds no graphs or complex numbers "
                    f"and is none of {_ADDED}; leave it out with keys="
                )

    def estimate_inmemory_data_size(self) -> int:
        sample = next(_columns(self._view, self._branch, self._first, self._end), None)
        return size_of(sample) * (self._end - self._first) // len(sample["_id"]) if sample else 0

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        rows, size = self._end - self._first, self.estimate_inmemory_data_size()
        count = min(parallelism, rows)
        edges = [self._first + rows * task // count for task in range(count)] + [self._end]
        # With no row count, which Ray would trust though rows may be evicted before the read.
        return [
            ray.data.ReadTask(
                partial(_blocks, self._view, self._branch, start, stop),
                BlockMetadata(num_rows=None, size_bytes=size // count, exec_stats=None),
            )
            for start, stop in pairwise(edges)
        ]


def _blocks(view: View, branch: int, start: int, stop: int) -> Iterator[Block]:
    return map(BlockAccessor.batch_to_block, _columns(view, branch, start, stop))


def _columns(view: View, branch: int, start: int, stop: int) -> Iterator[dict[str, Any]]:
    """The rows with these ids that are still there, in pieces of bounded size."""
    count = 16
    while True:
        [(table, first, end)] = windows = view._windows()
        if table.state.branch != branch:
            raise KeyError(f"{view._source.reader.folder} was restored, so its ids name other rows")
        ids = np.arange(max(start, first), min(max(start, first) + count, stop, end))
        if not len(ids):
            return
        assert view._plan is not None
        rows = _flat(view._plan.tree, view._scene(windows).read(ids, Form.ROWS))
        codecs = _codecs(view)
        columns = {name: _column(codecs[name], values) for name, values in rows}
        start = int(ids[-1]) + 1
        streams = [run["stream"] for _, run in table.headers(int(ids[0]), start)]
        columns |= {"_id": ids, "_stream": np.concatenate(streams).astype(np.int64)}
        yield columns
        count = max(1, min(64 * count, _BLOCK_BYTES * len(ids) // size_of(columns)))


def _flat(tree: Tree, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, str):
        yield tree, value
    for key, child in children(tree):
        yield from _flat(child, value[key])


def _column(codec: Codec, values: Any) -> Any:
    if codec.kind == "json":
        return [to_json(value, codec.name) for value in values]
    if codec.kind == "ragged":
        return [_widened(value) for value in values]
    return values if codec.kind == "str" else _widened(values)


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if is_bfloat16(array.dtype) else array
