"""`DiskReplayBuffer` beside SB3's own buffers, and inside its algorithms."""

import pickle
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
    ClosedError,
    DiskReplayError,
    NotEnoughDataError,
    ReadOnlyError,
    ReplayBuffer,
    SchemaError,
    StoreLockedError,
    StoreMovedError,
)
from diskreplay.gym import Record
from diskreplay.sb3 import DiskReplayBuffer
from tests.helpers import ROOT, folder_bytes, run_python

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
    envs, options = (
        make_envs(actions=CONTINUOUS, stack=stack),
        {"frame_stack": stack, "resume": True},
    )
    first = make_model(envs, tmp_path / "store", SAC, options).learn(20)
    store = first.replay_buffer.store
    store.drop_episodes([0, 19])
    first.learn(5, reset_num_timesteps=False)
    assert first.replay_buffer.size() == 25 and store.shift(20, 0) == -1
    store.drop_episodes(24)
    first.replay_buffer.close()
    assert len(draw(make_model(envs, tmp_path / "store", SAC, options).learn(99))["dones"]) == 400


@pytest.mark.parametrize("options", [{}, {"n_steps": 3}, {"frame_stack": 3}])
def test_a_field_that_was_renamed_or_removed_is_asked_for_by_name(tmp_path, options):
    envs = make_envs(stack=options.get("frame_stack", 1))
    model = make_model(envs, tmp_path / "store", options=options).learn(20)
    store, before = model.replay_buffer.store, draw(model)
    for name in ("obs", "next_obs", "action", "reward", "terminated"):
        store.rename_field(name, "other")
        with pytest.raises(SchemaError, match=rf"SB3 needs .*'{name}'\].*rename_field"):
            draw(model)
        with pytest.raises(SchemaError, match=f"'{name}'"):
            model.learn(1, reset_num_timesteps=False)
        store.rename_field("other", name)
    assert draw(model)["rewards"].equal(before["rewards"])
    store.remove_field("reward")
    with pytest.raises(SchemaError, match=r"SB3 needs the fields \['reward'\]"):
        draw(model)


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_save_from_before_a_field_was_renamed_goes_on(tmp_path, is_closed):
    model = make_model(make_envs(), tmp_path / "store").learn(20)
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    model.replay_buffer.store.rename_field("obs", "state")
    if is_closed:
        model.replay_buffer.close()
    model.load_replay_buffer(tmp_path / "buffer.pkl")
    assert len(model.learn(5).replay_buffer.store[:]["obs"]) == 25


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
    options = {"frame_stack": case.get("stack", 1), "channels_order": case.get("order")}
    stock = make_model(make_envs(**case), None, algorithm, n_steps=n_steps, gamma=0.9)
    ours = make_model(
        make_envs(**case), tmp_path / "store", algorithm, options, n_steps=n_steps, gamma=0.9
    )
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


def test_the_model_and_the_buffer_may_not_be_given_other_returns(tmp_path):
    path, options = tmp_path / "store", {"n_steps": 3, "gamma": 0.5}
    for name, value in (("gamma", 0.9), ("gamma", 0.99), ("n_steps", 2)):
        with pytest.raises(ValueError, match=f"model has {name}={value}, but replay_buffer_kwargs"):
            make_model(make_envs(), path, options=options, **{name: value})
    model = make_model(make_envs(), path, options=options).learn(30)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    assert draw(DQN.load(tmp_path / "model", make_envs()))["discounts"].min() == 0.5**3
    other = make_model(make_envs(), path, options={"n_steps": 2}, gamma=0.25)
    other.load_replay_buffer(tmp_path / "buffer")
    assert draw(other)["discounts"].min() == 0.25**2


def test_a_stack_takes_the_disk_of_about_one_frame(tmp_path):
    atari = spaces.Box(0, 255, (84, 84, 1), np.uint8)
    options = {"frame_stack": 4}
    model = make_model(make_envs(atari, stack=4), tmp_path / "store", DQN, options, buffer_size=500)
    model.learn(1000).replay_buffer.close()
    assert model.replay_buffer.store.schema["obs"].shape == (1, 84, 84)
    assert folder_bytes(tmp_path / "store") < 2 * 500 * 84 * 84


