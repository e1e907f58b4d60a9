"""Minari's HDF5 storage, and other files with one `episode_<n>` group for each episode."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.datasets.columns import MAX_ROW_BYTES, TEXT, Series
from diskreplay.datasets.files import File, parse_json, read_json
from diskreplay.datasets.hdf5 import RAGGED, Hdf5File
from diskreplay.datasets.segments import Job, Segment, episode, with_roles
from diskreplay.datasets.spaces import Space, compact, leaves, shape_of
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

_SPACES = {"observations": "observation_space", "actions": "action_space"}
_NO_LABELS = ("id", "total_steps", *(f"rewards_{f}" for f in ("sum", "mean", "std", "min", "max")))


def matches(file: File) -> bool:
    """Whether there are `episode_<n>` groups."""
    return isinstance(file, Hdf5File) and bool(file.numbered("", "episode"))


def read(file: File, job: Job) -> Iterator[Segment]:
    """One segment for each episode."""
    assert isinstance(file, Hdf5File)
    metadata = file.attrs()
    if file.path.name == "main_data.hdf5":
        metadata |= read_json(file.path.with_name("metadata.json"))
    names = file.numbered("", "episode")
    images = {
        name: shape_of(space)
        for name, space in read_metadata(metadata, len(names), job).items()
        if space.get("dtype") == "uint8" and len(space.get("shape", ())) in (2, 3)
    }
    job.note_unread(file.names, names)
    for name in names:
        columns = file.columns(name)
        for key, shape in images.items():
            # By shape, since sets from before JPEG frames lack the key that turns them off.
            if key in columns and len(columns[key].shape) in (1, 2):
                columns[key] = _frames(columns[key], shape)
        for column in columns.values():
            if not images and _holds_jpeg(column):
                raise DatasetError(
                    f"{column.name!r} holds JPEG frames, whose shape is in metadata.json; "
                    "put that file beside main_data.hdf5"
                )
        segment = episode(name, with_roles(columns, job), job)
        yield replace(segment, labels=file.attrs(name, without=_NO_LABELS))


def episode_labels(facts: dict[str, Any]) -> dict[str, Any]:
    """An episode's own metadata, less what Minari derives from its rows."""
    return {key: value for key, value in facts.items() if key not in _NO_LABELS}


def read_metadata(metadata: dict[str, Any], episodes: int, job: Job) -> dict[str, Space]:
    """Keep a dataset's metadata, and return the innermost space of each key."""
    spaces = {}
    for key, entry in _SPACES.items():
        if entry not in metadata:
            continue
        try:
            metadata[entry] = compact(parse_json(metadata[entry], entry))
            for name, space in leaves(metadata[entry], key):
                np.empty((0, *shape_of(space)))  # Raises unless that is a shape.
                spaces[name] = space
        except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise DatasetError(f"{entry} is not a space as Minari writes it ({error})") from error
    job.metadata.update(metadata)
    if (declared := metadata.get("total_episodes", episodes)) != episodes:
        job.note(f"the metadata counts {declared} episodes, but there are {episodes}")
    return (
        {} if metadata.get("flattened_observation") or metadata.get("flattened_action") else spaces
    )


def _holds_jpeg(column: Series) -> bool:
    is_bytes = len(column.shape) == 2 if column.dtype == np.uint8 else column.problem == RAGGED
    if not is_bytes or not column.length:
        return False
    return np.asarray(column.read(0, 1)[0]).tobytes().startswith(b"\xff\xd8\xff\xe0\x00\x10JFIF")


def _frames(column: Series, shape: tuple[int, ...]) -> Series:
    if min(shape) < 1 or math.prod(shape) > MAX_ROW_BYTES:
        raise DatasetError(f"the space of {column.name!r} declares frames of shape {shape}")

    def read(start: int, stop: int) -> Array:
        return np.array([np.asarray(data).tobytes() for data in column.read(start, stop)], TEXT)

    return Series(column.name, (column.length, *shape), np.dtype(np.uint8), read, compress="jpeg")
