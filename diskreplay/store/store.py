"""`Store`: an open folder, with its writer, its edits and what happens at a fork.

Locks are taken in this order: the writer's, the store's, the priorities'. The log's is only ever
held along with another by the thread that has the writer's.
"""

import itertools
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from diskreplay._native.generator import Generator
from diskreplay.errors import (
    CorruptStoreError,
    DiskReplayError,
    ReadOnlyError,
    SchemaError,
    StoreMovedError,
)
from diskreplay.fields.arguments import check_output
from diskreplay.fields.declarations import merge_options
from diskreplay.fields.revised import schema_in
from diskreplay.fields.schema import Options, Schema
from diskreplay.sampling.priorities import Priorities
from diskreplay.sampling.readable import ReadableStore
from diskreplay.storage import checkpointing, checkpoints, edits, versions
from diskreplay.storage.folder import lock_for_writing
from diskreplay.storage.layout import Layout
from diskreplay.storage.reader import Reader
from diskreplay.storage.state import Contents, State
from diskreplay.storage.statefile import STATE_FILE
from diskreplay.storage.writer import Writer
from diskreplay.store.folders import reference_of

T = TypeVar("T")
_PATIENCE_SECONDS = 1.0
_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


class Store(ReadableStore):
    """A `ReadableStore` that may have a writer. Unpickled, or in a forked child, it has none."""

    def __init__(self, reader: Reader, seed: int | None, output: str) -> None:
        super().__init__(reader, seed, output)
        self.writer: Writer | None = None
        self.after_close: Callable[[], object] | None = None
        """Updates the mirror, or deletes a temporary store."""
        self._seeded, self._copies = seed is not None, itertools.count()
        self._child_seed: int | None = None
        _stores.add(self)

    def writing(self) -> Writer:
        """The writer, for a call that needs one."""
        if self.writer is None:
            raise ReadOnlyError(
                f"{self.folder} is open for reading only: with mode='r', by unpickling, or in a "
                "forked child"
            )
        return self.writer

    @property
    def writable(self) -> bool:
        return self.writer is not None

    @property
    def write_lock(self) -> "threading.RLock":
        """Held by every write. Hold it to make several calls with no other thread's between."""
        return self.writing().lock

    @property
    def rewind_count(self) -> int:
        """As in `RowRange`, without catching up: a writer is always up to date."""
        return self.reader.current.table.state.rewind_count

    def declare(self, options: Options) -> None:
        """Add to the options, as reopening with them would. It raises if they contradict rows."""
        writer = self.writing()
        with writer.lock:
            merged = merge_options(self.schema(), options)
            if merged != self.schema().options:
                writer.edit(lambda state: replace(state, schema=Schema(merged).plain()))

    def _commit_with(self, commit: Callable[[Writer], T]) -> T:
        """Run `commit`, which a signal handler may be calling, without risk of a deadlock.

        The handler's thread may hold the store's lock, while another thread holds the writer's
        and waits for the store's.
        """
        writer = self.writing()
        if not _is_mine(self.lock):
            return commit(writer)
        if not writer.lock.acquire(timeout=_PATIENCE_SECONDS):
            raise DiskReplayError(
                "another thread is writing, and may be waiting for this one; in a signal handler, "
                "set a flag and act on it from the training loop"
            )
        try:
            return commit(writer)
        finally:
            writer.lock.release()

    @contextmanager
    def editing(self) -> Iterator[Writer]:
        """Hold every lock, for an edit that must keep the priorities in step with the rows."""
        writer = self.writing()
        with writer.lock, self.lock, self.priorities.lock, writer.log_lock:
            yield writer

    def pop(self) -> None:
        with self.editing() as writer, self.priorities.settling(writer.has_logged_priorities()):
            table, _, end = self.reader.latest()
            writer.edit(lambda state: edits.pop(state, table.header(end - 1)))

    def interrupt(self, streams: Collection[int] | None = None) -> None:
        """Close the open episodes of some streams (`None`: all) as unfinished, and commit."""
        with self.editing() as writer:
            table, _, end = self.reader.latest()
            chosen = set(table.open_episodes(end))
            if streams is not None:
                chosen.intersection_update(streams)
            if chosen:
                writer.edit(lambda state: edits.interrupt(state, chosen, close=True))

    def pause(self) -> None:
        """As on reopening: an open episode goes on only if its next row shows that it does."""
        with self.editing() as writer:
            table, _, end = self.reader.latest()
            if table.open_episodes(end):
                writer.edit(edits.pause)

    def clear(self) -> None:
        with self.editing() as writer:
            writer.forget_failed_commit()
            writer.edit(edits.clear, priorities=False)
            self.priorities.forget()

    def resize(self, capacity: int | None) -> None:
        with self.editing() as writer, self.priorities.settling(writer.has_logged_priorities()):
            writer.edit(lambda state: edits.resize(state, capacity))

    @property
    def version(self) -> str:
        return versions.of_rows(self.latest())

    def commit(self) -> None:
        self._commit_with(Writer.commit)

    def commit_soon(self) -> None:
        """Start a commit in the background."""
        self.writing().background.hurry()

    def expect(self, end: int) -> None:
        """Hint at the id that a long copy will reach, so that it gets a few large chunks."""
        self.writing().chunk_writer.expected_end = end

    def close(self) -> None:
        if not self.writer:
            return self.reader.close()
        try:
            self._commit_with(Writer.close)
        finally:
            # Even after a commit that failed: a mirror may then be all that lasts.
            if self.closed and (after := self.after_close):
                self.after_close = None
                after()

    def make_checkpoint(self, name: str | None) -> dict[str, Any]:
        """Gives the `state_dict` that refers to it."""
        generator = self.generator.state
        ref = self._commit_with(lambda writer: checkpointing.create(writer, name, generator))
        return checkpoints.reference(self.reader.current.table.state, ref)

    def delete_checkpoint(self, name: str) -> None:
        checkpointing.delete(self.writing(), name)

    def restore(self, wanted: checkpoints.Reference, continue_episodes: bool) -> str | None:
        pause, generator = _pauses(self.schema()) and not continue_episodes, self.generator
        with self.editing() as writer:
            generator.state, kept = checkpointing.restore(
                writer, wanted, generator.state, pause=pause
            )
        return kept

    def _seed_for_copy(self) -> int | None:
        """A seed for a copy in another process, so that no two repeat each other's draws."""
        return Generator(self.generator.state, next(self._copies)).state if self._seeded else None

    def __reduce__(self) -> tuple[Any, ...]:
        seed, at = self._seed_for_copy(), reference_of(self)
        return reopen, (str(self.folder), self.uuid, seed, self.output, at)

    def before_fork(self) -> None:
        self._child_seed = self._seed_for_copy()

    def after_fork(self) -> None:
        """The child is a reader. What another thread was changing is built again."""
        if self.writer:
            self.writer.after_fork()
        self.writer = None
        seed = self._child_seed
        self.generator = Generator() if seed is None else Generator(seed)
        if not self.lock.acquire(blocking=False):
            self.index.forget()
            self.priorities = Priorities(self.reader, self.index, self.priorities.followers)
        self.lock = threading.RLock()
        self.priorities.become_reader()
        self.reader.after_fork()


