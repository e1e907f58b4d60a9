"""Recording a vector environment."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorObservationWrapper, VectorWrapper

from diskreplay.batch.fetching import fetched, map_nested, on_device
from diskreplay.buffer import ReplayBuffer
from diskreplay.common.types import Array
from diskreplay.fields.numbers import as_array, cast
from diskreplay.fields.roles import as_flags
from diskreplay.fields.tree import flatten, map_leaves
from diskreplay.gym.copiers import copier
from diskreplay.gym.setup import begin
from diskreplay.gym.streams import Streams

# The keys of Gymnasium, of ManiSkill and of SB3.
_FINAL_OBS = ("final_obs", "final_observation", "terminal_observation")
_FINAL_KEYS = (*_FINAL_OBS, *(f"_{key}" for key in _FINAL_OBS))
_UNDECLARED = (
    "an episode ended, but this vector env declares no autoreset mode, and its info has no final "
    "observation. Give RecordVector an autoreset_mode: 'NextStep' if the next step is only a "
    "reset, 'SameStep' if it has reset already, or 'Disabled' if you reset it yourself"
)
_MISDECLARED = (
    "this vector env declares that it resets in the next step, but its info has a final "
    "observation that is not the one it returned. Give RecordVector an autoreset_mode: "
    "'SameStep' if it has reset already, or 'NextStep' if the next step is only a reset"
)
_NO_FINAL_OBS = (
    "an episode was truncated, and info has no final observation, so its last next_obs repeats "
    "its obs; a value that is bootstrapped from it is one step behind"
)


class RecordVector(VectorWrapper):  # type: ignore[type-arg,unused-ignore]
    """`Record` for a vector env, in any autoreset mode. Each environment is a stream.

    No reset is stored as a step, and an episode's last `next_obs` is its true final observation.

    Args:
        envs: The vector env, with every wrapper whose effect should be stored.
        buffer: Where the rows go.
        info: Whether to store each environment's `info` too, as JSON.
        stream: The first environment's stream. The others have those after it. `None`: the
            lowest that no other wrapper of this buffer has.
        autoreset_mode: An `AutoresetMode` or its value, for an env that declares none, or the
            wrong one. With `"SameStep"`, a `next_obs` that `info` lacks repeats the row's `obs`.

    Raises:
        ValueError: In `step`, an episode ended, and it is unclear whether its env was reset, or
            an observation wrapper left its final observation as it was.
    """

    def __init__(
        self,
        envs: Any,
        buffer: ReplayBuffer,
        *,
        info: bool = False,
        stream: int | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError("RecordVector takes a Gymnasium vector env; for one env, use Record")
        super().__init__(envs)
        count = envs.num_envs
        if getattr(envs.unwrapped, "batch_size", count) != count:
            raise ValueError("RecordVector needs all envs in each step: leave batch_size unset")
        self._mode_is_given = autoreset_mode is not None
        mode = autoreset_mode if self._mode_is_given else _declared_mode(envs)
        self._mode = None if mode is None else AutoresetMode(mode)
        self._has_warned = False
        self._streams = Streams(buffer, stream, count)
        self._numbers = np.array(self._streams.numbers)
        observations, actions = envs.single_observation_space, envs.single_action_space
        begin(buffer, observations, actions, _spec(envs), with_spec=False)
        self._copy_obs = copier(observations, "obs", buffer.schema, count)
        self._copy_final = copier(observations, "obs", buffer.schema)
        self._copy_action = copier(actions, "action", buffer.schema, count)
        declared = getattr(buffer.schema.get("reward"), "dtype", None)
        self._reward_dtype = np.dtype(np.float32 if declared is None else declared)
        self._with_info = info
        self._obs: Any = None
        self._on_device = False
        self._starts, self._ended = np.zeros((2, count), np.bool_)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those of `options["reset_mask"]` or `options["env_idx"]`."""
        chosen = _chosen(options or {}, self.num_envs)  # Before the reset removes the mask.
        before, self._obs = self._obs, None
        obs, info = self.env.reset(seed=seed, options=options)
        self._on_device = on_device([obs])
        after = self._copy_obs(*fetched(obs))
        # An env that does not know the option resets all, and its next step is then a real one.
        for env in np.flatnonzero(self._ended & ~chosen).tolist():
            chosen[env] = before is not None and _has_changed(before, after, env)
        self._streams.reset(self._numbers[chosen].tolist(), after_error=before is None)
        self._obs, self._starts[chosen], self._ended[chosen] = after, True, False
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the environments, and store the transitions."""
        obs, had_ended = self._obs, self._ended
        if obs is None:
            raise ResetNeeded("call reset() on the RecordVector wrapper before step()")
        # The env may change them, so they are copied; on its device, to be fetched with the rest.
        is_late = self._on_device and on_device([actions])
        kept = _cloned(actions) if is_late else self._copy_action(actions)
        self._obs = None  # If the step fails, nobody knows what state it left.
        next_obs, reward, terminated, truncated, info = result = self.env.step(actions)
        if self._on_device:
            if isinstance(info, dict) and not self._with_info:
                info = {key: info[key] for key in _FINAL_KEYS if key in info}
            kept, next_obs, reward, terminated, truncated, info = fetched(kept, *result[:4], info)
            kept = self._copy_action(kept) if is_late else kept
        terminated, truncated = as_flags(terminated, "terminated"), as_flags(truncated, "truncated")
        ended = terminated | truncated
        latest = next_obs = self._copy_obs(next_obs)
        was_reset = bool(np.count_nonzero(ended)) and self._resets_at_once(info, ended, latest)
        if was_reset:
            next_obs = deepcopy(next_obs)
            for env in np.flatnonzero(ended).tolist():
                final = self._final(info, env, obs, terminated[env])
                map_leaves(partial(_put, env), next_obs, final)
        self._ended = np.zeros_like(ended) if was_reset else ended
        rows = {
            "obs": obs,
            "action": kept,
            "reward": cast(as_array(reward, "reward"), self._reward_dtype, "reward"),
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        if self._with_info:
            rows["info"] = [_step_info(info, *item) for item in enumerate(ended & was_reset)]
        where = ~had_ended if np.count_nonzero(had_ended) else None
        self._streams.extend(rows, self._numbers, self._starts, where)
        self._obs, self._starts = latest, ended if was_reset else had_ended
        return result

    def _resets_at_once(self, info: Any, ended: Array, obs: Any) -> bool:
        """Whether the envs that have just ended were reset in the same step."""
        if self._mode is not AutoresetMode.SAME_STEP and not self._mode_is_given:
            env = int(ended.argmax())
            if (final := _final_obs(_info_of(info, env))) is None:
                if self._mode is None:
                    raise ValueError(_UNDECLARED)
            elif self._mode is not AutoresetMode.NEXT_STEP:
                # Disabled is also what a wrapper that does the resets itself passes on.
                self._mode = AutoresetMode.SAME_STEP
            elif not _is_same(final, obs, env):
                raise ValueError(_MISDECLARED)
        return self._mode is AutoresetMode.SAME_STEP

    def _final(self, info: Any, env: int, obs: Any, terminated: bool) -> Any:
        if (final := _final_obs(_info_of(info, env))) is not None:
            _check_wrappers(self.env)
            return self._copy_final(final)
        if not self._mode_is_given:
            raise ValueError(
                f"environment {env} ended, and declares that it resets in the same step, but info "
                "has no 'final_obs'. If you reset it yourself, pass autoreset_mode='Disabled'; to "
                "store its obs in place of the final one, pass autoreset_mode='SameStep'"
            )
        if not (terminated or self._has_warned):
            self._has_warned = True
            warnings.warn(_NO_FINAL_OBS, stacklevel=3)
        return map_leaves(lambda _, values: values[env], obs)


def _cloned(actions: Any) -> Any:
    return map_nested(actions, lambda tensor: tensor.detach().clone(), arrays=True)


def _chosen(options: Mapping[str, Any], count: int) -> Array:
    """The mask of the envs that a reset is for: Gymnasium gives one, and ManiSkill indices."""
    if "reset_mask" in options:
        return as_flags(options["reset_mask"], "reset_mask").copy()
    indices = as_array(options.get("env_idx", np.arange(count)), "env_idx")
    mask = np.zeros(count, np.bool_)
    mask[indices if indices.size else []] = True  # An empty list makes an array of floats.
    return mask


def _has_changed(before: Any, after: Any, env: int) -> bool:
    pairs = zip(flatten(before).values(), flatten(after).values(), strict=True)
    return any(
        type(old) is np.ndarray and old[env].tobytes() != new[env].tobytes() for old, new in pairs
    )


def _is_same(final: Any, obs: Any, env: int) -> bool:
    own, every = flatten(final), flatten(obs)
    return all(np.array_equal(own.get(name, ()), values[env]) for name, values in every.items())


def _check_wrappers(envs: Any) -> None:
    """Gymnasium's observation wrappers pass `info` on. One with its own `step` may see to it."""
    while isinstance(envs, VectorWrapper) and envs.step.__module__.startswith("gymnasium."):
        is_told = getattr(envs, "autoreset_mode", None) is AutoresetMode.SAME_STEP
        if isinstance(envs, VectorObservationWrapper) and not is_told:
            raise ValueError(
                f"{type(envs).__name__} does not transform the final observation in info. Put "
                "RecordVector inside it, or transform the observations before the env resets"
            )
        envs = envs.env


