"""`stats` over 7 GB of frames against reading its files, and how long `info` takes."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from diskreplay import ReplayBuffer, inspection
from tools.bench.measure import evict, folder_bytes, show, timed, verdict

ROWS = 1_000_000
EPISODE = 1000


def fill(path: Path, rows: int) -> None:
    frames = np.random.default_rng(0).integers(0, 256, (EPISODE + 1, 84, 84), np.uint8)
    with ReplayBuffer(path, output="numpy") as buffer:
        for _ in range(rows // EPISODE):
            buffer.extend(
                obs=frames[:-1],
                action=np.arange(EPISODE) % 6,
                reward=np.ones(EPISODE, np.float32),
                next_obs=frames[1:],
                terminated=np.zeros(EPISODE, bool),
                truncated=np.arange(EPISODE) == EPISODE - 1,
            )


def read_files(path: Path) -> None:
    block = bytearray(1 << 20)
    for name in sorted(path.iterdir()):
        with name.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass


def main(folder: Path) -> None:
    path, small = folder / "frames", folder / "small"
    fill(small, EPISODE)
    inspection.stats(small)  # Loads the kernels.
    fill(path, ROWS)
    calls = {"read the files": read_files, "stats": inspection.stats, "check": inspection.check}
    for cold, where in ((True, "from the disk"), (False, "from the page cache, if they fit")):
        times = {}
        for name, call in calls.items():
            evict(*path.iterdir()) if cold else read_files(path)
            times[name] = timed(lambda call=call: call(path))
        show(f"{folder_bytes(path) / 1e9:.1f} GB of frames, {where}", times)
        verdict("stats / read", times["stats"] / times["read the files"], at_most=3)

    command = [sys.executable, "-m", "diskreplay", "info", str(path)]
    runs = [
        timed(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(5)
    ]
    show("The command, in a new process", {"info": float(np.median(runs))})
    verdict("seconds", float(np.median(runs)), at_most=0.5)
