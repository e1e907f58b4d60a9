"""A replay buffer for TorchRL that keeps its rows in a store."""

from diskreplay.torchrl.buffer import DiskReplayBuffer

__all__ = ["DiskReplayBuffer"]
