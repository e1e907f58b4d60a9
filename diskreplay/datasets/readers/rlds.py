"""RLDS, as TensorFlow Datasets saves it: shards of TFRecords, with an episode in each record."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.datasets import checks
from diskreplay.datasets.checks import IncompleteError, inside, malformed, read_json
from diskreplay.datasets.columns import TEXT, Column, Columns, first_under, top
from diskreplay.datasets.files import tfrecord
from diskreplay.datasets.job import Job
from diskreplay.datasets.roles import TASKS, with_outcomes
from diskreplay.datasets.rules.padding import is_used, leaves_out
from diskreplay.datasets.segments import SOURCE_EPISODE, Segment, count_steps, episode, paired
from diskreplay.errors import DatasetError
from diskreplay.fields.roles import ROLE_KEYS

_ROLE_KEYS = {**ROLE_KEYS, "terminated": ("is_terminal",)}
_OUTCOMES = ("action", "reward", "discount", "is_terminal")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def read(path: Path, job: Job) -> Iterator[Segment]:
    """One segment for each record, of every split."""
    with malformed("features.json"):
        features = tfrecord.leaves(read_json(inside(path, "features.json")))
    if not any(key.startswith("steps/") for key in features):
        raise DatasetError("features.json has no 'steps', so this TFDS dataset is not RLDS")

    def records() -> Iterator[tuple[str, Columns, dict[str, Any]]]:
        """The name, the steps and the labels of each."""
        for split, shard, expected in shards:
            with job.attempt(shard), malformed("features.json"):
                checks.check_file(file := inside(path, shard), shard)
                count = 0
                for count, example in enumerate(tfrecord.examples(file, shard), 1):
                    columns = {
                        key: tfrecord.column(example.get(key), name, spec)
                        for key, spec in features.items()
                        if not job.skips(name := key.removeprefix("steps/"))
                        or top(name) in _OUTCOMES
                    }
                    yield f"episode {count - 1} of {shard}", *_as_written(columns, split, job)
                if count != expected:
                    raise IncompleteError(f"{shard} holds {count} episodes, and not {expected}")

    shards = _shards(path, job)
    known = ["features.json", "dataset_info.json", *(shard for _, shard, _ in shards)]
    job.note_unread((file.name for file in path.glob("[!.]*")), known)
    is_padded = job.once(path, _ends_in_padding, (columns for _, columns, _ in records()))
    is_padded = is_padded and leaves_out("the last rows of episodes, padding but for 'obs'", job)
    for name, columns, labels in records():
        columns = _without_padding(columns) if is_padded else columns
        if (flag := columns.get("terminated")) and job.skips(flag.name):
            del columns["terminated"]
        segment = episode(name, columns, job, labels)
        segment.marks["over"] = segment.lasts
        yield segment


def _ends_in_padding(episodes: Iterator[Columns]) -> bool:
    """RLDS lets a last step hold only an observation. Most robot datasets fill in the rest.

    D4RL's pad only the episodes that terminate, so the first of those decides.
    """
    verdicts = set()
    for columns in episodes:
        last = count_steps(columns) - 1
        if last < 1 or not first_under(columns, "action"):
            continue
        outcomes = [c for name, c in columns.items() if top(name) in ("action", "reward")]
        is_blank = all(_is_zero(column, last) for column in outcomes)
        if is_blank and _is_zero(columns.get("discount"), last - 1):
            return True
        is_terminal = "terminated" in columns and not _is_zero(columns["terminated"], last)
        if not is_blank and (is_terminal or "discount" not in columns):
            return False
        verdicts.add(is_blank)
    return verdicts == {True}


def _is_zero(column: Column | None, row: int) -> bool:
    return bool(column and row < column.length and not is_used(column.read(row, row + 1)))


def _without_padding(columns: Columns) -> Columns:
    """One step fewer, with the last observation as the `next_obs` of the step before it."""
    final = np.array([(rows := count_steps(columns)) - 1])
    if rows > 1 and _is_zero(columns.get("discount"), rows - 2):
        columns["terminated"] = Column.flag("terminated", final, rows)
    return paired(columns, final, rows, {*map(top, columns)} - {"obs"}, ["terminated"])


def _shards(path: Path, job: Job) -> list[tuple[str, str, int]]:
    """The split, name and count of episodes of each shard."""
    info = read_json(inside(path, "dataset_info.json"))
    job.metadata.update({key: info[key] for key in ("name", "version", "citation") if key in info})
    if (storage := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise DatasetError(f"the shards are {storage!r}; only TFRecord files are read")
    shards: list[tuple[str, str, int]] = []
    with malformed("dataset_info.json"):
        for split in info["splits"]:
            name, lengths = str(split["name"]), split.get("shardLengths", [])
            values = {"DATASET": info["name"], "SPLIT": name, "FILEFORMAT": storage}
            values["NUM_SHARDS"] = f"{len(lengths):05}"
            for index, length in enumerate(lengths):
                values["SHARD_INDEX"] = f"{index:05}"
                values["SHARD_X_OF_Y"] = f"{index:05}-of-{len(lengths):05}"
                shard = checks.fill_template(split.get("filepathTemplate", _TEMPLATE), values)
                shards.append((name, shard, int(length)))
    return shards


def _as_written(features: Columns, split: str, job: Job) -> tuple[Columns, dict[str, Any]]:
    steps: Columns = {}
    labels: dict[str, Any] = {}
    for key, column in features.items():
        if key in ("steps/is_first", "steps/is_last"):
            continue  # The record's bounds say the same.
        if key.startswith("steps/"):
            steps[column.name] = column
        elif column.problem or column.shape[0] != 1 or len(column.shape) > 2:
            job.note(f"skipped {key!r}, which is not one value for each episode")
        else:
            labels[key.removeprefix("episode_metadata/")] = column.load()[0]
    steps = with_outcomes(steps, _OUTCOMES, job, _ROLE_KEYS)
    for column in filter(None, map(steps.get, TASKS)):
        if column.dtype == TEXT and column.length:
            labels.setdefault("task", column.read(0, 1)[0])
    for number in map(labels.get, ("episode_id", "episode_index")):
        if isinstance(number, np.integer):
            labels.setdefault(SOURCE_EPISODE, number)
    return steps, labels | {"split": split}
