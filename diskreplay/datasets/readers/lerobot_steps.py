"""A LeRobot dataset's files: each episode's steps, their scores, and the frames that they show."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, reduce

import numpy as np

from diskreplay.common.types import Array
from diskreplay.datasets.checks import IncompleteError, is_begun, listed, skip_advice
from diskreplay.datasets.columns import TEXT, Column, Columns, rows_of
from diskreplay.datasets.files.video import Clip
from diskreplay.datasets.job import Job
from diskreplay.datasets.readers.lerobot_meta import Meta, Record
from diskreplay.datasets.segments import spans
from diskreplay.datasets.tables.loading import load_parquet
from diskreplay.datasets.tables.table import Table
from diskreplay.errors import DatasetError

COUNTERS = ("index", "episode_index", "frame_index", "task_index")
_VALUES = "(?!(episode_|frame_)?index$).*"
"""Matches the columns of a data file other than its row and episode counters."""
_MOST_RUNS = 100
_TOLERANCE = 1e-3  # Seconds. LeRobot's is finer, but some of its users raise it.
_DEPTH = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


class Steps:
    """As in LeRobot, a v3 episode's rows are those with its number, in whichever file they are."""

    def __init__(self, meta: Meta, job: Job) -> None:
        self._meta, self._job = meta, job
        self._open, self.has_frames = lru_cache(4)(self._load), cache(self._has_frames)
        self._runs: dict[int, list[tuple[str, int, int]]] = defaultdict(list)
        self._files = meta.data_files()
        for name in self._files if meta.is_v3 else ():
            with suppress(IncompleteError):  # It is raised again for the episodes that it holds.
                for number, start, stop in _runs(self._load(name, "episode_index"), name):
                    self._runs[number].append((name, start, stop))
        rows = sum(stop - start for runs in self._runs.values() for _, start, stop in runs)
        self._has_all_rows = meta.is_v3 and rows == meta.info.get("total_frames")
        numbers = Counter(record["episode_index"] for record in meta.episodes())
        if twice := [str(number) for number, count in numbers.items() if count > 1]:
            raise DatasetError(f"meta/ lists episodes {listed(twice)} twice; number each apart")
        if others := self._runs.keys() - numbers.keys():
            job.note(f"skipped episodes {listed([*map(str, others)])}, which meta/ does not list")

    def of(self, record: Record) -> tuple[Columns, int]:
        """An episode's columns, and its length."""
        number, name = record["episode_index"], self._meta.file(record)
        runs = self._runs.get(number, [])
        if not self._meta.is_v3:
            runs = [(name, 0, self._open(name).edges[-1])]
        if len(runs) > _MOST_RUNS:
            raise DatasetError(f"the steps of episode {number} are scattered among others")
        count = sum(stop - start for _, start, stop in runs)
        # LeRobot reads neither of these for a plain step, so they may be stale.
        lengths = [record["length"]] if "length" in record else []
        if "dataset_to_index" in record:
            lengths.append(record["dataset_to_index"] - record["dataset_from_index"])
        if count not in lengths and not (count and (self._has_all_rows or not lengths)):
            self._open(name)
            raise IncompleteError(
                f"{name} has {count} steps of episode {number}, whose length is "
                f"{lengths[0] if lengths else 'not given'}"
            )
        parts = [rows_of(self._open(name).columns, start, stop) for name, start, stop in runs]
        return reduce(_joined, parts) if parts else {}, count

    def _has_frames(self, key: str) -> bool:
        """Whether any data file has frames of this camera, or names files that are there."""
        for name in self._files:
            with suppress(IncompleteError):
                column = self._load(name, re.escape(key)).columns.get(key)
                if column and not column.problem:
                    return True
        return False

    def _load(self, name: str, keys: str = _VALUES) -> Table:
        table = load_parquet(self._meta.path(name), name, self._job, self._meta.root, keys)
        for key in (key for key in table.gaps if not self._job.skips(key)):
            self._job.note(f"the missing values of {key!r} are stored as NaN")
        return table


