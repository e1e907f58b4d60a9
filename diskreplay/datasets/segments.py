"""A reader takes a `Job` and gives `Segment`s. These, and the usual ways to make a segment."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.checks import parse_json
from diskreplay.datasets.columns import Column, Columns, IncompleteError, top, true_at
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLES
from diskreplay.fields.tree import is_under

SPLITS = ("train", "val", "valid", "validation", "test", "eval")
END_FLAGS = ("terminated", "truncated")
RAW_FLAGS = ("raw_terminated", "raw_truncated")
"""The source's own flags, which are stored too if any is true before its episode's last step."""
UNEXPLAINED_ENDS = "the source does not say why episodes end, so each is marked truncated"
SOURCE_EPISODE = "source_episode"
"""The label for the number that the source gave an episode."""
TORN = "/torn"
"""A flag, under a name that no field can have, on rows whose episode reaches into a lost file."""
OWN_KEY = "diskreplay"
"""Where an exported file has its `Export.description`."""
EPISODE_NAME = re.compile(
    r"(.*?(?:episode|ep|demo|traj|trajectory|rollout)[_ -]?)?(\d{1,15})", re.I
)


@dataclass
class Job:
    """One import: what the user asked for, and what the readers have to tell."""

    scratch: Path
    """A folder for temporary files, which lasts as long as the import."""
    roles: Mapping[str, str | None]
    skip: Collection[str]
    format: str | None = None
    max_episode_steps: int | None = None
    compress: bool | str | None = None
    skip_incomplete: bool = False
    streams: int | None = None
    encoding: str | None = None
    root: Path = Path()
    """The source, or where it was unpacked."""
    is_zipped: bool = False
    """Whether the source is a zip, which cannot lose a file unnoticed as a folder can."""
    in_folder: bool = False
    """Whether the source is a folder of loose files, each of which may be one episode."""
    usual_arrays: Collection[str] = ()
    """The .npy files that half of the folders have. A folder that lacks one is incomplete."""
    found_format: str | None = None
    """The format of the files read so far."""
    current_file: str | None = None
    """The name of the file of a folder that is open, for messages."""
    detect_resets: bool = False
    """Whether the store must also end episodes where an `obs` is not the `next_obs` before it."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """What the source says about itself."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """For the store's `attrs`: "fps", and "names", which maps a field to its dimensions' names."""
    carried: dict[str, Columns] = field(default_factory=dict)
    """Rows that a reader hands from one file to the file that continues it."""
    shards: dict[Path, list[Path]] = field(default_factory=dict)
    """The files that make up one table, by the first of them."""
    tables: dict[Path, Any] = field(default_factory=dict)
    """The tables that the first reading parsed, for the second."""
    lacks_time_limits: bool = False
    """Whether no key is known to mark them, though the lengths may yet show that a flag does."""
    lone_flag: str | None = None
    """The key that was read as terminations, if no other flag tells time limits from them."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each incomplete episode or file was left out, by its `place`."""
    damaged: dict[str, bool] = field(default_factory=dict)
    """Whether each segment whose values were tried has any that cannot be read, by its `place`."""
    notes: dict[str, None] = field(default_factory=dict)

    def place(self, name: str) -> str:
        """A segment's name, with that of its file if there are several."""
        if not (file := self.current_file):
            return name
        stem = name.removesuffix(Path(file).name)
        return f"{name} of {file}" if stem == name else stem + file

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Around the reading of an episode or a file, which may raise `IncompleteError`.

        That refuses the import or, with `skip_incomplete`, ends the block and lists the name.
        """
        try:
            yield
        except IncompleteError as error:
            if not self.skip_incomplete:
                raise
            self.left_out.setdefault(self.place(name), str(error))

    def has_left_out(self, name: str) -> bool:
        return self.place(name) in self.left_out

    def note(self, text: str) -> None:
        """Tell the user, once, of something skipped or assumed."""
        self.notes[text] = None

    def describe(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """Keep a source's metadata. Takes out and returns what `export_dataset` put in it."""
        own = metadata.pop(OWN_KEY, {})
        own = own if isinstance(own, dict) else parse_json(own, f"the metadata {OWN_KEY!r}")
        self.metadata.update(metadata)
        self.attrs.update({key: own[key] for key in ("fps", "names") if own.get(key)})
        return {key: value for key, value in own.items() if isinstance(value, dict)}

    def note_unread(self, names: Iterable[str], read: Iterable[str]) -> None:
        """Tell the user of the members of a group that the format has no place for."""
        if unread := sorted(name for name in set(names).difference(read) if not self.skips(name)):
            self.note(f"skipped {listed(unread)}, outside the episodes")

    def skips(self, name: str, column: Column | None = None) -> bool:
        """Whether the user left a column or a label out, by its field's name or by its key."""
        names = (name, column.name) if column else (name,)
        return any(is_under(name, key) for key in self.skip for name in names)


