"""Batches for a training loop: passes, ranks, workers, and the copy to a device."""

from diskreplay.loader.loader import Loader

__all__ = ["Loader"]
