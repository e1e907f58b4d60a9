"""`import_dataset`, and `preview`, which says what that would store."""

import json
import os
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.common.advice import option
from diskreplay.common.progress import progress_bar
from diskreplay.common.urls import local_path
from diskreplay.datasets.cache import Cache
from diskreplay.datasets.checks import IncompleteError, listed
from diskreplay.datasets.columns import nest
from diskreplay.datasets.finding import find_parts
from diskreplay.datasets.job import Job
from diskreplay.datasets.planning import Plan, make_plan
from diskreplay.datasets.readers import ALIASES, FORMATS
from diskreplay.datasets.reading import read_segments
from diskreplay.datasets.roles import COUNTER_ROLES
from diskreplay.datasets.rules.resets import RARE
from diskreplay.datasets.storing import store
from diskreplay.errors import DatasetError, SchemaError
from diskreplay.fields.arguments import check_output
from diskreplay.fields.roles import ROLE_KEYS
from diskreplay.fields.tree import flatten
from diskreplay.store.atomic import staged
from diskreplay.store.attrs import frame_rate

_METADATA_BYTES = 256 << 10
_MAX_NOTES = 50
_MAX_LISTED = 2000
Roles = Mapping[str, str | int | Sequence[str | int] | None]


def import_dataset(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    roles: Roles | None = None,
    skip: Collection[str] = (),
    skip_incomplete: bool = False,
    streams: int | None = None,
    padding: Literal["drop", "keep"] | None = None,
    encoding: str | None = None,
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
        skip_incomplete: Leave out, and list, the episodes whose files are absent, short or
            damaged. Without it, they refuse the import.
        streams: The rows of a flat file or table are those of so many envs or agents in turn.
        padding: What to do with rows that look like no steps: a buffer's spare room, a vector
            env's autoresets, or rows with only an observation. By default they are left out if
            that is plain, and refuse the import if it is not.
        encoding: That of the text tables that are not Unicode, such as "cp1250" or "gbk".
        max_episode_steps: Mark an episode truncated when it reaches this length.
        compress: `True`, `"jpeg"` or `"video"`, as for `Field`, for the fields whose rows take
            1 KiB or more, such as images. `False` stores everything raw. By default JPEG frames
            stay "jpeg", video becomes "video", other images that the source compressed are
            compressed without loss, and the rest stays raw.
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
    source, path = local_path(source), local_path(path)
    check_output(output)
    options = {
        "format": format,
        "roles": roles,
        "skip": skip,
        "skip_incomplete": skip_incomplete,
        "streams": streams,
        "padding": padding,
        "encoding": encoding,
        "max_episode_steps": max_episode_steps,
        "compress": compress,
    }
    with staged(path) as draft, _start(source, draft.parent, **options) as (job, parts):
        plan = make_plan(parts, job, cache := Cache(job.scratch / "cache"))
        fields = flatten(nest(plan.fields))
        for detects in set(job.detects_resets) == {True}, False:
            with (
                ReplayBuffer(draft, mode="w", fields=fields, detect_resets=detects) as buffer,
                progress_bar("Importing", plan.episodes.rows, progress) as advance,
            ):
                store(cache if cache.is_whole else read_segments(parts, job), plan, buffer, advance)
                joins = detects and len(buffer.episode_table()["length"]) - len(plan.episodes.lasts)
                if joins > RARE * plan.episodes.rows:
                    continue  # `next_obs` has noise, which the first rows did not show.
                if joins:
                    job.note(f"{joins} episodes end with no flag, where obs is not next_obs")
                fps = frame_rate(job.metadata)
                buffer.attrs.update(({"fps": fps} if fps else {}) | job.attrs)
                buffer.attrs["source"] = _describe(source, job)
                for note in buffer.attrs["source"]["notes"]:
                    warnings.warn(f"{source.name}: {note}", stacklevel=2)
                break
    return ReplayBuffer(path, output=output)


def preview(source: Path, **options: Any) -> tuple[dict[str, Any], Plan]:
    """What `import_dataset` would put in `attrs["source"]`, and what it would store."""
    with _start(local_path(source), None, **options) as (job, parts):
        plan = make_plan(parts, job)
    return _describe(source, job), plan


@contextmanager
def _start(source: Path, folder: Path | None, **options: Any) -> Iterator[tuple[Job, list[Path]]]:
    """A job with its scratch space in `folder`, and the source's parts. Errors name the file."""
    with TemporaryDirectory(prefix="diskreplay-", dir=folder) as scratch:
        _settle_options(job := Job(Path(scratch), **options))
        try:
            yield job, find_parts(source, job)
        except (DatasetError, SchemaError) as error:
            message = f"{source / (job.current_file or '')}: {error}"
            is_within = job.found_format or job.current_file
            if isinstance(error, IncompleteError) and is_within and not job.skip_incomplete:
                message += f"; to import the other episodes, pass {option('skip_incomplete', True)}"
            raise DatasetError(message) from error.__cause__


def _settle_options(job: Job) -> None:
    """Check them, and give each one form. Several columns for a role become "x,y"."""
    if job.format not in (None, *FORMATS, *ALIASES):
        raise DatasetError(f"format {job.format!r} is unknown; choose from {', '.join(FORMATS)}")
    job.format = ALIASES.get(job.format or "", job.format)
    if job.padding not in (None, "drop", "keep"):
        raise DatasetError(f"padding must be 'drop' or 'keep', not {job.padding!r}")
    job.padding = job.padding or ("keep" if job.format == "d4rl" else None)
    job.skip = [job.skip] if isinstance(job.skip, str) else job.skip
    job.roles = dict(job.roles or {})
    for role, key in job.roles.items():
        if role not in (known := (*ROLE_KEYS, *COUNTER_ROLES)):
            raise DatasetError(f"{role!r} is no role; {option('roles')} takes {listed(known)}")
        job.roles[role] = key if key is None else ",".join(map(str, np.array(key, object).flat))
    for name, count in (("max_episode_steps", job.max_episode_steps), ("streams", job.streams)):
        if count is not None and (count < 1 or count % 1):
            raise DatasetError(f"{name} must be a whole number above 0, not {count!r}")
        setattr(job, name, count and int(count))
    try:
        "text".encode(job.encoding or "utf-8")
    except LookupError:
        raise DatasetError(f"{job.encoding!r} is no encoding that Python knows") from None


def _describe(source: Path, job: Job) -> dict[str, Any]:
    """Where the rows came from, within what `attrs` can hold."""
    metadata, room = {}, _METADATA_BYTES
    for key, value in job.metadata.items():
        if (size := len(json.dumps({key: value}))) <= room:
            metadata[key], room = value, room - size
        else:
            job.note(f"skipped the metadata {key[:100]!r}, which is too large for attrs")
    lost = [f"left out {name}, which is incomplete: {why}" for name, why in job.left_out.items()]
    notes = [note[:1000] for note in (*job.notes, *lost)]
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"and {len(notes) - _MAX_NOTES} more notes like these"]
    about = {"name": source.name, "format": job.found_format, "notes": notes, "metadata": metadata}
    return about | ({"incomplete": list(job.left_out)[:_MAX_LISTED]} if lost else {})
