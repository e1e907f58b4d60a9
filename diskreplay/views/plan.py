"""Compiles the recipes of a view's stores into the gather kernel's ops, and finishes a batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Gathered, Reading
from diskreplay.fields.roles import FLAGS
from diskreplay.storage.layout import Array, Column, struct
from diskreplay.views import gather
from diskreplay.views.recipe import Output, Recipe, Steps

_ALIGNMENT = 64
_LARGEST_STRUCT = 1 << 31
_INT64, _FLOAT32, _BOOL = np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.bool_)
Finish = Callable[[Sequence[Array], Reading], Any]


class _Op(NamedTuple):
    kind: int
    steps: Steps
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    size: int
    places: list[int]


class Block:
    """The one allocation for a batch of a given size, and the ops that fill it."""

    def __init__(self, ops: Sequence[_Op], count: int, longest: int, ahead: int) -> None:
        self.ahead, self.size = ahead, 0
        rows, self._arrays = [], []
        for kind, (anchor, shift, steps, repeat), dtype, shape, size, places in ops:
            axes = (count,) if steps is None else (count, steps + longest)
            rows.append(
                [kind, size, anchor, shift, math.prod(axes[1:]), repeat, self.size, *places]
            )
            self._arrays.append((axes + shape, dtype, self.size))
            self.size += -(-math.prod(axes + shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self.ops = np.array(rows, np.int64)
        self._struct = None
        if 0 < self.size < _LARGEST_STRUCT:
            shapes, dtypes, offsets = zip(*self._arrays, strict=True)
            formats = list(zip(dtypes, shapes, strict=True))
            names = [str(index) for index in range(len(formats))]
            self._struct = struct(names=names, formats=formats, offsets=offsets)

    def arrays(self, memory: Array) -> Sequence[Array]:
        """Each op's array. As the members of a struct, NumPy makes them all in one call."""
        if self._struct is None:
            return [np.ndarray(shape, dtype, memory, at) for shape, dtype, at in self._arrays]
        arrays: Sequence[Array] = np.ndarray((), self._struct, memory).item()
        return arrays


def _place(recipe: Recipe, column: Column) -> int:
    offset = recipe.schema.layout.offsets[column.name]
    return -offset if column.dtype is None else offset


def _quickened(op: _Op) -> _Op:
    """The op as a ONE_VALUE, if it is one."""
    places = set(zip(op.places[::2], op.places[1::2], strict=True)) - {(gather.NO_PLACE,) * 2}
    small = op.kind == gather.VALUE and op.size < gather.LARGE
    if not small or op.steps.count is not None or len(places) > 1:
        return op
    ((place, final),), steps = places, op.steps
    if steps.shift and final == gather.IN_FOLLOWER:
        steps = Steps(gather.AT_FOLLOWER)
    elif steps.shift:
        steps, place = Steps(gather.AT_LAST), final
    return op._replace(kind=gather.ONE_VALUE, steps=steps, places=[place] * len(op.places))


