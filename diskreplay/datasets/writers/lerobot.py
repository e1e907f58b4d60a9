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

from diskreplay.common.advice import option
from diskreplay.common.types import Array
from diskreplay.datasets.columns import TEXT, Slab, top
from diskreplay.datasets.files.video import VideoWriter
from diskreplay.datasets.job import OWN_KEY
from diskreplay.datasets.readers.lerobot_meta import V3_FILE, V3_PATHS
from diskreplay.datasets.segments import END_FLAGS
from diskreplay.datasets.writers import lerobot_features
from diskreplay.datasets.writers.export import Export, Slabs, by_key, unwritable, with_top
from diskreplay.datasets.writers.lerobot_features import Feature, Numbering, kind_of, write_score
from diskreplay.datasets.writers.parquet import ParquetFile
from diskreplay.errors import DatasetError

_FILES_IN_CHUNK = 1000
_FILE_MB = 100
# LeRobot finds a frame by a float32 time, to within 0.1 ms, which fails late in a long video.
_VIDEO_SECONDS = 300
_OWN_KEYS = ("timestamp", "frame_index", "episode_index", "index", "task_index", "task")
_PERSISTENT = "language_persistent"
_PREFIXES = {
    "obs": "observation",
    "next_obs": "next.observation",
    "reward": "next.reward",
    "success": "next.success",
    "terminated": "next.terminated",
    "truncated": "next.done",
}

Episode = tuple[int, dict[str, Any], Slabs]


def write_lerobot(export: Export, path: Path) -> None:
    """Write a folder that `LeRobotDataset` loads."""
    if (fps := export.fps) is None:
        raise DatasetError(
            f"lerobot needs the steps a second, which attrs lacks; pass {option('fps', 30)}, say"
        )
    dataset = _Dataset(export, path, int(fps) if fps % 1 == 0 else float(fps))
    episodes = export.episodes(all_labels=True)
    while dataset.rows < export.rows:
        dataset.write_file(episodes)
    dataset.write_meta()


