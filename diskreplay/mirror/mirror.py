"""`Mirror`: the copy that a writer starts from, and that a thread keeps up to date."""

import errno
import os
import queue
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Self

from diskreplay.errors import DiskReplayError
from diskreplay.mirror.exiting import at_exit
from diskreplay.mirror.folder import Folder
from diskreplay.mirror.transfer import place_of, retrying, send
from diskreplay.storage import history, versions
from diskreplay.storage.entries import PRIORITIES
from diskreplay.storage.extents import RowRange
from diskreplay.storage.state import State
from diskreplay.store.store import Store

_FIRST_RETRY_SECONDS, _COMMIT_SECONDS = 1.0, 10.0


class Mirror:
    """Pushes read the store as another process would, so no write waits for one."""

    def __init__(
        self,
        folder: Path,
        target: str | os.PathLike[str],
        seconds: float,
        *,
        single_writer: bool = False,
    ) -> None:
        if not (hasattr(seconds, "__float__") and seconds > 0):
            raise ValueError(f"mirror_every must be a number of seconds above 0, got {seconds!r}")
        self._local, self._copy = Folder(folder, local=True), place_of(target, single_writer)
        if self._local.name == self._copy.name:
            raise DiskReplayError(f"{folder} cannot be its own mirror")
        self.name = self._copy.name
        self._seconds = min(float(seconds), threading.TIMEOUT_MAX)
        self._lock, self._is_pushing = threading.RLock(), False
        self._held: State | None = None
        """What the copy is known to hold."""
        self._last: RowRange | None = None
        # `SimpleQueue` is safe to use from the garbage collector and from a signal handler.
        self._orders: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="diskreplay-mirror", daemon=True)

    def catch_up(self, mode: str) -> None:
        """Before the store is opened: try the copy, and pull unless the store has all of it."""
        theirs = self._held = retrying(self._copy.state)
        if theirs is None:
            self._copy.check_parent()
        elif mode == "x":
            raise FileExistsError(errno.EEXIST, "A store is already there", self.name)
        if mode != "r":
            self._copy.check_writable()
        if theirs is None:
            return
        own = retrying(self._local.state)
        if own and history.shared(own, theirs):
            return
        if own and own.uuid == theirs.uuid and not history.shared(theirs, own):
            raise DiskReplayError(
                f"{self._local.name} and its mirror {self.name} each hold changes that the "
                "other does not have; to go on from the mirror, move the local folder away"
            )
        self._held = send(self._copy, self._local)

    def start(self, store: Store) -> Self:
        """Push again and again, and for the last time when the store is dropped or at exit."""
        self._writer, self._uuid = store.writing(), store.uuid
        self._priorities = store.priorities
        if self._held is None:
            _say(f"starting a new mirror of {self._local.name} at {self.name}")
        # The newer of a store's finalizers runs first, so the writer is then still open.
        weakref.finalize(store, self._order_last).atexit = False
        store.after_close = self.close
        self._call_off = at_exit(self._finish)
        self._thread.start()
        return self

    def push(self) -> None:
        with self._lock:
            if self._is_pushing:
                raise DiskReplayError(
                    "a push is in progress on this thread; in a signal handler, set a flag and "
                    "act on it from the training loop"
                )
            try:
                self._is_pushing = True
                if isinstance(self._copy, Folder):  # Its disk may have been unmounted meanwhile.
                    self._copy.check_parent()
                self._held = send(self._local, self._copy, uuid=self._uuid)
            finally:
                self._is_pushing = False

    def close(self) -> None:
        self._orders.put("stop")
        self.push()
        self._thread.join()

    def _order_last(self) -> None:
        if self._last is None:  # Only now, since it keeps the store's files mapped.
            self._last = self._writer.reader.current
        self._orders.put("last")

    def _finish(self) -> None:
        self._order_last()
        self._thread.join()

    def _run(self) -> None:
        order, wait, retry = "", self._seconds, _FIRST_RETRY_SECONDS
        while True:
            with suppress(queue.Empty):
                order = self._orders.get(timeout=wait)
            if order:
                break
            try:
                self.push()
                wait, retry = self._seconds, _FIRST_RETRY_SECONDS
            except Exception as error:
                wait, retry = min(retry, self._seconds), 2 * retry
                with suppress(Warning):  # Where warnings are errors, the thread must still go on.
                    warnings.warn(f"the push to {self.name} failed: {error}", stacklevel=1)
        try:
            if order == "last":
                self._push_last()
        finally:
            self._call_off()

    def _push_last(self) -> None:
        """Push at exit. A failure is printed, since there is no caller to raise it to."""
        # A daemon thread may have been left in the middle of a write.
        if self._writer.lock.acquire(timeout=_COMMIT_SECONDS):
            with suppress(DiskReplayError, OSError):
                self._writer.commit()  # For the priorities.
            self._writer.lock.release()
        try:
            try:
                self.push()
            except OSError:  # The client was closed at exit already; this makes a new one.
                self.push()
        except Exception as error:
            if not (lack := self._lack()):
                return
            if self._local.path.exists():
                _say(f"{lack}. Run `diskreplay push`, since the last push failed: {error}")
            else:
                _say(f"{lack}, for good: {self._local.name} was deleted before close()")

    def _lack(self) -> str | None:
        assert self._last
        held, (table, _, end) = self._held, self._last
        if held is None or versions.of_state(held) != versions.of_rows(self._last):
            rows = max(end - (held.contents.end if held else 0), 0)
            return f"{self.name} lacks the {rows} rows and any other changes since it was pushed to"
        if self._priorities.are_unsaved() or (table.log and table.log.holds(PRIORITIES)):
            return f"{self.name} has every row, but may lack the newest priorities"
        return None


def _say(text: str) -> None:
    print(f"diskreplay: {text}", file=sys.stderr, flush=True)
