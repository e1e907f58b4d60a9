"""Checks what `add` and `extend` were given, and stages it. Nothing here touches the disk."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.schema import Schema
from diskreplay.storage.layout import FLAGS, STREAM, Array, Staging


def _flags(schema: Schema, staging: Staging) -> Array:
    codecs = schema.endings.codecs
    return schema.endings.row_flags(lambda name: codecs[name].inline(staging), staging.count)


class RowStager:
    """Stages one row at a time, in the same memory."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.staging = staging = Staging(schema.layout, 1)
        self._stage_fields = trees.stager(schema.tree, schema.codecs, staging)
        self._bytes = record = staging.bytes[0].data
        self._stream = record[STREAM : STREAM + 4].cast("I")
        spans = [(schema.layout.offsets[n], c.size) for n, c in schema.endings.codecs.items()]
        self._flag_bytes = [(record[at : at + size], bytes(size)) for at, size in _merged(spans)]

    def stage(self, row: Any, stream: int) -> Staging:
        self._stage_fields(row)
        self._stream[0] = stream
        self._bytes[FLAGS] = 0
        for flags, zeros in self._flag_bytes:
            if flags != zeros:
                self._bytes[FLAGS] = _flags(self.schema, self.staging)[0]
                break
        return self.staging


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, size in sorted(spans):
        if merged and sum(merged[-1]) == start:
            start, before = merged.pop()
            size += before
        merged.append((start, size))
    return merged


def stage_rows(schema: Schema, rows: Any, streams: Array, where: Array | None) -> Staging:
    """Stage the rows that `where` keeps. `streams` is one stream, or one for each row given."""
    codecs = schema.codecs
    columns = {name: codecs[name].rows(v) for name, v in trees.columns(schema.tree, rows)}
    counts = {f"field {n!r}": len(column) for n, column in columns.items() if column is not None}
    counts |= {"stream": len(streams)} if streams.ndim else {}
    counts |= {} if where is None else {"where": len(where)}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise SchemaError(f"extend takes the same number of rows for each: {listed}")
    given = next(iter(counts.values()), 0)
    kept = None if where is None or where.all() else np.flatnonzero(where)
    staging = Staging(schema.layout, given if kept is None else len(kept))
    if not staging.count:
        return staging
    for name, column in columns.items():
        if column is None:  # An empty dict for a JSON field, which every row gets.
            column = [{}] * given
        if kept is not None:
            column = [column[row] for row in kept] if isinstance(column, list) else column[kept]
        codecs[name].stage(staging, column)
    staging.header["stream"] = streams if kept is None or not streams.ndim else streams[kept]
    staging.header["flags"] = _flags(schema, staging)
    return staging
