"""Files that a library writes by rules of its own: d3rlpy, Tianshou, imitation, OGBench, ALOHA."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.datasets import segments
from diskreplay.datasets.checks import malformed
from diskreplay.datasets.columns import NO_ROWS, Column
from diskreplay.datasets.files.file import File
from diskreplay.datasets.files.images import from_opencv
from diskreplay.datasets.files.npz import NpzFile
from diskreplay.datasets.job import Job
from diskreplay.datasets.roles import with_roles
from diskreplay.datasets.rules.padding import one_episode
from diskreplay.datasets.segments import SOURCE_EPISODE, Segment, count_steps, episode, episodes
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS

_D3RLPY_2 = {"columns", "num_episodes"}
_OGBENCH = {"observations", "actions", "terminals"}
_TIANSHOU = ("maxsize", "stack_num", "last_index", "options", "buffers", "buffer_num", "weight")
_MARKS_EPISODES = re.compile("done|termin|trunc|timeout|episode|index|mask", re.IGNORECASE)


def is_d3rlpy(file: File) -> bool:
    names = set(file.names)
    return names >= _D3RLPY_2 or not names.isdisjoint(("episode_terminals", "discrete_action"))


def d3rlpy(file: File, job: Job) -> Iterator[Segment]:
    """Flat arrays in version 1, and arrays numbered by episode in version 2."""
    job.describe(file.attrs())
    is_2 = set(file.names) >= _D3RLPY_2 and job.format != "d3rlpy-shifted"
    return _d3rlpy_2(file, job) if is_2 else _d3rlpy_1(file, job)


def _d3rlpy_1(file: File, job: Job) -> Iterator[Segment]:
    columns = file.columns()
    for name in ("version", "discrete_action", "create_mask", "mask_size"):
        if name in columns:
            job.metadata[name] = columns.pop(name).load().tolist()[0]
    length = count_steps(columns := with_roles(columns, job))
    if {"done", "terminated"} <= columns.keys():
        terminals, ends = (columns[role].true_rows(length) for role in ("terminated", "done"))
        if len(kept := np.intersect1d(terminals, ends)) < len(terminals):
            job.note("'terminals' was kept only where 'episode_terminals' ends an episode")
        columns["terminated"] = Column.flag(columns["terminated"].name, kept, length)
    lasts = np.union1d(segments.flagged_rows(columns, length), [length - 1])
    if job.format == "d3rlpy-shifted":
        yield segments.observed(file.path.name, columns, lasts, job, ("reward", *FLAGS), NO_ROWS)
        return
    if "version" not in file.names and job.format is None:
        advice = (
            "the file has no 'version', and d3rlpy before 1.1 took a step's reward from the row "
            f"after; pass {option('format', 'd3rlpy-shifted')} to do so, or "
            f"{option('format', 'd3rlpy')} not to"
        )
        # No step comes before an episode's first row, so a shifted file has no reward there.
        rewards, firsts = columns.get("reward"), np.append(0, lasts[:-1] + 1)
        if rewards and rewards.length == length > 0 and not rewards.take(firsts).any():
            raise DatasetError(advice)
        job.note(f"{advice}; episodes start with a reward, so it was not done")
    yield segments.flagged(file.path.name, columns, job)


def _d3rlpy_2(file: File, job: Job) -> Iterator[Segment]:
    keys: dict[int, dict[str, str]] = defaultdict(dict)
    for name in file.names:
        if match := re.fullmatch(r"(\D+)_(\d+)(?:_(\d+))?", name):
            keys[int(match[2])][f"{match[1]}/_index_{match[3]}" if match[3] else match[1]] = name
        else:
            job.note_unread([name], [*_D3RLPY_2, "version"])
    if (declared := file.column("num_episodes").load().tolist()) != [len(keys)]:
        raise DatasetError(f"'num_episodes' is {declared}, but the file holds {len(keys)}")
    for number, names in sorted(keys.items()):
        columns = {key: file.column(name) for key, name in names.items() if key != "terminated"}
        length = count_steps(columns := with_roles(columns, job))
        is_set = file.column(f"terminated_{number}").load().any()
        last = np.array([length - 1]) if is_set else NO_ROWS
        columns.setdefault("terminated", Column.flag("terminated", last, length))
        yield episode(f"episode {number}", columns, job, {SOURCE_EPISODE: number})


def is_tianshou(file: File) -> bool:
    return not isinstance(file, NpzFile) and "_meta" in file.names


def tianshou(file: File, job: Job) -> Iterator[Segment]:
    """`save_hdf5` writes one ring of rows, or one for each env. Each is read oldest first."""
    attrs = file.attrs()
    job.metadata.update({key: attrs[key] for key in ("maxsize", "stack_num") if key in attrs})
    if attrs.get("stack_num", 1) != 1:
        job.note(f"frames are stored singly; read them with stack={attrs['stack_num']}")
    if "weight" in file.names:
        job.note("skipped the priorities, which are pickled")
    job.note_unread((name for name in (*file.names, *attrs) if name[0] != "_"), _TIANSHOU)
    if not (columns := with_roles(file.columns("_meta"), job)):
        return
    size = count_steps(columns)
    for number, (first, head, end) in enumerate(_rings(file, attrs)):
        are_rows = all(isinstance(row, int) for row in (first, head, end))
        if not (are_rows and 0 <= first <= head <= end <= size):
            raise DatasetError(
                f"buffer {number} claims rows {first} to {end}, of {size}, at {head}"
            )
        rows = {name: column.fitting(size) for name, column in columns.items()}
        rows = {name: c.rows(head, end).then(c.rows(first, head)) for name, c in rows.items()}
        segment = segments.flagged(f"buffer {number}", rows, job)
        if first < head < end:  # A ring that has turned may have evicted the start of an episode.
            segment.marks["lacks_start"] = np.array([0])
        yield segment


def _rings(file: File, attrs: dict[str, Any]) -> list[tuple[Any, Any, Any]]:
    """Each ring's first row, the row that it writes next, and the end of its valid rows."""
    if "_offset" not in file.names:
        return [(0, attrs.get("_insertion_idx", attrs.get("_index")), attrs.get("_size"))]
    lists = [file.column(n).load().ravel().tolist() for n in ("_offset", "_lengths", "last_index")]
    with malformed("'_lengths'"):
        return [(at, newest + 1 if n else at, at + n) for at, n, newest in zip(*lists, strict=True)]


