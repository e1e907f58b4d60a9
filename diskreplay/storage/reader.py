"""Opens a store, recovers the rows added since its last commit, and follows a live writer."""

import errno
import math
import os
import threading
import weakref
from pathlib import Path
from time import monotonic

import numpy as np

from diskreplay._native.checksums import acquire32
from diskreplay.common.types import MAX_IDS
from diskreplay.errors import ClosedError, CorruptStoreError, StoreLockedError, StoreMovedError
from diskreplay.storage import checkpoints, edits, mounts, system
from diskreplay.storage.chunk import Chunk, chunk_number
from diskreplay.storage.claim import distant_writer
from diskreplay.storage.entries import FILE_SHIFT
from diskreplay.storage.extents import ExtentTable, RowRange, intact
from diskreplay.storage.layout import END_OF_CALL, GENERATION, LOW_BITS, REVISED
from diskreplay.storage.log import Log, read_log
from diskreplay.storage.state import CheckpointRef, Extent, State, clip
from diskreplay.storage.statefile import (
    LIVE_CHANGES,
    LIVE_END,
    STATE_FILE,
    Document,
    map_live_words,
    no_live_words,
    read_state_file,
)

INCOMING = ".incoming"
"""Marks a folder whose first copy is not whole yet."""
_CHECK_SECONDS = 0.5


def holds_store(folder: Path) -> bool:
    """Whether a store was ever made in this folder, which must exist."""
    # In this order, since a writer may be making the store just now.
    has_chunks = any(chunk_number(name) is not None for name in os.listdir(folder))
    if os.path.lexists(folder / STATE_FILE):
        return True
    if has_chunks and not os.path.lexists(folder / INCOMING):
        raise CorruptStoreError(f"{folder / STATE_FILE} is missing")
    return False


