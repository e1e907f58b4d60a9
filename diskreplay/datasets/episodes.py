"""What a source says of each episode: its labels, and where and why it ends."""

import re
from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from diskreplay._native.lookup import ENDINGS
from diskreplay.buffer import ReplayBuffer
from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import Column
from diskreplay.datasets.job import Job
from diskreplay.datasets.segments import Segment, spans
from diskreplay.fields.tree import flatten
from diskreplay.sampling.episodes import COLUMNS

_COMPLETENESS = {"complete", "ending"}
"""The labels in which an export tells how episodes end, since it must flag them all."""
_MAX_TEXT = 4096
_MAX_LABELS = 1000
_ROUND_LENGTH, _LONG_LENGTH = 50, 10
_PERIOD, _CHANCE = 1000, 0.01
_NEVER_TIME_LIMITS = re.compile(
    r".*(terminated|terminations|is_terminal|discount)s?", re.IGNORECASE
)


class Episodes:
    """`add` every segment in order, and then `settle`. Rows are numbered over the whole source."""

    def __init__(self, job: Job) -> None:
        self.rows = 0
        self.lasts = array("q")
        """The last row of each episode."""
        self.labels: dict[str, list[Any]] = {}
        """Each label's value for each episode, up to the last that has one. None is no value."""
        self.flags: dict[str, Array] = {}
        """The rows for each end flag, and for `is_first`, `interrupts` and `lacks_start`."""
        self.ends_in_cut = False
        """Whether the last episode is over, though no flag ends it."""
        self._job, self._refused = job, set[str]()
        self._marks: dict[str, array[int]] = defaultdict(lambda: array("q"))

    def add(self, segment: Segment) -> None:
        lasts = segment.lasts
        if segment.resumes and self.lasts and self.rows - 1 not in self._marks["limit"][-1:]:
            self.lasts.pop()
        if limit := self._job.max_episode_steps:
            first = (self.lasts[-1] + 1 if self.lasts else 0) - self.rows
            limits = [np.arange((a or first) + limit - 1, b, limit) for a, b in spans(lasts)]
            segment.marks["limit"] = np.concatenate(limits)
            lasts = np.union1d(lasts, segment.marks["limit"])
        self._add_labels(flatten(segment.labels), lasts)
        for name, rows in segment.marks.items():
            self._marks[name].extend((self.rows + rows).tolist())
        self.lasts.extend((self.rows + lasts).tolist())
        self.rows += segment.length

    def _add_labels(self, labels: dict[str, Any], lasts: Array) -> None:
        is_exported = labels.keys() >= _COMPLETENESS
        for name, label in labels.items():
            is_wanted = not self._job.skips(name) or (is_exported and name in _COMPLETENESS)
            if label is None or name in self._refused or not is_wanted:
                continue
            values, known = _values(label, lasts), self.labels.setdefault(name, [])
            known[len(self.lasts) :] = [None] * (len(self.lasts) - len(known)) + values
            is_name = 0 < len(name) < 250 and name.isprintable()
            if not (is_name and len(self.labels) <= _MAX_LABELS and all(map(_is_storable, values))):
                self._job.note(
                    f"skipped each episode's {name!r}; a store takes {_MAX_LABELS} labels, each a "
                    f"bool, a number or up to {_MAX_TEXT} characters"
                )
                self._refused.add(name)
                del self.labels[name]

    def settle(self) -> None:
        """Decide each episode's ending, and the labels' names."""
        job, lasts = self._job, np.array(self.lasts)
        marks = ("terminated", "truncated", "over", "limit", "cut", "succeeds")
        terminated, truncated, over, at_limit, is_cut, succeeds = (
            np.isin(lasts, self._marks[name]) for name in marks
        )
        if job.has_other_masks and job.flag_keys.get("done") == "masks":
            terminated[:] = False
            del job.flag_keys["done"]
        truncated |= (over | at_limit) & ~terminated
        if not (terminated | truncated | is_cut).all():
            job.note("the data stops in the middle of an episode, which is marked interrupted")
        is_cut &= ~terminated & ~truncated
        timed_out = _timed_out(lasts, terminated, truncated | is_cut, terminated & ~succeeds, job)
        if job.lacks_time_limits and not timed_out.any():
            advice = option("max_episode_steps")
            job.note(f"no key marks time limits; if there is one, pass {advice}")
        incomplete, endings = self._pop_completeness()
        interrupted = incomplete & np.isin(endings, ("open", "interrupted"))
        is_cut |= truncated & np.isin(endings, ("cut", "reset"))
        firsts = np.append(0, lasts[:-1] + 1)
        lacks_start = np.isin(firsts, self._marks["lacks_start"])
        self.flags = {
            "terminated": lasts[terminated & ~timed_out],
            "truncated": lasts[(truncated | timed_out) & ~interrupted & ~is_cut],
            "is_first": firsts,
            "interrupts": firsts[np.append(True, ~is_cut[:-1])],
            "lacks_start": firsts[lacks_start | (incomplete & ~interrupted)],
        }
        self.ends_in_cut = bool(is_cut[-1])
        for name in sorted(self.labels.keys() & set(COLUMNS)):
            values = self.labels.pop(name)
            if not job.skips(name):
                job.note(f"the label {name!r} is stored as 'raw_{name}'; its name is taken")
                self.labels[f"raw_{name}"] = values

    def _pop_completeness(self) -> tuple[Array, Array]:
        """Whether an export's labels call each episode incomplete, and the ending they give."""
        found = np.full((2, len(self.lasts)), None, object)
        if self.labels.keys() >= _COMPLETENESS and {*self.labels["ending"]} <= {*ENDINGS, "", None}:
            for row, values in enumerate(map(self.labels.pop, sorted(_COMPLETENESS))):
                found[row, : len(values)] = values
        return np.isin(found[0], [False]), found[1]

    def label(self, buffer: ReplayBuffer) -> None:
        """Give the stored episodes their labels."""
        for name, values in self.labels.items():
            if given := [at for at, value in enumerate(values) if value not in (None, "")]:
                own = _of_one_type([values[at] for at in given])
                buffer.label(np.take(self.lasts, given), **{name: own})


