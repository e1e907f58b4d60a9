"""Runs a program on the stores of a view, and makes a batch of what the kernel gives."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from diskreplay._native import gather as kernel
from diskreplay._native import lookup
from diskreplay._native.gather import gather
from diskreplay.batch import Batch, new_batch
from diskreplay.common.threads import SHARE_BYTES, in_runs
from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.errors import CorruptStoreError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Allocate, DamagedValueError, Form, Reading, allocate_plain
from diskreplay.fields.field import is_bfloat16
from diskreplay.fields.numbers import as_tensor
from diskreplay.fields.schema import Schema
from diskreplay.sampling.cold_reads import ColdReadDetector
from diskreplay.sampling.decoding import unpack
from diskreplay.sampling.read_plan import Block, ReadPlan, Value
from diskreplay.storage.extents import FIRST_ID, ExtentTable, RowRange
from diskreplay.storage.verify import verify_rows

BY_LINKS = np.empty((0, 0), np.int64)
"""The `found` of a program that needs no index."""
_NOWHERE = np.empty(0, np.uint8)
_FEW_STEPS = 8
_BATCH = Form.BATCH  # Looking up a member of an enum is slow.
Revise = Callable[[dict[str, Any]], None] | None


@dataclass(slots=True)
class Joined:
    """The kernels' arrays for some versions. It holds no map, so a view may keep it."""

    table: Array
    sources: Array
    tables: list[Array]
    """Each store's own part of `table`. This and `ends` tell whether a version is the same."""
    ends: list[int]
    revised: list[Array | None]
    """Keeps alive the records whose addresses are in `sources`."""


def _revised_fields(schema: Schema, table: ExtentTable) -> Array | None:
    """The kernel's `Revised` records of the fields that were written or added, if there are any."""
    if not (table.log or schema.added):
        return None
    written, records = table.log.newest().fields if table.log else {}, []
    for name in written.keys() | schema.added.keys():
        if isinstance(codec := schema.codecs.get(name), FixedArray) and codec.size:
            pointers = (0, 0, 0)
            if (own := written.get(name)) and own.size == codec.size:
                pointers = own.addresses.ctypes.data, own.first, len(own.addresses)
            fill = schema.added[name].ctypes.data if name in schema.added else 0
            records.append((schema.place(codec.columns()[0]), codec.size, *pointers, fill))
    return np.array([*records, (0,) * 6], np.int64) if records else None


