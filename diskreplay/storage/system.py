"""The system calls that durability rests on. Every sync and folder change goes through here."""

import ctypes
import errno
import fcntl
import mmap
import os
import stat
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from threading import current_thread, main_thread

import numpy as np
from numpy.typing import NDArray

from diskreplay.errors import CorruptStoreError
from diskreplay.storage import mounts

PAGE = 4096
UNFINISHED = ".tmp"
HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ, _FALLOC_UNSHARE = 22, 0x40
_LINKS = "DISKREPLAY_LINKS_UNDER"
_NO_MAPS = (
    "this file system has no shared memory maps (mmap), as with FUSE's direct_io. Copy the store "
    "to a local disk, and save it here with push or mirror="
)

# Python's own mmap keeps a descriptor for each map, which a large store would run out of.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


_copying = ContextVar("copying", default=False)


@contextmanager
def copying() -> Iterator[None]:
    """For maps that serve one push or pull.

    They may be private, and miss later writes: FUSE's `direct_io` has no shared ones. A forked
    child does not get them, since it could never free what another thread holds.
    """
    before = _copying.set(True)
    try:
        yield
    finally:
        _copying.reset(before)


def is_copying() -> bool:
    return _copying.get()


def _unmap(address: int, size: int, only_in: int | None) -> None:
    if only_in in (None, os.getpid()):  # In a child, another map may have taken its place.
        _libc.munmap(address, size)


class Map:
    """A shared map of a file. It lasts as long as this object or an array made from it."""

    def __init__(self, descriptor: int, size: int, *, writable: bool = False) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        self.address: int = _libc.mmap(None, size, protection, mmap.MAP_SHARED, descriptor, 0)
        if self.address == -1 and is_copying():
            self.address = _libc.mmap(None, size, protection, mmap.MAP_PRIVATE, descriptor, 0)
        if self.address == -1:
            code = ctypes.get_errno()
            unsupported = code in (errno.ENODEV, errno.ENOSYS, errno.EOPNOTSUPP)
            why = _NO_MAPS if unsupported else os.strerror(code)
            raise OSError(code, f"cannot map a file of the store: {why}")
        self.size = size
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (self.address, not writable),
        }
        only_in = None
        if sys.platform == "linux" and is_copying():
            _libc.madvise(self.address, size, mmap.MADV_DONTFORK)
            only_in = os.getpid()
        # Not at exit: a thread may still be reading then.
        weakref.finalize(self, _unmap, self.address, size, only_in).atexit = False

    def bytes(self) -> NDArray[np.uint8]:
        return np.asarray(self)

    def read_ahead(self, wanted: bool) -> None:
        """Whether a fault reads the pages around it: good for a scan, waste for a sample."""
        _libc.madvise(self.address, self.size, mmap.MADV_NORMAL if wanted else mmap.MADV_RANDOM)

    @contextmanager
    def reading_ahead(self, wanted: bool = True) -> Iterator[None]:
        if wanted:
            self.read_ahead(True)
        try:
            yield
        finally:
            if wanted:
                self.read_ahead(False)

    def prefault(self) -> None:
        """Hint that a new file be cached now, in huge pages, which are far quicker to fill.

        Small pages are left alone: once mapped for reading, each would fault again when written.
        """
        size = self.size - self.size % HUGE_PAGE
        if sys.platform == "linux" and not _libc.madvise(self.address, size, mmap.MADV_HUGEPAGE):
            _libc.madvise(self.address, min(size, 64 * HUGE_PAGE), _MADV_POPULATE_READ)


def followed(path: Path) -> Path:
    """Where a link leads, if that is under a folder that the user has allowed; or else `path`."""
    if (allowed := os.environ.get(_LINKS)) and path.is_symlink():
        target = Path(os.path.realpath(path))
        for folder in filter(None, allowed.split(os.pathsep)):
            if target.is_relative_to(os.path.realpath(os.path.expanduser(folder))):
                return target
    return path


