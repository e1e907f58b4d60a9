"""Faults in footage: cameras that freeze, and frames with nothing on them.

Frames are compared as thumbnails, in which the noise of a sensor or a lossy codec averages out.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay.inspection.findings import Finding, Marks
from diskreplay.inspection.images import is_depth, newest_frames
from diskreplay.inspection.numbers import Sample, matrix
from diskreplay.snapshot import Run
from diskreplay.storage.layout import HEADER_NAME, Array
from diskreplay.storage.native import kernel

_GRID, _LINES = 16, 4  # A thumbnail's cells to a side, and about how many lines each one reads.
_SAMPLED_FRAMES, _FEW_LABELS, _PIECE_ROWS = 24, 32, 1 << 16
_FLAT, _FLAT_PIXELS = 4, 24  # In 255ths of the range, between cells and between pixels.
_STILL, _LOSSY_NOISE, _MOST_NOISE = 0.15, 1.5, 4
_REPEATS, _FADE, _HABIT = 5, 8, 3


@kernel
def _shrink(frames: Array, sums: Array, thumbnails: Array) -> None:
    """The mean of each cell of `frames`, which are `[rows, height, width * channels]`."""
    height, width = frames.shape[1:]
    stride = max(height // (_GRID * _LINES), 1)
    for row in range(len(frames)):
        for band in range(_GRID):
            sums[:] = 0
            lines = range(band * height // _GRID, (band + 1) * height // _GRID, stride)
            for y in lines:
                line = frames[row, y]
                for x in range(width):
                    sums[x] += line[x]
            for cell in range(_GRID):
                part = sums[cell * width // _GRID : (cell + 1) * width // _GRID]
                total = np.float32(0)
                for x in range(len(part)):
                    total += np.float32(part[x])
                thumbnails[row, band * _GRID + cell] = total / np.float32(len(part) * len(lines))


@kernel
def _count_repeats(
    thumbnails: Array, streams: Array, linked: Array, noise: float, held: Array, counts: Array
) -> Array:
    """For how many steps each row's stream has shown the same. It keeps that frame in `held`."""
    repeats = np.empty(len(streams), np.int64)
    for row, stream in enumerate(streams):
        new, old, changed = thumbnails[row], held[stream], 0
        for cell in range(len(new)):
            changed += abs(new[cell] - old[cell]) > noise
        repeats[row] = counts[stream] = counts[stream] + 1 if linked[row] and not changed else 0
        if not repeats[row]:
            for cell in range(len(new)):
                old[cell] = new[cell]
    return repeats


class Motion:
    """Tells from a robot's state whether it moved, which tells a frozen camera from a rest."""

    def __init__(self, sample: Sample, names: list[str]) -> None:
        self._snapshot, self._names = sample.snapshot, names
        ids, previous = sample.pairs()
        values = self._read(ids)
        spread, step = values.std(axis=0), abs(values - self._read(previous)).mean(axis=0)
        # Dimensions that are mostly noise would seem to move at rest.
        smooth = step < spread / 2
        self._used = smooth if smooth.any() else spread > 0
        self._spread = spread[self._used]
        self._speed = (step[self._used] / self._spread).mean() if self.is_known else 0

    @property
    def is_known(self) -> bool:
        return bool(self._used.any())

    def _read(self, ids: Array) -> Array:
        parts = [matrix(self._snapshot, name, ids) for name in self._names]
        return np.nan_to_num(np.hstack([np.zeros((len(ids), 0)), *parts]), posinf=0, neginf=0)

    def moved(self, ids: Array, steps: int) -> bool:
        """From the first of these rows, which are spread over so many steps."""
        values = self._read(ids)[:, self._used]
        distance = (abs(values - values[0]) / self._spread).mean(axis=1).max()
        return bool(distance >= min(self._speed * max(steps / 8, 2), 0.5))


