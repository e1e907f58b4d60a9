"""Tells whether batches come from the page cache (warm) or from the disk (cold)."""

import resource
from typing import Any

from cython import bint, cclass, declare, double, final
from cython.cimports.cpython.time import perf_counter

_SLOW_SECONDS = declare(double, 300e-6)
_QUIET_CALLS = 16
_WHO = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)  # macOS counts by process only.


def _disk_reads() -> int:
    usage = resource.getrusage(_WHO)
    return usage.ru_inblock + usage.ru_majflt


@final
@cclass
class ColdReadDetector:
    """A cold read costs a system call for each range, so it lasts only while the disk is read.

    A store starts cold, since a needless cold batch costs less than a mistaken warm one.
    """

    cold = declare(bint, visibility="public")
    _suspect: bint
    _patience: int

    def __init__(self) -> None:
        self.cold = self._suspect = True
        self._patience = 1

    def start(self) -> Any:
        """Call just before a kernel reads rows, and give the result to `stop` just after.

        Only the page faults between them count, since writing causes some too. Counting takes
        two system calls, so it starts only after a slow read.
        """
        return _disk_reads() if self._suspect else None, perf_counter()

    def stop(self, start: Any) -> None:
        started: double
        before, started = start
        slow: bint = perf_counter() - started > _SLOW_SECONDS
        if before is not None:
            self._patience = _QUIET_CALLS if _disk_reads() > before else self._patience - 1
            self.cold = self._patience > 0
        self._suspect = slow or self.cold