def _declared_mode(envs: Any) -> Any:
    # The attribute first: some classes, such as ALE's, share one `metadata` among instances.
    return getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")


def _spec(envs: Any) -> EnvSpec | None:
    """A vector env that was put together by hand has no spec, but its environments may."""
    asks = envs.spec is None and hasattr(envs.unwrapped, "get_attr")
    spec: EnvSpec | None = envs.unwrapped.get_attr("spec")[0] if asks else envs.spec
    return spec


def _put(env: int, name: str, values: Any, value: Any) -> None:
    values[env] = value


def _final_obs(own: dict[str, Any]) -> Any:
    return next((own[key] for key in _FINAL_OBS if own.get(key) is not None), None)


def _step_info(info: Any, env: int, was_reset: bool) -> Any:
    own = _info_of(info, env)
    if was_reset and any(key in own for key in ("final_obs", "final_info")):
        # The other keys are the reset's, except the totals of `RecordEpisodeStatistics`.
        totals = {k: v for k, v in own.items() if isinstance(v, dict) and {"r", "l"} <= v.keys()}
        return totals | own.get("final_info", {})
    if "final_observation" in info and isinstance(info.get("final_info"), Mapping):
        own |= _info_of(info["final_info"], env)  # ManiSkill moves every env's info there.
    return {key: value for key, value in own.items() if key not in (*_FINAL_OBS, "final_info")}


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
