"""A LeRobot dataset's episodes: each one's rows of a Parquet file, and its frames of the videos."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from diskreplay.datasets.columns import TEXT, Column, Columns, rows_of
from diskreplay.datasets.files.metadata import inside, malformed
from diskreplay.datasets.files.parquet import ABSENT, ParquetColumns
from diskreplay.datasets.files.transcoding import Transcoder
from diskreplay.datasets.files.video import Clip, Decoder
from diskreplay.datasets.readers.lerobot_meta import Meta, Record
from diskreplay.datasets.roles import ROLE_KEYS, renamed_with_roles
from diskreplay.datasets.segments import Job, Segment, demonstrations
from diskreplay.errors import DatasetError
from diskreplay.fields.lossy import Frame
from diskreplay.storage.layout import Array

_COUNTERS = ("index", "episode_index", "frame_index", "task_index")
_PREFIXES = {"observation/": "obs/", "next/observation/": "next_obs/", "next/": ""}


class Episodes:
    """Iterates over segments. In v3 many share each file, so the last files stay open."""

    def __init__(self, root: Path, job: Job) -> None:
        self._root, self._job = root, job
        self._meta = meta = Meta(root, job)
        self._steps: ParquetColumns | None = None
        self._spans: dict[int, tuple[int, int]] = {}
        self._videos: dict[str, tuple[Clip, Array]] = {}
        """Each camera's last file, and when its frames are shown, in seconds."""
        self._decoders: dict[str, Decoder] = defaultdict(Decoder)
        self._transcoded: dict[str, Iterator[Frame]] = {}
        self._transcoder = Transcoder()
        job.attrs["fps"] = meta.fps
        job.metadata.update({key: meta.info.get(key) for key in ("codebase_version", "robot_type")})
        if any(key.startswith("annotation.") for key in meta.features):  # GR00T's are task numbers.
            job.metadata["tasks"] = {str(number): task for number, task in meta.tasks.items()}

    def close(self) -> None:
        """Close the files; their columns stop working."""
        for file in filter(None, (self._transcoder, self._steps, *self._decoders.values())):
            file.close()

    def __iter__(self) -> Iterator[Segment]:
        with malformed("the list of episodes"):
            is_task_a_field = any(map(self._changes_task, self._meta.episodes()))
            for record in self._meta.episodes():
                yield self._episode(record, is_task_a_field)

    def _episode(self, record: Record, is_task_a_field: bool) -> Segment:
        name, job = f"episode {record['episode_index']}", self._job
        if not record["length"]:
            return demonstrations(name, {}, job, {})
        steps, labels = self._rows(record), self._meta.labels(record)
        tasks = self._tasks(record, steps)
        labels["task"] = tasks[0]
        if "next.success" in steps and steps["next.success"].dtype == bool:
            labels.setdefault("success", bool(steps["next.success"].load().any()))
        for key, feature in self._meta.features.items():
            if feature.get("dtype") == "video":
                steps |= self._camera(key, record)
            elif key in steps and steps[key].problem == ABSENT:
                job.note(f"skipped the camera {key!r}, which {steps.pop(key).problem}")
            elif feature.get("is_vector") and key in steps and len(steps[key].shape) == 1:
                steps[key] = _as_vectors(steps[key])
            elif key not in steps and key not in _COUNTERS:
                job.note(f"info.json lists {key!r}, which a data file lacks")
        steps = {k: v for k, v in steps.items() if k not in _COUNTERS and not job.skips(k)}
        if is_task_a_field:
            job.note("where the task changes, the label is the first; the field 'task' has all")
            steps["task"] = Column.of("task_index", tasks)
        fields = renamed_with_roles(steps, self._field_name, job)
        for field, column in fields.items():
            names = self._meta.names(column.name)
            if names and (column.shape[1:] or (1,)) == (len(names),):
                job.attrs.setdefault("names", {})[field] = names
        return demonstrations(name, fields, job, labels)

    def _field_name(self, key: str) -> str:
        """`observation.images.top` is `obs/images/top`. A feature cannot be a group too."""
        features = self._meta.features
        path = re.sub(r"\.", lambda dot: "." if key[: dot.start()] in features else "/", key)
        for old, new in _PREFIXES.items():
            if path.startswith(old):
                return new + path.removeprefix(old)
        # Some datasets, such as OpenPI's, have a plain `state` and `image`.
        is_obs = key == "state" or features.get(key, {}).get("dtype") in ("image", "video")
        is_taken = any(name in features for name in (*ROLE_KEYS["obs"], f"observation.{key}"))
        return f"obs/{path}" if is_obs and not is_taken else path

    def _rows(self, record: Record) -> Columns:
        """The episode's rows of its Parquet file."""
        number, length, name = record["episode_index"], record["length"], self._meta.file(record)
        if self._steps is None or self._steps.name != name:
            if not inside(self._root, name).is_file():
                raise DatasetError(f"{name}, which holds episode {number}, is missing")
            if self._steps:
                self._steps.close()
            self._steps = ParquetColumns(self._root, name)
            for key in self._steps.columns:
                self._meta.features.setdefault(key, {})
            if self._meta.is_v3:
                self._spans = _spans(self._steps.columns["episode_index"])
        start, stop = self._spans.get(number, (0, 0)) if self._meta.is_v3 else (0, self._steps.rows)
        if stop - start != length:
            raise DatasetError(
                f"{name} has {stop - start} steps of episode {number}, whose length is {length}"
            )
        return rows_of(self._steps.columns, start, stop)

    def _tasks(self, record: Record, steps: Columns) -> Array:
        """The task of each step."""
        if "task_index" not in steps:
            return np.array((record.get("tasks") or [""])[:1] * record["length"], TEXT)
        numbers = steps["task_index"].squeezed().load().tolist()
        if unknown := set(numbers).difference(self._meta.tasks):
            raise DatasetError(f"the task numbered {min(unknown)} is not in the list of tasks")
        return np.array([self._meta.tasks[number] for number in numbers], TEXT)

    def _changes_task(self, record: Record) -> bool:
        has_several = len(record.get("tasks") or ()) > 1
        return has_several and len(set(self._tasks(record, self._rows(record)))) > 1

    def _camera(self, key: str, record: Record) -> Columns:
        """The camera's frames of the episode, if it has any that can be read."""
        if self._job.skips(key) or self._job.skips(self._field_name(key)):
            return {}
        feature = self._meta.features[key]
        facts = (feature.get("video_info") or {}) | (feature.get("info") or {})
        if facts.get("is_depth_map") or facts.get("video.is_depth_map"):
            self._job.note(f"skipped the camera {key!r}, since videos of depth are not read")
            return {}
        if not inside(self._root, self._meta.file(record, key)).is_file():
            self._job.note(f"skipped the camera {key!r}, whose video files are absent")
            return {}
        clip = self._clip(key, record)
        column = self._decoders[key].column(key, clip)
        if clip.shape[0] % 2 or clip.shape[1] % 2:
            return {key: column}
        return {key: replace(column, read_packets=partial(self._packets, key))}

    def _packets(self, key: str, start: int, stop: int) -> Array:
        """The camera's next frames, encoded. An import reads every row once, in order."""
        if key not in self._transcoded:
            # Another reader, since the threads work several episodes ahead of this one.
            clips = Episodes(self._root, self._job).clips(key)
            self._transcoded[key] = self._transcoder.transcode(key, clips)
        return np.fromiter(self._transcoded[key], object, stop - start)

    def clips(self, key: str) -> Iterator[Clip]:
        """A camera's frames of each episode. The files are closed after the last."""
        with closing(self):
            yield from (self._clip(key, r) for r in self._meta.episodes() if r["length"])

    def _clip(self, key: str, record: Record) -> Clip:
        name, length, slack = self._meta.file(record, key), record["length"], 0.5 / self._meta.fps
        if key not in self._videos or self._videos[key][0].name != name:
            video = Clip.whole(inside(self._root, name), name)
            self._videos[key] = video, video.ticks * video.tick_seconds
        video, shown = self._videos[key]
        start = record[f"videos/{key}/from_timestamp"] if self._meta.is_v3 else 0
        stop = record[f"videos/{key}/to_timestamp"] if self._meta.is_v3 else np.inf
        numbers = np.arange(*np.searchsorted(shown, [start - slack, stop - slack]))
        if len(numbers) > length:
            self._job.note(f"{key!r} has more frames than steps, so they are matched by time")
            clock = self._rows(record).get("timestamp")
            times = clock.squeezed().load() if clock else np.arange(length) / self._meta.fps
            numbers = _nearest(shown, start + times.astype(float), numbers, slack)
        if len(numbers) < length:
            raise DatasetError(
                f"{name} has frames for only {len(numbers)} of the {length} steps of episode "
                f"{record['episode_index']}; fetch it again, or pass skip=[{key!r}]"
            )
        return video[numbers]


def _spans(episodes: Column) -> dict[int, tuple[int, int]]:
    """Each episode's (start, stop) in a file."""
    numbers = episodes.squeezed().load()
    edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
    return {int(numbers[a]): (a, b) for a, b in pairwise(edges) if a < b}


def _nearest(shown: Array, times: Array, numbers: Array, slack: float) -> Array:
    """Of these frames, the nearest to each time that has one near enough."""
    between = (shown[numbers][1:] + shown[numbers][:-1]) / 2
    nearest: Array = numbers[np.searchsorted(between, times)]
    return nearest[abs(shown[nearest] - times) <= slack]


def _as_vectors(column: Column) -> Column:
    return replace(column, shape=(column.length, 1), read=lambda a, b: column.read(a, b)[:, None])
