"""Recording one environment."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded

from diskreplay.buffer import ReplayBuffer
from diskreplay.fields.field import Field
from diskreplay.fields.numbers import FLOAT32_MAX
from diskreplay.fields.roles import as_flag
from diskreplay.gym.copiers import ARRAYS, copier
from diskreplay.gym.setup import begin, take_streams
from diskreplay.storage.layout import ENDED, FLAGS, TERMINATED, Staging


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
        [self._stream] = take_streams(buffer, self, stream, 1)
        spaces = env.observation_space, env.action_space
        self._buffer, self._row = buffer, _PendingRow(buffer, self._stream, spaces, info)
        begin(buffer, *spaces, env.spec, with_spec=True)
        self._may_be_open = True
        self._ready = self._ended = self._has_stored = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the environment, and cut the episode that was open."""
        if self._may_be_open:
            self._buffer.end_episode(self._stream)
        self._ready = False
        obs, info = self.env.reset(seed=seed, options=options)
        self._row.observe(obs)
        self._ready, self._ended = True, False
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the environment, and store the transition."""
        row, had_ended = self._row, self._ended
        if not self._ready:
            raise ResetNeeded("call reset() on the Record wrapper before step()")
        row.act(action)
        self._ready = False  # If the step fails, nobody knows what state it left.
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated = as_flag(terminated, "terminated")
            truncated = as_flag(truncated, "truncated")
        row.observe(obs)
        self._ready, self._ended = True, terminated or truncated
        if not had_ended:  # Or it was an `Autoreset` wrapper's reset, or a step past the end.
            row.store(reward, terminated, truncated, info)
            self._may_be_open = not self._ended
            if not self._has_stored:
                self._row, self._has_stored = row.quickest(), True
        return result


class _PendingRow:
    """The row in the making: takes an action, the observation that follows, and then the rest."""

    def __init__(
        self, buffer: ReplayBuffer, stream: int, spaces: Sequence[gymnasium.Space[Any]], info: bool
    ) -> None:
        self._buffer, self._stream, self._spaces, self._with_info = buffer, stream, spaces, info
        self._copy_obs, self._copy_action = copier(spaces[0], "obs"), copier(spaces[1], "action")
        self._obs: Any = None
        self._action: Any = None
        self._next_obs: Any = None

    def act(self, action: Any) -> None:
        """Call before the step, which may change the action in place."""
        self._action = self._copy_action(action)

    def observe(self, obs: Any) -> None:
        """Call after a step or a reset."""
        self._obs, self._next_obs = self._next_obs, self._copy_obs(obs)

    def store(self, reward: Any, terminated: bool, truncated: bool, info: Any) -> None:
        several = type(reward) is np.ndarray and reward.ndim
        row = {
            "obs": self._obs,
            "action": self._action,
            "reward": reward if several else float(reward),
            "next_obs": self._next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        if self._with_info:
            row["info"] = info
        self._buffer.add(row, stream=self._stream)

    def quickest(self) -> "_PendingRow":
        """What to go on with, now that a row has been stored."""
        schema = self._buffer.store.schema()
        if self._with_info or schema.options.roles:
            return self
        if not all(isinstance(space, ARRAYS) for space in self._spaces):
            return self
        obs, action = (Field(space.dtype, space.shape) for space in self._spaces)
        flag = Field(np.bool_, ())
        plain = {"obs": obs, "action": action, "reward": Field(np.float32, ()), "next_obs": obs}
        plain |= {"terminated": flag, "truncated": flag}
        if schema.fields() != plain:
            return self
        return _RowInPlace(self._buffer, self._stream, self._spaces, self._next_obs)


class _RowInPlace(_PendingRow):
    """For plain arrays: the row is kept where the writer takes it from.

    It is copied as bytes. A simulator's step leaves NumPy's code out of the CPU's cache, and then
    an assignment to an array costs more than a microsecond.
    """

    def __init__(self, buffer: ReplayBuffer, stream: int, spaces: Any, next_obs: Any) -> None:
        super().__init__(buffer, stream, spaces, False)
        schema = buffer.store.schema()
        self._staging = staging = Staging(schema.layout, 1)
        staging.header["stream"] = self._stream
        names = ("obs", "action", "next_obs", "reward")
        codecs: Any = schema.codecs
        arrays = [codecs[name].memory(staging)[0, ...] for name in names]
        self._obs, self._action, self._next_obs, _ = arrays
        self._next_obs[...] = next_obs
        memory: list[Any] = [array.reshape(-1).view(np.uint8).data for array in arrays]
        self._obs_bytes, self._action_bytes, self._next_bytes, reward = memory
        self._reward, self._record = reward.cast("f"), staging.bytes[0].data
        self._obs_form = self._obs.dtype, self._obs.shape
        self._action_form = self._action.dtype, self._action.shape
        self._terminated = schema.layout.offsets["terminated"]
        self._truncated = schema.layout.offsets["truncated"]

    def act(self, action: Any) -> None:
        if type(action) is np.ndarray and (action.dtype, action.shape) == self._action_form:
            self._action_bytes[:] = action.tobytes()
        else:
            self._action[...] = self._copy_action(action)

    def observe(self, obs: Any) -> None:
        self._obs_bytes[:] = self._next_bytes
        if type(obs) is np.ndarray and (obs.dtype, obs.shape) == self._obs_form:
            self._next_bytes[:] = obs.tobytes()
        else:
            self._next_obs[...] = self._copy_obs(obs)

    def store(self, reward: Any, terminated: bool, truncated: bool, info: Any) -> None:
        if type(reward) is np.ndarray or not -FLOAT32_MAX < (number := float(reward)) < FLOAT32_MAX:
            return super().store(reward, terminated, truncated, info)
        record = self._record
        self._reward[0] = number
        record[self._terminated], record[self._truncated] = terminated, truncated
        record[FLAGS] = ENDED | TERMINATED if terminated else ENDED if truncated else 0
        writer = self._buffer.store.writing()
        with writer.lock:
            writer.append(self._staging, self._stream)
