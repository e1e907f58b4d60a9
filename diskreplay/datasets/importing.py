"""The one path from any reader into a new store."""

import json
import os
import warnings
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, Literal

from diskreplay.atomic import staged
from diskreplay.buffer import ReplayBuffer
from diskreplay.datasets.caching import Cache
from diskreplay.datasets.columns import TEXT, top
from diskreplay.datasets.files.opening import is_array_file, open_file
from diskreplay.datasets.finding import find_parts, split_of
from diskreplay.datasets.planning import PlannedField, make_plan
from diskreplay.datasets.labels import with_usual_labels
from diskreplay.datasets.nesting import nest
from diskreplay.datasets.readers import (
    ALIASES,
    FOLDER_READERS,
    FORMATS,
    READERS,
    folder_format,
    recognise,
)
from diskreplay.datasets.segments import COUNTER_ROLES, ROLE_KEYS, Job, Segment, listed
from diskreplay.datasets.storing import store
from diskreplay.errors import DatasetError, SchemaError
from diskreplay.fields.arguments import check_output
from diskreplay.fields.field import LOSSY, Field, check_compress, compressed, is_image
from diskreplay.fields.tree import flatten
from diskreplay.progress import progress_bar

_METADATA_BYTES = 256 << 10
_MAX_NOTES = 50
COMPACT = "compact"
"""A `compress` for temporary stores: JPEG and video as by default, and the rest as by `True`."""
Roles = Mapping[str, str | Sequence[str] | None]


