"""The formats, each with a way to recognise it and a way to read its segments.

An import reads twice: to learn the fields and count the steps, and then to store them. So a reader
should leave the reading of values to its columns.
"""

import re
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from diskreplay.common.advice import option
from diskreplay.datasets.checks import is_json_list, listed, needing, starts_with
from diskreplay.datasets.files.file import File
from diskreplay.datasets.job import Job
from diskreplay.datasets.readers import dreamer, flat, groups, libraries
from diskreplay.datasets.segments import Segment
from diskreplay.errors import DatasetError

READERS: dict[str, tuple[Callable[[Any], object], Callable[[Any, Job], Iterator[Segment]]]] = {
    "d3rlpy": (libraries.is_d3rlpy, libraries.d3rlpy),
    "d3rlpy-shifted": (libraries.is_d3rlpy, libraries.d3rlpy),
    "tianshou": (libraries.is_tianshou, libraries.tianshou),
    "minari": (lambda file: groups.numbered(file, "", "episode"), groups.minari),
    "maniskill": (lambda file: groups.numbered(file, "", "traj"), groups.maniskill),
    "robomimic": (lambda file: groups.numbered(file, "data", "demo"), groups.robomimic),
    "libero": (lambda file: groups.numbered(file, "data", "demo"), groups.robomimic),
    "imitation": (lambda file: {"acts", "indices"} <= {*file.names}, libraries.imitation),
    "dreamer": (dreamer.matches, dreamer.read),
    "ogbench": (libraries.is_ogbench, libraries.ogbench),
    "aloha": (libraries.is_aloha, libraries.aloha),
    **dict.fromkeys(("d4rl", "episode-major", "time-major"), (bool, groups.any_file)),
}
"""Formats of an open HDF5 or npz file. The first match wins, since several have D4RL's keys."""
_EXTRAS = {
    "lerobot": "lerobot",
    "zarr": "zarr",
    "rlds": "rlds",
    "minari": "tables",
    "table": "tables",
}
"""The formats that take a path, each in a module of its name, and the extra that each needs."""
FORMATS = tuple({**_EXTRAS, **READERS})
ALIASES = {"parquet": "table", "rllib": "table", "npz": None, "hdf5": None}
"""Other names that `format=` takes. A container's name leaves the layout to be recognised."""
SUFFIX = re.compile(
    r"(?i)\.((?P<arrays>npz|h5|hdf5?)"
    r"|parquet|pq|arrow|feather|(csv|tsv|jsonl|ndjson)(\.gz|\.bz2|\.zst)?)$"
)
"""Those of data files. Any but that of `arrays` is a table's."""


def path_format(path: Path) -> str | None:
    """The format that takes this path whole, if any. A table counts even if it is absent."""
    if not path.is_dir():
        match = SUFFIX.search(path.name)
        is_table = (match and not match["arrays"]) or is_json_list(path)
        starts = rb'PAR1|\{"type": ?"(Sample|MultiAgent)Batch"'
        return "table" if is_table or starts_with(path, starts) else None
    if any((path / "meta" / n).is_file() for n in ("info.json", "tasks.jsonl", "tasks.parquet")):
        return "lerobot"
    if (path / ".zgroup").is_file() or (path / "zarr.json").is_file():
        return "zarr"
    if (path / "features.json").is_file() and (path / "dataset_info.json").is_file():
        return "rlds"
    is_minari = starts_with(
        path / "metadata.json", rb'.*"data_format": ?"(arrow|parquet)"', 1 << 28
    )
    return "minari" if is_minari else None


def read_path(format: str, path: Path, job: Job) -> Iterator[Segment]:
    with needing(_EXTRAS[format]):
        reader = import_module(f"{__name__}.{format}")
    yield from reader.read(path, job)


def recognise(file: File, format: str | None) -> str:
    """The name of the file's format, which must be `format` if that is given."""
    format = format or ("d4rl" if flat.is_exported(file) else None)
    for name, (matches, _) in READERS.items():
        if format in (None, name) and matches(file):
            return name
    raise DatasetError(
        f"this is not a {format} file: its keys are {listed(file.names)}; "
        f"leave {option('format')} out to have it recognised"
    )
