"""`DiskReplayBuffer` beside SB3's own buffers, and inside its algorithms."""

import shutil
from copy import deepcopy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from diskreplay import (
    DiskReplayError,
    NotEnoughDataError,
    ReplayBuffer,
    SchemaError,
    StoreLockedError,
)
from diskreplay.gym import Record
from diskreplay.sb3 import DiskReplayBuffer
from tests.helpers import folder_bytes

pytestmark = pytest.mark.filterwarnings("error::UserWarning:diskreplay")
IMAGE, VECTOR = spaces.Box(0, 255, (36, 40, 1), np.uint8), spaces.Box(-9, 9, (3,))


class Noise(gymnasium.Env):
    """Short episodes of random values, which end in both ways."""

    def __init__(self, observations, actions=None):
        self.observation_space = deepcopy(observations)
        self.action_space = deepcopy(actions) or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.08).tolist()
        reward = self.np_random.normal() * 5
        return self.observation_space.sample(), reward, terminated, truncated, {}


def make_envs(observations=VECTOR, actions=None, count=1, stack=1, order=None, normalize=False):
    envs = make_vec_env(lambda: Noise(observations, actions), count)
    envs = VecFrameStack(envs, stack, order) if stack > 1 else envs
    # No clip_obs, which would spoil the older frames of a final stack in the stock buffer only.
    return VecNormalize(envs, clip_obs=np.inf, clip_reward=0.5) if normalize else envs


def make_model(envs, path=None, algorithm=DQN, options=None, **settings):
    """A model with SB3's buffer, or with ours if there is a path. By default it only collects."""
    if path:
        settings["replay_buffer_class"] = DiskReplayBuffer
        options = {"path": path} | (options or {})
    policy = "MultiInputPolicy" if isinstance(envs.observation_space, spaces.Dict) else "MlpPolicy"
    defaults = {"buffer_size": 50, "learning_starts": 10**6, "train_freq": 1, "batch_size": 8}
    return algorithm(
        policy,
        envs,
        seed=0,
        device="cpu",
        policy_kwargs={"net_arch": [8]},
        replay_buffer_kwargs=options,
        **defaults | settings,
    )


def draw(model, count=400):
    np.random.seed(1)
    return model.replay_buffer.sample(count, model.get_vec_normalize_env())._asdict()


def assert_equal(got, expected, tolerance=0):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("stack", [1, 3])
def test_collecting_goes_on_in_a_dropped_episode(tmp_path, stack):
    envs, options = make_envs(actions=CONTINUOUS, stack=stack), {"frame_stack": stack}
    first = make_model(envs, tmp_path / "store", SAC, options).learn(20)
    store = first.replay_buffer.store
    store.drop_episodes([0, 19])
    first.learn(5, reset_num_timesteps=False)
    assert store.store.reader.latest().end == 25 and store.shift(20, 0) == -1
    store.drop_episodes(24)
    first.replay_buffer.close()
    assert len(draw(make_model(envs, tmp_path / "store", SAC, options).learn(99))["dones"]) == 400


def test_samples_show_written_rewards_and_dropped_rows_are_refused(tmp_path):
    model = make_model(make_envs(), tmp_path / "store").learn(40)
    store = model.replay_buffer.store
    store.write(np.arange(40), reward=7.0)
    assert (draw(model)["rewards"] == 7).all()
    store.drop_episodes(0)
    with pytest.raises(DiskReplayError, match="has dropped episodes"):
        draw(model, 1)
    model.learn(100, reset_num_timesteps=False)  # The ring passes them.
    assert len(draw(model)["rewards"]) == 400


CONTINUOUS = spaces.Box(-2, 2, (2,), np.float64)
MIXED = spaces.Dict(
    {"a/b": VECTOR, "cell": spaces.Discrete(2), "bits": spaces.MultiBinary(3), "image": IMAGE}
)
CASES = {
    "box": {},
    "three envs": {"count": 3},
    "discrete": {"observations": spaces.Discrete(2), "count": 2},
    "multidiscrete": {"observations": spaces.MultiDiscrete([2, 5])},
    "continuous": {"actions": CONTINUOUS, "count": 2},
    "dict": {"observations": MIXED, "count": 2},
    "normalized": {"normalize": True, "count": 2},
    "stacked images": {"observations": IMAGE, "stack": 4, "count": 2},
    "stacked colour": {"observations": spaces.Box(0, 255, (20, 20, 3), np.uint8), "stack": 2},
    "stacked vectors": {"stack": 3, "count": 2},
    "stacked first": {"observations": spaces.Box(0, 1, (2, 3)), "stack": 3, "order": "first"},
    "stacked dict": {"observations": spaces.Dict(image=IMAGE, state=VECTOR), "stack": 2},
    "stacked and normalized": {"stack": 3, "normalize": True},
}


