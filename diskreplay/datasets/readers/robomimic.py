"""robomimic, LIBERO and robosuite: one `data/demo_<n>` group for each demonstration."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.datasets.columns import Column, Columns, top
from diskreplay.datasets.files.hdf5 import Hdf5File
from diskreplay.datasets.files.metadata import parse_json
from diskreplay.datasets.files.opening import File
from diskreplay.datasets.roles import with_own_names, with_roles
from diskreplay.datasets.segments import Job, Segment, count_steps, episode, number_label
from diskreplay.fields.roles import FLAGS, ROLE_KEYS
from diskreplay.sampling.episodes import COLUMNS

# `dones` marks success, often for many steps on end, so it stays an ordinary field.
_ROLE_KEYS = {**ROLE_KEYS, "next_obs": ("next_obs",), "done": ()}


def matches(file: File) -> bool:
    """Whether there are `data/demo_<n>` groups."""
    return isinstance(file, Hdf5File) and bool(file.numbered("data", "demo"))


def read(file: Hdf5File, job: Job) -> Iterator[Segment]:
    """One segment for each demonstration."""
    own = job.describe(file.attrs() | file.attrs("data"))
    task = _libero_task(file.attrs("data"))
    names = file.numbered("data", "demo")
    job.note_unread(file.members("data"), names)
    job.note_unread(file.names, ["data", "mask"])
    masks = _masks(file, job) if file.members("mask") else {}
    members = {
        f"mask_{mask}" if mask in COLUMNS else mask: set(demos)
        for mask, demos in masks.items()
        if f"mask/{mask}" not in own.get("made", ())
    }
    for name in names:
        labels = number_label(name) | task
        labels |= {m: name in demos for m, demos in members.items()}
        with job.attempt(name):
            yield _demonstration(file, name, labels, own, job)


def _demonstration(
    file: Hdf5File, name: str, labels: dict[str, Any], own: dict[str, Any], job: Job
) -> Segment:
    is_libero = job.format == "libero" or ("task" in labels and job.format is None)
    columns = file.columns(f"data/{name}", without=tuple(own.get("made", ())))
    if "fields" in own:
        columns = with_own_names(columns, own["fields"], job)
    else:
        columns = with_roles(columns, job, _ROLE_KEYS)
    length = count_steps(columns)
    labels |= file.attrs(f"data/{name}")
    if labels.pop("num_samples", length) != length:
        job.note("'num_samples' disagrees with a demonstration's arrays; every row was kept")
    _align_next_obs(columns, length, job)
    if length and is_libero:
        columns = _align_libero(columns, length, job)
    dones = _last_dones(columns, count_steps(columns), job)
    segment = episode(name, columns, job, labels, dones[-1] if dones else None)
    if dones[-1:] == [True]:
        job.doubt_terminations("dones")
    # A time limit sets `dones` on one step, and success from then on. LIBERO's all succeed.
    return replace(segment, succeeds=is_libero or dones == [True, True])


def _libero_task(attrs: dict[str, Any]) -> dict[str, Any]:
    if "problem_info" not in attrs:
        return {}
    task = parse_json(attrs["problem_info"], "problem_info").get("language_instruction")
    return {"task": "".join(map(str, task)).strip('"') if isinstance(task, str | list) else None}


def _align_libero(columns: Columns, length: int, job: Job) -> Columns:
    """LIBERO records what is seen after each action, so nothing was seen before the first."""
    roles = set(map(top, columns))
    if "next_obs" in roles or "obs" not in roles:
        return columns
    job.note(
        "LIBERO records obs after the step's action, so each action is paired with the obs of the "
        f"row before, and the first is left out; {option('format', 'robomimic')} keeps the rows"
    )
    return {
        name: column if top(name) in ("obs", "robot_states") else column.rows(1, column.length)
        for name, column in columns.items()
    }


def _masks(file: Hdf5File, job: Job) -> dict[str, list[str]]:
    columns = {} if job.skips("mask") else file.columns("mask")
    masks = {m: c for m, c in columns.items() if len(c.shape) == 1 and not job.skips(f"mask/{m}")}
    job.note_unread([f"mask/{mask}" for mask in columns.keys() - masks.keys()], [])
    return {mask: column.load().tolist() for mask, column in masks.items()}


def _last_dones(columns: Columns, length: int, job: Job) -> list[bool]:
    """`dones` at the last two steps, if that is what says how a demonstration ends."""
    if "dones" not in columns or not length or not columns.keys().isdisjoint(FLAGS):
        return []
    if "terminated" in job.roles:
        return [False]
    columns["dones"] = columns["dones"].squeezed()
    return list(map(bool, columns["dones"].as_flag(length).read(0, length)[-2:]))


def _align_next_obs(columns: Columns, length: int, job: Job) -> None:
    """Some recorders save the whole trajectory, first observation included, as `next_obs`."""
    for name, column in columns.items():
        obs = columns.get(name.removeprefix("next_"))
        is_longer = top(name) == "next_obs" and column.length == length + 1
        if is_longer and obs is not None and obs.length == length and _starts_with(column, obs):
            job.note("where 'next_obs' repeats 'obs' and has a row more, its first row was cut")
            columns[name] = column.rows(1, length + 1)


def _starts_with(column: Column, start: Column) -> bool:
    return all(
        np.array_equal(values, column.read(first, first + len(values)))
        for first, values in start.slabs()
    )
