"""Stacked Atari frames: beside SB3 in RAM, and beside TorchRL's memory map beyond RAM.

The second part writes 1.3 times the RAM to the scratch folder, twice, one after the other.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage

from tools.bench import peers
from tools.bench.measure import compare, private_bytes, race
from tools.bench.workloads import EPISODE, FRAME, frame_rows, store, warm

RING = 100_000
RAM = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


def in_ram(folder: Path) -> None:
    stacks = np.random.default_rng(0).integers(0, 256, (RING // 4, 4, 84, 84), np.uint8)
    sb3 = peers.sb3(frame_rows(RING // 4) | {"obs": stacks, "next_obs": stacks})
    with store(folder / "ring", frame_rows(), RING) as buffer:
        warm(buffer)
        view = buffer.transitions(stack=4)
        times = race({"diskreplay": lambda: view.sample(32), "SB3": lambda: sb3.sample(32)})
    compare("32 transitions, stack 4, out of 100,000; SB3 holds 25,000", times, as_fast=1)


def beyond_ram(folder: Path) -> None:
    """Writing leaves the cache full. Each gets 10 s to let it settle, and is timed for 10 more."""
    rows, count = frame_rows(), int(1.3 * RAM / FRAME / EPISODE) * EPISODE
    with store(folder / "large", rows, count) as buffer:
        calls = {"diskreplay": lambda: buffer.transitions(stack=4).sample(32)}
        times = race(calls, seconds=10, rounds=1)
        memory = private_bytes()
    shutil.rmtree(folder / "large")

    # Its best case: each frame once, and five in a row for each transition.
    storage = LazyMemmapStorage(count, scratch_dir=folder / "torchrl")
    piece = TensorDict({"obs": torch.from_numpy(rows["obs"])}, [EPISODE])
    for start in range(0, count, EPISODE):
        storage.set(slice(start, start + EPISODE), piece)
    os.sync()

    def sample() -> object:
        return storage.get((torch.randint(count - 5, (32, 1)) + torch.arange(5)).reshape(-1))

    times |= race({"TorchRL's memory map": sample}, seconds=10, rounds=1)
    compare(f"The same out of {count * FRAME / 1e9:.0f} GB, with {RAM / 1e9:.0f} GB of RAM", times)
    print(f"  private memory, with the libraries: {memory / 1e6:.0f} MB")


def main(folder: Path) -> None:
    in_ram(folder)
    beyond_ram(folder)
