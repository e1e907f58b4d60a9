"""`Streams`: stores one wrapper's steps, and knows which of their episodes are whole."""

from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import MAX_STREAMS, Array
from diskreplay.fields.arguments import check_count
from diskreplay.store import PARTIAL

_taken: "WeakKeyDictionary[ReplayBuffer, WeakSet[Streams]]" = WeakKeyDictionary()


class Streams:
    """`count` streams from `first`, or else the lowest that no other wrapper has."""

    def __init__(self, buffer: ReplayBuffer, first: int | None, count: int) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(
                f"recording needs a diskreplay.ReplayBuffer, got {type(buffer).__name__}"
            )
        taken = _taken.setdefault(buffer, WeakSet())
        if first is None:
            first = 0
            for numbers in sorted((other.numbers for other in taken), key=lambda n: n.start):
                if numbers.start < first + count:
                    first = max(first, numbers.stop)
        first = check_count(first, "stream", 0, MAX_STREAMS - count)
        self.numbers: range = range(first, first + count)
        self._store, self._appender = buffer.store, buffer.appender
        self._rewind_count: int | None = None
        """The store's rewind count when the env's last step was stored; `None` if it was not."""
        self._end = 0
        """The id after that step's rows."""
        taken.add(self)

    def add(self, row: Any, starts: bool) -> None:
        """Store a step that is one row, which `starts` an episode or goes on with one."""
        self._appender.add(row, self.numbers[0], 0 if starts or self.are_current() else PARTIAL)
        self._end_step()

    def extend(self, rows: Any, numbers: Any, starts: Any, where: Array | None = None) -> None:
        """Store a step. An episode that has lost rows, as to `clear`, will not be complete."""
        flags = None
        if not self.are_current():
            flags = np.where(starts if where is None else starts[where], 0, PARTIAL)
        self._appender.extend(rows, numbers, where, flags)
        self._end_step()

    def _end_step(self) -> None:
        self._rewind_count, self._end = self._store.rewind_count, self._store.reader.current.end

    def reset(self, chosen: Collection[int] | None = None, *, after_error: bool) -> None:
        """Cut the episodes that end with the env's last step, and interrupt any other.

        The others are an earlier recorder's, were restored, or lack a step that raised.
        """
        if after_error:
            self._rewind_count = None
        numbers = self.numbers if chosen is None or self._rewind_count is None else chosen
        if self.are_current():
            self._appender.end_episode(numbers)
        else:
            self._store.interrupt(numbers)

    def are_current(self) -> bool:
        """Whether the store still has the last step, and has not been wound back since."""
        store = self._store
        return self._rewind_count == store.rewind_count and store.reader.current.first < self._end
