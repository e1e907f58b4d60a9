"""Which record each id names, at one moment."""

import weakref
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from diskreplay._native.checksums import check_ids
from diskreplay.common.types import MAX_IDS, MAX_STREAMS, Array
from diskreplay.errors import CorruptStoreError
from diskreplay.storage.chunk import Chunk
from diskreplay.storage.evicted import Counter
from diskreplay.storage.layout import ENDED, FIRST
from diskreplay.storage.log import Log
from diskreplay.storage.state import Extent, State, UnsyncedMetadata, clip

FIRST_ID = 0
"""The row of `ExtentTable.array`, with a column for each extent, that has their first ids."""
_FEW_ROWS, _SCAN_ROWS = 256, 1 << 18


def table_array(extents: list[Extent], chunks: list[Chunk]) -> Array:
    """What the compiled core needs to find a row, given the chunk of each extent."""
    columns = [
        (first, chunk.record_address(slot), chunk.record_size, chunk.heap_address, chunk.heap_size)
        for (_, slot, first, _), chunk in zip(extents, chunks, strict=True)
    ]
    return np.array(columns, np.int64).reshape(-1, 5).T.copy()


def intact(chunk: Chunk, extent: Extent) -> Array:
    """For each row of an extent, whether it has its id and matches its checksum."""
    ids = np.arange(extent.rows) + extent.first
    with chunk.map.reading_ahead():
        return check_ids(table_array([extent], [chunk]), chunk.references, ids)


@dataclass(frozen=True, eq=False)
class ExtentTable:
    """Extents and their maps. A thread that holds a table can read from it, whatever follows.

    The last extent is the one being filled: it reaches to the `end` that comes with the table.
    """

    state: State
    metadata: UnsyncedMetadata
    extents: list[Extent]
    chunks: dict[int, Chunk]
    array: Array
    """Another object whenever the extents or the log change."""
    log: Log | None = None
    schema_version: tuple[Any, ...] = ()
    """Changes when views must be planned again: the fields change, or episodes are dropped."""

    @classmethod
    def build(
        cls,
        state: State,
        metadata: UnsyncedMetadata,
        extents: list[Extent],
        chunks: Mapping[int, Chunk],
        log: Log | None = None,
    ) -> "ExtentTable":
        used = {extent.chunk: chunks[extent.chunk] for extent in extents}
        for number, slot, _, rows in extents:
            if slot + rows > used[number].slots:
                path = used[number].path
                raise CorruptStoreError(f"{path} has fewer rows than the state file says")
        array = table_array(extents, [used[extent.chunk] for extent in extents])
        revised, changes = state.contents.revised, state.contents.field_changes
        schema_version = (changes, revised.drops) if revised and (changes or revised.drops) else ()
        return cls(state, metadata, extents, used, array, log, schema_version)

    @property
    def has_drops(self) -> bool:
        return bool(self.schema_version and self.schema_version[1])

    def with_log(self, log: Log) -> "ExtentTable":
        table = object.__new__(
            ExtentTable
        )  # A frozen class's own `__init__` is slow for each write.
        vars(table).update(vars(self), array=self.array.view(), log=log)
        return table

    def counted(self, end: int, known: Counter | None = None) -> Counter:
        """The streams' counts over the ids below `end`. It goes on from `known`, if it can."""
        contents = self.state.contents
        if not (known and contents.first <= known.end <= end):
            known = Counter(contents.evicted.counts, contents.first)
        if known.end < end:
            known = Counter(known.counts, known.end)
            for _, run in self.headers(known.end, end):
                known.count(run)
        return known

    def evicted(self, first: int) -> Counter:
        """`counted`, for the oldest id, which only rises. The result must not be changed."""
        evicted = self.state.contents.evicted
        evicted.recent = counter = self.counted(first, evicted.recent)
        return counter

    def starts(self, first: int) -> dict[int, int]:
        """For each stream, the last id before `first` that is known to have started an episode."""
        contents, counts = self.state.contents, self.evicted(first).counts
        counts = counts[(counts["tag"] != 0) & (counts["start"] >= contents.first)]
        found = dict((contents.revised and contents.revised.starts) or ())
        return found | dict(zip(counts["stream"].tolist(), counts["start"].tolist(), strict=True))

    def row_range(self, end: int) -> "RowRange":
        contents = self.state.contents
        return RowRange(self, max(end - (contents.capacity or MAX_IDS), contents.first), end)

    def with_metadata(self, metadata: UnsyncedMetadata) -> "ExtentTable":
        return replace(self, metadata=metadata)

    def with_chunk(self, chunk: Chunk, end: int) -> "ExtentTable":
        """Go on in an empty chunk. The other columns are copied, not worked out again."""
        extents = [extent for extent in self.closed_at(end) if extent.rows]
        chunks = {extent.chunk: self.chunks[extent.chunk] for extent in extents}
        fresh = Extent(chunk.number, 0, end, 0)
        chunks[chunk.number] = chunk
        array = np.hstack([self.array[:, : len(extents)], table_array([fresh], [chunk])])
        return replace(self, extents=[*extents, fresh], chunks=chunks, array=array)

    def closed_at(self, end: int) -> list[Extent]:
        """The extents, with the last one given its true length."""
        return [*self.extents[:-1], *(e._replace(rows=end - e.first) for e in self.extents[-1:])]

    def clip(self, first: int, end: int) -> list[Extent]:
        """The extents of the ids from `first` up to `end`."""
        low, high = (bisect_right(self.extents, i, key=lambda e: e.first) for i in (first, end))
        extents = self.extents[max(low - 1, 0) : high]
        if extents and high == len(self.extents):
            extents[-1] = extents[-1]._replace(rows=end - extents[-1].first)
        return clip(extents, first, end)

    def headers(self, first: int, end: int) -> Iterator[tuple[int, Array]]:
        """The records' headers, in runs of bounded length, each with its first id."""
        for chunk, slot, start, rows in self.clip(first, end):
            run = self.chunks[chunk].headers[slot : slot + rows]
            with self.chunks[chunk].map.reading_ahead(rows > _FEW_ROWS):
                for offset in range(0, rows, _SCAN_ROWS):
                    yield start + offset, run[offset : offset + _SCAN_ROWS]

    def header(self, id: int) -> np.void:
        header: np.void = next(self.headers(id, id + 1))[1][0]
        return header

    def chunk_of(self, id: int) -> Chunk:
        return self.chunks[self.clip(id, id + 1)[0].chunk]

    def open_episodes(self, end: int, known: UnsyncedMetadata | None = None) -> dict[int, int]:
        """The last id of each stream's open episode: by the metadata, and any later rows."""
        known = known or self.metadata
        episodes = dict(known.open)
        for start, run in self.headers(known.end, end):
            if run["stream"].max() >= MAX_STREAMS:
                path = self.chunk_of(start).path
                raise CorruptStoreError(f"{path} has a row whose stream is out of range")
            follow_episodes(episodes, start, run)
        return episodes

    def reach(self, end: int) -> int:
        """More than the distance between any two linked rows, for a table that has rows."""
        return 1 << min(int(self.header(end - 1)["reach"]), 32)

    def count_episodes(self, first: int, end: int) -> int:
        """The episodes that have a row among these ids, without reading all of them."""
        if first == end:
            return 0
        oldest, newest = self.header(first), self.header(end - 1)
        started = (int(newest["episodes"]) - int(oldest["episodes"])) % (1 << 32)
        headless = sum(np.count_nonzero(h["flags"] & FIRST == 0) for h in self.cut_off(first, end))
        return started + int(oldest["flags"] & FIRST) + int(headless)

    def cut_off(self, first: int, end: int) -> Iterator[Array]:
        """The headers of the rows among these ids that are linked to a row before `first`."""
        stop = min(end, first + self.reach(end)) if first < end else end
        for start, run in self.headers(first, stop):
            yield run[run["back"] > np.arange(start - first, start - first + len(run))]


