"""A stored graph, and a batch of them, are what PyG makes of the originals."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.data.hypergraph_data import HyperGraphData
from torch_geometric.transforms import VirtualNode

from diskreplay import Field, ReplayBuffer
from tests.fields.graph_cases import (
    MAKERS,
    assert_batch,
    assert_same,
    bipartite,
    hetero,
    odd,
    plain,
)
from tests.helpers import run_warm

every_kind = pytest.mark.parametrize("make", MAKERS)


@pytest.fixture
def buffer(tmp_path):
    with ReplayBuffer(tmp_path / "store", seed=0) as buffer:
        yield buffer


def filled(buffer, graphs):
    for graph in graphs:
        buffer.add(state=graph)
    return graphs


@every_kind
@pytest.mark.parametrize("compress", [False, True])
def test_batches_and_items_equal_pygs(tmp_path, make, compress):
    with ReplayBuffer(tmp_path, fields={"state": Field(compress=compress)}) as buffer:
        graphs = filled(buffer, [make(seed) for seed in range(10)])
        graphs += [make(seed) for seed in range(10, 30)]
        buffer.extend(state=graphs[10:])
    with ReplayBuffer(tmp_path, mode="r", seed=0, output="numpy") as buffer:
        assert buffer.schema["state"] == Field("graph", compress=compress)
        for size in (1, 1, 2, 2, 3, 50):
            batch = buffer.sample(size)
            assert_batch(batch["state"], [graphs[id] for id in batch.ids])
        assert_batch(buffer.read([0, 7, 3])["state"], [graphs[0], graphs[7], graphs[3]])
        items = [buffer[position]["state"] for position in range(30)]
        assert_same(items, graphs)
        assert_batch(Batch.from_data_list(items), graphs)
        assert buffer[:0]["state"].num_graphs == 0
        buffer.verify()


@every_kind
def test_a_batch_comes_apart_as_pygs_does(buffer, make):
    graphs = filled(buffer, [make(seed) for seed in range(9)])
    ours, theirs = buffer[:]["state"], Batch.from_data_list(graphs)
    if make is not bipartite:  # PyG cannot call that class's constructor.
        assert_same(ours.to_data_list(), theirs.to_data_list())
        assert_same(ours[-1], theirs[8])
        assert_same(ours[2:4], theirs[2:4])
    if make in (plain, bipartite, hetero):
        order = [8, 2, 5]
        assert_batch(Batch.from_data_list(ours[order]), [graphs[i] for i in order])
    with pytest.raises(IndexError):
        ours[9]


@every_kind
@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_copies_keep_their_rules(buffer, make, duplicate):
    graphs = filled(buffer, [make(seed) for seed in range(5)])
    batch = buffer[:]["state"]
    assert_batch(duplicate(batch), graphs)
    assert_same(duplicate(batch).to_data_list(), batch.to_data_list())
    assert_batch(Batch.from_data_list([duplicate(row["state"]) for row in buffer]), graphs)


@pytest.mark.parametrize("make", [bipartite, hetero, odd])
def test_moving_to_a_device_leaves_the_original(buffer, make):
    graphs = filled(buffer, [make(seed) for seed in range(5)])
    batch = buffer[:]
    moved = batch.to("meta")["state"]
    assert all(v.is_meta for s in moved.stores for v in s.values() if torch.is_tensor(v))
    assert moved.num_graphs == 5
    assert_batch(batch["state"], graphs)
    assert_same(batch.to("cpu")["state"][3], batch["state"][3])


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (bipartite, ["variables", "candidates", "choice", "nb_candidates"]),
        (hetero, ["edge_index", "x", "title"]),
        (odd, ["levels", "image", "wide"]),
        (MAKERS[-1], ["parts"]),
    ],
)
def test_follow_batch(buffer, make, keys):
    graphs = filled(buffer, [make(seed) for seed in range(8)])
    batch = buffer[:]["state"]
    assert_batch(batch.follow_batch(keys), graphs, follow_batch=keys)
    assert_same(batch[3], buffer[:]["state"][3])
    with pytest.raises(KeyError, match="typo"):
        batch.follow_batch("typo")


def test_a_process_without_the_class_shifts_each_side_by_its_own_size(buffer, tmp_path):
    graphs = filled(buffer, [bipartite(seed, left=2, right=3) for seed in (1, 2)])
    buffer.commit()
    script = """
