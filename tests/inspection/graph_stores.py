"""Graphs of the three forms, with one fault each if asked."""

import torch
from torch_geometric.data import Data, HeteroData

from diskreplay import ReplayBuffer


class Bipartite(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key == "edge_index":
            return torch.tensor([[len(self.rows)], [len(self.columns)]])
        return len(self.columns) if key == "candidates" else 0


def ring(nodes):
    indices = torch.arange(nodes)
    return torch.stack([indices, indices.roll(1)])


def graph_row(size):
    hetero = HeteroData()
    hetero["user"].x, hetero["item"].x = torch.ones(size, 1), torch.ones(size + 1, 1)
    hetero["user", "buys", "item"].edge_index = ring(size)
    bipartite = Bipartite(
        rows=torch.ones(size, 2),
        columns=torch.ones(size + 5, 3),
        edge_index=ring(size) + torch.tensor([[0], [5]]),
        candidates=torch.tensor([size + 4]),
        num_nodes=2 * size + 5,
    )
    plain = Data(x=torch.full((size, 2), float(size)), edge_index=ring(size), name="ring", k=size)
    return {"plain": plain, "bipartite": bipartite, "hetero": hetero}


def with_graphs(path, faulty=False):
    rows = [graph_row(size) for size in range(2, 12)]
    if faulty:
        rows[1]["plain"].edge_index[0, 0] = 3
        rows[2]["plain"].x[1, 1] = torch.nan
        rows[3]["plain"].edge_index[1, 0] = -1
        rows[4]["bipartite"].edge_index[0, 0] = 6
        rows[5]["bipartite"].candidates[0] += 1
        rows[6]["hetero"]["user", "buys", "item"].edge_index[0, 0] = 8
    with ReplayBuffer(path) as buffer:
        buffer.extend(rows)
    return path
