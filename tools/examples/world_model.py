"""A recurrent world model that learns from a live actor's sequences, each once, as they come.

    python -m tools.examples.world_model

The model sees where CartPole's cart and pole are, and must remember their speeds. As in DreamerV3
(Hafner et al., 2023), it writes its latent states back to the store, and starts each sequence from
the one that it left for the step before. The actor is a thread, since only a store's writer writes.
"""

import argparse
import threading
from collections.abc import Iterator
from statistics import fmean

import gymnasium as gym
import torch
from torch import nn

from diskreplay import Batch, Field, ReplayBuffer
from diskreplay.gym import RecordVector

ENVS, LENGTH, LATENT, CAPACITY = 64, 4, 32, 1_000_000


class WorldModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.GRU(3, LATENT, batch_first=True)
        self.change = nn.Linear(LATENT, 2)

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss, and the latent after each step. Step 0 only gives the latent to start from."""
        now, after = (batch[name][:, 1:, ::2] for name in ("obs", "next_obs"))
        inputs = torch.cat([now, 2 * batch["action"][:, 1:, None] - 1], 2)
        latents, _ = self.memory(inputs, batch["latent"][None, :, 0].contiguous())
        return (self.change(latents) - 50 * (after - now)).square().mean(), latents.detach()


def act(buffer: ReplayBuffer, stop: threading.Event, seed: int) -> None:
    envs = RecordVector(gym.make_vec("CartPole-v1", ENVS), buffer)
    envs.action_space.seed(seed)
    envs.reset(seed=seed)
    while not stop.wait(0.002):  # A thread that never rests would starve the learner of the GIL.
        envs.step(envs.action_space.sample())


def train(buffer: ReplayBuffer, steps: int, write_back: bool) -> Iterator[float]:
    model = WorldModel()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    buffer.wait(1)
    buffer.add_field("latent", Field("float32", (LATENT,)), fill=0)
    sequences = buffer.sequences(LENGTH, burn_in=1, stride=LENGTH)
    loader = sequences.loader(ENVS, follow=True, steps=steps, drop_last=True)
    for batch in loader:
        loss, latents = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if write_back:
            buffer.write(batch.row_ids[:, 1:], latent=latents)
        yield loss.item()
    print(f"learned from {steps * ENVS} sequences, and missed {loader.missed}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write-back", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options, stop = parser.parse_args(arguments), threading.Event()
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)
    with ReplayBuffer(capacity=CAPACITY) as buffer:
        actor = threading.Thread(target=act, args=(buffer, stop, options.seed))
        actor.start()
        try:
            losses = list(train(buffer, options.steps, options.write_back))
        finally:
            stop.set()
            actor.join()
    print(f"loss: {fmean(losses[:25]):.4f} at first, {fmean(losses[-25:]):.4f} at last")


if __name__ == "__main__":
    main()
