import gymnasium
import numpy as np
import pytest

from diskreplay import Field, inspection
from diskreplay.datasets import import_dataset
from diskreplay.gym import Record
from tests.helpers import shared
from tests.inspection.stores import episode, with_episodes, writer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def faults(path):
    return {(found["kind"], found["field"]): found["ids"] for found in inspection.check(path)}


@pytest.mark.parametrize(
    ("name", "limit"),
    [("CartPole-v1", 25), ("Pendulum-v1", 50), ("MountainCar-v0", 50), ("CliffWalking", 4)],
)
@pytest.mark.filterwarnings("ignore:.*Using the latest versioned")
def test_a_clean_recording_has_no_faults(tmp_path, name, limit):
    with writer(tmp_path) as buffer:
        env = Record(gymnasium.make(name, max_episode_steps=limit), buffer, info=limit > 4)
        env.action_space.seed(0)
        env.reset(seed=0)
        for _ in range(1500):
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
    assert inspection.check(tmp_path) == []


def test_values_that_are_not_finite_are_named_by_field_and_id(tmp_path):
    rows = episode(np.random.default_rng(0), 50, shape=(100,))
    rows["reward"][[7, 30]] = np.inf, np.nan
    rows["next_obs"][49, 99] = np.nan
    rows["points"] = [np.full(row % 3, np.nan if row == 20 else row, float) for row in range(50)]
    with writer(tmp_path, 45, fields={"points": Field(shape=(None,))}) as buffer:
        buffer.extend(rows)
    assert faults(tmp_path) == {
        ("non_finite", "reward"): [7, 30],
        ("non_finite", "next_obs"): [49],
        ("non_finite", "points"): [20],
    }


def test_every_row_is_counted_and_the_first_thousand_listed(tmp_path):
    with writer(tmp_path) as buffer:
        buffer.extend(x=np.where(np.arange(5000) % 2, np.nan, 1.0))
    (found,) = inspection.check(tmp_path)
    assert (found["count"], found["ids"]) == (2500, list(range(1, 2000, 2)))


def test_every_faulty_episode_is_named_with_its_first_faulty_row(tmp_path):
    ids = np.arange(12_000)
    with writer(tmp_path) as buffer:
        buffer.extend(x=np.where(ids % 8 > 5, np.nan, ids), truncated=ids % 4 == 3)
        (found,) = inspection.check(buffer)
        assert (found["episodes"], found["first_ids"]) == (ids[4::8].tolist(), ids[6::8].tolist())
        buffer.drop_episodes(found["episodes"])
        assert inspection.check(buffer) == []


def test_constant_fields_are_found_and_one_late_change_clears_them(tmp_path):
    rows = episode(np.random.default_rng(0), 500, "truncated")
    rows["obs"] = rows["next_obs"] = np.tile([1.0, 2.0], (500, 1))
    rows["reward"][:] = 0
    rows |= {"value": np.ones(500), "late": 1.0 * (np.arange(500) == 499), "info": [{}] * 500}
    rows |= {"lives": np.full(500, 3), "force": np.tile([0.3, 0.1], (500, 1))}
    with writer(tmp_path) as buffer:
        buffer.extend(rows)
    names = ("obs", "reward", "value", "lives", "force")
    assert set(faults(tmp_path)) == {("constant", name) for name in names}


def test_an_observation_with_no_elements_is_constant_and_has_no_figures(tmp_path):
    rows = episode(np.random.default_rng(0), 50, "truncated")
    rows["obs"] = rows["next_obs"] = np.zeros((50, 0), np.uint8)
    with writer(tmp_path) as buffer:
        buffer.extend(rows)
        assert inspection.stats(buffer)["fields"]["obs"]["max"] is None
    assert set(faults(tmp_path)) == {("constant", "obs")}


def test_a_fixed_base_and_one_instruction_are_no_faults(tmp_path):
    rows = episode(np.random.default_rng(0), 100, "truncated")
    for name in ("obs", "next_obs"):
        rows[name] = {"arm": rows[name], "base": np.zeros((100, 3)), "height": np.ones(100)}
    rows |= {"task": ["open"] * 100, "task_index": [3] * 100, "discount": np.ones(100)}
    rows |= {"base_velocity": np.zeros((100, 3)), "env_id": [0] * 100}
    with writer(tmp_path) as buffer:
        buffer.extend(rows, success=[False] * 100, embedding=np.tile([0.3, 0.1], (100, 1)))
    assert faults(tmp_path) == {}


