"""Finds the intact rows of a damaged store, with its state file or without."""

import json
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from diskreplay.errors import CorruptStoreError
from diskreplay.fields.schema import Schema
from diskreplay.inspection.damaged import DamagedChunk
from diskreplay.inspection.locating import require_store
from diskreplay.storage import sealed
from diskreplay.storage.chunk import chunk_number, chunk_path
from diskreplay.storage.layout import LOW_BITS, MAX_IDS
from diskreplay.storage.state import Extent, Notes, clip
from diskreplay.storage.statefile import STATE_FILE, Saved, read_state_file


@dataclass
class Survey:
    """The `intact` extents, by id, of a store that should hold the ids from `first` to `end`."""

    folder: Path
    uuid: str
    schema: Schema
    first: int = 0
    end: int = 0
    capacity: int | None = None
    notes: Notes | None = None
    intact: list[Extent] = field(default_factory=list)
    seams: set[int] = field(default_factory=set)
    """Ids at which every episode is cut, since the rows before may be of another history."""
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

    def survivors(self, numbers: list[int], first_slot: int = 0) -> list[tuple[int, Extent]]:
        """The intact runs of these chunks with their generations, going by the records alone."""
        found, near = [], self.end
        for number in numbers:
            if chunk := self.chunk(number):
                for generation, run in chunk.survivors(first_slot if number == numbers[0] else 0):
                    # Of the ids with these low bits, the one nearest to the run before.
                    gap = ((run.first - near + (1 << 31)) & LOW_BITS) - (1 << 31)
                    near = near + gap if near + gap >= 0 else run.first
                    found.append((generation, run._replace(first=near)))
        return found

    def lost(self) -> list[tuple[int, int]]:
        """The runs of ids that are not intact, both ends included."""
        starts = [self.first, *(run.first + run.rows for run in self.intact)]
        stops = [*(run.first for run in self.intact), self.end]
        return [(a, b - 1) for a, b in zip(starts, stops, strict=True) if a < b]


def survey(folder: Path) -> Survey:
    numbers = sorted(n for n in map(chunk_number, os.listdir(folder)) if n is not None)
    try:
        saved = read_state_file(folder)
    except FileNotFoundError:
        if not numbers:
            require_store(folder)
        return _from_chunks(folder, numbers, f"{folder / STATE_FILE} is missing")
    except CorruptStoreError as error:
        return _from_chunks(folder, numbers, str(error))
    return _from_state(folder, numbers, saved)


def _from_state(folder: Path, numbers: list[int], saved: Saved) -> Survey:
    state, contents = saved.state, saved.state.contents
    schema = Schema.parse(state.schema, folder / STATE_FILE)
    found = Survey(folder, state.uuid, schema, contents.first, contents.end, contents.capacity)
    for extent in contents.extents:
        if chunk := found.chunk(extent.chunk):
            found.intact += chunk.intact_parts(extent)
    start, slot, _ = state.cursor
    tail = [start] * bool(start) + [number for number in numbers if number > start]
    for generation, run in found.survivors(tail, slot):
        if generation == state.generation and run.first >= found.end:
            found.intact.append(run)
            found.end = run.first + run.rows
    found.first = max(found.first, found.end - (found.capacity or MAX_IDS))
    found.intact = clip(found.intact, found.first, found.end)
    found.notes = next((note for note in saved.notes if note.end <= found.end), contents.notes)
    if state.checkpoints or contents.priorities:
        found.remarks.append("checkpoints and priorities are not copied")
    return found


def _from_chunks(folder: Path, numbers: list[int], why: str) -> Survey:
    found = Survey(folder, *_identify(folder, numbers, why))
    found.remarks += [
        f"{why}, and with it the capacity, attrs, checkpoints and priorities",
        "rows that had been evicted or removed may be back, rows after the last one found would "
        "not be missed, and episodes are cut wherever the store was reopened",
    ]
    newest, dropped = 0, 0
    for generation, run in sorted(found.survivors(numbers)):
        if generation != newest:
            found.seams.add(run.first)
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
    with sealed.parsing(folder):
        return uuid, Schema.parse(json.loads(text), folder)
