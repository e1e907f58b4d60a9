"""The writing side of a buffer: rows in, and the edits that must keep priorities in step."""

import operator
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from diskreplay.errors import ReadOnlyError, SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Form
from diskreplay.fields.inference import infer, inherited, is_graph
from diskreplay.fields.numbers import as_array
from diskreplay.fields.schema import Schema
from diskreplay.fields.staging import RowStager, stage_rows
from diskreplay.storage import append, checkpoints, edits
from diskreplay.storage.layout import ENDED, FIRST, LINKED, MAX_STREAMS, RESUMED, Array, Staging
from diskreplay.storage.state import State
from diskreplay.storage.table import Window
from diskreplay.storage.verify import raise_faults, row_faults
from diskreplay.storage.writer import Writer
from diskreplay.views.source import Source
from diskreplay.views.view import View

_RESETS_BEFORE_WARNING = 8
_COPY_BYTES = 8 << 20


def _streams(given: Any) -> Array:
    streams = as_array(given, "stream")
    fine = streams.dtype.kind in "iu" and streams.ndim <= 1
    if streams.size and not (fine and streams.min() >= 0 and streams.max() < MAX_STREAMS):
        raise SchemaError(
            f"stream must be an integer from 0 to {MAX_STREAMS - 1}, or one for each row; "
            f"got {given!r:.80}"
        )
    return streams


def _stream(given: Any) -> int:
    if _streams(given).ndim:
        raise SchemaError(f"stream must be one integer here, got {given!r:.80}")
    return operator.index(given)


def _mask(given: Any) -> Array:
    mask = as_array(given, "where")
    if mask.ndim != 1 or (mask.size and mask.dtype != np.bool_):
        raise SchemaError(f"where must be a boolean for each row, got {mask.dtype} {mask.shape}")
    return mask.astype(np.bool_)


def combine(row: Any, fields: dict[str, Any]) -> Any:
    """The one mapping that a positional row and keywords make."""
    mapping = trees.as_mapping(row)
    if mapping is None:
        raise SchemaError(
            f"fields come as keywords, a mapping or a named tuple, got {type(row).__name__}"
        )
    if twice := [name for name in fields if name in mapping]:
        raise SchemaError(f"field {twice[0]!r} was given twice")
    return {**mapping, **fields} if fields else mapping


