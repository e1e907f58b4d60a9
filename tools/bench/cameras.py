"""Camera frames in each codec, beside LeRobot's AV1: speed, size and loss."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from diskreplay import Field, ReplayBuffer
from tools.bench import footage
from tools.bench.footage import Read
from tools.bench.measure import duration, folder_bytes, race

BATCH, APART = 32, 8
SIZES = {(256, 256): 1600, (480, 640): 400}


def ours(path: Path, compress: bool | str, frames: np.ndarray, actions: np.ndarray) -> Read:
    with ReplayBuffer(path, fields={"obs": Field(compress=compress)}) as buffer:
        for frame, action in zip(frames, actions, strict=True):
            buffer.add(obs=frame, action=action)
    buffer = ReplayBuffer(path, mode="r", output="numpy")
    view = buffer.windows({"obs": [-1, 0], "action": range(16)})
    return lambda rows: view.read(rows)["obs"]


def psnr(read: Read, frames: np.ndarray) -> float:
    """Over pairs from all parts of the film."""
    rows = np.random.default_rng(0).integers(1, len(frames), 64)
    pairs = zip(read(rows), frames[rows[:, None] + [-1, 0]], strict=True)
    error = np.mean([np.square(got.astype(np.float32) - given).mean() for got, given in pairs])
    return float(10 * np.log10(255**2 / error)) if error else np.inf


def drawing(read: Read, count: int) -> Callable[[], object]:
    """As in a large store, no two windows share a group of frames, which would save work."""
    random = np.random.default_rng(0)
    return lambda: read(
        APART * random.choice(count // APART, BATCH, replace=False) + random.integers(1, 5, BATCH)
    )


def main(folder: Path) -> None:
    for (height, width), count in SIZES.items():
        frames = footage.load(count, height, width)
        actions = np.random.default_rng(0).random((count, 14), np.float32)
        footage.write_av1(av1 := folder / f"{height}.mp4", frames)
        reads, sizes = {"AV1": footage.pyav(av1)}, {"AV1": av1.stat().st_size + actions.nbytes}
        for compress in ("video", "jpeg", True):
            name, path = str(compress), folder / f"{height}-{compress}"
            reads[name], sizes[name] = ours(path, compress, frames, actions), folder_bytes(path)
        times = race({name: drawing(read, count) for name, read in reads.items()}, rounds=5)
        print(f"\n{BATCH} windows of two frames and 16 actions, at {height} x {width}")
        for name, read in reads.items():
            size = f"{sizes[name] / count / 1000:.1f} kB a frame"
            print(f"  {name:<30}{duration(times[name]):>10}{size:>20}{psnr(read, frames):8.1f} dB")
