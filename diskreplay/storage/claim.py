"""Keeps out the writers that `flock` may not reach: those on other hosts, or other mounts.

Each writer makes an empty file, its claim, and touches it every second. Clocks may differ, so a
newcomer watches the claim, and deletes it if it stays still, which shuts its owner out.
"""

import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from diskreplay.errors import StoreLockedError
from diskreplay.storage import mounts, system

_TOUCH_SECONDS, _EXPIRY_SECONDS = 1.0, 15.0
# A claim far older than any cache or usual difference of clocks is watched only briefly.
_OLD_SECONDS, _BRIEF_SECONDS = 600.0, 2.5
_EXPIRED = ".writer-expired"
_NAME = re.compile(r"\.writer-(?P<scope>\w+)-[0-9a-f]{12}-(?P<host>[\w.-]*)", re.ASCII)


def _claims(folder: Path) -> list[re.Match[str]]:
    return [match for match in map(_NAME.fullmatch, os.listdir(folder)) if match]


def _touched(path: Path) -> float:
    """When a claim was last touched, or 0 if it is gone. Opening it gets past NFS's cache."""
    with suppress(FileNotFoundError), system.opened(path) as descriptor:
        return os.fstat(descriptor).st_mtime
    return 0


def distant_writer(folder: Path) -> str | None:
    """The host of a writer on another mount. It goes by the clock, so it is only a hint."""
    for claim in _claims(folder):
        distant = claim["scope"] != mounts.lock_scope(folder)
        if distant and abs(time.time() - _touched(folder / claim[0])) < _EXPIRY_SECONDS:
            return claim["host"]
    return None


class Claim:
    """One writer's claim on a folder."""

    def __init__(self, folder: Path, scope: str = "") -> None:
        self._folder, self._scope = folder, scope or mounts.lock_scope(folder)
        host = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)
        self._path = folder / f".writer-{self._scope}-{uuid.uuid4().hex[:12]}-{host}"
        self._made = False
        self._running = threading.Lock()  # Not an `Event`, which a signal handler cannot set.

    def make(self) -> None:
        """The caller holds the `flock`, so other claims of the same scope are dead writers'."""
        distant = []
        for claim in _claims(self._folder):
            if claim["scope"] == self._scope:
                (self._folder / claim[0]).unlink(missing_ok=True)
            else:
                distant.append(claim)
        if distant:
            self._outwait(distant)
        try:
            self._path.touch(exist_ok=False)
        except OSError:
            if self._scope == mounts.LOCAL:
                return  # A store must open on a full disk, and there the `flock` will do.
            raise
        self._made = True
        # Of two writers that start together, at least one sees the other here.
        for claim in _claims(self._folder):
            if claim[0] != self._path.name:
                raise self._refusal(claim)
        self._running.acquire()
        with suppress(RuntimeError):  # No thread starts while the interpreter is exiting.
            threading.Thread(target=self._keep, name="diskreplay-claim", daemon=True).start()

    def _outwait(self, claims: list[re.Match[str]]) -> None:
        """Raise if a claim is touched. Delete those that are not, and record the takeover."""
        seen = {claim: _touched(self._folder / claim[0]) for claim in claims}
        if self._watch(seen, min(_BRIEF_SECONDS, _EXPIRY_SECONDS)):
            newest = max(claims, key=seen.__getitem__)
            if time.time() - seen[newest] < _OLD_SECONDS:
                logging.getLogger("diskreplay").warning(
                    "%s was left open by a writer on %s; waiting up to %g s for a sign of life",
                    *(self._folder, newest["host"], _EXPIRY_SECONDS),
                )
                self._watch(seen, _EXPIRY_SECONDS - _BRIEF_SECONDS)
        if any(seen.values()):
            # Not one rename: NFS would let the owner go on touching the file by its old name.
            os.close(system.open_file(self._folder / _EXPIRED, os.O_RDWR | os.O_CREAT))
        for claim in claims:
            (self._folder / claim[0]).unlink(missing_ok=True)

    def _watch(self, seen: dict[re.Match[str], float], seconds: float) -> bool:
        """Whether any claim is still there after that long."""
        deadline = time.monotonic() + seconds
        while any(seen.values()) and time.monotonic() < deadline:
            time.sleep(_TOUCH_SECONDS / 10)
            for claim, before in seen.items():
                seen[claim] = _touched(self._folder / claim[0])
                if seen[claim] not in (before, 0):
                    raise self._refusal(claim)
        return any(seen.values())

    @contextmanager
    def taking_over(self) -> Iterator[bool]:
        """Yield whether a claim has expired, whose owner may yet wake. Success clears that."""
        expired = self._folder / _EXPIRED
        yield (found := os.path.lexists(expired))
        if found:
            expired.unlink(missing_ok=True)

    def _refusal(self, claim: re.Match[str]) -> StoreLockedError:
        return StoreLockedError(
            f"{self._folder} is open for writing on {claim['host']}, through another mount; stop "
            f"that writer. If it dies, opening takes over after {_EXPIRY_SECONDS:g} s"
        )

    def _keep(self) -> None:
        while not self._running.acquire(timeout=_TOUCH_SECONDS):
            with suppress(OSError):  # The writer finds out for itself, by `check`.
                os.utime(self._path)

    def check(self, *, cached: bool = False) -> None:
        """Raise `FileNotFoundError` if another writer has taken over."""
        if self._made:
            # A network's client may answer a look from its cache; a change goes to the server.
            (os.lstat if cached or self._scope == mounts.LOCAL else os.utime)(self._path)

    def stop(self) -> None:
        """Let the claim expire."""
        with suppress(RuntimeError):
            self._running.release()

    def withdraw(self) -> None:
        with suppress(OSError):
            self._path.unlink()
