"""The one writer of a store: appends, notes, commits, and recovery from a call that failed."""

import errno
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from diskreplay.errors import ClosedError, DiskReplayError
from diskreplay.storage.blobs import blob_name
from diskreplay.storage.committer import Commit, Committer
from diskreplay.storage.filler import Filler, recovered_cursor
from diskreplay.storage.layout import Layout, Staging
from diskreplay.storage.lock import WriterLock
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import Contents, Notes, State, clip
from diskreplay.storage.statefile import LIVE_CHANGES, LIVE_END, map_live_words
from diskreplay.storage.table import Table

_COMMIT_SECONDS = 2.0
# Evicted chunks wait for a commit. Past both of these, the next write makes that commit itself.
_LAGGING_CHUNKS, _LAGGING_BYTES = 3, 1 << 20


class Writer:
    """Changes a store, and keeps `reader` up to date. Any thread may call it."""

    def __init__(self, reader: Reader, claimed: WriterLock, layout: Layout) -> None:
        self.lock = threading.RLock()
        self.reader = reader
        self.layout = layout
        self.dump_priorities: Callable[[], bytes | None] = lambda: None
        """Gives the priorities, if they have changed since it last did."""
        self._claimed = claimed
        self._committer = Committer(reader.folder)
        self._live = map_live_words(reader.folder, writable=True)
        self._blobs: dict[str, bytes] = {}
        self._priorities = reader.current[0].state.contents.priorities
        self._committed: Contents | None = None
        self._busy = self._closed = self._lagging = False
        self._failed = self._needs_care = True
        self._background_error: Exception | None = None
        self._wake = threading.Event()
        reader.stop_following()
        self.filler = Filler(reader.folder, reader.current, layout)
        self._take_care()
        self._thread = threading.Thread(target=self._run, name="diskreplay-commit", daemon=True)
        self._thread.start()

    def append(self, staging: Staging, highest_stream: int) -> int:
        """Store the rows, all or none, and return the new end. The caller holds `lock`."""
        if self._needs_care or self._busy:
            self._take_care()
        try:
            self._busy = True
            filler = self.filler
            if highest_stream:
                filler.allow_stream(highest_stream)
            end = filler.write(staging, True)
            self._publish(end)
        except BaseException:
            self._abandon_call()
            raise
        finally:
            self._busy = False
        return end

    def append_pieces(self, pieces: Iterable[Staging]) -> None:
        """Store rows that need not fit in memory together, all or none."""
        with self._call():
            waiting = None
            for piece in pieces:
                self.filler.allow_stream(int(piece.header["stream"].max()))
                if waiting:
                    self.filler.write(waiting, False)
                waiting = piece
            if waiting:
                self._publish(self.filler.write(waiting, True))

    def note(
        self, *, ended: Iterable[int] | None = (), attrs: dict[str, Any] | None = None
    ) -> None:
        """End the episodes of some streams (`None`: all), or replace the attrs, with no sync."""
        with self._call():
            table, _, end = self.reader.current
            episodes = self.filler.open_episodes()
            streams = list(episodes) if ended is None else ended
            ended = [stream for stream in streams if episodes.pop(stream, None) is not None]
            if ended or attrs is not None:
                attrs = table.notes.attrs if attrs is None else attrs
                notes = Notes(end, list(episodes.items()), attrs)
                self._committer.file.note(notes, table.state.generation)
                self.filler.end_episodes(ended)
                self._set_table(table.with_notes(notes))
                self._live[LIVE_CHANGES] += 1

    def commit(self, change: Callable[[State], State] | None = None) -> None:
        """Commit, with a `change` that leaves the rows and the schema as they are."""
        with self._call():
            state = self._snapshot()
            self._commit(self._stage(change(state) if change else state))

    def edit(self, change: Callable[[State], State], layout: Layout | None = None) -> None:
        """Commit any change, and start afresh from it."""
        with self._call():
            self._restart(change(self._snapshot()), layout)

    def add_blob(self, kind: str, suffix: str, data: bytes) -> str:
        """Name a file that the next commit writes, if its state refers to it."""
        name = blob_name(kind, suffix, data)
        self._blobs[name] = data
        return name

    def close(self) -> None:
        """Commit, and let go of the store even if that fails."""
        with self.lock:
            if self._closed:
                return
            self._refuse_reentry()
            try:
                self._background_error = None  # This commit makes up for it, or fails too.
                self.filler.supply.discard()
                self.commit()
            finally:
                self._closed = self._needs_care = True
                self._wake.set()
                with self._committer.lock:
                    self._committer.failure = OSError(errno.EBADF, "the store is closed")
                self._claimed.release()
                self.reader.close()
        self._thread.join()
        del self.filler

    @contextmanager
    def _call(self) -> Iterator[None]:
        with self.lock:
            self._take_care()
            try:
                self._busy = True
                yield
            except BaseException:
                self._abandon_call()
                raise
            finally:
                self._busy = False

    def _refuse_reentry(self) -> None:
        if self._busy:
            raise DiskReplayError(
                "a write is in progress on this thread; in a signal handler, set a flag and "
                "act on it from the training loop"
            )

    def _take_care(self) -> None:
        """Raise if no write may be made now; otherwise finish what earlier calls left."""
        if self._closed:
            raise ClosedError(f"{self.reader.folder} is closed")
        self._refuse_reentry()
        if failure := self._committer.failure:
            self._needs_care = True
            message = f"a commit failed ({failure.strerror}); reopen the store to write again"
            raise OSError(failure.errno, message, str(self.reader.folder)) from failure
        if error := self._background_error:
            self._background_error = None
            raise error
        if self._failed:
            self._recover()
        elif self._lagging:
            self._commit(self._stage(self._snapshot()))
        self._needs_care = self._background_error is not None

    def _abandon_call(self) -> None:
        self._failed = self._needs_care = True
        with suppress(OSError):  # Then the next write tries again.
            self._recover()

    def _recover(self) -> None:
        """Do as after a crash. The new generation disowns whatever lies past the last mark."""
        self.filler.supply.discard()
        with self._committer.lock:
            self.reader.load()
            table, _, end = self.reader.current
            self._committer.start_from(table.state)
        if table.state.branch != self.filler.table.state.branch:
            self._priorities = table.state.contents.priorities
        episodes = table.open_episodes(end)
        state = replace(table.state, cursor=recovered_cursor(table, end))
        self._restart(self._with_contents(state, episodes))
        self._failed = False

    def _restart(self, state: State, layout: Layout | None = None) -> None:
        self.filler.supply.discard()
        commit = self._stage(replace(state, generation=state.generation + 1))
        self._committer.commit(commit)
        self.layout = layout or self.layout
        self._priorities = state.contents.priorities
        self._blobs.clear()
        self.reader.load()
        self.filler = Filler(self.reader.folder, self.reader.current, self.layout)
        self._committed, self._lagging = state.contents, False
        self._live[LIVE_CHANGES] += 1
        self._live[LIVE_END] = state.contents.end
        self._committer.delete_unused(commit, leftovers=True)

    def _publish(self, end: int) -> None:
        table = self.filler.table
        turned = table is not self.reader.current[0]
        self.reader.current = window = table.window(end)
        self._live[LIVE_END] = end
        if turned:
            kept = {extent.chunk for extent in table.clip(window[1], end)}
            evicted = [chunk.size for n, chunk in table.chunks.items() if n not in kept]
            if len(evicted) > _LAGGING_CHUNKS and sum(evicted) > _LAGGING_BYTES:
                self._lagging = self._needs_care = True
            if evicted:
                self._wake.set()

    def _set_table(self, table: Table) -> None:
        self.filler.table = table
        self.reader.current = table.window(self.reader.current[2])

    def _snapshot(self) -> State:
        if (priorities := self.dump_priorities()) is not None:
            self._blobs.pop(self._priorities or "", None)
            self._priorities = self.add_blob("priorities", "bin", priorities)
        state = replace(self.reader.current[0].state, cursor=self.filler.cursor())
        return self._with_contents(state, self.filler.open_episodes())

    def _with_contents(self, state: State, episodes: dict[int, int]) -> State:
        table, first, end = self.reader.current
        notes = Notes(end, list(episodes.items()), table.notes.attrs)
        capacity, extents = state.contents.capacity, table.clip(first, end)
        return replace(state, contents=Contents(capacity, first, extents, notes, self._priorities))

    def _stage(self, state: State) -> Commit:
        return self._committer.stage(state, self._blobs)

    def _commit(self, commit: Commit) -> None:
        if not self._committer.commit(commit):
            return
        self._live[LIVE_CHANGES] += 1
        with self.lock:
            self._adopt(commit)
        self._committer.delete_unused(commit)

    def _adopt(self, commit: Commit) -> None:
        """Unmap the chunks that a commit has freed, unless a later one got there first."""
        if self._closed or self._failed or not self._committer.is_newest(commit):
            return
        table, _, end = self.reader.current
        state, contents = commit.state, commit.state.contents
        extents = table.closed_at(end)
        extents = clip(extents[:-1], contents.first, end) + extents[-1:]
        notes = table.notes if table.notes.end >= contents.end else contents.notes
        self._set_table(Table.build(state, notes, extents, table.chunks))
        for name in commit.blobs:
            self._blobs.pop(name, None)
        self._committed, self._lagging = contents, False

    def _run(self) -> None:
        while not self._closed:
            self._wake.wait(_COMMIT_SECONDS)
            self._wake.clear()
            try:
                with self.lock:
                    if self._closed or self._failed or self._committer.failure:
                        continue
                    state = self._snapshot()
                    if state.contents == self._committed:
                        continue
                    commit = self._stage(state)
                self._commit(commit)
            except Exception as error:
                self._background_error, self._needs_care = error, True
