"""Which fields play which part in RL, and when a row ends its episode."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from diskreplay.common.types import Array
from diskreplay.errors import SchemaError
from diskreplay.fields.arrays import FixedArray
from diskreplay.fields.codec import Codec
from diskreplay.fields.numbers import as_array
from diskreplay.fields.tree import is_under
from diskreplay.storage.layout import ENDED, TERMINATED

FLAGS = ("terminated", "truncated", "done")
ROLES = ("obs", "next_obs", "action", "reward", *FLAGS)
RoleKeys = Mapping[str, tuple[str, ...]]

ROLE_KEYS: RoleKeys = {
    "obs": ("observations", "observation", "obs"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": (
        *("next_observations", "next_observation", "next_obs"),
        *("observations_next", "obs_next", "obs2", "new_obs"),
    ),
    "terminated": ("terminals", "terminal", "terminated", "terminations", "terminateds"),
    "truncated": ("timeouts", "timeout", "truncated", "truncations", "truncateds"),
    "done": ("dones", "done", "dones_float", "episode_terminals"),
}
"""The keys that each role commonly goes by."""

# Beside `observations`, `states` is the simulator's state; alone, it is the observation.
STATE_ROLE_KEYS: RoleKeys = {
    **ROLE_KEYS,
    "obs": ("states", "state"),
    "next_obs": (*ROLE_KEYS["next_obs"], "next_states", "next_state", "states_next", "new_state"),
}


def plain_name(key: str) -> str:
    """A key as it is compared with the usual ones: "Next Obs" is "next_obs"."""
    return key.lower().replace(" ", "_").replace("-", "_").replace(".", "_")


def null_flag(name: str) -> SchemaError:
    return SchemaError(
        f"field {name!r} ends episodes, so it must be true or false, got NaN or a null; "
        "fill in the missing flags, or leave those rows out"
    )


def as_flags(values: Any, name: str) -> Array:
    """End flags as booleans. A NaN is refused, since `bool` would take it as true."""
    if values is None:
        raise null_flag(name)
    array = as_array(values, name)
    if array.dtype.kind not in "biu" and np.count_nonzero(array != array):
        raise null_flag(name)
    return array.astype(np.bool_, copy=False)


def as_flag(value: Any, name: str) -> bool:
    return bool(value if type(value) in (bool, np.bool_) else as_flags(value, name))


class Roles:
    """The name that each role has in a store, and the fields under that name."""

    def __init__(self, given: Mapping[str, str], fields: list[str]) -> None:
        self.names = {role: role for role in ROLES if role not in given.values()} | dict(given)
        self._fields = fields
        if "next_obs" not in given and "obs" in given:
            head, slash, last = given["obs"].rpartition("/")
            derived = f"{head}{slash}next_{last}"
            if self.under(derived) or not self.under("next_obs"):
                self.names["next_obs"] = derived

    def under(self, prefix: str) -> list[str]:
        return [name for name in self._fields if is_under(name, prefix)]

    def __getitem__(self, role: str) -> list[str]:
        """The flat names of the fields that have this role."""
        return self.under(self.names[role]) if role in self.names else []

    def part(self, role: str, name: str) -> str:
        """What a flat name adds to its role's name: `"/image"` for `"obs/image"`."""
        return name.removeprefix(self.names[role])


class Endings:
    """Reads the end flags. Each of their elements is one agent's; a single one is everyone's.

    RLlib's `__all__` is the flag of each agent that has set none of its own.
    """

    def __init__(self, roles: Roles, codecs: Mapping[str, Codec]) -> None:
        self._names = {role: sorted(roles[role]) for role in FLAGS if roles[role]}
        self._for_all: dict[str, str] = {}
        self.is_only_done = list(self._names) == ["done"]
        self.codecs: dict[str, FixedArray] = {}
        self._agents: dict[str, Array] = {}
        self.count = 1
        for role, names in self._names.items():
            agents, count = {}, 0
            for name in tuple(names):
                codec = codecs[name]
                if not isinstance(codec, FixedArray) or codec.heap or not codec.size:
                    raise SchemaError(
                        f"field {name!r} ends episodes, so it holds uncompressed numbers or "
                        "booleans of one shape"
                    )
                self.codecs[name] = codec
                size = codec.size // codec.dtype.itemsize
                if (part := roles.part(role, name)) == "/__all__" and size == 1 < len(names):
                    self._for_all[role] = name
                    names.remove(name)
                else:
                    agents[part] = count + np.arange(size).reshape(codec.shape)
                    count += size
            if count > 1:
                if self.count > 1 and (count, agents.keys()) != (self.count, self._agents.keys()):
                    raise SchemaError(
                        f"the end flags {list(self.codecs)} are not of the same agents"
                    )
                self._agents, self.count = agents, count

    def per_agent(self, values: Callable[[str], Array], rows: int) -> tuple[Array, Array]:
        """Whether each agent has ended, and has terminated, as `[rows, agents]`."""
        flags = dict.fromkeys(FLAGS, np.zeros((rows, self.count), np.bool_))
        for role, names in self._names.items():
            columns = [values(name).reshape(rows, -1 if rows else 1) != 0 for name in names]
            flags[role] = flags[role] | (np.concatenate(columns, axis=1) if rows else False)
        if self._for_all:
            going = ~np.any(list(flags.values()), axis=0)
            for role, name in self._for_all.items():
                flags[role] |= going & (values(name).reshape(rows, 1) != 0)
        terminated, truncated, done = flags.values()
        ended = terminated | truncated | done
        return ended, terminated if "terminated" in self._names else done & ~truncated

    def row_flags(self, values: Callable[[str], Array], rows: int) -> Array:
        ended, terminated = self.per_agent(values, rows)
        return np.asarray(ENDED * ended.all(1) | TERMINATED * terminated.all(1), np.uint8)

    def agents_of(self, part: str, shape: Any) -> Array:
        """The agent of each element of a reward, or `count` for a reward that they share."""
        agents = self._agents.get(part)
        if agents is not None:
            while agents.shape[-1:] == (1,):
                agents = agents[..., 0]
            if shape[: agents.ndim] == agents.shape:
                return np.broadcast_to(agents[(...,) + (None,) * (len(shape) - agents.ndim)], shape)
            if agents.size == np.prod(shape):
                return agents.reshape(shape)
        return np.full(shape, self.count)
