"""Writing to old rows, reading them, the disk that this takes, labels, fields and priorities."""

import os
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from diskreplay import ReplayBuffer
from tools.bench.measure import duration, folder_bytes, race, show, timed, verdict

RNG = np.random.default_rng(0)


def filled(path: Path, rows: int, length: int = 1000, **shapes: tuple) -> ReplayBuffer:
    buffer, step = ReplayBuffer(path, output="numpy", seed=0), min(rows, 50_000)
    values = {name: RNG.integers(0, 99, (step, *s)).astype(t) for name, (t, *s) in shapes.items()}
    for _ in range(rows // step):
        buffer.extend(values, reward=np.zeros(step, "f4"), done=np.arange(step) % length == 0)
    buffer.commit()
    return buffer


def rewards(folder: Path) -> None:
    plain, revised = (filled(folder / n, 10**6, obs=("f4", 17), action=("f4", 6)) for n in "ab")
    revised.write(np.arange(10**6), reward=1)
    calls = {"unrevised": plain.sample, "revised": revised.sample}
    times = race({name: partial(call, 256) for name, call in calls.items()})
    show("sample(256) of 1M rows, with every reward revised", times)
    verdict("revised over unrevised", times["revised"] / times["unrevised"], at_most=1.25)
    ids, values = RNG.integers(0, 10**6, 256), np.ones(256, "f4")
    read, write = plain.steps(keys="reward").sample, partial(revised.write, ids, reward=values)
    times = race({"sample": partial(read, 256), "write": write})
    show("256 rewards", times)
    verdict("write over sample", times["write"] / times["sample"], at_most=2)


def hidden_states(folder: Path) -> None:
    plain, revised = (filled(folder / name, 50_000, hidden=("f4", 512)) for name in "cd")
    revised.write(np.arange(50_000), hidden=np.ones(512, "f4"))
    views = [buffer.sequences(64, keys="hidden") for buffer in (plain, revised)]
    reads = {"sample": partial(views[0].sample, 32), "revised": partial(views[1].sample, 32)}
    batch = views[0].sample(32)
    ids = cycle([plain.shift(reads["sample"]().ids[:, None], range(64)) for _ in range(999)])

    def write() -> None:
        revised.write(next(ids), batch)

    times = race(reads, rounds=5) | race({"write, back to back": write}, seconds=1, rounds=5)
    turns = [(time.sleep(0.03), timed(reads["sample"]), timed(write))[1:] for _ in range(150)]
    read, written = np.median(turns, axis=0)
    times |= {"sample, in steps of 30 ms: median": read, "write, in those steps: median": written}
    times["write, in those steps: mean"] = np.mean(turns, axis=0)[1]
    revised.close()
    times |= floors(folder / "floor", batch["hidden"])
    show("32 x 64 hidden states of 512 float32", times)
    verdict("revised over unrevised", times["revised"] / times["sample"], at_most=1.25)
    verdict("median write over sample, in steps", written / read, at_most=2)
    verdict(
        "write over sample, back to back", times["write, back to back"] / times["sample"], at_most=2
    )


def floors(path: Path, values: np.ndarray, count: int = 50) -> dict[str, float]:
    """What it takes to put these bytes in a plain file, with no checksum."""
    with open(path, "wb", buffering=0) as file:
        cached = timed(lambda: [file.write(values.data) for _ in range(count)]) / count
        synced = timed(partial(os.fdatasync, file.fileno())) / count
    path.unlink()
    return {"a plain file's write": cached, "the same, and its share of a sync": cached + synced}


def disk(folder: Path) -> None:
    print("\nRelabelling every reward of 1M rows, and committing")
    for side in (2, 32):
        with filled(folder / f"frames-{side}", 10**6, obs=("u1", side, side)) as buffer:
            before, ids = folder_bytes(buffer.path), np.arange(10**6)
            seconds = timed(lambda: (buffer.write(ids, reward=1), buffer.commit()))  # noqa: B023
            grown = sum(file.stat().st_size for file in buffer.path.glob("revisions-*")) / 1e6
            print(
                f"  {before / 1e6:.0f} MB store: {duration(seconds)}, {grown:.1f} MB of revisions"
            )
    with filled(folder / "again", 10_000) as buffer:
        before, peak = folder_bytes(buffer.path), 0
        for _ in range(1000):
            buffer.write(np.arange(10_000), reward=1)
            peak = max(peak, folder_bytes(buffer.path) - before)
        print(f"\nRewriting 10,000 rewards 1,000 times (120 MB): at most {peak / 1e6:.1f} MB more")


def labels(folder: Path) -> None:
    with filled(folder / "labels", 2 * 10**6, length=2) as buffer:
        ids = buffer.episode_table()["id"]
        buffer.label(0, success=True)
        times = {"label all": timed(lambda: buffer.label(ids, success=True, score=ids / 2))}
        calls = {"label one": lambda: buffer.label(9, success=False), "table": buffer.episode_table}
        show("1M episodes", times | race(calls, rounds=3))


def fields(folder: Path) -> None:
    def rename(buffer: ReplayBuffer) -> None:
        buffer.rename_field("obs", "state")
        buffer.rename_field("state", "obs")

    def remove(buffer: ReplayBuffer) -> float:
        buffer.restore("whole")
        return timed(partial(buffer.remove_field, "action"))

    shapes = {"obs": ("f4", 4), "action": ("f4", 2)}
    small, large = (filled(folder / f"fields-{n}", 10**n, **shapes) for n in (6, 7))
    with small, large:
        small.checkpoint("whole")
        large.checkpoint("whole")
        renames = race({"1M rows": partial(rename, small), "10M rows": partial(rename, large)})
        removals = np.median([(remove(small), remove(large)) for _ in range(30)], axis=0)
    for title, times in (
        ("rename_field, there and back", renames),
        ("remove_field", dict(zip(renames, removals, strict=True))),
    ):
        show(title, times)
        verdict("10M over 1M", times["10M rows"] / times["1M rows"], at_most=1.25)


def priorities(folder: Path) -> None:
    def longest_wait(buffer: ReplayBuffer, *calls: Callable[[], object]) -> float:
        view, waits, drawn = buffer.prioritized(), [], []

        def step() -> None:
            waits.append(timed(lambda: drawn.append(view.sample(256).ids)))
            waits.append(timed(partial(view.update, drawn.pop(), RNG.random(256))))
            waits.extend(map(timed, calls))

        step()
        waits.clear()
        race({"step": step}, seconds=10, rounds=1)
        return max(waits)

    with filled(folder / "priorities", 10**7) as buffer:
        writer = longest_wait(buffer, partial(buffer.add, reward=0.0, done=False))
    with ReplayBuffer(folder / "priorities", mode="r", output="numpy") as buffer:
        times = {"a writer": writer, "a reader, which commits nothing": longest_wait(buffer)}
    show("The longest call in 20 s of prioritized training on 10M rows", times)
    verdict("the writer's, in ms", 1e3 * writer, at_most=20)


def main(folder: Path) -> None:
    for part in (rewards, hidden_states, disk, labels, fields, priorities):
        part(folder)
