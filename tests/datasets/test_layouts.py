"""Formats whose files are made here from their published layout."""

import h5py
import numpy as np
import pytest

from diskreplay.errors import DatasetError
from tests.datasets.sources import Imported, d4rl, flags, save


def demo(name, steps, **arrays):
    arrays = {"actions": np.arange(steps), "obs/x": np.arange(steps) * 1.0} | arrays
    return {f"{name}/{key}": array for key, array in arrays.items() if array is not None}


def test_robomimic_dones_do_not_end_a_demonstration(tmp_path):
    arrays = demo("data/demo_10", 2, dones=[1, 0]) | demo("data/demo_2", 4, dones=[0, 1, 1, 1])
    data = Imported(save(tmp_path / "a.h5", arrays | demo("data/demo_3", 0)), tmp_path)
    assert data.lengths == [4, 2]
    assert (data.where("terminated"), data.where("truncated")) == ([3], [5])
    assert data["dones"].tolist() == [0, 1, 1, 1, 1, 0]


def test_libero_actions_are_paired_with_what_was_seen_before_them(tmp_path):
    for task in ("close", "open"):
        last = flags(3, 2).astype(np.uint8)
        after = {"obs/x": [1, 2, 3], "robot_states": [1, 2, 3], "rewards": last, "dones": last}
        arrays = after | {"actions": [0, 10, 20], "states": [0, 1, 2]}
        arrays = {f"data/demo_0/{key}": values for key, values in arrays.items()}
        with h5py.File(save(tmp_path / "suite" / f"{task}.hdf5", arrays), "a") as file:
            file["data"].attrs["problem_info"] = f'{{"language_instruction": "{task} it"}}'
    data = Imported(tmp_path / "suite", tmp_path)
    assert data["action"].tolist() == [10, 20] * 2
    for before in (data["obs"]["x"], data["states"], data["robot_states"]):
        assert before.tolist() == [1, 2] * 2
    assert data["next_obs"]["x"].tolist() == [2, 3] * 2
    assert data["reward"].tolist() == data["terminated"].tolist() == [0, 1] * 2
    assert data.told == {"task": ["close it", "open it"]}
    assert "LIBERO" in data.warnings
    assert Imported(tmp_path / "suite", tmp_path, format="robomimic").lengths == [3, 3]


def test_robomimic_says_that_dones_may_mark_failures(tmp_path):
    source = save(tmp_path / "a.h5", demo("data/demo_0", 2, dones=[0, 1]))
    assert "was read as terminations" in Imported(source, tmp_path).warnings
    assert Imported(source, tmp_path, roles={"terminated": None}).where("truncated") == [1]


@pytest.mark.parametrize("group", ["data/demo_{}", "traj_{}", "episode_{}", "runs/take {}"])
def test_attributes_of_episodes_are_labels(tmp_path, group):
    source = save(tmp_path / "a.h5", demo(group.format(0), 2) | demo(group.format(1), 3))
    with h5py.File(source, "a") as file:
        file[group.format(0)].attrs.update(success=True, seed=5, length=2, by="Zoë", pose=[1, 2])
        file[group.format(1)].attrs.update(success=False, seed=np.uint64(2**63 + 1), length=3.5)
    data = Imported(source, tmp_path)
    assert data.told == {
        "success": [True, False],
        "seed": ["5", str(2**63 + 1)],
        "raw_length": [2, 3.5],
        "by": ["Zoë", ""],
    }
    assert "skipped each episode's 'pose'" in data.warnings
    assert "by" not in Imported(source, tmp_path, skip=["by"]).told


def test_success_at_the_last_step_is_a_label(tmp_path):
    arrays = demo("traj_0", 2, success=[1, 0]) | demo("traj_1", 3, success=[0, 0, 1])
    assert Imported(save(tmp_path / "a.h5", arrays), tmp_path).told == {"success": [False, True]}


