"""The values of a transition that come from all of its rows: the reward and the discount."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.codec import Reading
from diskreplay.fields.roles import FLAGS
from diskreplay.fields.schema import Schema
from diskreplay.reading.items import ItemSchema
from diskreplay.storage.layout import SOURCE_SHIFT, Array

Finish = Callable[[Sequence[Array], Reading], Any]


@lru_cache(16)
def _powers(gammas: tuple[float, ...], count: int) -> Array:
    powers: Array = np.array(gammas)[:, None] ** np.arange(count)
    return powers


class Returns:
    """Asks a program for the arrays that it needs, and gives functions that finish them.

    Args:
        items: Those of the program.
        over: Asks for a field's values in each row that a transition uses.
        discount: Asks for `gamma ** rows_used`.
    """

    def __init__(
        self,
        items: Sequence[ItemSchema | None],
        over: Callable[[str], int],
        discount: Callable[..., int],
    ) -> None:
        known = [item for item in items if item]
        self._schema = schema = known[0].schema
        self._over, self._discount = over, discount
        self._gammas = tuple((item.offsets.gamma or 0.0) if item else 0.0 for item in items)
        self._sums = any(item.offsets.n_step > 1 for item in known)
        roles, endings = schema.roles, schema.endings
        self._agents = {
            name: endings.agents_of(roles.part("reward", name), schema.codecs[name].field.shape)
            for name in roles["reward"]
        }
        """For each reward, the agent of each of its elements."""
        reward = self._agents.get(roles.names["reward"])
        self._is_scalar = reward is not None and not reward.ndim
        if not self._is_scalar:
            _check_agents([item.schema for item in known])
        by_agent = endings.count > 1 and not self._is_scalar
        self._flags = {name: over(name) for name in endings.codecs if by_agent}

    def value(self, name: str) -> Finish | None:
        """How to make this field, unless it is simply that of one row."""
        if self._sums and name in self._agents:
            return partial(_summed, self._over(name), self._gammas)
        return None

    def discount(self) -> int | Finish:
        shared = self._discount(zero_on_termination=True)
        if self._is_scalar:
            return shared
        decay = self._discount(zero_on_termination=False)
        endings, flags, agents = self._schema.endings, self._flags, self._agents
        tree = trees.subtree(self._schema.tree, self._schema.roles.names["reward"])

        def finish(arrays: Sequence[Array], reading: Reading) -> Any:
            count = len(arrays[decay])
            table = np.repeat(arrays[shared][:, None], endings.count + 1, axis=1)
            if flags:
                steps = arrays[next(iter(flags.values()))].shape[1]
                _, ends = endings.per_agent(lambda name: arrays[flags[name]], count * steps)
                alive = ~ends.reshape(count, steps, endings.count).any(axis=1)
                table[:, :-1] = arrays[decay][:, None] * alive
            values = {name: reading.copy(table[:, agent]) for name, agent in agents.items()}
            return trees.fill(tree, values)

        return finish


def _summed(op: int, gammas: tuple[float, ...], arrays: Sequence[Array], reading: Reading) -> Any:
    rewards = arrays[op]
    weights = _powers(gammas, rewards.shape[1])
    if len(gammas) > 1:
        weights = weights[reading.ids >> SOURCE_SHIFT]
    total = np.einsum("ij,ij...->i...", weights, rewards.astype(np.float64))
    return reading.copy(total, np.float64 if rewards.dtype == np.float64 else np.float32)


def _check_agents(schemas: Sequence[Schema]) -> None:
    """Discounts by agent come from the flags themselves, whether or not `keys` has them."""
    if all(schema.endings.count == 1 for schema in schemas):
        return
    first, *others = [
        {name: (role, schema.codecs[name].form()) for role in FLAGS for name in schema.roles[role]}
        for schema in schemas
    ]
    for other in others:
        if odd := sorted(name for name in first | other if first.get(name) != other.get(name)):
            raise SchemaError(f"the views cannot be mixed: they disagree on the end flags {odd}")
