"""Mixes of stores that differ, and mixes of mixes."""

import os
import pickle
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Data

from diskreplay import Batch, Field, NotEnoughDataError, ReplayBuffer, SchemaError, merge, mix

HIGH = 1 << 48


def arm(buffer, start=0, count=12):
    """Three joints, in episodes of 4. Every value is the row's number."""
    n = np.arange(start, start + count, dtype="f4")
    obs = {"wrist": n, "note": [f"arm {i:.0f}" for i in n]}
    buffer.extend(obs=obs, action=np.stack([n] * 3, 1), reward=n, done=n % 4 == 3)
    buffer.attrs["fps"] = 30
    return buffer


def pusher(buffer, start=100, count=6):
    """Two joints, in episodes of 3."""
    n = np.arange(start, start + count)
    said = [f"pusher {i}" for i in n]
    buffer.extend(top=n, said=said, move=np.stack([n] * 2, 1), reward=n * 1.0, done=n % 3 == 0)
    buffer.attrs["fps"] = 10
    return buffer


def of_arm(batch):
    return {"n": batch["obs"]["wrist"], "text": batch["obs"]["note"], "act": batch["action"]}


def of_pusher(batch):
    move = np.asarray(batch["move"], "f4")
    action = np.concatenate([move, move[..., :1]], -1)
    return {"n": np.asarray(batch["top"], "f4"), "text": batch["said"], "act": action}


def check(batch):
    numbers = batch["n"].tolist()
    assert numbers == (batch.ids % HIGH + 100 * batch.source).tolist()
    assert batch["text"] == [f"{'pusher' if n >= 100 else 'arm'} {n:.0f}" for n in numbers]
    assert (batch["act"].reshape(len(numbers), -1)[:, 0] == batch["n"]).all()
    return numbers


@pytest.fixture
def robots(new):
    return mix([arm(new(16)).map(of_arm), pusher(new()).map(of_pusher)])


def test_unlike_stores_keep_their_order_and_attributes(robots):
    assert check(robots[:]) == [*range(12), *range(100, 106)]
    assert check(robots.read([HIGH + 1, 5, HIGH, 5])) == [101, 5, 100, 5]
    assert check(robots[13:15]) == [101, 102] and robots[-1]["text"] == "pusher 105"
    assert robots[:0]["act"].shape == (0, 3)
    assert set(check(pickle.loads(pickle.dumps(robots)).sample(500))) == set(check(robots[:]))
    [collated] = DataLoader(robots, 3, sampler=[13, 2, 17])
    assert collated["text"] == ["pusher 101", "arm 2", "pusher 105"]
    assert check(robots.where(rows=lambda rows: rows["reward"] % 100 == 1)[:]) == [1, 101]
    train, validation = robots.split(0.5)
    assert sorted(check(train[:]) + check(validation[:])) == check(robots[:])


def test_unlike_stores_have_priorities_statistics_and_copies(robots, tmp_path):
    view = robots.prioritized(alpha=1)
    view.update(robots[:].ids, 0)
    view.update([3, HIGH + 2], [1, 4])
    batch = view.sample(200, beta=1)
    assert set(zip(check(batch), batch.weights.tolist(), strict=True)) == {(3, 1), (102, 0.25)}
    assert robots.stats("n")["mean"] == pytest.approx(np.mean(check(robots[:])))
    with merge(robots, tmp_path / "one", attrs={"fps": 10}, output="numpy") as merged:
        assert merged[:]["text"] == robots[:]["text"]


def test_a_store_may_fill_or_wrap_after_it_is_mixed(new):
    ring, later = arm(new(16)), new()
    view = mix([ring.map(of_arm), later.map(of_pusher)], [1, 3])
    assert max(check(view.sample(8))) < 12
    arm(ring, 12), pusher(later)
    numbers = check(view.sample(400))
    assert set(numbers) == {*range(8, 24), *range(100, 106)} and sum(n > 99 for n in numbers) == 300


def test_offsets_and_kinds_of_item_may_differ(new):
    fast, slow = arm(new()), pusher(new())
    chunks = slow.windows({"move": [0, 1]}).map(
        lambda batch: of_pusher(batch) | {"real": batch.masks["move"]}
    )
    spaced = fast.windows({"action": [0, 3]}).map(
        lambda batch: of_arm(batch) | {"real": batch.masks["action"]}
    )
    batch = mix([spaced, chunks]).read([HIGH + 1, 0, HIGH + 2, 1])
    assert batch["act"][..., 0].tolist() == [[101, 102], [0, 3], [102, 102], [1, 3]]
    assert batch["real"][:, 1].tolist() == [True, True, False, False] and check(batch)
    pairs = fast.sequences(2).map(lambda batch: {"x": batch["reward"]})
    stacks = fast.transitions(stack={"obs/wrist": 2}).map(lambda b: {"x": b["obs"]["wrist"]})
    batch = mix([pairs, stacks]).read([HIGH + 2, 2])
    assert batch["x"].tolist() == [[1, 2], [2, 3]] and batch.mask is batch.discount is None
    with pytest.raises(SchemaError, match=r"views 0 and 1 .* batch.mask is bool \[B, 2\] in one"):
        mix([fast.sequences(2, keys="reward").map(as_x), stacks])[:]


