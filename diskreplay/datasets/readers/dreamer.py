"""DrQ, Dreamer and TD-MPC2. A row is an observation with the reward and flags that came with it.

So an episode of T steps has T + 1 rows. Up to DreamerV2 a row's action is the one that led to it
and a file is an episode. In DreamerV3 it is the one chosen there, and a file is one of a chain.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import Column, Columns, first_under, rows_of, spans, top, true_at
from diskreplay.datasets.files.file import File
from diskreplay.datasets.files.npz import NpzFile
from diskreplay.datasets.roles import with_outcomes
from diskreplay.datasets.segments import (
    Job,
    Segment,
    count_steps,
    cut,
    has_flags,
    listed,
    number_label,
    pop_flags,
    shifted,
)
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLE_KEYS, ROLES

_CHUNK = re.compile(r"\d{8}T\w+-(?P<id>\w+)-(?P<successor>\w+)-(?P<length>\d+)\.npz")
_DRQ = re.compile(r"(?:\d{8}T\d+|episode)_(\d{1,15})_\d+\.npz")
_OUTCOMES = ("reward", "discount", "terminated", "truncated")
_NOT_OBS = re.compile(
    r"(action|reward|discount|stepid|id|consec|is_\w+|log.*|dyn/.*|enc/.*|dec/.*"
    r"|reset|deter|stoch|logit)"
)


def matches(file: File) -> bool:
    """Whether a file has TD-MPC2's first row, or is an npz with Dreamer's keys and no others'."""
    names = set(file.names)
    keys = names.intersection((*ROLE_KEYS["action"], *ROLE_KEYS["reward"]))
    if len(keys) != 2 or not names.isdisjoint(ROLE_KEYS["next_obs"]):
        return False
    if has_nan_row([file.column(key) for key in keys]):
        return True
    is_flat = not names.isdisjoint((*ROLE_KEYS["terminated"], *ROLE_KEYS["done"]))
    has_keys = keys == {"action", "reward"} and bool(names & {"discount", "is_first"})
    return isinstance(file, NpzFile) and has_keys and not is_flat


def has_nan_row(outcomes: Collection[Column]) -> bool:
    """Whether actions and rewards start with a row of NaNs, since no step led to that row."""
    return bool(outcomes) and all(
        c.dtype.kind == "f" and c.length > 1 and np.isnan(c.read(0, 1)).all() for c in outcomes
    )


def read(file: File, job: Job) -> Iterator[Segment]:
    """One segment for each episode, or for each piece of one in a DreamerV3 chunk."""
    job.describe(attrs := file.attrs())
    chunk = _CHUNK.fullmatch(file.path.name)
    columns = _name_obs(with_outcomes(file.columns(), ("reward", "discount"), job, ROLE_KEYS), job)
    if chunk:
        job.note("read as DreamerV3 chunks, where a row's action is the one chosen at that row")
        columns = rows_of(columns, 0, int(chunk["length"]))
    carried = job.carried.pop(chunk["id"], None) if chunk else None
    if carried is not None:
        columns = {
            name: carried[name].then(c) if name in carried else c for name, c in columns.items()
        }
    length = count_steps(columns)
    if chunk and length:
        job.carried[chunk["successor"]] = {
            name: Column.of(column.name, column.read(length - 1, length).copy())
            for name, column in columns.items()
            if column.length == length
        }
    # The chunk with the start of this one's first episode may be gone.
    lacks_start = chunk and length and "is_first" in columns and not columns["is_first"].read(0, 1)
    episodes = spans(_pop_flags(columns, length, not chunk, job), length)
    index = _DRQ.fullmatch(file.path.name)
    labels = number_label(index[1] if index else file.path.name) | attrs
    for number, rows in enumerate(cut(columns, episodes)):
        if not chunk and job.format is None:
            _check_first_row(rows)
        steps = rows["terminated"].length - 1
        rows = shifted(rows, steps, _OUTCOMES if chunk else (*_OUTCOMES, "action"))
        name, own = (f"episode {number}", {}) if len(episodes) > 1 else (file.path.name, labels)
        resumes, is_partial = bool(carried and not number), bool(lacks_start and not number)
        yield Segment(name, steps, rows, resumes, is_partial, labels=own)


def in_chains(files: list[Path]) -> list[Path]:
    """DreamerV3 chunks with each followed by its successor; any other files as they are."""
    matched = [match for path in files if (match := _CHUNK.fullmatch(path.name))]
    if len(matched) < len(files):
        return files
    paths = {path.name: path for path in files}
    # A chunk that was saved again as it grew is there twice.
    longest = {m["id"]: m for m in sorted(matched, key=lambda m: int(m["length"]))}
    successors = {match["successor"] for match in longest.values()}
    ordered = []
    for match in sorted(matched, key=lambda m: m["id"] in successors):
        key = match["id"]
        while (chunk := longest.pop(key, None)) is not None:
            ordered.append(paths[chunk[0]])
            key = chunk["successor"]
    return ordered


def _name_obs(columns: Columns, job: Job) -> Columns:
    """Dreamer spreads a dict observation over the file's keys."""
    if "obs" in job.roles or first_under(columns, "obs"):
        return columns
    parts = [name for name in columns if not _NOT_OBS.fullmatch(name) and top(name) not in ROLES]
    job.note(f"'obs' was made of {listed(parts)}; {option('roles', {'obs': ...})} picks one key")
    names = {name: f"obs/{name}" if len(parts) > 1 else "obs" for name in parts}
    return {names.get(name, name): column for name, column in columns.items()}


def _pop_flags(columns: Columns, length: int, whole: bool, job: Job) -> Array:
    """Replace Dreamer's flags with ours, and return the rows that end an episode."""
    first, last, terminal = (
        columns.pop(name).as_flag(length).true_rows() if name in columns else None
        for name in ("is_first", "is_last", "is_terminal")
    )
    if first is None and "reward" in columns and has_nan_row([columns["reward"]]):
        first = np.flatnonzero(np.isnan(columns["reward"].squeezed().load()))
    # TD-MPC2's flags are NaN in first rows too.
    for name in columns.keys() & set(FLAGS):
        columns[name] = Column.of(columns[name].name, np.nan_to_num(columns[name].load()))
    if has_flags(columns):
        flagged = pop_flags(columns, length, job)[0].true_rows()
        terminal = flagged if terminal is None else terminal
    if "discount" in columns:
        columns["discount"] = columns["discount"].squeezed()
    ends = np.empty(0, dtype=np.int64) if first is None else first[first > 0] - 1
    if last is None:
        last = np.append(ends, length - 1) if whole else ends
    if terminal is None:
        discount = columns["discount"].load() if "discount" in columns else np.ones(length)
        terminal = np.flatnonzero(discount == 0)
    ends = np.union1d(ends, last)
    terminated = true_at(np.intersect1d(terminal, np.append(ends, length - 1)), length)
    columns["terminated"] = terminated
    columns["truncated"] = true_at(last, length) & ~terminated
    return ends


def _check_first_row(rows: Columns) -> None:
    """The same keys also occur with each row a whole step; reading those shifted would be wrong."""
    for name in ("action", "reward"):
        if name in rows and rows[name].length and np.nan_to_num(rows[name].read(0, 1)).any():
            raise DatasetError(
                f"the keys are those of DrQ or Dreamer, but an episode's first {name} is not the "
                f"zero they put there; pass {option('format', 'dreamer')} if each row's action and "
                f"reward led to its observation, or {option('format', 'd4rl')} if they followed it"
            )