class Plan:
    """How to read a batch from one store, or from a mix. `None` is a store with no fields yet."""

    def __init__(self, recipes: Sequence[Recipe | None]) -> None:
        self._recipes = recipes
        known = [recipe for recipe in recipes if recipe]
        self._first = first = known[0]
        for recipe in known[1:]:
            _check_agreement(first, recipe, recipes.index(first), recipes.index(recipe))
        self.tree, self.kind = first.tree, first.spec.kind
        self._length = max(recipe.spec.length for recipe in known)
        self._follows = any(recipe.follows for recipe in known)
        self._ops: list[_Op] = []
        self._blocks: dict[tuple[int, int], Block] = {}
        self.ids = self._derived(gather.ITEM_ID, Steps(), _INT64)
        self.fields = {name: self._field(name) for name in first.outputs}
        """For each field, the array that is its value or the function that makes it."""
        self.discount = self._discount() if self.kind == "transitions" else None
        self.mask = None
        if self.kind in ("sequences", "episodes"):
            count = first.spec.burn_in + first.spec.length if self.kind == "sequences" else 0
            self.mask = self._derived(gather.REAL, Steps(shift=-first.spec.burn_in, count=count))
        self.back = max(0, *(-op.steps.shift for op in self._ops))
        self.dtypes = {op.dtype for op in self._ops}
        self.is_flat = isinstance(self.tree, dict) and all(k == v for k, v in self.tree.items())
        self.is_direct = all(
            isinstance(f, int) for f in [*self.fields.values(), self.discount or 0]
        )
        """Whether the kernel leaves nothing to finish."""

    def sources(self) -> Array:
        """The kernel's `sources`, with the ids left to fill in."""
        sources = np.zeros((len(self._recipes), 5), np.int64)
        for source, recipe in zip(sources, self._recipes, strict=True):
            if recipe:
                source[gather.AHEAD] = (
                    1 << 62 if self.kind == "episodes" else recipe.spec.length - 1
                )
                source[gather.FOLLOWS] = recipe.follows
                source[gather.GAMMA] = np.float64(recipe.spec.gamma).view(np.int64)
        return sources

    def block(self, count: int, longest: int = 0) -> Block:
        """For `count` items. `longest` is the length of the longest, if they are episodes."""
        if block := self._blocks.get((count, longest)):
            return block
        if len(self._blocks) > 64:
            self._blocks.clear()
        ahead = max(longest, self._length) - 1 + self._follows
        block = self._blocks[count, longest] = Block(self._ops, count, longest, ahead)
        return block

    def windows(self) -> "Plan":
        """A plan whose array 1 is the id of every row that an item of this one reads."""
        plan = object.__new__(Plan)
        vars(plan).update(vars(self), _ops=self._ops[:1], _blocks={})
        count = self.back + (0 if self.kind == "episodes" else self._length + 1)
        steps = Steps(shift=-self.back, count=count)
        plan._add(gather.ROW_ID, steps, _INT64, (), 0, [1, gather.IN_FOLLOWER] * len(self._recipes))
        return plan

    def _add(self, *op: Any) -> int:
        self._ops.append(_quickened(_Op(*op)))
        return len(self._ops) - 1

    def _derived(self, kind: int, steps: Steps, dtype: Any = _BOOL, final: bool = False) -> int:
        """An array that comes from the window itself, not from a column."""
        places = [1, gather.IN_FOLLOWER if final else gather.NO_PLACE] * len(self._recipes)
        return self._add(kind, steps, dtype, (), 0, places)

    def _places(self, outputs: list[Output | None], index: int) -> list[int]:
        places = []
        for recipe, output in zip(self._recipes, outputs, strict=True):
            place = final = gather.NO_PLACE
            if recipe and output:
                place = _place(recipe, output.codec.columns()[index])
                if output.final is output.codec:
                    final = gather.IN_FOLLOWER
                elif output.final:
                    final = _place(recipe, output.final.columns()[index])
            places += [place, final]
        return places

    def _field(self, name: str) -> int | Finish:
        outputs = [recipe.outputs[name] if recipe else None for recipe in self._recipes]
        first = next(output for output in outputs if output)
        codec, steps = first.codec, first.steps
        if self._length > 1 and self.kind == "transitions" and name in self._rewards():
            return self._summed_reward(name)
        if isinstance(codec, FixedArray) and not any(o and o.codec.field.compress for o in outputs):
            places = self._places(outputs, 0)
            return self._add(gather.VALUE, steps, codec.dtype, codec.shape, codec.size, places)
        real = self._derived(gather.REAL, steps, final=first.final is not None)
        indices = []
        for index, column in enumerate(codec.columns()):
            size = 0 if column.dtype is None else math.prod(column.shape) * column.dtype.itemsize
            as_span = column.dtype is None or isinstance(codec, FixedArray)
            form = (_INT64, (2,)) if as_span else (column.dtype, column.shape)
            size = codec.size if isinstance(codec, FixedArray) else size
            kind = gather.SPAN if as_span else gather.VALUE
            indices.append(self._add(kind, steps, *form, size, self._places(outputs, index)))
        return lambda arrays, reading: codec.decode(
            Gathered(name, arrays[real], [arrays[index] for index in indices]), reading
        )

    def _rewards(self) -> list[str]:
        return self._first.schema.roles["reward"]

    def _over_window(self, name: str) -> int:
        """A field's values for each row that a transition uses, then zeros."""
        steps = Steps(count=self._length)
        outputs = [Output(r.schema.codecs[name], steps) if r else None for r in self._recipes]
        codec = self._first.schema.codecs[name]
        assert isinstance(codec, FixedArray)
        places = self._places(outputs, 0)
        return self._add(gather.VALUE, steps, codec.dtype, codec.shape, codec.size, places)

    def _summed_reward(self, name: str) -> Finish:
        rewards = self._over_window(name)
        gammas = np.array([recipe.spec.gamma if recipe else 0.0 for recipe in self._recipes])
        powers = gammas[:, None] ** np.arange(self._length)
        dtype = np.float64 if self._ops[rewards].dtype == np.float64 else np.float32
        ids = self.ids

        def finish(arrays: Sequence[Array], reading: Reading) -> Any:
            values = arrays[rewards].astype(np.float64)
            weights = powers[arrays[ids] >> gather.SOURCE_SHIFT] if len(powers) > 1 else powers
            total = reading.empty(values.shape[:1] + values.shape[2:], dtype)
            total[...] = np.einsum("ij,ij...->i...", weights, values)
            return reading.array(total)

        return finish

    def _discount(self) -> int | Finish:
        schema = self._first.schema
        roles, endings = schema.roles, schema.endings
        shapes = {name: schema.codecs[name].field.shape or () for name in self._rewards()}
        if shapes == {roles.names["reward"]: ()}:
            return self._derived(gather.DISCOUNT, Steps(), _FLOAT32)
        decay = self._derived(gather.DECAY, Steps(), _FLOAT32)
        _check_agents([recipe for recipe in self._recipes if recipe])
        shared = self._derived(gather.DISCOUNT, Steps(), _FLOAT32)
        flags = {name: self._over_window(name) for name in endings.codecs if endings.count > 1}
        agents = {n: endings.agents_of(roles.part("reward", n), s) for n, s in shapes.items()}  # type: ignore[arg-type]
        tree, length = trees.subtree(schema.tree, roles.names["reward"]), self._length

        def finish(arrays: Sequence[Array], reading: Reading) -> Any:
            count = len(arrays[decay])
            table = np.repeat(arrays[shared][:, None], endings.count + 1, axis=1)
            if flags:
                _, ends = endings.per_agent(lambda name: arrays[flags[name]], count * length)
                alive = ~ends.reshape(count, length, endings.count).any(axis=1)
                table[:, :-1] = arrays[decay][:, None] * alive
            values = {}
            for name, agent in agents.items():
                values[name] = reading.empty((count, *agent.shape), np.float32)
                values[name][...] = table[:, agent]
            return trees.fill(tree, {name: reading.array(v) for name, v in values.items()})

        return finish


