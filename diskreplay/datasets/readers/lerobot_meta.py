"""What a LeRobot dataset's `meta/` folder says, in the same terms for v2 and v3."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from diskreplay.datasets import checks
from diskreplay.datasets.checks import IncompleteError, check_file, fill_template, inside, malformed
from diskreplay.datasets.columns import top
from diskreplay.datasets.job import OWN_KEY, Job
from diskreplay.datasets.readers import lerobot_lance as lance
from diskreplay.datasets.segments import SOURCE_EPISODE
from diskreplay.datasets.tables.loading import records
from diskreplay.errors import DatasetError

Record = dict[str, Any]

LANGUAGE = ("language_persistent", "language_events")
OWN_FILE = f"meta/{OWN_KEY}.json"
V3_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
V3_PATHS = {
    "data_path": f"data/{V3_FILE}.parquet",
    "video_path": f"videos/{{video_key}}/{V3_FILE}.mp4",
}
_V2_PATHS = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
_FRAMES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
_BOOKKEEPING = re.compile(
    "episode_index|tasks|length|dataset_(from|to)_index|__index_level_0__"
    "|(data|meta|videos)/(.*/)?((chunk|file)_index|(from|to)_timestamp)"
)


class Meta:
    """The description of a dataset."""

    def __init__(self, root: Path, job: Job) -> None:
        self.root, self._job = root, job
        self._named = {"meta/info.json", OWN_FILE}
        if not (root / "meta/info.json").is_file():
            raise DatasetError("meta/info.json is missing, and LeRobot datasets need it; fetch it")
        self.info = checks.read_json(inside(root, "meta/info.json"))
        with malformed(OWN_FILE):
            own = checks.read_json(inside(root, OWN_FILE))
            self.fields = dict(own.get("fields", {}))
            """The name of each key's field, if this dataset was exported from a store."""
            self._unset = {name: set(which) for name, which in dict(own.get("unset", {})).items()}
        if self.fields:
            self._named.add("meta/stats.json")  # It follows from the steps.
        version = str(self.info.get("codebase_version"))
        if not (match := re.match(r"v?([2-9])\b", version)):
            raise DatasetError(f"this LeRobot dataset is {version!r}; convert it to v2 or v3")
        if (storage := self.info.get("storage_format") or "lerobot") not in ("lerobot", "lance"):
            raise DatasetError(f"this LeRobot dataset is stored as {storage!r}, which is not read")
        self._packed = lance.TABLES if storage == "lance" else ()
        self.is_v3 = match[1] != "2"
        with malformed("meta/info.json"):
            self.fps = self.info["fps"] + 0
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {self.fps}")
            self.features = {key: dict(value) for key, value in self.info["features"].items()}
        for key in self.features:
            checks.check_limits(len(self.features), key.replace(".", "/"))
        for name in map(Path, self.glob("meta/*") + self.glob("scores/*")):
            wanted = name.with_suffix("")
            if name.suffix in checks.PARTIAL_SUFFIXES and not job.skips(
                str(wanted.with_suffix(""))
            ):
                with job.attempt(str(wanted)):
                    check_file(root / wanted, str(wanted))
        splits = self.info.get("splits")
        self._splits = {
            name: range(int(bounds[1] or 0), int(bounds[2]))
            for name, text in (splits.items() if isinstance(splits, dict) else ())
            if (bounds := re.fullmatch(r"(\d{0,18}):(\d{1,18})", str(text)))
        }

    def path(self, name: str) -> Path:
        """A file of the dataset, which then does not count as `unread`."""
        self._named.add(name)
        if top(name) in self._packed:
            return lance.unpacked(self.root, name, self.features, self._job.scratch)
        return inside(self.root, name)

    def glob(self, pattern: str) -> list[str]:
        """The names of files, but for hidden ones and those of Lance's tables, in order."""
        names = (
            p.relative_to(self.root).as_posix() for p in self.root.glob(pattern) if p.is_file()
        )
        return sorted(
            name for name in names if "/." not in f"/{name}" and top(name) not in self._packed
        )

    def unread(self) -> list[str]:
        """The files that nothing has asked for, and that no step names as its frame."""
        root, keys = self.root.resolve(), [f"{key}.path" for key in self.features]
        files = {root / name: name for name in self.glob("**/*") if name not in self._named}
        has_frames = any(file.suffix.lower() in _FRAMES for file in files)
        for name in self.data_files() if has_frames else ():
            with suppress(IncompleteError):
                for row in records(self.path(name), name, keys):
                    for cell in (cell for cell in row.values() if isinstance(cell, dict)):
                        files.pop(root / str(cell.get("path")), None)
        return list(files.values())

    def texts(self, word: str) -> dict[int, str]:
        """The tasks or the subtasks, by their numbers."""
        name, key = f"meta/{word}s.{'parquet' if self.is_v3 else 'jsonl'}", f"{word}_index"
        with malformed(name):
            rows = list(self._records(name))
            numbers = [int(row.pop(key, place)) for place, row in enumerate(rows)]
            # In v3 the text is a pandas index, which is saved last, and under any name.
            texts = [str(row[word] if word in row else [*row.values()][-1]) for row in rows]
        if self.is_v3 and numbers != sorted(numbers) == list(range(len(rows))):
            self._job.note(f"{name} is out of order; as in LeRobot, a row's place is its number")
            numbers.sort()
        return dict(zip(numbers, texts, strict=True))

    def episodes(self) -> Iterator[Record]:
        """Each episode's record."""
        names = self.glob("meta/episodes/*/*.parquet") if self.is_v3 else ["meta/episodes.jsonl"]
        if not names:
            raise DatasetError("meta/episodes is empty: it was not fetched, or never finalized")
        count = 0
        for name in names:
            for record in self._records(name):
                yield {"episode_index": count} | record
                count += 1
        if (declared := self.info.get("total_episodes", count)) != count:
            self._job.note(problem := f"info.json counts {declared} episodes; {count} are listed")
            if declared > count:
                self._job.lose("part of meta/episodes", problem)

    def name(self, record: Record) -> str:
        return f"episode {record['episode_index']}"

    def labels(self, record: Record) -> Record:
        """An episode's number and split, and what else its record says of it."""
        number = record["episode_index"]
        splits = [name for name, span in self._splits.items() if number in span]
        own = {key: v for key, v in record.items() if not _BOOKKEEPING.fullmatch(key)}
        own |= {name: None for name, which in self._unset.items() if number in which}
        return {SOURCE_EPISODE: number} | ({"split": ",".join(splits)} if splits else {}) | own

    def data_files(self) -> list[str]:
        """The names of the files with steps."""
        names = self.glob("data/*/*.parquet") if self.is_v3 and not self._packed else []
        return names or list(dict.fromkeys(map(self.file, self.episodes())))

    def file(self, record: Record, camera: str | None = None) -> str:
        """The name of the file with an episode's steps, or with a camera's frames of it."""
        key, group = ("video_path", f"videos/{camera}") if camera else ("data_path", "data")
        chunk = record["episode_index"] // max(self.info.get("chunks_size", 1000), 1)
        values = {"episode_chunk": chunk, "chunk_index": chunk, **record, "video_key": camera}
        if self.is_v3:
            values |= {n: record.get(f"{group}/{n}", 0) for n in ("chunk_index", "file_index")}
        if self._packed:
            return fill_template(lance.VIDEO, values) if camera else lance.STEPS
        usual = fill_template((V3_PATHS if self.is_v3 else _V2_PATHS)[key], values)
        name = fill_template(self.info.get(key) or usual, values)
        if name == usual or (named := inside(self.root, name)).is_file():
            return name
        path = inside(self.root, usual)
        if path.is_file() or (path.parent.is_dir() and not named.parent.is_dir()):
            self._job.note(f"where info.json's {key} leads to no file, the usual one is used")
            return usual
        return name

    def names(self, key: str) -> list[str] | None:
        """The names of a vector's dimensions, which some datasets sort into groups."""
        names = self.features.get(key, {}).get("names")
        if isinstance(names, dict) and list(names.values()) == list(range(len(names))):
            names = list(names)
        groups = list(names.values()) if isinstance(names, dict) else names
        if not isinstance(groups, list):
            return None
        names = [n for group in groups for n in (group if isinstance(group, list) else [group])]
        return names if all(isinstance(name, str) for name in names) else None

    def depth(self, key: str) -> Record | None:
        """A camera's details in info.json, if it gives depth."""
        parts = map(self.features.get(key, {}).get, ("video_info", "info"))
        facts = {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}
        return facts if facts.get("is_depth_map") or facts.get("video.is_depth_map") else None

    def _records(self, name: str) -> Iterator[Record]:
        check_file(path := self.path(name), name)
        if self.is_v3:
            yield from records(path, name)
            return
        with path.open("rb") as file:
            while line := file.readline(checks.MAX_ROW_BYTES):
                if line.strip():
                    yield checks.parse_json(line, f"a line of {name}")
