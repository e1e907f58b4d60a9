"""KeyboardInterrupt, signal handlers, the collector and other threads, at awkward moments."""

import gc
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path
from random import Random

import h5py
import numpy as np
import pytest

import diskreplay
from diskreplay import DiskReplayError
from diskreplay.storage import allocator, system
from diskreplay.storage.layout import Column, Layout
from diskreplay.storage.statefile import read_state_file
from diskreplay.storage.template import template_for
from tests.helpers import PATIENCE, run_python, settle
from tests.storage.stores import (
    held,
    ids_at,
    ids_in,
    in_child,
    opened,
    own_threads,
    row,
    rows,
    wait_until,
)
from tools.crash import workload
from tools.crash.checks import look, match, recovered
from tools.crash.model import Model
from tools.crash.rows import FRAMES
from tools.crash.workload import WEIGHTS, Handle, Script

PACKAGE = str(Path(diskreplay.__file__).parent)


def interrupted(work, point, handler):
    """Run `handler` at a point where Python would run a signal's. Gives the points passed."""
    passed = 0

    def profile(frame, event, argument):
        nonlocal passed
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            passed += 1
            if passed == point:
                handler()

    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return passed


def ctrl_c():
    raise KeyboardInterrupt


# An interrupt in a finalizer is dropped by Python itself, with a message.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "name", [name for name in WEIGHTS if name not in ("close", "start_afresh")]
)
def test_an_interrupted_call_is_whole_or_absent_and_writing_goes_on(in_memory, name, tries=12):
    random, handle = Random(name), Handle(FRAMES, in_memory / "store")
    with workload.small_chunks():
        script, points = Script(FRAMES, Model(30), random), 0
        script.calls[0].run(handle)
        for _ in range(tries):
            done = len(script.calls)
            for planned in ("add", "update", name):
                script.plan(planned)
            *earlier, last = script.calls[done:]
            for call in earlier:
                call.run(handle)
            point = random.randint(1, points) if points else 0
            points = max(points, interrupted(lambda: last.run(handle), point, ctrl_c))  # noqa: B023
            live = [model.committed() for model in script.models[-2:]]
            script.model = match(look(FRAMES, handle.buffer), live)
            handle.buffer.commit()
            recovered(FRAMES, handle.folder, [script.model], power_lost=False)
        handle.buffer.close()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_first_row_open_or_close_leaves_the_store_usable(in_memory):
    def life(path, buffers):
        buffers.append(opened(path))
        buffers[0].add(row(0))
        buffers[0].close()

    life(in_memory / "warm", [])
    points = interrupted(lambda: life(in_memory / "whole", []), 0, ctrl_c)
    for point in Random(0).sample(range(1, points), 80):
        path, buffers = in_memory / str(point), []
        interrupted(lambda: life(path, buffers), point, ctrl_c)  # noqa: B023
        if buffers and not buffers[0].store.writer._closed:
            buffers[0].add(row(len(buffers[0])))
        for buffer in buffers:
            buffer.close()
        with opened(path) as buffer:
            buffer.add(row(len(buffer)))
        assert ids_at(path) in ([0], [0, 1], [0, 1, 2])


def test_an_interrupt_while_a_chunk_is_laid_out_stays_an_interrupt():
    lay_out = partial(template_for, Layout([Column("a")]), b"schema", 1000)
    points = interrupted(partial(lay_out, 5000), 0, ctrl_c)
    for point in range(1, points):
        assert interrupted(partial(lay_out, 5000 + point), point, ctrl_c) == point


def test_a_chunk_that_is_still_being_made_at_an_interrupt_replaces_no_other(
    store, small_chunks, monkeypatch
):
    create, slow = allocator.create_chunk, [True]

    def create_slowly(*arguments):
        if threading.current_thread().name == "diskreplay-file" and slow and slow.pop():
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
        return create(*arguments)

    with opened(store) as buffer:
        buffer.add(row(0))
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            monkeypatch.setattr(allocator, "create_chunk", create_slowly)
            buffer.extend(rows(1, 50))
            wait_until(lambda: False, 60)
        signal.signal(signal.SIGINT, before)
        buffer.extend(rows(len(buffer), 60))
        settle()
    assert ids_at(store) == list(range(60))


def test_a_write_from_a_signal_handler_works_or_is_refused(in_memory, small_chunks):
    outcomes = set()

    def handler():
        try:
            buffer.add(a=-1, b=-1)
            buffer.checkpoint()
            outcomes.add("written")
        except DiskReplayError as error:
            assert "signal handler" in str(error)
            outcomes.add("refused")

    with opened(in_memory / "store") as buffer:
        buffer.add(a=0, b=0)
        for point in range(1, interrupted(lambda: buffer.add(a=1, b=1), 0, handler) + 1):
            interrupted(lambda: buffer.add(a=1, b=1), point, handler)
        buffer.verify()
        assert buffer[:]["a"].tolist() == buffer[:]["b"].tolist()
    assert outcomes == {"written", "refused"}


