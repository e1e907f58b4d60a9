"""Opening an HDF5 or npz file by what it holds."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import h5py
from natsort import natsort_keygen

from diskreplay.common.advice import option
from diskreplay.datasets.files.hdf5 import Hdf5File
from diskreplay.datasets.files.lookalikes import check_file
from diskreplay.datasets.files.npz import NpzFile
from diskreplay.errors import DatasetError

File = Hdf5File | NpzFile

natural_key = natsort_keygen(str)
"""A key that sorts "2" before "10"."""


def open_file(path: Path, skips: Callable[[str], bool], note: Callable[[str], None]) -> File:
    """Open an HDF5 or npz file, whatever its name. `skips` tells the keys that are not wanted."""
    if path.is_dir():
        return NpzFile(path)
    if not path.is_file():
        raise DatasetError("this is not a regular file")
    if h5py.is_hdf5(path):
        return Hdf5File(path, skips, note)
    head = check_file(path)
    if head.startswith(b"PK"):
        return NpzFile(path)
    if head.startswith(b"\x1f\x8b"):
        raise DatasetError("this file is gzipped; unpack it first")
    raise DatasetError(
        "this file is neither HDF5 nor npz; if it is CSV or JSON Lines, pass "
        + option("format", "table")
    )


def is_array_file(path: Path) -> bool:
    """Whether the file is HDF5 or npz."""
    return bool(h5py.is_hdf5(path)) or zipfile.is_zipfile(path)
