"""A DQN on Gymnasium's Taxi that can be killed at any moment, and goes on exactly.

    python -m tools.examples.taxi_dqn runs/taxi

Run the same command again after a kill: it ends with the weights of an unbroken run, bit for bit.
With `--mirror FOLDER`, that holds even if `runs/taxi` is lost along with its machine.
"""

import argparse
import copy
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from diskreplay import ReplayBuffer

ENV = "Taxi-v4"
GAMMA, N_STEP = 0.95, 3
BATCH, UPDATES_PER_EPISODE, EPISODES_PER_TARGET = 256, 4, 5
RANDOM_SHARE = 0.25


class Agent(nn.Module):
    """A Q-network, and the copy of it that gives the targets."""

    def __init__(self, states: int, actions: int) -> None:
        super().__init__()
        self.online = nn.Sequential(nn.Embedding(states, 32), nn.Linear(32, actions))
        nn.init.zeros_(self.online[0].weight)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    @torch.no_grad()
    def greedy(self, obs: torch.Tensor, legal: torch.Tensor) -> torch.Tensor:
        return self.online(obs).masked_fill(~legal, -torch.inf).argmax(-1)

    def errors(self, batch) -> torch.Tensor:
        """The n-step errors of double Q-learning. The stored mask keeps illegal actions out."""
        best = self.greedy(batch["next_obs"], batch["next_legal"])
        later = self.target(batch["next_obs"]).gather(1, best[:, None])[:, 0]
        now = self.online(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        return batch["reward"] + batch.discount * later - now


def solve(env: gym.Env) -> np.ndarray:
    """The oracle: each action's true value in each state, from the env's own table."""
    table = np.array([[moves[0] for moves in row.values()] for row in env.unwrapped.P.values()])
    following, reward, ended = table[..., 1].astype(int), table[..., 2], table[..., 3]
    values = np.zeros_like(reward)
    for _ in range(100):
        values = reward + GAMMA * (1 - ended) * values.max(1)[following]
    return values


def play(env: gym.Env, seed: int, choose):
    """The rows of one episode, in which `choose(obs, legal)` picks the actions."""
    obs, info = env.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        legal = info["action_mask"].astype(bool)
        action = int(choose(obs, legal))
        next_obs, reward, terminated, truncated, info = env.step(action)
        yield {
            "obs": obs,
            "legal": legal,
            "action": action,
            "reward": reward,
            "next_obs": next_obs,
            "next_legal": info["action_mask"].astype(bool),
            "terminated": terminated,
            "truncated": truncated,
        }
        obs = next_obs


def explorer(agent: Agent, oracle: np.ndarray, rng: np.random.Generator, oracle_share: float):
    """Picks among the legal actions: at random, from the oracle, or greedily."""

    def choose(obs: int, legal: np.ndarray) -> int:
        if rng.random() < RANDOM_SHARE:
            return rng.choice(np.flatnonzero(legal))
        if rng.random() < oracle_share:
            return np.where(legal, oracle[obs], -np.inf).argmax()
        return agent.greedy(torch.tensor(obs), torch.from_numpy(legal))

    return choose


def learn(agent: Agent, optimizer: torch.optim.Optimizer, replay, beta: float) -> None:
    batch = replay.sample(BATCH, beta)
    errors = agent.errors(batch)
    losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    optimizer.zero_grad()
    (batch.weights * losses).mean().backward()
    optimizer.step()
    replay.update(batch.ids, errors.abs() + 0.01)


def save(path: Path, episode: int, buffer: ReplayBuffer, **parts) -> None:
    """Checkpoint, replace the file, and only then delete the checkpoint that it named."""
    name = f"episode-{episode}"
    state = {key: part.state_dict() for key, part in parts.items()}
    state |= {"episode": episode, "buffer": buffer.state_dict(name)}
    unfinished = path.with_suffix(".tmp")
    with unfinished.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(unfinished, path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)
    for old in buffer.checkpoints():
        if old.startswith("episode-") and old != name:
            buffer.delete_checkpoint(old)


def load(path: Path, **parts) -> int:
    """Go back to what `save` wrote, and return the number of episodes played by then."""
    state = torch.load(path, weights_only=True)
    for key, part in parts.items():
        part.load_state_dict(state[key])
    return state["episode"]


def train(
    folder: Path,
    episodes: int,
    save_every: int,
    capacity: int,
    seed: int,
    mirror: Path | None = None,
) -> Agent:
    if mirror:
        mirror.mkdir(exist_ok=True)  # Not its parents, which are missing if no disk is mounted.
    env, path = gym.make(ENV), (mirror or folder) / "model.pt"  # It must outlast the machine too.
    torch.manual_seed(seed)
    agent, oracle = Agent(env.observation_space.n, env.action_space.n), solve(env)
    optimizer = torch.optim.Adam(agent.online.parameters(), lr=0.01)
    copy_of_store = mirror and mirror / "replay"
    with ReplayBuffer(folder / "replay", capacity, seed=seed, mirror=copy_of_store) as buffer:
        parts = {"agent": agent, "optimizer": optimizer, "buffer": buffer}
        # Before the first row, so that there is always a state to go back to.
        if not path.exists():
            save(path, 0, **parts)
        replay = buffer.transitions(N_STEP, GAMMA).prioritized(alpha=0.6)
        for episode in range(load(path, **parts), episodes):
            # An episode's randomness comes from its number, so the env needs no saving.
            rng, progress = np.random.default_rng([seed, episode]), episode / episodes
            choose = explorer(agent, oracle, rng, oracle_share=1 - progress / 2)
            for row in play(env, int(rng.integers(1 << 31)), choose):
                buffer.add(row)
            for _ in range(UPDATES_PER_EPISODE):
                learn(agent, optimizer, replay, beta=0.4 + 0.6 * progress)
            if episode % EPISODES_PER_TARGET == 0:
                agent.target.load_state_dict(agent.online.state_dict())
            if (played := episode + 1) % save_every == 0 or played == episodes:
                save(path, played, **parts)
                print(f"saved after {played} episodes", flush=True)
    return agent


def evaluate(agent: Agent, episodes: int = 100) -> float:
    """The share of episodes in which the greedy policy delivers its passenger within 30 steps."""
    env = gym.make(ENV, max_episode_steps=30)

    def choose(obs: int, legal: np.ndarray) -> int:
        return agent.greedy(torch.tensor(obs), torch.from_numpy(legal))

    ends = [list(play(env, seed, choose))[-1] for seed in range(episodes)]
    return sum(end["terminated"] for end in ends) / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the store and the model")
    parser.add_argument("--mirror", type=Path, help="holds the model and a copy of the store")
    parser.add_argument("--episodes", type=int, default=800)
    parser.add_argument("--save-every", type=int, default=100, help="episodes")
    parser.add_argument("--capacity", type=int, default=20_000, help="rows")
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)  # The order of a sum, and so its last bit, depends on the threads.
    agent = train(**vars(parser.parse_args()))
    print(f"delivered {evaluate(agent):.0%} of passengers")


if __name__ == "__main__":
    main()
