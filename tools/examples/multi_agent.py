"""A recurrent multi-agent actor-critic that learns from stored episodes.

    python -m tools.examples.multi_agent runs/agents

Each agent is shown a cue at the first step alone, and is rewarded at every step for naming it, so
it must remember. Agents finish at different times. The update is PPO's, with a central critic.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.distributions import Categorical

from diskreplay import Batch, ReplayBuffer, by_agent

AGENTS, CUES, HIDDEN = 3, 4, 32
ENVS, TIME_LIMIT = 32, 6
GAMMA, LAMBDA, CLIP, EPOCHS = 0.9, 0.8, 0.2, 4


class Recall:
    """A batch of envs. Every value is `[envs, agents, ...]`."""

    def __init__(self, envs: int) -> None:
        self.cues = torch.randint(CUES, (envs, AGENTS))
        self.lives = torch.randint(2, TIME_LIMIT + 2, (envs, AGENTS))
        self.time = 0

    def observe(self) -> torch.Tensor:
        cue = nn.functional.one_hot(self.cues, CUES) * (self.time == 0)
        return torch.cat([cue, (self.lives - self.time).clamp(min=0)[..., None] / TIME_LIMIT], -1)

    def step(self, action: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The reward, which agents are done, and which of those only ran out of time."""
        reward = ((action == self.cues) & (self.time < self.lives)).float()
        self.time += 1
        finished = self.time >= self.lives
        truncated = ~finished & (self.time == TIME_LIMIT)
        return reward, finished | truncated, truncated


class Recurrent(nn.Module):
    """A GRU and a linear head, shared by the agents."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, outputs)

    def forward(self, inputs: torch.Tensor, hidden: torch.Tensor):
        """From `[B, agents, T, inputs]` and `[B, agents, HIDDEN]`, outputs and the last state."""
        states, _ = self.gru(inputs.flatten(0, 1), hidden.flatten(0, 1)[None].contiguous())
        states = states.unflatten(0, inputs.shape[:2])
        return self.head(states), states[:, :, -1]


class Team(nn.Module):
    """An actor that sees one agent's observation, and a critic that sees the team's too."""

    def __init__(self) -> None:
        super().__init__()
        self.actor = Recurrent(CUES + 1, CUES)
        self.critic = Recurrent(2 * (CUES + 1), 1)

    def forward(self, obs: torch.Tensor, actor_hidden: torch.Tensor, critic_hidden: torch.Tensor):
        logits, actor_hidden = self.actor(obs, actor_hidden)
        everyone = obs.mean(1, keepdim=True).expand_as(obs)
        values, critic_hidden = self.critic(torch.cat([obs, everyone], -1), critic_hidden)
        return logits, values[..., 0], actor_hidden, critic_hidden


def collect(team: Team, buffer: ReplayBuffer) -> None:
    """Store one episode of each env. Tensors that require grad go in as they are."""
    envs, running = Recall(ENVS), torch.ones(ENVS, dtype=torch.bool)
    hidden = torch.zeros(2, ENVS, AGENTS, HIDDEN)
    while running.any():
        obs = envs.observe()
        logits, values, *next_hidden = team(obs[:, :, None], *hidden)
        action = Categorical(logits=logits[:, :, 0]).sample()
        reward, done, truncated = envs.step(action)
        buffer.extend(
            stream=range(ENVS),
            where=running,
            obs=obs,
            action=action,
            reward=reward,
            next_obs=envs.observe(),
            done=done,
            truncated=truncated,
            logits=logits[:, :, 0],
            values=values[:, :, 0],
            actor_hidden=hidden[0],
            critic_hidden=hidden[1],
        )
        running, hidden = running & ~done.all(1), next_hidden


def replay(team: Team, episodes: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits for `T` steps and values for `T + 1`, from the stored first hidden states."""
    hidden = episodes["actor_hidden"][:, :, 0], episodes["critic_hidden"][:, :, 0]
    logits, values, _, _ = team(episodes["obs"], *hidden)
    return logits[:, :, :-1], values


def acting(episodes: Batch) -> torch.Tensor:
    """`[B, agents, T]`: the steps that are not padding, and not after the agent was done."""
    was_done = nn.functional.pad(episodes["done"][..., :-1], (1, 0))
    return episodes.mask[:, None] & ~was_done


def advantages(episodes: Batch, next_values: torch.Tensor) -> torch.Tensor:
    """Generalised advantage estimates. An agent that ran out of time is bootstrapped."""
    terminated = episodes["done"] & ~episodes["truncated"]
    errors = episodes["reward"] + GAMMA * next_values * ~terminated - episodes["values"]
    result = errors * acting(episodes)
    for step in reversed(range(result.shape[-1] - 1)):
        result[..., step] += GAMMA * LAMBDA * result[..., step + 1]
    return result


def update(team: Team, optimizer: torch.optim.Optimizer, episodes: Batch) -> None:
    with torch.no_grad():
        advantage = advantages(episodes, replay(team, episodes)[1][..., 1:])
    before = Categorical(logits=episodes["logits"]).log_prob(episodes["action"])
    for _ in range(EPOCHS):
        logits, values = replay(team, episodes)
        ratio = (Categorical(logits=logits).log_prob(episodes["action"]) - before).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        misfit = (values[..., :-1] - episodes["values"] - advantage).square()
        optimizer.zero_grad()
        (misfit / 2 - gain)[acting(episodes)].mean().backward()
        optimizer.step()


def train(folder: Path, rollouts: int, seed: int) -> list[float]:
    """Returns each rollout's share of right answers."""
    torch.manual_seed(seed)
    team, scores = Team(), []
    optimizer = torch.optim.Adam(team.parameters(), lr=0.01)
    with ReplayBuffer(folder) as buffer:
        for _ in range(rollouts):
            buffer.clear()
            collect(team, buffer)
            # [B, T, agents, ...] becomes [B, agents, T, ...], and obs has T + 1 steps.
            episodes = by_agent(buffer.episodes(complete=True, bootstrap=True)[:])
            update(team, optimizer, episodes)
            scores.append(episodes["reward"][acting(episodes)].mean().item())
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the store, which is cleared for each rollout")
    parser.add_argument("--rollouts", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    scores = train(**vars(parser.parse_args()))
    print(f"right answers: {scores[0]:.0%} at first, {scores[-1]:.0%} at last")


if __name__ == "__main__":
    main()
