"""Small graphs: batches, budgets of nodes, slices and `add`, beside PyG's own."""

from collections import deque
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Batch, Data, OnDiskDataset
from torch_geometric.loader import DataLoader, DynamicBatchSampler

from diskreplay import ReplayBuffer
from tools.bench.measure import compare, race, speedup
from tools.bench.workloads import store

GRAPHS, FEWER = 20_000, 5000


def molecule(nodes: int) -> Data:
    edges = int(2.2 * nodes)
    return Data(
        x=torch.randn(nodes, 9),
        edge_index=torch.randint(nodes, (2, edges)),
        edge_attr=torch.randn(edges, 3),
        y=torch.randn(1),
    )


class Database(OnDiskDataset):
    """With a schema, which is several times faster than its default of a pickle per graph."""

    def __init__(self, root: Path):
        schema = {
            "x": {"dtype": torch.float32, "size": (-1, 9)},
            "edge_index": {"dtype": torch.int64, "size": (2, -1)},
            "edge_attr": {"dtype": torch.float32, "size": (-1, 3)},
            "y": {"dtype": torch.float32, "size": (1,)},
        }
        super().__init__(str(root), schema=schema, log=False)

    def serialize(self, data: Data) -> dict[str, torch.Tensor]:
        return data.to_dict()


def batches(buffer: ReplayBuffer, graphs: list[Data]) -> None:
    draw = partial(np.random.default_rng(0).integers, len(graphs), size=128)
    calls = {
        "sample": partial(buffer.sample, 128),
        "from_data_list": lambda: Batch.from_data_list([graphs[i] for i in draw().tolist()]),
    }
    compare("128 graphs", race(calls, seconds=0.05, rounds=31), as_fast=10)
    batch = buffer.sample(256)
    calls = {"slice": lambda: batch[:16], "reading those ids": partial(buffer.read, batch.ids[:16])}
    compare("`batch[:16]` of 256", race(calls), within=2)


def budgets(buffer: ReplayBuffer, graphs: list[Data]) -> None:
    sampler = DynamicBatchSampler(graphs, 2000, shuffle=True)
    loaders = {
        "loader(budget=)": buffer.loader(1000, budget={"graph": 2000}),
        "DynamicBatchSampler": DataLoader(graphs, batch_sampler=sampler),
    }
    times = race({name: partial(deque, own, 0) for name, own in loaders.items()}, rounds=5)
    compare("A pass over 5,000, to a budget of 2,000 nodes", times, as_fast=10)


def adding(folder: Path, graphs: list[Data]) -> None:
    one_by_one, in_bulk, later = Database(folder / "one"), Database(folder / "bulk"), cycle(graphs)
    with ReplayBuffer(folder / "added") as buffer:
        calls = {
            "add": lambda: buffer.add(graph=next(later)),
            "OnDiskDataset.extend": lambda: in_bulk.extend(graphs),
            "OnDiskDataset.append": lambda: one_by_one.append(next(later)),
        }
        times = race(calls, seconds=0.1, rounds=15)
    times["OnDiskDataset.extend"] /= len(graphs)
    compare("Storing one, where `extend` takes 5,000 at a time", times, as_fast=1)
    speedup(times, "OnDiskDataset.append", at_least=1)


def main(folder: Path) -> None:
    graphs = list(map(molecule, np.random.default_rng(0).integers(10, 61, GRAPHS).tolist()))
    for part, own in ((batches, graphs), (budgets, graphs[:FEWER])):
        with store(folder / part.__name__, {"graph": own}, len(own)) as buffer:
            part(buffer, own)
    adding(folder, graphs[:FEWER])
