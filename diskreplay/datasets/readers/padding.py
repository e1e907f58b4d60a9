"""Rows of arrays and tables that are no steps: a buffer's spare room, and lone observations.

These are found by their values, so `format="d4rl"` and `format="table"` keep every row.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import NO_ROWS, TEXT, Column, Columns, first_under, top
from diskreplay.datasets.job import Job
from diskreplay.datasets.roles import SUCCESSES
from diskreplay.datasets.segments import END_FLAGS, Segment
from diskreplay.errors import DatasetError

_AS_THEY_ARE = ("d4rl", "table")
_LEAST_RESETS, _MOST_RESETS, _MOST_STREAMS = 3, 20, 256


def filled(columns: Columns, length: int, job: Job) -> int:
    """The number of rows before those that hold only 0 or NaN, if no earlier row is like them."""
    obs = first_under(columns, "obs")
    steps = [c for c in columns.values() if c.length == length and c.dtype != TEXT]
    # An observation of one number may well stay at 0.
    if job.format in _AS_THEY_ARE or not obs or obs.squeezed().shape[1:] == () or length < 3:
        return length
    with suppress(DatasetError):  # It is met again when the rows are stored.
        steps.sort(key=lambda column: column.row_bytes)
        if obs.length != length or any(_is_used(c.read(length - 2, length)).any() for c in steps):
            return length
        is_used = np.zeros(length, bool)
        for start, values in (slab for column in steps for slab in column.slabs()):
            is_used[start : start + len(values)] |= _is_used(values)
        count = int(is_used.sum())
        if count and is_used[:count].all() and _is_used(obs.read(count - 1, count)):
            _note("rows of zeros or NaN at the end are padding, and were left out", job)
            return count
    return length


def _is_used(values: Array) -> Array:
    return np.asarray(((values != 0) & (values == values)).reshape(len(values), -1).any(axis=1))


def only_steps(segments: Iterable[Segment], job: Job) -> Iterator[Segment]:
    """Less the rows that a vector env spent on each reset, or a logger on a lone observation."""
    segments = (segment for segment in segments if segment.length)
    first = list(islice(segments, _MOST_STREAMS))
    has_autoresets = job.format not in _AS_THEY_ARE and _have_autoresets(first)
    for segment in chain(first, segments):
        if has_autoresets:
            _note("the row after each end is a vector env's autoreset, and was left out", job)
            yield _picked(segment, np.setdiff1d(np.arange(segment.length), _after_ends(segment)))
        else:
            yield paired(segment, job)


def _have_autoresets(segments: list[Segment]) -> bool:
    """Such a row has no reward and the final observation, which leaps only after it."""
    ends = ((s, row) for s in segments for row in _after_ends(s) if row < s.length - 1)
    leaps = []
    with suppress(DatasetError):
        for segment, row in islice(ends, _MOST_RESETS):
            obs, later, reward = (_whole(segment, role) for role in ("obs", "next_obs", "reward"))
            if not (obs and reward) or reward.varies or reward.read(row, row + 1).any():
                return False
            if (around := obs.read(row - 1, row + 2)).dtype == TEXT:
                return False
            if later and not np.array_equal(later.read(row - 1, row), around[1:2]):
                return False
            into, out_of = abs(np.diff(around.reshape(3, -1).astype(float), axis=0)).sum(axis=1)
            leaps.append(out_of > 2 * into)
    return len(leaps) >= _LEAST_RESETS and sum(leaps) >= 0.9 * len(leaps)


def paired(segment: Segment, job: Job) -> Segment:
    """If each episode starts or ends with a row that has no action, that gives an observation."""
    action, reward, lasts = _whole(segment, "action"), _whole(segment, "reward"), segment.lasts
    if job.format in _AS_THEY_ARE or not action or action.varies or not _whole(segment, "obs"):
        return segment

    def are_lone(rows: Array, beside: int) -> bool:
        if not (0 < 2 * len(rows) <= segment.length and _are_nan(action, rows)):
            return False
        others = np.clip(rows + beside, 0, segment.length - 1)
        return _are_blank(reward, rows) and not _are_nan(action, others)

    firsts, after = np.append(0, lasts[:-1] + 1), _after_ends(segment)
    # The data may stop before the last episode's final observation, unless a flag ends that.
    is_open = not any(lasts[-1] in segment.marks[flag] for flag in END_FLAGS)
    with suppress(DatasetError):
        # In one episode alone, an action may be missing by mishap.
        if are_lone(firsts, 1) and (len(lasts) > 1 or (reward and _are_nan(reward, firsts))):
            _note("each episode's first row has no action, and only gives the next its 'obs'", job)
            return _without(segment, firsts, is_late=True)
        for finals in (lasts, after, lasts[:-1]) if is_open else (lasts,):
            if are_lone(finals, -1):
                _note("each episode's last row has no action, and only gives a 'next_obs'", job)
                return _without(segment, finals, is_late=False)
    return segment


def _whole(segment: Segment, role: str) -> Column | None:
    column = first_under(segment.columns, role)
    return column if column and column.length == segment.length else None


def _after_ends(segment: Segment) -> Array:
    ends = np.intersect1d(np.union1d(*map(segment.marks.__getitem__, END_FLAGS)), segment.lasts)
    return np.asarray(ends[ends < segment.length - 1] + 1)


def _note(text: str, job: Job) -> None:
    way_out = option("format", "table" if job.found_format == "table" else "d4rl")
    job.note(f"{text}; {way_out} keeps every row")


def _are_nan(column: Column, rows: Array) -> bool:
    """The first row is tried alone, since it nearly always settles this."""
    is_float = column.dtype.kind == "f" and column.row_bytes > 0
    return is_float and all(np.isnan(column.take(some)).all() for some in (rows[:1], rows))


def _are_blank(column: Column | None, rows: Array) -> bool:
    if column is None:
        return True
    is_numbers = column.dtype != TEXT and not column.varies
    return is_numbers and not any(np.nan_to_num(column.take(r)).any() for r in (rows[:1], rows))


def _without(segment: Segment, lone: Array, is_late: bool) -> Segment:
    """Each `lone` row has an episode's final observation or, if its steps are late, its first."""
    columns, steps = segment.columns, np.setdiff1d(np.arange(segment.length), lone)
    if first_under(columns, "next_obs"):
        return _picked(segment, steps)
    if not is_late:  # An episode with no final observation gives up its last step to have one.
        steps = np.setdiff1d(steps, np.setdiff1d(segment.lasts, lone - 1))
    kept = _picked(segment, steps)
    for name, column in columns.items():
        if top(name) == "obs":
            kept.columns[name] = _at(column, steps - is_late, segment)
            kept.columns[f"next_{name}"] = _at(column, steps + 1 - is_late, segment)
        elif name in SUCCESSES and not is_late and not np.isin(lone - 1, segment.lasts).any():
            kept.columns[name] = _at(column, steps + 1, segment)  # It lies beside the flags.
    return kept


def _picked(segment: Segment, rows: Array) -> Segment:
    """Only these rows. An end that is left out moves to the row before it."""

    def moved(ends: Array) -> Array:
        return np.setdiff1d(rows.searchsorted(ends, "right") - 1, [-1])

    marks = {name: moved(ends) for name, ends in segment.marks.items()}
    marks["lacks_start"] = rows.searchsorted(segment.marks.get("lacks_start", NO_ROWS))
    columns = {name: _at(column, rows, segment) for name, column in segment.columns.items()}
    labels = {n: _at(v, rows, segment) for n, v in segment.labels.items() if isinstance(v, Column)}
    return Segment(segment.name, columns, moved(segment.lasts), marks, segment.labels | labels)


def _at(column: Column, rows: Array, segment: Segment) -> Column:
    """One that is not of steps may yet have a value for each episode."""
    return column.picked(len(rows), rows.take) if column.length == segment.length else column
