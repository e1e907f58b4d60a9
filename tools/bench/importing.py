"""Importing a D4RL file: time beside copying it with h5py, and memory at 1M and 10M rows."""

import itertools
import multiprocessing
import os
import shutil
import statistics
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from diskreplay import import_dataset
from tools.bench.measure import private_bytes, show, timed, verdict

ROWS = 1_000_000
EPISODE = 1000


def write_hopper(path: Path, rows: int, compression: str | None) -> None:
    """A file with the keys and shapes of D4RL's Hopper sets."""
    rng, slab = np.random.default_rng(0), 100 * EPISODE
    states = rng.standard_normal((slab // EPISODE, EPISODE + 1, 11), np.float32)
    arrays = {
        "observations": states[:, :-1].reshape(slab, -1),
        "next_observations": states[:, 1:].reshape(slab, -1),
        "actions": rng.standard_normal((slab, 3), np.float32),
        "rewards": rng.standard_normal(slab, np.float32),
        "terminals": np.zeros(slab, bool),
        "timeouts": np.arange(slab) % EPISODE == EPISODE - 1,
    }
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            shape = (rows, *array.shape[1:])
            dataset = file.create_dataset(key, shape, array.dtype, compression=compression)
            for start in range(0, rows, slab):
                dataset[start : start + slab] = array
    sync(path)


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def copy(source: Path, target: Path, durable: bool) -> None:
    with h5py.File(source) as old, h5py.File(target, "w") as new:
        for key in old:
            new[key] = old[key][:]
    if durable:
        sync(target)


def imported(source: Path, target: Path) -> None:
    import_dataset(source, target, progress=False, output="numpy").close()


def race_copies(source: Path, scratch: Path) -> dict[str, float]:
    """Median seconds, once warm. Deleting the copies is not timed."""
    contenders = {
        "import_dataset (ends with a sync)": lambda: imported(source, scratch / "copy"),
        "h5py: read, write": lambda: copy(source, scratch / "copy", durable=False),
        "h5py: read, write, sync": lambda: copy(source, scratch / "copy", durable=True),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, call) in itertools.product(range(6), contenders.items()):
        scratch.mkdir()
        times[name].append(timed(call))
        shutil.rmtree(scratch)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def peak_private_bytes(source: Path, target: Path) -> int:
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], private_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        imported(source, target)
    finally:
        done.set()
        watcher.join()
    return peak[0]


def main(folder: Path) -> None:
    source, scratch = folder / "hopper.hdf5", folder / "copies"
    for compression, kind in (("gzip", "gzipped, as D4RL's are"), (None, "uncompressed")):
        write_hopper(source, ROWS, compression)
        times = race_copies(source, scratch)
        show(f"Import of {ROWS:,} Hopper rows, {kind}", times)
        ours, plain, synced = times.values()
        verdict("import over h5py", ours / plain, at_most=2)
        verdict("import over h5py with a sync", ours / synced, at_most=2)

    print("\nPeak private memory of a process that imports")
    peaks = []
    for rows in (ROWS, 10 * ROWS):
        write_hopper(source, rows, None)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peaks.append(fresh.submit(peak_private_bytes, source, scratch).result())
        shutil.rmtree(scratch)
        print(f"  {rows:>10,} rows: {peaks[-1] / 1e6:.0f} MB")
    verdict("ten times the rows", peaks[1] / peaks[0], at_most=1.1)
