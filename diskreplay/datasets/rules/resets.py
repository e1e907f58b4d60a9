"""What it shows if a row's `next_obs` is not the next row's `obs`: a reset, or envs in turn."""

import math
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.checks import IncompleteError
from diskreplay.datasets.columns import NO_ROWS, TEXT, Column, Columns, top
from diskreplay.datasets.job import Job
from diskreplay.datasets.rules import keys
from diskreplay.datasets.segments import Segment, flagged_rows, spans
from diskreplay.errors import DatasetError

RARE = 0.1
"""The share of rows above which those that do not follow their `next_obs` join no runs."""
_SAMPLE_ROWS, _MOST_TRIES, _TAIL_ROWS = 4096, 100, 256
Pairs = list[tuple[Column, Column]]


def find(columns: Columns, length: int, job: Job) -> Array:
    """The rows that a reset follows, in a source that marks no time limits."""
    if not (pairs := _pairs(columns, length)):
        job.lacks_time_limits = True
        return NO_ROWS
    job.detects_resets.append(True)
    job.note(
        "in case a time limit is unmarked, an episode also ends wherever an observation differs "
        "from the next observation of the step before"
    )
    # Damaged rows are met again when they are stored, and must spoil only their own episodes.
    flags, found = flagged_rows(columns, length) if job.skip_incomplete else NO_ROWS, [NO_ROWS]
    for (obs, later), (first, stop) in product(pairs, spans(np.append(flags, length - 1))):
        try:
            for start, values in obs.rows(first + 1, stop).slabs():
                same = _same(values, later.read(first + start, first + start + len(values)))
                found.append(first + start + np.flatnonzero(~same))
        except IncompleteError:
            job.lacks_time_limits = True
    return np.unique(np.concatenate(found))


def are_rare(columns: Columns, length: int, flags: Array) -> bool:
    """Whether the first rows follow each other, so that one which does not starts another run."""
    pairs, breaks = _pairs(columns, length), NO_ROWS
    with suppress(IncompleteError):
        count = min(length, _SAMPLE_ROWS, *(obs.slab_rows for obs, _ in pairs))
        for obs, later in pairs:
            seen, expected = obs.read(0, count), later.read(0, count - 1)
            rows = np.setdiff1d(np.flatnonzero(~_same(seen[1:], expected)), flags)
            if obs.dtype != later.dtype or _is_noise(seen[rows], expected[rows], seen[rows + 1]):
                return False
            breaks = np.union1d(breaks, rows)
        return bool(pairs) and len(breaks) <= RARE * count
    return False


def _is_noise(before: Array, expected: Array, found: Array) -> bool:
    """Whether most observations miss their `next_obs` by far less than the step moved."""
    if found.dtype.kind != "f" or not len(found):
        return False
    misses, moves = (abs(v - expected).reshape(len(v), -1).sum(axis=1) for v in (found, before))
    return bool((misses < moves / 2).mean() > 0.5)


def knows_limits(columns: Columns) -> bool:
    """Whether the flags tell time limits from terminations."""
    return "truncated" in columns or {"terminated", "done"} <= columns.keys()


