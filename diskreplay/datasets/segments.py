"""`Segment`: what a reader gives. `episodes` makes one, of columns and where their episodes end.

An episode is given by its last row, so `lasts` are sorted, and the last of them ends the segment.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.checks import listed
from diskreplay.datasets.columns import NO_ROWS, Column, Columns, rows_of, top
from diskreplay.datasets.job import Job
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLES

SPLITS = ("train", "val", "valid", "validation", "test", "eval")
END_FLAGS = ("terminated", "truncated")
SOURCE_EPISODE = "source_episode"
"""The label for the number that the source gave an episode."""
EPISODE_NAME = re.compile(r"(?i)(.*?(?:episode|ep|demo|traj|trajectory|rollout)[_ -]?)?(\d{1,15})")


@dataclass
class Segment:
    """Consecutive steps of a source, under their field names, but for the end flags.

    A column need not have `length` rows; `make_plan` decides what becomes of one that does not.
    """

    name: str
    columns: Columns
    lasts: Array
    marks: dict[str, Array]
    """The last rows of the episodes of which each of these is true.

    - "terminated", "truncated": that flag is set.
    - "over": it is known to have ended, and so is truncated unless it terminated.
    - "cut": a reset follows it. One with none of these four marks is interrupted.
    - "succeeds": it ends in success, and so never at a time limit.
    - "lacks_start": its first steps are lost. This mark alone is on its first row.
    - "torn": it may have had steps in a file that was left out.
    """
    labels: dict[str, Any]
    """A plain value for all its episodes, or a `Column` that is read at each one's last step."""
    resumes: bool = False
    """Whether its first step follows the last of the segment before, in one episode."""

    @property
    def length(self) -> int:
        return int(self.lasts[-1]) + 1 if len(self.lasts) else 0

    def part(self, start: int, stop: int) -> "Segment":
        """The episodes that lie between two rows."""

        def within(rows: Array) -> Array:
            return rows[rows.searchsorted(start) : rows.searchsorted(stop)] - start

        marks = {name: within(rows) for name, rows in self.marks.items()}
        labels = {n: v for n, v in self.labels.items() if isinstance(v, Column)}
        labels = self.labels | rows_of(labels, start, stop)
        columns, resumes = rows_of(self.columns, start, stop), self.resumes and not start
        return Segment(self.name, columns, within(self.lasts), marks, labels, resumes)


def episodes(
    name: str,
    columns: Columns,
    lasts: Array,
    job: Job,
    labels: Mapping[str, Any] | None = None,
    over: Array | None = None,
) -> Segment:
    """The episodes that end at `lasts`, of which those that are `over` are, by default, all.

    Flags count only on last steps. If any is set before, they are also kept in full.
    """
    lasts, columns = np.unique(lasts[lasts >= 0]), dict(columns)
    if not len(lasts):
        return Segment(name, {}, NO_ROWS, {}, {})
    over, length = lasts if over is None else over, int(lasts[-1]) + 1
    if len(over) and not has_flags(columns):
        job.note("the source does not say why episodes end, so each is marked truncated")
    flags = dict(zip(END_FLAGS, _pop_flags(columns, length, job), strict=True))
    if are_early := any((lasts[lasts.searchsorted(rows)] != rows).any() for rows in flags.values()):
        job.note(
            "some episodes go on after a step that is terminated or truncated; the flags are kept "
            "on last steps only, and in full as 'raw_terminated' and 'raw_truncated'"
        )
    for role, rows in flags.items():
        raw = columns.setdefault(f"raw_{role}", flag := Column.flag(role, rows, length))
        raw.is_spare = raw is flag and not are_early
    return Segment(name, columns, lasts, flags | {"over": over}, dict(labels or {}))


def episode(name: str, columns: Columns, job: Job, labels: Mapping[str, Any]) -> Segment:
    """One episode, which may have final states. It is unfinished if it has both flags, unset."""
    if not (length := count_steps(columns)):
        job.note("skipped episodes that have no steps")
    lasts, over = np.array([length - 1]), NO_ROWS if "truncated" in columns else None
    return episodes(name, with_next_states(columns, lasts), lasts, job, labels, over)


def flagged(name: str, columns: Columns, job: Job) -> Segment:
    """Steps in which nothing but flags ends episodes."""
    if not has_flags(columns):
        raise DatasetError("the flags that end episodes are missing")
    length = count_steps(columns)
    lasts = np.append(flagged_rows(columns, length), length - 1)
    return episodes(name, columns, lasts, job, over=NO_ROWS)


