"""Hindsight experience replay: gives transitions a goal that their episode went on to achieve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diskreplay._native.cold_reads import ColdReadDetector
from diskreplay._native.generator import Generator
from diskreplay._native.values import put
from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.numbers import as_array, cast
from diskreplay.sampling.item_spec import ItemSpec
from diskreplay.sampling.items import ItemSchema
from diskreplay.sampling.read_plan import BY_LINKS, ReadPlan
from diskreplay.storage.extents import RowRange

_UNUSED = -1


@dataclass(frozen=True, eq=False)
class Hindsight:
    """The arguments of `View.hindsight`."""

    achieved: str
    goal: str
    reward: Callable[[Array, Array], Any] | None
    share: float
    strategy: str
    gamma: float | None

    def __post_init__(self) -> None:
        if self.strategy not in ("future", "final"):
            raise SchemaError(f"strategy must be 'future' or 'final', got {self.strategy!r}")
        if not 0 <= self.share <= 1:
            raise SchemaError(f"share must be from 0 to 1, got {self.share!r}")
        if self.gamma is not None and not (0 <= self.gamma <= 1 and self.strategy == "future"):
            raise SchemaError(
                f"gamma is from 0 to 1, and for strategy='future'; got {self.gamma!r}"
            )
        if not (self.reward is None or callable(self.reward)):
            raise TypeError(f"reward must be a function or None, got {self.reward!r}")


class Goals(NamedTuple):
    """The items to relabel. `ids` has the row of each one's new goal, and then its own."""

    items: Array
    ids: Array
    found: Array


class Relabeler:
    """A `Hindsight` applied to the item schemas of a view's stores; `None` for the others."""

    def __init__(
        self, hindsight: Hindsight, items: Sequence[ItemSchema | None], cold_reads: ColdReadDetector
    ) -> None:
        self._hindsight = hindsight
        for item in filter(None, items):
            self._check(item)
        self._follows = np.array([item.follows if item else _UNUSED for item in items], np.int64)
        wanted = ItemSpec("transitions", (self._achieved,), gamma=1.0)
        achieved = [item and ItemSchema(item.schema, wanted) for item in items]
        self._plan = ReadPlan(achieved, cold_reads)

    def _check(self, item: ItemSchema) -> None:
        hindsight, schema = self._hindsight, item.schema
        achieved, goal = map(schema.require_numbers, (hindsight.achieved, hindsight.goal))
        if achieved.name not in item.twins:
            raise SchemaError(
                f"hindsight takes goals from the next_ twin of {achieved.name!r}, which has none; "
                f"these fields have one: {list(item.twins)}"
            )
        if achieved.shape != goal.shape:
            raise SchemaError(
                f"{achieved.name!r} has shape {achieved.shape}, so it cannot stand for the goal "
                f"{goal.name!r} of shape {goal.shape}"
            )
        self._achieved, self._goal = item.twins[achieved.name], goal
        self._goals = [
            name for name in (goal.name, item.twins.get(goal.name)) if name in item.outputs
        ]
        if not self._goals:
            raise SchemaError(f"keys= leaves out the goal {goal.name!r}")
        rewards = schema.roles["reward"] if hindsight.reward else []
        self._rewards = [name for name in rewards if name in item.outputs]
        if len(rewards) > 1 or any(item.outputs[name].steps.axis for name in self._rewards):
            raise SchemaError(
                f"reward= gives one value for each row, not the stacks or parts {rewards}"
            )

    def draw(
        self,
        row_ranges: Sequence[RowRange],
        indexes: Array,
        ids: Array,
        places: Array,
        generator: Generator,
    ) -> Goals:
        """Choose the items to relabel, and their goals. `places` are those of `ids`."""
        given = self._hindsight
        gamma, final = 1.0 if given.gamma is None else float(given.gamma), given.strategy == "final"
        drawn = generator.goals(places, ids, self._follows, given.share, gamma, final)
        items, rows, plan = drawn[0], drawn[1:].reshape(-1), self._plan
        found = plan.locate(row_ranges, indexes, rows)[1] if plan.needs_index else BY_LINKS
        return Goals(items, rows, found)

    def relabel(self, batch: dict[str, Any], row_ranges: Sequence[RowRange], goals: Goals) -> None:
        """Change a batch, by flat name, in place."""
        items, ids, found = goals
        if not (count := len(items)):
            return
        achieved = self._plan.read(row_ranges, ids, found).pop(self._achieved)
        new = cast(achieved[:count], self._goal.dtype, self._goal.name)
        for name in self._goals:
            put(as_array(batch[name], name), items, new)
        for name in self._rewards:
            assert self._hindsight.reward is not None
            target = as_array(batch[name], name)
            rewards = as_array(self._hindsight.reward(achieved[count:], new), name)
            if rewards.shape[:1] != (count,) or rewards.size * len(target) != count * target.size:
                raise SchemaError(
                    f"reward= must give shape {(count, *target.shape[1:])} for {count} goals, "
                    f"got {rewards.shape}"
                )
            rewards = cast(rewards, target.dtype, name, round_integers=True)
            target[items] = rewards.reshape(count, *target.shape[1:])
