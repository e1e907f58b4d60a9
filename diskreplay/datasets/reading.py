"""A source's parts as segments, less the episodes that cannot be read if the user allows that."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from diskreplay.common.advice import option
from diskreplay.datasets.checks import IncompleteError, check_file
from diskreplay.datasets.columns import TEXT, Column, top
from diskreplay.datasets.files.file import File
from diskreplay.datasets.files.hdf5 import Hdf5File
from diskreplay.datasets.files.images import decoded_jpegs
from diskreplay.datasets.files.npz import NpzFile
from diskreplay.datasets.finding import split_of
from diskreplay.datasets.job import Job
from diskreplay.datasets.readers import READERS, path_format, read_path, recognise
from diskreplay.datasets.roles import SUCCESSES, TASKS
from diskreplay.datasets.rules.resets import refuse_snapshots
from diskreplay.datasets.segments import Segment, spans
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import ROLES


def read_segments(parts: list[Path], job: Job) -> Iterator[Segment]:
    """The source's segments. Each has steps, and is readable until the next comes."""
    job.carried.clear()
    for path in parts:
        job.part, is_one_of_many = path, job.in_folder or len(parts) > 1
        job.current_file = str(path.relative_to(job.root)) if is_one_of_many else None
        labels = {"split": split} if (split := split_of(path, job)) else {}
        with job.attempt(path.name), ExitStack() as opened:
            for number, segment in enumerate(s for s in _read_part(path, job, opened) if s.length):
                if job.in_folder and not number:
                    refuse_snapshots(segment, job)
                yield from _whole_episodes(_with_usual_labels(segment, labels, job), job)
    job.current_file = None


def _read_part(path: Path, job: Job, opened: ExitStack) -> Iterator[Segment]:
    """One part's segments, from the reader of its format."""
    file, found = None, path_format(path)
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
    return READERS[found][1](file, job) if file else read_path(found, path, job)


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


def _with_usual_labels(segment: Segment, labels: dict[str, Any], job: Job) -> Segment:
    """Drop the skipped columns, and add the labels that a source of any format may have."""
    columns, labels, count = {}, dict(labels), len(segment.lasts)
    for name, column in segment.columns.items():
        if job.skips(name, column):
            continue
        is_field = column.problem or top(name) in ROLES or column.length == segment.length
        if not is_field and not column.shape:
            labels[name] = column.load()
        elif not is_field and column.squeezed().shape == (count,):
            job.note(f"{name!r} has one value for each episode, and is stored as a label")
            labels[name] = Column.per_step(name, column.squeezed().load(), segment.lasts)
        else:
            columns[name] = column
    labels |= segment.labels
    for column in filter(None, map(segment.columns.get, SUCCESSES)):
        if column.squeezed().shape == (segment.length,) and column.dtype.kind in "biuf":
            labels.setdefault("success", _positive(column.squeezed()))
    for key in TASKS:
        if key in columns and (columns[key].shape, columns[key].dtype) == ((segment.length,), TEXT):
            labels.setdefault("task", columns[key])
        elif key in labels:
            labels.setdefault("task", labels[key])
    return replace(segment, columns=columns, labels=labels)


def _positive(flag: Column) -> Column:
    """Its rows are 0 and 1, or NaN where the source has no value."""
    return replace(flag, dtype=np.dtype(bool), read=lambda *r: np.sign(flag.read(*r).clip(0) * 1.0))


def _whole_episodes(segment: Segment, job: Job) -> Iterator[Segment]:
    """A segment or, if it is damaged, each of its episodes that is not."""
    if not job.skip_incomplete or job.once(segment.name, _is_whole, segment):
        yield segment
        return
    for number, span in enumerate(episodes := spans(segment.lasts)):
        name = segment.name if len(episodes) == 1 else f"episode {number} of {segment.name}"
        with job.attempt(name):
            _read_all(episode := segment.part(*span))
            yield episode


def _is_whole(segment: Segment) -> bool:
    with suppress(IncompleteError):
        _read_all(segment)
        return True
    return False


def _read_all(segment: Segment) -> None:
    if len(segment.marks.get("torn", ())):
        raise IncompleteError("it may reach into a file that was left out")
    for column in segment.columns.values():
        for _, values in () if column.problem else column.slabs():
            if column.compress == "jpeg" and values.dtype == TEXT:
                decoded_jpegs(column, values)
