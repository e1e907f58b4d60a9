"""Recording a parallel env."""

import warnings
from copy import deepcopy
from typing import Any

from gymnasium.error import ResetNeeded
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from diskreplay.buffer import ReplayBuffer
from diskreplay.fields.roles import as_flag
from diskreplay.pettingzoo.rows import AgentRows, JointRows, Step


class Record(BaseParallelWrapper):  # type: ignore[misc,type-arg,unused-ignore]
    """Stores each step of a parallel env, whose agents may come and go.

    With `possible_agents`, a step is one row with a place for each of them, and `alive` marks
    those that acted. Without, it is a row for each agent that acted, with its name in `agent`.
    A step is in the store by the time it returns. Closing the env leaves the buffer open.

    Args:
        env: The environment, with every wrapper whose effect should be stored.
        buffer: Where the rows go.
        info: Whether to store the infos too, as JSON.
        state: Whether to store `env.state()` too, as `state` and `next_state`.
        stream: The first stream. `None`: the lowest that no other wrapper of this buffer has.

    Raises:
        TypeError: `env` is not a parallel env.
        SchemaError: The buffer holds other agents, or fields that do not fit the env's spaces.
    """

    def __init__(
        self,
        env: Any,
        buffer: ReplayBuffer,
        *,
        info: bool = False,
        state: bool = False,
        stream: int | None = None,
    ) -> None:
        if not isinstance(env, ParallelEnv):
            raise TypeError(
                f"Record takes a PettingZoo parallel env, got {type(env).__name__}; an AEC env "
                "can be converted with pettingzoo.utils.aec_to_parallel"
            )
        super().__init__(env)
        rows = JointRows if getattr(env, "possible_agents", None) else AgentRows
        self._rows = rows(env, buffer, stream, info)
        self._with_state, self._has_warned = state, False
        self._state: Any = None
        self._obs: dict[Any, Any] | None = None

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the environment, and end the stored episode if it was still open."""
        self._obs = None
        obs, _ = result = self.env.reset(seed=seed, options=options)
        self._rows.reset()
        self._state = self._read_state()
        self._obs = self._rows.observations(obs)
        return result

    def step(self, actions: dict[Any, Any]) -> Any:
        """Step the environment, and store the transition."""
        if (obs := self._obs) is None:
            raise ResetNeeded("call reset() on the Record wrapper before step()")
        acting = list(self.env.agents)
        for kind, values in (("action", actions), ("observation", obs)):
            if missing := [agent for agent in acting if values.get(agent) is None]:
                raise ValueError(f"the agents {missing} are in env.agents, but have no {kind}")
        kept = self._rows.actions({agent: actions[agent] for agent in acting})
        self._obs = None  # If the step fails, nobody knows what state it left.
        next_obs, rewards, terminations, truncations, infos = result = self.env.step(actions)
        next_obs, staying = self._rows.observations(next_obs), set(self.env.agents)
        ends = {}
        for agent in acting:
            terminated = as_flag(terminations.get(agent, False), "terminated")
            truncated = as_flag(truncations.get(agent, False), "truncated")
            if agent not in staying:
                if not (terminated or truncated):
                    terminated = True
                    self._warn(f"{agent!r} left with no end flag, which is stored as terminated")
                elif not terminated and agent not in next_obs:
                    self._warn(f"{agent!r} was truncated with no observation, so its last repeats")
                next_obs.setdefault(agent, obs[agent])
            ends[agent] = terminated, truncated
        states = {"state": self._state, "next_state": self._read_state()}
        self._state = states["next_state"]
        if acting:
            shared = states if self._with_state else {}
            self._rows.store(Step(obs, kept, rewards, next_obs, ends, staying, infos, shared))
        self._obs = next_obs
        return result

    def _read_state(self) -> Any:
        return deepcopy(self.env.state()) if self._with_state else None

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"the agent {message}", stacklevel=3)
