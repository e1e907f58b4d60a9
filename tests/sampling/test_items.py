"""What an item has besides its fields: labels and row ids. Flat names, and data frames."""

import pickle
import threading

import numpy as np
import pytest
import torch

from diskreplay import Batch, Field, ReplayBuffer, SchemaError, merge, mix


def filled(new, capacity=None, **options):
    """Two streams, in turns. The episodes start at the ids 0, 1, 6 and 9."""
    buffer, ids = new(capacity, **options), np.arange(12)
    obs = {"pos": ids[:, None] * [1.0, -1], "arm": (ids, ids + 1)}
    buffer.extend(obs=obs, reward=ids * 1.0, terminated=np.isin(ids, [4, 7]), stream=ids % 2)
    return buffer


TASKS = ["a", "b"] * 3 + ["", "b", "", "d", "", "d"]


@pytest.fixture
def buffer(new):
    buffer = filled(new)
    buffer.label([0, 1, 9], task=["a", "b", "d"], score=[0.5, 2, 3], good=[True, False, True])
    return buffer


def test_each_kind_of_view_gives_the_labels_of_an_items_own_episode(buffer):
    keys = ["obs/pos", "task", "score", "good"]
    table = buffer.episode_table()
    for view in (
        buffer.steps(stack=2, keys=keys),
        buffer.transitions(3, keys=keys).prioritized(),
        buffer.sequences(3, burn_in=2, cross_episodes=True, keys=keys),
        buffer.windows({"obs": [-1, 1]}, keys=keys),
        buffer.episodes(keys=keys),
    ):
        batch = view.sample(50)
        episodes = table["id"].searchsorted(buffer.locate(batch.ids)["episode"])
        assert batch["task"] == [TASKS[id] for id in batch.ids]
        assert np.array_equal(batch["score"], table["score"][episodes], equal_nan=True)
        assert batch["good"].tolist() == table["good"][episodes].tolist()
        assert batch[3:5]["task"] == batch["task"][3:5]
        assert (view[0]["task"], view[0]["score"]) == ("a", 0.5)
    assert np.isnan(buffer.steps(keys="score")[6]["score"])
    assert buffer.episodes(complete=True, keys="score").stats("score")["mean"] == 1.25


def test_labels_follow_the_writer_but_not_in_a_checkpoint(buffer):
    buffer.checkpoint("before")
    readers = [ReplayBuffer(buffer.path, mode="r", checkpoint=name) for name in (None, "before")]
    live, old = (reader.steps(keys=["task", "score"]) for reader in readers)
    own = buffer.steps(keys="task")
    assert live[:]["task"] == own[:]["task"] == TASKS and live[:]["score"].dtype == torch.float64
    buffer.label([6, 0], task=["a longer one", "z"])
    buffer.remove_label("task", [9])
    wanted = ["z", "b"] * 3 + ["a longer one", "b"] + ["a longer one", ""] * 2
    assert (
        own[:]["task"] == live[:]["task"] == pickle.loads(pickle.dumps(live))[:]["task"] == wanted
    )
    assert next(iter(live.loader(12, shuffle=False, num_workers=1)))["task"] == wanted
    assert old[:]["task"] == TASKS
    buffer.remove_label("task")
    with pytest.raises(SchemaError, match=r"no field 'task'.* some episode must have it"):
        live.sample(1)
    with pytest.raises(SchemaError, match=r"no field 'task'.*the labels \['score', 'good'\]"):
        buffer.episodes(keys="task")


def test_labels_outlive_the_first_rows_of_their_episodes_in_a_mix(new):
    rng, stores, wanted = np.random.default_rng(0), [new(30), new(), new(9)], [{}, {}, {}]
    view = mix([store.steps(keys=["episode", "number"]) for store in stores])
    episodes = np.arange(6).reshape(2, 3)
    for turn in range(150):
        source, stream, done = turn % 2 * 2, int(rng.integers(3)), rng.random() < 0.15
        episode = episodes[turn % 2, stream]
        id = stores[source].add(episode=episode, done=done, stream=stream)
        if turn < 2 or rng.random() < 0.2:
            stores[source].label([id], number=turn)
            wanted[source][episode] = turn
        episodes[turn % 2, stream] += 6 * done
        if turn:
            batch = view[:]
            pairs = zip(batch.source, batch["episode"], strict=True)
            numbers = [wanted[source].get(episode, np.nan) for source, episode in pairs]
            assert np.array_equal(batch["number"], numbers, equal_nan=True)


