"""The lengths of a source's episodes, and the time limit that they show."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import Slab
from diskreplay.datasets.segments import END_FLAGS, Job, Segment

_ROWS = 1 << 16
_SEVERAL = 3
_ROUND, _LONG = 50, 10
_PERIOD, _CHANCE = 1000, 0.01


@dataclass(frozen=True)
class TimeLimit:
    """Where a source's `terminated` stands for `truncated`."""

    length: int
    """At the end of each episode of this length, unless it is 0."""
    is_periodic: bool
    """Whether at every 1,000th row too."""

    def apply(self, slab: Slab, steps: Array, first_row: int) -> None:
        timed_out = slab["terminated"] & (steps == self.length)
        timed_out[_periodic(first_row)] |= self.is_periodic
        slab["terminated"] = slab["terminated"] & ~timed_out
        slab["truncated"] = slab["truncated"] | timed_out


class Lengths:
    """Counts episodes by their flags and by `max_episode_steps`, reading nothing else."""

    def __init__(self, job: Job) -> None:
        self.rows = self.episodes = 0
        self._job = job
        self._open_steps = self._longest = 0
        self._is_periodic = True
        self._terminated: Counter[int] = Counter()
        self._truncated: set[int] = set()

    def add(self, segment: Segment) -> None:
        self._open_steps *= segment.resumes
        for start in range(0, segment.length, _ROWS):
            stop = min(start + _ROWS, segment.length)
            slab = {name: segment.columns[name].read(start, stop) for name in END_FLAGS}
            limit = self._job.max_episode_steps
            steps, self._open_steps = number_steps(slab, self._open_steps, limit)
            self.episodes += int(np.count_nonzero(steps == 1))
            self._longest = max(self._longest, int(steps.max()))
            self._truncated.update(steps[slab["truncated"]].tolist())
            if not segment.succeeds:
                self._terminated.update(steps[slab["terminated"]].tolist())
            self._is_periodic &= all(slab["terminated"][_periodic(self.rows)])
            self.rows += stop - start

    def time_limit(self) -> TimeLimit | None:
        """Where the source's flag marks a time limit, and no termination."""
        limit = self._flagged_limit()
        if self._job.lacks_time_limits and not limit:
            advice = option("max_episode_steps")
            self._job.note(f"no key marks time limits; if there is one, pass {advice}")
        return limit

    def _flagged_limit(self) -> TimeLimit | None:
        job = self._job
        if (key := job.ambiguous_flag) is None or not self._terminated:
            return None
        length, is_periodic = self._limit(key), self._has_period()
        places = [f"ends {self._terminated[length]} episodes after {length} steps, the longest"]
        if places := places * bool(length) + [f"is set at every {_PERIOD}th row"] * is_periodic:
            job.note(
                f"{key!r} {' and '.join(places)}, so that was read as a time limit and those ends "
                f"are truncations; if they terminate, pass {option('roles', {'terminated': key})}"
            )
            return TimeLimit(length, is_periodic)
        job.note(
            f"{key!r} does not tell terminations from time limits, and was read as "
            f"terminations; if they are time limits, pass {option('roles', {'truncated': key})}"
        )
        return None

    def _limit(self, key: str) -> int:
        limit = self._job.max_episode_steps or self._longest
        count, is_round = self._terminated[limit], limit % _ROUND == 0
        if not count or limit in self._truncated:  # A flag that marks a limit marks it every time.
            return 0
        if key.lower() == "terminals":  # D4RL defines it as termination, so it takes more to doubt.
            return limit if count > 1 and is_round else 0
        # Among many episodes, the two longest may be as long by chance.
        is_pair = count == 2 and (is_round or (limit >= _LONG and self.episodes <= 4))
        is_shared = limit > 1 and (count >= _SEVERAL or is_pair)
        return limit if is_shared or self._job.max_episode_steps else 0

    def _has_period(self) -> bool:
        """Whether every 1,000th row is flagged, which neither chance nor one length explains."""
        is_unlikely = (self.episodes / self.rows) ** ((self.rows - 1) // _PERIOD) < _CHANCE
        lengths_vary = len(self._terminated) > 1
        return self._is_periodic and self.rows >= 2 * _PERIOD and is_unlikely and lengths_vary


def _periodic(first_row: int) -> slice:
    """The source's every 1,000th row, in a slab that starts at this one."""
    return slice((-first_row - 1) % _PERIOD, None, _PERIOD)


def number_steps(slab: Slab, open_steps: int, limit: int | None) -> tuple[Array, int]:
    """Each row's step in its episode, from 1, and the length of the episode that is left open.

    `open_steps` is that length before the slab. Rows that reach `limit` are marked truncated.
    """
    ends = slab["terminated"] | slab["truncated"]
    rows = np.arange(len(ends))
    starts = np.where(np.append(False, ends[:-1]), rows, -open_steps)
    steps = rows - np.maximum.accumulate(starts) + 1
    if limit is not None:
        slab["truncated"] = slab["truncated"] | ((steps % limit == 0) & ~slab["terminated"])
        steps = (steps - 1) % limit + 1
    return steps, 0 if slab["terminated"][-1] or slab["truncated"][-1] else int(steps[-1])
