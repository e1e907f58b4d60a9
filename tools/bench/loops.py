"""Whole training loops: off-policy with one env and with thousands, PPO's and Dreamer's."""

from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from diskreplay import Field, ReplayBuffer
from tools.bench import peers
from tools.bench.measure import compare, paced, race
from tools.bench.workloads import EPISODE, small_rows, store, vector_steps, warm


def one_env(folder: Path) -> None:
    rows = small_rows(1_000_000)
    plain = peers.PlainTensors(rows)
    steps = [{name: values[t] for name, values in rows.items()} for t in range(EPISODE)]
    ours, theirs = cycle(steps), cycle(steps)
    with store(folder / "one", rows, len(rows["obs"])) as buffer:
        warm(buffer)
        view = buffer.transitions()
        contenders = {
            "diskreplay": lambda: (buffer.add(**next(ours)), view.sample(256)),
            "plain tensors": lambda: (plain.add(**next(theirs)), plain.sample(256)),
        }
        compare("One add to a full ring of 1M, then 256 transitions", race(contenders, seconds=0.3))


def many_envs(folder: Path) -> None:
    envs, length, batch = 4096, 256, 8192
    steps = vector_steps(envs, 32)
    ours, theirs = cycle(steps), cycle(steps)
    plain = peers.PlainTensors({name: rows.repeat(length, 0) for name, rows in steps[0].items()})

    def our_step() -> None:
        buffer.extend(next(ours), stream=range(envs))
        view.sample(batch), view.sample(batch)

    def plain_step() -> None:
        plain.extend(**next(theirs))
        plain.sample(batch), plain.sample(batch)

    contenders = {"diskreplay": our_step, "plain tensors": plain_step}
    title = "4,096 envs step into a full ring of 1M, then two batches of 8,192"
    with ReplayBuffer(folder / "many", envs * length, seed=0) as buffer:
        view = buffer.transitions()
        for _ in range(length):
            our_step()
        compare(f"{title}, every 20 ms: mean", paced(contenders, 0.02, 2 * length), as_fast=1.5)
        compare("The same back to back", race(contenders, seconds=1.0), as_fast=1.5)


def ppo(folder: Path) -> None:
    envs, length, batch = 64, 128, 2048
    steps = vector_steps(envs, length)
    plain = peers.PlainTensors({name: rows.repeat(length, 0) for name, rows in steps[0].items()})

    def our_cycle() -> None:
        for step in steps:
            buffer.extend(step, stream=range(envs))
        for _ in range(4):
            for _ in buffer.loader(batch):
                pass
        buffer.clear()

    def plain_cycle() -> None:
        for step in steps:
            plain.extend(**step)
        for _ in range(4):
            for positions in torch.randperm(envs * length).split(batch):
                plain.read(positions)

    with ReplayBuffer(folder / "ppo", seed=0) as buffer:
        times = race({"diskreplay": our_cycle, "plain tensors": plain_cycle}, seconds=0.5)
    compare("PPO: 128 steps of 64 envs, four epochs of four batches, and clear", times, within=3)


def dreamer(folder: Path) -> None:
    rows, steps, new = small_rows(50_000), torch.arange(65), torch.rand(16, 65, 2048)
    count = len(rows["obs"])
    plain = peers.PlainTensors(rows | {"latent": np.zeros((count, 2048), "f4")})

    def our_step() -> None:
        buffer.write(view.sample(16).row_ids, latent=new)

    def plain_step() -> None:
        positions = (torch.randint(count - 64, (16, 1)) + steps).flatten()
        plain.read(positions)
        plain.tensors["latent"].index_copy_(0, positions, new.flatten(0, 1))

    with store(folder / "dreamer", rows, count) as buffer:
        buffer.add_field("latent", Field("float32", (2048,)))
        view = buffer.sequences(65, cross_episodes=True)
        for _ in range(200):  # Until nearly every row has been written.
            our_step()
        buffer.commit()
        times = paced({"diskreplay": our_step, "plain tensors": plain_step}, 0.05, 300)
    title = "Dreamer: 16 x 65 latents of 2,048 floats read and written back, every 50 ms: mean"
    compare(title, times, within=3)


def main(folder: Path) -> None:
    for loop in (one_env, many_envs, ppo, dreamer):
        loop(folder)
