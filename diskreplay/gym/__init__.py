"""Gymnasium wrappers that store every real transition."""

from diskreplay.common.extras import needing

with needing("gym", __name__):
    from diskreplay.gym.single import Record
    from diskreplay.gym.vector import RecordVector

__all__ = ["Record", "RecordVector"]
