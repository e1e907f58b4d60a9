import pytest

from diskreplay import ReplayBuffer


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
