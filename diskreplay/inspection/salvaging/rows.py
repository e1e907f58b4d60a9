"""`salvage`: finds the intact records of a damaged store, and copies them byte for byte."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.progress import progress_bar
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.common.urls import local_path
from diskreplay.errors import CorruptStoreError, DatasetError, StoreLockedError
from diskreplay.fields.schema import Schema
from diskreplay.inspection.salvaging import revisions
from diskreplay.inspection.salvaging.chunks import DamagedChunk
from diskreplay.inspection.salvaging.links import Links
from diskreplay.storage import checkpoints, checksummed_json, edits
from diskreplay.storage.chunk import Chunk, chunk_number, chunk_path
from diskreplay.storage.entries import PRIORITIES, log_number
from diskreplay.storage.layout import LOW_BITS, REVISED, Layout, Staging
from diskreplay.storage.lock import has_writer
from diskreplay.storage.log import Log
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import Extent, State, UnsyncedMetadata, clip
from diskreplay.storage.statefile import STATE_FILE, read_state_file
from diskreplay.storage.writer import Writer
from diskreplay.store.atomic import staged
from diskreplay.store.snapshot import Snapshot

_PIECE_BYTES = 16 << 20
_Later = tuple[list[int], Sequence[UnsyncedMetadata]]
"""Where to look for what came after a state: the numbers of the chunks, and the metadata."""


@dataclass
class _IntactRows:
    """The `intact` extents, by id, of a store that should hold the ids from `first` to `end`."""

    folder: Path
    uuid: str
    schema: Schema
    first: int = 0
    end: int = 0
    capacity: int | None = None
    metadata: UnsyncedMetadata | None = None
    state: State | None = None
    log: Log | None = None
    log_faults: list[str] = field(default_factory=list)
    evicted: list[Extent] = field(default_factory=list)
    """Intact rows that the last commit has, and later rows pushed out."""
    intact: list[Extent] = field(default_factory=list)
    cuts: set[int] = field(default_factory=set)
    """Ids at which every episode stops, since the rows before may be of another history."""
    remarks: list[str] = field(default_factory=list)
    chunks: dict[int, DamagedChunk | None] = field(default_factory=dict)

    def chunk(self, number: int) -> DamagedChunk | None:
        """The chunk, if anything is left of it. What is wrong with it goes into `remarks`."""
        if number not in self.chunks:
            self.chunks[number] = None
            try:
                self.chunks[number] = chunk = self._open(number)
                fault = chunk.fault
            except FileNotFoundError:
                fault = f"{chunk_path(self.folder, number)} is missing"
            except CorruptStoreError as error:
                fault = str(error)
            self.remarks += [fault] if fault else []
        return self.chunks[number]

    def _open(self, number: int) -> DamagedChunk:
        layout = self.schema.layout
        chunk = DamagedChunk(self.folder, number, layout)
        fits = (chunk.record_size, chunk.references) == (layout.size, len(layout.heap))
        if not fits or (chunk.has_header and chunk.uuid != self.uuid):
            raise CorruptStoreError(f"{chunk.path} belongs to another store")
        return chunk

    def intact_runs(self, numbers: list[int], first_slot: int = 0) -> list[tuple[int, Extent]]:
        """The intact runs of these chunks with their generations, going by the records alone."""
        found, first = [], self.end
        for number in numbers:
            if chunk := self.chunk(number):
                for generation, run in chunk.intact_runs(first_slot if number == numbers[0] else 0):
                    first = _nearest(run.first, first)
                    found.append((generation, run._replace(first=first)))
        return found

    def new_ids(self, ids: Array) -> Array:
        """The ids that these rows get in the new store, or -1. Some row must be intact."""
        firsts, counts = np.array([(run.first, run.rows) for run in self.intact]).T
        at, shifts = firsts.searchsorted(ids, "right") - 1, np.cumsum(counts) - counts - firsts
        return np.where((at >= 0) & (ids < (firsts + counts)[at]), ids + shifts[at], -1)

    def old_ids(self, ids: Array) -> Array:
        """The reverse of `new_ids`."""
        firsts, counts = np.array([(run.first, run.rows) for run in self.intact]).T
        stops = np.cumsum(counts)
        return np.asarray(ids + (firsts + counts - stops)[stops.searchsorted(ids, "right")])

    def lost(self) -> list[tuple[int, int]]:
        """The runs of ids that are not intact, both ends included."""
        starts = [self.first, *(run.first + run.rows for run in self.intact)]
        stops = [*(run.first for run in self.intact), self.end]
        return [(a, b - 1) for a, b in zip(starts, stops, strict=True) if a < b]


def _nearest(low_bits: int, near: int) -> int:
    """Of the counts that end in these bits, the one nearest to `near`."""
    count = near + ((low_bits - near + (1 << 31)) & LOW_BITS) - (1 << 31)
    return count if count >= 0 else low_bits


def _find_intact(folder: Path, checkpoint: checkpoints.Reference | None) -> _IntactRows:
    if checkpoint is not None:
        state = read_state_file(folder).state
        contents = checkpoints.read(folder, state, checkpoints.find(state, checkpoint))[0]
        return _from_state(folder, replace(state, contents=contents, writing=False))
    numbers = sorted(n for n in map(chunk_number, os.listdir(folder)) if n is not None)
    try:
        saved = read_state_file(folder)
    except FileNotFoundError:
        if not numbers:
            Reader(folder)  # Raises, and says that there is no store.
        return _from_chunks(folder, numbers, f"{folder / STATE_FILE} is missing")
    except CorruptStoreError as error:
        return _from_chunks(folder, numbers, str(error))
    return _from_state(folder, saved.state, (numbers, saved.metadata))


def _from_state(folder: Path, state: State, later: _Later | None = None) -> _IntactRows:
    contents, (numbers, metadata) = state.contents, later or ([], [])
    schema = Schema.parse(state.schema, folder / STATE_FILE)
    found = _IntactRows(folder, state.uuid, schema, contents.first, contents.end, contents.capacity)
    for extent in contents.extents:
        if chunk := found.chunk(extent.chunk):
            found.intact += chunk.intact_parts(extent)
    start, slot, _ = state.cursor
    tail = [start] * bool(start and later) + [number for number in numbers if number > start]
    for generation, run in found.intact_runs(tail, slot):
        if generation == state.generation and run.first >= found.end:
            found.intact.append(run)
            found.end = run.first + run.rows
    found.first = max(found.first, found.end - (found.capacity or MAX_IDS))
    if contents.revised:
        found.log = revisions.intact_log(folder, state, later and found.end, found.log_faults)
        # Rows whose values for added fields never reached the log would get the fill.
        reached = max(contents.end, found.log.reached)
        found.intact = clip(found.intact, 0, reached) + [
            part
            for run in clip(found.intact, reached, found.end)
            if (chunk := found.chunks[run.chunk])
            for part in chunk.intact_parts(run, without=REVISED)
        ]
    found.state, found.evicted = state, clip(found.intact, 0, found.first)
    found.intact = clip(found.intact, found.first, found.end)
    found.metadata = next((each for each in metadata if each.end <= found.end), contents.metadata)
    spans = contents.revised.spans if contents.revised else ()
    if state.checkpoints or contents.priorities or any(span.holds & PRIORITIES for span in spans):
        found.remarks.append("checkpoints and priorities are not copied")
    return found


def _from_chunks(folder: Path, numbers: list[int], why: str) -> _IntactRows:
    found = _IntactRows(folder, *_identify(folder, numbers, why))
    found.remarks += [
        f"{why}, and with it the capacity, attrs, checkpoints and priorities",
        "rows that had been evicted or removed may be back, rows after the last one found would "
        "not be missed, and episodes are interrupted wherever the store was reopened",
        "fields have their first names, and any that was removed is back: remove it again, since "
        "later rows have no value for it",
    ]
    if any(log_number(name) for name in os.listdir(folder)):
        found.remarks.append("revisions are lost too: rows are as they were added, none dropped")
    runs, newest, dropped = found.intact_runs(numbers), 0, 0
    # Generations rise, but may have wrapped round.
    for generation, run in sorted((_nearest(own, runs[0][0]), run) for own, run in runs):
        if generation != newest:
            found.cuts.add(run.first)
        if run.first < found.end:
            dropped += sum(old.rows for old in clip(found.intact, run.first, found.end))
            found.intact = clip(found.intact, 0, run.first)
        found.intact.append(run)
        newest, found.end = generation, run.first + run.rows
    if dropped:
        found.remarks.append(f"rows that pop or restore had taken back are left out: {dropped:,}")
    found.first = found.intact[0].first if found.intact else 0
    return found


def _identify(folder: Path, numbers: list[int], why: str) -> tuple[str, Schema]:
    """The identity and the schema that most of the chunks bear."""
    votes: Counter[tuple[str, bytes]] = Counter()
    for number in numbers:
        try:
            chunk = DamagedChunk(folder, number, None)
        except CorruptStoreError:
            continue
        if chunk.metadata_is_intact():
            votes[chunk.uuid, chunk.schema_text()] += 1
    if not votes:
        raise CorruptStoreError(f"{why}, and no chunk has a whole copy of the schema")
    (uuid, text), _ = votes.most_common(1)[0]
    with checksummed_json.parsing(folder):
        return uuid, Schema.parse(json.loads(text), folder)


def salvage(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    checkpoint: str | Mapping[str, Any] | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Copy every intact row of a damaged store into a new one. The source is left as it is.

    Rows keep their order and streams, and get ids from 0. An episode that lost rows becomes
    several, which are not complete: none is joined across a gap. Intact revisions are carried
    over. The new store appears whole or not at all.

    Args:
        source: The damaged store's folder.
        path: Where the new store goes.
        checkpoint: Copy the rows of this checkpoint, by name or `state_dict`, not the present ones.
        progress: Whether to draw a bar, if stderr is a terminal.

    Returns:
        `rows`, how many were copied; `lost`, the source's ids that were not, as `[first, last]`
        runs; `lost_rows`, their count; and `notes`, on damaged files and on what was assumed.

    Raises:
        CorruptStoreError: Not even the schema is left.
        StoreLockedError: The source has a live writer.
        FileExistsError: `path` exists.
        DatasetError: `path` is inside `source`.
    """
    folder, target = local_path(source), local_path(path)
    if has_writer(folder):
        raise StoreLockedError(f"{folder} is open for writing; stop that writer first")
    if target.resolve().parent.is_relative_to(folder.resolve()):
        raise DatasetError(f"{target} is inside the damaged store; choose a path outside it")
    with staged(target) as draft:
        found = _find_intact(folder, checkpoint)
        with ReplayBuffer(draft, found.capacity, mode="x", output="numpy") as buffer:
            _copy(found, buffer.store.writing(), progress)
            _copy_revisions(found, buffer)
    lost = found.lost()
    return {
        "rows": sum(run.rows for run in found.intact),
        "lost": [list(run) for run in lost],
        "lost_rows": sum(last + 1 - first for first, last in lost),
        "notes": found.remarks,
    }


