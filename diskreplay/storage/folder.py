"""Takes a folder for writing, and makes a store in it, or in place of the one that is there."""

import errno
import os
import warnings
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from diskreplay.errors import CorruptStoreError
from diskreplay.storage import checksummed_json, mounts, system
from diskreplay.storage.chunk import chunk_number
from diskreplay.storage.lock import LOCK_FILE, WriterLock
from diskreplay.storage.reader import INCOMING, holds_store
from diskreplay.storage.state import State
from diskreplay.storage.statefile import LIVE_CHANGES, STATE_FILE, create_state_file, map_live_words

_UNFINISHED_STATE = STATE_FILE + system.UNFINISHED


def lock_for_writing(folder: Path, mode: str, new: State) -> WriterLock:
    """The lock of a folder that holds a store. If the mode makes one, it has the state `new`."""
    new_parents = list(takewhile(lambda parent: not parent.exists(), folder.parents))
    folder.mkdir(parents=True, exist_ok=True)

    def makes_store() -> bool:
        return (mode == "w" and _is_replaceable(folder)) or is_vacant(folder, mode == "a")

    makes_store()  # It raises before the lock's file would litter a stranger's folder.
    lock = WriterLock(folder)
    try:
        if makes_store():
            _replace_state(folder, new)
        # Every time: an earlier writer may have died before it got this far.
        for entry in (folder, *new_parents):
            _sync_entry(entry)
        _warn_of_copy_on_write(folder)
    except BaseException:
        lock.release()
        raise
    return lock


def _is_replaceable(folder: Path) -> bool:
    """Whether the folder has a store, even a damaged one. A file's name alone proves nothing."""
    places = [(name, 0) for name in os.listdir(folder) if chunk_number(name) is not None]
    for name, offset in [(STATE_FILE, system.PAGE), (STATE_FILE, 2 * system.PAGE), *places]:
        with suppress(FileNotFoundError, CorruptStoreError), system.opened(folder / name) as file:
            if checksummed_json.peek(os.pread(file, checksummed_json.PREFIX_BYTES, offset))[1]:
                return True
    if places or os.path.lexists(folder / STATE_FILE):
        raise _not_a_store(folder)
    return False


def _replace_state(folder: Path, new: State) -> None:
    """One rename puts a new store in place of any old one, whose files the writer then deletes.

    Until then they do no harm: chunks and log entries count only if they bear the state's UUID.
    """
    old_words = None
    with suppress(OSError, CorruptStoreError):
        old_words = map_live_words(folder, writable=True)
    (folder / _UNFINISHED_STATE).unlink(missing_ok=True)
    create_state_file(folder, new)
    system.sync_folder(folder)  # Before any deletion, or a loss of power could leave neither.
    (folder / INCOMING).unlink(missing_ok=True)
    if old_words is not None:  # So that the old store's readers raise at their next call.
        old_words[LIVE_CHANGES] = abs(old_words[LIVE_CHANGES]) + 1


def _not_a_store(folder: Path) -> FileExistsError:
    message = "The folder holds other files, and no diskreplay store"
    return FileExistsError(errno.EEXIST, message, str(folder))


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
        raise _not_a_store(folder)
    return True