class Score:
    """A file of `scores/`, which has a row for some steps of some episodes."""

    def __init__(self, meta: Meta, job: Job, name: str) -> None:
        self._name = name.removesuffix(".parquet")
        try:
            table = load_parquet(meta.path(name), name, job, meta.root)
            self._spans = {number: span for number, *span in _runs(table, name)}
        except DatasetError as error:
            raise DatasetError(f"{error}; {skip_advice(self._name)}") from error.__cause__
        self._columns = table.columns
        about = {k.decode(): v.decode() for k, v in table.metadata.items() if b"lerobot" in k}
        job.metadata.setdefault("score_files", {})[self._name.removeprefix("scores/")] = about

    def of(self, record: Record, length: int) -> Columns:
        """An episode's scores, with NaN or "" for a step that has none."""
        start, stop = self._spans.get(record["episode_index"], (0, 0))
        own = rows_of(self._columns, start, stop)
        steps = index = np.empty(0, int)
        if start < stop:
            steps, index = own["frame_index"].load(), own["index"].load()
        is_stale = (index - steps != record.get("dataset_from_index", index - steps)).any()
        is_stale |= not np.array_equal(steps, np.intersect1d(steps, np.arange(length)))
        columns = {}
        for key in own.keys() - set(COUNTERS):
            name, column = f"{self._name}/{key}", own[key]
            problem = "was computed for other episodes than these" if is_stale else column.problem
            if problem:
                columns[name] = Column.unreadable(name, problem)
            elif len(steps) == length:
                columns[name] = replace(column, name=name)
            else:
                dtype, shape = np.result_type(column.dtype, np.float32), (length, *column.shape[1:])
                values = np.full(shape, "" if dtype == TEXT else np.nan, dtype)
                if len(steps):
                    values[steps] = column.load()
                columns[name] = Column.of(name, values)
        return dict(sorted(columns.items()))


def _runs(table: Table, name: str) -> list[tuple[int, int, int]]:
    """The number, start and stop of each run of one episode's rows."""
    if not table.edges[-1]:
        return []
    if "episode_index" not in table.columns:
        raise DatasetError(f"{name} has no column 'episode_index'")
    numbers = table.columns["episode_index"].squeezed().load()
    lasts = np.flatnonzero(np.append(np.diff(numbers), 1))
    return [(int(numbers[start]), start, stop) for start, stop in spans(lasts)]


def _joined(first: Columns, second: Columns) -> Columns:
    return {key: column.then(second[key]) for key, column in first.items() if key in second}


class Camera:
    """An episode's frames start at its `from_timestamp`, and stop where another episode's start."""

    def __init__(self, key: str, meta: Meta, job: Job) -> None:
        self._key, self._meta, self._job = key, meta, job
        self._levels = _depth_levels(facts) if (facts := meta.depth(key)) else None
        self._video = lru_cache(1)(lambda name: Clip.whole(meta.path(name), name))
        starts = defaultdict(list)
        for record in meta.episodes():
            if record.get("length") != 0:
                starts[meta.file(record, key)].append(self._start(record))
        self._starts = {name: np.sort([*own, np.inf]) for name, own in starts.items()}
        self.has_files = sum(is_begun(meta.path(name)) for name in starts) > 0

    def of(self, record: Record, steps: Columns, length: int) -> Column:
        """An episode's frames."""
        return self._clip(record, steps, length).column(self._key, self._levels)

    def _start(self, record: Record) -> float:
        return float(record.get(f"videos/{self._key}/from_timestamp") or 0)

    def _clip(self, record: Record, steps: Columns, length: int) -> Clip:
        name, start = self._meta.file(record, self._key), self._start(record)
        if (video := self._video(name)).has_sound:
            self._job.note(f"skipped the sound in the videos of {self._key!r}")
        shown, starts = video.ticks * video.tick_seconds, self._starts[name]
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
