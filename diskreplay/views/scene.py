"""The rows of a view's stores at one moment, and the reading of a batch from them."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NoReturn

import numpy as np

from diskreplay.errors import CorruptStoreError
from diskreplay.fields import tree as trees
from diskreplay.fields.codec import Allocate, DamagedValueError, Form, Reading, allocate_plain
from diskreplay.fields.field import is_bfloat16
from diskreplay.fields.numbers import as_tensor
from diskreplay.storage.layout import MAX_IDS, Array
from diskreplay.storage.table import FIRST_ID, Version
from diskreplay.storage.verify import raise_faults, row_faults
from diskreplay.views import gather as kernel
from diskreplay.views.batch import Batch
from diskreplay.views.gather import SOURCE_SHIFT, gather
from diskreplay.views.links import count_followers
from diskreplay.views.plan import Block, Plan
from diskreplay.views.pressure import SLOW_SECONDS, Pressure

Output = Callable[[Array], Any]
_NOWHERE = np.empty(0, np.uint8)


def output_for(name: str, plan: Plan) -> Output:
    if name == "numpy":
        return lambda array: array
    import torch

    has_bfloat16 = any(map(is_bfloat16, plan.dtypes))
    return as_tensor if has_bfloat16 or not plan.is_direct else torch.from_numpy


class Frame:
    """The kernel's arrays for some windows. It holds no map, so a view may keep it."""

    def __init__(self, plan: Plan, windows: Sequence[Version], old: "Frame | None") -> None:
        self.plan = plan
        self.arrays = [table.array for table, _, _ in windows]
        self.bounds = [window[1:] for window in windows]
        self.offsets: Array = (
            np.arange(len(windows)) << SOURCE_SHIFT if old is None else old.offsets
        )
        self.sources: Array = old.sources.copy() if old and old.plan is plan else plan.sources()
        if len(windows) == 1:
            self.table = self.arrays[0]
            self.sources[0, kernel.FIRST], self.sources[0, kernel.END] = self.bounds[0]
            return
        self.sources[:, : kernel.END + 1] = self.bounds + self.offsets[:, None]
        if old and all(a is b for a, b in zip(old.arrays, self.arrays, strict=True)):
            self.table = old.table
        else:
            self.table = np.concatenate(self.arrays, axis=1)
            self.table[FIRST_ID] += np.repeat(self.offsets, [a.shape[1] for a in self.arrays])

    def shows(self, windows: Sequence[Version]) -> bool:
        for index, (table, first, end) in enumerate(windows):
            if table.array is not self.arrays[index] or (first, end) != self.bounds[index]:
                return False
        return True


class Scene:
    """A frame, and the windows that keep its addresses mapped."""

    __slots__ = ("frame", "output", "pressure", "windows")

    def __init__(
        self, frame: Frame, windows: Sequence[Version], output: Output, pressure: Pressure
    ) -> None:
        self.frame, self.windows, self.output, self.pressure = frame, windows, output, pressure

    def episode_lengths(self, ids: Array) -> Array:
        frame = self.frame
        ends = frame.sources[ids >> SOURCE_SHIFT, kernel.END]
        return count_followers(frame.table, ids, ends) + 1

    def _block(self, plan: Plan, ids: Array) -> Block:
        if plan.kind == "episodes":
            return plan.block(len(ids), int(self.episode_lengths(ids).max(initial=0)))
        return plan.block(len(ids))

    def _gather(self, plan: Plan, ids: Array, allocate: Allocate) -> Sequence[Array]:
        frame, pressure, block = self.frame, self.pressure, self._block(plan, ids)
        ops, ahead, memory = block.ops, block.ahead, allocate(block.size)
        mode, started = pressure.mode, perf_counter()
        status = gather(frame.table, frame.sources, ops, ids, plan.back, ahead, memory, mode)
        if mode or perf_counter() - started > SLOW_SECONDS:
            pressure.observe()
        if status:
            id = int(ids[status >> 2])
            if status & 3 == kernel.GONE:
                raise KeyError(f"id {id} is not an item of this view")
            self._damaged(
                ids[status >> 2 :][:1], "a row is not as it was written", plan is frame.plan
            )
        return block.arrays(memory)

    def advise(self, ids: Array) -> None:
        """Have the system start reading the values of these items."""
        frame, block = self.frame, self._block(self.frame.plan, ids)
        ops, back, ahead = block.ops, frame.plan.back, block.ahead
        gather(frame.table, frame.sources, ops, ids, back, ahead, _NOWHERE, kernel.ADVISE_ONLY)

    def read(
        self, ids: Array, form: Form = Form.BATCH, allocate: Allocate = allocate_plain
    ) -> Batch:
        """The items with these ids, which the caller has checked."""
        plan, output = self.frame.plan, self.output
        arrays = self._gather(plan, ids, allocate)
        if plan.is_direct and form is Form.BATCH:
            values = map(output, arrays)
            own_ids = next(values)
            batch = Batch(zip(plan.fields, values))  # noqa: B905
            batch.ids, batch.lengths = own_ids, {}
            if plan.discount:
                batch.discount = next(values)
            elif plan.mask:
                batch.mask = next(values)
        else:
            batch = self._finish(ids, arrays, form, allocate)
        if not plan.is_flat:
            nested = trees.fill(plan.tree, batch)
            batch.clear()
            batch.update(nested)
        return batch

    def _finish(self, ids: Array, arrays: Sequence[Array], form: Form, allocate: Allocate) -> Batch:
        plan = self.frame.plan
        output = (lambda array: array) if form in (Form.ROWS, Form.RAW) else self.output
        reading = Reading(form, allocate, output, lambda: self._check_rows(ids))

        def value(part: Any) -> Any:
            if isinstance(part, int):
                return reading.array(arrays[part])
            return part and part(arrays, reading)

        try:
            batch = Batch({name: value(part) for name, part in plan.fields.items()})
        except DamagedValueError as error:
            self._damaged(ids, str(error), True)
        batch.ids, batch.lengths = value(plan.ids), reading.lengths
        batch.discount, batch.mask = value(plan.discount), value(plan.mask)
        return batch

    def row_ids(self, ids: Array) -> Array:
        """For each item, the ids of the rows that it reads, padded with -1."""
        return self._gather(self.frame.plan.windows(), ids, allocate_plain)[1]

    def _check_rows(self, ids: Array) -> None:
        rows = np.unique(self.row_ids(ids))
        for id in rows[rows >= 0].tolist():
            table = self.windows[id >> SOURCE_SHIFT][0]
            raise_faults(row_faults(table.chunks, table.clip(id % MAX_IDS, id % MAX_IDS + 1)))

    def _damaged(self, ids: Array, reason: str, look_closer: bool) -> NoReturn:
        if look_closer:
            self._check_rows(ids)
        id = int(ids[0])
        chunk = self.windows[id >> SOURCE_SHIFT][0].chunk_of(id % MAX_IDS)
        raise CorruptStoreError(
            f"{chunk.path} or a chunk beside it is damaged, near id {id % MAX_IDS}: {reason}; "
            "verify() lists the damaged rows"
        )