def _pop_flags(columns: Columns, length: int, job: Job) -> tuple[Array, Array]:
    """Take out the source's flags, as the rows that are terminated and those that are truncated."""
    for name, column in columns.items():
        if top(name) in FLAGS and name not in FLAGS:
            raise DatasetError(f"the flag {column.name!r} is nested; each step needs one value")
    flags = {role: columns.pop(role) for role in FLAGS if role in columns}
    job.flag_keys.update({role: flag.name for role, flag in flags.items()})
    terminated, truncated, done = (
        flags[role].true_rows(length) if role in flags else NO_ROWS for role in FLAGS
    )
    if len(flags) == 1 and "truncated" not in flags:
        job.lone_flag = flags.popitem()[1].name
        return np.append(terminated, done), NO_ROWS
    if not len(done):
        return terminated, truncated
    if "terminated" in flags:
        return terminated, np.union1d(truncated, np.setdiff1d(done, terminated))
    return np.setdiff1d(done, truncated), truncated


def has_flags(columns: Columns) -> bool:
    return not columns.keys().isdisjoint(FLAGS)


def flagged_rows(columns: Columns, length: int) -> Array:
    """The rows at which any of a source's end flags is set."""
    found = [columns[role].true_rows(length) for role in FLAGS if role in columns]
    return np.unique(np.concatenate([NO_ROWS, *found]))


def count_steps(columns: Columns) -> int:
    """The number of steps, from the roles that never have a row more than that."""
    for role in ("action", "reward", *FLAGS, "next_obs", "obs"):
        for name, column in columns.items():
            if top(name) == role and column.shape:
                return column.length
    if not columns:
        return 0
    problems = (
        f"{column.name!r} {column.problem}" for column in columns.values() if column.problem
    )
    raise DatasetError(
        next(problems, None)
        or f"found no actions, rewards or observations among the keys {listed(columns)}; "
        f"name them with {option('roles', {'obs': ..., 'action': ...})}"
    )


def spans(lasts: Array) -> list[tuple[int, int]]:
    """Each episode's (start, stop)."""
    return list(pairwise([0, *(lasts + 1).tolist()]))


def number_label(name: str) -> dict[str, int]:
    """The label for the number in the name of an episode's file or group, if it has one."""
    match = EPISODE_NAME.fullmatch(name.partition(".")[0])
    return {SOURCE_EPISODE: int(match[2])} if match else {}


def with_next_states(columns: Columns, lasts: Array) -> Columns:
    """Split each state that has a final value for each episode into `X` and `next_X`."""
    tops, rows = set(map(top, columns)), lasts[-1] + 1 + len(lasts)
    before, after = dict(columns), {}
    for name, column in columns.items():
        is_state = top(name) == "obs" or top(name) not in ROLES
        if is_state and column.length == rows and f"next_{top(name)}" not in tops:
            before[name], after[f"next_{name}"] = (_steps(column, lasts, late) for late in (0, 1))
    return before | after


def observed(
    name: str, columns: Columns, finals: Array, job: Job, late: Any = (), over: Array | None = None
) -> Segment:
    """`episodes` of columns that are to be `shifted`, given the rows of the final observations."""
    lasts = finals - np.arange(1, len(finals) + 1)
    return episodes(name, shifted(columns, lasts, late), lasts, job, over=over)


def shifted(columns: Columns, lasts: Array, late: Collection[str] = ()) -> Columns:
    """The steps of a format that has a row for each observation, so one more in each episode.

    The fields under a name in `late` are in the row after their step's. The action of an episode's
    last row, unless it is late, is no step's.
    """
    moved = {name: c for name, c in columns.items() if top(name) in ("action", *late)}
    moved = {name: _steps(column, lasts, top(name) in late) for name, column in moved.items()}
    return with_next_states(columns | moved, lasts)


def _steps(column: Column, lasts: Array, late: int) -> Column:
    """A column less each episode's last row or, if it is `late`, its first."""
    length = int(lasts[-1]) + 1
    if len(lasts) == 1:
        return column.fitting(length + 1).rows(late, late + length)
    return column.fitting(length + len(lasts)).picked(
        length, lambda r: r + lasts.searchsorted(r) + late
    )
