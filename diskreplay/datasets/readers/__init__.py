"""The formats, each with a way to recognise it and a way to `read` its segments.

An import may call `read` twice: to learn the fields and count the steps, and then to store them. So
`read` should leave the reading of values to its columns, which are read in order.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from diskreplay.common.advice import option
from diskreplay.datasets.checks import listed, needing
from diskreplay.datasets.files.file import File
from diskreplay.datasets.job import Job
from diskreplay.datasets.readers import (
    dreamer,
    flat,
    groups,
    libraries,
    minari_arrow,
    rlds,
    table,
    zarr,
)
from diskreplay.datasets.segments import Segment
from diskreplay.errors import DatasetError


class Reader(NamedTuple):
    matches: Callable[[Any], object]
    read: Callable[[Any, Job], Iterator[Segment]]


def _is_lerobot(path: Path) -> bool:
    """If `info.json` is lost, the list of tasks still tells."""
    names = ("info.json", "tasks.jsonl", "tasks.parquet")
    return any((path / "meta" / name).is_file() for name in names)


def _read_lerobot(path: Path, job: Job) -> Iterator[Segment]:
    with needing("lerobot"):
        from diskreplay.datasets.readers.lerobot import segments
    return segments(path, job)


_D3RLPY = Reader(libraries.is_d3rlpy, libraries.d3rlpy)
_ROBOMIMIC = Reader(lambda file: groups.numbered(file, "data", "demo"), groups.robomimic)
_ANY = Reader(lambda file: True, groups.any_file)
READERS = {
    "d3rlpy": _D3RLPY,
    "d3rlpy-shifted": _D3RLPY,
    "tianshou": Reader(libraries.is_tianshou, libraries.tianshou),
    "minari": Reader(lambda file: groups.numbered(file, "", "episode"), groups.minari),
    "maniskill": Reader(lambda file: groups.numbered(file, "", "traj"), groups.maniskill),
    "robomimic": _ROBOMIMIC,
    "libero": _ROBOMIMIC,
    "imitation": Reader(lambda file: {"acts", "indices"} <= {*file.names}, libraries.imitation),
    "dreamer": Reader(dreamer.matches, dreamer.read),
    "ogbench": Reader(libraries.is_ogbench, libraries.ogbench),
    "aloha": Reader(libraries.is_aloha, libraries.aloha),
    "d4rl": _ANY,
    "episode-major": _ANY,
    "time-major": _ANY,
}
"""Formats of an open HDF5 or npz file. The first match wins, since several have D4RL's keys."""
FOLDER_READERS = {
    "lerobot": Reader(_is_lerobot, _read_lerobot),
    "zarr": Reader(zarr.matches, zarr.read),
    "rlds": Reader(rlds.matches, rlds.read),
    "minari": Reader(minari_arrow.matches, minari_arrow.read),
    "table": Reader(table.matches, table.read),
}
"""Formats that take a `Path`. `matches` is asked of any folder or file, and must need no extra."""
FORMATS = tuple({**FOLDER_READERS, **READERS})
ALIASES = {"parquet": "table", "rllib": "table", "npz": None, "hdf5": None}
"""Other names that `format=` takes. A container's name leaves the layout to be recognised."""


def folder_format(path: Path) -> str | None:
    """The name of the format that takes this path whole, if any does."""
    return next((name for name, reader in FOLDER_READERS.items() if reader.matches(path)), None)


def recognise(file: File, format: str | None) -> str:
    """The name of the file's format, which must be `format` if that is given."""
    format = format or ("d4rl" if flat.is_exported(file) else None)
    for name, reader in READERS.items():
        if format in (None, name) and reader.matches(file):
            return name
    raise DatasetError(
        f"this is not a {format} file: its keys are {listed(file.names)}; "
        f"leave {option('format')} out to have it recognised"
    )
