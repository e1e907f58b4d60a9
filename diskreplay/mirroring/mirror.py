"""`Mirror`: the copy that a writer starts from, and that a thread keeps up to date."""

import atexit
import errno
import os
import queue
import threading
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Self

from diskreplay.errors import DiskReplayError
from diskreplay.mirroring.folder import Folder
from diskreplay.mirroring.transfer import place_of, retrying, send
from diskreplay.storage import history
from diskreplay.store import Store

_FIRST_RETRY_SECONDS = 1.0
_running: set["Mirror"] = set()


class Mirror:
    """It reads the store as another process would, so it takes none of the writer's locks."""

    def __init__(self, folder: Path, target: str | os.PathLike[str], seconds: float) -> None:
        if not (hasattr(seconds, "__float__") and seconds > 0):
            raise ValueError(f"mirror_every must be a number of seconds above 0, got {seconds!r}")
        self._local, self._copy = Folder(folder), place_of(target)
        if self._local.name == self._copy.name:
            raise DiskReplayError(f"{folder} cannot be its own mirror")
        self.name = self._copy.name
        self._seconds = min(float(seconds), threading.TIMEOUT_MAX)
        self._lock, self._is_pushing = threading.RLock(), False
        # The one queue that is safe to use from the collector and from a signal handler.
        self._orders: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="diskreplay-mirror", daemon=True)

    def catch_up(self, mode: str) -> None:
        """Before the store is opened: pull, unless it has all that the copy has."""
        if (theirs := retrying(self._copy.state)) is None:
            return
        if mode == "x":
            raise FileExistsError(errno.EEXIST, "A store is already there", self.name)
        own = self._local.state()
        if own and history.shared(own, theirs):
            return
        if own and own.uuid == theirs.uuid and not history.shared(theirs, own):
            raise DiskReplayError(
                f"{self._local.name} and its mirror {self.name} each hold changes that the "
                "other does not have; to go on from the mirror, move the local folder away"
            )
        send(self._copy, self._local)

    def start(self, store: Store) -> Self:
        """Push again and again, and for the last time when the store is dropped or at exit."""
        self._uuid = store.reader.current.table.state.uuid
        weakref.finalize(store, self._orders.put, "last").atexit = False
        _running.add(self)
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
                send(self._local, self._copy, uuid=self._uuid)
            finally:
                self._is_pushing = False

    def try_to_push(self, when: str = "") -> bool:
        try:
            if self._local.path.exists():  # A temporary folder often goes before the handle does.
                self.push()
        except Exception as error:
            with suppress(Warning):  # Where warnings are errors, the thread must still go on.
                warnings.warn(f"the push to {self.name} failed{when}: {error}", stacklevel=1)
            return False
        return True

    def close(self) -> None:
        _running.discard(self)
        self._orders.put("stop")
        self.push()
        self._thread.join()

    def _run(self) -> None:
        order, wait, retry = "", self._seconds, _FIRST_RETRY_SECONDS
        while order != "last":
            with suppress(queue.Empty):
                order = self._orders.get(timeout=wait)
            if order == "stop":
                break
            if self.try_to_push():
                wait, retry = self._seconds, _FIRST_RETRY_SECONDS
            else:
                wait, retry = min(retry, self._seconds), 2 * retry
        _running.discard(self)


@atexit.register
def _push_all() -> None:
    """A client that needs a thread pool, as S3's does to look up a host, fails this late."""
    for mirror in list(_running):
        mirror.try_to_push(" at exit (call close() before then, or run `diskreplay push` now)")


os.register_at_fork(after_in_child=_running.clear)
