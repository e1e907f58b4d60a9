"""Views that compose: `where`, `split`, `hindsight`, `windows`, mixes and stock loaders."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gymnasium import Env, spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.utils.data import DataLoader, Subset, TensorDataset
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.loader import DataLoader as GraphLoader

from diskreplay import ReplayBuffer, mix
from diskreplay.fields.tree import flatten
from tools.bench import peers
from tools.bench.measure import race, show, speedup, verdict
from tools.bench.peers import PlainPriorities, PlainTensors
from tools.bench.workloads import small_rows, store, warm

ROWS, BATCH = 1_000_000, 256


def narrowed(buffer: ReplayBuffer) -> None:
    whole = buffer.transitions()
    train, validation = whole.split(0.1)
    views = {
        "the whole view": whole,
        "where(episodes=function), half": whole.where(episodes=lambda e: e["id"] % 2000 == 0),
        "where(rows=function), a tenth": whole.where(rows=lambda r: r["action"][:, 0] < 0.1),
        "where(newest=500,000)": whole.where(newest=500_000),
        "split, train": train,
        "split, validation": validation,
        "plain tensors, all rows": PlainTensors(small_rows(ROWS)),
    }
    times = race({name: partial(view.sample, BATCH) for name, view in views.items()})
    show("256 transitions out of 1M", times)
    whole_time, *narrowed_times, by_hand = times.values()
    verdict("the slowest over the whole view", max(narrowed_times) / whole_time, at_most=1.5)
    verdict("the slowest over plain tensors", max(narrowed_times) / by_hand)


def sparse_reward(achieved: np.ndarray, goal: np.ndarray, *info: object) -> np.ndarray:
    return -(np.linalg.norm(achieved - goal, axis=-1) > 0.05).astype(np.float32)


class GoalTask(Env):
    """Has the spaces of Gymnasium's Fetch tasks. It is never stepped."""

    sizes = (("observation", 25), ("achieved_goal", 3), ("desired_goal", 3))
    observation_space = spaces.Dict({name: spaces.Box(0, 1, (size,)) for name, size in sizes})
    action_space = spaces.Box(0, 1, (4,))
    compute_reward = staticmethod(sparse_reward)


def hindsight(folder: Path, length: int) -> None:
    random = np.random.default_rng(0)
    states = {name: random.random((ROWS + 1, size), "f4") for name, size in GoalTask.sizes}
    rows = {
        "obs": {name: values[:-1] for name, values in states.items()},
        "next_obs": {name: values[1:] for name, values in states.items()},
        "action": random.random((ROWS, 4), "f4"),
        "reward": -np.ones(ROWS, "f4"),
        "truncated": np.arange(ROWS) % length == length - 1,
    }
    task = DummyVecEnv([GoalTask])
    sb3 = HerReplayBuffer(ROWS, task.observation_space, task.action_space, task, "cpu")
    for name in states:
        sb3.observations[name][:, 0] = rows["obs"][name]
        sb3.next_observations[name][:, 0] = rows["next_obs"][name]
    sb3.actions[:, 0], sb3.rewards[:, 0] = rows["action"], rows["reward"]
    sb3.dones[:, 0] = sb3.timeouts[:, 0] = rows["truncated"]
    sb3.ep_start[:, 0], sb3.ep_length[:], sb3.full = (
        np.arange(ROWS) // length * length,
        length,
        True,
    )
    with store(folder / f"goals-{length}", rows, ROWS) as buffer:
        warm(buffer)
        whole, plain = buffer.transitions(), PlainTensors(flatten(rows))
        view = whole.hindsight("obs/achieved_goal", "obs/desired_goal", reward=sparse_reward)
        contenders = {
            "hindsight": partial(view.sample, BATCH),
            "transitions alone": partial(whole.sample, BATCH),
            "plain tensors": partial(peers.hindsight, plain, BATCH, length, sparse_reward),
            "SB3's HerReplayBuffer": partial(sb3.sample, BATCH),
        }
        times = race(contenders)
    show(f"256 items out of 1M, episodes of {length:,}", times)
    verdict("over transitions alone", times["hindsight"] / times["transitions alone"], at_most=2.5)
    speedup(times, "plain tensors")
    speedup(times, "SB3's HerReplayBuffer", at_least=5)


