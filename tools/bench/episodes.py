"""Many streams: sampling at any interleaving, and the episode index."""

import statistics
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from diskreplay import ReplayBuffer
from tools.bench.measure import race, show, timed, verdict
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
    for title, make in {
        "256 3-step transitions": lambda buffer: buffer.transitions(3),
        "256 sequences of 16": lambda buffer: buffer.sequences(16),
    }.items():
        times = race({order: partial(make(b).sample, 256) for order, b in buffers.items()})
        show(f"{title} out of 2M rows in {STREAMS:,} streams", times)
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
    times = race({name: partial(view.sample, 8) for name, view in views.items()})
    show("8 episodes of 1,000 out of 1M rows, where a second stream paused for 900,000", times)
    for name in list(times)[1:]:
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
