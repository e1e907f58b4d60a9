"""A full disk, a limit on file size, and syncs that fail."""

import errno
import os
import resource
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from diskreplay import ReplayBuffer
from diskreplay.sampling.priorities import parse
from diskreplay.storage import system
from diskreplay.storage.statefile import read_state_file
from tests.helpers import settle
from tests.storage.stores import ids_at, ids_in, in_child, opened, row, rows, wait_until


@pytest.fixture(params=["tmpfs", "ext4", "xfs", "btrfs", "overlay", "fuse"])
def disk(request, mount):
    return getattr(mount, request.param)()


def fill(disk, leaving=0):
    settle()
    ballast = disk / "ballast"
    with open(ballast, "ab", buffering=0) as file:
        for size in (1 << 16, 1 << 10) * 2:
            with suppress(OSError):
                while True:
                    file.write(bytes(size))
            os.fsync(file.fileno())
        file.truncate(file.tell() - leaving)
    return ballast


@contextmanager
def no_room(code=errno.ENOSPC):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno == code


def priorities_of(buffer):
    return parse(buffer.prioritized().state_dict()["priorities"][0])[1].tolist()


@pytest.mark.parametrize("count", [1, 700])
def test_a_full_disk_fails_the_call_and_nothing_else(disk, count):
    with opened(disk / "store") as buffer:
        ballast, end = fill(disk, leaving=2 << 20), 0
        with no_room():
            while True:
                buffer.add(row(end)) if count == 1 else buffer.extend(rows(end, end + count))
                end += count
        assert end and ids_in(buffer) == ids_at(disk / "store") == list(range(end))
        buffer.commit()
        ballast.unlink()
        buffer.extend(rows(end, end + 700))
    assert ids_at(disk / "store") == list(range(end + 700))


def test_a_store_opens_and_makes_room_on_a_full_disk(disk):
    with opened(disk / "store") as buffer:
        buffer.extend(rows(0, 1000))
        buffer.checkpoint("old")
        buffer.clear()
        buffer.add(row(1000))
    fill(disk)
    with opened(disk / "store") as buffer:
        buffer.prioritized().update([1000], [5.0])
        with no_room():
            buffer.commit()
        buffer.delete_checkpoint("old")
    with opened(disk / "store") as buffer:
        assert ids_in(buffer) == [1000] and priorities_of(buffer) == [5]


def test_edits_that_find_no_room_change_nothing(disk):
    with opened(disk / "store") as buffer:
        buffer.extend(rows(0, 3))
        buffer.prioritized().update([0, 1, 2], [3.0, 2.0, 0.5])
        ballast = fill(disk)
        for call in (buffer.pop, buffer.checkpoint, lambda: buffer.resize(2)):
            with no_room():
                call()
        assert priorities_of(buffer) == [3, 2, 0.5] and not buffer.checkpoints()
        assert ids_in(buffer) == ids_at(disk / "store") == [0, 1, 2]
        ballast.unlink()
    assert priorities_of(opened(disk / "store", mode="r")) == [3, 2, 0.5]


def test_a_state_file_that_cannot_grow_stays_whole(disk):
    with opened(disk / "store") as buffer:
        buffer.add(row(0))
        for leaving in (5, 6, 7):
            ballast = fill(disk, leaving << 10)
            with no_room():
                buffer.attrs["long"] = "x" * 100_000
            assert ids_at(disk / "store") == [0] and not buffer.attrs
        ballast.unlink()
        buffer.attrs["long"] = "x" * 100_000


def test_creating_a_store_on_a_full_disk_can_be_tried_again(disk):
    ballast = fill(disk, 4096)
    with no_room():
        opened(disk / "store")
    ballast.unlink()
    with opened(disk / "store", mode="x") as buffer:
        assert buffer.add(row(0)) == 0


@pytest.mark.parametrize("limit", [0, 100_000])
def test_a_limit_on_file_size(store, limit):
    def work():
        with opened(store) as buffer:
            buffer.add(row(0))
            soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
            try:
                with no_room(errno.EFBIG):
                    buffer.extend(rows(1, 3000))
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
            assert ids_in(buffer) == [0]
            buffer.extend(rows(1, 3000))

    in_child(work)
    assert ids_at(store) == list(range(3000))


def test_a_background_commit_bounds_the_loss(store, eager_commits):
    with opened(store) as buffer:
        buffer.extend(rows(0, 5))
        wait_until(lambda: read_state_file(store).state.contents.end == 5)


def test_a_background_commit_that_finds_no_room_makes_the_next_write_raise(disk, eager_commits):
    with opened(disk / "store") as buffer:
        buffer.add(row(0))
        ballast = fill(disk)
        buffer.prioritized().update([0], np.array([2.0]))
        wait_until(lambda: buffer.store.writer._background_error)
        with no_room():
            buffer.add(row(1))
        ballast.unlink()
    assert ids_at(disk / "store") == [0]


def test_after_a_failed_sync_every_write_raises_until_the_store_is_reopened(
    store, eager_commits, monkeypatch
):
    def fail(path):
        raise OSError(errno.EIO, "Input/output error")

    buffer = opened(store)
    buffer.add(row(0))
    buffer.commit()
    with monkeypatch.context() as patch:
        patch.setattr(system, "sync_file", fail)
        buffer.add(row(1))
        wait_until(lambda: buffer.store.writer._background_error)
    for write in (lambda: buffer.add(row(2)), buffer.commit, buffer.clear, buffer.close):
        with pytest.raises(OSError, match=r"a commit failed.*reopen") as caught:
            write()
        assert caught.value.errno == errno.EIO
    with opened(store) as buffer:
        buffer.add(row(2))
    assert ids_at(store) == [0, 1, 2]


def test_running_out_of_descriptors_does_not_end_the_handle(store):
    def work():
        with opened(store) as buffer:
            buffer.add(row(0))
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            with no_room(errno.EMFILE):
                buffer.commit()
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            buffer.add(row(1))

    in_child(work)
    assert ids_at(store) == [0, 1]


def test_a_full_disk_fails_a_revision_and_nothing_else(disk):
    with ReplayBuffer(disk / "store", output="numpy") as buffer:
        buffer.extend(small=np.zeros(50), large=np.zeros((50, 1000)))
        buffer.write(0, small=1)
        ballast = fill(disk)
        with no_room():
            buffer.write(range(50), small=2, large=np.ones(1000))
        assert (buffer[:]["small"].sum(), buffer[:]["large"].sum()) == (1, 0)
        ballast.unlink()
        buffer.write(range(50), small=2, large=np.ones(1000))
        assert (buffer[:]["small"].sum(), buffer[:]["large"].sum()) == (100, 50_000)


@pytest.mark.parametrize("edit", [lambda buffer: buffer.pop(), lambda buffer: buffer.resize(2000)])
def test_an_edit_refused_for_its_priorities_leaves_the_ways_out_open(disk, edit):
    with ReplayBuffer(disk / "store", output="numpy") as buffer:
        buffer.extend(x=np.arange(5000))
        buffer.prioritized().update([0], [2])
        buffer.checkpoint("a")
        buffer.extend(x=[1, 2])
    with ReplayBuffer(disk / "store", output="numpy") as buffer:  # Now it has no spare chunk.
        fill(disk)
        with no_room():
            edit(buffer)
        buffer.commit()
        buffer.delete_checkpoint("a")
        buffer.clear()
