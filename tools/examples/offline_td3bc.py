"""Offline RL: import a D4RL-style file and train TD3+BC (Fujimoto and Gu, 2021) on it.

python -m tools.examples.offline_td3bc                 # Pendulum, from a noisy controller
python -m tools.examples.offline_td3bc --dataset hopper_medium-v2.hdf5 --env Hopper-v5
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import diskreplay

Policy = Callable[[np.ndarray], np.ndarray]


def swing_up(obs: np.ndarray) -> np.ndarray:
    """Pump energy into the pendulum, and balance it once it is near the top."""
    cos, sin, speed = obs
    if cos > 0.85:
        return np.array([-10 * np.arctan2(sin, cos) - 2 * speed])
    return np.array([-speed * (speed**2 / 2 + 15 * (cos - 1))])


def write_pendulum_file(path: Path, episodes: int) -> None:
    """Stand in for a downloaded dataset: a controller that acts at random half of the time."""
    env, rng, steps = gym.make("Pendulum-v1"), np.random.default_rng(0), []
    for episode in range(episodes):
        obs, timeout = env.reset(seed=episode)[0], False
        while not timeout:
            action = rng.uniform(-2, 2, 1) if rng.random() < 0.5 else swing_up(obs).clip(-2, 2)
            next_obs, reward, terminal, timeout, _ = env.step(action)
            steps.append((obs, action, reward, next_obs, terminal, timeout))
            obs = next_obs
    keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    np.savez(path, **dict(zip(keys, zip(*steps, strict=True), strict=True)))


def network(inputs: int, outputs: int, width: int = 128) -> nn.Sequential:
    layers = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def train(buffer: diskreplay.ReplayBuffer, max_action: float, steps: int) -> Policy:
    mean, std = (torch.tensor(x).float() for x in diskreplay.mean_std(buffer, "obs"))

    def normalised(obs: torch.Tensor) -> torch.Tensor:
        return (obs.float() - mean) / (std + 1e-3)

    (obs_size,), (action_size,) = buffer.schema["obs"].shape, buffer.schema["action"].shape
    actor = network(obs_size, action_size).append(nn.Tanh())
    critics = nn.ModuleList(network(obs_size + action_size, 1) for _ in range(2))
    online = nn.ModuleList([actor, critics])
    target = copy.deepcopy(online).requires_grad_(False)
    actor_optimiser = torch.optim.Adam(actor.parameters(), 1e-3)
    critic_optimiser = torch.optim.Adam(critics.parameters(), 1e-3)

    def values(pair: nn.ModuleList, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return torch.cat([critic(torch.cat([obs, action], 1)) for critic in pair], 1)

    for step, batch in enumerate(buffer.transitions(gamma=0.99).loader(256, steps=steps, seed=0)):
        obs, next_obs = normalised(batch["obs"]), normalised(batch["next_obs"])
        action = batch["action"].float() / max_action
        noise = (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)
        future = values(target[1], next_obs, (target[0](next_obs) + noise).clamp(-1, 1)).amin(1)
        # `discount` is 0 after a termination, and gamma at a time limit.
        goal = batch["reward"].float() + batch.discount * future
        descend(critic_optimiser, (values(critics, obs, action) - goal[:, None]).square().mean())
        if step % 2:
            chosen = actor(obs)
            value = values(critics, obs, chosen)[:, 0]
            cloning = (chosen - action).square().mean()
            descend(actor_optimiser, cloning - 2.5 * value.mean() / value.abs().mean().detach())
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.005)

    return lambda obs: max_action * actor(normalised(torch.tensor(obs))).detach().numpy()


def descend(optimiser: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def evaluate(env: gym.Env, policy: Policy, episodes: int) -> float:
    total = 0.0
    for episode in range(episodes):
        obs, ended = env.reset(seed=episode)[0], False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            total, ended = total + reward, terminated or truncated
    return total / episodes


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train TD3+BC on an imported dataset.")
    parser.add_argument("--dataset", type=Path, help="any file that import_dataset reads")
    parser.add_argument("--env", default="Pendulum-v1", help="where to evaluate the policy")
    parser.add_argument("--steps", type=int, default=5000, help="gradient steps")
    parser.add_argument("--episodes", type=int, default=50, help="to generate and to evaluate")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    env = gym.make(options.env)
    with tempfile.TemporaryDirectory() as scratch:
        dataset = options.dataset or Path(scratch) / "pendulum.npz"
        if options.dataset is None:
            write_pendulum_file(dataset, options.episodes)
        with diskreplay.import_dataset(dataset, Path(scratch) / "offline.replay") as buffer:
            total = diskreplay.mean_std(buffer, "reward")[0] * len(buffer)
            print(f"mean return in the data: {total / len(buffer.episodes()):.0f}")
            policy = train(buffer, float(env.action_space.high.max()), options.steps)
    print(f"mean return of the policy: {evaluate(env, policy, options.episodes):.0f}")


if __name__ == "__main__":
    main()
