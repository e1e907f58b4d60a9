"""A PettingZoo wrapper that stores every step of a parallel env."""

from diskreplay.pettingzoo.record import Record

__all__ = ["Record"]
