"""The one writer of a store: appends, metadata, commits, and recovery from a call that failed."""

import secrets
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from threading import RLock
from typing import Any, Protocol, TypeVar, cast

from diskreplay.errors import ClosedError, DiskReplayError, StoreMovedError
from diskreplay.storage import checksummed_json, edits, history
from diskreplay.storage.background import Background, holding_maps
from diskreplay.storage.blobs import blob_name
from diskreplay.storage.chunkwriter import ChunkWriter, past_chunk
from diskreplay.storage.committer import Commit, Committer
from diskreplay.storage.entries import PRIORITIES, Change, next_file
from diskreplay.storage.extents import ExtentTable, RowRange, follow_episodes
from diskreplay.storage.layout import REVISED, Layout, Staging
from diskreplay.storage.lock import WriterLock
from diskreplay.storage.log import Log
from diskreplay.storage.logwriter import LogWriter
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import Contents, OpenList, State, UnsyncedMetadata, clip
from diskreplay.storage.statefile import LIVE_CHANGES, LIVE_END, map_live_words, no_live_words

F = TypeVar("F", bound=Callable[..., Any])
# Evicted chunks wait for a commit. Past both of these, the next write makes that commit itself.
# A ring's first chunks are small, so they count by their share of the newest one's size.
_LAGGING_CHUNKS, _LAGGING_BYTES = 3, 1 << 20
# In sequence numbers, so that a commit which the old writer was about to write never counts.
_TAKEOVER_LEAD = 1 << 20
_new_tuple = tuple.__new__  # Twice as fast as a named tuple's constructor.


class Priorities(Protocol):
    """What a commit needs of the priorities, which change too often to be logged each time."""

    lock: RLock

    def are_unsaved(self) -> bool: ...
    def take_changes(self) -> list[Change]: ...
    def save(self, changes: list[Change], write: Callable[[list[Change]], None]) -> bool: ...


def _atomic(method: F, lock: str = "log_lock", quick: bool = False) -> F:
    """Make a method one write: if it fails or is interrupted, the writer recovers.

    Not a context manager, which an interrupt can leave half entered. A `quick` one leaves it
    to the next commit to notice that the folder has gone.
    """

    @wraps(method)
    def guarded(self: "Writer", *arguments: Any, **options: Any) -> Any:
        with self.lock, getattr(self, lock):
            if self._must_check or self._busy or not quick:
                self._check_writable()
            try:
                self._busy = True
                self._finish_earlier_calls()
                return method(self, *arguments, **options)
            except BaseException:
                self._failed = self._must_check = True
                with suppress(OSError):  # Then the next write tries again.
                    self._recover()
                raise
            finally:
                self._busy = False
                self._blobs = {}

    return cast(F, guarded)


_atomic_quick = partial(_atomic, quick=True)
_atomic_without_log = partial(_atomic, lock="lock")


