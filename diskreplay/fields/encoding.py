"""Checks what `add` and `extend` were given, and stages it. Nothing here touches the disk."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arguments import check_streams
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.schema import Schema
from diskreplay.storage.layout import FLAGS, STREAM, Array, Staging

_KEPT_PATTERNS = 256
_STEP_ROWS, _STEP_BYTES = 4096, 1 << 20


def _flags(schema: Schema, staging: Staging) -> Array:
    codecs = schema.endings.codecs
    return schema.endings.row_flags(lambda name: codecs[name].inline(staging), staging.count)


class RowStager:
    """Stages one row at a time, in the same memory."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.staging = staging = Staging(schema.layout, 1)
        self._stage_fields = trees.stager(
            schema.tree, lambda name: schema.codecs[name].stager(staging)
        )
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


class StepStager:
    """The `stream` of calls to `extend`. If it keeps coming, they are the steps of a vector env.

    Those are staged in the same memory, since `stage_rows` would spend most of its time on
    setting up.
    """

    def __init__(self, stream: Any) -> None:
        self.streams = check_streams(stream).copy()
        self.highest = int(self.streams.max(initial=0))
        self._key = _key(stream) if self.streams.size <= _STEP_ROWS else None
        self._uses = 0
        self._staging: Staging | None = None

    def is_for(self, stream: Any) -> bool:
        return self._key is not None and self._key == _key(stream)

    def used(self, schema: Schema) -> None:
        self._uses += 1
        if self._uses != 2 or not self.streams.ndim:
            return
        size = sum(codec.size for codec in schema.codecs.values() if isinstance(codec, FixedArray))
        if size * len(self.streams) > _STEP_BYTES:  # Then one more copy would cost more.
            return
        staging, codecs = Staging(schema.layout, len(self.streams)), schema.codecs
        staging.header["stream"] = self.streams
        self._stage_fields = trees.stager(
            schema.tree, lambda name: codecs[name].rows_stager(staging), many=True
        )
        self._ends = [codec.inline(staging) for codec in schema.endings.codecs.values()]
        # Few patterns of ends come up, and working one out costs as much as the whole step.
        self._flags_for = lru_cache(_KEPT_PATTERNS)(lambda *pattern: _flags(schema, staging))
        self._layout, self._flags, self._staging = schema.layout, staging.header["flags"], staging

    def stage(self, rows: Any, where: Array | None) -> Staging | None:
        """None if these rows need `stage_rows`, which also says best what is wrong with them."""
        staging = self._staging
        if staging is None or (where is not None and len(where) != staging.count):
            return None
        try:
            self._stage_fields(rows)
        except SchemaError:
            return None
        self._flags[...] = self._flags_for(*[values.tobytes() for values in self._ends])
        if where is None or (count := int(np.count_nonzero(where))) == staging.count:
            return staging
        kept = Staging(self._layout, count)
        kept.bytes[:], kept.values[:] = staging.bytes[where], staging.values[where]
        return kept


def _key(stream: Any) -> object:
    """Equal for equal streams, and quicker to make than they are to check."""
    if type(stream) is np.ndarray and stream.size <= _STEP_ROWS:
        return stream.dtype, stream.shape, stream.tobytes()
    return stream if type(stream) in (int, range) else None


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