@pytest.mark.parametrize("detect_resets", [True, False])
@pytest.mark.parametrize("shape", [(3,), (100,)])
def test_resets_with_no_flag_are_found(tmp_path, detect_resets, shape):
    rng = np.random.default_rng(0)
    with writer(tmp_path, detect_resets=detect_resets) as buffer:
        buffer.extend(episode(rng, 10, None, shape))
        buffer.extend(episode(rng, 4, None, shape), stream=1)
        buffer.extend(episode(rng, 5, None, shape))
        buffer.end_episode(0)
        buffer.extend(episode(rng, 5, None, shape))
        buffer.extend(episode(rng, 5, None, shape), stream=1)
    assert faults(tmp_path) == {("unflagged_reset", None): [14, 24]}


@pytest.mark.parametrize("masked", [False, True])
def test_autoresets_of_a_vector_env_are_found_unless_left_out(tmp_path, masked):
    envs, expected = gymnasium.make_vec("CartPole-v1", 3, "sync"), []
    envs.action_space.seed(0)
    (obs, _), resetting = envs.reset(seed=0), np.zeros(3, bool)
    with writer(tmp_path) as buffer:
        for _ in range(200):
            later, reward, terminated, truncated, _ = envs.step(envs.action_space.sample())
            rows = {"obs": obs, "next_obs": later, "reward": reward, "terminated": terminated}
            ids = buffer.extend(rows, stream=range(3), where=~resetting | (not masked))
            expected += [] if masked else ids[resetting].tolist()
            obs, resetting = later, terminated | truncated
    assert masked or len(expected) > 10
    assert faults(tmp_path) == ({} if masked else {("autoreset", None): expected})


def test_an_episode_that_ends_where_all_begin_is_no_autoreset(tmp_path):
    with writer(tmp_path) as buffer:
        for states in [[0, 1, 0], [0, 1, 2], [0, 3, 0], [0, 3, 2]]:
            flags = [False, True]
            buffer.extend(obs=states[:2], next_obs=states[1:], reward=[0, 1], truncated=flags)
    assert faults(tmp_path) == {}


@pytest.mark.parametrize(
    ("lengths", "ending", "expected"),
    [
        ([30] * 3, "terminated", [29, 59, 89]),
        ([30] * 3, "truncated", None),
        ([30, 30], "terminated", None),
        ([30, 31, 29, 30, 30], "terminated", None),
        ([5, 15] + [30] * 10, "terminated", list(range(49, 320, 30))),
        ([29] * 5 + [30] * 10, "terminated", None),
    ],
)
def test_terminations_at_one_length_look_like_a_time_limit(tmp_path, lengths, ending, expected):
    assert faults(with_episodes(tmp_path, lengths, ending)).get(("time_limit", None)) == expected


@pytest.mark.parametrize(
    "name",
    [
        "rlds/bridge_dataset/1.0.0",
        "rllib/small.json",
        "robomimic/robosuite_raw_lift_demo.hdf5",
        "d4rl/door-v0_demos_clipped.hdf5",
        "npz/1000-20240504T040956-d7ee0ea24b3e4863b1ef5e5bf1849924-501.npz",
    ],
)
def test_healthy_public_data_has_no_faults(name):
    assert inspection.check(shared(name)) == []


def test_the_nan_actions_of_the_flow_ring_file():
    ids = faults(shared("d4rl/flow-ring-v0-idm-noise-test.hdf5"))["non_finite", "action"]
    assert (len(ids), ids[0]) == (26, 261)


def test_the_disguised_time_limits_of_the_soccer_file(tmp_path):
    source = shared("d4rl/guda_soccer_expert_10k.hdf5")
    assert faults(source) == {}  # An import takes them for what they are, unless it is told not to.
    import_dataset(source, tmp_path / "store", roles={"terminated": "terminals"}).close()
    assert faults(tmp_path / "store") == {("time_limit", None): list(range(499, 10_000, 500))}


def test_dropping_an_unflagged_reset_does_not_pass_it_on_to_the_next_episode(tmp_path):
    rng = np.random.default_rng(0)
    with writer(tmp_path) as buffer:
        for length, ending in enumerate([None, "terminated", None, "terminated"], 5):
            buffer.extend(episode(rng, length, ending))
        assert faults(buffer) == {("unflagged_reset", None): [5, 18]}
        buffer.drop_episodes([5])
        assert faults(buffer) == {("unflagged_reset", None): [18]}
