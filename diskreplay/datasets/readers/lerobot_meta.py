"""What a LeRobot dataset's `meta/` folder says, in the same terms for v2 and v3."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from diskreplay.datasets.columns import MAX_COLUMNS, MAX_DEPTH, MAX_ROW_BYTES
from diskreplay.datasets.files.metadata import (
    fill_template,
    inside,
    malformed,
    parse_json,
    read_json,
)
from diskreplay.datasets.files.parquet import reading_parquet
from diskreplay.datasets.segments import Job
from diskreplay.errors import DatasetError

Record = dict[str, Any]

V3_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
V3_PATHS = {
    "data_path": f"data/{V3_FILE}.parquet",
    "video_path": f"videos/{{video_key}}/{V3_FILE}.mp4",
}
_V2_PATHS = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
_BOOKKEEPING = re.compile(
    "episode_index|tasks|length|dataset_(from|to)_index|(data|meta|stats|videos)/.*"
)


class Meta:
    """The description of a dataset."""

    def __init__(self, root: Path, job: Job) -> None:
        self.root, self._job = root, job
        self.info = read_json(inside(root, "meta/info.json"))
        version = str(self.info.get("codebase_version"))
        if not version.startswith(("v2.", "v3.")):
            raise DatasetError(f"this LeRobot dataset is {version!r}; convert it to v2 or v3")
        if storage := self.info.get("storage_format"):
            raise DatasetError(f"this LeRobot dataset is stored as {storage!r}, not as Parquet")
        self.is_v3 = version.startswith("v3.")
        with malformed("meta/info.json"):
            self.fps = self.info["fps"] + 0
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {self.fps}")
            self.features = {key: dict(value) for key, value in self.info["features"].items()}
            depth = max(key.count(".") + key.count("/") for key in self.features)
            if len(self.features) > MAX_COLUMNS or depth >= MAX_DEPTH:
                raise ValueError(f"there are over {MAX_COLUMNS} features, or {MAX_DEPTH} levels")
            self._splits = {
                name: range(*map(int, bounds.split(":")))
                for name, bounds in (self.info.get("splits") or {}).items()
                if bounds.replace(":", "", 1).isdecimal()
            }
        with malformed("the list of tasks"):
            # In v3 the text is a pandas index, which is saved under its name if it has one.
            self.tasks = {
                int(row["task_index"]): str(row["task" if "task" in row else "__index_level_0__"])
                for row in self._records("meta/tasks.parquet" if self.is_v3 else "meta/tasks.jsonl")
            }

    def episodes(self) -> Iterator[Record]:
        """Each episode's record."""
        files = sorted(self.root.glob("meta/episodes/*/*.parquet"))
        names = [str(file.relative_to(self.root)) for file in files]
        if self.is_v3 and not names:
            raise DatasetError("meta/episodes is empty; the recording was never finalized")
        count = 0
        for name in names if self.is_v3 else ["meta/episodes.jsonl"]:
            for record in self._records(name):
                count += 1
                yield record
        if (declared := self.info.get("total_episodes", count)) != count:
            self._job.note(f"info.json counts {declared} episodes, but {count} are listed")

    def labels(self, record: Record) -> Record:
        """An episode's split, and what else its record says of it."""
        splits = [name for name, span in self._splits.items() if record["episode_index"] in span]
        own = {key: v for key, v in record.items() if not _BOOKKEEPING.fullmatch(key)}
        return ({"split": ",".join(splits)} if splits else {}) | own

    def file(self, record: Record, camera: str | None = None) -> str:
        """The name of the file with an episode's steps, or with a camera's frames of it."""
        key, group = ("video_path", f"videos/{camera}") if camera else ("data_path", "data")
        chunk = record["episode_index"] // max(self.info.get("chunks_size", 1000), 1)
        values = {"episode_chunk": chunk, "chunk_index": chunk, **record, "video_key": camera}
        if self.is_v3:
            values |= {name: record[f"{group}/{name}"] for name in ("chunk_index", "file_index")}
        usual = fill_template((V3_PATHS if self.is_v3 else _V2_PATHS)[key], values)
        name = fill_template(self.info.get(key) or usual, values)
        is_absent = name != usual and not inside(self.root, name).is_file()
        if is_absent and inside(self.root, usual).is_file():
            self._job.note(f"where info.json's {key} leads to no file, the usual one is used")
            return usual
        return name

    def names(self, key: str) -> list[str] | None:
        """The names of a vector's dimensions, which some datasets sort into groups."""
        names = self.features.get(key, {}).get("names")
        if isinstance(names, dict) and all(isinstance(part, list) for part in names.values()):
            names = [name for part in names.values() for name in part]
        elif isinstance(names, dict) and list(names.values()) == list(range(len(names))):
            names = list(names)
        return names if isinstance(names, list) and all(isinstance(n, str) for n in names) else None

    def _records(self, name: str) -> Iterator[Record]:
        path = inside(self.root, name)
        if not path.is_file():
            raise DatasetError(f"{name} is missing")
        if not self.is_v3:
            with path.open("rb") as file:
                while line := file.readline(MAX_ROW_BYTES):
                    if line.strip():
                        yield parse_json(line, f"a line of {name}")
            return
        with reading_parquet(name), pq.ParquetFile(path) as file:
            keys = [key for key in file.schema_arrow.names if not key.startswith("stats/")]
            for batch in file.iter_batches(1024, columns=keys):
                yield from batch.to_pylist()