def as_x(batch):
    batch["x"] = batch.pop("reward")
    return batch


def test_windows_of_one_length_mix_with_no_map_and_renamed_fields_keep_their_masks(new):
    store = arm(new())
    near, far = (store.windows({"reward": [0, n]}, keys="reward") for n in (1, 3))
    renamed = store.windows({"obs": [0, 2]}).map(lambda batch: {"reward": batch["obs"]["wrist"]})
    batch = mix([near, far, renamed]).read([2 * HIGH + 2, HIGH + 1, 1])
    assert batch["reward"].tolist() == [[2, 3], [1, 3], [1, 2]]
    assert batch.masks["reward"][:, 1].tolist() == [False, False, True]
    [collated] = DataLoader(mix([near, far]), 2, sampler=[12, 0])
    assert collated["reward"].tolist() == [[0, 3], [0, 1]]
    assert mix([near, far]).read([HIGH, 0])["reward"].tolist() == [[0, 3], [0, 1]]


def test_episodes_and_ragged_fields_are_padded_to_the_widest(new):
    views = [
        arm(new()).episodes().map(lambda batch: {"r": batch["reward"]}),
        pusher(new(), 1).episodes().map(lambda batch: {"r": batch["top"].astype("f4")}),
    ]
    batch = mix(views).read([HIGH + 3, 4])
    assert batch["r"].tolist() == [[4, 5, 6, 0], [4, 5, 6, 7]]
    assert batch.mask.sum(1).tolist() == [3, 4]
    one, other = (new(fields={name: Field("i8", (None,))}) for name in ("tokens", "words"))
    one.extend(tokens=[[1], [2, 2]])
    other.add(words=[3, 3, 3], extra=0)
    batch = mix([one, other.map(lambda batch: {"tokens": batch["words"]})])[[0, 2, 1]]
    assert batch["tokens"].tolist() == [[1, 0, 0], [3, 3, 3], [2, 2, 0]]
    assert batch.lengths["tokens"].tolist() == [1, 3, 2]


def test_graphs_of_unlike_stores_are_joined_in_order(new):
    def graph(nodes, **more):
        edges = torch.tensor([[0], [nodes - 1]])
        return Data(x=torch.full((nodes, 1), float(nodes)), edge_index=edges, **more)

    def looped(batch):
        batch["net"].edge_index = batch["net"].edge_index.repeat(1, 2)
        return {"g": batch["net"]}

    one, other, wide = (new(output="torch") for _ in range(3))
    one.extend(g=[graph(2), graph(3)])
    other.add(net=graph(4), extra=1)
    wide.add(g=graph(2, pos=torch.zeros(2, 3)))
    batch = mix([one, other.map(lambda batch: {"g": batch["net"]})])[[1, 2, 0]]
    assert batch["g"].x.flatten().tolist() == [3] * 3 + [4] * 4 + [2] * 2
    assert batch["g"].edge_index.tolist() == [[0, 3, 7], [2, 6, 8]]
    other.add(net=graph(2), extra=1)
    assert other.map(looped)[0]["g"].edge_index.tolist() == [[0, 0], [3, 3]]
    with pytest.raises(SchemaError, match=r"'g' is a graph of .*pos"):
        mix([one, wide.map(lambda batch: batch)])[:]
    with pytest.raises(SchemaError, match="'edge_index' was added or has changed its size"):
        mix([one, other.map(looped)])[:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b | {"act": b["act"][:, :2]}, r"'act' is float32 \[B, 3\] in view 0, .*2\] in"),
        (lambda b: b | {"n": b["n"].astype("f8")}, "views 0 and 2 .*'n' is .*float64"),
        (lambda b: b | {"more": b["n"]}, "'more' is missing in view 0"),
        (lambda b: b | {"text": "push"}, "'text' is a list in view 0, and the one value 'push'"),
        (lambda b: b | {"n": b["n"][:1]}, "view 2 must give 'n' a value for each of its 6 items"),
    ],
)
def test_a_mismatch_names_the_view_and_the_field(new, change, message):
    good = arm(new()).map(of_arm)
    with pytest.raises(SchemaError, match=message):
        mix([good, good, pusher(new()).map(of_pusher).map(change)])[:]