class _Layouts:
    """Gives the writer a state's layout. Holding the store would keep an abandoned one open."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / STATE_FILE
        self._known: tuple[object, Layout] | None = None

    def __call__(self, state: State) -> Layout:
        key = state.schema, state.contents.field_changes
        if self._known is None or self._known[0] != key:
            self._known = key, schema_in(state, self._path).layout
        return self._known[1]


def _is_mine(lock: "threading.RLock") -> bool:
    """Whether this thread holds the lock. Only a condition's `notify` tells."""
    try:
        threading.Condition(lock).notify()
    except RuntimeError:
        return False
    return True


def _pauses(schema: Schema) -> bool:
    """Whether reopening pauses open episodes. Not with `next_obs` and no `detect_resets`."""
    return schema.options.detect_resets or not schema.has_next_obs


def open_store(
    folder: Path | None,
    capacity: int | None,
    mode: str,
    options: Options,
    seed: int | None,
    output: str,
    checkpoint: checkpoints.Reference | None = None,
) -> Store:
    """As `ReplayBuffer` does. A writer is closed when its last user lets go."""
    if mode not in ("a", "w", "x", "r"):
        raise ValueError(f"mode must be 'a', 'w', 'x' or 'r', got {mode!r}")
    check_output(output)
    if mode == "r":
        if folder is None:
            raise ValueError("mode='r' needs the path of a store")
        store = Store(Reader(folder, checkpoint=checkpoint), seed, output)
        _check(store, capacity, options)
        return store
    new = State(uuid.uuid4().hex, Schema(options).plain(), Contents(capacity))
    delete = None
    if folder is None:
        folder = Path(tempfile.mkdtemp(prefix="diskreplay-")).resolve()
        delete = cache(partial(shutil.rmtree, folder, ignore_errors=True))  # So, only once.
    elif mode == "w":
        _close_writers_of(folder)
    lock = lock_for_writing(folder, mode, new)
    try:
        store = Store(Reader(folder), seed, output)
        options, schema = _check(store, capacity, options), store.schema()
        store.writer = writer = Writer(
            store.reader, lock, _Layouts(folder), store.priorities, _pauses(schema)
        )
        store.priorities.writing, store.after_close = True, delete
        if options != schema.options:
            writer.edit(lambda state: replace(state, schema=Schema(options).plain()))
        weakref.finalize(store, _close_abandoned, writer, os.getpid(), delete)
        writer.background.start()
    except BaseException:
        lock.release()
        raise
    return store


def _close_writers_of(folder: Path) -> None:
    for store in list(_stores):
        if store.writer and store.folder == folder:
            with suppress(StoreMovedError):  # Its folder was deleted meanwhile.
                store.close()


def _check(store: Store, capacity: int | None, options: Options) -> Options:
    stored = store.reader.current.table.state.contents.capacity
    if capacity not in (None, stored):
        raise SchemaError(
            f"{store.folder} has capacity {stored}, not {capacity}; open it with "
            f"capacity=None, and call resize({capacity}) to change it"
        )
    return merge_options(store.schema(), options)


def _close_abandoned(writer: Writer, pid: int, delete: Callable[[], object] | None) -> None:
    # Not on this thread: the collector may have stopped it anywhere, with any lock held.
    if os.getpid() == pid:
        writer.background.close()
        if delete:
            delete()


def reopen(
    folder: str, identity: str, seed: int | None, output: str, at: checkpoints.Reference | None
) -> Store:
    reader = Reader(Path(folder), checkpoint=at)
    if reader.current.table.state.uuid != identity:
        raise CorruptStoreError(f"{folder} is not the store that this view was made from")
    return Store(reader, seed, output)


def _each(method: str) -> None:
    for store in list(_stores):
        getattr(store, method)()


os.register_at_fork(before=lambda: _each("before_fork"), after_in_child=lambda: _each("after_fork"))
