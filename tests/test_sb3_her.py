"""`DiskHerReplayBuffer` beside SB3's `HerReplayBuffer`."""

import shutil
from copy import deepcopy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from diskreplay import NotEnoughDataError, ReplayBuffer, SchemaError
from diskreplay.sb3 import DiskHerReplayBuffer

pytestmark = pytest.mark.filterwarnings("error::UserWarning:diskreplay")
KEYS = ("observation", "achieved_goal", "desired_goal")


class Clock(gymnasium.Env):
    """It achieves 10, 11, ... 14, then 20, 21, ..., and never its goal of -1."""

    observation_space = spaces.Dict(dict.fromkeys(KEYS, spaces.Box(-1, 1e6, (1,))))
    action_space = spaces.Discrete(2)

    def observe(self):
        return dict(zip(KEYS, np.float32([[self.time], [self.time], [-1]]), strict=True))

    def reset(self, *, seed=None, options=None):
        self.time = 1000 * (seed + 1) if seed is not None else self.time // 10 * 10 + 10
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        ended, info = self.time % 10 == 4, {"bonus": self.time % 10 / 8}
        return self.observe(), -9.0, ended and self.time % 20 == 4, ended, info

    def compute_reward(self, achieved, desired, infos):
        return (desired - achieved)[:, 0] + [info.get("bonus", 0) for info in infos]


def make_model(envs, path=None, algorithm=DQN, settings=(), **options):
    defaults = {"buffer_size": 1000, "learning_starts": 10**6, "train_freq": 1, "seed": 0}
    return algorithm(
        "MultiInputPolicy",
        envs,
        device="cpu",
        replay_buffer_class=DiskHerReplayBuffer if path else HerReplayBuffer,
        replay_buffer_kwargs=options | ({"path": path} if path else {}),
        **{"policy_kwargs": {"net_arch": [8]}} | defaults | dict(settings),
    )


def table(model, count=20_000):
    """Each distinct sample, as a row of numbers, and its share of the draws."""
    batch = model.replay_buffer.sample(count, model.get_vec_normalize_env())
    columns = [obs[key] for obs in (batch.observations, batch.next_observations) for key in KEYS]
    rows = torch.cat([*columns, batch.actions, batch.rewards, batch.dones], dim=1)
    rows, counts = np.unique(rows.numpy(), axis=0, return_counts=True)
    return rows.tolist(), counts / count


@pytest.mark.parametrize(
    ("strategy", "count", "options"),
    [
        ("future", 1, {"copy_info_dict": True}),
        ("future", 2, {"n_sampled_goal": 1, "handle_timeout_termination": False}),
        ("final", 2, {"copy_info_dict": True}),
        ("episode", 2, {}),
        ("future", 1, {"n_sampled_goal": 0}),
    ],
)
@pytest.mark.parametrize("normalize", [False, True])
def test_samples_are_distributed_as_the_stock_buffers(
    tmp_path, strategy, count, options, normalize
):
    def drawn(path):
        envs = make_vec_env(Clock, count)
        envs = VecNormalize(envs) if normalize else envs
        model = make_model(envs, path, goal_selection_strategy=strategy, **options)
        return table(model.learn(10 * count))  # The third episode is open.

    (got, shares), (expected, expected_shares) = drawn(tmp_path / "store"), drawn(None)
    assert got == expected
    assert shares == pytest.approx(expected_shares, abs=0.015)


@pytest.mark.parametrize("kind", ["discrete_obs_space", "image_obs_space", "continuous"])
def test_training_sees_the_stock_buffers_shapes_and_dtypes(tmp_path, kind):
    def forms(path):
        envs = make_vec_env(lambda: BitFlippingEnv(4, **{kind: True}), 2)
        settings = {"learning_starts": 10, "batch_size": 8, "buffer_size": 20}
        model = make_model(envs, path, SAC if kind == "continuous" else DQN, settings).learn(30)
        batch = model.replay_buffer.sample(5)._asdict()
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), batch)

    assert forms(tmp_path / "store") == forms(None)


