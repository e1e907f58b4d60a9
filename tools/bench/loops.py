"""Whole training loops, which add and then sample: with one env, and with thousands."""

from itertools import cycle
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer

from diskreplay import ReplayBuffer
from tools.bench import peers
from tools.bench.measure import race, show, speedup
from tools.bench.workloads import EPISODE, small_rows, store, warm


def one_env(folder: Path) -> None:
    rows, batch = small_rows(1_000_000), 256
    plain, sb3, cpp = peers.PlainTensors(rows), peers.sb3(rows), peers.cpprb_buffer(rows)
    steps = [{name: values[t] for name, values in rows.items()} for t in range(EPISODE)]
    ours, by_hand, cpprb_steps = cycle(steps), cycle(steps), cycle(steps)
    names = ("obs", "next_obs", "action", "reward", "terminated")
    sb3_steps = cycle([[*(step[name][None] for name in names), [{}]] for step in steps])
    with store(folder / "one", rows, len(rows["obs"])) as buffer:
        warm(buffer)
        view = buffer.transitions()
        contenders = {
            "diskreplay": lambda: (buffer.add(**next(ours)), view.sample(batch)),
            "plain tensors": lambda: (plain.add(**next(by_hand)), plain.sample(batch)),
            "Stable-Baselines3": lambda: (sb3.add(*next(sb3_steps)), sb3.sample(batch)),
            "cpprb": lambda: (cpp.add(**next(cpprb_steps)), peers.as_tensors(cpp.sample(batch))),
        }
        times = race(contenders, seconds=0.3)
    show("One env steps into a full ring of 1M, then a batch of 256 is drawn", times)
    speedup(times, "plain tensors")


def many_envs(folder: Path) -> None:
    envs, length, batch = 4096, 256, 8192
    random = np.random.default_rng(0)
    obs, ends = random.random((32, envs, 48), "f4"), random.random((32, envs)) < 0.01
    action, reward, infos = random.random((envs, 12), "f4"), np.ones(envs, "f4"), [{}] * envs
    same = {"action": action, "reward": reward, "truncated": np.zeros(envs, bool)}
    steps = [
        {"obs": obs[t - 1], "next_obs": obs[t], "terminated": ends[t]} | same for t in range(32)
    ]
    ours, by_hand, theirs = cycle(steps), cycle(steps), cycle(range(32))
    buffer = ReplayBuffer(folder / "many", envs * length, seed=0)
    view = buffer.transitions()
    plain = peers.PlainTensors({name: rows.repeat(length, 0) for name, rows in steps[0].items()})
    sb3 = SB3Buffer(envs * length, Box(0, 1, (48,)), Box(0, 1, (12,)), "cpu", envs)

    def our_step() -> None:
        buffer.extend(next(ours), stream=range(envs))
        view.sample(batch), view.sample(batch)

    def plain_step() -> None:
        plain.extend(**next(by_hand))
        plain.sample(batch), plain.sample(batch)

    def sb3_step() -> None:
        t = next(theirs)
        sb3.add(obs[t - 1], obs[t], action, reward, ends[t], infos)
        sb3.sample(batch), sb3.sample(batch)

    with buffer:
        for _ in range(length):
            our_step(), sb3_step()
        times = race(
            {"diskreplay": our_step, "plain tensors": plain_step, "Stable-Baselines3": sb3_step},
            seconds=1.0,
        )
    show("4,096 envs step into a full ring of 1M, then two batches of 8,192 are drawn", times)
    speedup(times, "plain tensors")
    speedup(times, "Stable-Baselines3", at_least=2)


def main(folder: Path) -> None:
    one_env(folder)
    many_envs(folder)
