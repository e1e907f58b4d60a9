"""Writing small rows: one `add`, and one step of a large vector env, beside the RAM buffers."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer

from diskreplay import ReplayBuffer
from tools.bench import peers
from tools.bench.measure import compare, paced, race
from tools.bench.workloads import EPISODE, small_rows, store, vector_steps

ROWS, ENVS = 1_000_000, 4096
STEPS = 256
"""A ring holds this many steps of the vector env."""
STEP_SECONDS = 0.02
"""The vector env's pace: 205,000 rows, or 97 MB, a second."""


def adding(folder: Path) -> None:
    rows = small_rows(ROWS)
    sb3, cpp, plain = peers.sb3(rows), peers.cpprb_buffer(rows), peers.PlainTensors(rows)
    obs, action = list(rows["obs"][: EPISODE + 1]), rows["action"][0]
    batched, actions = [one[None] for one in obs], action[None]
    reward, done, infos = np.ones(1), np.zeros(1, bool), [{}]

    def episode(add: Callable[..., object]) -> None:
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

    with store(folder / "add", rows, ROWS) as buffer:
        contenders = {
            "diskreplay": partial(episode, buffer.add),
            "Stable-Baselines3": sb3_episode,
            "plain tensors": partial(episode, plain.add),
            "cpprb": partial(episode, cpp.add),
        }
        times = {name: spent / EPISODE for name, spent in race(contenders, seconds=0.5).items()}
    compare("One add to a full ring of 1M", times, as_fast=2)


def extending(folder: Path) -> None:
    steps = vector_steps(ENVS, 32)
    full = {name: np.tile(v, (STEPS, 1)[: v.ndim]) for name, v in steps[0].items()}
    plain, cpp = peers.PlainTensors(full), peers.cpprb_buffer(full)
    sb3 = SB3Buffer(STEPS * ENVS, Box(-1, 1, (48,)), Box(0, 1, (12,)), "cpu", ENVS)
    infos = [{}] * ENVS

    def sb3_add(obs, action, reward, next_obs, terminated, truncated) -> None:
        sb3.add(obs, next_obs, action, reward, terminated, infos)

    def stepping(extend: Callable[..., object]) -> Callable[[], object]:
        own = cycle(steps)
        return lambda: extend(**next(own))

    with ReplayBuffer(folder / "extend", STEPS * ENVS) as buffer:
        calls = {
            "diskreplay": stepping(partial(buffer.extend, stream=range(ENVS))),
            "plain tensors": stepping(plain.extend),
            "Stable-Baselines3": stepping(sb3_add),
            "cpprb": stepping(cpp.add),
        }
        for _ in range(STEPS):
            for call in calls.values():
                call()
        buffer.commit()
        title = f"One step of 4,096 envs into a full ring of 1M, every {STEP_SECONDS} s: mean"
        compare(title, paced(calls, STEP_SECONDS, 2 * STEPS), within=2)


def main(folder: Path) -> None:
    adding(folder)
    extending(folder)
