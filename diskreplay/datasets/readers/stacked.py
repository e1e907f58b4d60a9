"""Arrays with several envs' rows: on an axis beside the one for time, or flat and in turn.

The axes are `[episode, time, ...]` or, in a vector environment's rollouts, `[time, env, ...]`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets import segments
from diskreplay.datasets.columns import NO_ROWS, Column, Columns, first_under, top
from diskreplay.datasets.job import Job
from diskreplay.datasets.rules import keys, padding, resets
from diskreplay.datasets.segments import Segment, count_steps, episodes, flagged_rows, has_flags
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLES

FORMATS = ("episode-major", "time-major")
# Not `masks`, which is also a name for "not terminated", and would lose each last step.
_MASKS = ("mask", "valid", "valids", "filled")
_MANY_AGENTS = 16


def episode_axis(columns: Columns, job: Job) -> int | None:
    """The axis of episodes or environments; None if the arrays have none.

    The evidence, strongest first: the user's `format`, an axis on which `obs` has one more value,
    the axis along which `next_obs` is the following `obs`, and marks of padding.
    """
    obs, action = first_under(columns, "obs"), first_under(columns, "action")
    scalars = [columns[role].squeezed() for role in (*FLAGS, "reward") if role in columns]
    grid = scalars[0] if scalars else action  # Its first two axes may be episodes and time.
    if job.format in FORMATS:
        if grid is None or len(grid.shape) < 2 or grid.varies:
            raise DatasetError(f"{job.format} arrays need actions or rewards with two fixed axes")
        return FORMATS.index(job.format)
    if job.format or obs is None or grid is None or len(grid.shape) < 2 or grid.varies:
        return None
    sizes, is_flagged = grid.shape[:2], has_flags(columns)
    if not scalars and len(grid.shape) == 2:
        # The actions may be `[episode, time]`, or `[step, size]` beside stacks of size + 1 frames.
        is_plausible = len(obs.shape) == 3 or (len(obs.shape) > 3 and grid.dtype.kind in "iu")
        fits = is_plausible and obs.shape[:2] == (sizes[0], sizes[1] + 1)
        return _assumed(sizes, job) if fits and not job.in_folder else None
    if any(column.shape[:2] != sizes for column in (*scalars, action or grid)):
        return None
    if obs.shape[:2] == (sizes[0], sizes[1] + 1):
        return 0
    if obs.shape[:2] != sizes:
        return 1 if is_flagged and obs.shape[:2] == (sizes[0] + 1, sizes[1]) else None
    if (later := first_under(columns, "next_obs")) is not None and later.shape == obs.shape:
        one, two = obs.read(0, min(2, obs.length)), later.read(0, 1)
        along_time = np.array_equal(one[0, 1:2], two[0, :1])
        if along_time != np.array_equal(one[1:, 0], two[:, 0]):
            return 0 if along_time else 1 if is_flagged else None
    if (key := keys.start_key(columns)) and columns[key].squeezed().shape == sizes:
        return 0 if columns[key].load()[:, 0].all() else 1
    if _lengths(dict(columns), sizes, job) is not None:
        return 0
    if not is_flagged:
        # The second axis may be agents, if anything else says where episodes end.
        is_told = job.in_folder or job.max_episode_steps or "terminated" in job.roles
        has_ids = any(n.startswith("episode") and c.shape == sizes[:1] for n, c in columns.items())
        if later or has_ids or (is_told and sizes[1] < _MANY_AGENTS):
            return None
        # Whichever axis would be taken for time, the other may be smoother.
        if _changes_less(obs, int(bool(is_told))):
            raise DatasetError(f"the axis of time in {obs.name!r} is in doubt; {_choice()}")
        return None if is_told else _assumed(sizes, job)
    ended = np.logical_or.reduce([columns[f].load() != 0 for f in FLAGS if f in columns])
    if ended[:, -1].all() and not ended[-1].all() and not (ended[:, :-1] > ended[:, 1:]).any():
        return 0
    raise DatasetError(f"the flag {grid.name!r} has shape {grid.shape}; {_choice()}")


def _changes_less(obs: Column, axis: int) -> bool:
    """Whether observations change far less along this axis than the other, as they do in time."""
    values = obs.read(0, min(obs.length, obs.slab_rows, 100)).astype(np.float32)
    if min(values.shape[:2]) < 2:
        return False
    along, across = (abs(np.diff(values, axis=each)).mean() for each in (axis, 1 - axis))
    return bool(0 < 2 * along < across)


def _assumed(sizes: tuple[int, ...], job: Job) -> int:
    job.note(f"the arrays were read as {sizes[0]} episodes of {sizes[1]} steps; else {_choice()}")
    return 0


def _choice() -> str:
    return (
        f"pass {option('format', 'episode-major')} for [episode, time, ...], "
        f"{option('format', 'time-major')} for [time, env, ...], or {option('format', 'd4rl')} if "
        "the first axis is all the steps"
    )


def _lengths(columns: Columns, sizes: tuple[int, ...], job: Job) -> Array | None:
    """Take out what says how many of each episode's steps are real, and not padding."""
    key = keys.bounds_key(columns, -1, job, padded=True)
    if key is not None and columns[key].length == sizes[0]:
        lengths = columns[key].load().ravel()
        if ((lengths >= 0) & (lengths <= sizes[1]) & (lengths % 1 == 0)).all():
            if "len" not in key.lower() and (lengths < sizes[1]).any():
                job.note(
                    f"{key!r} was read as each episode's length, and later steps as padding; "
                    f"if it is not, pass {option('roles', {'episode': None})}"
                )
            del columns[key]
            return lengths.astype(np.int64)
    for key in _MASKS:
        if key in columns and columns[key].shape in (sizes, (*sizes, 1)):
            real = columns[key].load().reshape(sizes) != 0
            if real[:, 0].all() and (real[:, :-1] >= real[:, 1:]).all():
                del columns[key]
                return np.asarray(real.sum(axis=1))
    return None


