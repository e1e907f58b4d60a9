"""Small rows: uniform, prioritized and sequence sampling, and `add`, beside the RAM buffers."""

from pathlib import Path

import cpprb
import numpy as np
import torch
from torchrl.data import SliceSampler

from diskreplay import ReplayBuffer
from tools.bench import peers
from tools.bench.measure import race, show, verdict
from tools.bench.workloads import EPISODE, small_rows, store, warm

ROWS, BATCH = 1_000_000, 256


def uniform(buffer: ReplayBuffer, rows: peers.Rows, folder: Path) -> None:
    sb3, cpp, tianshou = peers.sb3(rows), peers.cpprb_buffer(rows), peers.tianshou(rows)
    torchrl = peers.torchrl(rows, folder / "uniform")
    times = race(
        {
            "diskreplay": lambda: buffer.transitions().sample(BATCH),
            "Stable-Baselines3": lambda: sb3.sample(BATCH),
            "cpprb": lambda: peers.as_tensors(cpp.sample(BATCH)),
            "Tianshou": lambda: tianshou(BATCH),
            "TorchRL LazyMemmapStorage": lambda: torchrl.sample(BATCH),
        }
    )
    show("256 transitions out of 1M, as tensors", times)
    ours = times.pop("diskreplay")
    verdict("times the fastest peer's speed", min(times.values()) / ours, at_least=3)


def prioritized(buffer: ReplayBuffer, rows: peers.Rows) -> None:
    view = buffer.transitions().prioritized()
    cpp = peers.cpprb_buffer(rows, cpprb.PrioritizedReplayBuffer)
    everyone = np.random.default_rng(0).random(ROWS) + 0.01
    view.update(view[:].ids, everyone)
    cpp.update_priorities(np.arange(ROWS), everyone)
    errors = torch.rand(BATCH) + 0.01

    def theirs() -> None:
        batch = peers.as_tensors(cpp.sample(BATCH))
        cpp.update_priorities(batch["indexes"].numpy(), errors.numpy())

    times = race(
        {"diskreplay": lambda: view.update(view.sample(BATCH).ids, errors), "cpprb": theirs}
    )
    show("Prioritized sample and update of 256 out of 1M", times)
    verdict("times cpprb's speed", times["cpprb"] / times["diskreplay"], at_least=3)


def sequences(buffer: ReplayBuffer, rows: peers.Rows, folder: Path) -> None:
    sampler = SliceSampler(slice_len=64, traj_key="episode", cache_values=True)
    rows = rows | {"episode": np.arange(ROWS) // EPISODE}
    torchrl = peers.torchrl(rows, folder / "slices", sampler=sampler)
    times = race(
        {
            "diskreplay": lambda: buffer.sequences(64).sample(32),
            "TorchRL SliceSampler, cached": lambda: torchrl.sample(32 * 64),
        }
    )
    show("32 sequences of 64 steps out of 1M", times)
    ours, theirs = times.values()
    verdict("times TorchRL's speed", theirs / ours, at_least=3)


def adding(buffer: ReplayBuffer, rows: peers.Rows) -> None:
    sb3, cpp = peers.sb3(rows), peers.cpprb_buffer(rows)
    obs, action = list(rows["obs"][: EPISODE + 1]), rows["action"][0]
    batched, actions = [one[None] for one in obs], action[None]
    reward, done, infos = np.ones(1), np.zeros(1, bool), [{}]

    def episode(add):
        for step in range(EPISODE):
            add(
                obs=obs[step],
                action=action,
                reward=1.0,
                next_obs=obs[step + 1],
                terminated=step == EPISODE - 1,
                truncated=False,
            )

    def sb3_episode() -> None:
        for step in range(EPISODE):
            sb3.add(batched[step], batched[step + 1], actions, reward, done, infos)

    contenders = {
        "diskreplay": lambda: episode(buffer.add),
        "Stable-Baselines3": sb3_episode,
        "cpprb": lambda: episode(cpp.add),
    }
    times = {name: time / EPISODE for name, time in race(contenders, seconds=0.5).items()}
    show("One add to a full ring of 1M", times)
    verdict("times SB3's time", times["diskreplay"] / times["Stable-Baselines3"], at_most=1)


def main(folder: Path) -> None:
    rows = small_rows(ROWS)
    with store(folder / "store", rows, ROWS) as buffer:
        warm(buffer)
        uniform(buffer, rows, folder)
        sequences(buffer, rows, folder)
        adding(buffer, rows)
        prioritized(buffer, rows)
