"""`where`, `split` and `map`, alone and chained with the rest."""

import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest
import torch

from diskreplay import NotEnoughDataError, ReplayBuffer, SchemaError, mix


def add_episodes(buffer, first, stop):
    """Episode `n` has the ids `4n` to `4n + 3`, and the return `4n`."""
    ids = np.arange(4 * first, 4 * stop)
    buffer.extend(
        obs={"x": ids * 1.0, "kind": [f"k{id % 3}" for id in ids]},
        reward=ids // 4 * 1.0,
        done=ids % 4 == 3,
    )
    return buffer


@pytest.fixture
def buffer(new):
    return add_episodes(new(), 0, 5)


def ids(view):
    return view[:].ids.tolist()


@pytest.mark.parametrize(
    "episodes",
    [
        [5, 19, 6, 999, -1],
        {4, 16},
        torch.tensor([[7], [17]]),
        [False, True, False, False, True],
        lambda table: np.isin(table["return"], [4, 16]),
    ],
)
def test_episodes_by_any_row_by_mask_or_by_function(buffer, episodes):
    view = buffer.where(episodes=episodes)
    assert ids(view) == [4, 5, 6, 7, 16, 17, 18, 19]
    assert set(view.sample(200).ids.tolist()) == set(ids(view))
    with pytest.raises(KeyError, match="id 8 "):
        view.read([8])


def test_a_function_of_the_table_sees_all_of_it_after_each_change(buffer):
    best = buffer.episodes().where(episodes=lambda table: table["return"] == table["return"].max())
    assert ids(best) == [16]
    add_episodes(buffer, 5, 7)
    assert ids(best) == [24]


def test_rows_are_judged_once_and_only_on_the_fields_asked_for(buffer, monkeypatch):
    judged, read, plain = [], set(), buffer.store.read
    monkeypatch.setattr(buffer.store, "read", lambda *a: (read.update(a[2]), plain(*a))[1])

    def test(rows):
        judged.extend(rows["obs/x"].tolist())
        assert list(rows) == ["obs", "reward", "done"] and "nothing" not in rows
        return rows["obs"]["kind"] == "k1"

    view = buffer.where(rows=test)
    assert ids(view) == [1, 4, 7, 10, 13, 16, 19]
    add_episodes(buffer, 5, 6)
    assert ids(view)[-1] == 22 and read == {"obs/x", "obs/kind"}
    assert judged == [*range(20), 1, *range(20, 24)]  # The oldest kept row, again.


@pytest.mark.parametrize("capacity", [None, 35])
def test_stale_rows_leave_as_a_function_s_threshold_rises(new, capacity):
    buffer = new(capacity)
    fresh = buffer.where(rows=lambda rows: rows["version"] >= now - 2)
    views = fresh, fresh.prioritized(), fresh.where(rows=range(1000))
    for now in (0, 1, 2, 3, 4, 9, 10):
        buffer.extend(version=[now] * 10)
        wanted = ids(buffer.where(rows=lambda rows: rows["version"] >= now - 2))  # noqa: B023
        for view in views:
            assert sorted(view.sample(99, replace=False).ids) == wanted
    assert wanted == list(range(50, 70))


def test_the_rows_of_a_store_that_stands_still_grow_stale_in_a_mix(new):
    (busy := new()).add(version=0)
    (stalled := new()).extend(version=[0, 1])
    fresh = mix([busy, stalled]).where(rows=lambda rows: rows["version"] >= now - 1)
    for now, wanted in [(1, [0, 1, 0, 1]), (2, [1, 2, 1]), (3, [2, 3])]:
        busy.add(version=now)
        for view in (fresh, fresh.prioritized()):
            assert view[:]["version"].tolist() == wanted


def test_a_random_share_of_a_dataset_stays_while_its_mix_gets_rows(new):
    (offline := new()).extend(version=np.zeros(100, int))
    actors, random = [new(), new()], np.random.default_rng(0)
    share = offline.where(rows=lambda rows: random.random(len(rows.ids)) < 0.2)
    fresh = [actor.where(rows=lambda rows: rows["version"] >= now) for actor in actors]
    mixed, chosen = mix([share, *fresh]), share[:].ids.tolist()
    for now in range(1, 9):
        actors[now > 2].add(version=now)
        assert mixed[:].ids[:-1].tolist() == chosen


def test_a_view_in_two_mixes_sees_the_labels_of_each_and_keeps_no_store_open(new):
    own, labelled, other = new(), new(), ReplayBuffer()
    labelled.label(labelled.add(x=0), success=True)
    view = own.where(episodes=lambda table: table["success"])
    first = mix([view, labelled])
    assert len(first) == 1 and len(mix([view, other])) == 0
    own.add(x=1)
    assert len(first) == 1
    store = weakref.ref(other.store)
    del other
    gc.collect()
    assert store() is None


