"""Graphs in every view, loader and edit of a store."""

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

from diskreplay import Field, ReplayBuffer, SchemaError, mix
from diskreplay.fields.graphs.codec import Graph
from tests.fields.graph_cases import MAKERS, assert_batch, assert_same, bipartite, hetero, plain
from tests.helpers import folder_bytes, run_python

EPISODES = [[0, 1, 2, 3], [4, 5], [6, 7, 8]]
ENDS = {3: 20, 5: 21, 8: 22}
"""The seed of each episode's final observation."""


def record(buffer, make, with_next=True):
    for id in range(9):
        later = {"next_obs": make(ENDS.get(id, id + 1))} if with_next else {}
        buffer.add(obs=make(id), reward=1.0, terminated=id in ENDS, **later)
    return buffer


@pytest.fixture(params=[bipartite, hetero])
def make(request):
    return request.param


@pytest.fixture
def buffer(tmp_path, make):
    with ReplayBuffer(tmp_path / "store", seed=0) as buffer:
        yield record(buffer, make)


def test_transitions(buffer, make):
    batch = buffer.transitions(n_step=2)[:]
    assert_batch(batch["obs"], map(make, range(9)))
    assert_batch(batch["next_obs"], map(make, [2, 3, 20, 20, 21, 21, 8, 22, 22]))


def test_transitions_without_a_stored_next_obs(tmp_path, make):
    with ReplayBuffer(tmp_path) as buffer:
        batch = record(buffer, make, with_next=False).transitions()[:]
    assert_batch(batch["next_obs"], map(make, [1, 2, 3, 3, 5, 5, 7, 8, 8]))


def test_stacks(buffer, make):
    repeated = buffer.transitions(stack=3).read([4, 3])
    assert_batch(repeated["obs"], map(make, [4, 4, 4, 1, 2, 3]))
    assert_batch(repeated["next_obs"], map(make, [4, 4, 5, 2, 3, 20]))
    short = buffer.transitions(stack=3, pad="zeros").read([4, 3])
    assert_batch(short["obs"], map(make, [4, 1, 2, 3]))
    assert_batch(short["next_obs"], map(make, [4, 5, 2, 3, 20]))
    lengths = {name: value.tolist() for name, value in short.lengths.items()}
    assert lengths == {"obs": [1, 3], "next_obs": [2, 3]}


def test_sequences(buffer, make):
    view = buffer.sequences(2, burn_in=1, partial=True)
    batch = view.read([0, 2, 5])
    assert_batch(batch["obs"], map(make, [0, 1, 1, 2, 3, 4, 5]))
    assert batch.lengths["obs"].tolist() == batch.mask.sum(1).tolist() == [2, 3, 2]
    assert_batch(view[5]["obs"], map(make, [4, 5]))


def test_episodes(buffer, make):
    batch = buffer.episodes(bootstrap=True)[[2, 1]]
    assert_batch(batch["obs"], map(make, [6, 7, 8, 22, 4, 5, 21]))
    assert_batch(batch["next_obs"], map(make, [7, 8, 22, 5, 21]))
    for item, steps in zip(buffer.episodes(), EPISODES, strict=True):
        assert_batch(item["obs"], map(make, steps))


def test_prioritized(buffer, make):
    view = buffer.transitions().prioritized()
    view.update(range(9), [0, 0, 1, 0, 0, 0, 0, 5, 0])
    batch = view.sample(40)
    assert set(batch.ids.tolist()) == {2, 7}
    assert_batch(batch["next_obs"], [make(id + 1) for id in batch.ids.tolist()])


def test_mix_of_a_plain_and_a_compressed_store(buffer, make, tmp_path):
    with ReplayBuffer(tmp_path / "other", fields={"obs": Field(compress=True)}) as other:
        other.add(obs=make(30), next_obs=make(31), reward=0.0, terminated=False)
        batch = mix([buffer.transitions(), other.transitions()])[[9, 1]]
    assert_batch(batch["next_obs"], map(make, [31, 2]))
    with ReplayBuffer(tmp_path / "unlike") as unlike, pytest.raises(SchemaError, match="obs"):
        mix([buffer, record(unlike, plain)])


