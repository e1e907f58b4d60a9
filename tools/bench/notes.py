"""What `end_episode` and `attrs` cost a writer and its live reader, by the open episodes."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from diskreplay import ReplayBuffer
from tools.bench.measure import duration, timed, verdict

FEW, MANY = 16, 16_384
TURNS, CALLS = 10, 30
STEP = "a vector step"
AFTER_STEP = "end_episode after a vector step"


def _round(writer: ReplayBuffer, reader: ReplayBuffer, streams: int, turn: int) -> dict[str, float]:
    """Time each call once. As many episodes are open at the end as at the start."""
    stream, times = turn * 7919 % streams, {}
    row = {"obs": np.zeros(17, np.float32), "action": 0, "reward": 0.0}
    add, end = partial(writer.add, row, stream=stream), partial(writer.end_episode, stream)
    note = partial(writer.attrs.update, turn=turn)
    count, sample = partial(len, reader), partial(reader.sample, 32)

    def measure(name: str, call: Callable[[], object], *before: Callable[[], object]) -> None:
        for earlier in before:
            earlier()
        times[name] = timed(call)

    measure("end_episode after an add", end, add)
    measure("attrs after an add", note, add)
    measure("attrs again", note)
    measure("reader's len after two notes", count, count, end, add, note)
    measure("reader's len after end_episode", count, end)
    measure("reader's sample after attrs", sample, add, sample, note)
    measure("commit", writer.commit, add)
    measure("reader's len after a commit", count)
    return times


def _step(writer: ReplayBuffer, streams: int) -> dict[str, float]:
    rows = {
        "obs": np.zeros((streams, 17), np.float32),
        "action": np.zeros(streams, np.int64),
        "reward": np.zeros(streams),
    }
    step = timed(partial(writer.extend, rows, stream=np.arange(streams)))
    return {STEP: step, AFTER_STEP: timed(partial(writer.end_episode, 0))}


def main(folder: Path) -> None:
    taken: dict[str, dict[int, list[float]]] = {}

    def keep(streams: int, times: dict[str, float]) -> None:
        for name, seconds in times.items():
            taken.setdefault(name, {FEW: [], MANY: []})[streams].append(seconds)

    with ExitStack() as stack:
        stores = []
        for streams in (FEW, MANY):
            writer = stack.enter_context(ReplayBuffer(folder / str(streams)))
            for _ in range(4 * MANY // streams):  # So that both have as many rows.
                _step(writer, streams)
            writer.commit()
            stores.append(
                (writer, stack.enter_context(ReplayBuffer(writer.path, mode="r")), streams)
            )
        for turn in range(TURNS):
            for writer, reader, streams in stores:
                for call in range(CALLS):
                    keep(streams, _round(writer, reader, streams, turn * CALLS + call))
        for _ in range(CALLS):
            for writer, _, streams in stores:
                keep(streams, _step(writer, streams))

    medians = {name: [statistics.median(t) for t in both.values()] for name, both in taken.items()}
    print(f"\n{'Open episodes':<38}{FEW:>12}{MANY:>12,}{'ratio':>8}")
    for name, (few, many) in medians.items():
        print(f"  {name:<36}{duration(few):>12}{duration(many):>12}{many / few:>8.2f}")
    worst = max(many / few for name, (few, many) in medians.items() if STEP not in name)
    verdict("the highest ratio between vector steps", worst, at_most=2)
    share = medians[AFTER_STEP][1] / medians[STEP][1]
    verdict("a note's share of the vector step before it", share, at_most=0.25)
