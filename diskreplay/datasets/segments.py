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
from diskreplay.datasets.columns import NO_ROWS, Column, Columns, first_under, rows_of, top
from diskreplay.datasets.job import Job
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLES

SPLITS = ("train", "val", "valid", "validation", "test", "eval")
Names = Collection[str]
OUTCOMES = {*ROLES} - {"obs"}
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
    - "ends_file": it is the last of one of a table's files.
    - "torn": it may have had steps in a file that was left out.
    """
    labels: dict[str, Any]
    """A plain value for all its episodes, or a `Column` that is read at each one's last step."""
    resumes: bool = False
    """Whether its first step follows the last of the segment before, in one episode."""

    @property
    def length(self) -> int:
        return int(self.lasts[-1]) + 1 if len(self.lasts) else 0

    def whole(self, role: str) -> Column | None:
        """The first column with a role, if it has a row for each step."""
        column = first_under(self.columns, role)
        return column if column and column.length == self.length else None

    def part(self, start: int, stop: int) -> "Segment":
        """The episodes that lie between two rows."""

        def within(rows: Array) -> Array:
            return rows[rows.searchsorted(start) : rows.searchsorted(stop)] - start

        marks = {name: within(rows) for name, rows in self.marks.items()}
        labels = {n: v for n, v in self.labels.items() if isinstance(v, Column)}
        labels = self.labels | rows_of(labels, start, stop)
        columns, resumes = rows_of(self.columns, start, stop), self.resumes and not start
        return Segment(self.name, columns, within(self.lasts), marks, labels, resumes)

    def without(self, rows: Array, early: Names, late: Names = ()) -> "Segment":
        """Less some rows, as `paired`. An end among them moves to the row before it."""

        def moved(ends: Array) -> Array:
            return np.setdiff1d(ends - rows.searchsorted(ends, "right"), [-1])

        starts = self.marks.get("lacks_start", NO_ROWS)
        marks = {name: moved(ends) for name, ends in self.marks.items()}
        marks["lacks_start"] = starts - rows.searchsorted(starts)
        labels = {
            n: v.without(rows) if isinstance(v, Column) else v for n, v in self.labels.items()
        }
        columns = paired(self.columns, rows, self.length, early, late)
        return Segment(self.name, columns, moved(self.lasts), marks, labels)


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
    finals = lasts + np.arange(1, len(lasts) + 1)
    return paired(columns, finals, finals[-1] + 1)


def paired(
    columns: Columns, finals: Array, rows: int, early: Names = (), late: Names = ()
) -> Columns:
    """The steps in so many rows, of which `finals` have only an episode's final state.

    A field under a name in `early` is in its step's row, and one in `late` in the row after. Any
    other with that many rows is a state, and gives `X` and `next_X`.
    """
    tops, steps, after = set(map(top, columns)), dict(columns), {}
    for name, column in columns.items():
        is_late, role = name in late or top(name) in late, top(name)
        if is_late or name in early or role in early:
            if column.length == rows or role in ROLES:
                steps[name] = column.fitting(rows).without(finals, is_late)
        elif column.length == rows and role not in OUTCOMES and f"next_{role}" not in tops:
            steps[name], after[f"next_{name}"] = column.without(finals), column.without(finals, 1)
    return steps | after


def observed(
    name: str,
    columns: Columns,
    finals: Array,
    job: Job,
    late: Names = (),
    over: Array | None = None,
) -> Segment:
    """`episodes` of a format with a row for each observation, so one more in each episode."""
    steps = paired(columns, finals, finals[-1] + 1, ("action",), late)
    return episodes(name, steps, finals - np.arange(1, len(finals) + 1), job, over=over)
