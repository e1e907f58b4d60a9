"""Where the episodes of flat arrays end, by any mark other than an end flag.

A mark is a flag on first rows, a short list of each episode's length, start or end, or a column
with each row's episode id or step count.
"""

from dataclasses import dataclass, field

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import NO_ROWS, Column, Columns
from diskreplay.datasets.job import Job
from diskreplay.datasets.roles import COUNTER_ROLES
from diskreplay.datasets.rules import keys
from diskreplay.datasets.rules.order import Order
from diskreplay.datasets.segments import EPISODE_NAME, flagged_rows, has_flags
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import plain_name

_DISORDER = 0.1
"""The share of rows at which time goes back, above which that is no slip of a clock."""


@dataclass
class Marks:
    """What the marks say of some columns."""

    columns: Columns
    """Less a list or a flag that was used, and with each episode's rows brought together."""
    ends: Array | None = None
    """The last rows of episodes."""
    breaks: Array = field(default_factory=NO_ROWS.copy)
    """Those of them after which the same episode's steps are absent, or come again."""
    are_all: bool = False
    """Whether no episode ends anywhere else."""
    ids: Column | None = None
    """Each row's episode number."""
    step: Column | None = None
    """Each row's count within its episode."""
    are_moved: bool = False
    disorder: str | None = None
    """What shows that the rows are out of order."""
    notes: list[str] = field(default_factory=list)


def late_starts(marks: Marks) -> Array:
    """The first rows whose count shows that steps before them are lost, if most start it again."""
    if marks.step is None or marks.ends is None:
        return NO_ROWS
    counts = marks.step.take(firsts := np.append(0, marks.ends[:-1] + 1))
    is_late = counts > max(counts.min(), 1)
    counts_on = np.append(False, counts[1:] == counts[:-1] + np.diff(firsts))
    return firsts[is_late & ~counts_on] if 2 * is_late.sum() < len(firsts) else NO_ROWS


def find_marks(
    source: Columns, columns: Columns, length: int, job: Job, edges: Array | None
) -> Marks:
    """`source` has the columns by the source's names, and `columns` by their roles.

    Only a table has `edges`. In any other file, a mark that is only guessed from its name gives way
    to flags that contradict it.
    """
    try:
        marks = _listed(columns, length, job) or _counted(source, columns, length, job, edges)
    except DatasetError:  # A key that is skipped still marks episodes, unless it is at fault.
        source = {name: column for name, column in source.items() if not job.skips(name)}
        marks = _listed(columns, length, job) or _counted(source, columns, length, job, edges)
    # These two are no guesses: they are NeoRL's and Stable Baselines' own.
    is_known = {"index", "episode_starts"} & (columns.keys() - marks.columns.keys())
    is_guess = edges is None and not (is_known or any(map(job.roles.get, COUNTER_ROLES)))
    if is_guess and has_flags(columns) and not _agrees_with_flags(marks, length):
        job.note(
            "episodes follow the flags, though a key that looks like their ids, steps or "
            "bounds disagrees; to follow that, name it with "
            f"{option('roles', {'episode': ...})} or {option('roles', {'step': ...})}"
        )
        return Marks(columns)
    job.notes |= dict.fromkeys(marks.notes)
    return marks


def _agrees_with_flags(marks: Marks, length: int) -> bool:
    """Flags may come on early, if they stay on or are on at every end, and no row was moved."""
    if (ends := marks.ends) is None:
        return True
    flagged = flagged_rows(marks.columns, length)
    if marks.are_moved:
        # A key that has each episode's return at its end would leave those steps by themselves.
        are_alone = len(flagged) > 0 and np.isin(flagged - 1, ends).all()
        return bool(np.isin(flagged, ends).all() and not are_alone)
    lasts = flagged[np.diff(flagged, append=-1) != 1]
    return bool(np.isin(lasts, ends).all() or np.isin(ends[:-1], flagged).all())


def _listed(columns: Columns, length: int, job: Job) -> Marks | None:
    """By a flag on first rows, or a list of lengths or offsets."""
    if (key := keys.start_key(columns)) and columns[key].length == length:
        stops: Array | None = columns[key].true_rows(length)
    elif key := keys.bounds_key(columns, length, job):
        stops = _stops(plain_name(key), columns[key].load().ravel(), length)
    else:
        return None
    if stops is not None:
        is_field = key == "is_first" and has_flags(columns)  # As Dreamer's learners read it.
        rest = {name: column for name, column in columns.items() if name != key or is_field}
        return Marks(rest, np.union1d(stops[stops > 0], [length]) - 1, are_all=True)
    if has_flags(columns) and key not in ("index", job.roles.get("episode")):
        return None
    raise DatasetError(
        f"{key!r} should hold the lengths or the first rows of episodes, in {length} steps; "
        f"if it does not, pass {option('skip', [key])}"
    )


def _stops(name: str, values: Array, length: int) -> Array | None:
    """The rows at which episodes stop, if the values fit the kind of list that `name` suggests."""
    if not ((values >= 0) & (values <= length) & (values % 1 == 0)).all():
        return None
    values = values.astype(np.int64)
    match = keys.BOUNDS.fullmatch(name)
    kind = (match["kind"] or "start") if match else None
    if kind == "split" and (np.diff(values) <= 0).any():
        return None  # Not the cuts of `numpy.split`, but each episode's train or test split.
    if kind in keys.LENGTHS or (kind is None and values.sum() == length):
        return values.cumsum() if values.sum() == length else None
    if kind in ("end", None) and values.max() == length - 1 and values.min() > 0:
        return values + 1
    is_sorted = kind == "start" or (np.diff(values) >= 0).all()
    return values if is_sorted and (kind != "end" or values.max() == length) else None


