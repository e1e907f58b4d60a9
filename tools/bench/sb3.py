"""SB3's DQN with `DiskReplayBuffer`, beside the same with SB3's own buffer or plain tensors."""

from collections.abc import Callable
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from diskreplay.sb3 import DiskReplayBuffer
from tools.bench.measure import race, show, verdict
from tools.bench.peers import PlainTensors


class PlainBuffer(ReplayBuffer):
    """Plain tensors behind SB3's interface."""

    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        arrays = self.observations, self.actions, self.next_observations, self.dones, self.rewards
        rows = [array.reshape(self.buffer_size * self.n_envs, -1) for array in arrays]
        self.plain = PlainTensors(dict(zip(ReplayBufferSamples._fields, rows, strict=False)))
        self.held = 0

    def add(self, obs, next_obs, action, reward, done, infos) -> None:
        timeouts = np.array([info.get("TimeLimit.truncated", False) for info in infos])
        self.plain.extend(
            observations=obs,
            actions=action[:, None],
            next_observations=next_obs,
            dones=(done & ~timeouts)[:, None],
            rewards=reward[:, None],
        )
        self.held = min(self.held + len(obs), self.plain.capacity)

    def sample(self, batch_size: int, env: object = None) -> ReplayBufferSamples:
        return ReplayBufferSamples(**self.plain.read(torch.randint(self.held, (batch_size,))))


def pong() -> gymnasium.Env:
    """84 by 84 frames, picked from the screen's pixels, since resizing would need OpenCV."""
    pixels = np.ix_(np.arange(84) * 210 // 84, np.arange(84) * 160 // 84)
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("ALE/Pong-v5", obs_type="grayscale"),
        lambda screen: screen[pixels][..., None],
        gymnasium.spaces.Box(0, 255, (84, 84, 1), np.uint8),
    )


def compare(
    title: str, make: Callable[[], VecEnv], policy: str, steps: int, size: int, **options
) -> None:
    """All have DQN's default settings, and are timed once they learn."""
    custom = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": options}
    buffers = {"SB3's buffer": {}, "DiskReplayBuffer": custom}
    if policy == "MlpPolicy":
        buffers["plain tensors"] = {"replay_buffer_class": PlainBuffer}
    models = {
        name: DQN(policy, make(), buffer_size=size, seed=0, device="cpu", **settings)
        for name, settings in buffers.items()
    }
    for model in models.values():
        model.set_logger(Logger(None, []))
        model.exploration_schedule = lambda progress: 0.05
        model.learn(model.learning_starts + steps)
    contenders = {
        name: lambda model=model: model.learn(steps, reset_num_timesteps=False)
        for name, model in models.items()
    }
    times = {name: spent / steps for name, spent in race(contenders, seconds=0, rounds=41).items()}
    show(f"A step of DQN on {title}", times)
    verdict("ours / SB3's", times["DiskReplayBuffer"] / times["SB3's buffer"], at_most=1)
    models["DiskReplayBuffer"].replay_buffer.close()


def main(folder: Path) -> None:
    gymnasium.register_envs(ale_py)
    for count in (1, 8):
        compare(
            f"{count} CartPole-v1",
            lambda count=count: make_vec_env("CartPole-v1", count),
            "MlpPolicy",
            128 * count,
            1_000_000,
            path=folder / f"cartpole{count}",
        )
    compare(
        "Pong, stack 4",
        lambda: VecFrameStack(make_vec_env(pong), 4),
        "CnnPolicy",
        8,
        20_000,
        path=folder / "pong",
        frame_stack=4,
    )