@pytest.mark.parametrize("scheme", ["jpeg", "video"])
def test_lossy_stacks_go_on_after_a_save(tmp_path, scheme):
    space, models = spaces.Dict(eye=IMAGE, eye_mask=IMAGE, arm=VECTOR), []
    for path in (None, tmp_path / "s"):
        options = path and {"frame_stack": 3, "compress": scheme}
        models.append(make_model(make_envs(space, count=2, stack=3), path, options=options))
        for _ in range(4):
            models[-1].learn(8, reset_num_timesteps=False)
            models[-1].save_replay_buffer(tmp_path / "saved")
    stock, ours = (draw(model, 50) for model in models)
    schema = models[1].replay_buffer.store.schema
    assert (schema["obs/eye"].compress, schema["obs/arm"].compress) == (scheme, True)
    for exact in ("arm", "eye_mask"):
        assert ours["observations"][exact].equal(stock["observations"][exact])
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
    assert_equal(draw(old), later)
    store = new.learn(10).replay_buffer.store
    before_loading = store.checkpoints()[-1]
    assert store[-1:].ids.tolist() == [79]
    store.restore(before_loading)
    assert_equal(draw(new), later)


def test_looking_at_saves_and_copies_changes_nothing(tmp_path):
    model = make_model(make_envs(), path := tmp_path / "store", buffer_size=1000)
    for index in range(3):
        model.learn(10, reset_num_timesteps=False).save_replay_buffer(tmp_path / str(index))
    store = model.learn(20, reset_num_timesteps=False).replay_buffer.store
    before = store.version, store.checkpoints()
    saves = [pickle.loads((tmp_path / f"{index}.pkl").read_bytes()) for index in range(3)]
    saves += [deepcopy(saves[0]), pickle.loads(pickle.dumps(saves[1]))]
    saves.append(copy := deepcopy(model.replay_buffer))
    for save, size in zip(saves, [10, 20, 30, 10, 20, 50], strict=True):
        assert save.size() == len(save.store) == size
        assert set(save.sample(999).rewards[:, 0].tolist()) == set(store[:size]["reward"].tolist())
    with pytest.raises(ReadOnlyError, match="a copy of a buffer only reads"):
        copy.reset()
    model.load_replay_buffer(tmp_path / "0")
    assert (store.version, store.checkpoints()) == before

    taken = model.replay_buffer.store
    view = taken.sequences(2)
    assert len(model.learn(1).replay_buffer.store) == len(taken) == rows_in(path) == 11
    with pytest.raises(ClosedError):
        view.sample(1)
    kept = store.checkpoints()[-1]
    assert kept.startswith("before-") and len(ReplayBuffer(path, mode="r", checkpoint=kept)) == 50
    model.load_replay_buffer(tmp_path / "2")
    model.replay_buffer.rewind()
    model.replay_buffer.store.pop()
    assert rows_in(path) == 29


def test_a_new_model_is_refused_the_rows_of_an_earlier_one(tmp_path):
    first = make_model(make_envs(), path := tmp_path / "store").learn(20)
    first.save(tmp_path / "first")
    first.save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(FileExistsError, match=r"20 rows.*resume=True.*overwrite=True"):
        make_model(make_envs(), path, buffer_size=99).learn(1)
    assert (rows_in(path), first.replay_buffer.store.capacity) == (20, 50)
    assert make_model(make_envs(), path, options={"resume": True}).learn(5).replay_buffer.pos == 25

    anew = make_model(make_envs(IMAGE), path, options={"overwrite": True})
    (notes := path / "notes.txt").write_text("mine")
    assert rows_in(path) == 25
    anew.learn(3).save(tmp_path / "anew")
    assert notes.read_text() == "mine"
    assert rows_in(path) == 3 and not anew.replay_buffer.store.checkpoints()
    anew.replay_buffer.close()
    assert anew.learn(1).replay_buffer.size() == 4
    assert DQN.load(tmp_path / "anew", make_envs(IMAGE)).learn(2).replay_buffer.size() == 6
    with pytest.raises(StoreMovedError, match="overwritten"):
        first.learn(1)
    with pytest.raises(DiskReplayError, match="another store than this model"):
        DQN.load(tmp_path / "first", make_envs()).learn(1)
    for other in ({"resume": True}, {"mirror": tmp_path / "mirror"}):
        with pytest.raises(ValueError, match="overwrite=True cannot go with"):
            make_model(make_envs(), path, options={"overwrite": True} | other)


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("counts", [(1, 3), (3, 1)])
def test_training_goes_on_with_another_number_of_envs(tmp_path, counts, stack):
    before, after = (make_envs(count=count, stack=stack) for count in counts)
    model = make_model(before, tmp_path / "store", options={"frame_stack": stack}, buffer_size=60)
    model.learn(30).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model = DQN.load(tmp_path / "model", after, learning_starts=0)
    model.load_replay_buffer(tmp_path / "buffer")
    store = model.learn(12).replay_buffer.store
    assert len(store) == 42 and model.replay_buffer.buffer_size * counts[1] == 60
    assert set(draw(model, 999)["rewards"][:, 0].tolist()) == set(store[:]["reward"].tolist())


