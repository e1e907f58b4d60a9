"""Recording one environment."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded

from diskreplay.buffer import ReplayBuffer
from diskreplay.gym.origin import begin
from diskreplay.gym.values import copier
from diskreplay.storage.layout import MAX_STREAMS
from diskreplay.views import spec as specs


class Record(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Stores each step as `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`.

    A step is in the store by the time it returns. The environment's id and spaces go into
    `buffer.attrs`. Closing the environment leaves the buffer open.

    Args:
        env: The environment, with every wrapper whose effect should be stored.
        buffer: Where the rows go.
        info: Whether to store each step's `info` too, as JSON.
        stream: The rows' stream. Environments that share a buffer each need their own.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        buffer: ReplayBuffer,
        *,
        info: bool = False,
        stream: int = 0,
    ) -> None:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise TypeError("Record takes one environment; for a vector env, use RecordVector")
        super().__init__(env)
        self._stream = specs.count(stream, "stream", 0, MAX_STREAMS - 1)
        self._copy_obs = copier(env.observation_space, "obs")
        self._copy_action = copier(env.action_space, "action")
        begin(buffer, env.observation_space, env.action_space, env.spec, with_spec=True)
        self._recorder, self._with_info = buffer._recorder, info
        self._obs: Any = None
        self._ended = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the environment, and cut the episode that was open."""
        self._recorder.end_episode(self._stream)
        self._obs = None
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._ended = self._copy_obs(obs), False
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the environment, and store the transition."""
        obs, had_ended = self._obs, self._ended
        if obs is None:
            raise ResetNeeded("call reset() on the Record wrapper before step()")
        kept = self._copy_action(action)
        self._obs = None  # If the step fails, nobody knows what state it left.
        next_obs, reward, terminated, truncated, info = result = self.env.step(action)
        self._obs = next_obs = self._copy_obs(next_obs)
        self._ended = terminated or truncated
        if had_ended:  # An `Autoreset` wrapper's reset, or a step past the end.
            return result
        several = type(reward) is np.ndarray and reward.ndim
        row = {
            "obs": obs,
            "action": kept,
            "reward": reward if several else float(reward),
            "next_obs": next_obs,
            "terminated": bool(terminated),
            "truncated": bool(truncated),
        }
        if self._with_info:
            row["info"] = info
        self._recorder.add(row, self._stream)
        return result
