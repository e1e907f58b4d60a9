"""The state file: a page of live hints, two slots for commits and two for unsynced metadata.

The slots take turns page by page, so each can grow without moving the others. They are
rewritten in place, which needs no free space and no folder sync.
"""

import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from diskreplay.errors import CorruptStoreError, SchemaError
from diskreplay.storage import checksummed_json, system
from diskreplay.storage.lock import WriterLock
from diskreplay.storage.state import OpenList, State, UnsyncedMetadata
from diskreplay.storage.system import PAGE

STATE_FILE = "state"
LIVE_END, LIVE_CHANGES = 0, 1
"""The second is negative while a slot is written, so that a kill just then hides no change."""
_SLOTS, _COMMITS, _METADATA = 4, (0, 1), (2, 3)
MAX_STATE_BYTES = 256 << 20  # Each of the 2**20 streams may take 128 bytes of it.
_SPARE_BYTES = 2048  # Each opening adds to the history, and must work on a full disk.
_OPEN_LEADS = re.compile(rb'\{"format":1,"features":\[[^]]*\],("contents":\{"notes":\{)?"open":')


class Saved(NamedTuple):
    """The newest commit, and the metadata written since, newest first."""

    state: State
    metadata: list[UnsyncedMetadata]
    sequence: int
    """That of the newest document of all."""
    commit_slot: int


@dataclass
class Document:
    """What a whole slot holds. It is parsed once, if it is needed at all."""

    prefix: bytes
    sequence: int
    data: dict[str, Any]
    _state: State | None = None
    _notes: UnsyncedMetadata | None = None

    def state(self) -> State:
        self._state = self._state or State.parse(self.data)
        return self._state

    def metadata(self) -> UnsyncedMetadata:
        self._notes = self._notes or UnsyncedMetadata.parse(self.data)
        return self._notes


def _pages(slot: int, data: bytes, held: bytes = b"") -> Iterator[tuple[int, bytes]]:
    """The pages of `data` and their offsets, but for those that match what the slot `held`."""
    view = memoryview(data)
    for start in range(0, len(data), PAGE):
        if not held.startswith(view[start : start + PAGE], start):
            yield PAGE * (1 + slot) + start * _SLOTS, data[start : start + PAGE]