@dataclass(frozen=True)
class Segment:
    """Consecutive steps of a source, under their field names.

    `terminated` and `truncated` are always there, and may end episodes inside the segment. A column
    need not have `length` rows; `make_plan` decides what becomes of one that does not.
    """

    name: str
    length: int
    columns: Columns
    resumes: bool = False
    """Whether its first step follows the last of the segment before, in one episode."""
    lacks_start: bool = False
    """Whether the first steps of its first episode are lost."""
    early_flags: bool = False
    """Whether the source had flags before the episode's end, so `RAW_FLAGS` are worth keeping."""
    labels: Mapping[str, Any] = field(default_factory=dict)
    """A plain value for all its episodes, or a `Column` that is read at each one's last step."""
    succeeds: bool = False
    """Whether it is one episode that ends in success, and so never at a time limit."""

    @property
    def ends(self) -> Column:
        """A flag on the last step of each episode that ends in it."""
        return self.columns["terminated"] | self.columns["truncated"]


def has_flags(columns: Columns) -> bool:
    return not columns.keys().isdisjoint(FLAGS)


def flagged_rows(columns: Columns, length: int) -> Array:
    """The rows at which any of a source's end flags is set."""
    found = [columns[role].as_flag(length).true_rows() for role in FLAGS if role in columns]
    return np.unique(np.concatenate([np.empty(0, np.int64), *found]))


def listed(names: Collection[str]) -> str:
    """Names for a message: quoted, and not too many."""
    shown = ", ".join(repr(name) for name in list(names)[:12])
    return f"{shown} and {len(names) - 12} more" if len(names) > 12 else shown or "none"


def number_label(name: str) -> dict[str, int]:
    """The label for the number in the name of an episode's file or group, if it has one."""
    match = EPISODE_NAME.fullmatch(name.partition(".")[0])
    return {SOURCE_EPISODE: int(match[2])} if match else {}


def count_steps(columns: Columns) -> int:
    """The number of steps, from the roles that never have a row more than that."""
    for role in ("action", "reward", *FLAGS, "next_obs", "obs"):
        for name, column in columns.items():
            if top(name) == role and column.shape:
                return column.length
    for column in columns.values():
        if column.problem:
            raise column.error or DatasetError(f"{column.name!r} {column.problem}")
    if not columns:
        return 0
    raise DatasetError(
        f"found no actions, rewards or observations among the keys {listed(columns)}; "
        f"name them with {option('roles', {'obs': ..., 'action': ...})}"
    )


def pop_flags(columns: Columns, length: int, job: Job) -> tuple[Column, Column]:
    """Take out the source's flags, as (terminated, truncated). One that it lacks is never set."""
    for name, column in columns.items():
        if top(name) in FLAGS and name not in FLAGS:
            raise DatasetError(f"the flag {column.name!r} is nested; each step needs one value")
    terminated, truncated, done = (
        columns.pop(role).as_flag(length) if role in columns else None for role in FLAGS
    )
    never = true_at([], length)
    if terminated and done:
        return terminated, (truncated or never) | (done & ~terminated)
    if truncated:
        return terminated or (done & ~truncated if done else never), truncated
    if flag := terminated or done:
        job.lone_flag = flag.name
    return flag or never, never


