"""A module for each format, with `matches(file)` and `read(file, job)`, and the choice of one.

An import may call `read` twice: to learn the fields and count the steps, and then to store them. So
`read` should leave the reading of values to its columns, which are read in order.

`flat` takes every file that no other reader does, with the help of `boundaries`, `numbered` and
`stacked`.
"""

from pathlib import Path
from types import ModuleType

from diskreplay.common.advice import option
from diskreplay.datasets.files.opening import File
from diskreplay.datasets.readers import (
    aloha,
    d3rlpy,
    dreamer,
    flat,
    imitation,
    lerobot,
    maniskill,
    minari,
    minari_arrow,
    ogbench,
    rlds,
    robomimic,
    table,
    tianshou,
    zarr,
)
from diskreplay.datasets.segments import listed
from diskreplay.errors import DatasetError

# The first match wins. d3rlpy and OGBench files have D4RL's keys too, so that comes last.
READERS = {
    "d3rlpy": d3rlpy,
    "d3rlpy-shifted": d3rlpy,
    "tianshou": tianshou,
    "minari": minari,
    "maniskill": maniskill,
    "robomimic": robomimic,
    "libero": robomimic,
    "imitation": imitation,
    "dreamer": dreamer,
    "ogbench": ogbench,
    "aloha": aloha,
    "d4rl": flat,
    "episode-major": flat,
    "time-major": flat,
}
FOLDER_READERS: dict[str, ModuleType] = {
    "lerobot": lerobot,
    "zarr": zarr,
    "rlds": rlds,
    "minari": minari_arrow,
    "table": table,
}
"""Formats that span a folder. Their `matches` and `read` take a `Path` in place of an open file.

`matches` is asked of any folder or file, and must need no extra. A zip that none of them takes as
it is gets unpacked, and they are asked again.
"""
FORMATS = tuple({**FOLDER_READERS, **READERS})
ALIASES = {"parquet": "table", "rllib": "table", "npz": None, "hdf5": None}
"""Other names that `format=` takes. A container's name leaves the layout to be recognised."""


def folder_format(path: Path) -> str | None:
    """The name of the format that takes this path whole, if any does."""
    return next((name for name, reader in FOLDER_READERS.items() if reader.matches(path)), None)


def recognise(file: File, format: str | None) -> str:
    """The name of the file's format, which must be `format` if that is given."""
    found = next(name for name, reader in READERS.items() if reader.matches(file))
    if format is not None and not (format in READERS and READERS[format].matches(file)):
        raise DatasetError(
            f"this is not a {format} file: its keys are {listed(file.names)}; "
            f"leave {option('format')} out to have it recognised"
        )
    return format or found
