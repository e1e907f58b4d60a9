"""Parts of batches, stock loaders, and items that are stored again."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Subset, default_collate
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader

from diskreplay import Field, ReplayBuffer, SchemaError


def graph(n):
    return Data(x=torch.full((n + 1, 1), float(n)), edge_index=torch.tensor([[0], [n]]))


@pytest.fixture(params=["torch", "numpy"])
def buffer(new, request):
    buffer = new(output=request.param, fields={"points": Field("int64", (None, 2))})
    for n in range(6):
        obs = (np.full(2, n, np.float32), {"n": n})
        buffer.add(
            obs=obs, text=f"t{n}", graph=graph(n), points=[[n, n]] * n, reward=1.0, done=n == 3
        )
    return buffer


@pytest.mark.parametrize(
    "key", [slice(4, 0, -3), [4, 1], np.array([-2, 1]), torch.tensor([4, 1])], ids=str
)
def test_some_items_of_a_batch(buffer, key):
    part = buffer.sequences(2, partial=True)[:][key]
    assert part.ids.tolist() == [4, 1] and part["obs"][1]["n"].tolist() == [[4, 5], [1, 2]]
    assert part["text"] == [["t4", "t5"], ["t1", "t2"]] and part.mask.all()
    assert [one.x[0, 0] for one in part["graph"].to_data_list()] == [4, 5, 1, 2]
    assert part.lengths["points"].tolist() == [[4, 5], [1, 2]]


def test_a_slice_a_mask_and_a_missing_key(buffer):
    batch = buffer.transitions(gamma=0.5)[:]
    assert batch[:4].discount.tolist() == [0.5, 0.5, 0.5, 0]
    assert batch[batch["done"]]["text"] == ["t3"] and batch[:0]["text"] == []
    with pytest.raises(KeyError):
        batch[0]
    changed = batch | {"text": None}
    assert changed.discount is batch.discount and batch["text"] and changed["text"] is None


def test_kept_ids_do_not_keep_the_batch(new):
    buffer = new()
    buffer.extend(x=np.zeros((9, 1000)))
    batch = buffer.sample(4)
    ids, memory = batch.ids, batch["x"]
    while isinstance(memory.base, np.ndarray):
        memory = memory.base
    assert not np.shares_memory(ids, memory)
    memory = weakref.ref(memory)
    del batch
    assert memory() is None and len(ids) == 4


def as_lists(value):
    if isinstance(value, dict):
        return {key: as_lists(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [as_lists(part) for part in value]
    return (type(value), value.dtype, value.tolist()) if hasattr(value, "dtype") else value


@pytest.mark.parametrize("keys", [["obs", "reward"], ["obs", "text"]])
@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_loader_collates_as_it_would_the_single_items(buffer, keys, workers):
    for view in (buffer.transitions(2, keys=keys), buffer.windows({"obs": [-1, 1]}, keys=keys)):
        sampler = BatchSampler([4, 0, 2], 3, False)
        (got,) = DataLoader(view, batch_sampler=sampler, num_workers=workers)
        assert as_lists(got) == as_lists(default_collate([view[4], view[0], view[2]]))


def test_a_collate_function_gets_a_list_of_items_to_change(buffer):
    def collate(items):
        assert as_lists(dict(items[0])) == as_lists(view[0])
        items.sort(key=lambda item: -item["obs"][1]["n"])
        return default_collate(items[:2])

    view = buffer.steps(keys="obs")
    assert next(iter(DataLoader(view, 3, collate_fn=collate)))["obs"][1]["n"].tolist() == [2, 1]
    (ragged,) = DataLoader(Subset(buffer, [1, 3]), 2, collate_fn=list)
    assert [len(item["points"]) for item in ragged] == [1, 3]


def test_pygs_loader_over_a_subset(buffer):
    (batch,) = GraphLoader(Subset(buffer.steps(keys=["graph", "text"]), [2, 1]), 2)
    assert batch["graph"].edge_index.tolist() == [[0, 3], [2, 4]] and batch["text"] == ["t2", "t1"]


def test_an_episode_or_a_padded_sequence_is_stored_as_its_rows(new, buffer):
    out = new(fields=buffer.schema)
    out.extend(buffer.episodes()[0])
    out.extend(buffer.sequences(3, partial=True)[4])
    assert out[:]["text"] == buffer[:]["text"] and out.episode_table()["length"].tolist() == [4, 2]
    assert [item["points"].tolist() for item in out] == [[[n, n]] * n for n in range(6)]
    assert out[:]["graph"].x.equal(buffer[:]["graph"].x)
    assert len(new().extend(buffer.episodes(keys=["obs", "done"])[0])) == 4
    assert len(new().extend(buffer.episodes()[0])) == 4


@pytest.mark.parametrize("size", [1, 3])
def test_a_stock_loader_sees_items_that_were_changed(new, size):
    class Scaled(ReplayBuffer):
        def __getitem__(self, position):
            return {"x": super().__getitem__(position)["x"] / 100}

    def collate(items):
        for index in range(len(items)):
            items[index]["x"] = items[index]["x"] / 100
        return default_collate(items)

    buffer = new()
    buffer.extend(x=[200.0, 300, 400])
    scaled = Scaled(buffer.path, mode="r")
    for loader in (DataLoader(buffer, size, collate_fn=collate), DataLoader(scaled, size)):
        assert next(iter(loader))["x"].tolist() == [2, 3, 4][:size]


def test_episodes_with_no_flag_stay_apart_when_stored_again(new):
    source, out = new(), new()
    source.extend(x=np.arange(6), stream=[0, 1] * 3)
    for episode in source.episodes():
        out.extend(episode)
    assert [episode["x"].tolist() for episode in out.episodes()] == [[0, 2, 4], [1, 3, 5]]


def test_a_slice_of_graphs_keeps_the_attributes_that_were_added(new):
    buffer = new(output="torch")
    for nodes, edges in ((1, 3), (3, 1)):
        buffer.add(g=Data(x=torch.ones(nodes, 1), edge_index=torch.zeros(2, edges).long()))
    batch = buffer[:]
    batch["g"].update({"pos": torch.arange(4), "edge_weight": torch.arange(4), "y": ["a", "b"]})
    last = batch[1:]["g"]
    assert (last.pos.tolist(), last.edge_weight.tolist(), last.y) == ([1, 2, 3], [3], ["b"])
    batch["g"].odd = torch.arange(3)
    with pytest.raises(SchemaError, match="'odd' was added"):
        batch[1:]
