"""The column `origin`, and `extend(new_only=True)`."""

import shutil

import numpy as np
import pytest

import diskreplay
from diskreplay import ReplayBuffer, SchemaError, inspection, merge, split


def episodes(buffer, count, length=3):
    steps = np.arange(count * length)
    buffer.extend(x=np.zeros(len(steps)), done=steps % length == length - 1)
    return buffer


def origins(buffer):
    return buffer.episode_table()["origin"].tolist()


def test_origins_follow_episodes_through_every_copy(tmp_path):
    one, two = (episodes(ReplayBuffer(tmp_path / name), 3) for name in "ab")
    wanted = origins(one) + origins(two)
    assert len(set(wanted)) == 6
    assert not list(one.path.glob("revisions*"))
    merged = merge([one, two.map(lambda batch: batch)], tmp_path / "merged")
    assert origins(merged) == wanted
    assert list(merged.episode_table()) == list(one.episode_table())
    assert inspection.episodes(merged)["origin"].tolist() == wanted
    with pytest.raises(SchemaError, match=r"the store has \[\]"):
        merged.remove_label("origin")
    train, validation = split(merged, tmp_path / "train", tmp_path / "validation")
    assert sorted(origins(train) + origins(validation)) == sorted(wanted)
    episodes(train, 1).extend(validation)
    assert set(origins(train)) > set(wanted)
    train.push(tmp_path / "pushed")
    inspection.salvage(tmp_path / "pushed", tmp_path / "salvaged")
    assert origins(ReplayBuffer(tmp_path / "salvaged")) == origins(train)
    assert origins(ReplayBuffer(tmp_path / "pushed")) == origins(train)


@pytest.mark.parametrize("copied", [False, True])
def test_an_origin_outlasts_its_first_row_in_every_process(tmp_path, copied):
    with ReplayBuffer(tmp_path / "ring", 10) as ring:
        ring.extend(episodes(ReplayBuffer(), 2, 5)) if copied else episodes(ring, 2, 5)
        wanted = origins(ring)
        for _ in range(4):
            ring.add(x=0.0, done=False)
            assert origins(ring)[:2] == origins(ReplayBuffer(ring.path, mode="r"))[:2] == wanted
            ring.commit()
        assert origins(merge(ring, tmp_path / "copy")) == (wanted := origins(ring))
    inspection.salvage(ring.path, tmp_path / "salvaged")
    assert origins(ReplayBuffer(tmp_path / "salvaged")) == wanted


def test_episodes_that_reuse_an_id_have_origins_of_their_own(tmp_path):
    with episodes(ReplayBuffer(tmp_path / "a"), 1, 1) as buffer:
        name = buffer.checkpoint()
        seen = origins(episodes(buffer, 1, 1))
        buffer.pop()
        seen += origins(episodes(buffer, 1, 1))[1:]
        buffer.restore(name)
        seen += origins(episodes(buffer, 1, 1))[1:]
        buffer.push(tmp_path / "pushed")
    shutil.copytree(tmp_path / "a", tmp_path / "copied")
    for name in ("a", "pushed", "copied"):
        with ReplayBuffer(tmp_path / name) as buffer:
            assert origins(buffer) == [seen[0], seen[3]]
            seen += origins(episodes(buffer, 1, 1))[2:]
    assert len(set(seen)) == 7


def test_a_label_named_origin_takes_the_column_and_changes_no_copy():
    source, pool = episodes(ReplayBuffer(), 2), ReplayBuffer()
    source.label([0, 3], origin="sim")
    assert len(pool.extend(source, new_only=True)) == 6
    episodes(source, 1).label(6, origin="sim")
    assert len(pool.extend(source, new_only=True)) == 3
    assert origins(pool) == ["sim"] * 3


