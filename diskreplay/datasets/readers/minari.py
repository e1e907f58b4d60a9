"""Minari's HDF5 storage, and other files with one `episode_<n>` group for each episode."""

import io
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.datasets.columns import MAX_ROW_BYTES, Series
from diskreplay.datasets.files import File, parse_json, read_json
from diskreplay.datasets.hdf5 import RAGGED, Hdf5File
from diskreplay.datasets.segments import Job, Segment, episode, with_roles
from diskreplay.datasets.spaces import compact, leaves
from diskreplay.errors import DatasetError
from diskreplay.storage.layout import Array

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
            # By shape, since sets from before JPEG frames lack the key that turns them off.
            if key in columns and len(columns[key].shape) in (1, 2):
                columns[key] = _decoded(columns[key], shape)
            elif key in columns and columns[key].shape[1:] == (*shape, 1):  # Grey JPEG frames.
                columns[key] = replace(columns[key], shape=columns[key].shape[:3])
        for column in columns.values():
            if not images and _holds_jpeg(column):
                raise DatasetError(
                    f"{column.name!r} holds JPEG frames, whose shape is in metadata.json; "
                    "put that file beside main_data.hdf5"
                )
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


def _holds_jpeg(column: Series) -> bool:
    is_bytes = len(column.shape) == 2 if column.dtype == np.uint8 else column.problem == RAGGED
    if not is_bytes or not column.length:
        return False
    return np.asarray(column.read(0, 1)[0]).tobytes().startswith(b"\xff\xd8\xff\xe0\x00\x10JFIF")


def _decoded(column: Series, shape: tuple[int, ...]) -> Series:
    if min(shape) < 1 or math.prod(shape) > MAX_ROW_BYTES:
        raise DatasetError(f"the space of {column.name!r} declares frames of shape {shape}")

    def read(start: int, stop: int) -> Array:
        return np.stack([_decode(column.name, data, shape) for data in column.read(start, stop)])

    return Series(column.name, (column.length, *shape), np.dtype(np.uint8), read)


def _decode(name: str, data: Array, shape: tuple[int, ...]) -> Array:
    try:
        from PIL import Image
    except ImportError as error:
        raise DatasetError("JPEG frames need Pillow: pip install 'diskreplay[images]'") from error
    try:
        image = Image.open(io.BytesIO(np.asarray(data).tobytes()), formats=["JPEG"])
        if image.size != (shape[1], shape[0]):
            raise ValueError(f"it is {image.height} by {image.width}")
        return np.asarray(image).reshape(shape)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DatasetError(f"a frame of {name!r} is no JPEG of shape {shape} ({error})") from error
