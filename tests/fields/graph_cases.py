"""Graphs to store, and a comparison with what PyG makes of the originals."""

import numpy as np
import torch
from torch_geometric.data import Batch, Data, HeteroData


class Bipartite(Data):
    def __init__(self, constraints, variables, edge_index, edge_attr, candidates, count, choice):
        super().__init__(edge_index=edge_index, edge_attr=edge_attr)
        self.constraints, self.variables = constraints, variables
        self.candidates, self.nb_candidates, self.choice = candidates, count, choice

    def __inc__(self, key, value, *args, **kwargs):
        if key == "edge_index":
            return torch.tensor([[len(self.constraints)], [len(self.variables)]])
        if key == "candidates":
            return len(self.variables)
        return super().__inc__(key, value, *args, **kwargs)


def _indices(random, bound, count):
    return torch.from_numpy(random.integers(max(bound, 1), size=count if bound else 0))


def _floats(random, *shape):
    return torch.from_numpy(random.standard_normal(shape, np.float32))


def _edges(random, sources, targets):
    count = int(random.integers(7)) if sources and targets else 0
    return torch.stack([_indices(random, sources, count), _indices(random, targets, count)])


def plain(seed, nodes=None):
    """Seed 0 gives a graph with no nodes."""
    random = np.random.default_rng(seed)
    nodes = seed % 7 if nodes is None else nodes
    edges = _edges(random, nodes, nodes)
    return Data(
        x=_floats(random, nodes, 3),
        edge_index=edges,
        edge_attr=_floats(random, edges.shape[1], 2),
        y=torch.tensor([seed]),
        name=f"graph {seed}",
    )


def bipartite(seed, left=None, right=None):
    random = np.random.default_rng(seed)
    left, right = left or seed % 4 + 1, right or seed % 5 + 2
    edges, candidates = _edges(random, left, right), _indices(random, right, seed % 3 + 1)
    features = _floats(random, left, 5), _floats(random, right, 19)
    weights = _floats(random, edges.shape[1], 1)
    graph = Bipartite(*features, edges, weights, candidates, len(candidates), torch.tensor(seed))
    graph.num_nodes = left + right
    return graph


def hetero(seed):
    random = np.random.default_rng(seed)
    users, items = seed % 4, seed % 3 + 1
    graph = HeteroData()
    graph["user"].x = _floats(random, users, 2)
    graph["item"].num_nodes = items
    graph["item"].price = _floats(random, items)
    graph["user", "buys", "item"].edge_index = _edges(random, users, items)
    graph["item", "like", "item"].edge_index = _edges(random, items, items).int()
    graph.y, graph.title = seed / 3, f"shop {seed}"
    return graph


class Odd(Data):
    """Has every kind of answer to `__cat_dim__` and `__inc__`."""

    def __cat_dim__(self, key, value, *args, **kwargs):
        own = {"image": None, "pick": None, "alone": None, "wide": -1, "cube": 1, "pairs": 0}
        return own[key] if key in own else super().__cat_dim__(key, value, *args, **kwargs)

    def __inc__(self, key, value, *args, **kwargs):
        nodes = len(self.x)
        own = {
            "pick": nodes,
            "pairs": torch.tensor([nodes, 2 * nodes]),
            "cube": [[[1]], [[nodes]]],
            "clock": nodes / 4,
            "root": nodes,
            "small": torch.tensor(nodes),
            "levels": len(value) if key == "levels" else 0,
        }
        return own[key] if key in own else super().__inc__(key, value, *args, **kwargs)


def odd(seed):
    random, graph = np.random.default_rng(seed), plain(seed)
    nodes = len(graph.x)
    return Odd(
        **graph.to_dict(),
        image=_floats(random, 2, 4),
        pick=_indices(random, 9, 2),
        alone=torch.tensor(seed / 2),
        wide=_floats(random, 3, nodes),
        cube=_indices(random, 9, 6 * nodes).reshape(2, nodes, 3),
        pairs=_indices(random, 9, 2 * nodes).reshape(nodes, 2),
        clock=_floats(random, nodes),
        root=seed,
        small=_indices(random, nodes, nodes).int(),
        levels=[_indices(random, 9, nodes), _indices(random, 9, seed % 3)],
    )


def motley(seed):
    """Has every kind of value."""
    random, graph = np.random.default_rng(seed), plain(seed)
    nodes = len(graph.x)
    graph.update(
        {
            "flag": seed % 2 == 0,
            "count": seed << 40,
            "mixed": [seed, seed + 0.1, True][seed % 3],
            "double": np.float64(seed / 7),
            "target_index": seed,
            "mask": _floats(random, nodes) > 0,
            "brain": _floats(random, nodes, 2).bfloat16(),
            "phase": torch.complex(_floats(random, nodes), _floats(random, nodes)).conj(),
            "strided": _floats(random, 4, nodes).T[:, ::2],
            "hollow": torch.zeros(nodes, 0),
            "face": _indices(random, nodes, 3 * nodes).reshape(3, nodes),
            "matrix": random.random((nodes, seed % 3)).T,
            "point": np.array(seed, np.int16),
            "scalar": np.float32(seed / 3),
            "text": 'é\0"' * seed,
            "symbols": np.array(["C", "Cl"][: seed % 3], str),
            "words": ["a", "b"][: seed % 3],
            "history": [[seed, None], (1.5, b"\xff", {2: np.arange(seed)})],
            "parts": {"x": _floats(random, nodes), "sub_index": graph.edge_index, 7: {"n": seed}},
            "nothing": {},
            "layers": [_floats(random, nodes, 2), _floats(random, 1)],
        }
    )
    return graph


MAKERS = [plain, bipartite, hetero, odd, motley]


def assert_same(got, wanted, where="graph"):
    """Equal in structure, types, dtypes and values."""
    if isinstance(wanted, Data | HeteroData):
        assert isinstance(got, HeteroData if isinstance(wanted, HeteroData) else Data)
        assert isinstance(got, Batch) == isinstance(wanted, Batch)
        if isinstance(wanted, Batch):
            assert got.num_graphs == wanted.num_graphs
        got, wanted = ({s._key: s.to_dict() for s in graph.stores} for graph in (got, wanted))
    assert type(got) is type(wanted), where
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys(), where
        for key in wanted:
            assert_same(got[key], wanted[key], f"{where}.{key}")
    elif isinstance(wanted, list | tuple):
        assert len(got) == len(wanted), where
        for index, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(wanted, torch.Tensor | np.ndarray):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), where
        assert (got == wanted).all(), where
    else:
        assert got == wanted, where


def assert_batch(got, originals, **options):
    assert_same(got, Batch.from_data_list(list(originals), **options))
