"""Opening, adding, editing and copying."""

import collections
import gc
import pickle
import threading

import numpy as np
import pytest

from diskreplay import DiskReplayError, Field, ReplayBuffer, SchemaError, StoreLockedError
from tests.helpers import folder_bytes, run_python


def test_reopening_neither_doubles_nor_loses_rows(tmp_path):
    with ReplayBuffer(tmp_path / "new" / "store", 1e3) as buffer:
        buffer.extend(x=np.arange(100))
    for _ in range(2):
        with ReplayBuffer(tmp_path / "new" / "store") as buffer:
            assert (buffer.capacity, buffer[:]["x"].tolist()) == (1000, list(range(100)))


def test_an_exception_does_not_ruin_the_recording(tmp_path):
    with pytest.raises(RuntimeError), ReplayBuffer(tmp_path) as buffer:
        buffer.extend(x=[0, 1, 2], done=[True, True, False])
        raise RuntimeError
    with ReplayBuffer(tmp_path) as buffer:
        assert buffer.add(x=3, done=True) == 3
        assert buffer[:]["x"].tolist() == [0, 1, 2, 3]


def test_modes(tmp_path, new):
    with pytest.raises(FileNotFoundError):
        ReplayBuffer(tmp_path / "absent", mode="r")
    assert not (tmp_path / "absent").exists()
    buffer = new(mode="x")
    buffer.add(x=1)
    with pytest.raises(FileExistsError):
        ReplayBuffer(buffer.path, mode="x")
    with pytest.raises(StoreLockedError):
        ReplayBuffer(buffer.path)
    with pytest.raises(ValueError, match="mode must be"):
        ReplayBuffer(buffer.path, mode="r+")
    reader = ReplayBuffer(buffer.path, mode="r")
    for write in (reader.clear, reader.commit, reader.pop, lambda: reader.add(x=1)):
        with pytest.raises(DiskReplayError, match="reading only"):
            write()
    buffer.add(x=2)
    assert reader[:]["x"].tolist() == [1, 2]


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="other files"):
        ReplayBuffer(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("capacity", [0, -1, 2.5, float("inf"), float("nan"), "10", True])
def test_a_senseless_capacity_is_refused_before_anything_is_made(tmp_path, capacity):
    with pytest.raises((ValueError, TypeError), match="capacity"):
        ReplayBuffer(tmp_path / "store", capacity)
    assert not (tmp_path / "store").exists()


def test_what_is_stored_cannot_be_contradicted_on_reopening(new):
    buffer = new(10, roles={"reward": "rew"}, fields={"x": Field("float32")})
    buffer.add(x=1, rew=1)
    buffer.close()
    for options, message in [
        ({"capacity": 11}, "resize"),
        ({"roles": {"reward": "x"}}, "reward"),
        ({"fields": {"x": Field("int8")}}, "'x'"),
        ({"fields": {"y": Field()}}, "'y'"),
        ({"detect_resets": False}, "detect_resets"),
    ]:
        with pytest.raises(SchemaError, match=message):
            ReplayBuffer(buffer.path, **options)
    with ReplayBuffer(buffer.path, 10, roles={"reward": "rew"}, fields={"x": Field("f4")}) as same:
        assert len(same) == 1


def test_options_given_before_the_first_row_are_kept(new):
    buffer = new(fields={"x": Field("uint8")})
    buffer.close()
    with ReplayBuffer(buffer.path, roles={"reward": "y"}) as buffer:
        buffer.add(x=1, y=2)
        assert buffer.schema == {"x": Field("uint8", ()), "y": Field("float32", ())}


def test_a_closed_buffer_refuses_but_its_batches_stay_valid(new):
    buffer = new()
    buffer.extend(x=[1, 2])
    view, batch = buffer.steps(), buffer[:]
    buffer.close()
    for use in (lambda: len(buffer), lambda: view.sample(1), lambda: buffer.add(x=3)):
        with pytest.raises(DiskReplayError, match="closed"):
            use()
    assert "closed" in repr(buffer)
    assert batch["x"].tolist() == [1, 2]


def test_a_buffer_that_is_dropped_lets_go_of_the_store_unless_a_view_lives(tmp_path):
    buffer = ReplayBuffer(tmp_path)
    buffer.add(x=1)
    view = buffer.steps()
    del buffer
    gc.collect()
    assert view[0]["x"] == 1
    del view
    gc.collect()
    ReplayBuffer(tmp_path).close()


def test_a_row_may_be_keywords_a_mapping_or_a_named_tuple(new):
    buffer, Step = new(), collections.namedtuple("Step", "a b")
    buffer.add(a=0, b=1)
    buffer.add({"b": 3, "a": 2})
    buffer.add(Step(4, 5))
    buffer.add({"a": 6}, b=7)
    buffer.extend(Step([8], [9]))
    buffer.extend([Step(10, 11), {"a": 12, "b": 13}])
    assert buffer[:]["a"].tolist() == list(range(0, 14, 2))
    assert buffer[:]["b"].tolist() == list(range(1, 14, 2))
    with pytest.raises(SchemaError, match="'a' was given twice"):
        buffer.add({"a": 1, "b": 1}, a=2)


def test_a_first_call_that_fails_or_is_empty_fixes_nothing(new):
    buffer = new()
    with pytest.raises(SchemaError, match="same number of rows"):
        buffer.extend(x=[1, 2], y=[1])
    assert len(buffer.extend(x=[])) == len(buffer.extend(x=[1], where=[False])) == 0
    buffer.add(other="fine")
    assert list(buffer.schema) == ["other"]
    assert len(buffer.extend(other=[])) == 0


@pytest.mark.parametrize(
    "arguments",
    [{"stream": -1}, {"stream": 1 << 20}, {"stream": [0]}, {"stream": 0.5}, {"where": [0, 1]}],
)
def test_bad_streams_and_masks_are_refused(new, arguments):
    buffer = new()
    with pytest.raises(SchemaError, match=next(iter(arguments))):
        buffer.extend(x=[1, 2], **arguments)
    assert len(buffer) == 0


def test_ids_go_on_as_the_ring_turns_and_only_pop_winds_them_back(new):
    buffer = new(3)
    assert buffer.extend(x=np.arange(7)).tolist() == list(range(7))
    assert buffer.pop() == {"x": 6}
    assert buffer[:].ids.tolist() == [4, 5]
    assert buffer.add(x=60) == 6
    buffer.clear()
    with pytest.raises(IndexError, match="empty"):
        buffer.pop()
    assert buffer.add(x=7) == 7


def test_growing_does_not_bring_evicted_rows_back(new):
    buffer = new(4)
    buffer.extend(x=np.arange(6))
    buffer.resize(2)
    buffer.resize(None)
    buffer.extend(x=np.arange(6, 11))
    assert buffer[:]["x"].tolist() == list(range(4, 11))


def test_attrs(new):
    buffer = new()
    buffer.attrs.update(env="Pong", bounds=np.array([0.5, 2]), gone=1)
    del buffer.attrs["gone"]
    buffer.attrs["bounds"].append(3)
    for value in (object(), "x" * (1 << 20)):
        with pytest.raises(SchemaError, match="attrs"):
            buffer.attrs.update(env="lost", bad=value)
    assert ReplayBuffer(buffer.path, mode="r").attrs == {"env": "Pong", "bounds": [0.5, 2]}


def test_another_buffer_is_appended_with_its_episodes(new):
    source = new(7, detect_resets=False, fields={"r": Field("int32", (None,))})
    for step in range(4):
        obs = [step * 2.0, step * 2.0 + 1]
        source.extend(obs=obs, next_obs=[-1.0, -1.0], r=[[step] * step] * 2, stream=[0, 1])
        if step == 1:
            source.end_episode(1)
    target = new(fields={"r": Field("int32", (None,))})
    target.add(obs=50.0, next_obs=2.0, r=[])
    assert target.extend(source).tolist() == list(range(1, 8))
    assert [episode["obs"].tolist() for episode in target.episodes()] == [
        [50],
        [1, 3],
        [2, 4, 6],
        [5, 7],
    ]
    assert target[-1]["r"].tolist() == [3, 3, 3]


def test_a_new_buffer_takes_the_schema_of_the_one_appended(new):
    source = new(roles={"reward": "rew"}, fields={"tag": Field("json")})
    source.extend(rew=[1, 2], frame=np.ones((2, 99), "uint8"), tag=[{}, [1]], done=[False, True])
    copy = new(fields={"frame": Field(compress=True)})
    copy.extend(source)
    copy.extend(copy)
    assert copy.schema == source.schema | {"frame": Field("uint8", (99,), compress=True)}
    assert copy.transitions(2, 1.0)[:]["rew"].tolist() == [3, 2, 3, 2]
    assert copy[:]["tag"] == [{}, [1], {}, [1]]


def test_appending_a_buffer_is_all_or_none(new):
    source, target = new(), new()
    source.extend(x=np.arange(100_000))
    target.add(x=np.uint16(7))
    with pytest.raises(SchemaError, match="65536"):
        target.extend(source)
    assert target.add(x=8) == 1
    assert ReplayBuffer(target.path, mode="r")[:]["x"].tolist() == [7, 8]


def test_threads_add_and_sample_at_once(new):
    buffer = new(500)
    buffer.add(obs=np.zeros(300), next_obs=np.ones(300))

    def act(stream):
        for step in range(2000):
            buffer.add(obs=np.full(300, step), next_obs=np.full(300, step + 1), stream=stream)

    actors = [threading.Thread(target=act, args=[stream]) for stream in (1, 2)]
    for actor in actors:
        actor.start()
    while any(actor.is_alive() for actor in actors):
        batch = buffer.sequences(1).sample(8)
        assert (batch["next_obs"] == batch["obs"] + 1).all()
    assert buffer[-1:].ids.tolist() == [4000]


def test_a_buffer_unpickles_as_a_live_reader(new):
    buffer = new()
    buffer.add(x=0)
    copy = pickle.loads(pickle.dumps(buffer))
    buffer.add(x=1)
    assert copy[:]["x"].tolist() == [0, 1]
    with pytest.raises(DiskReplayError, match="reading only"):
        copy.add(x=2)


def test_writing_and_reading_as_numpy_never_import_torch(tmp_path):
    script = f"""
import sys, diskreplay
with diskreplay.ReplayBuffer({str(tmp_path)!r}, output="numpy") as buffer:
    buffer.add(obs=[1.0], reward=1, done=True, info={{}}, text="a")
    buffer.transitions(2).prioritized().sample(1), buffer.episodes()[0], buffer.state_dict()
print("torch" in sys.modules)
"""
    assert run_python("-c", script).strip() == "False"


def test_a_ten_row_store_is_small(new):
    buffer = new(1e9)
    buffer.extend(obs=np.zeros((10, 17)), reward=np.zeros(10))
    assert folder_bytes(buffer.path) < 100_000


@pytest.mark.parametrize("envs", [1, 8])
def test_a_full_ring_holds_each_frame_once(new, envs):
    capacity, random = 12_000, np.random.default_rng(0)
    buffer = new(capacity)
    frames = random.integers(0, 256, (200 + envs, 84, 84), np.uint8)
    frames[-envs:] = frames[:envs]
    for _ in range(2 * capacity // 200):
        buffer.extend(obs=frames[:-envs], next_obs=frames[envs:], stream=np.arange(200) % envs)
    buffer.commit()
    assert folder_bytes(buffer.path) < 1.15 * capacity * 84 * 84


def test_clearing_between_rollouts_does_not_grow_the_disk(new):
    buffer, sizes = new(), []
    for rollout in range(60):
        buffer.extend(x=np.random.default_rng(rollout).random((100, 500)))
        sizes.append(folder_bytes(buffer.path))
        buffer.clear()
    assert max(sizes[30:]) <= 1.2 * max(sizes[:30]) < 20 * 100 * 500 * 8


def test_later_steps_of_a_vector_env_are_checked_like_the_first(new):
    buffer, streams = new(fields={"pair": Field()}), np.arange(2)

    def step(pair, action=(0, 1), **options):
        return buffer.extend(pair=pair, action=list(action), stream=streams, **options).tolist()

    for _ in range(3):
        step(([1, 2], [3, 4]))
    assert step([(5, 6), (7, 8)]) == [6, 7]
    assert step(([0, 9], [0, 9]), action=[0.5, 1], where=[False, True]) == [8]
    for action, message in [([0.5, 1], "cannot hold 0.5"), ([1], "same number of rows")]:
        with pytest.raises(SchemaError, match=message):
            step(([1, 2], [3, 4]), action)
    assert [part.tolist() for part in buffer[5:]["pair"]] == [[2, 5, 7, 9], [4, 6, 8, 9]]
    streams += 2
    step(([1, 2], [3, 4]))
    assert len(buffer.episodes()) == 4


def test_a_store_that_is_cleared_again_and_again_makes_few_chunks(new):
    buffer, made = new(), []
    for _ in range(40):
        for _ in range(16):
            buffer.extend(x=np.zeros((512, 30)))
        made.append(max(buffer.store.latest().table.chunks))
        buffer.clear()
    assert made[-1] - made[-11] <= 4 and folder_bytes(buffer.path) < 40 << 20


def test_small_rows_after_large_ones_reserve_little_disk(new):
    buffer = new(fields={"x": Field("uint8", (None,))})
    buffer.extend(x=[np.full(50_000, row, np.uint8) for row in range(100)])
    buffer.commit()
    before = folder_bytes(buffer.path)
    buffer.extend(x=[np.full(1, row % 200, np.uint8) for row in range(10_000)])
    copy = new()
    copy.extend(buffer)
    for each in (buffer, copy):
        each.close()
        assert folder_bytes(each.path) < 1.6 * before
