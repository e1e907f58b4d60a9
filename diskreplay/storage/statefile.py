"""The state file: a page of live hints, two slots for commits and two for notes.

The slots take turns page by page, so each can grow without moving the others. They are
rewritten in place, which needs no free space and no folder sync.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from diskreplay.errors import CorruptStoreError, SchemaError
from diskreplay.storage import sealed, system
from diskreplay.storage.lock import WriterLock
from diskreplay.storage.state import Notes, State
from diskreplay.storage.system import PAGE

STATE_FILE = "state"
LIVE_END, LIVE_CHANGES = 0, 1
_SLOTS, _COMMITS, _NOTES = 4, (0, 1), (2, 3)
MAX_STATE_BYTES = 64 << 20


class Saved(NamedTuple):
    """The newest commit, and the notes written since, newest first."""

    state: State
    notes: list[Notes]
    sequence: int
    """That of the newest document of all."""
    commit_slot: int


def _pages(slot: int, data: bytes) -> Iterator[tuple[int, bytes]]:
    for start in range(0, len(data), PAGE):
        yield PAGE * (1 + slot) + start * _SLOTS, data[start : start + PAGE]


def _file_size(slot_bytes: int) -> int:
    return PAGE * (1 + _SLOTS * -(-slot_bytes // PAGE))


def _read_slot(descriptor: int, slot: int, path: Path) -> tuple[int, dict[str, Any] | None]:
    offset = PAGE * (1 + slot)
    pages = [os.pread(descriptor, PAGE, offset)]
    sequence, size = sealed.peek(pages[0])
    starts = range(PAGE, min(size, MAX_STATE_BYTES, os.fstat(descriptor).st_size // _SLOTS), PAGE)
    pages += [os.pread(descriptor, PAGE, offset + start * _SLOTS) for start in starts]
    return sequence, sealed.unseal(b"".join(pages), path)


def create_state_file(folder: Path, state: State) -> None:
    data = sealed.seal(state.plain(), 1)
    pieces = [page for slot in _COMMITS for page in _pages(slot, data)]
    system.create_file(folder / STATE_FILE, _file_size(len(data) + PAGE), pieces)


def map_live_words(folder: Path, *, writable: bool = False) -> "memoryview[int]":
    """Two counters that tell readers when to look again. They are hints, never the authority."""
    path = folder / STATE_FILE
    with system.opened(path, os.O_RDWR if writable else os.O_RDONLY) as descriptor:
        size = os.fstat(descriptor).st_size
        if size < _file_size(1) or size % PAGE:
            raise CorruptStoreError(f"{path} is cut short: {size} bytes")
        if writable:
            system.reserve(descriptor, size)  # A copy of a store may have holes.
        return system.Map(descriptor, PAGE, writable=writable).bytes().data.cast("q")


def no_live_words() -> "memoryview[int]":
    return memoryview(bytearray(16)).cast("q")


def read_state_file(folder: Path) -> Saved:
    path = folder / STATE_FILE
    # Beside a busy writer, both copies can be caught half written, one after the other.
    for attempt in range(20):
        with system.opened(path) as descriptor:
            slots = [_read_slot(descriptor, slot, path) for slot in range(_SLOTS)]
        found = [(sequence, slot, data) for slot, (sequence, data) in enumerate(slots) if data]
        found.sort(key=lambda entry: entry[:2], reverse=True)
        for sequence, slot, data in found:
            if slot in _COMMITS:
                with sealed.parsing(path):
                    state = State.parse(data)
                    notes = [
                        Notes.parse(note)
                        for later, place, note in found
                        if place in _NOTES
                        and later > sequence
                        and note["generation"] == state.generation
                    ]
                    return Saved(state, notes, sealed.whole(found[0][0]), slot)
        time.sleep(attempt / 4000)
    raise CorruptStoreError(f"{path} is damaged: neither copy of the last commit is whole")


class StateWriter:
    """Writes commits and notes so that a whole one is left whenever the writing stops."""

    def __init__(
        self, folder_lock: WriterLock, sync: Callable[[Callable[[Path], None], Path], None]
    ) -> None:
        self._folder_lock, self._sync = folder_lock, sync
        # A writer that was killed may have left its last commit in the cache alone.
        sync(system.sync_file, self._path())
        saved = read_state_file(folder_lock.folder())
        self.sequence = saved.sequence
        self._durable_slot = saved.commit_slot
        self._note_slot = _NOTES[0]
        self._growing = threading.Lock()

    def prepare(self, document: dict[str, Any], sequence: int) -> bytes:
        """Seal a document and make room for it. A failure here has changed nothing."""
        data = sealed.seal(document, sequence)
        if len(data) > MAX_STATE_BYTES:
            raise SchemaError(f"the store's state would pass {MAX_STATE_BYTES} bytes")
        with self._growing, system.opened(self._path(), os.O_RDWR) as descriptor:
            if (size := os.fstat(descriptor).st_size) < _file_size(len(data)):
                try:
                    system.reserve(descriptor, _file_size(2 * len(data)))
                except OSError:
                    os.ftruncate(descriptor, size)  # Part of a page would look like damage.
                    raise
        return data

    def commit(self, data: bytes) -> None:
        self._write(1 - self._durable_slot, data)
        self._sync(system.sync_file, self._path())
        self._durable_slot = 1 - self._durable_slot
        # A second copy, so that damage to one does not bring back an older state unnoticed.
        # It is not synced, so the next commit is the first to overwrite it.
        self._write(1 - self._durable_slot, data)

    def note(self, notes: Notes, generation: int) -> None:
        self.sequence += 1
        data = self.prepare(vars(notes) | {"generation": generation}, self.sequence)
        self._write(self._note_slot, data)
        self._note_slot = sum(_NOTES) - self._note_slot

    def _path(self) -> Path:
        return self._folder_lock.folder() / STATE_FILE

    def _write(self, slot: int, data: bytes) -> None:
        with system.opened(self._path(), os.O_RDWR) as descriptor:
            for offset, page in _pages(slot, data):
                system.write(descriptor, page, offset)
