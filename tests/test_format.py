"""The format is as its page says, and a store of each released format still opens."""

import shutil

import h5py
import numpy as np
import pytest
import torch
import xxhash
from torch_geometric.data import Batch, Data, HeteroData

from diskreplay import Field, ReplayBuffer
from tests.helpers import ROOT, python_blocks

FIELDS = {
    "obs/frame": Field(compress=True),
    "ragged": Field("int16", (None, 2), compress=True),
    "text": Field(compress=True),
}


class TwoSided(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key == "edge_index":
            return torch.tensor([[len(self.left)], [len(self.right)]])
        return super().__inc__(key, value, *args, **kwargs)


def plain_row(id):
    """Two streams take turns, so a row's follower is two ids on."""

    def obs(id):
        return {"frame": np.full((20, 20), id, np.uint8), "pair": (id / 2, np.float32([id, -id]))}

    return {
        "obs": obs(id),
        "next_obs": obs(id + 2),
        "reward": float(id),
        "terminated": id == 6,
        "truncated": id == 7,
        "large": np.arange(100.0) + id,
        "ragged": np.full((id % 3 * 20, 2), id),
        "text": "é" * 9 * id,
        "info": {"id": id} if id % 2 else {},
    }


def graph_fields(id):
    edges = torch.tensor([[0], [id % 3]])
    sides = {"left": torch.ones(2, 1), "right": torch.full((3 + id, 1), id), "num_nodes": 5 + id}
    hetero = HeteroData()
    hetero["u"].x, hetero["v"].x = torch.ones(1 + id, 2), torch.zeros(3, 1)
    hetero["u", "to", "v"].edge_index = edges
    return {
        "bipartite": TwoSided(edge_index=edges, **sides, choice=id, name=f"g{id}"),
        "hetero": hetero,
        "half": torch.full((2,), id, dtype=torch.bfloat16),
    }


def write_every_kind(path):
    """How the stores under tests/stores were made. They are never made again."""
    with ReplayBuffer(path, 8, fields=FIELDS, seed=0) as buffer:
        for id in range(12):
            buffer.add(plain_row(id) | graph_fields(id), stream=id % 2)
            if id == 3:
                buffer.attrs["stage"] = "early"
                buffer.checkpoint("early")
        buffer.attrs["stage"] = "late"
        buffer.prioritized().update(range(4, 12), [0] * 7 + [2])


def assert_same(got, wanted):
    if isinstance(wanted, dict | tuple):
        assert len(got) == len(wanted)
        for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
            assert_same(got[key], wanted[key])
    else:
        assert np.asarray(got).tolist() == np.asarray(wanted).tolist()


@pytest.mark.parametrize("name", ["format-1"])
def test_a_released_store_opens_whole(name, tmp_path):
    shutil.copytree(ROOT / "tests" / "stores" / name, tmp_path / name)
    with ReplayBuffer(tmp_path / name, 8) as buffer:
        buffer.verify()
        assert (buffer[:].ids.tolist(), buffer.attrs) == (list(range(4, 12)), {"stage": "late"})
        for position, item in enumerate(buffer.steps(keys=list(plain_row(0)))):
            assert_same(item, plain_row(4 + position))
        batch, originals = buffer[:], [graph_fields(id) for id in range(4, 12)]
        assert batch["half"].equal(torch.stack([row["half"] for row in originals]))
        for field in ("bipartite", "hetero"):
            wanted = Batch.from_data_list([row[field] for row in originals])
            assert_same(batch[field].to_dict(), wanted.to_dict())
        assert buffer.prioritized().sample(9).ids.tolist() == [11] * 9
        buffer.add(plain_row(12) | graph_fields(12))
        rewards = [episode["reward"].tolist() for episode in buffer.episodes()]
        assert rewards == [[5, 7], [6], [8, 10, 12], [9, 11]]
        buffer.restore("early")
        assert (buffer[:]["reward"].tolist(), buffer.attrs) == ([0, 1, 2, 3], {"stage": "early"})


def test_the_format_pages_reader_reads_every_row(new):
    buffer, page = new(500, fields=FIELDS), {}
    buffer.extend([plain_row(id % 200) for id in range(700)], stream=np.arange(700) % 2)
    buffer.pop()
    buffer.add(plain_row(99))
    buffer.close()
    exec("\n".join(python_blocks("docs/format.md")), page)
    rows = list(page["read_rows"](buffer.path))
    assert len(rows) == 500
    for id, row in zip(range(200, 700), rows, strict=True):
        wanted = plain_row(id % 200)
        for name in ("obs", "next_obs"):
            obs = wanted.pop(name)
            wanted[f"{name}/frame"] = obs["frame"]
            wanted[f"{name}/pair/0"], wanted[f"{name}/pair/1"] = obs["pair"]
        assert_same(row, wanted)


def test_checksums_are_as_the_format_page_says(new):
    buffer = new()
    buffer.extend(a=["x" * size for size in range(80)], b=["same"] * 80, c=np.arange(80))
    with h5py.File(buffer.path / "chunk-00000001.h5", "r") as file:
        for record in file["rows"][:80]:
            check = xxhash.xxh64_intdigest(record.tobytes()[8:])
            for index, (offset, length) in enumerate([record["a"], record["b"]]):
                value = file["heap"][offset : offset + length].tobytes()
                check += (2 * index + 1) * xxhash.xxh64_intdigest(value)
            assert check % (1 << 64) == record["_row"]["check"]
