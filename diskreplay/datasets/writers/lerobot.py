"""LeRobot v3. The work is in modules that need the extra."""

from pathlib import Path

from diskreplay.datasets.writers.export import Export
from diskreplay.datasets.extras import needing


def write_lerobot(table: Export, path: Path) -> None:
    """Write a folder that `LeRobotDataset` loads."""
    with needing("lerobot"):
        from diskreplay.datasets.writers.lerobot_files import write
    write(table, path)
