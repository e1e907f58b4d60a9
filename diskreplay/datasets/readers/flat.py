"""D4RL and every other file whose arrays hold all the steps, one after another."""

from collections.abc import Iterator, Mapping

import numpy as np

from diskreplay.datasets.columns import TEXT, Columns, Series, spans, top, true_at
from diskreplay.datasets.files import File
from diskreplay.datasets.segments import (
    NAMES,
    Job,
    Segment,
    count_steps,
    cut,
    listed,
    paired,
    pop_flags,
    with_roles,
)
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

# Beside `observations`, `states` is the simulator's state; alone, it is the observation.
_STATE_NAMES: Mapping[str, tuple[str, ...]] = {
    **NAMES,
    "obs": ("states", "state"),
    "next_obs": (*NAMES["next_obs"], "next_states", "next_state", "states_next", "new_state"),
}
_NO_TERMINATIONS = "no key marks terminations; if one does, name it with roles={'terminated': ...}"


def matches(file: File) -> bool:
    """Any file may be flat; `read` says what is missing if it is not."""
    return True


def read(file: File, job: Job) -> Iterator[Segment]:
    """The file's steps."""
    columns = file.columns(without=("virtual",))
    if "virtual" in file.names:
        job.note("skipped 'virtual', which holds views of the other arrays")
    _keep_metadata(columns, job)
    has_obs = any(top(name).lower() in NAMES["obs"] for name in columns)
    columns = with_roles(columns, job, NAMES if has_obs else _STATE_NAMES)
    has_obs = has_obs or "obs" in job.roles or "obs" in map(top, columns)
    if not has_obs and not {"terminated", "truncated"} <= columns.keys():
        raise DatasetError(
            f"no known format has the keys {listed(file.names)}; for a flat file, name its keys "
            "with roles={'obs': ..., 'action': ..., 'reward': ..., 'terminated': ...}"
        )
    length = count_steps(columns)
    _flags_from_continuation(columns, length)
    _end_episodes(columns, length, job)
    yield from _with_final_obs(file.path.name, columns, length)


def _keep_metadata(columns: Columns, job: Job) -> None:
    """Move scalars to `attrs`. `metadata/*` goes by name: a weight can have N rows by chance."""
    for name, column in list(columns.items()):
        if not column.shape and not column.problem and top(name).lower() not in NAMES["obs"]:
            if column.dtype == TEXT or column.dtype.kind in "biuf":
                job.metadata[name] = columns.pop(name).load().tolist()[0]
        elif top(name) == "metadata":
            job.note("skipped the arrays under 'metadata', which are not per step")
            del columns[name]


def _flags_from_continuation(columns: Columns, length: int) -> None:
    """TD3's `not_done` and JAXRL's `masks` are 0 where the episode ends."""
    for key in ("not_done", "not_dones"):
        if key in columns and columns.keys().isdisjoint(("done", "terminated")):
            columns["done"] = ~columns.pop(key).as_flag(length)
    is_jaxrl = "done" in columns and columns["done"].name == "dones_float"
    if is_jaxrl and "masks" in columns and "terminated" not in columns:
        columns["terminated"] = ~columns.pop("masks").as_flag(length)


def _end_episodes(columns: Columns, length: int, job: Job) -> None:
    """Give `columns` a `terminated` and a `truncated` flag, from whatever marks the ends."""
    knows_limits = "truncated" in columns or {"terminated", "done"} <= columns.keys()
    if (
        knows_limits
        and columns.keys().isdisjoint(("terminated", "done"))
        and "truncated" not in job.roles
    ):
        job.note(_NO_TERMINATIONS)
    flags = pop_flags(columns, length, job)
    ends = _pop_marked_ends(columns, length)
    if ends is None and flags is None and _is_one_episode(columns, length, job):
        ends = np.array([length - 1])
    terminated, truncated = flags or (true_at([], length), true_at([], length))
    if ends is not None:
        truncated = truncated | (true_at(ends, length) & ~terminated)
        if flags is None:
            job.note("the source does not say why episodes end, so each is marked truncated")
    elif not knows_limits and job.max_episode_steps is None:
        _without_time_limits(columns, terminated if flags else None, job)
        if len(resets := _resets_across_dtypes(columns, length)):
            truncated = true_at(resets, length) & ~terminated
    columns.update(terminated=terminated, truncated=truncated)