@pytest.mark.parametrize(
    ("name", "n_steps"),
    [(name, n) for name in CASES for n in (1, 3) if n == 1 or "dict" not in name],
)
def test_samples_are_those_of_the_stock_buffer_before_and_after_it_fills(tmp_path, name, n_steps):
    case = CASES[name]
    algorithm = SAC if "actions" in case else DQN
    options = {"n_steps": n_steps, "gamma": 0.9, "frame_stack": case.get("stack", 1)}
    options["channels_order"] = case.get("order")
    stock = make_model(make_envs(**case), None, algorithm, n_steps=n_steps, gamma=0.9)
    ours = make_model(make_envs(**case), tmp_path / "store", algorithm, options)
    for steps in (24, 90):
        for model in (stock, ours):
            model.learn(steps, reset_num_timesteps=False)
        rounded = n_steps > 1 or name == "stacked and normalized"
        assert_equal(draw(ours), draw(stock), 1e-5 if rounded else 0)
        places = [(b.size(), b.pos, b.full) for b in (ours.replay_buffer, stock.replay_buffer)]
        assert places[0] == places[1]


def test_time_limits_count_as_ends_if_asked(tmp_path):
    options = {"handle_timeout_termination": False}
    ours, stock = (make_model(make_envs(), p, options=options) for p in (tmp_path / "store", None))
    assert_equal(draw(ours.learn(70)), draw(stock.learn(70)))


@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3])
def test_training_ends_with_the_very_weights_that_the_stock_buffer_gives(tmp_path, algorithm):
    def train(path):
        envs = make_vec_env("CartPole-v1" if algorithm is DQN else "Pendulum-v1", 2)
        model = make_model(envs, path, algorithm, learning_starts=20).learn(80)
        assert model._n_updates == 30
        return model.policy.state_dict()

    assert_equal(train(tmp_path / "store"), train(None))


def test_dict_observations_get_n_step_returns_too(tmp_path):
    options = {"n_steps": 3, "gamma": 0.99}
    ours = make_model(make_envs(spaces.Dict(x=VECTOR)), tmp_path / "store", options=options)
    stock = make_model(make_envs(), n_steps=3)
    got, expected = draw(ours.learn(70)), draw(stock.learn(70))
    for key in ("rewards", "dones", "discounts"):
        assert_equal(got[key], expected[key], 1e-5)


def test_a_stack_takes_the_disk_of_about_one_frame(tmp_path):
    atari = spaces.Box(0, 255, (84, 84, 1), np.uint8)
    options = {"frame_stack": 4}
    model = make_model(make_envs(atari, stack=4), tmp_path / "store", DQN, options, buffer_size=500)
    model.learn(1000).replay_buffer.close()
    assert model.replay_buffer.store.schema["obs"].shape == (1, 84, 84)
    assert folder_bytes(tmp_path / "store") < 2 * 500 * 84 * 84


@pytest.mark.parametrize("scheme", ["jpeg", "video"])
def test_lossy_stacks_go_on_after_a_save(tmp_path, scheme):
    space, models = spaces.Dict(eye=IMAGE, arm=VECTOR), []
    for path in (None, tmp_path / "s"):
        options = path and {"frame_stack": 3, "compress": scheme}
        models.append(make_model(make_envs(space, count=2, stack=3), path, options=options))
        for _ in range(4):
            models[-1].learn(8, reset_num_timesteps=False)
            models[-1].save_replay_buffer(tmp_path / "saved")
    stock, ours = (draw(model, 50) for model in models)
    schema = models[1].replay_buffer.store.schema
    assert (schema["obs/eye"].compress, schema["obs/arm"].compress) == (scheme, True)
    assert ours["observations"]["arm"].equal(stock["observations"]["arm"])
    assert (ours["observations"]["eye"].int() - stock["observations"]["eye"]).abs().max() < 40