def test_a_function_of_a_mix_takes_a_label_that_one_store_lacks_for_unset(new):
    one, two = new(), new()
    one.label(one.add(x=0, done=True), success=True, score=2.0)
    two.add(x=1, done=True)
    good = mix([two, one]).where(episodes=lambda table: table["success"])
    scored = mix([two, one]).weighted(lambda table: np.nan_to_num(table["score"]))
    assert good[:]["x"].tolist() == [0] and set(scored.sample(20)["x"].tolist()) == {0}
    two.label(0, success=True)
    assert good[:]["x"].tolist() == [1, 0]
    with pytest.raises(SchemaError, match="no column 'sucess'"):
        len(mix([two, one]).where(episodes=lambda table: table["sucess"]))


def test_a_function_that_kept_no_row_is_asked_again_too(new):
    buffer, level = new(), 0
    easy = buffer.where(rows=lambda rows: rows["level"] <= level)
    buffer.extend(level=[1, 2, 1])
    assert ids(easy) == []
    level = 1
    buffer.add(level=3)
    assert ids(easy) == [0, 2]


def above_the_mean(rows):
    return rows["reward"] > rows["reward"].mean()


@pytest.mark.parametrize("test", [above_the_mean, lambda r: r["reward"] == r["reward"].max()])
def test_a_function_that_compares_rows_is_refused_unless_it_gets_them_all(new, test):
    (buffer := new()).extend(reward=[0.0, 0.0, 3.0])
    view = buffer.where(rows=test)
    assert ids(view) == [2]
    buffer.add(reward=3.5)  # It would be compared with the oldest kept row alone.
    with pytest.raises(SchemaError, match="compares rows"):
        len(view)
    buffer.extend(reward=np.arange(70_000.0))
    with pytest.raises(SchemaError, match="compares rows"):
        len(buffer.where(rows=test))


def test_a_function_may_choose_rows_at_random(new):
    def at_random(rows):
        return random.random(len(rows["reward"])) < 0.5

    random, buffer = np.random.default_rng(0), new(3)
    view = buffer.where(rows=at_random)
    for _ in range(100):  # So few rows often get the same answers twice.
        buffer.add(reward=0.0)
        assert len(view) <= 3
    (buffer := new()).extend(reward=np.zeros(70_000))
    for seed in range(3):
        random, expected = np.random.default_rng(seed), np.random.default_rng(seed).random(70_000)
        assert ids(buffer.where(rows=at_random)) == np.flatnonzero(expected < 0.5).tolist()


def test_a_sorted_pandas_column_is_not_taken_by_position(buffer):
    pandas = pytest.importorskip("pandas")

    def best(table):
        return pandas.DataFrame(table).sort_values("return", ascending=False)["return"] > 15

    mask = best(buffer.episode_table())
    for use in (buffer.weighted, lambda given: buffer.where(episodes=given)):
        with pytest.raises(SchemaError, match="sort_index"):
            use(best).sample(1)
    with pytest.raises(SchemaError, match="sort_index"):
        buffer.where(episodes=mask)
    assert ids(buffer.where(episodes=mask.sort_index())) == [16, 17, 18, 19]
    by_id = pandas.DataFrame(buffer.episode_table()).set_index("id")["return"] > 15
    with pytest.raises(SchemaError, match="sort_index"):
        buffer.where(episodes=by_id[::-1])
    seeds = [70, 30, 50, 20, 90]
    solved = pandas.Series({20: False, 30: True, 50: False, 70: False, 90: False})
    assert ids(buffer.where(episodes=solved.loc[seeds])) == [4, 5, 6, 7]


def test_a_reader_refuses_a_mask_over_a_table_that_has_shifted(new):
    buffer = add_episodes(new(20), 0, 5)
    with ReplayBuffer(buffer.path, mode="r") as reader:
        mask = (table := reader.episode_table())["return"] > 15
        assert ids(reader.where(episodes=mask)) == [16, 17, 18, 19]
        add_episodes(buffer, 5, 6)
        with pytest.raises(SchemaError, match="come and gone"):
            reader.where(episodes=mask)
        assert ids(reader.where(episodes=table["id"][mask])) == [16, 17, 18, 19]


def test_the_dtype_tells_ids_from_a_mask(new):
    buffer = add_episodes(new(), 0, 3)
    assert ids(buffer.where(episodes=[0, 1, 1])) == [0, 1, 2, 3]
    assert ids(buffer.where(episodes=[False, True, True])) == list(range(4, 12))


