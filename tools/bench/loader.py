"""A batch from the loader, beside `sample` and torch's `DataLoader` over tensors in RAM."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.loader import DynamicBatchSampler

from diskreplay import Batch, ReplayBuffer
from tools.bench.graphs import molecule
from tools.bench.measure import race, show, speedup, verdict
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


def following(path: Path) -> None:
    """A backlog, read from its start again and again. Making the loader counts too."""
    with ReplayBuffer(path, mode="r") as buffer:
        views = {"transitions": buffer.transitions(), "sequences of 16": buffer.sequences(16)}
        for name, view in views.items():
            ids = [batch.ids.numpy() for batch in view.loader(256, follow=True, steps=1000)]
            queue = partial(view.loader, 256, follow=True, steps=1000)
            times = race(
                {
                    "loader(follow=True)": lambda queue=queue: deque(queue(), 0),
                    "read": lambda view=view, ids=ids: deque(map(view.read, ids), 0),
                }
            )
            show(f"Following 1,000 batches of 256 {name}", times)
            verdict("follow / read", times["loader(follow=True)"] / times["read"], at_most=1.5)


def keeping_up(path: Path, rows: dict) -> None:
    """Each batch is read as soon as it is added, so the queue looks at the store each time."""
    with (
        ReplayBuffer(path / "a", capacity=ROWS) as one,
        ReplayBuffer(path / "b", capacity=ROWS) as two,
    ):
        fresh = {name: values[:256] for name, values in rows.items()}
        fresh["terminated"] = np.arange(256) == 255
        queue, view = iter(one.transitions().loader(256, follow=True)), two.transitions()
        times = race(
            {
                "extend, and follow": lambda: (one.extend(fresh), next(queue)),
                "extend, and read": lambda: view.read(two.extend(fresh)),
            }
        )
    show("Keeping up with 256 new transitions at a time", times)
    verdict("follow / read", times["extend, and follow"] / times["extend, and read"])


def augment(images: torch.Tensor) -> torch.Tensor:
    """A random shift and brightness."""
    images = images.movedim(-1, -3) / 255 * (0.8 + 0.4 * torch.rand(()))
    return images.roll(torch.randint(8, (2,)).tolist(), (-2, -1))


def augment_batch(batch: Batch) -> Batch:
    return batch | {"obs": torch.stack([*map(augment, batch["obs"])])}


class Augmented(TensorDataset):
    def __getitem__(self, index: int) -> dict:
        return {"obs": augment(self.tensors[0][index]), "action": self.tensors[1][index]}


def augmenting(path: Path) -> None:
    images, actions = torch.randint(256, (2048, 96, 96, 3), dtype=torch.uint8), torch.rand(2048, 7)
    with ReplayBuffer(path) as buffer:
        buffer.extend(obs=images, action=actions)
        buffer.commit()
        loaders = {
            "map(workers=True)": buffer.map(augment_batch, workers=True).loader(64, num_workers=2),
            "DataLoader": DataLoader(Augmented(images, actions), 64, True, num_workers=2),
            "map": buffer.map(augment_batch).loader(64, num_workers=2),
        }
        spent: dict[str, list[float]] = {name: [] for name in loaders}
        for name, loader in [*loaders.items()] * 5:
            batches = iter(loader)
            next(batches)
            started = time.process_time()
            deque(islice(batches, 30), 0)
            spent[name].append((time.process_time() - started) / 30)
            deque(batches, 0)
    times = {name: statistics.median(own) for name, own in spent.items()}
    show("The trainer's CPU for 64 augmented images of 96x96, from 2 workers", times)
    verdict("ours / DataLoader", times["map(workers=True)"] / times["DataLoader"], at_most=1.5)


def budgeting(path: Path) -> None:
    graphs = [molecule(nodes) for nodes in np.random.default_rng(0).integers(10, 61, 5000).tolist()]
    sampler = DynamicBatchSampler(graphs, 2000, shuffle=True)
    with ReplayBuffer(path) as buffer:
        buffer.extend(graph=graphs)
        loaders = {
            "loader(budget=)": buffer.loader(1000, budget={"graph": 2000}),
            "DynamicBatchSampler in RAM": GraphLoader(graphs, batch_sampler=sampler),
        }
        times = race({name: partial(deque, own, 0) for name, own in loaders.items()}, rounds=5)
    show("A pass over 5,000 small graphs, in batches of 2,000 nodes", times)
    speedup(times, "DynamicBatchSampler in RAM", at_least=10)


def make_rows(obs: np.ndarray, action: np.ndarray) -> dict:
    return {
        "obs": obs[:-1],
        "action": action,
        "reward": np.ones(len(action), np.float32),
        "next_obs": obs[1:],
        "terminated": np.arange(len(action)) % 1000 == 999,
    }


def main(folder: Path) -> None:
    torch.set_num_threads(1)  # As in workers. Threads that spin would count as the peers' work.
    random = np.random.default_rng(0)
    rows = make_rows(
        random.random((ROWS + 1, 17), np.float32), random.random((ROWS, 6), np.float32)
    )
    compare("256 of 1M small transitions", rows, folder / "small", 256, 1)
    following(folder / "small")
    keeping_up(folder, rows)
    rows = make_rows(
        random.integers(0, 256, (FRAMES + 1, 84, 84), np.uint8), random.integers(0, 6, FRAMES)
    )
    compare("32 Atari transitions, stack 4", rows, folder / "atari", 32, 4)
    augmenting(folder / "images")
    budgeting(folder / "graphs")
