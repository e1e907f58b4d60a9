"""Keeps the JSON of a writer's open episodes up to date, at the cost of what has changed."""

import numpy as np

from diskreplay.storage.append import IS_OPEN, LAST_END
from diskreplay.storage.layout import Array
from diskreplay.storage.native import address_of, brief_kernel, copy, inner, store8

_ZERO = ord("0")


@inner
def _put_digits(number: int, last_at: int) -> None:
    rest, ten = np.uint64(number), np.uint64(10)
    store8(last_at, _ZERO)
    while rest:
        store8(last_at, _ZERO + int(rest % ten))
        rest, last_at = rest // ten, last_at - 1


@brief_kernel
def _update(streams: Array, index: Array, cells: Array, blank: Array, comma: int, n: int) -> int:
    """Bring the first `n` cells up to date. Returns how many there are now."""
    # Each stream's `LAST_END` as its cell has it, or 0; each stream's cell; each cell's stream.
    shown, places, owners = index[0], index[1], index[2]
    start, width = address_of(cells), len(blank)
    for stream in range(len(streams)):
        last_end = streams[stream, LAST_END] if streams[stream, IS_OPEN] else 0
        if last_end == shown[stream]:
            continue
        if not shown[stream]:
            copy(start + n * width, address_of(blank), width)
            _put_digits(stream, start + n * width + comma - 1)
            places[stream], owners[n], n = n, stream, n + 1
        place, shown[stream] = places[stream], last_end
        if last_end:  # Ids only rise, so these digits cover the old.
            _put_digits(last_end - 1, start + (place + 1) * width - 3)
        elif place < (n := n - 1):  # The last cell fills the gap, so that no other moves.
            copy(start + place * width, start + n * width, width)
            owners[place], places[owners[n]] = owners[n], place
    return n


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
        form = np.frombuffer(blank, np.uint8), blank.index(b",")
        self._count = _update(streams, self._index, self._cells, *form, self._count)
        return b"".join((b"[", self._cells[: self._count].ravel().data[:-1], b"]"))
