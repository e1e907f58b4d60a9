"""Real steps that look like padding, or out of order. They are kept, or refuse the import."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from diskreplay.errors import DatasetError
from tests.datasets.sources import Imported, d4rl, encoded, flags, frames, save

LENGTHS = [7, 9, 6, 8]
EPISODE, STEP = np.repeat(range(4), LENGTHS), np.concatenate([*map(np.arange, LENGTHS)])
IS_LAST = np.append(STEP[1:] == 0, True)
STEPS = {"obs": np.arange(1.0, 31), "action": np.ones(30), "rewards": np.zeros(30)}
NOISE = np.random.default_rng(0).random(30)


@pytest.fixture
def load(tmp_path):
    def load(arrays, name="data.npz", **options):
        return Imported(save(tmp_path / name, arrays), tmp_path, **options)

    return load


@pytest.mark.parametrize("marks", [{"episode": EPISODE}, {"terminated": IS_LAST}])
@pytest.mark.parametrize(
    "column",
    [
        {"steps": (NOISE * 9000).astype(int)},
        {"steps": 5 * (np.take(LENGTHS, EPISODE) - STEP)},
        {"timestep": NOISE},
        {"timestamp": STEP / 10 + NOISE / 1000},
        {"run": (NOISE > 0.5).astype(int)},
        {"run": (NOISE > 0.5).astype(int), "step": STEP},
        {"step": np.append(np.arange(16), STEP[16:])},
        {"discount": (NOISE > 0.5).astype(int)},
        {"discount": 0.1 * (STEP != 2)},
    ],
    ids=lambda column: "-".join(column),
)
def test_a_column_with_a_telling_name_moves_and_splits_nothing(load, marks, column):
    if "step" in column and "episode" not in marks:
        marks = marks | {"episode": EPISODE}
    data = load(STEPS | marks | column)
    assert (data["obs"].tolist(), data.lengths) == (STEPS["obs"].tolist(), LENGTHS)
    assert data.labels["complete"].all()


@pytest.mark.parametrize(
    "masks", [STEP != 2, STEP < 5, NOISE > 0.5], ids=["one invalid step", "runs", "bootstrap"]
)
def test_masks_that_ids_contradict_are_an_ordinary_field(load, masks):
    data = load(STEPS | {"episode": EPISODE, "masks": masks})
    assert (data.lengths, data.where("terminated")) == (LENGTHS, [])


@pytest.mark.parametrize("order", [1, -1])
def test_masks_that_any_episode_contradicts_end_none(load, order):
    masks = [~flags(5, 4), ~flags(5, 2)][::order]
    arrays = {f"episode_{n}/{key}": STEPS[key][:5] for key in STEPS for n in (0, 1)}
    data = load(arrays | {f"episode_{n}/masks": masks[n] for n in (0, 1)}, "data.hdf5")
    assert (data.where("terminated"), data.where("truncated")) == ([], [4, 9])


@pytest.mark.parametrize("masks", [np.where(IS_LAST, 0, 1 + STEP), np.c_[~IS_LAST, STEP != 2]])
def test_masks_of_actions_end_nothing(load, masks):
    assert load(STEPS | {"episode": EPISODE, "masks": masks}).where("terminated") == []


RUNS = {
    "alike episodes": lambda steps: {"obs": steps % 5},
    "tasks in turn": lambda steps: {"obs": steps % 15},
    "other rows later": lambda steps: {"obs": steps + len(steps) * (steps > 15)},
    "other actions": lambda steps: {"obs": steps, "action": steps + len(steps)},
    "one part alike": lambda steps: {"obs/a": steps, "obs/b": steps + len(steps)},
}


@pytest.mark.parametrize("run", RUNS)
def test_runs_that_start_alike_are_no_snapshots(tmp_path, run):
    for steps in np.arange(20), np.arange(30):
        save(tmp_path / f"set/{len(steps)}.npz", RUNS[run](steps) | {"terminated": steps % 5 == 4})
    assert Imported(tmp_path / "set", tmp_path).lengths == [5] * 10


def test_transitions_that_seldom_follow_each_other_are_not_cut(load):
    flagged = {"terminated": IS_LAST, "truncated": flags(30)}
    assert load(STEPS | flagged | {"next_obs": NOISE}).lengths == LENGTHS


@pytest.mark.parametrize("change", ["rescaled twice", "noise later", "wider"])
def test_next_obs_that_is_slightly_off_cuts_nothing(load, change):
    steps = np.arange(6000)
    obs, later = np.sin([steps, steps + 1], dtype="f4")
    if change == "wider":
        later = np.sin(steps + 1.0)
    else:
        later[steps > 5000 if change == "noise later" else steps % 2048 == 2047] += 1e-4
    ends = {"terminals": flags(6000), "timeouts": steps % 1000 == 999}
    assert load({"obs": obs, "next_obs": later} | ends).lengths == [1000] * 6


def test_a_robot_that_goes_home_to_zero_loses_no_step(load, tmp_path):
    place = np.outer([4.0, 3, 2, 1, 0, 0, 0], [1, 2])
    speed = -np.sign(place)
    arrays = {"action": speed, "observations/qpos": place, "observations/qvel": speed}
    with pytest.raises(DatasetError, match="may be no steps"):
        load(arrays, "aloha.hdf5")
    arrays = {"data/demo_0/" + key.replace("ervations", ""): v for key, v in arrays.items()}
    with h5py.File(path := save(tmp_path / "robomimic.hdf5", arrays), "a") as file:
        file["data/demo_0"].attrs["num_samples"] = 7
    assert Imported(path, tmp_path).lengths == [7]


@pytest.mark.parametrize(("light", "length"), [(1, 7), (0, 4)])
def test_a_robot_at_rest_is_padding_only_if_its_jpeg_frames_are_black(load, light, length):
    speed, seen = np.pad(np.ones((4, 2)), ((0, 3), (0, 0))), frames(7)
    seen[4:] *= light
    files = [np.frombuffer(encoded(frame).ljust(4000, b"\0"), "u1") for frame in seen]
    arrays = {"action": speed, "observations/qpos": speed, "observations/images/top": files}
    assert load(arrays, "aloha.hdf5").lengths == [length]


def test_a_vector_that_the_first_rows_lack_stays_with_its_action(load):
    action = np.where(STEP == 0, np.nan, STEP)
    arrays = {"action": action, "logits": np.c_[action, action], "episode": EPISODE}
    data = load(STEPS | arrays)
    assert_array_equal(data["logits"][:, 0], data["action"])


def test_a_step_of_training_for_each_episode_is_no_sign_of_envs_in_turn(load):
    episode = np.arange(30) // 10
    assert load(STEPS | {"episode": episode, "step": 1000 * episode}).lengths == [10] * 3


@pytest.mark.parametrize("options", [{}, {"format": "episode-major"}])
def test_a_controller_that_comes_to_rest_at_zero(load, options):
    obs = np.clip([[[3.5, 1.5]], [[0.5, 2.5]]] - np.arange(8)[:, None], 0, None)
    arrays = {"obs": obs, "action": -obs.clip(0, 1), "reward": -obs.sum(axis=2)}
    with pytest.raises(DatasetError, match="padding='drop' to leave them out, or padding='keep'"):
        load(arrays, **options)
    assert load(arrays, padding="keep", **options).lengths == [8, 8]
    assert load(arrays, padding="drop", **options).lengths == [4, 3]
    assert load(arrays | {"next_obs": obs + arrays["action"]}, **options).lengths == [8, 8]


def test_the_spare_room_of_a_grid_world_is_not_stored_as_steps(load):
    arrays = STEPS | {"obs": STEP, "terminated": IS_LAST}
    roomy = {key: np.append(values, 0 * values) for key, values in arrays.items()}
    with pytest.raises(DatasetError, match="padding='drop'"):
        load(roomy)
    assert load(roomy, padding="drop").lengths == LENGTHS


@pytest.mark.parametrize("finals", [0, 1])
def test_padded_episodes_with_a_discount(load, finals):
    real = np.arange(6) < np.array([[3], [5], [6]])
    seen = np.arange(6 + finals) < real.sum(axis=1, keepdims=True) + finals
    obs = seen[..., None] * np.arange(1.0, 7 + finals)[:, None] * [1, 2]
    discount = real * ~flags(18, 2).reshape(3, 6) * 0.99
    data = load({"obs": obs, "action": real, "rewards": real, "discount": discount})
    assert (data.lengths, data.where("terminated")) == ([3, 5, 6], [2])


def test_a_robot_that_ends_where_it_starts_has_no_autoresets(load):
    reach = np.tile([0, 1, 2, 1, 0, 0], 5) + NOISE / 100
    data = load(STEPS | {"obs": reach, "terminated": np.arange(30) % 6 == 5})
    assert data.lengths == [6] * 5


def test_autoresets_to_a_fixed_start(load):
    terminated, cells = np.roll(IS_LAST, -1), np.eye(9)[STEP]
    data = load(STEPS | {"obs": cells, "terminated": terminated})
    assert_array_equal(data["obs"], cells[~IS_LAST])


def test_an_action_that_is_only_partly_missing_is_a_step(load):
    action = {"action/grip": np.where(STEP, 1, np.nan), "action/move": np.ones(30)}
    assert load({"obs": STEP, "terminated": IS_LAST} | action, "data.h5").lengths == LENGTHS


def test_a_real_step_is_not_given_up_for_a_final_observation_unasked(load):
    action = np.where(IS_LAST & (EPISODE < 3), np.nan, 1)
    arrays = STEPS | {"episode": EPISODE, "action": action}
    with pytest.raises(DatasetError, match="the data's last step"):
        load(arrays)
    assert load(arrays, padding="drop").lengths == [6, 8, 5, 7]


@pytest.mark.parametrize("action", [STEP + EPISODE, 1.0 * (STEP > 1)], ids=["discrete", "idle"])
def test_a_first_action_of_zero_does_not_make_an_hdf5_file_dreamers(load, action):
    arrays = {"obs": STEP, "action": action, "reward": 1.0 * IS_LAST}
    data = load(arrays | {"is_first": STEP == 0, "is_terminal": IS_LAST}, "a.h5")
    assert (data.lengths, data.where("is_first")) == (LENGTHS, [0, 7, 16, 22])


def test_a_discrete_action_that_is_always_zero_at_first_may_be_dreamers(load):
    arrays = {"obs": STEP, "action": STEP, "reward": 1.0 * IS_LAST, "is_first": STEP == 0}
    with pytest.raises(DatasetError, match="may not be the zero"):
        load(arrays, "a.h5")
    assert load(arrays, "a.h5", format="d4rl").lengths == LENGTHS
    assert load(arrays, "a.h5", format="dreamer").lengths == [6, 8, 5, 7]


def test_an_episode_with_a_final_observation_goes_on_after_a_flag(load):
    arrays = {"obs": np.arange(7), "action": np.ones(6), "terminated": flags(6, 2)}
    assert load({f"trial_a/{key}": v for key, v in arrays.items()}, "data.h5").lengths == [6]


@pytest.mark.parametrize("key", ["not_done", "discount"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_key_that_is_zero_at_an_end_may_be_named_as_the_flag(load, key, is_named):
    arrays = d4rl(terminals=None, timeouts=None) | {key: 1.0 - flags(6, 1, 5)}
    assert load(arrays, roles={"terminated": key} if is_named else {}).where("terminated") == [1, 5]


def test_old_gyms_time_limit_wins_over_terminals(load):
    arrays = d4rl(terminals=flags(6, 2, 5), timeouts=None) | {"TimeLimit.truncated": flags(6, 2)}
    assert load(arrays).labels["ending"].tolist() == ["truncated", "terminated"]