def _copy(found: _IntactRows, writer: Writer, progress: bool) -> None:
    layout, links, end = found.schema.layout, Links(), found.first
    writer.edit(lambda state: replace(state, schema=found.schema.plain()))
    with progress_bar("Salvaging", sum(run.rows for run in found.intact), progress) as advance:
        for run in found.intact:
            if run.first != end or run.first in found.cuts:
                links.skip(run.first, sever=run.first in found.cuts)
            chunk, end = found.chunks[run.chunk], run.first + run.rows
            assert chunk is not None
            step = 1 + _PIECE_BYTES * chunk.slots // chunk.map.size
            for start in range(run.first, end, step):
                (piece,) = clip([run], start, start + step)
                staging = _stage(chunk, piece, layout)
                links.set_flags(staging.header, piece.first)
                with writer.lock, chunk.map.reading_ahead():
                    writer.append(staging, int(staging.header["stream"].max()))
                advance(piece.rows)
    if end != found.end or not found.state:
        links.skip(found.end)
    _copy_endings(found, links, writer)


def _copy_endings(found: _IntactRows, links: Links, writer: Writer) -> None:
    """Copy the endings that no row shows: those set by `end_episode`, and interruptions."""
    metadata = found.metadata or UnsyncedMetadata(0)
    writer.write_metadata(ended=links.ended(metadata), attrs=metadata.attrs)
    writer.edit(lambda state: edits.interrupt(state, links.doubtful(), close=True))
    if (source := found.state) and found.intact:
        ids = found.new_ids(np.array(source.contents.interrupted, np.int64))

        def marked(state: State) -> State:
            killed = tuple(sorted({*state.contents.interrupted, *ids[ids >= 0].tolist()}))
            state = replace(state, contents=replace(state.contents, interrupted=killed))
            return edits.interrupt(state, close=False) if source.writing else state

        writer.edit(marked)


