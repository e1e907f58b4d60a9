"""Finds a damaged chunk's intact rows. Checksums judge each, so a wrong guess only loses rows."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from diskreplay.common.types import MAX_STREAMS, Array
from diskreplay.errors import CorruptStoreError
from diskreplay.storage import checksummed_json, system
from diskreplay.storage.chunk import Chunk, chunk_path
from diskreplay.storage.extents import intact
from diskreplay.storage.layout import HEADER, LOW_BITS, Layout
from diskreplay.storage.state import Extent
from diskreplay.storage.system import PAGE

_MAX_METADATA_BYTES = 4 << 20
_MAX_GUESSES = 4


class DamagedChunk(Chunk):
    """A chunk that may be cut short, or have no header. `fault` says which."""

    def __init__(self, folder: Path, number: int, layout: Layout | None) -> None:
        """Without a `layout` to search with, a damaged header raises."""
        self.number, self.path, self.fault = number, chunk_path(folder, number), ""
        with system.opened(self.path) as descriptor:
            header = checksummed_json.unseal(os.pread(descriptor, PAGE, 0), self.path)
            size = os.fstat(descriptor).st_size
            if size <= PAGE:
                raise CorruptStoreError(f"{self.path} is cut short: {size} bytes")
            self.map = system.Map(descriptor, size)
        self.has_header = header is not None
        if header is not None:
            with checksummed_json.parsing(self.path):
                self._parse(header)
            if size < self.size:
                self.fault = f"{self.path} is cut short: {size} of {self.size} bytes"
            self._place(self.rows_offset, self.slots, self.heap_offset, self.heap_size)
        elif layout is not None and self._search(layout):
            self.fault = f"{self.path} has a damaged header; its rows were found without it"
        else:
            raise CorruptStoreError(f"{self.path} has a damaged header, and no row was found")

    def _place(self, rows_offset: int, slots: int, heap_offset: int, heap_size: int) -> None:
        """Take the rows and the heap to be there, as far as the file reaches."""
        size = self.map.size
        self.rows_offset, self.heap_offset = min(rows_offset, size), min(heap_offset, size)
        self.slots = min(slots, (size - self.rows_offset) // self.record_size)
        self.heap_size = min(heap_size, size - self.heap_offset)
        strides = (self.record_size,)
        self.headers = np.ndarray(self.slots, HEADER, self.map.bytes(), self.rows_offset, strides)

    def _search(self, layout: Layout) -> bool:
        """The rows and the heap each start on a page: try pages until checksums match."""
        self.record_size, self.references = layout.size, len(layout.heap)
        size, guesses = self.map.size, 0
        for rows_offset in range(PAGE, min(size, _MAX_METADATA_BYTES), PAGE):
            self._place(rows_offset, size, size, 0)
            if not (rows := self._leading_rows()):
                continue
            end = -(-(rows_offset + rows * layout.size) // PAGE) * PAGE
            if heap_offset := self._find_heap(rows, range(end, size, PAGE) if layout.heap else []):
                self._place(
                    rows_offset, (heap_offset - rows_offset) // layout.size, heap_offset, size
                )
                return True
            if (guesses := guesses + 1) == _MAX_GUESSES:
                break
        return False

    def _leading_rows(self) -> int:
        """How many of the first slots look like records with consecutive ids."""
        headers = self.headers[:PAGE]
        likely = (headers["generation"] > 0) & (headers["stream"] < MAX_STREAMS)
        likely &= (headers["reach"] <= 32) & (headers["episodes"] > 0)
        likely &= headers["id"] - headers["id"][:1] == np.arange(len(headers))
        return int(np.argmin(np.append(likely, False)))

    def _find_heap(self, rows: int, offsets: range | list[int]) -> int:
        """The offset at which most of a few rows are intact, or 0. A blank frame fits anywhere."""
        ids, size = self.headers["id"], self.map.size
        probes = [Extent(self.number, slot, int(ids[slot]), 1) for slot in {0, rows // 2, rows - 1}]
        best = best_score = 0
        for offset in offsets or [size]:
            self.heap_offset, self.heap_size = offset, size - offset
            score = sum(bool(intact(self, probe)[0]) for probe in probes)
            if score > best_score:
                best, best_score = offset, score
            if score == len(probes):
                break
        return best

    def intact_parts(self, extent: Extent, without: int = 0) -> Iterator[Extent]:
        """The runs of intact rows `without` these flags. The extent may reach past the file."""
        rows = max(min(extent.rows, self.slots - extent.slot), 0)
        good = intact(self, extent._replace(rows=rows))
        good &= self.headers["flags"][extent.slot :][:rows] & without == 0
        edges = np.flatnonzero(np.diff(good, prepend=False, append=False)).tolist()
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            yield Extent(self.number, extent.slot + start, extent.first + start, stop - start)

    def intact_runs(self, slot: int = 0) -> Iterator[tuple[int, Extent]]:
        """The intact runs from `slot` on, with their generations, and the low bits of their ids."""
        headers = self.headers[slot:]
        generations: Array = headers["generation"]
        bases = headers["id"] - np.arange(len(headers), dtype=np.uint32)
        changes = (np.diff(bases) != 0) | (np.diff(generations) != 0)
        starts = np.flatnonzero(np.append(len(headers) > 0, changes))
        stops = np.append(starts[1:], len(headers))[: len(starts)]
        written = generations[starts] > 0
        for start, stop in zip(starts[written].tolist(), stops[written].tolist(), strict=True):
            run = Extent(self.number, slot + start, int(headers["id"][start]), stop - start)
            for part in self.intact_parts(run):
                yield int(generations[start]), part._replace(first=part.first & LOW_BITS)
