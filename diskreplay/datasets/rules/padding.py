"""Rows of arrays and tables that are no steps: spare room, autoresets and lone observations.

They are found by their values, which real steps may have too. In doubt the import is refused.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from itertools import chain, islice
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.checks import IncompleteError
from diskreplay.datasets.columns import NO_ROWS, TEXT, Column, Columns, first_under, top
from diskreplay.datasets.files.images import as_pixels
from diskreplay.datasets.job import Job
from diskreplay.datasets.roles import SUCCESSES
from diskreplay.datasets.rules.keys import add_implied_flags, add_masks, has_nan_row
from diskreplay.datasets.segments import END_FLAGS, OUTCOMES, Segment, count_steps, episode
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLES

_LEAST_RESETS, _MOST_RESETS, _MOST_STREAMS = 3, 20, 256
_SURE, _HINT, _LIKELY = 0.9, 0.75, 0.6
"""The mean sign of an autoreset that settles it, that of rewards alone, and that which refuses."""
_RECENT_STEPS = 4


def leaves_out(rows: str, job: Job, is_sure: bool = True) -> bool:
    """Whether to leave out the `rows` that look like no steps. If that is not sure, ask."""
    keep = option("padding", "keep")
    if job.padding is None and not is_sure:
        raise DatasetError(
            f"{rows} may be no steps; pass {option('padding', 'drop')} to leave them out, or {keep}"
        )
    if job.padding != "keep":
        job.note(f"left out {rows}, which seem to be no steps; to keep them, pass {keep}")
    return job.padding != "keep"


def is_used(values: Array) -> Array:
    """Whether each row has anything but 0 and NaN."""
    return np.asarray(((values != 0) & (values == values)).any(axis=tuple(range(1, values.ndim))))


def one_episode(name: str, columns: Columns, job: Job, labels: dict[str, Any]) -> Segment:
    """An episode that anyone's script may have saved, less the rows that are no steps."""
    columns = trimmed(columns, job, is_episode=True)
    add_implied_flags(columns, length := count_steps(columns), job)
    add_masks(columns, np.array([length - 1]), job, are_all=True)
    return _without_lone(episode(name, columns, job, labels), job)


def trimmed(columns: Columns, job: Job, is_episode: bool) -> Columns:
    """Less the rows at the end that hold only 0 or NaN."""
    length = count_steps(columns)
    # With a final observation, the row after a step's is the last that it fills.
    sized = {n: c for n, c in columns.items() if c.length - length in (0, 1)}
    sized = {n: as_pixels(c) for n, c in sized.items() if c.dtype != TEXT}
    roles = sorted((n for n in sized if top(n) in ROLES), key=lambda name: sized[name].row_bytes)
    last_rows = (sized[name].read(sized[name].length - 1, sized[name].length) for name in roles)
    with suppress(IncompleteError):  # It is met again when the rows are stored.
        if length > 1 and not any(map(is_used, last_rows)):
            steps = {name: c.rows(c.length - length, c.length) for name, c in sized.items()}
            count, is_sure = _filled(steps, length, is_episode)
            if count < length and leaves_out("the rows of zeros or NaN at the end", job, is_sure):
                return cut(columns, length, count)
    return columns


def _used_rows(column: Column) -> int:
    for stop in range(column.length, 0, -column.slab_rows):
        start = max(stop - column.slab_rows, 0)
        if len(used := np.flatnonzero(is_used(column.read(start, stop)))):
            return start + int(used[-1]) + 1
    return 0


