"""Where the episodes of flat arrays end, by any mark other than an end flag.

A mark is a flag on first rows, a short list of each episode's length, start or end, or a column
with each row's episode id or step count. Marks are found by their usual names, or named in `roles`.
"""

import re
from dataclasses import replace

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT, Column, Columns, top
from diskreplay.datasets.roles import COUNTER_ROLES
from diskreplay.datasets.segments import Job, flagged_rows, listed
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import FLAGS, ROLES, plain_name

_EPISODE = r"(episode|eps?|trajectory|traj|rollout|demo|path)s?_?"
_NUMBER = r"(ids?|idxs?|index|indices|num|number|no)"
_IDS = re.compile(rf"{_EPISODE}{_NUMBER}|episodes?|ep|trajectory|traj|rollout")
_STEPS = re.compile(rf"t|(episode_|time_?)?steps?(_{_NUMBER})?|frame_index")
STREAMS = re.compile(rf"(env|agent|worker)(_{_NUMBER})?|stream")
_START_FLAGS = re.compile(r"episode_starts?|is_first")
_BOUNDS = re.compile(
    rf"(.*/)?({_EPISODE})?(?P<kind>len|length|size|end|start|offset|boundarie|bound|split)s?"
    rf"(_{_NUMBER})?|index"
)
IDS = "/ids"
"""Under this name, which no field can have, `marked_ends` adds each row's episode number."""
_LENGTHS = ("len", "length", "size")


def _no_ids() -> str:
    return f"pass {option('roles', {'episode': None})}"


def bounds_key(columns: Columns, length: int, job: Job, padded: bool = False) -> str | None:
    """The key that has each episode's length, start or end.

    `padded` episodes each have a row of the arrays, so only a length or an end can bound them.
    """
    short = {
        name: column
        for name, column in columns.items()
        if 0 < column.length != length and _is_scalar(column) and column.dtype.kind in "iuf"
    }
    if "episode" in job.roles:
        return job.roles["episode"] if job.roles["episode"] in short else None
    for name in short:
        match = _BOUNDS.fullmatch(plain_name(name))
        if match and (not padded or match["kind"] in (*_LENGTHS, "end")):
            return name
    return None


def marked_ends(
    source: Columns, columns: Columns, length: int, job: Job, file_starts: Array | None
) -> tuple[Array | None, bool]:
    """The last rows of episodes by any mark but an end flag, and whether those are all of them.

    `source` has the columns by the source's names, and `columns` by their roles. `columns` is
    changed: a list or a flag that was used is taken out, and each episode's rows are brought
    together. Only a table has `file_starts`. In any other file, a mark that is only guessed from
    its name gives way to flags that contradict it.
    """
    flags = [role for role in FLAGS if role in columns]
    marked, notes = dict(columns), dict(job.notes)
    ends, are_all = _pop_listed_ends(marked, length, job, bool(flags)), True
    if ends is None:
        try:
            ends, are_all = _numbered_ends(source, marked, length, job, file_starts)
        except DatasetError:  # A key that is skipped still marks episodes, unless it is at fault.
            source = {name: column for name, column in source.items() if not job.skips(name)}
            ends, are_all = _numbered_ends(source, marked, length, job, file_starts)
    # These two are no guesses: they are NeoRL's and Stable Baselines' own.
    is_known = any(key in columns and key not in marked for key in ("index", "episode_starts"))
    is_named = any(map(job.roles.get, COUNTER_ROLES))
    if ends is not None and flags and file_starts is None and not (is_known or is_named):
        rows = flagged_rows(marked, length)
        if not _agree(rows, ends, kept_order=marked[flags[0]] is columns[flags[0]]):
            job.notes = notes
            job.note(
                "episodes follow the flags, though a key that looks like their ids, steps or "
                "bounds disagrees; to follow that, name it with "
                f"{option('roles', {'episode': ...})} or {option('roles', {'step': ...})}"
            )
            return None, False
    columns.clear()
    columns.update(marked)
    return ends, are_all


