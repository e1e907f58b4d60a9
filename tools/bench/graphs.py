"""Graph batches beside PyG's own, in RAM and on disk; and branch-and-bound samples."""

import itertools
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Batch, Data, OnDiskDataset

from diskreplay import ReplayBuffer
from tools.bench.measure import duration, folder_bytes, race, show, speedup, timed, verdict
from tools.examples.branching import collect, set_cover

SMALL, SAMPLES = 20_000, 300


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

    def deserialize(self, data: dict[str, torch.Tensor]) -> Data:
        return Data.from_dict(data)


def fill(buffer: ReplayBuffer, graphs: list[Data]) -> float:
    """Seconds for each `add`, once warm."""
    buffer.add(state=graphs[0])
    spent = timed(lambda: [buffer.add(state=graph) for graph in graphs[1:]])
    buffer.commit()
    return spent / (len(graphs) - 1)


def small(folder: Path) -> None:
    random = np.random.default_rng(0)
    graphs = [molecule(nodes) for nodes in random.integers(10, 61, SMALL).tolist()]
    dataset = Database(folder / "sqlite")
    dataset.extend(graphs)

    def draw() -> list[int]:
        return random.integers(SMALL, size=128).tolist()

    with ReplayBuffer(folder / "small", seed=0) as buffer:
        buffer.extend(state=graphs)
        times = race(
            {
                "diskreplay": lambda: buffer.sample(128),
                "from_data_list, in RAM": lambda: Batch.from_data_list([graphs[i] for i in draw()]),
                "OnDiskDataset": lambda: Batch.from_data_list(dataset.multi_get(draw())),
            },
            seconds=0.05,
            rounds=31,
        )
    dataset.close()
    show(f"128 of {SMALL} graphs of 10 to 60 nodes", times)
    ours, in_ram, on_disk = times.values()
    verdict("speed over from_data_list", in_ram / ours, at_least=10)
    verdict("speed over OnDiskDataset", on_disk / ours, at_least=25)
    storing(folder, graphs[:5000])


def storing(folder: Path, graphs: list[Data]) -> None:
    one_by_one, in_bulk = Database(folder / "appended"), Database(folder / "extended")
    cycle = itertools.cycle(graphs)
    with ReplayBuffer(folder / "added") as buffer:
        calls = {
            "diskreplay, add": lambda: buffer.add(state=next(cycle)),
            "OnDiskDataset, append": lambda: one_by_one.append(next(cycle)),
            "OnDiskDataset, extend": lambda: in_bulk.extend(graphs),
        }
        times = race(calls, seconds=0.1, rounds=15)
    one_by_one.close()
    in_bulk.close()
    times["OnDiskDataset, extend"] /= len(graphs)
    show(f"Storing one of them, where extend takes {len(graphs)} at a time", times)
    speedup(times, "OnDiskDataset, append", at_least=1)
    speedup(times, "OnDiskDataset, extend", at_least=1)


def _bytes(graph: Data) -> int:
    return sum(value.nbytes for _, value in graph if torch.is_tensor(value))


def large(folder: Path) -> None:
    with ReplayBuffer(folder / "searches", seed=0) as buffer:
        models = (set_cover(500, 1000, seed, density=0.065) for seed in itertools.count())
        collect(buffer, models, SAMPLES, 1)
        size = _bytes(buffer.sample(32)["state"])
        source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
        graphs = [buffer[position]["state"] for position in range(SAMPLES)]
        random = np.random.default_rng(0)
        times = race(
            {
                "diskreplay": lambda: buffer.sample(32),
                "memcpy of the batch": lambda: np.copyto(target, source),
                "from_data_list, in RAM": lambda: Batch.from_data_list(
                    [graphs[i] for i in random.integers(SAMPLES, size=32)]
                ),
            },
            seconds=0.05,
            rounds=31,
        )
    raw = sum(map(_bytes, graphs))
    show(f"32 of {SAMPLES} set-cover samples of {raw / SAMPLES / 1e3:.0f} KB", times)
    verdict("time over a memcpy", times["diskreplay"] / times["memcpy of the batch"], at_most=1.5)
    verdict("the store over the raw bytes", folder_bytes(folder / "searches") / raw, at_most=0.3)
    with ReplayBuffer(folder / "again") as buffer:
        print(f"  add: {duration(fill(buffer, graphs))}")


def main(folder: Path) -> None:
    small(folder)
    large(folder)
