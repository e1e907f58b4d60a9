"""Real molecules, and real branch-and-bound samples."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

from diskreplay import ReplayBuffer, export_dataset, import_dataset
from tests.fields.graph_cases import assert_batch, assert_same
from tests.helpers import shared
from tools.examples import branching

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def through_parquet(folder, **rows):
    """A store of these rows, and then the store that its export imports as."""
    with ReplayBuffer(folder / "first") as buffer:
        buffer.extend(**rows)
    export_dataset(folder / "first", folder / "out.parquet", format="parquet")
    import_dataset(folder / "out.parquet", folder / "second").close()
    for name in "first", "second":
        with ReplayBuffer(folder / name, mode="r") as buffer:
            yield buffer


def mutag():
    def read(name):
        path = shared(f"tu/MUTAG/MUTAG_{name}.txt")
        return torch.from_numpy(np.loadtxt(path, np.int64, delimiter=","))

    owners, edges = read("graph_indicator") - 1, read("A").T - 1
    atoms, bonds = torch.eye(7)[read("node_labels")], read("edge_labels")
    for index, label in enumerate(read("graph_labels")):
        nodes, own = (owners == index).nonzero()[:, 0], owners[edges[0]] == index
        yield Data(atoms[nodes], edges[:, own] - nodes[0], bonds[own], label)


def test_mutag(tmp_path):
    graphs = list(mutag())
    for buffer in through_parquet(tmp_path, molecule=graphs):
        whole = buffer[:]["molecule"]
        assert (whole.num_graphs, whole.num_nodes, whole.num_edges) == (188, 3371, 7442)
        assert_same([row["molecule"] for row in buffer], graphs)
        for batch in buffer.loader(32, budget={"molecule": 400}):
            assert batch["molecule"].num_nodes <= 400
            assert_batch(batch["molecule"], [graphs[id] for id in batch.ids])
    frame = pd.read_parquet(tmp_path / "out.parquet")
    assert (frame["molecule.num_nodes"].sum(), frame["molecule.y"].eq(1).sum()) == (3371, 125)


@pytest.mark.parametrize("file", ["bell5.mps", "p0548.mps", "bppc8-02.mps", "2122.lp"])
def test_milp_samples(tmp_path, file):
    model, samples = branching.read_problem(shared(f"milp/{file}")), []
    branching.solve(model, lambda sample: samples.append(sample) or len(samples) < 10, 2, seed=0)
    assert len(samples) >= 10
    for buffer in through_parquet(tmp_path, state=samples):
        assert_batch(buffer[::-1]["state"], samples[::-1])
        assert_same(buffer[3]["state"], samples[3])


def test_the_example_learns_to_branch(tmp_path):
    options = ["--samples", "64", "--size", "150", "200", "--nodes", "5000"]
    losses = branching.main([str(tmp_path), *options])
    assert losses[-1] < 0.95 * losses[0]
