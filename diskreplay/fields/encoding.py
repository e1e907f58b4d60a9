"""Checks what `add` and `extend` were given, and encodes it. Nothing here touches the disk."""

from functools import lru_cache, partial
from typing import Any

import numpy as np

from diskreplay._native.staging import Stager
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.mistakes import refuse_rollout
from diskreplay.fields.numbers import listed
from diskreplay.fields.roles import as_flags
from diskreplay.fields.schema import Schema
from diskreplay.fields.text import Json
from diskreplay.storage.layout import TERMINATED, Staging

STEP_ROWS, _STEP_BYTES = 4096, 4 << 20
"""A call up to this size may be a step of a vector env, and so worth keeping memory for."""
_KEPT_COUNTS, _KEPT_PATTERNS = 8, 256


class _Records:
    """The memory for `count` rows, whose values come with an axis of rows if `many`."""

    def __init__(self, schema: Schema, count: int, *, many: bool, copying: bool) -> None:
        self.staging = staging = Staging(schema.layout, count)
        codecs, ends = schema.codecs.values(), schema.endings.codecs
        targets = [c.reserve(staging) if isinstance(c, FixedArray) else None for c in codecs]
        self.stager = Stager(
            staging.header,
            [target if many or target is None else target[0, ...] for target in targets],
            [index for index, name in enumerate(schema.codecs) if name in ends],
        )
        self.streams, self._flags = staging.header["stream"], staging.header["flags"]
        self._end_names = list(ends)

        def values(name: str) -> Array:
            given = ends[name].inline(staging)
            return given if copying else as_flags(given, name)

        def flags_for(*pattern: bytes) -> Array:
            return schema.endings.row_flags(values, count)

        # Few patterns of ends come up, and working one out costs as much as a whole step.
        self._flags_for = lru_cache(_KEPT_PATTERNS)(flags_for)

    def flag_ends(self) -> None:
        """Set the header flags of the rows that end their episodes, once the fields are encoded."""
        inline = self.staging.inline
        self._flags[...] = self._flags_for(*[inline[name].tobytes() for name in self._end_names])


class Encoder:
    """Turns rows into the records that the writer takes. The next call may reuse their memory.

    A `next_obs` of `None` at a terminal step is stored as the row's own `obs`: nothing bootstraps
    from there, and a store without `next_obs` reads the same.

    When `copying` from a store, an end flag may be NaN: version 1.0 stored it, as an end.
    """

    def __init__(self, schema: Schema, *, copying: bool = False) -> None:
        self.schema, self._one = schema, _Records(schema, 1, many=False, copying=copying)
        self._values = trees.flattener(schema.tree, many=False)
        self._columns = trees.flattener(schema.tree, many=True)
        size = sum(codec.size for codec in schema.codecs.values() if isinstance(codec, FixedArray))
        self._most_kept = min(STEP_ROWS, _STEP_BYTES // max(size, 1))
        self._new = partial(_Records, schema, many=True, copying=copying)
        self._kept = lru_cache(_KEPT_COUNTS)(self._new)
        self._may_be_rollout = bool(schema.roles.under("next"))
        self._codecs, position = list(schema.codecs.values()), list(schema.codecs).index
        self._obs_of = {  # By position. A JSON field can hold `None` itself.
            position(schema.successors[name]): position(name)
            for name in schema.roles["obs"]
            if name in schema.successors and not isinstance(schema.codecs[name], Json)
        }

    def row(self, row: Any, stream: int) -> Staging:
        if self._may_be_rollout:
            refuse_rollout(self.schema, row, 0)
        records, values = self._one, self._values(row)
        stager = records.stager
        for index in stager.take(values, stream):
            if values[index] is None and index in self._obs_of:
                return self.rows([row], np.array(stream))
            self._codecs[index].encode(records.staging, [values[index]])
        if stager.may_end:
            records.flag_ends()
        return records.staging

    def columns(self, rows: Any) -> dict[str, Any]:
        """What `extend` was given for each field, by flat name. Only the nesting is checked."""
        return dict(zip(self.schema.codecs, self._columns(rows), strict=True))

    def rows(self, rows: Any, streams: Array, where: Array | None = None) -> Staging:
        """Encode the rows that `where` keeps. `streams` is one stream, or one for each row."""
        if self._may_be_rollout:
            refuse_rollout(self.schema, rows, 1)
        columns = list(self._columns(rows))
        filled = self._fill_next_obs(columns)
        for index, column in enumerate(columns):
            if type(column) is not np.ndarray or not column.ndim:  # An array can be counted as is.
                columns[index] = self._codecs[index].rows(column)
        count = self._count(columns, streams, where)
        if where is not None and len(kept := where.nonzero()[0]) < count:
            columns = [_take(column, kept) for column in columns]
            count, streams = len(kept), streams[kept] if streams.ndim else streams
        if not count:
            return Staging(self.schema.layout, 0)
        records = self._kept(count) if count <= self._most_kept else self._new(count)
        for index in records.stager.take(tuple(columns), 0):
            codec, column = self._codecs[index], columns[index]
            codec.encode(
                records.staging, codec.rows(column) if type(column) is np.ndarray else column
            )
        records.streams[...] = streams
        if records.stager.may_end:
            records.flag_ends()
        if filled:
            _check_terminated(filled, records.staging, where)
        return records.staging

    def _count(self, columns: list[Any], streams: Array, where: Array | None) -> int:
        """The number of rows, on which all must agree. A column of `None` fits any number."""
        parts = [*columns, streams if streams.ndim else None, where]
        counts = {len(part) for part in parts if part is not None}
        if len(counts) > 1:
            for codec, column in zip(self._codecs, columns, strict=True):
                if type(column) is np.ndarray:
                    codec.rows(column)  # A wrong shape says more of the cause.
            names = [*(f"field {name!r}" for name in self.schema.codecs), "stream", "where"]
            named = zip(names, parts, strict=True)
            found = ", ".join(f"{name} has {len(part)}" for name, part in named if part is not None)
            raise SchemaError(f"extend takes the same number of rows for each: {found}")
        return counts.pop() if counts else 0

    def _fill_next_obs(self, columns: list[Any]) -> dict[int, str]:
        """Put `obs` in place of each `next_obs` that is `None`. Returns those rows and fields."""
        filled: dict[int, str] = {}
        for later, first in self._obs_of.items():
            if type(values := columns[later]) is np.ndarray and not values.dtype.hasobject:
                continue
            values = listed(values)
            if values is None or (isinstance(values, list) and any(v is None for v in values)):
                obs = self._codecs[first].rows(columns[first])
                values = [None] * len(obs) if values is None else list(values)
                for row in range(min(len(values), len(obs))):
                    if values[row] is None:
                        values[row], filled[row] = obs[row], self._codecs[later].name
                columns[later] = values
        return filled


def _take(column: Any, rows: Array) -> Any:
    if column is None:
        return None
    return [column[row] for row in rows] if isinstance(column, list) else column.take(rows, 0)


def _check_terminated(filled: dict[int, str], staging: Staging, where: Array | None) -> None:
    rows = np.arange(staging.count) if where is None else np.flatnonzero(where)
    going_on = rows[staging.header["flags"] & TERMINATED == 0]
    if len(wrong := np.intersect1d(going_on, list(filled))):
        raise SchemaError(
            f"field {filled[wrong[0]]!r} may be None only where the episode has terminated, for "
            "every agent, since other steps bootstrap from it. Give the final observation, or "
            "make the store without next_obs: transitions then leave out a truncated step"
        )
