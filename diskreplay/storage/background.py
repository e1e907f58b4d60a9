"""The writer's threads: one commits every few seconds, and others make the next files."""

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")
_COMMIT_SECONDS = 2.0
_CLOSE_SECONDS, _EXIT_SECONDS, _FORK_SECONDS = 10.0, 1.0, 0.5
_holders: "weakref.WeakSet[Callable[[], object]]" = weakref.WeakSet()
"""The work, begun or waiting, that holds maps."""


def holding_maps(work: Callable[[], T]) -> T:
    """Do work that a fork waits for: a child can never free what another thread was holding."""
    _holders.add(work)
    try:
        return work()
    finally:
        _holders.discard(work)


def _wait_for_holders() -> None:
    deadline = time.monotonic() + _FORK_SECONDS
    while _holders and time.monotonic() < deadline:
        time.sleep(0.001)
    _holders.clear()  # Or each of a loader's workers would wait for the same stalled work.


os.register_at_fork(before=_wait_for_holders, after_in_child=_holders.clear)


def _wait_for_turns() -> None:
    """Keep this thread, when it wakes, from taking the core of the writer that woke it."""
    with suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Background:
    """Calls `commit` again and again until it is stopped, and closes a writer that nobody holds.

    A signal handler or the collector may run while its thread holds a lock that this thread
    needs. So every wait has a timeout, and orders go by `SimpleQueue`, which is reentrant.
    """

    def __init__(self, commit: Callable[[], None], close: Callable[[], None]) -> None:
        self._orders: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=(commit, close), name="diskreplay-commit", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def hurry(self) -> None:
        if self._orders.empty():
            self._orders.put("commit")

    def close(self) -> None:
        """Have the thread close the writer."""
        self._orders.put("close")
        self.join(_CLOSE_SECONDS)

    def stop(self) -> None:
        self._orders.put("stop")

    def join(self, seconds: float = _EXIT_SECONDS) -> None:
        if self._thread.is_alive() and self._thread.ident != threading.get_ident():
            self._thread.join(seconds)

    def _run(self, commit: Callable[[], None], close: Callable[[], None]) -> None:
        _wait_for_turns()
        while True:
            order = "commit"
            with suppress(queue.Empty):
                order = self._orders.get(timeout=_COMMIT_SECONDS)
            if order != "commit":
                break
            commit()
        if order == "close":
            close()


class _Maker(threading.Thread):
    """Runs its `orders` in turn, up to a `None`."""

    def __init__(self) -> None:
        super().__init__(name="diskreplay-file", daemon=True)
        self.orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def run(self) -> None:
        _wait_for_turns()
        while order := self.orders.get():
            order()
            del order  # It keeps its `Spare` alive.


class Spare(Generic[T]):
    """A file that is made ahead of its use, off the caller's thread.

    One thread makes them all, since starting one holds up the caller until it runs.
    """

    def __init__(self) -> None:
        # Not `Thread.join`: once interrupted, it takes a running thread for a finished one.
        self._making = threading.Lock()
        self._order: object = None
        self._made: T | None = None
        self._maker: _Maker | None = None

    def order(self, make: Callable[[], T], finished: list[object]) -> None:
        """Start making it. The same thread empties `finished`, since unmapping is slow."""

        def run() -> None:
            # If it fails now, the caller tries again later and gets the error.
            with self._making, suppress(OSError):
                if self._order is order:
                    self._made = make()
            finished.clear()

        order = self._order = object()  # Not `make`, which would keep its owner alive.
        with suppress(RuntimeError):  # No thread starts while the interpreter is exiting.
            if not (self._maker and self._maker.is_alive()):
                self._maker = _Maker()
                weakref.finalize(self, self._maker.orders.put, None)
                self._maker.start()
            _holders.add(run)
            self._maker.orders.put(run)

    def take(self) -> T | None:
        with self._making:
            made, self._made, self._order = self._made, None, None
        return made
