"""The values of a transition that come from all of its rows: the reward and the discount.

With flags for each agent, an agent's part of a transition stops at that agent's own end, since
its slot may go on with another agent's values.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from diskreplay.common.types import SOURCE_SHIFT, Array
from diskreplay.errors import SchemaError
from diskreplay.fields import tree as trees
from diskreplay.fields.codec import Reading
from diskreplay.fields.roles import FLAGS
from diskreplay.fields.schema import Schema
from diskreplay.sampling.ops import Ops, Value


@lru_cache(16)
def _powers(gammas: tuple[float, ...], count: int) -> Array:
    powers: Array = np.array(gammas)[:, None] ** np.arange(count)
    return powers


class Returns:
    """Adds the ops that transitions need, and gives the functions that finish their arrays."""

    def __init__(self, ops: Ops) -> None:
        items, known = ops.items, [item for item in ops.items if item]
        self._ops, schema = ops, known[0].schema
        self._schema = schema
        self._gammas = tuple((item.spec.gamma or 0.0) if item else 0.0 for item in items)
        self._sums = any(item.spec.n_step > 1 for item in known)
        roles, endings = schema.roles, schema.endings
        self._agents = {
            name: endings.agents_of(roles.part("reward", name), schema.codecs[name].field.shape)
            for name in roles["reward"]
        }
        """For each reward, the agent of each of its elements."""
        reward = self._agents.get(roles.names["reward"])
        self._is_scalar = reward is not None and not reward.ndim
        self._flag_agents = {
            name: endings.agents_of(roles.part(role, name), schema.codecs[name].field.shape)
            for role in FLAGS
            for name in roles[role]
            if self._sums and name in known[0].outputs and not known[0].outputs[name].steps.axis
        }
        by_agent = not self._is_scalar or bool(self._flag_agents)
        if by_agent:
            _check_agents([item.schema for item in known])
        self._flags = {
            name: ops.over(name) for name in endings.codecs if by_agent and endings.count > 1
        }
        self.may_end_early = bool(self._flags) and self._sums and not self._is_scalar
        """Whether to ask for `early_ends`."""

    def _ends(self, arrays: Sequence[Array]) -> tuple[Array, Array, Array]:
        """As `[items, rows, agents]`: who is in a row, who ends there, and who terminates."""
        flags, endings = self._flags, self._schema.endings
        items, rows = arrays[next(iter(flags.values()))].shape[:2]
        ended, terminated = (
            marks.reshape(items, rows, endings.count)
            for marks in endings.per_agent(lambda name: arrays[flags[name]], items * rows)
        )
        present = ended.cumsum(axis=1) == ended
        return present, present & ended, present & terminated

    def early_ends(self, arrays: Sequence[Array]) -> Array | None:
        """The last row that each item may use, if any must stop early.

        A truncated agent bootstraps from that row's `next_obs`, which is read for all agents.
        """
        _, ended, terminated = self._ends(arrays)
        stops = np.asarray((ended & ~terminated).any(axis=2))
        if not stops[:, :-1].any():
            return None
        lasts: Array = np.where(stops.any(axis=1), stops.argmax(axis=1), stops.shape[1])
        return lasts

    def value(self, name: str) -> Value | None:
        """How to make this field, unless it is simply that of one row."""
        if self._sums and name in self._agents:
            if self._is_scalar and self._schema.codecs[name].field.dtype.char in "fd":
                return self._ops.over(name, summed=True)  # The kernel finishes the usual case.
            return partial(self._reward, self._ops.over(name), self._agents[name])
        agents = self._flag_agents.get(name)
        if self._flags and agents is not None and (agents < self._schema.endings.count).all():
            return partial(self._flag, self._flags[name], agents)
        return None

    def _reward(self, op: int, agents: Array, arrays: Sequence[Array], reading: Reading) -> Any:
        rewards = arrays[op].astype(np.float64)
        if self._flags:
            # The extra column is for rewards that the agents share.
            present = np.pad(self._ends(arrays)[0], [(0, 0), (0, 0), (0, 1)], constant_values=True)
            rewards = np.where(present[:, :, agents], rewards, 0)
        weights = _powers(self._gammas, rewards.shape[1])
        if len(weights) > 1:
            weights = weights[reading.ids >> SOURCE_SHIFT]
        dtype = np.float64 if arrays[op].dtype == np.float64 else np.float32
        return reading.copy(np.einsum("ij,ij...->i...", weights, rewards), dtype)

    def _flag(self, op: int, agents: Array, arrays: Sequence[Array], reading: Reading) -> Any:
        rows = self._ends(arrays)[1].argmax(axis=1)[:, None, agents]
        return reading.copy(np.take_along_axis(arrays[op], rows, axis=1)[:, 0])

    def discount(self) -> Value:
        shared = self._ops.discount(zero_on_termination=True)
        if self._is_scalar:
            return shared
        decay, schema = self._ops.discount(zero_on_termination=False), self._schema
        tree = trees.subtree(schema.tree, schema.roles.names["reward"])

        def finish(arrays: Sequence[Array], reading: Reading) -> Any:
            table = np.repeat(arrays[shared][:, None], schema.endings.count + 1, axis=1)
            if self._flags:
                table[:, :-1] = arrays[decay][:, None] * ~self._ends(arrays)[2].any(axis=1)
            values = {name: reading.copy(table[:, own]) for name, own in self._agents.items()}
            return trees.fill(tree, values)

        return finish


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