import sys, torch
from torch_geometric.data import Batch
from diskreplay import ReplayBuffer
buffer = ReplayBuffer(sys.argv[1], mode="r")
batches = buffer[:]["state"], Batch.from_data_list([row["state"] for row in buffer])
torch.save([batch.to_dict() for batch in batches], sys.argv[2])
"""
    run_warm("-c", script, buffer.path, tmp_path / "read.pt", cwd=tmp_path)
    for read in torch.load(tmp_path / "read.pt"):
        assert_same(read, Batch.from_data_list(graphs).to_dict())
        second = read["edge_index"][:, graphs[0].num_edges :]
        assert second.numel() and (second - graphs[1].edge_index == torch.tensor([[2], [3]])).all()


def test_isolated_last_nodes_count(buffer):
    edges = torch.tensor([[0, 1], [1, 0]])
    buffer.extend(state=[Data(edge_index=edges, num_nodes=3)] * 2)
    batch = buffer[:]["state"]
    assert batch.edge_index.tolist() == [[0, 1, 3, 4], [1, 0, 4, 3]]
    assert (batch.num_nodes, batch[1].num_nodes, buffer[0]["state"].num_nodes) == (6, 3, 3)


def test_num_nodes_may_be_set_on_some_graphs_only(buffer):
    graphs = [plain(3), plain(4)]
    graphs[1].num_nodes = np.int64(9)
    filled(buffer, graphs)
    assert buffer[::-1]["state"].ptr.tolist() == [0, 9, 12]
    assert ["num_nodes" in row["state"] for row in buffer] == [False, True]


def test_an_edge_index_object_keeps_its_number_of_nodes(buffer):
    graph = Data(edge_index=EdgeIndex([[0, 1], [1, 0]], sparse_size=(5, 5)))
    buffer.extend(state=[graph, graph])
    for batch in (buffer[:]["state"], Batch.from_data_list([row["state"] for row in buffer])):
        assert batch.edge_index.tolist() == [[0, 1, 5, 6], [1, 0, 6, 5]]


@pytest.mark.parametrize("empty", [torch.tensor([]), torch.empty(2, 0)])
def test_edges_made_from_an_empty_list(buffer, empty):
    lone, pair = (
        Data(x=torch.ones(1, 1), edge_index=empty),
        Data(x=torch.ones(2, 1), edge_index=torch.tensor([[0], [1]])),
    )
    filled(buffer, [lone, pair, lone])
    assert_same(buffer[:]["state"].edge_index, torch.tensor([[1], [2]]))


def test_a_batch_vector_on_a_graph_gives_way_to_the_batchs(buffer):
    graphs = [plain(seed) for seed in (2, 3)]
    for graph in graphs:
        graph.batch, graph.ptr = torch.zeros(len(graph.x), dtype=torch.int64), torch.tensor([0, 1])
    filled(buffer, graphs)
    assert_batch(buffer[:]["state"], graphs)
    assert_same(buffer[1]["state"], graphs[1])


def test_unsigned_indices_are_shifted_too(buffer):
    edges = torch.tensor([[0], [1]], dtype=torch.uint32)
    buffer.extend(state=[Data(edge_index=edges, num_nodes=2)] * 2)
    assert buffer[:]["state"].edge_index.tolist() == [[0, 2], [1, 3]]


def test_inputs_are_copied_and_detached_and_outputs_owned(buffer):
    graph = plain(3)
    graph.x = torch.nn.Parameter(graph.x)
    graph.edge_attr = graph.edge_attr.requires_grad_() * 1
    buffer.add(state=graph)
    graph.x.data += 1
    buffer[0]["state"].x += 1
    buffer[:]["state"].x += 1
    batch = buffer[:]["state"]
    buffer.close()
    assert not batch.x.requires_grad and not batch.edge_attr.requires_grad
    assert_batch(batch, [plain(3)])


def test_the_order_of_attributes_and_types_is_the_first_graphs(buffer):
    first, other = hetero(1), HeteroData()
    for store in reversed(hetero(2).stores):
        target = other if store._key is None else other[store._key]
        for key, value in reversed(list(store.items())):
            target[key] = value
    filled(buffer, [first, other])
    assert_batch(buffer[:]["state"], [first, other])
    assert buffer[:]["state"].metadata() == first.metadata() != other.metadata()


@pytest.mark.parametrize("make", [plain, bipartite, hetero])
@pytest.mark.parametrize("first", [0, 1])
def test_extend_takes_a_pyg_batch(buffer, make, first):
    graphs = [make(seed) for seed in range(6)]
    filled(buffer, graphs[:first])
    buffer.extend(state=Batch.from_data_list(graphs[first:5]))
    buffer.add(state=graphs[5])
    buffer.extend(state=buffer[:]["state"])
    buffer.add(buffer[2])
    assert_batch(buffer[:]["state"], [*graphs, *graphs, graphs[2]])


def test_extend_takes_a_pyg_dataset(buffer):
    graphs, dataset = [plain(seed) for seed in range(4)], InMemoryDataset()
    dataset.data, dataset.slices = InMemoryDataset.collate(graphs)
    buffer.extend(state=dataset)
    assert_batch(buffer[:]["state"], graphs)


def test_a_graph_of_pygs_own_class_follows_a_transform(buffer):
    graphs = filled(buffer, [plain(seed) for seed in (3, 4)])
    items = [VirtualNode()(row["state"]) for row in buffer]
    assert type(items[0]) is Data
    assert_batch(Batch.from_data_list(items), map(VirtualNode(), graphs))


def test_a_stored_increment_is_not_used_once_the_nodes_change(buffer):
    filled(buffer, [bipartite(seed) for seed in (1, 2)])
    items = [row["state"] for row in buffer]
    items[0].edge_index, items[0].edge_attr = items[0].edge_index[:, :1], items[0].edge_attr[:1]
    assert Batch.from_data_list(items).num_edges == 1 + items[1].num_edges
    items[1].num_nodes += 1
    assert Batch.from_data_list(items).ptr[-1] == sum(item.num_nodes for item in items)
    items[0].variables = items[0].variables.repeat(2, 1)
    with pytest.raises(ValueError, match="'variables' has changed its size"):
        Batch.from_data_list(items)


def test_a_stored_increment_is_not_used_once_num_nodes_changes(buffer):
    class Own(Data):
        def __inc__(self, *args):
            return super().__inc__(*args)

    buffer.add(state=Own(edge_index=torch.tensor([[0], [1]]), num_nodes=3))
    with pytest.raises(ValueError, match="'num_nodes' has changed"):
        Batch.from_data_list([VirtualNode()(buffer[0]["state"])] * 2)


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_nodes_that_pyg_can_only_guess_are_guessed_alike(buffer):
    graphs = [bipartite(seed) for seed in range(6)]
    for graph in graphs:
        del graph.num_nodes
    filled(buffer, graphs)
    assert_batch(buffer[:]["state"], graphs)
    assert_batch(Batch.from_data_list([row["state"] for row in buffer]), graphs)


def test_pygs_hypergraphs(buffer):
    edges = torch.tensor([[0, 1, 2, 1], [0, 0, 1, 1]])
    graphs = filled(buffer, [HyperGraphData(torch.ones(n, 1), edges) for n in (3, 5, 4)])
    assert_batch(buffer[:]["state"], graphs)


def test_graphs_out_of_pygs_batch_are_whole_but_refuse_to_guess_increments(buffer):
    graphs = filled(buffer, [odd(seed) for seed in (1, 2)])
    parts = Batch.from_data_list([row["state"] for row in buffer]).to_data_list()
    assert_same(parts, Batch.from_data_list(graphs).to_data_list())
    with pytest.raises(ValueError, match="is unknown"):
        Batch.from_data_list(parts)


def test_graphs_with_no_arrays(buffer):
    graphs = [Data(num_nodes=2), Data(num_nodes=0)]
    buffer.extend(state=graphs, empty=[Data(), Data()])
    assert_batch(buffer[:]["state"], graphs)
    assert_batch(buffer[:]["empty"], [Data(), Data()])
