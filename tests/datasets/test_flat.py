"""Flat files, as people save them."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from diskreplay import ReplayBuffer
from diskreplay.errors import DatasetError
from tests.datasets.sources import Imported, d4rl, flags, save


@pytest.fixture(params=["data.hdf5", "data.npz"])
def load(request, tmp_path):
    return lambda arrays, **options: Imported(
        save(tmp_path / request.param, arrays), tmp_path, **options
    )


def test_every_step_is_a_row_and_the_tail_is_kept(load):
    data = load(d4rl())
    assert set(data.rows) == {"obs", "action", "reward", "terminated", "truncated"}
    assert_array_equal(data["obs"], d4rl()["observations"], strict=True)
    assert_array_equal(data["reward"], d4rl()["rewards"], strict=True)
    assert (data.where("terminated"), data.where("truncated")) == ([2], [4])
    assert data.lengths == [3, 2, 1]
    assert "middle of an episode" in data.warnings
    assert all(note in data.warnings for note in data.source["notes"])


def test_a_complete_file_gives_no_warning(load):
    assert load(d4rl(timeouts=flags(6, 5))).warnings == ""


def test_no_next_observation_comes_from_another_episode(load):
    with ReplayBuffer(load(d4rl()).path, output="numpy") as buffer:
        buffer.add(obs=[50, 50], action=0, reward=0.0, terminated=False, truncated=False)
        batch = buffer.transitions()[:]
    assert batch["obs"][:, 0].tolist() == [0, 2, 4, 6]
    assert batch["next_obs"][:, 0].tolist() == [2, 4, 4, 8]


def test_float_flags_and_columns_are_flattened(load):
    arrays = d4rl()
    for key in ("terminals", "timeouts", "rewards"):
        arrays[key] = arrays[key].astype(np.float32)[:, None]
    data = load(arrays)
    assert data["reward"].shape == (6,)
    assert_array_equal(data["terminated"], flags(6, 2), strict=True)


@pytest.mark.parametrize(
    ("marks", "terminated", "truncated"),
    [
        ({"dones": flags(6, 2, 4), "timeouts": flags(6, 4)}, [2], [4]),
        ({"done": flags(6, 2, 4), "terminals": flags(6, 2)}, [2], [4]),
        ({"dones_float": flags(6, 2, 4) * 1.0, "masks": 1.0 - flags(6, 2)}, [2], [4]),
        ({"not_done": 1.0 - flags(6, 2, 4)}, [2, 4], []),
        ({"Dones": flags(6, 2, 4)}, [2, 4], []),
        ({"episode_starts": flags(6, 0, 3, 5)}, [], [2, 4, 5]),
        ({"index": np.array([3, 0, 5]), "done": flags(6, 2)}, [2], [4, 5]),
        ({"terminals": flags(6, 2), "timeouts": flags(6, 4), "dones": flags(6, 0, 1)}, [2], [4]),
    ],
)
def test_each_way_of_marking_ends(load, marks, terminated, truncated):
    data = load(d4rl(terminals=None, timeouts=None) | marks)
    assert (data.where("terminated"), data.where("truncated")) == (terminated, truncated)
    assert data.lengths == [3, 2, 1]


def test_states_are_observations_only_where_there_are_no_others(load):
    states = np.arange(6.0)
    assert_array_equal(load(d4rl(states=states))["states"], states)
    data = load(d4rl(observations=None, states=states, next_states=states + 1))
    assert_array_equal(data["next_obs"], states + 1)


def test_roles_name_unusual_keys(load):
    arrays = {"s/x": np.arange(3), "a": np.ones(3), "r": np.ones(3), "end": flags(3, 1)}
    arrays["obs"] = np.zeros(3)
    data = load(arrays, roles={"obs": "s", "action": "a", "reward": "r", "terminated": "end"})
    assert data["obs"]["x"].tolist() == [0, 1, 2]
    assert data["raw_obs"].tolist() == [0, 0, 0]
    assert data.lengths == [2, 1]


def test_max_episode_steps_counts_from_each_end_across_slabs(load):
    rows, limit = 3000, 7
    terminals = np.random.default_rng(0).random(rows) < 0.05
    wide = np.zeros((rows, 8000), np.uint8)
    data = load(
        {"obs": wide, "action": np.arange(rows), "terminals": terminals}, max_episode_steps=limit
    )
    expected, steps = [], 0
    for row in range(rows):
        steps = 0 if terminals[row] else steps + 1
        if steps == limit:
            expected.append(row)
            steps = 0
    assert data.where("truncated") == expected
    assert_array_equal(data["terminated"], terminals)
    assert_array_equal(data["action"], np.arange(rows))


def test_unmarked_time_limits_are_found_from_next_observations(load):
    obs = np.array([0.0, 1, 2, 10, 11, 20])
    data = load(d4rl(observations=obs, next_observations=obs + 1, timeouts=None))
    assert data.lengths == [3, 2, 1]
    assert data.where("truncated") == []


@pytest.mark.parametrize("dtypes", [("f4", "f8"), ("f8", "f4"), ("u1", "i8")])
def test_unmarked_time_limits_are_found_whatever_the_dtypes(load, dtypes):
    obs = np.array([0, 1, 2, 10, 11, 20]) + 0.1
    own, later = obs.astype(dtypes[0]), (obs + 1).astype(dtypes[1])
    data = load(d4rl(observations=own, next_observations=later, timeouts=None))
    assert data.lengths == [3, 2, 1]
    assert data.labels["ending"].tolist() == ["terminated", "cut", "interrupted"]
    assert_array_equal(data["next_obs"], later, strict=True)


def test_observations_may_include_each_final_one(load):
    data = load(d4rl(observations=np.array([0, 1, 2, 3, 10, 11, 12, 20, 21])))
    assert data["obs"].tolist() == [0, 1, 2, 10, 11, 20]
    assert data["next_obs"].tolist() == [1, 2, 3, 11, 12, 21]


def test_one_observation_more_is_not_spread_over_several_episodes(load):
    with pytest.raises(DatasetError, match=r"'observations' has shape \(7,\).*6 steps"):
        load(d4rl(observations=np.arange(7)))


def test_other_keys_are_kept_or_named(load):
    extra = {
        "infos/goal": np.ones((6, 2)),
        "info/x": np.arange(6, dtype=np.int16),
        "task": np.array([b"lift", "tür".encode()] * 3),
        "metadata/policy/weight": np.ones((6, 3)),
        "metadata/iteration": np.array(7),
        "returns": np.ones(3),
        "secret": np.ones(6),
    }
    data = load(d4rl() | extra, skip=["secret"])
    assert set(data.rows) - set(load(d4rl()).rows) == {"infos", "info", "task"}
    assert_array_equal(data["info"]["x"], extra["info/x"], strict=True)
    assert list(data["task"]) == ["lift", "tür"] * 3
    assert data.source["metadata"] == {"metadata/iteration": 7}
    assert "'returns'" in data.warnings
    assert "'metadata'" in data.warnings


def test_byte_order_and_memory_order_do_not_matter(load):
    obs = np.asfortranarray(np.arange(36, dtype=">f4").reshape(6, 2, 3))
    data = load(d4rl(observations=obs, actions=np.arange(6, dtype=">i2")))
    assert_array_equal(data["obs"], obs)
    assert data["action"].tolist() == list(range(6))


def test_a_flag_that_was_never_written_is_false(tmp_path):
    with h5py.File(save(tmp_path / "data.h5", d4rl(timeouts=None)), "a") as file:
        file.create_dataset("timeouts", (6,), bool)
    assert Imported(tmp_path / "data.h5", tmp_path).lengths == [3, 3]


def test_a_folder_is_read_in_natural_order_and_each_file_ends_an_episode(tmp_path):
    for number in (10, 2, 1):
        arrays = {"obs": np.arange(3) + number * 10, "action": np.ones(2), "reward": np.ones(2)}
        save(tmp_path / "episodes" / f"ep{number}.npz", arrays)
    (tmp_path / "episodes" / "._ep1.npz").write_text("left by macOS")
    data = Imported(tmp_path / "episodes", tmp_path)
    assert data["next_obs"].tolist() == [11, 12, 21, 22, 101, 102]
    assert data.where("truncated") == [1, 3, 5]


def test_import_and_export_never_load_torch(tmp_path):
    source = save(tmp_path / "data.h5", d4rl())
    script = (
        "import sys, diskreplay as d\n"
        "b = d.import_dataset(sys.argv[1], sys.argv[2] + '/store')\n"
        "d.export_dataset(b, sys.argv[2] + '/out.npz', format='npz')\n"
        "d.merge([b], sys.argv[2] + '/merged')\n"
        "d.mean_std(b, 'obs')\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", script, source, tmp_path], check=True)
