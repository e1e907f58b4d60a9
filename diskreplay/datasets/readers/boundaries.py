"""Where the episodes of flat arrays end, by any mark other than an end flag.

A mark is a flag on first rows, a short list of each episode's length, start or end, or a column
with each row's episode id or step count. Marks are found by their usual names, or named in `roles`.
"""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import NO_ROWS, TEXT, Column, Columns, top
from diskreplay.datasets.job import Job
from diskreplay.datasets.readers.order import Order, no_ids
from diskreplay.datasets.roles import COUNTER_ROLES
from diskreplay.datasets.segments import EPISODE_NAME, flagged_rows, has_flags
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLES, plain_name

_EPISODE = r"(episode|eps?|trajectory|traj|rollout|demo|path)s?_?"
_NUMBER = r"(ids?|idxs?|index|indices|num|number|no)"
_IDS = re.compile(rf"{_EPISODE}({_NUMBER}|uuid)|episodes?|ep|trajectory|traj|rollout")
_STEPS = re.compile(rf"t|(episode_|time_?)?steps?(_{_NUMBER})?|frame_index")
_TIMES = re.compile(r"time(_?stamps?)?")
_RUNS = re.compile(rf"(run|seed|experiment)(_{_NUMBER})?")
_STREAMS = re.compile(rf"(env|agent|worker)(_{_NUMBER})?|agent_name|stream")
_START_FLAGS = re.compile(r"episode_starts?|is_first")
_GOES_ON = re.compile(r"not_?dones?|(not_|non_?)terminals?")
_TIME_LIMIT = re.compile(r"(infos?[/_])?timelimit_truncated")
_BOUNDS = re.compile(
    rf"(.*/)?({_EPISODE})?(?P<kind>len|length|size|end|start|offset|boundarie|bound|split)s?"
    rf"(_{_NUMBER})?|index"
)
_LENGTHS = ("len", "length", "size")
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
    """Why the rows, which are out of order, cannot be put in order."""
    notes: list[str] = field(default_factory=list)


def add_implied_flags(columns: Columns, length: int, job: Job) -> None:
    """TD3's `not_done`, JAXRL's `masks` and a `discount` are 0 at an end. Old Gym has an info."""

    def negated(key: str) -> Column:
        flag = Column.flag(key, columns.pop(key).true_rows(length), length)
        return replace(flag, read=lambda a, b: ~flag.read(a, b))

    for key, column in list(columns.items()):
        name, taken = plain_name(key), {*columns, *job.roles}
        is_scalar = column.squeezed().shape == (length,) and column.dtype != TEXT
        if _GOES_ON.fullmatch(name) and columns.keys().isdisjoint(("done", "terminated")):
            columns["done"] = negated(key)
        elif name in ("discount", "discounts") and is_scalar and taken.isdisjoint(FLAGS):
            if len(rows := column.rows_where(np.logical_not)):
                columns["terminated"] = Column.flag(key, rows, length)
        elif _TIME_LIMIT.fullmatch(name) and is_scalar and "truncated" not in taken:
            columns["truncated"] = Column.flag(key, column.rows_where(np.nan_to_num), length)
    is_jaxrl = "done" in columns and columns["done"].name == "dones_float"
    if is_jaxrl and "masks" in columns and "terminated" not in columns:
        columns["terminated"] = negated("masks")


def start_key(columns: Columns) -> str | None:
    """The key of a flag on first rows."""
    return next((key for key in columns if _START_FLAGS.fullmatch(plain_name(key))), None)


def late_starts(marks: Marks) -> Array:
    """The first rows whose count shows that steps before them are lost, if most start it again."""
    if marks.step is None or marks.ends is None:
        return NO_ROWS
    counts = marks.step.take(firsts := np.append(0, marks.ends[:-1] + 1))
    is_late = counts > max(counts.min(), 1)
    return firsts[is_late] if 2 * is_late.sum() < len(firsts) else NO_ROWS


