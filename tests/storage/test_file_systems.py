"""Containers' and clusters' file systems: overlays, locks that do not reach, copies on write."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import socket
import subprocess
import time
import uuid
from contextlib import suppress

import numpy as np
import pytest

import diskreplay
from diskreplay import CorruptStoreError, StoreLockedError
from diskreplay.errors import StoreMovedError
from diskreplay.inspection.overview import info
from diskreplay.storage import allocator, claim, mounts, reader, system
from diskreplay.storage.lock import has_writer
from diskreplay.storage.statefile import read_state_file
from tests.storage.stores import (
    fork,
    ids_at,
    ids_in,
    in_child,
    opened,
    row,
    rows,
    status_of,
    wait_until,
)
from tests.storage.test_full_disk import fill, no_room


@pytest.fixture
def short_claims(monkeypatch):
    monkeypatch.setattr(claim, "_TOUCH_SECONDS", 0.02)
    monkeypatch.setattr(claim, "_EXPIRY_SECONDS", 0.5)


@pytest.fixture
def megabyte_chunks(monkeypatch):
    monkeypatch.setattr(allocator, "plan_chunk", lambda *_: (1000, 1 << 20))


@pytest.fixture
def hosts(mount, tmp_path):
    """One store's path on two mounts, neither of which sees the other's locks."""
    (tmp_path / "server").mkdir()
    return [mount.fuse(tmp_path / "server", "-o", "attr_timeout=0.05") / "store" for _ in "ab"]


def steps(start, stop):
    obs = np.arange(start, stop, dtype=float)
    return {"obs": obs, "next_obs": obs + 1, "reward": obs}


def killed_after(work):
    def die():
        _kept = work()
        os.kill(os.getpid(), signal.SIGKILL)

    assert status_of(fork(die)) == -signal.SIGKILL


@pytest.mark.parametrize("killed", [False, True])
def test_a_store_in_a_container_image_is_resumed_and_followed(mount, store, killed):
    def begin():
        buffer = opened(store / "baked")
        buffer.extend(steps(0, 20))
        buffer.write(3, reward=-3)
        return buffer if killed else buffer.close()

    killed_after(begin)
    path = mount.overlay(store) / "baked"
    with opened(path, mode="r") as early, opened(path, mode="r") as idle:
        assert len(early) == len(idle) == 20 and not any(mount.upper.iterdir())
        with opened(path) as writer:
            for step in range(20, 70):
                writer.extend(steps(step, step + 1))
                assert early[-1]["obs"] == writer[-1]["obs"] == step
            writer.write(30, reward=-30)
            assert early[30]["reward"] == -30
            writer.extend(steps(70, 5000))  # Into other chunks.
            expected = np.where(np.isin(range(5000), (3, 30)), -1, 1) * np.arange(5000)
            for buffer in (writer, early, idle, opened(path, mode="r")):
                assert (buffer[:]["reward"] == expected).all()
                assert buffer.episode_table()["length"].tolist() == [5000]
                buffer.verify()


def test_a_reader_follows_a_push_into_a_container_image(mount, store, tmp_path):
    with opened(store) as writer:
        writer.extend(rows(0, 3))
        writer.push(tmp_path / "image/copy")
        with opened(mount.overlay(tmp_path / "image") / "copy", mode="r") as copy:
            writer.extend(rows(3, 9))
            writer.push(copy.path)
            assert ids_in(copy) == list(range(9))


def test_a_writer_on_another_mount_is_refused(hosts, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "_TOUCH_SECONDS", 0.02)
    paths = [*hosts, tmp_path / "server/store"]
    for turn, path in enumerate(paths * 2):
        with opened(path) as buffer:
            buffer.extend(rows(60 * turn, 60 * turn + 60))
            buffer.commit()
            for other in set(paths) - {path}:
                with pytest.raises(StoreLockedError, match=f"on {socket.gethostname()}, through"):
                    opened(other)
                assert has_writer(other)
        assert not any(map(has_writer, paths))
    assert ids_at(hosts[0]) == ids_at(hosts[1]) == list(range(360))


def test_a_reader_on_another_mount_of_a_live_store_is_refused_but_at_a_checkpoint(hosts):
    opened(hosts[0]).close()
    early = opened(hosts[1], mode="r")
    with opened(hosts[0]) as buffer:
        buffer.extend(rows(0, 5))
        buffer.checkpoint("five")
        buffer.extend(rows(5, 9))
        with pytest.raises(StoreLockedError, match=r"through another mount.*at a checkpoint"):
            opened(hosts[1], mode="r")
        with pytest.raises(StoreLockedError, match="through another mount"):
            wait_until(lambda: len(early) < 0)
        assert ids_in(opened(hosts[1], mode="r", checkpoint="five")) == list(range(5))
        assert ids_in(opened(hosts[0], mode="r")) == list(range(9))


def test_of_writers_that_start_together_no_two_get_in(hosts, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "_TOUCH_SECONDS", 0.02)
    opened(hosts[0]).close()

    def contend(path):
        for _ in range(15):
            with suppress(StoreLockedError), opened(path) as buffer:
                (tmp_path / "inside").mkdir()
                buffer.add(row(len(buffer)))
                (tmp_path / "inside").rmdir()

    children = [fork(lambda path=path: contend(path)) for path in hosts]
    assert list(map(status_of, children)) == [0, 0] and ids_at(hosts[0])


def test_a_killed_writers_store_opens_at_once_on_its_mount_or_a_local_disk(
    hosts, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(claim.Claim, "_outwait", lambda *_: pytest.fail("it waited"))
    for path in (hosts[0], store):
        killed_after(lambda path=path: (buffer := opened(path), buffer.add(row(0))))
    for path in (hosts[0], shutil.copytree(store, tmp_path / "copy"), store):
        with opened(path) as buffer:
            assert buffer.add(row(1)) == 1
        assert not list(path.glob(".writer*"))


def test_another_host_takes_over_from_a_killed_writer(hosts, short_claims):
    killed_after(lambda: (buffer := opened(hosts[0]), buffer.extend(rows(0, 9)), buffer.commit()))
    with opened(hosts[1]) as buffer:
        buffer.extend(rows(9, 20))
    assert ids_at(hosts[0]) == list(range(20)) and not list(hosts[0].glob(".writer*"))


def test_a_paused_writer_that_was_taken_over_can_do_no_harm(hosts, tmp_path, short_claims):
    def pause_and_go_on():
        buffer = opened(hosts[0])
        buffer.extend(rows(0, 5))
        buffer.commit()
        os.kill(os.getpid(), signal.SIGSTOP)
        with suppress(OSError):
            buffer.extend(rows(100, 105))
        for chunk in hosts[0].glob("*.h5"):
            system.sync_file(chunk)
        for write in (buffer.commit, buffer.clear, buffer.close):
            with pytest.raises(OSError, match="another host has taken it over"):
                write()

    child = fork(pause_and_go_on)
    try:
        assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
        with pytest.raises(diskreplay.SchemaError):  # A takeover that stops part-way.
            opened(hosts[1], 7)
        opened(hosts[1]).close()
        buffer = opened(hosts[1])
        buffer.extend(rows(5, 10))
        buffer.commit()
    finally:
        os.kill(child, signal.SIGCONT)
    assert status_of(child) == 0
    buffer.close()
    assert ids_at(tmp_path / "server/store") == list(range(10))


@pytest.mark.parametrize("new_writer_works", [False, True])
def test_a_writer_that_is_paused_just_after_any_check_of_its_claim_does_no_harm(
    in_memory, monkeypatch, new_writer_works
):
    def take_over():
        with opened(path) as new:
            if new_writer_works:
                new.extend(rows(len(new), 150))
                new.label(0, good=True)
                new.checkpoint("mine")
            # The files as a kill would leave them.
            expected.update(ids=ids_in(new), state=(path / "state").read_bytes())
        if not new_writer_works:
            (path / "state").write_bytes(expected["state"])
        expected["writer"] = read_state_file(path).state.writer

    def check_and_pause(self, **options):
        check(self, **options)
        if self is old_claim and next(checks) == pause_at:
            take_over()

    check, old_claim = claim.Claim.check, None
    monkeypatch.setattr(claim.Claim, "check", check_and_pause)
    monkeypatch.setattr(claim, "_EXPIRY_SECONDS", 0)
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(mounts, "lock_scope", lambda _: uuid.uuid4().hex)
    monkeypatch.setattr(allocator.Allocator, "order", lambda *_: None)  # So one thread does it all.
    for pause_at in itertools.count():
        path, checks, expected = in_memory / str(pause_at), itertools.count(), {}
        with suppress(StoreMovedError), opened(path) as old:
            old.extend(rows(0, 2))
            old.add_field("score", diskreplay.Field("f4", ()))
            old.end_episode()
            old_claim = old.store.writer._folder_lock.claim
            old.write(0, score=1)
            old.extend(rows(2, 60))
            old.commit()
            old_claim = None
        if not expected:
            break
        assert read_state_file(path).state.writer == expected["writer"]
        assert ids_at(path) == expected["ids"]
        if new_writer_works:
            with opened(path) as buffer:
                buffer.restore("mine")
                assert buffer.episode_table()["good"][0]
    assert pause_at > 8


def test_a_claim_in_a_restored_folder_is_outwaited_briefly_if_old_and_with_a_word_if_not(
    store, tmp_path, short_claims, monkeypatch, caplog
):
    monkeypatch.setattr(claim, "_BRIEF_SECONDS", 0.05)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(mounts, "lock_scope", lambda _: "elsewhere")
        killed_after(lambda: (buffer := opened(store), buffer.extend(rows(0, 9))))
    for age in (3600, 0):
        copy = shutil.copytree(store, tmp_path / str(age))
        os.utime(*copy.glob(".writer-*"), (time.time() - age,) * 2)
        with opened(copy) as buffer:
            buffer.extend(rows(9, 20))
        assert ids_at(copy) == list(range(20)) and not list(copy.glob(".writer*"))
        assert ("waiting up to 0.5 s" in caplog.text) == (age == 0)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_a_store_is_read_but_not_written(store, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    with opened(store) as buffer:
        buffer.add(row(0))
    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(OSError, match=r"no file locks \(flock\).*mode='r'.*mirror="):
        opened(store)
    assert ids_at(store) == [0] and info(store)["rows"] == 1


def test_without_maps_the_error_says_what_to_do(mount, store):
    with opened(store / "old") as buffer:
        buffer.add(row(0))
    disk = mount.fuse(store, "-o", "direct_io")
    for use in (opened, info, lambda path: opened(path.parent / "new")):
        with pytest.raises(OSError, match=r"no shared memory maps.*direct_io.*local disk"):
            use(disk / "old")
    assert ids_at(store / "old") == [0]


# On a full Btrfs, a write across two pages can wait for room, so there the rows lie in one page.
@pytest.mark.parametrize(("kind", "frame"), [("xfs", 1000), ("btrfs", 8)])
def test_writes_after_a_commit_need_no_more_room(mount, kind, frame):
    def work():
        with opened(disk / "store") as buffer:
            buffer.extend(rows(0, 2, frame))
            buffer.add_field("score", diskreplay.Field("f4", ()))
            buffer.write(0, score=1)
            buffer.commit()
            fill(disk)
            for id in range(2, 8):
                buffer.write(0, score=id)
                buffer.add(row(id, frame))
                buffer.commit()

    disk = getattr(mount, kind)()
    in_child(work)
    assert ids_at(disk / "store") == list(range(8))


def test_a_copy_that_shares_its_blocks_gets_its_own_before_it_is_written(mount, megabyte_chunks):
    def work():
        with opened(disk / "copy") as buffer:
            ballast = fill(disk)
            with no_room():
                buffer.extend(rows(2, 900))
            os.truncate(ballast, 0)  # XFS frees a deleted file's blocks only later.
            buffer.add(row(2))
            fill(disk)
            buffer.extend(rows(3, 900))

    disk = mount.xfs()
    with opened(disk / "store") as buffer:
        buffer.extend(rows(0, 2))
    for chunk in buffer.path.glob("*.h5"):  # Only blocks that have been written are shared.
        chunk.write_bytes(chunk.read_bytes())
    subprocess.run(["cp", "-r", "--reflink=always", disk / "store", disk / "copy"], check=True)
    in_child(work)
    assert ids_at(disk / "copy") == list(range(900))


def test_on_btrfs_a_store_leaves_room_for_the_writes_to_its_last_chunks(mount, megabyte_chunks):
    with opened(mount.btrfs() / "store") as buffer:
        with no_room():
            while True:
                buffer.extend(rows(len(buffer), len(buffer) + 500))
        buffer.commit()
        assert len(ids_in(buffer)) > 2000 and fill(buffer.path.parent).stat().st_size > 2 << 20


@pytest.mark.filterwarnings("error")
def test_a_store_that_btrfs_copies_on_write_is_warned_of(mount, store):
    disk = mount.btrfs()
    for path in (store, disk / "own"):
        with opened(path) as buffer:
            buffer.add(row(0))
    with pytest.warns(UserWarning, match=r"SIGBUS.*chattr \+C"):
        opened(shutil.copytree(store, disk / "copied")).close()
    (disk / "cured").mkdir()
    subprocess.run(["chattr", "+C", disk / "cured"], check=True)
    opened(shutil.copytree(disk / "copied", disk / "cured/store")).close()


def test_links_are_followed_only_when_asked_only_so_far_and_only_to_read(
    store, tmp_path, monkeypatch
):
    with opened(store) as buffer:
        buffer.extend(rows(0, 50))
        buffer.label(0, good=True)
        buffer.prioritized().update([0], [2.0])
        buffer.checkpoint()
    size, blobs = info(store)["bytes"], tmp_path / "cache/blobs"
    blobs.mkdir(parents=True)
    for number, file in enumerate(list(store.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../cache/blobs/{number}")
    before = {file: file.read_bytes() for file in blobs.iterdir()}

    def refused(mode):
        with pytest.raises(CorruptStoreError, match=r"a link to.*DISKREPLAY_LINKS_UNDER.*cp -rL"):
            opened(store, mode=mode)

    refused("r")
    monkeypatch.setenv("DISKREPLAY_LINKS_UNDER", f":{tmp_path}/cach")
    refused("r")
    monkeypatch.setenv("DISKREPLAY_LINKS_UNDER", f"{tmp_path}/other:{tmp_path}/cache")
    assert ids_at(store) == list(range(50)) and info(store)["bytes"] == size
    assert opened(store, mode="r").episode_table()["good"].tolist() == [True]
    refused("a")
    assert {file: file.read_bytes() for file in blobs.iterdir()} == before
    opened(shutil.copytree(store, tmp_path / "copy")).close()
    blob = (store / "state").resolve()
    blob.symlink_to(blob.rename(tmp_path / "outside"))
    refused("r")


def test_a_reader_takes_up_a_published_row_by_an_acquire_load(store, monkeypatch):
    acquire, loads = reader.acquire32, []
    monkeypatch.setattr(reader, "acquire32", lambda at: loads.append(at) or acquire(at))
    with opened(store) as writer, opened(store, mode="r") as follower:
        for id in range(2):  # Into a new chunk, and then within it.
            writer.add(row(id))
            assert len(follower) == id + 1
            assert loads[-1] == follower.store.reader.current.table.chunks[1].record_address(id) + 8
