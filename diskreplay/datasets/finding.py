"""The parts that a source is made of: its files, or folders that one reader takes whole."""

import os
import re
import shutil
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diskreplay.common.advice import option
from diskreplay.datasets import checks
from diskreplay.datasets.checks import PARTIAL_SUFFIXES, SAVE_ARRAYS, listed, natural_key, reading
from diskreplay.datasets.files.npz import DAMAGE
from diskreplay.datasets.job import Job
from diskreplay.datasets.readers import SUFFIX, path_format
from diskreplay.datasets.readers.dreamer import in_chains
from diskreplay.datasets.segments import SPLITS
from diskreplay.errors import DatasetError

_SPLIT = re.compile(rf"(?:^|[/_=-])({'|'.join(SPLITS)})(?:$|[/_.-])")
_SHARD = re.compile(r"(.*[-_.])(\d{1,5})(-of-(\d{1,5}))(?:-[0-9a-f]{16})?(\..+)")
_MAX_MEMBERS = 2_000_000


def find_parts(source: Path, job: Job) -> list[Path]:
    """The source's parts in natural order. A zipped folder is unpacked to `job.root`."""
    source.stat()
    if not path_format(source) and _is_zipped_folder(source):
        source = _unpacked(source, job.scratch / "unpacked")
    job.root = source
    if not source.is_dir():
        return [source]
    # An unfinished download stands for its file, so that a table knows where rows are lost.
    named = (p.with_suffix("") if p.suffix in PARTIAL_SUFFIXES else p for p in _walk(source, 0))
    found = _with_absent_shards(list(dict.fromkeys(named)))
    wholes = [path for path in found if path.is_dir()]  # Such as LeRobot datasets.
    arrays = [path for path in found if (match := SUFFIX.search(path.name)) and match["arrays"]]
    loose = {path.parent for path in found if path.suffix == ".npy"}
    # Beside npz or HDF5 files, .npy files are extras.
    arrays += loose.difference(path.parent for path in arrays)
    tables = [path for path in found if path_format(path) == "table"]
    is_table = job.format == "table" or not (wholes or arrays)
    parts = tables if is_table else sorted({*wholes, *arrays}, key=natural_key)
    if not parts:
        raise DatasetError(_why_none(found))
    if own := [p for p in parts if p == source or (p.parent == source and not p.is_dir())]:
        if others := {path.relative_to(source).parts[0] for path in set(parts).difference(own)}:
            job.note(
                f"skipped the subfolders {listed(sorted(others))}, since the folder has files of "
                "its own; import each by itself, and merge the stores"
            )
        found = [path for path in found if path.parent == source or path == source]
        parts = own
    seen: dict[str, Path] = {}
    for path in parts:  # The same data in two formats would be imported twice.
        if (twin := seen.setdefault(SUFFIX.sub("", str(path)), path)) != path:
            raise DatasetError(f"{twin.name} and {path.name} may be the same data; move one away")
    _note_others(found, set(parts), job)
    folders = loose.intersection(parts)
    counts = Counter(p.stem for p in found if p.suffix == ".npy" and p.parent in folders)
    job.usual_arrays = [key for key, count in counts.items() if 2 * count >= len(folders)]
    job.in_folder = parts[0].name != "main_data.hdf5" and parts[0] not in (source, *wholes)
    if not is_table:
        return in_chains(parts)
    splits: dict[str | None, list[Path]] = defaultdict(list)
    for path in parts:
        splits[split_of(path, job)].append(path)
    job.shards = {paths[0]: paths for paths in splits.values()}
    return list(job.shards)


def _with_absent_shards(found: list[Path]) -> list[Path]:
    """Add the files that names such as `train-00002-of-00003.parquet` show to be absent."""
    series: dict[tuple[Any, ...], set[int]] = defaultdict(set)
    for path in found:
        if (match := _SHARD.fullmatch(path.name)) and (
            SUFFIX.search(path.name) or path_format(path)
        ):
            start, number, of, total, end = match.groups()
            series[path.parent, start, len(number), of + end, int(total)].add(int(number))
    absent = [
        folder / f"{start}{number:0{digits}}{end}"
        for (folder, start, digits, end, total), there in series.items()
        # They count from 0 or from 1. With neither end there, either may be the one that is lost.
        for number in range(total in there, total + (0 not in there))
        if number not in there
    ]
    return sorted(found + absent, key=lambda p: [*map(natural_key, p.parts)]) if absent else found


def _note_others(found: list[Path], parts: set[Path], job: Job) -> None:
    """List the files that no part has. One that is still being fetched may have been a part."""
    others: dict[bool, list[str]] = defaultdict(list)
    for path in (path for path in found if path not in parts):
        name = path.relative_to(job.root).as_posix()
        # Minari and ManiSkill have their metadata beside the data.
        beside = "main_data.hdf5" if path.name == "metadata.json" else f"{path.stem}.h5"
        owner = {".npy": path.parent, ".json": path.with_name(beside)}.get(path.suffix)
        if not path.exists() and not job.skips(path.stem):
            job.current_file = name
            job.lose(path.name, "this file is missing, or its download is unfinished")
        elif owner not in parts:
            others[path_format(path) == "table"].append(name)
    if tables := others[True]:
        job.note(f"skipped the tables {listed(tables)}; {option('format', 'table')} reads them")
    if others[False]:
        job.note(f"skipped the files {listed(others[False])}")


def split_of(part: Path, job: Job) -> str | None:
    """The split that a part's place in the source names: `val/1.npz`, `train-00001.parquet`."""
    match = _SPLIT.search(part.relative_to(job.root).as_posix())
    return match[1] if match else None


def _why_none(found: list[Path]) -> str:
    for path in found:
        if path.suffix in (".bag", ".mcap"):
            checks.check_file(path, path.name)
    pickles = [path for path in found if path.suffix in (".pt", ".pth", ".pkl", ".pickle")]
    names = listed([path.name for path in pickles or found])
    way_out = (
        f"pickles are never loaded; {SAVE_ARRAYS}" if pickles else "give a dataset's own folder"
    )
    return f"the folder holds no .npz, .npy, HDF5 or table file, only {names}; {way_out}"


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    """Every file that is not hidden. A folder that is one dataset stands for all of its files."""
    if path_format(folder):
        yield folder
    elif depth > checks.MAX_DEPTH:
        raise DatasetError(f"folders are nested over {checks.MAX_DEPTH} deep")
    else:
        for path in sorted(folder.iterdir(), key=natural_key):
            if path.name.startswith((".", "__MACOSX")):
                continue
            if not path.is_dir():
                yield path
            elif not folder.resolve().is_relative_to(path.resolve()):  # A link back up is a loop.
                yield from _walk(path, depth + 1)


def _is_zipped_folder(path: Path) -> bool:
    """An npz is a zip too, and so are the files of `torch.save` and of spreadsheets."""
    if not path.is_file() or path.suffix == ".npz" or not zipfile.is_zipfile(path):
        return False
    with reading("the zip directory", DAMAGE), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if path.suffix.lower() == ".zip":
        return not all(name.endswith(".npy") and "/" not in name for name in names)
    return not any(
        name.endswith((".npy", "/data.pkl", "[Content_Types].xml", "mimetype")) for name in names
    )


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
