"""RLDS, as TensorFlow Datasets saves it: shards of TFRecords, with an episode in each record."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diskreplay.datasets.columns import TEXT, Columns
from diskreplay.datasets.extras import needing
from diskreplay.datasets.files.metadata import fill_template, inside, malformed, read_json
from diskreplay.datasets.roles import ROLE_KEYS, with_roles
from diskreplay.datasets.segments import Job, Segment, demonstrations
from diskreplay.errors import DatasetError

_ROLE_KEYS = {**ROLE_KEYS, "terminated": ("is_terminal",)}
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_TASKS = [
    f"{group}{kind}instruction"
    for group in ("", "obs/")
    for kind in ("language_", "natural_language_", "")
]


def matches(path: Path) -> bool:
    """Whether this is the folder of one version of a TFDS dataset."""
    return (path / "features.json").is_file() and (path / "dataset_info.json").is_file()


def read(path: Path, job: Job) -> Iterator[Segment]:
    """One segment for each record, of every split."""
    with needing("rlds"):
        from diskreplay.datasets.files import tfrecord
    with malformed("features.json"):
        features = tfrecord.leaves(read_json(inside(path, "features.json")))
    if not any(key.startswith("steps/") for key in features):
        raise DatasetError("features.json has no 'steps', so this TFDS dataset is not RLDS")
    job.note(
        "each episode's last step is kept; RLDS lets its action and reward be padding, "
        "though robot datasets mostly fill them in"
    )
    for split, shard, expected in _shards(path, job):
        count = 0
        for count, example in enumerate(tfrecord.examples(inside(path, shard), shard), 1):
            with malformed("features.json"):
                columns = {
                    key: tfrecord.column(example.get(key), key.removeprefix("steps/"), spec)
                    for key, spec in features.items()
                }
            yield _episode(f"episode {count - 1} of {shard}", columns, split, job)
        if count != expected:
            raise DatasetError(
                f"{shard} holds {count} episodes, where dataset_info.json counts {expected}; "
                "fetch it again"
            )


def _shards(path: Path, job: Job) -> list[tuple[str, str, int]]:
    """The split, name and count of episodes of each shard that is there."""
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
            before = len(shards)
            for index, length in enumerate(lengths):
                values["SHARD_INDEX"] = f"{index:05}"
                values["SHARD_X_OF_Y"] = f"{index:05}-of-{len(lengths):05}"
                shard = fill_template(split.get("filepathTemplate", _TEMPLATE), values)
                if inside(path, shard).is_file():
                    shards.append((name, shard, int(length)))
            if absent := len(lengths) - len(shards) + before:
                job.note(f"{absent} of the {len(lengths)} shards of the split {name!r} are absent")
    if not shards:
        raise DatasetError("none of the shards that dataset_info.json lists is in the folder")
    return shards


def _episode(name: str, features: Columns, split: str, job: Job) -> Segment:
    steps: Columns = {}
    labels: dict[str, Any] = {}
    for key, column in features.items():
        if key in ("steps/is_first", "steps/is_last"):
            continue  # The record's bounds say the same.
        if key.startswith("steps/"):
            steps[column.name] = column
        elif column.problem or column.shape[0] != 1 or len(column.shape) > 2:
            job.note(f"skipped {key!r}, which is not one value for each episode")
        elif not job.skips(key):
            labels[key.removeprefix("episode_metadata/")] = column.load()[0]
    steps = with_roles(steps, job, _ROLE_KEYS)
    for column in filter(None, map(steps.get, _TASKS)):
        if column.dtype == TEXT and column.length:
            labels.setdefault("task", column.read(0, 1)[0])
    return demonstrations(name, steps, job, labels | {"split": split})
