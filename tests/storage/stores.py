"""Small stores whose rows follow from their ids, and ways to look at a process."""

import os
import signal
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from diskreplay import ReplayBuffer
from tests.helpers import PATIENCE

FRAME = 1000


def rows(start, stop, frame=FRAME):
    ids = np.arange(start, stop)
    return {"id": ids, "obs": ((ids[:, None] + np.arange(frame)) % 251).astype(np.uint8)}


def row(id, frame=FRAME):
    return {name: values[0] for name, values in rows(id, id + 1, frame).items()}


def opened(path, capacity=None, **options):
    return ReplayBuffer(path, capacity, output="numpy", **options)


def ids_in(buffer):
    """The ids of a store's rows, each of which must be whole."""
    if not len(buffer):
        return []
    batch = buffer[:]
    start, stop = batch.ids[0], batch.ids[-1] + 1
    for name, values in rows(start, stop, batch["obs"].shape[1]).items():
        assert np.array_equal(batch[name], values)
    return batch.ids.tolist()


def ids_at(path):
    with opened(path, mode="r") as buffer:
        buffer.verify()
        return ids_in(buffer)


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.002)


def fork(work, seconds=PATIENCE):
    """Start `work` in a child, which dies if it hangs."""
    if child := os.fork():
        return child
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def in_child(work):
    assert status_of(fork(work)) == 0


@contextmanager
def running(work):
    """Run `work` in a child beside the block. It is killed at the end, and must last till then."""
    child = fork(work)
    try:
        yield child
    finally:
        os.kill(child, signal.SIGKILL)
        status = status_of(child)
    assert status == -signal.SIGKILL


def held(path):
    """The descriptors and maps that this process has under a path."""
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    maps = Path("/proc/self/maps").read_text().splitlines()
    return [entry for entry in (*links, *maps) if str(path) in entry]


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("diskreplay")}
