"""d3rlpy: flat arrays in version 1, and datasets numbered by episode in version 2."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from diskreplay.common.advice import option
from diskreplay.datasets.columns import Columns, spans
from diskreplay.datasets.files.opening import File
from diskreplay.datasets.roles import with_roles
from diskreplay.datasets.segments import (
    END_FLAGS,
    SOURCE_EPISODE,
    Job,
    Segment,
    count_steps,
    cut,
    episode,
    flagged_rows,
    pop_flags,
    realigned,
)
from diskreplay.errors import DatasetError


def matches(file: File) -> bool:
    """Whether the file has the keys that only d3rlpy writes."""
    return _is_v2(file) or not {"episode_terminals", "discrete_action"}.isdisjoint(file.names)


def _is_v2(file: File) -> bool:
    return {"columns", "num_episodes"} <= set(file.names)


def read(file: File, job: Job) -> Iterator[Segment]:
    """The file's steps, each with the reward in its own row unless the format says otherwise."""
    job.describe(file.attrs())
    if job.format == "d3rlpy-shifted":
        return _read_shifted(file, job)
    if _is_v2(file):
        return _read_v2(file, job)
    columns = _read_v1(file, job)
    if "version" not in file.names and job.format is None:
        advice = (
            "the file has no 'version', and d3rlpy before 1.1 took a step's reward from the row "
            f"after; pass {option('format', 'd3rlpy-shifted')} to do so, or "
            f"{option('format', 'd3rlpy')} not to"
        )
        if _may_be_shifted(columns):
            raise DatasetError(advice)
        job.note(f"{advice}; episodes start with a reward, so it was not done")
    return iter([Segment(file.path.name, columns["terminated"].length, columns)])


def _may_be_shifted(columns: Columns) -> bool:
    """No step comes before an episode's first row, so a shifted file has no reward there."""
    rewards, ends = columns.get("reward"), (columns["terminated"] | columns["truncated"])
    if rewards is None or not rewards.length or rewards.length != ends.length:
        return False
    return not rewards.take(np.append(0, ends.rows(0, ends.length - 1).true_rows() + 1)).any()


def _read_shifted(file: File, job: Job) -> Iterator[Segment]:
    """A version 1 file in which a step's reward and flags are in the row after it."""
    columns = _read_v1(file, job)
    length = columns["terminated"].length
    episodes = spans(flagged_rows(columns, length), length)
    for number, rows in enumerate(cut(columns, episodes)):
        rows = realigned(rows, rows["terminated"].length - 1, ("reward", *END_FLAGS), ["action"])
        yield episode(f"episode {number}", rows, job)


def _read_v1(file: File, job: Job) -> Columns:
    columns = file.columns()
    for name in ("version", "discrete_action", "create_mask", "mask_size"):
        if name in columns:
            job.metadata[name] = columns.pop(name).load().tolist()[0]
    columns = with_roles(columns, job)
    length = count_steps(columns)
    if {"done", "terminated"} <= columns.keys():
        terminals = columns["terminated"].as_flag(length)
        ends = columns["done"].as_flag(length)
        if len((terminals & ~ends).true_rows()):
            job.note("'terminals' was kept only where 'episode_terminals' ends an episode")
        columns["terminated"] = terminals & ends
    flags = pop_flags(columns, length, job)
    if flags is None:
        raise DatasetError("the dataset 'terminals' is missing")
    columns["terminated"], columns["truncated"] = flags
    return columns


def _read_v2(file: File, job: Job) -> Iterator[Segment]:
    keys: dict[int, dict[str, str]] = defaultdict(dict)
    for name in file.names:
        if match := re.fullmatch(r"(\D+)_(\d+)(?:_(\d+))?", name):
            key = match[1] if match[3] is None else f"{match[1]}/_index_{match[3]}"
            keys[int(match[2])][key] = name
    read = [name for names in keys.values() for name in names.values()]
    job.note_unread(file.names, [*read, "columns", "num_episodes", "version"])
    declared = file.column("num_episodes").load().tolist()
    if declared != [len(keys)]:
        raise DatasetError(f"'num_episodes' is {declared}, but the file holds {len(keys)}")
    for number in sorted(keys):
        terminated = bool(file.column(f"terminated_{number}").load().any())
        names = keys[number]
        columns = {key: file.column(name) for key, name in names.items() if key != "terminated"}
        yield episode(
            f"episode {number}", with_roles(columns, job), job, {SOURCE_EPISODE: number}, terminated
        )
