"""A replay buffer class for Stable-Baselines3."""

from diskreplay.common.extras import needing

with needing("sb3", __name__):
    from diskreplay.sb3.buffer import DiskReplayBuffer
    from diskreplay.sb3.her import DiskHerReplayBuffer

__all__ = ["DiskHerReplayBuffer", "DiskReplayBuffer"]
