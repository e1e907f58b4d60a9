"""Stores the steps of a vector env, for which `extend` would spend most of its time setting up."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Codec
from diskreplay.fields.numbers import cast
from diskreplay.fields.schema import Schema
from diskreplay.storage.layout import Array, Staging

_KEPT_PATTERNS = 256


class Stepper:
    """Does `buffer.extend(rows, stream=streams)` again and again, staging in the same memory."""

    def __init__(self, buffer: ReplayBuffer, streams: Array) -> None:
        self._buffer, self._streams, self._highest = buffer, streams, int(streams.max())
        self._stage: Callable[[Any], Staging] | None = None

    def store(self, rows: dict[str, Any], where: Array | None = None) -> None:
        """Store one row for each stream, or for those that `where` keeps; all or none."""
        buffer = self._buffer
        writer = buffer._recorder.writer()
        with writer.lock:
            if self._stage and where is None:
                writer.append(self._stage(rows), self._highest)
            elif len(buffer.extend(rows, stream=self._streams, where=where)) and not self._stage:
                self._stage = _stager(buffer._source.schema(), self._streams)


def _stager(schema: Schema, streams: Array) -> Callable[[Any], Staging]:
    staging = Staging(schema.layout, len(streams))
    staging.header["stream"] = streams
    columns: Any = {name: _Column(codec) for name, codec in schema.codecs.items()}
    stage_fields = trees.stager(schema.tree, columns, staging)
    flags = staging.header["flags"]
    endings = {name: codec.inline(staging) for name, codec in schema.endings.codecs.items()}

    @lru_cache(_KEPT_PATTERNS)
    def flags_for(*pattern: bytes) -> Array:
        """Few patterns of ends come up, and working one out costs as much as the whole step."""
        return schema.endings.row_flags(endings.__getitem__, len(flags))

    def stage(rows: Any) -> Staging:
        stage_fields(rows)
        flags[...] = flags_for(*[values.tobytes() for values in endings.values()])
        return staging

    return stage


def memory_for(codec: Codec, staging: Staging) -> Array:
    """The array from which the writer takes the rows of a field of uncompressed arrays."""
    assert isinstance(codec, FixedArray)
    if not codec.heap:
        return codec.inline(staging)
    rows = np.zeros((staging.count, *codec.shape), codec.dtype)
    staging.put_rows(codec.name, rows)
    return rows


class _Column:
    """Stands in for a codec, with a `stager` that takes the values of all the rows."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def stager(self, staging: Staging) -> Callable[[Any], None]:
        codec, count = self._codec, staging.count
        if not isinstance(codec, FixedArray) or codec.field.compress:
            return lambda values: codec.stage(staging, self._rows(values, count))
        dtype, shape, rounds = codec.dtype, (count, *codec.shape), codec.round_integers
        target = memory_for(codec, staging)

        def stage(values: Any) -> None:
            if type(values) is not np.ndarray or values.dtype != dtype or values.shape != shape:
                values = cast(self._rows(values, count), dtype, codec.name, round_integers=rounds)
            target[...] = values

        return stage

    def _rows(self, values: Any, count: int) -> Any:
        rows = self._codec.rows(values)
        if len(rows) != count:
            raise SchemaError(f"field {self._codec.name!r} has {len(rows)} rows for {count} envs")
        return rows