def test_a_second_learn_starts_new_episodes(tmp_path):
    def make():
        """It never moves, so that only the zeros in its stack show a reset."""
        env = gymnasium.make("Pendulum-v1")
        return gymnasium.wrappers.TransformObservation(env, np.ones_like, env.observation_space)

    envs, options = VecFrameStack(make_vec_env(make), 2), {"frame_stack": 2}
    stacked = make_model(envs, tmp_path / "stacked", SAC, options)
    plain = make_model(make_vec_env("Pendulum-v1"), tmp_path / "plain", SAC)
    for model in (stacked, plain):
        for _ in range(10):
            model.learn(5)
        assert model.replay_buffer.store.episodes()[:].mask.sum(1).tolist() == [5] * 10


@pytest.mark.parametrize("stack", [1, 3])
def test_saving_and_loading_beside_the_old_model(tmp_path, stack):
    options = {"frame_stack": stack, "compress": True}
    old = make_model(make_envs(stack=stack, count=2), tmp_path / "store", options=options).learn(70)
    old.save(tmp_path / "model")
    old.save_replay_buffer(tmp_path / "saved")
    saved = draw(old)
    assert (tmp_path / "saved.pkl").stat().st_size < 4000
    old.load_replay_buffer(tmp_path / "saved")
    later = draw(old.learn(200, reset_num_timesteps=False))

    new = DQN.load(tmp_path / "model", make_envs(stack=stack, count=2))
    assert_equal(draw(new), later)
    new.load_replay_buffer(tmp_path / "saved")
    assert_equal(draw(new), saved)
    store = new.replay_buffer.store
    before_loading = store.checkpoints()[-1]
    new.learn(10)
    assert store[-1:].ids.tolist() == [79]
    store.restore(before_loading)
    assert_equal(draw(new), later)


def test_loading_a_model_to_predict_needs_no_store(tmp_path):
    model = make_model(make_envs(), tmp_path / "store").learn(10)
    model.save(tmp_path / "model")
    model.replay_buffer.close()
    with ReplayBuffer(tmp_path / "store"):
        loaded = DQN.load(tmp_path / "model")
        assert loaded.predict(VECTOR.sample())[0] in range(3)
        with pytest.raises(StoreLockedError):
            loaded.replay_buffer.size()
    assert loaded.replay_buffer.size() == 10


def test_saves_that_are_gone_are_refused_and_change_nothing(tmp_path):
    model = make_model(make_envs(), tmp_path / "store", options={"keep_saves": 2})
    for index in range(3):
        model.learn(10).save_replay_buffer(tmp_path / str(index))
    with pytest.raises(KeyError, match="keep_saves"):
        model.load_replay_buffer(tmp_path / "0")
    assert model.replay_buffer.size() == 30
    model.load_replay_buffer(tmp_path / "1")
    assert model.replay_buffer.size() == 20
    model.replay_buffer.close()
    shutil.rmtree(tmp_path / "store")
    with pytest.raises(FileNotFoundError, match="now gone"):
        model.load_replay_buffer(tmp_path / "2")


def test_another_buffer_size_drops_no_row(tmp_path):
    path = tmp_path / "store"
    make_model(make_envs(), path).learn(50).replay_buffer.close()
    small = make_model(make_envs(), path, buffer_size=10)
    store = small.replay_buffer.store
    assert len(store) == 50
    assert set(draw(small)["rewards"][:, 0].tolist()) == set(store[-10:]["reward"].tolist())
    assert make_model(make_envs(count=3), path, buffer_size=90).learn(60).replay_buffer.full
    assert len(store) == 90


def test_reset_empties_the_buffer(tmp_path):
    model = make_model(make_envs(), tmp_path / "store").learn(70)
    with pytest.raises(AttributeError, match="reset"):
        model.replay_buffer.pos = 0
    model.replay_buffer.reset()
    with pytest.raises(NotEnoughDataError):
        draw(model)
    assert len(draw(model.learn(3))["rewards"].unique()) == model.replay_buffer.pos == 3


