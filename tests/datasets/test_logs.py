"""What training scripts save by hand: their buffers, their rollouts and their logs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from diskreplay.errors import DatasetError
from tests.datasets.sources import Imported, d4rl, flags, save

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")
LENGTHS = [4, 6, 3, 5]


@pytest.fixture
def load(tmp_path):
    def load(data, name="data.npz", **options):
        if isinstance(data, dict):
            return Imported(save(tmp_path / name, data), tmp_path, **options)
        data.to_csv(tmp_path / "log.csv", index=False)
        return Imported(tmp_path / "log.csv", tmp_path, **options)

    return load


def observations():
    """A row for each observation. The step from `obs` has that as its action and reward."""
    episode = np.repeat(range(4), np.add(LENGTHS, 1))
    step = np.concatenate([np.arange(length + 1) for length in LENGTHS])
    is_last = step == np.take(LENGTHS, episode)
    return pd.DataFrame({"episode": episode, "obs": 100.0 * episode + step}), step == 0, is_last


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("layout", ["reset first", "flag on the final row", "flag before it"])
def test_a_row_with_no_action_only_gives_an_observation(load, layout, has_ids):
    frame, is_first, is_last = observations()
    is_late = layout == "reset first"
    frame["action"] = frame["reward"] = (frame["obs"] - is_late).mask(
        is_first if is_late else is_last
    )
    frame["terminated"] = frame["success"] = np.roll(is_last, -(layout == "flag before it"))
    data = load(frame if has_ids else frame.drop(columns="episode"))
    assert (data.lengths, data.told["success"]) == (LENGTHS, [True] * 4)
    assert set(data.labels["ending"]) == {"terminated"}
    assert_array_equal(data["obs"], frame["obs"][~is_last])
    for same in data["action"], data["reward"], data["next_obs"] - 1:
        assert_array_equal(same, data["obs"])
    assert sum(load(frame, padding="keep").lengths) == len(frame)


def test_a_missing_action_here_and_there_moves_nothing(load):
    frame, is_first, is_last = observations()
    frame = frame.assign(action=frame["obs"].mask(is_first & (frame["obs"] < 300)), done=is_last)
    assert_array_equal(load(frame)["action"], frame["action"])


@pytest.mark.parametrize("marks", ["step_type", "is_first"])
def test_dm_envs_steps_in_hdf5(load, marks):
    frame, is_first, is_last = observations()
    outcome = np.where(is_first, 0, frame["obs"])
    arrays = {"observation": frame["obs"], "action": outcome, "reward": outcome}
    arrays["discount"] = 1.0 - (frame["obs"] == 4)
    arrays[marks] = is_first if marks == "is_first" else 1 - is_first + is_last
    data = load(arrays, "data.hdf5")
    assert (data.lengths, data.where("terminated")) == (LENGTHS, [3])
    assert_array_equal(data["action"], data["next_obs"])


def rollout(mode):
    """Arrays shaped [time, env], and the observations of each env's real steps."""
    gymnasium = pytest.importorskip("gymnasium", "1.1")
    envs = gymnasium.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": mode})
    (obs, _), rows, rng = envs.reset(seed=0), [], np.random.default_rng(0)
    for action in rng.integers(2, size=(50, 4)):
        later, reward, terminated, truncated, _ = envs.step(action)
        rows.append((obs, action, reward, later, terminated, truncated))
        obs = later
    names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
    arrays = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return arrays, arrays["obs"].swapaxes(0, 1)[arrays["reward"].T > 0]


@pytest.mark.parametrize("layout", ["stacked", "no next_obs", "flat"])
def test_a_vector_envs_autoresets_are_no_steps(load, layout):
    (arrays, real), options = rollout("NextStep"), {}
    assert len(real) < 200
    if layout == "no next_obs":
        options = {"format": "time-major", "skip": ["next_obs"]}
    elif layout == "flat":
        arrays = {name: values.reshape(200, *values.shape[2:]) for name, values in arrays.items()}
        options = {"streams": 4}
    assert_array_equal(load(arrays, **options)["obs"], real)


