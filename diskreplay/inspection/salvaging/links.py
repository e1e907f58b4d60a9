"""Links salvaged rows into episodes. One that may have lost a row is never complete."""

import numpy as np

from diskreplay.common.types import MAX_STREAMS, Array
from diskreplay.errors import CorruptStoreError
from diskreplay.storage.layout import ENDED, FIRST, INTERRUPTS, LINKED, PARTIAL, TERMINATED
from diskreplay.storage.state import UnsyncedMetadata


class Links:
    """It is given the intact rows in the order of their ids, and told of the gaps."""

    def __init__(self) -> None:
        self._latest = np.full(MAX_STREAMS, -1)
        """The last id copied of each stream."""
        self._whole_from = self._oldest = 0
        """No row is lost from `_whole_from` on. No row before `_oldest` may be linked to."""

    def skip(self, id: int, *, sever: bool = False) -> None:
        """Rows just before `id` may be lost. With `sever`, those copied are of another history."""
        self._whole_from, self._oldest = id, id if sever else self._oldest

    def set_flags(self, headers: Array, first: int) -> None:
        """Let a row go on with its episode only if the row before it was copied."""
        ids, streams, flags = first + np.arange(len(headers)), headers["stream"], headers["flags"]
        if streams.max() >= MAX_STREAMS:
            raise CorruptStoreError(f"the rows from id {first} on have a stream no store can have")
        before, latest = ids - headers["back"], self._latest[streams]
        follows = (before >= first) | ((before == latest) & (before >= self._oldest))
        follows &= headers["back"] > 0
        starts, resumes = flags & FIRST != 0, np.zeros(len(ids), np.bool_)
        resumes[np.unique(streams, return_index=True)[1]] = True
        # The episode that is open in the stream may have gone on among the lost rows.
        resumes &= ~follows & (latest < self._whole_from)
        flags = flags & (ENDED | TERMINATED | INTERRUPTS | PARTIAL) | resumes * INTERRUPTS
        headers["flags"] = flags | np.select([starts, follows], [FIRST, LINKED], FIRST | PARTIAL)
        np.maximum.at(self._latest, streams, ids)

    def doubtful(self) -> set[int]:
        """The streams whose last rows may be lost."""
        return set(np.flatnonzero((self._latest >= 0) & (self._latest < self._whole_from)).tolist())

    def ended(self, metadata: UnsyncedMetadata) -> set[int]:
        """The streams whose last episode is known to have ended."""
        is_known = (self._latest >= self._whole_from) & (self._latest < metadata.end)
        return set(np.flatnonzero(is_known).tolist()) - set(dict(metadata.open))
