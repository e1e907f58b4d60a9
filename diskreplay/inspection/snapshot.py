"""A store's rows at one moment, read in pieces of bounded size."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from diskreplay.buffer import ReplayBuffer
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Form
from diskreplay.inspection.locating import Source, store_at
from diskreplay.progress import progress_bar
from diskreplay.storage.layout import FIRST, HEADER_NAME, Array
from diskreplay.views.scene import Scene

_RUN_ROWS, _RUN_BYTES = 1 << 16, 64 << 20
_PIECE_BYTES = 2 << 20  # What is gathered should still be in the cache when it is looked at.
_OBJECT_BYTES = 100


class Run(NamedTuple):
    """Consecutive rows of one chunk."""

    ids: Array
    records: Array
    heap: Array

    @property
    def headers(self) -> Array:
        headers: Array = self.records[HEADER_NAME]
        return headers

    def previous(self) -> Array:
        """The id of the row before each in its episode, or -1."""
        back = self.headers["back"]
        return np.where((self.headers["flags"] & FIRST == 0) & (back > 0), self.ids - back, -1)

    def shared(self, name: str, later: str) -> Array:
        """The rows whose heap value `name` is the very bytes of `later` in the row before."""
        before = self.previous() - self.ids[0]
        rows = np.flatnonzero(before >= 0)
        same: Array = self.records[name][rows] == self.records[later][before[rows]]
        return rows.compress(same.all(axis=1))


class Snapshot:
    """It keeps its chunks mapped, so no row is evicted under it."""

    def __init__(self, buffer: ReplayBuffer, progress: bool) -> None:
        self.folder: Path = buffer.path
        self._buffer, self._progress = buffer, progress
        (self.window,) = buffer._windows()
        self.table, self.first, self.end = self.window
        self.rows = self.end - self.first
        self.schema = buffer._source.schema()
        self._scenes: dict[str, Scene] = {}

    def runs(self, verb: str) -> Iterator[Run]:
        """All the rows, oldest first, under a progress bar that says `verb`."""
        dtype = self.schema.layout.dtype
        with progress_bar(verb, self.rows, self._progress) as advance:
            for number, slot, first, rows in self.table.clip(self.first, self.end):
                chunk = self.table.chunks[number]
                records = np.ndarray(chunk.slots, dtype, chunk.map.bytes(), chunk.rows_offset)
                heap = chunk.map.bytes()[chunk.heap_offset :][: chunk.heap_size]
                step = min(_RUN_ROWS, 1 + _RUN_BYTES * chunk.slots // chunk.size)
                with chunk.map.reading_ahead():
                    for start in range(0, rows, step):
                        stop = min(start + step, rows)
                        yield Run(np.arange(start, stop) + first, records[slot:][start:stop], heap)
                        advance(stop - start)

    def read(self, name: str, ids: Array) -> Any:
        """One field of some rows: an array, or a list where sizes vary."""
        if name not in self._scenes:
            self._scenes[name] = self._buffer.steps(keys=name)._scene([self.window], "numpy")
        scene = self._scenes[name]
        rows = scene.read(np.ascontiguousarray(ids, np.int64), Form.RAW)
        return dict(_leaves(scene.frame.plan.tree, rows))[name]

    def pieces(self, name: str, ids: Array) -> Iterator[tuple[Array, Any]]:
        """The same for any number of rows, as pieces with their ids."""
        codec, start = self.schema.codecs[name], 0
        count = 1 + _PIECE_BYTES // max(codec.size, 1) if isinstance(codec, FixedArray) else 4
        while len(part := ids[start : start + count]):
            values = self.read(name, part)
            yield part, values
            start += len(part)
            if isinstance(values, list):
                count = min(4 * count, 1 + _PIECE_BYTES * len(part) // _size_of(values))

    def digests(self, names: Sequence[str], ids: Array) -> Array:
        """A number for each row, the same wherever these fields hold the same bytes."""
        digests = np.zeros(len(ids), np.uint64)
        for name in names:
            own = [digest for _, values in self.pieces(name, ids) for digest in _digests(values)]
            digests = digests * np.uint64(31) + np.array(own, np.uint64)
        return digests

    def rewards(self, ids: Array) -> Array:
        """Each row's reward, summed over agents."""
        sums = np.zeros(len(ids))
        for name in self.reward_names():
            with np.errstate(all="ignore"):
                sums += np.concatenate(
                    [[]]
                    + [
                        values.reshape(len(part), -1).astype(np.float64).sum(axis=1)
                        for part, values in self.pieces(name, ids)
                    ]
                )
        return sums

    def reward_names(self) -> list[str]:
        codecs = (self.schema.codecs[name] for name in self.schema.roles["reward"])
        return [c.name for c in codecs if isinstance(c, FixedArray) and c.dtype.kind != "c"]


@contextmanager
def snapshot_of(source: Source, progress: bool) -> Iterator[Snapshot]:
    with (
        store_at(source, progress) as folder,
        ReplayBuffer(folder, mode="r", output="numpy") as buffer,
    ):
        yield Snapshot(buffer, progress)


def _leaves(tree: trees.Tree, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, str):
        yield tree, value
    for key, child in trees.children(tree):
        yield from _leaves(child, value[key])


def _size_of(value: Any) -> int:
    """Roughly how many bytes of memory a value takes."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return _OBJECT_BYTES + sum(map(_size_of, parts))
    return _OBJECT_BYTES + (len(value) if isinstance(value, str) else getattr(value, "nbytes", 0))


def _digests(values: Any) -> Iterator[int]:
    if isinstance(values, np.ndarray):
        rows: Any = values.reshape(len(values), -1).view(np.uint8)
        return map(xxh3_64_intdigest, rows)
    return (xxh3_64_intdigest(repr(_without_arrays(value)).encode()) for value in values)


def _without_arrays(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, xxh3_64_intdigest(value.tobytes())
    if isinstance(value, dict):
        return {key: _without_arrays(part) for key, part in value.items()}
    return value
