"""Faults in cameras and depth maps: frames that freeze, and frames with nothing on them.

Frames are compared as thumbnails, in which the noise of a sensor or a lossy codec averages out.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay._native.bitmap import IdSet
from diskreplay._native.statistics import GRID, NO_ROW, count_repeats, shrink
from diskreplay.common.types import Array
from diskreplay.fields.field import LOSSY
from diskreplay.fields.numbers import is_float
from diskreplay.inspection.checks.findings import Finding
from diskreplay.inspection.episode_table import Episodes
from diskreplay.inspection.images import MASK_LABELS, is_depth, newest_frames
from diskreplay.inspection.values import Sample, digests, in_heap, matrix
from diskreplay.store import HEADER_NAME
from diskreplay.store.snapshot import Run

_SAMPLED_FRAMES, _PIECE_ROWS, _SHRUNK_ROWS = 16, 1 << 16, 512
# In 255ths of the camera's range.
_FLAT, _FLAT_PIXELS = 4, 24  # The most that a blank frame's cells, and its pixels, differ.
_LOSSY_NOISE, _MOST_NOISE = 1.5, 4  # Limits to what counts as noise in a cell.
_VISIBLE, _SHARP = 6, 64  # A change in a cell, and in a pixel, that no codec makes.
# In multiples of the usual change from one step to the next.
_STILL = 0.15  # A picture that changes less stands still.
_CATCH_UP, _LEAP = 1.5, 2  # How much a picture changes as a freeze ends: with a state; without.
_MOVED = 1.75  # A state that goes further has moved.
# In rows.
_REPEATS = 5  # The shortest freeze.
_FADE = 8  # A game may be dark for less, between two scenes.
_SLOWEST = 50  # A camera that pauses once in so many is only slower than the control loop.
_SAME_PIXELS = 0.9  # Two frames that share more of their pixels lack a sensor's noise.


class Motion:
    """Tells from a robot's state whether it moved, which tells a frozen camera from a rest."""

    def __init__(self, sample: Sample, names: list[str]) -> None:
        self._snapshot, self._names = sample.snapshot, names
        ids, previous = sample.pairs()
        values = self._read(ids)
        steps = values - self._read(previous)
        spread, step = values.std(axis=0), abs(steps).mean(axis=0)
        self._used = step > 0
        # Prefer dimensions that change only when the robot moves: not counts, noise or clocks.
        is_smooth, is_uneven = step < spread / 2, steps.std(axis=0) > step / 100
        for telling in ((values % 1 != 0).any(axis=0), is_smooth, is_uneven):
            self._used &= telling if (self._used & telling).any() else spread > 0
        self.is_known, self._spread = bool(self._used.any()), spread[self._used]
        self._speed = (step[self._used] / self._spread).mean() if self.is_known else 0

    def _read(self, ids: Array) -> Array:
        values = matrix(self._snapshot, self._names, ids)
        return np.where(np.isfinite(values), values, 0)

    def moved(self, ids: Array) -> bool:
        """Whether any of these rows is further from the first than a usual step would take it."""
        values = self._read(ids)[:, self._used]
        distance = (abs(values - values[0]) / self._spread).mean(axis=1).max()
        return bool(distance >= min(_MOVED * self._speed, 0.5))