def test_chosen_ids_name_the_rows_that_have_them_now(new):
    buffer = add_episodes(new(12), 0, 1)
    buffer.checkpoint("one")
    view = buffer.where(episodes=[6])
    assert ids(view) == [] and ids(add_episodes(buffer, 1, 3).where(episodes=[6])) == ids(view)
    buffer.restore("one")
    row = {"obs": {"x": 0.0, "kind": ""}, "reward": 0.0}
    buffer.extend([row | {"done": id == 5} for id in range(4, 9)])
    assert ids(view) == [6, 7, 8]
    for id in range(9, 30):
        buffer.add(row | {"done": id == 24})
        assert ids(view) == list(range(max(6, id - 11), min(id, 24) + 1))
    assert ids(pickle.loads(pickle.dumps(view))) == ids(view)


def test_an_item_reads_neighbours_that_are_not_selected(buffer):
    view = buffer.transitions(n_step=2, gamma=1).where(rows=[1, 4, 9], newest=16)
    assert (ids(view), view[:]["reward"].tolist()) == ([4, 9], [2, 4])
    assert view[:]["next_obs"]["x"].tolist() == [6, 11]
    assert ids(buffer.where(newest=3).where(newest=9)) == [17, 18, 19]
    with pytest.raises(NotEnoughDataError, match="where or split"):
        buffer.where(newest=0).sample(1)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ({"episodes": [True, False]}, r"each of 5 episodes, got bool of shape \(2,\)"),
        ({"episodes": [0.5]}, "episodes= takes ids"),
        ({"episodes": "all"}, "episodes= takes ids"),
        ({"episodes": lambda table: table["id"]}, "each of 5 episodes, got int64"),
        ({"episodes": lambda table: None}, "got NoneType"),
        ({"episodes": lambda table: table["score"] > 0}, "no column 'score'"),
        ({"rows": range(10**10)}, "a range may have"),
        ({"rows": np.ones(20, bool)}, "not a mask"),
        ({"rows": lambda rows: True}, "each of 20 rows"),
        ({"rows": lambda rows: rows["obs"]["y"] > 0}, "no field 'obs/y'"),
    ],
)
def test_bad_tests_are_named(buffer, test, message):
    with pytest.raises(SchemaError, match=message):
        len(buffer.where(**test))


def test_a_function_that_failed_once_leaves_the_view_right(buffer):
    fails = iter([False, True, False, False])

    def test(rows):
        if next(fails):
            raise KeyboardInterrupt
        return rows["done"]

    view = buffer.where(rows=test)
    assert len(view) == 5
    add_episodes(buffer, 5, 6)
    with pytest.raises(KeyboardInterrupt):
        len(view)
    assert ids(view) == [3, 7, 11, 15, 19, 23]


@pytest.mark.parametrize("fraction", [0.1, 0.25, 1 / 3, 0.77])
def test_a_split_keeps_its_share_and_its_sides_as_the_store_grows(new, fraction):
    buffer, known = new(), []
    train, validation = buffer.episodes().split(fraction, seed=3)
    for count in range(1, 60):
        add_episodes(buffer, count - 1, count)
        assert sorted(ids(train) + ids(validation)) == list(range(0, 4 * count, 4))
        assert (
            abs(len(validation) - fraction * count) <= 1 and ids(validation)[: len(known)] == known
        )
        known = ids(validation)
    with ReplayBuffer(buffer.path, mode="r") as reader:
        assert ids(reader.split(fraction, seed=3)[1])[::4] == known
        assert ids(reader.split(fraction, seed=4)[1])[::4] != known
    buffer.resize(101)
    assert ids(validation) == [id for id in known if id >= 136]
    assert 135 not in ids(train) and abs(len(validation) - fraction * 25) < 2


def test_a_split_does_not_follow_a_cycle_in_the_data(new):
    buffer = new()
    for _ in range(40):
        buffer.extend(task=np.arange(10), done=np.ones(10, bool), stream=range(10))
    train, validation = buffer.split(0.1)
    assert len(validation) == 40 and len(set(validation[:]["task"].tolist())) >= 8
    assert 25 < len(train.split(0.1)[1]) < 47


def test_a_split_by_row(new):
    buffer = new()
    buffer.extend(x=np.arange(1000))
    train, validation = buffer.split(0.2, by="row")
    assert len(validation) == 200 and sorted(ids(train) + ids(validation)) == list(range(1000))
    for bad in ({"fraction": 1}, {"fraction": float("nan")}, {"by": "step"}):
        with pytest.raises(SchemaError, match=next(iter(bad))):
            buffer.split(**bad)


@pytest.mark.parametrize("capacity", [None, 50])
def test_a_side_that_got_nothing_is_refused(new, buffer, capacity):
    endless = new(capacity)
    assert list(endless.split(0.1)[1].loader(4)) == []
    endless.extend(reward=np.arange(100.0))
    for view in (endless, buffer.where(episodes=[0])):
        empty = min(view.split(0.1), key=len)
        for use in (
            lambda side: list(side.loader(4)),
            lambda side: list(side.loader(4, steps=1)),
            lambda side: side.prioritized().sample(1),
            lambda side: side.stats("reward"),
            list,
        ):
            with pytest.raises(NotEnoughDataError, match=r"by='row'.*seed"):
                use(empty)