def torn_rows(source: Columns, columns: Columns, edges: Array, job: Job) -> Array:
    """The rows on either side of a table's lost files whose episodes may go on in those."""
    length, kept = int(edges[-1]), np.unique(edges)
    holes, flagged = edges[1:][np.diff(edges) == 0], flagged_rows(columns, length)
    source = {name: column.squeezed() for name, column in source.items() if _is_scalar(column)}
    ids = source.get(_key("episode", _IDS, source, job) or "")
    step = source.get(_key("step", _STEPS, source, job) or "")
    keys = [c for n, c in source.items() if c is ids or STREAMS.fullmatch(plain_name(n))]
    starts = np.unique(np.concatenate([kept[:-1], *(_changes(key, 0) for key in keys)]))
    stops = np.append(starts[1:], length)
    files = kept.searchsorted(starts, "right") * (not _spans_files(ids, step, kept[:-1]))
    codes = np.array([files, *(np.unique(k.take(starts), return_inverse=True)[1] for k in keys)])
    order = np.lexsort(codes)
    same = ~np.diff(codes[:, order]).any(axis=0)
    # Where envs take turns, an episode may be open as far from an edge as any waits for its turn.
    wait = (starts[order[1:]] - stops[order[:-1]])[same].max(initial=0)

    def nearest(distances: Array) -> Array:
        """Of each episode's runs within that distance, the nearest."""
        near = np.flatnonzero((distances >= 0) & (distances <= wait))
        near = near[distances[near].argsort()]
        return near[np.unique(codes[:, near], axis=1, return_index=True)[1]]

    def are_flagged(edge: int) -> bool:
        return bool(np.isin(stops[nearest(edge - stops)] - 1, flagged).all())

    if (job.streams or 1) > 1:  # The other streams' rows are not here to show it.
        are_files_whole = False
    elif len(flagged):
        are_files_whole = all(map(are_flagged, kept[1:]))
    else:
        are_files_whole = not ids or np.array_equal(_changes(ids, 0), kept[1:-1])
    before = np.concatenate([holes[:0], *(stops[nearest(hole - stops)] - 1 for hole in holes)])
    after = np.concatenate([holes[:0], *(starts[nearest(starts - hole)] for hole in holes)])
    if step and _is_whole(step) and len(after):
        after = after[step.take(after) > min(v.min() for _, v in step.slabs())]
    elif are_files_whole:
        after = after[:0]
    return np.union1d(after, before[:0] if are_files_whole else np.setdiff1d(before, flagged))


def _agree(flagged: Array, ends: Array, kept_order: bool) -> bool:
    """Whether flags fit these ends. They may come on early, if they stay on or are on at every end.

    If the mark would move rows, they must be on at ends alone.
    """
    if not kept_order:
        # A key that has each episode's return at its end would leave those steps by themselves.
        are_alone = len(flagged) > 0 and np.isin(flagged - 1, ends).all()
        return bool(np.isin(flagged, ends).all() and not are_alone)
    lasts = flagged[np.diff(flagged, append=-1) != 1]
    return bool(np.isin(lasts, ends).all() or np.isin(ends[:-1], flagged).all())


def _pop_listed_ends(columns: Columns, length: int, job: Job, has_flags: bool) -> Array | None:
    """The last rows of episodes, from a flag on first rows or a list of lengths or offsets."""
    for key, column in columns.items():
        is_start = _START_FLAGS.fullmatch(plain_name(key)) and not (has_flags and key == "is_first")
        if is_start and column.length == length:
            starts = columns.pop(key).as_flag(length).true_rows()
            return np.append(starts[starts > 0] - 1, length - 1)
    name = bounds_key(columns, length, job)
    if name is None:
        return None
    stops = _stops(plain_name(name), columns[name].load().ravel(), length)
    if stops is None and has_flags and name not in ("index", job.roles.get("episode")):
        return None
    if stops is None:
        raise DatasetError(
            f"{name!r} should hold the lengths or the first rows of episodes, in {length} steps; "
            f"if it does not, pass {option('skip', [name])}"
        )
    del columns[name]
    return np.asarray(np.union1d(stops[stops > 0], [length]) - 1)


