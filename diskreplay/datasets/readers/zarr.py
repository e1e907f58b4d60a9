"""Zarr as Diffusion Policy and UMI write it: `data/<key>` for steps, and `meta/episode_ends`."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import Column, Columns, rows_of, top
from diskreplay.datasets.files.zarr import ZarrFolder
from diskreplay.datasets.job import Job
from diskreplay.datasets.roles import renamed, with_own_names, with_roles
from diskreplay.datasets.segments import Segment, episodes
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import ROLES


def read(path: Path, job: Job) -> Iterator[Segment]:
    """One segment of all the steps."""
    folder = ZarrFolder(path, job, ExitStack())
    data, meta = folder.columns("data"), folder.columns("meta")
    if not data or "episode_ends" not in meta:
        raise DatasetError(
            "this zarr group lacks 'data' or 'meta/episode_ends', so it is not in Diffusion "
            "Policy's layout; put the arrays in the first, and each episode's end in the second"
        )
    job.note_unread(folder.names, ("data", "meta"))
    own = job.describe(folder.attrs())
    ends = _ends(meta.pop("episode_ends"), max(column.length for column in data.values()))
    if "fields" in own:
        columns = with_own_names(data, own["fields"], job)
    else:
        columns = _as_observations(with_roles(data, job))
    # Only if all agree: one longer array may have its extra rows anywhere, as final states are.
    lengths = {column.length for column in columns.values() if column.shape}
    if len(lengths) == 1 and (extra := lengths.pop() - int(ends[-1])) > 0:
        if job.padding != "drop" and (extra == 1 or not ends[0] or ends.sum() == ends[-1] + extra):
            raise DatasetError(
                "'episode_ends' seems to hold last rows, first rows or lengths; make each the row "
                f"after an episode, or pass {option('padding', 'drop')} if it is that"
            )
        job.note(f"skipped the {extra} rows after the last of 'episode_ends'")
        columns = rows_of(columns, 0, int(ends[-1]))
    meta = {str(own.get("labels", {}).get(key, key)): column for key, column in meta.items()}
    if 0 in np.diff(ends, prepend=0):
        job.note("skipped episodes that have no steps")
    yield episodes("data", columns, ends - 1, job, _labels(meta, ends, own.get("unset", {}), job))


def _ends(column: Column, rows: int) -> Array:
    ends = column.load()
    if ends.ndim != 1 or ends.dtype.kind not in "iu" or not len(ends):
        raise DatasetError(f"'episode_ends' is {ends.dtype} of shape {ends.shape}: no list of rows")
    ends = ends.astype(np.int64)
    if (np.diff(ends, prepend=0) < 0).any() or ends[-1] > rows:
        raise DatasetError(f"'episode_ends' must rise, to at most the {rows} rows of 'data'")
    return ends


def _as_observations(columns: Columns) -> Columns:
    """What has no role is part of the observation, unless one array is all of it."""

    def name_of(key: str) -> str:
        if top(key) in ROLES or "obs" in columns or key == "timestamp" or key.startswith("raw_"):
            return key
        follows = key.startswith("next_") and key.removeprefix("next_") in columns
        return f"next_obs/{key.removeprefix('next_')}" if follows else f"obs/{key}"

    return renamed(columns, name_of)


def _labels(meta: Columns, ends: Array, unset: dict[str, Any], job: Job) -> dict[str, Column]:
    """The arrays with a value for each episode, as columns with one for each step."""
    labels = {}
    for name, column in meta.items():
        if job.skips(name, column):
            continue
        if column.squeezed().shape == ends.shape:
            values = column.squeezed().load()
            if name in unset:
                values = np.where(np.isin(range(len(ends)), unset[name]), np.array(None), values)
            labels[name] = Column.per_step(column.name, values, ends - 1)
        else:
            problem = column.problem or "is not one value for each episode"
            job.note(f"skipped 'meta/{name}', which {problem}")
    return labels
