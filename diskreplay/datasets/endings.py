"""Where a source's episodes end, and why: by its flags, and by the time limit that they show."""

import re
from array import array
from collections import defaultdict

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import Columns, spans, true_at
from diskreplay.datasets.labels import Labels
from diskreplay.datasets.segments import END_FLAGS, Job, Segment

_ROUND_LENGTH, _LONG_LENGTH = 50, 10
_PERIOD, _CHANCE = 1000, 0.01
_NEVER_TIME_LIMITS = re.compile(r".*(terminated|terminations|is_terminal)s?", re.IGNORECASE)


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