def _values(label: Any, lasts: Array) -> list[Any]:
    """A label's value for the episodes that end at these rows. NaN is no value."""
    if isinstance(label, Column):
        values = label.take(lasts).tolist()
        return [None if v != v else bool(v) if label.dtype == bool else v for v in values]
    value = label.tolist() if isinstance(label, np.ndarray | np.generic) else label
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return [value if value == value else None] * len(lasts)


def _is_storable(value: Any) -> bool:
    is_text = isinstance(value, str) and len(value) <= _MAX_TEXT
    return is_text or value is None or isinstance(value, int | float)


def _of_one_type(values: list[Any]) -> list[Any]:
    """Bools, or else floats, or else text. Rounded to a float, a seed would be of no use."""
    if any(isinstance(v, str) or (isinstance(v, int) and abs(v) > 2**53) for v in values):
        return [str(value).rstrip("\0") for value in values]
    return values if all(isinstance(value, bool) for value in values) else [*map(float, values)]


def _timed_out(lasts: Array, terminated: Array, stopped: Array, doubted: Array, job: Job) -> Array:
    """Which of the `doubted` terminations are time limits. The `stopped` end otherwise."""
    key, found, places = job.lone_flag, np.zeros_like(doubted), []
    if not key or _NEVER_TIME_LIMITS.fullmatch(key) or "terminated" in job.roles:
        return found
    lengths, rows = np.diff(lasts, prepend=-1), int(lasts[-1]) + 1
    limit = job.max_episode_steps or int(lengths.max())
    longest = doubted & (lengths == limit)
    # A flag that marks a limit marks it every time.
    if limit not in lengths[stopped] and _is_limit(key, limit, longest, job):
        found |= longest
        places.append(f"ends {longest.sum()} episodes after {limit} steps, the longest")
    periodic = lasts % _PERIOD == _PERIOD - 1
    is_periodic = (periodic & terminated).sum() == rows // _PERIOD >= 2
    is_unlikely = (len(lasts) / rows) ** ((rows - 1) // _PERIOD) < _CHANCE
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


def _is_limit(key: str, length: int, has_length: Array, job: Job) -> bool:
    """Whether enough of the episodes end after this many steps to show a limit."""
    count, is_round = int(has_length.sum()), length % _ROUND_LENGTH == 0
    if key.lower() == "terminals":  # D4RL defines it as termination, so it takes more to doubt.
        return count > 1 and is_round
    if job.max_episode_steps:
        return count > 0
    # Among many episodes, the two longest may be as long by chance.
    two_suffice = is_round or (length >= _LONG_LENGTH and len(has_length) <= 4)
    return length > 1 and count >= (2 if two_suffice else 3)
