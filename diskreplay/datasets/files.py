"""Opening a source's file by what it holds."""

import json
from pathlib import Path
from typing import Any

import h5py

from diskreplay.datasets.hdf5 import Hdf5File
from diskreplay.datasets.npz import NpzFile
from diskreplay.errors import DatasetError

File = Hdf5File | NpzFile

_MAX_JSON_BYTES = 256 << 20
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the data",
    b"\x80": "a pickle, which is never loaded; save its arrays with numpy.savez",
    b"\x93NUMPY": "a single .npy array; save all the arrays together with numpy.savez",
    b"\x1f\x8b": "gzipped; unpack it first",
    b"<": "a web page, which a failed download often leaves; fetch it again",
}


def open_file(path: Path) -> File:
    """Open an HDF5 or npz file, whatever its name."""
    if not path.is_file():
        raise DatasetError("this is not a regular file")
    with path.open("rb") as stream:
        head = stream.read(32)
    if head.startswith(b"PK"):
        return NpzFile(path)
    if h5py.is_hdf5(path):
        return Hdf5File(path)
    for start, description in _LOOKALIKES.items():
        if head.startswith(start):
            raise DatasetError(f"this file is {description}")
    raise DatasetError("this file is neither HDF5 nor npz" if head else "this file is empty")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file beside the data; empty if there is no such file."""
    if not path.is_file():
        return {}
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise DatasetError(f"{path.name} is over {_MAX_JSON_BYTES >> 20} MiB")
    return parse_json(path.read_bytes(), path.name)


def parse_json(text: Any, what: str) -> dict[str, Any]:
    """The JSON object in `text`."""
    try:
        value = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise DatasetError(f"{what} is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise DatasetError(f"{what} is not a JSON object")
    return value
