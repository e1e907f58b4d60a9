"""What the state's fields show together: an impact that is no jump, and an end flag a row off."""

from collections.abc import Sequence

import numpy as np

from diskreplay.common.types import Array
from diskreplay.inspection.checks.endings import Neighbours
from diskreplay.inspection.values import Sample, matrix
from diskreplay.stats.summaries import finite_quantiles

_FEW_STEPS, _USUAL = 30, 0.98
_IN_STEP = 0.97  # The correlation from which one dimension is the speed of another.
_LEAP = 2  # A leap is this many times the longest ordinary step.
_FEW_ENDS, _SHARE = 3, 0.25  # A flag is misplaced at so many ends, and at this share of them.
_MOST_DIMENSIONS, _SAMPLED_ENDS, _PIECE_NUMBERS = 2048, 512, 1 << 19


class Dynamics:
    """How the state moves, learned from a sample of the steps that lie inside episodes."""

    def __init__(self, sample: Sample, names: Sequence[str], pairs: Neighbours) -> None:
        self._snapshot, self.names = sample.snapshot, names
        widths = [matrix(self._snapshot, [name], sample.ids[:0]).shape[1] for name in names]
        self._fields = np.repeat(np.array(names, str), widths)
        around = self._snapshot.shift(sample.ids, np.array([[-2], [1]]))
        inside = (around >= 0).all(axis=0)
        before, after = self._at(sample.previous[inside]), self._at(sample.ids[inside])
        is_finite = np.isfinite(after - before).all(axis=1)
        before, after = before[is_finite], after[is_finite]
        self._is_known = len(after) >= _FEW_STEPS
        self._positions = self._speeds = np.zeros(0, np.int64)
        self._usual, self._slopes = np.zeros(len(self._fields)), np.zeros(0)
        self._longest = abs(after - before).max(axis=0, initial=0)
        if self._is_known and len(self._fields) <= _MOST_DIMENSIONS:
            self._usual = finite_quantiles(abs(after - before), [_USUAL])[0]
            self._find_speeds(after - before, (before + after) / 2)
        self.resets = self._misplaced_resets(pairs)
        """By field, the ids of the rows that show a reset one step away from its end flag."""

    def _at(self, ids: Array) -> Array:
        return matrix(self._snapshot, self.names, ids)

    def _find_speeds(self, steps: Array, values: Array) -> None:
        """A speed is a dimension to which the steps of another, its position, are proportional."""
        limits = finite_quantiles(abs(values), [_USUAL])[0]
        steps, values = steps.clip(-self._usual, self._usual), values.clip(-limits, limits)
        moves, rates = (np.linalg.norm(table - table.mean(0), axis=0) for table in (steps, values))
        fits = np.nan_to_num((steps - steps.mean(0)).T @ values / np.outer(moves, rates), posinf=0)
        np.fill_diagonal(fits, 0)
        self._positions, self._speeds = np.nonzero(fits > _IN_STEP)
        self._slopes = moves[self._positions] / rates[self._speeds]

    def impacts(self, name: str, ids: Array) -> Array:
        """`[rows, dimensions of this field]`: the speeds, in rows where no position is displaced.

        A collision changes speeds at once, and positions only by as much as the speeds allow.
        """
        before, after = self._at(self._snapshot.shift(ids, -1)), self._at(ids)
        fastest = np.maximum(abs(before), abs(after))[:, self._speeds]
        allowed = self._slopes * fastest + _LEAP * self._usual[self._positions]
        is_in_place = (abs(after - before)[:, self._positions] <= allowed).all(axis=1)
        is_speed = np.isin(np.flatnonzero(self._fields == name), self._speeds)
        return np.outer(is_in_place, is_speed)

    def _misplaced_resets(self, pairs: Neighbours) -> dict[str, Array]:
        """By field, the rows where the state leaps one step away from a smooth episode boundary.

        The reset is at the leap, so the end flag is a row late or early. A dataset has this fault
        at most of its boundaries or at none, so the check for rare jumps cannot see it.
        """
        earlier, later = pairs
        is_long = (earlier["length"] > 1) & (later["length"] > 1) & self._is_known
        lasts, firsts = earlier["last_id"][is_long], later["id"][is_long]
        stride = 1 + len(lasts) // _SAMPLED_ENDS
        found = self._leaps_beside(lasts[::stride], firsts[::stride])
        return self._leaps_beside(lasts, firsts) if any(map(len, found.values())) else found

    def _leaps_beside(self, lasts: Array, firsts: Array) -> dict[str, Array]:
        is_smooth = self._sizes(lasts, firsts).max(axis=1, initial=0) <= _LEAP
        lasts, firsts = lasts[is_smooth], firsts[is_smooth]
        found = dict.fromkeys(self.names, lasts[:0])
        # A reset after the first row is an autoreset, which `next_obs` lets its own check name.
        seconds = firsts[:0] if self._snapshot.schema.has_next_obs else firsts
        for ids in (lasts, self._snapshot.shift(seconds, 1)):
            sizes = self._sizes(self._snapshot.shift(ids, -1), ids)
            if (sizes > _LEAP).any(axis=1).sum() >= max(_FEW_ENDS, _SHARE * len(ids)):
                for name, own in zip(self.names, sizes.T, strict=True):
                    found[name] = np.union1d(found[name], ids[own > 1])
        return found

    def _sizes(self, starts: Array, stops: Array) -> Array:
        """`[rows, fields]`: the most that a dimension moves, in its longest ordinary steps."""
        sizes = np.zeros((len(starts), len(self.names)))
        count = 1 + _PIECE_NUMBERS // (len(self._fields) + 1)
        for first in range(0, len(starts), count):
            rows = slice(first, first + count)
            steps = np.nan_to_num(abs(self._at(stops[rows]) - self._at(starts[rows])), posinf=0)
            ratios = np.nan_to_num(steps / self._longest)
            for column, name in enumerate(self.names):
                sizes[rows, column] = ratios[:, self._fields == name].max(axis=1)
        return sizes
