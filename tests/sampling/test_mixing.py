import multiprocessing
import pickle

import numpy as np
import pytest

from diskreplay import Field, NotEnoughDataError, ReplayBuffer, SchemaError, merge, mix
from tests.helpers import PATIENCE


def filled(buffer, start, count, **more):
    obs = np.arange(start, start + count)
    buffer.extend(obs=obs, reward=np.ones(count), done=np.zeros(count, bool), **more)
    return buffer


def test_a_mix_draws_by_size_or_by_weight(new):
    stores = [filled(new(), 0, 10), new(), filled(new(20), 100, 50)]
    by_size, halves = mix(stores), mix(stores, weights=[1, 5, 1])
    counts = np.bincount(by_size.sample(30_000)["obs"])
    assert counts[counts > 0] / 30_000 == pytest.approx([1 / 30] * 30, abs=0.004)
    batch = halves.sample(64)
    assert np.bincount(batch.source).tolist() == [32, 0, 32]
    assert ((batch["obs"] >= 130) == (batch.source == 2)).all()
    assert halves.read(batch.ids)["obs"].tolist() == batch["obs"].tolist()
    assert pickle.loads(pickle.dumps(by_size))[9:11]["obs"].tolist() == [9, 130]
    assert np.bincount(halves.sample(24, replace=False).source).tolist() == [10, 0, 14]
    filled(stores[1], 50, 1)
    assert sorted(by_size.sample(99, replace=False)["obs"]) == [*range(10), 50, *range(130, 150)]


@pytest.mark.parametrize("weights", [None, [1, 3, 1]])
def test_a_mix_of_stores_that_all_have_fields_draws_alike(new, weights):
    stores = [filled(new(), 0, 10), filled(new(), 50, 1), filled(new(20), 100, 50)]
    stores[1].clear()
    counts = np.bincount(mix(stores, weights).sample(40_000)["obs"]) / 40_000
    chances = [1 / 30] * 30 if weights is None else [1 / 20] * 10 + [1 / 40] * 20
    assert np.flatnonzero(counts).tolist() == [*range(10), *range(130, 150)]
    assert counts[counts > 0] == pytest.approx(chances, abs=0.004)
    with pytest.raises(NotEnoughDataError):
        mix(stores, [0, 1, 0]).sample(1)