@pytest.mark.parametrize("stack", [1, 2])
@pytest.mark.parametrize("how", ["beside", "closed", "saved"])
def test_a_resumed_run_completes_no_half_episode(tmp_path, how, stack):
    def make():
        return VecFrameStack(make_vec_env("Pendulum-v1", 2), stack)

    model = make_model(make(), tmp_path / "store", SAC, {"frame_stack": stack}).learn(10)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    if how == "closed":
        model.replay_buffer.close()
    loaded = SAC.load(tmp_path / "model", make())
    if how == "saved":
        loaded.load_replay_buffer(tmp_path / "buffer")
    table = loaded.learn(4).replay_buffer.store.episode_table()
    assert table["ending"].tolist() == ["interrupted"] * 2 + ["open"] * 2


def test_a_mirrored_model_goes_back_to_its_own_saves_again_and_again(tmp_path):
    model = make_model(make_envs(), tmp_path / "store", options={"mirror": tmp_path / "copy"})
    model.learn(10).save_replay_buffer(tmp_path / "saved")
    for steps in range(1, 6):
        model.load_replay_buffer(tmp_path / "saved")
        assert model.learn(steps).replay_buffer.size() == 10 + steps
    model.load_replay_buffer(tmp_path / "saved")
    model.replay_buffer.close()
    with ReplayBuffer(tmp_path / "store") as store:
        assert len(store) == rows_in(tmp_path / "copy") == 15


def test_a_script_that_just_ends_leaves_its_mirror_whole(tmp_path):
    path, options = tmp_path / "store", {"mirror": str(tmp_path / "copy"), "single_writer": True}
    run_python(
        "-c",
        "from tests.test_sb3 import make_envs, make_model\n"
        f"model = make_model(make_envs(), {str(path)!r}, options={options}).learn(30)",
    )
    assert rows_in(tmp_path / "copy") == 30
    with pytest.raises(FileExistsError, match="resume=True"):
        make_model(make_envs(), tmp_path / "elsewhere", options=options).learn(1)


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
    small = make_model(make_envs(), path, options={"resume": True}, buffer_size=10)
    store = small.replay_buffer.store
    assert len(store) == 50
    assert set(draw(small)["rewards"][:, 0].tolist()) == set(store[-10:]["reward"].tolist())
    large = make_model(make_envs(count=3), path, options={"resume": True}, buffer_size=90)
    assert large.learn(60).replay_buffer.full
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
        DiskReplayBuffer(9, VECTOR, CONTINUOUS, path=path, n_steps=3)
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


def test_a_moved_save_is_not_misled_by_what_lies_near_it(tmp_path):
    (tmp_path / "run" / "saves").mkdir(parents=True)
    saved_run(tmp_path / "run", tmp_path / "run" / "data")
    (tmp_path / "other" / "data" / "state").mkdir(parents=True)
    shutil.move(tmp_path / "run" / "saves", saves := tmp_path / "other" / "saves")
    model = DQN.load(saves / "model", make_envs())
    assert model.replay_buffer.size() == 20
    model.load_replay_buffer(saves / "buffer")
    assert model.replay_buffer.size() == 10


def test_a_moved_model_finds_the_store_that_moved_with_it(tmp_path):
    (tmp_path / "run" / "saves").mkdir(parents=True)
    saved_run(tmp_path / "run", tmp_path / "run" / "data")
    shutil.move(tmp_path / "run", moved := tmp_path / "moved")
    DQN.load(moved / "saves" / "model", make_envs()).learn(1)
    assert rows_in(moved / "data") == 21 and not (tmp_path / "run").exists()


def test_a_save_is_restored_in_the_copy_that_the_model_names(tmp_path):
    (tmp_path / "saves").mkdir()
    saved_run(tmp_path, tmp_path / "store")
    shutil.copytree(tmp_path / "store", tmp_path / "renamed")
    shutil.copytree(tmp_path / "store", tmp_path / "saves" / "store")
    for path, rows in ((tmp_path / "renamed", [20, 11, 20]), (None, [11, 11, 20])):
        model = make_model(make_envs(), path)
        model.load_replay_buffer(tmp_path / "saves" / "buffer")
        model.learn(1)
        assert [rows_in(tmp_path / name) for name in ("store", "renamed", "saves/store")] == rows


