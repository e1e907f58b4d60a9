"""Hindsight experience replay: gives transitions a goal that their episode went on to achieve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diskreplay.episodes.lookup import EPISODE_AT, REMAINING, STEP
from diskreplay.episodes.records import episode_at, id_at
from diskreplay.errors import SchemaError
from diskreplay.fields.numbers import as_array, cast
from diskreplay.generator import Generator, below, uniform
from diskreplay.reading.fetcher import Fetcher
from diskreplay.reading.items import ItemSchema
from diskreplay.reading.offsets import Offsets
from diskreplay.reading.paging import Paging
from diskreplay.reading.program import Program
from diskreplay.storage.layout import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.storage.native import address_of, brief_kernel, copy, kernel
from diskreplay.storage.table import Version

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


@kernel
def _draw(
    places: Array, ids: Array, follows: Array, share: float, gamma: float, final: bool, counter: int
) -> Array:
    """The `items` of `Goals`, and then its `ids`. It uses `2 * len(ids) + 1` numbers."""
    # Without `next_obs`, nothing shows what an episode's last row achieved.
    aheads = np.empty(len(ids), np.int64)
    for item, id in enumerate(ids):
        spare = follows[id >> SOURCE_SHIFT]
        aheads[item] = -1 if spare == _UNUSED else places[REMAINING, item] - spare
    left = int(np.sum(aheads >= 0))
    count, taken = min(int(share * left + uniform(counter + 2 * len(ids))), left), 0
    drawn = np.empty((3, count), np.int64)
    for item, id in enumerate(ids):
        left -= aheads[item] >= 0
        if aheads[item] < 0 or below(counter + 2 * item, left + 1) >= count - taken:
            continue
        ahead, chance = aheads[item], uniform(counter + 2 * item + 1)
        if gamma < 1:  # The inverse of a geometric distribution that stops at `ahead`.
            share_within = 1 - gamma ** (ahead + 1.0)
            ahead = min(int(math.log1p(-chance * share_within) / np.log(gamma)), ahead)
        elif not final:
            ahead = min(int(chance * (ahead + 1)), ahead)
        goal = id_at(episode_at(places[EPISODE_AT, item]), places[STEP, item] + ahead)
        drawn[0, taken], drawn[1, taken], drawn[2, taken] = item, (id & -MAX_IDS) + goal, id
        taken += 1
    return drawn


@brief_kernel
def _put(target: Array, count: int, items: Array, source: Array) -> None:
    """Fill some of `count` items, stacked or not, with a value each: a third of NumPy's cost."""
    size, stride = len(source) // len(items), len(target) // count
    for index, item in enumerate(items):
        for start in range(item * stride, (item + 1) * stride, max(size, 1)):
            copy(address_of(target) + start, address_of(source) + index * size, size)


class Relabeler:
    """A `Hindsight` applied to the item schemas of a view's stores; `None` for the others."""

    def __init__(
        self, hindsight: Hindsight, items: Sequence[ItemSchema | None], paging: Paging
    ) -> None:
        self._hindsight = hindsight
        for item in filter(None, items):
            self._check(item)
        self._follows = np.array([item.follows if item else _UNUSED for item in items], np.int64)
        wanted = Offsets("transitions", (self._achieved,), gamma=1.0)
        program = Program([item and ItemSchema(item.schema, wanted) for item in items])
        self.fetcher = Fetcher(program, paging)
        """Reads what rows achieved."""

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

    def draw(self, places: Array, ids: Array, generator: Generator) -> tuple[Array, Array]:
        """The `items` and `ids` of `Goals`, given `lookup.locate`'s `places`."""
        given, counter = self._hindsight, generator.take(2 * len(ids) + 1)
        gamma, final = 1.0 if given.gamma is None else float(given.gamma), given.strategy == "final"
        drawn = _draw(places, ids, self._follows, float(given.share), gamma, final, counter)
        return drawn[0], drawn[1:].reshape(-1)

    def relabel(self, batch: dict[str, Any], versions: Sequence[Version], goals: Goals) -> None:
        """Change a batch, by flat name, in place."""
        items, ids, found = goals
        if not (count := len(items)):
            return
        achieved = self.fetcher.fetch_one(versions, ids, found)
        new = cast(achieved[:count], self._goal.dtype, self._goal.name)
        source = new.reshape(-1).view(np.uint8)
        for name in self._goals:
            _put(
                as_array(batch[name], name).reshape(-1).view(np.uint8),
                len(batch[name]),
                items,
                source,
            )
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