class Fetcher:
    """Reads batches. Each call takes the version of each store, which keeps its rows mapped."""

    def __init__(self, program: ReadPlan, cold_reads: ColdReadDetector) -> None:
        self.program, self._cold_reads = program, cold_reads
        items = program.items
        gammas = np.array([(item and item.offsets.gamma) or 0.0 for item in items], np.float64)
        sources = np.zeros((len(items), kernel.REVISED + 1), np.int64)
        sources[:, kernel.GAMMA] = gammas.view(np.int64)
        count = len(items)
        self._joined = Joined(BY_LINKS, sources, [BY_LINKS] * count, [0] * count, [None] * count)
        self._shifts = np.arange(len(items)) << SOURCE_SHIFT
        limits = [(i.offsets.n_step - 1, i.follows) if i else (0, 0) for i in items]
        self._limits = np.array(limits, np.int64) if program.returns else np.full_like(limits, -1)
        self._outputs: dict[str, Callable[[Array], Any]] = {"numpy": lambda array: array}

    def output(self, name: str) -> Callable[[Array], Any]:
        """What makes an array a `"torch"` or a `"numpy"` value."""
        if name not in self._outputs:
            import torch

            plain = self.program.is_direct and not any(map(is_bfloat16, self.program.dtypes))
            self._outputs[name] = torch.from_numpy if plain else as_tensor
        return self._outputs[name]

    def joined(self, row_ranges: Sequence[RowRange]) -> Joined:
        """The kernels' arrays for these versions. Only what has changed is worked out again."""
        known = self._joined
        if len(row_ranges) == 1 and row_ranges[0].table.array is known.table:
            if row_ranges[0].end == known.ends[0]:
                return known
            _, first, end = row_ranges[0]
            sources = known.sources.copy()  # Another thread may be reading with the old one.
            sources[0, kernel.FIRST_ID], sources[0, kernel.END_ID] = first, end
            self._joined = known = Joined(known.table, sources, known.tables, [end], known.revised)
            return known
        for row_range, array, end in zip(row_ranges, known.tables, known.ends, strict=True):
            if row_range.table.array is not array or row_range.end != end:
                return self._join(row_ranges, known)
        return known

    def _join(self, row_ranges: Sequence[RowRange], known: Joined) -> Joined:
        tables, sources = [row_range.table.array for row_range in row_ranges], known.sources.copy()
        bounds = [row_range[1:] for row_range in row_ranges]
        sources[:, : kernel.GAMMA] = bounds + self._shifts[:, None]
        table = tables[0] if len(tables) == 1 else known.table
        if len(tables) > 1 and not all(map(operator.is_, tables, known.tables)):
            table = np.concatenate(tables, axis=1)
            table[FIRST_ID] += np.repeat(self._shifts, [one.shape[1] for one in tables])
        revised = known.revised.copy()
        for source, item in enumerate(self.program.items):
            if item and tables[source] is not known.tables[source]:
                revised[source] = own = _revised_fields(item.schema, row_ranges[source].table)
                sources[source, kernel.REVISED] = 0 if own is None else own.ctypes.data
        ends = [row_range.end for row_range in row_ranges]
        self._joined = joined = Joined(table, sources, tables, ends, revised)
        return joined

    def locate(self, row_ranges: Sequence[RowRange], indexes: Array, ids: Array) -> Array:
        """`lookup.locate` for ids that are in the stores. `indexes` must be caught up."""
        places = self._cold_reads.run(lookup.locate, self.joined(row_ranges).table, indexes, ids)
        if np.count_nonzero(places[lookup.EPISODE_AT]) < len(ids):
            id = ids[places[lookup.EPISODE_AT].argmin()]
            self._damaged(row_ranges, id, "a row is not as it was written")
        return places

    def find_rows(self, places: Array, ids: Array) -> Array:
        """The `found` that a program which needs the index reads, given what `locate` gave."""
        ahead = self.program.ahead
        if ahead > _FEW_STEPS:  # Then the cost follows the rows that are there.
            ahead = min(ahead, int(places[lookup.REMAINING].max(initial=0)))
        offsets, cross = self.program.block(len(ids), ahead).offsets, self.program.cross_episodes
        return lookup.fill_slots(places, ids, offsets, self._limits, cross)

    def advise(self, row_ranges: Sequence[RowRange], ids: Array, found: Array) -> None:
        """Have the system start reading the values of these items."""
        self._gather(row_ranges, ids, found, lambda size: _NOWHERE, kernel.ADVISE)

    def fetch(
        self,
        row_ranges: Sequence[RowRange],
        ids: Array,
        found: Array = BY_LINKS,
        form: Form = Form.BATCH,
        allocate: Allocate = allocate_plain,
        output: str = "numpy",
        revise: Revise = None,
    ) -> Batch:
        """The items with these ids, by flat name. `revise` may change their values in place."""
        program, convert = self.program, self._outputs.get(output) or self.output(output)
        arrays = self._gather(row_ranges, ids, found, allocate, kernel.READ)
        returns = program.returns
        if returns and returns.may_end_early and (lasts := returns.early_ends(arrays)) is not None:
            found = found.copy()
            for row, slot in ((kernel.LAST, program.own), (kernel.AFTER, program.own + 1)):
                np.minimum(found[row], slot + lasts, out=found[row])
            arrays = self._gather(row_ranges, ids, found, allocate, kernel.READ)
        if not program.is_direct or form is not _BATCH:
            check = partial(self._verify, row_ranges, ids, found)
            return self._finish(
                row_ranges, arrays, Reading(ids, form, allocate, convert, check), revise
            )
        if revise:  # While they are arrays, which is quicker.
            revise(dict(zip(program.fields, arrays)))  # noqa: B905
        values = map(convert, arrays)
        batch = new_batch(zip(program.fields, values))  # noqa: B905
        batch.ids, batch.lengths = convert(ids), {}
        for name in program.attributes:
            setattr(batch, name, next(values))
        if program.masks:
            batch.masks = dict(zip(program.masks, values, strict=True))
        return batch

    def _finish(
        self,
        row_ranges: Sequence[RowRange],
        arrays: Sequence[Array],
        reading: Reading,
        revise: Revise,
    ) -> Batch:
        """The batch, where codecs or returns have work left to do on the kernel's arrays."""
        program, ids = self.program, reading.ids

        def finish(value: Value) -> Any:
            return (
                reading.array(arrays[value]) if isinstance(value, int) else value(arrays, reading)
            )

        try:
            batch = new_batch({name: finish(value) for name, value in program.fields.items()})
            if reading.packed:
                unpack(reading.packed)
        except DamagedValueError as error:
            reading.check_rows()
            self._damaged(row_ranges, ids[0], str(error))
        if revise:
            revise(batch)
        batch.ids, batch.lengths = reading.array(ids), reading.lengths
        vars(batch).update({name: finish(value) for name, value in program.attributes.items()})
        if program.masks:
            batch.masks = {name: finish(value) for name, value in program.masks.items()}
        return batch

    def fetch_one(self, row_ranges: Sequence[RowRange], ids: Array, found: Array) -> Array:
        """The array of a program's only field, without the cost of a batch."""
        if self.program.is_direct:
            return self._gather(row_ranges, ids, found, allocate_plain, kernel.READ)[0]
        array: Array = next(iter(self.fetch(row_ranges, ids, found).values()))
        return array

    def nest(self, batch: Batch) -> Batch:
        """Nest a batch's fields as they were added."""
        nested = trees.fill(self.program.tree, dict(batch))
        batch.clear()
        batch.update(nested)
        return batch

    def _gather(
        self,
        row_ranges: Sequence[RowRange],
        ids: Array,
        found: Array,
        allocate: Allocate,
        task: int,
    ) -> Sequence[Array]:
        program, joined = self.program, self.joined(row_ranges)
        table, sources = joined.table, joined.sources
        ahead = len(found) + kernel.LAST - program.own - 1 if program.ahead else 0
        block = program.block(len(ids), ahead)
        memory = allocate(block.size)
        if block.size >= 2 * SHARE_BYTES and task == kernel.READ:
            status = self._gather_in_parts(table, sources, block, ids, found, memory)
        else:
            ops, own = block.ops, program.own
            status = self._cold_reads.run(
                gather, table, sources, ops, block.slots, ids, found, own, memory, task
            )
        if status:
            item, fault = divmod(status, kernel.FAULTS)
            if fault == kernel.GONE:
                raise KeyError(f"id {ids[item]} is not an item of this view")
            self._verify(row_ranges, ids, found)
            self._damaged(row_ranges, ids[item], "a row is not as it was written")
        return block.arrays(memory) if task == kernel.READ else ()

    def _gather_in_parts(
        self, table: Array, sources: Array, block: Block, ids: Array, found: Array, memory: Array
    ) -> int:
        """Each thread fills in a run of the items. Returns the status of the first bad one."""
        faults = []

        def read(run: slice) -> None:
            part = ids[run], found[:, run].copy()
            arguments = block.ops_from(run.start), block.slots, *part, self.program.own, memory
            if status := self._cold_reads.run(gather, table, sources, *arguments, kernel.READ):
                faults.append(status + kernel.FAULTS * run.start)

        in_runs(read, len(ids), block.size)
        return min(faults, default=kernel.FINE)

    def rows_read(self, row_ranges: Sequence[RowRange], ids: Array, found: Array) -> Array:
        """The ids of the rows that these items read, flat and with repeats."""
        if len(found):
            return found[: kernel.LAST].reshape(-1)
        rows = np.empty((self.program.own + 1) * len(ids), np.int64)
        self._gather(row_ranges, ids, found, lambda size: rows.view(np.uint8), kernel.LIST_ROWS)
        return rows

    def _verify(self, row_ranges: Sequence[RowRange], ids: Array, found: Array) -> None:
        """Check the checksums of the rows that these items read."""
        rows = self.rows_read(row_ranges, ids, found)
        for source in np.unique(rows >> SOURCE_SHIFT):
            verify_rows(row_ranges[source].table, rows[rows >> SOURCE_SHIFT == source] % MAX_IDS)

    def _damaged(self, row_ranges: Sequence[RowRange], id: int, reason: str) -> NoReturn:
        chunk = row_ranges[id >> SOURCE_SHIFT].table.chunk_of(id % MAX_IDS)
        raise CorruptStoreError(
            f"{chunk.path} or a chunk beside it is damaged, near id {id % MAX_IDS}: {reason}; "
            "verify() lists the damaged rows"
        )
