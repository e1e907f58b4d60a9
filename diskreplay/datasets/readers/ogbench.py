"""OGBench: flat arrays with no rewards, whose `terminals` marks each final observation."""

from collections.abc import Iterator

from diskreplay.common.advice import option
from diskreplay.datasets.columns import spans
from diskreplay.datasets.files.npz import NpzFile
from diskreplay.datasets.files.opening import File
from diskreplay.datasets.roles import with_roles
from diskreplay.datasets.segments import Job, Segment, cut, episode

_REQUIRED = {"observations", "actions", "terminals"}


def matches(file: File) -> bool:
    """Whether an npz file has OGBench's keys and no others."""
    allowed = _REQUIRED | {"qpos", "qvel", "button_states"}
    return isinstance(file, NpzFile) and _REQUIRED <= set(file.names) <= allowed


def read(file: File, job: Job) -> Iterator[Segment]:
    """One segment for each trajectory."""
    job.note(
        "read as OGBench, where the row with 'terminals' set holds only a final observation; "
        f"if that row is a step, pass {option('format', 'd4rl')}"
    )
    columns = file.columns()
    length = columns["actions"].length
    ends = columns.pop("terminals").as_flag(length).true_rows()
    for number, rows in enumerate(cut(columns, spans(ends, length))):
        rows["actions"] = rows["actions"].rows(0, rows["actions"].length - 1)
        yield episode(f"trajectory {number}", with_roles(rows, job), job)
