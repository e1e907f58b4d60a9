"""SB3's DQN with `DiskReplayBuffer`, beside the same with SB3's own buffer."""

from collections.abc import Callable
from pathlib import Path

import ale_py
import gymnasium
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from diskreplay.sb3 import DiskReplayBuffer
from tools.bench.measure import race, show, verdict


def compare(
    title: str, make: Callable[[], VecEnv], policy: str, steps: int, size: int, **options
) -> None:
    """Both have DQN's default settings, and are timed once they learn."""
    custom = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": options}
    models = {
        name: DQN(policy, make(), buffer_size=size, seed=0, device="cpu", **settings)
        for name, settings in {"SB3's buffer": {}, "DiskReplayBuffer": custom}.items()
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
        lambda: VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4),
        "CnnPolicy",
        8,
        20_000,
        path=folder / "pong",
        frame_stack=4,
    )
