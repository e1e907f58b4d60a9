"""The keys of flat arrays and tables that tell of episodes, by their usual names or by `roles`."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import NO_ROWS, TEXT, Column, Columns, top
from diskreplay.datasets.job import Job
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLES, plain_name

_EPISODE = r"(episode|eps?|trajectory|traj|rollout|demo|path)s?_?"
_NUMBER = r"(ids?|idxs?|index|indices|num|number|no)"
_IDS = re.compile(rf"{_EPISODE}({_NUMBER}|uuid)|episodes?|ep|trajectory|traj|rollout")
STEPS = re.compile(rf"t|(episode_|time_?)?steps?(_{_NUMBER})?|frame_index")
TIMES = re.compile(r"time(_?stamps?)?")
RUNS = re.compile(rf"(run|seed|experiment)(_{_NUMBER})?")
STREAMS = re.compile(rf"(env|agent|worker)(_{_NUMBER})?|agent_name|stream")
BOUNDS = re.compile(
    rf"(.*/)?(?P<of>{_EPISODE})?"
    rf"(?P<kind>len|length|size|end|start|offset|boundarie|bound|split)s?(_{_NUMBER})?|index"
)
LENGTHS = ("len", "length", "size")
_START_FLAGS = re.compile(r"episode_starts?|is_first")
_GOES_ON = re.compile(r"not_?dones?|(not_|non_?)terminals?")
_TIME_LIMIT = re.compile(r"(infos?[/_])?timelimit_truncated")
_LEAST_DISCOUNT = 0.8


def add_implied_flags(columns: Columns, length: int, job: Job) -> None:
    """TD3's `not_done`, JAXRL's `masks` and a `discount` are 0 at an end. Old Gym has an info."""

    def negated(key: str) -> Column:
        flag = Column.flag((column := columns.pop(key)).name, column.true_rows(length), length)
        return replace(flag, read=lambda a, b: ~flag.read(a, b))

    for key, column in list(columns.items()):
        name, is_named = plain_name(column.name if key in FLAGS else key), key in FLAGS
        if _GOES_ON.fullmatch(name) or (is_named and name == "masks"):
            if is_named or columns.keys().isdisjoint(("done", "terminated")):
                columns[key if is_named else "done"] = negated(key)
        elif column.squeezed().shape != (length,) or column.dtype == TEXT:
            continue
        elif name in ("discount", "discounts") and (is_named or _are_free(FLAGS, columns, job)):
            # A discount on a price is small, or often absent. This one stays 0 only as padding.
            zeros = _zeros(column, _LEAST_DISCOUNT)
            zeros = column.rows_where(np.logical_not) if is_named else zeros
            are_ends = (np.diff(zeros) > 1).all() or 0 < zeros[0] == length - len(zeros)
            if is_named or (len(zeros) and are_ends):
                columns[key if is_named else "terminated"] = Column.flag(column.name, zeros, length)
        elif _TIME_LIMIT.fullmatch(name) and _are_free(["truncated"], columns, job):
            columns["truncated"] = Column.flag(key, column.rows_where(np.nan_to_num), length)
            if "terminated" in columns and "terminated" not in job.roles:
                columns["done"] = columns.pop("terminated")  # Old Gym's is set at either end.
        elif is_named and column.dtype.kind == "f" and has_nan_row([column, columns.get("reward")]):
            columns[key] = Column.of(column.name, np.nan_to_num(column.load()))
    is_jaxrl = "done" in columns and columns["done"].name == "dones_float"
    if is_jaxrl and "masks" in columns and "terminated" not in columns:
        columns["terminated"] = negated("masks")


def add_masks(columns: Columns, lasts: Array, job: Job, are_all: bool) -> None:
    """A lone `masks` is 0 at terminations if that is only on last rows, which may not be all."""
    masks = columns.get("masks")
    if not masks or not _are_free(("terminated", "done"), columns, job):
        return
    zeros = _zeros(masks, 1) if masks.squeezed().shape == (lasts[-1] + 1,) else NO_ROWS
    job.has_other_masks |= not (are_last := np.isin(zeros, lasts).all())
    if len(zeros) and are_last:
        columns["done"] = Column.flag("masks", zeros, masks.length)
    elif not are_all and 2 * np.count_nonzero(np.diff(zeros) == 1) < len(zeros):
        raise DatasetError(
            "'masks' may mark where episodes end; if it is 0 on a step that terminates, pass "
            f"{option('roles', {'terminated': 'masks'})}, and else "
            + option("roles", {"terminated": None})
        )


def _are_free(roles: Collection[str], columns: Columns, job: Job) -> bool:
    return not any(role in columns or role in job.roles for role in roles)


def _zeros(factor: Column, least: float) -> Array:
    """The rows where it is 0, if it is otherwise from `least` to 1."""
    if factor.dtype == TEXT or len(factor.rows_where(lambda v: (v != 0) & ((v < least) | (v > 1)))):
        return NO_ROWS
    return factor.rows_where(np.logical_not)


def has_nan_row(outcomes: Collection[Column | None]) -> bool:
    """Whether they all start with NaN, as TD-MPC2's do, since no step led to the first row."""
    return all(
        c and c.dtype.kind == "f" and c.length > 1 and not c.varies and np.isnan(c.read(0, 1)).all()
        for c in outcomes
    )