def test_a_save_of_another_store_goes_on_in_the_models_own_path(tmp_path):
    first = make_model(make_envs(), tmp_path / "first").learn(10)
    first.save_replay_buffer(tmp_path / "buffer")
    first.learn(10)
    for steps in 3, 4:
        second = make_model(make_envs(), tmp_path / "runs" / "second")
        assert steps > 3 or second.replay_buffer.size() == 0  # That makes an empty store.
        second.load_replay_buffer(tmp_path / "buffer")
        assert pickle.loads(pickle.dumps(second.replay_buffer)).size() == 10
        second.learn(steps).save(tmp_path / "model")
        assert rows_in(tmp_path / "runs" / "second") == 10 + steps
    assert DQN.load(tmp_path / "model", make_envs()).learn(1).replay_buffer.size() == 15
    untouched = make_model(make_envs(), tmp_path / "untouched")
    untouched.load_replay_buffer(tmp_path / "buffer")
    assert untouched.learn(1).replay_buffer.size() == 11
    third = make_model(make_envs(), tmp_path / "third").learn(5)
    third.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(FileExistsError, match="third, holds another store"):
        third.learn(1)
    assert (rows_in(tmp_path / "third"), first.learn(1).replay_buffer.size()) == (5, 21)


def test_a_model_that_was_saved_before_its_first_use_is_still_new(tmp_path):
    make_model(make_envs(), path := tmp_path / "store").learn(20)
    make_model(make_envs(), path).save(tmp_path / "new")
    with pytest.raises(FileExistsError, match="already holds 20 rows"):
        DQN.load(tmp_path / "new", make_envs()).learn(1)
    make_model(make_envs(), path, options={"overwrite": True}).save(tmp_path / "anew")
    for rows in 3, 6:  # The second time, the rows are its own.
        assert DQN.load(tmp_path / "anew", make_envs()).learn(3).replay_buffer.size() == rows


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
    shutil.rmtree(tmp_path / "second" / "store")
    with pytest.warns(UserWarning, match=f"{store}, which is gone"):
        DQN.load(file, make_envs()).learn(1)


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
    model.replay_buffer.close()  # Reopened, the store is not taken for the one it was filled from.
    assert len(model.learn(4).replay_buffer.store.episodes()) == 3

    with pytest.raises(SchemaError, match=r"from -2\.0 to 2\.0"):  # Whatever their size.
        model.replay_buffer.store.extend(demos)
    model.replay_buffer.store.extend(demos[:])
    for use in (draw, lambda model: model.learn(1)):
        with pytest.raises(SchemaError, match=r"an action of size 1\.8"):
            use(model)
    assert len(model.replay_buffer.store) == 22


def test_the_actions_of_dropped_demonstrations_are_not_checked(tmp_path):
    model = make_model(make_envs(actions=CONTINUOUS), tmp_path / "store", SAC).learn(3)
    store = model.replay_buffer.store
    store.end_episode()
    store.drop_episodes(store.extend(store[:] | {"action": np.full((3, 2), 2.0)}))
    store.end_episode()
    assert len(model.learn(2).replay_buffer.store) == 5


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
    shared.mkdir()
    model = make_model(make_envs(), path, options=options).learn(40)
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


@pytest.mark.parametrize("has_buffer", [True, False])
def test_a_save_of_release_1_1_loads_and_goes_on(tmp_path, has_buffer):
    """Its store has two steps that were added after the save."""
    run = shutil.copytree(ROOT / "tests" / "stores" / "sb3-1.1", tmp_path / "run")
    model = make_model(make_envs(), run / "store" if has_buffer else None)
    model.load_replay_buffer(run / "buffer.pkl")
    buffer = model.replay_buffer
    assert (buffer.store.path, buffer.size()) == (run / "store", 5)
    assert buffer._get_samples(np.arange(5)).rewards.ravel().tolist() == [0, 1, 2, 3, 4]
    model.learn(3)
    assert buffer.size() == 8


@pytest.mark.parametrize("steps", [20, 70])
def test_a_subclass_finds_the_steps_where_sb3_has_them(tmp_path, steps):
    ours, stock = (
        make_model(make_envs(), path).learn(steps).replay_buffer._get_samples(np.arange(20))
        for path in (tmp_path / "store", None)
    )
    assert all(map(torch.equal, ours[:5], stock[:5]))