def _file_size(slot_bytes: int) -> int:
    return PAGE * (1 + _SLOTS * -(-slot_bytes // PAGE))


def _read_slot(
    descriptor: int, slot: int, path: Path, lazy: bool = False
) -> tuple[bytes, dict[str, Any] | None]:
    """A slot's prefix, and its document if that is whole."""
    offset = PAGE * (1 + slot)
    pages = [os.pread(descriptor, PAGE, offset)]
    prefix, size = pages[0][: checksummed_json.PREFIX_BYTES], checksummed_json.peek(pages[0])[1]
    starts = range(PAGE, min(size, MAX_STATE_BYTES, os.fstat(descriptor).st_size // _SLOTS), PAGE)
    pages += [os.pread(descriptor, PAGE, offset + start * _SLOTS) for start in starts]
    data = b"".join(pages)
    if not lazy or not (head := _OPEN_LEADS.match(data, len(prefix))):
        return prefix, checksummed_json.unseal(data, path)
    listed = slice(head.end(), data.find(b'"', head.end()) - 1)  # Up to the next key's comma.
    if document := checksummed_json.unseal(data, path, listed):
        with checksummed_json.parsing(path):
            metadata = document["contents"]["notes"] if head[1] else document
            metadata["open"] = OpenList(data[listed], metadata["end"], path)
    return prefix, document


def _read_slots(path: Path, known: dict[int, Document]) -> list[tuple[int, Document]]:
    """Bring the `known` whole slots up to date, and list them newest first."""
    lazy = bool(known)
    with system.opened(path) as descriptor:
        for slot in range(_SLOTS):
            # Cache per slot: a half-written slot can have a valid slot's header.
            old, offset = known.pop(slot, None), PAGE * (1 + slot)
            if old and old.prefix == os.pread(descriptor, checksummed_json.PREFIX_BYTES, offset):
                known[slot] = old
                continue
            prefix, data = _read_slot(descriptor, slot, path, lazy)
            if data:
                known[slot] = Document(prefix, checksummed_json.peek(prefix)[0], data)
    return sorted(known.items(), key=lambda entry: (entry[1].sequence, entry[0]), reverse=True)


def create_state_file(folder: Path, state: State) -> None:
    data = checksummed_json.seal(state.plain(), 1)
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
            system.reserve_again(descriptor, size)
        return system.Map(descriptor, PAGE, writable=writable).bytes().data.cast("q")


def _set_changes(descriptor: int, changes: int) -> None:
    system.write(descriptor, changes.to_bytes(8, sys.byteorder, signed=True), 8 * LIVE_CHANGES)


def no_live_words() -> "memoryview[int]":
    return memoryview(bytearray(16)).cast("q")


def read_state_file(folder: Path, known: dict[int, Document] | None = None) -> Saved:
    """A reader that follows a writer keeps `known` between calls, and so reads only what is new.

    The first call checks all that it returns. Later ones leave `open` until it is used.
    """
    path = folder / STATE_FILE
    # Beside a busy writer, both copies can be caught half written, one after the other.
    for attempt in range(20):
        found = _read_slots(path, {} if known is None else known)
        for slot, commit in found:
            if slot in _COMMITS:
                with checksummed_json.parsing(path):
                    state = commit.state()
                    metadata = [
                        each.metadata()
                        for place, each in found
                        if place in _METADATA
                        and each.sequence > commit.sequence
                        and each.data["generation"] == state.generation
                    ]
                    return Saved(
                        state, metadata, checksummed_json.whole(found[0][1].sequence), slot
                    )
        time.sleep(attempt / 4000)
    raise CorruptStoreError(f"{path} is damaged: neither copy of the last commit is whole")


class StateWriter:
    """Writes commits and metadata so that a whole one is left whenever the writing stops."""

    def __init__(
        self, folder_lock: WriterLock, sync: Callable[[Callable[[Path], None], Path], None]
    ) -> None:
        self._folder_lock, self._sync = folder_lock, sync
        # A writer that was killed may have left its last commit in the cache alone.
        sync(system.sync_file, self._path())
        saved = read_state_file(folder_lock.folder())
        self.sequence = saved.sequence
        self._durable_slot = saved.commit_slot
        self._metadata_slot = _METADATA[0]
        self._held: dict[int, bytes] = {}
        self._growing = threading.Lock()

    def prepare(self, document: dict[str, Any], sequence: int) -> bytes:
        """Encode a document and make room for it. A failure here has changed nothing."""
        data = checksummed_json.seal(document, sequence)
        if len(data) > MAX_STATE_BYTES:
            raise SchemaError(f"the store's state would pass {MAX_STATE_BYTES} bytes")
        with self._growing, system.opened(self._path(), os.O_RDWR) as descriptor:
            if (size := os.fstat(descriptor).st_size) < _file_size(len(data) + _SPARE_BYTES):
                try:
                    # Only the new part: without `fallocate`, libc rewrites a byte of each block.
                    system.reserve(descriptor, _file_size(2 * len(data) + _SPARE_BYTES), size)
                except OSError:
                    os.ftruncate(descriptor, size)  # Part of a page would look like damage.
                    if size < _file_size(len(data)):
                        raise
        return data

    def commit(self, data: bytes) -> None:
        self._write(1 - self._durable_slot, data)
        self._sync(system.sync_file, self._path())
        self._durable_slot = 1 - self._durable_slot
        # A second copy, so that damage to one does not bring back an older state unnoticed.
        # It is not synced, so the next commit is the first to overwrite it.
        self._write(1 - self._durable_slot, data)

    def write_metadata(self, metadata: UnsyncedMetadata, generation: int) -> None:
        self.sequence += 1
        data = self.prepare(metadata.plain() | {"generation": generation}, self.sequence)
        self._write(self._metadata_slot, data)
        self._metadata_slot = sum(_METADATA) - self._metadata_slot

    def _path(self) -> Path:
        return self._folder_lock.folder() / STATE_FILE

    def _write(self, slot: int, data: bytes) -> None:
        held = self._held.pop(slot, b"")  # Unknown, should this stop part-way.
        changes = 2 + secrets.randbits(56)
        with system.opened(self._path(), os.O_RDWR) as descriptor:
            _set_changes(descriptor, -changes)
            for offset, page in _pages(slot, data, held):
                system.write(descriptor, page, offset)
            _set_changes(descriptor, changes)
        self._held[slot] = data
