"""The TorchRL adapter, beside `TensorDictReplayBuffer` with its rows in RAM."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)

from diskreplay.torchrl import DiskReplayBuffer
from tools.bench.measure import race, show, speedup
from tools.bench.peers import PlainPriorities, PlainTensors

ROWS, EPISODE, BATCH = 1_000_000, 1000, 256


def collected() -> TensorDict:
    """What a collector gives for HalfCheetah."""
    torch.manual_seed(0)
    steps, obs = torch.arange(ROWS), torch.randn(ROWS + 1, 17)
    never, last = torch.zeros(ROWS, 1, dtype=torch.bool), (steps % EPISODE == EPISODE - 1)[:, None]
    after = {"observation": obs[1:], "reward": torch.randn(ROWS, 1)}
    return TensorDict(
        observation=obs[:-1],
        action=torch.randn(ROWS, 6),
        done=never,
        terminated=never,
        truncated=never,
        collector={"traj_ids": steps // EPISODE},
        next=after | {"done": last, "terminated": never, "truncated": last},
        batch_size=ROWS,
    )


def compare(
    title: str, data: TensorDict, stock: object, ours: DiskReplayBuffer, by_hand: Callable
) -> None:
    with ours:
        buffers = {"DiskReplayBuffer": ours, "TorchRL, in RAM": stock}
        for buffer in buffers.values():
            buffer.extend(data.copy())
        contenders = {name: buffer.sample for name, buffer in buffers.items()}
        contenders["plain tensors, as a dict"] = by_hand
        times = race(contenders, rounds=21)
    show(f"{title}, of {ROWS:,} rows", times)
    speedup(times, "TorchRL, in RAM", at_least=3)
    speedup(times, "plain tensors, as a dict")


def main(folder: Path) -> None:
    data = collected()
    plain = PlainTensors(data.flatten_keys().numpy())
    slices = {"sampler": SliceSampler(slice_len=32, cache_values=True)}
    starts = torch.arange(ROWS).view(-1, EPISODE)[:, :-31].flatten()
    by_hand = {
        "steps": partial(plain.sample, BATCH),
        "steps by priority": partial(PlainPriorities(plain, np.ones(ROWS)).sample, BATCH),
        "steps in slices of 32": partial(plain.runs, starts, BATCH // 32, torch.arange(32)),
    }
    for title, kind, options in (
        ("steps", TensorDictReplayBuffer, {}),
        ("steps by priority", TensorDictPrioritizedReplayBuffer, {"alpha": 0.6, "beta": 0.4}),
        ("steps in slices of 32", TensorDictReplayBuffer, slices),
    ):
        try:
            stock = kind(storage=LazyTensorStorage(ROWS), batch_size=BATCH, **options)
        except RuntimeError as error:  # Its sum tree is compiled for one version of torch.
            print(f"\nNot measured, {title}: TorchRL says {error}")
            continue
        ours = DiskReplayBuffer(folder / title, ROWS, batch_size=BATCH, **options)
        compare(f"{BATCH} {title}", data, stock, ours, by_hand[title])
