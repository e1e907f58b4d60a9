"""Reads from a store that is not in the page cache, beside a plain memory map of its frames."""

import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

from diskreplay import ReplayBuffer
from tools.bench.measure import bytes_read, duration, evict, timed, verdict
from tools.bench.workloads import EPISODE, FRAME, frame_rows, small_rows, store

FRAMES, BATCHES = 600_000, 12
Sample = Callable[[], object]


def cold(name: str, files: list[Path], start: Callable[[], Sample]) -> tuple[float, float]:
    """The time and the bytes read for a batch, over the first few after emptying the cache."""
    runs = []
    for _ in range(6):
        evict(*files)
        sample, before = start(), bytes_read()
        taken = sum(timed(sample) for _ in range(BATCHES))
        runs.append((taken / BATCHES, (bytes_read() - before) / BATCHES))
        del sample  # Mapped pages cannot be evicted.
    taken, read = map(statistics.median, zip(*runs[1:], strict=True))
    print(f"  {name:<44}{duration(taken):>12}{read / 1e6:>9.2f} MB read", flush=True)
    return taken, read


def cold_store(path: Path, count: int, **options: int) -> tuple[float, float]:
    def start() -> Sample:
        view = ReplayBuffer(path, mode="r").transitions(**options)
        return lambda: view.sample(count)

    return cold("diskreplay", list(path.iterdir()), start)


def cold_map(path: Path, count: int, width: int, run: int) -> tuple[float, float]:
    def start() -> Sample:
        rows, random = np.memmap(path, np.uint8, "r").reshape(-1, width), np.random.default_rng()
        return lambda: rows[random.integers(0, len(rows) - run, (count, 1)) + np.arange(run)]

    return cold("plain memory map", [path], start)


def write_plain(path: Path, piece: np.ndarray, times: int) -> None:
    with open(path, "wb") as file:
        for _ in range(times):
            file.write(piece)


def molecules(count: int) -> dict[str, object]:
    sizes = np.random.default_rng(0).integers(10, 61, count).tolist()
    graphs = [Data(x=torch.rand(n, 9), edge_index=torch.randint(n, (2, 2 * n))) for n in sizes]
    return {"graph": graphs, "reward": np.ones(count), "done": np.ones(count, bool)}


def main(folder: Path) -> None:
    rows = frame_rows()
    store(folder / "frames", rows, FRAMES).close()
    write_plain(folder / "plain", rows["obs"], FRAMES // EPISODE)
    print("\n32 stacked transitions out of 4.2 GB, cold")
    ours, read = cold_store(folder / "frames", 32, stack=4)
    theirs, _ = cold_map(folder / "plain", 32, FRAME, 5)
    verdict("times a plain map's speed", theirs / ours, at_least=6)
    verdict("times the bytes needed", read / (32 * 5 * FRAME), at_most=1.5)

    store(folder / "small", small_rows(100_000), 10**7).close()
    write_plain(folder / "plain", np.ones((100_000, 166), np.uint8), 100)
    print("\n256 small transitions out of 10M, cold")
    cold_store(folder / "small", 256)
    cold_map(folder / "plain", 256, 166, 1)

    store(folder / "graphs", molecules(5000), 100_000).close()
    print("\n128 graphs of 10 to 60 nodes out of 100,000, cold")
    cold_store(folder / "graphs", 128)
