"""Functions of the episode table: `weighted`, and `where(episodes=function)` on a live store."""

from functools import partial
from pathlib import Path
from time import thread_time

import numpy as np

from diskreplay import ReplayBuffer
from tools.bench.measure import race, show, verdict
from tools.bench.workloads import small_rows

EPISODES, LENGTH, TASKS, BATCH = 200_000, 5, 1000, 256
ROWS = EPISODES * LENGTH
FUNCTIONS = {
    "return above a bar": lambda table: table["return"] > 2.5,
    "return above the median": lambda table: table["return"] > np.median(table["return"]),
    "a label": lambda table: table["task"] == "task 7",
}


def filled(path: Path, capacity: int | None) -> ReplayBuffer:
    buffer = ReplayBuffer(path, capacity, detect_resets=False)
    random, ends = np.random.default_rng(0), np.arange(ROWS) % LENGTH == LENGTH - 1
    buffer.extend(small_rows(ROWS) | {"reward": random.random(ROWS, "f4"), "terminated": ends})
    tasks = random.zipf(1.2, EPISODES) % TASKS
    buffer.label(np.arange(0, ROWS, LENGTH), task=[f"task {task}" for task in tasks])
    return buffer


def balanced(table: dict[str, np.ndarray]) -> np.ndarray:
    _, task = np.unique(table["task"], return_inverse=True)
    return 1 / np.bincount(task, table["length"])[task]


def weighing(buffer: ReplayBuffer) -> None:
    views = {"weighted": buffer.weighted(balanced), "plain": buffer}
    times = race({name: partial(view.sample, BATCH) for name, view in views.items()})
    show("256 rows out of 1M, with 1,000 tasks equally likely", times)
    verdict("over a plain sample", times["weighted"] / times["plain"], at_most=1.5)


def after_a_write(buffer: ReplayBuffer, title: str) -> None:
    row, table = buffer[0], buffer.episode_table()
    for name, function in FUNCTIONS.items():
        view = buffer.where(episodes=function)
        calls = {
            "where(episodes=function)": partial(view.sample, BATCH),
            "the function and a plain sample": lambda f=function: (f(table), buffer.sample(BATCH)),
        }
        spent = {key: [] for key in calls}
        for key, call in 10 * list(calls.items()):
            for step in range(20 * LENGTH):
                buffer.add(row | {"terminated": step % LENGTH == LENGTH - 1})
                started = thread_time()
                call()
                spent[key].append(thread_time() - started)
        # The means of whole episodes, since a row that starts one costs more.
        times = {k: np.median(np.reshape(v, (-1, LENGTH)).mean(axis=1)) for k, v in spent.items()}
        show(f"CPU time after each add, 200,000 episodes, {title}: {name}", times)
        ours, floor = times.values()
        verdict("over the function and a plain sample", ours / floor, at_most=2)


def main(folder: Path) -> None:
    with filled(folder / "growing", None) as buffer:
        weighing(buffer)
        after_a_write(buffer, "growing")
    with filled(folder / "ring", ROWS) as buffer:
        after_a_write(buffer, "full ring")
