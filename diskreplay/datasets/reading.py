"""A source's parts as segments, less the episodes that cannot be read if the user allows that."""

import zipfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import h5py

from diskreplay.common.advice import option
from diskreplay.datasets.checks import check_file
from diskreplay.datasets.columns import TEXT, Column, IncompleteError, rows_of, spans
from diskreplay.datasets.episodes import with_usual_labels
from diskreplay.datasets.files.file import File
from diskreplay.datasets.files.hdf5 import Hdf5File
from diskreplay.datasets.files.images import decoded_jpegs
from diskreplay.datasets.files.npz import NpzFile
from diskreplay.datasets.finding import split_of
from diskreplay.datasets.readers import FOLDER_READERS, READERS, folder_format, recognise
from diskreplay.datasets.segments import TORN, Job, Segment
from diskreplay.errors import DatasetError

_LEFT_OUT = Segment("", 0, {}, lacks_start=True)
"""In place of steps that were left out. An episode that goes on after them lacks its start."""


def read_segments(parts: list[Path], job: Job) -> Generator[Segment, None, None]:
    """The source's segments, of which some have no steps. Each is readable until the next comes."""
    job.carried.clear()
    for path in parts:
        is_one_of_many = job.in_folder or len(parts) > 1
        job.current_file = str(path.relative_to(job.root)) if is_one_of_many else None
        labels = {"split": split} if (split := split_of(path, job)) else {}
        with job.attempt(path.name), ExitStack() as opened:
            for segment in _read_part(path, job, opened):
                yield from _whole_episodes(with_usual_labels(segment, labels, job), job)
            continue
        yield _LEFT_OUT
    job.current_file = None


def _read_part(path: Path, job: Job, opened: ExitStack) -> Iterator[Segment]:
    """One part's segments, from the reader of its format."""
    file, found = None, folder_format(path)
    if not found and job.format == "table" and not (h5py.is_hdf5(path) or zipfile.is_zipfile(path)):
        found = "table"
    if not found:
        found = recognise(file := _open_file(path, job, opened), job.format)
    elif job.format not in (None, found):
        raise DatasetError(
            f"this is a {found} dataset, not {job.format}; "
            f"leave {option('format')} out to have it recognised"
        )
    if job.found_format not in (None, found):
        raise DatasetError(f"this is a {found} file among {job.found_format} files; move it away")
    if job.streams and found not in ("d4rl", "table"):
        raise DatasetError(f"{option('streams')} is for flat files and tables, not {found}")
    job.found_format = found
    return READERS[found].read(file, job) if file else FOLDER_READERS[found].read(path, job)


def _open_file(path: Path, job: Job, opened: ExitStack) -> File:
    """An HDF5 or npz file, whatever its name."""
    if path.is_file() and h5py.is_hdf5(path):
        return Hdf5File(path, job, opened)
    if path.exists() and not (path.is_dir() or path.is_file()):
        raise DatasetError("this is not a regular file")
    if path.is_dir() or (head := check_file(path)).startswith(b"PK"):
        return NpzFile(path, job, opened)
    if head.startswith(b"\x1f\x8b"):
        raise DatasetError("this file is gzipped; unpack it first")
    raise DatasetError(
        "this file is neither HDF5 nor npz; if it is CSV or JSON Lines, pass "
        + option("format", "table")
    )


def _whole_episodes(segment: Segment, job: Job) -> Iterator[Segment]:
    """A segment, less its damaged episodes. Only an import's first reading tries their values."""
    place = job.place(segment.name)
    if job.skip_incomplete and segment.length and place not in job.damaged:
        job.damaged[place] = True
        with suppress(IncompleteError):
            _read_all(segment)
            job.damaged[place] = False
    if not (segment.length and job.damaged.get(place)):
        yield segment
        return
    episodes = spans(segment.ends.true_rows(), segment.length)
    for number, (start, stop) in enumerate(episodes):
        name = segment.name if len(episodes) == 1 else f"episode {number} of {segment.name}"
        labels = {
            key: value.rows(start, stop) if isinstance(value, Column) else value
            for key, value in segment.labels.items()
        }
        columns = rows_of(segment.columns, start, stop)
        piece = Segment(name, stop - start, columns, labels=labels, early_flags=segment.early_flags)
        if not start:
            piece = replace(piece, resumes=segment.resumes, lacks_start=segment.lacks_start)
        with job.attempt(name):
            if not job.has_left_out(name):
                _read_all(piece)
        yield _LEFT_OUT if job.has_left_out(name) else piece


def _read_all(segment: Segment) -> None:
    if TORN in segment.columns and len(segment.columns[TORN].true_rows()):
        raise IncompleteError("it may reach into a file that was left out")
    for column in segment.columns.values():
        if column.error:
            raise column.error
        for _, values in () if column.problem else column.slabs():
            if column.compress == "jpeg" and values.dtype == TEXT:
                decoded_jpegs(column, values)