def test_steps_with_no_reward_after_a_reset_stay(load):
    arrays, real = rollout("SameStep")
    assert_array_equal(load(arrays | {"reward": 1.0 * arrays["terminated"]})["obs"], real)


def test_a_vector_envs_buffer_that_was_not_full(load):
    arrays, real = rollout("SameStep")
    roomy = {name: np.concatenate([values, 0 * values]) for name, values in arrays.items()}
    assert_array_equal(load(roomy)["obs"], real)


def test_the_start_flags_of_sb3s_rollouts(load):
    starts = np.stack([flags(6, 0, 4), flags(6, 1)], axis=1)
    obs = np.arange(1.0, 25).reshape(6, 2, 2)
    arrays = {"observations": obs, "actions": obs[..., :1], "rewards": obs[..., 0]}
    data = load(arrays | {"episode_starts": starts})
    assert data.lengths == [4, 2, 1, 5]
    assert_array_equal(data["obs"], obs.swapaxes(0, 1).reshape(12, 2))


@pytest.mark.parametrize(
    ("marks", "endings"),
    [
        ({"discounts": 0.99 * ~flags(6, 2, 5)}, ["terminated", "terminated"]),
        ({"nonterminals": ~flags(6, 2, 5)}, ["terminated", "terminated"]),
        ({"isDone": flags(6, 2, 5)}, ["terminated", "terminated"]),
        ({"is_first": flags(6, 0, 3), "is_terminal": flags(6, 5)}, ["truncated", "terminated"]),
        (
            {"dones": flags(6, 2, 5), "infos/TimeLimit.truncated": flags(6, 2)},
            ["truncated", "terminated"],
        ),
    ],
)
def test_other_signs_of_an_ending(load, marks, endings):
    data = load(d4rl(terminals=None, timeouts=None) | marks)
    assert (data.lengths, data.labels["ending"].tolist()) == ([3, 3], endings)


@pytest.mark.parametrize(
    ("counted", "lengths", "complete"),
    [(True, [5, 7, 4, 6], [True] * 4), (False, [5, 3, 4, 4, 6], [True, False, True, True, True])],
)
def test_a_shard_that_stops_within_an_episode_does_not_complete_it(
    tmp_path, counted, lengths, complete
):
    frame, _, is_last = observations()
    frame = frame.drop(columns="episode").assign(terminated=is_last)
    frame = frame.assign(step=frame["obs"] % 100) if counted else frame
    (tmp_path / "set").mkdir()
    for number, rows in enumerate([frame[:8], frame[8:]]):
        rows.to_csv(tmp_path / "set" / f"part-{number}.csv", index=False)
    data = Imported(tmp_path / "set", tmp_path)
    assert (data.lengths, data.labels["complete"].tolist()) == (lengths, complete)


def test_a_log_that_starts_within_an_episode(load):
    frame, _, is_last = observations()
    data = load(frame.assign(step=frame["obs"] % 100, terminated=is_last)[2:])
    assert data.labels["complete"].tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    "twins", [("hdf5", "npz"), ("h5", "hdf"), ("parquet", "pq"), ("CSV", "ndjson.gz")]
)
def test_the_same_file_in_two_formats_is_refused(tmp_path, twins):
    for suffix in twins:
        save(tmp_path / "set" / f"run.{suffix}", d4rl())
    with pytest.raises(DatasetError, match=r"run.{} and run.{} may be the same".format(*twins)):
        Imported(tmp_path / "set", tmp_path)


@pytest.mark.parametrize("kind", ["npz", "roomy", "csv"])
def test_saves_of_one_growing_buffer_are_refused(tmp_path, kind):
    frame, _, is_last = observations()
    frame = frame.assign(obs=frame["obs"] + 1, terminated=is_last)
    (tmp_path / "set").mkdir()
    for count in 14, 22:
        if kind == "csv":
            frame[:count].to_csv(tmp_path / f"set/log_{count}.csv", index=False)
        else:
            room = (0, 40 - count if kind == "roomy" else 0)
            arrays = {key: np.pad(frame[key][:count], room) for key in frame}
            save(tmp_path / f"set/buffer_{count}.npz", arrays)
    with pytest.raises(DatasetError, match="saves of one buffer; import only the newest"):
        Imported(tmp_path / "set", tmp_path, padding="drop")


