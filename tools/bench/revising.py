"""Renaming and removing a field, at two sizes of store."""

from functools import partial
from pathlib import Path

import numpy as np

from diskreplay import ReplayBuffer
from tools.bench.measure import compare, race, timed
from tools.bench.workloads import small_rows, store

SIZES = {"10M rows": 10**7, "1M rows": 10**6}


def rename(buffer: ReplayBuffer) -> None:
    buffer.rename_field("obs", "state")
    buffer.rename_field("state", "obs")


def remove(buffer: ReplayBuffer) -> float:
    buffer.restore("whole")
    return timed(partial(buffer.remove_field, "action"))


def main(folder: Path) -> None:
    buffers = {name: store(folder / name, small_rows(100_000), n) for name, n in SIZES.items()}
    for buffer in buffers.values():
        buffer.checkpoint("whole")
    times = race({name: partial(rename, buffer) for name, buffer in buffers.items()})
    compare("`rename_field`, there and back", times, within=1.25)
    removals = np.median([list(map(remove, buffers.values())) for _ in range(30)], axis=0)
    compare("`remove_field`", dict(zip(buffers, removals, strict=True)), within=1.25)
