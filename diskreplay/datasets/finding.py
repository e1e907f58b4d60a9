"""The parts that a source is made of: its files, or folders that one reader takes whole."""

import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diskreplay.datasets.columns import MAX_DEPTH, reading
from diskreplay.datasets.npz import DAMAGE
from diskreplay.datasets.readers import folder_format
from diskreplay.datasets.readers.dreamer import in_chains
from diskreplay.datasets.segments import Job, listed
from diskreplay.errors import DatasetError

_ARRAYS = (".npz", ".h5", ".hdf5", ".hdf")
_MAX_MEMBERS = 2_000_000


def find_parts(source: Path, job: Job) -> tuple[Path, list[Path]]:
    """The source, unpacked if it is a zipped folder, and its parts in natural order."""
    source.stat()
    if not folder_format(source) and _is_zipped_folder(source):
        source = _unpacked(source, job.scratch / "unpacked")
    if not source.is_dir():
        return source, [source]
    found = list(_walk(source, 0))
    parts = [path for path in found if path.is_dir() or path.suffix.lower() in _ARRAYS]
    if not parts:
        raise DatasetError(
            f"the folder holds no .npz, .h5 or .hdf5 file, only {listed([p.name for p in found])}; "
            "give a dataset's file or folder, or a folder of such files"
        )
    if own := [path for path in parts if path.parent == source and not path.is_dir()]:
        if others := {path.relative_to(source).parts[0] for path in set(parts).difference(own)}:
            job.note(
                f"skipped the subfolders {listed(sorted(others))}, since the folder has files of "
                "its own; import each by itself, and merge the stores"
            )
        parts = own
    job.in_folder = parts[0].name != "main_data.hdf5" and not parts[0].is_dir()
    return source, in_chains(parts)


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    if folder_format(folder):
        yield folder
    elif (folder / "main_data.hdf5").is_file():
        yield folder / "main_data.hdf5"
    elif (folder / "data" / "main_data.hdf5").is_file():
        yield folder / "data" / "main_data.hdf5"
    elif depth > MAX_DEPTH:
        raise DatasetError(f"folders are nested over {MAX_DEPTH} deep")
    else:
        for path in sorted(folder.iterdir(), key=_natural):
            if path.name.startswith((".", "__MACOSX")):
                continue
            if not path.is_dir():
                yield path
            elif not folder.resolve().is_relative_to(path.resolve()):  # A link back up is a loop.
                yield from _walk(path, depth + 1)


def _natural(path: Path) -> list[Any]:
    parts = re.split(r"(\d+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _is_zipped_folder(path: Path) -> bool:
    """An npz is a zip too, and so are the files of `torch.save` and of spreadsheets."""
    if not path.is_file() or path.suffix == ".npz" or not zipfile.is_zipfile(path):
        return False
    with reading("the zip directory", DAMAGE), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if path.suffix.lower() == ".zip":
        return not all(name.endswith(".npy") and "/" not in name for name in names)
    return not any(name.endswith((".npy", "/data.pkl", "[Content_Types].xml")) for name in names)


def _unpacked(path: Path, folder: Path) -> Path:
    """`extractall` makes no links, stays in the folder, and holds a member to its declared size."""
    folder.mkdir()
    with reading("the zip", DAMAGE), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        size, free = sum(m.file_size for m in members), shutil.disk_usage(folder).free
        if size > free or len(members) > _MAX_MEMBERS:
            raise DatasetError(
                f"the zip holds {len(members):,} files of {size:,} bytes, where at most "
                f"{_MAX_MEMBERS:,} files and the {free:,} free bytes can be unpacked"
            )
        archive.extractall(folder)
    inside = [name for name in os.listdir(folder) if not name.startswith((".", "__MACOSX"))]
    return folder / inside[0] if len(inside) == 1 else folder
