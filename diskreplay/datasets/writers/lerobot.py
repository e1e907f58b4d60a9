"""LeRobot v3: Parquet files of steps, a video file beside each for every camera, and `meta/`."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from diskreplay.datasets.columns import TEXT, Slab, with_top
from diskreplay.datasets.files.images import as_png
from diskreplay.datasets.files.video import VideoWriter
from diskreplay.datasets.readers.lerobot_meta import V3_FILE, V3_PATHS
from diskreplay.datasets.segments import END_FLAGS
from diskreplay.datasets.writers.export import Export, by_key
from diskreplay.datasets.writers.lerobot_stats import Stats
from diskreplay.datasets.writers.parquet import as_arrow
from diskreplay.errors import DatasetError
from diskreplay.fields.field import LOSSY, is_image, planes_of
from diskreplay.storage.layout import Array

_FILES_IN_CHUNK = 1000
_FILE_MB = 100
# LeRobot finds a frame by a float32 time, to within 0.1 ms, which fails late in a long video.
_VIDEO_SECONDS = 300
_OWN_KEYS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_PREFIXES = {
    "obs": "observation",
    "next_obs": "next.observation",
    "reward": "next.reward",
    "success": "next.success",
    "terminated": "next.terminated",
    "truncated": "next.done",
}
_CAMERAS = ("video", "image")
# LeRobot reads the tasks with pandas, and takes their text from the index.
_TEXT_AS_INDEX = {
    "index_columns": ["task"],
    "columns": [
        {"name": "task_index", "pandas_type": "int64", "numpy_type": "int64"},
        {"name": "task", "pandas_type": "unicode", "numpy_type": "object"},
    ],
}

Episode = tuple[int, dict[str, Any], Iterator[Slab]]


def write_lerobot(export: Export, path: Path) -> None:
    """Write a folder that `LeRobotDataset` loads."""
    if (fps := export.fps) is None:
        raise DatasetError("lerobot needs the steps a second, which attrs lacks; pass fps=30, say")
    dataset = _Dataset(export, path, int(fps) if fps % 1 == 0 else float(fps))
    episodes = export.episodes()
    while dataset.rows < export.rows:
        dataset.write_file(episodes)
    dataset.write_meta()


class _Dataset:
    """What has been written so far."""

    def __init__(self, export: Export, root: Path, fps: float) -> None:
        self.rows = 0
        self._export, self._root, self._fps = export, root, fps
        self._files = 0
        self._splits: list[str] = []
        self._tasks: dict[str, int] = {}
        self._features: dict[str, dict[str, Any]] = {}
        self._stats: dict[str, Stats] = {}
        names = [*export.fields, *END_FLAGS]
        if "task" in names and export.fields["task"].dtype == "str":
            names.remove("task")
        if "timestamp" in names and "codebase_version" in export.origin():
            names.remove("timestamp")  # LeRobot made it from the frame rate, as this does.
        self._names = by_key(names, self._key)

    def _key(self, name: str) -> str:
        if name in ("obs", "next_obs"):
            name += "/image" if self._kind(name) in _CAMERAS else "/state"
        key = with_top(_PREFIXES, name).replace("/", ".")
        if key in (*_OWN_KEYS, "task"):
            self._export.note(f"{key!r} is written as 'raw_{key}', since LeRobot has its own")
            return f"raw_{key}"
        return key

    def _kind(self, name: str) -> str | None:
        """How an RGB camera is written. Frames that are exact stay exact."""
        field = self._export.fields.get(name)
        if not field or not is_image(field):
            return None
        shape: Any = field.shape
        channels, *sides = planes_of(np.broadcast_to(0, shape)).shape
        if channels != 3 or min(sides) < 8:
            return None
        return "video" if field.compress in LOSSY else "image"

    def _values(self, name: str, values: Array) -> Array:
        if not self._kind(name) or values.shape[3] == 3:
            return values
        self._export.note(f"the frames of {name!r} are written with their channels last")
        return np.moveaxis(values, 1, 3)

    def write_file(self, episodes: Iterator[Episode]) -> None:
        """Write episodes to one file of each kind, until they are full."""
        chunk, file = divmod(self._files, _FILES_IN_CHUNK)
        self._files += 1
        records = []
        with ExitStack() as stack:
            files = _Files(self._root, {"chunk_index": chunk, "file_index": file}, self._fps, stack)
            for episode in episodes:
                records.append(self._write_episode(episode, files))
                if files.are_full():
                    break
        path = files.path(f"meta/episodes/{V3_FILE}.parquet")
        pq.write_table(pa.Table.from_pylist(records), path)

    def _write_episode(self, episode: Episode, files: "_Files") -> dict[str, Any]:
        """Write an episode, and return its row of `meta/episodes`."""
        length, labels, slabs = episode
        first, start = self.rows, files.rows
        tasks: dict[str, None] = {}
        for slab in slabs:
            steps = np.arange(len(slab["terminated"])) + self.rows - first
            texts = self._task_of_each_step(slab, labels)
            tasks |= dict.fromkeys(texts)
            numbers = [self._tasks.setdefault(text, len(self._tasks)) for text in texts]
            slab["truncated"] = slab["truncated"] | slab["terminated"]
            arrays = {key: self._values(name, slab[name]) for key, name in self._names.items()}
            arrays |= {
                "timestamp": (steps / self._fps).astype(np.float32),
                "frame_index": steps,
                "episode_index": np.full(len(steps), len(self._splits)),
                "index": steps + first,
                "task_index": np.array(numbers),
            }
            self._features = self._features or {k: self._feature(k, v) for k, v in arrays.items()}
            files.write(arrays, self._features)
            self._measure(arrays)
            self.rows += len(steps)
        record = {"episode_index": len(self._splits), "tasks": list(tasks), "length": length}
        record |= {"dataset_from_index": first, "dataset_to_index": self.rows}
        for folder in ("data", "meta/episodes", *(f"videos/{key}" for key in files.videos)):
            record |= {f"{folder}/{name}": number for name, number in files.place.items()}
        for key in files.videos:
            record[f"videos/{key}/from_timestamp"] = start / self._fps
            record[f"videos/{key}/to_timestamp"] = files.rows / self._fps
        for key, stats in self._stats.items():
            record |= {f"stats/{key}/{name}": v for name, v in stats.end_episode(length).items()}
        self._splits.append(str(labels.get("split") or "train"))
        labels.pop("task", None)
        return record | {f"raw_{n}" if n in record else n: value for n, value in labels.items()}

    def _task_of_each_step(self, slab: Slab, labels: dict[str, Any]) -> list[str]:
        if "task" in slab and "task" not in self._names.values():
            return list(slab["task"])
        if "task" not in labels:
            self._export.note("no episode has the label 'task', so every task is ''")
        return [str(labels.get("task", ""))] * len(slab["terminated"])

    def _feature(self, key: str, values: Array) -> dict[str, Any]:
        name, shape = self._names.get(key, ""), list(values.shape[1:])
        if values.dtype.kind == "c" or len(shape) > 5 or 0 in shape:
            raise DatasetError(
                f"field {name!r} is {values.dtype} of shape {shape}, which LeRobot cannot hold; "
                f"to export the rest, pass skip=[{name!r}]"
            )
        if kind := self._kind(name):
            how = "encoded again, as H.264" if kind == "video" else "written as PNG, not as video"
            self._export.note(f"the frames of {name!r} are {how}")
            return {"dtype": kind, "shape": shape, "names": ["height", "width", "channels"]}
        dtype = "string" if values.dtype == TEXT else values.dtype.name
        names = self._export.dimension_names.get(name)
        feature = {"dtype": dtype, "shape": shape or [1], "names": names}
        # LeRobot saves a vector of one value as a scalar.
        return feature | ({"is_vector": True} if shape == [1] else {})

    def _measure(self, arrays: Slab) -> None:
        for key, values in arrays.items():
            if values.dtype != TEXT:
                if key not in self._stats:
                    is_camera = self._features[key]["dtype"] in _CAMERAS
                    self._stats[key] = Stats(self._export.rows, is_camera)
                self._stats[key].add(values)

    def write_meta(self) -> None:
        """Describe the whole dataset."""
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._export.origin().get("robot_type"),
            "total_episodes": len(self._splits),
            "total_frames": self.rows,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_IN_CHUNK,
            "data_files_size_in_mb": _FILE_MB,
            "video_files_size_in_mb": _FILE_MB,
            "fps": self._fps,
            "splits": _ranges(self._splits),
            **V3_PATHS,
            "features": self._features,
        }
        stats = {key: own.of_dataset() for key, own in self._stats.items()}
        for name, value in (("info", info), ("stats", stats)):
            (self._root / f"meta/{name}.json").write_text(json.dumps(value, indent=2))
        tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
        tasks = tasks.replace_schema_metadata({"pandas": json.dumps(_TEXT_AS_INDEX)})
        pq.write_table(tasks, self._root / "meta/tasks.parquet")


class _Files:
    """A Parquet file, and the videos of the same steps."""

    def __init__(self, root: Path, place: dict[str, int], fps: float, stack: ExitStack) -> None:
        self.place, self.rows = place, 0
        self.videos: dict[str, VideoWriter] = {}
        self._root, self._fps, self._stack = root, fps, stack
        self._data: Any = None
        self._bytes = 0

    def path(self, template: str, key: str = "") -> Path:
        path = self._root / template.format(video_key=key, **self.place)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, arrays: Slab, features: dict[str, dict[str, Any]]) -> None:
        columns = {}
        for key, values in arrays.items():
            if features[key]["dtype"] != "video":
                columns[key] = _column(key, values, features[key]["dtype"])
                continue
            if key not in self.videos:
                path = self.path(V3_PATHS["video_path"], key)
                video = VideoWriter(path, values.shape[1:], self._fps)
                self.videos[key] = self._stack.enter_context(closing(video))
                features[key]["info"] = video.info
            self.videos[key].write(values)
        rows = pa.table(columns)
        if self._data is None:
            self._data = self._stack.enter_context(
                pq.ParquetWriter(self.path(V3_PATHS["data_path"]), rows.schema)
            )
        self._data.write_table(rows)
        self.rows += rows.num_rows
        self._bytes += rows.nbytes + (32 << 10)  # A row group's description stays in memory.

    def are_full(self) -> bool:
        is_long = bool(self.videos) and self.rows >= _VIDEO_SECONDS * self._fps
        return is_long or self._bytes >= _FILE_MB << 20


def _column(key: str, values: Array, dtype: str) -> Any:
    if dtype == "image":
        image = pa.struct({"bytes": pa.binary(), "path": pa.string()})
        return pa.array([{"bytes": as_png(frame)} for frame in values], image)
    return as_arrow(key, values[:, 0] if values.shape[1:] == (1,) else values)


def _ranges(splits: list[str]) -> dict[str, str]:
    """Each split's episodes, if they are together. The label `split` is written in any case."""
    ranges, start = {}, 0
    for name, run in groupby(splits):
        if name in ranges:
            return {"train": f"0:{len(splits)}"}
        stop = start + len(list(run))
        ranges[name], start = f"{start}:{stop}", stop
    return ranges
