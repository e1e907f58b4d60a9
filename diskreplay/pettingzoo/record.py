"""Recording a parallel env."""

import warnings
from copy import deepcopy
from typing import Any

from gymnasium.error import ResetNeeded
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

from diskreplay.buffer import ReplayBuffer
from diskreplay.fields.roles import as_flag
from diskreplay.pettingzoo.rows import AgentRows, JointRows, Rows, Step


class Record(BaseParallelWrapper):  # type: ignore[misc,type-arg,unused-ignore]
    """Stores each step of a parallel env, whose agents may come and go.

    With `possible_agents`, a step is one row with a place for each of them, and `alive` marks
    those that acted. Without, it is a row for each agent that acted, with its name in `agent`.
    In a turn-based game, only the player whose turn it is has acted.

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
                "can be converted with pettingzoo.utils.aec_to_parallel or, if its agents take "
                "turns, turn_based_aec_to_parallel"
            )
        super().__init__(env)
        self._game = _turn_based_game(env)
        self._rows: Rows
        if getattr(env, "possible_agents", None):
            self._rows = JointRows(env, buffer, stream, info)
        else:
            self._rows = AgentRows(env, buffer, stream, info, takes_turns=self._game is not None)
        self._with_state, self._has_warned = state, False
        self._state: Any = None
        self._obs: dict[Any, Any] | None = None

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the environment, and end the stored episode if it was still open."""
        failed, self._obs = self._obs is None, None
        obs, _ = result = self.env.reset(seed=seed, options=options)
        self._rows.reset(after_error=failed)
        self._state = self._read_state()
        self._obs = self._rows.copied("obs", obs)
        return result

    def step(self, actions: dict[Any, Any]) -> Any:
        """Step the environment, and store the transition."""
        if (obs := self._obs) is None:
            raise ResetNeeded("call reset() on the Record wrapper before step()")
        present = list(self.env.agents)
        may_act = present if self._game is None or not present else [self._game.agent_selection]
        given = {agent: actions[agent] for agent in may_act if actions.get(agent) is not None}
        if len(given) < len(may_act) and not (given and self._rows.marks_acting):
            idle = [agent for agent in may_act if agent not in given]
            raise ValueError(
                f"the agents {idle} are in env.agents, but have no action; an agent may sit out a "
                "step only if another acts, and the env lists its possible_agents"
            )
        if blind := [agent for agent in present if agent not in obs]:
            raise ValueError(f"the agents {blind} are in env.agents, but have no observation")
        kept = self._rows.copied("action", given)
        self._obs = None  # If the step fails, nobody knows what state it left.
        next_obs, rewards, terminations, truncations, infos = result = self.env.step(actions)
        next_obs, staying = self._rows.copied("obs", next_obs), set(self.env.agents)
        ends = {}
        for agent in present:
            terminated = as_flag(terminations.get(agent, False), "terminated")
            truncated = as_flag(truncations.get(agent, False), "truncated")
            if agent not in staying:
                if not (terminated or truncated):
                    terminated = True
                    self._warn(f"{agent!r} left with no end flag, which is stored as terminated")
                elif not terminated and agent not in next_obs:
                    raise ValueError(
                        f"the agent {agent!r} was truncated with no observation to bootstrap "
                        "from; have the env return its last one, as PettingZoo's API asks"
                    )
                next_obs.setdefault(agent, obs[agent])
            ends[agent] = terminated, truncated
        states = {"state": self._state, "next_state": self._read_state()}
        self._state = states["next_state"]
        if present:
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


def _turn_based_game(env: Any) -> Any:
    """The AEC env under `turn_based_aec_to_parallel`, which ignores all actions but one."""
    while isinstance(env, BaseParallelWrapper):
        env = env.env
    return env.aec_env if isinstance(env, turn_based_aec_to_parallel_wrapper) else None