def import_dataset(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    roles: Roles | None = None,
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
        source: A dataset's file or folder, a folder of files of one format, or a zip of these.
        path: The new store's folder. It appears whole or not at all.
        format: Recognised from the content, unless given: "lerobot", "zarr", "rlds", "aloha",
            "table", "minari", "robomimic", "libero", "maniskill", "d3rlpy", "d3rlpy-shifted",
            "tianshou", "dreamer", "imitation", "ogbench", "d4rl" (any flat file), "episode-major"
            or "time-major".
        roles: The source's key for a role, where it has an unusual name: `{"obs": "s"}`. The roles
            are the six fields above, "done" (an end of either kind), "episode" (each step's
            episode id, or each episode's length, start or end) and "step" (a count within the
            episode). `None` says that no key has the role. Several columns of a table make one
            vector: `{"obs": ["x", "y"]}`.
        skip: Keys or labels to leave out, with everything nested in them.
        max_episode_steps: Mark an episode truncated when it reaches this length.
        compress: `True`, `"jpeg"` or `"video"`, as for `Field`, for the fields whose rows take
            1 KiB or more, such as images. `False` stores everything raw. By default JPEG frames
            stay "jpeg", video becomes "video", and the rest stays raw.
        progress: Draw a progress bar, if stderr is a terminal.
        output: Whether the returned buffer gives torch tensors or NumPy arrays.

    Returns:
        The new store, open for writing.

    Raises:
        DatasetError: The source is damaged, ambiguous or of no known format, an option does not
            fit it, or its format needs an extra that is not installed.
        FileNotFoundError: `source` does not exist.
        FileExistsError: `path` exists.
    """
    source = Path(source).expanduser()
    check_output(output)
    with (
        staged(Path(path).expanduser()) as draft,
        start_job(source, draft.parent, format, roles, skip, max_episode_steps) as (job, parts),
        TemporaryFile(dir=job.scratch) as file,
    ):
        cache = Cache(file)
        with segments_of(parts, job) as segments:
            plan = make_plan(cache.fill(segments, job), job)
        fields = _declared(plan.fields, compress, job)
        with (
            ReplayBuffer(
                draft, mode="x", fields=fields, detect_resets=job.detect_resets, output="numpy"
            ) as buffer,
            progress_bar("Importing", plan.rows, progress) as advance,
            segments_of(parts, job) as segments,
        ):
            store(iter(cache) if cache.is_whole else segments, plan, job, buffer, advance)
            buffer.attrs.update(_rate(job.metadata) | job.attrs)
            buffer.attrs["source"] = _describe(source, job)
            for note in buffer.attrs["source"]["notes"]:
                warnings.warn(f"{source.name}: {note}", stacklevel=2)
    return ReplayBuffer(path, output=output)


def _check_options(format: str | None, roles: Roles, limit: int | None) -> None:
    if format is not None and format not in (*FORMATS, *ALIASES):
        raise DatasetError(f"format {format!r} is unknown; choose from {', '.join(FORMATS)}")
    for role in roles:
        if role not in (*ROLE_KEYS, *COUNTER_ROLES):
            raise DatasetError(f"{role!r} is no role; roles= takes {listed((*ROLE_KEYS, *COUNTER_ROLES))}")
    if limit is not None and (limit < 1 or limit % 1):
        raise DatasetError(f"max_episode_steps must be a whole number above 0, not {limit!r}")


@contextmanager
def start_job(
    source: Path,
    folder: Path | None,
    format: str | None,
    roles: Roles | None,
    skip: Collection[str],
    max_episode_steps: int | None,
) -> Iterator[tuple[Job, list[Path]]]:
    """An import with its scratch space in `folder`, and the source's parts. Errors name a file."""
    _check_options(format, roles or {}, max_episode_steps)
    keys = {r: k if isinstance(k, str | None) else ",".join(k) for r, k in (roles or {}).items()}
    skip = [skip] if isinstance(skip, str) else skip
    with TemporaryDirectory(prefix="diskreplay-", dir=folder) as scratch:
        job = Job(ALIASES.get(format or "", format), keys, skip, max_episode_steps, Path(scratch))
        try:
            yield job, find_parts(source, job)
        except (DatasetError, SchemaError) as error:
            raise DatasetError(f"{source / (job.current_file or '')}: {error}") from error.__cause__


def segments_of(parts: list[Path], job: Job) -> closing[Generator[Segment, None, None]]:
    """The source's steps. A segment can be read only until the next is asked for."""
    return closing(_segments(parts, job))


def _segments(parts: list[Path], job: Job) -> Generator[Segment, None, None]:
    job.carried.clear()
    for path in parts:
        job.current_file = str(path.relative_to(job.root)) if job.in_folder or len(parts) > 1 else None
        facts = {"split": split} if (split := split_of(path, job)) else {}
        with _opened(path, job) as segments:
            resumes = True
            for segment in segments:
                # An empty segment still parts the segments on either side of it.
                resumes &= segment.resumes
                if segment.length > 0:
                    name = job.current_file or segment.name
                    name = (
                        name if segment.name in (name, path.name) else f"{segment.name} of {name}"
                    )
                    yield with_usual_labels(replace(segment, name=name, resumes=resumes), facts)
                    resumes = True
    job.current_file = None


@contextmanager
def _opened(path: Path, job: Job) -> Iterator[Iterator[Segment]]:
    def check(found: str) -> None:
        if job.found_format not in (None, found):
            raise DatasetError(f"this is a {found} file among {job.found_format} files; move it away")
        job.found_format = found

    is_table = job.format == "table" and path.is_file() and not is_array_file(path)
    if found := folder_format(path) or ("table" if is_table else None):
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
    forms: dict[str, PlannedField], compress: bool | str | None, job: Job
) -> dict[str, Field]:
    """Declare only what inference would get wrong: an `info` of arrays, and compression."""
    fields = {name: field_of(form, compress, job) for name, form in flatten(nest(forms)).items()}
    return {name: field for name, field in fields.items() if field.compress or top(name) == "info"}


def field_of(form: PlannedField, compress: bool | str | None, job: Job) -> Field:
    """How a column is stored. That is also noted in `form`."""
    field = Field(str) if form.dtype == TEXT else Field(form.dtype, form.shape)
    if compress in (None, COMPACT) and form.compress and is_image(field):
        field = replace(field, compress=form.compress)
    elif compress is not None:
        field = compressed(field, compress == COMPACT or check_compress(compress))
    if form.compress == "video" and field.compress in LOSSY:
        job.note("video was decoded and encoded again; compress=True keeps the decoded frames")
    if compress in LOSSY and field.compress is True and len(form.shape) == 3:
        job.note(
            f"{form.key!r} is {field.brief()}, and only uint8 images can be {compress!r}, so it is "
            "compressed without loss; to convert it, merge the store through a map"
        )
    form.compress = field.compress
    return field


def _rate(metadata: dict[str, Any]) -> dict[str, Any]:
    fps = metadata.get("fps")
    return {"fps": fps} if type(fps) in (int, float) and fps else {}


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
    return {"name": source.name, "format": job.found_format, "notes": notes, "metadata": metadata}
