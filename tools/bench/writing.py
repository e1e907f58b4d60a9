"""Writing small rows: one `add`, and one step of a large vector env, beside the RAM buffers."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer

from diskreplay import ReplayBuffer
from tools.bench import peers
from tools.bench.measure import race, show, timed, verdict
from tools.bench.workloads import EPISODE, small_rows, store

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
    show("One add to a full ring of 1M", times)
    verdict("times SB3's speed", times["Stable-Baselines3"] / times["diskreplay"], at_least=1.5)


def _vector_steps(count: int = 32) -> list[peers.Rows]:
    """Steps that follow one another in a cycle. An env whose episode ends is reset at once."""
    random = np.random.default_rng(0)
    obs, ends = random.random((count, ENVS, 48), "f4"), random.random((count, ENVS)) < 0.01
    return [
        {
            "obs": np.where(ends[t - 1, :, None], -obs[t - 1], obs[t - 1]),
            "action": random.random((ENVS, 12), "f4"),
            "reward": random.random(ENVS, "f4"),
            "next_obs": obs[t],
            "terminated": ends[t],
            "truncated": np.zeros(ENVS, bool),
        }
        for t in range(count)
    ]


def extending(folder: Path) -> None:
    steps = _vector_steps()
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
        spent: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(2 * STEPS):
            due = time.perf_counter() + STEP_SECONDS
            for name, call in calls.items():
                spent[name].append(timed(call))
            while time.perf_counter() < due:
                time.sleep(0)
        times = {name: statistics.mean(taken) for name, taken in spent.items()}
        show(f"One step of 4,096 envs into a full ring of 1M, every {STEP_SECONDS} s: mean", times)
        verdict("times plain tensors", times["diskreplay"] / times["plain tensors"], at_most=3)
        times = race(dict(list(calls.items())[:2]), seconds=1, rounds=5)
        show("The same back to back, which goes at the disk's speed", times)
        verdict("times plain tensors", times["diskreplay"] / times["plain tensors"], at_most=3)


def main(folder: Path) -> None:
    adding(folder)
    extending(folder)
