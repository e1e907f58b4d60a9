"""Keeps the environments that share a buffer on streams of their own."""

from weakref import WeakKeyDictionary

from diskreplay.buffer import ReplayBuffer
from diskreplay.fields.arguments import check_count
from diskreplay.storage.layout import MAX_STREAMS

_taken: WeakKeyDictionary[ReplayBuffer, WeakKeyDictionary[object, range]] = WeakKeyDictionary()


def take_streams(buffer: ReplayBuffer, wrapper: object, first: int | None, count: int) -> range:
    """`count` streams from `first`, or else the lowest that no other wrapper has."""
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(f"recording needs a diskreplay.ReplayBuffer, got {type(buffer).__name__}")
    taken = _taken.setdefault(buffer, WeakKeyDictionary())
    if first is None:
        first = 0
        for streams in sorted(taken.values(), key=lambda streams: streams.start):
            if streams.start < first + count:
                first = max(first, streams.stop)
    first = check_count(first, "stream", 0, MAX_STREAMS - count)
    streams = taken[wrapper] = range(first, first + count)
    return streams
