"""Checks what `add` and `extend` were given, and encodes it. Nothing here touches the disk."""

from functools import lru_cache, partial
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.absent import AbsentObs, check_terminal
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.roles import as_flags
from diskreplay.fields.schema import Schema
from diskreplay.fields.tensordicts import check_rollout
from diskreplay.storage.layout import FLAGS, STREAM, Array, Staging

STEP_ROWS, _STEP_BYTES = 4096, 4 << 20
"""A call up to this size may be a step of a vector env, and so worth keeping memory for."""
_KEPT_COUNTS, _KEPT_PATTERNS = 8, 256


class _Records:
    """The memory for one row, or for `many`, and the functions that fill it."""

    def __init__(self, schema: Schema, count: int, *, many: bool, copying: bool) -> None:
        self.staging = staging = Staging(schema.layout, count)
        self.fields = {name: codec.encoder(staging, many) for name, codec in schema.codecs.items()}
        self.encode = trees.walker(schema.tree, self.fields, many)
        self._streams, self._flags = staging.header["stream"], staging.header["flags"]
        self._ends = ends = schema.endings.codecs

        def values(name: str) -> Array:
            given = ends[name].inline(staging)
            return given if copying else as_flags(given, name)

        def flags_for(*pattern: bytes) -> Array:
            return schema.endings.row_flags(values, count)

        # Few patterns of ends come up, and working one out costs as much as a whole step.
        self._flags_for = lru_cache(_KEPT_PATTERNS)(flags_for)

    def finish(self, streams: Array | int) -> Staging:
        """Fill in the headers, once the fields are encoded."""
        self._streams[...] = streams
        inline = self.staging.inline
        self._flags[...] = self._flags_for(*[inline[name].tobytes() for name in self._ends])
        return self.staging


class Encoder:
    """Turns rows into the records that the writer takes. The next call may reuse their memory.

    When `copying` from a store, an end flag may be NaN: version 1.0 stored it, as an end.
    """

    def __init__(self, schema: Schema, *, copying: bool = False) -> None:
        self.schema, self._one = schema, _Records(schema, 1, many=False, copying=copying)
        # For one row, memoryviews are quicker than NumPy.
        self._record = record = self._one.staging.bytes.data
        self._stream = record[STREAM : STREAM + 4].cast("I")
        spans = [(schema.layout.offsets[n], c.size) for n, c in schema.endings.codecs.items()]
        self._flag_bytes = [at + byte for at, size in spans for byte in range(size)]
        size = sum(codec.size for codec in schema.codecs.values() if isinstance(codec, FixedArray))
        self._most_kept = min(STEP_ROWS, _STEP_BYTES // max(size, 1))
        self._new = partial(_Records, schema, many=True, copying=copying)
        self._kept = lru_cache(_KEPT_COUNTS)(self._new)
        self._given: dict[str, Any] = {}
        visits = {name: partial(self._given.__setitem__, name) for name in schema.codecs}
        self._collect = trees.walker(schema.tree, visits, many=True)
        self._absent = AbsentObs(schema)
        self._may_be_rollout = bool(schema.roles.under("next"))

    def row(self, row: Any, stream: int) -> Staging:
        if self._may_be_rollout:
            check_rollout(self.schema, row, 0)
        try:
            self._one.encode(row)
        except SchemaError:
            if not self._lacks_next_obs(row):
                raise
            return self.rows([row], np.array(stream))
        record = self._record
        for at in self._flag_bytes:
            if record[at]:
                return self._one.finish(stream)
        self._stream[0] = stream
        record[FLAGS] = 0
        return self._one.staging

    def _lacks_next_obs(self, row: Any) -> bool:
        try:
            self._collect([row])
            return bool(self._absent.fill(self._given))
        except SchemaError:
            return False
        finally:
            self._given.clear()

    def rows(self, rows: Any, streams: Array, where: Array | None = None) -> Staging:
        """Encode the rows that `where` keeps. `streams` is one stream, or one for each row."""
        if self._may_be_rollout:
            check_rollout(self.schema, rows, 1)
        if where is None and streams.ndim and 0 < len(streams) <= self._most_kept:
            records = self._kept(len(streams))
            try:
                records.encode(rows)
                return records.finish(streams)
            except SchemaError:  # Counting the rows first says better what is wrong.
                pass
        self._collect(rows)
        filled = self._absent.fill(self._given)
        columns = {n: codec.rows(self._given.pop(n)) for n, codec in self.schema.codecs.items()}
        count = _count(columns, streams, where)
        # None is an empty dict for a JSON field, which every row gets.
        columns = {name: [{}] * count if c is None else c for name, c in columns.items()}
        if where is not None and len(kept := where.nonzero()[0]) < count:
            columns = {name: _take(column, kept) for name, column in columns.items()}
            count, streams = len(kept), streams[kept] if streams.ndim else streams
        if not count:
            return Staging(self.schema.layout, 0)
        records = self._kept(count) if count <= self._most_kept else self._new(count)
        for name, column in columns.items():
            records.fields[name](column)
        staging = records.finish(streams)
        if filled:
            check_terminal(filled, staging, where)
        return staging


def _count(columns: dict[str, Any], streams: Array, where: Array | None) -> int:
    counts = {f"field {n!r}": len(column) for n, column in columns.items() if column is not None}
    counts |= {"stream": len(streams)} if streams.ndim else {}
    counts |= {} if where is None else {"where": len(where)}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise SchemaError(f"extend takes the same number of rows for each: {listed}")
    return next(iter(counts.values()), 0)


def _take(column: Any, rows: Array) -> Any:
    return [column[row] for row in rows] if isinstance(column, list) else column.take(rows, 0)