def _stops(name: str, values: Array, length: int) -> Array | None:
    """The rows at which episodes stop, if the values fit the kind of list that `name` suggests."""
    if not ((values >= 0) & (values <= length) & (values % 1 == 0)).all():
        return None
    values = values.astype(np.int64)
    match = _BOUNDS.fullmatch(name)
    kind = (match["kind"] or "start") if match else None
    if kind == "split" and (np.diff(values) <= 0).any():
        return None  # Not the cuts of `numpy.split`, but each episode's train or test split.
    if kind in _LENGTHS or (kind is None and values.sum() == length):
        return values.cumsum() if values.sum() == length else None
    if kind in ("end", None) and values.max() == length - 1 and values.min() > 0:
        return values + 1
    is_sorted = kind == "start" or (np.diff(values) >= 0).all()
    return values if is_sorted and (kind != "end" or values.max() == length) else None


def _numbered_ends(
    source: Columns, columns: Columns, length: int, job: Job, file_starts: Array | None
) -> tuple[Array | None, bool]:
    """`marked_ends` by each row's episode id, stream and step count."""
    source = {name: column.squeezed() for name, column in source.items()}
    source = {n: c for n, c in source.items() if c.length == length or c.problem}
    is_table = file_starts is not None
    id_key, step_key = _key("episode", _IDS, source, job), _key("step", _STEPS, source, job)
    ids = source.get(id_key or "")
    if ids and not (is_table or "episode" in job.roles or _is_id(ids)):
        ids = None
    if ids is not None and ids.problem:
        raise DatasetError(f"{ids.name!r} {ids.problem}; if it is no episode's id, {_no_ids()}")
    if ids is not None and is_table and _has_fractions(ids):
        raise DatasetError(
            f"the ids in {ids.name!r} are not whole numbers, so 1.1 and 1.10 would be one episode; "
            f"write them as 1-1 and 1-10, or {_no_ids()}"
        )
    if ids is not None and _is_whole(ids):
        columns[IDS] = ids
    keys = [] if ids is None else [ids]
    if keys or (is_table and "episode" not in job.roles):
        keys += [c for n, c in source.items() if STREAMS.fullmatch(plain_name(n)) and _is_id(c)]
    file_starts = np.zeros(1, np.int64) if file_starts is None else file_starts
    step = source.get(step_key or "")
    runs = _Runs(keys, step if step and _is_whole(step) else None, file_starts, length, ids)
    if runs.breaks.sum() > length / 2:
        runs = _Runs(keys, None, file_starts, length, ids)
        if is_table:
            job.note(f"{step_key!r} does not count up by one, so it does not order the rows")
    if runs.skips:
        job.note(f"where {step_key!r} skips steps, an episode is cut, and marked truncated")
    if (np.diff(runs.order) < 0).any():
        job.note(
            f"rows with the same {listed([key.name for key in keys])} lie apart or out of order, "
            f"and were brought together; to keep the order of the file, {_no_ids()}"
        )
        columns.update({name: runs.gathered(column) for name, column in columns.items()})
    if len(runs.ends) == 1:
        return (runs.ends if ids else None), False
    return runs.ends, ids is not None or runs.restarts


