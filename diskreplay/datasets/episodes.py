"""A store read episode after episode, in slabs of bounded size."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.datasets.columns import SLAB_BYTES
from diskreplay.datasets.nesting import field_names
from diskreplay.errors import DatasetError
from diskreplay.fields.field import Field
from diskreplay.storage.layout import Array

Store = ReplayBuffer | str | os.PathLike[str]


def opened(store: Store) -> AbstractContextManager[ReplayBuffer]:
    """The caller's handle, which stays open, or a reader of the path, which does not."""
    if isinstance(store, ReplayBuffer):
        return nullcontext(store)
    if not isinstance(store, str | os.PathLike):
        raise TypeError(f"expected a ReplayBuffer or its path, got {type(store).__name__}")
    return ReplayBuffer(store, mode="r", output="numpy")


def _slab_rows(fields: Iterable[Field]) -> int:
    """How many rows of these fields to read at once."""
    return max(SLAB_BYTES // (32 + sum(map(_row_bytes, fields))), 1)


def _row_bytes(field: Field) -> int:
    """Exact for arrays of one shape, and a guess for the rest."""
    if isinstance(field.dtype, str):
        return 256 << 10 if field.dtype == "graph" else 1 << 10
    return int(
        field.dtype.itemsize * math.prod(1024 if n is None else n for n in field.shape or ())
    )


def is_large(field: Field) -> bool:
    """Whether `compress=True` applies to a field. Compression is by value, so small ones grow."""
    return str(field.dtype) not in ("str", "json") and _row_bytes(field) >= 1024


def in_order(buffer: ReplayBuffer, name: str) -> Iterator[dict[str, Any]]:
    """One field of every row, oldest first, in slabs that stay bounded as float64."""
    view, step = buffer.steps(keys=[name]), _slab_rows([replace(buffer.schema[name], dtype=float)])
    ids = view._ids()
    with _unevicted(buffer):
        for start in range(0, len(ids), step):
            yield view._exact(_as_array(ids[start : start + step]))


@contextmanager
def _unevicted(buffer: ReplayBuffer) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DatasetError(
            f"rows of {buffer.path} were evicted while it was read; pause its writer, and try again"
        ) from error


def _as_array(ids: Array | range) -> Array:
    return np.arange(ids.start, ids.stop) if isinstance(ids, range) else ids


class Slab(NamedTuple):
    """Rows, nested as `extend` takes them, and whether each is the last of its episode."""

    rows: dict[str, Any]
    last: Array


class Episodes:
    """The episodes that a store has now. Rows that are added later are left out."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        table = buffer._episode_table()
        self.lengths, self.complete = table["length"], table["complete"]
        self.schema = buffer._source.schema()
        self._first = table["id"]
        self._interleaved = len(np.unique(table["stream"])) > 1

    def __len__(self) -> int:
        return len(self.lengths)

    def slabs(self, positions: Iterable[int], names: Sequence[str] | None = None) -> Iterator[Slab]:
        """The rows of these episodes, in this order, with all fields or those named."""
        fields = self.schema.fields()
        view = self.buffer.steps(keys=names)
        step = _slab_rows(fields[name] for name in names or fields)
        with _unevicted(self.buffer):
            for ids, last in self._ids(positions, step):
                yield Slab(view._exact(ids), last)

    def flags(self, slab: Slab) -> tuple[Array, Array]:
        """Whether each row's flags end its episode, and whether they terminate it."""
        values = field_names(slab.rows)
        ended, terminated = self.schema.endings.per_agent(values.__getitem__, len(slab.last))
        return np.all(ended, axis=1), np.all(terminated, axis=1)

    def _ids(self, positions: Iterable[int], step: int) -> Iterator[tuple[Array, Array]]:
        parts: list[Array] = []
        ends: list[int] = []
        count = 0
        for position in positions:
            ids = self._episode_ids(position)
            for start in range(0, len(ids), step):
                part = _as_array(ids[start : start + step])
                if count + len(part) > step:
                    yield _joined(parts, ends)
                    parts, ends, count = [], [], 0
                parts.append(part)
                count += len(part)
            ends.append(count - 1)
        if parts:
            yield _joined(parts, ends)

    def _episode_ids(self, position: int) -> Array | range:
        first, length = int(self._first[position]), int(self.lengths[position])
        if self._interleaved:
            return self.buffer.episodes()._rows(first)[:length]
        return range(first, first + length)


def _joined(parts: list[Array], ends: list[int]) -> tuple[Array, Array]:
    ids = np.concatenate(parts)
    last = np.zeros(len(ids), dtype=bool)
    last[ends] = True
    return ids, last
