"""What a source says of each episode: its labels, and where and why it ends."""

import re
from array import array
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay._native.lookup import ENDINGS
from diskreplay.buffer import ReplayBuffer
from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT, Column, Columns, spans, top, true_at
from diskreplay.datasets.segments import END_FLAGS, Job, Segment
from diskreplay.fields.roles import ROLES
from diskreplay.fields.tree import flatten
from diskreplay.sampling.episodes import COLUMNS

TASKS = [
    f"{group}{kind}instruction"
    for group in ("", "obs/")
    for kind in ("language_", "natural_language_", "")
]
"""The keys that have an episode's task."""
_SUCCESSES = [
    f"{group}{key}"
    for group in ("", "next_infos/", "next_info/", "infos/", "info/")
    for key in ("success", "is_success")
]
_COMPLETENESS = {"complete", "ending"}
_MAX_TEXT = 4096
_MAX_LABELS = 1000
_ROUND_LENGTH, _LONG_LENGTH = 50, 10
_PERIOD, _CHANCE = 1000, 0.01
_NEVER_TIME_LIMITS = re.compile(r".*(terminated|terminations|is_terminal)s?", re.IGNORECASE)


def with_usual_labels(segment: Segment, labels: dict[str, Any], job: Job) -> Segment:
    """Add `labels`, `success`, `task` and the scalars as labels, and drop the skipped columns."""
    columns, labels = {}, dict(labels)
    for name, column in segment.columns.items():
        is_one = not column.shape or (name in TASKS and column.shape == (1,) and segment.length > 1)
        if job.skips(name, column) and name not in END_FLAGS:
            continue
        if is_one and not column.problem and top(name) not in ROLES:
            labels[name] = column.load()
        else:
            columns[name] = column
    labels |= segment.labels
    for column in filter(None, map(segment.columns.get, _SUCCESSES)):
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
    return replace(
        flag, dtype=np.dtype(bool), read=lambda a, b: np.sign(flag.read(a, b).clip(0) * 1.0)
    )


class Labels:
    """Each label as runs of rows with one value, since only the store knows where it cuts episodes.

    An episode has the value at its last row. None is no value.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._refused: set[str] = set()
        self.runs: dict[str, tuple[array[int], list[Any]]] = defaultdict(lambda: (array("q"), []))
        """The first row and the value of each run, by the label's name."""

    def add(self, segment: Segment, first_row: int) -> None:
        own = _COMPLETENESS if segment.labels.keys() >= _COMPLETENESS else ()  # Perhaps ours.
        labels = flatten(segment.labels)
        labels = {n: value for n, value in labels.items() if n in own or not self._job.skips(n)}
        for name in labels.keys() & set(COLUMNS).difference(own):
            self._rename(labels, name)
        for name, label in labels.items():
            if label is None or name in self._refused:
                continue
            starts, values = _runs(label)
            self.runs[name][0].extend(first_row + start for start in (*starts, segment.length))
            self.runs[name][1].extend((*values, None))
            is_name = 0 < len(name) < 250 and name.isprintable()
            if not (is_name and len(self.runs) <= _MAX_LABELS and all(map(_is_storable, values))):
                self._job.note(
                    f"skipped each episode's {name!r}; a store takes {_MAX_LABELS} labels, each a "
                    f"bool, a number or up to {_MAX_TEXT} characters"
                )
                self._refused.add(name)
                del self.runs[name]

    def pop_completeness(self, lasts: Array) -> tuple[Array, Array]:
        """Whether the labels call each episode incomplete, and the ending that they give it."""
        if not {*self.runs.get("ending", ((), [0]))[1]} <= {*ENDINGS, "", None}:  # Not an export's.
            for name in sorted(_COMPLETENESS.intersection(self.runs)):
                self._rename(self.runs, name)
        complete, ending = self._pop("complete", lasts), self._pop("ending", lasts)
        return np.isin(complete, [False]), ending

    def store(self, buffer: ReplayBuffer, lasts: Array) -> None:
        """Label the episodes that end at these rows, and any others that the store has found."""
        if self.runs and self._job.detect_resets:
            lasts = buffer.episode_table()["last_id"]
        for name in list(self.runs):
            values = self._pop(name, lasts)
            given = np.flatnonzero([value not in (None, "") for value in values])
            if len(given):
                buffer.label(lasts[given], **{name: _of_one_type(values[given].tolist())})

    def _rename(self, labels: dict[str, Any], name: str) -> None:
        label = labels.pop(name)
        if not self._job.skips(name):
            self._job.note(f"the label {name!r} is stored as 'raw_{name}'; its name is taken")
            labels[f"raw_{name}"] = label

    def _pop(self, name: str, rows: Array) -> Array:
        starts, values = self.runs.pop(name, ([], []))
        found: Array = np.array([None, *values], object)[np.searchsorted(starts, rows, "right")]
        return found


def _runs(label: Any) -> tuple[list[int], list[Any]]:
    """The rows of a segment at which a label takes a new value, and those values."""
    if not isinstance(label, Column):
        value = label.tolist() if isinstance(label, np.ndarray | np.generic) else label
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        return [0], [value if value == value else None]
    starts, values = [], []
    for start, slab in label.slabs():
        rows = np.append(0, Column.of(label.name, slab).changes())
        starts += (start + rows).tolist()
        values += slab[rows].tolist()
    return starts, [None if v != v else bool(v) if label.dtype == bool else v for v in values]


def _is_storable(value: Any) -> bool:
    is_text = isinstance(value, str) and len(value) <= _MAX_TEXT
    return is_text or value is None or isinstance(value, int | float)


