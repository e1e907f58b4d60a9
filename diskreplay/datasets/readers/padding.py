"""Rows of arrays and tables that are no steps: spare room, autoresets and lone observations.

They are found by their values, which real steps may have too. In doubt the import is refused.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.checks import IncompleteError
from diskreplay.datasets.columns import NO_ROWS, TEXT, Column, Columns, first_under, rows_of, top
from diskreplay.datasets.job import Job
from diskreplay.datasets.roles import SUCCESSES
from diskreplay.datasets.segments import END_FLAGS, Segment
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS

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


def filled(columns: Columns, length: int, job: Job, is_episode: bool = False) -> int:
    """The number of steps before the rows at the end that hold only 0 or NaN."""
    # With a final observation, the row after a step's is the last that it fills.
    sized = {n: c for n, c in columns.items() if c.length - length in (0, 1) and c.dtype != TEXT}
    small_first = sorted(sized.values(), key=lambda column: column.row_bytes)
    with suppress(IncompleteError):  # It is met again when the rows are stored.
        if length < 2 or any(is_used(c.read(c.length - 1, c.length)) for c in small_first):
            return length
        steps = {name: c.rows(c.length - length, c.length) for name, c in sized.items()}
        if not (obs := first_under(steps, "obs")) or not _used_rows(obs):
            return length
        count = max(map(_used_rows, steps.values()))
        are_spare = _are_spare(rows_of(steps, 0, count), obs.rows(count, length), is_episode)
        rows = "the rows of zeros or NaN at the end"
        if are_spare is not False and leaves_out(rows, job, bool(are_spare)):
            return count
    return length


def _used_rows(column: Column) -> int:
    for stop in range(column.length, 0, -column.slab_rows):
        start = max(stop - column.slab_rows, 0)
        if len(used := np.flatnonzero(is_used(column.read(start, stop)))):
            return start + int(used[-1]) + 1
    return 0


def _are_spare(steps: Columns, blank: Column, is_episode: bool) -> bool | None:
    """Whether `blank` observations after some steps are no steps too; None if either may be."""
    count = next(iter(steps.values())).length
    start = max(count - min(column.slab_rows for column in steps.values()), 0)
    recent = {name: column.read(start, count) for name, column in steps.items()}
    obs, later = ([recent[n] for n in recent if top(n) == role] for role in ("obs", "next_obs"))
    flagged = [steps[flag].rows_where(is_used) for flag in FLAGS if flag in steps]
    ends = np.unique(np.concatenate([NO_ROWS, *flagged]))
    has_ended = count - 1 in ends
    goes_on = bool(later) and not has_ended
    if np.isnan(blank.read(0, 1)).all() or (has_ended and is_episode):
        return True
    if is_used(later[0][-1:]) if goes_on else _stays_off_zero(obs[0]):
        return True
    if len(ends):  # No episode is likely to be the longest, and idle for all of it.
        return None if blank.length > np.diff(ends, prepend=-1).max() else False
    was_blank = not np.any([is_used(values) for values in recent.values()], axis=0).all()
    return False if goes_on or was_blank or blank.length < 2 else None


def _stays_off_zero(obs: Array) -> bool:
    """Whether it never was 0 and is not closing in. A cell of a grid, or one number, may be 0."""
    is_small = obs[0].size == 1 or (obs.dtype.kind != "f" and obs.ndim < 3)
    if is_small or len(obs) < 2 or not is_used(obs).all():
        return False
    last = obs[-_RECENT_STEPS:].reshape(-1, obs[0].size).astype(float)
    sizes, moves = abs(last).sum(axis=1), abs(np.diff(last, axis=0)).sum(axis=1)
    return bool(sizes[-1] >= sizes[-2] or sizes[-1] > 2 * moves.max())


def cut(columns: Columns, length: int, count: int) -> Columns:
    """The first `count` of `length` steps, with any final value that follows them."""
    sized = {n: c for n, c in columns.items() if count < length <= c.length <= length + 1}
    return columns | {name: c.rows(0, c.length - length + count) for name, c in sized.items()}


def follows_end(columns: Columns, flags: Array, length: int, job: Job) -> bool:
    """Whether the first flag stays on, or the steps after it hold only zeros."""
    rest = rows_of(columns, flags[0] + 1, length)
    outcomes = [c for name, c in rest.items() if top(name) in ("obs", "action", "reward")]
    later = [c.rows(1, c.length) if c is first_under(rest, "obs") else c for c in outcomes]
    is_padding = len(flags) == length - flags[0] or not any(map(_used_rows, later))
    return is_padding and leaves_out("the rows of padding after an episode's end", job)


def only_steps(segments: Iterable[Segment], job: Job) -> Iterator[Segment]:
    """Less the rows that a vector env spent on each reset, or a logger on a lone observation."""
    segments = (segment for segment in segments if segment.length)
    first = list(islice(segments, _MOST_STREAMS))
    signs, rows = _autoresets(first), "the rows after each end (a vector env's autoresets)"
    are_likely = sum(signs) >= max(_LEAST_RESETS, _LIKELY * len(signs))
    has_autoresets = are_likely and leaves_out(rows, job, sum(signs) >= _SURE * len(signs))
    for segment in chain(first, segments):
        yield _without(segment, _after_ends(segment)) if has_autoresets else paired(segment, job)


def _autoresets(segments: list[Segment]) -> list[float]:
    """For some ends, whether the next row has the final observation, and only then comes a start.

    That is a leap beyond the steps on either side, or a return to the very first observation.
    Rewards that lapse only in that row show it too; surely so if `next_obs` led there.
    """
    ends = ((s, row) for s in segments for row in _after_ends(s) if row < s.length - 2)
    signs = []
    with suppress(DatasetError):
        for segment, row in islice(ends, _MOST_RESETS):
            obs, later, reward = (_whole(segment, role) for role in ("obs", "next_obs", "reward"))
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


def paired(segment: Segment, job: Job) -> Segment:
    """If each episode starts or ends with a row that has no action, that gives an observation."""
    actions = [column for name, column in segment.columns.items() if top(name) == "action"]
    reward, lasts = _whole(segment, "reward"), segment.lasts
    are_floats = all(c.dtype.kind == "f" and c.length == segment.length for c in actions)
    if not (actions and are_floats and _whole(segment, "obs")) or any(c.varies for c in actions):
        return segment

    def are_lone(rows: Array, beside: int) -> bool:
        if not (0 < 2 * len(rows) <= segment.length and all(_are_nan(c, rows) for c in actions)):
            return False
        others = np.clip(rows + beside, 0, segment.length - 1)
        is_rewarded = reward and (reward.varies or is_used(reward.take(rows)).any())
        return not is_rewarded and not all(_are_nan(column, others) for column in actions)

    with suppress(IncompleteError):
        # The rows at the first episode's two ends nearly always settle this.
        spans = (0, 1), (lasts[0], min(lasts[0] + 2, segment.length))
        if not any(np.isnan(actions[0].read(*span)).any() for span in spans):
            return segment
        firsts = np.append(0, lasts[:-1] + 1)
        # In one episode alone, an action may be missing by mishap.
        if are_lone(firsts, 1) and (len(lasts) > 1 or (reward and _are_nan(reward, firsts))):
            return _observed(segment, firsts, True, job)
        # The data may stop before the last episode's final observation, unless a flag ends that.
        is_open = not any(lasts[-1] in segment.marks[flag] for flag in END_FLAGS)
        for finals in (lasts, _after_ends(segment), lasts[:-1]) if is_open else (lasts,):
            if are_lone(finals, -1):
                return _observed(segment, finals, False, job)
    return segment


def _whole(segment: Segment, role: str) -> Column | None:
    column = first_under(segment.columns, role)
    return column if column and column.length == segment.length else None


def _after_ends(segment: Segment) -> Array:
    ends = np.intersect1d(np.union1d(*map(segment.marks.__getitem__, END_FLAGS)), segment.lasts)
    return np.asarray(ends[ends < segment.length - 1] + 1)


def _are_nan(column: Column, rows: Array) -> bool:
    return column.dtype.kind == "f" and bool(np.isnan(column.take(rows)).all())


def _observed(segment: Segment, lone: Array, is_late: bool, job: Job) -> Segment:
    """Each `lone` row has an episode's final observation or, if its steps are late, its first."""
    columns, has_next = segment.columns, first_under(segment.columns, "next_obs")
    # An episode with no final observation must give up its last step to have one.
    ends = NO_ROWS if is_late or has_next else np.setdiff1d(segment.lasts, [*lone, *lone - 1])
    rows = f"the {'first' if is_late else 'last'} rows of episodes, with only an observation"
    if not leaves_out(rows + " (and the data's last step)" * len(ends[:1]), job, not len(ends)):
        return segment
    kept = _without(segment, gone := np.union1d(lone, ends))
    for name, column in () if has_next else columns.items():
        if top(name) == "obs":
            kept.columns[name] = _skipping(column, gone, segment, -is_late)
            kept.columns[f"next_{name}"] = _skipping(column, gone, segment, 1 - is_late)
        elif name in SUCCESSES and not is_late and not np.isin(lone - 1, segment.lasts).any():
            kept.columns[name] = _skipping(column, gone, segment, 1)  # It lies beside the flags.
    return kept


def _without(segment: Segment, rows: Array) -> Segment:
    """An end that is left out moves to the row before it."""

    def moved(ends: Array) -> Array:
        return np.setdiff1d(ends - rows.searchsorted(ends, "right"), [-1])

    starts = segment.marks.get("lacks_start", NO_ROWS)
    marks = {name: moved(ends) for name, ends in segment.marks.items()}
    marks["lacks_start"] = starts - rows.searchsorted(starts)
    columns = {name: _skipping(column, rows, segment) for name, column in segment.columns.items()}
    labels = {
        name: _skipping(label, rows, segment) if isinstance(label, Column) else label
        for name, label in segment.labels.items()
    }
    return Segment(segment.name, columns, moved(segment.lasts), marks, labels)


def _skipping(column: Column, rows: Array, segment: Segment, shift: int = 0) -> Column:
    """The other rows, or those `shift` after them. One that is not of steps may be of episodes."""
    if column.length != segment.length:
        return column
    places = rows - np.arange(len(rows))
    return column.picked(
        column.length - len(rows), lambda kept: kept + places.searchsorted(kept, "right") + shift
    )
