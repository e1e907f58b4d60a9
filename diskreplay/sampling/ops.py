"""The gather kernel's instructions. An *op* fills one array of a batch, for any store of a mix."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, cast

import numpy as np

from diskreplay._native import gather
from diskreplay.common.types import Array
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Codec, Gathered, Reading
from diskreplay.sampling.item_spec import AT_FOLLOWER, AT_ITEM, AT_LAST, Steps
from diskreplay.sampling.items import ItemSchema, Output
from diskreplay.storage.layout import FIRST, FLAGS

_ALIGNMENT = 64
Value = int | Callable[[Sequence[Array], Reading], Any]
"""A value of a batch: the index of the op whose array it is, or a function of all the arrays."""


class Op(NamedTuple):
    kind: int
    steps: Steps
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    size: int
    """The bytes of one step's value."""
    places: list[int]
    """For each store: where a record has the value, and where the one past the last row."""


class Layout:
    """Where each op's array lies in the one allocation of a batch, and the ops as a table."""

    def __init__(self, ops: Sequence[Op], fixed: Array, count: int, ahead: int) -> None:
        """For `count` items, which read the rows at the `fixed` offsets and `ahead` more."""
        self.offsets = np.union1d(fixed, np.arange(ahead + 1))
        self.size, own = 0, self.offsets.searchsorted(0)
        self.arrays: list[tuple[Array, np.dtype[Any], int]] = []
        """The shape, the dtype and the start of each."""
        rows, slots = [], [np.zeros(0, np.int64)]
        for kind, (offsets, anchor, axis, repeat, to_last), dtype, shape, size, places in ops:
            steps = np.arange(len(offsets) + ahead) if to_last else np.array(offsets)
            start = sum(map(len, slots))
            is_sparse = anchor == AT_ITEM and not to_last
            slots.append(self.offsets.searchsorted(steps) - own if is_sparse else steps)
            axes = (len(steps), *shape) if axis else shape
            stride = math.prod(axes) * dtype.itemsize
            rows.append([kind, size, anchor, start, len(steps), repeat, self.size, stride, *places])
            self.arrays.append((np.array([count, *axes]), dtype, self.size))
            self.size += -(-count * stride // _ALIGNMENT) * _ALIGNMENT
        self.ops = np.array(rows, np.int64) if rows else np.zeros((0, gather.PLACES), np.int64)
        self.slots = np.concatenate(slots)


class Ops(list[Op]):
    """Each method adds the ops for one value of a batch. `None` is a store with no fields yet."""

    def __init__(self, items: Sequence[ItemSchema | None]) -> None:
        self.items = items

    def fixed_offsets(self) -> Array:
        """The offsets of the rows that every batch reads, in rising order."""
        offsets = [np.zeros(1, np.int64)]
        for steps in {op.steps for op in self if not op.steps.to_last}:
            own = np.array(steps.offsets)
            offsets.append(own if steps.anchor == AT_ITEM else own[own <= 0])
        return np.unique(np.concatenate(offsets))

    def mask(self, steps: Steps, final: bool = False) -> int:
        """Which steps are real. With `final`, the one past the last row is too."""
        places = [1, gather.IN_FOLLOWER if final else gather.NO_PLACE] * len(self.items)
        return self._add(gather.REAL, steps, np.bool_, (), 0, places)

    def row_ids(self, steps: Steps, dtype: Any = np.int64) -> int:
        """For steps that are all that the view reads. As bools, they are their `mask`."""
        places = [gather.NO_PLACE] * 2 * len(self.items)
        return self._add(gather.ROW_ID, steps, dtype, (), np.dtype(dtype).itemsize, places)

    def discount(self, *, zero_on_termination: bool) -> int:
        """`gamma ** rows_used`."""
        kind = gather.DISCOUNT if zero_on_termination else gather.DECAY
        return self._add(kind, Steps(), np.float32, (), 0, [gather.NO_PLACE] * 2 * len(self.items))

    def is_first(self, steps: Steps) -> Value:
        places = [FLAGS, gather.NO_PLACE] * len(self.items)
        flags = self._add(gather.VALUE, steps, np.uint8, (), 1, places)
        return lambda arrays, reading: reading.copy(arrays[flags] & FIRST, np.bool_)

    def over(self, name: str, summed: bool = False) -> int:
        """An uncompressed array in each row that a transition uses, then zeros; or their return."""
        steps = Steps(axis=not summed, to_last=True)
        outputs = [Output(item.schema.codecs[name], steps) if item else None for item in self.items]
        codec = next(output.codec for output in outputs if output)
        assert isinstance(codec, FixedArray)
        kind, places = gather.RETURN if summed else gather.VALUE, self._places(outputs, 0)
        return self._add(kind, steps, codec.dtype, codec.shape, codec.size, places)

    def sizes(self, name: str) -> Value:
        """The length of a ragged field or the nodes of a graph, summed over each item's steps."""
        outputs = [item.outputs[name] if item else None for item in self.items]
        codec, steps, _ = next(output for output in outputs if output)
        sized = codec.size_places()
        assert sized
        op, axes = self._column(codec, sized[0], steps, outputs), (1, 2) if steps.axis else 1
        return lambda arrays, reading: reading.array(arrays[op][..., sized[1]].sum(axes, np.int64))

    def field(self, name: str) -> Value:
        """A field at the steps that the view asks for, decoded if it needs to be."""
        outputs = [item.outputs[name] if item else None for item in self.items]
        codec, steps, final = next(output for output in outputs if output)
        if isinstance(codec, FixedArray) and not any(o and o.codec.field.compress for o in outputs):
            places = self._places(outputs, 0)
            return self._add(gather.VALUE, steps, codec.dtype, codec.shape, codec.size, places)
        real = self.mask(steps, final=final is not None)
        # The stores of a mix may hold one field in several ways.
        codecs = {output.codec.scheme: output.codec for output in outputs if output}
        columns = {
            own: self._columns(
                own, steps, [o if o and o.codec.scheme == s else None for o in outputs]
            )
            for s, own in codecs.items()
        }

        def decode(arrays: Sequence[Array], reading: Reading) -> Any:
            parts = {
                own: Gathered(name, arrays[real], [arrays[index] for index in indices])
                for own, indices in columns.items()
            }
            if len(parts) == 1:
                return next(own.decode(gathered, reading) for own, gathered in parts.items())
            assert isinstance(codec, FixedArray)
            values = reading.empty(arrays[real].shape + codec.shape, codec.dtype)
            for own, gathered in parts.items():
                cast(FixedArray, own).fill(values, gathered, reading)
            return reading.array(values)

        return decode

    def _columns(self, codec: Codec, steps: Steps, outputs: list[Output | None]) -> list[int]:
        return [self._column(codec, index, steps, outputs) for index in range(len(codec.columns()))]

    def _column(self, codec: Codec, index: int, steps: Steps, outputs: list[Output | None]) -> int:
        column = codec.columns()[index]
        size = 0 if column.dtype is None else math.prod(column.shape) * column.dtype.itemsize
        # A small array may be inline in one store, and compressed in another.
        is_array = isinstance(codec, FixedArray) and index == 0
        as_span = column.dtype is None or is_array
        dtype, shape = (np.int64, (2,)) if as_span else (column.dtype, column.shape)
        size = cast(FixedArray, codec).size if is_array else size
        kind = gather.SPAN if as_span else gather.VALUE
        return self._add(kind, steps, dtype, shape, size, self._places(outputs, index))

    def _places(self, outputs: list[Output | None], index: int) -> list[int]:
        places = []
        for item, output in zip(self.items, outputs, strict=True):
            place = final = gather.NO_PLACE
            if item and output:
                place = item.schema.place(output.codec.columns()[index])
                if output.final is output.codec:
                    final = gather.IN_FOLLOWER
                elif output.final:
                    final = item.schema.place(output.final.columns()[index])
            places += [place, final]
        return places

    def _add(
        self, kind: int, steps: Steps, dtype: Any, shape: Any, size: int, places: list[int]
    ) -> int:
        # A small value of one row, at one place in every store, has a quicker loop.
        distinct = set(compress(zip(places[::2], places[1::2], strict=True), self.items))
        if kind == gather.VALUE and size < gather.LARGE and not steps.axis and len(distinct) == 1:
            ((place, final),) = distinct
            if steps.offsets[0] and final == gather.IN_FOLLOWER:
                steps = Steps(anchor=AT_FOLLOWER)
            elif steps.offsets[0]:
                steps, place = Steps(anchor=AT_LAST), final
            kind, places = gather.ONE_VALUE, [place] * len(places)
        self.append(Op(kind, steps, np.dtype(dtype), shape, size, places))
        return len(self) - 1
