"""LeRobot v2 and v3: steps in Parquet files, cameras in videos or beside the steps, and `meta/`."""

from collections.abc import Iterator
from pathlib import Path

from diskreplay.datasets.checks import needing
from diskreplay.datasets.segments import Job, Segment


def matches(path: Path) -> bool:
    """Whether this is a folder with `meta/info.json` or, if that is lost, the list of tasks."""
    names = ("info.json", "tasks.jsonl", "tasks.parquet")
    return any((path / "meta" / name).is_file() for name in names)


def read(path: Path, job: Job) -> Iterator[Segment]:
    """One segment for each episode."""
    with needing("lerobot"):
        from diskreplay.datasets.readers.lerobot_episodes import segments
    return segments(path, job)
