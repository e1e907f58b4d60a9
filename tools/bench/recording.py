"""What recording adds to a step of a MuJoCo environment."""

from collections.abc import Callable
from contextlib import chdir
from itertools import cycle
from pathlib import Path

import gymnasium

from diskreplay import ReplayBuffer
from diskreplay.gym import Record, RecordVector
from tools.bench.measure import race, show, verdict

ENVS = ("HalfCheetah-v5", "Hopper-v5", "Ant-v5")
VECTOR = 8


def stepper(env) -> Callable[[], None]:
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = cycle([env.action_space.sample() for _ in range(1000)])
    is_single = isinstance(env, gymnasium.Env)

    def step() -> None:
        _, _, terminated, truncated, _ = env.step(next(actions))
        if is_single and (terminated or truncated):
            env.reset()

    return step


def compare(title: str, make: Callable[[], object], wrapper: type, path: Path) -> None:
    # MuJoCo writes its log to the current folder.
    with chdir(path.parent), ReplayBuffer(path.name, capacity=1_000_000) as buffer:
        contenders = {"bare": stepper(make()), "recorded": stepper(wrapper(make(), buffer))}
        times = race(contenders, seconds=0.05, rounds=61)
    show(title, times)
    verdict("recorded / bare", times["recorded"] / times["bare"], at_most=1.1)


def main(folder: Path) -> None:
    for name in ENVS:
        compare(f"A step of {name}", lambda name=name: gymnasium.make(name), Record, folder / name)
    compare(
        f"A step of {VECTOR} {ENVS[0]}, in one process",
        lambda: gymnasium.make_vec(ENVS[0], VECTOR, "sync"),
        RecordVector,
        folder / "vector",
    )