def action_chunks(folder: Path, side: int, count: int) -> None:
    random, cameras = np.random.default_rng(0), ("front", "wrist")
    obs = {name: random.integers(0, 256, (200, side, side, 3), np.uint8) for name in cameras}
    rows = {"obs": obs, "action": random.random((200, 14), "f4"), "done": np.arange(200) == 199}
    with store(folder / f"cameras-{side}", rows, count) as buffer:
        for start in range(0, count, 500):
            buffer[start : start + 500]
        size = 32 * (4 * side * side * 3 + 16 * 14 * 4)
        pieces = np.ones((2 * count * side * side * 3 // size, size), np.uint8)
        sources, target = itertools.cycle(pieces), pieces[0].copy()
        view = buffer.windows({"obs": [-1, 0], "action": range(16)})
        times = race(
            {
                "windows": partial(view.sample, 32),
                "memcpy from RAM": lambda: np.copyto(target, next(sources)),
                "sequences(16, burn_in=1)": partial(buffer.sequences(16, 1, True).sample, 32),
            }
        )
    show(f"32 items of two frames of two {side} x {side} cameras, and 16 actions", times)
    verdict("over a memcpy", times["windows"] / times["memcpy from RAM"], at_most=1.25)


def prioritized_mix(folder: Path, buffer: ReplayBuffer) -> None:
    rows, errors = small_rows(ROWS // 64), torch.rand(BATCH) + 0.01
    for index in range(64):
        store(folder / f"actor-{index}", rows, ROWS // 64).close()
    readers = [ReplayBuffer(folder / f"actor-{index}", mode="r") for index in range(64)]
    for reader in readers:
        warm(reader)
    views = {
        "one store": ReplayBuffer(buffer.path, mode="r").transitions().prioritized(),
        "64 stores": mix(reader.transitions() for reader in readers).prioritized(),
    }
    everyone = np.random.default_rng(0).random(ROWS) + 0.01
    for view in views.values():
        view.update(view[:].ids, everyone)
    plain = PlainPriorities(PlainTensors(small_rows(ROWS)), everyone)
    for title, work, by_hand in (
        ("sample", lambda view: view.sample(BATCH), partial(plain.sample, BATCH)),
        (
            "sample and update",
            lambda view: view.update(view.sample(BATCH).ids, errors),
            lambda: plain.update(plain.sample(BATCH)["ids"], errors),
        ),
    ):
        ours = {name: partial(work, view) for name, view in views.items()}
        times = race(ours | {"plain tensors": by_hand})
        show(f"Prioritized {title} of 256 out of 1M", times)
        verdict("over one store", times["64 stores"] / times["one store"], at_most=3)


def _batches(loader: DataLoader) -> partial:
    return partial(next, itertools.chain.from_iterable(itertools.repeat(loader)))


def stock_loaders(folder: Path, buffer: ReplayBuffer) -> None:
    random, count = np.random.default_rng(0), 100_000
    rows = buffer[:count]
    sampler = random.integers(0, count, (400, BATCH)).tolist()
    datasets = {
        "a view": buffer,
        "a list of dicts in RAM": [{n: v[i] for n, v in rows.items()} for i in range(count)],
        "a TensorDataset": TensorDataset(*rows.values()),
    }
    loaders = {name: DataLoader(data, batch_sampler=sampler) for name, data in datasets.items()}
    plain = PlainTensors({name: values.numpy() for name, values in rows.items()})
    loaders["plain tensors"] = DataLoader(
        sampler, None, collate_fn=lambda positions: plain.read(torch.tensor(positions))
    )
    times = race({name: _batches(loader) for name, loader in loaders.items()})
    show("torch's DataLoader with a batch_sampler, 256 rows", times)
    speedup(times, "plain tensors")
    ours, *stock, _ = times.values()
    verdict("over the quicker stock dataset", ours / min(stock), at_most=1)

    graphs = [
        Data(x=torch.rand(n, 16), edge_index=torch.randint(n, (2, 3 * n)), y=torch.rand(1))
        for n in random.integers(10, 60, 4096).tolist()
    ]
    in_memory = InMemoryDataset()
    in_memory.data, in_memory.slices = InMemoryDataset.collate(graphs)
    with ReplayBuffer(folder / "graphs") as stored:
        stored.extend(graph=graphs)
        datasets = {"a view": stored, "an InMemoryDataset": in_memory, "a list in RAM": graphs}
        subset = range(0, len(graphs), 2)
        loaders = {n: GraphLoader(Subset(d, subset), 128, True) for n, d in datasets.items()}
        times = race({name: _batches(loader) for name, loader in loaders.items()}, seconds=0.3)
    show("PyG's DataLoader on a Subset, 128 graphs", times)
    verdict("over an InMemoryDataset", times["a view"] / times["an InMemoryDataset"], at_most=1)
    verdict("over a list", times["a view"] / times["a list in RAM"], at_most=1)


def main(folder: Path) -> None:
    with store(folder / "store", small_rows(ROWS), ROWS) as buffer:
        warm(buffer)
        narrowed(buffer)
        prioritized_mix(folder, buffer)
        stock_loaders(folder, buffer)
    for length in (50, 1000):
        hindsight(folder, length)
    action_chunks(folder, 96, 40_000)
    action_chunks(folder, 224, 8_000)