class Writer:
    """Changes a store, and keeps `reader` up to date. Any thread may call it."""

    def __init__(
        self,
        reader: Reader,
        folder_lock: WriterLock,
        layout_of: Callable[[State], Layout],
        priorities: Priorities,
        pauses: bool,
    ) -> None:
        self.lock, self.log_lock = RLock(), RLock()
        """The background thread saves priorities under the second alone, so that appends go on."""
        self.reader = reader
        self._layout_of, self._pauses = layout_of, pauses
        self.on_reset: Callable[[], bool] = bool
        """As in `ChunkWriter.write`. If it raises, the call stores nothing."""
        self._priorities = priorities
        self.background = Background(self._commit_in_background, self._close_abandoned)
        self._folder_lock = folder_lock
        self._committer = Committer(folder_lock)
        self._live = map_live_words(reader.folder, writable=True)
        self._blobs: dict[str, bytes] = {}
        self._committed: Contents | None = None
        self._committing: RowRange | None = None
        self._busy = self._closed = self._lagging = self._failed = self._must_check = False
        """`_must_check` says that one of the others, or an error, needs the next write's notice."""
        self._background_error: Exception | None = None
        reader.stop_following()
        self._start_writing()
        self._recover(opening=True)

    def append(self, staging: Staging, highest_stream: int) -> int:
        """Store the rows, all or none, and return the new end. The caller holds `lock`."""
        if self._must_check or self._busy:
            self._check()
        try:  # As `_atomic` does, without its cost.
            self._busy = True
            chunk_writer = self.chunk_writer
            if highest_stream:
                chunk_writer.allow_stream(highest_stream)
            self._publish(end := chunk_writer.write(staging, True, self.on_reset))
        except BaseException:
            self._failed = self._must_check = True
            with suppress(OSError):
                self._recover()
            raise
        finally:
            self._busy = False
        return end

    @_atomic_quick
    def revise(self, changes: Sequence[Change]) -> None:
        """Make the changes, all or none. The state must list revisions, by `edits.revise`."""
        log, end = self._compact_log_if_due(), self.reader.current.end
        self._use_log(self._log_writer.append(log, changes, end, True))

    @_atomic_quick
    def append_revised(self, staging: Staging, highest: int, changes: Sequence[Change]) -> int:
        """`append`, along with changes to the new rows."""
        self.chunk_writer.allow_stream(highest)
        self._write(staging, changes, self._compact_log_if_due(), True)
        return self.reader.current.end

    def _write(
        self, staging: Staging, changes: Sequence[Change], log: Log | None, last: bool
    ) -> Log | None:
        """The entries go first. They count only once the rows reach their end: both, or neither."""
        if changes:
            assert log
            end = self.chunk_writer.end + staging.count
            log = self._log_writer.append(log, changes, end, last, with_rows=True)
            staging.header["flags"] |= REVISED
        end = self.chunk_writer.write(staging, last, self.on_reset)
        if last and changes and log:
            is_new_table = self.chunk_writer.table is not self.reader.current.table
            self._log_writer.log = log
            self.chunk_writer.table = self.chunk_writer.table.with_log(log)
            self._wake_readers()  # Before the rows show, or a reader would miss their values.
            self._publish(end, is_new_table)
        elif last:
            self._publish(end)
        return log

    def _compact_log_if_due(self) -> Log:
        """The log, compacted if that is due. The next commit then frees the old files."""
        log_writer = self._log_writer
        self._publish_log()
        if log_writer.is_due(self.reader.current):
            committed = self.reader.current.table.state.contents.log_files()
            is_lagging = committed - log_writer.log.files.keys()  # From the last compaction.
            self._use_log(log_writer.compacted(self.reader.current))
            if is_lagging:
                self._commit(self._stage(self._state()))
            else:
                self.background.hurry()
        return log_writer.log

    def _wake_readers(self) -> None:
        self._live[LIVE_CHANGES] = abs(self._live[LIVE_CHANGES]) + 1

    def _use_log(self, log: Log) -> None:
        self._log_writer.log = log
        self._publish_log()

    def _publish_log(self) -> None:
        if (log := self._log_writer.log) is not self.chunk_writer.table.log:
            self.chunk_writer.table = table = self.chunk_writer.table.with_log(log)
            self.reader.current = table.row_range(self.reader.current.end)
            self._wake_readers()

    @_atomic
    def append_pieces(
        self, pieces: Iterable[tuple[Staging, Sequence[Change]]], left_open: Set[int]
    ) -> None:
        """Store rows that need not fit in memory together, all or none.

        The episodes of their streams end with them, but for those `left_open`. Either every
        piece comes with changes to its rows, or none does.
        """
        chunk_writer, waiting, ended = self.chunk_writer, None, set[int]()
        log = chunk_writer.table.log and self._compact_log_if_due()
        for piece, changes in pieces:
            chunk_writer.allow_stream(int(piece.header["stream"].max()))
            ended |= set(piece.header["stream"].tolist()) - left_open
            if waiting:
                log = self._write(*waiting, log, False)
            waiting = piece, changes
        if waiting:
            # The metadata goes first. It counts only once the rows reach its end: both, or neither.
            episodes, start = chunk_writer.open_episodes(), chunk_writer.end
            follow_episodes(episodes, start, waiting[0].header)
            still_open = [pair for pair in episodes.items() if pair[0] not in ended]
            end, listed = start + waiting[0].count, OpenList(checksummed_json.encode(still_open))
            metadata = replace(chunk_writer.table.metadata, end=end, open=listed)
            self._committer.file.write_metadata(metadata, chunk_writer.table.state.generation)
            self._write(*waiting, log, True)
            chunk_writer.end_episodes(ended)
            self._set_table(chunk_writer.table.with_metadata(metadata))

    @_atomic_without_log
    def write_metadata(
        self, *, ended: Iterable[int] | None = (), attrs: dict[str, Any] | None = None
    ) -> None:
        """End the episodes of some streams (`None`: all), or replace the attrs, with no sync."""
        table, _, end = self.reader.current
        # Should the write fail, recovery opens these episodes again.
        if (has_cut := self.chunk_writer.end_episodes(ended)) or attrs is not None:
            attrs = table.metadata.attrs if attrs is None else attrs
            cut = secrets.token_hex(6) if has_cut else table.metadata.cut
            metadata = UnsyncedMetadata(end, self.chunk_writer.open_list(), attrs, cut)
            self._committer.file.write_metadata(metadata, table.state.generation)
            self._set_table(self.chunk_writer.table.with_metadata(metadata))

    @_atomic
    def commit(
        self, change: Callable[[State], State] | None = None, *, priorities: bool = True
    ) -> None:
        """Commit, with a `change` that leaves the rows and the schema as they are.

        Without new `priorities`, a commit seldom needs any room on the disk.
        """
        state = self._state(priorities=priorities)
        self._commit(self._stage(change(state) if change else state))

    @_atomic
    def edit(self, change: Callable[[State], State], *, priorities: bool = True) -> None:
        """Commit any change, and start afresh from it."""
        before, chunk_writer = self._state(priorities=priorities), self.chunk_writer
        state = change(before)
        if state.rewind_count == before.rewind_count:
            state = edits.with_starts(state, self.reader.current.table)
        self._restart(state)
        self.chunk_writer.keep_map_of(chunk_writer)

    def add_blob(self, kind: str, suffix: str, data: bytes) -> str:
        """For a `change`: name a file that its commit writes, if the state refers to it."""
        name = blob_name(kind, suffix, data)
        self._blobs[name] = data
        return name

    def has_logged_priorities(self) -> bool:
        """Under `log_lock`. The table does not yet show what the background thread just saved."""
        return self._log_writer.log.holds(PRIORITIES)

    def forget_failed_commit(self) -> None:
        """Before a commit that must not be refused for the background thread's last failure."""
        self._background_error = None

    def close(self) -> None:
        """Commit, and let go of the store even if that fails."""
        with self.lock, self.log_lock:
            self._refuse_reentry()
            try:
                if not self._closed:
                    self.forget_failed_commit()
                    self.commit(lambda state: replace(state, writing=False))
            finally:
                self._closed = self._must_check = True
                self._release()
        self.background.join()

    def after_fork(self) -> None:
        """In a child, let go of the maps. The parent's writer has the files."""
        del self.chunk_writer, self._log_writer, self._committing

    def _close_abandoned(self) -> None:
        with suppress(StoreMovedError):  # A temporary folder often goes before the handle does.
            self.close()

    def _release(self) -> None:
        """Let go of the store. Repeating it is harmless, in case it was interrupted."""
        self.background.stop()
        with suppress(OSError):
            self._discard_spares()
        with self._committer.lock:
            self._folder_lock.release()
        self.reader.close()
        self._live = no_live_words()
        self._start_writing()

    def _start_writing(self) -> None:
        """From what the reader has. The files that were being filled are let go."""
        rows = self.reader.current
        self.chunk_writer = ChunkWriter(self._folder_lock, rows, self._layout_of(rows.table.state))
        self._log_writer = LogWriter(self._folder_lock, rows.table)

    def _discard_spares(self) -> None:
        self.chunk_writer.allocator.discard()
        self._log_writer.discard()

    def _refuse_reentry(self) -> None:
        if self._busy:
            raise DiskReplayError(
                "a write is in progress on this thread; in a signal handler, set a flag and "
                "act on it from the training loop"
            )

    def _check_writable(self) -> None:
        if self._closed:
            raise ClosedError(f"{self.reader.folder} is closed")
        self._refuse_reentry()
        self._folder_lock.folder(cached=True)
        if failure := self._committer.failure:
            self._must_check = True
            message = f"a commit failed ({failure.strerror}); reopen the store to write again"
            raise OSError(failure.errno, message, str(self.reader.folder)) from failure
        if error := self._background_error:
            self._background_error = None
            raise error

    def _finish_earlier_calls(self) -> None:
        if self._failed:
            self._recover()
        elif self._lagging:
            self._commit(self._stage(self._state(priorities=True)))
        self._must_check = self._background_error is not None

    @_atomic
    def _check(self) -> None:
        """An empty write: it raises if the store cannot be written, or finishes earlier calls."""

    def _recover(self, *, opening: bool = False) -> None:
        """Recover as after a crash. Rows past the last whole call keep the old generation, and
        so never count.

        Unsaved priorities wait for a later commit, so that this one works on a full disk.
        """
        with self.log_lock:
            self._discard_spares()
            with self._committer.lock:
                self._folder_lock.folder()
                self.reader.load()
                before = self.reader.current.table.state
                self._committer.start_from(before)
            state = history.settled(self.reader)
            if opening:
                state = edits.interrupt(state, close=False) if state.writing else state
                state = history.with_new_writer(edits.pause(state) if self._pauses else state)
            else:
                state = replace(state, writer=before.writer, history=before.history)
            with self._folder_lock.claim.taking_over() as expired:
                if expired:
                    state = past_chunk(state, self.reader.current.table)
                    self._committer.file.sequence += _TAKEOVER_LEAD
                self._restart(state)
            self._failed = False

    def _restart(self, state: State) -> None:
        self._discard_spares()
        state = replace(state, log=state.log and next_file(state.log), writing=True)
        commit = self._stage(state.in_next_generation())
        self._committer.commit(commit)
        _, first, end = self.reader.current
        self.reader.load()
        self._start_writing()
        self.chunk_writer.cleared_rows = 0 if state.contents.extents else end - first
        self._committed, self._lagging = self.reader.current.table.state.contents, False
        self._wake_readers()
        self._live[LIVE_END] = state.contents.end
        self._committer.delete_unused(commit, leftovers=True)

    def _publish(self, end: int, check_eviction: bool = True) -> None:
        chunk_writer, reader = self.chunk_writer, self.reader
        table, before = chunk_writer.table, reader.current.table
        reader.current = _new_tuple(RowRange, (table, chunk_writer.row_writer.oldest, end))
        self._live[LIVE_END] = end
        if table is not before and check_eviction:
            self._commit_evictions(*reader.current)

    def _commit_evictions(self, table: ExtentTable, first: int, end: int) -> None:
        """Have a commit free the evicted chunks: in the background, or else in the next write."""
        kept = {extent.chunk for extent in table.clip(first, end)}
        evicted = [chunk.size for n, chunk in table.chunks.items() if n not in kept]
        allowed = max(_LAGGING_CHUNKS * table.chunks[max(table.chunks)].size, _LAGGING_BYTES)
        if len(evicted) > _LAGGING_CHUNKS and sum(evicted) > allowed:
            self._lagging = self._must_check = True
        if evicted:
            self.background.hurry()

    def _set_table(self, table: ExtentTable) -> None:
        self.chunk_writer.use(table)
        self.reader.current = table.row_range(self.reader.current.end)
        self._wake_readers()

    def _save_priorities(self) -> None:
        """Log the priorities that changed, as one call. It needs no `lock`, so appends go on."""
        changes = self._priorities.take_changes()
        with self.log_lock:
            (table, first, end), log_writer = self.reader.current, self._log_writer
            if self._closed or self._failed or not table.log:
                return

            def write(changes: list[Change]) -> None:
                log_writer.log = log_writer.append(log_writer.log, changes, end, True)

            try:
                if self._priorities.save(changes, write):
                    # A private log, since a waiting signal handler may hold the shared one's lock.
                    row_range = RowRange(table.with_log(log_writer.log.alone(first)), first, end)
                    if log_writer.is_due(row_range):
                        log_writer.log = log_writer.compacted(row_range)
            except BaseException:
                self._failed = self._must_check = True
                raise

    def _state(self, *, priorities: bool = False) -> State:
        """The state to commit now. With `priorities`, those that changed are logged first."""
        if priorities and self._priorities.are_unsaved():
            if not self.reader.current.table.log:
                self._commit(self._stage(edits.revise(self._state())))
            with self.log_lock, self._priorities.lock:
                self._save_priorities()
        if self.reader.current.table.log:
            self._publish_log()
        table, _, end = self.reader.current
        metadata = table.metadata
        if metadata.end != end:
            metadata = UnsyncedMetadata(
                end, self.chunk_writer.open_list(), metadata.attrs, metadata.cut
            )
        state = replace(table.state, cursor=self.chunk_writer.cursor())
        return edits.with_rows(state, self.reader.current, metadata)

    def _stage(self, state: State) -> Commit:
        return self._committer.stage(state, self._blobs)

    def _commit(self, commit: Commit) -> None:
        if self._committer.commit(commit):
            with self.lock:
                adopted = holding_maps(lambda: self._adopt(commit))
            if adopted:
                self._committer.delete_unused(commit)

    def _adopt(self, commit: Commit) -> bool:
        """Unmap the chunks that a commit has freed, unless a later one got there first."""
        if self._closed or self._failed or not self._committer.is_newest(commit):
            return False
        table, _, end = self.reader.current
        state, contents = commit.state, commit.state.contents
        extents = table.closed_at(end)
        extents = clip(extents[:-1], contents.first, end) + extents[-1:]
        metadata = table.metadata if table.metadata.end >= contents.end else contents.metadata
        log = table.log or (contents.revised and self._log_writer.log)
        self._set_table(ExtentTable.build(state, metadata, extents, table.chunks, log))
        self._committed, self._lagging = contents, False
        return True

    def _commit_in_background(self) -> None:
        """It holds the lock only to take the state: appends go on during the copies and syncs."""
        try:
            # Kept, so that its files are unmapped here, with no lock held. A forked child could
            # never free a local variable of this thread.
            self._committing = self.reader.current
            if commit := holding_maps(self._stage_in_background):
                self._commit(commit)
        except Exception as error:
            self._background_error, self._must_check = error, True
        finally:
            holding_maps(lambda: setattr(self, "_committing", None))

    def _stage_in_background(self) -> Commit | None:
        table, first, _ = self.reader.current
        if table.log and not self._committer.failure:
            self._save_priorities()
        # Counting the evicted rows may read them from the disk, which appends need not await.
        table.evicted(first)
        with self.lock:
            if self._closed or self._committer.failure:
                return None
            if self._failed:
                self._recover()
            state = self._state()
            if self._priorities.are_unsaved() and not state.contents.revised:
                state = edits.revise(state)  # A commit must start the log before it is used.
                self.background.hurry()
            return None if state.contents == self._committed else self._stage(state)
