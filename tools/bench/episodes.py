"""Many streams: sampling at any interleaving, and the episode index."""

import statistics
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from diskreplay import ReplayBuffer
from tools.bench.measure import race, show, speedup, timed, verdict
from tools.bench.peers import PlainTensors
from tools.bench.workloads import small_rows, warm

STREAMS, EPISODE = 16_384, 100
ORDERS = ("lockstep", "masked", "any order")


def _steps(order: str, streams: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The streams of each vector step, and which of their episodes end."""
    random, ended = np.random.default_rng(0), np.zeros(streams, bool)
    while True:
        # Under Gymnasium's autoreset, the step after an end is left out.
        stepped = np.flatnonzero(~ended) if order == "masked" else np.arange(streams)
        if order == "any order":
            stepped = random.permutation(stepped)
        ended = np.zeros(streams, bool)
        ended[stepped] = random.random(len(stepped)) < 1 / EPISODE
        yield stepped, ended[stepped]


def interleaved(path: Path, order: str, count: int) -> ReplayBuffer:
    buffer, rows = ReplayBuffer(path, count, seed=0), small_rows(STREAMS)
    obs = rows["obs"]
    for streams, ended in _steps(order, STREAMS):
        step = {name: values[: len(streams)] for name, values in rows.items()}
        step |= {"obs": obs[streams], "next_obs": obs[streams] + 1, "terminated": ended}
        buffer.extend(step, stream=streams)
        obs = obs.copy()
        obs[streams] += 1
        if len(buffer) == count:
            break
    buffer.commit()
    warm(buffer)
    return buffer


def many_streams(buffers: dict[str, ReplayBuffer]) -> None:
    """Plain tensors can hold only the lockstep rows, where a stream's are a fixed stride apart."""
    plain = PlainTensors({name: rows.numpy() for name, rows in buffers["lockstep"][:].items()})
    tensors, steps, powers = plain.tensors, STREAMS * torch.arange(16), 0.99 ** torch.arange(4)
    starts = buffers["lockstep"].sequences(16, keys=["reward"])[:].ids
    starts -= buffers["lockstep"][:1].ids

    def transitions() -> dict[str, torch.Tensor]:
        own = torch.randint(plain.capacity - 2 * STREAMS, (256,))
        rows = own[:, None] + steps[:3]
        ends = tensors["terminated"].take(rows) | tensors["truncated"].take(rows)
        used = ends.cumsum(1) == ends
        counts = used.sum(1)
        batch = {name: tensors[name].index_select(0, own) for name in ("obs", "action")}
        last = own + STREAMS * (counts - 1)
        for name in ("next_obs", "terminated", "truncated"):
            batch[name] = tensors[name].index_select(0, last)
        batch["reward"] = (tensors["reward"].take(rows) * used) @ powers[:3]
        return batch | {"discount": powers.take(counts) * ~batch["terminated"]}

    sequences = partial(plain.runs, starts, 256, steps)
    for title, make, by_hand in (
        ("256 3-step transitions", lambda buffer: buffer.transitions(3), transitions),
        ("256 sequences of 16", lambda buffer: buffer.sequences(16), sequences),
    ):
        ours = {order: partial(make(buffer).sample, 256) for order, buffer in buffers.items()}
        times = race(ours | {"plain tensors, lockstep": by_hand})
        show(f"{title} out of 2M rows in {STREAMS:,} streams", times)
        speedup(times, "plain tensors, lockstep")
        for order in ORDERS[1:]:
            verdict(f"{order} over lockstep", times[order] / times["lockstep"], at_most=1.5)


def after_a_pause(folder: Path) -> None:
    rows, views = small_rows(100_000), {}
    one = {name: values[:1] for name, values in rows.items()}
    for name, capacity in {"no pause": None, "a pause": None, "an evicted pause": 10**6}.items():
        buffer = ReplayBuffer(folder / name, capacity, detect_resets=False, seed=0)
        for _ in range(1 + bool(capacity)):
            for piece in range(10):
                buffer.extend(rows)
                if name != "no pause" and piece in (0, 9) and len(buffer) != capacity:
                    buffer.extend(one, stream=1)
        buffer.commit()
        warm(buffer)
        views[name] = buffer.episodes()
    plain, starts = PlainTensors(small_rows(10**6)), torch.arange(0, 10**6, 1000)
    ours = {name: partial(view.sample, 8) for name, view in views.items()}
    times = race(ours | {"plain tensors": partial(plain.runs, starts, 8, torch.arange(1000))})
    show("8 episodes of 1,000 out of 1M rows, where a second stream paused for 900,000", times)
    speedup(times, "plain tensors")
    for name in list(views)[1:]:
        verdict(f"{name} over none", times[name] / times["no pause"], at_most=1.5)


def building(name: str, buffer: ReplayBuffer, bytes_a_row: float) -> None:
    """On a reader whose pages are mapped already, as they are once it has sampled for a while."""
    with ReplayBuffer(buffer.path, mode="r") as reader:
        tracemalloc.start()
        first = timed(partial(reader.shift, 0, 0))
        memory = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        again = statistics.median(
            timed(lambda: (reader.store.index.forget(), reader.shift(0, 0))) for _ in range(5)
        )
        rows, episodes = len(reader), len(reader.episodes())
    print(f"\nThe index of {rows:,} rows in {episodes:,} episodes, {name}")
    print(f"  in a new handle: {rows / first / 1e6:.0f}M rows a second")
    verdict("millions of rows a second, warm", rows / again / 1e6, at_least=20)
    print(f"  memory: {memory / 1e6:.1f} MB; {memory / rows:.2f} bytes a row", end="")
    print(f", or {memory / episodes:.0f} bytes an episode")
    if bytes_a_row:
        verdict("bytes a row, episodes included", memory / rows, at_most=bytes_a_row)


def main(folder: Path) -> None:
    buffers = {order: interleaved(folder / order, order, 2_000_000) for order in ORDERS}
    many_streams(buffers)
    after_a_pause(folder)
    for count in (10**6, 10**7):
        with ReplayBuffer(folder / f"one-{count}") as buffer:
            rows = small_rows(100_000)
            while len(buffer) < count:
                buffer.extend(rows)
            building("one stream", buffer, 0)
        for order in ORDERS:
            with interleaved(folder / f"{order}-{count}", order, count) as buffer:
                building(f"{STREAMS:,} streams, {order}", buffer, 12 * (order != "lockstep"))