def with_next_states(columns: Columns, length: int) -> Columns:
    """Split each state that has one row more than there are steps into `X` and `next_X`."""
    tops = {top(name) for name in columns}
    before: Columns = {}
    after: Columns = {}
    for name, column in columns.items():
        is_state = top(name) == "obs" or top(name) not in ROLES
        if is_state and column.length == length + 1 and f"next_{top(name)}" not in tops:
            after[f"next_{name}"] = column.rows(1, length + 1)
            column = column.rows(0, length)
        before[name] = column
    return before | after


def shifted(columns: Columns, steps: int, late: Collection[str] = ()) -> Columns:
    """The steps of a format that has a row for each observation, and so a row more than steps.

    The fields under a name in `late` are in the row after their step's. The action of the last
    row, unless it is late, is no step's.
    """
    starts = {"action": 0} | dict.fromkeys(late, 1)
    rows = {
        name: column if (at := starts.get(top(name))) is None else column.rows(at, at + steps)
        for name, column in columns.items()
    }
    return with_next_states(rows, steps)


def cut(columns: Columns, episodes: Sequence[tuple[int, int]]) -> Iterator[Columns]:
    """Cut flat columns at each episode's (start, stop).

    A column with one more row for each episode holds final states, and keeps them.
    """
    length = episodes[-1][1] if episodes else 0
    for number, (start, stop) in enumerate(episodes):
        rows: Columns = {}
        for name, column in columns.items():
            if column.length == length:
                rows[name] = column.rows(start, stop)
            elif column.length == length + len(episodes):
                rows[name] = column.rows(start + number, stop + number + 1)
            else:
                # Marked, or it might fit one of the episodes by chance.
                rows[name] = column.misfit(f"there are {length} steps")
        yield rows


def flagged(name: str, columns: Columns, job: Job) -> Segment:
    """Flat columns, in which nothing but flags ends episodes."""
    if not has_flags(columns):
        raise DatasetError("the flags that end episodes are missing")
    length = count_steps(columns)
    columns["terminated"], columns["truncated"] = pop_flags(columns, length, job)
    return Segment(name, length, columns)


def episode(
    name: str,
    columns: Columns,
    job: Job,
    labels: Mapping[str, Any] | None = None,
    terminated: bool | None = None,
) -> Segment:
    """One episode whose bounds the source gives. It is unfinished if it has both flags and no end.

    `terminated` gives the cause of the end where no column does.
    """
    length = count_steps(columns)
    columns = with_next_states(columns, length)
    if terminated is not None and not has_flags(columns):
        for role, is_set in zip(END_FLAGS, (terminated, not terminated), strict=True):
            columns[role] = true_at([length - 1] * is_set, length)
    return demonstrations(name, columns, job, labels or {}, are_over="truncated" not in columns)


def demonstrations(
    name: str,
    columns: Columns,
    job: Job,
    labels: Mapping[str, Any],
    stops: Array | None = None,
    are_over: bool = True,
) -> Segment:
    """Episodes that stop before the rows `stops`, by default one, with flags on last steps only.

    Robot datasets seldom set flags, so of episodes that `are_over`, those with none are truncated.
    """
    edges = [count_steps(columns)] if stops is None else stops.tolist()
    length, lasts = edges[-1], {stop - 1 for stop in edges if stop}
    if len(lasts) < len(edges):
        job.note("skipped episodes that have no steps")
    if not length:
        return Segment(name, 0, {})
    columns = dict(columns)
    if not has_flags(columns):
        job.note(UNEXPLAINED_ENDS)
    rows = [flag.true_rows() for flag in pop_flags(columns, length, job)]
    terminated, truncated = (lasts.intersection(own) for own in rows)
    early = sum(map(len, rows)) > len(terminated) + len(truncated)
    if are_over:
        truncated |= lasts - terminated
    for role, ends, own in zip(END_FLAGS, (terminated, truncated), rows, strict=True):
        columns[role] = true_at(sorted(ends), length)
        columns.setdefault(f"raw_{role}", true_at(own, length))
    return Segment(name, length, columns, early_flags=early, labels=labels)
