"""Ragged fields and graphs, out to Parquet and back; and other people's lists of varying length."""

import json

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_array_equal
from torch_geometric.data import Data

from diskreplay import Field, ReplayBuffer, export_dataset, import_dataset
from diskreplay.errors import DatasetError
from tests.fields.graph_cases import MAKERS, assert_batch, assert_same, bipartite, hetero, plain

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "out.parquet"


@pytest.fixture
def export(tmp_path, file):
    def run(fields=None, view=lambda buffer: buffer, options=None, **rows):
        with ReplayBuffer(tmp_path / "store", fields=fields) as buffer:
            buffer.extend(**rows)
            export_dataset(view(buffer), file, format="parquet", **options or {})
            return dict(buffer.schema)

    return run


@pytest.fixture
def load(tmp_path, file):
    opened = []

    def run(source=file, **options):
        path = tmp_path / f"back{len(opened)}"
        opened.append(import_dataset(source, path, output="numpy", **options))
        return opened[-1]

    yield run
    for buffer in opened:
        buffer.close()


def each(buffer, name):
    return [buffer[row][name] for row in range(len(buffer))]


def edit(file, **columns):
    table = pq.read_table(file)
    for name, values in columns.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(values))
    pq.write_table(table, file)


@pytest.mark.parametrize(
    ("dtype", "shape", "shapes"),
    [
        ("int32", (None,), [(0,), (3,), (1,)]),
        ("uint64", (None,), [(1,), (1,)]),
        ("int16", (None,), [(0,), (0,)]),
        ("float16", (None, 3), [(2, 3), (0, 3)]),
        ("bool", (2, None), [(2, 0), (2, 9)]),
        ("uint8", (None, None, 3), [(0, 5, 3), (4, 0, 3), (2, 1, 3)]),
        ("float32", (None, 0), [(4, 0), (2, 0)]),
        (ml_dtypes.bfloat16, (None,), [(2,), (5,)]),
        ("complex64", (2, None), [(2, 1), (2, 0), (2, 2)]),
    ],
)
def test_a_ragged_field_comes_back_equal(export, load, file, dtype, shape, shapes):
    arrays = [(np.arange(np.prod(own)) % 5).astype(dtype).reshape(own) for own in shapes]
    arrays = [array * (1 + 2j) if dtype == "complex64" else array for array in arrays]
    schema = export({"obs": Field(dtype, shape)}, obs={"x": arrays})
    assert load().schema["obs/x"] == schema["obs/x"]
    for got, wanted in zip(each(load(), "obs"), arrays, strict=True):
        assert_array_equal(got["x"], wanted, strict=True)
    assert list(map(len, pd.read_parquet(file)["obs/x"])) == [own[0] for own in shapes]


@pytest.mark.parametrize("make", MAKERS)
def test_graphs_come_back_equal_and_batch_alike(export, load, file, make):
    graphs = [make(seed) for seed in range(9)]
    export(obs=graphs[:-1], next_obs=graphs[1:], done=np.arange(8) % 4 == 3)
    back = load()
    assert_same(each(back, "obs"), graphs[:-1])
    assert_batch(back[::-1]["next_obs"], graphs[:0:-1])
    assert back.episode_table()["length"].tolist() == [4, 4]
    assert len(pd.read_parquet(file)) == 8


def test_pandas_sees_each_attribute(export, file):
    graphs = [hetero(seed) for seed in range(4)]
    export(shop=graphs)
    frame, graph = pd.read_parquet(file), graphs[3]
    assert_array_equal(np.stack(frame["shop.user.x"][3]), graph["user"].x.numpy(), strict=True)
    edges = np.stack(frame["shop.user__buys__item.edge_index"][3])
    assert_array_equal(edges, graph["buys"].edge_index)
    assert frame["shop.item.num_nodes"].tolist() == [1, 2, 3, 1]
    assert (frame["shop.y"][3], json.loads(frame["shop.title"][3])) == (1, "shop 3")


@pytest.mark.parametrize(
    "graphs",
    [
        [Data(), Data()],
        [plain(0), plain(7)],
        [Data(x=torch.ones(1), X=torch.ones(2), id=2**62 + 1, name="\ud800", y=float("inf"))],
    ],
    ids=["no attributes", "no nodes", "awkward values"],
)
def test_unusual_graphs(export, load, graphs):
    export(**{"g": graphs, "g.id": [5] * len(graphs)})
    assert_same(each(load(), "g"), graphs)
    assert set(load()[:]["g.id"]) == {5}


def test_a_mapped_view_with_derived_next_obs(export, load):
    graphs, tokens = [bipartite(seed) for seed in range(4)], [[1], [], [2, 3], [4]]

    def view(buffer):
        return buffer.map(lambda batch: batch | {"reward": batch["reward"] * 2})

    rows = {"obs": {"graph": graphs, "tokens": tokens}, "reward": [0, 1, 2, 3]}
    export({"obs/tokens": Field("int8", (None,))}, view, {"derive_next_obs": True}, **rows)
    back = load()
    assert_batch(back[:]["next_obs"]["graph"], graphs[1:])
    assert [row["tokens"].tolist() for row in each(back, "next_obs")] == tokens[1:]
    assert back[:]["reward"].tolist() == [0, 2, 4]


