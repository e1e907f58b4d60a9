"""Curate a dataset in place: learnt rewards, returns-to-go, the worst episodes dropped, then BC.

python -m tools.examples.curating                 # Pendulum, from a noisy controller
python -m tools.examples.curating --dataset pendulum_v1.1.0.h5
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import diskreplay
from diskreplay import Field, ReplayBuffer, View
from tools.examples.offline_td3bc import descend, network, write_pendulum_file


def fit(view: View, inputs: list[str], target: str, steps: int):
    """A function from a batch to a prediction of `target`, and its mean squared error."""
    figures = {name: view.stats(name) for name in (*inputs, target)}

    def scaled(batch: diskreplay.Batch, name: str) -> torch.Tensor:
        mean, std = (torch.tensor(figures[name][key]) for key in ("mean", "std"))
        return ((batch[name] - mean) / (std + 1e-3)).float().reshape(len(batch.ids), -1)

    model = network(sum(figures[n]["mean"].size for n in inputs), figures[target]["mean"].size)
    optimiser = torch.optim.Adam(model.parameters(), 1e-3)

    def output(batch: diskreplay.Batch) -> torch.Tensor:
        return model(torch.cat([scaled(batch, name) for name in inputs], 1))

    for batch in view.loader(256, steps=steps, seed=0):
        descend(optimiser, loss := (output(batch) - scaled(batch, target)).square().mean())

    def predict(batch: diskreplay.Batch) -> np.ndarray:
        values = output(batch).detach().numpy().reshape(batch[target].shape)
        return values * (figures[target]["std"] + 1e-3) + figures[target]["mean"]

    return predict, loss.item()


def relabel_rewards(buffer: ReplayBuffer, steps: int) -> None:
    """Learn the reward from a fifth of the episodes, as if only those had been annotated."""
    annotated = buffer.split(0.2)[1]
    predict, _ = fit(annotated, ["obs", "action"], "reward", steps)
    for batch in buffer.loader(4096, shuffle=False):
        buffer.write(batch.ids, reward=predict(batch))


def add_returns_to_go(buffer: ReplayBuffer) -> None:
    buffer.add_field("return_to_go", Field("float32"))
    for batch in buffer.episodes(keys="reward").loader(64, shuffle=False):
        rewards = batch["reward"].reshape(batch.mask.shape)  # Zeros past each episode's end.
        buffer.write(batch.row_ids, return_to_go=rewards.flip(1).cumsum(1).flip(1))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Curate an imported dataset, and train on it.")
    parser.add_argument("--dataset", type=Path, help="any file that import_dataset reads")
    parser.add_argument("--steps", type=int, default=2000, help="gradient steps for each model")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        dataset = options.dataset or Path(scratch) / "pendulum.npz"
        if options.dataset is None:
            write_pendulum_file(dataset, 50)
        with diskreplay.import_dataset(dataset, Path(scratch) / "curated.replay") as buffer:
            table = buffer.episode_table()
            buffer.label(table["id"], true_return=table["return"])
            print(f"mean true return of all {len(table['id'])}: {table['return'].mean():.0f}")

            relabel_rewards(buffer, options.steps)
            add_returns_to_go(buffer)
            learnt = buffer.episode_table()["return"]
            buffer.drop_episodes(table["id"][learnt < np.median(learnt)])

            kept = buffer.episode_table()["true_return"]
            print(f"mean true return of the {len(kept)} kept: {kept.mean():.0f}")
            _, error = fit(buffer, ["obs", "return_to_go"], "action", options.steps)
            print(f"error of a return-conditioned policy, over the actions' variance: {error:.2f}")


if __name__ == "__main__":
    main()