def test_pop_and_checkpoints(buffer, make):
    name = buffer.checkpoint()
    popped = [buffer.pop()["obs"] for _ in range(3)]
    assert_batch(Batch.from_data_list(popped), map(make, [8, 7, 6]))
    buffer.add(obs=make(40), next_obs=make(41), reward=0.0, terminated=False)
    assert_batch(buffer[-2:]["obs"], map(make, [5, 40]))
    buffer.restore(name)
    assert_batch(buffer[:]["obs"], map(make, range(9)))


@pytest.mark.parametrize("make", MAKERS)
def test_extend_by_another_buffer(buffer, make, tmp_path):
    with ReplayBuffer(tmp_path / "copy") as copy:
        copy.extend(buffer)
        copy.add(obs=make(22), next_obs=make(23), reward=0.0, terminated=False)
        assert_same([row["obs"] for row in copy], [*map(make, range(9)), make(22)])
        assert_batch(copy[:]["obs"], map(make, [*range(9), 22]))
        assert copy.episodes()[:].lengths["obs"].tolist() == [4, 2, 3, 1]


def test_nested_fields_and_streams(tmp_path):
    with ReplayBuffer(tmp_path) as buffer:
        for step in range(3):
            obs = {"pair": ([plain(step), plain(10 + step)], np.zeros(2))}
            buffer.extend(obs=obs, stream=range(2))
        assert_batch(buffer.episodes()[1]["obs"]["pair"][0], map(plain, [10, 11, 12]))


def test_a_reset_is_any_change_in_the_graph(tmp_path):
    def graph(nodes, y, **order):
        return Data(**order, num_nodes=nodes, y=y)

    one, two = {"a": torch.ones(1), "b": "b"}, {"b": "b", "a": torch.ones(1)}
    with ReplayBuffer(tmp_path) as buffer:
        for obs in [graph(3, 1, **one)] * 2 + [graph(4, 1, **one), graph(3, 2, **one)]:
            buffer.add(obs=obs, next_obs=graph(3, 1, **two))
        assert buffer.episodes()[:].ids.tolist() == [0, 2, 3]


def test_sizes_differ_within_a_row(tmp_path):
    with ReplayBuffer(tmp_path) as buffer:
        buffer.add(obs=plain(3), next_obs=plain(5))
        assert_same(buffer[0], {"obs": plain(3), "next_obs": plain(5)})


def test_the_ring_turns_over_a_graph_far_larger_than_a_chunk(tmp_path):
    def graph(id):
        return plain(id, nodes=2_000_000 if id == 150 else 500)

    with ReplayBuffer(tmp_path, capacity=20) as buffer:
        for id in range(160):
            buffer.add(state=graph(id))
        assert_batch(buffer[:]["state"], map(graph, range(140, 160)))
        for id in range(160, 300):
            buffer.add(state=graph(id))
        assert_batch(buffer[:]["state"], map(graph, range(280, 300)))
    assert folder_bytes(tmp_path) < 20_000_000


def test_equal_arrays_are_stored_once(tmp_path):
    edges = torch.randint(100, (2, 20_000))
    graphs = [Data(x=torch.randn(100, 20), edge_index=edges.clone()) for _ in range(401)]
    with ReplayBuffer(tmp_path) as buffer:
        for step in range(400):
            buffer.add(obs=graphs[step], next_obs=graphs[step + 1])
        assert_batch(buffer[::57]["next_obs"], graphs[1::57])
    assert folder_bytes(tmp_path) < 0.15 * 400 * edges.nbytes


@pytest.mark.parametrize("workers", [0, 2])
def test_pygs_loader_on_a_subset(buffer, make, workers):
    follow = ["candidates", "price"]
    subset = Subset(buffer.transitions(), range(5, 9))
    options = {"batch_size": 2, "num_workers": workers, "follow_batch": follow}
    wanted = list(DataLoader([make(id) for id in range(5, 9)], **options))
    assert_same([batch["obs"] for batch in DataLoader(subset, **options)], wanted)


