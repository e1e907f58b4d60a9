"""A mix of unlike camera stores, beside torch's `ConcatDataset` over the same views."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils.data import ConcatDataset, DataLoader, WeightedRandomSampler

from diskreplay import Batch, Field, ReplayBuffer, View, mix
from tools.bench import footage
from tools.bench.measure import race, show, speedup

STORES, ROWS, EPISODE, BATCH, SIDE = 8, 1000, 100, 64, 64


def common(camera: str, scale: int) -> Callable[[Batch], dict]:
    def made_alike(batch: Batch) -> dict:
        action = pad(batch["action"], (0, 32 - batch["action"].shape[-1]))
        return {
            "image": batch[camera][:, ::scale, ::scale],
            "action": action,
            "task": batch["task"],
        }

    return made_alike


def robot(path: Path, number: int, compress: bool | str) -> View:
    """Each has its own camera's name, size of frame, number of joints and offsets."""
    camera, scale = f"camera{number}", 1 + number % 2
    frames = footage.load(EPISODE, scale * SIDE, scale * SIDE)
    store = ReplayBuffer(path, fields={camera: Field(compress=compress)})
    for episode in range(ROWS // EPISODE):
        action = np.random.default_rng(episode).random((EPISODE, 6 + number), np.float32)
        store.extend({camera: frames, "action": action, "done": np.arange(EPISODE) == EPISODE - 1})
        store.label([episode * EPISODE], task=f"task {episode}")
    offsets = {"action": range(0, 16 * scale, scale)}
    return store.windows(offsets, keys=[camera, "action", "task"]).map(common(camera, scale))


def main(folder: Path) -> None:
    weights = np.arange(1.0, STORES + 1)
    for name, compress in (("raw", False), ("JPEG", "jpeg")):
        views = [robot(folder / f"{name}{n}", n, compress) for n in range(STORES)]
        sampler = WeightedRandomSampler(torch.tensor(weights).repeat_interleave(ROWS), 8 * BATCH)
        loaders = {
            "mix": mix(views, weights).loader(BATCH, steps=8),
            "ConcatDataset": DataLoader(ConcatDataset(views), BATCH, sampler=sampler),
        }
        times = race({key: lambda own=own: list(own) for key, own in loaders.items()})
        times = {key: seconds / 8 for key, seconds in times.items()}
        show(f"A batch of {BATCH} from {STORES} unlike stores of {name} frames", times)
        speedup(times, "ConcatDataset", at_least=1)