def test_older_dreamer_chunks_keep_the_agents_state_out_of_obs(tmp_path):
    arrays = {key: np.ones((3, 2)) for key in ("image", "vector", "action", "deter", "stoch")}
    arrays |= {"reward": np.ones(3), "is_first": flags(3, 0), "reset": flags(3, 2)}
    data = Imported(save(tmp_path / "20230101T000000F1-a-b-3.npz", arrays), tmp_path)
    assert set(data["obs"]) == {"image", "vector"}
    assert {"reset", "deter", "stoch"} < set(data.rows)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"rewards": None}, r"'rewards' is missing from demo_1.*skip=\['rewards'\]"),
        ({"obs/x": np.ones((2, 3))}, r"'obs/x' has rows of shape \(3,\) in demo_1"),
        ({"obs/x": np.ones(6)}, r"'obs/x' has shape \(6,\) in demo_1"),
    ],
)
def test_demos_may_not_differ_in_what_training_needs(tmp_path, second, message):
    rewards = {"rewards": np.ones(2)}
    arrays = demo("data/demo_0", 2, **rewards) | demo("data/demo_1", 2, **rewards | second)
    source = save(tmp_path / "a.h5", arrays)
    with pytest.raises(DatasetError, match=message):
        Imported(source, tmp_path)
    assert Imported(source, tmp_path, skip=list(second)).lengths == [2, 2]


def test_a_later_wider_dtype_is_not_rounded(tmp_path):
    arrays = demo("data/demo_0", 1, rewards=[1]) | demo("data/demo_1", 1, rewards=[0.1])
    assert Imported(save(tmp_path / "a.h5", arrays), tmp_path)["reward"].tolist() == [1, 0.1]


def test_maniskill_goes_on_after_success(tmp_path):
    states = {"obs/x": None, "env_states/cube": np.arange(4), "truncated": flags(3)}
    arrays = demo("traj_0", 3, terminated=flags(3), **states)
    arrays |= demo("traj_1", 3, terminated=flags(3, 1, 2), **states)
    data = Imported(save(tmp_path / "a.h5", arrays), tmp_path)
    assert data.lengths == [3, 3]
    assert (data.where("terminated"), data.where("raw_terminated")) == ([5], [4, 5])
    assert data["next_env_states"]["cube"].tolist() == [1, 2, 3] * 2


def test_d3rlpy_v1_splits_on_episode_terminals(tmp_path):
    arrays = d4rl(timeouts=None, terminals=flags(6, 1, 2) * 1.0, version="1.0")
    data = Imported(
        save(tmp_path / "a.h5", arrays | {"episode_terminals": flags(6, 2, 4)}), tmp_path
    )
    assert data.lengths == [3, 2, 1]
    assert (data.where("terminated"), data.where("truncated")) == ([2], [4])


def test_d3rlpy_without_a_version_can_be_shifted(tmp_path):
    source = save(tmp_path / "a.h5", d4rl(timeouts=None, episode_terminals=flags(6, 2, 5)))
    assert "d3rlpy-shifted" in Imported(source, tmp_path).warnings
    data = Imported(source, tmp_path, format="d3rlpy-shifted")
    assert data["action"].tolist() == [10, 11, 13, 14]
    assert data["reward"].tolist() == [0.5, 1, 2, 2.5]
    assert data["next_obs"][:, 0].tolist() == [2, 4, 8, 10]
    assert (data.where("terminated"), data.where("truncated")) == ([1], [3])


def test_d3rlpy_v2_with_tuple_observations(tmp_path):
    arrays = {"columns": [b"observations", b"actions"], "num_episodes": 11, "version": "2.1"}
    for n in range(11):
        arrays |= {
            f"observations_{n}_0": np.full((2, 3), n),
            f"observations_{n}_1": np.full(2, -n),
            f"actions_{n}": np.ones((2, 1)),
            f"rewards_{n}": np.ones((2, 1)),
            f"terminated_{n}": n == 1,
        }
    data = Imported(save(tmp_path / "a.h5", arrays), tmp_path)
    assert isinstance(data["obs"], tuple)
    assert data["obs"][1][::2].tolist() == [-n for n in range(11)]
    assert data["reward"].shape == (22,)
    assert (data.where("terminated"), data["truncated"].sum()) == ([3], 10)