def _counted(
    source: Columns, columns: Columns, length: int, job: Job, edges: Array | None
) -> Marks:
    """By each row's episode id, stream, and step count or time."""
    is_table = edges is not None
    ids = keys.episode_ids(source, length, job, is_table)
    count = keys.counter("step", keys.STEPS, source, length, job)
    step = count if count and keys.is_whole(count) else None
    apart = [ids] if ids else []
    if ids or (is_table and "episode" not in job.roles):
        apart += keys.other_ids(keys.STREAMS, source, length)
    file_starts = np.zeros(1, np.int64) if edges is None else np.unique(edges[edges < length])
    order = Order(apart, ids, step, file_starts, length)
    if ids and (runs := [*filter(order.tells_runs, keys.other_ids(keys.RUNS, source, length))]):
        order = Order(apart := apart + runs, ids, step, file_starts, length)
    if step and np.count_nonzero(order.gaps) > length / 2:
        order, step = Order(apart, ids, None, file_starts, length), None
    marks = Marks({n: order.gathered(c) for n, c in columns.items()}, are_moved=order.are_moved)
    if step and (order.gaps > 0).any():
        marks.notes.append(f"where {step.name!r} skips steps, an episode is cut there")
    if order.are_moved:
        marks.notes.append(
            "rows lie apart or out of order, and were brought together by their ids and steps; to "
            f"keep the order of the file, pass {option('roles', dict.fromkeys(COUNTER_ROLES))}"
        )
    marks.ids = order.gathered(ids) if ids and keys.is_whole(ids) else None
    marks.step = order.gathered(step) if step and (ids or not order.are_moved) else None
    clock = None if step else count or keys.counter("step", keys.TIMES, source, length, job)
    if clock and clock.dtype.kind in "iuf":
        _check_clock(order, order.gathered(clock), bool(ids), marks, job)
    marks.ends = order.ends if ids or len(order.ends) > 1 else None
    marks.breaks = order.breaks if ids else NO_ROWS
    marks.are_all = len(order.ends) > 1 and bool(ids or (order.gaps < 0).any())
    return marks


def _check_clock(order: Order, clock: Column, has_ids: bool, marks: Marks, job: Job) -> None:
    """Say if a time, or a count that is not by one, shows the rows to be out of order."""
    key, name, is_named = clock.name, plain_name(clock.name), "step" in job.roles
    ends = flagged_rows(marks.columns, clock.length)
    falls, midway = _falls(clock, order.ends if has_ids else np.append(order.ends, ends))
    is_count = not keys.TIMES.fullmatch(name)
    # A clock may slip, and without ids any count may have started again.
    is_often = midway > max(_DISORDER * clock.length, 1)
    is_disorder = falls and (is_often or (has_ids and (is_named or is_count)))
    # These may be a duration, a step size, a pedometer's count or what is left.
    is_doubted = name in ("t", "time", "steps") or (is_count and clock.dtype.kind == "f")
    is_tidy = not order.are_moved and (is_doubted or (has_ids and np.array_equal(ends, order.ends)))
    if is_disorder and (is_named or not is_tidy):
        marks.disorder = (
            f"{key!r} goes back, so the rows seem out of order; sort them, or name their "
            f"{option('roles', {'episode': ...})}; to take them as they are, pass "
            + option("roles", {"step": None})
        )
    elif midway or (falls and is_count):
        marks.notes.append(f"{key!r} goes back in places, and does not order the rows")


def _falls(clock: Column, ends: Array) -> tuple[int, int]:
    """How often a time goes back, but after `ends`: at all, and not to its start."""
    every = midway = 0
    for start in range(0, clock.length, clock.slab_rows):
        times = clock.read(start, min(start + clock.slab_rows + 1, clock.length))
        rows = np.setdiff1d(np.flatnonzero(times[1:] < times[:-1]), ends - start)
        every, midway = every + len(rows), midway + int((times[rows + 1] > times.min()).sum())
    return every, midway


def torn(name: str, lasts: Array, marks: Marks, flags: Array, edges: Array) -> Array:
    """The last rows of the episodes that may have had steps in a table's lost files.

    One next to a lost file is whole only if a flag shows its end, and a step count its start. If
    rows were moved, each is next to every lost file.
    """
    holes, firsts = edges[1:][np.diff(edges) == 0], np.append(0, lasts[:-1] + 1)
    is_named = (match := EPISODE_NAME.fullmatch(name.partition(".")[0])) and match[1]
    is_unmarked = not (has_flags(marks.columns) or marks.are_all or marks.ids)
    are_files = (is_named or is_unmarked) and np.array_equal(lasts + 1, np.unique(edges[edges > 0]))
    if are_files or not len(holes):
        return NO_ROWS
    lacks_start = np.isin(firsts, holes) | marks.are_moved
    if marks.step:
        lacks_start &= (counts := marks.step.take(firsts)) > min(counts.min(), 1)
    lacks_end = (np.isin(lasts + 1, holes) | marks.are_moved) & ~np.isin(lasts, flags)
    lacks_middle = holes.searchsorted(firsts, "right") < holes.searchsorted(lasts, "right")
    return np.asarray(lasts[lacks_start | lacks_end | (lacks_middle & (not marks.are_moved))])