def _copy_revisions(found: _IntactRows, buffer: ReplayBuffer) -> None:
    if not ((state := found.state) and found.intact):
        return
    runs = [
        (run.first, chunk.headers[run.slot : run.slot + run.rows])
        for run in (*found.evicted, *found.intact)
        if (chunk := found.chunks[run.chunk])
    ]
    ids = Snapshot(buffer.store).episode_table(returns=False)["id"]
    heads = revisions.find_heads(state, runs, found.old_ids(ids))
    labels = {}
    if found.log:
        labels = revisions.copy_fields(state, found.log, found.new_ids, buffer, found.log_faults)
    if found.log_faults:
        found.remarks += [*found.log_faults, "where a revision is lost, what it replaced is back"]
    first = state.contents.first
    found.remarks += revisions.copy_labels(labels, heads, found.new_ids, first, buffer)


def _stage(chunk: Chunk, piece: Extent, layout: Layout) -> Staging:
    staging = Staging(layout, piece.rows)
    offset = chunk.rows_offset + piece.slot * layout.size
    records: Array = np.ndarray(piece.rows, layout.dtype, chunk.map.bytes(), offset)
    for name in layout.inline:
        staging.put_inline(name, records[name])
    for name in layout.heap:
        offsets, lengths = records[name].astype(np.int64).T
        staging.put_spans(name, chunk.heap_address + offsets, lengths, chunk)
    return staging
