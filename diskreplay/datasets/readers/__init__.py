"""One reader for each format, and the choice between them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from diskreplay.datasets.files import File
from diskreplay.datasets.readers import (
    d3rlpy,
    dreamer,
    flat,
    imitation,
    maniskill,
    minari,
    ogbench,
    robomimic,
    tianshou,
)
from diskreplay.datasets.runs import Job, Run, listed
from diskreplay.errors import DatasetError


class Reader(NamedTuple):
    """Whether a file is of a format, and its steps if so."""

    matches: Callable[[File], bool]
    read: Callable[[File, Job], Iterator[Run]]


# The first match wins. d3rlpy and OGBench files have D4RL's keys too, so that comes last.
READERS = {
    "d3rlpy": Reader(d3rlpy.matches, d3rlpy.read),
    "d3rlpy-shifted": Reader(d3rlpy.matches, d3rlpy.read_shifted),
    "tianshou": Reader(tianshou.matches, tianshou.read),
    "minari": Reader(minari.matches, minari.read),
    "maniskill": Reader(maniskill.matches, maniskill.read),
    "robomimic": Reader(robomimic.matches, robomimic.read),
    "imitation": Reader(imitation.matches, imitation.read),
    "dreamer": Reader(dreamer.matches, dreamer.read),
    "ogbench": Reader(ogbench.matches, ogbench.read),
    "d4rl": Reader(flat.matches, flat.read),
}
ALIASES = {"libero": "robomimic", "drq": "dreamer", "npz": None, "hdf5": None}
"""Other names that `format=` takes. A container's name leaves the layout to be recognised."""


def recognise(file: File, format: str | None) -> str:
    """The name of the file's format, which must be `format` if that is given."""
    found = next(name for name, reader in READERS.items() if reader.matches(file))
    if format is not None and not READERS[format].matches(file):
        raise DatasetError(
            f"this is not a {format} file: its keys are {listed(file.names)}; "
            "leave format= out to have it recognised"
        )
    return format or found
