"""Takes a folder for writing, makes a store in it, or deletes the store that is there."""

import errno
import os
import uuid
import warnings
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from diskreplay.storage import mounts, system
from diskreplay.storage.files import is_ours
from diskreplay.storage.lock import LOCK_FILE, WriterLock
from diskreplay.storage.reader import holds_store
from diskreplay.storage.state import Contents, State
from diskreplay.storage.statefile import STATE_FILE, create_state_file

_UNFINISHED_STATE = STATE_FILE + system.UNFINISHED


def lock_for_writing(
    folder: Path, *, exist_ok: bool, capacity: int | None, schema: dict[str, Any]
) -> WriterLock:
    new_parents = list(takewhile(lambda parent: not parent.exists(), folder.parents))
    folder.mkdir(parents=True, exist_ok=True)
    is_vacant(folder, exist_ok)  # Before the lock, whose file would litter a stranger's folder.
    lock = WriterLock(folder)
    try:
        if is_vacant(folder, exist_ok):
            (folder / _UNFINISHED_STATE).unlink(missing_ok=True)
            create_state_file(folder, State(uuid.uuid4().hex, schema, Contents(capacity)))
        # Every time: an earlier writer may have died before it got this far.
        for entry in (folder, *new_parents):
            _sync_entry(entry)
        _warn_of_copy_on_write(folder)
    except BaseException:
        lock.release()
        raise
    return lock


def _warn_of_copy_on_write(folder: Path) -> None:
    with system.opened(folder / STATE_FILE) as descriptor:
        if mounts.copies_on_write(folder, descriptor):
            warnings.warn(
                f"the files of {folder} are copy-on-write, so a full disk may end the process with "
                "SIGBUS, though no row is lost. Keep room free or, on Btrfs, copy the store into a "
                "folder that has `chattr +C`",
                stacklevel=5,
            )


def _sync_entry(folder: Path) -> None:
    # A mount point's parent may be on a file system that has no sync, and any may be unreadable.
    if not folder.is_mount():
        with suppress(PermissionError):
            system.sync_folder(folder.parent)


def is_vacant(folder: Path, exist_ok: bool) -> bool:
    names = {name for name in os.listdir(folder) if not name.startswith(".")}
    if holds_store(folder):
        if not exist_ok:
            raise FileExistsError(errno.EEXIST, "A store is already there", str(folder))
        return False
    if names - {LOCK_FILE, _UNFINISHED_STATE, "lost+found"}:
        message = "The folder holds other files, and no diskreplay store"
        raise FileExistsError(errno.EEXIST, message, str(folder))
    return True


def erase(folder: Path) -> None:
    """Delete a store. No file is read, so it may be damaged or half deleted.

    Raises:
        FileExistsError: The folder has files that are not a store's. Nothing was deleted.
        StoreLockedError: The store has a writer.
    """
    if not folder.exists() or not _files(folder):  # Before the lock, which makes a file.
        return
    lock = WriterLock(folder)
    try:
        for name in _files(folder):
            (folder / name).unlink()
        system.sync_folder(folder)
    finally:
        lock.release()


def _files(folder: Path) -> set[str]:
    names = {name for name in os.listdir(folder) if not name.startswith(".")}
    names -= {LOCK_FILE, "lost+found"}
    for name in sorted(names):
        stem = name.removesuffix(system.UNFINISHED)
        if not (is_ours(stem) or (stem == STATE_FILE and (folder / name).is_file())):
            message = f"Nothing was deleted, since {name!r} is no file of a store; move it out"
            raise FileExistsError(errno.EEXIST, message, str(folder))
    return names