def _check_agents(recipes: Sequence[Recipe]) -> None:
    """Discounts by agent come from the flags themselves, whether or not `keys` has them."""
    schemas = [recipe.schema for recipe in recipes]
    if all(schema.endings.count == 1 for schema in schemas):
        return
    first, *others = [
        {name: (role, schema.codecs[name].form()) for role in FLAGS for name in schema.roles[role]}
        for schema in schemas
    ]
    for other in others:
        if odd := sorted(name for name in first | other if first.get(name) != other.get(name)):
            raise SchemaError(f"the views cannot be mixed: they disagree on the end flags {odd}")


def _check_agreement(first: Recipe, other: Recipe, index: int, other_index: int) -> None:
    def refuse(reason: str) -> SchemaError:
        return SchemaError(f"views {index} and {other_index} cannot be mixed: {reason}")

    if (first.spec.kind, first.spec.burn_in) != (other.spec.kind, other.spec.burn_in) or (
        first.spec.kind == "sequences" and first.spec.length != other.spec.length
    ):
        raise refuse(f"their items differ ({first.spec} and {other.spec})")
    if odd := sorted(first.outputs.keys() ^ other.outputs.keys()):
        raise refuse(f"only one has the fields {odd}; choose those they share with keys=")
    forms = [(n, first.outputs[n].codec, other.outputs[n].codec) for n in first.outputs]
    if first.spec.kind == "transitions":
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