def test_a_copy_refuses_to_lose_the_weights(new, tmp_path):
    with pytest.raises(ValueError, match="lose the mix's weights"):
        merge(mix([filled(new(), 0, 2), filled(new(), 2, 9)], [1, 1]), tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_stores_that_lay_out_their_rows_differently_can_be_mixed(new):
    offline = filled(new(), 0, 3, extra=["a"] * 3)
    online = filled(new(fields={"obs": Field(compress=True)}), 10, 2, next_obs=[11, 12])
    keys = ["obs", "next_obs", "reward"]
    views = [offline.transitions(1, 0.5, 2, keys=keys), online.transitions(2, 0.25, 2, keys=keys)]
    batch = mix(views)[:]
    assert batch["obs"].tolist() == [[0, 0], [0, 1], [10, 10], [10, 11]]
    assert batch["next_obs"].tolist() == [[0, 1], [1, 2], [11, 12], [11, 12]]
    assert batch["reward"].tolist() == [1, 1, 1.25, 1]
    assert batch.discount.tolist() == [0.5, 0.5, 0.0625, 0.25]
    both = mix([offline.episodes(keys=["obs"]), online.episodes(keys=["obs"])])
    assert both[:]["obs"].tolist() == [[0, 1, 2], [10, 11, 0]]


def test_views_that_disagree_are_refused_by_name(new):
    plain = filled(new(), 0, 2)
    for other, message in [
        (filled(new(), 0, 2, extra=[1, 2]), "extra"),
        (filled(new(), 0.5, 2), "'obs' is"),
        (plain.steps(stack=2), "'obs' is not stacked alike"),
        (plain.sequences(2), r"one is steps\(\) and the other sequences\(2, burn_in=0,"),
        (plain.windows({"obs": range(4)}), r"windows\({'obs': range\(0, 4\)}, pad='repeat'\)"),
    ]:
        with pytest.raises(SchemaError, match=message):
            mix([plain, other])
    with pytest.raises(ValueError, match="weights"):
        mix([plain], weights=[1, 1])
    with pytest.raises(NotEnoughDataError):
        mix([new(), plain], weights=[1, 0]).sample(1)


@pytest.mark.parametrize("attrs", [{"fps": 10}, {"names": {"obs": ["gripper", "elbow"]}}])
def test_stores_that_do_not_mean_the_same_are_mixed_only_through_a_map(new, attrs):
    one, other = new(), new()
    one.attrs.update(fps=30, names={"obs": ["elbow", "gripper"]})
    one.add(obs=[1, 2], reward=0)
    early = mix([one, other])
    other.attrs.update(attrs)
    other.add(obs=[4, 3], reward=0)
    for use in (lambda: mix([one, other]), lambda: early.sample(1)):
        with pytest.raises(SchemaError, match=rf"{next(iter(attrs))}.*a map"):
            use()
    swapped = other.map(lambda batch: batch | {"obs": batch["obs"][:, ::-1]})
    for batch in (mix([one, swapped])[:], *mix([one, swapped]).loader(2, shuffle=False)):
        assert batch["obs"].tolist() == [[1, 2], [3, 4]]
    if "names" in attrs:
        assert len(mix([one.steps(keys="reward"), other.steps(keys="reward")])) == 2


@pytest.mark.parametrize("kind", [lambda b: b, lambda b: b.sequences(2), lambda b: b.prioritized()])
def test_a_kept_mix_follows_what_its_stores_mean(new, kind):
    one, other = new(), new()
    for buffer in (one, other):
        buffer.extend(obs=np.arange(4))
        buffer.attrs["fps"] = 30
    kept = mix([kind(one), kind(other)])
    kept.sample(2)
    other.attrs["fps"] = 10
    for _ in range(2):
        with pytest.raises(SchemaError, match="fps"):
            kept.sample(2)
    other.attrs["fps"] = 30
    assert len(kept.sample(2).ids) == 2


@pytest.mark.parametrize(
    "flags", [{"done": False}, {"done": [False, False], "truncated": [False, False]}]
)
def test_flags_per_agent_must_agree_even_if_they_are_not_read(new, flags):
    def view(reward, **flags):
        buffer = new()
        buffer.add(obs=0, next_obs=1, reward=reward, **flags)
        return buffer.transitions(gamma=0.5, keys="obs")

    views = [view([1, 1], done=[True, False]), view([1, 1], **flags)]
    assert mix([views[0], views[0]])[:].discount.tolist() == [[0, 0.5]] * 2
    for order in (views, views[::-1]):
        with pytest.raises(SchemaError, match="end flags"):
            mix(order)
    shared = [view(1, done=[True, True]), view(1, done=[True, False]), view(1, **flags)]
    assert mix(shared)[:].discount.tolist() == [0, 0.5, 0.5]


@pytest.mark.parametrize(
    ("weights", "chances"), [(None, [0.1, 0.3, 0.6]), ([1, 1], [0.125, 0.375, 0.5])]
)
def test_priorities_across_stores(new, weights, chances):
    view = mix([filled(new(), 0, 2), filled(new(), 2, 1)], weights).prioritized(alpha=1)
    view.update(view[:].ids, [1, 3, 6])
    batch = view.sample(40_000, beta=1)
    assert np.bincount(batch["obs"]) / 40_000 == pytest.approx(chances, abs=0.01)
    assert np.allclose(batch.weights, chances[0] / np.array(chances)[batch["obs"]])
    assert sorted(view.sample(9, replace=False)["obs"]) == [0, 1, 2]


def act(path, actor):
    with ReplayBuffer(path) as buffer:
        for step in range(1 << 40):
            obs = np.full(200, step * 10 + actor)
            buffer.add(obs=obs, next_obs=obs + 10, reward=1, done=False)


def test_a_learner_samples_live_actors_and_outlasts_one_that_is_killed(tmp_path):
    paths = [tmp_path / str(actor) for actor in range(2)]
    for path in paths:
        ReplayBuffer(path, 2000).close()
    context = multiprocessing.get_context("fork")
    actors = [context.Process(target=act, args=(path, i)) for i, path in enumerate(paths)]
    views = [ReplayBuffer(path, mode="r").transitions(2) for path in paths]
    view = mix(views)
    try:
        for actor in actors:
            actor.start()
        view.wait(4000, timeout=PATIENCE)
        for loader in (view.loader(32, steps=100), view.prioritized().loader(32, steps=100)):
            sources = set()
            for batch in loader:
                assert (batch["obs"] == (batch.ids % (1 << 48) * 10 + batch.source)[:, None]).all()
                assert (
                    (batch["next_obs"] - batch["obs"])[:, 0] == 10 + 10 * (batch["reward"] > 1)
                ).all()
                sources.update(batch.source.tolist())
            assert sources == {0, 1}
            actors[0].kill()
    finally:
        for actor in actors:
            actor.kill()
            actor.join()
    assert len(view) == 4000


def test_weights_are_not_a_dicts_keys(new):
    with pytest.raises(SchemaError, match="takes a list"):
        mix([filled(new(), 0, 5), filled(new(), 0, 5)], weights={0: 0.9, 1: 0.1})


def test_ids_that_would_name_another_stores_rows_are_refused(new):
    demos, online = filled(new(), 0, 5), filled(new(), 100, 5)
    ids = (both := mix([demos, online]).prioritized())[:].ids
    with pytest.raises(SchemaError, match="another mix"):
        online.prioritized().update(ids, 0)
    with pytest.raises(SchemaError, match="another mix"):
        online.where(episodes=ids)
    for use in (both.read, both.locate, lambda own: both.update(own, 0)):
        with pytest.raises(SchemaError, match="64 bits"):
            use(ids.astype(np.int32))  # As JAX does.
    assert len(both.sample(10, replace=False).ids) == 10
