"""A replay buffer for TorchRL that keeps its rows in a store."""

from diskreplay.common.extras import needing

with needing("torchrl", __name__):
    from diskreplay.torchrl.buffer import DiskReplayBuffer

__all__ = ["DiskReplayBuffer"]
