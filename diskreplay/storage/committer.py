"""Makes a state durable, in the one order that is safe, and deletes what it no longer needs."""

import os
import threading
from pathlib import Path
from typing import NamedTuple

from diskreplay.storage import system
from diskreplay.storage.chunk import chunk_number, chunk_path
from diskreplay.storage.state import BLOB_NAME, State
from diskreplay.storage.statefile import StateWriter


class Commit(NamedTuple):
    """A state to make durable, with the blobs of it that may not be on disk yet."""

    state: State
    sequence: int
    blobs: dict[str, bytes]


class Committer:
    """Commits one at a time. It does not hold up the writer's appends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.lock = threading.RLock()
        self.failure: OSError | None = None
        """A sync that failed. The system may have dropped those pages, so none may follow it."""
        self.file = StateWriter(folder)

    def start_from(self, state: State) -> None:
        """Go on from the state that is on disk, overtaking any commit that is still waiting."""
        with self.lock:
            sequence = self.file.sequence
            self.file = StateWriter(self._folder)
            self._newest = self.file.sequence = max(sequence, self.file.sequence)
            self._synced_chunk = state.cursor.chunk
            self._folder_is_synced = False

    def stage(self, state: State, blobs: dict[str, bytes]) -> Commit:
        """Give a state its place in the order of commits and notes."""
        self.file.sequence += 1
        return Commit(state, self.file.sequence, dict(blobs))

    def commit(self, commit: Commit) -> bool:
        """Returns False if a later commit has overtaken this one."""
        with self.lock:
            if self.failure:
                raise self.failure
            if commit.sequence <= self._newest:
                return False
            data = self.file.prepare(commit.state.plain(), commit.sequence)
            for name in commit.state.blobs() & commit.blobs.keys():
                self._folder_is_synced = False
                blob = commit.blobs[name]
                system.create_file(self._folder / name, len(blob), [(0, blob)])
            self._newest = commit.sequence
            try:
                self._sync_rows(commit.state)
                self.file.commit(data)
            except OSError as error:
                self.failure = error
                raise
            return True

    def is_newest(self, commit: Commit) -> bool:
        return commit.sequence == self._newest

    def _sync_rows(self, state: State) -> None:
        last = state.cursor.chunk
        for number in sorted(_chunks_in_use(state)):
            if number >= self._synced_chunk:
                system.sync_file(chunk_path(self._folder, number))
        if last != self._synced_chunk or not self._folder_is_synced:
            system.sync_folder(self._folder)
        self._synced_chunk, self._folder_is_synced = last, True

    def delete_unused(self, commit: Commit, *, leftovers: bool = False) -> None:
        """Only after the commit: until it is durable, recovery may still need these files.

        `leftovers` are the files that an earlier writer had not finished or begun to fill.
        """
        with self.lock:
            if self.failure or not self.is_newest(commit):
                return
            state = commit.state
            chunks, blobs = _chunks_in_use(state), state.blobs()
            for name in os.listdir(self._folder):
                number = chunk_number(name)
                if number is None:
                    unfinished = leftovers and name.endswith(system.UNFINISHED)
                    unused = unfinished or bool(BLOB_NAME.fullmatch(name) and name not in blobs)
                elif number > state.cursor.chunk:
                    unused = leftovers
                else:
                    pins = state.checkpoints
                    unused = number not in chunks and not any(pin.holds(number) for pin in pins)
                if unused:
                    (self._folder / name).unlink(missing_ok=True)


def _chunks_in_use(state: State) -> set[int]:
    return {state.cursor.chunk, *(extent.chunk for extent in state.contents.extents)} - {0}
