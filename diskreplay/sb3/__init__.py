"""A replay buffer class for Stable-Baselines3."""

from diskreplay.sb3.buffer import DiskReplayBuffer

__all__ = ["DiskReplayBuffer"]
