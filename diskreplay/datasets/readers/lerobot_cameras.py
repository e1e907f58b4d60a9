"""A LeRobot dataset's videos: which frame each step shows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from diskreplay.common.types import Array
from diskreplay.datasets.checks import is_begun
from diskreplay.datasets.columns import Column, Columns, IncompleteError, skip_advice
from diskreplay.datasets.files.transcoding import Transcoder
from diskreplay.datasets.files.video import Clip, Decoder
from diskreplay.datasets.readers.lerobot_meta import Meta, Record
from diskreplay.datasets.readers.lerobot_steps import Steps
from diskreplay.datasets.segments import Job
from diskreplay.errors import DatasetError
from diskreplay.fields.lossy import Frame

_TOLERANCE = 1e-3  # Seconds. LeRobot's is finer, but some of its users raise it.
_DEPTH = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


class Camera:
    """An episode's frames start at its `from_timestamp`, and stop where another episode's start."""

    def __init__(self, key: str, meta: Meta, steps: Steps, job: Job, transcoder: Transcoder):
        self._key, self._meta, self._steps, self._job = key, meta, steps, job
        self._transcoder, self._decoder = transcoder, Decoder()
        self._levels = _depth_levels(facts) if (facts := meta.depth(key)) else None
        self._packets: Iterator[Frame] | None = None
        self._videos: dict[bool, tuple[Clip, Array]] = {}
        """The last file and its frames' times, for the transcoder (True) and for the rows."""
        starts = defaultdict(list)
        for record in meta.episodes():
            if record.get("length") != 0:
                starts[meta.file(record, key)].append(self._start(record))
        self._starts = {name: np.sort([*own, np.inf]) for name, own in starts.items()}
        self.has_files = sum(is_begun(meta.path(name)) for name in starts) > 0

    def close(self) -> None:
        self._decoder.close()

    def of(self, record: Record, steps: Columns, length: int) -> Column:
        """An episode's frames."""
        clip = self._clip(record, steps, length, is_ahead=False)
        column = self._decoder.column(self._key, clip, self._levels)
        return replace(column, read_packets=self._read_packets if self._levels is None else None)

    def _read_packets(self, start: int, stop: int) -> Array:
        """The next frames, encoded. An import reads every row once, in order."""
        if self._packets is None:
            self._packets = self._transcoder.transcode(self._key, self._clips())
        return np.fromiter(self._packets, object, stop - start)

    def _clips(self) -> Iterator[Clip]:
        """The clip of every episode that is stored, for the transcoder."""
        for record in self._meta.episodes():
            if not self._job.has_left_out(self._meta.name(record)):
                steps, length = self._steps.of(record, "timestamp")
                if length:
                    yield self._clip(record, steps, length, is_ahead=True)

    def _start(self, record: Record) -> float:
        return float(record.get(f"videos/{self._key}/from_timestamp") or 0)

    def _clip(self, record: Record, steps: Columns, length: int, is_ahead: bool) -> Clip:
        name, start = self._meta.file(record, self._key), self._start(record)
        if is_ahead not in self._videos or self._videos[is_ahead][0].name != name:
            video = Clip.whole(self._meta.path(name), name)
            self._videos[is_ahead] = video, video.ticks * video.tick_seconds
            if video.has_sound:
                self._job.note(f"skipped the sound in the videos of {self._key!r}")
        (video, shown), starts = self._videos[is_ahead], self._starts[name]
        stop, slack = starts[starts.searchsorted(start) + 1], 0.5 / self._meta.fps
        first, last = shown.searchsorted([start - slack, stop - slack])
        times = start + np.arange(length) / self._meta.fps
        if (clock := steps.get("timestamp")) and not clock.problem:
            given = clock.squeezed().load().astype(float)
            times = start + given if given.any() else times  # Some converters leave zeros.
        own = shown[first:last]
        nearest = ((own[1:] + own[:-1]) / 2).searchsorted(times)
        misses = abs(own[nearest] - times) if len(own) else np.full(length, np.inf)
        if (misses <= _TOLERANCE).all():
            return video[first + nearest]
        if len(own) == length:  # GR00T's timestamps are a step late, and a wall clock's drift.
            return video[first:last]
        if len(own) > length and (misses <= slack).all():
            self._job.note(f"{self._key!r} has more frames than steps, so they are matched by time")
            return video[first + nearest]
        episode = self._meta.name(record)
        if last < len(shown):
            raise DatasetError(
                f"in {name}, the frames of {episode} overlap those of the episode that starts at "
                f"{stop:.2f} s, or are absent; {skip_advice(self._key)}"
            )
        count = min(len(own), np.count_nonzero(misses <= slack))
        raise IncompleteError(
            f"{name} has frames for only {count} of the {length} steps of {episode}"
        )


def _depth_levels(facts: Record) -> Array:
    """The millimetres that each 12-bit grey stands for, as LeRobot gives them."""
    given = {name: facts.get(f"video.{name}") for name in _DEPTH}
    low, high, shift, is_log = (_DEPTH[n] if v is None else v for n, v in given.items())
    if is_log:
        metres = np.geomspace(low + shift, high + shift, 1 << 12) - shift
    else:
        metres = np.linspace(low, high, 1 << 12)
    return np.asarray(np.rint(metres * 1000).clip(0, 0xFFFF), np.uint16)