def test_stacks_that_the_store_could_not_give_back_are_refused(tmp_path):
    def repeating():
        return gymnasium.wrappers.FrameStackObservation(Noise(VECTOR), 2)

    options = {"frame_stack": 2, "channels_order": "first"}
    with pytest.raises(ValueError, match="nor starts with zeros"):
        make_model(make_vec_env(repeating), tmp_path / "a", options=options).learn(5)
    with pytest.raises(ValueError, match="did not move on by one frame"):
        make_model(make_envs(stack=4), tmp_path / "b", options={"frame_stack": 2}).learn(5)
    envs = VecFrameStack(make_vec_env("Pendulum-v1"), 2)
    model = make_model(envs, tmp_path / "cut", SAC, {"frame_stack": 2}).learn(5)
    model.replay_buffer.store.end_episode()
    with pytest.raises(ValueError, match="neither goes on from the last"):
        model.learn(5, reset_num_timesteps=False)
    with pytest.raises(ValueError, match="do not hold frame_stack=2 frames"):
        make_model(make_envs(), tmp_path / "c", options={"frame_stack": 2})


def test_bad_settings_are_named(tmp_path):
    path = tmp_path / "store"
    with pytest.raises(ValueError, match="gamma"):
        make_model(make_envs(), path, options={"n_steps": 3})
    with pytest.raises(ValueError, match="optimize_memory_usage"):
        make_model(make_envs(), path, optimize_memory_usage=True)
    first = make_model(make_envs(), path).learn(5)
    with pytest.raises(SchemaError, match="'obs' is stored as"):
        make_model(make_envs(stack=2), path).learn(5)
    assert first.replay_buffer.size() == 5


def saved_run(folder, path):
    model = make_model(make_envs(), path).learn(10)
    model.save(folder / "saves" / "model")
    model.save_replay_buffer(folder / "saves" / "buffer")
    model.learn(10).replay_buffer.close()


def rows_in(path):
    return len(ReplayBuffer(path, mode="r"))


@pytest.mark.filterwarnings("ignore:Path .* does not exist")
@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_run_uses_its_own_store(tmp_path, monkeypatch, transfer, relative):
    (first := tmp_path / "first").mkdir()
    monkeypatch.chdir(first)
    saved_run(first, "data/store" if relative else first / "data" / "store")
    transfer(first, second := tmp_path / "elsewhere" / "second")
    monkeypatch.chdir(second if relative else tmp_path)
    for steps in (3, 4):  # The second time, from what the new place has saved.
        model = DQN.load(second / "saves" / "model", make_envs())
        model.load_replay_buffer(second / "saves" / "buffer")
        model.learn(steps).save_replay_buffer(second / "saves" / "buffer")
        model.replay_buffer.close()
    assert rows_in(second / "data" / "store") == 17
    assert rows_in(first / "data" / "store") == 20 if first.exists() else transfer is shutil.move


def test_a_save_is_restored_in_the_copy_that_the_model_names(tmp_path):
    (tmp_path / "saves").mkdir()
    saved_run(tmp_path, tmp_path / "store")
    shutil.copytree(tmp_path / "store", tmp_path / "renamed")
    shutil.copytree(tmp_path / "store", tmp_path / "saves" / "store")
    make_model(make_envs(), tmp_path / "renamed").load_replay_buffer(tmp_path / "saves" / "buffer")
    assert [rows_in(tmp_path / name) for name in ("store", "renamed")] == [20, 10]
    make_model(make_envs()).load_replay_buffer(tmp_path / "saves" / "buffer")
    assert [rows_in(tmp_path / name) for name in ("store", "saves/store")] == [10, 20]


def test_a_loaded_model_says_when_its_store_is_another(tmp_path):
    (tmp_path / "first" / "saves").mkdir(parents=True)
    saved_run(tmp_path / "first", store := tmp_path / "first" / "store")
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    file = tmp_path / "second" / "saves" / "model"
    with pytest.warns(UserWarning, match="goes on with the copy"):
        DQN.load(file, make_envs()).learn(1).replay_buffer.close()
    DQN.load(file, make_envs(), replay_buffer_kwargs={"path": store}).learn(2).replay_buffer.close()
    assert [rows_in(store), rows_in(tmp_path / "second" / "store")] == [22, 21]
    shutil.rmtree(store)
    with pytest.warns(UserWarning, match=f"{store}, which is gone"):
        DQN.load(file, make_envs()).learn(1)


