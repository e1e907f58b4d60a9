"""What a store remembers of each stream's evicted rows, since no later row shows it.

From that, every process counts the same step for a row, and knows a partly evicted episode by the
same first row.
"""

from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diskreplay._native.indexing import count_rows
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.storage.checksummed_json import whole

COUNTS = np.dtype(
    [("stream", "<u4"), ("tag", "<u4"), ("start", "<i8"), ("steps", "<i8"), ("rows", "<i8")]
)
"""A stream so far: the id of its last episode's first row, that episode's rows, and all its rows.

`tag` has bits of that first row's checksum, or is 0 if the row is not known.
"""


class Counter:
    """The `COUNTS` of the streams, in rising order, over the ids below `end`."""

    def __init__(self, counts: Array, end: int) -> None:
        self.counts, self.end = counts.copy(), end

    def count(self, headers: Array, in_stream: bool = False) -> Array:
        """Take in the next rows. Gives each one's place in its episode, or in its stream."""
        places, done = np.empty(len(headers), np.int64), 0
        while (done := count_rows(headers, done, self.end, self.counts, places, in_stream)) >= 0:
            streams = np.union1d(self.counts["stream"], headers["stream"][done:])
            self.counts = self.of(streams)
        self.end += len(headers)
        return places

    def of(self, streams: Array) -> Array:
        """The counts of these streams, with zeros for one that has had no row."""
        found = np.zeros(len(streams), COUNTS)
        found["stream"] = streams
        if len(self.counts):
            near = self.counts.take(self.counts["stream"].searchsorted(streams), mode="clip")
            np.copyto(found, near, where=near["stream"] == streams)
        return found


@dataclass
class Evicted:
    """The `COUNTS` of the rows before a commit's first."""

    data: bytes = b""
    since: int = 0
    """The first id when streams that had no row left were last forgotten."""
    recent: Counter | None = field(default=None, compare=False)
    """The last that `ExtentTable.evicted` gave. It is replaced, and never changed."""

    @classmethod
    def parse(cls, plain: dict[str, Any]) -> "Evicted":
        evicted = cls(b64decode(plain["streams"]), whole(plain["since"], 0, MAX_IDS))
        if (np.diff(evicted.counts["stream"].astype(np.int64)) <= 0).any():
            raise ValueError("its streams are out of order")
        return evicted

    def plain(self) -> dict[str, Any]:
        return {"streams": b64encode(self.data).decode(), "since": self.since}

    @property
    def counts(self) -> Array:
        return np.frombuffer(self.data, COUNTS)
