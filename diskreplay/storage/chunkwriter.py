"""Fills chunks with rows, from a recovered table onwards."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from diskreplay._native import append
from diskreplay.common.types import MAX_IDS
from diskreplay.errors import SchemaError
from diskreplay.storage import system
from diskreplay.storage.allocator import Allocator, Demand
from diskreplay.storage.chunk import Chunk
from diskreplay.storage.extents import ExtentTable, RowRange
from diskreplay.storage.layout import MAX_ROW_BYTES, Layout, Staging
from diskreplay.storage.lock import WriterLock
from diskreplay.storage.state import Cursor, OpenList, State


def recovered_cursor(table: ExtentTable, end: int) -> Cursor:
    """Where the next row goes, in a table fresh from the disk."""
    cursor = table.state.cursor
    for number, slot, _, rows in table.clip(table.state.contents.end, end)[-1:]:
        heap = cursor.heap if number == cursor.chunk else 0
        used = max(heap, table.chunks[number].heap_end(slot, slot + rows))
        cursor = Cursor(number, slot + rows, used)
    return cursor


def past_chunk(state: State, table: ExtentTable) -> State:
    """Skip the rest of the chunk: a writer that was taken over may wake up and write there."""
    number, _, heap = state.cursor
    return replace(state, cursor=Cursor(number, table.chunks[number].slots if number else 0, heap))


class ChunkWriter:
    """The write position, the open episodes, and a table that includes unpublished rows."""

    def __init__(self, folder_lock: WriterLock, row_range: RowRange, layout: Layout) -> None:
        table, first, end = row_range
        state = table.state
        self.allocator = Allocator(folder_lock, state, layout)
        self.expected_end = 0
        """The id that a long copy will reach, so that it gets a few large chunks."""
        self.cleared_rows = 0
        """How many rows the store had, if it has just been emptied. As many may come again."""
        self._layout = layout
        self.writable: system.Map | None = None
        self.row_writer = row_writer = append.RowWriter(layout)
        self.use(table)
        cursor = recovered_cursor(table, end)
        self._chunk: Chunk | None = table.chunks.get(cursor.chunk)
        row_writer.oldest, row_writer.end = first, end
        row_writer.slot = cursor.slot
        row_writer.heap_used = cursor.heap
        row_writer.generation = state.generation
        row_writer.capacity = state.contents.capacity or MAX_IDS
        if first < end:
            newest = table.header(end - 1)
            row_writer.episodes = int(newest["episodes"])
            row_writer.reach = min(int(newest["reach"]), 32)
        self.streams = np.zeros((0, append.DIGESTS + len(layout.heap)), np.int64)
        self.allow_stream(0)
        paused = set(state.contents.paused)
        for stream, last in table.open_episodes(end).items():
            self.allow_stream(stream)
            self.streams[stream, : append.DIGESTS] = (
                last + 1,
                append.PAUSED if last in paused else 1,
            )
        self._cells = np.zeros((0, 0), np.uint8)

    @property
    def end(self) -> int:
        return int(self.row_writer.end)

    def use(self, table: ExtentTable) -> None:
        self.row_writer.use_table(table.array)
        self.table = table

    def allow_stream(self, stream: int) -> None:
        if stream >= len(self.streams):
            grown = np.zeros((1 << stream.bit_length(), self.streams.shape[1]), np.int64)
            grown[: len(self.streams)] = self.streams
            self.row_writer.use_streams(grown)
            self.streams = grown

    def open_episodes(self) -> dict[int, int]:
        streams = np.flatnonzero(self.streams[:, append.IS_OPEN])
        lasts = self.streams[streams, append.LAST_END] - 1
        return dict(zip(streams.tolist(), lasts.tolist(), strict=True))

    def open_list(self) -> OpenList:
        """The open episodes as JSON. Each pair has a cell of one width, edited in place."""
        count = len(self.streams)
        blank = f"[{' ' * len(str(count - 1))},{' ' * len(str(self.end))}],".encode()
        if self._cells.shape != (count, len(blank)):
            self._cells = np.zeros((count, len(blank)), np.uint8)
            self._cell_index, self._listed = np.zeros((3, count), np.int64), 0
        cells = self._cells
        self._listed = append.list_open(self.streams, self._cell_index, cells, blank, self._listed)
        return OpenList(b"".join((b"[", cells[: self._listed].ravel().data[:-1], b"]")))

    def end_episodes(self, streams: Iterable[int] | None) -> bool:
        """End those of some streams (`None`: all). Returns whether any was open."""
        is_open = self.streams[:, append.IS_OPEN]
        chosen = slice(None) if streams is None else [s for s in streams if s < len(is_open)]
        any_open = bool(is_open[chosen].any())
        is_open[chosen] = False
        return any_open

    def keep_map_of(self, before: "ChunkWriter") -> None:
        """Go on in the same chunk. To map it anew would cost more than the rest of an edit."""
        if self._chunk and before.writable and self.cursor() == before.cursor():
            self._fill(self._chunk, before.writable)

    def cursor(self) -> Cursor:
        number = self._chunk.number if self._chunk else 0
        return Cursor(number, self.row_writer.slot, self.row_writer.heap_used)

    def write(self, staging: Staging, ends_call: bool, on_reset: Callable[[], bool] = bool) -> int:
        """Write all the rows, and return the new end. With `ends_call`, readers then see them.

        `on_reset` is called before each row that shows a reset, for as long as it returns true.
        """
        count, done = staging.count, 0
        while (done := self.row_writer.write(staging.at, done, count, ends_call)) < count:
            if self.row_writer.is_at_reset:
                self.row_writer.resets = 1 if on_reset() else MAX_IDS
            else:
                self._make_room(staging, done)
        end: int = self.row_writer.end
        return end

    def _make_room(self, staging: Staging, done: int) -> None:
        row_writer, chunk, table = self.row_writer, self._chunk, self.table
        if chunk and not self.writable:
            self._fill(chunk, self.allocator.resume(chunk))
            return
        needed, rows, end = row_writer.needed, row_writer.slot, row_writer.end
        if needed > MAX_ROW_BYTES:
            raise SchemaError(f"a row may hold {MAX_ROW_BYTES} bytes at most, got {needed}")
        heap_per_row = row_writer.heap_used / rows if rows else needed
        row = self._layout.size + heap_per_row  # Less than a staged row, if values are shared.
        staged = min((staging.count - done) * row, staging.bytes_from(done))
        demand = Demand(
            heap_per_row=heap_per_row,
            stored_bytes=sum(chunk.size for chunk in table.chunks.values()),
            # Room for only part of a long copy, since the size of a row is an estimate.
            pending_bytes=max(staged, (self.expected_end - end) * row * 3 / 4),
            cleared_rows=self.cleared_rows,
            streams=len(self.streams),
            was_restored=any(ref.added is not None for ref in table.state.checkpoints),
        )
        number, capacity = self.cursor().chunk + 1, table.state.contents.capacity
        chunk, writable = self.allocator.take(number, capacity, demand, needed)
        self.use(table.with_chunk(chunk, end))
        row_writer.slot = row_writer.heap_used = 0
        finished: list[object] = [self.writable]
        self._fill(chunk, writable)
        # A store that is cleared as before would only delete the spare, and wait for it first.
        if rows and not 0 < row_writer.oldest + self.cleared_rows - end < chunk.slots:
            stored, left = demand.stored_bytes + chunk.size, demand.pending_bytes - chunk.size
            later = demand._replace(stored_bytes=stored, pending_bytes=left)
            self.allocator.order(number + 1, capacity, later, finished)

    def _fill(self, chunk: Chunk, writable: system.Map) -> None:
        self._chunk, self.writable = chunk, writable
        records, heap = writable.address + chunk.rows_offset, writable.address + chunk.heap_offset
        self.row_writer.use_chunk(records, chunk.slots, heap, chunk.heap_size)
