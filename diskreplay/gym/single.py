"""Recording one environment."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded

from diskreplay.buffer import ReplayBuffer
from diskreplay.fields.roles import as_flag
from diskreplay.gym.copiers import copier
from diskreplay.gym.setup import begin
from diskreplay.gym.streams import Streams


class Record(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Stores each step as `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`.

    A step is in the store by the time it returns. The environment's id and spaces go into
    `buffer.attrs`. Closing the environment leaves the buffer open.

    Args:
        env: The environment, with every wrapper whose effect should be stored.
        buffer: Where the rows go.
        info: Whether to store each step's `info` too, as JSON.
        stream: The rows' stream. `None`: the lowest that no other wrapper of this buffer has.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        buffer: ReplayBuffer,
        *,
        info: bool = False,
        stream: int | None = None,
    ) -> None:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise TypeError("Record takes one environment; for a vector env, use RecordVector")
        super().__init__(env)
        self._streams = Streams(buffer, stream, 1)
        begin(buffer, env.observation_space, env.action_space, env.spec, with_spec=True)
        self._copy_obs = copier(env.observation_space, "obs", buffer.schema)
        self._copy_action = copier(env.action_space, "action", buffer.schema)
        self._with_info = info
        self._obs: Any = None
        """The last observation, or `None` while a reset is needed."""
        self._starts = self._ended = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the environment, and end the stored episode if it was still open."""
        if (failed := self._obs is None) or not (self._ended and self._streams.are_current()):
            self._streams.reset(after_error=failed)
        self._obs = None
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._starts, self._ended = self._copy_obs(obs), True, False
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the environment, and store the transition."""
        if (obs := self._obs) is None:
            raise ResetNeeded("call reset() on the Record wrapper before step()")
        had_ended, kept = self._ended, self._copy_action(action)
        self._obs = None  # If the step fails, nobody knows what state it left.
        next_obs, reward, terminated, truncated, info = result = self.env.step(action)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated = as_flag(terminated, "terminated")
            truncated = as_flag(truncated, "truncated")
        self._ended = terminated or truncated
        next_obs = self._copy_obs(next_obs)
        if not had_ended:  # Otherwise this was an `Autoreset` wrapper's reset, or past the end.
            row = {
                "obs": obs,
                "action": kept,
                "reward": reward if type(reward) is np.ndarray and reward.ndim else float(reward),
                "next_obs": next_obs,
                "terminated": terminated,
                "truncated": truncated,
            }
            if self._with_info:
                row["info"] = info
            self._streams.add(row, self._starts)
        self._obs, self._starts = next_obs, had_ended
        return result