def _filled(steps: Columns, length: int, is_episode: bool) -> tuple[int, bool]:
    """How many rows are steps, and whether it is sure that the blank ones after them are none."""
    used = {name: _used_rows(column) for name, column in steps.items()}
    flagged = [steps[flag].rows_where(is_used) for flag in FLAGS if flag in steps]
    ends = np.unique(np.concatenate([NO_ROWS, *flagged]))
    if not (blank := first_under({name: c for name, c in steps.items() if used[name]}, "obs")):
        return length, True
    # The final observation may follow an episode's flag, and keys with no role may count on.
    stop = max(used[name] - (top(name) == "obs") for name in steps if top(name) in ROLES)
    if is_episode and stop - 1 in ends:
        return stop, True
    if (count := max(used.values())) == length:
        return length, True
    start = max(count - min(column.slab_rows for column in steps.values()), 0)
    recent = {name: column.read(start, count) for name, column in steps.items()}
    obs, later = ([recent[n] for n in recent if top(n) == role] for role in ("obs", "next_obs"))
    goes_on = bool(later) and count - 1 not in ends
    is_sure = any(is_used(part[-1:]) for part in later) if goes_on else _stay_off_zero(obs)
    if is_sure or np.isnan(blank.read(count, count + 1)).all():
        return count, True
    if len(ends):  # No episode is likely to be the longest, and idle for all of it.
        return count if length - count > np.diff(ends, prepend=-1).max() else length, False
    was_blank = not np.any([is_used(values) for values in recent.values()], axis=0).all()
    return length if goes_on or was_blank or length - count < 2 else count, False


def _stay_off_zero(parts: list[Array]) -> bool:
    """Whether all that tell do. A cell of a grid or one number may be 0, and a speed may stop."""
    large = (p for p in parts if p[0].size > 1 and (p.dtype.kind == "f" or p.ndim > 2))
    return {_stays_off_zero(part) for part in large if is_used(part).any()} == {True}


def _stays_off_zero(obs: Array) -> bool:
    """Whether it never was 0 and is not closing in."""
    if len(obs) < 2 or not is_used(obs).all():
        return False
    last = obs[-_RECENT_STEPS:].reshape(-1, obs[0].size).astype(float)
    sizes, moves = abs(last).sum(axis=1), abs(np.diff(last, axis=0)).sum(axis=1)
    return bool(sizes[-1] >= sizes[-2] or sizes[-1] > 2 * moves.max())


def cut(columns: Columns, length: int, count: int) -> Columns:
    """The first `count` of `length` steps, with any final value that follows them."""
    sized = {n: c for n, c in columns.items() if count < length <= c.length <= length + 1}
    return columns | {name: c.rows(0, c.length - length + count) for name, c in sized.items()}


def only_steps(segments: Iterable[Segment], job: Job) -> Iterator[Segment]:
    """Less the rows that a vector env spent on each reset, or a logger on a lone observation."""
    segments = (segment for segment in segments if segment.length)
    first = list(islice(segments, _MOST_STREAMS))
    signs, rows = _autoresets(first), "the rows after each end (a vector env's autoresets)"
    are_likely = sum(signs) >= max(_LEAST_RESETS, _LIKELY * len(signs))
    has_autoresets = are_likely and leaves_out(rows, job, sum(signs) >= _SURE * len(signs))
    for segment in chain(first, segments):
        if has_autoresets:
            segment = segment.without(_after_ends(segment), segment.columns)
        yield _without_lone(segment, job)


def _autoresets(segments: list[Segment]) -> list[float]:
    """For some ends, whether the next row has the final observation, and only then comes a start.

    That is a leap beyond the steps on either side, or a return to the very first observation.
    Rewards that lapse only in that row show it too; surely so if `next_obs` led there.
    """
    ends = ((s, row) for s in segments for row in _after_ends(s) if row < s.length - 2)
    signs = []
    with suppress(DatasetError):
        for segment, row in islice(ends, _MOST_RESETS):
            obs, later, reward = (segment.whole(role) for role in ("obs", "next_obs", "reward"))
            if not (obs and reward) or reward.varies or reward.read(row, row + 1).any():
                return []
            if (around := obs.read(row - 1, row + 3)).dtype == TEXT:
                return []
            if later and not np.array_equal(later.read(row - 1, row), around[1:2]):
                return []
            around = np.concatenate([around, obs.read(0, 1)]).reshape(5, -1).astype(float)
            into, out_of, after, _ = abs(np.diff(around, axis=0)).sum(axis=1)
            is_start = (around[2] == around[4]).all() and out_of > 0
            lapses = is_used(reward.take(np.array([0, row - 1, row + 1]))).all()
            is_leap = is_start or out_of > 2 * max(into, after)
            signs.append(1.0 if is_leap or (lapses and later) else _HINT * lapses)
    return signs


