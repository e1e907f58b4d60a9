"""Compiles the item schemas of a view's stores into the gather kernel's ops."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple, cast

import numpy as np

from diskreplay._native import gather
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.errors import SchemaError
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Codec, Gathered, Reading
from diskreplay.sampling.item_spec import AT_FOLLOWER, AT_ITEM, AT_LAST, Steps
from diskreplay.sampling.items import ItemSchema, Output
from diskreplay.sampling.returns import Returns
from diskreplay.storage.layout import FIRST, FLAGS, struct
from diskreplay.storage.system import expect_blocks

_ALIGNMENT = 64
_LARGEST_STRUCT = 1 << 31
_KEPT_BLOCKS = 64
_INT64, _FLOAT32, _BOOL = np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.bool_)
Value = int | Callable[[Sequence[Array], Reading], Any]
"""A value of a batch: the index of the op whose array it is, or a function of all the arrays."""


class _Op(NamedTuple):
    kind: int
    steps: Steps
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    size: int
    places: list[int]


class Block:
    """The one allocation for a batch of a given size, and the ops that fill it."""

    def __init__(self, ops: Sequence[_Op], fixed: Array, count: int, ahead: int) -> None:
        """`fixed` are the offsets that every batch reads. This one reads `ahead` rows on too."""
        self.offsets = np.union1d(fixed, np.arange(ahead + 1))
        """Those of the slots."""
        self.size, own = 0, self.offsets.searchsorted(0)
        rows, slots, self._arrays = [], [np.zeros(0, np.int64)], []
        for kind, (offsets, anchor, axis, repeat, to_last), dtype, shape, size, places in ops:
            steps = np.arange(len(offsets) + ahead) if to_last else np.array(offsets)
            start = sum(map(len, slots))
            is_sparse = anchor == AT_ITEM and not to_last
            slots.append(self.offsets.searchsorted(steps) - own if is_sparse else steps)
            axes = (len(steps), *shape) if axis else shape
            stride = math.prod(axes) * dtype.itemsize
            rows.append([kind, size, anchor, start, len(steps), repeat, self.size, stride, *places])
            self._arrays.append(((count, *axes), dtype, self.size))
            self.size += -(-count * stride // _ALIGNMENT) * _ALIGNMENT
        expect_blocks(self.size)
        self.ops = np.array(rows, np.int64) if rows else np.zeros((0, gather.PLACES), np.int64)
        self.slots, self._struct = np.concatenate(slots), None
        if 0 < self.size < _LARGEST_STRUCT:
            shapes, dtypes, starts = zip(*self._arrays, strict=True)
            formats = list(zip(dtypes, shapes, strict=True))
            names = [str(index) for index in range(len(formats))]
            self._struct = struct(names=names, formats=formats, offsets=starts)

    def ops_from(self, item: int) -> Array:
        """The ops that fill in the items from this one on."""
        ops = self.ops.copy()
        ops[:, gather.START] += item * ops[:, gather.STRIDE]
        return ops

    def arrays(self, memory: Array) -> Sequence[Array]:
        """Each op's array. As the members of a struct, NumPy makes them all in one call."""
        if self._struct is None:
            return [np.ndarray(shape, dtype, memory, at) for shape, dtype, at in self._arrays]
        arrays: Sequence[Array] = np.ndarray((), self._struct, memory).item()
        return arrays


def _simplified(op: _Op, items: Sequence[ItemSchema | None]) -> _Op:
    """The op as a ONE_VALUE, if it is one."""
    places = set(compress(zip(op.places[::2], op.places[1::2], strict=True), items))
    if op.kind != gather.VALUE or op.size >= gather.LARGE or op.steps.axis or len(places) > 1:
        return op
    ((place, final),), steps = places, op.steps
    if steps.offsets[0] and final == gather.IN_FOLLOWER:
        steps = Steps(anchor=AT_FOLLOWER)
    elif steps.offsets[0]:
        steps, place = Steps(anchor=AT_LAST), final
    return op._replace(kind=gather.ONE_VALUE, steps=steps, places=[place] * len(op.places))


