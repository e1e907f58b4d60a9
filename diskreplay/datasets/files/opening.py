"""Opening an HDF5 or npz file by what it holds, and saying what any other file is."""

import re
import zipfile
from pathlib import Path
from typing import Any

import h5py

from diskreplay.datasets.files.hdf5 import Hdf5File
from diskreplay.datasets.files.npz import NpzFile
from diskreplay.errors import DatasetError

File = Hdf5File | NpzFile

SAVE_ARRAYS = (
    "load it yourself, and save its arrays with numpy.savez or pass them to ReplayBuffer.extend"
)
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the data",
    rb"\x80|\([dl]p0\n": f"a pickle, which is never loaded since it can run code; {SAVE_ARRAYS}",
    rb"PK.{28}[^/]{1,255}/data\.pkl": f"a pickle from torch.save, never loaded; {SAVE_ARRAYS}",
    rb"PK.{28}(\[Content_Types|_rels/|docProps/|xl/|mimetype)": "a spreadsheet; save it as CSV",
    rb"\x93NUMPY": "a single .npy array; give the folder with all of them, or use numpy.savez",
    rb"\s*<": "a web page, which a failed download often leaves; fetch it again",
    rb"\s*\[\s*\{": "one JSON list; save it as JSON Lines: to_json(orient='records', lines=True)",
    rb".{257}ustar": "a tar archive; unpack it first",
}


def natural_key(name: object) -> list[Any]:
    """A key that sorts "2" before "10"."""
    parts = re.split(r"(\d+)", str(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def open_file(path: Path) -> File:
    """Open an HDF5 or npz file, whatever its name."""
    if path.is_dir():
        return NpzFile(path)
    if not path.is_file():
        raise DatasetError("this is not a regular file")
    with path.open("rb") as stream:
        head = stream.read(4096)
    if h5py.is_hdf5(path):
        return Hdf5File(path)
    refuse_lookalike(head)
    if head.startswith(b"PK"):
        return NpzFile(path)
    if head.startswith(b"\x1f\x8b"):
        raise DatasetError("this file is gzipped; unpack it first")
    raise DatasetError(
        "this file is neither HDF5 nor npz; if it is CSV or JSON Lines, pass format='table'"
    )


def is_array_file(path: Path) -> bool:
    """Whether the file is HDF5 or npz."""
    return bool(h5py.is_hdf5(path)) or zipfile.is_zipfile(path)


def refuse_lookalike(head: bytes) -> None:
    """Say what a file is that starts so, if it is of a kind that is never read."""
    if not head:
        raise DatasetError("this file is empty")
    for pattern, description in _LOOKALIKES.items():
        if re.match(pattern, head, re.DOTALL):
            raise DatasetError(f"this file is {description}")
