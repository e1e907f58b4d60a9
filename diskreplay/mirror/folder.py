"""A copy in a folder, which is itself a store."""

import errno
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from diskreplay.errors import CorruptStoreError, OvertakenError, StoreLockedError
from diskreplay.mirror import keeping
from diskreplay.mirror.source import (
    PART,
    PROBE,
    FolderSource,
    Source,
    digest_of,
    lacking,
    needed,
    no_parent,
    send_each,
)
from diskreplay.storage import history, system
from diskreplay.storage.files import is_ours
from diskreplay.storage.folder import is_vacant
from diskreplay.storage.lock import WriterLock
from diskreplay.storage.reader import INCOMING, Reader
from diskreplay.storage.state import State
from diskreplay.storage.statefile import (
    STATE_FILE,
    StateWriter,
    create_state_file,
    read_state_file,
)

_PATIENCE_SECONDS = 20


class Folder:
    """Whoever copies into it holds the lock that a writer would.

    One that is `local` is pulled into, and keeps what a restore elsewhere would discard.
    """

    def __init__(self, path: Path, *, local: bool = False) -> None:
        self._is_local = local
        self.path, self.name = path.resolve(), str(path.resolve())
        self._draft = self.path.parent / f".{self.path.name}{INCOMING}"

    def check_parent(self) -> None:
        if not self.path.parent.is_dir():
            raise no_parent(str(self.path.parent))

    def check_writable(self) -> None:
        folder = self.path if self.path.exists() else self.path.parent
        with tempfile.TemporaryFile(prefix=PROBE, dir=folder):
            pass

    def state(self) -> State | None:
        """`None` if there is no store yet. A first copy that lacks only its name is given it."""
        if (self._draft / STATE_FILE).exists() and self._state() is None:
            with self._locked():
                pass
        return self._state()

    @system.copying()
    def _state(self) -> State | None:
        try:
            if not self.path.exists() or is_vacant(self.path, exist_ok=True):
                return None
        except (FileExistsError, CorruptStoreError):
            # Last, and in this order, since a first copy may have begun or ended meanwhile.
            has_begun = (self.path / INCOMING).exists()
            if not (self.path / STATE_FILE).exists():
                if has_begun:
                    return None
                raise
        state = read_state_file(self.path).state
        is_copy = state.history and not state.writer  # Then a lost file can be sent again.
        return state if is_copy else history.settled(Reader(self.path))

    @system.copying()
    def source(self) -> Source:
        return FolderSource(self.path)

    def receive(self, take: Callable[[], Source], progress: bool) -> State:
        """Files first, then the state, then deletions. No byte that the old state needs changes."""
        with self._locked() as lock:
            folder = lock.folder()
            old, source = self._state() if folder == self.path else None, take()
            sizes = {e.name: e.stat().st_size for e in os.scandir(folder) if is_ours(e.name)}
            names = lacking(source, self.name, old, sizes) if old else [*source.sizes]
            kept, new, holder = set(source.sizes), source.state, None
            if old and self._is_local:
                keeping.check_files(folder, old, source)
            if old is None:
                (folder / INCOMING).touch()
                system.sync_folder(folder)
            else:
                system.sync_file(folder / STATE_FILE)
                committed = read_state_file(folder).state
                kept |= needed(old, folder) | needed(committed, folder)
                if committed.writer:  # It may have been killed before it synced its last rows.
                    for name in needed(old, folder):
                        system.sync_file(folder / name)
            _delete_all_but(folder, kept)
            send_each(source, names, lambda n: _write(source, n, lock, sizes.get(n)), progress)
            if old and self._is_local:
                new, holder = keeping.keep(folder, old, new)
            system.sync_folder(folder)
            _write_state(lock, history.for_copy(new))
            _delete_all_but(lock.folder(), needed(new, folder))
            (folder / INCOMING).unlink(missing_ok=True)
        # A draft is thrown away if its place was taken while it was being filled.
        if folder != self.path and not (
            (now := self.state()) and history.shared(now, source.state)
        ):
            raise OvertakenError(f"other processes keep making {self.path} first")
        if holder:
            warnings.warn(
                f"{source.name} was restored to a checkpoint, and {self.name} has followed it. "
                f"What it held is in the checkpoint {holder!r}: read that with checkpoint=, or "
                "restore it",
                stacklevel=1,
            )
        return source.state

    @contextmanager
    def _locked(self) -> Iterator[WriterLock]:
        """A new folder is filled under another name, and so appears whole.

        Another transfer is waited for, as long as it goes on changing the folder.
        """
        draft = self._draft
        parents = [self.path, *takewhile(lambda parent: not parent.exists(), self.path.parents)]
        deadlines: dict[int, float] = {}
        while True:
            old = self._state()  # Before the lock, whose file would litter a stranger's folder.
            is_drafted = old is None and (draft / STATE_FILE).exists()
            folder = self.path if self.path.exists() and not is_drafted else draft
            try:
                folder.mkdir(parents=True, exist_ok=True)
                changed = folder.stat().st_mtime_ns
                deadline = deadlines.setdefault(changed, time.monotonic() + _PATIENCE_SECONDS)
                lock = WriterLock(folder, needs_flock=False)
            except StoreLockedError:
                if time.monotonic() > deadline or (old and read_state_file(folder).state.writer):
                    raise StoreLockedError(
                        f"{self.path} is being written to by another process or handle"
                    ) from None
                continue
            except OSError:
                if folder == self.path or not self.path.exists():
                    raise
                continue  # The draft was published just now.
            try:
                if folder == self.path or not ((draft / STATE_FILE).exists() or self.path.exists()):
                    yield lock
                    break
            finally:
                lock.release()
            _publish(draft, self.path)  # Only after holding its lock: its maker has then let go.
        _publish(draft, self.path)
        if folder == draft:
            for entry in parents:
                system.sync_folder(entry.parent)


def _publish(draft: Path, path: Path) -> None:
    """A draft is whole once it has a state, whoever made it."""
    if (draft / STATE_FILE).exists():
        try:
            draft.rename(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise
    if path.exists():
        shutil.rmtree(draft, ignore_errors=True)


def _write(source: Source, name: str, lock: WriterLock, size_there: int | None) -> None:
    """A file that is there gets only the parts that differ, in place, where readers see them."""
    path, size = lock.folder() / name, source.sizes[name]
    starts = range(0, size, PART)
    if size != size_there:
        return system.create_file(path, size, ((at, source.read(name, at)) for at in starts))
    with system.opened(path, os.O_RDWR) as descriptor:
        for at in starts:
            if digest_of(os.pread(descriptor, PART, at)) != source.digest(name, at):
                system.write(descriptor, source.read(name, at), at)
    system.sync_file(path)


def _write_state(lock: WriterLock, state: State) -> None:
    folder = lock.folder()
    if not (folder / STATE_FILE).exists():
        create_state_file(folder, state)
        return system.sync_folder(folder)
    file = StateWriter(lock, lambda sync, path: sync(path))
    file.commit(file.prepare(state.plain(), file.sequence + 1))


def _delete_all_but(folder: Path, kept: Set[str]) -> None:
    for name in set(os.listdir(folder)) - kept:
        stem = name.removesuffix(system.UNFINISHED)
        if is_ours(stem) or stem == STATE_FILE != name:
            with suppress(FileNotFoundError):
                (folder / name).unlink()
