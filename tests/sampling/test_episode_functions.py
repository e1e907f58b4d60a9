"""`where(episodes=function)` and `weighted`, whose functions get a table that is kept up."""

import pickle

import numpy as np
import pytest
import torch

from diskreplay import NotEnoughDataError, ReplayBuffer, SchemaError, mix


def change(buffer, random, streams):
    """One random write of any kind."""
    stored, roll = buffer[:].ids if len(buffer) else [], random.integers(24)
    ids = random.choice(stored, 2) if len(stored) else []
    if roll < 11 or not len(stored):
        count = random.choice([1, 1, 1, 5, 40, 90])
        rows = {"reward": random.integers(0, 9, count) * 1.0, "done": random.random(count) < 0.2}
        buffer.extend(rows, stream=random.integers(streams, size=count))
    elif roll < 13:
        buffer.write(ids, reward=random.integers(0, 9, 2) * 1.0)
    elif roll < 17:
        buffer.label(ids, task="t" * random.integers(1, 6), score=random.random(2), good=roll < 15)
    elif roll == 17 and "score" in buffer.episode_table():
        buffer.remove_label("score", ids if random.random() < 0.5 else None)
    elif roll == 18:
        buffer.end_episode(int(random.integers(streams)))
    elif roll == 19:
        buffer.drop_episodes(ids[:1])
    elif roll == 20:
        buffer.undrop_episodes(np.arange(stored[0], stored[-1]))
    elif roll == 21:
        buffer.restore("kept") if buffer.checkpoints() else buffer.checkpoint("kept")
    else:
        buffer.commit()


def above_median(table):
    return table["return"] >= np.median(table["return"])


def by_length(table):
    return table["length"] % 3 * (1 + table["length"].max() % 2)


@pytest.mark.parametrize("streams", [1, 4])
def test_a_kept_table_is_that_of_a_new_reader_after_any_write(tmp_path, streams):
    random, seen = np.random.default_rng(streams), {}

    def note(table):
        seen.clear()
        seen.update(table.items())
        return above_median(table)

    with ReplayBuffer(tmp_path / "s", 70, output="numpy") as buffer:
        change(buffer, random, streams)
        reader = ReplayBuffer(buffer.path, mode="r", output="numpy")
        kept = [
            each.sequences(3, cross_episodes=True).where(episodes=note) for each in (buffer, reader)
        ]
        weighted = buffer.sequences(2).weighted(by_length).where(episodes=above_median)
        for _ in range(100):
            for _ in range(random.integers(1, 4)):
                change(buffer, random, streams)
            new = ReplayBuffer(buffer.path, mode="r", output="numpy")
            if not len((table := new.episode_table())["id"]):
                continue
            wanted = new.sequences(3, cross_episodes=True).where(episodes=above_median(table))
            for view in kept:
                assert view[:].ids.tolist() == wanted[:].ids.tolist()
                assert list(seen) == list(table)
                np.testing.assert_equal(seen, table)
            again = pickle.loads(pickle.dumps(weighted))
            if len(again.where(episodes=lambda table: by_length(table) > 0)):
                again.load_state_dict(weighted.state_dict())
                assert again.sample(64).ids.tolist() == weighted.sample(64).ids.tolist()