def test_a_learner_may_start_before_its_actors_have_labelled_anything(new):
    first, second = new(), new(2)
    first.add(x=0)
    readers = [ReplayBuffer(actor.path, mode="r") for actor in (first, second)]
    view = mix([reader.steps(keys=["x", "task"]) for reader in readers])
    second.extend(x=[1, 2, 3])
    assert len(view) == 3
    for use in (lambda: view.sample(1), lambda: view.wait(1, timeout=0.02)):
        with pytest.raises(SchemaError, match="no field 'task'"):
            use()
    (labelling := threading.Timer(0.05, lambda: first.label([0], task="a"))).start()
    view.wait(3)
    labelling.join()
    assert view[:]["task"] == ["a", "", ""]
    second.label([2], task="b")
    assert view[:]["task"] == ["a", "b", "b"]
    second.close()
    with pytest.raises(SchemaError, match="no field 'tsak'"):
        readers[1].steps(keys="tsak")


def test_an_episodes_label_is_not_stored_as_steps(new, buffer):
    with pytest.raises(SchemaError, match="'task' has one value"):
        new().extend(buffer.episodes(keys=["reward", "task"])[0])


def test_a_copy_keeps_the_labels_in_its_keys_and_gives_them_to_its_map(new, buffer, tmp_path):
    view = buffer.steps(keys=["reward", "terminated", "task", "score"])
    mapped = view.map(lambda batch: batch | {"letters": np.array([*map(len, batch["task"])])})
    with merge(mapped, tmp_path / "copy", output="numpy") as copy:
        assert list(copy.schema) == ["reward", "terminated", "letters"]
        rows = copy.steps(keys=["reward", "task", "letters"])[:]
    assert rows["task"] == [TASKS[int(id)] for id in rows["reward"]]
    assert rows["letters"].tolist() == [len(task) for task in rows["task"]]
    assert len(new().extend(view)) == 12
    with pytest.raises(SchemaError, match="map changes the label 'score'"):
        new().extend(view.map(lambda batch: batch | {"score": -batch["score"]}))
    with pytest.raises(SchemaError, match="no field 'tsak'"):
        new().extend(ReplayBuffer(buffer.path, mode="r").steps(keys="tsak"))


def test_labels_of_two_types_are_not_mixed(new, buffer):
    other = filled(new)
    other.label([0], task=1)
    with pytest.raises(SchemaError, match="label 'task' holds values of different types"):
        mix([store.steps(keys="task") for store in (buffer, other)]).sample(2)


def test_row_ids_name_every_step_that_was_read(buffer):
    buffer.add_field("latent", Field("float32"), fill=0)
    views = [
        buffer.sequences(1, burn_in=2),
        buffer.sequences(3, burn_in=1, partial=True),
        buffer.sequences(4, cross_episodes=True),
        buffer.episodes(complete=False),
    ]
    for number, view in enumerate(views, 1):
        batch = view.sample(3)
        assert batch.row_ids.tolist() == np.where(batch.mask, batch["reward"], -1).tolist()
        kept = (batch | {"more": batch["reward"]}).to("cpu")[1:]
        assert (
            kept.row_ids.tolist()
            == kept.as_dict()["_row_ids"].tolist()
            == batch.row_ids[1:].tolist()
        )
        buffer.write(batch.row_ids, latent=np.full(batch.row_ids.shape, number, np.float32))
        read = np.isin(np.arange(12), batch.row_ids)
        assert ((buffer[:]["latent"] == number) == read).all()
    assert buffer.sample(2).row_ids is None


