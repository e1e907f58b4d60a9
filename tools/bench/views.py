"""Whole episodes, packed rollouts, labels, weights, filters, and a mix of unlike stores."""

from functools import partial
from pathlib import Path
from time import thread_time

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils.data import ConcatDataset, DataLoader, WeightedRandomSampler

from diskreplay import Batch, Field, ReplayBuffer, View, mix
from tools.bench import footage
from tools.bench.measure import compare, race
from tools.bench.peers import PlainTensors
from tools.bench.workloads import EPISODE, small_rows, store, warm

ROWS, BATCH = 1_000_000, 256
LENGTH, TASKS = 5, 1000
FUNCTIONS = {
    "a label": lambda table: table["task"] == "task 7",
    "the median return": lambda table: table["return"] > np.median(table["return"]),
    "a fixed return": lambda table: table["return"] > 2.5,
}


def sampled(views: dict[str, View]) -> dict[str, float]:
    return race({name: partial(view.sample, BATCH) for name, view in views.items()})


def long_episodes(folder: Path) -> None:
    with store(folder / "long", rows := small_rows(ROWS), ROWS) as buffer:
        warm(buffer)
        starts, steps = torch.arange(0, ROWS, EPISODE), torch.arange(EPISODE)
        calls = {
            "episodes": partial(buffer.episodes().sample, 8),
            "plain tensors": partial(PlainTensors(rows).runs, starts, 8, steps),
        }
        compare("8 episodes of 1,000 steps", race(calls))
        views = {"where": buffer.where(rows=lambda r: r["action"][:, 0] < 0.1), "all rows": buffer}
        compare("Through a `where` that keeps a tenth", sampled(views), within=1.5)


def rollouts(folder: Path) -> None:
    random = np.random.default_rng(0)
    lengths = random.lognormal(5.5, 1, 20_000).clip(8, 8192).astype(int).tolist()
    tokens = [torch.randint(50_000, (length,), dtype=torch.int32) for length in lengths]
    logprobs, rewards = [torch.randn(length) for length in lengths], torch.randn(len(lengths))

    def from_list() -> object:
        positions = random.integers(len(lengths), size=BATCH)
        chosen = positions.tolist()
        offsets = torch.tensor([0, *(lengths[at] for at in chosen)]).cumsum(0)
        joined = [torch.cat([field[at] for at in chosen]) for field in (tokens, logprobs)]
        return joined, offsets, rewards[positions]

    fields = {"tokens": Field("int32", (None,)), "logprobs": Field("float32", (None,))}
    with ReplayBuffer(folder / "rollouts", fields=fields) as buffer:
        buffer.extend(tokens=tokens, logprobs=logprobs, reward=rewards)
        buffer.commit()
        times = race({"packed": partial(buffer.packed().sample, BATCH), "a list": from_list})
    compare(f"Packed rollouts, of {np.mean(lengths):.0f} tokens on average", times, as_fast=1.5)


def labels(folder: Path) -> None:
    rows, length, keys = 200_000, 100, ["obs", "action"]
    with ReplayBuffer(folder / "tasks") as buffer:
        obs, action = np.zeros((rows, 32), np.float32), np.zeros((rows, 7), np.float32)
        buffer.extend(obs=obs, action=action, done=np.arange(1, rows + 1) % length == 0)
        tasks = [f"put block {number % TASKS} in the bowl" for number in range(rows // length)]
        buffer.label(np.arange(0, rows, length), task=tasks)
        buffer.commit()
        chunks = partial(buffer.windows, {"action": range(16)})
        for name, make in {"action chunks": chunks, "small steps": buffer.steps}.items():
            views = {"with the task": make(keys=[*keys, "task"]), "none": make(keys=keys)}
            compare(f"A label in a batch of {name}", sampled(views), within=1.25)


def balanced(table: dict[str, np.ndarray]) -> np.ndarray:
    _, task = np.unique(table["task"], return_inverse=True)
    return 1 / np.bincount(task, table["length"])[task]


def short_episodes(folder: Path) -> None:
    with ReplayBuffer(folder / "short", ROWS, detect_resets=False) as buffer:
        random, ends = np.random.default_rng(0), np.arange(ROWS) % LENGTH == LENGTH - 1
        buffer.extend(small_rows(ROWS) | {"reward": random.random(ROWS, "f4"), "terminated": ends})
        tasks = random.zipf(1.2, ROWS // LENGTH) % TASKS
        buffer.label(np.arange(0, ROWS, LENGTH), task=[f"task {task}" for task in tasks])
        views = {"weighted": buffer.weighted(balanced), "a plain sample": buffer}
        compare("`weighted`, over 1,000 tasks", sampled(views), within=1.5)
        row, table = buffer[0], buffer.episode_table()
        for name, function in FUNCTIONS.items():
            calls = {
                "where": partial(buffer.where(episodes=function).sample, BATCH),
                "the function and a sample": lambda f=function: (f(table), buffer.sample(BATCH)),
            }
            spent = {key: [] for key in calls}
            for key, call in 10 * list(calls.items()):
                for step in range(20 * LENGTH):
                    buffer.add(row | {"terminated": step % LENGTH == LENGTH - 1})
                    started = thread_time()
                    call()
                    spent[key].append(thread_time() - started)
            # The means of whole episodes, since a row that starts one costs more.
            times = {k: np.median(np.reshape(v, (-1, LENGTH)).mean(1)) for k, v in spent.items()}
            compare(f"CPU for `where(episodes=function)` after an add: {name}", times, within=2)


def robot(path: Path, number: int, compress: bool | str) -> View:
    """Each has its own camera's name, size of frame, number of joints and offsets."""
    camera, scale = f"camera{number}", 1 + number % 2

    def made_alike(batch: Batch) -> dict:
        image, action = batch[camera][:, ::scale, ::scale], batch["action"]
        action = pad(action, (0, 32 - action.shape[-1]))
        return {"image": image, "action": action, "task": batch["task"]}

    frames = footage.load(100, scale * 64, scale * 64)
    buffer = ReplayBuffer(path, fields={camera: Field(compress=compress)})
    for episode in range(10):
        action = np.random.default_rng(episode).random((100, 6 + number), np.float32)
        ids = buffer.extend({camera: frames, "action": action, "done": np.arange(100) == 99})
        buffer.label(ids[0], task=f"task {episode}")
    offsets = {"action": range(0, 16 * scale, scale)}
    return buffer.windows(offsets, keys=[camera, "action", "task"]).map(made_alike)


def robots(folder: Path) -> None:
    weights = np.arange(1.0, 9)
    for name, compress in (("raw", False), ("JPEG", "jpeg")):
        views = [robot(folder / f"{name}{n}", n, compress) for n in range(8)]
        sampler = WeightedRandomSampler(torch.tensor(weights).repeat_interleave(1000), 8 * 64)
        loaders = {
            "mix": mix(views, weights).loader(64, steps=8),
            "ConcatDataset": DataLoader(ConcatDataset(views), 64, sampler=sampler),
        }
        passes = race({key: partial(list, own) for key, own in loaders.items()})
        times = {key: seconds / 8 for key, seconds in passes.items()}
        compare(f"64 items from 8 unlike stores of {name} frames", times, as_fast=1)


def main(folder: Path) -> None:
    for part in (long_episodes, rollouts, labels, short_episodes, robots):
        part(folder)
