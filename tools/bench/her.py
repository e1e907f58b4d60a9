"""`DiskHerReplayBuffer` beside SB3's `HerReplayBuffer`: their speed, and what DQN learns."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy

from diskreplay.fields.tree import flatten
from diskreplay.sb3 import DiskHerReplayBuffer
from tools.bench import peers
from tools.bench.measure import race, show, verdict

BITS, CAPACITY, BATCH, EPISODE = 10, 1_000_000, 256, 50
"""The capacity is SB3's default. Its time follows the capacity, and the rows held too."""


def kinds(path: Path) -> dict[str, tuple[type, dict]]:
    return {"SB3's": (HerReplayBuffer, {}), "ours": (DiskHerReplayBuffer, {"path": path})}


def by_hand(steps: list[tuple], rows: int, reward: Callable) -> Callable[[], object]:
    """Plain tensors cannot be partly full, so they have room for only the `rows` that are held."""
    names = ("obs", "next_obs", "action", "reward", "done")
    flat = [flatten(dict(zip(names, step, strict=False))) for step in steps]
    episode = {name: np.concatenate([step[name] for step in flat]) for name in flat[0]}
    plain = peers.PlainTensors({n: v[np.arange(rows) % EPISODE] for n, v in episode.items()})
    later = cycle([{name: values[0] for name, values in step.items()} for step in flat])
    return lambda: (plain.add(**next(later)), peers.hindsight(plain, BATCH, EPISODE, reward))


def speed(folder: Path, capacity: int, rows: int) -> None:
    envs, random = make_vec_env(lambda: BitFlippingEnv(BITS)), np.random.default_rng(0)
    bits = random.integers(0, 2, (EPISODE + 1, 1, BITS), np.int8)
    obs = [{"observation": own, "achieved_goal": own, "desired_goal": bits[0]} for own in bits]
    action, reward = np.zeros(1, np.int64), np.float32([-1])
    steps = [
        (obs[step], obs[step + 1], action, reward, np.array([step == EPISODE - 1]), [{}])
        for step in range(EPISODE)
    ]
    contenders = {}
    for name, (kind, options) in kinds(folder / f"speed-{capacity}").items():
        buffer = kind(capacity, envs.observation_space, envs.action_space, envs, "cpu", **options)
        for row in range(rows):
            buffer.add(*steps[row % EPISODE])
        later = cycle(steps)

        def train(buffer=buffer, later=later) -> None:
            buffer.add(*next(later))
            buffer.sample(BATCH)

        contenders[name] = train
    reward_of = partial(envs.envs[0].unwrapped.compute_reward, _info=None)
    times = race(contenders | {"plain tensors": by_hand(steps, rows, reward_of)}, rounds=15)
    show(f"Add a step and sample {BATCH}, with {rows:,} rows in room for {capacity:,}", times)
    verdict("SB3's / ours", times["SB3's"] / times["ours"], at_least=3)
    verdict("plain tensors / ours", times["plain tensors"] / times["ours"])


def success(kind: type, options: dict, seed: int) -> float:
    model = DQN(
        "MultiInputPolicy",
        make_vec_env(lambda: BitFlippingEnv(BITS), 4),
        replay_buffer_class=kind,
        replay_buffer_kwargs=options,
        buffer_size=20_000,
        learning_rate=2e-3,
        batch_size=128,
        gamma=0.9,
        train_freq=1,
        target_update_interval=200,
        seed=seed,
        device="cpu",
    ).learn(6000)
    envs = make_vec_env(lambda: BitFlippingEnv(BITS), 10, seed=100)
    returns, lengths = evaluate_policy(model, envs, 200, return_episode_rewards=True)
    return np.mean(np.add(returns, lengths))  # Each step costs 1, but the one that succeeds.


def main(folder: Path) -> None:
    speed(folder, CAPACITY, 200_000)
    speed(folder, 100_000, 100_000)
    print(f"\nDQN's success on {BITS} bits after 6,000 steps, for three seeds")
    for name in kinds(folder):
        rates = [success(*kinds(folder / f"seed-{seed}")[name], seed) for seed in range(3)]
        print(f"  {name:<8}{'  '.join(f'{rate:.0%}' for rate in rates)}", flush=True)
