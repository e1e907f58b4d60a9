"""A checkpoint after a few new rows, at three sizes, beside TorchRL's `dumps`."""

import statistics
from pathlib import Path

from tools.bench import peers
from tools.bench.measure import show, timed, verdict
from tools.bench.workloads import FRAME, frame_rows, store

SIZES = {"100 MB": 10**8, "1 GB": 10**9, "7 GB": 7 * 10**9}


def main(folder: Path) -> None:
    rows = frame_rows()
    few = {name: values[-5:] for name, values in rows.items()}
    buffers = {name: store(folder / name, rows, size // FRAME) for name, size in SIZES.items()}
    runs: dict[str, list[float]] = {name: [] for name in buffers}
    for _ in range(40):
        for name, buffer in buffers.items():
            buffer.extend(few)
            runs[name].append(timed(buffer.checkpoint))
    for buffer in buffers.values():
        buffer.close()
    times = {name: statistics.median(taken) for name, taken in runs.items()}
    gigabyte = frame_rows(10**9 // FRAME)
    del gigabyte["next_obs"]
    torchrl = peers.torchrl(gigabyte, folder / "torchrl")
    theirs = statistics.median(timed(lambda: torchrl.dumps(folder / "dump")) for _ in range(5))
    show("A checkpoint after 5 new frames", times | {"TorchRL dumps, 1 GB, not synced": theirs})
    print(f"  7 GB over 100 MB: {times['7 GB'] / times['100 MB']:.2f} (target: the same)")
    verdict("times TorchRL's speed at 1 GB", theirs / times["1 GB"], at_least=20)
