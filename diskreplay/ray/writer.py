"""What a writer holds to add rows to one shard."""

import itertools
import threading
import uuid
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.batch import Batch, as_item
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.inference import is_graph
from diskreplay.fields.numbers import as_array, is_tensor
from diskreplay.fields.text import MAX_JSON_DEPTH
from diskreplay.fields.tree import MAX_DEPTH, as_mapping
from diskreplay.ray.cluster import Shards, results
from diskreplay.ray.ledger import Call
from diskreplay.view import View

_PROCESS = uuid.uuid4().hex[:16]
_numbers = itertools.count()


def _portable(value: Any, depth: int = 0) -> Any:
    """`value` for a node that may have no GPU, nor the classes of the user's containers."""
    if depth > MAX_DEPTH + MAX_JSON_DEPTH:
        raise SchemaError(f"a row is nested more than {MAX_DEPTH + MAX_JSON_DEPTH} deep")
    if is_tensor(value):
        return as_array(value, "a tensor")
    if is_graph(value):
        return value.__copy__().detach().cpu()
    if isinstance(value, Mapping | tuple) and (mapping := as_mapping(value)) is not None:
        return {key: _portable(part, depth + 1) for key, part in mapping.items()}
    if isinstance(value, list | tuple):
        parts = [_portable(part, depth + 1) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return value


class ShardWriter:
    """Adds rows to one shard, from any process of the cluster.

    A call returns once its rows are safe from a kill of the shard. If the shard dies first, the
    call waits for its restart, and its rows are stored once.
    """

    def __init__(self, shards: Shards, index: int) -> None:
        self._shards, self._index = shards, index

    def __repr__(self) -> str:
        return f"<ShardWriter: shard {self._index} of {str(self._shards.path)!r}>"

    def add(self, row: Any = None, /, *, stream: int = 0, **fields: Any) -> int:
        """As `ReplayBuffer.add`. The id carries the shard in its high bits."""
        return self._write("add", row, {"stream": stream, **fields})[0]

    def extend(
        self, rows: Any = None, /, *, stream: Any = 0, where: Any = None, **fields: Any
    ) -> Array:
        """As `ReplayBuffer.extend`, but not from another buffer."""
        if isinstance(rows, View):
            raise TypeError("a shard takes rows, not a buffer, whose folder it may not see")
        if isinstance(rows, Batch):  # It travels as a dict, which must still show its padding.
            kept = (*rows, "_mask", "_lengths", "_offsets")
            rows = {k: v for k, v in as_item(rows).items() if k in kept}
        ids = self._write("extend", rows, {"stream": stream, "where": where, **fields})
        return np.arange(ids.start, ids.stop)

    def end_episode(self, stream: int | None = None) -> None:
        """Cut the open episode of one stream, or of all that no other process writes to."""
        results([self._shards.send(self._index, "end_episode", _PROCESS, _portable(stream))])

    def _write(self, method: str, rows: Any, keywords: dict[str, Any]) -> range:
        call = Call(f"{_PROCESS}-{threading.get_native_id()}", next(_numbers))
        arguments = call, _PROCESS, method, _portable(rows), _portable(keywords)
        [(start, stop, messages)] = results([self._shards.send(self._index, "write", *arguments)])
        for message in messages:
            warnings.warn(message, stacklevel=3)
        return range(start, stop)
