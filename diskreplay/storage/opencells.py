"""Keeps the JSON of a writer's open episodes up to date, at the cost of what has changed."""

import numpy as np

from diskreplay._native.append import list_open
from diskreplay.common.types import Array


class OpenCells:
    """A cell of text, `[stream,last id],` padded to one width, for each open episode."""

    def __init__(self) -> None:
        self._cells = np.zeros((0, 0), np.uint8)

    def json(self, streams: Array, end: int) -> bytes:
        """The list as it is now. Every id in `streams` must be below `end`, to fit its cell."""
        blank = f"[{' ' * len(str(len(streams) - 1))},{' ' * len(str(end))}],".encode()
        if self._cells.shape != (len(streams), len(blank)):
            self._index, self._count = np.zeros((3, len(streams)), np.int64), 0
            self._cells = np.zeros((len(streams), len(blank)), np.uint8)
        self._count = list_open(streams, self._index, self._cells, blank, self._count)
        return b"".join((b"[", self._cells[: self._count].ravel().data[:-1], b"]"))
