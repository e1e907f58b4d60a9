"""Waits for actors, and holds a learner back to so many items for each row that they add."""

import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping

from diskreplay.errors import NotEnoughDataError
from diskreplay.sampling.query import Query
from diskreplay.sampling.readable import ReadableStore
from diskreplay.store.store import Store

_POLL_SECONDS = 0.002
_LOOK_SECONDS = 0.25
GRACE_SECONDS = 5.0
"""With no timeout, how long the stores may be without a writer, as while an actor restarts."""
WARN_SECONDS = 60.0


class Pace:
    """Counts the items delivered against the rows ever added to the view's stores."""

    def __init__(self, query: Query, samples_per_insert: float) -> None:
        if not 0 < samples_per_insert < math.inf:
            raise ValueError(
                f"samples_per_insert must be finite and above 0, got {samples_per_insert!r}"
            )
        self._query, self._ratio = query, float(samples_per_insert)
        self.resume(0, {})

    def _rows(self) -> int:
        # By folder, since a mix may hold two views of one store.
        return sum({s.folder: s.latest().end for s in self._query.stores}.values()) + self._gone

    def rows(self) -> dict[str, int]:
        """How many each store has had, by its UUID."""
        return self._others | {store.uuid: store.latest().end for store in self._query.stores}

    def resume(self, delivered: int, rows: Mapping[str, int]) -> None:
        """The rows of stores that have left the view still count, as their items do."""
        uuids = set(self._query.uuids())
        self._others = {uuid: count for uuid, count in rows.items() if uuid not in uuids}
        self.delivered, self._gone = delivered, sum(self._others.values())

    def wait(self, items: int, timeout: float, *, to_draw: bool = False) -> None:
        """Return once `items` more may be delivered and, `to_draw` them, the view has an item."""
        for _ in polls(self._query, timeout, self._need):
            may_deliver = self.delivered + items <= self._ratio * self._rows()
            if may_deliver and (not to_draw or len(self._query)):
                return

    def _need(self) -> str:
        return (
            f"with samples_per_insert={self._ratio:g}, the loader needs more rows after "
            f"{self.delivered} items from {self._rows()}"
        )


def polls(query: Query, timeout: float, need: Callable[[], str]) -> Iterator[float]:
    """At once, and then every few milliseconds: the seconds since a row was last seen to come.

    Raises:
        NotEnoughDataError: No row came for `timeout` seconds or, if that is 0, none can come.
    """
    yield 0
    ends, warned = None, False
    while True:
        time.sleep(_POLL_SECONDS)
        before, ends, now = ends, [store.latest().end for store in query.stores], time.monotonic()
        if ends != before:
            grew = looked = alive = now
        yield now - grew
        if now - looked > _LOOK_SECONDS:
            looked = now
            alive = now if any(map(_may_grow, query.stores)) else alive
            if not timeout and now - alive > GRACE_SECONDS:
                why = "no actor is left to add any; to wait for one, set loader.timeout"
                raise NotEnoughDataError(f"{need()}, and {why}")
            if 0 < timeout < now - grew:
                raise NotEnoughDataError(f"{need()}, and none came for {timeout} s")
            if now - grew > WARN_SECONDS and not warned:
                warned = True
                why = "the actors have stalled; loader.timeout limits the wait"
                warnings.warn(f"{need()}, and {why}", stacklevel=4)


def _may_grow(store: ReadableStore) -> bool:
    if not (isinstance(store, Store) and store.writable):
        return store.has_writer()
    # This handle is the writer, so only another of the user's threads can add rows.
    others = set(threading.enumerate()) - {threading.current_thread()}
    return any(not thread.name.startswith("diskreplay") for thread in others)
