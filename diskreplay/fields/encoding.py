"""Checks what `add` and `extend` were given, and encodes it. Nothing here touches the disk."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from diskreplay._native.staging import RowStager
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.absent import AbsentObs, check_terminal
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.roles import as_flags
from diskreplay.fields.schema import Schema
from diskreplay.fields.tensordicts import check_rollout
from diskreplay.storage.layout import Staging

STEP_ROWS, _STEP_BYTES = 4096, 4 << 20
"""A call up to this size may be a step of a vector env, and so worth keeping memory for."""
_KEPT_COUNTS, _KEPT_PATTERNS = 8, 256


class _Records:
    """The memory for one row, or for `many`, and the functions that fill it."""

    def __init__(self, schema: Schema, count: int, *, many: bool, copying: bool) -> None:
        self.staging = staging = Staging(schema.layout, count)
        self.encoders = [codec.encoder(staging, many) for codec in schema.codecs.values()]
        self._streams, self._flags = staging.header["stream"], staging.header["flags"]
        self._ends = ends = schema.endings.codecs

        def values(name: str) -> Array:
            given = ends[name].inline(staging)
            return given if copying else as_flags(given, name)

        def flags_for(*pattern: bytes) -> Array:
            return schema.endings.row_flags(values, count)

        # Few patterns of ends come up, and working one out costs as much as a whole step.
        self._flags_for = lru_cache(_KEPT_PATTERNS)(flags_for)

    def encode(self, values: Iterable[Any], streams: Array) -> Staging:
        for encode, value in zip(self.encoders, values, strict=True):
            encode(value)
        self._streams[...] = streams
        return self.with_flags()

    def with_flags(self) -> Staging:
        """Note in the headers which rows end their episodes, once the fields are encoded."""
        inline = self.staging.inline
        self._flags[...] = self._flags_for(*[inline[name].tobytes() for name in self._ends])
        return self.staging


class Encoder:
    """Turns rows into the records that the writer takes. The next call may reuse their memory.

    When `copying` from a store, an end flag may be NaN: version 1.0 stored it, as an end.
    """

    def __init__(self, schema: Schema, *, copying: bool = False) -> None:
        self.schema, self._one = schema, _Records(schema, 1, many=False, copying=copying)
        self._stager = RowStager(self._one.staging, schema.codecs, schema.endings.codecs)
        self._values = trees.flattener(schema.tree, many=False)
        self._columns = trees.flattener(schema.tree, many=True)
        size = sum(codec.size for codec in schema.codecs.values() if isinstance(codec, FixedArray))
        self._most_kept = min(STEP_ROWS, _STEP_BYTES // max(size, 1))
        self._new = partial(_Records, schema, many=True, copying=copying)
        self._kept = lru_cache(_KEPT_COUNTS)(self._new)
        self._absent = AbsentObs(schema)
        self._may_be_rollout = bool(schema.roles.under("next"))

    def row(self, row: Any, stream: int) -> Staging:
        if self._may_be_rollout:
            check_rollout(self.schema, row, 0)
        values = self._values(row)
        try:
            for index in self._stager.take(values, stream):
                self._one.encoders[index](values[index])
        except SchemaError:
            if not self._absent.lacks_next_obs(values):
                raise
            return self.rows([row], np.array(stream))
        return self._one.with_flags() if self._stager.may_end else self._one.staging

    def rows(self, rows: Any, streams: Array, where: Array | None = None) -> Staging:
        """Encode the rows that `where` keeps. `streams` is one stream, or one for each row."""
        if self._may_be_rollout:
            check_rollout(self.schema, rows, 1)
        values, codecs = self._columns(rows), self.schema.codecs
        if where is None and streams.ndim and 0 < len(streams) <= self._most_kept:
            try:
                return self._kept(len(streams)).encode(values, streams)
            except SchemaError:  # Counting the rows first says better what is wrong.
                pass
        given = dict(zip(codecs, values, strict=True))
        filled = self._absent.fill(given)
        columns = {name: codec.rows(given[name]) for name, codec in codecs.items()}
        count = _count(columns, streams, where)
        # None is an empty dict for a JSON field, which every row gets.
        columns = {name: [{}] * count if c is None else c for name, c in columns.items()}
        if where is not None and len(kept := where.nonzero()[0]) < count:
            columns = {name: _take(column, kept) for name, column in columns.items()}
            count, streams = len(kept), streams[kept] if streams.ndim else streams
        if not count:
            return Staging(self.schema.layout, 0)
        records = self._kept(count) if count <= self._most_kept else self._new(count)
        staging = records.encode(columns.values(), streams)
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
