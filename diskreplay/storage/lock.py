"""One writer per store."""

import fcntl
import os
import threading
import time
from pathlib import Path

from diskreplay.errors import StoreLockedError
from diskreplay.storage import system

LOCK_FILE = "lock"
# Long enough to outlast `has_writer`, or a child that was forked a moment ago.
_PATIENCE_SECONDS = 0.1

_descriptors: dict["WriterLock", int] = {}
_guard = threading.RLock()


class WriterLock:
    """An exclusive `flock`, which the system drops when the process dies."""

    def __init__(self, folder: Path) -> None:
        with _guard:
            _descriptors[self] = system.open_file(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            while system.is_held(_descriptors[self], fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise StoreLockedError(
                        f"{folder} is open for writing elsewhere; close that handle, "
                        "or read beside it with mode='r'"
                    )
                time.sleep(_PATIENCE_SECONDS / 20)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        with _guard:
            if self in _descriptors:
                os.close(_descriptors.pop(self))


def has_writer(folder: Path) -> bool:
    """Whether a live process has the store open for writing."""
    try:
        with system.opened(folder / LOCK_FILE) as descriptor:
            return system.is_held(descriptor, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _leave_to_parent() -> None:
    # Closing a copy does not unlock. Kept, it would hold the lock after the writer's death.
    while _descriptors:
        os.close(_descriptors.popitem()[1])
    _guard._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(
    before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_leave_to_parent
)
