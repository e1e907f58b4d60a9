"""Decides how large each chunk is, and makes the next one off the caller's thread."""

import os
from typing import NamedTuple

from diskreplay.storage import checksummed_json, system
from diskreplay.storage.background import Spare
from diskreplay.storage.chunk import Chunk, chunk_path
from diskreplay.storage.layout import Layout
from diskreplay.storage.lock import WriterLock
from diskreplay.storage.state import State
from diskreplay.storage.template import PADDING, Template, create_chunk, template_for

_FIRST_BYTES = 32 << 10
_SMALL_BYTES = 256 << 10  # Below this, making a chunk costs more than filling it.
_FEW_ROWS, _FEW_ROWS_BYTES = 16, 4 << 20  # Below this, too little is shared between rows.
_CLEARED_BYTES, _LARGEST_BYTES = 16 << 20, 1 << 30
_RING_SHARE, _RESUMED_SHARE = 64, 8
_GROWTH = 8


class Demand(NamedTuple):
    """What is known about the rows to come."""

    heap_per_row: float
    stored_bytes: int
    pending_bytes: float
    cleared_rows: int
    streams: int
    was_restored: bool
    """Whether a restore has discarded rows within the last `capacity` rows added."""


def plan_chunk(record_size: int, capacity: int | None, demand: Demand) -> tuple[int, int]:
    """The slots and the heap bytes of the next chunk.

    The disk holds a few chunks more than the rows need, so a chunk is a small share of the
    store: of its size so far, and of its capacity.
    """
    row = record_size + demand.heap_per_row
    size = max(demand.stored_bytes / _GROWTH, min(demand.pending_bytes, 4 * demand.stored_bytes))
    # A store that is cleared again and again would otherwise never get past small chunks.
    size = max(size, min(4 * demand.cleared_rows * row, _CLEARED_BYTES))
    if capacity is not None:
        # Each stream stores one value twice in each chunk, so many streams want larger chunks.
        size = min(size, row * max(capacity / _RING_SHARE, min(32 * demand.streams, capacity / 16)))
    least = _SMALL_BYTES if demand.stored_bytes else _FIRST_BYTES
    size = min(max(size, least, min(_FEW_ROWS * row, _FEW_ROWS_BYTES)), _LARGEST_BYTES)
    if capacity is not None and demand.was_restored:
        # Smaller chunks, since another restore would leave discarded rows in a chunk still in use.
        size = min(size, max(size / _RESUMED_SHARE, _SMALL_BYTES, 8 * demand.streams * row))
    if size >= system.HUGE_PAGE:  # With its metadata and padding, the file is whole huge pages.
        size = round(size / system.HUGE_PAGE) * system.HUGE_PAGE - PADDING
    else:
        size = _rounded(int(size))
    # Slack on both sides, so that the one that runs out first is the one that costs more.
    slack = size / 100
    slots = _rounded(int((size - 2 * slack) / row + slack / record_size) + 1)
    return slots, max(int(size) - slots * record_size, 0)


def _rounded(size: int) -> int:
    """Up by less than 1%, so that a ring's chunks are alike and share a template."""
    unit = 1 << max(size.bit_length() - 8, 0)
    return -(-size // unit) * unit


class Allocator:
    """Hands the writer its next chunk."""

    def __init__(self, folder_lock: WriterLock, state: State, layout: Layout) -> None:
        self._folder_lock, self._uuid, self._layout = folder_lock, state.uuid, layout
        self._schema = checksummed_json.encode(state.schema)
        self._spare: Spare[tuple[Chunk, system.Map]] = Spare()

    def take(
        self, number: int, capacity: int | None, demand: Demand, needed: int
    ) -> tuple[Chunk, system.Map]:
        """The chunk `number`, with `needed` heap bytes at least, and a writable map of it."""
        spare = self._spare.take()
        if spare and spare[0].heap_size >= needed:
            assert spare[0].number == number
            return spare
        slots, heap = plan_chunk(self._layout.size, capacity, demand)
        heap = heap if heap >= needed else heap + needed
        return self._make(number, template_for(self._layout, self._schema, slots, heap))

    def resume(self, chunk: Chunk) -> system.Map:
        """A writable map of the chunk that was being filled before."""
        self._folder_lock.folder()
        with system.opened(chunk.path, os.O_RDWR) as descriptor:
            system.reserve_again(descriptor, chunk.size)
            return system.Map(descriptor, chunk.size, writable=True)

    def order(
        self, number: int, capacity: int | None, demand: Demand, finished: list[object]
    ) -> None:
        """Have another thread make the chunk `number`, and unmap the `finished` maps."""
        size = plan_chunk(self._layout.size, capacity, demand)
        template = template_for(self._layout, self._schema, *size)
        self._spare.order(lambda: self._make(number, template), finished)

    def discard(self) -> None:
        if spare := self._spare.take():
            chunk_path(self._folder_lock.folder(), spare[0].number).unlink(missing_ok=True)

    def _make(self, number: int, template: Template) -> tuple[Chunk, system.Map]:
        writable = create_chunk(self._folder_lock, number, self._uuid, template)
        return Chunk(self._folder_lock.folder(cached=True), number), writable
