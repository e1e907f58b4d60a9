"""What every reader produces, and the steps that readers share."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diskreplay.datasets.columns import Columns, Column, top, true_at
from diskreplay.errors import DatasetError
from diskreplay.fields.tree import is_under

ROLE_KEYS: Mapping[str, tuple[str, ...]] = {
    "obs": ("observations", "observation", "obs"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": (
        *("next_observations", "next_observation", "next_obs"),
        *("observations_next", "obs_next", "obs2", "new_obs"),
    ),
    "terminated": ("terminals", "terminal", "terminated", "terminations", "terminateds"),
    "truncated": ("timeouts", "timeout", "truncated", "truncations", "truncateds"),
    "done": ("dones", "done", "dones_float", "episode_terminals"),
}
"""The keys that each role commonly goes by."""

COUNTER_ROLES = ("episode", "step")
"""What `roles` can name besides: the keys that number episodes and steps."""

# Beside `observations`, `states` is the simulator's state; alone, it is the observation.
STATE_ROLE_KEYS: Mapping[str, tuple[str, ...]] = {
    **ROLE_KEYS,
    "obs": ("states", "state"),
    "next_obs": (*ROLE_KEYS["next_obs"], "next_states", "next_state", "states_next", "new_state"),
}

SPLITS = ("train", "val", "valid", "validation", "test", "eval")
RAW_FLAGS = ("raw_terminated", "raw_truncated")


@dataclass
class Job:
    """One import: what the user asked for, and what the readers have to tell."""

    format: str | None
    roles: Mapping[str, str | None]
    skip: Collection[str]
    max_episode_steps: int | None
    scratch: Path
    """A folder for temporary files, which lasts as long as the import."""
    root: Path = Path()
    """The source, or where it was unpacked."""
    in_folder: bool = False
    found: str | None = None
    """The format of the files read so far."""
    reading: str | None = None
    """The name of the file of a folder that is open, for messages."""
    detect_resets: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    """What the source says about itself."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """For the store's `attrs`: "fps", and "names", which maps a field to its dimensions' names."""
    carried: dict[str, Columns] = field(default_factory=dict)
    """Rows that a reader hands from one file to the file that continues it."""
    shards: dict[Path, list[Path]] = field(default_factory=dict)
    """The files that make up one table, by the first of them."""
    kept: dict[Path, Any] = field(default_factory=dict)
    """What a reader keeps of a part from the first reading for the second."""
    notes: dict[str, None] = field(default_factory=dict)

    def note(self, text: str) -> None:
        """Tell the user, once, of something skipped or assumed."""
        self.notes[text] = None

    def note_unread(self, names: Iterable[str], read: Iterable[str]) -> None:
        """Tell the user of the members of a group that the format has no place for."""
        if unread := sorted(set(names).difference(read)):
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
    early_flags: bool = False
    """Whether the source had flags before the episode's end, so `RAW_FLAGS` are worth keeping."""
    labels: Mapping[str, Any] = field(default_factory=dict)
    """A plain value for all its episodes, or a `Column` that is read at each one's last step."""


def with_roles(columns: Columns, job: Job, names: Mapping[str, tuple[str, ...]] = ROLE_KEYS) -> Columns:
    """Rename the keys that play a role, and put them first. Other keys keep their names."""
    keys = {role: _key_for(role, names.get(role, ()), columns, job) for role in ROLE_KEYS}
    if keys["terminated"] and keys["truncated"] and "done" not in (keys["done"], *job.roles):
        keys["done"] = None  # Those two say it all, and a `dones` beside them may mean success.
    renamed: Columns = {}
    taken = set()
    for role, key in keys.items():
        for name, column in columns.items():
            if key is not None and is_under(name, key):
                renamed[role + name[len(key) :]] = column
                taken.add(name)
    for name, column in columns.items():
        if name in taken or job.skips(name, column):
            continue
        if top(name) in ROLE_KEYS:
            job.note(f"{top(name)!r} is stored as 'raw_{top(name)}', since it has no such role")
            name = f"raw_{name}"
        renamed[name] = column
    return renamed


def flat_roles(columns: Columns, job: Job) -> Columns:
    """`with_roles` for a file that no library's rules govern."""
    has_obs = any(plain_name(top(name)) in ROLE_KEYS["obs"] for name in columns)
    return with_roles(columns, job, ROLE_KEYS if has_obs else STATE_ROLE_KEYS)


