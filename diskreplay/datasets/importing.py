"""The one path from any reader into a new store."""

import json
import os
import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from diskreplay.atomic import staged
from diskreplay.buffer import ReplayBuffer
from diskreplay.datasets.columns import MAX_ROW_BYTES, SLAB_BYTES, TEXT, top
from diskreplay.datasets.files import find_files, open_file
from diskreplay.datasets.inference import Candidate, find_fields
from diskreplay.datasets.nesting import nest
from diskreplay.datasets.readers import ALIASES, READERS, recognise
from diskreplay.datasets.readers.dreamer import in_chains
from diskreplay.datasets.segments import NAMES, Job, Segment, listed
from diskreplay.errors import DatasetError, SchemaError
from diskreplay.fields.arguments import check_output
from diskreplay.fields.field import Field, is_large
from diskreplay.fields.tree import flatten
from diskreplay.progress import progress_bar
from diskreplay.storage.layout import Array

_METADATA_BYTES = 256 << 10
_MAX_NOTES = 50
Slab = dict[str, Array]


def import_dataset(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    roles: Mapping[str, str | None] | None = None,
    skip: Collection[str] = (),
    max_episode_steps: int | None = None,
    compress: bool = False,
    progress: bool = True,
    output: Literal["torch", "numpy"] = "torch",
) -> ReplayBuffer:
    """Copy a dataset into a new store, in bounded memory, and return it open for writing.

    Every step becomes a row. The usual keys become `obs`, `action`, `reward`, `next_obs`,
    `terminated` and `truncated`; others keep their names. Whatever is skipped or assumed is
    given as a warning, and kept in `attrs["source"]["notes"]`. Nothing is unpickled.

    Args:
        source: An HDF5 or npz file, a folder of them, or a Minari dataset's folder.
        path: Where the store goes. It appears whole or not at all.
        format: Recognised from the content, unless given: "d4rl" (any flat file), "minari",
            "robomimic", "maniskill", "d3rlpy", "d3rlpy-shifted", "tianshou", "dreamer",
            "imitation" or "ogbench".
        roles: The source's key for a role, where it has an unusual name: `{"obs": "s"}`. The roles
            are the six fields above and "done". `None` says that no key has the role.
        skip: Keys to leave out, with everything nested in them.
        max_episode_steps: Mark an episode truncated when it reaches this length.
        compress: Compress the fields whose rows take 1 KiB or more, such as images.
        progress: Draw a bar, if stderr is a terminal.
        output: As for `ReplayBuffer`.

    Raises:
        DatasetError: The source is damaged, ambiguous or of no known format.
        FileExistsError: `path` exists.
    """
    source = Path(source).expanduser()
    _check_options(format, roles or {}, max_episode_steps)
    check_output(output)
    files = in_chains(find_files(source))
    job = Job(
        format=ALIASES.get(format or "", format),
        roles=roles or {},
        skip=[skip] if isinstance(skip, str) else skip,
        max_episode_steps=max_episode_steps,
        in_folder=source.is_dir() and files[0].name != "main_data.hdf5",
    )
    with staged(Path(path).expanduser()) as draft, _naming(source, job):
        with closing(_segments(files, job)) as segments:
            forms, rows = find_fields(segments, job)
        fields = _declared(forms, compress)
        with (
            ReplayBuffer(
                draft, mode="x", fields=fields, detect_resets=job.detect_resets, output="numpy"
            ) as buffer,
            progress_bar("Importing", rows, progress) as advance,
            closing(_segments(files, job)) as segments,
        ):
            _store(segments, forms, job, buffer, advance)
            buffer.attrs["source"] = _describe(source, job)
            for note in buffer.attrs["source"]["notes"]:
                warnings.warn(f"{source.name}: {note}", stacklevel=2)
    return ReplayBuffer(path, output=output)


def _check_options(format: str | None, roles: Mapping[str, str | None], limit: int | None) -> None:
    if format is not None and format not in (*READERS, *ALIASES):
        raise DatasetError(f"format {format!r} is unknown; choose from {listed(READERS)}")
    for role in roles:
        if role not in NAMES:
            raise DatasetError(f"{role!r} is no role; roles= maps {listed(NAMES)} to source keys")
    if limit is not None and (limit < 1 or limit % 1):
        raise DatasetError(f"max_episode_steps must be a whole number above 0, not {limit!r}")


@contextmanager
def _naming(source: Path, job: Job) -> Iterator[None]:
    """Have errors name the file that they are about."""
    try:
        yield
    except (DatasetError, SchemaError) as error:
        raise DatasetError(f"{source / (job.reading or '')}: {error}") from error.__cause__


