"""Minari's HDF5 storage, and other files with one `episode_<n>` group for each episode."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from diskreplay.datasets.files import File, parse_json, read_json
from diskreplay.datasets.hdf5 import Hdf5File
from diskreplay.datasets.segments import Job, Segment, episode, with_roles
from diskreplay.datasets.spaces import compact, leaves
from diskreplay.errors import DatasetError

_SPACES = {"observations": "observation_space", "actions": "action_space"}


def matches(file: File) -> bool:
    """Whether there are `episode_<n>` groups."""
    return isinstance(file, Hdf5File) and bool(file.numbered("", "episode"))


def read(file: File, job: Job) -> Iterator[Segment]:
    """One segment for each episode."""
    assert isinstance(file, Hdf5File)
    metadata = file.attrs()
    if file.path.name == "main_data.hdf5":
        metadata |= read_json(file.path.with_name("metadata.json"))
    images = _read_spaces(metadata)
    job.metadata.update(metadata)
    names = file.numbered("", "episode")
    _check_totals(metadata, names, job)
    job.note_unread(file.names, names)
    for name in names:
        columns = file.columns(name)
        for key, shape in images.items():
            if key in columns and columns[key].shape[1:] == (*shape, 1):  # Grey JPEG frames.
                columns[key] = replace(columns[key], shape=columns[key].shape[:3])
            elif key in columns and columns[key].shape[1:] != shape:
                raise DatasetError(f"{key!r} of {name} does not hold frames of shape {shape}")
        if any(attr == "seed" or attr.startswith("options") for attr in file.attr_names(name)):
            job.note("skipped each episode's seed and reset options")
        yield episode(name, with_roles(columns, job), job)


def _read_spaces(metadata: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Parse the spaces in place, and return the shape of each key that may hold JPEG frames."""
    images = {}
    for key, entry in _SPACES.items():
        if entry not in metadata:
            continue
        try:
            metadata[entry] = compact(parse_json(metadata[entry], entry))
            for name, space in leaves(metadata[entry], key):
                if space.get("dtype") == "uint8" and len(space.get("shape", ())) in (2, 3):
                    images[name] = tuple(int(size) for size in space["shape"])
        except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise DatasetError(f"{entry} is not a space as Minari writes it ({error})") from error
    if metadata.get("flattened_observation") or metadata.get("flattened_action"):
        return {}
    return images


def _check_totals(metadata: dict[str, Any], names: list[str], job: Job) -> None:
    declared = metadata.get("total_episodes", len(names))
    if declared != len(names):
        job.note(f"the metadata counts {declared} episodes, but the file holds {len(names)}")