def plain_name(key: str) -> str:
    """A key as it is compared with the usual ones: "Next Obs" is "next_obs"."""
    return key.lower().replace(" ", "_").replace("-", "_").replace(".", "_")


def _key_for(role: str, usual: tuple[str, ...], columns: Columns, job: Job) -> str | None:
    tops = {top(name): name for name in columns}
    if role in job.roles:
        key = job.roles[role]
        if key is not None and not any(is_under(name, key) for name in columns):
            raise DatasetError(f"roles= names {key!r}, but the keys are {listed(tops)}")
        return key
    found = [
        key
        for key in tops
        if plain_name(key) in usual and key not in job.roles.values() and key not in job.skip
    ]
    if len(found) > 1:
        raise DatasetError(
            f"each of {listed(found)} could be {role!r}; "
            f"choose with roles={{{role!r}: {found[0]!r}}}"
        )
    return found[0] if found else None


def listed(names: Collection[str]) -> str:
    """Names for a message: quoted, and not too many."""
    shown = ", ".join(repr(name) for name in list(names)[:12])
    return f"{shown} and {len(names) - 12} more" if len(names) > 12 else shown or "none"


def count_steps(columns: Columns) -> int:
    """The number of steps, from the roles that never have a row more than that."""
    for role in ("action", "reward", "terminated", "truncated", "done", "next_obs", "obs"):
        for name, column in columns.items():
            if top(name) == role and column.shape:
                return column.length
    for column in columns.values():
        if column.problem:
            raise DatasetError(f"{column.name!r} {column.problem}")
    if not columns:
        return 0
    raise DatasetError(
        f"found no actions, rewards or observations among the keys {listed(columns)}; "
        "name them with roles={'obs': ..., 'action': ...}"
    )


def pop_flags(columns: Columns, length: int, job: Job) -> tuple[Column, Column] | None:
    """Take out the source's flags, as (terminated, truncated); None if it has none."""
    roles = ("terminated", "truncated", "done")
    for name, column in columns.items():
        if top(name) in roles and name not in roles:
            raise DatasetError(f"the flag {column.name!r} is nested; each step needs one value")
    terminated, truncated, done = (
        columns.pop(role).as_flag(length) if role in columns else None for role in roles
    )
    never = true_at([], length)
    if done is None:
        return (terminated or never, truncated or never) if terminated or truncated else None
    if terminated is not None:
        return terminated, (truncated or never) | (done & ~terminated)
    if truncated is not None:
        return done & ~truncated, truncated
    job.note(
        f"{done.name!r} does not tell terminations from time limits, and was read as "
        f"terminations; if they are time limits, pass roles={{'truncated': {done.name!r}}}"
    )
    return done, never


def with_next_states(columns: Columns, length: int) -> Columns:
    """Split each state that has one row more than there are steps into `X` and `next_X`."""
    tops = {top(name) for name in columns}
    before: Columns = {}
    after: Columns = {}
    for name, column in columns.items():
        is_state = top(name) == "obs" or top(name) not in ROLE_KEYS
        if is_state and column.length == length + 1 and f"next_{top(name)}" not in tops:
            after[f"next_{name}"] = column.rows(1, length + 1)
            column = column.rows(0, length)
        before[name] = column
    return before | after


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
                problem = f"has shape {column.shape} where there are {length} steps"
                rows[name] = Column.unreadable(column.name, column.problem or problem)
        yield rows


def episode(name: str, columns: Columns, job: Job, terminated: bool | None = None) -> Segment:
    """One episode whose bounds the source gives. Its flags can only be true on its last step.

    `terminated` gives the cause of the end where no column does.
    """
    length = count_steps(columns)
    if not length:
        job.note("skipped episodes that have no steps")
        return Segment(name, 0, {})
    columns = dict(columns)
    flags = pop_flags(columns, length, job)
    columns = with_next_states(columns, length)
    if flags is None:
        if terminated is None:
            job.note("the source does not say why episodes end, so each is marked truncated")
        last = [length - 1]
        flags = (
            true_at(last if terminated else [], length),
            true_at([] if terminated else last, length),
        )
    early = False
    for role, flag in zip(("terminated", "truncated"), flags, strict=True):
        rows = flag.true_rows()
        early |= bool((rows < length - 1).any())
        columns[role] = true_at(rows[rows == length - 1], length)
        columns.setdefault(f"raw_{role}", true_at(rows, length))
    return Segment(name, length, columns, early_flags=early)
