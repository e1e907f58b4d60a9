"""The ways in which people mark episodes in arrays."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from diskreplay.errors import DatasetError
from tests.datasets.sources import Imported, d4rl, flags, save

PLAIN = d4rl(terminals=None, timeouts=None)


@pytest.fixture(params=["data.hdf5", "data.npz"])
def load(request, tmp_path):
    return lambda arrays, **options: Imported(
        save(tmp_path / request.param, arrays), tmp_path, **options
    )


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_lengths": [3, 2, 1]},
        {"meta/episode_ends": [3, 5, 6]},
        {"traj_end_idxs": [2, 4, 5]},
        {"episode_starts": [0, 3, 5]},
        {"offsets": [0, 3, 5, 6]},
        {"episode_id": [7, 7, 7, 2, 2, 9]},
        {"Episode": np.array([b"a", b"a", b"a", b"b", b"b", b"c"])},
        {"timestep": [0, 1, 2, 0, 1, 0]},
    ],
    ids=lambda marks: next(iter(marks)),
)
def test_lengths_offsets_ids_and_step_counts(load, marks):
    data = load(PLAIN | marks | {"success": [True, False, True]})
    assert (data.lengths, data.where("truncated")) == ([3, 2, 1], [2, 4, 5])
    assert data.told == {"success": [True, False, True]}


@pytest.mark.parametrize("values", [[3, 2, 1], [0, 3, 5], [3, 5, 6], [1, 1, 1, 4, 4, 5]])
def test_a_mark_with_another_name_is_refused_with_a_way_out(load, values):
    with pytest.raises(DatasetError, match=r"roles=\{'episode': 'trial'\}"):
        load(PLAIN | {"trial": values})
    assert load(PLAIN | {"trial": values}, roles={"episode": "trial"}).lengths == [3, 2, 1]


@pytest.mark.parametrize("flag", ["terminals", "not_done"])
def test_the_rows_that_a_buffer_never_filled_are_left_out(load, flag):
    arrays = PLAIN | {flag: flags(6, 2) ^ (flag == "not_done")}
    roomy = {k: np.concatenate([v, np.zeros_like(v)]) for k, v in arrays.items()}
    data = load(roomy)
    assert (data.lengths, "rows of zeros" in data.warnings) == ([3, 3], True)
    assert sum(load(roomy, format="d4rl").lengths) == 12


def test_rows_of_zeros_are_steps_where_others_are_like_them(load):
    obs = np.array([[0, 0], [0, 1], [0, 0], [0, 0]])
    arrays = {"observations": obs, "rewards": obs[:, 1], "terminals": flags(4, 1)}
    assert load(arrays).lengths == [2, 2]


def test_a_file_without_marks_is_one_episode_with_its_attributes(tmp_path):
    with h5py.File(save(tmp_path / "a.h5", PLAIN), "a") as file:
        file.attrs.update(success=True, fps=15)
    data = Imported(tmp_path / "a.h5", tmp_path)
    assert (data.lengths, data.told["success"], data.attrs["fps"]) == ([6], [True], 15)
    assert "read as one" in data.warnings


@pytest.mark.parametrize("key", ["{key}_{n}", "{key}/{n}", "ep{n}/{key}", "{n}_{key}"])
def test_numbered_keys(load, key):
    arrays = {}
    for n, steps in {0: 3, 2: 1, 10: 2}.items():
        episode = {"states": n + np.arange(steps + 1), "actions": np.ones(steps)}
        arrays |= {key.format(key=name, n=n): values for name, values in episode.items()}
    data = load(arrays)
    assert data.lengths == [3, 1, 2]
    assert data["next_obs"].tolist() == [1, 2, 3, 3, 11, 12]


def grid(rows, columns, *more):
    return np.arange(rows * columns * np.prod(more, dtype=int)).reshape(rows, columns, *more) + 1.0


@pytest.mark.parametrize("options", [{}, {"roles": {"terminated": None}}])
def test_episode_by_time_with_one_more_state(load, options):
    states = grid(3, 5, 2)
    data = load({"states": states, "actions": grid(3, 4, 1), "goal": [7, 8, 9]}, **options)
    assert data.lengths == [4, 4, 4]
    assert_array_equal(data["obs"], states[:, :-1].reshape(12, 2))
    assert_array_equal(data["next_obs"], states[:, 1:].reshape(12, 2))
    assert data.told == {"goal": [7, 8, 9]}


def test_episode_by_time_with_discrete_actions_and_nothing_else(load):
    assert load({"states": grid(3, 5, 2), "actions": np.ones((3, 4), int)}).lengths == [4, 4, 4]


def test_groups_are_episodes_with_their_scalars_unless_they_are_splits(tmp_path):
    def read(groups, arrays):
        keys = {f"{group}/{key}": values for group in groups for key, values in arrays.items()}
        return Imported(save(tmp_path / "a.h5", keys), tmp_path)

    data = read(["abc", "xyz"], PLAIN | {"success": True})
    assert (data.lengths, data.told) == ([6, 6], {"success": [True, True]})
    data = read(["train", "val"], PLAIN | {"dones": flags(6, 1, 5)})
    assert (data.lengths, data.told["split"]) == ([2, 4] * 2, ["train", "train", "val", "val"])


@pytest.mark.parametrize("width", [1, 400_000])
def test_short_and_long_episodes_are_read_alike(tmp_path, width):
    """The first are kept from the first reading, and the second are read again."""
    for number in range(3):
        obs = np.full((4, width), number, np.uint8)
        arrays = {"obs": obs, "action": [1, 2, 3 + number / 2]}
        save(
            tmp_path / "set" / f"{number}.npz", arrays | {"success": flags(3, number), "n": number}
        )
    data = Imported(tmp_path / "set", tmp_path)
    assert data["next_obs"][:, -1].tolist() == [0] * 3 + [1] * 3 + [2] * 3
    assert (data.lengths, data["action"].sum()) == ([3] * 3, 19.5)
    assert data.told == {"success": [False, False, True], "n": [0, 1, 2]}


REAL = np.arange(4) < np.array([[4], [2], [3]])


@pytest.mark.parametrize(
    "marks",
    [
        {"lengths": [4, 2, 3]},
        {"mask": REAL},
        {"dones": np.arange(4) >= np.array([[3], [1], [2]])},
    ],
    ids=lambda marks: next(iter(marks)),
)
def test_padding_is_left_out(load, marks):
    data = load({"obs": grid(3, 4, 2), "actions": grid(3, 4), "rewards": grid(3, 4)} | marks)
    assert data.lengths == [4, 2, 3]
    assert_array_equal(data["reward"], grid(3, 4)[REAL])


def test_time_by_environment_is_told_by_next_obs_or_by_the_user(load):
    obs, dones = grid(5, 2, 3), flags(8, 3).reshape(4, 2)
    arrays = {"obs": obs[:-1], "actions": grid(4, 2), "dones": dones}
    with pytest.raises(DatasetError, match="format='time-major'"):
        load(arrays)
    for data in load(arrays, format="time-major"), load(arrays | {"next_obs": obs[1:]}):
        assert data.lengths == [4, 2, 2]
        assert data["action"].tolist() == [1, 3, 5, 7, 2, 4, 6, 8]


def test_a_reset_inside_a_row_is_never_a_next_observation(load):
    arrays = {"obs": grid(2, 5), "actions": grid(2, 4), "timeouts": flags(8, 1).reshape(2, 4)}
    data = load(arrays)
    assert "next_obs" not in data.rows
    assert data.lengths == [2, 2, 4]


def test_a_second_axis_of_agents_stays(load):
    arrays = {"obs": grid(6, 3, 2), "actions": grid(6, 3), "rewards": grid(6, 3)}
    assert load(arrays | {"dones": flags(6, 2, 5)})["reward"].shape == (6, 3)


def test_episodes_that_only_next_obs_shows_get_their_own_labels(load):
    obs = np.array([0, 1, 2, 10, 11, 20])
    data = load({"obs": obs, "next_obs": obs + 1, "success": flags(6, 0, 4)})
    assert data.told == {"success": [False, True, False]}


def test_antmaze_is_warned_of_with_an_option_that_works(load):
    arrays = d4rl(terminals=flags(6, 1, 2, 3), timeouts=flags(6, 3, 5))
    assert "roles={'terminated': None}" in load(arrays).warnings
    data = load(arrays, roles={"terminated": None})
    assert (data.lengths, data.where("terminals"), data.warnings) == ([4, 2], [1, 2, 3], "")


@pytest.mark.parametrize("filter", ["Blosc", "Zstd"])
def test_hdf5_filters_and_a_dangling_link(tmp_path, filter):
    settings = getattr(pytest.importorskip("hdf5plugin"), filter)()
    with h5py.File(save(tmp_path / "a.h5", d4rl(observations=None)), "a") as file:
        file.create_dataset("observations", data=np.ones((6, 500)), **settings)
        file["latest"] = h5py.SoftLink("/gone")
    data = Imported(tmp_path / "a.h5", tmp_path)
    assert data["obs"].sum() == 3000
    assert "skipped 'latest', which is absent, or a link" in data.warnings


@pytest.mark.parametrize(
    "extra",
    [
        {"episode": [0, 0, 5.0, 0, 7.0, 0]},
        {"episode": [np.nan, np.nan, 5.5, np.nan, 7.5, np.nan]},
        {"episode": [0, 0, 0, 1, 1, 0]},
        {"episode": np.array([{}] * 6)},
        {"traj": np.sin(range(6))},
        {"step": [1, 2, 0, 1, 0, 1]},
        {"offset": [1.0, 2.0]},
    ],
)
def test_flags_outrank_a_key_that_only_has_a_marks_name(tmp_path, extra):
    data = Imported(save(tmp_path / "a.npz", d4rl(**extra)), tmp_path)
    assert data["action"].tolist() == list(range(10, 16))
    assert (data.where("terminated"), data.where("truncated"), data.lengths) == (
        [2],
        [4],
        [3, 2, 1],
    )