def refuse_turns(columns: Columns, length: int, ends: Array | None, job: Job) -> None:
    """Raise if the rows show that they take turns: by `next_obs`, or else by a key or the flags."""
    pairs = _pairs(columns, length)
    # Damaged rows must spoil only their own episodes, so others are tried.
    for start in (0, length // 2) if pairs else ():
        with suppress(IncompleteError):
            count = _lag([(a.rows(start, length), b.rows(start, length)) for a, b in pairs])
            break
    else:
        flags = flagged_rows(columns, length)
        # A count that repeats at once has itself put an end at the first row.
        first_end = min([length, *flags[:1], *(ends[:1] if ends is not None and ends[0] else ())])
        step = keys.counter("step", keys.STEPS, columns, length, job)
        count = _cycle(columns, length) or _repeats(step, first_end)
        count = count or _flag_runs(flags, ends is not None)
    if count > 1:
        raise DatasetError(
            f"the rows look like those of {count} envs or agents in turn; if they are, pass "
            f"{option('streams', count)}, and if each follows the last, {option('streams', 1)}"
        )


def refuse_snapshots(segment: Segment, job: Job) -> None:
    """Raise if a file has the rows of the file before, and then more."""
    for span in spans(segment.marks.get("ends_file", segment.lasts[-1:])):
        own, (stop, tail) = segment.part(*span), job.carried.pop("/tail", (math.inf, None))
        if len(own.lasts) < 3 or not (obs := own.whole("obs")) or obs.varies:
            continue
        with suppress(IncompleteError):
            if stop < own.length and _tail(own, 0, stop) == tail and not _repeats_first(own):
                raise DatasetError(
                    "a file starts with the rows of the one before, so they seem to be saves of "
                    "one buffer; import only the newest, or each by itself and merge the stores"
                )
            job.carried["/tail"] = own.length, _tail(own, 0, own.length)


def _tail(segment: Segment, start: int, stop: int) -> int:
    """A hash of the ends among these rows, and of the observations and outcomes of the last."""
    values = [
        column.read(max(stop - min(_TAIL_ROWS, column.slab_rows), start), stop)
        for name, column in segment.columns.items()
        if top(name) in ("obs", "action", "reward") and column.length >= stop and not column.varies
    ]
    values.append(segment.part(start, stop - 1).lasts)
    return hash(tuple(tuple(own) if own.dtype == TEXT else own.tobytes() for own in values))


def _repeats_first(segment: Segment) -> bool:
    """Whether the first episode comes again. Runs that are so deterministic may well be alike."""
    (_, length), *others = spans(segment.lasts)
    alike = (_tail(segment, start, stop) for start, stop in others if stop - start == length)
    return _tail(segment, 0, length) in alike


def _pairs(columns: Columns, length: int) -> Pairs:
    """Each part of `obs` with that of `next_obs`, if they can be compared."""
    named = [(c, columns.get(f"next_{name}")) for name, c in columns.items() if top(name) == "obs"]
    pairs = [(one, two) for one, two in named if two and one.length == two.length == length]
    return [(one, two) for one, two in pairs if one.shape == two.shape or one.varies or two.varies]


def _same(one: Array, two: Array) -> Array:
    """Whether each row is the same in both. One may be the other, rounded to a narrower float."""
    if TEXT in (one.dtype, two.dtype):  # Text, JPEG bytes, ragged arrays or packed graphs.
        return np.fromiter(map(_same_object, one, two), bool)
    floats = [values.dtype for values in (one, two) if values.dtype.kind == "f"]
    if one.dtype != two.dtype and floats:
        narrower = min(floats, key=lambda dtype: dtype.itemsize)
        one, two = one.astype(narrower), two.astype(narrower)
    same = (one == two) | ((one != one) & (two != two))
    return np.asarray(same.all(axis=tuple(range(1, same.ndim))))


def _same_object(one: Any, two: Any) -> bool:
    if isinstance(one, np.ndarray):
        return one.shape == np.shape(two) and bool(_same(one[None], two[None])[0])
    return all(map(_same_object, one.arrays, two.arrays)) if hasattr(one, "arrays") else one == two


def _lag(pairs: Pairs) -> int:
    """How many rows after most `next_obs` they come as an `obs`; 1 if that is not clear."""
    count = min(_SAMPLE_ROWS, *(min(obs.length, obs.slab_rows) for obs, _ in pairs))
    samples = [(obs.read(0, count), later.read(0, count)) for obs, later in pairs]

    def follows(rows: Array, before: Array) -> Array:
        return np.asarray(np.all([_same(obs[rows], later[before]) for obs, later in samples], 0))

    def share(lag: int) -> float:
        return float(follows(np.arange(lag, count), np.arange(count - lag)).mean())

    if count < 4 or share(1) > 0.25:
        return 1
    lags = np.arange(2, count // 2 + 1)
    likely = lags[follows(lags, 0 * lags) | follows(lags + 1, 0 * lags + 1)][:_MOST_TRIES]
    return next((lag for lag in likely.tolist() if share(lag) > 0.5), 1)


def _cycle(columns: Columns, length: int) -> int:
    """The period of a key such as `agent_id`, if it goes round."""
    for key in keys.other_ids(keys.STREAMS, columns, length):
        ids = key.read(0, min(length, _SAMPLE_ROWS)).tolist()
        if 1 < (count := len(set(ids))) <= len(ids) // 2 and ids[count:] == ids[:-count]:
            return count
    return 0


def _repeats(step: Column | None, first_end: int) -> int:
    """The number of rows that have each count, if that is several and no whole episode.

    `t` may be whole seconds.
    """
    if not step or step.problem or step.name.lower() == "t":
        return 0
    counts = step.read(0, min(step.length, _SAMPLE_ROWS))
    sizes = np.diff(np.flatnonzero(counts[1:] != counts[:-1]), prepend=-1)
    is_even = len(sizes) > 1 and (sizes == sizes[0]).all()
    return int(sizes[0]) if is_even and 1 < sizes[0] <= first_end else 0


def _flag_runs(rows: Array, has_marks: bool) -> int:
    """Agents whose episodes end together have their flags on in whole rounds, and only there."""
    starts = np.flatnonzero(np.diff(rows, prepend=-2) > 1)
    sizes = np.diff(starts, append=len(rows))
    if not len(rows) or not rows[0] or (sizes != sizes[0]).any() or (rows[starts] % sizes[0]).any():
        return 1
    # A flag that is on at each episode's last two steps is common, and may fall so by chance.
    return int(sizes[0]) if sizes[0] > 2 or (len(starts) > 1 and not has_marks) else 1
