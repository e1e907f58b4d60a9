"""One environment's row in the making."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.fields.field import Field
from diskreplay.fields.numbers import FLOAT32_MAX
from diskreplay.gym.copiers import copier
from diskreplay.gym.forms import ARRAYS
from diskreplay.storage.layout import ENDED, FLAGS, TERMINATED, Staging


class PendingRow:
    """The row in the making: takes an action, the observation that follows, and then the rest."""

    def __init__(
        self, buffer: ReplayBuffer, stream: int, spaces: Sequence[gymnasium.Space[Any]], info: bool
    ) -> None:
        self._buffer, self._stream, self._spaces, self._with_info = buffer, stream, spaces, info
        self._copy_obs = copier(spaces[0], "obs", buffer.schema)
        self._copy_action = copier(spaces[1], "action", buffer.schema)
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

    def quickest(self) -> "PendingRow":
        """What to go on with, now that a row has been stored."""
        if self._with_info or not fits_in_place(self._buffer, self._spaces):
            return self
        row = RowInPlace(self._buffer, self._stream, self._spaces)
        row.observe(self._next_obs)
        return row


def fits_in_place(buffer: ReplayBuffer, spaces: Sequence[gymnasium.Space[Any]]) -> bool:
    """Whether a store's rows are plain arrays of these spaces, with nothing declared or added."""
    schema = buffer.store.schema()
    if schema.options.roles or not all(isinstance(space, ARRAYS) for space in spaces):
        return False
    obs, action = (Field(space.dtype, space.shape) for space in spaces)
    flag = Field(np.bool_, ())
    plain = {"obs": obs, "action": action, "reward": Field(np.float32, ()), "next_obs": obs}
    return schema.fields() == plain | {"terminated": flag, "truncated": flag}


class RowInPlace(PendingRow):
    """For plain arrays: the row is kept where the writer takes it from.

    It is copied as bytes. A simulator's step leaves NumPy's code out of the CPU's cache, and then
    an assignment to an array costs more than a microsecond.
    """

    def __init__(self, buffer: ReplayBuffer, stream: int, spaces: Any) -> None:
        super().__init__(buffer, stream, spaces, False)
        schema = buffer.store.schema()
        self._staging = staging = Staging(schema.layout, 1)
        staging.header["stream"] = self._stream
        names = ("obs", "action", "next_obs", "reward")
        codecs: Any = schema.codecs
        arrays = [codecs[name].memory(staging)[0, ...] for name in names]
        self._obs, self._action, self._next_obs, _ = arrays
        memory: list[Any] = [array.reshape(-1).view(np.uint8).data for array in arrays]
        self._obs_bytes, self._action_bytes, self._next_bytes, reward = memory
        self._reward, self._record = reward.cast("f"), staging.bytes.data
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

    def fill(self, obs: Any, action: Any, next_obs: Any) -> bool:
        """All three at once, if they have their fields' dtypes and sizes. Returns whether so."""
        if not obs.dtype is next_obs.dtype is self._obs_form[0]:
            return False
        try:
            self._obs_bytes[:], self._next_bytes[:] = obs.tobytes(), next_obs.tobytes()
            self._action_bytes[:] = action.tobytes()
        except ValueError:
            return False
        return action.dtype is self._action_form[0]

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
