"""`stats` and `mean_std` are of what a view yields."""

import tracemalloc
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

from diskreplay import Batch, Field, NotEnoughDataError, SchemaError, mean_std, mix
from tests.sampling.test_selection import add_episodes

SHARES = [0, 0.1, 0.5, 0.75, 1]


@pytest.fixture
def robot(new):
    """Episodes of 3, 7 and 5 steps. `obs` is as wide as the windows below are long."""
    buffer, random = new(output="torch"), np.random.default_rng(0)
    obs = 5 + random.random((16, 4))
    rows = {"action": 9 + random.random((15, 2)), "reward": 1 + random.random(15)}
    buffer.extend(obs=obs[:-1], next_obs=obs[1:], done=np.isin(range(15), [2, 9, 14]), **rows)
    return buffer


def assert_figures(view, key, values):
    values, stats = np.asarray(values, "f8"), view.stats(key, SHARES)
    for name in ("mean", "std", "min", "max"):
        assert stats[name].shape == values.shape[1:]
        np.testing.assert_allclose(stats[name], getattr(values, name)(0), atol=1e-12)
    np.testing.assert_allclose(stats["quantiles"], np.quantile(values, SHARES, axis=0))
    np.testing.assert_equal(mean_std(view, key), (stats["mean"], stats["std"]))


def deltas(batch):
    return batch["action"] - batch["obs"][:, None, :2]


def in_place(batch):
    batch["action"] -= batch["obs"][:, None, :2]
    return batch


@pytest.mark.parametrize(
    ("key", "function"),
    [
        ("action", lambda batch: batch | {"action": deltas(batch)}),
        ("action", in_place),
        ("action", lambda batch: {"action": deltas(batch)}),
        ("target/delta", lambda batch: {"target": {"delta": deltas(batch)}}),
        ("delta", lambda batch: batch.as_dict() | {"delta": deltas(batch)}),
        ("1", lambda batch: (batch["obs"], deltas(batch))),
    ],
)
def test_a_mapped_window_counts_over_its_real_steps(robot, key, function):
    chunks = robot.windows({"action": range(4)})
    batch = chunks[:]
    assert_figures(chunks.map(function), key, deltas(batch)[batch.masks["action"]])


def test_a_field_without_a_window_is_not_taken_for_one_of_its_width(robot):
    chunks, obs = robot.windows({"action": range(4)}), robot[:]["obs"]
    assert_figures(chunks, "obs", obs)
    assert_figures(chunks.map(lambda batch: {"state": batch["obs"]}), "state", obs)
    assert_figures(chunks.map(lambda batch: {"obs": 2 * batch["obs"]}), "obs", 2 * obs)
    assert_figures(chunks.map(lambda batch: {"state": 2 * batch["obs"]}), "state", 2 * obs)


@pytest.mark.parametrize("dtype", ["f4", "i8", "?", ml_dtypes.bfloat16])
@pytest.mark.parametrize("key", ["x", "y"])
def test_a_flattened_window_is_refused_until_its_items_are_stated(new, dtype, key):
    def flat(batch):
        return batch | {key: batch["x"].flatten(1)}

    def stated(batch):
        batch.masks = {key: batch.masks["x"].all(1)}
        return batch

    buffer = new(output="torch")
    buffer.extend(x=np.arange(20).reshape(10, 2).astype(dtype), done=np.arange(10) % 5 == 4)
    chunks = buffer.windows({"x": range(3)}).map(flat)
    with pytest.raises(SchemaError, match=f"which steps of '{key}' are padding"):
        chunks.stats(key)
    assert_figures(chunks.map(stated), key, chunks[:][key][[0, 1, 2, 5, 6, 7]].double())


@pytest.mark.parametrize(
    "function",
    [
        lambda b: {"x": b["action"][:, 1:] - b["action"][:, :-1]},
        lambda b: {"x": b["action"].sum(2).flip(1).cumsum(1).flip(1)},
    ],
)
def test_padding_that_cannot_be_told_is_refused_until_it_is_stated(robot, function):
    def stated(batch):
        batch = batch | function(batch)
        batch.masks = {"x": batch.masks["action"][:, -batch["x"].shape[1] :]}
        return batch

    chunks = robot.windows({"action": range(4)})
    with pytest.raises(SchemaError, match=r"set batch\.masks = {'x'"):
        chunks.map(function).stats("x")
    batch = stated(chunks[:])
    assert_figures(chunks.map(stated), "x", batch["x"][batch.masks["x"]])