def test_runs_that_were_joined_end_to_end_stay_apart(load):
    obs = np.append(np.arange(13.0), np.arange(100.0, 117))
    arrays = {"obs": obs, "next_obs": obs + 1, "action": np.ones(30)}
    arrays |= {"terminals": flags(30, 4, 29), "timeouts": flags(30, 9, 19)}
    data = load(arrays)
    assert (data.lengths, "1 episodes end with no flag" in data.warnings) == (
        [5, 5, 3, 7, 10],
        True,
    )
    assert load(arrays, streams=1).lengths == [5, 5, 10, 10]


def test_masks_alone_must_be_named(load):
    arrays = d4rl(terminals=None, timeouts=None, masks=1.0 - flags(6, 1, 5))
    with pytest.raises(DatasetError, match=r"roles=\{'terminated': 'masks'\}"):
        load(arrays)
    assert load(arrays, roles={"terminated": "masks"}).where("terminated") == [1, 5]
    assert load(arrays, roles={"terminated": None}).lengths == [6]


@pytest.mark.parametrize(
    "marks", [{"episode": [0, 0, 1, 1, 2, 2]}, {"next_obs": [1, 9, 3, 9, 5, 9]}]
)
def test_masks_that_are_zero_only_at_ends_are_terminations(load, marks):
    data = load({"obs": np.arange(6), "masks": 1.0 - flags(6, 1, 5)} | marks)
    assert (data.lengths, data.where("terminated")) == ([2, 2, 2], [1, 5])


@pytest.mark.parametrize("layout", ["aloha", "robomimic"])
def test_demonstrations_that_are_padded_with_zeros(load, layout):
    real = np.pad(np.arange(1.0, 9).reshape(4, 2), ((0, 3), (0, 0)))
    action, obs = ("action", "observations") if layout == "aloha" else ("actions", "obs")
    arrays = {action: real, f"{obs}/effort": 0 * real, f"{obs}/qpos": real}
    arrays = {"data/demo_0/" * (layout != "aloha") + key: v for key, v in arrays.items()}
    data = load(arrays, "data.hdf5")
    assert (data.source["format"], data.lengths) == (layout, [4])
    assert load(arrays, "data.hdf5", padding="keep").lengths == [7]


def test_padding_after_a_flag_may_have_the_final_observation_and_a_clock(load):
    real, seen = np.arange(6) < np.array([[[3], [4]], [[4], [5]]])
    arrays = {"obs": 5.0 * seen, "action": real, "dones": seen & np.roll(~real, -1) & real}
    data = load(arrays | {"t": np.arange(12).reshape(2, 6)}, format="episode-major")
    assert data.lengths == [3, 4]


@pytest.mark.parametrize("group", ["episode_{}", "traj_{}", "run{}"])
def test_groups_whose_first_row_has_no_action(load, group):
    frame, is_first, _ = observations()
    frame["action"] = frame["reward"] = (frame["obs"] - 1).mask(is_first)
    arrays = {
        f"{group.format(number)}/{key}": rows[key]
        for number, rows in frame.groupby("episode")
        for key in ("obs", "action", "reward")
    }
    data = load(arrays, "data.hdf5")
    assert data.lengths == LENGTHS
    assert_array_equal(data["action"], data["obs"])


def test_a_group_for_each_run_holds_several_episodes(load):
    arrays = {f"seed_{n}/{key}": values for n in (0, 1) for key, values in d4rl().items()}
    data = load(arrays, "data.hdf5")
    assert (data.lengths, data.where("terminated")) == ([3, 2, 1] * 2, [2, 8])
    assert data.told["group"] == ["seed_0"] * 3 + ["seed_1"] * 3