def test_views_must_agree_though_they_never_share_a_batch(new):
    def action(batch):
        return {"act": batch.get("action", batch.get("move")), "mean": batch["reward"].mean()}

    view = mix([arm(new()).map(action), pusher(new()).map(action)])
    assert view[0]["act"].shape == (3,)
    for _ in range(2):
        with pytest.raises(SchemaError, match=r"views 0 and 1 .* on \['act'"):
            view[-1]


def test_views_still_agree_after_all_their_stores_gain_a_field(new):
    stores = arm(new()), arm(new())
    view = mix([store.map(lambda batch: batch) for store in stores])
    assert "more" not in view[0]
    for store in stores:
        store.add_field("more", Field("i8"), fill=3)
    assert view[-1]["more"] == 3


def test_maps_get_all_the_padding_and_may_mark_it(new):
    def marked(name):
        return lambda batch: {"t": np.where(batch[name] == 0, -100, batch[name])}

    one, other = (new(fields={name: Field("i8", (None,))}) for name in ("tokens", "words"))
    one.extend(tokens=[[1], [2, 2]], said=["a", "b"], done=[True, True])
    other.extend(words=[[3, 3, 3], [4]], said=["c", "d"], done=[False, True])
    ragged = mix([one.map(marked("tokens")), other.map(marked("words"))])
    assert ragged[0]["t"].tolist() == [1] and ragged[2]["t"].tolist() == [3, 3, 3]
    assert ragged[1:3]["t"].tolist() == [[2, 2, -100], [3, 3, 3]]
    views = [s.episodes().map(lambda b: {"pad": ~b.mask, "said": b["said"]}) for s in (one, other)]
    batch = mix(views)[1:]
    assert batch["pad"].tolist() == [[False, True], [False, False]]
    assert batch["said"] == [["b", ""], ["c", "d"]]


def test_ids_follow_a_map_that_reorders_its_batch(new):
    backwards = arm(new()).map(lambda batch: batch[::-1]).map(of_arm)
    assert check(mix([backwards, pusher(new()).map(of_pusher)])[[0, 12, 1]]) == [1, 100, 0]


def test_objects_that_cannot_be_joined_are_refused(new):
    def both(function):
        return mix([store.map(function) for store in (arm(new()), pusher(new()))])[[0, 12]]

    with pytest.raises(SchemaError, match="view 0 gives a SimpleNamespace, which cannot be joined"):
        both(lambda batch: SimpleNamespace(n=0 * batch.ids))
    named = both(lambda b: namedtuple("Named", "text")(np.array([f"{b.ids[0]}"])))
    assert named.text.tolist() == ["0", str(HIGH)]


def test_maps_may_give_tuples(new):
    views = [arm(new()).map(of_arm), pusher(new()).map(of_pusher)]
    numbers, text = mix([view.map(lambda b: (b["n"], b["text"])) for view in views])[[12, 1]]
    assert (numbers.tolist(), text) == ([100, 1], ["pusher 100", "arm 1"])


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(
    ("inner", "outer", "before", "after"),
    [
        ([1, 3], [1, 1], [1 / 2, 0, 1 / 2], [1 / 8, 3 / 8, 1 / 2]),
        (None, [3, 1], [3 / 4, 0, 1 / 4], [3 / 16, 9 / 16, 1 / 4]),
        ([1, 1], None, [1 / 3, 0, 2 / 3], [1 / 3, 1 / 3, 1 / 3]),
        ([0, 1], [1, 1], [0, 0, 1], [0, 1 / 2, 1 / 2]),
        (None, None, [1 / 3, 0, 2 / 3], [1 / 6, 1 / 2, 1 / 3]),
    ],
)
def test_an_inner_mix_divides_its_share(new, inner, outer, before, after, prioritized):
    later = new()
    view = mix([mix([arm(new(), 0, 4), later], inner), arm(new(), 0, 8)], outer)
    view = view.prioritized() if prioritized else view
    for shares in (before, after):
        sources = view.sample(20_000).source
        assert np.bincount(sources, minlength=3) / 20_000 == pytest.approx(shares, abs=0.015)
        arm(later)


def test_statistics_count_nested_views_by_their_shares_now(new):
    inner = mix([arm(new(), 0, 1), arm(new(), 9, 3)])
    assert mix([inner, arm(new(), 20, 1)], [1, 1]).stats("reward")["mean"] == pytest.approx(13.75)