def follow_episodes(episodes: dict[int, int], start: int, headers: Array) -> None:
    """Bring each stream's last id in an open episode up to date with rows from id `start` on."""
    streams, from_end = np.unique(headers["stream"][::-1], return_index=True)
    for stream, last in zip(streams.tolist(), len(headers) - 1 - from_end, strict=True):
        episodes[stream] = start + int(last)
        if headers["flags"][last] & ENDED:
            del episodes[stream]


class RowRange(NamedTuple):
    """The store at one moment: the ids from `first` up to `end`, and the table that maps them."""

    table: ExtentTable
    first: int
    end: int

    def key(self) -> object:
        """Equal for equal ranges. Unlike the range itself, it keeps no chunk mapped."""
        return weakref.ref(self.table), self.end

    @property
    def attrs(self) -> dict[str, Any]:
        """Not a copy, so it must not be changed."""
        return self.table.metadata.attrs

    @property
    def capacity(self) -> int | None:
        return self.table.state.contents.capacity

    @property
    def has_drops(self) -> bool:
        return self.table.has_drops

    @property
    def rewind_count(self) -> int:
        """Rises when `pop` or `restore` winds the ids back, so that they may name other rows."""
        return self.table.state.rewind_count

    def headers(self, first: int, end: int) -> Iterator[tuple[int, Array]]:
        """The headers of some of these rows, in runs, each with its first id."""
        return self.table.headers(first, end)

    def open_episodes(self) -> dict[int, int]:
        """The last id of each stream's open episode."""
        return self.table.open_episodes(self.end)
