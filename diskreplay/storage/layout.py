"""Where the bytes of a row go: a fixed-size record, and values in the chunk's heap."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from diskreplay._native.staging import address_of, point_at
from diskreplay.common.types import Array


def struct(**form: Any) -> np.dtype[Any]:
    """The structured dtype of these `names`, `formats`, and `offsets` or `itemsize`."""
    dtype: np.dtype[Any] = np.dtype(cast(Any, form))
    return dtype


# A record starts with this header. Then come the (offset, length) references, then the rest.
HEADER = struct(
    names=["check", "generation", "id", "stream", "back", "episodes", "flags", "reach"],
    formats=["<u8", "<u4", "<u4", "<u4", "<u4", "<u4", "u1", "u1"],
    itemsize=32,
)
HEADER_NAME = "_row"
CHECK, GENERATION, ID, STREAM, BACK, EPISODES, FLAGS, REACH = 0, 8, 12, 16, 20, 24, 28, 29
REFERENCES = HEADER.itemsize
LOW_BITS = 0xFFFF_FFFF

FIRST = 1  # The row starts an episode.
ENDED = 2  # Its own fields end the episode.
TERMINATED = 4  # They end it by termination.
END_OF_CALL = 8  # It is the last row of a call, and so publishes the call.
INTERRUPTS = 16  # With FIRST: nobody had ended the episode that was open in its stream.
LINKED = 32  # Only in staging: it goes on with its stream's episode, whatever its values.
REVISED = 64  # Its call also wrote to the revision log, and counts only with those entries.
PARTIAL = 128  # Rows of its episode are missing: before it if it is the first, after it if last.

ADDRESS, LENGTH = range(2)  # Where the caller has a staged heap value.

MAX_ROW_BYTES = 1 << 31


@dataclass(frozen=True)
class Column:
    """One value per row: in the record if it has a dtype, otherwise bytes in the heap."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()
    successor: str | None = None
    """The column that holds this one's value a step later."""
    watched: bool = False
    """Whether a value other than the row before's successor starts an episode."""
    exact: bool = True
    """Whether equal values of its field always give it the same bytes. If not, none watches it."""


class Layout:
    """The record that a list of columns makes, and the writer's plan for sharing values."""

    def __init__(self, columns: Sequence[Column]) -> None:
        heap = [column for column in columns if column.dtype is None]
        members: dict[str, np.dtype[Any]] = {HEADER_NAME: HEADER}
        members |= {column.name: np.dtype(("<u4", (2,))) for column in heap}
        inline = {c.name: np.dtype((c.dtype, c.shape)) for c in columns if c.dtype is not None}
        members |= sorted(inline.items(), key=lambda item: -item[1].base.itemsize)
        ends = np.cumsum([0] + [member.itemsize for member in members.values()]).tolist()
        self.members = members
        self.offsets: dict[str, int] = dict(zip(members, ends, strict=False))
        self.size: int = -(-ends[-1] // 4) * 4
        self.dtype = self._record(members)
        # HDF5 has no type for an array of no elements.
        self.file_dtype = self._record({n: m for n, m in members.items() if m.itemsize})
        self.heap = {column.name: index for index, column in enumerate(heap)}
        own = [name for name in members if name not in self.heap]
        self.inline = {name: index for index, name in enumerate(own)}
        """The header, and the columns whose values lie in the record."""
        self.placing = np.array([(self.offsets[n], members[n].itemsize) for n in own], np.int64)
        """The offset and the size of each of those."""
        self.sharing = self._plan_sharing(heap)
        self.compares = any(column.watched for column in columns)
        self.watching = np.array(
            [
                (self.offsets[c.name], self.offsets[c.successor], members[c.name].itemsize)
                for c in columns
                if c.watched and c.successor and c.dtype is not None
            ],
            np.int64,
        ).reshape(-1, 3)

    def _record(self, members: dict[str, np.dtype[Any]]) -> np.dtype[Any]:
        offsets = [self.offsets[name] for name in members]
        names, formats = list(members), list(members.values())
        return struct(names=names, formats=formats, offsets=offsets, itemsize=self.size)

    def _plan_sharing(self, heap: list[Column]) -> Array:
        """Per heap column: its likely twin in the row before, in its own row, and `watched`."""
        plan = np.full((len(heap), 3), -1, np.int64)
        for index, column in enumerate(heap):
            later = self.heap[column.successor or column.name]
            plan[index, 0], plan[index, 2] = later, column.watched
            if later != index:
                plan[max(index, later), 1] = min(index, later)
        return plan


class Staging:
    """Rows on their way in, column by column. The writer puts each record together from these.

    It takes large columns straight from the caller's arrays, so that they are copied only once.
    """

    def __init__(self, layout: Layout, count: int) -> None:
        self.count = count
        self._memory = memory = np.zeros(count * layout.size, np.uint8)
        self.inline: dict[str, Array] = {
            name: np.ndarray((count, *m.shape), m.base, memory, count * layout.offsets[name])
            for name, m in layout.members.items()
            if name in layout.inline
        }
        self.header = self.inline[HEADER_NAME]
        self._values = np.zeros((count, len(layout.heap), 2), np.int64)
        starts = memory.ctypes.data + count * layout.placing[:, 0]
        self._sources = np.append(starts, [self._values.ctypes.data] + [0, 0] * len(layout.heap))
        self._runs = self._sources[len(starts) + 1 :].reshape(-1, 2)
        self.at = self._sources.ctypes.data
        """Where the kernel finds the address of each inline column, and then of the heap values.

        Then come the runs: for a heap column whose values lie end to end, the first one's span.
        """
        self.targets: dict[str, Array] = {}
        """The arrays into which fields are copied, for those that are stored just as they come."""
        self.frames: dict[str, list[Any]] = {}
        """The images of lossy fields, until they are encoded."""
        self._layout = layout
        self._alive: dict[str, object] = {}

    def bytes_from(self, row: int) -> int:
        """The bytes of the rows from this one on, if none shared a value."""
        is_run = self._runs[:, ADDRESS] != 0
        each = self._layout.size + self._runs[is_run, LENGTH].sum()
        return int((self.count - row) * each + self._values[row:, ~is_run, LENGTH].sum())

    def spans(self, name: str) -> Array:
        """The address and the length of each value that `put_each` gave a heap column."""
        return self._values[:, self._layout.heap[name]]

    def put_inline(self, name: str, values: Any) -> None:
        """Copy the values of an inline column."""
        self.inline[name][...] = values

    def put_rows(self, name: str, rows: Array) -> None:
        """Give any column the rows of a C-contiguous array, without copying them."""
        if name in self.inline:
            self.inline[name], self._sources[self._layout.inline[name]] = rows, address_of(rows)
        else:
            column, self._alive[name] = self._layout.heap[name], rows
            self._runs[column, ADDRESS] = address_of(rows)
            self._runs[column, LENGTH] = rows.nbytes // self.count

    def put_each(self, name: str, values: Sequence[Array]) -> None:
        """Give a heap column one array per row."""
        column = self._layout.heap[name]
        self._alive[name] = point_at(values, self._values, column)
        self._runs[column, ADDRESS] = 0

    def put_spans(self, name: str, addresses: Any, lengths: Any, owner: object) -> None:
        """Give a heap column raw memory, which `owner` keeps alive."""
        self._values[:, self._layout.heap[name], ADDRESS] = addresses
        self._values[:, self._layout.heap[name], LENGTH] = lengths
        self._runs[self._layout.heap[name], ADDRESS], self._alive[name] = 0, owner