def drq(start, final_discount):
    return {
        "observation": np.arange(3) + start,
        "action": np.array([0, 1, 2]),
        "reward": np.array([[0], [0.5], [1]]),
        "discount": np.array([[1], [1], [final_discount]]),
    }


def test_a_folder_of_drq_episodes(tmp_path):
    save(tmp_path / "buffer" / "20240101T000000_10_2.npz", drq(20, 1))
    save(tmp_path / "buffer" / "20240101T000000_9_2.npz", drq(10, 0))
    data = Imported(tmp_path / "buffer", tmp_path, format="npz")
    assert data["obs"].tolist() == [10, 11, 20, 21]
    assert data["next_obs"].tolist() == [11, 12, 21, 22]
    assert data["action"].tolist() == [1, 2, 1, 2]
    assert data["reward"].tolist() == [0.5, 1, 0.5, 1]
    assert (data.where("terminated"), data.where("truncated")) == ([1], [3])


def test_dreamer_keys_with_no_dummy_row_are_ambiguous(tmp_path):
    source = save(tmp_path / "a.npz", drq(0, 1) | {"action": np.array([3, 1, 2])})
    with pytest.raises(DatasetError, match=r"format='dreamer'.*format='d4rl'"):
        Imported(source, tmp_path)
    assert Imported(source, tmp_path, format="dreamer")["action"].tolist() == [1, 2]


def test_dreamer_v3_episodes_run_across_chunks(tmp_path):
    def chunk(name, rows):
        rows = np.array(rows)
        arrays = {"image": rows, "speed": -rows, "action": rows + 100, "reward": rows / 2}
        ends = {"is_last": np.isin(rows, [3, 6]), "is_terminal": rows == 3}
        save(tmp_path / "replay" / name, arrays | ends | {"is_first": np.isin(rows, [0, 4, 7, 50])})

    chunk("20240101T000001F1-aa-bb-2.npz", [0, 1])
    chunk("20240101T000002F1-xx-00-2.npz", [50, 51])
    chunk("20240101T000003F1-bb-00-1.npz", [2])
    chunk("20240101T000003F1-bb-cc-5.npz", [2, 3, 4, 5, 6])
    chunk("20240101T000004F1-cc-00-2.npz", [7, 8])
    data = Imported(tmp_path / "replay", tmp_path)
    steps = np.array([0, 1, 2, 4, 5, 7, 50])
    assert data["obs"]["image"].tolist() == steps.tolist()
    assert data["next_obs"]["speed"].tolist() == (-steps - 1).tolist()
    assert data["action"].tolist() == (steps + 100).tolist()
    assert data["reward"].tolist() == ((steps + 1) / 2).tolist()
    assert data.lengths == [3, 2, 1, 1]
    assert Imported(tmp_path / "replay", tmp_path, max_episode_steps=1).lengths == [1] * 7
    assert (data.where("terminated"), data.where("truncated")) == ([2], [4])


def test_ogbench_terminal_rows_are_final_observations(tmp_path):
    source = save(tmp_path / "a.npz", d4rl(rewards=None, timeouts=None, terminals=flags(6, 2, 5)))
    data = Imported(source, tmp_path)
    assert data["action"].tolist() == [10, 11, 13, 14]
    assert data["next_obs"][:, 0].tolist() == [2, 4, 8, 10]
    assert (data.where("terminated"), data.where("truncated")) == ([], [1, 3])
    assert Imported(source, tmp_path, format="d4rl").lengths == [3, 3]


def test_imitation_episodes_of_different_lengths(tmp_path):
    arrays = {"obs": [0, 1, 10, 11, 12], "acts": [1, 2, 3], "indices": [1], "terminal": [1, 0]}
    data = Imported(save(tmp_path / "a.npz", arrays), tmp_path)
    assert (data["obs"].tolist(), data["next_obs"].tolist()) == ([0, 10, 11], [1, 11, 12])
    assert (data.where("terminated"), data.where("truncated")) == ([0], [2])
    data = Imported(tmp_path / "a.npz", tmp_path, roles={"terminated": None})
    assert data.where("truncated") == [0, 2]
