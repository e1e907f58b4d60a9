"""One writer per store."""

import errno
import fcntl
import os
import threading
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path

from diskreplay.errors import NoLocksError, StoreLockedError, StoreMovedError
from diskreplay.storage import system
from diskreplay.storage.claim import Claim, distant_writer

LOCK_FILE = "lock"
# Long enough to outlast `has_writer`, or a child that a dead writer forked a moment ago.
_PATIENCE_SECONDS = 0.1

_locks: "weakref.WeakSet[WriterLock]" = weakref.WeakSet()
_guard = threading.RLock()


class WriterLock:
    """An exclusive `flock`, which the system drops when the process dies, and a `Claim`."""

    _descriptor = -1

    def __init__(self, folder: Path, *, needs_flock: bool = True) -> None:
        self._folder, self._path = folder, folder / LOCK_FILE
        self.claim = Claim(folder)
        with _guard:
            _locks.add(self)
            self._descriptor = system.open_file(self._path, os.O_RDWR | os.O_CREAT)
        try:
            try:
                self._flock()
            except NoLocksError:
                if needs_flock:
                    raise
                self.claim = Claim(folder, scope=uuid.uuid4().hex)  # No other shares a lock.
            self.claim.make()
        except BaseException:
            self.release()
            raise

    def _flock(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _is_held(self._folder, self._descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise StoreLockedError(
                    f"{self._folder} is open for writing elsewhere; close that handle, "
                    "or read beside it with mode='r'"
                )
            time.sleep(_PATIENCE_SECONDS / 20)

    def folder(self, *, cached: bool = False) -> Path:
        """The folder, for a write. Were it deleted, another store might have taken its path.

        With `cached`, a takeover may be noticed late, which saves a trip over the network.
        """
        with suppress(FileNotFoundError):
            held = self._descriptor >= 0
            if held and os.path.samestat(os.lstat(self._path), os.fstat(self._descriptor)):
                self.claim.check(cached=cached)
                return self._folder
        message = (
            "The store or its lock file was moved, deleted or replaced while it was open, or a "
            "writer on another host has taken it over"
        )
        raise StoreMovedError(errno.ESTALE, message, str(self._folder))

    def release(self) -> None:
        with _guard:
            if self._descriptor >= 0:
                self.claim.withdraw()
                # Closing alone would leave it to a child that has not yet closed its copy.
                with suppress(OSError):
                    fcntl.flock(self._descriptor, fcntl.LOCK_UN)
                self.forget()

    def forget(self) -> None:
        """Close the descriptor. If it is a forked child's copy, the parent keeps the lock."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            self.claim.stop()
            os.close(descriptor)

    __del__ = forget


def has_writer(folder: Path) -> bool:
    """Whether a live process has the store open for writing."""
    try:
        with suppress(NoLocksError), system.opened(folder / LOCK_FILE) as descriptor:
            if _is_held(folder, descriptor, fcntl.LOCK_SH):
                return True
    except FileNotFoundError:
        return False
    return distant_writer(folder) is not None


def _is_held(folder: Path, descriptor: int, operation: int) -> bool:
    """Try to `flock` the file; say whether someone else's lock was in the way."""
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL):
            raise
        message = (
            "This file system has no file locks (flock), which a writer needs. Read with "
            "mode='r', write to a local disk with mirror= set to this folder, or mount it with "
            "locks (Lustre: -o flock or localflock)"
        )
        raise NoLocksError(error.errno, message, str(folder)) from None
    return False


def _leave_to_parent() -> None:
    """Close a forked child's descriptors, or they would hold the lock after the writer's death."""
    global _guard
    _guard = threading.RLock()
    for lock in list(_locks):
        lock.forget()


os.register_at_fork(
    before=lambda: _guard.acquire(),
    after_in_parent=lambda: _guard.release(),
    after_in_child=_leave_to_parent,
)
