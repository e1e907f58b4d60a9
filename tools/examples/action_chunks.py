"""Imitation with action chunks: from the last two observations, predict the next 16 actions.

    minari download D4RL/door/human-v2
    python -m tools.examples.action_chunks ~/.minari/datasets/D4RL/door/human-v2

Any Minari dataset of flat observations and continuous actions will do. That one holds 25 human
demonstrations by Rajeswaran et al. (2018), from D4RL (Fu et al., 2020; CC BY 4.0), as the Farama
Foundation publishes them.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

import diskreplay
from diskreplay import Batch

OFFSETS = {"obs": [-1, 0], "action": range(16)}
BATCH, WIDTH = 128, 256


def normaliser(view, keys: Iterable[str]) -> Callable[[Batch], Batch]:
    """A function that scales a batch by the mean and the deviation of this view's rows."""
    scales = {}
    for key in keys:
        stats = view.stats(key)
        scales[key] = torch.tensor(stats["mean"]), torch.tensor(stats["std"] + 1e-3)

    def normalise(batch: Batch) -> Batch:
        for key, (mean, std) in scales.items():
            batch[key] = ((batch[key] - mean) / std).float()
        return batch

    return normalise


def network(item: Batch) -> nn.Sequential:
    """A policy for items shaped like this one."""
    obs_shape, chunk_shape = item["obs"].shape, item["action"].shape
    layers = [nn.Linear(obs_shape.numel(), WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    head = [nn.Linear(WIDTH, chunk_shape.numel()), nn.Unflatten(1, chunk_shape)]
    return nn.Sequential(nn.Flatten(), *layers, *head)


def errors(policy: nn.Module, batch: Batch) -> torch.Tensor:
    """The squared error of each real step. Past an episode's end, a chunk is only padding."""
    return (policy(batch["obs"]) - batch["action"]).square().mean(2)[batch.masks["action"]]


@torch.no_grad()
def evaluate(policy: nn.Module, view) -> float:
    batches = view.loader(BATCH, shuffle=False)
    return torch.cat([errors(policy, batch) for batch in batches]).mean().item()


def train(windows, network, normalised: Iterable[str], epochs: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    # By episode, since neighbouring windows share nearly all of their steps.
    training, validation = windows.split(0.2, seed=seed)
    print(f"{len(training)} windows to train on, {len(validation)} held out")
    # Nothing is learnt from the held-out side, not even a mean.
    normalise = normaliser(training, normalised)
    training, validation = training.map(normalise), validation.map(normalise)

    policy = network(training[0])
    optimiser = torch.optim.Adam(policy.parameters(), 3e-4)
    loader = training.loader(BATCH, seed=seed)
    print(f"untrained: validation loss {evaluate(policy, validation):.3f}")
    for epoch in range(1, epochs + 1):
        for batch in loader:
            optimiser.zero_grad()
            errors(policy, batch).mean().backward()
            optimiser.step()
        print(f"epoch {epoch}: validation loss {evaluate(policy, validation):.3f}")
    return policy


@contextmanager
def imported(arguments: list[str] | None, about: str, epochs: int) -> Iterator[tuple]:
    """The dataset that the command line names, in a temporary store, and the other options."""
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("dataset", type=Path, help="the dataset's folder or file")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    with (
        tempfile.TemporaryDirectory() as scratch,
        diskreplay.import_dataset(options.dataset, Path(scratch) / "demos.replay") as buffer,
    ):
        yield buffer, options


def main(arguments: list[str] | None = None) -> None:
    with imported(arguments, __doc__, epochs=10) as (buffer, options):
        windows = buffer.windows(OFFSETS, keys=list(OFFSETS))
        train(windows, network, OFFSETS, options.epochs, options.seed)


if __name__ == "__main__":
    main()
