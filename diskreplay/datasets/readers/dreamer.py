"""DrQ, Dreamer and TD-MPC2. A row is an observation with the reward and flags that came with it.

So an episode of T steps has T + 1 rows. Up to DreamerV2 a row's action is the one that led to it
and a file is an episode. In DreamerV3 it is the one chosen there, and a file is one of a chain.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.checks import listed
from diskreplay.datasets.columns import NO_ROWS, Column, Columns, first_under, rows_of, top
from diskreplay.datasets.files.file import File
from diskreplay.datasets.files.npz import NpzFile
from diskreplay.datasets.job import Job
from diskreplay.datasets.roles import with_outcomes
from diskreplay.datasets.rules.keys import has_nan_row
from diskreplay.datasets.rules.padding import is_used
from diskreplay.datasets.segments import Segment, count_steps, has_flags, number_label, observed
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLE_KEYS, ROLES

_CHUNK = re.compile(r"\d{8}T\w+-(?P<id>\w+)-(?P<successor>\w+)-(?P<length>\d+)\.npz")
_DRQ = re.compile(r"(?:\d{8}T\d+|episode)_(\d{1,15})_\d+\.npz")
_OUTCOMES = ("reward", "discount", *FLAGS)
_BOUNDS = ("is_first", "is_last", "is_terminal")
_SAMPLE_ROWS = 10_000
_NOT_OBS = re.compile(
    r"(action|reward|discount|stepid|id|consec|is_\w+|log.*|dyn/.*|enc/.*|dec/.*"
    r"|step_type|reset|deter|stoch|logit)"
)


def matches(file: File) -> bool:
    """Whether a file has TD-MPC2's first row, or Dreamer's keys and no others'.

    Only an npz file is expected to have them, so any other must also start with their zeros.
    """
    names = set(file.names)
    keys = names.intersection((*ROLE_KEYS["action"], *ROLE_KEYS["reward"]))
    if len(keys) != 2 or not names.isdisjoint(ROLE_KEYS["next_obs"]):
        return False
    if has_nan_row([file.column(key) for key in keys]):
        return True
    is_flat = not names.isdisjoint((*ROLE_KEYS["terminated"], *ROLE_KEYS["done"]))
    has_keys = keys == {"action", "reward"} and bool(names & {"discount", "is_first"})
    if isinstance(file, NpzFile) or is_flat or not has_keys:
        return has_keys and not is_flat
    key = "is_first" if "is_first" in names else "step_type"
    action, reward = file.column("action"), file.column("reward")
    if key not in names or not file.column(key).length == action.length == reward.length > 1:
        return False
    marks = file.column(key).rows(0, min(_SAMPLE_ROWS, action.length - 1))
    firsts = marks.squeezed().rows_where(lambda values: (values != 0) == (key == "is_first"))
    # A discrete action is often 0, and an idle robot's stays so.
    if len(firsts) < (1 if action.dtype.kind == "f" else 3):
        return False
    are_zero = not any(is_used(column.take(firsts)).any() for column in (action, reward))
    return are_zero and bool(is_used(action.take(firsts + 1)).any())


def read(file: File, job: Job) -> Iterator[Segment]:
    """The file's episodes. In a DreamerV3 chunk, the first and the last may be pieces."""
    job.describe(attrs := file.attrs())
    columns = _name_obs(with_outcomes(file.columns(), ("reward", "discount"), job, ROLE_KEYS), job)
    chunk, is_open = _CHUNK.fullmatch(name := file.path.name), False
    if chunk:
        job.note("read as DreamerV3 chunks, where a row's action is the one chosen at that row")
        before, is_open = job.carried.pop(chunk["id"], ({}, False))
        columns = rows_of(columns, 0, int(chunk["length"]))
        columns = {key: before[key].then(c) if key in before else c for key, c in columns.items()}
    if not (length := count_steps(columns)):
        return
    whole = {key: column for key, column in columns.items() if chunk and column.length == length}
    final = {key: Column.of(c.name, c.read(length - 1, length).copy()) for key, c in whole.items()}
    # The chunk with the start of this one's first episode may be gone.
    lacks_start = chunk and "is_first" in columns and not columns["is_first"].read(0, 1).any()
    finals, is_over = _pop_bounds(columns, length, not chunk)
    has_steps = np.diff(finals, prepend=-1) > 1
    if chunk:
        job.carried[chunk["successor"]] = final, has_steps[-1]
    elif job.format is None:
        _check_first_rows(columns, np.append(0, finals[:-1] + 1), isinstance(file, NpzFile))
    late = _OUTCOMES if chunk else (*_OUTCOMES, "action")
    segment = observed(name, columns, finals, job, late, over=NO_ROWS)
    segment.marks["over"] = segment.lasts[is_over[has_steps]]
    if len(finals) == 1:
        segment.labels = number_label(_DRQ.sub(r"\1", name)) | attrs
    segment.resumes = is_open and has_steps[0]
    if lacks_start and has_steps[0] and not is_open:
        segment.marks["lacks_start"] = np.array([0])
    yield segment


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


def _pop_bounds(columns: Columns, length: int, is_whole: bool) -> tuple[Array, Array]:
    """The last row of each episode or piece, and whether it is over. Leaves only our flags."""
    for key in columns.keys() & set(FLAGS):  # TD-MPC2's are NaN in first rows too.
        columns[key] = Column.of(columns[key].name, np.nan_to_num(columns[key].load()))
    rows = {key: columns.pop(key).true_rows(length) for key in _BOUNDS if key in columns}
    if "is_first" not in rows and "step_type" in columns:  # dm_env's: first, middle or last.
        kinds = columns.pop("step_type").load()
        rows |= {"is_first": np.flatnonzero(kinds == 0), "is_last": np.flatnonzero(kinds == 2)}
    if "is_first" not in rows and has_nan_row([columns.get("reward")]):
        rows["is_first"] = columns["reward"].rows_where(np.isnan)
    resets = np.setdiff1d(rows.get("is_first", NO_ROWS), [0]) - 1
    over = rows.get("is_last", np.append(resets, length - 1) if is_whole else resets)
    finals = np.unique(np.concatenate([resets, over, [length - 1]]))
    if "discount" in columns:
        columns["discount"] = columns["discount"].squeezed()
        if columns.keys().isdisjoint(("terminated", "done")):
            rows.setdefault("is_terminal", columns["discount"].rows_where(np.logical_not))
    if "is_terminal" in rows or not has_flags(columns):
        terminal = np.intersect1d(rows.get("is_terminal", NO_ROWS), finals)
        columns["terminated"] = Column.flag("is_terminal", terminal, length)
    return finals, np.isin(finals, over)


def _check_first_rows(columns: Columns, firsts: Array, is_npz: bool) -> None:
    """The same keys also occur with each row a whole step; reading those shifted would be wrong."""
    for name in ("action", "reward"):
        column = columns.get(name)
        if not column or column.length <= firsts[-1]:
            continue
        may_be_real = name == "action" and column.dtype.kind != "f" and not is_npz
        if may_be_real or is_used(column.take(firsts)).any():
            raise DatasetError(
                f"the keys are those of DrQ or Dreamer, but an episode's first {name} "
                f"{'may not be' if may_be_real else 'is not'} the zero they put there; "
                f"pass {option('format', 'dreamer')} if each row's action and "
                f"reward led to its observation, or {option('format', 'd4rl')} if they followed it"
            )
