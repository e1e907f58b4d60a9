"""Packed rollouts beside a list in RAM; labels in a batch; a slice of a batch of graphs."""

from pathlib import Path

import numpy as np
import torch

from diskreplay import Field, ReplayBuffer
from tools.bench.graphs import molecule
from tools.bench.measure import race, show, speedup, verdict

BATCH = 256


def rollouts(folder: Path) -> None:
    random = np.random.default_rng(0)
    lengths = random.lognormal(5.5, 1, 20_000).clip(8, 8192).astype(int).tolist()
    tokens = [torch.randint(50_000, (length,), dtype=torch.int32) for length in lengths]
    logprobs = [torch.randn(length) for length in lengths]
    rewards = torch.randn(len(lengths))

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
        view = buffer.packed()
        times = race(
            {
                "packed": lambda: view.sample(BATCH),
                "padded": lambda: buffer.sample(BATCH),
                "a list in RAM": from_list,
            }
        )
    show(f"{BATCH} rollouts of {np.mean(lengths):.0f} tokens on average, and up to 8,192", times)
    speedup(times, "a list in RAM", at_least=1.5)


def labels(folder: Path) -> None:
    rows, length = 200_000, 100
    with ReplayBuffer(folder / "tasks") as buffer:
        obs, action = np.zeros((rows, 32), np.float32), np.zeros((rows, 7), np.float32)
        buffer.extend(obs=obs, action=action, done=np.arange(1, rows + 1) % length == 0)
        tasks = [f"put block {number % 1000} in the bowl" for number in range(rows // length)]
        buffer.label(np.arange(0, rows, length), task=tasks)
        buffer.commit()
        for name, make in {
            "action chunks of 16": lambda keys: buffer.windows({"action": range(16)}, keys=keys),
            "single steps": lambda keys: buffer.steps(keys=keys),
        }.items():
            plain, labelled = make(["obs", "action"]), make(["obs", "action", "task"])
            times = race(
                {
                    "with the task": lambda view=labelled: view.sample(BATCH),  # type: ignore[misc]
                    "without": lambda view=plain: view.sample(BATCH),  # type: ignore[misc]
                }
            )
            show(f"{BATCH} {name}, of 2,000 episodes", times)
            verdict("times a plain sample", times["with the task"] / times["without"], at_most=1.25)


def slices(folder: Path) -> None:
    with ReplayBuffer(folder / "graphs") as buffer:
        buffer.extend(state=[molecule(10 + number % 51) for number in range(2000)])
        buffer.commit()
        batch = buffer.sample(BATCH)
        ids = batch.ids[:16]
        times = race(
            {
                "batch[:16]": lambda: batch[:16],
                "batch[16:32]": lambda: batch[16:32],
                "read(ids)": lambda: buffer.read(ids),
            }
        )
    show(f"16 of a batch of {BATCH} graphs", times)
    verdict("times a read of their ids", times["batch[:16]"] / times["read(ids)"], at_most=2)


def main(folder: Path) -> None:
    rollouts(folder)
    labels(folder)
    slices(folder)