def test_a_save_of_the_first_release_loads(tmp_path):
    model = make_model(make_envs(), tmp_path / "store").learn(10)
    state = model.replay_buffer.__getstate__()
    released = (
        "n_steps gamma buffer_size observation_space action_space obs_shape action_dim device "
        "n_envs optimize_memory_usage handle_timeout_termination _path _compress _depth _order"
    )
    saved = {key: state["_saved"][key] for key in ("store", "checkpoint", "file")}
    model.learn(10)
    model.replay_buffer = DiskReplayBuffer.__new__(DiskReplayBuffer)
    model.replay_buffer.__setstate__(
        {k: state[k] for k in [*released.split(), "_keep"]} | {"_saved": saved}
    )
    assert model.learn(1).replay_buffer.size() == 11


def test_demonstrations_are_refused_as_recorded_and_preloaded_once_scaled(tmp_path):
    with ReplayBuffer(tmp_path / "demos", output="numpy") as demos:
        env = Record(gymnasium.make("Pendulum-v1"), demos)
        env.reset(seed=0)
        for _ in range(9):
            env.step([1.8])
    with pytest.raises(SchemaError, match=r"from -2\.0 to 2\.0.*scale_action"):
        make_model(make_vec_env("Pendulum-v1"), tmp_path / "demos", SAC).learn(1)
    demos = ReplayBuffer(tmp_path / "demos", mode="r", output="numpy")
    assert len(demos) == 9 and demos.capacity is None

    model = make_model(make_vec_env("Pendulum-v1", 2), tmp_path / "scaled", SAC)
    scale = model.policy.scale_action
    model.replay_buffer.store.extend(demos.map(lambda b: b | {"action": scale(b["action"])}))
    assert_equal(draw(model)["actions"], torch.full((400, 1), 0.9), 1e-6)
    assert len(model.learn(4).replay_buffer.store.episodes()) == 3

    careless = make_model(make_vec_env("Pendulum-v1"), tmp_path / "unscaled", SAC)
    careless.replay_buffer.store.extend(demos)
    with pytest.warns(UserWarning, match=r"an action of size 1\.8"):
        careless.learn(1)


def test_a_run_that_has_not_moved_leaves_a_backup_beside_its_saves_alone(tmp_path):
    (saves := tmp_path / "saves").mkdir()
    saved_run(tmp_path, tmp_path / "store")
    shutil.copytree(tmp_path / "store", saves / "store")
    model = DQN.load(saves / "model", make_envs())
    model.load_replay_buffer(saves / "buffer")
    model.learn(3).replay_buffer.close()
    assert [rows_in(tmp_path / "store"), rows_in(saves / "store")] == [13, 20]


@pytest.mark.parametrize("same_path", [True, False])
def test_a_mirrored_run_goes_on_where_its_store_is_gone(tmp_path, same_path):
    shared, path = tmp_path / "shared", tmp_path / "node" / "replay"
    options = {"mirror": shared / "replay"}
    model = make_model(make_envs(), path, options=options).learn(40)
    shared.mkdir()
    model.save(shared / "model")
    model.save_replay_buffer(shared / "buffer")
    saved = model.replay_buffer.store[:]["obs"]
    model.learn(8).replay_buffer.close()
    shutil.rmtree(path.parent)

    path = path if same_path else tmp_path / "other" / "replay"
    moved = {} if same_path else {"replay_buffer_kwargs": options | {"path": path}}
    model = DQN.load(shared / "model", make_envs(), **moved)
    model.load_replay_buffer(shared / "buffer")
    assert model.replay_buffer.store.path == path
    assert torch.equal(model.replay_buffer.store[:]["obs"], saved)
    model.learn(4).replay_buffer.close()
    shutil.rmtree(path.parent)

    model = DQN.load(shared / "model", make_envs(), **moved).learn(4)
    assert (model.replay_buffer.store.path, model.replay_buffer.size()) == (path, 48)
    model.replay_buffer.close()
    with pytest.raises(ValueError, match="no password"):
        make_model(make_envs(), path, options={"mirror": "memory://me:hunter2@host/run"})
