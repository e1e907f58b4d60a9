"""Steady sampling from more frames than this machine has RAM, beside TorchRL's memory map.

It writes 1.3 times the RAM to the scratch folder, twice, one after the other.
"""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage

from tools.bench.measure import bytes_read, duration, private_bytes
from tools.bench.workloads import EPISODE, FRAME, frame_rows, store

RAM = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
ROWS = int(1.3 * RAM / FRAME / EPISODE) * EPISODE


def steady(name: str, sample: Callable[[], object]) -> float:
    """Writing has left the cache full. The first period lets it settle, and is not counted."""
    memory = []
    for _ in range(2):
        batches, started, before = 0, time.perf_counter(), bytes_read()
        while (spent := time.perf_counter() - started) < 10:
            sample()
            batches += 1
        memory.append(private_bytes() / 1e6)
    read = (bytes_read() - before) / batches / 1e6
    print(
        f"  {name:<28}{duration(spent / batches):>10}, {read:.2f}"
        f" MB read; private memory {memory[0]:.0f} MB, then {memory[1]:.0f} MB",
        flush=True,
    )
    return spent / batches


def main(folder: Path) -> None:
    rows = frame_rows()
    print(f"\n32 stacked transitions out of {ROWS * FRAME / 1e9:.0f} GB; RAM {RAM / 1e9:.0f} GB")
    with store(folder / "store", rows, ROWS) as buffer:
        ours = steady("diskreplay", lambda: buffer.transitions(stack=4).sample(32))
    shutil.rmtree(folder / "store")

    # Its best case: each frame once, and five in a row for each transition.
    storage = LazyMemmapStorage(ROWS, scratch_dir=folder / "torchrl")
    piece = TensorDict({"obs": torch.from_numpy(rows["obs"])}, [EPISODE])
    for start in range(0, ROWS, EPISODE):
        storage.set(slice(start, start + EPISODE), piece)
    os.sync()
    theirs = steady(
        "TorchRL LazyMemmapStorage",
        lambda: storage.get((torch.randint(ROWS - 5, (32, 1)) + torch.arange(5)).reshape(-1)),
    )
    print(f"  times TorchRL's speed: {theirs / ours:.2f}")
