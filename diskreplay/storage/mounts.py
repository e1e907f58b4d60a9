"""What differs between file systems: who shares their locks, and whether they copy on write."""

import ctypes
import fcntl
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path

from xxhash import xxh64_hexdigest

# The types that `statfs` gives.
BTRFS, OVERLAY, ZFS = 0x9123683E, 0x794C7630, 0x2FC12FC1
_EXT4, _XFS, _F2FS, _BCACHEFS, _TMPFS = 0xEF53, 0x58465342, 0xF2F52010, 0xCA451A4E, 0x01021994
_UNKNOWN = 0
_LOCAL_TYPES = {BTRFS, OVERLAY, ZFS, _EXT4, _XFS, _F2FS, _BCACHEFS, _TMPFS, _UNKNOWN}
LOCAL = "local"
_GET_FLAGS, _SET_FLAGS, _NO_COPY_ON_WRITE = 0x80086601, 0x40086602, 0x00800000
# `FS_IOC_FIEMAP` takes a header, and fills in the extents after it. Only their flags are read.
_LIST_EXTENTS, _HEADER, _EXTENT = 0xC020660B, struct.Struct("QQIII4x"), struct.Struct("40xI12x")
_MAX_EXTENTS, _SHARED = 256, 0x2000

_libc = ctypes.CDLL(None)


def type_of(path: Path) -> int:
    """The type of the file system that holds `path`. Only Linux is asked."""
    fields = (ctypes.c_ulong * 32)(_UNKNOWN)
    if sys.platform == "linux":
        _libc.statfs(os.fsencode(path), fields)
    return int(fields[0])


def lock_scope(folder: Path) -> str:
    """A name that two processes share only if each is sure to see the other's `flock` there."""
    if type_of(folder) in _LOCAL_TYPES:
        return LOCAL
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return xxh64_hexdigest(boot, seed=folder.stat().st_dev)


def _flags(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, _GET_FLAGS, bytes(4)), sys.byteorder)


def write_in_place(path: Path, descriptor: int) -> None:
    """`chattr +C` for an empty file. Btrfs would otherwise need new blocks for every write."""
    if type_of(path) in (BTRFS, OVERLAY):
        with suppress(OSError):  # An overlay is seldom on Btrfs.
            flags = _flags(descriptor) | _NO_COPY_ON_WRITE
            fcntl.ioctl(descriptor, _SET_FLAGS, flags.to_bytes(4, sys.byteorder))


def copies_on_write(path: Path, descriptor: int) -> bool:
    """Whether a write to this file needs free room, though its blocks are reserved."""
    kind = type_of(path)
    return kind == ZFS or (kind == BTRFS and not _flags(descriptor) & _NO_COPY_ON_WRITE)


def shares_blocks(descriptor: int) -> bool:
    """Whether a file has blocks in common with another, as after `cp` on XFS."""
    found = bytearray(_HEADER.pack(0, 1 << 62, 0, 0, _MAX_EXTENTS))
    found += bytes(_MAX_EXTENTS * _EXTENT.size)
    if sys.platform == "linux":
        with suppress(OSError):  # Many file systems list none.
            fcntl.ioctl(descriptor, _LIST_EXTENTS, found)
    return any(flags & _SHARED for (flags,) in _EXTENT.iter_unpack(found[_HEADER.size :]))