class _OverlayWords:
    """The live words on an overlay, where a map of a lower layer's file never changes.

    A descriptor does follow the file when a writer copies it up, so one is read until then.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self.words, self.copied_up = folder, map_live_words(folder), False
        self._changes = self.words[LIVE_CHANGES:][:1].tobytes()
        self._descriptor = system.open_file(folder / STATE_FILE)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def __getitem__(self, word: int) -> int:
        looking = word == LIVE_CHANGES and not self.copied_up
        if looking and os.pread(self._descriptor, 8, 8 * word) != self._changes:
            self.words, self.copied_up = map_live_words(self._folder), True
        return self.words[word]


class Reader:
    """The rows of a store as they stand now. It takes no lock and writes nothing.

    `check_tail=False` takes uncommitted rows on trust: enough to count them beside a live writer.
    With a `checkpoint`, it has the rows as they stood then, and does not follow the writer.
    """

    current: RowRange

    def __init__(
        self,
        folder: Path,
        *,
        check_tail: bool = True,
        checkpoint: checkpoints.Reference | None = None,
    ) -> None:
        if not holds_store(folder):
            raise FileNotFoundError(errno.ENOENT, "No diskreplay store in this folder", str(folder))
        self.folder = folder
        self._check_tail = check_tail
        self._chunks: dict[int, Chunk] = {}
        self._documents: dict[int, Document] = {}
        self._checked = (-1, 0)  # A generation, and the end of its rows that were checked.
        self._uuid: str | None = None
        self.closed = False
        self.checkpoint: CheckpointRef | None = None
        self._lock = threading.RLock()
        self._live: _OverlayWords | memoryview[int]
        if checkpoint is not None:
            self.stop_following()
            self._load_checkpoint(checkpoint)
            return
        on_overlay = mounts.type_of(folder) == mounts.OVERLAY
        # An overlay may give the file another number when a writer copies it up.
        self._state_file = None if on_overlay else os.stat(folder / STATE_FILE)
        self._live = self._hints = _OverlayWords(folder) if on_overlay else map_live_words(folder)
        self._folder_time = 0
        self._check_folder()
        self.load()

    def latest(self) -> RowRange:
        """The table and the ids that it holds, after catching up with the writer."""
        live = self._live
        if (
            live[LIVE_END] != self._seen_end
            or live[LIVE_CHANGES] != self._seen_changes
            or monotonic() > self._check_at
        ):
            self._follow()
        return self.current

    def stop_following(self) -> None:
        """For the writer's own reader, whose `current` the writer sets at each change."""
        self._live = no_live_words()
        self._seen_end = self._seen_changes = 0
        self._check_at = math.inf

    def after_fork(self) -> None:
        """Let go of the files until the child reads: it may never, and they may be deleted.

        In a child, a lock that another thread held would never be released.
        """
        self._lock = threading.RLock()
        table, first, end = self.current
        if self.checkpoint and table.log:
            self.current = RowRange(table.with_log(table.log.alone(first)), first, end)
        elif not (self.checkpoint or self.closed):
            self._live, self._check_at = self._hints, 0
            self._unmap()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.stop_following()
            self._hints = self._live
            self._unmap()

    def _unmap(self) -> None:
        table = self.current.table
        self.current = RowRange(ExtentTable.build(table.state, table.metadata, [], {}), 0, 0)
        self._chunks, self._documents, self._seen_changes = {}, {}, -1

    def _follow(self) -> None:
        with self._lock:
            if self.closed:
                raise ClosedError(f"{self.folder} is closed")
            if monotonic() > self._check_at:
                self._check_folder()
            if isinstance(self._live, _OverlayWords) and self._live.copied_up:
                self._live = self._hints = self._live.words
            end, changes = self._live[LIVE_END], self._live[LIVE_CHANGES]
            if (end, changes) == (self._seen_end, self._seen_changes):
                return
            if changes == self._seen_changes and self._ends_a_call(end):
                self.current = self.current.table.row_range(end)
                self._checked = (self._checked[0], end)
                self._seen_end = end
            else:
                self.load()

    def _check_folder(self) -> None:
        """Check the folder for what the live words cannot show: another store, a distant writer."""
        try:
            changed, file = self.folder.stat().st_mtime_ns, os.stat(self.folder / STATE_FILE)
        except (FileNotFoundError, NotADirectoryError):
            raise self._moved() from None
        if not os.path.samestat(file, self._state_file or file):
            raise self._moved()
        if changed != self._folder_time:
            # A distant writer matters only to those who read rows without verifying them.
            trusts = self._check_tail and not system.is_copying()
            host = distant_writer(self.folder) if trusts else None
            if host is not None and read_state_file(self.folder).state.writer:
                raise StoreLockedError(
                    f"{self.folder} is being written on {host}, through another mount, where "
                    "memory maps may be stale; read it on the writer's mount, at a checkpoint, or "
                    "as a copy made with push"
                )
            self._folder_time, self._seen_changes = changed, -1
        self._check_at = monotonic() + _CHECK_SECONDS

    def _moved(self) -> StoreMovedError:
        message = "The store was moved, deleted or replaced while it was open; open it again"
        return StoreMovedError(errno.ESTALE, message, str(self.folder))

    def _load_checkpoint(self, wanted: checkpoints.Reference) -> None:
        while True:
            state = read_state_file(self.folder).state
            self.checkpoint = checkpoints.find(state, wanted)
            try:
                contents = checkpoints.read(self.folder, state, self.checkpoint)[0]
                chunks = self.open_chunks(state, contents.extents)
                log = contents.revised and checkpoints.read_revisions(self.folder, state, contents)
                break
            except CorruptStoreError:
                # The writer may have deleted or replaced it since the state was read.
                if self.checkpoint in read_state_file(self.folder).state.checkpoints:
                    raise
        state = edits.rewind(state, contents)
        table = ExtentTable.build(state, contents.metadata, contents.extents, chunks, log)
        self.current = table.row_range(contents.end)

    def _ends_a_call(self, end: int) -> bool:
        """Whether the hint `end` is confirmed by a row that ends a call, in the last chunk."""
        table, _, known = self.current
        if not table.extents or end < known:
            return False
        chunk, slot, first, _ = table.extents[-1]
        headers, slot = table.chunks[chunk].headers, slot + end - 1 - first
        if not 0 <= slot < len(headers):
            return False
        if self._generation(table.chunks[chunk], slot) != self._checked[0]:
            return False
        _, _, id, _, _, _, flags, _ = headers[slot].item()
        return bool(flags & END_OF_CALL and id == (end - 1) & LOW_BITS)

    def _generation(self, chunk: Chunk, slot: int) -> int:
        """The word that publishes a row. After this, that row and all before it read whole."""
        return acquire32(chunk.record_address(slot) + GENERATION)

    def load(self) -> None:
        """Read the last commit, and the whole calls that follow it."""
        self._chunks = dict(self.current.table.chunks) if self._uuid else {}
        before = self.current.table.state if self._uuid else None
        while True:
            seen = self._live[LIVE_END], self._live[LIVE_CHANGES]
            state, metadata, sequence, _ = read_state_file(self.folder, self._documents)
            if state.uuid != (self._uuid or state.uuid):
                raise self._moved()
            if before and before.generation != state.generation:
                # On an overlay, a new writer or a push goes on in a copy of the last chunk.
                self._chunks = {n: c for n, c in self._chunks.items() if n < before.cursor.chunk}
            before = state
            try:
                extents, log = self._revised(state, self._extents(state))
            except FileNotFoundError as error:
                # The writer may have evicted the chunk since the state was read.
                if read_state_file(self.folder, self._documents).state == state:
                    raise CorruptStoreError(f"{error.filename} is missing") from None
                continue
            if seen[1] == self._live[LIVE_CHANGES] or self._was_settled(state, extents, log):
                break
        end = extents[-1].first + extents[-1].rows if extents else state.contents.end
        newest = next((each for each in metadata if each.end <= end), state.contents.metadata)
        self.current = ExtentTable.build(state, newest, extents, self._chunks, log).row_range(end)
        self._uuid, self._checked, self._chunks = state.uuid, (state.generation, end), {}
        self._seen_end, self._seen_changes = seen[0], max(seen[1], -1)  # No word is ever -1.
        self.sequence = sequence
        """That of the newest commit or metadata, as of the last `load`."""

    def _revised(self, state: State, extents: list[Extent]) -> tuple[list[Extent], Log | None]:
        """The log, and the extents without any call whose entries a loss of power took."""
        committed, known = state.contents.end, self._checked[0] == state.generation
        end = extents[-1].first + extents[-1].rows if extents else committed
        before, files = self.current.table.log if self._uuid else None, {}
        if before:  # As with chunks, the one that was being filled may have been replaced.
            filling = self.current.table.state.log >> FILE_SHIFT
            files = {n: file for n, file in before.files.items() if known or n < filling}
        before = before if known else None
        if log := read_log(self.folder, state, end, before, files, check=self._check_tail):
            for number, slot, first, rows in clip(extents, max(committed, log.reached), end):
                flags = self._chunks[number].headers["flags"][slot : slot + rows]
                if len(lost := np.flatnonzero(flags & REVISED)):
                    return self._extents(state, first + int(lost[0])), log
        return extents, log

    def _was_settled(self, state: State, extents: list[Extent], log: Log | None) -> bool:
        """Whether the tail just read can be trusted, though the writer has committed meanwhile.

        So many chunks may have been evicted that the tail looked too short. A new generation
        may have written over the rows of a call that failed, and a commit deleted a log file.
        """
        now = read_state_file(self.folder, self._documents).state
        last = extents[-1] if extents else None
        has_tail = last and last.first + last.rows > state.contents.end
        if has_tail and now.generation != state.generation:
            return False
        if log and now.log >> FILE_SHIFT > log.cursor >> FILE_SHIFT:
            return False
        if log and any(span.start >> FILE_SHIFT not in log.files for span in log.spans):
            return False
        return now.cursor.chunk <= (last.chunk if last else 0) + 1

    def open_chunks(self, state: State, extents: list[Extent]) -> dict[int, Chunk]:
        """Map and check the chunks of any extents, such as a checkpoint's."""
        chunks: dict[int, Chunk] = {}
        try:
            for extent in extents:
                self._chunk(state, extent.chunk, chunks)
        except FileNotFoundError as error:
            raise CorruptStoreError(f"{error.filename} is missing") from None
        return chunks

    def _chunk(self, state: State, number: int, known: dict[int, Chunk]) -> Chunk:
        if number not in known:
            chunk = Chunk(self.folder, number)
            if chunk.uuid != state.uuid:
                raise CorruptStoreError(f"{chunk.path} belongs to another store")
            if [chunk.record_size, chunk.references] != state.schema.get("record"):
                raise CorruptStoreError(f"{chunk.path} does not fit the store's schema")
            known[number] = chunk
        return known[number]

    def _extents(self, state: State, limit: int = MAX_IDS) -> list[Extent]:
        """The committed extents and the tail. The last ends where the next row goes."""
        extents = list(state.contents.extents)
        for extent in extents:
            self._chunk(state, extent.chunk, self._chunks)
        for extent in self._tail(state, limit):
            last = extents[-1] if extents else None
            if last and (last.chunk, last.slot + last.rows) == (extent.chunk, extent.slot):
                extents[-1] = last._replace(rows=last.rows + extent.rows)
            else:
                extents.append(extent)
        return extents

    def _tail(self, state: State, limit: int) -> list[Extent]:
        """The extents of the whole calls past the cursor, or else an empty one at the cursor."""
        number, slot, _ = state.cursor
        start = id = published = state.contents.end
        tail: list[Extent] = []
        empty = [Extent(number, slot, start, 0)] if number else []
        chunk = self._chunk(state, number, self._chunks) if number else None
        while True:
            if chunk is not None:
                rows = self._count_rows(chunk, slot, id, state.generation)
                ends = np.flatnonzero(chunk.headers["flags"][slot : slot + rows] & END_OF_CALL)
                published = id + int(ends[-1]) + 1 if len(ends) else published
                tail.append(Extent(number, slot, id, rows))
                id += rows
                if not rows and number > state.cursor.chunk:
                    break
            number, slot = number + 1, 0
            # No commit has synced this chunk, so a loss of power may have left it torn.
            try:
                chunk = self._chunk(state, number, self._chunks)
            except (FileNotFoundError, CorruptStoreError):
                break
            if not chunk.metadata_is_intact():
                break
        tail = clip(tail, start, min(published, limit)) or empty
        # A chunk with no published row may be made again, so its map must not be kept.
        for unpublished in range(tail[-1].chunk + 1 if tail else 1, number + 1):
            self._chunks.pop(unpublished, None)
        return tail

    def _count_rows(self, chunk: Chunk, slot: int, id: int, generation: int) -> int:
        """How many whole rows of this generation, with ids from `id`, start at `slot`."""
        rows, step = 0, 1
        # In growing steps, so as not to fault in the unwritten rest of the chunk.
        while len(run := chunk.headers[slot + rows : slot + rows + step]):
            ids = np.arange(id + rows, id + rows + len(run)) & LOW_BITS
            strangers = np.flatnonzero((run["generation"] != generation) | (run["id"] != ids))
            rows += int(strangers[0]) if len(strangers) else len(run)
            if len(strangers):
                break
            step = min(8 * step, 1 << 16)
        known = max(self._checked[1] - id, 0) if self._checked[0] == generation else 0
        if known >= rows or not self._check_tail:
            return rows
        self._generation(chunk, slot + rows - 1)  # Or a whole row might yet look torn.
        unchecked = Extent(chunk.number, slot + known, id + known, rows - known)
        torn = np.flatnonzero(~intact(chunk, unchecked))
        return known + int(torn[0]) if len(torn) else rows