def test_a_renamed_window_takes_the_mask_that_its_values_bear_out(robot):
    view = robot.windows({"obs": [-1, 0], "action": [0, 1]})
    batch = view[:]
    for name in ("obs", "action"):
        doubled = view.map(lambda batch, name=name: {"x": 2 * batch[name]})
        assert_figures(doubled, "x", 2 * batch[name][batch.masks[name]])
    replaced = view.map(lambda batch: batch | {"action": batch["obs"][..., :3]})
    assert_figures(replaced, "action", batch["obs"][batch.masks["obs"]][:, :3])


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: batch["obs"][:, 0],  # Shaped like the rewards.
        lambda batch: batch["obs"].flip(1),
        lambda batch: batch["obs"] + torch.rand(batch["obs"].shape),
    ],
)
def test_a_new_field_that_only_looks_like_a_sequence_is_refused(robot, function):
    with pytest.raises(SchemaError, match="which steps of 'x' are padding"):
        robot.sequences(4, partial=True).map(lambda batch: {"x": function(batch)}).stats("x")


def test_sequences_and_episodes_count_by_their_mask(robot):
    def without_first_steps(batch):
        batch.mask[:, :2] = False
        return batch

    for view in (robot.sequences(4, 2, partial=True), robot.sequences(5), robot.episodes()):
        for each in (view, view.map(Batch.as_dict)):
            assert_figures(each, "action", view[:]["action"][view[:].mask])
        batch = view.map(without_first_steps)[:]
        assert_figures(view.map(without_first_steps), "obs", batch["obs"][batch.mask])
    returns = robot.episodes().map(lambda batch: {"return": batch["reward"].sum(1)})
    assert_figures(returns, "return", robot.episode_table()["return"])
    rows = robot[:]
    obs = torch.cat([rows["obs"], rows["next_obs"][rows["done"]]])
    assert_figures(robot.episodes(bootstrap=True), "obs", obs)


def test_transitions_count_with_their_returns(robot):
    view = robot.transitions(n_step=3, gamma=0.5)
    for key in ("reward", "next_obs"):
        assert_figures(view, key, view[:][key])
    with pytest.raises(SchemaError, match="no field 'obs'"):
        robot.steps(keys="action").stats("obs")


def test_hindsight_counts_with_its_goals_and_takes_no_random_number(robot):
    view = robot.transitions().hindsight("obs", "obs", share=1, strategy="final")
    wanted, before = view[:]["obs"], view.state_dict()
    assert_figures(view, "obs", wanted)
    assert view.state_dict() == before


def test_ragged_values_count_without_their_padding(new):
    buffer = new(fields={"points": Field("f8", (2, None))})
    points = [1 + np.random.default_rng(n).random((2, n)) for n in (3, 0, 5, 1)]
    buffer.extend(points=points, done=[False, False, True, True])
    columns = np.concatenate(points, 1).T
    assert_figures(buffer, "points", columns)
    assert_figures(buffer.episodes(), "points", columns)
    assert_figures(buffer.map(lambda batch: {"x": batch["points"] + 1}), "x", columns + 1)
    assert_figures(buffer.windows({"points": [2]}), "points", points[2].T)


def test_the_views_of_a_mix_count_by_their_weights(new):
    few, many = new(), new()
    few.extend(x=np.full(20, 10.0))
    many.extend(x=np.full(200, 20.0))
    stats = mix([few, new(), many], weights=[1, 5, 1]).stats("x", [0, 0.49, 0.5, 0.51, 1])
    assert (stats["mean"], stats["std"]) == (15, 5)
    assert stats["quantiles"].tolist() == [10, 10, 15, 20, 20]
    stats = mix([few, many], weights=[0.7, 0.3]).stats("x", [0.699, 0.701])
    assert stats["mean"] == pytest.approx(13) and stats["quantiles"].tolist() == [10, 20]
    assert_figures(mix([few, many]), "x", [10] * 20 + [20] * 200)
    assert_figures(mix([few, many], weights=[0, 1]), "x", [20])
    halved = many.map(lambda batch: batch | {"x": batch["x"] / 2})
    assert_figures(mix([few, halved], weights=[1, 2]), "x", [10])


