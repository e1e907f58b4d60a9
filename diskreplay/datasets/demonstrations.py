"""Steps that the readers of robot data share. Their sources mark episodes, but seldom flags."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.datasets.columns import MAX_DEPTH, Columns, true_at
from diskreplay.datasets.segments import ROLE_KEYS, Job, Segment, count_steps, pop_flags, with_roles
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array


def demonstration(name: str, columns: Columns, job: Job, labels: Mapping[str, Any]) -> Segment:
    """One episode."""
    return demonstrations(name, columns, np.array([count_steps(columns)]), job, labels)


def demonstrations(
    name: str, columns: Columns, stops: Array, job: Job, labels: Mapping[str, Any]
) -> Segment:
    """Episodes that stop before these rows. One that no flag terminates there is truncated."""
    length, lasts = int(stops[-1]), np.unique(stops[stops > 0]) - 1
    if len(lasts) < len(stops):
        job.note("skipped episodes that have no steps")
    if not length:
        return Segment(name, 0, {})
    columns = dict(columns)
    flags = pop_flags(columns, length, job)
    if flags is None:
        job.note("the source does not say why episodes end, so each is marked truncated")
    terminated, truncated = (flag.true_rows() for flag in flags or [true_at([], length)] * 2)
    is_terminated = np.isin(lasts, terminated)
    columns["terminated"] = true_at(lasts[is_terminated], length)
    columns["truncated"] = true_at(lasts[~is_terminated | np.isin(lasts, truncated)], length)
    columns.setdefault("raw_terminated", true_at(terminated, length))
    columns.setdefault("raw_truncated", true_at(truncated, length))
    early = not np.isin(np.append(terminated, truncated), lasts).all()
    return Segment(name, length, columns, early_flags=early, labels=labels)


def renamed_with_roles(
    columns: Columns,
    name_of: Callable[[str], str],
    job: Job,
    usual: Mapping[str, tuple[str, ...]] = ROLE_KEYS,
) -> Columns:
    """Rename first, for a format with names of its own. The user's roles name the source's keys."""
    roles = {role: name_of(key) if isinstance(key, str) else key for role, key in job.roles.items()}
    return with_roles(renamed(columns, name_of), replace(job, roles=roles), usual)


def renamed(columns: Columns, name_of: Callable[[str], str]) -> Columns:
    """The columns by other names, which must differ."""
    named: Columns = {}
    for key, column in columns.items():
        name = name_of(key)
        if name in named or "" in name.split("/") or name.count("/") > MAX_DEPTH:
            raise DatasetError(
                f"{key!r} cannot be stored as {name[:200]!r}, which is taken or is no field's "
                f"name; leave it out with skip=[{key!r}]"
            )
        named[name] = column
    return named
