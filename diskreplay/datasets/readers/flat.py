"""D4RL and every other file whose arrays hold all the steps, one after another."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets import segments
from diskreplay.datasets.checks import listed, malformed
from diskreplay.datasets.columns import NO_ROWS, TEXT, Column, Columns, first_under, top
from diskreplay.datasets.files.file import File
from diskreplay.datasets.job import OWN_KEY, Job
from diskreplay.datasets.readers import stacked
from diskreplay.datasets.roles import COUNTER_ROLES, flat_roles, unknown_key, with_own_names
from diskreplay.datasets.rules import boundaries, keys, padding, resets
from diskreplay.datasets.segments import END_FLAGS, SOURCE_EPISODE, Segment, count_steps
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLE_KEYS, ROLES

_EXPORTED_FLAGS = {"terminals", "timeouts"}


def is_exported(file: File) -> bool:
    """Whether `export_dataset` wrote this file, whose fields may have any library's names."""
    return {*file.names} >= _EXPORTED_FLAGS and OWN_KEY in (*file.names, *file.attrs())


def read(file: File, job: Job) -> Iterator[Segment]:
    """The file's steps."""
    name, metadata = file.path.name, file.attrs()
    if OWN_KEY in file.names and not (text := file.column(OWN_KEY)).shape:
        metadata[OWN_KEY] = text.load()[0]
    without = [OWN_KEY] if OWN_KEY in metadata else []
    own = job.describe(metadata)
    is_changed = job.streams or not job.roles.keys().isdisjoint((*FLAGS, *COUNTER_ROLES))
    is_changed = is_changed or any(map(job.skips, (*END_FLAGS, *_EXPORTED_FLAGS)))
    if "fields" in own and is_exported(file) and not is_changed:
        without = [key for key in without if key not in own["fields"]]
        columns = with_own_names(file.columns("", without), own["fields"], job)
        found: Iterable[Segment] = [segments.flagged(name, columns, job)]
    else:
        columns = file.columns("", [*without, "virtual"])
        if "virtual" in file.names:
            job.note("skipped 'virtual', which holds views of the other arrays")
        job.describe(scalars := _pop_metadata(columns, job))
        found = read_columns(name, columns, job, segments.number_label(name) | metadata | scalars)
    for segment in found:
        if "episodes" in own:
            segment.labels |= _exported_labels(segment, own["episodes"], job)
        yield segment


def _exported_labels(segment: Segment, exported: dict[str, Any], job: Job) -> Columns:
    """The labels that `export_dataset` wrote, unless the rows have changed since."""
    with malformed(f"the metadata {OWN_KEY!r}"):
        lasts = np.cumsum(exported["lengths"]) - 1
        if lasts[-1] + 1 != segment.length or not np.isin(segment.lasts, lasts).all():
            job.note("skipped the labels, since the episodes are not those that were exported")
            return {}
        labels = {n: np.array(v, object).reshape(len(lasts)) for n, v in exported["labels"].items()}
        return {name: Column.per_step(name, values, lasts) for name, values in labels.items()}


def _pop_metadata(columns: Columns, job: Job) -> dict[str, Any]:
    """Take out the scalars. `metadata/*` goes by name: a weight can have N rows by chance."""
    found, roles = {}, flat_roles(columns, job) if job.in_folder else {}
    scalars = [c.name for r in ("action", "reward") if (c := roles.get(r)) and not c.shape]
    if scalars and (obs := roles.get("obs")) and len(obs.shape) == 1 and obs.dtype.kind == "f":
        raise DatasetError(
            f"{scalars[0]!r} is one value, so each file seems to hold one step; stack each "
            f"episode's steps in one file, or else pass {option('skip', scalars)}"
        )
    for name, column in list(columns.items()):
        if job.skips(name):
            continue
        if not column.shape and not column.problem and top(name).lower() not in ROLE_KEYS["obs"]:
            if column.dtype == TEXT or column.dtype.kind in "biuf":
                found[name] = columns.pop(name).load().tolist()[0]
        elif top(name) == "metadata":
            job.note("skipped the arrays under 'metadata', which are not per step")
            del columns[name]
    return found


def read_columns(
    name: str, source: Columns, job: Job, metadata: dict[str, Any], edges: Array | None = None
) -> Iterator[Segment]:
    """The steps in some columns, which have the source's names.

    `metadata` is about the whole file, and becomes labels if that may be one episode. Only a table
    has `edges`: the first row of each of its files, and the end of the last.
    """
    for key in map(job.roles.get, COUNTER_ROLES):
        if key is not None and key not in source:
            raise unknown_key(key, source)
    columns = flat_roles(source, job)
    roles = set(map(top, columns))
    is_known = "obs" in (*roles, *job.roles) or roles.issuperset(END_FLAGS)
    if not is_known and (edges is None or roles.isdisjoint(ROLES)):
        raise DatasetError(
            f"no known format has the keys {listed(dict.fromkeys(map(top, source)))}; name "
            "them with " + option("roles", dict.fromkeys(("obs", "action", "reward", "done"), ...))
        )
    if not job.streams and (axis := stacked.episode_axis(columns, job)) is not None:
        return padding.only_steps(stacked.read(name, columns, axis, job), job)
    return padding.only_steps(
        _streams(name, source, count_steps(columns), job, metadata, edges), job
    )