class _Runs:
    """Runs of rows that have the same keys and count up by one, sorted into episodes.

    `order` sorts the runs, and `ends` are the episodes' last rows after that. `breaks` says where
    the count does not go on between runs with the same keys: there it `skips` or `restarts`.
    """

    def __init__(
        self,
        keys: list[Column],
        step: Column | None,
        file_starts: Array,
        length: int,
        ids: Column | None,
    ) -> None:
        changes = [_changes(key, 0) for key in keys] + ([_changes(step, 1)] if step else [])
        starts = np.unique(np.concatenate([file_starts, *changes]))
        sizes = np.diff(starts, append=length)
        values = [_codes(key, starts) for key in keys]
        if not _spans_files(ids, step, file_starts):
            values.append(file_starts.searchsorted(starts, "right"))
        _, seen, which = np.unique(values, axis=1, return_index=True, return_inverse=True)
        episodes = seen[which.ravel()]
        counts = step.take(starts).astype(np.int64) if step else np.zeros_like(starts)
        order = np.lexsort((counts, episodes))
        # An id that was used twice has some step twice, and then the file's order decides.
        overlap = np.diff(counts[order]) < sizes[order][:-1]
        if not ids or (overlap & (np.diff(episodes[order]) == 0)).any():
            order = episodes.argsort(kind="stable")
        same = np.diff(episodes[order]) == 0
        gaps = np.diff(counts[order]) - sizes[order][:-1] if step else np.zeros(len(same))
        self.order, self.breaks = order, same & (gaps != 0)
        self.skips, self.restarts = bool((same & (gaps > 0)).any()), bool((same & (gaps < 0)).any())
        self._stops = sizes[order].cumsum()
        self._shifts = (starts + sizes)[order] - self._stops
        self.ends: Array = self._stops[np.append(~same | self.breaks, True)] - 1

    def gathered(self, column: Column) -> Column:
        """A column with its rows in the new order."""
        if column.length != self._stops[-1]:
            return column.misfit(f"there are {self._stops[-1]} steps")

        def read(start: int, stop: int) -> Array:
            rows = np.arange(start, stop)
            return column.take(rows + self._shifts[self._stops.searchsorted(rows, "right")])

        return replace(column, read=read)


def _spans_files(ids: Column | None, step: Column | None, file_starts: Array) -> bool:
    """Shards of one table share their ids; the logs of several runs each start them again."""
    if ids is None:
        return False
    firsts = [_codes(column, file_starts) for column in (ids, step) if column]
    return ids.name == "eps_id" or np.unique(firsts, axis=1).shape[1] == len(file_starts)


def _changes(column: Column, by: int) -> Array:
    """The rows whose value is not the one before plus `by`."""
    found, last = [], column.read(0, 1)
    for start, values in column.slabs():
        before = np.concatenate([last, values[:-1]])
        found.append(start + np.flatnonzero(values != (before + by if by else before)))
        last = values[-1:]
    return np.concatenate(found)


def _codes(column: Column, rows: Array) -> Array:
    """The ids at some rows, as small integers."""
    values = column.take(rows)
    if len(empty := np.flatnonzero(values == "" if values.dtype == TEXT else values != values)):
        raise DatasetError(
            f"{column.name!r} is empty at row {rows[empty[0]]}; fill it in, or {_no_ids()}"
        )
    return np.unique(values, return_inverse=True)[1]


def _key(role: str, usual: re.Pattern[str], columns: Columns, job: Job) -> str | None:
    if role in job.roles:
        return job.roles[role]
    found = [
        name
        for name, column in columns.items()
        if usual.fullmatch(plain_name(name)) and name not in job.roles.values()
        if _is_scalar(column) or column.problem
    ]
    return found[0] if found else None


def _is_scalar(column: Column) -> bool:
    return not column.problem and len(column.squeezed().shape) == 1


def _is_id(column: Column) -> bool:
    return _is_scalar(column) and (column.dtype == TEXT or _is_whole(column))


def _is_whole(column: Column) -> bool:
    """`numpy.savetxt` writes every number as a float."""
    if column.dtype.kind != "f" or column.problem:
        return column.dtype.kind in "iu"
    return all((np.isfinite(v) & (v == v.round())).all() for _, v in column.slabs())


def _has_fractions(column: Column) -> bool:
    return column.dtype.kind == "f" and any((v % 1 > 0).any() for _, v in column.slabs())


def possible_marks(columns: Columns, length: int) -> list[str]:
    """The keys without a role that look like a flag, an episode's id or a list of bounds."""
    found = []
    for name, column in columns.items():
        if top(name) in ROLES or not _is_scalar(column) or column.dtype.kind not in "biuf":
            continue
        values = next(column.squeezed().slabs(), (0, np.zeros(0)))[1].astype(float)
        if not len(values) or (values % 1 != 0).any():
            continue
        rises = np.diff(values)
        is_flag = np.isin(values, (0, 1)).all() and 0 < values.mean() <= 0.5
        is_id = (rises >= 0).all() and 0 < (rises > 0).sum() < len(rises) / 2
        if is_flag or is_id or column.length < length:
            found.append(column.name)
    return found
