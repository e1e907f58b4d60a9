"""The one path from any reader into a new store."""

import json
import os
import warnings
from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from diskreplay.atomic import staged
from diskreplay.buffer import ReplayBuffer
from diskreplay.datasets.columns import TEXT, top
from diskreplay.datasets.files import open_file
from diskreplay.datasets.finding import find_parts
from diskreplay.datasets.inference import Candidate, find_fields
from diskreplay.datasets.nesting import nest
from diskreplay.datasets.readers import (
    ALIASES,
    FOLDER_READERS,
    FORMATS,
    READERS,
    folder_format,
    recognise,
)
from diskreplay.datasets.segments import NAMES, Job, Segment, listed
from diskreplay.datasets.storing import store
from diskreplay.errors import DatasetError, SchemaError
from diskreplay.fields.arguments import check_output
from diskreplay.fields.field import Field, check_compress, compressed
from diskreplay.fields.tree import flatten
from diskreplay.progress import progress_bar

_METADATA_BYTES = 256 << 10
_MAX_NOTES = 50


def import_dataset(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    roles: Mapping[str, str | None] | None = None,
    skip: Collection[str] = (),
    max_episode_steps: int | None = None,
    compress: bool | str | None = None,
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
        compress: As for `Field`, for the fields whose rows take 1 KiB or more, such as images.
            By default JPEG frames stay "jpeg", video becomes "video", and the rest stays raw.
        progress: Draw a bar, if stderr is a terminal.
        output: As for `ReplayBuffer`.

    Raises:
        DatasetError: The source is damaged, ambiguous or of no known format.
        FileExistsError: `path` exists.
    """
    source = Path(source).expanduser()
    check_output(output)
    with (
        staged(Path(path).expanduser()) as draft,
        _job(source, draft.parent, format, roles, skip, max_episode_steps) as job,
    ):
        root, parts = find_parts(source, job)
        with closing(_segments(root, parts, job)) as segments:
            plan = find_fields(segments, job)
        fields = _declared(plan.forms, compress, job)
        with (
            ReplayBuffer(
                draft, mode="x", fields=fields, detect_resets=job.detect_resets, output="numpy"
            ) as buffer,
            progress_bar("Importing", plan.rows, progress) as advance,
            closing(_segments(root, parts, job)) as segments,
        ):
            store(segments, plan, job, buffer, advance)
            buffer.attrs.update(job.attrs)
            buffer.attrs["source"] = _describe(source, job)
            for note in buffer.attrs["source"]["notes"]:
                warnings.warn(f"{source.name}: {note}", stacklevel=2)
    return ReplayBuffer(path, output=output)


def _check_options(format: str | None, roles: Mapping[str, str | None], limit: int | None) -> None:
    if format is not None and format not in (*FORMATS, *ALIASES):
        raise DatasetError(f"format {format!r} is unknown; choose from {', '.join(FORMATS)}")
    for role in roles:
        if role not in NAMES:
            raise DatasetError(f"{role!r} is no role; roles= maps {listed(NAMES)} to source keys")
    if limit is not None and (limit < 1 or limit % 1):
        raise DatasetError(f"max_episode_steps must be a whole number above 0, not {limit!r}")


@contextmanager
def _job(
    source: Path,
    folder: Path | None,
    format: str | None,
    roles: Mapping[str, str | None] | None,
    skip: Collection[str],
    limit: int | None,
) -> Iterator[Job]:
    """An import with its scratch space in `folder`. Errors name the file that they are about."""
    _check_options(format, roles or {}, limit)
    skip = [skip] if isinstance(skip, str) else skip
    with TemporaryDirectory(prefix="diskreplay-", dir=folder) as scratch:
        job = Job(ALIASES.get(format or "", format), roles or {}, skip, limit, Path(scratch))
        try:
            yield job
        except (DatasetError, SchemaError) as error:
            raise DatasetError(f"{source / (job.reading or '')}: {error}") from error.__cause__


def _segments(root: Path, parts: list[Path], job: Job) -> Generator[Segment, None, None]:
    """The source's steps. A segment can be read only until the next is asked for."""
    job.carried.clear()
    for path in parts:
        job.reading = str(path.relative_to(root)) if job.in_folder or len(parts) > 1 else None
        with _opened(path, job) as segments:
            resumes = True
            for segment in segments:
                # An empty segment still parts the segments on either side of it.
                resumes &= segment.resumes
                if segment.length > 0:
                    name = job.reading or segment.name
                    name = (
                        name if segment.name in (name, path.name) else f"{segment.name} of {name}"
                    )
                    yield replace(segment, name=name, resumes=resumes)
                    resumes = True
    job.reading = None


@contextmanager
def _opened(path: Path, job: Job) -> Iterator[Iterator[Segment]]:
    def check(found: str) -> None:
        if job.found not in (None, found):
            raise DatasetError(f"this is a {found} file among {job.found} files; move it away")
        job.found = found

    if found := folder_format(path):
        if job.format not in (None, found):
            raise DatasetError(
                f"this is a {found} dataset, not {job.format}; "
                "leave format= out to have it recognised"
            )
        check(found)
        yield FOLDER_READERS[found].read(path, job)
    else:
        with closing(open_file(path)) as file:
            check(found := recognise(file, job.format))
            yield READERS[found].read(file, job)


def _declared(
    forms: dict[str, Candidate], compress: bool | str | None, job: Job
) -> dict[str, Field]:
    """Declare only what inference would get wrong: an `info` of arrays, and compression."""
    fields = {}
    for name, form in flatten(nest(forms)).items():
        field = Field(str) if form.dtype == TEXT else Field(form.dtype, form.shape)
        was_video = form.compress == "video"
        if compress is not None:
            form.compress = compressed(field, check_compress(compress)).compress
        if was_video and form.compress in ("jpeg", "video"):
            job.note("video was decoded and encoded again; compress=True keeps the decoded frames")
        if form.compress or top(name) == "info":
            fields[name] = replace(field, compress=form.compress)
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