def test_rows_may_be_shuffled_renamed_or_skipped(export, load, file):
    graphs = [bipartite(seed) for seed in range(20)]
    export(g=graphs, reward=np.arange(20))
    pq.write_table(pq.read_table(file).take(np.random.default_rng(0).permutation(20)), file)
    assert_batch(load()[:]["g"], graphs)
    assert_batch(load(roles={"obs": "g"}, compress=True)[:]["obs"], graphs)
    assert set(load(skip=["g"]).schema) == {"reward", "terminated", "truncated"}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"obs.x": [[[0.0] * 3]] * 2}, r"'obs.x' has shape \(1, 3\), not \(2, 3\)"),
        ({"obs.num_nodes": [1, 5]}, "'obs.num_nodes' disagrees"),
        ({"obs.name": ["{", "1"]}, "not valid"),
        ({"obs.y": [[0.5], [1.0]]}, "cannot hold 0.5"),
        ({"obs._numbers": [[-1] * 12] * 2}, "impossible sizes"),
    ],
)
def test_graphs_whose_columns_no_longer_agree_are_refused(export, load, file, columns, message):
    export(obs=[plain(1), plain(2)])
    edit(file, **columns)
    with pytest.raises(DatasetError, match=message):
        load()


def test_a_graph_that_lacks_a_column_is_refused(export, load, file):
    export(obs=[plain(1)])
    pq.write_table(pq.read_table(file).drop_columns("obs.x"), file)
    with pytest.raises(DatasetError, match=r"'obs' lacks the column 'obs\.x'"):
        load()


@pytest.mark.parametrize("format", ["npz", "zarr", "lerobot", "robomimic"])
def test_other_formats_name_the_one_that_holds_graphs(tmp_path, format):
    with ReplayBuffer(tmp_path / "store") as buffer:
        buffer.add(obs=plain(1), action=0)
        with pytest.raises(DatasetError, match=r"'obs' holds graphs.*'parquet'.*skip="):
            export_dataset(buffer, tmp_path / "out", format=format, fps=1)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_other_peoples_lists_of_varying_length(tmp_path, load, suffix):
    tokens = [[1, 2, 3], [], None, [4]]
    frame = pd.DataFrame({"tokens": tokens, "reward": [0.5, 1, 0, 1], "done": [0, 1, 0, 1]})
    path = tmp_path / f"a.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    with pytest.warns(UserWarning, match="lists of 'tokens' vary in length"):
        back = load(path)
    assert back.schema["tokens"] == Field("int64", (None,))
    assert [row.tolist() for row in each(back, "tokens")] == [own or [] for own in tokens]


@pytest.mark.parametrize(
    ("files", "field"),
    [
        ([[[], []], [[1, 2], [3, 4]], [[0.5]]], Field("float64", (None,))),
        ([[[[1, 2]], None], [[]], [None], [[[3, 4], [5, 6]]]], Field("int64", (None, 2))),
        ([[[[], []]], [[[1], [2]]]], Field("int64", (2, None))),
        ([[[None]], [[1, None, 2]]], Field("float64", (None,))),
    ],
)
def test_lists_may_differ_only_between_batches(tmp_path, load, files, field):
    (tmp_path / "set").mkdir()
    for name, rows in enumerate(files):
        lines = [json.dumps({"obs": row}) for row in rows]
        (tmp_path / "set" / f"{name}.jsonl").write_text("\n".join(lines))
    back = load(tmp_path / "set")
    assert back.schema["obs"] == field
    for got, row in zip(each(back, "obs"), (row for rows in files for row in rows), strict=True):
        assert_array_equal(got, np.array(row, float) if row else got[:0])
        assert len(got) == len(row or [])


def test_a_split_whose_lists_happen_to_be_alike(tmp_path, load):
    for split, rows in {"test": [[7, 8]], "train": [[1], [2, 3, 4]]}.items():
        (tmp_path / "set" / split).mkdir(parents=True)
        pq.write_table(pa.table({"obs": rows}), tmp_path / "set" / split / "0.parquet")
    assert [row.tolist() for row in each(load(tmp_path / "set"), "obs")] == [[7, 8], [1], [2, 3, 4]]


def test_resets_are_found_by_a_ragged_next_obs(tmp_path, load):
    steps = [([1], [1, 2]), ([1, 2], [3, 4.5]), ([9], [9, 9]), ([9, 9], [0, 0])]
    lines = [json.dumps({"obs": obs, "next_obs": later, "done": 0}) for obs, later in steps]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert load(tmp_path / "a.jsonl").episode_table()["length"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"obs": [[1], [2]]}, {"obs": [[1], [2, 3]]}], r"varying length, as in \[\[1\], \[2, 3"),
        ([{"obs": [1], "done": [0]}, {"obs": [1, 2], "done": [0, 1]}], "'done' has lists of"),
        ([{"obs": [0.5]}, {"obs": [1, 2**53 + 1]}], "9007199254740993.* in data row 2"),
    ],
)
def test_lists_that_no_field_holds_are_refused(tmp_path, load, rows, message):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(DatasetError, match=message):
        load(tmp_path / "a.jsonl")