def test_row_ids_and_labels_of_a_mix_of_unlike_stores(new, buffer):
    other = new()
    other.extend(id=np.arange(6.0), task=["c"] * 6, done=np.arange(6) == 5)
    first = buffer.episodes(complete=True, keys=["reward", "task"])
    views = [
        first.map(lambda batch: {"id": batch["reward"], "task": batch["task"]}),
        other.episodes().map(lambda batch: {"id": batch["id"], "task": batch["task"][0][:1]}),
    ]
    (batch,) = mix(views).loader(4, shuffle=False, num_workers=1)
    ids = batch["id"] + (batch.source[:, None] << 48)
    assert batch.row_ids.tolist() == np.where(batch.mask, ids, -1).tolist()
    assert batch.row_ids[0].tolist() == [0, 2, 4, -1, -1, -1] and batch["task"] == ["a", "b", "c"]
    frame = mix(views).to_pandas()
    assert frame["task"].tolist() == ["a", "b", "c"] and list(map(len, frame["id"])) == [3, 4, 6]


def test_a_flat_name_reads_a_nested_field(buffer):
    batch = buffer[:]
    assert batch["obs/pos"] is batch["obs"]["pos"] is batch.get("obs/pos")
    assert batch["obs/arm"] is batch["obs"]["arm"] and batch["obs/arm/1"][0] == 1
    assert "obs/arm/0" in batch and list(batch) == ["obs", "reward", "terminated"]
    for name in ("obs/", "obs/arm/2", "obs/pos/0", "pos", 3):
        assert name not in batch and batch.get(name, 7) == 7
        with pytest.raises(KeyError):
            batch[name]
    assert Batch({"a": {"b/c": 1}, "a/d": 2})["a/b/c"] == 1


def test_a_flat_name_replaces_a_nested_field(buffer):
    batch = buffer[:2]
    changed = batch | {"obs/arm/1": 7, "obs/new": 8}
    changed["obs/pos"] = 9
    assert (changed["obs"]["arm"][1], changed["obs"]["pos"], changed["obs/new"]) == (7, 9, 8)
    changed |= {"obs/pos": 10}
    assert changed["obs"]["pos"] == 10 and list(changed) == [*batch, "obs/new"]
    assert batch["obs"]["arm"][1].tolist() == [1, 2] and batch["obs"]["pos"].shape == (2, 2)


def test_a_data_frame_has_a_row_for_each_item(new, buffer):
    pytest.importorskip("pandas")
    frame = buffer.transitions(gamma=0.5, keys=["obs", "task"]).where(rows=[2, 4, 9]).to_pandas()
    names = ["id", "episode", "step", "obs/pos", "obs/arm/0", "obs/arm/1", "task", "_discount"]
    assert list(frame) == names and frame["obs/arm/1"].dtype == np.int64
    assert frame.iloc[2].drop("obs/pos").tolist() == [9, 9, 0, 9, 10, "d", 0.5]
    assert frame["obs/pos"][1].tolist() == [4, -4] and frame["step"].tolist() == [1, 2, 0]
    episodes = mix([buffer.episodes(complete=True)] * 2).map(lambda b: {"r": -b["reward"]})
    frame = episodes.to_pandas()
    assert frame["episode"].tolist() == [0, 1, 2**48, 2**48 + 1]
    assert [own.tolist() for own in frame["r"][2:]] == [[0, -2, -4], [-1, -3, -5, -7]]
    pairs = buffer.where(rows=[1, 2]).map(lambda b: {"pair": [b["reward"], -b["reward"]]})
    assert pairs.to_pandas()["pair/1"].tolist() == [-1, -2]
    assert len(mix([pairs, buffer]).where(since=99).to_pandas()) == 0
    assert len(buffer.where(rows=[]).to_pandas()) == len(new().to_pandas()) == 0


@pytest.mark.parametrize("packed", [False, True])
def test_a_data_frame_holds_no_padding_and_loses_no_field(new, packed):
    pytest.importorskip("pandas")
    buffer = new(output="torch", fields={"tokens": Field("int32", (None,)), "info": Field("json")})
    for n in range(3):
        half = torch.tensor(n, dtype=torch.bfloat16)
        buffer.add(tokens=[n] * n, info={"n": n}, step=10 * n, half=half)
    frame = (buffer.packed() if packed else buffer).to_pandas()
    assert list(frame) == ["id", "episode", "_step", "tokens", "info", "step", "half"]
    assert [own.tolist() for own in frame["tokens"]] == [[], [1], [2, 2]]
    assert frame["info"][2] == {"n": 2} and frame["step"].sum() == 30 and frame["half"].sum() == 3
