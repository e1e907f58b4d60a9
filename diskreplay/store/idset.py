"""`IdSet` is in the compiled core."""

from diskreplay._native.bitmap import IdSet

__all__ = ["IdSet"]