def bounds_key(columns: Columns, length: int, job: Job, padded: bool = False) -> str | None:
    """The key that has each episode's length, start or end.

    `padded` episodes each have a row of the arrays, so only a length or an end can bound them.
    """
    for name, column in columns.items():
        match = _BOUNDS.fullmatch(plain_name(name))
        is_usual = match and (not padded or match["kind"] in (*_LENGTHS, "end"))
        is_list = 0 < column.length != length and _is_scalar(column) and column.dtype.kind in "iuf"
        if is_list and (name == job.roles["episode"] if "episode" in job.roles else is_usual):
            return name
    return None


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
    for key, column in columns.items():
        if _START_FLAGS.fullmatch(plain_name(key)) and column.length == length:
            stops: Array | None = column.true_rows(length)
            break
    else:
        if not (key := bounds_key(columns, length, job) or ""):
            return None
        stops = _stops(plain_name(key), columns[key].load().ravel(), length)
    if stops is not None:
        rest = {name: column for name, column in columns.items() if name != key}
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
    match = _BOUNDS.fullmatch(name)
    kind = (match["kind"] or "start") if match else None
    if kind == "split" and (np.diff(values) <= 0).any():
        return None  # Not the cuts of `numpy.split`, but each episode's train or test split.
    if kind in _LENGTHS or (kind is None and values.sum() == length):
        return values.cumsum() if values.sum() == length else None
    if kind in ("end", None) and values.max() == length - 1 and values.min() > 0:
        return values + 1
    is_sorted = kind == "start" or (np.diff(values) >= 0).all()
    return values if is_sorted and (kind != "end" or values.max() == length) else None


def _counted(
    source: Columns, columns: Columns, length: int, job: Job, edges: Array | None
) -> Marks:
    """By each row's episode id, stream, and step count or time."""
    is_table, marks = edges is not None, Marks(columns)
    ids, count = _ids(source, length, job, is_table), step_key(source, length, job)
    step = count if count and _is_whole(count) else None
    keys = [ids, *_run_keys(source, length)] if ids else []
    keys += stream_keys(source, length) if ids or (is_table and "episode" not in job.roles) else []
    file_starts = np.zeros(1, np.int64) if edges is None else np.unique(edges[edges < length])
    order = Order(keys, ids, step, file_starts, length)
    if step and np.count_nonzero(order.gaps) > length / 2:
        order, step = Order(keys, ids, None, file_starts, length), None
    if not step and (clock := count or _column("step", _TIMES, source, length, job)):
        _sort(order, clock, bool(ids), marks, job)
    if step and (order.gaps > 0).any():
        marks.notes.append(f"where {step.name!r} skips steps, an episode is cut there")
    marks.ids, marks.step = ids if ids and _is_whole(ids) else None, step
    if order.are_moved:
        marks.notes.append(
            "rows lie apart or out of order, and were brought together by their ids and steps; to "
            f"keep the order of the file, pass {option('roles', dict.fromkeys(COUNTER_ROLES))}"
        )
        marks.columns = {name: order.gathered(column) for name, column in columns.items()}
        marks.ids, marks.are_moved = marks.ids and order.gathered(marks.ids), True
        marks.step = order.gathered(step) if step and ids else None
    marks.ends = order.ends if ids or len(order.ends) > 1 else None
    marks.breaks = order.breaks if ids else NO_ROWS
    marks.are_all = len(order.ends) > 1 and bool(ids or (order.gaps < 0).any())
    return marks


