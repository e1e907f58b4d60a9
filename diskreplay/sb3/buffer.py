"""`DiskReplayBuffer`: SB3's replay buffer interface over a store."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from diskreplay import urls
from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import DiskReplayError, NotEnoughDataError
from diskreplay.fields.arguments import check_count
from diskreplay.fields.field import LOSSY, Compress, Field, check_compress, is_image
from diskreplay.fields.roles import as_flag, as_flags
from diskreplay.fields.tree import flatten, map_leaves
from diskreplay.gym.rows import RowInPlace, fits_in_place
from diskreplay.mirroring.mirror import Mirror
from diskreplay.sb3 import actions, handles, relocating
from diskreplay.sb3.stacks import Frames
from diskreplay.storage.layout import MAX_IDS, Array
from diskreplay.view import View

_TIMEOUT = "TimeLimit.truncated"
_NOT_SAVED = ("_frames", "_shapes", "_envs", "_store", "_loaded_from", "_is_checked", "_row")


class DiskReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for DQN, SAC and TD3 that keeps its rows in a store.

    It samples what SB3's own buffer would, with NumPy's global generator as that does. The store
    is opened at first use, so loading a model to predict does not touch it, and rows that it
    already holds are sampled too. SB3 itself passes the arguments before `path`. Give the others
    in `replay_buffer_kwargs`.

    Args:
        path: The store's folder.
        n_steps: The length of n-step returns. SB3 does not pass its own on.
        gamma: Their discount, needed with `n_steps`.
        frame_stack: `VecFrameStack`'s `n_stack`, to store each frame once.
        channels_order: `VecFrameStack`'s, if it is not the default for these observations.
        compress: As for `Field`, for observations. Where it is lossy, their parts that are no
            images are compressed losslessly.
        keep_saves: How many of the newest `save_replay_buffer` files stay loadable. Each holds
            on to the disk space of its rows. `None`: all.
        mirror: A folder or a URL that keeps a copy, as for `ReplayBuffer`. It is pulled at first
            use, and `save_replay_buffer` pushes to it.
        mirror_every: The seconds from one background push to the next.

    Raises:
        ValueError: `optimize_memory_usage` is on, `n_steps` comes without `gamma`, or the
            observations do not hold `frame_stack` frames.
        SchemaError: At first use, the store has other fields, or actions that are not scaled.
    """

    _mirror: tuple[str, float] | None = None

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
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int = 1,
        channels_order: str | Mapping[str, str] | None = None,
        compress: Compress = False,
        keep_saves: int | None = None,
        mirror: str | os.PathLike[str] | None = None,
        mirror_every: float = 60,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError("leave optimize_memory_usage off: a store keeps each observation once")
        self.n_steps, self.gamma = check_count(n_steps, "n_steps"), gamma
        if self.n_steps > 1 and (gamma is None or not 0 <= gamma <= 1):
            raise ValueError(f"n_steps needs the model's gamma, from 0 to 1, too; got {gamma!r}")
        size = max(check_count(buffer_size, "buffer_size", 0, MAX_IDS) // n_envs, 1)
        # The grandparent's, since the parent's would allocate the whole buffer in RAM.
        buffers.BaseBuffer.__init__(self, size, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._path, self._compress = urls.local_path(path).resolve(), check_compress(compress)
        if mirror is not None:
            if urls.is_url(mirror) and urls.secrets(os.fspath(mirror)):
                raise ValueError(
                    "SB3 saves replay_buffer_kwargs with the model, so the mirror's URL may hold "
                    "no password or query; give credentials in the environment or a config file"
                )
            place = Mirror(self._path, mirror, mirror_every).name
            self._mirror = place, mirror_every
        self._depth, self._order = check_count(frame_stack, "frame_stack"), channels_order
        self._keep = None if keep_saves is None else check_count(keep_saves, "keep_saves")
        self._set_up()
        folder, model, names_path = relocating.caller()
        self._loaded_from = (
            folder if getattr(model, "num_timesteps", 0) and not names_path else None
        )
        """The folder of a trained model that was loaded, until its store has been found."""

    def _set_up(self) -> None:
        space = self.observation_space
        self._frames = Frames(space, self._depth, self._order) if self._depth > 1 else None
        self._shapes = {
            key: part.frame if self._frames else part.shape
            for key, part in flatten(self._frames.stackings if self._frames else space).items()
        }
        """Of what is stored of an observation, by key, or under "" if it is no dict."""
        self._envs = (self.n_envs,) if self.n_envs > 1 else ()
        self._store: ReplayBuffer | None = None
        self._loaded_from = None
        self._is_checked = False
        self._row: RowInPlace | Literal[False] | None = None
        """The quick way for one env's plain arrays. `None` until a row shows whether it fits."""

    def __getstate__(self) -> dict[str, Any]:
        """A few settings and the name of a checkpoint: the rows stay in the store."""
        state = {key: value for key, value in vars(self).items() if key not in _NOT_SAVED}
        saved = handles.save(self.store, self._keep) | {"from": str(relocating.caller().folder)}
        return state | {"_path": self._path, "_saved": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({key: value for key, value in state.items() if key != "_saved"})
        self._set_up()
        saved, (folder, model, _) = state["_saved"], relocating.caller()
        current = getattr(model, "replay_buffer", None)
        own, has_moved = self._path, saved.get("from") != str(folder)
        if isinstance(current, DiskReplayBuffer):
            own, start = current._path, current._loaded_from  # noqa: SLF001
            self._mirror = current._mirror  # noqa: SLF001
            # If neither has moved, a copy nearby is a backup.
            if start and not self._mirror and (has_moved or own != self._path):
                own = relocating.nearest_copy(own, saved["store"], start)
        if self._mirror:  # No search, which might take the mirror itself for the run's store.
            self._path = own
            self._pull()
        elif own != self._path and relocating.identity(own) == saved["store"]:
            self._path = own
        elif has_moved:
            self._path = relocating.nearest_copy(self._path, saved["store"], folder)
        if not self._path.exists():
            raise FileNotFoundError(
                f"this replay buffer's rows were in {self._path}, now gone; if they were moved, "
                "give the model replay_buffer_kwargs={'path': ...} with their new place, or "
                "with the 'mirror' that holds them"
            )
        handles.load(self.store, saved)
        if isinstance(current, DiskReplayBuffer) and self._path != state["_path"]:
            # For the model's next save.
            model.replay_buffer_kwargs = model.replay_buffer_kwargs | {"path": str(self._path)}

    @property
    def store(self) -> ReplayBuffer:
        """The `diskreplay.ReplayBuffer` that holds the rows, one stream for each environment."""
        store = self._store
        if store is None or not handles.is_writing(store):
            mirror = self._pull()
            if start := self._loaded_from:
                self._path = relocating.store_of_model(self._path, start, search=not mirror)
                self._loaded_from = None
            # The oldest rows that are sampled need the frames before them.
            rows = (self.buffer_size + self._depth - 1) * self.n_envs
            actions.refuse_unscaled(self._path)
            store = self._store = handles.writer_for(self._path, rows, self._fields(), mirror)
            self._row = None
        return store

    def _pull(self) -> Mirror | None:
        mirror = Mirror(self._path, *self._mirror) if self._mirror else None
        if mirror:
            mirror.catch_up("a")
        return mirror

    def close(self) -> None:
        """Commit, and let another process write to the store. The next use opens it again."""
        if self._store is not None:
            self._store.close()

    def size(self) -> int:
        """The number of steps held, each with a row for every environment."""
        _, first, end = self.store.store.reader.latest()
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
        end = self.store.store.reader.latest().end
        return end // self.n_envs % self.buffer_size if self.full else self.size()

    @pos.setter
    def pos(self, value: int) -> None:
        self._refuse_assignment()

    def _refuse_assignment(self) -> None:
        if hasattr(self, "_path"):  # Until then, it is the base class that sets them.
            raise AttributeError("pos and full follow from the store; to empty it, call reset()")

    def reset(self) -> None:
        """Remove all rows."""
        self.store.clear()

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
        store, count = self.store, self.n_envs
        if not self._is_checked:
            self._is_checked = True
            actions.warn_of_unscaled(store, self.action_space)
        handled = bool(self.handle_timeout_termination)
        if (quick := self._row) and type(done) is np.ndarray and type(end := done.item()) is bool:
            timeout = handled and infos[0].get(_TIMEOUT, False)
            has_begun = type(timeout) is bool and quick.begin(obs, action)
            if has_begun and quick.finish(next_obs, reward.item(), end and not timeout, timeout):
                return quick.store()
        truncated = [handled and as_flag(info.get(_TIMEOUT, False), _TIMEOUT) for info in infos]
        ends = zip(as_flags(done, "done").reshape(count).tolist(), truncated, strict=True)
        terminated = [ended and not timeout for ended, timeout in ends]
        if self._frames:
            ended = np.logical_or(terminated, truncated)
            obs, next_obs = self._frames.newest(store, obs, next_obs, ended)
        row = {"obs": self._shaped(obs), "next_obs": self._shaped(next_obs)} | self._extras(infos)
        row["action"] = action.reshape(self._envs + (self.action_space.shape or ()))[()]
        if count == 1:
            row["reward"] = float(reward.item())
            row["terminated"], row["truncated"] = terminated[0], truncated[0]
            store.appender.add(row, 0)
            if self._row is None:
                fits = fits_in_place(
                    store.store.schema(), self.observation_space, self.action_space
                )
                self._row = fits and not self._frames and RowInPlace(store.store, 0, batched=True)
        else:
            row["reward"] = np.asarray(reward, np.float32).reshape(count)
            row["terminated"], row["truncated"] = np.array(terminated), np.array(truncated)
            store.appender.extend(row, range(count), None)

    def _extras(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        """More fields for the rows of one step."""
        return {}

    def _shaped(self, obs: Any) -> Any:
        """In the store's shapes, with an axis of environments only if there are several."""
        if "" in self._shapes:
            return obs.reshape(self._envs + self._shapes[""])[()]
        return {key: obs[key].reshape(self._envs + to)[()] for key, to in self._shapes.items()}

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Transitions drawn uniformly, normalized by `env`'s statistics as they are now.

        Returns:
            SB3's `ReplayBufferSamples` or, for `Dict` observations, `DictReplayBufferSamples`.

        Raises:
            NotEnoughDataError: The buffer is empty.
            DiskReplayError: The store has dropped episodes, and SB3 samples by position.
        """
        if not (size := self.size()):
            raise NotEnoughDataError(f"{self._path} has no step to sample")
        return self._get_samples(np.random.randint(0, size, size=batch_size), env)

    def _get_samples(self, batch_inds: Array, env: VecNormalize | None = None) -> Any:
        store, count = self.store, self.n_envs
        table, first, end = store.store.reader.latest()
        if table.has_drops and len(store) < end - first:
            raise DiskReplayError(
                f"{self._path} has dropped episodes, and SB3 samples by position; restore them, "
                "or train on a copy made with merge"
            )
        size = min((end - first) // count, self.buffer_size)
        steps = (batch_inds - end // count) % size if size == self.buffer_size else batch_inds
        ids = (steps if count == 1 else steps * count) + (end - size * count)
        if count > 1:
            ids += np.random.randint(0, count, size=len(ids))
        if self.n_steps == 1:
            batch = _read(store.steps(self._depth, "zeros"), ids)
            rewards, discounts = self._normalize_reward(batch["reward"][:, None], env), None
        else:
            batch = _read(store.transitions(self.n_steps, stack=self._depth, pad="zeros"), ids)
            rewards, discounts = self._returns(ids, env)
        return self._samples(batch, rewards, discounts, env)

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

    def _returns(self, ids: Array, env: VecNormalize | None) -> tuple[Array, Array]:
        """Not the view's own sums, since `VecNormalize` clips each reward before it is summed."""
        steps = _read(self.store.sequences(self.n_steps, partial=True, keys="reward"), ids)
        assert self.gamma is not None
        powers = np.float32(self.gamma) ** np.arange(self.n_steps + 1, dtype=np.float32)
        rewards = self._normalize_reward(steps["reward"], env) * powers[:-1]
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

    def _fields(self) -> dict[str, Field]:
        fields = {
            f"obs/{key}" if key else "obs": Field(part.dtype, self._shapes[key], self._compress)
            for key, part in flatten(self.observation_space).items()
        }
        if any(map(is_image, fields.values())) and self._compress in LOSSY:
            fields |= {n: replace(f, compress=True) for n, f in fields.items() if not is_image(f)}
        dtype = self._maybe_cast_dtype(self.action_space.dtype)
        return fields | {"action": Field(dtype, self.action_space.shape)}


def _read(view: View, ids: Array) -> Any:
    """As `view.read`, in NumPy whatever the store's output is."""
    return view.query.read(view.query.present(ids, strict=True), output="numpy")