def test_new_only_takes_each_ended_episode_once(tmp_path):
    actor, pool, random = (
        ReplayBuffer(capacity=50),
        ReplayBuffer(output="numpy"),
        np.random.default_rng(0),
    )
    assert not len(pool.extend(actor, new_only=True))
    for start in range(0, 300, 6):
        ids = np.arange(start, start + 6)
        actor.extend(x=ids, done=(ids + ids % 2 * 4) % 10 >= 8, stream=ids % 2)
        if random.random() < 0.7:
            pool.extend(actor, new_only=True)
            assert "open" not in pool.episode_table()["ending"]
    actor.end_episode()
    pool.extend(actor, new_only=True)
    assert sorted(pool[:]["x"]) == list(range(300))
    assert not len(pool.extend(pool, new_only=True)) and not len(
        actor.extend(pool.where(since=290), new_only=True)
    )
    with pytest.raises(TypeError, match="another buffer"):
        pool.extend(x=[1], done=[True], new_only=True)


@pytest.mark.parametrize(
    "cut",
    [
        lambda store: store.map(lambda batch: batch | {"done": batch["x"] % 4 == 3}),
        lambda store: store.where(rows=lambda rows: rows["x"] % 4 > 0),
    ],
)
def test_each_part_of_an_episode_has_an_origin_of_its_own(tmp_path, cut):
    actor, pool, direct = ReplayBuffer(), ReplayBuffer(), ReplayBuffer()
    actor.extend(x=range(12), done=np.arange(12) == 11)
    parts = merge(cut(actor), tmp_path / "parts")
    assert len(set(origins(parts))) == 3 and origins(parts)[:1] == origins(actor)
    for id in parts.episode_table()["id"]:
        pool.extend(parts.where(episodes=[id]), new_only=True)
        direct.extend(cut(actor), new_only=True)
    assert pool[:]["x"].tolist() == direct[:]["x"].tolist() == parts[:]["x"].tolist()
    assert origins(pool) == origins(direct) == origins(parts)


@pytest.mark.parametrize("with_next_obs", [False, True])
def test_a_copy_of_an_open_episode_does_not_stand_for_the_complete_one(with_next_obs):
    def add(steps):
        later = {"next_obs": steps + 1} if with_next_obs else {}
        actor.extend(obs=steps, done=steps == 9, **later)

    actor, pool = ReplayBuffer(), ReplayBuffer()
    add(np.arange(3))
    pool.extend(actor)
    add(np.arange(3, 10))
    assert [len(pool.extend(actor, new_only=True)) for _ in range(2)] == [10, 0]
    table = pool.episode_table()
    assert table["length"].tolist() == [3, 10] and table["complete"].tolist() == [False, True]


def test_what_was_dropped_or_evicted_does_not_come_back(tmp_path):
    actor = episodes(ReplayBuffer(), 2)
    with ReplayBuffer(tmp_path / "ring", 10) as ring:
        ring.extend(actor, new_only=True)
        ring.drop_episodes([0])
        for _ in range(5):
            assert len(ring.extend(episodes(actor, 2), new_only=True)) == 6
        ring.add_field("big", diskreplay.Field("uint8", (1 << 16,)))
        for _ in range(12):  # So that the log is compacted.
            ring.write(ring[:].ids, big=np.ones(1 << 16, np.uint8))
    assert not (ring.path / "revisions-00000001.bin").exists()
    with ReplayBuffer(ring.path) as ring:
        assert not len(ring.extend(actor, new_only=True))
        ring.clear()
        assert len(ring.extend(actor, new_only=True)) == 36


def test_a_copy_that_fails_part_way_leaves_its_episodes_lacking():
    actor, pool = episodes(ReplayBuffer(), 70, 1000), ReplayBuffer()

    def failing(batch):
        if len(batch.ids) > 1 and batch.ids[-1] == 69_999 and pool.schema:
            raise KeyboardInterrupt
        return batch

    with pytest.raises(KeyboardInterrupt):
        pool.extend(actor.map(failing), new_only=True)
    assert len(pool.extend(actor, new_only=True)) == 70_000
    assert origins(pool) == origins(actor)
