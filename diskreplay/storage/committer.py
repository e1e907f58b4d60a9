"""Makes a state durable, in the one order that is safe, and deletes what it no longer needs."""

import errno
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from diskreplay.storage import system
from diskreplay.storage.chunk import chunk_number, chunk_path
from diskreplay.storage.entries import FILE_SHIFT, log_number, log_path
from diskreplay.storage.files import chunks_in_use, is_ours
from diskreplay.storage.lock import WriterLock
from diskreplay.storage.state import State
from diskreplay.storage.statefile import StateWriter


class Commit(NamedTuple):
    """A state to make durable, with the blobs of it that may not be on disk yet."""

    state: State
    sequence: int
    blobs: Mapping[str, bytes]


class Committer:
    """Commits one at a time. It does not hold up the writer's appends."""

    def __init__(self, folder_lock: WriterLock) -> None:
        self._folder_lock = folder_lock
        self.lock = threading.RLock()
        self.failure: OSError | None = None
        """A sync that failed. The system may have dropped those pages, so none may follow it."""
        self.file = StateWriter(folder_lock, self._sync)

    def start_from(self, state: State) -> None:
        """Go on from the state that is on disk, overtaking any commit that is still waiting."""
        with self.lock:
            sequence = self.file.sequence
            self.file = StateWriter(self._folder_lock, self._sync)
            self._newest = self.file.sequence = max(sequence, self.file.sequence)
            self._synced_chunk, self._synced_log = state.cursor.chunk, state.log
            self._folder_is_synced = self._has_committed = False

    def stage(self, state: State, blobs: Mapping[str, bytes]) -> Commit:
        """Give a state its place in the order of commits and metadata writes."""
        self.file.sequence += 1
        return Commit(state, self.file.sequence, blobs)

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
                system.create_file(self._folder_lock.folder() / name, len(blob), [(0, blob)])
            self._newest = commit.sequence
            self._sync_rows(commit.state)
            self.file.commit(data)
            self._has_committed = True
            return True

    def is_newest(self, commit: Commit) -> bool:
        return commit.sequence == self._newest

    def _sync(self, sync: Callable[[Path], None], path: Path) -> None:
        try:
            sync(path)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):  # Out of descriptors: none began.
                self.failure = error
            raise

    def _sync_rows(self, state: State) -> None:
        folder, last = self._folder_lock.folder(), state.cursor.chunk
        # After `clear`, nothing needs the rows that have come to a chunk since it was synced.
        # But a new writer has put the last one's checksum in the history, which copies compare.
        is_held = state.contents.extents or any(ref.holds(last) for ref in state.checkpoints)
        is_needed = is_held or not self._has_committed
        for number in sorted(chunks_in_use(state)):
            if number > self._synced_chunk or (number == self._synced_chunk and is_needed):
                self._sync(system.sync_file, chunk_path(folder, number))
        spans = state.contents.revised.spans if state.contents.revised else ()
        for number in sorted({s.start >> FILE_SHIFT for s in spans if s.stop > self._synced_log}):
            self._sync(system.sync_file, log_path(folder, number))
            self._folder_is_synced &= number << FILE_SHIFT < self._synced_log
        if last != self._synced_chunk or not self._folder_is_synced:
            self._sync(system.sync_folder, folder)
        self._synced_chunk, self._synced_log, self._folder_is_synced = last, state.log, True

    def delete_unused(self, commit: Commit, *, leftovers: bool = False) -> None:
        """Only after the commit: until it is durable, recovery may still need these files.

        `leftovers` are the files that an earlier writer had not finished or begun to fill.
        """
        with self.lock:
            if self.failure or not self.is_newest(commit):
                return
            state, folder = commit.state, self._folder_lock.folder()
            chunks, blobs = chunks_in_use(state), state.blobs()
            logs = state.contents.log_files().union(*(ref.revisions for ref in state.checkpoints))
            for name in os.listdir(folder):
                number = chunk_number(name)
                if name.endswith(system.UNFINISHED):
                    unused = leftovers and is_ours(name.removesuffix(system.UNFINISHED))
                elif (log := log_number(name)) is not None:
                    unused = log not in logs and (leftovers or log < state.log >> FILE_SHIFT)
                elif number is None:
                    unused = is_ours(name) and name not in blobs
                elif number > state.cursor.chunk:
                    unused = leftovers
                else:
                    refs = state.checkpoints
                    unused = number not in chunks and not any(ref.holds(number) for ref in refs)
                if unused:  # Check the lock for each: another writer may have taken over.
                    (self._folder_lock.folder() / name).unlink(missing_ok=True)