class ReadPlan:
    """How to read a batch from one store, or from a mix. `None` is a store with no fields yet."""

    def __init__(self, items: Sequence[ItemSchema | None]) -> None:
        self.items = items
        first, *others = known = [item for item in items if item]
        for other in others:
            _check_agreement(first, other, items.index(first), items.index(other))
        self.tree, offsets = first.tree, first.offsets
        self._ops: list[_Op] = []
        self.returns = None if offsets.gamma is None else Returns(items, self._over, self._discount)
        self.fields = {name: self._field(name) for name in first.outputs}
        self.attributes: dict[str, Value] = {}
        """What the batch has besides its fields."""
        if self.returns:
            self.attributes["discount"] = self.returns.discount()
        if offsets.every:
            self.attributes["mask"] = self._derived(gather.REAL, offsets.every)
            if offsets.cross_episodes:
                self.attributes["is_first"] = self._is_first(offsets.every)
        self.masks = {
            name: self._derived(gather.REAL, steps._replace(repeat=False))
            for name, steps in offsets.windows
        }

        self.cross_episodes = offsets.cross_episodes
        self.ahead = max(item.offsets.n_step - 1 + item.follows for item in known)
        """How many rows after its own an item may use, if they are there."""
        if offsets.every and offsets.every.to_last:
            self.ahead = MAX_IDS
        fixed = self._fixed_offsets()
        self.own = int(fixed.searchsorted(0))
        """The slot of an item's own row."""
        by_links = fixed[-1] == 0 and fixed[0] == -self.own and not self.cross_episodes
        self.needs_index = self.ahead > 0 or not by_links
        self.block = lru_cache(_KEPT_BLOCKS)(partial(Block, self._ops, fixed))
        self.pads_items = any(
            steps.to_last or codec.kind == "ragged" or (codec.kind == "graph" and steps.axis)
            for codec, steps, _ in first.outputs.values()
        )
        """Whether an item in a batch is not as it would be alone."""
        self.dtypes = {op.dtype for op in self._ops}
        self.is_flat = isinstance(self.tree, dict) and all(k == v for k, v in self.tree.items())
        values = [*self.fields.values(), *self.attributes.values(), *self.masks.values()]
        self.is_direct = values == list(range(len(values)))
        """Whether the kernel leaves nothing to finish, and gives the values in order."""

    def _fixed_offsets(self) -> Array:
        """The offsets that are read whatever the batch. Steps after a last row are not slots."""
        offsets = [np.zeros(1, np.int64)]
        for steps in {op.steps for op in self._ops if not op.steps.to_last}:
            own = np.array(steps.offsets)
            offsets.append(own if steps.anchor == AT_ITEM else own[own <= 0])
        return np.unique(np.concatenate(offsets))

    def _add(self, *op: Any) -> int:
        self._ops.append(_simplified(_Op(*op), self.items))
        return len(self._ops) - 1

    def _derived(self, kind: int, steps: Steps, dtype: Any = _BOOL, final: bool = False) -> int:
        """An array that comes from the slots themselves, not from a column."""
        places = [1, gather.IN_FOLLOWER if final else gather.NO_PLACE] * len(self.items)
        return self._add(kind, steps, dtype, (), 0, places)

    def _discount(self, *, zero_on_termination: bool) -> int:
        kind = gather.DISCOUNT if zero_on_termination else gather.DECAY
        return self._derived(kind, Steps(), _FLOAT32)

    def _is_first(self, steps: Steps) -> Value:
        places = [FLAGS, gather.NO_PLACE] * len(self.items)
        flags = self._add(gather.VALUE, steps, np.dtype(np.uint8), (), 1, places)
        return lambda arrays, reading: reading.copy(arrays[flags] & FIRST, np.bool_)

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

    def _field(self, name: str) -> Value:
        value = self.returns.value(name) if self.returns else None
        if value is not None:
            return value
        return self._read(name, [item.outputs[name] if item else None for item in self.items])

    def _over(self, name: str, summed: bool = False) -> int:
        """An uncompressed array in each row that a transition uses, then zeros; or their return."""
        steps = Steps(axis=not summed, to_last=True)
        outputs = [Output(item.schema.codecs[name], steps) if item else None for item in self.items]
        codec = next(output.codec for output in outputs if output)
        assert isinstance(codec, FixedArray)
        kind, places = gather.RETURN if summed else gather.VALUE, self._places(outputs, 0)
        return self._add(kind, steps, codec.dtype, codec.shape, codec.size, places)

    def _read(self, name: str, outputs: list[Output | None]) -> Value:
        codec, steps, final = next(output for output in outputs if output)
        if isinstance(codec, FixedArray) and not any(o and o.codec.field.compress for o in outputs):
            places = self._places(outputs, 0)
            return self._add(gather.VALUE, steps, codec.dtype, codec.shape, codec.size, places)
        real = self._derived(gather.REAL, steps, final=final is not None)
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
        indices = []
        for index, column in enumerate(codec.columns()):
            size = 0 if column.dtype is None else math.prod(column.shape) * column.dtype.itemsize
            # A small array may be inline in one store, and compressed in another.
            is_array = isinstance(codec, FixedArray) and index == 0
            as_span = column.dtype is None or is_array
            form = (_INT64, (2,)) if as_span else (column.dtype, column.shape)
            size = cast(FixedArray, codec).size if is_array else size
            kind = gather.SPAN if as_span else gather.VALUE
            indices.append(self._add(kind, steps, *form, size, self._places(outputs, index)))
        return indices


def _check_agreement(first: ItemSchema, other: ItemSchema, index: int, other_index: int) -> None:
    def refuse(reason: str) -> SchemaError:
        return SchemaError(f"views {index} and {other_index} cannot be mixed: {reason}")

    if first.offsets.shape() != other.offsets.shape():
        raise refuse(
            f"their items differ, since one is {first.offsets.describe()} and the other "
            f"{other.offsets.describe()}; make both with the same call"
        )
    if odd := sorted(first.outputs.keys() ^ other.outputs.keys()):
        raise refuse(f"only one has the fields {odd}; choose those they share with keys=")
    forms = [(n, first.outputs[n].codec, other.outputs[n].codec) for n in first.outputs]
    if first.offsets.gamma is not None:
        if first.schema.roles["reward"] != other.schema.roles["reward"]:
            raise refuse(f"only one has the reward {first.schema.roles['reward']}")
        codecs = first.schema.codecs, other.schema.codecs
        forms += [(n, codecs[0][n], codecs[1][n]) for n in first.schema.roles["reward"]]
    for name, one, two in forms:
        if one.form() != two.form():
            if one.kind == two.kind == "graph":
                raise refuse(f"the graphs of field {name!r} have different attributes")
            raise refuse(f"field {name!r} is {one.field} in one and {two.field} in the other")
    for name, output in first.outputs.items():
        if output.steps != other.outputs[name].steps:
            raise refuse(f"field {name!r} is not stacked alike, or has another role")
