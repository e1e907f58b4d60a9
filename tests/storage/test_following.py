"""A reader that is kept sees what a new one would, and holds no more than it needs."""

import os
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import pytest

from diskreplay import StoreMovedError
from diskreplay.mirror.source import FolderSource
from diskreplay.storage import background, statefile, system
from diskreplay.storage.extents import ExtentTable
from tests.helpers import PATIENCE, settle
from tests.storage.stores import fork, held, ids_in, opened, rows, status_of, wait_until


@pytest.mark.parametrize("again", ["another", "a copy", "nothing"])
def test_a_reader_of_a_deleted_store_raises(store, tmp_path, again):
    with opened(store) as buffer:
        buffer.extend(rows(0, 5))
    shutil.copytree(store, tmp_path / "copy")
    reader = opened(store, mode="r")
    view = reader.sequences(2)
    view.sample(1)
    shutil.rmtree(store)
    if again == "another":
        opened(store).close()
    elif again == "a copy":
        shutil.copytree(tmp_path / "copy", store)
    with pytest.raises(StoreMovedError, match="open it again"):
        wait_until(lambda: view.sample(1) is None, 30)
    with pytest.raises(StoreMovedError):
        len(reader)


CALLS = {
    "restore": lambda buffer: buffer.restore("three"),
    "pop": lambda buffer: buffer.pop(),
    "resize": lambda buffer: buffer.resize(2),
    "attrs": lambda buffer: buffer.attrs.update(seen=True),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_reader_follows_a_writer_that_is_killed_as_it_writes_its_state(store, call):
    with opened(store) as buffer:
        buffer.extend(rows(0, 3))
        buffer.checkpoint("three")
        buffer.extend(rows(3, 9))
        buffer.checkpoint("nine")
    reader = opened(store, mode="r")
    (ready, tell), (wait, go) = os.pipe(), os.pipe()

    def work():
        buffer, write = opened(store), system.write

        def write_and_die(descriptor, data, offset):
            if offset >= statefile.PAGE:
                os.write(tell, b".")
                os.read(wait, 1)
            write(descriptor, data, offset)
            if offset >= statefile.PAGE:
                os.kill(os.getpid(), signal.SIGKILL)

        system.write = write_and_die
        CALLS[call](buffer)

    child = fork(work)
    os.read(ready, 1)
    before = reader.version
    os.write(go, b".")
    assert status_of(child) == -signal.SIGKILL
    fresh = opened(store, mode="r")
    assert before != reader.version == fresh.version and ids_in(reader) == ids_in(fresh)
    for descriptor in (ready, tell, wait, go):
        os.close(descriptor)


def test_a_forked_child_holds_no_chunk_until_it_reads(store, small_chunks, monkeypatch):
    with opened(store, 50) as buffer, opened(store, mode="r") as reader:
        buffer.extend(rows(0, 80))
        buffer.write(70, id=70)
        buffer.commit()
        views = [buffer.sequences(2).prioritized(), reader.where(rows=lambda r: r["id"] > 60)]
        for view in views:
            view.sample(4)
        views[0].update([60], [2.0])
        buffer.commit()
        is_syncing, forked = threading.Event(), threading.Event()
        owner, name = (os, "fdatasync") if hasattr(os, "fdatasync") else (system, "sync_file")
        monkeypatch.setattr(owner, name, lambda _: (is_syncing.set(), forked.wait()))
        buffer.extend(rows(80, 90))
        buffer.store.writer.background.hurry()
        is_syncing.wait(PATIENCE)
        settle()

        def work():
            assert not [entry for entry in held(store) if "chunk" in entry or "revisions" in entry]
            assert ids_in(buffer) == list(range(40, 90))
            assert [len(view) for view in views] == [49, 29]

        child = fork(work)
        forked.set()
        assert status_of(child) == 0


@pytest.mark.parametrize("thread", ["commit", "file"])
def test_a_fork_waits_for_a_thread_that_holds_maps(store, monkeypatch, thread):
    is_holding, is_forking, forked = (threading.Event() for _ in range(3))
    evicted, spare = ExtentTable.evicted, background.Spare()

    def stall(table, first):
        is_holding.set()
        is_forking.wait(PATIENCE)
        return evicted(table, first)

    with opened(store, 50) as buffer:
        buffer.extend(rows(0, 20))
        clock = SimpleNamespace(monotonic=lambda: is_forking.set() or 0, sleep=time.sleep)
        monkeypatch.setattr(background, "time", clock)
        monkeypatch.setattr(system, "sync_file", lambda _: forked.wait(PATIENCE))
        if thread == "commit":
            monkeypatch.setattr(ExtentTable, "evicted", stall)
            buffer.store.writer.background.hurry()
        else:
            spare.order(lambda: stall(buffer.store.latest().table, 0), [])
        assert is_holding.wait(PATIENCE)
        child = fork(lambda: holds_no_chunk(store))
        is_forking.set()
        forked.set()
    assert status_of(child) == 0


def test_forks_wait_only_once_for_work_that_is_stalled(monkeypatch):
    naps = []
    clock = SimpleNamespace(monotonic=lambda: len(naps), sleep=naps.append)
    monkeypatch.setattr(background, "time", clock)
    children = background.holding_maps(lambda: [fork(lambda: None) for _ in range(3)])
    assert list(map(status_of, children)) == [0, 0, 0] and len(naps) == 1


def holds_no_chunk(store):
    assert not [entry for entry in held(store) if "chunk" in entry]


def test_a_child_that_is_forked_during_a_push_holds_no_chunk(store, tmp_path, monkeypatch):
    is_pushing, forked = threading.Event(), threading.Event()
    monkeypatch.setattr(FolderSource, "verify", lambda *_: (is_pushing.set(), forked.wait()))

    with opened(store, 50) as buffer:
        buffer.extend(rows(0, 20))
    with opened(store, mirror=tmp_path / "far", mirror_every=0.01):
        assert is_pushing.wait(PATIENCE)
        child = fork(lambda: holds_no_chunk(store))
        forked.set()
    assert status_of(child) == 0