def open_file(path: Path, flags: int = os.O_RDONLY) -> int:
    """Open a plain file. A link could leave the folder, and a pipe would hang."""
    source = followed(path) if flags == os.O_RDONLY else path
    try:
        descriptor = os.open(source, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
    except OSError as error:
        if error.errno not in (errno.ELOOP, errno.EISDIR, errno.ENXIO):
            raise
    else:
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return descriptor
        os.close(descriptor)
    if source.is_symlink():
        raise CorruptStoreError(
            f"{path} is not a plain file, but a link to {os.path.realpath(path)!r}. If you trust "
            f"the store, set the environment variable {_LINKS} to a folder that holds the links' "
            "targets, and open it with mode='r'. To write, copy it with its links followed (cp -rL)"
        )
    raise CorruptStoreError(f"{path} is not a plain file")


@contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = open_file(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def reserve(descriptor: int, size: int, start: int = 0) -> None:
    """Give the file real blocks up to `size`, so that a full disk is an error, not SIGBUS."""
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, start, size - start)
    else:
        for offset in range(os.fstat(descriptor).st_size, size, HUGE_PAGE):
            write(descriptor, bytes(min(HUGE_PAGE, size - offset)), offset)


def reserve_again(descriptor: int, size: int) -> None:
    """`reserve` for an old file. In a copy of a store it may have holes, or share its blocks."""
    whole = ctypes.c_int64(0), ctypes.c_int64(size)
    shared = mounts.shares_blocks(descriptor)
    failed = shared and _libc.fallocate(descriptor, _FALLOC_UNSHARE, *whole)
    if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(code, os.strerror(code))
    try:
        reserve(descriptor, size)
    except OSError:
        # A full XFS refuses even the blocks that a file has.
        if 512 * os.fstat(descriptor).st_blocks < size:
            raise


def write(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count


def _close_syncing() -> None:
    """A child that is forked during a sync would keep that file's disk space for ever."""
    while _syncing:
        os.close(_syncing.pop())


_syncing: set[int] = set()
os.register_at_fork(after_in_child=_close_syncing)


def sync_file(path: Path) -> None:
    """Make a file's contents durable, including what was written through a map."""
    with opened(path, os.O_RDWR) as descriptor, ExitStack() as stack:
        if current_thread() is not main_thread():  # Where an interrupt could leave it listed.
            stack.callback(_syncing.discard, descriptor)
            _syncing.add(descriptor)
        if sys.platform == "darwin":
            if os.fstat(descriptor).st_size:
                with mmap.mmap(descriptor, 0) as pages:
                    pages.flush()
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fdatasync(descriptor)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create_file(
    path: Path,
    size: int,
    pieces: Iterable[tuple[int, bytes | memoryview]],
    *,
    prepare: Callable[[int], object] = lambda descriptor: None,
    sync: bool = True,
) -> None:
    """Make a file of (offset, bytes) pieces. Under its name it is whole, or absent.

    `prepare` gets it while it is still empty. Without `sync`, a loss of power may leave it torn.
    """
    unfinished = path.with_name(path.name + UNFINISHED)
    try:
        with opened(unfinished, os.O_RDWR | os.O_CREAT | os.O_EXCL) as descriptor:
            mounts.write_in_place(unfinished, descriptor)
            reserve(descriptor, size)
            prepare(descriptor)
            for offset, data in pieces:
                write(descriptor, data, offset)
        if sync:
            sync_file(unfinished)
        os.rename(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def create_mapped(
    path: Path, size: int, check: Callable[[], object], pieces: Iterable[tuple[int, bytes]] = ()
) -> Map:
    """Make a file that is to be filled through a map, and return the map.

    `check` raises if another writer has taken over. One that does so later deletes the unfinished
    file, so this never replaces a file of that writer's.
    """
    maps = []

    def prepare(descriptor: int) -> None:
        check()
        if mounts.type_of(path.parent) in (mounts.BTRFS, mounts.ZFS):
            # ZFS, and Btrfs in older kernels, want free room for any write through a map. So see
            # that there is some, for this file and the one before. Their own count of it lags.
            reserve(descriptor, 3 * size, size)
            os.ftruncate(descriptor, size)
        maps.append(Map(descriptor, size, writable=True))
        maps[0].prefault()  # Before any write, whose small pages would be in the way.

    # A sync would queue behind all the rows being written. Its first commit does that instead.
    create_file(path, size, pieces, prepare=prepare, sync=False)
    return maps[0]