def read(source: str, columns: Columns, axis: int, job: Job) -> Iterator[Segment]:
    """One segment for each episode or environment. `columns` have their roles' names."""
    grid = next(c for role in (*FLAGS, "reward", "action") if (c := first_under(columns, role)))
    count, room = grid.shape[axis], grid.shape[1 - axis]
    lengths = None if axis else _lengths(columns, (count, room), job)
    per_episode = {
        name: columns.pop(name).load()
        for name, column in list(columns.items())
        if column.squeezed().shape == (count,) and top(name) not in ROLES and count != room * axis
    }
    for number in range(count):
        rows = {name: _one(column, axis, count, number) for name, column in columns.items()}
        if lengths is None:
            rows = padding.trimmed(rows, job, is_episode=not axis)
        else:
            rows = padding.cut(rows, room, int(lengths[number]))
        labels = {name: values[number] for name, values in per_episode.items()}
        yield _steps(f"episode {number} of {source}", rows, bool(axis), job, labels)


def _steps(name: str, columns: Columns, is_env: bool, job: Job, labels: dict[str, Any]) -> Segment:
    """An env's steps stop anywhere. An episode's are whole, unless flags show several."""
    keys.add_implied_flags(columns, length := count_steps(columns), job)
    flags, has_next = flagged_rows(columns, length), first_under(columns, "next_obs")
    ends = flags[flags < length - 1]
    stays_on = len(ends) and len(flags) == length - ends[0] and not is_env
    if stays_on and padding.leaves_out("the rows on which an episode's flag stays on", job):
        columns = padding.cut(columns, length, length := int(ends[0]) + 1)
        ends = NO_ROWS
    columns = segments.with_next_states(columns, last := np.array([length - 1]))
    if len(ends) and first_under(columns, "next_obs") and not has_next:
        job.note("no next_obs is stored: at an episode's end it would be the next one's first")
        columns = {key: column for key, column in columns.items() if top(key) != "next_obs"}
    cuts, over = NO_ROWS, NO_ROWS if is_env or len(ends) else last
    if is_env and (key := keys.start_key(columns)) and columns[key].length == length:
        over = np.setdiff1d(columns.pop(key).true_rows(length), [0]) - 1
    may_reset = is_env or len(ends) or has_next
    if may_reset and not (resets.knows_limits(columns) or job.max_episode_steps):
        cuts = job.once(name, resets.find, columns, length, job)
    lasts = np.concatenate([ends, over, cuts, last])
    keys.add_masks(columns, lasts, job, are_all=not is_env)
    segment = episodes(name, columns, lasts, job, labels, over)
    segment.marks["cut"] = cuts
    return segment


def _one(column: Column, axis: int, count: int, number: int) -> Column:
    """One episode's part of a column."""
    if column.problem or len(column.shape) < 2 or column.shape[axis] != count:
        return column.misfit(f"there are {count} episodes")

    def read(start: int, stop: int) -> Array:
        if axis:
            slabs = column.rows(start, stop).slabs()
            return np.concatenate([values[:, number].copy() for _, values in slabs])
        return np.asarray(column.read(number, number + 1)[0, start:stop])

    return replace(column, shape=(column.shape[1 - axis], *column.shape[2:]), read=read, block=1)


def stream_of(columns: Columns, length: int, count: int, stream: int) -> Columns:
    """One stream's rows. A column may have one round more, of final states."""
    if length % count:
        raise DatasetError(f"{length} rows are not those of {count} streams in turn")
    return {
        name: column.picked(column.length // count, lambda rounds: rounds * count + stream)
        if column.length in (length, length + count)
        else column.misfit(f"there are {length} steps")
        for name, column in columns.items()
    }