def _without_lone(segment: Segment, job: Job) -> Segment:
    """If each episode starts or ends with a row that has no action, that gives an observation."""
    columns, lasts, reward = segment.columns, segment.lasts, segment.whole("reward")
    actions = [c for name, c in columns.items() if top(name) == "action"]
    actions = actions or ([reward] if reward else [])
    are_floats = all(c.dtype.kind == "f" and c.length == segment.length for c in actions)
    if not (actions and are_floats and segment.whole("obs")) or any(c.varies for c in actions):
        return segment
    with suppress(IncompleteError):
        # The rows at the first episode's two ends nearly always settle this.
        spans = (0, 1), (lasts[0], min(lasts[0] + 2, segment.length))
        if not any(np.isnan(actions[0].read(*span)).any() for span in spans):
            return segment
        lone = reduce(np.intersect1d, (c.rows_where(lambda v: ~is_used(v == v)) for c in actions))
        if 2 * len(lone) > segment.length or (reward and reward.varies):
            return segment
        lone = np.setdiff1d(lone, reward.rows_where(is_used)) if reward else lone
        # In one episode alone, an action may be missing by mishap.
        is_shown = len(lasts) > 1 or (has_nan_row([reward]) if reward else job.skip)
        if is_shown and np.isin(firsts := np.append(0, lasts[:-1] + 1), lone).all():
            return _observed(segment, firsts, True, job)
        # The data may stop before the last episode's final observation, unless a flag ends that.
        is_open = not any(lasts[-1] in segment.marks[flag] for flag in END_FLAGS)
        for finals in (lasts, _after_ends(segment), lasts[:-1]) if is_open else (lasts,):
            if len(finals) and np.isin(finals, lone).all() and not np.isin(finals - 1, lone).all():
                return _observed(segment, finals, False, job)
    return segment


def _observed(segment: Segment, lone: Array, is_late: bool, job: Job) -> Segment:
    """Each `lone` row has an episode's final observation or, if its steps are late, its first."""
    columns, has_next = segment.columns, first_under(segment.columns, "next_obs")
    # An episode with no final observation must give up its last step to have one.
    ends = NO_ROWS if is_late or has_next else np.setdiff1d(segment.lasts, [*lone, *lone - 1])
    rows = f"the {'first' if is_late else 'last'} rows of episodes, with only an observation"
    if not leaves_out(rows + " (and the data's last step)" * len(ends[:1]), job, not len(ends)):
        return segment
    if has_next:
        return segment.without(lone, columns)
    # A vector with no role is a state, as in Dreamer's files, unless a lone row lacks it.
    others = {n: c.rows(lone[0], c.length) for n, c in columns.items() if top(n) not in ROLES}
    steps = [*OUTCOMES, *(n for n, c in others.items() if not c.shape[1:] or has_nan_row([c]))]
    if is_late:
        return segment.without(segment.lasts, (), steps)
    beside_flags = () if np.isin(lone - 1, segment.lasts).any() else SUCCESSES
    return segment.without(np.union1d(lone, ends), steps, beside_flags)


def _after_ends(segment: Segment) -> Array:
    ends = np.intersect1d(np.union1d(*map(segment.marks.__getitem__, END_FLAGS)), segment.lasts)
    return np.asarray(ends[ends < segment.length - 1] + 1)
