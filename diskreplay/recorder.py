"""The writing side of a buffer: rows in, and the edits that must keep priorities in step."""

from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from diskreplay.errors import ReadOnlyError
from diskreplay.fields.arguments import check_mask, check_stream, check_streams, has_rows
from diskreplay.fields.encoding import RowStager, StepStager, stage_rows
from diskreplay.fields.inference import infer, inherited
from diskreplay.fields.resets import ResetWarnings
from diskreplay.fields.schema import Schema
from diskreplay.storage import append, checkpoints, edits
from diskreplay.storage.layout import MAX_STREAMS, Array, Staging
from diskreplay.storage.state import State
from diskreplay.storage.writer import Writer
from diskreplay.views.copying import pieces_of
from diskreplay.views.source import Source
from diskreplay.views.view import View


class Recorder:
    """Stores rows through the writer. Without one, as in a forked child, every call refuses."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._stager: RowStager | None = None
        self._step_stager: StepStager | None = None
        self.warnings = ResetWarnings()

    def writer(self) -> Writer:
        if self._source.writer is None:
            raise ReadOnlyError(
                f"{self._source.reader.folder} is open for reading only: with mode='r', by "
                "unpickling, or in a forked child"
            )
        return self._source.writer

    def add(self, row: Any, stream: Any) -> int:
        writer = self._source.writer or self.writer()
        if type(stream) is not int or not 0 <= stream < MAX_STREAMS:
            stream = check_stream(stream)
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
            if writer.chunk_writer.place[append.RESETS]:
                self._count_resets(writer)
        return end - 1

    def extend(self, rows: Any, stream: Any, where: Any) -> Array:
        writer = self.writer()
        mask = None if where is None else check_mask(where)
        with writer.lock:
            stager, self._step_stager = self._step_stager, None  # As in `add`.
            if stager is None or not stager.is_for(stream):
                stager = StepStager(stream)
            staging = stager.stage(rows, mask) or self._stage(rows, stager.streams, mask)
            if staging is None or not staging.count:
                self._source.reader.latest()  # Raises if it is closed.
                return np.empty(0, np.int64)
            end = writer.append(staging, stager.highest)
            schema = self._source.schema()
            stager.used(schema)
            self._step_stager = stager
            if writer.chunk_writer.place[append.RESETS]:
                self._count_resets(writer)
            if stager.streams.ndim:
                self.warnings.look_for_autoreset(schema, staging)
        return np.arange(end - staging.count, end)

    def _stage(self, rows: Any, streams: Array, mask: Array | None) -> Staging | None:
        schema = self._source.schema()
        if not schema.fixed:
            if not has_rows(rows) or (mask is not None and not mask.any()):
                return None
            schema = infer(schema.options, rows, 0 if mask is None else int(mask.argmax()))
        staging = stage_rows(schema, rows, streams, mask)
        if staging.count:
            self._fix(schema)
        return staging

    def extend_from(self, other: View) -> Array:
        """Append another store's rows a piece at a time, with their streams and episodes."""
        writer, theirs = self.writer(), other._source
        with writer.lock:
            window = table, first, end = other._windows()[0]
            if first == end:
                return np.empty(0, np.int64)
            pieces = pieces_of(other, window)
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
            stop = writer.reader.current.end
        return np.arange(stop - (end - first), stop)

    def end_episode(self, stream: Any) -> None:
        self.writer().note(
            ended=None if stream is None else check_streams(stream).reshape(-1).tolist()
        )

    def pop(self, steps: View) -> dict[str, Any]:
        writer, priorities = self.writer(), self._source.priorities
        with writer.lock, priorities.lock:
            table, first, end = writer.reader.latest()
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
        place = writer.chunk_writer.place
        resets, place[append.RESETS] = place[append.RESETS], 0
        self.warnings.count_unflagged(resets)