class _Dataset:
    """A dataset that is being written."""

    def __init__(self, export: Export, root: Path, fps: float) -> None:
        self.rows = 0
        self._export, self._root, self._fps = export, root, fps
        self._origin = origin = export.origin()
        self._files = 0
        self._splits: list[str] = []
        self._features: dict[str, Feature] = {}
        texts = {name for name, field in export.fields.items() if field.dtype == "str"}
        self._own_tasks = export.values("task") if "task" in texts else None
        self._tasks = Numbering("task", origin.get("tasks"))
        # `elsewhere` are the fields that get no column of their own among the steps.
        self._subtasks, elsewhere = None, {"task"} & texts
        self._own_subtasks = None
        if "subtask" in texts:
            self._subtasks = Numbering("subtask", origin.get("subtasks"))
            elsewhere |= {"subtask", "subtask_index"}
            if _PERSISTENT in export.fields:
                export.note(f"{_PERSISTENT!r} is written as it is, and does not get 'subtask'")
            else:
                self._own_subtasks = export.values("subtask")
        if "codebase_version" in origin and not origin.get("has_own_timestamps"):
            elsewhere.add("timestamp")  # LeRobot made it from the frame rate, as this does.
        for score, about in origin.get("score_files", {}).items():
            folder = f"scores/{score}/"
            fields = {n.removeprefix(folder): n for n in export.fields if n.startswith(folder)}
            if fields and "/" not in score:
                write_score(export, root / f"scores/{score}.parquet", fields, about)
                elsewhere.update(fields.values())
        names = [name for name in (*export.fields, *END_FLAGS) if name not in elsewhere]
        self._names = by_key(names, self._key)
        is_lost = "codebase_version" in origin and not self._tasks.is_known
        if is_lost and "annotation" in map(top, {*names} - texts):
            raise unwritable("annotation", "numbers the source's tasks, whose list the store lacks")

    def _key(self, name: str) -> str:
        if name in ("obs", "next_obs"):
            name += "/image" if kind_of(self._export, name, name) else "/state"
        return self._export.apart(with_top(_PREFIXES, name).replace("/", "."), _OWN_KEYS)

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
        pq.write_table(pa.Table.from_pylist(records), path, write_page_checksum=True)

    def _write_episode(self, episode: Episode, files: "_Files") -> dict[str, Any]:
        """Write an episode, and return its row of `meta/episodes`."""
        length, labels, slabs = episode
        first, start = self.rows, files.rows
        tasks = self._task_of_each_step(length, labels.pop("task", None))
        if self._own_subtasks:
            messages = lerobot_features.subtask_messages(next(self._own_subtasks), self._fps)
        for step, slab in slabs:
            steps = step + np.arange(len(slab["terminated"]))
            slab["truncated"] = slab["truncated"] | slab["terminated"]
            arrays: Slab = {key: slab[name] for key, name in self._names.items()}
            arrays |= {
                "timestamp": (steps / self._fps).astype(np.float32),
                "frame_index": steps,
                "episode_index": np.full(len(steps), len(self._splits)),
                "index": steps + first,
                "task_index": self._tasks.numbers(tasks[steps]),
            }
            self._renumber_annotations(arrays, tasks[steps] != "")
            if self._subtasks:
                arrays["subtask_index"] = self._subtasks.numbers(slab["subtask"])
            if self._own_subtasks:
                arrays[_PERSISTENT] = messages[steps]
            self._features = self._features or {
                key: Feature(self._export, key, self._names.get(key, ""), values)
                for key, values in arrays.items()
            }
            arrays = {key: self._features[key].prepared(values) for key, values in arrays.items()}
            files.write(arrays, self._features)
            for feature in self._measured():
                feature.measure(arrays[feature.key], episode=length, dataset=self._export.rows)
        self.rows += length
        record = {"episode_index": len(self._splits), "tasks": list(dict.fromkeys(tasks))}
        record |= {"length": length, "dataset_from_index": first, "dataset_to_index": self.rows}
        for folder in ("data", "meta/episodes", *(f"videos/{key}" for key in files.videos)):
            record |= {f"{folder}/{name}": number for name, number in files.place.items()}
        for key in files.videos:
            record[f"videos/{key}/from_timestamp"] = start / self._fps
            record[f"videos/{key}/to_timestamp"] = files.rows / self._fps
        for feature in self._measured():
            stats = feature.pop_stats("episode", length)
            record |= {f"stats/{feature.key}/{name}": figure for name, figure in stats.items()}
        self._splits.append(str(labels.get("split") or "train"))
        return record | {f"raw_{n}" if n in record else n: value for n, value in labels.items()}

    def _task_of_each_step(self, length: int, label: Any) -> Array:
        """A label that is none of the field's texts is a correction, and replaces the first."""
        if self._own_tasks is None:
            if label is None:
                self._export.note("episodes that lack the label 'task' have the task ''")
            return np.full(length, "" if label is None else str(label), TEXT)
        texts = next(self._own_tasks)
        is_corrected = isinstance(label, str) and label and label not in texts
        return np.where(texts == texts[0], label, texts) if is_corrected else texts

    def _renumber_annotations(self, arrays: Slab, has_task: Array) -> None:
        """Have the annotations that repeated `task_index` in the source follow a corrected task."""
        for key, is_copy in self._origin.get("repeats_task_index", {}).items():
            if is_copy and key in arrays and (old := arrays[key]).size == len(has_task):
                new = np.where(has_task, arrays["task_index"], old.ravel())
                arrays[key] = new.astype(old.dtype).reshape(old.shape)
                if (arrays[key] != old).any():
                    self._export.note(f"{key!r} is renumbered where it names another task")

    def _measured(self) -> list[Feature]:
        return [feature for feature in self._features.values() if feature.has_stats]

    def write_meta(self) -> None:
        """Describe the whole dataset."""
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._origin.get("robot_type"),
            "total_episodes": len(self._splits),
            "total_frames": self.rows,
            "total_tasks": len(self._tasks.texts),
            "chunks_size": _FILES_IN_CHUNK,
            "data_files_size_in_mb": _FILE_MB,
            "video_files_size_in_mb": _FILE_MB,
            "fps": self._fps,
            "splits": _ranges(self._splits),
            **V3_PATHS,
            "features": {key: feature.entry for key, feature in self._features.items()},
            **({"tools": self._origin["tools"]} if "tools" in self._origin else {}),
        }
        stats = {
            feature.key: feature.pop_stats("dataset", self.rows) for feature in self._measured()
        }
        fields = {key: name for key, name in self._names.items() if name != "task"}
        own = {"fields": fields | {"next.done": "done"}, "unset": self._export.unset()}
        for name, value in (("info", info), ("stats", stats), (OWN_KEY, own)):
            (self._root / f"meta/{name}.json").write_text(json.dumps(value, indent=2))
        for numbering in filter(None, (self._tasks, self._subtasks)):
            numbering.write(self._root)


class _Files:
    """A Parquet file, and the videos of the same steps."""

    def __init__(self, root: Path, place: dict[str, int], fps: float, stack: ExitStack) -> None:
        self.place, self.rows = place, 0
        self.videos: dict[str, VideoWriter] = {}
        self._root, self._fps, self._stack = root, fps, stack
        self._data = stack.enter_context(closing(ParquetFile(self.path(V3_PATHS["data_path"]))))
        self._bytes = 0

    def path(self, template: str, key: str = "") -> Path:
        path = self._root / template.format(video_key=key, **self.place)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, arrays: Slab, features: dict[str, Feature]) -> None:
        columns = {}
        for key, values in arrays.items():
            if features[key].kind != "video":
                columns[key] = features[key].column(values)
                continue
            if key not in self.videos:
                path = self.path(V3_PATHS["video_path"], key)
                video = VideoWriter(path, values.shape[1:], self._fps)
                self.videos[key] = self._stack.enter_context(closing(video))
                features[key].entry["info"] = video.info
            self.videos[key].write(values)
        self._data.add(rows := pa.table(columns))
        self.rows += rows.num_rows
        self._bytes += rows.nbytes + (32 << 10)  # A row group's description stays in memory.

    def are_full(self) -> bool:
        is_long = bool(self.videos) and self.rows >= _VIDEO_SECONDS * self._fps
        return is_long or self._bytes >= _FILE_MB << 20


def _ranges(splits: list[str]) -> dict[str, str]:
    """Each split's episodes, if they are together. The label `split` is written in any case."""
    ranges, start = {}, 0
    for name, run in groupby(splits):
        if name in ranges:
            return {"train": f"0:{len(splits)}"}
        stop = start + len(list(run))
        ranges[name], start = f"{start}:{stop}", stop
    return ranges