def _segments(files: list[Path], job: Job) -> Generator[Segment, None, None]:
    """The source's steps. A segment can be read only until the next is asked for."""
    job.carried.clear()
    for path in files:
        job.reading = path.name if job.in_folder else None
        with closing(open_file(path)) as file:
            found = recognise(file, job.format)
            if job.found not in (None, found):
                raise DatasetError(f"this is a {found} file among {job.found} files; move it away")
            job.found = found
            resumes = True
            for segment in READERS[found].read(file, job):
                # An empty segment still parts the segments on either side of it.
                resumes &= segment.resumes
                if segment.length > 0:
                    nested = job.in_folder and segment.name != path.name
                    name = f"{segment.name} of {path.name}" if nested else segment.name
                    yield replace(segment, name=name, resumes=resumes)
                    resumes = True
    job.reading = None


def _declared(forms: dict[str, Candidate], compress: bool) -> dict[str, Field]:
    """Declare only what inference would get wrong: an `info` of arrays, and compression."""
    fields = {}
    for name, form in flatten(nest(forms)).items():
        field = Field(str) if form.dtype == TEXT else Field(form.dtype, form.shape)
        if compress and is_large(field):
            fields[name] = replace(field, compress=True)
        elif top(name) == "info":
            fields[name] = field
    return fields


def _describe(source: Path, job: Job) -> dict[str, Any]:
    """Where the rows came from, within what `attrs` can hold."""
    metadata = {}
    room = _METADATA_BYTES
    for key, value in job.metadata.items():
        size = len(json.dumps({key: value}))
        if size <= room:
            metadata[key] = value
            room -= size
        else:
            job.note(f"skipped the metadata {key[:100]!r}, which is too large for attrs")
    notes = [note[:1000] for note in list(job.notes)[:_MAX_NOTES]]
    if len(job.notes) > _MAX_NOTES:
        notes.append(f"and {len(job.notes) - _MAX_NOTES} more notes like these")
    return {"name": source.name, "format": job.found, "notes": notes, "metadata": metadata}


def _store(
    segments: Iterator[Segment],
    forms: dict[str, Candidate],
    job: Job,
    buffer: ReplayBuffer,
    advance: Callable[[int], None],
) -> None:
    """Append every segment's values of these fields, and close the episodes that no flag ends."""
    open_steps = 0
    with ThreadPoolExecutor(1) as thread:
        for segment in segments:
            if open_steps and not segment.resumes:
                _cut(buffer, job)
                open_steps = 0
            start = len(buffer)
            for slab in _slabs(segment, forms, thread):
                open_steps = _append(buffer, slab, open_steps, job.max_episode_steps)
                advance(len(slab["terminated"]))
            if segment.labels:
                buffer.label(np.arange(start, len(buffer)), **segment.labels)
    if open_steps:
        _cut(buffer, job)


def _append(buffer: ReplayBuffer, slab: Slab, open_steps: int, limit: int | None) -> int:
    """Store rows that follow `open_steps` of an episode; return how many are open after them."""
    if limit is not None:
        at_limit = _steps_into_episode(slab, open_steps) % limit == 0
        slab["truncated"] = slab["truncated"] | (at_limit & ~slab["terminated"])
    buffer.extend(nest({name: v.tolist() if v.dtype == TEXT else v for name, v in slab.items()}))
    ends = np.flatnonzero(slab["terminated"] | slab["truncated"])
    count = len(slab["terminated"])
    return count - 1 - int(ends[-1]) if len(ends) else open_steps + count


def _cut(buffer: ReplayBuffer, job: Job) -> None:
    job.note("the data stops in the middle of an episode; its last step has neither flag set")
    buffer.end_episode()


def _steps_into_episode(slab: Slab, open_steps: int) -> Array:
    """1 for the first row of an episode, 2 for the second, and so on."""
    ends = slab["terminated"] | slab["truncated"]
    rows = np.arange(len(ends))
    starts = np.where(np.append(False, ends[:-1]), rows, -open_steps)
    steps: Array = rows - np.maximum.accumulate(starts) + 1
    return steps


def _slabs(segment: Segment, forms: dict[str, Candidate], thread: Executor) -> Iterator[Slab]:
    """The rows in bounded pieces. The thread reads the next while one is stored."""
    columns = {name: segment.columns[name] for name in forms}
    row_bytes = sum(column.row_bytes for column in columns.values())
    step = max(SLAB_BYTES // row_bytes, 1)
    # A compressed chunk that two slabs share is unpacked twice.
    block = max(columns.values(), key=lambda column: column.row_bytes).block
    if block * row_bytes <= MAX_ROW_BYTES:
        step = max(step // block, 1) * block

    def read(start: int) -> Slab:
        stop = min(start + step, segment.length)
        return {
            name: columns[name]
            .read(start, stop)
            .astype(form.dtype, copy=False)
            .reshape(stop - start, *form.shape)
            for name, form in forms.items()
        }

    slab = read(0)
    for start in range(step, segment.length, step):
        following = thread.submit(read, start)
        yield slab
        slab = following.result()
    yield slab
