"""Small rows: uniform, prioritized and sequence sampling, beside the RAM buffers."""

from pathlib import Path

import cpprb
import numpy as np
import torch
from torchrl.data import SliceSampler

from diskreplay import ReplayBuffer
from tools.bench import peers
from tools.bench.measure import race, show, speedup
from tools.bench.workloads import EPISODE, small_rows, store, warm

ROWS, BATCH = 1_000_000, 256


def uniform(buffer: ReplayBuffer, rows: peers.Rows, folder: Path) -> None:
    sb3, cpp, tianshou = peers.sb3(rows), peers.cpprb_buffer(rows), peers.tianshou(rows)
    plain, torchrl = peers.PlainTensors(rows), peers.torchrl(rows, folder / "uniform")
    times = race(
        {
            "diskreplay": lambda: buffer.transitions().sample(BATCH),
            "plain tensors": lambda: plain.sample(BATCH),
            "Stable-Baselines3": lambda: sb3.sample(BATCH),
            "cpprb": lambda: peers.as_tensors(cpp.sample(BATCH)),
            "Tianshou": lambda: tianshou(BATCH),
            "TorchRL LazyMemmapStorage": lambda: torchrl.sample(BATCH),
        }
    )
    show("256 transitions out of 1M, as tensors", times)
    speedup(times, "plain tensors", at_least=2)
    speedup(times, "cpprb", at_least=5)


def prioritized(buffer: ReplayBuffer, rows: peers.Rows) -> None:
    view = buffer.transitions().prioritized()
    cpp = peers.cpprb_buffer(rows, cpprb.PrioritizedReplayBuffer)
    everyone = np.random.default_rng(0).random(ROWS) + 0.01
    view.update(view[:].ids, everyone)
    cpp.update_priorities(np.arange(ROWS), everyone)
    plain = peers.PlainPriorities(peers.PlainTensors(rows), everyone)
    errors = torch.rand(BATCH) + 0.01

    def with_cpprb() -> None:
        batch = peers.as_tensors(cpp.sample(BATCH))
        cpp.update_priorities(batch["indexes"].numpy(), errors.numpy())

    times = race(
        {
            "diskreplay": lambda: view.update(view.sample(BATCH).ids, errors),
            "cpprb": with_cpprb,
            "plain tensors": lambda: plain.update(plain.sample(BATCH)["ids"], errors),
        }
    )
    show("Prioritized sample and update of 256 out of 1M", times)
    speedup(times, "cpprb", at_least=5)
    speedup(times, "plain tensors")


def sequences(buffer: ReplayBuffer, rows: peers.Rows, folder: Path) -> None:
    plain, steps = peers.PlainTensors(rows), torch.arange(64)
    starts = torch.arange(ROWS).view(-1, EPISODE)[:, :-63].flatten()
    sampler = SliceSampler(slice_len=64, traj_key="episode", cache_values=True)
    rows = rows | {"episode": np.arange(ROWS) // EPISODE}
    torchrl = peers.torchrl(rows, folder / "slices", sampler=sampler)

    times = race(
        {
            "diskreplay": lambda: buffer.sequences(64).sample(32),
            "plain tensors": lambda: plain.runs(starts, 32, steps),
            "TorchRL's SliceSampler": lambda: torchrl.sample(32 * 64),
        }
    )
    show("32 sequences of 64 steps out of 1M", times)
    speedup(times, "plain tensors")
    speedup(times, "TorchRL's SliceSampler", at_least=3)


def main(folder: Path) -> None:
    rows = small_rows(ROWS)
    with store(folder / "store", rows, ROWS) as buffer:
        warm(buffer)
        uniform(buffer, rows, folder)
        sequences(buffer, rows, folder)
        prioritized(buffer, rows)