def _sort(order: Order, clock: Column, has_ids: bool, marks: Marks, job: Job) -> None:
    """Put the rows in the order of a time, or of a count that is not by one; or say why not."""
    key, is_named = clock.name, "step" in job.roles
    falls, midway = order.falls(clock) if clock.dtype.kind in "iuf" else (0, 0)
    is_often = midway > max(_DISORDER * clock.length, 1)
    # These may be a step's duration, or the time that is left.
    is_doubted = not is_named and plain_name(key) in ("t", "time")
    # A clock may slip, and without ids any count may have started again.
    is_count = not _TIMES.fullmatch(plain_name(key))
    is_sure = has_ids and (is_named or is_count)
    if not falls or ((is_often or is_sure) and not is_doubted and order.sort(clock)):
        return
    if is_often and (order.are_moved or not is_doubted):
        way_out = (
            f"to sort them by it, pass {option('roles', {'step': key})}"
            if is_doubted
            else f"it also repeats, so name their {option('roles', {'episode': ...})} or pass "
            + option("streams")
        )
        marks.disorder = (
            f"{key!r} often goes back, so the rows seem out of order; {way_out}; to take them as "
            f"they are, pass {option('roles', {'step': None})}"
        )
    elif midway or is_count:
        marks.notes.append(f"{key!r} goes back in places, and does not order the rows")


def _run_keys(source: Columns, length: int) -> list[Column]:
    """The columns that tell runs apart, each of which numbers its episodes afresh."""
    firsts = [(key, next(key.slabs())[1]) for key in _keys(_RUNS, source, length)]
    return [key for key, values in firsts if 2 * len(np.unique(values)) <= len(values)]


def _ids(source: Columns, length: int, job: Job, is_table: bool) -> Column | None:
    """The column with each row's episode id."""
    ids = _column("episode", _IDS, source, length, job)
    if not ids or not (is_table or "episode" in job.roles or _is_id(ids)):
        return None
    if ids.problem:
        raise DatasetError(f"{ids.name!r} {ids.problem}; if it is no episode's id, {no_ids()}")
    if is_table and ids.dtype.kind == "f" and any((v % 1 > 0).any() for _, v in ids.slabs()):
        raise DatasetError(
            f"the ids in {ids.name!r} are not whole numbers, so 1.1 and 1.10 would be one episode; "
            f"write them as 1-1 and 1-10, or {no_ids()}"
        )
    return ids


def step_key(columns: Columns, length: int, job: Job) -> Column | None:
    """The column that counts steps."""
    return _column("step", _STEPS, columns, length, job)


def stream_keys(source: Columns, length: int) -> list[Column]:
    """The columns that tell envs or agents apart."""
    return _keys(_STREAMS, source, length)


def _keys(usual: re.Pattern[str], source: Columns, length: int) -> list[Column]:
    named = [column for name, column in source.items() if usual.fullmatch(plain_name(name))]
    return [column.squeezed() for column in named if column.length == length and _is_id(column)]


def _column(
    role: str, usual: re.Pattern[str], source: Columns, length: int, job: Job
) -> Column | None:
    for name, column in source.items():
        is_usual = usual.fullmatch(plain_name(name)) and name not in job.roles.values()
        is_it = name == job.roles[role] if role in job.roles else is_usual
        if is_it and (column.problem or (column.length == length and _is_scalar(column))):
            return column.squeezed()
    return None


def _is_scalar(column: Column) -> bool:
    return not column.problem and len(column.squeezed().shape) == 1


def _is_id(column: Column) -> bool:
    return _is_scalar(column) and (column.dtype == TEXT or _is_whole(column))


def _is_whole(column: Column) -> bool:
    """`numpy.savetxt` writes every number as a float."""
    if column.dtype.kind != "f" or column.problem:
        return column.dtype.kind in "iu"
    return all((np.isfinite(v) & (v == v.round())).all() for _, v in column.slabs())


def possible_marks(columns: Columns, length: int) -> list[str]:
    """The keys without a role that look like a flag, an episode's id or a list of bounds."""
    found = []
    for name, column in columns.items():
        if top(name) in ROLES or not _is_scalar(column) or column.dtype.kind not in "biuf":
            continue
        values = next(column.squeezed().slabs(), (0, np.zeros(0)))[1].astype(float)
        if not len(values) or (values % 1 != 0).any():
            continue
        rises = np.diff(values)
        is_flag = np.isin(values, (0, 1)).all() and 0 < values.mean() <= 0.5
        is_id = (rises >= 0).all() and 0 < (rises > 0).sum() < len(rises) / 2
        if is_flag or is_id or column.length < length:
            found.append(column.name)
    return found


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
