"""`DiskReplayBuffer`: SB3's replay buffer interface over a store."""

import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from diskreplay.buffer import ReplayBuffer
from diskreplay.common import urls
from diskreplay.common.types import MAX_IDS, Array
from diskreplay.errors import DiskReplayError, NotEnoughDataError, SchemaError
from diskreplay.fields.arguments import check_count
from diskreplay.fields.field import EXACT_NAME, LOSSY, Compress, Field, check_compress, is_image
from diskreplay.fields.roles import as_flag
from diskreplay.fields.tree import flatten, map_leaves
from diskreplay.mirror.mirror import Mirror
from diskreplay.sb3 import actions, places
from diskreplay.sb3.caller import caller
from diskreplay.sb3.handles import Handle, Start
from diskreplay.sb3.places import Place
from diskreplay.sb3.stacks import Frames
from diskreplay.view import View

_TIMEOUT = "TimeLimit.truncated"
_MIRROR_ARGUMENTS = ("mirror", "mirror_every", "single_writer")


class DiskReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3 that keeps its rows in a store.

    It samples what SB3's own buffer would, with NumPy's global generator as that does. The store
    is opened at first use, so loading a model to predict does not touch it. SB3 itself passes the
    arguments before `path`. Give the others in `replay_buffer_kwargs`.

    Args:
        path: The store's folder. A loaded model goes on with the rows that it holds.
        resume: Whether a new model trains on rows that the store or its mirror already holds.
        overwrite: Whether a new model deletes such a store, with its saves, at first use.
        n_steps: The length of n-step returns. `None`: the model's.
        gamma: Their discount. `None`: the model's.
        frame_stack: `VecFrameStack`'s `n_stack`, to store each frame once.
        channels_order: `VecFrameStack`'s, if it is not the default for these observations.
        compress: As for `Field`, for observations. Where it is lossy, their parts that are no
            images are compressed losslessly, and images named like a mask or depth stay raw.
        keep_saves: How many of the newest `save_replay_buffer` files stay loadable. Each holds
            on to the disk space of its rows. `None`: all.
        mirror: A folder or a URL that keeps a copy, as for `ReplayBuffer`. It is pulled at first
            use, and `save_replay_buffer` pushes to it.
        mirror_every: The seconds from one background push to the next.
        single_writer: As for `ReplayBuffer`.

    Raises:
        ValueError: `optimize_memory_usage` is on, the model was given another `n_steps` or
            `gamma`, or the observations do not hold `frame_stack` frames.
        FileExistsError: At first use, the store has rows, and the model is new and was given
            neither `resume` nor `overwrite`.
        SchemaError: At first use, the store has other fields, or actions that are not scaled.
    """

    _unsaved = frozenset({"_frames", "_shapes", "_action_shape", "_handle", "_sampled", "_checked"})
    _mirror: tuple[Any, ...] | None = None
    """The values of `_MIRROR_ARGUMENTS`."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: str | os.PathLike[str],
        resume: bool = False,
        overwrite: bool = False,
        n_steps: int | None = None,
        gamma: float | None = None,
        frame_stack: int = 1,
        channels_order: str | Mapping[str, str] | None = None,
        compress: Compress = False,
        keep_saves: int | None = None,
        mirror: str | os.PathLike[str] | None = None,
        mirror_every: float = 60,
        single_writer: bool = False,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError("leave optimize_memory_usage off: a store keeps each observation once")
        if overwrite and (resume or mirror is not None):
            raise ValueError(
                "overwrite=True cannot go with resume=True, nor with a mirror, whose rows it "
                "would leave; to start afresh, give a new path and a new mirror"
            )
        call = caller()
        self.n_steps = check_count(call.setting("n_steps", n_steps, 1), "n_steps")
        self.gamma = gamma = call.setting("gamma", gamma, None)
        if self.n_steps > 1 and (gamma is None or not 0 <= gamma <= 1):
            raise ValueError(f"n_steps needs a gamma from 0 to 1 too; got {gamma!r}")
        size = max(check_count(buffer_size, "buffer_size", 0, MAX_IDS) // n_envs, 1)
        # The grandparent's, since the parent's would allocate the whole buffer in RAM.
        buffers.BaseBuffer.__init__(self, size, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._compress = check_compress(compress)
        place = path if isinstance(path, Place) and call.has_file else Place(path)
        if mirror is not None:
            if urls.is_url(mirror) and urls.secrets(os.fspath(mirror)):
                raise ValueError(
                    "SB3 saves replay_buffer_kwargs with the model, so the mirror's URL may hold "
                    "no password or query; give credentials in the environment or a config file"
                )
            name = Mirror(place.path, mirror, mirror_every).name
            self._mirror = name, mirror_every, single_writer
        self._depth, self._order = check_count(frame_stack, "frame_stack"), channels_order
        self._keep = None if keep_saves is None else check_count(keep_saves, "keep_saves")
        resume = resume or (call.has_file and not place.is_pending)
        start: Start = "resume" if resume else "overwrite" if overwrite else "new"
        place.is_pending = not resume
        self._set_up(place, start, call.model)
        self._give_place_to(call.model)

    def _set_up(self, place: Place, start: Start, model: Any) -> None:
        space = self.observation_space
        self._frames = Frames(space, self._depth, self._order) if self._depth > 1 else None
        stored = {
            key: part.frame if self._frames else part.shape
            for key, part in flatten(self._frames.stackings if self._frames else space).items()
        }
        envs = (self.n_envs,) if self.n_envs > 1 else ()
        self._shapes = {key: envs + shape for key, shape in stored.items()}
        """The shapes in which a step's observations are written; under "" if they are no dict."""
        self._action_shape = envs + (self.action_space.shape or ())
        # The oldest rows that are sampled need the frames before them.
        rows = (self.buffer_size + self._depth - 1) * self.n_envs
        scaled = model is not None and isinstance(self.action_space, spaces.Box)
        mirror = dict(zip(_MIRROR_ARGUMENTS, self._mirror or (), strict=False))
        fields = self._fields(stored)
        self._handle = Handle(place, mirror, fields, rows, start, scaled)
        self._sampled = {*fields, "reward", "terminated"}
        self._sampled |= {f"next_{name}" for name in fields if name != "action"}
        self._checked = 0 if scaled else None
        """The id up to which actions are known to be scaled. `None` if they need not be."""

    def _give_place_to(self, model: Any) -> None:
        """Have the model's saves hold the store's place, relative to them."""
        if not self._mirror and "path" in getattr(model, "replay_buffer_kwargs", {}):
            model.replay_buffer_kwargs = model.replay_buffer_kwargs | {"path": self._handle.place}

    def _settings(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in self._unsaved}

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """A buffer that reads the same store, and changes nothing there."""
        copy = object.__new__(type(self))
        vars(copy).update(deepcopy(self._settings(), memo))
        copy._set_up(self._handle.place, "read", None)
        copy._handle = self._handle.copy()
        return copy

    __copy__ = __deepcopy__

    def __getstate__(self) -> dict[str, Any]:
        """A few settings and the name of a checkpoint: the rows stay in the store."""
        saved = self._handle.save(self._keep) | {"from": str(caller().folder)}
        path = self._handle.source or self._handle.place.path
        return self._settings() | {"_path": path, "_saved": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        path, saved, model = vars(self).pop("_path"), vars(self).pop("_saved"), caller().model
        own, current, replaced = path, getattr(model, "replay_buffer", None), None
        if model is not None:
            self.buffer_size = max(self.buffer_size * self.n_envs // model.n_envs, 1)
            self.n_envs, self.n_steps, self.gamma = model.n_envs, model.n_steps, model.gamma
        if isinstance(current, DiskReplayBuffer):
            replaced, self._mirror = current._handle, current._mirror  # noqa: SLF001
            own, self.n_steps, self.gamma = replaced.place.path, current.n_steps, current.gamma
        found = own
        if not self._mirror:  # Or the mirror itself might be taken for a copy of the run's store.
            chosen, beside = [] if own == path else [own], places.beside_save(path, saved["from"])
            found = places.find(saved["store"], *chosen, beside) or path
            own = own if chosen else found
        self._set_up(Place(own), "resume", model)
        self._handle.saved, self._handle.source = saved, None if found == own else found
        self._handle.replaced = replaced and (replaced.replaced or replaced)
        try:
            self._handle.buffer()
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"this replay buffer's rows were in {found}, now gone; if they were moved, give "
                "the model replay_buffer_kwargs={'path': ...} with their new place, or with the "
                "'mirror' that holds them"
            ) from error
        self._give_place_to(model)

    @property
    def store(self) -> ReplayBuffer:
        """The `diskreplay.ReplayBuffer` that holds the rows, one stream for each environment.

        From loading a save until the first `add` or `rewind`, it only reads that save's rows.
        """
        return self._handle.buffer()

    def rewind(self) -> None:
        """Take the store back to the loaded save now, as the first `add` would, to write to it."""
        self._handle.writing()

    def close(self) -> None:
        """Commit, and let another process write to the store. The next use opens it again."""
        self._handle.close()

    def size(self) -> int:
        """The number of steps held, each with a row for every environment."""
        _, first, end = self._handle.buffer().store.latest()
        return min((end - first) // self.n_envs, self.buffer_size)

    @property
    def full(self) -> bool:
        """Whether the next step evicts one."""
        return self.size() == self.buffer_size

    @full.setter
    def full(self, value: bool) -> None:
        self._refuse_assignment()

    @property
    def pos(self) -> int:
        """The index that the next step would have in SB3's own buffer."""
        end = self._handle.buffer().store.latest().end
        return end // self.n_envs % self.buffer_size if self.full else self.size()

    @pos.setter
    def pos(self, value: int) -> None:
        self._refuse_assignment()

    def _refuse_assignment(self) -> None:
        if hasattr(self, "_handle"):  # Until then, it is the base class that sets them.
            raise AttributeError("pos and full follow from the store; to empty it, call reset()")

    def reset(self) -> None:
        """Remove all rows."""
        self._handle.writing().clear()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of every environment."""
        buffer, count = self._handle.writing(), self.n_envs
        self._check_actions(buffer, count)
        terminated, truncated = [], []
        for ended, info in zip(np.asarray(done).ravel().tolist(), infos, strict=True):
            timeout = self.handle_timeout_termination and info.get(_TIMEOUT, False)
            truncated.append(timeout := as_flag(timeout, _TIMEOUT))
            terminated.append(as_flag(ended, "done") and not timeout)
        if self._frames:
            self._check_fields(buffer)
            ended = np.logical_or(terminated, truncated)
            obs, next_obs = self._frames.newest(buffer, obs, next_obs, ended)
        row = {"obs": self._shaped(obs), "next_obs": self._shaped(next_obs), **self._extras(infos)}
        row["action"] = action.reshape(self._action_shape)
        if count == 1:
            row["reward"] = float(reward.item())
            row["terminated"], row["truncated"] = terminated[0], truncated[0]
            buffer.appender.add(row, 0)
        else:
            row["reward"] = np.asarray(reward, np.float32).reshape(count)
            row["terminated"], row["truncated"] = np.array(terminated), np.array(truncated)
            buffer.appender.extend(row, range(count), None)

    def _check_fields(self, buffer: ReplayBuffer) -> None:
        """SB3 goes by their names, which may have been changed in the store."""
        if (names := buffer.store.schema().codecs.keys()) and not self._sampled <= names:
            raise SchemaError(
                f"SB3 needs the fields {sorted(self._sampled - names)}, but {buffer.path} has "
                f"{list(names)}; name them so with store.rename_field, or restore a checkpoint"
            )

    def _check_actions(self, buffer: ReplayBuffer, coming: int = 0) -> None:
        """Check the rows that this buffer did not add, such as demonstrations."""
        if self._checked is not None:
            if (end := buffer.store.latest().end) > self._checked:
                actions.check_rows(buffer.store, self._checked)
            self._checked = end + coming

    def _extras(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        """More fields for the rows of one step."""
        return {}

    def _shaped(self, obs: Any) -> Any:
        if "" in self._shapes:
            return obs.reshape(self._shapes[""])
        return {key: obs[key].reshape(shape) for key, shape in self._shapes.items()}

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Transitions drawn uniformly, normalized by `env`'s statistics as they are now.

        Returns:
            SB3's `ReplayBufferSamples` or, for `Dict` observations, `DictReplayBufferSamples`.

        Raises:
            NotEnoughDataError: The buffer is empty.
            DiskReplayError: The store has dropped episodes, and SB3 samples by position.
        """
        if not (size := self.size()):
            raise NotEnoughDataError(f"{self.store.path} has no step to sample")
        return self._get_samples(np.random.randint(0, size, batch_size), env)

    def _get_samples(self, batch_inds: Array, env: VecNormalize | None = None) -> Any:
        """SB3's hook for subclasses: the steps at these places of its ring."""
        buffer = self.store
        self._check_fields(buffer)
        self._check_actions(buffer)
        ids = self._ids(buffer, batch_inds)
        if self.n_steps == 1:
            batch = _read(buffer.steps(self._depth, "zeros"), ids)
            return self._samples(batch, normalized(batch["reward"][:, None], env), None, env)
        batch = _read(buffer.transitions(self.n_steps, stack=self._depth, pad="zeros"), ids)
        return self._samples(batch, *self._returns(buffer, ids, env), env)

    def _ids(self, buffer: ReplayBuffer, steps: Array) -> Array:
        """The id of a random env's row in each step, as SB3's own buffer would draw it."""
        latest = _, first, end = buffer.store.latest()
        envs = self.n_envs
        size = min((end - first) // envs, self.buffer_size)
        if latest.has_drops and len(buffer) < end - first:
            raise DiskReplayError(
                f"{buffer.path} has dropped episodes, and SB3 samples by position; restore them, "
                "or train on a copy made with merge"
            )
        if size == self.buffer_size:
            steps = (steps - end // envs) % size
        rows = steps if envs == 1 else steps * envs + np.random.randint(0, envs, len(steps))
        return rows + (end - size * envs)

    def _samples(
        self, batch: Any, rewards: Array, discounts: Array | None, env: VecNormalize | None
    ) -> Any:
        samples = ReplayBufferSamples if "" in self._shapes else DictReplayBufferSamples
        return samples(
            observations=self._observations(batch["obs"], env),
            actions=self._tensor(batch["action"].reshape(-1, self.action_dim)),
            next_observations=self._observations(batch["next_obs"], env),
            dones=self._tensor(batch["terminated"].astype(np.float32)[:, None]),
            rewards=self._tensor(rewards),
            discounts=None if discounts is None else self._tensor(discounts),
        )

    def _returns(
        self, buffer: ReplayBuffer, ids: Array, env: VecNormalize | None
    ) -> tuple[Array, Array]:
        """Not the view's own sums, since `VecNormalize` clips each reward before it is summed."""
        steps = _read(buffer.sequences(self.n_steps, partial=True, keys="reward"), ids)
        assert self.gamma is not None
        powers = np.float32(self.gamma) ** np.arange(self.n_steps + 1, dtype=np.float32)
        rewards = normalized(steps["reward"], env) * powers[:-1]
        return rewards.sum(axis=1, keepdims=True), powers[steps.mask.sum(axis=1, keepdims=True)]

    def _observations(self, stored: Any, env: VecNormalize | None) -> Any:
        if self._frames:
            obs = map_leaves(lambda _, part, how: how.join(part), stored, self._frames.stackings)
        elif isinstance(shapes := self.obs_shape, dict):
            obs = {key: stored[key].reshape(-1, *shape) for key, shape in shapes.items()}
        else:
            obs = stored if stored.ndim > 1 else stored.reshape(-1, *shapes)
        obs = obs if env is None else env.normalize_obs(obs)
        if isinstance(obs, dict):
            return {key: self._tensor(part) for key, part in obs.items()}
        return self._tensor(obs)

    def _tensor(self, array: Array) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    def _fields(self, shapes: dict[str, Any]) -> dict[str, Field]:
        fields = {
            f"obs/{key}" if key else "obs": Field(part.dtype, shapes[key], self._compress)
            for key, part in flatten(self.observation_space).items()
        }
        if any(map(is_image, fields.values())) and self._compress in LOSSY:
            for name, field in fields.items():
                if not is_image(field):
                    fields[name] = replace(field, compress=True)
                elif EXACT_NAME.search(name):  # Not True, or a store that has it lossy is refused.
                    fields[name] = replace(field, compress=False)
        dtype = self.action_space.dtype
        dtype = np.dtype(np.float32) if dtype == np.float64 else dtype  # As in SB3's buffer.
        return fields | {"action": Field(dtype, self.action_space.shape)}


def normalized(rewards: Array, env: VecNormalize | None) -> Array:
    return rewards if env is None else env.normalize_reward(rewards).astype(np.float32)


def _read(view: View, ids: Array) -> Any:
    """As `view.read`, in NumPy whatever the store's output is."""
    return view.query.read(view.query.present(ids, strict=True), output="numpy")
