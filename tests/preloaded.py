"""What `helpers.run_warm` has ready. It must leave no thread behind, since it is forked."""

import gc
import tempfile

import gymnasium  # noqa: F401
import torch._dynamo  # noqa: F401  Every optimizer imports it.
import torch_geometric  # noqa: F401

from diskreplay import ReplayBuffer
from tests.helpers import settle

with tempfile.TemporaryDirectory() as folder, ReplayBuffer(folder) as buffer:
    buffer.add(x=0)  # Numba's first call takes a second.
    buffer.sample(1)
settle()
gc.freeze()