def _streams(
    name: str, source: Columns, length: int, job: Job, metadata: dict[str, Any], edges: Array | None
) -> Iterator[Segment]:
    for stream in range(count := (job.streams or 1) if length else 0):
        own = stacked.stream_of(source, length, count, stream) if count > 1 else source
        own_edges = None if edges is None else (edges + count - 1 - stream) // count
        yield _steps(f"stream {stream}" if count > 1 else name, own, job, metadata, own_edges)


def _steps(
    name: str, source: Columns, job: Job, metadata: dict[str, Any], edges: Array | None
) -> Segment:
    """Those of one stream. Flags, marks and resets all end episodes."""
    room = count_steps(columns := flat_roles(source, job))
    columns = padding.trimmed(columns, job, is_episode=False) if edges is None else columns
    source = padding.cut(source, room, length := count_steps(columns))
    keys.add_implied_flags(columns, length, job)
    marks = boundaries.find_marks(source, columns, length, job, edges)
    columns, ends = marks.columns, marks.ends
    if not job.streams:
        job.once(name, resets.refuse_turns, columns, length, ends, job)
    if marks.disorder:
        raise DatasetError(marks.disorder)
    flags, cuts = segments.flagged_rows(columns, length), NO_ROWS
    is_flagged = segments.has_flags(columns)
    if ends is None:
        is_one = not is_flagged and _is_one_episode(columns, length, job)
        ends = np.array([length - 1]) if is_one else NO_ROWS
    knows_limits = resets.knows_limits(columns)
    may_reset = not (marks.are_all or job.max_episode_steps) and (is_flagged or not len(ends))
    if may_reset and not knows_limits:
        cuts = job.once(name, resets.find, columns, length, job)
    elif may_reset:
        job.detects_resets.append(not job.streams and resets.are_rare(columns, length, flags))
    if marks.are_all and _stays_on(flags, ends):
        flags = np.intersect1d(flags, ends)
    lasts = np.unique(np.concatenate([flags, ends, cuts, [length - 1]]))
    keys.add_masks(columns, lasts, job, marks.are_all)
    is_untold = job.roles.keys().isdisjoint(END_FLAGS) if knows_limits else may_reset
    if is_untold and columns.keys().isdisjoint(("terminated", "done")):
        job.note(
            f"no key marks terminations; if one does, pass {option('roles', {'terminated': ...})}"
        )
    if (obs := first_under(columns, "obs")) and obs.length == length + len(lasts):
        columns = segments.with_next_states(columns, lasts)
    labels = dict(metadata) if job.in_folder or len(lasts) == 1 else {}
    if len(lasts) > 1 or job.max_episode_steps:
        labels.pop(SOURCE_EPISODE, None)
    labels |= {SOURCE_EPISODE: marks.ids} if marks.ids else {}
    # If both flags are there and in use, a real end would have had one.
    has_both = columns.keys() >= set(END_FLAGS) and len(flags)
    # Nor does an episode end with its file, if a file holds several.
    are_shards = not marks.are_all and not np.isin(flags, ends).all()
    over = NO_ROWS if has_both or (are_shards and not marks.ids) else ends
    breaks = np.setdiff1d(marks.breaks, flags)
    segment = segments.episodes(name, columns, lasts, job, labels, np.setdiff1d(over, breaks))
    lacks_start = np.union1d(breaks + 1, boundaries.late_starts(marks))
    segment.marks |= {"cut": cuts, "lacks_start": lacks_start}
    if edges is not None:
        segment.marks["ends_file"] = np.intersect1d(edges - 1, lasts)
    if edges is not None and job.skip_incomplete:
        segment.marks["torn"] = boundaries.torn(name, lasts, marks, flags, edges)
    terminated, truncated = (np.intersect1d(segment.marks[role], lasts) for role in END_FLAGS)
    if len(truncated) and _stays_on(terminated, truncated):
        job.note(
            f"{job.flag_keys.get('terminated', 'done')!r} stays true for several steps, as in "
            f"AntMaze, and each of them ends an episode; {option('roles', {'terminated': None})} "
            "keeps it as an ordinary field, and leaves the ends to the time limits"
        )
    return segment


def _stays_on(rows: Array, ends: Array) -> bool:
    """Whether a flag is set on two rows in a row, and the first is not one of `ends`."""
    return not np.isin(rows[:-1][np.diff(rows) == 1], ends).all()


def _is_one_episode(columns: Columns, length: int, job: Job) -> bool:
    """Whether a file without any known mark is one episode."""
    if job.in_folder or ((obs := first_under(columns, "obs")) and obs.length == length + 1):
        return True
    if job.max_episode_steps or "terminated" in job.roles or first_under(columns, "next_obs"):
        return False
    if marks := keys.possible_marks(columns, length):
        raise DatasetError(
            f"{listed(marks)} may mark where episodes end; name a flag with "
            f"{option('roles', {'terminated': marks[0]})} and ids, lengths or offsets with "
            f"{option('roles', {'episode': marks[0]})}, or pass "
            f"{option('roles', {'terminated': None})} if the file is one episode"
        )
    job.note(
        "no key is known to mark where episodes end, so the file was read as one; else name it "
        f"with {option('roles', {'terminated': ...})} or {option('roles', {'episode': ...})}, or "
        f"pass {option('max_episode_steps')}"
    )
    return True
