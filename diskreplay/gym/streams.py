"""`Streams`: the streams that one wrapper records to, and how a reset ends their episodes."""

from collections.abc import Collection
from weakref import WeakKeyDictionary, WeakSet

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import MAX_STREAMS
from diskreplay.fields.arguments import check_count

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
        taken.add(self)

    def end_step(self) -> None:
        """Call once the step is stored."""
        self._rewind_count = self._store.rewind_count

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
        """Whether the store has not been wound back since the last step was stored."""
        return self._rewind_count == self._store.rewind_count