def test_nested_mixes_refuse_what_flat_ones_do(new):
    store = arm(new())
    with pytest.raises(NotEnoughDataError):
        mix([mix([new(), store], [1, 0]), new()]).sample(1)
    with pytest.raises(ValueError, match="steps="):
        mix([mix([store, store], [1, 2]), store]).loader(2)
    with pytest.raises(SchemaError, match="view 1 has nan"):
        mix([store, store], [1, np.nan])
    with pytest.raises(ValueError, match="at most 32 deep"):
        for _ in range(33):
            store = mix([store])


def test_an_inner_mix_is_mapped_as_it_is_alone(new, robots):
    def tagged(batch):
        check(batch)
        return batch | {"n": batch["n"] + np.array([1000, 2000], "f4")[batch.source]}

    view = mix([arm(new()).map(of_arm), robots.map(tagged)]).map(lambda b: b | {"n": -b["n"]})
    ids = [2 * HIGH + 1, 7, HIGH + 2, 2 * HIGH]
    for own in (view, pickle.loads(pickle.dumps(view))):
        batch = own.read(ids)
        assert batch["n"].tolist() == [-2101, -7, -1002, -2100]
        assert (batch.ids.tolist(), batch.source.tolist()) == (ids, [2, 0, 1, 2])


def test_like_views_with_one_function_are_mapped_in_one_call(new):
    calls = []

    def counted(batch):
        calls.append(len(batch.ids))
        return {"n": batch["reward"]}

    batch = mix([arm(new()).map(counted) for _ in range(3)])[::12]
    assert calls == [3] and batch.source.tolist() == [0, 1, 2]


def test_a_mix_locates_shifts_and_lists_its_episodes(new):
    first, second = arm(new()), pusher(new(), 1)
    first.label([4], task="lift")
    second.label([0, 3], good=[True, False])
    view = mix([first.map(of_arm), mix([new(), second.map(of_pusher)])])
    found = view.locate([[2 * HIGH + 4, 7, -1]])
    assert found["episode"].tolist() == [[2 * HIGH + 3, 4, -1]]
    assert (found["step"].tolist(), found["remaining"].tolist()) == ([[1, 3, -1]], [[1, 0, -1]])
    shifted = view.shift([[2 * HIGH + 4], [4], [9 * HIGH]], [-1, 2])
    assert shifted.tolist() == [[2 * HIGH + 3, -1], [-1, 6], [-1, -1]]
    with pytest.raises(KeyError, match=str(HIGH)):
        view.locate([0, HIGH])
    table = view.episode_table()
    assert table["id"].tolist() == [0, 4, 8, 2 * HIGH, 2 * HIGH + 3]
    assert table["source"].tolist() == [0, 0, 0, 2, 2]
    assert table["task"].tolist() == ["", "lift", "", "", ""]
    assert view.where(episodes=table["good"])[:]["n"].tolist() == [1, 2, 3]
    second.label([0], task=1.5)
    with pytest.raises(SchemaError, match=r"views 0 and 2 .* 'task'"):
        view.episode_table()


def test_a_state_loads_when_actors_have_come_and_gone(new):
    def learner(*stores):
        readers = [ReplayBuffer(own.path, mode="r", output="numpy") for own in stores]
        return mix(readers).prioritized(alpha=1)

    gone, kept, come = arm(new(), 0, 4), arm(new(), 4, 4), arm(new(), 8, 1)
    before = learner(gone, kept)
    before.update(before[:].ids, [9, 9, 9, 9, 0, 0, 3, 0])
    after = learner(kept, come)
    after.load_state_dict(before.state_dict())
    counts = np.bincount(after.sample(8000)["reward"].astype(int))
    assert np.flatnonzero(counts).tolist() == [6, 8]
    assert counts[6] / 8000 == pytest.approx(0.75, abs=0.02)
    with pytest.raises(ValueError, match="other stores"):
        learner(come).load_state_dict(before.state_dict())


def test_depth_images_and_packed_fields_are_joined(new):
    one, other = (new(fields={n: Field("i8", (None,))}, output="torch") for n in ("ids", "words"))
    one.extend(ids=[[1], [2, 2]], depth=np.full((2, 2), 7, "u2"))
    other.extend(words=[[3, 3, 3]], far=np.full((1, 2), 9, "u2"))
    renamed = other.packed().map(lambda batch: {"ids": batch["words"], "depth": batch["far"]})
    batch = mix([one.packed(), renamed])[[1, 2, 0]]
    assert batch["ids"].tolist() == [2, 2, 3, 3, 3, 1]
    assert batch.offsets["ids"].tolist() == [0, 2, 5, 6]
    assert batch["depth"][:, 0].tolist() == [7, 9, 7]


