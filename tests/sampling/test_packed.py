"""Values of varying size: their sizes, packed batches, parts of batches of graphs, statistics."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Data

from diskreplay import Batch, Field, SchemaError, inspection, mix
from tests.fields.graph_cases import (
    MAKERS,
    assert_batch,
    assert_same,
    bipartite,
    hetero,
    motley,
    odd,
    plain,
)

LENGTHS = [3, 0, 5, 1, 2, 4, 6]
EPISODES = [[0, 1, 2, 3], [4, 5, 6]]


def tokens(id):
    return [100 * id + n for n in range(LENGTHS[id])]


def joined(ids):
    return [token for id in ids for token in tokens(id)]


def graph(id):
    x = torch.tensor([[id, n] for n in range(id + 1)], dtype=torch.float32)
    return Data(x=x, edge_index=torch.tensor([[0, id], [id, id]]), y=id, name=f"g{id}")


def filled(new, **options):
    buffer = new(
        fields={"obs/mask": Field("int64", (None,), **options.pop("field", {}))}, **options
    )
    for id in range(len(LENGTHS)):
        obs = {"mask": tokens(id), "graph": graph(id)}
        buffer.add(obs=obs, reward=float(id), terminated=id in (3, 6))
    return buffer


@pytest.fixture(params=[{"output": "torch"}, {"field": {"compress": True}}], ids=str)
def buffer(new, request):
    return filled(new, **request.param)


# Each view, and the rows whose `obs` each of its items holds.
VIEWS = {
    "steps": (lambda b: b.steps(), [[id] for id in range(7)]),
    "n-step": (lambda b: b.transitions(2), [[id] for id in range(7)]),
    "episodes": (lambda b: b.episodes(), EPISODES),
    "sequences": (
        lambda b: b.sequences(2, burn_in=1, partial=True),
        [[0, 1], [0, 1, 2], [1, 2, 3], [2, 3], [4, 5], [4, 5, 6], [5, 6]],
    ),
    "stack": (lambda b: b.steps(stack=2), [[0, 0], [0, 1], [1, 2], [2, 3], [4, 4], [4, 5], [5, 6]]),
    "zeros": (
        lambda b: b.steps(stack=2, pad="zeros"),
        [[0], [0, 1], [1, 2], [2, 3], [4], [4, 5], [5, 6]],
    ),
}


@pytest.mark.parametrize(("make", "rows"), VIEWS.values(), ids=VIEWS)
def test_a_packed_batch_and_its_parts_hold_what_sizes_says(buffer, make, rows):
    view = make(buffer).packed()
    sizes = view.sizes("obs/mask")
    assert sizes.dtype == np.int64 and sizes.tolist() == [len(joined(own)) for own in rows]
    assert view.sizes("obs/graph").tolist() == [sum(own) + len(own) for own in rows]
    for key in (slice(None), slice(1, 2), slice(None, None, -1), [1, 0, 1], []):
        positions = np.arange(len(rows))[key]
        ids = [id for position in positions for id in rows[position]]
        for batch in (view[key], view[:][key], view[:].to("cpu")[key]):
            assert batch["obs/mask"].tolist() == joined(ids)
            assert batch.offsets["obs/mask"].tolist() == [0, *sizes[positions].cumsum()]
            assert batch.lengths["obs/mask"].sum() == len(joined(ids))
            assert [one.to_dict().keys() for one in batch["obs/graph"].to_data_list()] == [
                graph(id).to_dict().keys() for id in ids
            ]
            read = view[key]["obs/graph"]
            for name in ("x", "edge_index", "y", "batch", "ptr"):
                assert batch["obs/graph"][name].tolist() == read[name].tolist()
            assert batch["obs/graph"].name == [f"g{id}" for id in ids]


@pytest.mark.parametrize(("make", "rows"), VIEWS.values(), ids=VIEWS)
def test_an_item_is_the_same_with_a_map_and_in_a_stock_loader(buffer, make, rows):
    view = make(buffer).packed()
    (loaded,) = DataLoader(view, len(view), collate_fn=list)
    for position, own in enumerate(rows):
        items = view[position], view.map(Batch.copy)[position], loaded[position]
        assert [item["obs"]["mask"].tolist() for item in items] == [joined(own)] * 3
        if len(max(rows, key=len)) > 1:
            lengths = items[0]["_lengths"]["obs/mask"].tolist()
            for item in items:
                assert item["_offsets"]["obs/mask"].tolist() == [0, *np.cumsum(lengths)]


@pytest.mark.parametrize("name", VIEWS)
def test_statistics_count_each_real_entry(buffer, name):
    make, rows = VIEWS[name]
    ids = [id for own in rows for id in (own[-1:] if name in ("stack", "zeros") else own)]
    x = torch.cat([graph(id).x for id in ids]).double().numpy()
    for view in (make(buffer), make(buffer).packed(), make(buffer).packed().map(Batch.copy)):
        assert view.stats("obs/mask")["mean"] == pytest.approx(np.mean(joined(ids)))
        found = view.stats("obs/graph.x", [0.3])
        assert np.allclose(found["std"], x.std(0))
        assert np.allclose(found["quantiles"], np.quantile(x, [0.3], axis=0))
        assert view.stats("obs/graph.edge_index")["max"].tolist() == [6, 6]


def test_statistics_agree_with_the_command_and_follow_a_map(buffer):
    def doubled(batch):
        batch["obs/graph"].x *= 2
        batch.offsets["twice"] = batch.offsets["obs/mask"]
        return batch | {"twice": 2 * batch["obs/mask"]}

    fields = inspection.stats(buffer)["fields"]
    for key in ("obs/mask", "obs/graph.x", "obs/graph.edge_index", "obs/graph.y"):
        assert buffer.stats(key)["mean"].mean() == pytest.approx(fields[key]["mean"])
    view = buffer.packed().map(doubled)
    assert view.stats("obs/graph.x")["max"].tolist() == [12, 12]
    assert view.stats("twice")["max"] == 1210
    with pytest.raises(SchemaError, match=r"attributes \['edge_index', 'x', 'y'\]"):
        buffer.stats("obs/graph")
    with pytest.raises(SchemaError, match=r"no field 'reward\.x'"):
        buffer.stats("reward.x")


@pytest.mark.parametrize("make", MAKERS)
def test_a_part_of_a_batch_of_graphs_is_what_reading_its_ids_gives(new, make):
    buffer, graphs = new(), [make(seed) for seed in range(9)]
    for own in graphs:
        if make is odd:
            own.clock = own.clock.round()  # Taking off a float increment is otherwise not exact.
        elif make is motley:
            del own.mixed  # A part keeps the dtype that the whole batch needed.
    buffer.extend(state=graphs)
    batch = buffer[:]
    for key in (slice(3), slice(2, 7), slice(8, 9), [7, 0, 7, 3], [1, 3, 2, 4]):
        ids = batch.ids[key]
        assert_batch(batch[key]["state"], [graphs[id] for id in ids])
        assert_same(batch[key][::-1]["state"][0], buffer.read(ids[::-1])["state"][0])
    assert_batch(batch["state"], graphs)


def test_sizes_and_packing_follow_written_values(buffer):
    view = buffer.episodes().packed()
    buffer.add_field("extra", Field("int64", (None,)), fill=[7])
    assert view.sizes("extra").tolist() == [4, 3]
    buffer.write([1, 6], extra=[[], [1, 2, 3]], **{"obs/mask": [[9, 9], []]})
    assert view.sizes("extra").tolist() == [3, 5] and view.sizes("obs/mask").tolist() == [11, 6]
    assert view[:]["extra"].tolist() == [7] * 5 + [1, 2, 3]
    assert view[:]["obs/mask"].tolist() == [*tokens(0), 9, 9, *joined([2, 3, 4, 5])]


def test_packed_rows_are_stored_again_as_they_were(new, buffer):
    view, copies = buffer.packed(), [new(), new(), new()]
    copies[0].extend(view[:])
    for episode in buffer.episodes().packed():
        copies[1].extend(episode)
    copies[2].extend(view)
    for copy in copies:
        assert [item["obs"]["mask"].tolist() for item in copy] == list(map(tokens, range(7)))
    with pytest.raises(SchemaError, match="a map of packed batches"):
        new().extend(view.map(Batch.copy))
    with pytest.raises(SchemaError, match="one episode"):
        new().extend(buffer.sequences(2, keys="obs/mask").packed()[:])


def test_a_mix_with_a_map_for_each_view_and_workers(new):
    first, second = filled(new, output="torch"), filled(new, output="torch")

    def negated(batch):
        return batch | {"obs": batch["obs"] | {"mask": -batch["obs/mask"]}}

    view = mix([first.episodes(), second.episodes().map(negated)]).packed()
    assert view.sizes("obs/mask").tolist() == [9, 12, 9, 12]
    for batch in view.loader(5, steps=3, num_workers=1):
        rows = [EPISODES[id % 2**48 > 0] for id in batch.ids.tolist()]
        signs = (1 - 2 * batch.source).tolist()
        wanted = [[sign * t for t in joined(own)] for sign, own in zip(signs, rows, strict=True)]
        parts = batch["obs/mask"].tensor_split(batch.offsets["obs/mask"][1:-1])
        assert [part.tolist() for part in parts] == wanted
    with pytest.raises(SchemaError, match="packed"):
        mix([first.packed(), second])


def test_what_cannot_be_packed_measured_or_cut_is_refused(new, buffer):
    other = new(fields={"pairs": Field("int64", (2, None))})
    other.add(pairs=np.ones((2, 3), int))
    assert other.sizes("pairs").tolist() == [3]
    with pytest.raises(SchemaError, match="'pairs' has shape"):
        other.packed()
    for key in ("reward", "obs", "absent"):
        with pytest.raises(SchemaError, match=f"'{key}' has no sizes"):
            buffer.sizes(key)
    batch = buffer.packed()[:]
    with pytest.raises(SchemaError, match=r"batch.offsets\['labels'\]"):
        (batch | {"labels": batch["obs/mask"]})[:2]
    with pytest.raises(SchemaError, match="entries for 1 items"):
        buffer.packed().map(lambda batch: {"tokens": batch["obs/mask"]})[0]
    batch["obs/graph"].edge_index = batch["obs/graph"].edge_index[:, :3]
    with pytest.raises(SchemaError, match="has changed its size"):
        batch[:2]
    assert new().sizes("tokens").tolist() == []


@pytest.fixture(params=["numpy", "torch"])
def even(new, request):
    """As many tokens as rows, so no length tells what is packed."""
    buffer = new(fields={"obs/tokens": Field("int64", (None,))}, output=request.param)
    buffer.extend(obs={"tokens": [[1, 2, 3], [], [], [4]]}, reward=[2.0, 4.0, 6.0, 8.0])
    return buffer.packed()


def scaled(batch):
    batch.offsets["twice"] = batch.offsets["obs/tokens"]
    tokens = batch["obs/tokens"]
    return batch | {"obs/tokens": tokens + 1, "twice": 2 * tokens, "half": batch["reward"] / 2}


def test_as_many_tokens_as_items_are_cut_by_their_offsets(new, even):
    view = even.map(scaled)
    mixed = mix([view, even.map(lambda batch: scaled(batch))])
    batches = [view[:], scaled(even[:]).to("cpu"), mixed[:], *mixed.loader(8, shuffle=False)]
    for part in (batch[:2] for batch in batches):
        assert part["obs/tokens"].tolist() == [2, 3, 4] and part["twice"].tolist() == [2, 4, 6]
        assert part["half"].tolist() == [1, 2]
    (items,) = DataLoader(view, 4, collate_fn=list)
    (copy := new()).extend(view[:])
    for rows in (items, copy):
        assert [row["twice"].tolist() for row in rows] == [[2, 4, 6], [], [], [8]]
    with pytest.raises(SchemaError, match="'x' has 3 entries for 1 items"):
        even.map(lambda batch: {"x": batch["obs/tokens"]}).to_pandas()


def test_a_map_that_a_mix_shares_gets_as_many_tokens_as_items_in_one_batch(even):
    def with_starts(batch):
        return batch | {"starts": batch.offsets["obs/tokens"]}

    assert mix([even.map(with_starts)] * 2)[:]["starts"].tolist() == [0, 3, 3, 3, 4, 7, 7, 7, 8]


@pytest.mark.parametrize("make", [plain, bipartite, hetero])
def test_edges_that_were_moved_across_graphs_are_not_cut(new, make):
    def reverse(batch):
        edges = batch["state"].edge_stores[-1]
        edges.edge_index = edges.edge_index.flip(1)
        return batch

    buffer = new()
    buffer.extend(state=[make(seed) for seed in range(1, 9)])
    view = buffer.map(reverse)
    for cut in (
        lambda: view[:][:4],
        lambda: view[:][[6, 1, 0]],
        lambda: view.__getitems__(list(range(8))),
        lambda: new().extend(view[:]),
    ):
        with pytest.raises(SchemaError, match="not among their own graph's nodes"):
            cut()


def test_nodes_that_were_moved_across_graphs_are_not_cut(new):
    (buffer := new()).extend(cloud=[Data(pos=torch.full((n, 1), n)) for n in (1, 2, 3)])
    cloud = (batch := buffer[:])["cloud"]
    cloud.pos, cloud.batch = cloud.pos.flip(0), cloud.batch.flip(0)
    for cut in (lambda: batch[:1], lambda: new().extend(batch)):
        with pytest.raises(SchemaError, match="not in the order of their graphs"):
            cut()


def test_a_field_that_a_map_has_pooled_is_cut_once_its_offsets_are_deleted(even):
    def pooled(batch):
        sums = np.append(0, np.asarray(batch["obs/tokens"]).cumsum())
        return batch | {"obs/tokens": np.diff(sums[np.asarray(batch.offsets["obs/tokens"])])}

    def stated(batch):
        del batch.offsets["obs/tokens"]
        return batch

    with pytest.raises(SchemaError, match="delete them if it is no longer packed"):
        even.map(pooled)[:2][:1]
    assert even.map(pooled).map(stated)[:][:2]["obs/tokens"].tolist() == [6, 0]
    totals = [even.map(lambda batch: {"total": pooled(batch)["obs/tokens"]}) for _ in "ab"]
    assert mix(totals)[:][3:5]["total"].tolist() == [4, 6]