def test_a_random_map_is_run_once_and_the_store_may_change_meanwhile(new):
    buffer, random, seen = new(100), np.random.default_rng(0), []
    buffer.extend(x=np.arange(100.0))

    def noisy(batch):
        buffer.extend(x=np.zeros(100))
        seen.extend(values := batch["x"] + random.random(len(batch.ids)))
        return {"x": values}

    found = buffer.map(noisy).stats("x", SHARES)["quantiles"]
    assert np.floor(seen).tolist() == list(range(100))
    np.testing.assert_allclose(found, np.quantile(seen, SHARES))


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i8", "i1", "u1", "?", ml_dtypes.bfloat16])
def test_stats_are_numpys(new, dtype):
    random, buffer = np.random.default_rng(0), new()
    values = random.integers(-99, 99, (3000, 2, 3)) * (
        random.random((3000, 2, 3)) if "f" in str(dtype) else 1
    )
    buffer.extend(x=values.astype(dtype), done=np.arange(3000) % 10 == 9)
    view, shares = buffer.steps(stack={"x": 2}).split(0.3)[0], [0, 0.01, 0.5, 0.777, 1]
    kept, stats = values.astype(dtype).astype("f8")[view[:].ids], view.stats("x", shares)
    for name in ("mean", "std", "min", "max"):
        assert stats[name].shape == kept.shape[1:]
        np.testing.assert_allclose(stats[name].astype("f8"), getattr(kept, name)(0))
    assert (stats["quantiles"].shape[1:], stats["quantiles"].dtype) == (kept.shape[1:], "f8")
    np.testing.assert_allclose(stats["quantiles"], np.quantile(kept, shares, axis=0))
    assert view.stats("x")["quantiles"].shape == (0, 2, 3)


def test_stats_of_episodes_of_a_mix_and_of_bad_input(new):
    buffer = add_episodes(new(), 0, 5)
    assert buffer.episodes().where(newest=4).stats("obs/x", 0.5)["quantiles"].tolist() == [17.5]
    assert mix([buffer.where(newest=1), buffer.where(rows=[1]), new()]).stats("obs/x")["mean"] == 10
    for key, shares, message in [
        ("x", (), "no field 'x'"),
        ("obs/kind", (), "not real"),
        ("reward", [50], "0 to 1"),
    ]:
        with pytest.raises(SchemaError, match=message):
            buffer.stats(key, shares)
    with pytest.raises(NotEnoughDataError):
        buffer.where(rows=[]).stats("reward")
    other = new()
    other.extend(x=[[1, 1], [np.nan, 3]])
    np.testing.assert_equal(other.stats("x", [0])["quantiles"], [[np.nan, 1]])


