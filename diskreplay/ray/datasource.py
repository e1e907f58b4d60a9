"""Splits a store into Ray Data's read tasks, and its rows into columns."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import ray.data
from ray.data.block import Block, BlockAccessor, BlockMetadata

from diskreplay.errors import SchemaError
from diskreplay.fields.codec import Codec
from diskreplay.fields.field import widened
from diskreplay.fields.text import to_json
from diskreplay.sampling.item_spec import ItemSpec
from diskreplay.sampling.items import ItemSchema
from diskreplay.store.snapshot import Snapshot, size_of
from diskreplay.store.store import Store

_ADDED = ("_id", "_stream")
_PIECE_ROWS, _SAMPLED_ROWS = 1 << 20, 256


class StoreSource(ray.data.Datasource):
    """The rows that a store has now. Each task opens the store for itself."""

    def __init__(self, store: Store, spec: ItemSpec) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        row_range = _, self._first, self._end = store.latest()
        schema = store.schema()
        names = list(ItemSchema(schema, spec).outputs) if schema.fixed else []
        self._columns = partial(_columns, store, names, row_range.rewind_count)
        for name in names:
            dtype = str(schema.codecs[name].field.dtype)
            if dtype.startswith(("graph", "complex")) or name in _ADDED:
                raise SchemaError(
                    f"field {name!r} cannot be a column, which holds no graphs or complex numbers "
                    f"and is none of {_ADDED}; leave it out with keys="
                )

    def estimate_inmemory_data_size(self) -> int:
        sample = next(self._columns(max(self._end - _SAMPLED_ROWS, self._first), self._end), None)
        return size_of(sample) * (self._end - self._first) // len(sample["_id"]) if sample else 0

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        rows, size = self._end - self._first, self.estimate_inmemory_data_size()
        count = min(parallelism, rows)
        edges = [self._first + rows * task // count for task in range(count)] + [self._end]
        # With no row count, which Ray would trust though rows may be evicted before the read.
        return [
            ray.data.ReadTask(
                partial(_blocks, partial(self._columns, start, stop)),
                BlockMetadata(
                    num_rows=None, size_bytes=size // count, exec_stats=None, input_files=None
                ),
            )
            for start, stop in pairwise(edges)
        ]


def _blocks(columns: Callable[[], Iterator[dict[str, Any]]]) -> Iterator[Block]:
    return map(BlockAccessor.batch_to_block, columns())


def _columns(
    store: Store, names: list[str], rewind_count: int, start: int, stop: int
) -> Iterator[dict[str, Any]]:
    """The rows with these ids that are still there, in pieces of bounded size."""
    snapshot = Snapshot(store)
    if snapshot.row_range.rewind_count != rewind_count:
        raise KeyError(f"{store.folder} was restored, so its ids name other rows")
    codecs, stop = snapshot.schema.codecs, min(stop, snapshot.end)
    if gone := [name for name in names if name not in codecs]:
        raise SchemaError(f"{store.folder} no longer has the fields {gone}; call read_store again")
    for low in range(max(start, snapshot.first), stop, _PIECE_ROWS):
        piece = np.arange(low, min(low + _PIECE_ROWS, stop))
        for ids, rows in snapshot.batches(piece[snapshot.has(piece)], names):
            headers = snapshot.row_range.headers(ids[0], ids[-1] + 1)
            streams = np.concatenate([run["stream"] for _, run in headers])[ids - ids[0]]
            columns = {name: _column(codecs[name], values) for name, values in rows.items()}
            yield columns | {"_id": ids, "_stream": streams.astype(np.int64)}


def _column(codec: Codec, values: Any) -> Any:
    if codec.kind == "json":
        return [to_json(value, codec.name) for value in values]
    if codec.kind == "ragged":
        return [widened(value) for value in values]
    return values if codec.kind == "str" else widened(values)
