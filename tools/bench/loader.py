"""The loader beside `sample` and torch's own; queues; and augmenting in workers."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from diskreplay import Batch, ReplayBuffer
from tools.bench.measure import compare, race, show
from tools.bench.peers import PlainTensors
from tools.bench.workloads import small_rows, store, warm

ROWS, BATCH = 1_000_000, 256


def endless(loader: Iterable) -> Callable[[], object]:
    return partial(next, chain.from_iterable(repeat(loader)))


def loaders(buffer: ReplayBuffer, plain: PlainTensors) -> None:
    view, sampler = buffer.transitions(), torch.randint(ROWS, (400, BATCH)).tolist()
    own = {
        "loader(steps=n)": view.loader(BATCH, steps=10**9),
        "loader(), every item once": view.loader(BATCH),
        "with the device thread, on meta": view.loader(BATCH, device="meta"),
        "with one worker": view.loader(BATCH, num_workers=1),
        "torch's DataLoader, over a view": DataLoader(buffer, batch_sampler=sampler),
        "the same over plain tensors": DataLoader(
            sampler, None, collate_fn=lambda positions: plain.read(torch.tensor(positions))
        ),
    }
    calls = {name: endless(loader) for name, loader in own.items()}
    show("256 small transitions", race({"sample": partial(view.sample, BATCH)} | calls))


def backlog(buffer: ReplayBuffer) -> None:
    """It is read from its start again and again. Making the loader counts too."""
    views = {"transitions": buffer.transitions(), "sequences of 16": buffer.sequences(16)}
    for name, view in views.items():
        queue = partial(view.loader, BATCH, follow=True, steps=1000)
        ids = [batch.ids.numpy() for batch in queue()]
        calls = {
            "follow": lambda queue=queue: deque(queue(), 0),
            "reading those ids": lambda view=view, ids=ids: deque(map(view.read, ids), 0),
        }
        times = {key: seconds / 1000 for key, seconds in race(calls).items()}
        compare(f"`follow` through a backlog, for each 256 {name}", times, within=1.5)


def keeping_up(folder: Path) -> None:
    """Each batch is read as soon as it is added, so the queue looks at the store each time."""
    with ReplayBuffer(folder / "a", ROWS) as one, ReplayBuffer(folder / "b", ROWS) as two:
        fresh, view = small_rows(BATCH), two.transitions()
        queue = iter(one.transitions().loader(BATCH, follow=True))
        calls = {
            "extend and follow": lambda: (one.extend(fresh), next(queue)),
            "extend and read": lambda: view.read(two.extend(fresh)),
        }
        compare("`extend` by 256, and `follow` them at once", race(calls))


def augment(images: torch.Tensor) -> torch.Tensor:
    """A random shift and brightness."""
    images = images.movedim(-1, -3) / 255 * (0.8 + 0.4 * torch.rand(()))
    return images.roll(torch.randint(8, (2,)).tolist(), (-2, -1))


def augment_batch(batch: Batch) -> Batch:
    return batch | {"obs": torch.stack([*map(augment, batch["obs"])])}


class Augmented(TensorDataset):
    def __getitem__(self, index: int) -> dict:
        return {"obs": augment(self.tensors[0][index]), "action": self.tensors[1][index]}


def augmenting(folder: Path) -> None:
    images, actions = torch.randint(256, (2048, 96, 96, 3), dtype=torch.uint8), torch.rand(2048, 7)
    with store(folder / "images", {"obs": images, "action": actions}, len(images)) as buffer:
        own = {
            "map(workers=True)": buffer.map(augment_batch, workers=True).loader(64, num_workers=2),
            "torch's DataLoader": DataLoader(Augmented(images, actions), 64, True, num_workers=2),
            "a plain map": buffer.map(augment_batch).loader(64, num_workers=2),
        }
        spent: dict[str, list[float]] = {name: [] for name in own}
        for name, loader in [*own.items()] * 5:
            next(batches := iter(loader))
            started = time.process_time()
            deque(islice(batches, 30), 0)
            spent[name].append((time.process_time() - started) / 30)
            deque(batches, 0)
    times = {name: statistics.median(each) for name, each in spent.items()}
    compare("The trainer's CPU for 64 augmented images, from 2 workers", times, within=1.5)


def main(folder: Path) -> None:
    with store(folder / "small", rows := small_rows(ROWS), ROWS) as buffer:
        warm(buffer)
        loaders(buffer, PlainTensors(rows))
    backlog(ReplayBuffer(folder / "small", mode="r"))
    keeping_up(folder)
    augmenting(folder)