class Recorder:
    """Stores rows through the writer. Without one, as in a forked child, every call refuses."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._stager: RowStager | None = None
        self._resets = 0
        self._warned_of_autoreset = False

    def writer(self) -> Writer:
        if self._source.writer is None:
            raise ReadOnlyError(
                f"{self._source.reader.folder} is open for reading only: with mode='r', by "
                "unpickling, or in a forked child"
            )
        return self._source.writer

    def trust_episodes(self) -> None:
        """Give no warning about resets, for callers that know a step from a reset."""
        self._resets, self._warned_of_autoreset = _RESETS_BEFORE_WARNING, True

    def add(self, row: Any, stream: Any) -> int:
        writer = self._source.writer or self.writer()
        if type(stream) is not int or not 0 <= stream < MAX_STREAMS:
            stream = _stream(stream)
        with writer.lock:
            # Taken while in use, or an `add` in a signal handler would mix its row with this one.
            stager, self._stager = self._stager, None
            if stager:
                staging = stager.stage(row, stream)
            else:
                schema = self._source.schema()
                stager = RowStager(schema if schema.fixed else infer(schema.options, row))
                staging = stager.stage(row, stream)
                self._fix(stager.schema)
            end = writer.append(staging, stream)
            self._stager = stager
            if writer.filler.place[append.RESETS]:
                self._count_resets(writer)
        return end - 1

    def extend(self, rows: Any, stream: Any, where: Any) -> Array:
        writer, streams = self.writer(), _streams(stream)
        mask = None if where is None else _mask(where)
        with writer.lock:
            schema = self._source.schema()
            if not schema.fixed:
                if not _has_rows(rows) or (mask is not None and not mask.any()):
                    return np.empty(0, np.int64)
                schema = infer(schema.options, rows, 0 if mask is None else int(mask.argmax()))
            staging = stage_rows(schema, rows, streams, mask)
            if not staging.count:
                self._source.reader.window()  # Raises if it is closed.
                return np.empty(0, np.int64)
            self._fix(schema)
            end = writer.append(staging, int(streams.max()))
            self._count_resets(writer)
            if streams.ndim and not self._warned_of_autoreset:
                self._look_for_autoreset(schema, staging)
        return np.arange(end - staging.count, end)

    def extend_from(self, other: View) -> Array:
        """Append another store's rows a piece at a time, with their streams and episodes."""
        writer, theirs = self.writer(), other._source
        with writer.lock:
            window = table, first, end = other._windows()[0]
            if first == end:
                return np.empty(0, np.int64)
            pieces = _pieces(other, window)
            head = next(pieces)
            schema = self._source.schema()
            if not schema.fixed:
                schema = infer(inherited(schema.options, theirs.schema()), head[0], 0)

            def stage(rows: Any, streams: Array, flags: Array) -> Staging:
                staging = stage_rows(schema, rows, streams, None)
                staging.header["flags"] |= flags
                return staging

            staged = stage(*head)
            self._fix(schema)
            # As on reopening: only `next_obs` can show whether the next row goes on from these.
            left_open = set(table.open_episodes(end) if schema.has_next_obs else ())
            writer.append_pieces(chain([staged], (stage(*piece) for piece in pieces)), left_open)
            stop = writer.reader.current[2]
        return np.arange(stop - (end - first), stop)

    def end_episode(self, stream: Any) -> None:
        self.writer().note(ended=None if stream is None else _streams(stream).reshape(-1).tolist())

    def pop(self, steps: View) -> dict[str, Any]:
        writer, priorities = self.writer(), self._source.priorities
        with writer.lock, priorities.lock:
            table, first, end = writer.reader.window()
            if first == end:
                raise IndexError("pop from an empty buffer")
            row, header = steps[-1], table.header(end - 1)
            stream, back = int(header["stream"]), int(header["back"])
            kept = priorities.encode()[:-8] if priorities.settle() else None

            def popped(state: State) -> State:
                name = None if kept is None else writer.add_blob("priorities", "bin", kept)
                return edits.pop(state, stream, back, name)

            writer.edit(popped)
            return row

    def clear(self) -> None:
        writer, priorities = self.writer(), self._source.priorities
        with writer.lock, priorities.lock:
            writer.edit(edits.clear)
            priorities.forget()

    def resize(self, capacity: int | None) -> None:
        writer, priorities = self.writer(), self._source.priorities
        with writer.lock, priorities.lock:
            priorities.settle()
            writer.edit(lambda state: edits.resize(state, capacity))

    def restore(self, name: str, continue_episodes: bool) -> None:
        writer, source = self.writer(), self._source
        keep_open = continue_episodes or source.schema().has_next_obs
        with writer.lock, source.priorities.lock:
            source.generator.state = checkpoints.restore(writer, name, keep_open=keep_open)

    def _fix(self, schema: Schema) -> None:
        """Make the schema of a first row the store's, once that row has passed its checks."""
        if not self._source.schema().fixed:
            self.writer().edit(lambda state: replace(state, schema=schema.plain()), schema.layout)

    def _count_resets(self, writer: Writer) -> None:
        before = self._resets
        self._resets += writer.filler.place[append.RESETS]
        writer.filler.place[append.RESETS] = 0
        if before < _RESETS_BEFORE_WARNING <= self._resets:
            warnings.warn(
                f"{self._resets} times, a row's obs was not the next_obs of the row before, which "
                "had no end flag; each was taken as a reset. If the rows come from several "
                "environments, give each a stream=; if they are in no order, or this is meant, "
                "make the store with detect_resets=False",
                stacklevel=4,
            )

    def _look_for_autoreset(self, schema: Schema, staging: Staging) -> None:
        suspects = staging.header["flags"] & (RESUMED | ENDED) == RESUMED
        if not suspects.any():
            return
        for name in schema.roles["reward"]:
            if isinstance(codec := schema.codecs[name], FixedArray) and not codec.heap:
                suspects &= (codec.inline(staging) == 0).reshape(staging.count, -1).all(axis=1)
        # A reset gives a new observation, which is not stored as a twin of the row's own.
        moved = np.zeros(staging.count, np.bool_)
        for name in schema.successors.keys() & schema.roles["obs"]:
            pair = (schema.codecs[n].columns() for n in (name, schema.successors[name]))
            for one, two in zip(*pair, strict=True):
                unlike = staging.records[one.name] != staging.records[two.name]
                moved |= unlike.reshape(staging.count, -1).any(axis=1)
        if (suspects & moved).any():
            self._warned_of_autoreset = True
            warnings.warn(
                "a row looks like a vector env's autoreset, not a step: it starts at the final "
                "observation of an episode that had ended, and has no reward. Leave such rows "
                "out with where=~(terminated | truncated) of the step before",
                stacklevel=4,
            )


def _has_rows(rows: Any, depth: int = 0) -> bool:
    parts = rows.values() if isinstance(rows, Mapping) else rows
    if isinstance(rows, Mapping | tuple) and depth <= trees.MAX_DEPTH:
        return (not depth and not rows) or any(_has_rows(part, depth + 1) for part in parts)
    if is_graph(rows):  # A `HeteroData` raises when asked whether it is iterable.
        return True
    return rows is not None and not (np.iterable(rows) and len(rows) == 0)


def _pieces(view: View, window: Window) -> Iterator[tuple[Any, Array, Array]]:
    """A window's rows in pieces of bounded size, with their streams and their staging flags."""
    table, first, end = window
    scene, count = view._scene([window], "numpy"), 16
    start = first
    while start < end:
        start, run = next(table.headers(start, min(start + count, end)))
        ids = np.arange(start, start + len(run))
        # A copy gets checksums of its own, which would hide any damage for good.
        raise_faults(row_faults(table.chunks, table.clip(start, start + len(run))))
        starts = (run["flags"] & FIRST != 0) | (ids - run["back"] < first)
        rows = scene.read(ids, Form.ROWS)
        yield rows, _streams(run["stream"]), np.where(starts, FIRST, LINKED).astype(np.uint8)
        size = _size_of(rows) / len(run) + view._source.schema().layout.size
        start, count = start + len(run), max(1, min(4 * count, int(_COPY_BYTES / size)))


def _size_of(value: Any) -> int:
    """Roughly how many bytes of memory some rows take."""
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    if hasattr(value, "stores"):
        return sum(_size_of(dict(store)) for store in value.stores)
    if isinstance(value, dict | list | tuple):
        return sum(map(_size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 8