def start_key(columns: Columns) -> str | None:
    """The key of a flag on first rows."""
    return next((key for key in columns if _START_FLAGS.fullmatch(plain_name(key))), None)


def bounds_key(columns: Columns, length: int, job: Job, padded: bool = False) -> str | None:
    """The key that has each episode's length, start or end.

    `padded` episodes each have a row of the arrays, so only a length or an end can bound them.
    """
    for name, column in columns.items():
        match = BOUNDS.fullmatch(plain_name(name))
        is_usual = match and (not padded or match["kind"] in (*LENGTHS, "end"))
        is_list = 0 < column.length != length and _is_scalar(column) and column.dtype.kind in "iuf"
        if is_list and (name == job.roles["episode"] if "episode" in job.roles else is_usual):
            return name
    return None


def episode_lists(columns: Columns) -> Columns:
    """The keys that are named for the lengths, starts or ends of several episodes."""
    matches = {name: BOUNDS.fullmatch(plain_name(name)) for name in columns}
    named = {n: columns[n] for n, m in matches.items() if m and m["of"] and "path" not in n}
    return {name: column for name, column in named.items() if column.length > 1}


def episode_ids(source: Columns, length: int, job: Job, is_table: bool) -> Column | None:
    """The column with each row's episode id."""
    ids = counter("episode", _IDS, source, length, job)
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


def no_ids() -> str:
    return f"pass {option('roles', {'episode': None})}"


def other_ids(usual: re.Pattern[str], source: Columns, length: int) -> list[Column]:
    """The columns that tell `RUNS` or `STREAMS` apart."""
    named = [column for name, column in source.items() if usual.fullmatch(plain_name(name))]
    return [column.squeezed() for column in named if column.length == length and _is_id(column)]


def counter(
    role: str, usual: re.Pattern[str], source: Columns, length: int, job: Job
) -> Column | None:
    """The column that the user named for one of the `COUNTER_ROLES`, or else a usual one."""
    for name, column in source.items():
        is_usual = usual.fullmatch(plain_name(name)) and name not in job.roles.values()
        is_it = name == job.roles[role] if role in job.roles else is_usual
        if is_it and (column.problem or (column.length == length and _is_scalar(column))):
            return column.squeezed()
    return None


def _is_scalar(column: Column) -> bool:
    return not column.problem and len(column.squeezed().shape) == 1


def _is_id(column: Column) -> bool:
    return _is_scalar(column) and (column.dtype == TEXT or is_whole(column))


def is_whole(column: Column) -> bool:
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