def _is_one_episode(columns: Columns, length: int, job: Job) -> bool:
    return job.in_folder or _count_obs(columns) == length + 1


def _count_obs(columns: Columns) -> int:
    return next((c.length for name, c in columns.items() if top(name) == "obs"), 0)


def _pop_marked_ends(columns: Columns, length: int) -> Array | None:
    """The last rows of episodes, from Stable Baselines' or NeoRL's marks of their starts."""
    key = next((key for key in ("episode_starts", "episode_start") if key in columns), None)
    index = columns.get("index")
    if key is not None:
        starts = columns.pop(key).as_flag(length).true_rows()
    elif index is not None and index.dtype.kind in "iuf" and 0 < index.length < length:
        starts = np.unique(columns.pop("index").load())
        if not (starts[0] >= 0 and starts[-1] < length and (starts % 1 == 0).all()):
            raise DatasetError(f"'index' should hold first rows of episodes, below {length}")
    else:
        return None
    return np.append(starts[starts > 0].astype(np.int64) - 1, length - 1)


def _without_time_limits(columns: Columns, terminated: Series | None, job: Job) -> None:
    """Say what stands in for the time limits that the file does not mark."""
    if any(top(name) == "next_obs" for name in columns):
        job.detect_resets = True
        job.note(
            "no key marks time limits, so an episode also ends wherever an observation "
            "differs from the next observation of the step before"
        )
    elif terminated is not None or "terminated" in job.roles:
        job.note("no key marks time limits; if the environment has one, pass max_episode_steps=")
    else:
        raise DatasetError(
            f"none of the keys {listed([c.name for c in columns.values()])} is known to mark "
            "where episodes end; name it with roles={'terminated': ...} or pass "
            "max_episode_steps=, or roles={'terminated': None} if the file is one episode"
        )
    if terminated is None:
        job.note(_NO_TERMINATIONS)
        return
    lengths = np.diff(terminated.true_rows(), prepend=-1)
    if len(lengths) > 1 and (lengths == lengths[0]).all():
        job.note(
            f"{terminated.name!r} is true every {lengths[0]} steps, like a time limit; "
            f"if it is one, pass roles={{'truncated': {terminated.name!r}}}"
        )


def _resets_across_dtypes(columns: Columns, length: int) -> Array:
    """The rows before a reset, where `obs` and `next_obs` differ in dtype and a store sees none."""
    found = [np.empty(0, np.int64)]
    for name, obs in columns.items():
        later = columns.get(f"next_{name}") if top(name) == "obs" else None
        if later is None or obs.dtype == later.dtype or TEXT in (obs.dtype, later.dtype):
            continue
        if obs.shape != later.shape or obs.length != length:
            continue
        # One may be the other rounded, so floats are compared in the narrower type.
        floats = [column.dtype for column in (obs, later) if column.dtype.kind == "f"]
        dtype = min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype(np.int64))
        for start, values in obs.rows(1, length).slabs():
            one, two = values.astype(dtype), later.read(start, start + len(values)).astype(dtype)
            unlike = (one != two) & ~(np.isnan(one) & np.isnan(two))
            found.append(start + np.flatnonzero(unlike.reshape(len(values), -1).any(axis=1)))
    return np.unique(np.concatenate(found))


def _with_final_obs(name: str, columns: Columns, length: int) -> Iterator[Segment]:
    """One segment, or one per episode if the observations include each episode's final one."""
    extra = _count_obs(columns) - length
    episodes = []
    if extra > 0:
        episodes = spans((columns["terminated"] | columns["truncated"]).true_rows(), length)
    if not episodes or len(episodes) != extra:
        yield Segment(name, length, columns)
        return
    for segment in cut(columns, episodes):
        steps = segment["terminated"].length
        yield Segment(name, steps, paired(segment, steps))
