"""One policy for three robots: from a frame, a state and a task's text, predict 8 actions.

    python -m tools.examples.mixture pusht.zarr.zip bridge_dataset/1.0.0 robot_sim.PickNPlace

The datasets are PushT as Diffusion Policy publishes it (Chi et al., 2023; a task of Florence et
al., 2021), BridgeData V2 in RLDS (Walke et al., 2023), and NVIDIA's GR00T demonstration set in
LeRobot's layout. They differ in their cameras, their rates and their numbers of joints.
"""

import argparse
import tempfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d, pad

from diskreplay import Batch, ReplayBuffer, View, import_dataset, mix

CHUNK, JOINTS, SIDE, WORDS, WIDTH, BATCH = 8, 44, 32, 512, 256, 64


class Robot(NamedTuple):
    camera: str
    stride: int
    """The steps between the actions of a chunk, which evens out the rates."""
    weight: float


ROBOTS = {
    "PushT": Robot("obs/img", 2, 0.5),
    "Bridge": Robot("obs/image_0", 1, 0.25),
    "GR00T": Robot("obs/images/ego_view", 4, 0.25),
}


def not_held_out(table: dict) -> np.ndarray:
    """Leaves out a set's own validation split, which in Octo's Bridge sample repeats the rest."""
    return table.get("split", np.full(len(table["id"]), "")) != "val"


def common_views(store: ReplayBuffer, robot: Robot, seed: int) -> list[View]:
    """The store's training and validation windows, in the form that all the robots share."""
    offsets = {"action": range(0, CHUNK * robot.stride, robot.stride)}
    windows = store.windows(offsets, keys=[robot.camera, "obs/state", "action", "task"])
    sides = windows.where(episodes=not_held_out).split(0.2, seed=seed)
    stats = {key: sides[0].stats(key) for key in ("obs/state", "action")}

    def joints(batch: Batch, key: str) -> torch.Tensor:
        mean, std = (torch.as_tensor(stats[key][name]) for name in ("mean", "std"))
        values = ((batch[key] - mean) / (std + 1e-2)).float()
        return pad(values, (0, JOINTS - values.shape[-1]))

    def common(batch: Batch) -> dict:
        is_joint = torch.arange(JOINTS) < batch["action"].shape[-1]
        return {
            "image": adaptive_avg_pool2d(batch[robot.camera].movedim(3, 1) / 255, SIDE),
            "state": joints(batch, "obs/state"),
            "action": joints(batch, "action"),
            "real": batch.masks["action"][..., None] & is_joint,
            "task": batch["task"],
        }

    return [side.map(common) for side in sides]


def augment(batch: Batch) -> Batch:
    return batch | {"image": batch["image"] * (0.8 + 0.4 * torch.rand(len(batch.ids), 1, 1, 1))}


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(SIDE**2, WIDTH)
        )
        self.state, self.words = nn.Linear(JOINTS, WIDTH), nn.EmbeddingBag(WORDS, WIDTH)
        self.head = nn.Sequential(
            nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CHUNK * JOINTS)
        )

    def forward(self, batch: Batch) -> torch.Tensor:
        tasks = [[zlib.crc32(w.encode()) % WORDS for w in task.split()] for task in batch["task"]]
        words = torch.tensor([word for task in tasks for word in task], dtype=torch.int64)
        text = self.words(words, torch.tensor([0, *map(len, tasks[:-1])]).cumsum(0))
        hidden = self.image(batch["image"]) + self.state(batch["state"]) + text
        return self.head(hidden).unflatten(1, (CHUNK, JOINTS))


def errors(policy: Policy, batch: Batch) -> torch.Tensor:
    """Each item's mean squared error, over the steps and the joints that it really has."""
    squares = (policy(batch) - batch["action"]).square() * batch["real"]
    return squares.sum((1, 2)) / batch["real"].sum((1, 2))


def train(stores: list[ReplayBuffer], steps: int, workers: int, seed: int) -> None:
    torch.manual_seed(seed)
    robots = list(ROBOTS.values())
    pairs = zip(stores, robots, strict=True)
    training, validation = zip(*(common_views(*pair, seed) for pair in pairs), strict=True)
    mixture = mix(training, [robot.weight for robot in robots]).map(augment, workers=True)
    [held_out] = mix(validation, [1] * len(robots)).loader(6 * BATCH, steps=1, seed=seed)
    policy = Policy()
    optimiser = torch.optim.Adam(policy.parameters(), 1e-3)

    def report(step: int) -> None:
        own = errors(policy, held_out).detach()
        losses = (f"{name} {own[held_out.source == n].mean():.3f}" for n, name in enumerate(ROBOTS))
        print(f"step {step}: validation loss {', '.join(losses)}")

    report(0)
    loader = mixture.loader(BATCH, steps=steps, num_workers=workers, seed=seed)
    for step, batch in enumerate(loader, 1):
        optimiser.zero_grad()
        errors(policy, batch).mean().backward()
        optimiser.step()
        if step % 50 == 0 or step == steps:
            report(step)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ROBOTS:
        parser.add_argument(name, type=Path, help="the dataset's folder or file")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        stores = [
            stack.enter_context(import_dataset(getattr(options, name), Path(scratch, name)))
            for name in ROBOTS
        ]
        # PushT has one task, and does not name it.
        stores[0].label(stores[0].episode_table()["id"], task="push the T onto its outline")
        train(stores, options.steps, options.workers, options.seed)


if __name__ == "__main__":
    main()
