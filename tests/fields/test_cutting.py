"""A batch that was changed is cut and moved rightly, or not at all."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Data

from diskreplay import SchemaError


@pytest.mark.parametrize("value", [np.arange(9), list("abc"), np.zeros((2, 6))])
def test_a_value_that_is_not_one_for_each_item_is_not_cut(new, value):
    (buffer := new()).extend(x=np.arange(6))
    with pytest.raises(SchemaError, match="entries for 6 items"):
        (buffer[:] | {"other": value})[:2]


def test_a_stock_loader_gives_whole_a_batch_that_cannot_be_cut(new):
    (buffer := new()).extend(x=np.arange(6))
    view = buffer.sequences(3).map(lambda batch: batch | {"x": batch["x"].T})
    assert next(iter(DataLoader(view, 2)))["x"].tolist() == [[0, 1], [1, 2], [2, 3]]
    for collate in (list, lambda items: items[0]["x"]):
        with pytest.raises(SchemaError, match="3 entries for 2 items"):
            next(iter(DataLoader(view, 2, collate_fn=collate)))


def test_a_list_of_arrays_is_cut_and_moved_as_several_fields(new):
    (buffer := new()).extend(x=np.arange(6))
    batch = buffer.map(lambda batch: batch | {"both": [batch["x"], -batch["x"]]})[:]
    assert [part.tolist() for part in batch[4:]["both"]] == [[4, 5], [-4, -5]]
    assert all(part.is_meta for part in batch.to("meta")["both"])


def test_an_added_attribute_that_fits_nodes_and_edges_is_cut_only_by_its_name(new):
    sizes = [(1, 3), (3, 1)]
    graphs = [Data(x=torch.zeros(n, 1), edge_index=torch.zeros(2, e).long()) for n, e in sizes]
    (buffer := new()).extend(graph=graphs)
    batch = buffer[:]
    batch["graph"].edge_rank = batch["graph"].node_rank = torch.arange(4)
    part = batch[:1]["graph"]
    assert (part.edge_rank.tolist(), part.node_rank.tolist()) == ([0, 1, 2], [0])
    batch["graph"].rank = torch.arange(4)
    with pytest.raises(SchemaError, match="'node' or 'edge'"):
        batch[:1]