class CameraCheck:
    """One camera or depth map. `add` takes every run of rows, then `findings` gives its faults."""

    def __init__(self, sample: Sample, name: str, motion: Motion, episodes: Episodes) -> None:
        snapshot = self._snapshot = sample.snapshot
        streams = np.unique(episodes["stream"])
        self._name, self._motion, self._streams = name, motion, streams
        # RLDS pads a camera that an episode lacks with black, and says so, as in `has_image_3`.
        flags = [v for k, v in episodes.items() if k.endswith(f"has_{name.rpartition('/')[2]}")]
        ends = np.stack([episodes["id"], episodes["last_id"]])
        self._absent = ends[:, flags[0] == 0] if flags else ends[:, :0]
        ids, previous = sample.pairs(_SAMPLED_FRAMES)
        codec, low, high = snapshot.schema.codecs[name], np.inf, -np.inf
        changes, shares = [], []
        for pair in zip(previous, ids, strict=True):
            frames = self._frames(np.array(pair))
            low, high = min(low, float(frames.min())), max(high, float(frames.max()))
            changes.append(_change(frames))
            shares.append(np.mean(frames[0] != frames[1]))
        is_bytes = codec.field.dtype == np.uint8
        self._level = 1 if is_bytes else (high - low) / 255
        self._usual = np.quantile([change for change in changes if change] or [0], 0.75)
        least = _LOSSY_NOISE * (codec.field.compress in LOSSY)
        self._noise = float(np.clip(_STILL * self._usual, least, _MOST_NOISE * self._level))
        self._is_filmed = bool(np.quantile(shares, 0.75) > 0.5)
        """Whether most pixels change at each step, as a sensor's do and a game's do not."""
        # A mask, or a map of labels, may well be empty or still.
        has_labels = is_bytes and 0 < high < MASK_LABELS and not self._is_filmed
        self.is_camera = is_depth(codec) or not (has_labels or "mask" in name or "seg" in name)
        actions = (snapshot.schema.codecs[n].field.dtype for n in snapshot.schema.roles["action"])
        self._is_game = not motion.is_known and any(not is_float(dtype) for dtype in actions)
        self._held_frames = np.full((len(streams), GRID * GRID), np.inf, np.float32)
        self._repeat_counts = np.zeros(len(streams), np.int64)
        self._stills: dict[int, int] = {}
        """The id of each frame that is held for long, and how often it is repeated."""
        self._repeats = self._pauses = 0
        self._blanks = IdSet(snapshot.first, snapshot.end)

    def _frames(self, ids: Array) -> Array:
        return np.concatenate([_newest(v) for _, v in self._snapshot.pieces(self._name, ids)])

    def _thumbnails_of(self, run: Run) -> Iterator[tuple[Array, Array]]:
        codec = self._snapshot.schema.require_numbers(self._name)
        if codec.dtype != np.uint8 or (starts := in_heap(self._snapshot, run, codec)) is None:
            for ids, values in self._snapshot.pieces(self._name, run.ids):
                yield ids, _thumbnails(_newest(values))
            return
        lines = _lines(newest_frames(np.ndarray((1, *codec.shape), np.uint8, run.heap)))
        starts += lines.ctypes.data - run.heap.ctypes.data
        for at in range(0, len(starts), _SHRUNK_ROWS):
            own = slice(at, at + _SHRUNK_ROWS)
            yield run.ids[own], shrink(run.heap, starts[own], *lines.shape[1:])

    def add(self, run: Run, before: Array) -> None:
        streams, start = self._streams.searchsorted(run.records[HEADER_NAME]["stream"]), 0
        repeats = np.empty(len(run.ids), np.int64)
        for ids, small in self._thumbnails_of(run):
            own, start = slice(start, start + len(ids)), start + len(ids)
            repeats[own] = count_repeats(
                small,
                streams[own],
                before[own] != NO_ROW,
                self._noise,
                self._held_frames,
                self._repeat_counts,
            )
            flat = ids[np.ptp(small, axis=1) <= _FLAT * self._level]
            for ids, values in self._snapshot.pieces(self._name, flat) if len(flat) else ():
                self._blanks.add(ids[[_is_flat(frame, self._level) for frame in _newest(values)]])
        self._repeats += int((repeats > 0).sum())
        self._pauses += int((repeats == 1).sum())
        ids, repeats = run.ids[repeats >= _REPEATS], repeats[repeats >= _REPEATS]
        firsts = self._snapshot.shift(ids, -repeats)
        self._stills.update(zip(firsts.tolist(), repeats.tolist(), strict=True))

    def findings(self) -> Iterator[dict[str, Any]]:
        yield from self._frozen()
        yield from self._blank()

    def _frozen(self) -> Iterator[dict[str, Any]]:
        snapshot, finding = self._snapshot, Finding(self._snapshot, "frozen", self._name)
        if self._is_game and not self._is_filmed:  # A game may pause for as long as it likes.
            return
        is_slow = self._pauses > snapshot.rows / _SLOWEST
        least = _REPEATS * (snapshot.rows // (snapshot.rows - self._repeats) if is_slow else 1)
        for first, count in self._stills.items():
            if count >= least and self._is_frozen(first, count):
                for start in range(1, count + 1, _PIECE_ROWS):
                    steps = np.arange(start, min(start + _PIECE_ROWS, count + 1))
                    finding.add(snapshot.shift(np.array(first), steps))
        meanwhile = ", while the robot moves" * self._motion.is_known
        yield from finding.plain(f"{self._name} repeats a frame in {finding.rows}{meanwhile}.")

    def _is_frozen(self, first: int, count: int) -> bool:
        """Whether the scene moved on, while this frame was shown for `count` more steps."""
        steps = np.r_[-1, np.linspace(0, count, 5), count + 1].astype(np.int64)
        ids, motion = self._snapshot.shift(np.array(first), steps), self._motion
        if self._blanks.has(ids[1:2])[0] or (motion.is_known and not motion.moved(ids[1:-1])):
            return False
        moves = np.ptp(self._frames(ids[2:5]), axis=0).max() > _SHARP * self._level
        if moves and not self._is_filmed:
            return False  # Something small moves within a cell.
        edges = ids[:2], ids[-2:]
        start, end = (_change(self._frames(pair)) if pair.min() >= 0 else None for pair in edges)
        never_pauses = self._pauses - len(self._stills) <= self._snapshot.rows / 1000
        if motion.is_known:
            # A freeze starts or ends abruptly. A robot that leaves the picture does so gradually.
            edge = self._usual if start is end is None else max(start or 0, end or 0)
            if never_pauses or edge < self._usual / 2:
                return bool(edge >= self._usual / 2)
            # This camera often sees nothing move, so a still picture is not evidence enough.
            catches_up = end is None or end >= _CATCH_UP * max(self._usual, start or 0)
            is_exact = len(set(digests(self._snapshot, [self._name], ids[1:-1]))) == 1
            return bool(edge >= _VISIBLE * self._level and (catches_up or is_exact))
        if not self._is_game and (end or 0) >= _LEAP * self._usual:  # The picture catches up.
            return True
        frames = self._frames(self._snapshot.shift(ids[2:3], np.arange(3)))
        lacks_noise = any(np.mean(same) > _SAME_PIXELS for same in frames[1:] == frames[:-1])
        return self._is_filmed and never_pauses and lacks_noise

    def _blank(self) -> Iterator[dict[str, Any]]:
        snapshot, finding = self._snapshot, Finding(self._snapshot, "blank", self._name)
        padded = self._absent[0, self._blanks.has(self._absent).all(axis=0)]  # Blank at both ends.
        for ids in self._blanks.pieces(_PIECE_ROWS):
            ids = ids[~np.isin(snapshot.episode_of(ids), padded)]
            if self._is_game and not self._is_filmed:
                near = self._blanks.has(snapshot.shift(ids[:, None], np.arange(-_FADE, _FADE + 1)))
                ids = ids[near.sum(axis=1) >= _FADE]
            finding.add(ids)
        yield from finding.plain(f"{self._name} is one flat colour in {finding.rows}.")


def _newest(values: Array) -> Array:
    """Each row's newest frame, as bytes or as finite floats."""
    frames = newest_frames(values)
    if frames.dtype == np.uint8:
        return frames
    frames = frames.astype(np.float32)
    frames[~np.isfinite(frames)] = 0
    return frames


def _lines(frames: Array) -> Array:
    """As `[rows, height, numbers]`. Where channels come first, one of them will do."""
    if frames.strides[3] > frames.strides[1]:
        frames = frames[..., -2 if frames.shape[3] == 3 else -1]
    return frames.reshape(*frames.shape[:2], -1)


def _thumbnails(frames: Array) -> Array:
    lines = _lines(frames)
    return shrink(lines.ravel(), np.arange(len(lines)) * lines[0].size, *lines.shape[1:])


def _change(pair: Array) -> float:
    """The most that any cell differs between two frames."""
    return float(np.ptp(_thumbnails(pair), axis=0).max())


def _is_flat(frame: Array, level: float) -> bool:
    limit = _FLAT_PIXELS * level
    return all(np.ptp(frame[..., channel]) <= limit for channel in range(frame.shape[-1]))
