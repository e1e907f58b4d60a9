"""Mirrors on the file systems that clusters share, and on one that is full."""

import errno
import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from diskreplay import DiskReplayError, StoreLockedError, pull
from diskreplay.mirror import folder, source
from diskreplay.storage import claim
from tests.mirror.stores import held, held_at, opened, rows
from tests.storage.test_full_disk import fill


def test_a_mirror_needs_neither_shared_maps_nor_locks(mount, tmp_path, monkeypatch):
    disk, flock = mount.fuse(None, "-o", "direct_io"), fcntl.flock

    def refuse(descriptor, operation):
        if os.fstat(descriptor).st_dev == disk.stat().st_dev:
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", refuse)
    for job in range(2):
        with opened(tmp_path / str(job), mirror=disk / "copy") as buffer:
            buffer.extend(rows(5 * job, 5 * job + 5))
            buffer.write([job], score=-1.0)
            buffer.checkpoint()
            expected = held(buffer)
    assert held_at(disk / "copy") == expected and expected["x"] == list(range(10))


def test_pushes_from_two_hosts_take_turns(mount, tmp_path, monkeypatch):
    (tmp_path / "server").mkdir()
    options = "-o", "attr_timeout=0,entry_timeout=0"
    here, there = (mount.fuse(tmp_path / "server", *options) / "copy" for _ in "ab")
    with opened(tmp_path / "a", mirror=here) as buffer:
        buffer.extend(rows(0, 5))
    pull(there, tmp_path / "b")
    sending, freed = threading.Event(), threading.Event()

    def linger(self, file):
        sending.set()
        assert freed.wait(60)

    monkeypatch.setattr(claim, "_TOUCH_SECONDS", 0.02)
    monkeypatch.setattr(folder, "_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(source.FolderSource, "verify", linger)
    with opened(tmp_path / "a") as a, opened(tmp_path / "b") as b, ThreadPoolExecutor(1) as pool:
        a.extend(rows(5, 6))
        b.extend(rows(50, 60))
        first = pool.submit(a.push, here)
        assert sending.wait(60)
        with pytest.raises(StoreLockedError):
            b.push(there)
        freed.set()
        first.result()
        with pytest.raises(DiskReplayError, match="does not have"):
            b.push(there)
        assert held_at(there) == held(a)


def test_a_full_target_keeps_the_old_copy(mount, store):
    disk = mount.tmpfs()
    with opened(store, 200) as buffer:
        buffer.extend(rows(0, 10))
        buffer.push(disk / "copy")
        old = held(buffer)
        fill(disk)
        buffer.extend(rows(10, 500))
        with pytest.raises(OSError, match="No space"):
            buffer.push(disk / "copy")
        assert held_at(disk / "copy") == old
        for file in disk.iterdir():
            if file.is_file():
                file.unlink()
        buffer.push(disk / "copy")
        assert held_at(disk / "copy") == held(buffer)
