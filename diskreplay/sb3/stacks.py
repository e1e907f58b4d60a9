"""Takes the stacks of `VecFrameStack` apart, so that each frame is stored once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import StackedObservations

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import Array
from diskreplay.fields.codec import Form
from diskreplay.fields.field import LOSSY
from diskreplay.fields.lossy import digest_of
from diskreplay.fields.tree import flatten, map_leaves


class Stacking:
    """How `depth` frames lie in one observation: side by side, along its first or last axis."""

    def __init__(self, space: spaces.Space[Any], depth: int, order: str | None) -> None:
        if not isinstance(space, spaces.Box) or not space.shape:
            raise ValueError(f"frame_stack needs observations that are arrays, got {space}")
        self._first = StackedObservations.compute_stacking(1, space, order)[0]
        self._depth, self._dtype, self._shape = depth, space.dtype, space.shape
        frame, axis = list(space.shape), 0 if self._first else -1
        if frame[axis] % depth:
            raise ValueError(
                f"observations of shape {space.shape} do not hold frame_stack={depth} frames along "
                f"their {'first' if self._first else 'last'} axis; if they lie along the other, "
                "give channels_order"
            )
        frame[axis] //= depth
        self.frame = tuple(frame)

    def split(self, stacks: Array) -> Array:
        """A copy, as `[envs, depth, *frame]`."""
        if self._first:
            frames = stacks.reshape(-1, self._depth, *self.frame)
        else:
            frames = stacks.reshape(-1, *self.frame[:-1], self._depth, self.frame[-1])
            frames = np.moveaxis(frames, -2, 1)
        return frames.astype(self._dtype, order="C")

    def join(self, frames: Array) -> Array:
        """The reverse of `split`."""
        return (frames if self._first else np.moveaxis(frames, 1, -2)).reshape(-1, *self._shape)


class Frames:
    """Keeps the newest frame of each stack, once sure that the store can give back the others."""

    def __init__(self, space: Any, depth: int, order: str | Mapping[str, str] | None) -> None:
        orders: Any = order if isinstance(order, Mapping) else dict.fromkeys(flatten(space), order)
        self.stackings = map_leaves(lambda key, part: Stacking(part, depth, orders.get(key)), space)
        """Nested as an observation is."""
        self._depth = depth
        self._open: dict[int, list[object]] = {}
        """The last stacks of each environment whose episode goes on."""
        self._expected: object = None
        """The key of the store's rows after the last step. Any other write changes it."""
        self._lossy = False

    def newest(self, buffer: ReplayBuffer, obs: Any, next_obs: Any, ended: Array) -> list[Any]:
        """The frames to store for one step. Episodes that were reset with no flag are cut."""
        from_last_step = self._open
        if self._expected != buffer.store.latest().key():
            self._lossy = any(field.compress in LOSSY for field in buffer.schema.values())
            self._open = self._read_open(buffer)
        split = [
            map_leaves(lambda _, stacking, part: stacking.split(part), self.stackings, stacks)
            for stacks in (obs, next_obs)
        ]
        before, after = map(flatten, split)
        going_on, cut = {}, []
        for env, has_ended in enumerate(ended.tolist()):
            if self._open.get(env) != self._identity(before, env):
                if any(frames[env, :-1].any() for frames in before.values()):
                    raise self._refusal("neither goes on from the last one nor starts with zeros")
                cut += [env] if env in self._open else []
            # Not at an episode's end, where `VecNormalize` hands over a rounded copy.
            if not has_ended:
                if _bytes(before, (env, slice(1, None))) != _bytes(after, (env, slice(-1))):
                    raise self._refusal("did not move on by one frame")
                going_on[env] = self._identity(after, env)
        for env in cut:
            if from_last_step.get(env) == self._open[env]:
                buffer.end_episode(env)
            else:  # An earlier run's episode, whose end nobody saw.
                buffer.store.interrupt([env])
        latest = buffer.store.latest()
        self._open, self._expected = going_on, latest._replace(end=latest.end + len(ended)).key()
        return [map_leaves(lambda _, part: part[:, -1], frames) for frames in split]

    def _identity(self, stacks: dict[str, Any], index: int) -> list[object]:
        """Equal for equal stacks. The store has only a digest of a lossy frame's original."""
        if not self._lossy:
            return [*_bytes(stacks, index)]
        return [digest_of(frame) for frames in stacks.values() for frame in frames[index]]

    def _read_open(self, buffer: ReplayBuffer) -> dict[int, list[object]]:
        """The last stacks of the store's open episodes, by stream."""
        latest = buffer.store.latest()
        lasts = {stream: id for stream, id in latest.open_episodes().items() if id >= latest.first}
        if not lasts:
            return {}
        query = buffer.steps(self._depth, "zeros").query
        with query.locked():  # Not by `read`, which refuses the rows of a dropped episode.
            rows = query.pick(query.refresh()[0], np.array(list(lasts.values())))
        stored = flatten(query.read(rows, form=Form.STORED, output="numpy")["next_obs"])
        stacks = {key: stored[key] for key in flatten(self.stackings)}
        return {stream: self._identity(stacks, index) for index, stream in enumerate(lasts)}

    def _refusal(self, fault: str) -> ValueError:
        return ValueError(
            f"an observation {fault}, so it cannot be stored as single frames. "
            f"frame_stack={self._depth} needs VecFrameStack(n_stack={self._depth}) with the same "
            "channels_order, and envs that are reset after the buffer is reset or rewound"
        )


def _bytes(parts: dict[str, Array], index: Any) -> list[bytes]:
    return [frames[index].tobytes() for frames in parts.values()]
