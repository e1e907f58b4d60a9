import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from diskreplay import Field, ReplayBuffer, mix
from tests.loader.rows import rows


@pytest.fixture
def buffer(tmp_path):
    """A full ring of 100 rows."""
    with ReplayBuffer(tmp_path / "store", capacity=100, seed=0) as buffer:
        buffer.extend(rows(0, 100))
        yield buffer


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Views that between them have every kind of field and every attribute of a batch."""
    folder = tmp_path_factory.mktemp("varied")
    fields = {"tokens": Field(shape=(None,))}
    with ReplayBuffer(folder / "a", fields=fields) as one, ReplayBuffer(folder / "b") as graphs:
        for id in range(30):
            one.add(
                obs={"image": np.full((5, 3), id, np.uint8), "pair": (id, id / 4)},
                half=torch.full((3,), id, dtype=torch.bfloat16),
                nothing=np.empty(0),
                tokens=np.arange(id % 4 + 1),
                text=f"row {id}",
                info={"id": id},
                reward=float(id),
                terminated=id % 7 == 6,
            )
            nodes = torch.arange(2 + id % 3)
            edges = torch.stack([nodes[:-1], nodes[1:]])
            graphs.add(obs=Data(x=nodes[:, None] + id / 2, edge_index=edges), action=id)
        yield {
            "transitions": one.transitions(n_step=3, stack=2),
            "sequences": one.sequences(3, burn_in=1, partial=True),
            "episodes": one.episodes(),
            "mix": mix([one.steps(), one.steps()], [1, 3]),
            "prioritized": one.transitions().prioritized(),
            "graphs": graphs.steps(),
        }