def test_saving_resuming_and_the_ring(tmp_path):
    model = make_model(make_vec_env(Clock), tmp_path / "store", settings={"buffer_size": 7})
    with pytest.raises(NotEnoughDataError, match="learning_starts"):
        table(model.learn(3))
    model.learn(7, reset_num_timesteps=False).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.learn(20).replay_buffer.close()
    for truncate, newest in ((False, [1013]), (True, [1013, 1020, 1021])):
        loaded = DQN.load(tmp_path / "model", make_vec_env(Clock))
        loaded.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=truncate)
        assert sorted({row[0] for row in table(loaded)[0]}) == [1003, 1010, 1011, 1012, *newest]
    assert ReplayBuffer(tmp_path / "store", mode="r")[-1:].ids.tolist() == [29]
    store = loaded.learn(2).replay_buffer.store
    assert store[-1:].ids.tolist() == [11]
    assert store.episode_table()["ending"].tolist()[-2:] == ["interrupted", "open"]
    assert sorted({row[0] for row in table(loaded)[0]}) == [1011, 1012, *newest]


def test_a_mirrored_run_goes_on_where_its_store_is_gone(tmp_path):
    model = make_model(make_vec_env(Clock), tmp_path / "store", mirror=tmp_path / "copy").learn(8)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    saved = table(model, 2000)[0]
    shutil.copytree(tmp_path / "copy", tmp_path / "as-saved")
    model.learn(8).replay_buffer.close()
    for mirror in ("copy", "as-saved"):
        shutil.rmtree(tmp_path / "store")
        options = {"path": tmp_path / "store", "mirror": tmp_path / mirror}
        loaded = DQN.load(tmp_path / "model", make_vec_env(Clock), replay_buffer_kwargs=options)
        loaded.load_replay_buffer(tmp_path / "buffer")
        assert table(loaded, 2000)[0] == saved
        loaded.replay_buffer.close()


def test_a_seed_gives_the_same_weights_and_it_learns(tmp_path):
    def train(name, steps):
        settings = {"learning_starts": 50, "batch_size": 64, "learning_rate": 3e-3, "gamma": 0.9}
        settings |= {"target_update_interval": 50, "policy_kwargs": {"net_arch": [32]}}
        envs = make_vec_env(lambda: BitFlippingEnv(8), 4)
        return make_model(envs, tmp_path / name, DQN, settings | {"buffer_size": 9999}).learn(steps)

    torch.testing.assert_close(*(train(name, 100).policy.state_dict() for name in "ab"))
    assert np.mean(train("long", 4000).ep_success_buffer) > 0.8


def test_a_filled_path_is_refused_and_a_copy_changes_nothing(tmp_path):
    envs, path = make_vec_env(Clock), tmp_path / "store"
    model = make_model(envs, path).learn(8)
    (copy := deepcopy(model.replay_buffer)).set_env(envs)
    assert len(copy.sample(5).rewards) == 5 and not model.replay_buffer.store.checkpoints()
    with pytest.raises(FileExistsError, match="resume=True"):
        make_model(envs, path).learn(1)
    assert make_model(envs, path, resume=True).learn(1).replay_buffer.size() == 9
    assert make_model(envs, path, overwrite=True).learn(1).replay_buffer.size() == 1


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("name", ["obs/observation", "info"])
def test_a_field_that_was_removed_is_asked_for_by_name(tmp_path, name):
    buffer = make_model(Clock(), tmp_path, copy_info_dict=True).learn(10).replay_buffer
    buffer.store.remove_field(name)
    with pytest.raises(SchemaError, match=rf"SB3 needs .*'{name}'\]"):
        buffer.sample(8)


def test_bad_settings_are_named(tmp_path):
    with pytest.raises(ValueError, match="no n-step returns"):
        make_model(make_vec_env(Clock), tmp_path / "store", settings={"n_steps": 3})
    with pytest.raises(ValueError, match="frame_stack=1"):
        make_model(VecFrameStack(make_vec_env(Clock), 2), tmp_path / "store", frame_stack=2)
    with pytest.raises(ValueError, match="'future', 'final' or 'episode'"):
        make_model(make_vec_env(Clock), tmp_path / "store", goal_selection_strategy="random")
    with pytest.raises(ValueError, match="Dict observations with 'achieved_goal'"):
        make_model(make_vec_env("CartPole-v1"), tmp_path / "store")
