"""The episode index, through `episode_table`, `locate` and `shift`."""

import tracemalloc

import numpy as np
import pytest

from diskreplay import ReplayBuffer, inspection
from tests.helpers import copy_live


def test_the_table_is_that_of_inspection(new):
    buffer = new(9)
    assert {len(column) for column in buffer.episode_table().values()} == {0}
    ids = np.arange(12)
    buffer.extend(reward=ids * 1.0, terminated=ids == 6, truncated=ids == 9, stream=ids % 2)
    buffer.end_episode(0)
    table = buffer.episode_table()
    assert len(set(table["origin"])) == 4
    assert {name: column.tolist() for name, column in table.items() if name != "origin"} == {
        "id": [3, 4, 8, 11],
        "last_id": [9, 6, 10, 11],
        "stream": [1, 0, 0, 1],
        "length": [4, 2, 2, 1],
        "return": [24, 10, 18, 11],
        "ending": ["truncated", "terminated", "cut", "open"],
        "complete": [False, False, True, False],
    }
    np.testing.assert_equal(inspection.episodes(buffer), table)
    table["length"][:] = 0
    assert buffer.episode_table()["length"].tolist() == [4, 2, 2, 1]


def test_locate_and_shift_keep_the_shape_and_know_what_is_absent(new):
    buffer = new(5)
    buffer.extend(x=np.arange(7), done=np.arange(7) == 4)
    assert buffer.shift([[2], [5]], range(3)).tolist() == [[2, 3, 4], [5, 6, -1]]
    assert buffer.shift(4, -2).tolist() == 2
    assert buffer.shift([-1, 1, 7, 1 << 60], 0).tolist() == [-1] * 4
    assert buffer.shift(3, [2**63 - 1, -(2**63)]).tolist() == [-1, -1]
    assert buffer.locate([[3, 6], [-1, 2]])["step"].tolist() == [[1, 1], [-1, 0]]
    assert buffer.locate(4)["episode"].tolist() == 2
    with pytest.raises(KeyError, match="id 1 is gone"):
        buffer.locate([3, 1])
    with pytest.raises(TypeError, match="steps must be integers"):
        buffer.shift(3, 0.5)


@pytest.mark.parametrize("streams", [3, 700])
def test_a_ring_of_streams_in_any_order_agrees_with_a_sort(new, streams):
    random, buffer = np.random.default_rng(streams), new(20_000)
    stream, done = random.integers(0, streams, 90_000), random.random(90_000) < 0.02
    for start in range(0, 90_000, 1500):
        piece = slice(start, start + 1500)
        buffer.extend(done=done[piece], reward=np.ones(1500), stream=stream[piece])
        ids = np.arange(max(piece.stop - 20_000, 0), piece.stop)
        order = ids[np.argsort(stream[ids], kind="stable")]
        starts = np.append(True, done[order[:-1]] | (np.diff(stream[order]) != 0))
        episode = np.cumsum(starts) - 1
        found = buffer.locate(order)
        assert (found["episode"] == order[starts][episode]).all()
        assert (found["step"] == np.arange(len(ids)) - np.flatnonzero(starts)[episode]).all()
        later = np.where(episode[7:] == episode[:-7], order[7:], -1)
        assert (buffer.shift(order[:-7], 7) == later).all()
        table = buffer.episode_table()
        assert (table["return"] == table["length"]).all() and table["length"].sum() == len(ids)


@pytest.mark.parametrize(("order", "bytes_a_row"), [("runs", 0.2), ("lockstep", 0.2), ("any", 12)])
def test_the_memory_of_the_index(new, order, bytes_a_row):
    ids, buffer = np.arange(1_000_000), new()
    streams = {
        "runs": 0 * ids,
        "lockstep": ids % 8,
        "any": np.random.default_rng(0).integers(0, 8, 10**6),
    }
    buffer.extend(done=ids % 1001 == 0, stream=streams[order])
    buffer.locate(0)
    with ReplayBuffer(buffer.path, mode="r") as reader:
        tracemalloc.start()
        reader.locate(0)
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert 80_000 < used < bytes_a_row * len(ids)


