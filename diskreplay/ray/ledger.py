"""Remembers each caller's last write to a shard, so that a retried one is not made twice."""

from collections.abc import Callable
from typing import NamedTuple

from diskreplay.buffer import ReplayBuffer

_KEY = "diskreplay.ray"
MAX_CALLERS = 1024
"""A retry is known as such until this many other callers have written to the shard."""


class Call(NamedTuple):
    """Names one write. A caller is a thread, whose writes come in order of their numbers."""

    caller: str
    number: int


class Ledger:
    """Kept in the store's `attrs`, which are as safe from a kill as its rows.

    Before each write it records the call and the store's end. A write is all or none, so after a
    kill the end has moved if, and only if, that call landed.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        saved = buffer.attrs.get(_KEY, {"landed": {}, "intent": None})
        self._landed: dict[str, list[int]] = saved["landed"]
        """By caller, least recent first: the call's number, its first id, and the end after it."""
        if saved["intent"]:
            self._settle(*saved["intent"])

    def once(self, call: Call, write: Callable[[], object]) -> range:
        """The ids that `write` adds, now or when this call came before."""
        number, start, stop = self._landed.get(call.caller, (-1, 0, 0))
        if call.number <= number:  # A lower number's caller was interrupted, and has moved on.
            return range(start, stop)
        start = self._end()
        self._buffer.attrs[_KEY] = {"landed": self._landed, "intent": [*call, start]}
        try:
            write()
        finally:
            self._settle(*call, start)
        return range(start, self._end())

    def forget(self) -> None:
        """Forget all calls: none can be retried once the shards are started anew."""
        self._landed.clear()
        self._buffer.attrs.pop(_KEY, None)

    def _settle(self, caller: str, number: int, start: int) -> None:
        """Record a call as done, if the store has grown since its `start`."""
        if (stop := self._end()) > start:
            self._landed.pop(caller, None)
            self._landed[caller] = [number, start, stop]
            if len(self._landed) > MAX_CALLERS:
                del self._landed[next(iter(self._landed))]

    def _end(self) -> int:
        return self._buffer.store.latest().end