def imitation(file: File, job: Job) -> Iterator[Segment]:
    """Flat arrays with each episode's final observation, and the `indices` that split them."""
    job.describe(file.attrs())
    columns = file.columns()
    indices = columns.pop("indices").load().ravel()
    terminal = columns.pop("terminal").load().ravel() if "terminal" in columns else None
    roles = {role: key for role, key in job.roles.items() if key != "terminal"}
    length = count_steps(columns := with_roles(columns, replace(job, roles=roles)))
    are_whole = indices.dtype.kind in "iuf" and not (indices % 1 != 0).any()
    if not are_whole or (edges := [0, *map(int, indices), length]) != sorted(edges):
        raise DatasetError(f"'indices' should be whole numbers that rise to at most {length}")
    if terminal is not None and len(terminal) != len(edges) - 1:
        raise DatasetError(f"'terminal' has {len(terminal)} rows for {len(edges) - 1} episodes")
    lasts, terminates = np.array(edges[1:]) - 1, job.roles.get("terminated", True)
    if terminal is not None and terminates and not job.roles.get("truncated"):
        rows = lasts[(terminal != 0) & (np.diff(edges) > 0)]
        columns.setdefault("terminated", Column.flag("terminal", rows, length))
    yield episodes(file.path.name, segments.with_next_states(columns, lasts), lasts, job)


def is_ogbench(file: File) -> bool:
    allowed = _OGBENCH | {"qpos", "qvel", "button_states"}
    return isinstance(file, NpzFile) and _OGBENCH <= set(file.names) <= allowed


def ogbench(file: File, job: Job) -> Iterator[Segment]:
    """Flat arrays with no rewards, whose `terminals` marks each final observation."""
    job.note(
        "read as OGBench, where the row with 'terminals' set holds only a final observation; "
        f"if that row is a step, pass {option('format', 'd4rl')}"
    )
    length = file.column("actions").length
    finals = np.union1d(file.column("terminals").true_rows(length), [length - 1])
    columns = with_roles(file.columns(without=["terminals"]), job)
    yield segments.observed(file.path.name, columns, finals, job)


def is_aloha(file: File) -> bool:
    """Whether the file has ALOHA's keys, and is not a flat file of many episodes with the same."""
    if isinstance(file, NpzFile) or "action" not in file.names:
        return False
    is_one = not any(map(_MARKS_EPISODES.search, file.names))
    return "qpos" in file.members("observations") and (is_one or "sim" in file.attrs())


def aloha(file: File, job: Job) -> Iterator[Segment]:
    """The file's one episode, with its attributes as labels."""
    labels = segments.number_label(file.path.name) | file.attrs()
    columns = with_roles(file.columns(without=["compress_len"]), job)
    # The recorder that sets `compress` hands RGB frames to OpenCV, which takes them for BGR.
    is_swapped = labels.pop("compress", False)
    for name, column in columns.items():
        if column.compress == "jpeg" and column.shape[3] == 3:
            job.note(
                "the attribute 'compress' marks ALOHA's recorder, whose JPEGs have red and blue "
                "exchanged, so they are exchanged back, as in its loader; "
                f"{option('format', 'd4rl')} reads them as a picture viewer does"
                if is_swapped
                else "JPEG frames are read as a picture viewer shows them; if RGB frames were "
                "saved through OpenCV, red and blue are exchanged, and setting the files' "
                "attribute 'compress' undoes that"
            )
            columns[name] = from_opencv(column) if is_swapped else column
    if fps := labels.get("fps") or labels.get("frame_rate"):
        job.metadata["fps"] = fps
    yield one_episode(file.path.name, columns, job, labels)