def _of_one_type(values: list[Any]) -> list[Any]:
    """Bools, or else floats, or else text. Rounded to a float, a seed would be of no use."""
    if any(isinstance(v, str) or (isinstance(v, int) and abs(v) > 2**53) for v in values):
        return [str(value).rstrip("\0") for value in values]
    return values if all(isinstance(value, bool) for value in values) else [*map(float, values)]


class Endings:
    """`add` every segment in order, and then `settle`. Rows are numbered over the whole source."""

    def __init__(self, job: Job) -> None:
        self.rows = 0
        self.lasts = np.empty(0, np.int64)
        """The last row of each episode."""
        self.flags: Columns = {}
        """The end flags to store, and the flags `is_first`, `interrupts` and `lacks_start`."""
        self.ends_in_cut = False
        """Whether the last episode is over, though no flag ends it."""
        self._job, self._lacks_start = job, False
        self._marked: dict[str, array[int]] = defaultdict(lambda: array("q"))

    def add(self, segment: Segment) -> None:
        if not segment.resumes:
            self._lacks_start = segment.lacks_start
            self._marked["stops"].extend([self.rows - 1] if self.rows else [])
        if not segment.length:
            return
        for name in END_FLAGS:
            self._marked[name].extend((self.rows + segment.columns[name].true_rows()).tolist())
        if self._lacks_start:
            self._marked["lacks_start"].append(self.rows)
        self._lacks_start = False
        self.rows += segment.length
        if segment.succeeds:
            self._marked["succeeds"].append(self.rows - 1)

    def settle(self, labels: Labels) -> None:
        """Decide each episode's ending. Takes the labels `complete` and `ending` out."""
        job, marked = self._job, self._marked
        flagged = np.concatenate([marked[name] for name in END_FLAGS])
        lasts = np.union1d(flagged, [*marked["stops"], self.rows - 1])
        if limit := job.max_episode_steps:
            limits = [np.arange(a + limit - 1, b, limit) for a, b in spans(lasts, self.rows)]
            flagged = np.concatenate([flagged, *limits])
            lasts = np.union1d(lasts, flagged)
        firsts, terminated = np.append(0, lasts[:-1] + 1), np.isin(lasts, marked["terminated"])
        is_flagged = np.isin(lasts, flagged)
        truncated = np.isin(lasts, marked["truncated"]) | (is_flagged & ~terminated)
        if not is_flagged.all():
            job.note("the data stops in the middle of an episode, which is marked interrupted")
        timed_out = self._timed_out(lasts, terminated, truncated)
        if job.lacks_time_limits and not timed_out.any():
            job.note(
                f"no key marks time limits; if there is one, pass {option('max_episode_steps')}"
            )
        # An export marks truncated the episodes that no flag ends, and tells the rest in labels.
        incomplete, endings = labels.pop_completeness(lasts)
        interrupted = incomplete & np.isin(endings, ("open", "interrupted"))
        is_cut = truncated & np.isin(endings, ("cut", "reset"))
        rows = {
            "terminated": lasts[terminated & ~timed_out],
            "truncated": lasts[(truncated | timed_out) & ~interrupted & ~is_cut],
            "is_first": firsts,
            "interrupts": np.setdiff1d(firsts, lasts[is_cut] + 1),
            "lacks_start": np.union1d(firsts[incomplete & ~interrupted], marked["lacks_start"]),
        }
        self.flags = {name: true_at(own, self.rows) for name, own in rows.items()}
        self.lasts, self.ends_in_cut = lasts, bool(is_cut[-1])

    def _timed_out(self, lasts: Array, terminated: Array, truncated: Array) -> Array:
        """Which episodes the source flags as terminated at what is really a time limit."""
        job, key = self._job, self._job.lone_flag
        doubted = terminated & ~np.isin(lasts, self._marked["succeeds"])
        found, places = np.zeros_like(doubted), []
        if not key or _NEVER_TIME_LIMITS.fullmatch(key) or "terminated" in job.roles:
            return found
        lengths = np.diff(lasts, prepend=-1)
        limit = job.max_episode_steps or int(lengths.max())
        longest = doubted & (lengths == limit)
        # A flag that marks a limit marks it every time.
        if limit not in lengths[truncated] and self._is_limit(key, limit, longest):
            found |= longest
            places.append(f"ends {longest.sum()} episodes after {limit} steps, the longest")
        periodic = lasts % _PERIOD == _PERIOD - 1
        is_periodic = (periodic & terminated).sum() == self.rows // _PERIOD >= 2
        is_unlikely = (len(lasts) / self.rows) ** ((self.rows - 1) // _PERIOD) < _CHANCE
        if is_periodic and is_unlikely and len(np.unique(lengths[doubted])) > 1:
            found |= periodic & doubted
            places.append(f"is set at every {_PERIOD}th row")
        if places:
            job.note(
                f"{key!r} {' and '.join(places)}, so that was read as a time limit and those ends "
                f"are truncations; if they terminate, pass {option('roles', {'terminated': key})}"
            )
        elif doubted.any():
            job.note(
                f"{key!r} does not tell terminations from time limits, and was read as "
                f"terminations; if they are time limits, pass {option('roles', {'truncated': key})}"
            )
        return found

    def _is_limit(self, key: str, length: int, has_length: Array) -> bool:
        """Whether enough of the episodes end after this many steps to show a limit."""
        count, is_round = int(has_length.sum()), length % _ROUND_LENGTH == 0
        if key.lower() == "terminals":  # D4RL defines it as termination, so it takes more to doubt.
            return count > 1 and is_round
        if self._job.max_episode_steps:
            return count > 0
        # Among many episodes, the two longest may be as long by chance.
        two_suffice = is_round or (length >= _LONG_LENGTH and len(has_length) <= 4)
        return length > 1 and count >= (2 if two_suffice else 3)
