"""A batch from the loader, beside `sample` and torch's `DataLoader` over tensors in RAM."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from diskreplay import ReplayBuffer
from tools.bench.measure import race, show
from tools.bench.peers import PlainTensors

ROWS, FRAMES = 1_000_000, 20_000


def endless(loader: Iterable) -> Callable[[], object]:
    return partial(next, chain.from_iterable(repeat(loader)))


def shuffled(plain: PlainTensors, batch_size: int) -> Iterator[object]:
    while True:
        yield from map(plain.read, torch.randperm(plain.capacity).split(batch_size))


def compare(title: str, rows: dict, path: Path, batch_size: int, stack: int) -> None:
    with ReplayBuffer(path) as buffer:
        buffer.extend(rows)
        buffer.commit()
        view = buffer.transitions(stack=stack)
        tensors = TensorDataset(*(torch.as_tensor(values) for values in view[:FRAMES].values()))
        peer = f"DataLoader of {FRAMES} rows in RAM"
        contenders = {
            "sample": partial(view.sample, batch_size),
            "loader, sampled": endless(view.loader(batch_size, steps=10**9)),
            "loader, every item once": endless(view.loader(batch_size)),
            "loader, thread and staging (meta device)": endless(
                view.loader(batch_size, device="meta")
            ),
            "loader, 1 worker": endless(view.loader(batch_size, num_workers=1)),
            peer: endless(DataLoader(tensors, batch_size, shuffle=True)),
        }
        if stack == 1:
            plain = PlainTensors(rows)
            contenders["plain tensors, sampled"] = partial(plain.sample, batch_size)
            contenders["plain tensors, every item once"] = endless(shuffled(plain, batch_size))
        if torch.cuda.is_available():
            contenders["loader to CUDA"] = endless(view.loader(batch_size, device="cuda"))
            contenders["sample().to('cuda')"] = lambda: view.sample(batch_size).to("cuda")
        times = race(contenders)
        del contenders
    show(title, times)
    ours = times["loader, every item once"]
    print(f"  every item once / sample: {ours / times['sample']:.2f}")
    print(f"  DataLoader / every item once: {times[peer] / ours:.1f}")


def make_rows(obs: np.ndarray, action: np.ndarray) -> dict:
    return {
        "obs": obs[:-1],
        "action": action,
        "reward": np.ones(len(action), np.float32),
        "next_obs": obs[1:],
        "terminated": np.arange(len(action)) % 1000 == 999,
    }


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    rows = make_rows(
        random.random((ROWS + 1, 17), np.float32), random.random((ROWS, 6), np.float32)
    )
    compare("256 of 1M small transitions", rows, folder / "small", 256, 1)
    rows = make_rows(
        random.integers(0, 256, (FRAMES + 1, 84, 84), np.uint8), random.integers(0, 6, FRAMES)
    )
    compare("32 Atari transitions, stack 4", rows, folder / "atari", 32, 4)