@pytest.mark.parametrize(
    "marks",
    [
        {"data/episode_id": [0, 0, 0, 1, 1, 2]},
        {"data/episode_lengths": [3, 2, 1]},
        {"meta/episode_ends": [3, 5, 6]},
    ],
)
def test_a_group_holds_the_episodes_that_any_mark_gives(load, marks):
    arrays = {f"data/{key}": v for key, v in d4rl(terminals=None, timeouts=None).items()}
    data = load(arrays | marks, "data.hdf5")
    assert (data.lengths, "skipped" in data.warnings) == ([3, 2, 1], False)


def test_numbered_keys_may_each_hold_a_run(load):
    arrays = {f"{key}_{n}": values for n in (0, 1) for key, values in d4rl().items()}
    assert load(arrays).lengths == [3, 2, 1] * 2


@pytest.mark.parametrize(
    ("label", "a", "b"), [("split", "test", "train"), ("group", "lift", "push")]
)
def test_groups_of_episodes_under_several_parents(load, label, a, b):
    steps = d4rl(terminals=None, timeouts=None)
    groups = f"{b}/ep0", f"{b}/ep1", f"{a}/ep0"
    data = load({f"{group}/{key}": v for group in groups for key, v in steps.items()}, "data.hdf5")
    assert data.told[label] == [a, b, b]


def test_groups_that_are_padded_with_zeros(load):
    steps = d4rl(terminals=flags(6, 5), timeouts=None)
    padded = {f"traj_0/{key}": np.concatenate([v, np.zeros_like(v)]) for key, v in steps.items()}
    assert load(padded, "data.hdf5").where("terminated") == [5]


def test_a_file_for_each_step_is_refused(tmp_path):
    for step in range(2):
        arrays = {"obs": np.ones(7), "action": np.ones(7), "reward": 1.0}
        save(tmp_path / "set" / f"{step}.npz", arrays)
    with pytest.raises(DatasetError, match=r"one step.*skip=\['reward'\]"):
        Imported(tmp_path / "set", tmp_path)
    assert Imported(tmp_path / "set", tmp_path, skip=["reward"]).lengths == [7, 7]


def test_a_folder_of_stacked_episodes_is_not_read_across_them(tmp_path):
    obs = np.arange(1.0, 21)[:, None] + [[[0, 0]], [[100, 100]]]
    save(tmp_path / "set" / "0.npz", {"obs": obs, "action": obs, "rewards": obs[..., 0]})
    with pytest.raises(DatasetError, match="format='episode-major'"):
        Imported(tmp_path / "set", tmp_path)
    assert Imported(tmp_path / "set", tmp_path, format="episode-major").lengths == [20, 20]


def test_autoresets_that_only_the_rewards_show(load):
    obs, is_reset = np.arange(21.0), np.arange(20) % 4 == 3
    arrays = {"obs": obs[:-1], "reward": -1.0 * ~is_reset, "terminated": np.roll(is_reset, -1)}
    assert load(arrays | {"next_obs": obs[1:]}).lengths == [3] * 5
    with pytest.raises(DatasetError, match="autoreset"):
        load(arrays)


def test_episodes_that_are_padded_with_nan(load):
    obs = np.arange(1.0, 25).reshape(2, 6, 2)
    obs[0, 3:] = np.nan
    assert load({"obs": obs, "action": obs, "reward": obs[..., 0]}).lengths == [3, 6]


def test_a_rollout_with_no_flags_is_not_read_across_its_envs(load):
    obs = np.arange(1.0, 21)[:, None, None] + [[0, 0], [100, 100]]
    arrays = {"obs": obs, "action": obs, "reward": obs[..., 0]}
    with pytest.raises(DatasetError, match="format='time-major'"):
        load(arrays)
    assert load(arrays, format="time-major").lengths == [20, 20]


def test_two_agents_that_share_ids_and_steps(load):
    frame, _, is_last = observations()
    frame = frame.assign(step=frame["obs"] % 100, done=is_last).loc[frame.index.repeat(2)]
    with pytest.raises(DatasetError, match="streams=2"):
        load(frame)
    for data in load(frame, streams=2), load(frame.assign(agent_name=["a", "b"] * 22)):
        assert sorted(data.lengths) == [4, 4, 5, 5, 6, 6, 7, 7]