def test_a_function_may_change_its_table_keep_it_or_give_it_to_pandas(tmp_path):
    pandas, tables = pytest.importorskip("pandas"), []

    def centred(table):
        tables.append(table)
        assert table.get("id").shape == (table | {})["stream"].shape == table.pop("length").shape
        table["return"] -= table["return"].mean()
        return pandas.DataFrame(table).eval("`return` > 0").to_numpy()

    with ReplayBuffer(tmp_path / "s", output="numpy") as buffer:
        views = (
            buffer.where(episodes=centred),
            buffer.where(episodes=lambda t: tables.append(t) or t["complete"]),
        )
        for reward in range(1, 7):
            buffer.add(reward=float(reward), done=True)
            assert views[0][:].ids.tolist() == list(range((reward + 1) // 2, reward))
            assert len(views[1]) == reward
        assert tables[1]["last_id"].tolist() == [0]


def test_what_a_function_does_to_a_column_through_torch_does_not_last(new):
    buffer = new()
    view = buffer.where(episodes=lambda table: torch.as_tensor(table["return"]).sub_(1) > 0)
    for count in range(1, 5):
        buffer.add(reward=2.0, done=True)
        assert len(view) == count


def tasks(path, **options):
    """Episodes of 2, 4 and 6 rows, with weights of 3, 0 and 0.5."""
    buffer = ReplayBuffer(path, seed=0, output="numpy", **options)
    buffer.extend(x=np.arange(12.0), done=np.isin(np.arange(12), [1, 5, 11]))
    buffer.label([0, 2, 6], weight=[3, 0, 0.5])
    return buffer


WEIGHTS = np.repeat([3, 0, 0.5], [2, 4, 6])


def weight(table):
    return table["weight"]


def assert_chances(ids, chances):
    shares = np.bincount(ids, minlength=len(chances)) / len(ids)
    np.testing.assert_allclose(shares, chances / chances.sum(), atol=0.01)
    assert not shares[chances == 0].any()


def test_an_item_is_drawn_in_proportion_to_its_episodes_weight(tmp_path):
    with tasks(tmp_path / "s") as buffer:
        view = buffer.weighted(weight)
        assert len(view) == 12 and view.sample(4).weights is None
        assert_chances(view.sample(40_000).ids, WEIGHTS)
        assert_chances(view.weighted(weight).sample(40_000).ids, WEIGHTS**2)
        odd = view.where(rows=lambda rows: rows["x"] % 2 == 1)
        assert_chances(odd.sample(40_000).ids, WEIGHTS * (np.arange(12) % 2))
        heads = np.isin(np.arange(12), [0, 2, 6])
        assert_chances(buffer.episodes().weighted(weight).sample(40_000).ids, WEIGHTS * heads)
        assert sorted(view.sample(99, replace=False).ids) == np.flatnonzero(WEIGHTS).tolist()
        buffer.label([0, 2], weight=[0, 2])
        assert_chances(view.sample(40_000).ids, np.repeat([0, 2, 0.5], [2, 4, 6]))


def test_weights_multiply_with_priorities(tmp_path):
    with tasks(tmp_path / "s", capacity=12) as buffer:
        view = buffer.weighted(weight).prioritized(0.5)
        view.sample(1)
        buffer.prioritized().update(np.arange(12), np.arange(1.0, 13) ** 2)
        buffer.label(2, weight=1)
        chances = np.repeat([3, 1, 0.5], [2, 4, 6]) * np.arange(1, 13)
        for each in (view, buffer.prioritized(0.5).weighted(weight)):
            batch = each.sample(40_000, beta=0.7)
            assert_chances(batch.ids, chances)
            wanted = (chances.min() / chances[batch.ids]) ** 0.7
            np.testing.assert_allclose(batch.weights, wanted, rtol=1e-6)


@pytest.mark.parametrize("shares", [None, [1, 3]])
def test_weighted_and_plain_views_mix(tmp_path, shares):
    with tasks(tmp_path / "a") as one, tasks(tmp_path / "b") as two:
        batch = mix([one.weighted(weight), two], shares).sample(40_000)
        parts = [WEIGHTS / 9, np.full(12, 3 / 12)] if shares else [WEIGHTS, np.ones(12)]
        assert_chances(batch.ids % 2**48 + 12 * batch.source, np.concatenate(parts))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1, -1, 1], r"-1.0 to the episode with id 2"),
        ([1, 1, np.nan], r"nan to the episode with id 6"),
        ([np.inf, 1, 1], "finite"),
        ([1, 1], "each of 3 episodes"),
        (["a", "b", "c"], "each of 3 episodes"),
        (None, "each of 3 episodes"),
    ],
)
def test_bad_weights_are_refused_until_they_are_good(tmp_path, given, message):
    with tasks(tmp_path / "s") as buffer:
        answers = [[0, 1, 0], given, given]
        view = buffer.weighted(lambda table: answers.pop())
        for _ in range(2):
            with pytest.raises(SchemaError, match=message):
                view.sample(1)
        assert set(view.sample(200).ids) == {2, 3, 4, 5}


def test_what_would_ignore_the_weights_is_refused(tmp_path):
    with tasks(tmp_path / "s") as buffer, ReplayBuffer() as other:
        with pytest.raises(ValueError, match="lose the view's weights"):
            other.extend(buffer.weighted(weight))
        with pytest.raises(NotEnoughDataError, match="weight above 0"):
            buffer.weighted(lambda table: table["length"] > 9).sample(1)
        with pytest.raises(SchemaError, match="function"):
            buffer.weighted([1, 2, 3])


def test_a_weighted_loader_samples_alike_with_workers_and_after_a_resume(tmp_path):
    with tasks(tmp_path / "s") as buffer:
        view = buffer.weighted(lambda table: table["weight"])
        with pytest.raises(ValueError, match="steps="):
            view.loader(4)
        wanted = [batch.ids.tolist() for batch in view.loader(5000, steps=6, seed=1)]
        assert_chances(np.ravel(wanted), WEIGHTS)
        loader, resumed = (view.loader(5000, steps=6, seed=1, num_workers=n) for n in (0, 1))
        next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
        assert [batch.ids.tolist() for batch in resumed] == wanted[1:]


@pytest.mark.parametrize("shares", [None, [1, 3]])
def test_stats_count_each_item_by_its_weight(new, shares):
    one, two = new(), new()
    x = np.arange(40.0) ** 2
    one.extend(x=x, done=np.arange(40) % 10 == 9)
    two.extend(x=-x[:10], done=np.arange(10) == 9)
    weighted, times = one.weighted(lambda table: [2, 0, 1, 2]), np.repeat([2, 0, 1, 2], 10)
    for view, values in [
        (weighted, x.repeat(times)),
        (mix([weighted, two], shares), [*x.repeat(times), *-x[:10].repeat(15 if shares else 1)]),
    ]:
        stats = view.stats("x", [0.333, 0.763])
        assert np.allclose([stats["mean"], stats["std"]], [np.mean(values), np.std(values)])
        assert np.allclose(
            stats["quantiles"], np.quantile(values, [0.333, 0.763], method="inverted_cdf")
        )


def test_an_error_in_a_mix_names_the_view(new):
    (buffer := new()).extend(x=range(4))
    with pytest.raises(SchemaError, match=r"in view 1 of the mix, weights must be finite"):
        mix([buffer, buffer.weighted(lambda table: -table["length"])]).sample(1)
