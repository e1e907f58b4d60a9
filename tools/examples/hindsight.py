"""A DQN that flips bits to match a goal, with hindsight replay (Andrychowicz et al., 2017).

    python -m tools.examples.hindsight
    python -m tools.examples.hindsight --no-hindsight

Random flips almost never meet the goal, so without hindsight there is next to no reward to learn
from. With it, an episode shows how to reach the states that it did reach.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from diskreplay import Batch, ReplayBuffer
from diskreplay.gym import RecordVector

BITS, ENVS, CAPACITY = 20, 8, 4000
GAMMA, BATCH, STEPS_PER_TARGET = 0.9, 128, 20
RANDOM_SHARE = 0.2


def goal_reward(achieved: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """1 at the goal and 0 elsewhere, for one step or for a batch."""
    return (achieved == goal).all(-1).astype(np.float32)


class BitFlip(gym.Env):
    """An action flips one bit. An episode ends at the goal, or is cut off after `BITS` steps."""

    def __init__(self) -> None:
        bits = gym.spaces.MultiBinary(BITS)
        self.observation_space = gym.spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space = gym.spaces.Discrete(BITS)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, BITS), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self.bits[action] ^= 1
        self.steps += 1
        reward = float(goal_reward(self.bits, self.goal))
        return self.observe(), reward, reward > 0, self.steps == BITS, {}

    def observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}


def end_at_goal(batch: Batch) -> Batch:
    """`hindsight` leaves the end flags alone, but here a step terminates if it meets its goal."""
    batch["terminated"] = batch["reward"] > 0
    batch.discount = GAMMA * ~batch["terminated"]
    return batch


def replay_of(buffer: ReplayBuffer, hindsight: bool):
    replay = buffer.transitions(gamma=GAMMA)
    if hindsight:
        replay = replay.hindsight("obs/achieved_goal", "obs/desired_goal", reward=goal_reward)
    return replay.map(end_at_goal)


def values(network: nn.Module, obs: dict) -> torch.Tensor:
    """The value of each flip, given which bits are wrong."""
    return network(torch.as_tensor(obs["achieved_goal"] != obs["desired_goal"]).float())


def learn(online: nn.Module, target: nn.Module, optimiser: torch.optim.Optimizer, batch: Batch):
    later = values(target, batch["next_obs"]).amax(1).clamp(0, 1)  # No return lies outside.
    now = values(online, batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
    optimiser.zero_grad()
    (batch["reward"] + batch.discount * later - now).square().mean().backward()
    optimiser.step()


def train(folder: Path, hindsight: bool, steps: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    online = nn.Sequential(nn.Linear(BITS, 128), nn.ReLU(), nn.Linear(128, BITS))
    target = copy.deepcopy(online).requires_grad_(False)
    optimiser = torch.optim.Adam(online.parameters(), 3e-3)
    with ReplayBuffer(folder, CAPACITY, seed=seed) as buffer:
        envs = RecordVector(gym.vector.SyncVectorEnv([BitFlip] * ENVS), buffer)
        replay = replay_of(buffer, hindsight)  # It is live, so it sees each row as it comes.
        obs, _ = envs.reset(seed=seed * ENVS)
        for step in range(steps):
            greedy = values(online, obs).argmax(1).numpy()
            explore = rng.random(ENVS) < RANDOM_SHARE
            obs, *_ = envs.step(np.where(explore, rng.integers(BITS, size=ENVS), greedy))
            learn(online, target, optimiser, replay.sample(BATCH))
            if step % STEPS_PER_TARGET == 0:
                target.load_state_dict(online.state_dict())
        envs.close()
    return online


def evaluate(network: nn.Module, episodes: int = 200) -> float:
    """The share of episodes in which the greedy policy meets its goal."""
    env, successes = BitFlip(), 0
    for episode in range(episodes):
        obs, _ = env.reset(seed=1_000_000 + episode)  # Far from the seeds of training.
        terminated = truncated = False
        while not (terminated or truncated):
            obs, _, terminated, truncated, _ = env.step(int(values(network, obs).argmax()))
        successes += terminated
    return successes / episodes


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hindsight", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--steps", type=int, default=1500, help="of all envs, one update each")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        network = train(Path(scratch) / "bits.replay", **vars(options))
    print(f"reached {evaluate(network):.0%} of goals")


if __name__ == "__main__":
    main()
