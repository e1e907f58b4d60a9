"""LeRobot v2 and v3: each episode's steps, frames, tasks and scores, by our names."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.datasets.checks import IncompleteError, listed, malformed, skip_advice
from diskreplay.datasets.columns import TEXT, Column, Columns
from diskreplay.datasets.job import Job
from diskreplay.datasets.readers.lerobot_meta import LANGUAGE, Meta, Record
from diskreplay.datasets.readers.lerobot_steps import COUNTERS, Camera, Score, Steps
from diskreplay.datasets.roles import OWN_ROLE_KEYS, renamed_with_roles
from diskreplay.datasets.segments import Segment, episode, episodes
from diskreplay.datasets.tables.loading import ABSENT
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import ROLE_KEYS

_PREFIXES = {"observation/": "obs/", "next/observation/": "next_obs/", "next/": ""}
_ADDED = "repeats_subtask"
"""Marks the features that an export made of the field `subtask`."""


def read(root: Path, job: Job) -> Iterator[Segment]:
    """One segment for each episode."""
    meta = Meta(root, job)
    with malformed("meta/"):
        dataset = _Dataset(meta, job)
        for record in meta.episodes():
            with job.attempt(meta.name(record)):
                yield dataset.segment(record)
        if unread := meta.unread():
            job.note(f"skipped the files {listed(unread)}")


class _Dataset:
    def __init__(self, meta: Meta, job: Job) -> None:
        self._meta, self._job, self._steps = meta, job, Steps(meta, job)
        self._agree(job.attrs, "fps", meta.fps)
        job.metadata.update({key: value for key, value in meta.info.items() if key != "features"})
        self._texts = {}
        for word in "task", "subtask":
            is_used = word == "task" or (meta.root / "meta/subtasks.parquet").is_file()
            if is_used and not (job.skips(word) or job.skips(f"{word}_index")):
                self._texts[word] = meta.texts(word)
                numbered = {str(number): text for number, text in self._texts[word].items()}
                if job.metadata.setdefault(f"{word}s", numbered) != numbered:
                    job.metadata[f"{word}s"] = None  # Several datasets, with numbers of their own.
        names = meta.glob("scores/*.parquet")
        self._scores = [Score(meta, job, n) for n in names if not job.skips(n.rpartition(".")[0])]
        self._cameras = {}
        for key, feature in meta.features.items():
            if feature.get("dtype") == "video" and not self._skips(key):
                if (camera := Camera(key, meta, job)).has_files:
                    self._cameras[key] = camera
                else:
                    job.note(f"skipped the camera {key!r}, whose video files are absent")

    def segment(self, record: Record) -> Segment:
        meta, job, name = self._meta, self._job, self._meta.name(record)
        steps, length = self._steps.of(record)
        if not length:
            return episode(name, {}, job, {})
        for key in steps:
            meta.features.setdefault(key, {})
        labels = meta.labels(record)
        videos = {key: camera.of(record, steps, length) for key, camera in self._cameras.items()}
        texts = {word: self._named(word, steps) for word in self._texts if f"{word}_index" in steps}
        if "task" in texts:
            labels["task"], *others = dict.fromkeys(texts["task"].read(0, length))
            key = "listed_task" if "task" in steps else "task"  # A set's own column keeps its name.
            texts[key] = replace(texts.pop("task"), is_spare=not others)
            self._find_task_copies(steps)
            if others:
                job.note(f"where the task changes, the label is the first; {key!r} has each step's")
        elif record.get("tasks"):
            labels["task"] = record["tasks"][0]
        for key, feature in meta.features.items():
            if key not in (*steps, *COUNTERS) and feature.get("dtype") != "video":
                job.note(f"info.json lists {key!r}, which a data file lacks")
        if "raw_timestamp" in steps and meta.fields.get("raw_timestamp") == "timestamp":
            steps["timestamp"] = steps.pop("raw_timestamp")
        if "subtask" in texts:
            steps = {k: v for k, v in steps.items() if not meta.features.get(k, {}).get(_ADDED)}
        steps = {k: v for k, v in steps.items() if k not in COUNTERS and not self._skips(k)}
        steps = {k: self._as_declared(k, v) for k, v in steps.items() if self._has_files(k, v)}
        if (clock := steps.get("timestamp")) and not clock.problem:
            made = (np.arange(length) / meta.fps).astype(np.float32)
            if not np.array_equal(clock.load(), made):
                job.metadata["has_own_timestamps"] = True
        if "next.success" in steps and steps["next.success"].dtype == bool:
            labels.setdefault("success", bool(steps["next.success"].load().any()))
        steps |= {f"raw_{word}": steps.pop(word) for word in texts if word in steps} | texts
        usual = OWN_ROLE_KEYS if meta.fields else ROLE_KEYS
        usual = {**usual, "done": ("done",)} if "next.done" in steps else usual
        fields = renamed_with_roles(steps | videos, self._field_name, job, usual)
        for field, column in fields.items():
            self._describe(field, column)
        for score in self._scores:
            fields |= score.of(record, length)
        return episodes(name, fields, np.array([length - 1]), job, labels)

    def _find_task_copies(self, steps: Columns) -> None:
        """Note which of GR00T's annotations repeat `task_index` throughout, for an export."""
        for key, column in steps.items():
            if key.startswith("annotation.") and not column.problem and not self._skips(key):
                numbers = column.squeezed().load(), steps["task_index"].squeezed().load()
                copies = self._job.metadata.setdefault("repeats_task_index", {})
                copies[key] = copies.get(key, True) and np.array_equal(*numbers)

    def _skips(self, key: str) -> bool:
        return self._job.skips(key) or self._job.skips(self._field_name(key))

    def _field_name(self, key: str) -> str:
        """`observation.images.top` is `obs/images/top`. A feature cannot be a group too."""
        if key in self._meta.fields:
            return str(self._meta.fields[key])
        features = self._meta.features
        path = re.sub(r"\.", lambda dot: "." if key[: dot.start()] in features else "/", key)
        for old, new in _PREFIXES.items():
            if path.startswith(old):
                return new + path.removeprefix(old)
        # Some datasets, such as OpenPI's, have a plain `state` and `image`.
        is_obs = key == "state" or features.get(key, {}).get("dtype") in ("image", "video")
        is_taken = any(name in features for name in (*ROLE_KEYS["obs"], f"observation.{key}"))
        return f"obs/{path}" if is_obs and not is_taken else path

    def _named(self, word: str, steps: Columns) -> Column:
        """The task or the subtask of each step. A step without a subtask is numbered -1."""
        key = f"{word}_index"
        texts, numbers = self._texts[word], steps[key].squeezed().load().tolist()
        if unknown := {n for n in numbers if n not in texts and (word, n) != ("subtask", -1)}:
            raise DatasetError(
                f"the {word} numbered {min(unknown)} is not in the list of {word}s; "
                + skip_advice(word)
            )
        return Column.of(word, np.array([texts.get(number, "") for number in numbers], TEXT))

    def _has_files(self, key: str, column: Column) -> bool:
        """False for a camera whose frames are files of their own, none of which is there."""
        if column.problem != ABSENT:
            return True
        if self._steps.has_frames(key):
            raise IncompleteError(f"{key!r} {ABSENT}")
        self._job.note(f"skipped the camera {key!r}, which {ABSENT}")
        return False

    def _as_declared(self, key: str, column: Column) -> Column:
        """With the shape that an export noted, and with language as JSON."""
        feature, read = self._meta.features[key], column.read
        shape = feature.get("row_shape", [1] if feature.get("is_vector") else None)
        if shape and not column.problem and np.prod(shape) == np.prod(column.shape[1:]):
            return column.reshaped(tuple(shape))
        if key in LANGUAGE and column.dtype == TEXT:
            return replace(column, is_json=True, read=lambda a, b: _messages(read(a, b)))
        return column

    def _describe(self, field: str, column: Column) -> None:
        names = self._meta.names(column.name)
        if names and (column.shape[1:] or (1,)) == (len(names),):
            self._agree(self._job.attrs.setdefault("names", {}), field, names)
        if facts := self._meta.depth(column.name):
            unit = "mm" if column.name in self._cameras else facts.get("depth_unit")
            self._agree(self._job.metadata.setdefault("depth_units", {}), column.name, unit)
            self._job.note(
                f"{field!r} is depth, in {unit or 'a unit that info.json does not give'}"
            )

    def _agree(self, known: dict[str, Any], key: str, value: Any) -> None:
        """Record a value, which all the datasets of a folder must share."""
        if known.setdefault(key, value) != value:
            raise DatasetError(
                f"its {key!r} is {value}, but {known[key]} in the dataset before; "
                "import each by itself"
            )


def _messages(texts: Any) -> Any:
    """Lists of messages, with each tool call as the JSON that LeRobot may have saved as text."""
    parsed = {}
    with malformed("a language column"):
        for text in set(texts):
            messages = json.loads(text or "null") or []
            for message in messages:
                if calls := message.get("tool_calls"):
                    message["tool_calls"] = [
                        json.loads(c) if isinstance(c, str) else c for c in calls
                    ]
            parsed[text] = json.dumps(messages)
    return np.array([parsed[text] for text in texts], TEXT)