def test_an_episode_goes_on_after_its_stream_has_paused_past_the_ring(new):
    buffer = new(100)
    buffer.extend(x=[0, 1], stream=1)
    chosen = buffer.where(episodes=[0])
    buffer.extend(x=np.zeros(500, int))
    assert len(chosen) == 0
    buffer.extend(x=[2, 3], stream=1)
    assert chosen[:]["x"].tolist() == [2, 3]
    assert buffer.episodes()[-1]["x"].tolist() == [2, 3]
    assert not buffer.episode_table()["complete"].any()


def test_streams_may_have_any_numbers(new):
    buffer = new(4)
    for stream in (5, 1_048_575, 0, 5, 1_048_575):
        buffer.add(x=stream, stream=stream)
        assert buffer.locate(buffer[-1:].ids)["stream"] == stream
    buffer.end_episode(5)
    table = buffer.episode_table()
    assert table["stream"].tolist() == [1_048_575, 0, 5] and table["length"].tolist() == [2, 1, 1]
    assert table["ending"].tolist() == ["open", "open", "cut"]


def endings(buffer):
    table = buffer.episode_table()
    return list(zip(table["length"].tolist(), table["ending"], table["complete"], strict=True))


def take(buffer, start, stop, has_next_obs, **more):
    obs = np.arange(start, stop)
    buffer.extend({"obs": obs} | ({"next_obs": obs + 1} if has_next_obs else {}), **more)


@pytest.mark.parametrize("has_next_obs", [False, True])
@pytest.mark.parametrize("how", ["close", "kill", "restore"])
def test_a_take_that_is_cut_off_is_never_complete(new, tmp_path, how, has_next_obs):
    buffer = new()
    take(buffer, 0, 5, has_next_obs)
    path = copy_live(buffer.path, tmp_path / "killed") if how == "kill" else buffer.path
    if how == "restore":
        buffer.restore(buffer.checkpoint())
    else:
        buffer.close()
        with ReplayBuffer(path) as curator:
            curator.label(0, seen=True)
        buffer = ReplayBuffer(path)
    with buffer:
        assert endings(buffer) == [(5, "interrupted" if how == "kill" else "open", False)]
        for _ in range(2):
            take(buffer, 100, 101, has_next_obs)
            assert endings(buffer) == [(5, "interrupted", False), (1, "open", False)]
            assert not len(buffer.episodes(complete=True))
            buffer.pop()
        take(buffer, 5, 7, has_next_obs)
        buffer.end_episode()
        wanted = [(5, "interrupted", False), (2, "cut", True)]
        assert endings(buffer) == ([(7, "cut", True)] if has_next_obs else wanted)


def test_after_reopening_an_episode_can_be_ended_or_its_last_row_replaced(new):
    buffer = new()
    buffer.extend(x=range(6), done=[0, 0, 0, 0, 0, 1], stream=[1, 1, 0, 0, 0, 0])
    buffer.close()
    with ReplayBuffer(buffer.path) as buffer:
        buffer.end_episode(1)
        buffer.add(buffer.pop() | {"x": 9})
        assert endings(buffer) == [(2, "cut", True), (4, "terminated", True)]


def test_a_stream_that_starts_again_inherits_nothing_from_an_evicted_episode(new):
    buffer = new(10)
    take(buffer, 0, 3, True, stream=1)
    take(buffer, 0, 3, True, stream=2)
    buffer.drop_episodes(0)
    buffer.label(3, task="old")
    take(buffer, 0, 20, True)
    take(buffer, 50, 52, True, stream=1)
    take(buffer, 60, 62, True, stream=2)
    table = buffer.episode_table()
    assert table["stream"].tolist() == [0, 1, 2] and table["task"].tolist() == ["", "", ""]


def test_streams_that_come_and_go_leave_nothing_in_a_labelled_ring(new):
    sizes = []
    for streams in (4, 50_000):
        buffer = new(1001)
        for start in range(0, 50_000, 1000):
            episodes = np.arange(start, start + 1000)
            ids = buffer.extend(done=[False, True] * 1000, stream=episodes.repeat(2) % streams)
            buffer.label(ids[1::2], number=episodes)
            buffer.commit()
        assert buffer.episode_table()["number"].tolist() == list(range(49_499, 50_000))
        sizes.append((buffer.path / "state").stat().st_size)
    assert sizes[0] == sizes[1]
