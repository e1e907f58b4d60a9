import base64
import re

import networkx
import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

from diskreplay.inspection.drawing.graphs import draw_graph
from diskreplay.inspection.drawing.pictures import Camera
from diskreplay.inspection.opening import snapshot_of
from tests.inspection.stores import writer


def drawn(path, graph):
    """Its drawing, and the graph that the drawing's dots and lines make."""
    with writer(path) as buffer:
        buffer.add(obs=graph)
    with snapshot_of(path, False) as snapshot:
        drawing = draw_graph(snapshot.value("obs", 0))
    svg = base64.b64decode(drawing.url.partition(",")[2]).decode()
    seen = networkx.Graph(re.findall(r"M([\d. ]+)L([\d. ]+)", svg))
    seen.add_nodes_from(map(" ".join, re.findall(r'cx="(.+?)" cy="(.+?)"', svg)))
    return drawing, seen


@pytest.mark.parametrize(("nodes", "edges"), [(5000, 20_000), (200, 30_000)])
def test_a_large_graph_is_cut_down_to_a_connected_part(tmp_path, nodes, edges):
    graph = Data(edge_index=torch.randint(nodes, (2, edges)), pos=torch.rand(nodes, 2))
    drawing, seen = drawn(tmp_path / "store", graph)
    assert (drawing.nodes, drawing.drawn_nodes, len(seen), drawing.key) == (nodes, 120, 120, {})
    assert networkx.is_connected(seen)


def test_node_types_have_a_key(tmp_path):
    graph = HeteroData(user={"x": torch.rand(3000, 2)}, item={"x": torch.rand(2000, 2)})
    graph["user", "rates", "item"].edge_index = torch.randint(2000, (2, 9000))
    drawing, seen = drawn(tmp_path / "store", graph)
    assert drawing.key == {"user": "#2f6fde", "item": "#e8862e"}
    assert networkx.is_connected(seen)


def test_four_channels_are_a_picture_unless_they_are_a_stack_of_frames(tmp_path):
    rgba = np.random.default_rng(0).integers(0, 256, (12, 16, 16, 4), np.uint8)
    rgba[:, 0, 0, :2] = 0, 255
    rgbd = rgba * np.float32([1 / 255, 1 / 255, 1 / 255, 40])
    stack = np.stack([rgba[i : i + 9, ..., 0] for i in range(4)], axis=1)
    with writer(tmp_path / "store") as buffer:
        buffer.extend(rgba=rgba[:9], rgbd=rgbd[:9], stack=stack)
    grey = rgba[8, ..., [0, 0, 0]].transpose(1, 2, 0)
    with snapshot_of(tmp_path / "store", False) as snapshot:
        for name, pixels in {
            "rgba": rgba[5, ..., :3],
            "rgbd": rgba[5, ..., :3],
            "stack": grey,
        }.items():
            picture = Camera.of(snapshot, name).picture(snapshot.value(name, 5))
            assert np.array_equal(picture, pixels), name
