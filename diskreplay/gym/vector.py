"""Recording a vector environment."""

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from diskreplay.buffer import ReplayBuffer
from diskreplay.fields.numbers import as_array, cast
from diskreplay.fields.roles import as_flags
from diskreplay.fields.tree import map_leaves
from diskreplay.gym.copiers import copier
from diskreplay.gym.setup import begin, take_streams


class RecordVector(VectorWrapper):  # type: ignore[type-arg,unused-ignore]
    """`Record` for a vector env, in any autoreset mode. Each environment is a stream.

    No reset is stored as a step, and an episode's last `next_obs` is its true final observation.

    Args:
        envs: The vector env, with every wrapper whose effect should be stored.
        buffer: Where the rows go.
        info: Whether to store each environment's `info` too, as JSON.
        stream: The first environment's stream. The others have those after it. `None`: the
            lowest that no other wrapper of this buffer has.
    """

    def __init__(
        self,
        envs: Any,
        buffer: ReplayBuffer,
        *,
        info: bool = False,
        stream: int | None = None,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError("RecordVector takes a Gymnasium vector env; for one env, use Record")
        super().__init__(envs)
        count = envs.num_envs
        if getattr(envs.unwrapped, "batch_size", count) != count:
            raise ValueError("RecordVector needs all envs in each step: leave batch_size unset")
        self._same_step = _autoreset_mode(envs) is AutoresetMode.SAME_STEP
        self._streams = np.array(take_streams(buffer, self, stream, count))
        observations, actions = envs.single_observation_space, envs.single_action_space
        self._copy_obs = copier(observations, "obs", count)
        self._copy_final = copier(observations, "obs")
        self._copy_action = copier(actions, "action", count)
        begin(buffer, observations, actions, _spec(envs), with_spec=False)
        declared = getattr(buffer.schema.get("reward"), "dtype", None)
        self._reward_dtype = np.dtype(np.float32 if declared is None else declared)
        self._appender, self._with_info = buffer.appender, info
        self._obs: Any = None
        self._ended = np.zeros(count, np.bool_)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all environments, or those of `options["reset_mask"]`, and cut their episodes."""
        chosen = (options or {}).get("reset_mask", slice(None))  # Now: the reset removes it.
        self._obs = None
        obs, info = self.env.reset(seed=seed, options=options)
        self._appender.end_episode(self._streams[chosen])
        self._obs, self._ended[chosen] = self._copy_obs(obs), False
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the environments, and store the transitions."""
        obs, had_ended = self._obs, self._ended
        if obs is None:
            raise ResetNeeded("call reset() on the RecordVector wrapper before step()")
        kept = self._copy_action(actions)
        self._obs = None  # If the step fails, nobody knows what state it left.
        next_obs, reward, terminated, truncated, info = result = self.env.step(actions)
        terminated, truncated = as_flags(terminated, "terminated"), as_flags(truncated, "truncated")
        ended = terminated | truncated
        self._obs = next_obs = self._copy_obs(next_obs)
        if not self._same_step:
            self._ended = ended
        elif np.count_nonzero(ended):
            next_obs = deepcopy(next_obs)
            for env in np.flatnonzero(ended).tolist():
                final = self._copy_final(_final_obs(info, env))
                map_leaves(partial(_put, env), next_obs, final)
        rows = {
            "obs": obs,
            "action": kept,
            "reward": cast(as_array(reward, "reward"), self._reward_dtype, "reward"),
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        if self._with_info:
            rows["info"] = [self._step_info(info, *item) for item in enumerate(ended.tolist())]
        self._appender.extend(
            rows, self._streams, ~had_ended if np.count_nonzero(had_ended) else None
        )
        return result

    def _step_info(self, info: Any, env: int, ended: bool) -> Any:
        own = _info_of(info, env)
        if ended and self._same_step:  # The rest is of the reset.
            return own.get("final_info", {})
        return {key: value for key, value in own.items() if key not in ("final_obs", "final_info")}


def _autoreset_mode(envs: Any) -> AutoresetMode:
    # The attribute first: some classes, such as ALE's, share one `metadata` among instances.
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def _spec(envs: Any) -> EnvSpec | None:
    """A vector env that was put together by hand has none, but its environments may."""
    asks = envs.spec is None and hasattr(envs.unwrapped, "get_attr")
    spec: EnvSpec | None = envs.unwrapped.get_attr("spec")[0] if asks else envs.spec
    return spec


def _put(env: int, name: str, values: Any, value: Any) -> None:
    values[env] = value


def _final_obs(info: Any, env: int) -> Any:
    own = _info_of(info, env)
    if own.get("final_obs") is None:
        raise ValueError(
            f"environment {env} ended and was reset in the same step, but info has no 'final_obs'"
        )
    return own["final_obs"]


def _info_of(info: Any, env: int) -> dict[str, Any]:
    """One environment's part of a vector env's `info`, where `_key` masks `key`."""
    if isinstance(info, list):
        return dict(info[env])
    own = {}
    for key, values in info.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_mask or (f"_{key}" in info and not info[f"_{key}"][env]):
            continue
        if isinstance(values, Mapping):
            own[key] = _info_of(values, env)
        else:
            own[key] = values[env] if getattr(values, "ndim", 0) or type(values) is list else values
    return own
