"""Which of a source's keys become `obs`, `action` and the other fields that have a role."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from diskreplay.common.advice import option
from diskreplay.datasets.checks import MAX_DEPTH, listed, skip_advice
from diskreplay.datasets.columns import Columns, top
from diskreplay.datasets.job import Job
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLE_KEYS, ROLES, STATE_ROLE_KEYS, RoleKeys, plain_name
from diskreplay.fields.tree import is_under

COUNTER_ROLES = ("episode", "step")
"""The two other roles that the user can name: the keys that number episodes and steps."""
OWN_ROLE_KEYS = {role: (role,) for role in ROLE_KEYS}
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction", "instruction")
TASKS = [group + key for group in ("", "obs/") for key in _INSTRUCTIONS]
"""The fields that have an episode's task."""
_INFOS = ("", "next_infos/", "next_info/", "infos/", "info/")
SUCCESSES = [group + key for group in _INFOS for key in ("success", "is_success")]


def with_roles(columns: Columns, job: Job, usual: RoleKeys = ROLE_KEYS) -> Columns:
    """Rename the keys that play a role, and put them first. Other keys keep their names."""
    tops = {key: plain_name(key) for key in map(top, columns)}
    keys = {role: _key_for(role, usual.get(role, ()), columns, tops, job) for role in ROLE_KEYS}
    if keys["terminated"] and keys["truncated"] and "done" not in (keys["done"], *job.roles):
        keys["done"] = None  # Those two say it all, and a `dones` beside them may mean success.
    fields: Columns = {}
    taken = set()
    for role, key in keys.items():
        for name, column in columns.items():
            if key is not None and is_under(name, key):
                fields[role + name[len(key) :]] = column
                taken.add(name)
    for name, column in columns.items():
        if name in taken or job.skips(name, column):
            continue
        if top(name) in ROLES:
            job.note(f"{top(name)!r} is stored as 'raw_{top(name)}', since it has no such role")
            name = f"raw_{name}"
        fields[name] = column
    return fields


def with_outcomes(columns: Columns, keys: Collection[str], job: Job, usual: RoleKeys) -> Columns:
    """`with_roles`, where `keys` tell which rows are steps and how episodes end.

    So those that can be read stay even if they are skipped. They are dropped later.
    """
    kept = {}
    for name, column in columns.items():
        with suppress(DatasetError):
            if not job.skips(name, column) or (top(name) in keys and len(column.load())):
                kept[name] = column
    return with_roles(kept, replace(job, skip=()), usual)


def flat_roles(columns: Columns, job: Job) -> Columns:
    """`with_roles` for a file of no known library, where `states` and `is_done` may have roles."""
    has_obs = any(plain_name(top(name)) in ROLE_KEYS["obs"] for name in columns)
    usual = ROLE_KEYS if has_obs else STATE_ROLE_KEYS
    stems = {name: re.sub(r"^is|[_?]", "", name) for name in map(plain_name, columns)}
    if stems.keys().isdisjoint(key for role in FLAGS for key in usual[role]):
        flags = {role: tuple(n for n in stems if stems[n] in usual[role]) for role in FLAGS}
        usual = {**usual, **flags}
    return with_roles(columns, job, usual)


def _key_for(
    role: str, usual: tuple[str, ...], columns: Columns, tops: dict[str, str], job: Job
) -> str | None:
    """The key that the user named for a role, or else the one that has a usual name."""
    if role in job.roles:
        key = job.roles[role]
        if key is not None and not any(is_under(name, key) for name in columns):
            raise unknown_key(key, tops)
        return key
    found = [
        key
        for key, plain in tops.items()
        if plain in usual and key not in job.roles.values() and key not in job.skip
    ]
    if len(found) > 1:
        raise DatasetError(
            f"each of {listed(found)} could be {role!r}; "
            f"choose with {option('roles', {role: found[0]})}"
        )
    return found[0] if found else None


def unknown_key(key: str, keys: Collection[str]) -> DatasetError:
    return DatasetError(f"{option('roles')} names {key!r}, but the keys are {listed(keys)}")


def with_own_names(columns: Columns, names: Mapping[str, Any], job: Job) -> Columns:
    """`with_roles` for a file of `export_dataset`, which gives each key's name in the store."""
    return renamed_with_roles(columns, lambda key: str(names.get(key, key)), job, OWN_ROLE_KEYS)


def renamed_with_roles(
    columns: Columns, name_of: Callable[[str], str], job: Job, usual: RoleKeys = ROLE_KEYS
) -> Columns:
    """Rename first, for a format with names of its own. The user's roles name the source's keys."""
    roles = {role: name_of(key) if isinstance(key, str) else key for role, key in job.roles.items()}
    columns = {key: column for key, column in columns.items() if not job.skips(key, column)}
    return with_roles(renamed(columns, name_of), replace(job, roles=roles), usual)


def renamed(columns: Columns, name_of: Callable[[str], str]) -> Columns:
    """The columns by other names, which must differ."""
    named: Columns = {}
    for key, column in columns.items():
        name = name_of(key)
        if name in named or "" in name.split("/") or name.count("/") > MAX_DEPTH:
            raise DatasetError(
                f"{key!r} cannot be stored as {name[:200]!r}, which is taken or is no field's "
                f"name; {skip_advice(key)}"
            )
        named[name] = column
    return named