class Footage:
    """One camera or depth map. `add` takes every run of rows, then `findings` gives its faults."""

    def __init__(self, sample: Sample, name: str, motion: Motion, streams: Array) -> None:
        snapshot = self._snapshot = sample.snapshot
        self._name, self._motion, self._streams = name, motion, streams
        ids, previous = sample.pairs(_SAMPLED_FRAMES)
        codec, low, high = snapshot.schema.codecs[name], np.inf, -np.inf
        changes, shares = [], []
        for pair in zip(previous, ids, strict=True) if len(ids) else [sample.ids[[0, 0]]]:
            frames = self._frames(np.array(pair))
            low, high = min(low, float(frames.min())), max(high, float(frames.max()))
            changes.append(_change(frames))
            shares.append(np.mean(frames[0] != frames[1]))
        is_bytes = codec.field.dtype == np.uint8
        self._level = 1 if is_bytes else (high - low) / 255
        # A mask, or a map of labels, may well be empty or still.
        self.is_camera = is_depth(codec) or not (
            "mask" in name or "seg" in name or (frames.dtype == np.uint8 and 0 < high < _FEW_LABELS)
        )
        self._usual = np.quantile([change for change in changes if change] or [0], 0.75)
        least = _LOSSY_NOISE * isinstance(codec.field.compress, str)
        self._noise = float(np.clip(_STILL * self._usual, least, _MOST_NOISE * self._level))
        self._is_filmed = np.quantile(shares, 0.75) > 0.5
        """Whether most pixels change at each step, as a sensor's do and a game's do not."""
        self._held = np.zeros((len(streams), _GRID * _GRID), np.float32)
        self._counts = np.zeros(len(streams), np.int64)
        self._stills: dict[int, int] = {}
        """The id of each frame that is held for long, and how often it is repeated."""
        self._repeats = self._pauses = 0
        self._blanks = Marks(snapshot)

    def _frames(self, ids: Array) -> Array:
        return np.concatenate([_plain(v) for _, v in self._snapshot.pieces(self._name, ids)])

    def add(self, run: Run, previous: Array) -> None:
        streams, start = self._streams.searchsorted(run.records[HEADER_NAME]["stream"]), 0
        repeats = np.empty(len(run.ids), np.int64)
        for ids, values in self._snapshot.pieces(self._name, run.ids):
            frames, own = _plain(values), slice(start, start := start + len(ids))
            small = _thumbnails(frames)
            repeats[own] = _count_repeats(
                small, streams[own], previous[own] >= 0, self._noise, self._held, self._counts
            )
            flat = np.flatnonzero(np.ptp(small, axis=1) <= _FLAT * self._level)
            blank = [row for row in flat if _is_flat(frames[row], _FLAT_PIXELS * self._level)]
            self._blanks.add(ids[blank])
        self._repeats += np.count_nonzero(repeats)
        self._pauses += np.count_nonzero(repeats == 1)
        ids, repeats = run.ids[repeats >= _REPEATS], repeats[repeats >= _REPEATS]
        firsts = self._snapshot.shift(ids, -repeats)
        self._stills.update(zip(firsts.tolist(), repeats.tolist(), strict=True))

    def findings(self) -> Iterator[dict[str, Any]]:
        yield from self._frozen()
        yield from self._blank()

    def _frozen(self) -> Iterator[dict[str, Any]]:
        snapshot, finding = self._snapshot, Finding(self._snapshot, "frozen", self._name)
        never_pauses = self._is_filmed and self._pauses - len(self._stills) <= snapshot.rows / 1000
        # A camera that is slower than the control loop holds every frame for a while.
        least = _REPEATS * (snapshot.rows // (snapshot.rows - self._repeats))
        least = least if self._pauses > snapshot.count_episodes() else _REPEATS
        for first, count in self._stills.items() if self._motion.is_known or never_pauses else ():
            if count >= least and self._is_frozen(first, count):
                for start in range(1, count + 1, _PIECE_ROWS):
                    steps = np.arange(start, min(start + _PIECE_ROWS, count + 1))
                    finding.add(snapshot.shift(np.array(first), steps))
        meanwhile = ", while the robot moves" * self._motion.is_known
        yield from finding.plain(f"{self._name} repeats a frame in {finding.rows}{meanwhile}.")

    def _is_frozen(self, first: int, count: int) -> bool:
        steps = np.r_[-1, np.linspace(0, count, 5), count + 1].astype(np.int64)
        ids = self._snapshot.shift(np.array(first), steps)
        if self._blanks.has(ids[1:2])[0]:
            return False
        if self._motion.is_known and not self._motion.moved(ids[1:-1], count):
            return False
        # What only leaves the camera's sight fades out and in. A freeze starts or ends at once.
        edges = [pair for pair in (ids[:2], ids[-2:]) if pair.min() >= 0]
        return not edges or any(_change(self._frames(pair)) >= self._usual / 2 for pair in edges)

    def _blank(self) -> Iterator[dict[str, Any]]:
        snapshot, finding = self._snapshot, Finding(self._snapshot, "blank", self._name)
        for ids in self._blanks.pieces(_PIECE_ROWS):
            if not (self._motion.is_known or self._is_filmed):  # A game, between two scenes.
                near = self._blanks.has(snapshot.shift(ids[:, None], np.arange(-_FADE, _FADE + 1)))
                ids = ids[near.sum(axis=1) >= _FADE]
            finding.add(ids)
        yield from finding.plain(f"{self._name} is one flat colour in {finding.rows}.")


def _plain(values: Array) -> Array:
    """Each row's newest frame, as bytes or as finite floats."""
    frames = newest_frames(values)
    if frames.dtype == np.uint8:
        return frames
    frames = frames.astype(np.float32)
    frames[~np.isfinite(frames)] = 0
    return frames


def _thumbnails(frames: Array) -> Array:
    if frames.strides[3] > frames.strides[1]:  # Channels come first, so one plane is quickest.
        frames = frames[..., -2 if frames.shape[3] == 3 else -1]
    lines = np.ascontiguousarray(frames).reshape(*frames.shape[:2], -1)
    thumbnails = np.empty((len(lines), _GRID * _GRID), np.float32)
    _shrink(lines, np.empty(lines.shape[2], "u2" if lines.dtype == "u1" else "f4"), thumbnails)
    return thumbnails


def _change(pair: Array) -> float:
    return float(np.ptp(_thumbnails(pair), axis=0).max())


def _is_flat(frame: Array, limit: float) -> bool:
    return all(np.ptp(frame[..., channel]) <= limit for channel in range(frame.shape[-1]))