def test_pygs_loader_joins_the_steps_of_sequences(buffer, make):
    batch = next(iter(DataLoader(buffer.sequences(2), batch_size=3)))["obs"]
    wanted = Batch.from_data_list([make(id) for id in [0, 1, 1, 2, 2, 3]])
    for store, other in zip(batch.stores, wanted.stores, strict=True):
        assert_same(
            dict(store.items("edge_index", "batch")), dict(other.items("edge_index", "batch"))
        )


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"num_workers": 2}])
def test_our_loader(buffer, make, options):
    batches = list(buffer.loader(4, **options))
    assert sorted(id for batch in batches for id in batch.ids.tolist()) == list(range(9))
    for batch in batches:
        graphs = [make(id) for id in batch.ids.tolist()]
        assert_batch(batch["obs"], graphs)
        assert_batch(Batch.from_data_list(batch["obs"][::-1]), graphs[::-1])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graphs_on_a_gpu(buffer, make):
    follow = ["edge_index"]
    for batch in buffer.loader(4, device="cuda"):
        graphs = batch["obs"].follow_batch(follow)
        assert all(v.is_cuda for s in graphs.stores for v in s.values() if torch.is_tensor(v))
        buffer.extend(
            obs=graphs, next_obs=graphs, reward=batch["reward"], terminated=[True] * len(graphs)
        )
        assert_batch(graphs.cpu(), map(make, batch.ids.tolist()), follow_batch=follow)
        assert_batch(buffer[-len(graphs) :]["obs"], map(make, batch.ids.tolist()))


def test_raw_graphs_need_no_torch(tmp_path):
    with ReplayBuffer(tmp_path) as buffer:
        buffer.add(state=bipartite(1, left=2, right=3), shop=hetero(2), reward=1.0)
    script = """
import sys
from diskreplay import ReplayBuffer
from diskreplay.fields.codec import Form
store = ReplayBuffer(sys.argv[1], mode="r", output="numpy").store
import numpy
rows = store.read(store.latest(), numpy.array([0]), None, Form.RAW)
state, shop = rows["state"][0][None], rows["shop"][0]
assert state["num_nodes"] == 5 and state["attributes"]["variables"].shape == (3, 19)
increments = {name: value.tolist() for name, value in state["increments"].items()}
assert increments == {"edge_index": [[2], [3]], "candidates": 3}
assert shop["item"]["num_nodes"] == 3 and shop[None]["attributes"]["title"] == "shop 2"
assert "torch" not in sys.modules
"""
    run_python("-c", script, tmp_path)
    light = "import sys, diskreplay.fields.graphs; assert 'torch' not in sys.modules"
    run_python("-c", light)


def test_the_layout_is_that_of_format_1(tmp_path):
    edges = torch.tensor([[0, 1], [1, 2]])
    graph = Data(x=torch.ones(3, 4), edge_index=edges, y=7, name=("ab",))
    with ReplayBuffer(tmp_path) as buffer:
        buffer.add(state=graph)
    with h5py.File(min(tmp_path.glob("*.h5"))) as chunk:
        record, heap = chunk["rows"][0], chunk["heap"][:]
    assert record["state"].tolist() == [0, 3, 0, 2, 3, 16, 3, 0, 1, 7, 0]
    for name, stored in [("edge_index", edges.numpy().tobytes()), ("name", b'{"tuple":["ab"]}')]:
        offset, length = record[f"state.{name}"]
        assert heap[offset : offset + length].tobytes() == stored
    step = {"dtype": "int64", "shape": []}
    tensor = {"kind": "tensor", "stacked": False, "increment": step}
    attributes = [
        ["x", tensor | {"dtype": "float32", "shape": [None, 4]}],
        ["edge_index", tensor | {"dtype": "int64", "shape": [2, None]}],
        ["y", {"kind": "number", "increment": step}],
        ["name", {"kind": "json"}],
    ]
    stores = Graph.infer("state", graph, False).describe()["stores"]
    assert stores == [{"key": None, "counted": True, "attributes": attributes}]
