"""A step of SB3's DQN, with its default settings: with `DiskReplayBuffer`, and with its own."""

from functools import partial
from pathlib import Path

from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from diskreplay.sb3 import DiskReplayBuffer
from tools.bench.measure import compare, race


def main(folder: Path) -> None:
    for count in (1, 8):
        steps, calls, options = 128 * count, {}, {"path": folder / str(count)}
        ours = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": options}
        for name, settings in {"DiskReplayBuffer": ours, "SB3's buffer": {}}.items():
            envs = make_vec_env("CartPole-v1", count)
            model = DQN("MlpPolicy", envs, seed=0, device="cpu", **settings)
            model.set_logger(Logger(None, []))
            model.exploration_schedule = lambda progress: 0.05
            model.learn(model.learning_starts + steps)
            calls[name] = partial(model.learn, steps, reset_num_timesteps=False)
        times = {name: spent / steps for name, spent in race(calls, seconds=0, rounds=41).items()}
        compare(f"A step of DQN on {count} CartPole, for each env", times, within=1)
