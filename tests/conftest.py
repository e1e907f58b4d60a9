import atexit
import os
import shutil
import tempfile

import pytest

from diskreplay import ReplayBuffer

# SB3, Ray and torch leave files in the temporary folder, some on import, so the run gets its own.
# It is not inside pytest's, whose path is too long for Ray's sockets.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", tempfile.gettempdir())
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, tempfile.tempdir, ignore_errors=True)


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