def test_labels_weights_and_row_ids_follow_their_items(new):
    def common(name):
        return lambda batch: {"n": np.asarray(batch[name], "f4"), "task": batch["task"]}

    first, second = arm(new()), pusher(new())
    first.label([0, 4, 8], task=["a", "b", "skip"])
    second.label([0, 3], task=["c", "d"])
    pairs = (first, "reward"), (second, "top")
    views = [own.sequences(4, partial=True, keys=[n, "task"]).map(common(n)) for own, n in pairs]
    view = mix([mix(views[:1]), mix(views[1:]).map(lambda batch: batch)], [1, 1])
    batch = view.weighted(lambda table: 1.0 * (table["task"] != "skip")).sample(200)
    tasks = dict(zip([*range(8), *range(100, 106)], "aaaabbbbcccddd", strict=True))
    assert batch["task"] == [tasks[n] for n in batch["n"][:, 0]] and batch.source.sum() == 100
    source = batch.source[:, None]
    assert (batch.row_ids == np.where(batch.mask, batch["n"] + source * (HIGH - 100), -1)).all()


@pytest.mark.parametrize("early", ["none", "one", "both", "inner", "outer"])
def test_a_loader_runs_each_function_where_it_was_asked_to(new, early):
    def noting(name, function):
        def noted(batch):
            where = np.full(len(batch.ids), os.getpid() != trainer)
            return function(batch) | {name: where}

        return noted

    trainer, level = os.getpid(), ["none", "one", "both", "inner", "outer"].index(early)
    arms = arm(new()).map(noting("own", of_arm), workers=level == 2)
    pushers = pusher(new()).map(noting("own", of_pusher), workers=level in (1, 2))
    inner = mix([arms, pushers]).map(noting("inner", Batch.copy), workers=level == 3)
    late = arms.map(lambda batch: batch | {"inner": np.zeros(len(batch["n"]), bool)})
    view = mix([inner, late]).map(noting("outer", Batch.copy), workers=level == 4)
    batches = list(view.loader(10, num_workers=1, seed=0))
    assert sorted(id for batch in batches for id in batch.ids) == view[:].ids.tolist()
    for batch in batches:
        held = batch[batch.source < 2]
        check(held)
        assert (held["own"] == ((level > 1) | (held.source == 1) & (level == 1))).all()
        assert (held["inner"] == (level > 2)).all() and (batch["outer"] == (level > 3)).all()


def test_each_function_gets_the_nesting_of_its_own_store(new):
    flat, nested = new(), new()
    flat.add({"obs/pos": 1})
    nested.add(obs={"pos": 2})
    assert mix([flat, nested]).map(Batch.copy)[:]["obs/pos"].tolist() == [1, 2]
    unnested = nested.map(lambda batch: {"obs/pos": batch["obs"]["pos"]})
    assert mix([flat, unnested])[:]["obs/pos"].tolist() == [1, 2]


def test_hindsight_and_queues_work_on_unlike_stores(new):
    def view(name, start):
        store, n = new(), np.arange(start, start + 3.0)
        obs = {name: n, "goal": 0 * n}
        store.extend(obs=obs, next_obs=obs | {name: n + 1}, reward=n, done=n == n[-1])
        relabeled = store.transitions().hindsight(f"obs/{name}", "obs/goal", **final)
        return relabeled.map(lambda batch: {"goal": batch["obs"]["goal"]})

    final = {"share": 1, "strategy": "final"}
    both = mix([view("hand", 10), view("puck", 20)])
    assert both[[4, 0, 3]]["goal"].tolist() == [23, 13, 23]
    assert sorted(next(iter(both.loader(6, follow=True)))["goal"]) == [13] * 3 + [23] * 3
    assert both.to_pandas()["goal"].tolist() == [13] * 3 + [23] * 3


def test_a_batch_that_happens_to_be_of_like_stores_keeps_its_order_and_weights(new):
    def shifted(key, by):
        (buffer := new()).extend({key: np.arange(10.0)})
        return buffer.map(lambda batch: {"n": batch[key] + by})

    view = mix([shifted("x", 0), shifted("x", 100), shifted("y", 200)])
    batch = view.read(ids := [HIGH + 3, 5, 5, 1])
    assert (batch["n"].tolist(), batch.ids.tolist()) == ([103, 5, 5, 1], ids)
    view = view.prioritized(1)
    view.update(view[:].ids, 0)
    view.update([0, 1], [1, 4])
    batch = view.sample(50, beta=1)
    assert batch.weights.tolist() == [0.25 if id else 1 for id in batch.ids]
