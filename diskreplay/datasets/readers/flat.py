"""D4RL and every other file whose arrays hold all the steps, one after another."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.checks import malformed
from diskreplay.datasets.columns import (
    TEXT,
    Column,
    Columns,
    first_under,
    per_step,
    spans,
    top,
    true_at,
)
from diskreplay.datasets.files.file import File
from diskreplay.datasets.readers import stacked
from diskreplay.datasets.readers.boundaries import Marks, find_marks, possible_marks, torn_episodes
from diskreplay.datasets.roles import COUNTER_ROLES, flat_roles, unknown_key, with_own_names
from diskreplay.datasets.segments import (
    END_FLAGS,
    EPISODE_NAME,
    OWN_KEY,
    RAW_FLAGS,
    SOURCE_EPISODE,
    TORN,
    UNEXPLAINED_ENDS,
    Job,
    Segment,
    count_steps,
    cut,
    flagged,
    has_flags,
    listed,
    number_label,
    pop_flags,
    with_next_states,
)
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import ROLE_KEYS, ROLES

_EXPORTED_FLAGS = {"terminals", "timeouts"}
_NEEDED = ("obs", "action", "reward", "terminated")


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
    is_changed = job.roles or job.streams or any(map(job.skips, (*END_FLAGS, *_EXPORTED_FLAGS)))
    if "fields" in own and is_exported(file) and not is_changed:
        without = [key for key in without if key not in own["fields"]]
        columns = with_own_names(file.columns("", without), own["fields"], job)
        found: Iterable[Segment] = [flagged(name, columns, job)]
    else:
        columns = file.columns("", [*without, "virtual"])
        if "virtual" in file.names:
            job.note("skipped 'virtual', which holds views of the other arrays")
        job.describe(scalars := _pop_metadata(columns, job))
        found = segments(name, columns, job, number_label(name) | metadata | scalars)
    exported = own.get("episodes")
    return (_with_exported_labels(each, exported, job) if exported else each for each in found)


def _with_exported_labels(segment: Segment, exported: dict[str, Any], job: Job) -> Segment:
    """Add the labels that `export_dataset` wrote, unless the rows have changed since."""
    labels = dict(segment.labels)
    with malformed(f"the metadata {OWN_KEY!r}"):
        ends = np.cumsum(exported["lengths"]) - 1
        if ends[-1] + 1 != segment.length or not np.isin(segment.ends.true_rows(), ends).all():
            job.note("skipped the labels, since the episodes are not those that were exported")
            return segment
        for name, values in exported["labels"].items():
            kind = np.dtype(next((type(v) for v in values if v is not None), float))
            if kind.kind == "U":
                kind, array = TEXT, np.array([text or "" for text in values], TEXT)
            else:
                array = np.array(values, float)  # NaN where an episode lacks the label.
            column = per_step(name, array.reshape(ends.shape), ends, segment.length)
            labels[name] = replace(column, dtype=kind)
    return replace(segment, labels=labels)


def segments(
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
            f"them with {option('roles', dict.fromkeys(_NEEDED, ...))}"
        )
    if not job.streams and (axis := stacked.episode_axis(columns, job)) is not None:
        yield from stacked.read(columns, axis, job)
    elif (length := count_steps(columns)) and (count := job.streams or 1) > 1:
        for stream in range(count):
            own = stacked.stream_of(source, length, count, stream)
            own_edges = None if edges is None else (edges + count - 1 - stream) // count
            yield from _steps(f"stream {stream}", own, job, metadata, own_edges)
    elif length:
        yield from _steps(name, source, job, metadata, edges)


def _steps(
    name: str, source: Columns, job: Job, metadata: dict[str, Any], edges: Array | None
) -> Iterator[Segment]:
    """Those of one stream."""
    columns = flat_roles(source, job)
    length = count_steps(columns)
    _flags_from_continuation(columns, length)
    file_starts = None if edges is None else np.unique(edges[edges < length])
    marks = find_marks(source, columns, length, job, file_starts)
    columns, has_both = dict(marks.columns), columns.keys() >= set(END_FLAGS)
    early, unflagged = _end_episodes(columns, marks, length, job)
    ends = (columns["terminated"] | columns["truncated"]).true_rows()
    episodes, lasts = spans(ends, length), np.union1d(ends, [length - 1])
    if edges is not None and job.skip_incomplete and not _are_files(name, marks, lasts, edges):
        torn = per_step(TORN, torn_episodes(source, marks, lasts, edges, job), lasts, length)
        columns[TORN] = replace(torn, is_spare=True)
    labels = _pop_labels(columns, ends, len(episodes), length, job)
    shared = dict(metadata) if job.in_folder or len(episodes) == 1 else {}
    if len(episodes) > 1 or job.detect_resets or job.max_episode_steps:
        shared.pop(SOURCE_EPISODE, None)
    if has_both and 0 < len(unflagged) < len(ends):  # A real end would have had its flag.
        labels["complete"] = per_step("complete", ~np.isin(ends, unflagged), ends, length)
        shared["ending"] = "interrupted"
        job.note("episodes that stop with neither flag set are marked interrupted")
    if marks.ids:
        labels.setdefault(SOURCE_EPISODE, marks.ids)
    if _count_obs(columns) != length + len(episodes):
        yield Segment(name, length, columns, early_flags=early, labels=shared | labels)
        return
    # The observations include each episode's final one.
    for n, (rows, own) in enumerate(
        zip(cut(columns, episodes), cut(labels, episodes), strict=True)
    ):
        steps = rows["terminated"].length
        rows = with_next_states(rows, steps)
        place = f"episode {n} of {name}" if len(episodes) > 1 else name
        yield Segment(place, steps, rows, early_flags=early, labels=shared | own)


def _are_files(name: str, marks: Marks, lasts: Array, edges: Array) -> bool:
    """Whether each file of a table is one episode, by its name or for lack of other marks."""
    match = EPISODE_NAME.fullmatch(name.partition(".")[0])
    is_said = (match and match[1]) or not (has_flags(marks.columns) or marks.are_all or marks.ids)
    return bool(is_said) and np.array_equal(lasts + 1, np.unique(edges[edges > 0]))


def _pop_metadata(columns: Columns, job: Job) -> dict[str, Any]:
    """Take out the scalars. `metadata/*` goes by name: a weight can have N rows by chance."""
    found = {}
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


def _pop_labels(columns: Columns, ends: Array, count: int, length: int, job: Job) -> Columns:
    """Take out the arrays with a value for each of `count` episodes, and repeat it every step."""
    labels = {}
    for name, column in list(columns.items()):
        fits = column.squeezed().shape == (count,) and count != length and top(name) not in ROLES
        if fits and not column.problem and column.dtype.kind != "c":
            job.note(f"{name!r} has one value for each episode, and is stored as a label")
            labels[name] = per_step(name, columns.pop(name).squeezed().load(), ends, length)
    return labels


def _flags_from_continuation(columns: Columns, length: int) -> None:
    """TD3's `not_done` and JAXRL's `masks` are 0 where the episode ends."""
    for key in ("not_done", "not_dones"):
        if key in columns and columns.keys().isdisjoint(("done", "terminated")):
            columns["done"] = ~columns.pop(key).as_flag(length)
    is_jaxrl = "done" in columns and columns["done"].name == "dones_float"
    if is_jaxrl and "masks" in columns and "terminated" not in columns:
        columns["terminated"] = ~columns.pop("masks").as_flag(length)


def _end_episodes(columns: Columns, marks: Marks, length: int, job: Job) -> tuple[bool, Array]:
    """Give `columns` a `terminated` and a `truncated` flag, from whatever marks the ends.

    Returns whether flags that came before an episode's end were moved to `RAW_FLAGS`, and the
    ends that had no flag.
    """
    is_flagged, ends, are_all = has_flags(columns), marks.ends, marks.are_all
    knows_limits = "truncated" in columns or {"terminated", "done"} <= columns.keys()
    only_limits = knows_limits and columns.keys().isdisjoint(("terminated", "done"))
    if only_limits and job.roles.keys().isdisjoint(END_FLAGS):
        _note_no_terminations(job)
    if not job.streams:
        stacked.refuse_turns(columns, length, ends is not None)
    if ends is None and not is_flagged and _is_one_episode(columns, length, job):
        ends = np.array([length - 1])
    terminated, truncated = pop_flags(columns, length, job)
    early = are_all and ends is not None and _stays_on(terminated | truncated, ends)
    if early and ends is not None:
        columns.update(zip(RAW_FLAGS, (terminated, truncated), strict=True))
        terminated, truncated = (flag & true_at(ends, length) for flag in (terminated, truncated))
    elif knows_limits and _stays_on(terminated, truncated.true_rows()):
        job.note(
            f"{terminated.name!r} stays true for several steps, as in AntMaze, and each of them "
            f"ends an episode; {option('roles', {'terminated': None})} keeps it as an ordinary "
            "field, and leaves the ends to the time limits"
        )
    if ends is not None and not is_flagged:
        job.note(UNEXPLAINED_ENDS)
    elif not (knows_limits or job.max_episode_steps or are_all):
        truncated = _unmarked_time_limits(columns, length, job) & ~terminated
        if not is_flagged:
            _note_no_terminations(job)
    unflagged = np.empty(0, np.int64)
    if ends is not None:
        unflagged = np.setdiff1d(ends, (terminated | truncated).true_rows())
        truncated = truncated | true_at(unflagged, length)
    columns.update(terminated=terminated, truncated=truncated)
    return early, unflagged


def _stays_on(flag: Column, ends: Array) -> bool:
    """Whether a flag is true on two rows in a row, and the first is not one of `ends`."""
    rows = flag.true_rows()
    return len(ends) > 0 and not np.isin(rows[:-1][np.diff(rows) == 1], ends).all()


def _is_one_episode(columns: Columns, length: int, job: Job) -> bool:
    """Whether a file without any known mark is one episode."""
    if job.in_folder or _count_obs(columns) == length + 1:
        return True
    if job.max_episode_steps or "terminated" in job.roles or first_under(columns, "next_obs"):
        return False
    if marks := possible_marks(columns, length):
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


def _count_obs(columns: Columns) -> int:
    return obs.length if (obs := first_under(columns, "obs")) else 0


def _note_no_terminations(job: Job) -> None:
    job.note(f"no key marks terminations; if one does, pass {option('roles', {'terminated': ...})}")


def _unmarked_time_limits(columns: Columns, length: int, job: Job) -> Column:
    """Have the store find resets by `next_obs`, and flag those that unlike dtypes hide from it."""
    if first_under(columns, "next_obs"):
        job.detect_resets = True
        job.note(
            "in case a time limit is unmarked, an episode also ends wherever an observation "
            "differs from the next observation of the step before"
        )
    else:
        job.lacks_time_limits = True
    found = [np.empty(0, np.int64)]
    for name, obs in columns.items():
        later = columns.get(f"next_{name}") if top(name) == "obs" else None
        if later is None or obs.dtype == later.dtype or TEXT in (obs.dtype, later.dtype):
            continue
        if obs.shape != later.shape or obs.length != length or obs.varies:
            continue
        # One may be the other rounded, so floats are compared in the narrower type.
        floats = [column.dtype for column in (obs, later) if column.dtype.kind == "f"]
        dtype = min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype(np.int64))
        for start, values in obs.rows(1, length).slabs():
            one, two = values.astype(dtype), later.read(start, start + len(values)).astype(dtype)
            unlike = (one != two) & ~(np.isnan(one) & np.isnan(two))
            found.append(start + np.flatnonzero(unlike.reshape(len(values), -1).any(axis=1)))
    return true_at(np.unique(np.concatenate(found)), length)
