"""A PettingZoo wrapper that stores every step of a parallel env."""

from diskreplay.common.extras import needing

with needing("pettingzoo", __name__):
    from diskreplay.pettingzoo.record import Record

__all__ = ["Record"]
