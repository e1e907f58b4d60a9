"""`Snapshot`: a store's rows at one moment. Copies, exports and statistics read through it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from diskreplay._native.bitmap import IdSet
from diskreplay._native.lookup import EPISODE_AT
from diskreplay.common.progress import progress_bar
from diskreplay.common.threads import Pool
from diskreplay.common.types import Array
from diskreplay.fields.arrays import row_bytes
from diskreplay.fields.codec import Form
from diskreplay.sampling.episodes import EpisodeIndex, episode_keys, user_labels
from diskreplay.sampling.filters import among
from diskreplay.sampling.readable import ReadableStore
from diskreplay.storage.checksummed_json import digest
from diskreplay.storage.entries import REVISIONS
from diskreplay.storage.extents import RowRange
from diskreplay.storage.log import DROPPED, Newest
from diskreplay.storage.verify import raise_faults, verify_rows

if TYPE_CHECKING:
    from diskreplay.batch import Batch

_RUN_ROWS, _RUN_BYTES = 1 << 16, 64 << 20
_PIECE_BYTES = 4 << 20  # What is gathered should still be in the cache when it is looked at.
_OBJECT_BYTES = 100


class Run(NamedTuple):
    """Rows of one chunk, consecutive but for those that are dropped."""

    ids: Array
    records: Array
    heap: Array


class Snapshot:
    """It keeps its chunks mapped, so no eviction, revision or `restore` changes it.

    A row's checksum is verified when it is first read: a copy gets checksums of its own, which
    would hide any damage for good.

    Args:
        with_dropped: Whether dropped episodes count as if they were there.
        index: To follow a live store cheaply: an earlier snapshot's index, which that snapshot
            must not use again. Revisions are then not replayed afresh, so later ones may show.
    """

    def __init__(
        self,
        store: ReadableStore,
        row_range: RowRange | None = None,
        progress: bool = False,
        *,
        with_dropped: bool = False,
        index: EpisodeIndex | None = None,
    ) -> None:
        self.store, self.folder, self._progress = store, store.folder, progress
        table, self.first, self.end = row_range or store.latest()
        if with_dropped and table.has_drops:
            table = replace(table, schema_version=(table.schema_version[0], False))
        self._unverified_log, self._index = table.log, index or EpisodeIndex()
        if table.log and index is None:
            table = table.with_log(table.log.alone(self.first))
        self.table, self.row_range = table, RowRange(table, self.first, self.end)
        self.schema, self.attrs = store.schema_of(table), table.metadata.attrs
        self._verified = IdSet(self.first, self.end)

    @cached_property
    def rows(self) -> int:
        """How many there are, without those that are dropped."""
        if self.table.has_drops:
            return int(self.index.episodes()[1]["length"].sum())
        return self.end - self.first

    def count_episodes(self) -> int:
        if self.table.has_drops:
            return len(self.index.episodes()[0])
        return self.table.count_episodes(self.first, self.end)

    def has(self, ids: Array) -> Array:
        """Whether each of these ids is there, and not dropped."""
        if self.table.has_drops:
            return np.asarray(self.index.locate(self.table, ids)[EPISODE_AT] != 0)
        return (ids >= self.first) & (ids < self.end)

    @cached_property
    def ids(self) -> Array | range:
        """The ids of all the rows, oldest first."""
        if self.rows == self.end - self.first:
            return range(self.first, self.end)
        starts = range(self.first, self.end, _RUN_ROWS)
        runs = (np.arange(start, min(start + _RUN_ROWS, self.end)) for start in starts)
        return np.concatenate([run[self.has(run)] for run in runs])

    def at(self, positions: Array) -> Array:
        """The ids at these positions."""
        return self.first + positions if isinstance(self.ids, range) else self.ids[positions]

    def is_revised(self, name: str) -> bool:
        """Whether the chunks may hold older values of this field."""
        return name in self._newest.fields

    @property
    def _newest(self) -> Newest:
        return self.table.log.newest() if self.table.log else Newest({}, {})

    @property
    def revision(self) -> str:
        """Changes whenever the values that ids name do, but not when rows are added."""
        edited = max((field.edited for field in self._newest.fields.values()), default=0)
        fields = digest(self.table.state.contents.field_changes)
        return f"{self.store.uuid} {self.row_range.rewind_count} {edited} {fields}"

    @cached_property
    def episode_keys(self) -> Array:
        """For each episode of the table, the number by which labels and drops know it."""
        return episode_keys(self.row_range, self.index.episodes()[1])

    def dropped_keys(self) -> Array:
        """Those of `episode_keys` that are dropped, which needs no index."""
        label = self._newest.labels.get(DROPPED)
        keys, dropped = label.columns() if label else (np.zeros(0, np.int64), np.zeros(0, np.bool_))
        return np.asarray(keys[dropped])

    def has_labels(self) -> dict[str, Array]:
        """For each label, which episodes were given it. The table has a value for all of them."""
        return {
            name: among(self.episode_keys, label.columns()[0])
            for name, label in user_labels(self.table.log).items()
        }

    @cached_property
    def index(self) -> EpisodeIndex:
        return self._index.refresh(self.row_range, endings=True)

    def episode_table(self, *, returns: bool = True, origins: bool = False) -> dict[str, Array]:
        """From the headers and rewards alone. Verifying them would read every frame."""
        columns = self.store.columns(self.row_range, self.index)
        wanted = {"return": returns, "origin": origins or "origin" in columns.labels}
        return columns.table([name for name in columns.names() if wanted.get(name, True)])

    def shift(self, ids: Array, steps: Array | int) -> Array:
        return self.index.shift(self.table, ids, steps)

    def locate(self, ids: Array) -> dict[str, Array]:
        """The `episode`, `stream`, `step` and `remaining` of each row, or -1 if it is absent."""
        return self.index.columns(self.table, ids)

    def episode_of(self, ids: Array) -> Array:
        """The id of each row's episode, or -1."""
        return self.locate(ids)["episode"]

    def stream_of(self, id: int) -> int:
        """From the row's header, so it needs no index."""
        return int(self.table.header(id)["stream"])

    def episode_ids(self, id: int) -> Array:
        """The ids of all the rows in this row's episode."""
        _, step, remaining, _ = self.index.locate(self.table, np.array([id]))[:, 0]
        return self.shift(np.array(id), np.arange(-step, remaining + 1))

    def verify(self, ids: Array) -> None:
        """Raise `CorruptStoreError` if any of these rows is damaged."""
        if self._unverified_log:
            raise_faults(self._unverified_log.faults(of=REVISIONS))
            self._unverified_log = None
        if len(ids := ids[~self._verified.has(ids)]):
            with ExitStack() as stack:
                for extent in self.table.clip(ids.min(), ids.max() + 1):
                    stack.enter_context(self.table.chunks[extent.chunk].map.reading_ahead())
                verify_rows(self.table, ids)
            self._verified.add(ids)

    def scan(self, verb: str = "") -> Iterator[Run]:
        """All the rows, oldest first, under a progress bar that says `verb`."""
        runs = self._runs()
        with (
            progress_bar(verb, self.rows, self._progress) as advance,
            Pool(1) as pool,
        ):
            following = pool.submit(lambda: next(runs, None))
            while run := following.result():
                # The disk and the checksums go on while the caller looks at this run.
                following = pool.submit(lambda: next(runs, None))
                yield run
                advance(len(run.ids))

    def _runs(self) -> Iterator[Run]:
        dtype = self.schema.layout.dtype
        for number, slot, first, rows in self.table.clip(self.first, self.end):
            chunk = self.table.chunks[number]
            records = np.ndarray(chunk.slots, dtype, chunk.map.bytes(), chunk.rows_offset)
            heap = chunk.map.bytes()[chunk.heap_offset :][: chunk.heap_size]
            step = min(_RUN_ROWS, 1 + _RUN_BYTES * chunk.slots // chunk.size)
            for start in range(0, rows, step):
                ids = np.arange(start, min(start + step, rows)) + first
                own = records[slot + start :][: len(ids)]
                if self.table.has_drops:
                    ids, own = ids[kept := self.has(ids)], own[kept]
                if len(ids):
                    self.verify(ids)
                    yield Run(ids, own, heap)

    def batches(
        self, ids: Array, names: Sequence[str] | None = None, form: Form = Form.ROWS
    ) -> Iterator[tuple[Array, "Batch"]]:
        """Any number of rows by flat name, in pieces of bounded size, each with its ids."""
        codecs = [self.schema.codecs[name] for name in names or self.schema.codecs]
        # Each piece costs a copy a millisecond, and its map a call for each size of ragged row.
        is_padded = form is Form.BATCH and any(codec.kind == "ragged" for codec in codecs)
        size = _PIECE_BYTES * (4 if is_padded or form is Form.STORED else 1)
        start, count = 0, 1 + size // row_bytes(codecs)
        while len(own := np.array(ids[start : start + count], np.int64)):
            self.verify(own)
            rows = self.store.read(self.row_range, own, names, form)
            start += len(own)
            yield own, rows
            # Only now, since stored frames take more memory if the caller has decoded them.
            count = min(16 * count, 1 + size * len(own) // size_of(rows))

    def pieces(self, name: str, ids: Array) -> Iterator[tuple[Array, Any]]:
        """`batches` of one field, without torch: an array, or a list where sizes vary."""
        return ((own, rows[name]) for own, rows in self.batches(ids, [name], Form.RAW))

    def value(self, name: str, id: int) -> Any:
        return next(self.pieces(name, np.array([id])))[1][0]

    def rewards(self, ids: Array) -> Array:
        """Each row's reward, summed over agents."""
        self.verify(ids)
        return self.store.rewards(self.row_range, np.ascontiguousarray(ids))


def size_of(value: Any, overhead: int = _OBJECT_BYTES) -> int:
    """Roughly how many bytes some values take, with so many more for each object."""
    if hasattr(value, "stores"):
        value = [dict(store) for store in value.stores]
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return overhead + sum(size_of(part, overhead) for part in parts)
    return overhead + (len(value) if isinstance(value, str) else getattr(value, "nbytes", 8))
