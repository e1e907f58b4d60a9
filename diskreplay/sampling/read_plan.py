"""`ReadPlan`: how to read a view's batches, worked out once from its stores' item schemas."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from diskreplay._native import gather, lookup
from diskreplay._native.cold_reads import ColdReadDetector
from diskreplay._native.gather import DamagedRowError, Gatherer, allocate_plain, made
from diskreplay.batch import Batch, new_batch
from diskreplay.common.types import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.errors import CorruptStoreError
from diskreplay.fields import tree as trees
from diskreplay.fields.codec import Allocate, DamagedValueError, Form, Reading
from diskreplay.fields.field import is_bfloat16
from diskreplay.fields.numbers import as_tensor
from diskreplay.fields.revised import kernel_records
from diskreplay.sampling.decoding import unpack
from diskreplay.sampling.items import ItemSchema
from diskreplay.sampling.labels import LabelColumn
from diskreplay.sampling.ops import Layout, Ops, Value
from diskreplay.sampling.returns import Returns
from diskreplay.storage.extents import ExtentTable, RowRange
from diskreplay.storage.verify import verify_rows

BY_LINKS = np.empty((0, 0), np.int64)
"""The `found` of a plan that needs no episode index."""
Labels = Sequence[tuple[str, Array]]
"""The name of each label, and its value for each item."""
_FEW_STEPS = 8
_KEPT_LAYOUTS = 64
_ITEM = Form.ITEM  # Looking up a member of an enum is slow.
_CHANGED_ROW = "a row is not as it was written"


class ReadPlan:
    """Reads from one store, or from like stores of a mix. `items` has `None` for any others.

    Sequences that cross episodes need the `Filters.sides` of each store.
    """

    def __init__(
        self,
        items: Sequence[ItemSchema | None],
        cold_reads: ColdReadDetector | None = None,
        sides: Sequence[Array] = (),
    ) -> None:
        first, *_ = known = [item for item in items if item]
        self.items, self._tree, self._spec = items, first.tree, first.spec
        self.is_flat = isinstance(first.tree, dict) and all(k == v for k, v in first.tree.items())
        self.pads_items = any(
            steps.to_last or codec.kind == "ragged" or (codec.kind == "graph" and steps.axis)
            for codec, steps, _ in first.outputs.values()
        )
        """Whether an item in a batch is not as it would be alone."""
        ops = Ops(items)
        self._plan_values(ops, first)

        self._ahead = max(item.spec.n_step - 1 + item.follows for item in known)
        """How many rows after its own an item may use, if they are there."""
        if first.spec.every and first.spec.every.to_last:
            self._ahead = MAX_IDS
        limits = [(item.spec.n_step - 1, item.follows, 0) if item else (0, 0, 0) for item in items]
        self._limits = np.array(limits, np.int64) if self._returns else np.full_like(limits, -1)
        self._sides, self._limits[: len(sides), 2] = sides, [own.ctypes.data for own in sides]
        offsets = ops.fixed_offsets()
        self._own_slot = int(offsets.searchsorted(0))
        by_links = offsets[-1] == 0 and offsets[0] == -self._own_slot
        self._by_links = by_links and not self._ahead and not first.spec.cross_episodes
        self.labels = {name: LabelColumn(name, items) for name in first.labels}
        self.needs_index = not self._by_links or bool(self.labels)

        self._layout = lru_cache(_KEPT_LAYOUTS)(partial(Layout, ops, offsets))
        gammas = np.array([(item and item.spec.gamma) or 0.0 for item in items], np.float64)
        revised, cold_reads = partial(_revised_fields, items), cold_reads or ColdReadDetector()
        self.gatherer = Gatherer(offsets, self._layout, gammas, revised, cold_reads)
        self._may_be_bfloat16 = self._decodes or any(is_bfloat16(op.dtype) for op in ops)
        self._outputs: dict[str, Callable[[Array], Any]] = {"numpy": np.asarray}

    def _plan_values(self, ops: Ops, item: ItemSchema) -> None:
        """Say where each field, attribute and mask of a batch comes from."""
        spec = item.spec
        self._returns = returns = None if spec.gamma is None else Returns(ops)
        self.fields: dict[str, Value] = {}
        read = ops.sizes if spec.sizes else ops.field
        for name in item.outputs:
            value = returns.value(name) if returns else None
            self.fields[name] = read(name) if value is None else value
        self._attributes: dict[str, Value] = {"discount": returns.discount()} if returns else {}
        if spec.every:
            self._attributes["mask"] = ops.row_ids(spec.every, np.bool_)
            self._attributes["row_ids"] = ops.row_ids(spec.every)
            if spec.cross_episodes:
                self._attributes["is_first"] = ops.is_first(spec.every)
        self._masks = {name: ops.mask(steps._replace(repeat=False)) for name, steps in spec.windows}
        values = [*self.fields.values(), *self._attributes.values(), *self._masks.values()]
        self._decodes = not all(isinstance(value, int) for value in values)

    def output(self, name: str) -> Callable[[Array], Any]:
        """What makes an array a `"torch"` or a `"numpy"` value, in the same memory."""
        if name not in self._outputs:
            import torch

            self._outputs[name] = as_tensor if self._may_be_bfloat16 else torch.from_numpy
        return self._outputs[name]

    def locate(
        self, row_ranges: Sequence[RowRange], indexes: Array, ids: Array, longest: int = 0
    ) -> tuple[Array, Array]:
        """The items' places in their episodes, as `lookup.locate` gives them, and their `found`.

        Episodes are padded as if one of them had `longest` rows after its first.
        """
        try:
            places = self.gatherer.locate(row_ranges, indexes, ids)
        except DamagedRowError as error:
            raise _damaged(row_ranges, error.args[0], _CHANGED_ROW) from None
        if self._by_links:
            return places, BY_LINKS
        ahead = self._ahead
        if ahead > _FEW_STEPS:  # Then the cost follows the rows that are there.
            ahead = min(ahead, int(places[lookup.REMAINING].max(initial=longest)))
        offsets, cross = self._layout(len(ids), ahead).offsets, self._spec.cross_episodes
        return places, lookup.fill_slots(places, ids, offsets, self._limits, cross)

    def longest(self, row_ranges: Sequence[RowRange], indexes: Array, ids: Array) -> int:
        """If the items are episodes, the most rows that one has after its first."""
        if self._ahead < MAX_IDS:
            return 0
        return int(self.locate(row_ranges, indexes, ids)[0][lookup.REMAINING].max())

    def labels_of(self, row_ranges: Sequence[RowRange], ids: Array, places: Array) -> Labels:
        """The labels of the items that `locate` has just found, while the locks are held."""
        return [(name, own.of(row_ranges, ids, places)) for name, own in self.labels.items()]

    def read(
        self,
        row_ranges: Sequence[RowRange],
        ids: Array,
        found: Array = BY_LINKS,
        form: Form = Form.BATCH,
        allocate: Allocate = allocate_plain,
        output: str = "numpy",
        revise: Callable[[dict[str, Any]], None] | None = None,
        labels: Labels = (),
    ) -> Batch:
        """The items with these ids, by flat name. `revise` may change their values in place."""
        as_output = self._outputs.get(output) or self.output(output)
        convert = partial(_only_item, as_output) if form is _ITEM else as_output
        lengths: dict[str, Any] = {}
        offsets: dict[str, Any] | None = {} if self._spec.packed else None
        reading = None
        try:
            arrays = self.gatherer.read(row_ranges, ids, found, allocate)
            returns = self._returns
            if (
                returns
                and returns.may_end_early
                and (ends := returns.early_ends(arrays)) is not None
            ):
                found = self._stopping_at(found, ends)
                arrays = self.gatherer.read(row_ranges, ids, found, allocate)
            if self._decodes:
                check = partial(self._verify, row_ranges, ids, found)
                reading = Reading(ids, form, allocate, as_output, check, lengths, offsets)
            batch = new_batch(made(self.fields, arrays, convert, reading))
            batch.__dict__ = attributes = made(self._attributes, arrays, convert, reading)
            if self._masks:
                batch.masks = made(self._masks, arrays, convert, reading)
            if reading and reading.packed:
                unpack(reading.packed)
        except DamagedRowError as error:
            self._verify(row_ranges, ids, found)
            raise _damaged(row_ranges, error.args[0], _CHANGED_ROW) from None
        except DamagedValueError as error:
            self._verify(row_ranges, ids, found)
            raise _damaged(row_ranges, ids[0], str(error)) from error
        attributes["ids"], attributes["lengths"] = convert(ids), lengths
        if offsets is not None:
            batch.offsets = offsets
        for name, own in labels:
            if own.dtype.hasobject:
                batch[name] = own[0] if form is _ITEM else own.tolist()
            else:
                batch[name] = convert(own)
        if revise:
            revise(self._as_arrays(batch, arrays))
        return batch

    def _stopping_at(self, found: Array, ends: Array) -> Array:
        """`found` for items that use no more than `ends` rows after their own."""
        found = found.copy()
        for row, slot in ((gather.LAST, self._own_slot), (gather.AFTER, self._own_slot + 1)):
            np.minimum(found[row], slot + ends, out=found[row])
        return found

    def _as_arrays(self, batch: Batch, arrays: Sequence[Array]) -> dict[str, Any]:
        """The batch's fields, as arrays where there are any: tensors are slower to change."""
        return {n: arrays[v] if isinstance(v, int) else batch[n] for n, v in self.fields.items()}

    def nest(self, batch: Batch) -> Batch:
        """Nest a batch's fields as they were added."""
        nested = trees.fill(self._tree, dict(batch))
        batch.clear()
        dict.update(batch, nested)
        return batch

    def _verify(self, row_ranges: Sequence[RowRange], ids: Array, found: Array) -> None:
        """Check the checksums of the rows that these items read."""
        rows = self.gatherer.rows_read(row_ranges, ids, found)
        for source in np.unique(rows >> SOURCE_SHIFT):
            verify_rows(row_ranges[source].table, rows[rows >> SOURCE_SHIFT == source] % MAX_IDS)


def _only_item(output: Callable[[Array], Any], array: Array) -> Any:
    return output(array)[0]


def _damaged(row_ranges: Sequence[RowRange], id: int, reason: str) -> CorruptStoreError:
    chunk = row_ranges[id >> SOURCE_SHIFT].table.chunk_of(id % MAX_IDS)
    return CorruptStoreError(
        f"{chunk.path} or a chunk beside it is damaged, near id {id % MAX_IDS}: {reason}; "
        "verify() lists the damaged rows"
    )


def _revised_fields(
    items: Sequence[ItemSchema | None], source: int, table: ExtentTable
) -> Array | None:
    """The kernel's `Revised` records of a store's written or added fields, if it has any."""
    if not (item := items[source]) or not (table.log or item.schema.added):
        return None
    return kernel_records(item.schema, table.log.newest().fields if table.log else {})