def doubled(batch):
    batch["obs"]["x"] = 2 * batch["obs"]["x"]
    return batch


def test_every_way_of_reading_is_mapped(buffer):
    view = buffer.map(doubled)
    loaders = view.loader(3), view.loader(3, steps=2, num_workers=1), view.loader(3, device="cpu")
    for batch in (view.sample(3), view.read([2]), view[1:3], *itertools.chain(*loaders)):
        assert batch["obs"]["x"].tolist() == (2 * batch.ids).tolist()
    assert view[3]["obs"] == {"x": 6, "kind": "k0"} and buffer[3]["obs"]["x"] == 3
    pairs = view.map(lambda batch: (batch["obs"]["x"], batch["reward"]))
    assert pairs[5] == (10, 1)
    x, _ = next(iter(torch.utils.data.DataLoader(pairs, 4)))
    assert x.tolist() == [0, 2, 4, 6]
    x, reward = next(iter(torch.utils.data.DataLoader(pairs.map(list), 2)))
    assert (x.tolist(), reward.tolist()) == ([0, 2], [0, 0])
    with pytest.raises(TypeError, match="gave None"):
        buffer.map(lambda batch: None).sample(1)


def test_a_loader_maps_after_the_copy_to_the_device(buffer):
    devices = buffer.map(lambda batch: batch["reward"].device.type).loader(10, device="meta")
    assert list(devices) == ["meta", "meta"]


STEPS = {
    "where": lambda view: view.where(episodes=lambda table: table["return"] != 8),
    "split": lambda view: view.split(0.25)[0],
    "map": lambda view: view.map(doubled),
    "prioritized": lambda view: view.prioritized(1),
    "mix": lambda view: mix([view, view]),
}


def test_views_chain_in_any_order(buffer):
    chunks = buffer.windows({"obs": [0, 1]})
    own = [id for id in ids(buffer.split(0.25)[0]) if id // 4 != 2]
    buffer.prioritized().update(own[:1], [0])
    for order in itertools.permutations(STEPS.values()):
        view = chunks
        for step in order:
            view = step(view)
        assert ids(view) == own + [id + (1 << 48) for id in own]
        batch = view.sample(99, replace=False)
        rows = batch.ids % (1 << 48)
        assert sorted(rows.tolist()) == sorted(2 * own[1:])
        assert (batch["obs"]["x"][:, 0] == 2 * rows).all() and (batch.weights == 1).all()


def test_each_view_of_a_mix_keeps_its_own_tests_and_functions(new, buffer):
    other = add_episodes(new(), 0, 2)
    both = mix([buffer.where(newest=2).map(doubled), other]).where(rows=[18, 19, 5 + (1 << 48)])
    for batch in (
        both[[0, 2, 1]],
        next(iter(both.loader(3, shuffle=False, device="cpu")))[[0, 2, 1]],
    ):
        assert batch["obs"]["x"].tolist() == [36, 5, 38] and batch.source.tolist() == [0, 1, 0]
        assert batch["obs"]["kind"] == ["k0", "k2", "k1"]
    mask = [True, False, False, False, False, False, True]
    assert mix([buffer, other]).where(episodes=mask)[:]["obs"]["x"].tolist() == list(range(8))
    narrowed = buffer.map(lambda batch: {**batch, "reward": batch["reward"].astype("f2")})
    with pytest.raises(SchemaError, match=r"disagree on \['reward'\]"):
        mix([narrowed, other])[:]


def test_lambdas_reach_spawned_workers_and_a_pass_resumes(buffer):
    view = buffer.where(rows=lambda rows: rows["reward"] > 1, episodes=[9, 17]).map(lambda b: b)
    assert ids(pickle.loads(pickle.dumps(view))) == ids(view) == [8, 9, 10, 11, 16, 17, 18, 19]
    loader = view.loader(3, steps=4, seed=1, num_workers=1)
    loader.multiprocessing_context = "spawn"
    assert [b.ids.tolist() for b in loader] == [
        b.ids.tolist() for b in view.loader(3, steps=4, seed=1)
    ]
    loader, resumed = view.loader(3), view.loader(3)
    batches = iter(loader)
    seen = next(batches).ids.tolist()
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + [id for batch in resumed for id in batch.ids.tolist()]) == ids(view)


@pytest.mark.parametrize("kept", [[0, 3, 4, 9, 10, 11, 19], [2, 17]])
def test_draws_are_uniform_whether_many_rows_pass_or_few(buffer, kept):
    counts = np.bincount(buffer.where(rows=kept).sample(40_000).ids, minlength=20)
    assert counts / 40_000 == pytest.approx(np.isin(range(20), kept) / len(kept), abs=0.01)
