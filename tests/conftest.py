"""Keeps each test from depending on chance, or on what ran before it in the same process."""

import atexit
import gc
import multiprocessing
import os
import random
import shutil
import sys
import tempfile

# OpenMP's threads do not survive a fork, and only spin beside the other tests' processes.
os.environ["OMP_NUM_THREADS"] = "1"
# Or each new process compiles the package's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import numpy as np
import pytest

from diskreplay import ReplayBuffer
from diskreplay.storage import background

# These leave threads and their locks behind (gRPC's, Arrow's, asyncio's), which can kill or stall
# a forked child. So they run after all the others, and may not fork.
LAST = ["ray", "viewer", "examples", "report", "mirror", "datasets"]
_MEMORY, _ROOM = "/dev/shm", 8 << 30

# Files go to memory, where a sync costs nothing. tests/storage uses the real disk.
# SB3, Ray and torch leave files in the temporary folder, some on import, so the run gets its own.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ.setdefault("DISKREPLAY_TEST_DISK", tempfile.gettempdir())
    roomy = os.path.isdir(_MEMORY) and shutil.disk_usage(_MEMORY).free > _ROOM
    tempfile.tempdir = tempfile.mkdtemp(dir=_MEMORY if roomy else None)
    os.environ["TMPDIR"] = tempfile.tempdir
    atexit.register(shutil.rmtree, tempfile.tempdir, ignore_errors=True)

# Or a call to Ray would start an instance that is not on loopback. See tests/ray/loopback.py.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

# All that NumPy seeds from the system, as for an unseeded buffer or env, draws from this.
_entropy = random.Random()
np.random.bit_generator.randbits = _entropy.getrandbits
os.register_at_fork(
    before=_entropy.random, after_in_child=lambda: _entropy.seed(_entropy.getrandbits(64))
)
# A child must not finalize its parent's garbage, which may wait for threads that it lacks.
os.register_at_fork(after_in_child=gc.freeze)


def _turn(item):
    folder = item.path.parent.name
    return 1 + LAST.index(folder) if folder in LAST else 0


def pytest_configure(config):
    config.option.loadscopereorder = False  # So that each of xdist's processes keeps the order.


def pytest_collection():
    gc.disable()  # It would go through the libraries again and again as they are imported.


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=_turn)
    gc.enable()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    gc.collect()  # Or one test's garbage warns, or closes a store, in the middle of another.
    gc.freeze()
    multiprocessing.set_start_method("fork", force=True)  # Importing TorchRL changes it to spawn.
    for seed in (_entropy.seed, random.seed, np.random.seed):
        seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        if _turn(item):
            patch.setattr(os, "fork", lambda: pytest.fail(f"tests in {LAST} may not fork"))
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def no_timed_commits():
    """They would land in a slow test and miss a fast one. `eager_commits` turns them on."""
    background._COMMIT_SECONDS = 3600


@pytest.fixture
def new(tmp_path):
    """Makes buffers that give NumPy arrays, each in a new folder, and closes them afterwards."""
    buffers = []

    def make(capacity=None, **options):
        options = {"output": "numpy", "seed": 0} | options
        buffers.append(ReplayBuffer(tmp_path / f"store-{len(buffers)}", capacity, **options))
        return buffers[-1]

    yield make
    for buffer in buffers:
        buffer.close()
