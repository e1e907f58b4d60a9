"""Holds a learner back to so many items for each row that its actors have added."""

import math
import threading
import time
import warnings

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
        self.delivered = 0

    def _rows(self) -> int:
        # By folder, since a mix may hold two views of one store.
        return sum({s.folder: s.latest().end for s in self._query.stores}.values())

    def wait(self, items: int, timeout: float, *, to_draw: bool = False) -> None:
        """Return once `items` more may be delivered and, `to_draw` them, the view has an item.

        Raises:
            NotEnoughDataError: No row came for `timeout` seconds or, if that is 0, none can come.
        """
        rows, warned = -1, False
        while True:
            before, rows, now = rows, self._rows(), time.monotonic()
            if self.delivered + items <= self._ratio * rows and (not to_draw or len(self._query)):
                return
            if rows != before:
                grew = looked = alive = now
            elif now - looked > _LOOK_SECONDS:
                looked = now
                alive = now if any(map(_may_grow, self._query.stores)) else alive
                if not timeout and now - alive > GRACE_SECONDS:
                    why = "no actor is left to add any; to wait for one, set loader.timeout"
                    raise NotEnoughDataError(self._stalled(rows, why))
                if 0 < timeout < now - grew:
                    raise NotEnoughDataError(self._stalled(rows, f"none came for {timeout} s"))
                if now - grew > WARN_SECONDS and not warned:
                    warned = True
                    why = "the actors have stalled; loader.timeout limits the wait"
                    warnings.warn(self._stalled(rows, why), stacklevel=3)
            time.sleep(_POLL_SECONDS)

    def _stalled(self, rows: int, why: str) -> str:
        return (
            f"with samples_per_insert={self._ratio:g}, the loader needs more rows after "
            f"{self.delivered} items from {rows}, and {why}"
        )


def _may_grow(store: ReadableStore) -> bool:
    if not (isinstance(store, Store) and store.writable):
        return store.has_writer()
    # This handle is the writer, so only another of the user's threads can add rows.
    others = set(threading.enumerate()) - {threading.current_thread()}
    return any(not thread.name.startswith("diskreplay") for thread in others)
