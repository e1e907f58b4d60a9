"""Tells from the process's disk reads whether batches come from the page cache."""

import resource

from diskreplay.views.gather import COLD, WARM

SLOW_SECONDS = 300e-6
"""A warm gather that is quicker than this is not looked into."""
_QUIET_BATCHES = 16


def _reads() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


class Pressure:
    """Cold mode costs a system call for each range, so it lasts only while the disk is read.

    It is also the first mode, since a needless cold batch costs less than a mistaken warm one.
    """

    def __init__(self) -> None:
        self.mode = COLD
        self._patience = 1
        self._reads = _reads()

    def observe(self) -> None:
        """Call after a batch that was cold or slow."""
        before, self._reads = self._reads, _reads()
        self._patience = _QUIET_BATCHES if self._reads > before else self._patience - 1
        self.mode = COLD if self._patience > 0 else WARM