def test_quantiles_do_not_hold_the_field(new):
    buffer, values = new(), np.random.default_rng(0).random((40_000, 1000), np.float32)
    buffer.extend(x=values)
    tracemalloc.start()
    median = buffer.stats("x", [0.5])["quantiles"][0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    np.testing.assert_allclose(median[:9], np.median(values[:, :9], axis=0), rtol=1e-6)


def test_steps_that_a_map_has_moved_or_may_have_removed_are_refused(new):
    buffer = new()
    buffer.extend(x=np.arange(30.0).reshape(10, 3), done=np.arange(10) % 5 == 4)
    square, wide = buffer.windows({"x": range(3)}), buffer.sequences(2, partial=True)
    for view, change in [(square, lambda x: x[:, 0]), (wide, lambda x: x.swapaxes(1, 2))]:
        with pytest.raises(SchemaError, match="which steps of 'x' are padding"):
            view.map(lambda batch, f=change: batch | {"x": f(batch["x"])}).stats("x")
    newest = square.map(lambda batch: {"y": batch["x"][:, 0]})
    assert_figures(newest, "y", buffer[:]["x"])
    first = wide.map(lambda batch: batch | {"x": batch["x"][:, 0]})
    assert first.stats("x")["mean"].tolist() == [13.5, 14.5, 15.5]
    frames = new()
    frames.extend(obs=np.ones((4, 3)))
    stacks = frames.steps(stack=2).map(lambda batch: {"obs": batch["obs"].swapaxes(1, 2)})
    assert stacks.stats("obs")["mean"].shape == (3, 2)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("shift", [-1, 1])
def test_steps_that_move_under_their_name_are_refused_until_their_mask_does(robot, shift, in_place):
    def rolled(batch):
        if in_place:
            batch["reward"][:] = batch["reward"].roll(shift, 1)
            return batch
        return batch | {"reward": batch["reward"].roll(shift, 1)}

    def stated(batch):
        batch.mask = batch.mask.roll(shift, 1)
        return batch

    view = robot.sequences(4, partial=True)
    with pytest.raises(SchemaError, match="which steps of 'reward' are padding"):
        view.map(rolled).stats("reward")
    assert_figures(view.map(rolled).map(stated), "reward", view[:]["reward"][view[:].mask])


def test_steps_that_stay_keep_their_mask_though_they_read_the_padding_or_are_random(robot):
    view = robot.sequences(4, partial=True)
    to_go = view.map(lambda batch: batch | {"reward": batch["reward"].flip(1).cumsum(1).flip(1)})
    assert_figures(to_go, "reward", to_go[:]["reward"][view[:].mask])
    noisy = view.map(lambda batch: {"obs": batch["obs"] + torch.rand(batch["obs"].shape)})
    assert noisy.stats("obs")["min"].min() > 5


def test_a_window_without_padding_may_lose_steps(robot):
    later = robot.sequences(3).map(lambda batch: {"obs": batch["obs"][:, 1:]})
    assert_figures(later, "obs", later[:]["obs"].flatten(0, 1))


@pytest.mark.parametrize("lengths", [(4, 9, 5), (5, 9, 4), (4,)])
def test_an_episode_may_be_as_long_as_a_field_is_wide(new, lengths):
    buffer = new()
    for length in lengths:
        steps = np.arange(length)
        buffer.extend(obs=np.ones((length, 4)), reward=steps + 1.0, done=steps == length - 1)
    doubled = buffer.episodes().map(lambda batch: {"x": 2 * batch["reward"]})
    assert_figures(doubled, "x", 2 * buffer[:]["reward"])


def test_a_mix_of_unlike_stores_leaves_out_padding_as_each_view_does(new):
    stores = {name: new(fields={"points": Field("f8", (None,))}) for name in ("act", "move")}
    for name, store in stores.items():
        rows = {name: np.full((5, 2), 2.0), "points": [[2] * (1 + n % 3) for n in range(5)]}
        store.extend(rows, done=np.arange(5) == 2)

    def mixed(view, change):
        return mix([view(store, name).map(partial(change, name)) for name, store in stores.items()])

    def chunks(store, name):
        return store.windows({name: range(4)}, pad="zeros")

    doubled = mixed(chunks, lambda name, batch: {"action": 2 * batch[name]})
    assert_figures(doubled, "action", [[4, 4]])
    for view in (chunks, lambda store, _: store.packed()):
        assert_figures(mixed(view, lambda _, batch: {"x": batch["points"]}), "x", [2])
    with pytest.raises(SchemaError, match="which steps of 'action' are padding"):
        mixed(chunks, lambda name, batch: {"action": np.roll(batch[name], 1, 1)}).stats("action")


@pytest.mark.parametrize("key", ["points", "new"])
@pytest.mark.parametrize("width", [2, 9])
def test_a_ragged_value_counts_by_the_lengths_that_its_map_sets(new, key, width):
    def shortened(batch):
        lengths = batch.lengths[key] = batch.lengths["points"].clip(0, 2)
        return {key: (np.arange(width) < lengths[..., None]) * np.arange(1.0, width + 1)}

    buffer = new(fields={"points": Field("f8", (None,))})
    buffer.extend(points=[[7] * n for n in (3, 1, 0, 2, 4)], done=np.arange(5) == 1)
    for view in (buffer, buffer.episodes()):
        assert_figures(view.map(shortened), key, [1, 2, 1, 1, 2, 1, 2])