class Intruder:
    """A value that runs a handler while it is being read."""

    def __init__(self, handler):
        self.handler = handler

    def __array__(self, dtype=None, copy=None):
        self.handler()
        return np.array(1)


def test_close_from_a_signal_handler_in_the_middle_of_add(store, eager_commits):
    def work():
        buffer = opened(store)
        buffer.add(a=0)
        with pytest.raises(DiskReplayError, match="closed"):
            buffer.add(a=Intruder(lambda: (time.sleep(0.05), buffer.close())))
        assert len(opened(store)) == 1

    in_child(work)


def test_a_checkpoint_from_a_signal_handler_in_the_middle_of_a_priority_update(
    store, eager_commits
):
    def work():
        buffer = opened(store)
        buffer.extend(rows(0, 2))
        buffer.prioritized().update([0], [2])
        buffer.commit()
        with buffer.store.priorities.lock:
            buffer.prioritized().update([0], [3])
            time.sleep(0.05)  # The commit thread now wants this lock.
            buffer.checkpoint("saved")

    in_child(work)
    assert opened(store, mode="r").checkpoints() == ["saved"]


def test_a_dropped_handle_commits_and_lets_go(store):
    threads = own_threads()
    buffer = opened(store)
    buffer.extend(rows(0, 500))
    del buffer
    gc.collect()
    assert read_state_file(store).state.contents.end == 500
    wait_until(lambda: own_threads() <= threads and gc.collect() >= 0 and not held(store))


def test_the_collector_may_drop_a_handle_while_a_lock_that_it_needs_is_held(store, monkeypatch):
    monkeypatch.setattr("diskreplay.storage.background._CLOSE_SECONDS", 0.05)

    def work():
        buffer = opened(store)
        buffer.add(row(0))
        with buffer.store.writer.chunk_writer.allocator._spare._making:
            del buffer
            gc.collect()
        wait_until(lambda: not held(store / "lock"))

    in_child(work)
    assert ids_at(store) == [0]


def test_rows_can_be_added_while_the_caller_holds_the_lock_of_h5py(store, tmp_path):
    def work():
        with h5py.File(tmp_path / "episodes.h5", "w") as file, opened(store) as buffer:
            for episode in range(4):
                file[f"episode-{episode}"] = np.arange(1000 * episode, 1000 * (episode + 1))
            for _, ids in file.items():
                for start in ids[::100]:
                    buffer.extend(rows(start, start + 100))
                    time.sleep(0.001)

    in_child(work)
    assert ids_at(store) == list(range(4000))


def test_a_handle_left_open_at_exit_commits(store):
    code = "import sys, diskreplay; b = diskreplay.ReplayBuffer(sys.argv[1]); b.add(a=1)"
    run_python("-c", code, store)
    assert read_state_file(store).state.contents.end == 1


def test_a_closed_handle_keeps_no_descriptor_map_or_thread(store, small_chunks):
    threads = own_threads()
    with opened(store, 50) as writer, opened(store, mode="r") as reader:
        writer.extend(rows(0, 100))
        writer.checkpoint()
        assert ids_in(reader) == ids_in(writer) == list(range(50, 100))
        assert held(store)
    wait_until(lambda: own_threads() <= threads and not held(store))


def test_appends_do_not_wait_for_the_background_commit(store, eager_commits, monkeypatch):
    syncing, go_on, sync = threading.Event(), threading.Event(), system.sync_file

    def stall(path):
        if threading.current_thread().name == "diskreplay-commit" and path.suffix == ".h5":
            syncing.set()
            assert go_on.wait(PATIENCE)
        sync(path)

    monkeypatch.setattr(system, "sync_file", stall)
    with opened(store) as buffer:
        buffer.add(row(0))
        assert syncing.wait(PATIENCE)
        buffer.extend(rows(1, 300))
        buffer.attrs["late"] = 1
        go_on.set()
        wait_until(lambda: read_state_file(store).state.contents.end == 300)
        assert opened(store, mode="r").attrs == {"late": 1}
    assert ids_at(store) == list(range(300))


def test_threads_write_edit_and_sample_together(in_memory, small_chunks, eager_commits):
    errors = []

    def repeat(call):
        try:
            for _ in range(60):
                call()
        except Exception as error:
            errors.append(error)

    def sample():
        batch = view.sample(8)
        assert (batch["obs"][:, 0] == batch["id"] % 251).all()
        view.update(batch.ids, np.full(8, 2.0))

    with opened(in_memory / "store", 40) as buffer:
        buffer.extend(rows(0, 40))
        view = buffer.prioritized()
        calls = (
            lambda: buffer.extend(rows(0, 9)),
            lambda: (buffer.add(row(7)), buffer.pop()),
            lambda: (buffer.checkpoint("a"), buffer.restore("a")),
            sample,
        )
        threads = [threading.Thread(target=repeat, args=[call], daemon=True) for call in calls]
        for thread in threads:
            thread.start()
        wait_until(lambda: not any(thread.is_alive() for thread in threads))
        buffer.verify()
    assert not errors
