"""`ReadableStore`: all that the views of one open store share. It cannot write."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay._native.cold_reads import ColdReadDetector
from diskreplay._native.generator import Generator
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.codec import Form
from diskreplay.fields.revised import revised_schema
from diskreplay.fields.schema import Schema
from diskreplay.sampling.columns import Columns
from diskreplay.sampling.episodes import EpisodeIndex
from diskreplay.sampling.item_spec import ItemSpec
from diskreplay.sampling.items import ItemSchema
from diskreplay.sampling.priorities import Priorities
from diskreplay.storage import checksummed_json
from diskreplay.storage.extents import ExtentTable, RowRange
from diskreplay.storage.lock import has_writer
from diskreplay.storage.reader import Reader
from diskreplay.storage.statefile import STATE_FILE

if TYPE_CHECKING:
    from diskreplay.batch import Batch
    from diskreplay.sampling.read_plan import ReadPlan


class Locks:
    """Holds many locks, for a fraction of what an `ExitStack` costs."""

    def __init__(self, locks: Sequence[Any]) -> None:
        self._locks = locks

    def __enter__(self) -> None:
        try:
            for lock in self._locks:
                lock.acquire()
        except BaseException:
            with suppress(RuntimeError):  # It stops at the first that is not held.
                self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        for lock in self._locks:
            lock.release()


class ReadableStore:
    """A store's rows and schema, its episode index, its priorities and its random generator."""

    def __init__(self, reader: Reader, seed: int | None, output: str) -> None:
        self.reader, self.folder, self.output = reader, reader.folder, output
        self.uuid = reader.current.table.state.uuid
        """What tells the store from any other. A pushed copy has the same."""
        self.latest = reader.latest
        """Gives the rows as they are now, after catching up with the writer."""
        self.generator = Generator() if seed is None else Generator(seed)
        self.cold_reads = ColdReadDetector()
        self.lock = threading.RLock()
        """Held while the index, the priorities or a selection is used."""
        self.index = EpisodeIndex()
        self.priorities = Priorities(reader, self.index)
        self.selections: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self.last_selection: object = None
        self._plans: dict[tuple[str, ...] | None, tuple[Schema, ReadPlan]] = {}
        self._extended: tuple[object, Schema] | None = None
        self._parsed = self._parse()
        self._shown = 0, list[int]()

    @property
    def closed(self) -> bool:
        return self.reader.closed

    @property
    def checkpoint(self) -> str | None:
        """The name of the checkpoint at which it was opened, if any."""
        return self.reader.checkpoint.name if self.reader.checkpoint else None

    @property
    def writable(self) -> bool:
        """Whether this handle is the store's writer."""
        return self.priorities.writing

    def has_writer(self) -> bool:
        """Whether rows may still come, from a writer in this process or in another."""
        return not self.checkpoint and has_writer(self.folder)

    def _parse(self) -> tuple[object, Schema]:
        """The schema as stored and as parsed: one value, so that no thread sees half a change."""
        plain = self.reader.current.table.state.schema
        return plain, Schema.parse(plain, self.folder / STATE_FILE)

    def schema(self) -> Schema:
        """The schema as of the last call of `latest`."""
        return self.schema_of(self.reader.current.table)

    def schema_of(self, table: ExtentTable) -> Schema:
        """Once a row has fixed a schema, only revisions can change its fields."""
        plain, schema = self._parsed
        if not schema.fixed and self.reader.current.table.state.schema != plain:
            _, schema = self._parsed = self._parse()
        if not (table.schema_version and (changes := table.schema_version[0])):
            return schema
        if (extended := self._extended) is None or extended[0] != changes:
            with checksummed_json.parsing(self.folder / STATE_FILE):
                extended = self._extended = changes, revised_schema(schema, *changes)
        return extended[1]

    def read(
        self, row_range: RowRange, ids: Array, keys: Sequence[str] | None, form: Form = Form.ROWS
    ) -> "Batch":
        """Rows as they were added, as NumPy values by flat name."""
        keys = None if keys is None else tuple(keys)
        schema, known = self.schema_of(row_range.table), self._plans.get(keys)
        if known is None or known[0] is not schema:
            # Slow to import, and `diskreplay info` reads no row.
            from diskreplay.sampling.read_plan import ReadPlan

            plan = ReadPlan([ItemSchema(schema, ItemSpec(keys=keys))], self.cold_reads)
            known = self._plans[keys] = schema, plan
        return known[1].read([row_range], ids, form=form)

    def rewards(self, row_range: RowRange, ids: Array) -> Array:
        """Each row's reward, summed over agents."""
        sums, names = np.zeros(len(ids)), self.schema_of(row_range.table).rewards
        with np.errstate(all="ignore"):
            for values in self.read(row_range, ids, names).values():
                sums += values.sum(tuple(range(1, values.ndim)), np.float64)
        return sums

    def columns(self, row_range: RowRange, index: EpisodeIndex | None = None) -> Columns:
        rewards = self.schema_of(row_range.table).rewards
        return Columns(index or self.index, row_range, rewards, self.rewards)

    def episode_table(self) -> dict[str, Array]:
        columns = self.columns(self.latest())
        table = columns.table(columns.names())
        self._shown = len(table["id"]), table["id"][1:][-1:].tolist()
        return table

    def check_shown(self, heads: Array) -> None:
        """Raise if a mask over the last `episode_table` would fit these episodes, but be shifted.

        A reader cannot help that: its writer may turn the ring at any moment.
        """
        count, newest = self._shown
        if not self.writable and count == len(heads) and newest != heads[1:][-1:].tolist():
            raise SchemaError(
                "episodes have come and gone since episode_table(), so this mask would choose "
                "others; give episodes= their ids, as in table['id'][mask], or a function"
            )
