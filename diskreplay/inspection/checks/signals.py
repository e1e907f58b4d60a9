"""Faults in signals, the fields that hold a number or a small array: outliers, jumps, time gaps.

A sample shows what is usual. One quick pass finds the rows beyond that, and only those are
looked at again.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay._native.bitmap import IdSet
from diskreplay._native.statistics import mark_odd
from diskreplay.common.types import Array
from diskreplay.fields.arrays import FixedArray
from diskreplay.inspection.checks.dynamics import Dynamics
from diskreplay.inspection.checks.findings import Finding
from diskreplay.inspection.formatting import dimension_names, indexed, number
from diskreplay.inspection.values import Sample, in_place, is_clock, matrix
from diskreplay.stats.summaries import finite_quantiles
from diskreplay.store.snapshot import Run

_FEW_ROWS = 30  # Fewer do not show what is usual.
_RARE, _FEW_FAULTS = 0.01, 3  # A fault is in at most this share of the rows, or in this many.
_USUAL, _UNUSUAL = 0.98, 2.5  # A quantile, and the multiple of it from which rows are suspect.
_APART, _APART_REWARD = 10, 100  # How many times a faulty value or step exceeds all the rest.
_TOGETHER = 3  # So many dimensions that leap at once need to exceed the rest by less:
_APART_TOGETHER, _SURELY_TOGETHER = 3, 6  # by this factor, or else their usual steps by this one.
_LONE = 2  # How many times a jump exceeds the steps before and after it.
_LIGHT_TAIL, _AT_REST = 3, 50  # In a steady column, the most of largest/usual and of usual/median.
_LATE, _JITTER = 1.75, 10  # A gap in time is so many usual steps, and so many times the jitter.
_CENTRE, _REACH, _LEAST_STEP, _MOST_STEP = range(4)  # The columns of a signal's `bounds`.
_PIECE_NUMBERS = 1 << 19
_HUGE = np.finfo(np.float64).max
_BUCKET_SHIFT, _BUCKETS = 20, 1 << 11  # The top bits of a float32: eight buckets to a doubling.
_EDGES = (np.arange(_BUCKETS - 8, dtype=np.uint32) << _BUCKET_SHIFT).view(np.float32).astype(float)


def _marked(ids: Array, marks: Array) -> tuple[Array, Array]:
    """The ids of the rows that have a marked dimension, and the first such in each."""
    rows = marks.any(axis=1)
    return ids[rows], marks[rows].argmax(axis=1)


class _Tail:
    """A histogram of the largest sizes in each column, in which faults show beyond a wide gap."""

    def __init__(self, sample: Array, *, has_one_scale: bool = False) -> None:
        """With `has_one_scale`, a column that stands still is measured by the widest."""
        self._median, self.usual = finite_quantiles(sample, [0.5, _USUAL], whole=True)
        self.floor = _UNUSUAL * self.usual
        self._reach = np.where(sample <= self.floor, sample, 0).max(axis=0, initial=0)
        if has_one_scale:  # At least 1, since it may be a flag that is seldom set.
            self._reach[self._reach == 0] = max(self._reach.max(), 1)
        self._counts = np.zeros((sample.shape[1], len(_EDGES) - 1), np.int64)

    def add(self, sizes: Array) -> None:
        rows, columns = np.nonzero((sizes > self.floor) & np.isfinite(sizes))
        bits = sizes[rows, columns].clip(max=_EDGES[-2]).astype(np.float32).view(np.uint32)
        np.add.at(self._counts, (columns, bits >> _BUCKET_SHIFT), 1)

    def limits(self, apart: Array | float, most: Array | float, least: float = 0) -> Array:
        """For each column, the size from which a value is a fault, or infinity.

        There are at most `most` faults, each `apart` times as large as `least` and all other sizes.
        """
        limits, rests = np.full(len(self.floor), np.inf), self._reach.copy()
        apart, most = np.broadcast_to(apart, limits.shape), np.broadcast_to(most, limits.shape)
        for column in np.flatnonzero(self._counts.any(axis=1)):
            (used,) = self._counts[column].nonzero()
            below = np.r_[rests[column], _EDGES[used + 1]]
            is_rare = self._counts[column, used][::-1].cumsum()[::-1] <= most[column]
            is_apart = below[1:] > apart[column] * below[:-1].clip(least)
            gaps = np.flatnonzero(is_rare & is_apart & (below[:-1] > 0))
            rests[column] = below[gaps[0] if len(gaps) else -1]
            limits[column] = _EDGES[used[gaps[0]]] if len(gaps) else np.inf
        # A column that is mostly at rest, as a contact force is, has no scale of its own.
        is_bursty = (rests > _LIGHT_TAIL * self.usual) | (self.usual > _AT_REST * self._median)
        return np.where(is_bursty, np.maximum(limits, apart * rests.max()), limits)


class SignalCheck:
    """One field. `add` takes every run of rows, and then `findings` gives its faults."""

    def __init__(self, sample: Sample, codec: FixedArray, dynamics: Dynamics) -> None:
        self._snapshot, self._name, self._dynamics = sample.snapshot, codec.name, dynamics
        self._is_state = codec.name in dynamics.names
        self._codec, self._is_clock = codec, is_clock(codec)
        self._suspects = IdSet(self._snapshot.first, self._snapshot.end)
        self._rare = max(_RARE * self._snapshot.rows, _FEW_FAULTS)
        values = matrix(self._snapshot, [self._name], sample.ids)
        self._centre = finite_quantiles(values, [0.5])[0]
        is_action = self._name in self._snapshot.schema.roles["action"]
        self._values = _Tail(abs(values - self._centre), has_one_scale=is_action)
        bounds = self._bounds = np.array([(c, _HUGE, -np.inf, np.inf) for c in self._centre])
        self._period = np.zeros(1)
        if self._is_clock:
            steps = values - self._at(sample.previous)
            self._period, slow = finite_quantiles(steps, [0.5, 0.9], whole=True)
            late = np.maximum(_LATE * self._period, slow + _JITTER * (slow - self._period))
            bounds[:, _LEAST_STEP] = 0
            bounds[:, _MOST_STEP] = np.where(self._period > 0, late, _HUGE)
        else:
            bounds[:, _REACH] = np.minimum(self._values.floor, _HUGE)
        if self._is_state:
            steps = abs(values - self._at(sample.previous))
            self._steps = _Tail(steps)
            self._together = _Tail(self._shared(steps))
            bounds[:, _LEAST_STEP], bounds[:, _MOST_STEP] = -self._steps.floor, self._steps.floor

    def _at(self, ids: Array) -> Array:
        """The values of these rows, with NaN for the id -1."""
        values = np.full((len(ids), len(self._centre)), np.nan)
        values[ids >= 0] = matrix(self._snapshot, [self._name], ids[ids >= 0])
        return values

    def _leaps(self, values: Array, before: Array) -> Array:
        """The size of each step. An angle that wraps or a quaternion that flips hardly moves."""
        steps = abs(values - before)
        around = np.minimum.reduce([abs(values + before), abs(steps - 2 * np.pi), abs(steps - 360)])
        steps = np.where(around <= self._steps.floor, np.minimum(around, steps), steps)
        return np.where(np.isfinite(steps), steps, np.nan)

    def _shared(self, steps: Array) -> Array:
        """For each row, how many of their usual steps a third of the moving dimensions go."""
        moving = self._steps.usual > 0
        if (count := moving.sum()) < _TOGETHER:
            return np.zeros((len(steps), 1))
        ratios = np.sort(np.nan_to_num(steps[:, moving] / self._steps.usual[moving]))
        return ratios[:, [-max(count // 3, _TOGETHER)]]

    def add(self, run: Run, before: Array) -> None:
        start, is_odd = 0, np.zeros(len(run.ids), np.bool_)
        for table, rows in in_place(self._snapshot, run, self._codec):
            mark_odd(table, rows, before[start:], start, self._bounds, is_odd[start:])
            start += len(rows)
        self._suspects.add(run.ids[is_odd])

    def _suspect_rows(self) -> Iterator[tuple[Array, Array, Array]]:
        """The unusual rows in pieces: their ids, their values and those of the rows before."""
        for ids in self._suspects.pieces(1 + _PIECE_NUMBERS // len(self._centre)):
            values = before = matrix(self._snapshot, [self._name], ids)
            if self._is_state or self._is_clock:
                before = self._at(self._snapshot.shift(ids, -1))
            yield ids, values, before

    def findings(self) -> Iterator[dict[str, Any]]:
        broken = Finding(self._snapshot, "non_finite", self._name)
        late, longest = Finding(self._snapshot, "time_gap", self._name), 0.0
        for ids, values, before in self._suspect_rows():
            broken.add(*_marked(ids, ~np.isfinite(values)))
            if self._is_clock:
                steps = np.nan_to_num(values - before, posinf=0, neginf=0)
                is_off = (steps < 0) | (steps > self._bounds[:, _MOST_STEP])
                late.add(*_marked(ids, is_off))
                longest = max([longest, *steps[is_off]], key=abs)
            else:
                self._values.add(abs(values - self._centre))
            if self._is_state:
                self._steps.add(steps := self._leaps(values, before))
                self._together.add(self._shared(steps))
        yield from broken.plain(f"{self._name} has NaN or infinite values in {broken.rows}.")
        yield from late.plain(
            f"{self._name} skips or runs backward in {late.rows}, by as much as {number(longest)} "
            f"where the usual step is {number(np.median(self._period))}."
        )
        if self._snapshot.rows >= _FEW_ROWS and not self._is_clock:
            yield from self._outliers()
            yield from self._jumps() if self._is_state else ()

    def _outliers(self) -> Iterator[dict[str, Any]]:
        snapshot, name, schema = self._snapshot, self._name, self._snapshot.schema
        is_reward = name in schema.rewards
        apart, least = (_APART_REWARD, 1) if is_reward else (_APART, 0)
        limits = self._values.limits(apart, self._rare, least)
        finding, example = Finding(snapshot, "outlier", name), ""
        for ids, values, _ in self._suspect_rows() if np.isfinite(limits).any() else ():
            is_far = (abs(values - self._centre) >= limits) & np.isfinite(values)
            is_first, is_last = snapshot.shift(ids, np.array([[-1], [1]])) < 0
            is_far[is_first] &= values[is_first] != 0  # A reset sets much to zero.
            if is_reward:  # A prize or a penalty at the end is meant to stand out.
                is_far[is_last] = False
            elif name in schema.successors.values():  # Any other is the next row's `X`.
                is_far[~is_last] = False
            if is_far.any() and not example:
                row, column = np.argwhere(is_far)[0]
                names = dimension_names(snapshot.attrs, name, schema.codecs[name].field.shape)
                example = f"{indexed(name, names[column])} is {number(values[row, column])}"
            finding.add(*_marked(ids, is_far))
        yield from finding.plain(
            f"{name} lies far from all its other values in {finding.rows}. In the first, {example}."
        )

    def _jumps(self) -> Iterator[dict[str, Any]]:
        snapshot = self._snapshot
        # A leap that recurs in many episodes is normal, as with a gripper that snaps shut.
        seldom = min(self._rare, max(snapshot.count_episodes() / 4, _FEW_FAULTS))
        alone = self._steps.limits(_APART, seldom)
        together = self._together.limits(_APART_TOGETHER, self._rare, 1).clip(max=_SURELY_TOGETHER)

        def is_jump(steps: Array) -> Array:
            return np.asarray((steps >= alone).any(1) | (self._shared(steps) >= together)[:, 0])

        resets = self._dynamics.resets[self._name]
        finding = Finding(snapshot, "jump", self._name).add(resets)
        for ids, values, before in self._suspect_rows():
            found = is_jump(self._leaps(values, before)) & ~np.isin(ids, resets)
            ids, values, before = ids[found], values[found], before[found]
            earlier, later = (self._at(snapshot.shift(ids, steps)) for steps in (-2, 1))
            # A spike or a bounce is several large steps. In an episode's first, things settle.
            around = np.maximum(abs(before - earlier), np.nan_to_num(abs(later - values)))
            steps = self._leaps(values, before)
            counts = (steps >= _LONE * around) & ~self._dynamics.impacts(self._name, ids)
            found = is_jump(steps := np.where(counts, steps, 0))
            ratios = np.where(steps >= alone, np.inf, steps / self._steps.usual)
            finding.add(ids[found], np.nan_to_num(ratios[found]).argmax(axis=1))
        cause = "An end flag or some rows may be missing."
        if len(resets):
            cause = "Episodes end one row away, where nothing jumps: their flags seem a row off."
        yield from finding.plain(
            f"{self._name} jumps from the row before in {finding.rows}, and no episode ends there. "
            + cause
        )
